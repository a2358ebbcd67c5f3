//! The helper's life: a thread for each line that the daemon opens, until the daemon ends.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::{io, panic, process, thread};

use anyhow::{Result, ensure};
use rustix::fs::{FileType, fstat};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

use super::service::{Reply, Service};
use super::wire::Wire;

/// Past this many requests at once, a new one fails.
const MAX_LINES: usize = 1024;

pub fn run() -> Result<()> {
    let door = io::stdin().as_fd().try_clone_to_owned()?;
    ensure!(
        FileType::from_raw_mode(fstat(&door)?.st_mode).is_socket(),
        "only the daemon starts its helper\n  fix: run `turnguard daemon`"
    );
    rustix::thread::set_name(c"turnguard")?;
    outlast_signals()?;
    // The daemon ends with its helper and is restarted, which is better than running on with a dead line.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit(1)
    }));

    let (mut door, service) = (Wire(door.into()), Arc::new(Service::new()));
    while let Ok(((), lines)) = door.receive() {
        for line in lines.into_iter().filter(|_| Arc::strong_count(&service) <= MAX_LINES) {
            let service = Arc::clone(&service);
            let _ = thread::Builder::new().spawn(move || serve(&service, line));
        }
    }
    Ok(())
}

/// A signal to the whole unit or terminal is for the daemon, which needs its helper until it has stopped.
fn outlast_signals() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _context = runtime.enter();
    // A handler stays for good, with or without the runtime.
    for kind in [Signal::TERM, Signal::INT, Signal::HUP, Signal::XFSZ] {
        drop(signal(SignalKind::from_raw(kind.as_raw()))?);
    }
    Ok(())
}

/// Anything but a request closes the line.
fn serve(service: &Service, line: OwnedFd) -> Result<()> {
    let (mut wire, mut findings) = (Wire(line.into()), None);
    loop {
        let (request, descriptors) = wire.receive()?;
        match service.answer(request, descriptors, &mut findings) {
            Ok(Reply { value, descriptors }) => {
                let descriptors = Vec::from_iter(descriptors.iter().map(AsFd::as_fd));
                wire.send(&Ok::<_, ()>(value), &descriptors)?;
            }
            Err(error) => wire.send(&Err::<(), _>(format!("{error:#}")), &[])?,
        }
    }
}
