//! What the DaemonSet keeps on its node, so that agents are guarded while its pod is away. The pod has each folder at
//! the node's own path.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, PidfdFlags, pidfd_open, setsid};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use turnguard::clients::INSTALLED;
use turnguard::kernel::load;
use turnguard::{files, paths};

/// Agents' containers get this copy, for their channels.
pub const CHANNEL_PROGRAM: &str = "/var/lib/turnguard-node/turnguard";
const PLUGIN_PROGRAM: &str = "/var/lib/turnguard-node/turnguard-cluster";
/// The runtime starts this with itself, so after a boot no container comes before the plugin.
const PLUGIN_LINK: &str = "/opt/nri/plugins/10-turnguard";
/// Unlike the daemon's flag, it outlasts a boot.
const ENFORCE_FLAG: &str = "/var/lib/turnguard-node/enforce";
const OWN_PROGRAM: &str = "/proc/self/exe";

fn remove(path: impl AsRef<Path>) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|it| if it.kind() == ErrorKind::NotFound { Ok(()) } else { Err(it) })
}

pub fn make_folders() -> io::Result<()> {
    [paths::run_folder(), paths::node_folder()].iter().try_for_each(fs::create_dir_all)?;
    fs::set_permissions(paths::node_folder(), Permissions::from_mode(0o700))
}

pub fn install(enforces: bool) -> Result<()> {
    make_folders()?;
    if enforces {
        files::replace_private(ENFORCE_FLAG.as_ref(), &[], true)
    } else {
        remove(ENFORCE_FLAG)
    }?;
    for (from, to) in [(INSTALLED, CHANNEL_PROGRAM), (OWN_PROGRAM, PLUGIN_PROGRAM)] {
        let program = fs::read(from)?;
        // A program that is not replaced keeps its inode, and so its plugin goes on.
        if fs::read(to).ok().as_ref() != Some(&program) {
            files::replace(to.as_ref(), &program, Some(0o755))
                .with_context(|| format!("cannot write {to}"))?;
        }
    }
    if !Path::new(PLUGIN_LINK).is_symlink() {
        symlink(PLUGIN_PROGRAM, PLUGIN_LINK)
            .with_context(|| format!("cannot create {PLUGIN_LINK}"))?;
    }
    Ok(())
}

/// A flag that cannot be looked up counts as set.
pub fn is_enforcing() -> bool {
    Path::new(ENFORCE_FLAG).try_exists().unwrap_or(true)
}

pub fn clean() -> Result<()> {
    let kept = [ENFORCE_FLAG, PLUGIN_LINK, PLUGIN_PROGRAM, CHANNEL_PROGRAM].map(Into::into);
    kept.into_iter()
        .chain([PluginClaim::path(), paths::containers(), paths::enforce_flag()])
        .try_for_each(remove)?;
    load::unload()
}

/// The runtime kills all that is in a container's cgroup with it, so this moves to the node's root cgroup.
pub fn detach() -> Result<()> {
    let spaces = ThreadNameSpaceType::MOUNT
        | ThreadNameSpaceType::CONTROL_GROUP
        | ThreadNameSpaceType::NETWORK;
    move_into_thread_name_spaces(pidfd_open(Pid::INIT, PidfdFlags::empty())?.as_fd(), spaces)
        .context("cannot enter the node's namespaces")?;
    fs::write("/sys/fs/cgroup/cgroup.procs", "0").context("cannot leave the pod's cgroup")?;
    setsid()?;
    let error = Command::new(PLUGIN_PROGRAM)
        .arg("plugin")
        .env_clear()
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .exec();
    Err(error).context(format!("cannot run {PLUGIN_PROGRAM}"))
}

/// A locked file that holds the inode of the connected plugin's program.
pub struct PluginClaim(File);

impl PluginClaim {
    fn path() -> std::path::PathBuf {
        paths::node_folder().join("plugin")
    }

    /// Takes it from an earlier plugin.
    pub fn take() -> Result<Self> {
        let mut draft = tempfile::NamedTempFile::new_in(paths::node_folder())?;
        write!(draft, "{}", fs::metadata(OWN_PROGRAM)?.ino())?;
        draft.as_file().lock()?;
        Ok(Self(draft.persist(Self::path())?))
    }

    /// A later plugin has taken it, or the node was cleaned.
    pub fn is_lost(&self) -> bool {
        self.0.metadata().is_ok_and(|it| it.nlink() == 0)
    }

    /// Whether the program that is installed is connected as the plugin.
    pub fn is_current() -> bool {
        let check = || {
            let file = File::open(Self::path()).ok().filter(|it| it.try_lock_shared().is_err())?;
            Some(
                io::read_to_string(file).ok()?
                    == fs::metadata(PLUGIN_PROGRAM).ok()?.ino().to_string(),
            )
        };
        check() == Some(true)
    }
}
