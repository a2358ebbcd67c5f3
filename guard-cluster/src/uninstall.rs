//! A pod that stops leaves the probes in force, unless its DaemonSet is going too.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::api::DeleteParams;
use kube::{Api, Client};
use tokio::time::{sleep, timeout};

/// The pod of a node that is down never ends.
const PODS_PATIENCE: Duration = Duration::from_secs(180);

#[derive(clap::Args)]
pub struct DaemonSetArgs {
    /// In this pod's namespace
    #[arg(long, value_name = "NAME")]
    daemon_set: String,
}

pub async fn is_under_way(client: Client, args: &DaemonSetArgs) -> Result<bool> {
    let found = Api::<DaemonSet>::default_namespaced(client).get_opt(&args.daemon_set).await?;
    Ok(found.is_none_or(|it| it.metadata.deletion_timestamp.is_some()))
}

/// Helm would take the pods' rights away before they could ask why they are stopped.
pub async fn run(DaemonSetArgs { daemon_set: name }: &DaemonSetArgs) -> Result<()> {
    let api = Api::<DaemonSet>::default_namespaced(Client::try_default().await?);
    if api.get_opt(name).await?.is_some() {
        api.delete(name, &DeleteParams::foreground()).await?;
    }
    let gone = async {
        while api.get_opt(name).await?.is_some() {
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    };
    timeout(PODS_PATIENCE, gone).await.unwrap_or_else(|_| {
        eprintln!("warning: some pods of {name} have not ended, so their nodes keep turnguard\n  fix: see docs/kubernetes.md on removal");
        Ok(())
    })
}
