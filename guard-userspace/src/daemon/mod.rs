//! Connects the engine to the sockets, the kernel, the store and the exporters, on one thread and with no privilege.

#![forbid(unsafe_code)]

mod administer;
mod clock;
mod configure;
mod confine;
mod egress;
mod egress_watch;
mod environments;
mod executor;
mod export;
mod lines;
mod listen;
mod manager;
mod messages;
mod owners;
mod policies;
mod scrape;
mod serve;
mod state_folder;
mod status;
mod tracker;
mod work;

use std::cell::RefCell;
use std::fs;
use std::process::Child;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use guard_engine::guard::{Guard, Input, Use};
use guard_engine::redact;
use jiff::Timestamp;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::{LocalSet, spawn_blocking, spawn_local};
use tokio::time::{MissedTickBehavior, interval};

use self::clock::Clock;
use self::executor::{Daemon, Shared};
use self::export::Exporters;
use self::listen::Listener;
use self::manager::ServiceManager;
use self::policies::PolicyQueue;
use self::state_folder::{Lock, Opened};
use self::tracker::RemoteTracker;
use crate::helper::Helper;
use crate::kernel::{code_pages, heap};
use crate::paths;

const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_TREE_SWEEP: u64 = 30;
const TICKS_PER_HOUSEKEEPING: u64 = 5;
const TICKS_PER_RETENTION: u64 = 600;

/// Runs until SIGTERM or SIGINT.
pub fn run() -> Result<()> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let (helper, process) = Helper::spawn()?;
    let manager = ServiceManager::connect();
    let unconfined = confine::confine()?;
    unconfined.iter().for_each(|warning| tracing::warn!("{warning}"));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(16)
        .build()?;
    let outcome = LocalSet::new().block_on(&runtime, serve(helper, process, manager, unconfined));
    runtime.shutdown_background();
    outcome
}

fn open(helper: Helper, unconfined: Option<String>) -> Result<(Shared, Lock)> {
    let ((config, settings), config_error) = configure::read_at_start(&helper)?;
    let started = Timestamp::now();
    let Opened { lock, writer, loader, restored, key, gaps, inputs, warnings, started_empty } =
        state_folder::open(started)?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let purpose = Use::Live { key: Box::new(key.clone()), boot: boot.chars().take(8).collect() };
    let (outcomes, mut arrived) = mpsc::unbounded_channel();
    let exporters = Exporters::new()?;
    let daemon = |own: Weak<RefCell<Daemon>>| Daemon {
        newest_story: watch::Sender::new(restored.last_story),
        guard: Guard::new(purpose, settings, restored, started),
        config: Arc::new(config),
        config_error,
        config_warnings: Vec::new(),
        unconfined,
        tracker: RemoteTracker::without_probes(helper),
        policies: PolicyQueue::new(move |outcome| {
            if let Some(shared) = own.upgrade() {
                shared.borrow_mut().take_policy_outcome(outcome);
            }
        }),
        state_warnings: warnings,
        unenrolled: Default::default(),
        egress: Default::default(),
        refused_baselines: Default::default(),
        has_served_operator: false,
        environments: Default::default(),
        started_empty,
        clock: Clock::new(started),
        loader,
        writer,
        exporters,
        key: key.public(),
        enforce_flag: paths::enforce_flag(),
        started,
        gaps,
        outcomes,
        requests: Default::default(),
    };
    let shared = Rc::new_cyclic(|own| RefCell::new(daemon(own.clone())));
    inputs.into_iter().for_each(|input| shared.borrow_mut().feed(input));
    // The patterns are compiled now, so that the first call does not wait for them.
    redact::secrets("token=a");
    let own = Rc::clone(&shared);
    spawn_local(async move {
        while let Some(outcome) = arrived.recv().await {
            let daemon = &mut *own.borrow_mut();
            daemon.writer.take_losses().into_iter().chain([outcome]).for_each(|it| daemon.feed(it));
        }
    });
    Ok((shared, lock))
}

async fn serve(
    helper: Helper,
    mut process: Child,
    manager: ServiceManager,
    unconfined: Option<String>,
) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (mut hangup, mut child) = (signal(SignalKind::hangup())?, signal(SignalKind::child())?);
    // With a handler, a write past a limit on file size fails as on a full disk, and ends nothing.
    let _ = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;

    let (shared, lock) = open(helper.clone(), unconfined)?;
    configure::start(&shared).await?;
    spawn_local(egress::serve(Rc::clone(&shared), Listener::bind(&paths::egress_socket(), None)?));
    let agents = Listener::bind(&paths::agent_socket(), Some(helper))?;
    let administrators = Listener::bind(&paths::admin_socket(), None)?;
    spawn_local(serve::agents(Rc::clone(&shared), agents));
    spawn_local(serve::administrators(Rc::clone(&shared), administrators));
    let mut metrics = scrape::MetricsListener::default();
    metrics.follow(&shared).await;
    manager.notify(NotifyState::Ready);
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
                    manager.notify(NotifyState::Watchdog);
                }
                if count % TICKS_PER_HOUSEKEEPING == 0 {
                    metrics.follow(&shared).await;
                }
                count += 1;
            }
            _ = hangup.recv() => {
                // A refusal is logged, and shown by `status`.
                let shared = Rc::clone(&shared);
                spawn_local(async move { configure::reload(&shared).await });
            }
            () = configure::RELOADED.notified() => metrics.follow(&shared).await,
            _ = child.recv() => if process.try_wait()?.is_some() { break },
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    manager.notify(NotifyState::Stopping);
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
    if let Some(status) = process.try_wait()? {
        bail!(
            "the daemon's helper ended with {status}\n  fix: start the daemon again, as turnguard.service does by itself"
        );
    }
    Ok(())
}

fn tick(daemon: &mut Daemon, lock: &Lock, count: u64) {
    if count.is_multiple_of(TICKS_PER_HOUSEKEEPING) {
        daemon.drain(None);
        lock.touch();
        daemon.tracker.tick();
        if std::mem::take(&mut daemon.has_served_operator) {
            spawn_blocking(|| {
                heap::give_back();
                code_pages::give_back();
            });
        }
        if let Some(maps) =
            daemon.tracker.maps.as_ref().ok().filter(|it| it.policies.is_sweep_due())
        {
            let (maps, helper) = (Arc::clone(&maps.policies), daemon.tracker.helper.clone());
            spawn_local(Rc::clone(&daemon.policies).sweep(maps, helper));
        }
    } else {
        daemon.drain_events();
    }
    if let Ok(maps) = &daemon.tracker.maps
        && count.is_multiple_of(TICKS_PER_TREE_SWEEP)
        && maps.policies.has_trees()
    {
        spawn_local(policies::sweep_trees(
            Arc::clone(&maps.policies),
            daemon.tracker.helper.clone(),
        ));
    }
    daemon.feed(Input::Tick);
    daemon.writer.retry_sessions();
    if count.is_multiple_of(TICKS_PER_RETENTION) || daemon.writer.wants_retention() {
        daemon.writer.retain(daemon.config.retention, Timestamp::now());
    }
}
