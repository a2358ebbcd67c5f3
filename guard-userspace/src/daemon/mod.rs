//! Wires the channels, the engine, the kernel and the store together, on one thread.

#![forbid(unsafe_code)]

mod administer;
mod agent;
mod calls;
mod case;
mod conversation;
mod core;
mod effects;
mod export;
mod host;
mod ledger;
mod lines;
mod listen;
mod loopback;
mod messages;
mod precedent;
mod results;
mod serve;
mod shelf;
mod state_folder;
mod status;

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{MissedTickBehavior, interval};

use self::core::Core;
use self::listen::Listener;
use crate::config::Config;
use crate::paths;

const TICK: Duration = Duration::from_secs(1);

type Shared = Rc<RefCell<Core>>;

/// Runs until SIGTERM or SIGINT.
pub fn run() -> Result<()> {
    let config = Config::load(&paths::config())?;
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .build()?;
    let outcome = LocalSet::new().block_on(&runtime, serve(config));
    runtime.shutdown_background();
    outcome
}

async fn serve(config: Config) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    // With a handler, a write past a limit on file size fails as on a full disk, and ends nothing.
    let _ = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;

    let core = Rc::new(RefCell::new(Core::open(config)?));
    let wakeup =
        core.borrow().host.tracker.wakeup().map(|fd| fd.try_clone_to_owned()).transpose()?;
    #[expect(deprecated, reason = "its successor is unsafe, and an owned descriptor is sound here")]
    let wakeup = wakeup.map(|fd| AsyncFd::with_interest(fd, Interest::READABLE)).transpose()?;
    spawn_local(serve::agents(Rc::clone(&core), Listener::bind(&paths::agent_socket())?));
    spawn_local(serve::administrators(Rc::clone(&core), Listener::bind(&paths::admin_socket())?));
    let mut metrics = export::Endpoint::default();
    metrics.follow(&core).await;
    notify(NotifyState::Ready);
    tracing::info!("turnguard {} is ready", env!("CARGO_PKG_VERSION"));

    let mut watchdog_micros = 0;
    let watched = sd_notify::watchdog_enabled(false, &mut watchdog_micros);
    let ticks_per_sign_of_life = (Duration::from_micros(watchdog_micros).as_secs() / 4).max(1);
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let reloaded = Rc::clone(&core.borrow().reloaded);
    let mut count = 0;
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                core.borrow_mut().tick(count);
                if watched && count % ticks_per_sign_of_life == 0 {
                    notify(NotifyState::Watchdog);
                }
                count += 1;
            }
            () = readable(wakeup.as_ref()) => {
                core.borrow_mut().drain();
                tokio::task::yield_now().await;
            }
            // A refusal is logged, and shown by `status`.
            _ = hangup.recv() => drop(core.borrow_mut().reload()),
            () = reloaded.notified() => metrics.follow(&core).await,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    notify(NotifyState::Stopping);
    core.borrow_mut().stop();
    core.borrow().host.shelf.exporters.flush();
    Ok(())
}

async fn readable(fd: Option<&AsyncFd<OwnedFd>>) {
    if let Some(fd) = fd
        && let Ok(mut ready) = fd.readable().await
    {
        return ready.clear_ready();
    }
    std::future::pending().await
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::debug!("cannot notify the service manager: {error}");
    }
}
