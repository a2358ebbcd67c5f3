//! The kernel's own structures. The loader reads each offset from BTF, so one object runs on every kernel.

use crate::hash::Secret;

macro_rules! fields {
    ($($name:ident = $structure:literal . $member:literal,)*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Field {
            $($name,)*
        }

        /// The structure and the member of each [`Field`], in order. Alternative members are separated by `|`.
        pub const FIELDS: &[(&str, &str)] = &[$(($structure, $member),)*];
    };
}

fields! {
    BinprmFile = "linux_binprm"."file",
    BinprmFilename = "linux_binprm"."filename",
    BinprmInterp = "linux_binprm"."interp",
    BinprmArgc = "linux_binprm"."argc",
    CgroupKn = "cgroup"."kn",
    CssSetCgroup = "css_set"."dfl_cgrp",
    DentryAlias = "dentry"."d_u.d_alias|d_alias",
    DentryHash = "dentry"."d_name.hash",
    DentryInode = "dentry"."d_inode",
    DentryName = "dentry"."d_name",
    DentryParent = "dentry"."d_parent",
    DentrySb = "dentry"."d_sb",
    DentrySeq = "dentry"."d_seq",
    FileDentry = "file"."f_path.dentry",
    FileFlags = "file"."f_flags",
    FileInode = "file"."f_inode",
    FileMnt = "file"."f_path.mnt",
    FileMode = "file"."f_mode",
    FsRootMnt = "fs_struct"."root.mnt",
    FsUsers = "fs_struct"."users",
    InodeDentry = "inode"."i_dentry",
    InodeGeneration = "inode"."i_generation",
    InodeIno = "inode"."i_ino",
    InodeMode = "inode"."i_mode",
    InodeNlink = "inode"."i_nlink",
    InodeSb = "inode"."i_sb",
    InodeSize = "inode"."i_size",
    InodeUid = "inode"."i_uid",
    InodeWriters = "inode"."i_writecount",
    KernfsId = "kernfs_node"."id",
    KernfsName = "kernfs_node"."name",
    KernfsParent = "kernfs_node"."parent|__parent",
    MmArgStart = "mm_struct"."arg_start",
    MmEnvEnd = "mm_struct"."env_end",
    MmEnvStart = "mm_struct"."env_start",
    MountMnt = "mount"."mnt",
    MountMountpoint = "mount"."mnt_mountpoint",
    MountNextOfFilesystem = "mount"."mnt_instance|mnt_next_for_sb",
    MountNs = "mount"."mnt_ns",
    MountParent = "mount"."mnt_parent",
    MsgControl = "msghdr"."msg_control",
    MsgControlLength = "msghdr"."msg_controllen",
    MsgName = "msghdr"."msg_name",
    NsproxyMnt = "nsproxy"."mnt_ns",
    PathDentry = "path"."dentry",
    PathMnt = "path"."mnt",
    PidTasks = "pid"."tasks",
    ProcInodePid = "proc_inode"."pid",
    ProcInodeVfs = "proc_inode"."vfs_inode",
    SbDev = "super_block"."s_dev",
    SbMagic = "super_block"."s_magic",
    SbMounts = "super_block"."s_mounts",
    SbRoot = "super_block"."s_root",
    SockAddrAddress = "bpf_sock_addr_kern"."uaddr",
    SockAddrSock = "bpf_sock_addr_kern"."sk",
    SockCgroup = "sock"."sk_cgrp_data.cgroup",
    SockDaddr = "sock"."__sk_common.skc_daddr",
    SockDaddr6 = "sock"."__sk_common.skc_v6_daddr",
    SockDport = "sock"."__sk_common.skc_dport",
    SockFamily = "sock"."__sk_common.skc_family",
    SockNet = "sock"."__sk_common.skc_net",
    SockNum = "sock"."__sk_common.skc_num",
    SockPeerPid = "sock"."sk_peer_pid",
    SockProtocol = "sock"."sk_protocol",
    SockSaddr = "sock"."__sk_common.skc_rcv_saddr",
    SockSaddr6 = "sock"."__sk_common.skc_v6_rcv_saddr",
    SockState = "sock"."__sk_common.skc_state",
    SocketSk = "socket"."sk",
    SocketType = "socket"."type",
    TaskCgroups = "task_struct"."cgroups",
    TaskFs = "task_struct"."fs",
    TaskMm = "task_struct"."mm",
    TaskNsproxy = "task_struct"."nsproxy",
    TaskPidLinks = "task_struct"."pid_links",
    TaskPtrace = "task_struct"."ptrace",
    TaskRealParent = "task_struct"."real_parent",
    TaskSeccompFilter = "task_struct"."seccomp.filter",
    TaskTgid = "task_struct"."tgid",
    UnixAddr = "unix_sock"."addr",
    UnixAddressLen = "unix_address"."len",
    UnixAddressName = "unix_address"."name",
    UnixPath = "unix_sock"."path",
    VfsmountRoot = "vfsmount"."mnt_root",

    FanotifyDentry = "fanotify_perm_event"."path.dentry",
    FanotifyMask = "fanotify_perm_event"."fae.mask",
    FanotifyMnt = "fanotify_perm_event"."path.mnt",
}

/// Only the gate's probe reads the fields from this one on, so a kernel without them loses only that.
pub const FIRST_OF_GATE: Field = Field::FanotifyDentry;

/// Fixed when the probes are loaded, so the verifier treats each as a constant.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Constants {
    pub secret: Secret,
    /// The hashes of the folders in which an agent's own files are `$TMP`.
    pub temporary: [u64; 3],
    pub ring_size: u64,
    pub layout: Layout,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Layout {
    pub offsets: [u64; FIELDS.len()],
    /// Where in a mount the links between a filesystem's mounts point: at the next link or, from Linux 6.18, at its start.
    pub mount_link: u64,
}
