//! A daemon of the benchmark's own, with real probes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use guard_tests::host::{Host, helper_of, status_field};
use procfs::process::Process;
use serde_json::Value;

pub const AGENT: &str = "bench";

pub struct Guarded {
    pub host: Host,
    project: PathBuf,
}

impl Guarded {
    pub fn start(project: &Path) -> Result<Self> {
        ensure!(rustix::process::geteuid().is_root(), "only root can load the probes");
        ensure!(
            !Path::new("/sys/fs/bpf/turnguard").exists(),
            "turnguard's probes are loaded already\n  fix: where no agent needs them, `systemctl stop turnguard && turnguard probes unload`"
        );
        let mut guarded = Self { host: Host::stopped("")?, project: project.to_owned() };
        fs::write(guarded.host.path("etc/turnguard/turnguard.toml"), "")?;
        guarded.host.restart()?;
        let enforced = ["on", "off"].map(|it| guarded.host.run(&["enforce", it]));
        for outcome in enforced {
            outcome
                .with_context(|| format!("this kernel cannot enforce:\n{}", guarded.host.log()))?;
        }
        Ok(guarded)
    }

    pub fn pid(&self) -> Result<u32> {
        Ok(self.host.pid()?.as_raw_nonzero().get().cast_unsigned())
    }

    pub fn status(&self) -> Result<Value> {
        self.host.json(&["status"])
    }

    /// This program, as an agent.
    pub fn as_agent(&self, name: &str, arguments: &[&str]) -> Result<Command> {
        let mut command = self.host.command(["run", "--agent", name, "--"]);
        command.arg(std::env::current_exe()?).args(arguments).current_dir(&self.project);
        Ok(command)
    }

    /// This program, under the coding profile.
    pub fn as_coder(&self, home: &Path, arguments: &[&str]) -> Result<Command> {
        let mut command = self.host.command(["run", "--profile", "coding", "--"]);
        command.arg(std::env::current_exe()?).args(arguments);
        command.current_dir(&self.project).env("HOME", home);
        Ok(command)
    }

    /// An agent that waits until it is dropped.
    pub fn idle_agent(&self, name: &str) -> Result<Running> {
        Ok(Running(
            self.host
                .command(["run", "--agent", name, "--", "cat"])
                .stdin(Stdio::piped())
                .spawn()?,
        ))
    }

    pub fn seal_and_enforce(&self) -> Result<()> {
        self.host.run(&["baseline", "seal", AGENT, "--yes"])?;
        self.host.run(&["enforce", "on"]).map(drop)
    }

    /// Of the daemon and its helper. The pages of the program, which they share, count once.
    pub fn resident_mib(&self) -> Result<f64> {
        let helper = fs::read_to_string(format!("/proc/{}/smaps_rollup", helper_of(self.pid()?)?))?;
        let private = helper.lines().filter(|line| line.starts_with("Private_"));
        let kib = private.filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok());
        Ok(resident_mib(self.pid()?)? + kib.sum::<f64>() / 1024.0)
    }

    /// The proportional set size of the daemon and its helper.
    pub fn pss_mib(&self) -> Result<f64> {
        let own = |pid: u32| {
            let sizes = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
            let kib = sizes.lines().find_map(|it| it.strip_prefix("Pss:")).context("no size")?;
            anyhow::Ok(kib.trim().trim_end_matches(" kB").parse::<f64>()? / 1024.0)
        };
        Ok(own(self.pid()?)? + own(helper_of(self.pid()?)?)?)
    }

    pub fn maps_mib(&self) -> Result<f64> {
        let loaded = self.host.json(&["probes", "list"])?;
        Ok(loaded["maps"]
            .as_array()
            .context("no maps")?
            .iter()
            .filter_map(|map| map["bytes"].as_f64())
            .sum::<f64>()
            / f64::from(1 << 20))
    }

    pub fn counter(&self, name: &str) -> Result<u64> {
        let status = self.status()?;
        let agent =
            status["agents"].as_array().into_iter().flatten().find(|agent| agent["name"] == AGENT);
        agent
            .and_then(|agent| agent["counters"][name].as_u64().or(agent[name].as_u64()))
            .context("no such counter")
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        self.host.kill();
        if let Err(error) = self.host.run(&["probes", "unload"]) {
            eprintln!("error: {error:#}\n  fix: run `turnguard probes unload`");
        }
    }
}

/// Holds this process in a new cgroup, as a service that is no agent has one of its own.
pub struct OtherCgroup {
    former: PathBuf,
    own: PathBuf,
}

impl OtherCgroup {
    pub fn enter() -> Result<Self> {
        let (root, all) = (Path::new("/sys/fs/cgroup"), Process::myself()?.cgroups()?);
        let former = all.into_iter().find(|it| it.hierarchy == 0).context("no cgroup")?.pathname;
        let own = root.join(format!("turnguard-bench-{}", std::process::id()));
        fs::create_dir(&own)?;
        fs::write(own.join("cgroup.procs"), "0")?;
        Ok(Self { former: root.join(former.trim_start_matches('/')), own })
    }
}

impl Drop for OtherCgroup {
    fn drop(&mut self) {
        let _ = fs::write(self.former.join("cgroup.procs"), "0");
        let _ = fs::remove_dir(&self.own);
    }
}

pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn resident_mib(pid: u32) -> Result<f64> {
    Ok(status_field(pid, "VmRSS")?.trim_end_matches(" kB").parse::<f64>()? / 1024.0)
}

pub fn json_from<T: serde::de::DeserializeOwned>(command: &mut Command) -> Result<T> {
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}
