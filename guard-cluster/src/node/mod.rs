//! The DaemonSet's process. It keeps the daemon and the NRI plugin running, and ties them to the API server.

mod baselines;
mod daemon;
mod events;
mod health;

use std::convert::Infallible;
use std::fs;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use guard_engine::pods::BASELINE_LABEL;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, Notify};
use tokio::time::{sleep, timeout};

use self::baselines::NodeBaselines;
use self::events::EventWriter;
use crate::host::{self, PluginClaim};
use crate::notice::{self, PluginNotice};
use crate::uninstall::{self, DaemonSetArgs};

const RETRY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct NodeArgs {
    #[command(flatten)]
    daemon_set: DaemonSetArgs,
    /// This pod's name
    #[arg(long, value_name = "NAME", env = "TURNGUARD_POD")]
    pod: String,
    /// Apply decisions, and let no labelled container start unguarded
    #[arg(long)]
    enforce: bool,
    /// Under enforce, let no container start whose agent is not sealed
    #[arg(long)]
    require_baseline: bool,
    /// The daemon's configuration, as JSON
    #[arg(long, value_name = "JSON", env = "TURNGUARD_CONFIG", default_value = "{}")]
    config: String,
}

struct ClusterNode {
    args: NodeArgs,
    /// The daemon answers, in the mode that was asked for.
    has_daemon: AtomicBool,
    baselines: Mutex<NodeBaselines>,
    /// The containers or the ConfigMaps have changed.
    changed: Notify,
    events: EventWriter,
}

pub async fn run(args: NodeArgs) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let prepared = async { host::install(args.enforce).and(daemon::prepare(&args).await) }.await;
    let client = Client::try_default().await.context("cannot use the pod's service account")?;
    let (store, writer) = reflector::store();
    let node = Arc::new(ClusterNode {
        events: EventWriter::new(client.clone(), &args.pod),
        args,
        has_daemon: AtomicBool::new(false),
        baselines: Mutex::new(NodeBaselines::new(store)),
        changed: Notify::new(),
    });
    let mut running = None;
    let work = async {
        if let Err(error) = prepared {
            // A pod that has crashed would not be there to clean its node at a removal. So it stays, and is never ready.
            eprintln!("error: {error:#}");
            return pending().await;
        }
        tokio::select! {
            failed = daemon::keep_running(&node, &mut running) => failed,
            failed = keep_plugin() => failed,
            failed = serve_plugin(&node) => failed,
            failed = watch(&node, client.clone(), writer) => failed,
            failed = follow_changes(&node) => failed,
            failed = node.events.follow_stories() => failed,
        }
    };
    tokio::select! {
        _ = terminate.recv() => {}
        Err(error) = work => return Err(error),
        Err(error) = health::serve(Arc::clone(&node)) => return Err(error),
    }
    daemon::stop(running).await?;
    // The kubelet ends this when its patience does.
    loop {
        match uninstall::is_under_way(client.clone(), &node.args.daemon_set).await {
            Ok(true) => return host::clean(),
            Ok(false) => return Ok(()),
            Err(error) => eprintln!("warning: cannot tell a removal from an upgrade: {error:#}"),
        }
        sleep(RETRY).await;
    }
}

async fn keep_plugin() -> Result<Infallible> {
    loop {
        if !PluginClaim::is_current() {
            let mut plugin = Command::new("/proc/self/exe")
                .arg("detach")
                .stderr(std::process::Stdio::piped())
                .spawn()?;
            // It outlives the pod, so it must not hold the pod's own log open.
            let mut errors = plugin.stderr.take().context("no pipe")?;
            tokio::io::copy(&mut errors, &mut tokio::io::stderr()).await?;
            plugin.wait().await?;
        }
        sleep(RETRY / 4).await;
    }
}

async fn serve_plugin(node: &Arc<ClusterNode>) -> Result<Infallible> {
    let _ = fs::remove_file(notice::socket());
    let listener = UnixListener::bind(notice::socket())?;
    loop {
        tokio::spawn(answer(Arc::clone(node), listener.accept().await?.0));
    }
}

async fn answer(node: Arc<ClusterNode>, stream: UnixStream) -> Result<()> {
    let (mut stream, mut line) = (BufReader::new(stream), String::new());
    stream.read_line(&mut line).await?;
    match serde_json::from_str(&line)? {
        PluginNotice::Changed => node.changed.notify_one(),
        PluginNotice::Unguarded(pod, cause) => node.events.unguarded(&pod, &cause).await,
        PluginNotice::Starting(container) => {
            let admitted = async {
                ensure!(
                    node.has_daemon.load(Ordering::Relaxed),
                    "its daemon on this node is not ready"
                );
                node.baselines
                    .lock()
                    .await
                    .admit(&node.events, &container, node.args.require_baseline)
                    .await
            };
            let refusal = admitted.await.err().map(|it| format!("{it:#}"));
            if refusal.is_some() {
                node.changed.notify_one();
            }
            stream.write_all((serde_json::to_string(&refusal)? + "\n").as_bytes()).await?;
        }
    }
    Ok(())
}

async fn watch(
    node: &ClusterNode,
    client: Client,
    writer: reflector::store::Writer<ConfigMap>,
) -> Result<Infallible> {
    // The API server's cache answers such a list, so many nodes that start together do not reach etcd.
    let config = watcher::Config::default().labels(BASELINE_LABEL).any_semantic();
    let lean = |it: &mut ConfigMap| {
        it.managed_fields_mut().clear();
        it.annotations_mut().clear();
    };
    let mut changes = watcher(Api::<ConfigMap>::all(client), config)
        .default_backoff()
        .modify(lean)
        .reflect(writer)
        .boxed();
    loop {
        match changes.next().await.context("the watch has ended")? {
            Ok(_) => node.changed.notify_one(),
            Err(error) => eprintln!("warning: cannot watch the baselines' ConfigMaps: {error}"),
        }
    }
}

async fn follow_changes(node: &ClusterNode) -> Result<Infallible> {
    loop {
        node.changed.notified().await;
        while node.has_daemon.load(Ordering::Relaxed) {
            let Err(error) = node.baselines.lock().await.apply(&node.events).await else { break };
            eprintln!("warning: {error:#}");
            let _ = timeout(RETRY, node.changed.notified()).await;
        }
    }
}
