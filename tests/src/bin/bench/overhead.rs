//! The same work under each monitor, side by side.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use guard_tests::guest::{entries, sh};

use crate::guarded::{AGENT, Guarded, OtherCgroup, json_from, resident_mib};
use crate::workload::{self, FILES, Figures, PEER, busy};

/// Closed connections linger for a minute, and would slow the next run's.
const PAUSE: Duration = Duration::from_secs(61);
/// How the profile knows the peer.
const OWN_PEER: &str = "localhost:18099";
const AGENTS: usize = 100;
const RULES: usize = 100_000;

pub fn run(auditd: bool) -> Result<()> {
    let has_lsm = fs::read_to_string("/sys/kernel/security/lsm")?.contains("bpf");
    // Paths as deep as those of the peers' figures: /srv/project/src/pkg0/module_0.py.
    let folder = tempfile::Builder::new().prefix("").tempdir_in("/")?;
    let project = folder.path().join("project");
    workload::lay_out(&project)?;

    println!(
        "| Monitor | open + close | fork + exec | TCP connect | task | task, a call each | Resident | PSS |\n|{}",
        " --- |".repeat(8)
    );
    let mut bare = unenrolled(&project, None)?;
    // Without a monitor these two are the same work, and the lower figure is the stricter yardstick.
    bare.task = bare.task.min(bare.task_in_own_call);
    bare.task_in_own_call = bare.task;
    let figures = [bare.open, bare.exec, bare.connect, bare.task, bare.task_in_own_call]
        .map(|figure| format!("{figure:.0}"));
    println!("| none | {} | | |", figures.join(" | "));
    let notes = under_turnguard(&project, &bare, has_lsm)?;
    if auditd {
        under_auditd(&project, &bare)?;
    }
    println!("\n{notes}");
    Ok(())
}

fn unenrolled(project: &Path, monitor: Option<u32>) -> Result<Figures> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg("workload")
        .args(monitor.map(|pid| format!("--monitor={pid}")))
        .current_dir(project);
    let figures: Figures = json_from(&mut command)?;
    ensure!(!figures.canary_denied, "the canary must be readable when nothing guards it");
    Ok(figures)
}

/// `memory` is the resident and the proportional size.
fn print_row(name: &str, figures: &Figures, bare: &Figures, memory: [Option<f64>; 2]) {
    let pairs = [
        (figures.exec, bare.exec),
        (figures.connect, bare.connect),
        (figures.task, bare.task),
        (figures.task_in_own_call, bare.task_in_own_call),
    ];
    let shares = pairs.map(|(figure, bare)| format!("{:+.1}%", (figure / bare - 1.0) * 100.0));
    let memory = memory.map(|it| it.map(|mib| format!("{mib:.1} MiB")).unwrap_or_default());
    let cells = [&shares[..], &memory].concat().join(" | ");
    println!("| {name} | {:+.0} | {cells} |", figures.open - bare.open);
}

