//! etcd, the API server, its controllers and the scheduler, on this machine's loopback.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use guard_tests::host::{binary, within};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::node::{PATIENCE, shared};

pub struct ControlPlane {
    folder: TempDir,
    servers: Vec<Child>,
    pub port: u16,
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

impl ControlPlane {
    pub fn start() -> Result<Self> {
        let (port, client, peer) = (free_port()?, free_port()?, free_port()?);
        let mut own = Self { folder: tempfile::tempdir()?, servers: Vec::new(), port };
        std::os::unix::fs::symlink(
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy"),
            own.path("deploy"),
        )?;
        let token = own.sh("openssl genrsa -out accounts.key 2048; openssl rand -hex 16")?;
        fs::write(own.path("tokens"), format!("{},admin,1,system:masters\n", token.trim()))?;
        let rule = json!({"level": "Metadata", "users": ["system:serviceaccount:turnguard:turnguard"], "omitStages": ["ResponseComplete"]});
        fs::write(
            own.path("audit.json"),
            json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]}).to_string(),
        )?;
        let (client, peer) =
            (format!("http://127.0.0.1:{client}"), format!("http://127.0.0.1:{peer}"));
        own.spawn(&format!(
            "etcd --listen-client-urls {client} --advertise-client-urls {client} --listen-peer-urls {peer} --unsafe-no-fsync"
        ))?;
        own.spawn(&format!(
            "kube-apiserver --etcd-servers {client} --bind-address 127.0.0.1 --secure-port {port} --cert-dir . --advertise-address 10.0.2.2 \
            --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 --token-auth-file tokens --authorization-mode RBAC \
            --service-account-key-file accounts.key --service-account-signing-key-file accounts.key --service-account-issuer tests \
            --kubelet-preferred-address-types Hostname --audit-policy-file audit.json --audit-log-path audit.log"
        ))?;
        own.until("test -s apiserver.key")?;
        let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority-data": own.sh("base64 -w0 apiserver.crt")?});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "a",
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": {"token": token.trim()}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        });
        [own.path("kubeconfig"), shared("kubeconfig")?]
            .iter()
            .try_for_each(|it| fs::write(it, config.to_string()))?;
        own.until("kubectl get --raw /readyz")?;
        let alone = "--kubeconfig kubeconfig --leader-elect=false --secure-port 0";
        own.spawn(&format!("kube-controller-manager {alone} --root-ca-file apiserver.crt --node-monitor-grace-period 10m"))?;
        own.spawn(&format!("kube-scheduler {alone}"))?;
        Ok(own)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn spawn(&mut self, line: &str) -> Result<()> {
        let log = File::create(
            self.path(&format!("{}.log", line.split(' ').next().unwrap_or_default())),
        )?;
        let server = self
            .command(&format!("exec setpriv --pdeathsig KILL {line}"))
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()?;
        self.servers.push(server);
        Ok(())
    }

    /// As the cluster's administrator, with this build's programs.
    pub fn command(&self, script: &str) -> Command {
        let mut bash = Command::new("bash");
        bash.args([
            "-eu",
            "-o",
            "pipefail",
            "-c",
            &format!("PATH=$(dirname \"$0\"):$PATH\n{script}"),
        ])
        .arg(binary());
        bash.current_dir(self.folder.path())
            .env("KUBECONFIG", self.path("kubeconfig"))
            .env("HOME", self.folder.path());
        for name in ["HTTPS_PROXY", "https_proxy"] {
            bash.env_remove(name);
        }
        bash
    }

    pub fn sh(&self, script: &str) -> Result<String> {
        let output = self.command(script).output()?;
        let (printed, errors) =
            (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
        ensure!(output.status.success(), "`{script}` failed:\n{printed}{errors}");
        Ok(printed)
    }

    pub fn json(&self, script: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.sh(script)?)?)
    }

    /// Repeats a script until it succeeds.
    pub fn until(&self, script: &str) -> Result<String> {
        let mut last = String::new();
        let outcome = within(PATIENCE, script, || {
            let failed = |error: &anyhow::Error| {
                last = error.to_string();
                sleep(Duration::from_secs(1));
            };
            Ok(self.sh(script).inspect_err(failed).ok())
        });
        outcome.context(last)
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        for server in &mut self.servers {
            let _ = server.kill().and_then(|()| server.wait());
        }
    }
}
