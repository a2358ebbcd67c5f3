//! Runs the user's own programs, from the root folder, and none that an agent could have written.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

const PATIENCE: Duration = Duration::from_secs(60);
/// These would have a program load code from the workspace.
const LOADING: [&str; 7] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "LD_LIBRARY_PATH",
    "NODE_OPTIONS",
    "NODE_PATH",
    "PYTHONPATH",
    "VIRTUAL_ENV",
];

pub struct Programs {
    path: Vec<PathBuf>,
    writable: Vec<PathBuf>,
}

impl Programs {
    pub fn outside(home: &Path, mut writable: Vec<PathBuf>) -> Self {
        writable.extend([".cache", ".npm", ".bun/install", "go/pkg"].map(|it| home.join(it)));
        // A home may lie in a temporary folder, and the agent cannot write there all the same.
        let temporary = ["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from);
        writable.extend(temporary.into_iter().filter(|it| !home.starts_with(it)));
        let mut found = Self { path: Vec::new(), writable };
        let all = env::var_os("PATH").unwrap_or_default();
        found.path =
            env::split_paths(&all).filter(|it| it.is_absolute() && found.is_safe(it)).collect();
        found
    }

    fn is_safe(&self, path: &Path) -> bool {
        let is_outside = |path: &Path| self.writable.iter().all(|it| !path.starts_with(it));
        is_outside(path) && path.canonicalize().is_ok_and(|it| is_outside(&it))
    }

    pub fn find(&self, name: &str) -> Option<PathBuf> {
        self.path.iter().map(|it| it.join(name)).find(|it| it.is_file() && self.is_safe(it))
    }

    /// What it printed. Absent if it is not installed, or does not end in time.
    pub fn read(&self, name: &str, arguments: &[impl AsRef<std::ffi::OsStr>]) -> Option<String> {
        let mut output = fs::File::from(
            rustix::fs::memfd_create("output", rustix::fs::MemfdFlags::CLOEXEC).ok()?,
        );
        let mut command = Command::new(self.find(name)?);
        command.args(arguments).current_dir("/").env("PATH", env::join_paths(&self.path).ok()?);
        for name in LOADING {
            command.env_remove(name);
        }
        let mut child = command
            .stdin(Stdio::null())
            .stderr(Stdio::null())
            .stdout(output.try_clone().ok()?)
            .spawn()
            .ok()?;
        let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).ok()?;
        let patience = Timespec::try_from(PATIENCE).ok()?;
        let has_ended = poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&patience)) == Ok(1);
        _ = child.kill();
        _ = child.wait();
        let mut bytes = Vec::new();
        output.rewind().and_then(|()| output.read_to_end(&mut bytes)).ok()?;
        has_ended.then(|| String::from_utf8_lossy(&bytes).into_owned())
    }
}
