//! Live proofs that the kernel denies. Each has a thread do something, labels it as an agent without precedent, and has
//! it try again.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use guard_common::label::{Actor, Identity, role};

use super::gate::Gate;
use super::request::{LabelRequests, TaskId};
use crate::paths;

/// Says whether it was denied once it had the role.
fn is_denied(role: u32, act: impl Fn() -> io::Result<()> + Send) -> Result<bool> {
    let mut requests = LabelRequests::open()?;
    let (to_main, from_canary) = mpsc::channel();
    let (to_canary, from_main) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let canary = scope.spawn(move || {
            let before = act();
            let _ = to_main.send(TaskId::current());
            let _ = from_main.recv();
            (before, act())
        });
        let identity =
            Identity { actor: Actor { role, ..Actor::default() }, ..Identity::default() };
        let labelled = from_canary.recv().map(|task| requests.enrol(task, identity));
        drop(to_canary);
        let (before, after) = canary.join().map_err(|_| anyhow!("the canary's thread failed"))?;
        labelled??;
        before.context("the canary failed before it was guarded")?;
        Ok(after.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied))
    })
}

/// The hooks deny an open.
pub fn open() -> Result<()> {
    // Without BPF LSM the kernel may skip one.
    for _ in 0..3 {
        if is_denied(role::CANARY, || File::open("/").map(drop))? {
            return Ok(());
        }
    }
    Err(anyhow!(
        "the kernel did not deny the canary\n  fix: check that `bpf` is in /sys/kernel/security/lsm"
    ))
}

/// A new thread has its parent's label though the hook on forks passed it over, and the cgroup's hook denies its connect.
pub fn child_and_connect() -> Result<()> {
    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("the canary has no loopback")?;
    let address = listener.local_addr()?;
    let connect = || {
        let child = thread::Builder::new().spawn(move || TcpStream::connect(address).map(drop))?;
        child.join().unwrap_or(Ok(()))
    };
    ensure!(
        is_denied(role::UNSEEN_CANARY, connect)?,
        "the kernel did not deny the connect of the canary's child\n  fix: run `turnguard doctor --fix`, and reboot"
    );
    Ok(())
}

/// Whether a gate denies an open for writing that the hook on opens passed over.
fn is_held(file: &Path) -> Result<bool> {
    // The daemon can put a link in the flag's place.
    let mut options = File::options();
    options.append(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    is_denied(role::UNSEEN_CANARY, || options.open(file).map(drop))
}

/// The helper's gate is up. It holds the enforce flag last, once it has searched for all else.
pub fn helpers_gate() -> Result<()> {
    ensure!(
        is_held(&paths::enforce_flag())?,
        "the daemon's helper does not hold credentials at its gate\n  fix: `systemctl restart turnguard`, then see `journalctl -u turnguard`"
    );
    Ok(())
}

/// A gate would work on this kernel.
pub fn own_gate() -> Result<()> {
    let (gate, folder) = (Gate::new()?, tempfile::tempdir_in("/run")?);
    let file = folder.path().join(".bashrc");
    gate.hold(File::create(&file)?)?;
    ensure!(
        is_held(&file)?,
        "a gate did not deny the canary\n  fix: run `turnguard doctor --fix`, and reboot"
    );
    Ok(())
}
