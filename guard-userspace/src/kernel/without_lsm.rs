//! Where the programs go on a kernel whose BPF LSM is inactive.
//!
//! On a `security_` function, the kernel skips a program while another task on that CPU is preempted inside it. So what
//! must hold is judged again where nothing is skipped: under a spinlock, or in a cgroup's hooks.

use anyhow::{Context, Result, ensure};
use aya::Btf;
use aya_obj::btf::BtfKind;

use super::tracing_program::{LinkedObject, TracingProgram};

/// Older kernels pass what these see to `path_truncate` and `file_ioctl`.
pub(super) const OPTIONAL_HOOKS: [&str; 2] = ["file_truncate", "file_ioctl_compat"];
/// The kernel takes no result from these.
const VOID_HOOKS: [&str; 3] = ["task_free", "inode_free_security", "bprm_committing_creds"];
/// These use a socket's storage, which only an LSM program may do here. A cgroup's hooks do their work.
const REPLACED_PROGRAMS: [&str; 2] = ["lsm_socket_connect", "lsm_socket_sendmsg"];
/// Skipping one of these would get honest work denied later, as when a new temporary file is not claimed. So each has
/// a second copy, which the kernel skips independently.
const DOUBLED_HOOKS: [&str; 10] = [
    "bprm_check_security",
    "inode_create",
    "inode_mkdir",
    "inode_symlink",
    "path_mkdir",
    "path_mknod",
    "path_symlink",
    "socket_listen",
    "task_kill",
    "unix_stream_connect",
];

/// The programs for the hooks, with the names of their links.
pub fn on_hooks(
    object: &LinkedObject,
    names: &[String],
    btf: &Btf,
) -> Result<Vec<(String, TracingProgram)>> {
    let mut programs = Vec::new();
    for name in names {
        let Some(("lsm" | "plain", hook)) = name.split_once('_') else { continue };
        let function = format!("security_{}", hook.trim_end_matches("_security"));
        let function = btf.id_by_type_name_kind(&function, BtfKind::Func);
        if REPLACED_PROGRAMS.contains(&name.as_str())
            || (function.is_err() && OPTIONAL_HOOKS.contains(&hook))
        {
            continue;
        }
        let function = function?;
        let second = DOUBLED_HOOKS.contains(&hook).then(|| format!("again_{hook}"));
        for link in [name.clone()].into_iter().chain(second) {
            let program = object.load(name, function, !VOID_HOOKS.contains(&hook));
            programs.push((
                link,
                program.with_context(|| format!("the kernel refused the probe {name}"))?,
            ));
        }
    }
    Ok(programs)
}

/// The programs that are never skipped. Without all of them this kernel can only record.
pub fn under_locks(
    object: &LinkedObject,
    names: &[String],
    btf: &Btf,
) -> Result<Vec<(String, TracingProgram)>> {
    let version = rustix::system::uname();
    ensure!(
        !preempts_under_locks(&version.version().to_string_lossy()),
        "it is a real-time kernel"
    );
    let load = |name: &String| {
        let function = name.strip_prefix("locked_")?;
        let id = btf.id_by_type_name_kind(function, BtfKind::Func);
        let program = id
            .with_context(|| format!("it lacks {function}"))
            .and_then(|id| object.load(name, id, false));
        Some(program.map(|it| (name.clone(), it)))
    };
    names.iter().filter_map(load).collect()
}

/// By the version that `uname -v` prints.
fn preempts_under_locks(version: &str) -> bool {
    version.split(' ').any(|word| word == "PREEMPT_RT")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_time_kernel_preempts_under_locks() {
        assert!(preempts_under_locks("#1 SMP PREEMPT_RT Debian 6.1.76-1 (2024-02-01)"));
        assert!(!preempts_under_locks(
            "#31-Ubuntu SMP PREEMPT_DYNAMIC Sat Apr 20 00:40:06 UTC 2024"
        ));
    }
}
