//! Connects the engine to the sockets, the kernel, the store and the exporters, on one thread.

#![forbid(unsafe_code)]

mod administer;
mod clock;
mod configure;
mod executor;
mod export;
mod lines;
mod listen;
mod loopback;
mod messages;
mod scrape;
mod serve;
mod state_folder;
mod status;
mod work;

use std::cell::RefCell;
use std::fs;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use guard_engine::guard::{Guard, Input, Use};
use guard_engine::redact;
use jiff::Timestamp;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{MissedTickBehavior, interval};

use self::clock::Clock;
use self::executor::{Daemon, Shared};
use self::export::Exporters;
use self::listen::Listener;
use self::state_folder::{Lock, Opened};
use crate::config::Config;
use crate::kernel::Tracker;
use crate::paths;

const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_HOUSEKEEPING: u64 = 5;
const TICKS_PER_RETENTION: u64 = 600;

/// Runs until SIGTERM or SIGINT.
pub fn run() -> Result<()> {
    let config = Config::load(&paths::config())?;
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(16)
        .build()?;
    let outcome = LocalSet::new().block_on(&runtime, serve(config));
    runtime.shutdown_background();
    outcome
}

fn open(config: Config) -> Result<(Shared, Lock)> {
    let started = Timestamp::now();
    let Opened { lock, writer, loader, restored, key, gaps, inputs, warnings } =
        state_folder::open(started)?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let purpose = Use::Live { key: Box::new(key.clone()), boot: boot.chars().take(8).collect() };
    let (outcomes, mut arrived) = mpsc::unbounded_channel();
    let mut daemon = Daemon {
        newest_story: watch::Sender::new(restored.last_story),
        guard: Guard::new(purpose, config.settings()?, restored, started),
        config: Arc::new(config),
        config_error: None,
        config_warnings: Vec::new(),
        tracker: Tracker::without_probes("the configuration turns the probes off"),
        state_warnings: warnings,
        clock: Clock::new(started),
        loader,
        writer,
        exporters: Exporters::new()?,
        key: key.public(),
        enforce_flag: paths::enforce_flag(),
        started,
        gaps,
        runtimes: Default::default(),
        outcomes,
        requests: Default::default(),
    };
    inputs.into_iter().for_each(|input| daemon.feed(input));
    // The patterns are compiled now, so that the first call does not wait for them.
    redact::secrets("");
    let shared = Rc::new(RefCell::new(daemon));
    let own = Rc::clone(&shared);
    spawn_local(async move {
        while let Some(outcome) = arrived.recv().await {
            let daemon = &mut *own.borrow_mut();
            daemon.writer.take_losses().into_iter().chain([outcome]).for_each(|it| daemon.feed(it));
        }
    });
    Ok((shared, lock))
}

async fn serve(config: Config) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    // With a handler, a write past a limit on file size fails as on a full disk, and ends nothing.
    let _ = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;

    let (shared, lock) = open(config)?;
    configure::start(&shared).await?;
    spawn_local(serve::agents(Rc::clone(&shared), Listener::bind(&paths::agent_socket())?));
    spawn_local(serve::administrators(Rc::clone(&shared), Listener::bind(&paths::admin_socket())?));
    let mut metrics = scrape::Endpoint::default();
    metrics.follow(&shared).await;
    notify(NotifyState::Ready);
    tracing::info!("turnguard {} is ready", env!("CARGO_PKG_VERSION"));

    let mut watchdog_micros = 0;
    let watched = sd_notify::watchdog_enabled(false, &mut watchdog_micros);
    let ticks_per_sign_of_life = (Duration::from_micros(watchdog_micros).as_secs() / 4).max(1);
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut count = 0;
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                tick(&mut shared.borrow_mut(), &lock, count);
                if watched && count % ticks_per_sign_of_life == 0 {
                    notify(NotifyState::Watchdog);
                }
                count += 1;
            }
            _ = hangup.recv() => {
                // A refusal is logged, and shown by `status`.
                let shared = Rc::clone(&shared);
                spawn_local(async move { configure::reload(&shared).await });
            }
            () = configure::RELOADED.notified() => metrics.follow(&shared).await,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    notify(NotifyState::Stopping);
    executor::catch_up(&shared).await;
    // Nothing may run between the last inputs and the exit, or an answer could rest on what was never stored.
    let daemon = &mut *shared.borrow_mut();
    daemon.drain(None);
    daemon.feed(Input::Stop);
    if let Err(error) = daemon.writer.finish() {
        tracing::error!("{error:#}");
    }
    lock.mark_stopped();
    daemon.exporters.flush();
    Ok(())
}

fn tick(daemon: &mut Daemon, lock: &Lock, count: u64) {
    if count.is_multiple_of(TICKS_PER_HOUSEKEEPING) {
        daemon.drain(None);
        lock.touch();
        if let Err(error) = daemon.tracker.tick() {
            tracing::warn!("{error:#}");
        }
    } else {
        daemon.drain_events();
    }
    daemon.feed(Input::Tick);
    daemon.writer.retry_sessions();
    if count.is_multiple_of(TICKS_PER_RETENTION) || daemon.writer.wants_retention() {
        daemon.writer.retain(daemon.config.retention, Timestamp::now());
    }
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::debug!("cannot notify the service manager: {error}");
    }
}
