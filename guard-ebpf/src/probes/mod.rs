//! Every program, and the function that serves it.

mod baseline;
mod cgroup;
mod client;
mod dns;
mod egress;
mod exec;
mod file;
mod fingerprint;
mod fixed;
mod gate;
mod kernel;
mod maps;
mod net;
mod packet;
mod path;
mod profile;
mod protect;
mod repeats;
mod report;
mod route;
mod subject;
mod task;
mod unit;
mod walk;
mod watched;
mod web_ports;

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{btf_tracepoint, cgroup_skb, cgroup_sock, cgroup_sock_addr};
use aya_ebpf::programs::{BtfTracePointContext, SkBuffContext, SockAddrContext, SockContext};

use kernel::{ProbeArgs, opaque};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum ProbeVerdict {
    Allow,
    Deny,
    /// Fails in a way that the caller gets round, and makes no story: an open with `EEXIST`, a connect as refused.
    TurnAway,
}

const EPERM: i32 = 1;
const EAGAIN: i32 = 11;
const EACCES: i32 = 13;
const EEXIST: i32 = 17;
const ECONNREFUSED: i32 = 111;

/// Gives each hook a program, named with the prefix. Where BPF LSM is inactive, the loader attaches the same programs to the
/// kernel's `security_` functions.
macro_rules! hooks {
    ($prefix:literal: $($hook:ident => $handler:path, $errno:expr $(, $mild:expr)?;)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!($prefix, stringify!($hook)))]
            #[unsafe(link_section = concat!("lsm/", $prefix, stringify!($hook)))]
            fn program(arguments: *const u64) -> i32 {
                match $handler(ProbeArgs(arguments)) {
                    ProbeVerdict::Allow => 0,
                    $(ProbeVerdict::TurnAway => opaque(-i64::from($mild) as u64) as i32,)?
                    // Kept a branch: the verifier must see that the result is a valid errno.
                    _ => opaque(-i64::from($errno) as u64) as i32,
                }
            }
        };
    )*};
}

hooks! { "lsm_":
    task_alloc => task::fork, EAGAIN;
    task_free => task::free, 0;
    task_kill => protect::signal, EPERM;
    bprm_check_security => exec::check, EACCES;
    bprm_committing_creds => exec::commit, 0;

    file_open => file::open, EACCES, EEXIST;
    file_truncate => file::truncate_open, EACCES;
    path_truncate => file::truncate, EACCES;
    path_chmod => file::change_mode, EACCES;
    path_chown => file::change_mode, EACCES;
    path_mknod => file::note_entry, 0;
    path_mkdir => file::note_entry, 0;
    path_symlink => file::note_entry, 0;
    path_unlink => file::note_entry, 0;
    path_rmdir => file::note_entry, 0;
    path_link => file::note_link, 0;
    path_rename => file::note_rename, 0;
    inode_create => file::create, EACCES;
    inode_mknod => file::create, EACCES;
    inode_mkdir => file::make_folder, EACCES;
    inode_symlink => file::make_symlink, EACCES;
    inode_unlink => file::remove, EACCES;
    inode_rmdir => file::remove, EACCES;
    inode_link => file::link, EACCES;
    inode_rename => file::rename, EACCES;
    inode_free_security => fixed::forget, 0;

    socket_create => net::create, EACCES;
    socket_setsockopt => route::set_option, EACCES;
    socket_listen => net::listen, 0;
    socket_connect => net::connect, EACCES;
    socket_sendmsg => net::send::<true>, EACCES;
    unix_stream_connect => net::connect_unix, EACCES, ECONNREFUSED;
    unix_may_send => net::send_unix, EACCES;

    ptrace_access_check => protect::trace, EPERM;
    file_ioctl => protect::control_device, EPERM;
    file_ioctl_compat => protect::control_device, EPERM;
    bpf => protect::use_bpf, EPERM;
    kernel_read_file => protect::load_kernel_file, EPERM;
    kernel_load_data => protect::load_kernel_data, EPERM;
    sb_mount => protect::change_mounts, EPERM;
    sb_kern_mount => protect::mount_filesystem, EPERM;
    sb_remount => protect::change_mounts, EPERM;
    sb_umount => protect::change_mounts, EPERM;
    sb_pivotroot => protect::change_mounts, EPERM;
    move_mount => protect::change_mounts, EPERM;
}

// Only without BPF LSM. The kernel calls these functions under a spinlock, so it never skips their programs.
hooks! { "locked_":
    attach_pid => task::settle_fork, 0;
    membarrier_exec_mmap => exec::commit, 0;
    fanotify_insert_event => gate::open_waits, 0;
}

// Only without BPF LSM. An exchange then reaches the hook on renames once, and not twice.
hooks! { "plain_":
    inode_rename => file::rename_back, EACCES;
    socket_sendmsg => net::send::<false>, EACCES;
}

macro_rules! on_addresses {
    ($($name:ident($hook:ident) => $handler:path;)*) => {$(
        #[cgroup_sock_addr($hook)]
        fn $name(context: SockAddrContext) -> i32 {
            cgroup::answer($handler(context.sock_addr))
        }
    )*};
}

on_addresses! {
    egress_connect4(connect4) => egress::lead::<false>;
    egress_connect6(connect6) => egress::lead::<true>;
    // Only without BPF LSM.
    cgroup_connect4(connect4) => cgroup::connect;
    cgroup_connect6(connect6) => cgroup::connect;
    cgroup_sendmsg4(sendmsg4) => cgroup::send;
    cgroup_sendmsg6(sendmsg6) => cgroup::send;
}

#[cgroup_sock(sock_create)]
fn cgroup_socket(context: SockContext) -> i32 {
    cgroup::answer(cgroup::create(context.sock))
}

/// From Linux 7.0 a tracepoint's program can be preempted, and is skipped on that CPU meanwhile. This one then stands in.
#[btf_tracepoint(function = "sched_process_exec")]
fn again_sched_process_exec(context: BtfTracePointContext) -> i32 {
    exec::executed(ProbeArgs(context.as_ptr().cast()));
    0
}

#[btf_tracepoint(function = "sched_process_exec")]
fn sched_process_exec(context: BtfTracePointContext) -> i32 {
    exec::executed(ProbeArgs(context.as_ptr().cast()));
    0
}

#[cgroup_skb(egress)]
fn packet_out(context: SkBuffContext) -> i32 {
    match packet::leaving(context.as_ptr().cast()) {
        ProbeVerdict::Allow => opaque(1) as i32,
        ProbeVerdict::Deny | ProbeVerdict::TurnAway => 0,
    }
}

#[cgroup_skb(ingress)]
fn packet_in(context: SkBuffContext) -> i32 {
    packet::arriving(context.as_ptr().cast());
    1
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so no probe that could panic ever loads.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
