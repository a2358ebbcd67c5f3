//! Puts the configuration in force, and opens the probes: at a start, at a reload, and again after that has failed.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use guard_engine::guard::Input;
use jiff::Timestamp;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, Notify};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::timeout;

use super::executor::{Shared, ask};
use crate::config::Config;
use crate::kernel::{self, Probes, Unit};
use crate::paths;

/// After the probes have failed to open, each pause before another try is twice as long, from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LAST_PAUSE: Duration = Duration::from_secs(1800);

/// Its steps wait for other threads, and must not interleave with those of another change.
static CONFIGURING: Mutex<()> = Mutex::const_new(());
static PROBES_WANTED: Notify = Notify::const_new();
pub static RELOADED: Notify = Notify::const_new();

pub async fn start(shared: &Shared) -> Result<()> {
    let config = Arc::clone(&shared.borrow().config);
    if !(config.kernel.probes && open_probes(shared).await) {
        if let Err(cause) = &shared.borrow().tracker.probes {
            tracing::warn!("effects are not judged: {cause}");
        }
        if config.kernel.probes {
            spawn_local(retry_probes(shared.clone()));
        }
    }
    apply(shared, config).await
}

/// A configuration that is refused leaves the one in force as it is.
pub async fn reload(shared: &Shared) -> Result<()> {
    let _alone = CONFIGURING.lock().await;
    let before = Arc::clone(&shared.borrow().config);
    let outcome = async {
        let config = spawn_blocking(|| Config::load(&paths::config())).await??;
        ensure!(
            config.kernel.probes == before.kernel.probes,
            "`probes` changes only at a start\n  fix: run `systemctl restart turnguard`"
        );
        match apply(shared, Arc::new(config)).await {
            Err(error) => apply(shared, before).await.and(Err(error)),
            applied => applied,
        }
    };
    let outcome = outcome.await.context("the configuration was not reloaded");
    let daemon = &mut *shared.borrow_mut();
    daemon.config_error = outcome.as_ref().err().map(|error| format!("{error:#}"));
    match &daemon.config_error {
        Some(error) => tracing::error!("{error}"),
        None => tracing::info!("reloaded the configuration"),
    }
    daemon.writer.retain(daemon.config.retention, Timestamp::now());
    RELOADED.notify_one();
    PROBES_WANTED.notify_one();
    outcome
}

async fn apply(shared: &Shared, config: Arc<Config>) -> Result<()> {
    let own = Arc::clone(&config);
    let (settings, homes) = spawn_blocking(move || (own.settings(), kernel::homes())).await?;
    let settings = settings?;
    ask(shared, |request| Input::Configure(request, settings)).await?;
    let search = {
        let daemon = &mut *shared.borrow_mut();
        daemon.config = Arc::clone(&config);
        daemon.exporters.write_findings_to(config.export.ocsf.as_ref())?;
        let names = Vec::from_iter(daemon.guard.agent_names());
        let units = Vec::from_iter(names.iter().filter_map(|&(name, agent)| {
            let own = config.agents.get(name)?;
            Some(Unit { agent, cgroup: own.enrolled_cgroup()?, workspace: own.workspace.clone() })
        }));
        daemon.tracker.configure_ancestry(&config.kernel.launchers, &units);
        let probes = daemon.tracker.probes.as_mut().ok();
        probes
            .map(|it| it.configure((&config.kernel, &config.grants), &units, &names, homes))
            .transpose()?
    };
    spawn_local(check_users(shared.clone()));
    if let Some(search) = search { search.await } else { Ok(()) }
}

/// Looks up the users that the configuration names, for `status`. The name service may be slow, so nothing waits long.
pub async fn check_users(shared: Shared) {
    let config = Arc::clone(&shared.borrow().config);
    let looked_up = timeout(Duration::from_secs(2), spawn_blocking(move || config.warnings()));
    if let Ok(Ok(warnings)) = looked_up.await {
        shared.borrow_mut().config_warnings = warnings;
    }
}

/// Says whether they are open.
async fn open_probes(shared: &Shared) -> bool {
    let config = Arc::clone(&shared.borrow().config);
    let opened = async {
        let own = Arc::clone(&config);
        spawn_blocking(move || Probes::load(&own.kernel)).await??;
        let probes = Probes::open(&config.kernel)?;
        #[expect(
            deprecated,
            reason = "its successor is unsafe, and an owned descriptor is sound here"
        )]
        let wakeup =
            AsyncFd::with_interest(probes.wakeup().try_clone_to_owned()?, Interest::READABLE)?;
        spawn_local(drain_on_wakeup(shared.clone(), wakeup));
        anyhow::Ok(probes)
    };
    let opened = opened.await.map_err(|error| format!("{error:#}"));
    shared.borrow_mut().tracker.probes = opened;
    shared.borrow().tracker.probes.is_ok()
}

async fn retry_probes(shared: Shared) {
    let mut pause = FIRST_PAUSE;
    loop {
        let _ = timeout(pause, PROBES_WANTED.notified()).await;
        pause = LAST_PAUSE.min(2 * pause);
        let _alone = CONFIGURING.lock().await;
        let config = Arc::clone(&shared.borrow().config);
        shared
            .borrow_mut()
            .tracker
            .unconfigured
            .get_or_insert("the probes are being opened".into());
        let is_open = shared.borrow().tracker.probes.is_ok();
        if is_open || open_probes(&shared).await {
            let fault = apply(&shared, config).await.err().map(|error| format!("{error:#}"));
            shared.borrow_mut().tracker.unconfigured.clone_from(&fault);
            if fault.is_none() {
                return tracing::info!("the probes are open now, so effects are judged");
            }
        }
    }
}

async fn drain_on_wakeup(shared: Shared, wakeup: AsyncFd<OwnedFd>) {
    while let Ok(mut ready) = wakeup.readable().await {
        ready.clear_ready();
        shared.borrow_mut().drain_events();
        tokio::task::yield_now().await;
    }
}
