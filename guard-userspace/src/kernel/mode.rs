//! The kernel's mode, and the live proof that it can deny. Neither needs the daemon.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use guard_common::label::{Actor, Identity, role};
use guard_common::policy::state;
use serde::{Deserialize, Serialize};

use super::load;
use super::pins::StateMap;
use super::request::{LabelRequests, TaskId};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Coverage {
    /// Effects are recorded and can be denied.
    Full,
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
    if state.get(state::DENIES)? != 0 {
        return Ok(Coverage::Full);
    }
    Ok(match load::modules_without_bpf() {
        Some(modules) => Coverage::RecordOnly {
            cause: "BPF LSM is not active in this kernel".to_owned(),
            fix: format!(
                "run `turnguard doctor --fix`, which adds `lsm={modules},bpf` to the kernel command line, and reboot"
            ),
        },
        None => Coverage::CallsOnly { cause: "the probes were not loaded whole".to_owned() },
    })
}

pub fn is_enforcing() -> Result<bool> {
    StateMap::if_pinned()?.map_or(Ok(false), |state| Ok(state.get(state::ENFORCE)? != 0))
}

/// Enforces only once a canary was denied.
pub fn enforce() -> Result<()> {
    match coverage()? {
        Coverage::Full => canary()?,
        Coverage::RecordOnly { cause, fix } => bail!("{cause}\n  fix: {fix}"),
        Coverage::CallsOnly { cause } => bail!("{cause}\n  fix: run `turnguard doctor`"),
    }
    StateMap::open()?.set(state::ENFORCE, 1)
}

pub fn audit() -> Result<()> {
    StateMap::if_pinned()?.map_or(Ok(()), |mut state| state.set(state::ENFORCE, 0))
}

/// Has a thread open a folder, labels it as an agent without precedent, and has it try again.
pub fn canary() -> Result<()> {
    let mut requests = LabelRequests::open()?;
    let (to_main, from_canary) = mpsc::channel();
    let (to_canary, from_main) = mpsc::channel::<()>();
    let canary = thread::spawn(move || {
        let before = File::open("/");
        let _ = to_main.send(TaskId::current());
        let _ = from_main.recv();
        (before, File::open("/"))
    });
    let identity =
        Identity { actor: Actor { role: role::CANARY, ..Actor::default() }, ..Identity::default() };
    let labelled = requests.enrol(from_canary.recv()?, identity);
    drop(to_canary);
    let (before, after) = canary.join().map_err(|_| anyhow!("the canary's thread failed"))?;
    labelled?;
    before.context("the canary failed before it was guarded")?;
    match after {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        _ => bail!(
            "the kernel did not deny the canary\n  fix: check that `bpf` is in /sys/kernel/security/lsm"
        ),
    }
}

/// The pids of the processes that are some agent's runtime.
pub fn runtimes() -> Result<Vec<u32>> {
    let mut requests = LabelRequests::open()?;
    let pids = procfs::process::all_processes()?.flatten().map(|it| it.pid.cast_unsigned());
    Ok(pids.filter(|pid| matches!(requests.identify(TaskId::leader(*pid)), Ok(Some(found)) if found.actor.role == role::RUNTIME)).collect())
}
