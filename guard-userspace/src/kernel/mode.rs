//! The kernel's mode, and what its probes can do.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, bail};
use guard_common::label::{Identity, role};
use guard_common::policy::{denies, state};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::pins::StateMap;
use super::request::{LabelRequests, TaskId};
use super::{canary, load};
use crate::paths;

/// How long the helper may take to search every home and workspace, and raise its gate.
const GATE_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Coverage {
    /// Effects are recorded and can be denied.
    Full,
    /// The same, but the kernel can skip some of the probes.
    WithoutLsm { fix: String },
    /// Effects are recorded but cannot be denied.
    RecordOnly { cause: String, fix: String },
    /// Effects are not seen.
    CallsOnly { cause: String },
}

/// What the pinned probes can do.
pub fn coverage() -> Result<Coverage> {
    let Some(state) = StateMap::if_pinned()? else {
        return Ok(Coverage::CallsOnly { cause: "the probes are not loaded".to_owned() });
    };
    let fix = load::modules_without_bpf().map(|modules| {
        format!("run `turnguard doctor --fix`, which adds `lsm={modules},bpf` to the kernel command line, and reboot")
    });
    Ok(match (state.get(state::DENIES)?, fix) {
        (denies::BY_LSM, _) => Coverage::Full,
        (denies::WITHOUT_LSM, Some(fix)) => Coverage::WithoutLsm { fix },
        (_, Some(fix)) => Coverage::RecordOnly {
            cause: "BPF LSM is not active, and this kernel has nothing sound in its place"
                .to_owned(),
            fix,
        },
        _ => Coverage::CallsOnly { cause: "the probes were not loaded whole".to_owned() },
    })
}

pub fn is_enforcing() -> Result<bool> {
    StateMap::if_pinned()?.map_or(Ok(false), |state| Ok(state.get(state::ENFORCE)? != 0))
}

/// Enforces only once each canary was denied. The enforce flag must exist, since that has the helper raise its gate.
pub fn enforce() -> Result<()> {
    match coverage()? {
        Coverage::Full => canary::open()?,
        Coverage::WithoutLsm { .. } => {
            canary::open().and_then(|()| canary::child_and_connect())?;
            let deadline = Instant::now() + GATE_WAIT;
            while canary::helpers_gate().is_err() && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(50));
            }
            canary::helpers_gate()?;
        }
        Coverage::RecordOnly { cause, fix } => bail!("{cause}\n  fix: {fix}"),
        Coverage::CallsOnly { cause } => bail!("{cause}\n  fix: run `turnguard doctor`"),
    }
    StateMap::open()?.set(state::ENFORCE, 1)
}

pub fn audit() -> Result<()> {
    StateMap::if_pinned()?.map_or(Ok(()), |mut state| state.set(state::ENFORCE, 0))
}

/// Calls `changed` on a thread of its own, whenever the enforce flag is written or removed.
pub fn watch_flag(changed: impl Fn() + Send + 'static) -> Result<()> {
    let (flag, watcher) = (paths::enforce_flag(), inotify::init(CreateFlags::CLOEXEC)?);
    let folder = flag.parent().unwrap_or(&flag);
    fs::create_dir_all(folder)?;
    inotify::add_watch(&watcher, folder, WatchFlags::MOVE | WatchFlags::DELETE)?;
    thread::Builder::new().spawn(move || {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(watcher, &mut buffer);
        loop {
            match events.next().map(|it| {
                it.file_name().map(|name| flag.ends_with(OsStr::from_bytes(name.to_bytes())))
            }) {
                Ok(Some(false)) | Err(Errno::INTR) => {}
                Ok(_) => changed(),
                Err(error) => {
                    return tracing::error!("the gate no longer follows the mode: {error}");
                }
            }
        }
    })?;
    Ok(())
}

/// Every agent's processes, by pid.
pub fn guarded_processes() -> Result<Vec<(u32, Identity)>> {
    let mut requests = LabelRequests::open()?;
    // If the probes do not answer, waiting once for each process would take minutes.
    requests.identify(TaskId::current())?;
    let pids = procfs::process::all_processes()?.flatten().map(|it| it.pid.cast_unsigned());
    let labelled =
        pids.filter_map(|pid| Some((pid, requests.identify(TaskId::leader(pid)).ok()??)));
    Ok(labelled.collect())
}

/// Those that are some agent's runtime.
pub fn runtimes() -> Result<Vec<(u32, Identity)>> {
    Ok(guarded_processes()?.into_iter().filter(|(_, it)| it.actor.role == role::RUNTIME).collect())
}
