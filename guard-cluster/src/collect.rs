//! `turnguard-cluster collect`, which runs with the operator's own rights.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream};
use guard_engine::baseline::{Baseline, Baselines, export};
use guard_engine::pods::agent_name;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, ListParams};
use kube::{Api, Client, ResourceExt};
use tokio::io::AsyncReadExt;
use tokio::time::{Duration, timeout};
use turnguard::files;
use turnguard::report::inert;

const DAEMON_PODS: &str = "app.kubernetes.io/name=turnguard,app.kubernetes.io/component=node";
const NODES_AT_ONCE: usize = 16;
const NODE_PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct CollectArgs {
    /// The namespace of the agent's pods, and the value of their label
    #[arg(value_name = "NAMESPACE/NAME")]
    agent: String,
    /// The namespace in which the chart is installed
    #[arg(long, short, default_value = "turnguard")]
    namespace: String,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Go on without the nodes that do not answer
    #[arg(long)]
    partial: bool,
}

pub async fn run(args: CollectArgs) -> Result<()> {
    let (namespace, label) =
        args.agent.split_once('/').context("name the agent as NAMESPACE/NAME")?;
    let name = agent_name(namespace, label)?.to_string();
    let client = Client::try_default().await.context("cannot use your kubeconfig")?;
    let api = Api::<Pod>::namespaced(client, &args.namespace);
    let pods = api.list_metadata(&ListParams::default().labels(DAEMON_PODS)).await?.items;
    ensure!(
        !pods.is_empty(),
        "{} has no pod of turnguard\n  fix: give the chart's namespace with --namespace",
        args.namespace
    );

    let ask = async |pod: String| {
        let learned = timeout(NODE_PATIENCE, learned_on(&api, &pod, &name)).await;
        learned.context("it took too long").flatten().with_context(|| format!("cannot ask {pod}"))
    };
    let mut answers =
        stream::iter(pods).map(|it| ask(it.name_any())).buffer_unordered(NODES_AT_ONCE);
    let (mut merged, mut previews, mut nodes) = (None::<Baseline>, Vec::new(), 0);
    while let Some(answer) = answers.next().await {
        let mut baseline = match answer {
            Ok(Some(baseline)) => baseline,
            Ok(None) => continue,
            Err(error) if args.partial => {
                eprintln!("warning: {error:#}");
                continue;
            }
            Err(error) => bail!("{error:#}\n  fix: try again, or go on without it with --partial"),
        };
        // Labels come from counts, which each node has alone.
        previews.extend(Some(baseline.preview().to_string()).filter(|it| !previews.contains(it)));
        baseline.seal();
        merged.iter_mut().for_each(|it| it.merge(baseline.clone()));
        merged.get_or_insert(baseline);
        nodes += 1;
    }
    let merged =
        merged.with_context(|| format!("no node knows {name}\n  fix: check its pods' label"))?;
    previews.concat().lines().for_each(|line| eprintln!("{}", inert::line(line)));
    eprintln!("Merged what {nodes} nodes have learned of {name}. What is pending is left out.");
    let text = export(&[(name.clone(), merged)].into());
    match &args.out {
        Some(path) => files::replace(path, text.as_bytes(), None)
            .with_context(|| format!("cannot write {}", path.display())),
        None => Ok(std::io::stdout().write_all(text.as_bytes())?),
    }
}

async fn learned_on(api: &Api<Pod>, pod: &str, name: &str) -> Result<Option<Baseline>> {
    let mut process = api
        .exec(pod, ["turnguard", "baseline", "show", name, "--json"], &AttachParams::default())
        .await?;
    let (mut out, mut errors) =
        process.stdout().zip(process.stderr()).context("it has no output")?;
    let (mut json, mut complaint) = (String::new(), String::new());
    tokio::try_join!(out.read_to_string(&mut json), errors.read_to_string(&mut complaint))?;
    if complaint.contains("there is no agent") {
        return Ok(None);
    }
    ensure!(!json.is_empty(), "{}", inert::line(&complaint));
    Ok(serde_json::from_str::<Baselines>(&json)?.remove(name))
}
