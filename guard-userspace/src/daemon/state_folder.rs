//! Opens the state folder: the store, the host's key, and the lock that also dates a crash.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail};
use guard_engine::guard::{IDLE_SESSION, Input};
use guard_engine::reflection::SecretKey;
use guard_engine::stored::{Restored, shifted};
use jiff::Timestamp;

use crate::admin::Gap;
use crate::store::{self, Loader, Started, Writer, clock_file};
use crate::{files, paths};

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
    pub started_empty: bool,
}

pub fn open(started: Timestamp) -> Result<Opened> {
    let (lock, mut gap) = Lock::take(started)?;
    let step = clock_file::start(gap.map(|gap| gap.from));
    gap.iter_mut().for_each(|gap| gap.from = shifted(gap.from, step).min(started));
    let enforcing = paths::enforce_flag().try_exists().unwrap_or(true);
    let Started { store, copies, restored, mut warnings, is_unrepaired, is_new } =
        store::start(started, gap.is_some(), enforcing).map_err(with_fix)?;
    let key = host_key(started, gap.is_some(), &mut warnings).map_err(with_fix)?;
    for file in [paths::database(), key_path()].iter().flat_map(|it| store::files_aside(it)) {
        warnings.push(format!(
            "a damaged file was put aside, as {0}\n  fix: once you have no use for it, run `rm {0}*` and `systemctl restart turnguard`",
            file.display()
        ));
    }
    warnings.iter().for_each(|warning| tracing::error!("{warning}"));

    let gaps = gap.into_iter().chain(store.gaps(SHOWN_GAPS).unwrap_or_default()).collect();
    if let Some(Err(error)) = gap.map(|gap| store.add_gap(&gap)) {
        tracing::warn!("cannot store for how long no daemon ran: {error:#}");
    }
    // Time without a daemon does not count towards forgetting a loss.
    let forgotten = gap.map_or(started, |gap| gap.from) - IDLE_SESSION;
    let names = restored.agents.iter().map(|(agent, _)| agent.name.clone());
    let lost = names.filter(|name| store::last_loss(name) > Some(forgotten));
    let inputs =
        lost.map(Input::SessionsLost).chain(is_unrepaired.then_some(Input::WritesLost)).collect();
    let (loader, writer) = (Loader::new(&paths::database()), Writer::spawn(store, copies)?);
    Ok(Opened {
        lock,
        writer,
        loader,
        restored,
        key,
        gaps,
        inputs,
        warnings,
        started_empty: is_new,
    })
}

/// Damage does not stop a start, so what does is a file that cannot be reached or written.
fn with_fix(error: anyhow::Error) -> anyhow::Error {
    if format!("{error:#}").contains("fix:") {
        return error;
    }
    anyhow!(
        "{error:#}\n  fix: check that {} has free space, and that it holds only plain files that belong to its owner",
        paths::state_folder().display()
    )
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
        let from = Timestamp::try_from(before.modified()?)?;
        let gap =
            (before.len() > 0).then_some(Gap { from, to: now, orderly: before.len() == STOPPED });
        let lock = Self(file);
        lock.0.set_len(RUNNING)?;
        lock.touch();
        Ok((lock, gap))
    }

    pub fn touch(&self) {
        let _ = self.0.set_modified(SystemTime::now());
    }

    pub fn mark_stopped(&self) {
        let _ = self.0.set_len(STOPPED);
        self.touch();
    }
}

fn key_path() -> PathBuf {
    paths::state_folder().join("host.key")
}

/// Made at the first start, and again if it is lost.
fn host_key(now: Timestamp, ran_before: bool, warnings: &mut Vec<String>) -> Result<SecretKey> {
    let (path, mut was_lost) = (key_path(), ran_before);
    match fs::read(&path) {
        Ok(bytes) => {
            if let Ok(key) = String::from_utf8_lossy(&bytes).parse() {
                return Ok(key);
            }
            was_lost = store::put_aside(&path, &[], now).map(|_| true)?;
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => bail!("cannot read the host's key {}: {error}", path.display()),
    }
    let mut seed = [0; 32];
    getrandom::getrandom(&mut seed).map_err(|error| anyhow!("cannot get random bytes: {error}"))?;
    let (key, name) = (SecretKey::from_seed(seed), path.display());
    if let Err(error) = files::replace_private(&path, key.to_hex().as_bytes(), true) {
        warnings.push(format!(
            "cannot write {name}, so the host's key lasts only until the next start: {error}\n  fix: free some space, and run `systemctl restart turnguard`"
        ));
    }
    if was_lost {
        warnings.push(format!(
            "{name} was missing or damaged, so the host has a new key. Earlier receipts need the former public key, and each earlier session lacks text that verdicts depend on\n  fix: put the file back from a backup and run `systemctl restart turnguard`, or give `turnguard receipt key` to whoever checks receipts"
        ));
    }
    Ok(key)
}
