//! Puts the configuration in force, and opens the probes: at a start, at a reload, and again after that has failed.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use guard_engine::guard::{Answer, Input};
use guard_engine::pods::Container;
use guard_engine::settings::Settings;
use jiff::Timestamp;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, Notify};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::timeout;

use super::egress;
use super::executor::{Shared, ask};
use super::tracker::RemoteTracker;
use crate::config::Config;
use crate::containers;
use crate::helper::{Helper, HelperRequest};

/// After the probes have failed to open, each pause before another try is twice as long, from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LAST_PAUSE: Duration = Duration::from_secs(1800);

/// Its steps wait for other threads, and must not interleave with those of another change.
static CONFIGURING: Mutex<()> = Mutex::const_new(());
static PROBES_WANTED: Notify = Notify::const_new();
pub static RELOADED: Notify = Notify::const_new();

/// The helper reads the file, which may be root's alone.
fn read(helper: &Helper, request: &HelperRequest) -> Result<(Config, Settings)> {
    let (text, _) = helper.line()?.exchange::<String>(request, &[])?;
    let config = Config::parse(&text)?;
    config.settings().map(|settings| (config, settings))
}

/// With a warning, if it is the last valid one.
pub fn read_at_start(helper: &Helper) -> Result<((Config, Settings), Option<String>)> {
    let newest = read(helper, &HelperRequest::ReadConfiguration);
    newest.map(|read| (read, None)).or_else(|error| last_valid(helper, error))
}

fn last_valid(
    helper: &Helper,
    error: anyhow::Error,
) -> Result<((Config, Settings), Option<String>)> {
    let warning = format!("the last valid configuration is in force: {error:#}");
    let last = read(helper, &HelperRequest::ReadLastValidConfiguration).map_err(|_| error)?;
    tracing::error!("{warning}");
    Ok((last, Some(warning)))
}

fn in_force(shared: &Shared) -> (Arc<Config>, Settings) {
    (Arc::clone(&shared.borrow().config), shared.borrow().guard.settings().clone())
}

pub async fn start(shared: &Shared) -> Result<()> {
    let wanted = shared.borrow().config.kernel.probes;
    if !(wanted && open_probes(shared).await) {
        if let Err(cause) = &shared.borrow().tracker.maps {
            tracing::warn!("effects are not judged: {cause}");
        }
        if wanted {
            spawn_local(retry_probes(shared.clone()));
        }
    }
    let Err(error) = apply(shared, in_force(shared), false).await else { return Ok(()) };
    let ((config, settings), warning) = last_valid(&shared.borrow().tracker.helper, error)?;
    shared.borrow_mut().config_error = warning;
    apply(shared, (Arc::new(config), settings), false).await
}

/// A configuration that is refused leaves the one in force as it is.
pub async fn reload(shared: &Shared) -> Result<()> {
    let _alone = CONFIGURING.lock().await;
    let (before, helper) = (in_force(shared), shared.borrow().tracker.helper.clone());
    let outcome = async {
        let newest = move || {
            let newest = read(&helper, &HelperRequest::ReadConfiguration)?;
            newest.0.check_grants().map(|_| newest)
        };
        let (config, settings) = spawn_blocking(newest).await??;
        ensure!(
            config.kernel.probes == before.0.kernel.probes,
            "`probes` changes only at a start\n  fix: run `systemctl restart turnguard`"
        );
        match apply(shared, (Arc::new(config), settings), true).await {
            Err(error) => apply(shared, before, false).await.and(Err(error)),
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

/// `newest` says that the configuration is the one that the helper read last, and not the one in force.
async fn apply(
    shared: &Shared,
    (config, settings): (Arc<Config>, Settings),
    newest: bool,
) -> Result<()> {
    ask(shared, |request| Input::Configure(request, settings)).await?;
    shared.borrow_mut().config = Arc::clone(&config);
    spawn_local(check_users(shared.clone()));
    take_containers(shared, false).await?;
    // A unit's processes are labelled only once the kernel has their policy.
    let (policies, helper) =
        (Rc::clone(&shared.borrow().policies), shared.borrow().tracker.helper.clone());
    policies.settled(None).await;
    let agents = shared.borrow().guard.agent_names().map(|(name, id)| (name.into(), id)).collect();
    let (host_names, _) =
        helper.ask_slowly::<Vec<_>>(HelperRequest::Configure { newest, agents }).await?;
    if let Err(error) = egress::follow_configuration(shared) {
        tracing::error!("the egress proxy has no stand-in: {error:#}");
    }
    let daemon = &mut *shared.borrow_mut();
    daemon.environments = Default::default();
    daemon.tracker.meet_hosts(&host_names);
    daemon.tracker.tick();
    daemon.exporters.send_to_collector(config.export.otlp.as_ref())?;
    daemon.exporters.write_findings_to(config.export.ocsf.as_ref(), &helper)
}

/// Enrols the containers that the node lists now. Returns why each of the others is not, by its id.
pub async fn follow_containers(shared: &Shared) -> Result<BTreeMap<String, String>> {
    let _alone = CONFIGURING.lock().await;
    take_containers(shared, true).await
}

async fn take_containers(shared: &Shared, at_once: bool) -> Result<BTreeMap<String, String>> {
    let (policies, helper) =
        (Rc::clone(&shared.borrow().policies), shared.borrow().tracker.helper.clone());
    let (listed, _) = helper.ask_slowly::<Vec<Container>>(HelperRequest::ReadContainers).await?;
    let listed = listed.into_iter().map(|it| (containers::tree(&it), it)).collect();
    let Answer::Containers(taken) =
        ask(shared, |request| Input::Containers(request, listed)).await?
    else {
        bail!("the engine named no agents")
    };
    let (mut agents, mut refused) = (BTreeMap::new(), BTreeMap::new());
    for (id, agent) in taken {
        match agent {
            Ok(agent) => {
                policies.settled(Some(agent)).await;
                refused
                    .extend(shared.borrow().guard.policy_error(agent).map(|it| (id.clone(), it)));
                agents.insert(id, agent);
            }
            Err(cause) => _ = refused.insert(id, cause),
        }
    }
    helper.ask_slowly::<()>(HelperRequest::EnrolContainers { agents, at_once }).await?;
    Ok(refused)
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
    let helper = shared.borrow().tracker.helper.clone();
    let opened = async {
        let (maps, coverage) = RemoteTracker::borrow_maps(helper).await?;
        #[expect(
            deprecated,
            reason = "its successor is unsafe, and an owned descriptor is sound here"
        )]
        let wakeup =
            AsyncFd::with_interest(maps.wakeup().try_clone_to_owned()?, Interest::READABLE)?;
        spawn_local(drain_on_wakeup(shared.clone(), wakeup));
        anyhow::Ok((maps, coverage))
    };
    let opened = opened.await;
    shared.borrow_mut().tracker.take_maps(opened);
    shared.borrow().tracker.maps.is_ok()
}

async fn retry_probes(shared: Shared) {
    let mut pause = FIRST_PAUSE;
    loop {
        let _ = timeout(pause, PROBES_WANTED.notified()).await;
        pause = LAST_PAUSE.min(2 * pause);
        let _alone = CONFIGURING.lock().await;
        shared
            .borrow_mut()
            .tracker
            .unconfigured
            .get_or_insert("the probes are being opened".into());
        let is_open = shared.borrow().tracker.maps.is_ok();
        if is_open || open_probes(&shared).await {
            let fault = apply(&shared, in_force(&shared), false)
                .await
                .err()
                .map(|error| format!("{error:#}"));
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
