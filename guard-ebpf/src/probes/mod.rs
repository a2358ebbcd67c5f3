//! Every program, and the function that serves it.

mod baseline;
mod client;
mod dns;
mod exec;
mod file;
mod fingerprint;
mod fixed;
mod kernel;
mod maps;
mod net;
mod packet;
mod path;
mod profile;
mod protect;
mod report;
mod route;
mod subject;
mod task;
mod unit;
mod walk;

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{btf_tracepoint, cgroup_skb};
use aya_ebpf::programs::{BtfTracePointContext, SkBuffContext};

use kernel::{ProbeArgs, opaque};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum ProbeVerdict {
    Allow,
    Deny,
    /// Only an open is refused this way.
    Exists,
}

const EPERM: i32 = 1;
const EAGAIN: i32 = 11;
const EACCES: i32 = 13;
const EEXIST: i32 = 17;

/// Gives each hook an LSM program, and an fentry twin that only records, for kernels where BPF LSM is inactive.
macro_rules! hooks {
    ($($hook:ident => $handler:path, $errno:expr;)*) => {$(
        mod $hook {
            use super::*;

            #[unsafe(export_name = concat!("lsm_", stringify!($hook)))]
            #[unsafe(link_section = concat!("lsm/", stringify!($hook)))]
            fn denying(arguments: *const u64) -> i32 {
                match $handler(ProbeArgs(arguments)) {
                    ProbeVerdict::Allow => 0,
                    // Kept a branch: the verifier must see that the result is a valid errno.
                    ProbeVerdict::Deny => opaque(-i64::from($errno) as u64) as i32,
                    ProbeVerdict::Exists => {
                        opaque(-i64::from(if $errno == 0 { 0 } else { EEXIST }) as u64) as i32
                    }
                }
            }

            #[unsafe(export_name = concat!("fentry_", stringify!($hook)))]
            #[unsafe(link_section = concat!("fentry/", stringify!($hook)))]
            fn recording(arguments: *const u64) -> i32 {
                $handler(ProbeArgs(arguments));
                0
            }
        }
    )*};
}

hooks! {
    task_alloc => task::fork, EAGAIN;
    task_free => task::free, 0;
    task_kill => protect::signal, EPERM;
    bprm_check_security => exec::check, EACCES;

    file_open => file::open, EACCES;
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
    socket_sendmsg => net::send, EACCES;
    unix_stream_connect => net::connect_unix, EACCES;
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

#[btf_tracepoint(function = "sched_process_exec")]
fn sched_process_exec(context: BtfTracePointContext) -> i32 {
    exec::executed(ProbeArgs(context.as_ptr().cast()));
    0
}

#[cgroup_skb(egress)]
fn packet_out(context: SkBuffContext) -> i32 {
    match packet::leaving(context.as_ptr().cast()) {
        ProbeVerdict::Allow => opaque(1) as i32,
        ProbeVerdict::Deny | ProbeVerdict::Exists => 0,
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