fn under_turnguard(project: &Path, bare: &Figures, has_lsm: bool) -> Result<String> {
    let guarded = Guarded::start(project)?;
    let (host, pid) = (&guarded.host, guarded.pid()?);
    let monitor = format!("--monitor={pid}");
    let title = if has_lsm { "turnguard" } else { "turnguard without BPF LSM" };
    let measure_as = |name: &str, mut agent: Command, session: &str, denies: bool| {
        thread::sleep(PAUSE);
        let figures: Figures = json_from(agent.args([&monitor, "--session", session]))?;
        let memory = [guarded.resident_mib()?, guarded.pss_mib()?];
        print_row(&format!("{title}, {name}"), &figures, bare, memory.map(Some));
        ensure!(
            figures.canary_denied == denies,
            "the canary was not {}",
            if denies { "denied" } else { "readable" }
        );
        confirm_recorded(&guarded, session).map(|()| figures)
    };
    let measure = |name: &str, session: &str, denies: bool| {
        measure_as(name, guarded.as_agent(AGENT, &["workload"])?, session, denies)
    };
    json_from::<Figures>(
        &mut guarded.as_agent(AGENT, &["workload", &monitor, "--session", "lesson", "--lesson"])?,
    )?;
    host.run(&["baseline", "seal", AGENT, "--yes"])?;

    thread::sleep(PAUSE);
    let helper = guard_tests::host::helper_of(pid)?;
    let both = || anyhow::Ok(busy(pid)? + busy(helper)?);
    let before = both()?;
    thread::sleep(PAUSE);
    let idle = (both()? - before) / PAUSE.as_nanos() as f64 * 100.0;
    if has_lsm {
        measure("audit", "audit", false)?;
    }
    host.run(&["enforce", "on"])?;
    let small = measure("enforce", "enforce", true)?;
    let maps = guarded.maps_mib()?;

    let (agent, elsewhere) = (guarded.idle_agent("neighbour")?, OtherCgroup::enter()?);
    thread::sleep(PAUSE);
    print_row(&format!("{title}, not enrolled"), &unenrolled(project, None)?, bare, [None; 2]);
    drop(elsewhere);
    thread::sleep(PAUSE);
    let name = format!("{title}, not enrolled, in an agent's cgroup");
    print_row(&name, &unenrolled(project, None)?, bare, [None; 2]);
    drop(agent);
    if !has_lsm {
        return Ok(format!("Maps in the kernel: {maps:.1} MiB."));
    }
    let home = tempfile::tempdir()?;
    let coder = guarded.as_coder(home.path(), &["workload"])?;
    measure_as("enforce, the coding profile", coder, "profile", true)?;

    let baseline = host.run(&["baseline", "export", AGENT])?;
    let known = "\"read $WORKSPACE/**\"";
    let more: String =
        (0..RULES).map(|n| format!(", \"read /data/{}/{n}/file\"", n % 300)).collect();
    fs::write(host.path("large.toml"), baseline.replacen(known, &format!("{known}{more}"), 1))?;
    host.run(&["baseline", "import", &host.path("large.toml").to_string_lossy(), "--yes"])?;
    ensure!(
        host.run(&["baseline", "export", AGENT])?.lines().count() > RULES,
        "the large baseline was not imported"
    );
    let _others = (1..AGENTS)
        .map(|n| guarded.idle_agent(&format!("other-{n}")))
        .collect::<Result<Vec<_>>>()?;
    let large = measure("enforce, 100 agents and 100,000 rules", "large", true)?;

    let ratio = |of: fn(&Figures) -> f64| (of(&large) - of(bare)) / (of(&small) - of(bare));
    Ok(format!(
        "Maps in the kernel: {maps:.1} MiB, and {:.1} MiB at scale. Idle daemon: {idle:.4}% of a core.\n\
         At scale, an open costs {:.2} times as much, and a task in a call of its own {:.2} times.",
        guarded.maps_mib()?,
        ratio(|figures| figures.open),
        ratio(|figures| figures.task_in_own_call),
    ))
}

/// Speed that came from recording less would be no speed.
fn confirm_recorded(guarded: &Guarded, session: &str) -> Result<()> {
    let timeline = guarded.host.json(&["timeline", session])?;
    for call in entries(&timeline, "call") {
        let targets = entries(&timeline, "effect")
            .filter(|effect| effect["call"] == call["call"])
            .filter_map(|effect| effect["target"].as_str());
        let targets: std::collections::BTreeSet<&str> = targets.collect();
        let is_whole = match call["tool"].as_str() {
            Some("exec") => targets.iter().any(|target| target.ends_with("/bin/true")),
            Some("connect") => [PEER, OWN_PEER].iter().any(|it| targets.contains(it)),
            _ => targets.iter().filter(|target| target.contains("/module_")).count() == FILES,
        };
        ensure!(is_whole, "effects of {call} were not recorded");
    }
    ensure!(
        entries(&timeline, "call").count() > 4 && guarded.counter("lost_events")? == 0,
        "calls or events were lost"
    );
    let denied = entries(&timeline, "effect")
        .filter(|effect| effect["rule"].is_string() && effect["rule"] != "credential");
    ensure!(denied.count() == 0, "the workload deviated:\n{}", guarded.host.run(&["stories"])?);
    Ok(())
}

/// Last, since a kernel that has audited once stays slower.
fn under_auditd(project: &Path, bare: &Figures) -> Result<()> {
    thread::sleep(PAUSE);
    // The journal would store each record too, at auditd's expense.
    let pid = sh("sed -i 's/^max_log_file_action.*/max_log_file_action = ignore/' /etc/audit/auditd.conf; systemctl start auditd
        pkill -STOP systemd-journal
        auditctl -a always,exit -F arch=b64 -S open,openat,execve,connect,unlink,unlinkat,rename,renameat >/dev/null; pgrep -xo auditd")?;
    let pid = pid.trim().parse()?;
    print_row(
        "auditd, the same events",
        &unenrolled(project, Some(pid))?,
        bare,
        [Some(resident_mib(pid)?), None],
    );
    sh(&format!("auditctl -D; grep -q {} /var/log/audit/audit.log", workload::file(FILES - 1)))
        .map(drop)
}
