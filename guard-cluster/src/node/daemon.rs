//! Runs the daemon as a child, as systemd does on other hosts.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use turnguard::admin::{self, EffectCoverage, Request, Status};
use turnguard::clients::INSTALLED;
use turnguard::config::Config;
use turnguard::paths;

use super::{ClusterNode, NodeArgs, RETRY};

pub async fn ask<T: DeserializeOwned + Send + 'static>(request: Request) -> Result<T> {
    spawn_blocking(|| admin::ask(request)).await?
}

async fn set_mode(switch: &str) -> Result<()> {
    ensure!(
        Command::new(INSTALLED).args(["enforce", switch]).status().await?.success(),
        "cannot turn enforce {switch}"
    );
    Ok(())
}

/// Audit comes first, since it is the way out when all else fails.
pub async fn prepare(args: &NodeArgs) -> Result<()> {
    if !args.enforce {
        set_mode("off").await?;
    }
    let text = toml::to_string(&serde_json::from_str::<toml::Table>(&args.config)?)?;
    let config = Config::parse(&text).context("the chart's value `config` is invalid")?;
    ensure!(
        config.proxied().is_empty(),
        "pods cannot have the egress proxy\n  fix: take `egress` and `secrets` out of the chart's value `config`"
    );
    // Kubernetes makes the folder writable by all, and the helper does as root what this file says.
    let folder = paths::config().with_file_name("");
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    Ok(turnguard::files::replace_private(&paths::config(), text.as_bytes(), false)?)
}

pub async fn keep_running(node: &ClusterNode, running: &mut Option<Child>) -> Result<Infallible> {
    loop {
        let daemon = running.insert(Command::new(INSTALLED).arg("daemon").spawn()?);
        let ended = tokio::select! {
            ended = daemon.wait() => ended,
            () = await_readiness(node) => daemon.wait().await,
        };
        node.has_daemon.store(false, Ordering::Relaxed);
        eprintln!("warning: the daemon ended with {}", ended?);
        sleep(RETRY).await;
    }
}

async fn await_readiness(node: &ClusterNode) {
    loop {
        sleep(RETRY / 10).await;
        let Ok(Status { coverage, .. }) = ask(Request::Status).await else { continue };
        if !matches!(coverage, EffectCoverage::Unseen { .. })
            && (!node.args.enforce || set_mode("on").await.is_ok())
        {
            break;
        }
        sleep(RETRY * 5).await;
    }
    node.baselines.lock().await.forget();
    node.has_daemon.store(true, Ordering::Relaxed);
    node.changed.notify_one();
}

pub async fn stop(running: Option<Child>) -> Result<()> {
    let Some(mut daemon) = running else { return Ok(()) };
    if let Some(pid) = daemon.id().and_then(|it| Pid::from_raw(it.cast_signed())) {
        kill_process(pid, Signal::TERM)?;
    }
    Ok(daemon.wait().await.map(drop)?)
}
