//! The files beside the database: the host's key, and the lock that also dates a crash.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail};
use guard_engine::guard::{IDLE_SESSION, Input};
use guard_engine::reflection::SecretKey;
use guard_engine::stored::Restored;
use jiff::Timestamp;

use crate::admin::Gap;
use crate::paths;
use crate::store::{self, Loader, Store, Writer};

/// The lock file's length while a daemon runs, and after one has stopped. Neither needs a free block.
const RUNNING: u64 = 1;
const STOPPED: u64 = 2;

const SHOWN_GAPS: u32 = 10;

/// All that a start reads from the state folder.
pub struct Opened {
    pub lock: Lock,
    pub writer: Writer,
    pub loader: Loader,
    pub restored: Restored,
    pub key: SecretKey,
    pub gaps: Vec<Gap>,
    /// What the engine hears first.
    pub inputs: Vec<Input>,
    /// What was lost or damaged, each with its fix.
    pub warnings: Vec<String>,
}

pub fn open(started: Timestamp) -> Result<Opened> {
    let (lock, gap) = Lock::take(started)?;
    let store = Store::open(&paths::database())?;
    let gaps = gap.into_iter().chain(store.gaps(SHOWN_GAPS)?).collect();
    if let Some(Err(error)) = gap.map(|gap| store.add_gap(&gap)) {
        tracing::warn!("cannot store for how long no daemon ran: {error:#}");
    }
    let (restored, key) = (store.restore(started)?, host_key()?);
    // Time without a daemon does not count towards forgetting a loss.
    let forgotten = gap.map_or(started, |gap| gap.from) - IDLE_SESSION;
    let names = restored.agents.iter().map(|(agent, _)| agent.name.clone());
    let lost = Vec::from_iter(names.filter(|name| store::last_loss(name) > Some(forgotten)));
    let inputs = lost.into_iter().map(Input::SessionsLost).collect();
    let (loader, writer) =
        (Loader::spawn(Store::reader(&paths::database())?)?, Writer::spawn(store)?);
    Ok(Opened { lock, writer, loader, restored, key, gaps, inputs, warnings: Vec::new() })
}

/// Held by the one daemon of a state folder. Its time of change is that daemon's last sign of life.
pub struct Lock(File);

impl Lock {
    /// Also returns the time since the last daemon ran, if one ever did.
    pub fn take(now: Timestamp) -> Result<(Self, Option<Gap>)> {
        let (state, run) = (paths::state_folder(), paths::run_folder());
        let open = || {
            state.parent().map(fs::create_dir_all).transpose()?;
            DirBuilder::new().recursive(true).mode(0o700).create(&state)?;
            if !run.exists() {
                fs::create_dir_all(&run)?;
                fs::set_permissions(&run, Permissions::from_mode(0o755))?;
            }
            File::options().create(true).append(true).mode(0o600).open(state.join("daemon.lock"))
        };
        let file = open().map_err(|error| {
            anyhow!(
                "cannot use {} and {}: {error}\n  fix: run the daemon as root",
                state.display(),
                run.display()
            )
        })?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("a daemon is running already\n  fix: stop it with `systemctl stop turnguard`")
            }
            locked => locked?,
        }
        let before = file.metadata()?;
        let from = Timestamp::try_from(before.modified()?)?.min(now);
        let gap =
            (before.len() > 0).then_some(Gap { from, to: now, orderly: before.len() == STOPPED });
        file.set_len(RUNNING)?;
        Ok((Self(file), gap))
    }

    pub fn touch(&self) {
        let _ = self.0.set_modified(SystemTime::now());
    }

    pub fn mark_stopped(&self) {
        let _ = self.0.set_len(STOPPED);
    }
}

/// Made at the first start.
fn host_key() -> Result<SecretKey> {
    let path = paths::state_folder().join("host.key");
    let key = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => new_key(&path),
        read => Ok(read?.parse()?),
    };
    key.with_context(|| format!("cannot use the host's key {}", path.display()))
}

fn new_key(path: &Path) -> Result<SecretKey> {
    let mut seed = [0; 32];
    getrandom::getrandom(&mut seed).map_err(|error| anyhow!("cannot get random bytes: {error}"))?;
    let (key, draft) = (SecretKey::from_seed(seed), path.with_extension("new"));
    let mut file =
        File::options().create(true).write(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(key.to_hex().as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    Ok(key)
}
