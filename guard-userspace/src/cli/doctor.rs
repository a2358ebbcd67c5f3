//! `turnguard doctor`: checks the host, proves a denial, and prints each fix.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Write, stdout};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use guard_engine::redact;
use guard_engine::status::{BEST_EFFORT_WITHOUT_LSM, HOLDS_WITHOUT_LSM};

use super::{boot_loader, connect};
use crate::admin::{self, EffectCoverage, Request, Status};
use crate::channel::connect::in_force::{self, HookState};
use crate::config::Config;
use crate::kernel::{self, Coverage, ResolvedSocket, canary, load, loaded, mode};
use crate::{clients, paths};

const OLDEST_KERNEL: (u32, u32) = (6, 1);
const CGROUP2_MAGIC: i64 = 0x6367_7270;
const BPFFS_MAGIC: i64 = 0xcafe_4a11;

type Check = fn() -> Result<String>;

/// Without one of these, enforce does not hold.
const REQUIRED: [(&str, Check); 9] = [
    ("kernel", kernel_release),
    ("BTF", btf),
    ("filesystems", filesystems),
    ("pid namespace", || load::require_host_pids().map(|()| "the host's".to_owned())),
    ("configuration", configuration),
    ("daemon", daemon),
    ("probes", probes),
    ("canary", canary),
    ("mode", mode),
];
const ADVISED: [(&str, Check); 4] = [
    ("BPF LSM", bpf_lsm),
    ("host names", host_names),
    ("hooks", hooks),
    ("environment", environment),
];

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// Turn BPF LSM on for the next boot, if it is off, after showing the change
    #[arg(long)]
    fix: bool,
    /// Do not ask
    #[arg(long, requires = "fix")]
    yes: bool,
}

pub fn run(args: DoctorArgs) -> Result<ExitCode> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "only root can see the probes\n  fix: run `sudo turnguard doctor`"
    );
    let mut is_healthy = true;
    for (index, (name, check)) in REQUIRED.into_iter().chain(ADVISED).enumerate() {
        let (word, text) = match check() {
            Ok(found) => ("ok", found),
            Err(error) if index < REQUIRED.len() => ("FAIL", format!("{error:#}")),
            Err(error) => ("warn", format!("{error:#}")),
        };
        is_healthy &= word != "FAIL";
        writeln!(stdout(), "{word:<5}{name:<15}{}", text.replace("\n  ", &format!("\n{:20}", "")))?;
    }
    match args.fix.then(load::modules_without_bpf) {
        Some(Some(modules)) => boot_loader::add_bpf_lsm(&modules, args.yes)?,
        Some(None) => writeln!(stdout(), "\nNothing was changed: --fix only turns BPF LSM on.")?,
        None => {}
    }
    Ok(if is_healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn kernel_release() -> Result<String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    let version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    ensure!(version >= OLDEST_KERNEL, "Linux {release} is too old\n  fix: boot Linux 6.1 or later");
    Ok(format!("Linux {release}"))
}

fn btf() -> Result<String> {
    ensure!(
        Path::new(load::VMLINUX).exists(),
        "{} is missing\n  fix: boot a kernel built with CONFIG_DEBUG_INFO_BTF",
        load::VMLINUX
    );
    Ok("the kernel describes its own types".to_owned())
}

fn filesystems() -> Result<String> {
    let is =
        |folder: &str, magic| rustix::fs::statfs(folder).is_ok_and(|found| found.f_type == magic);
    ensure!(
        is(load::CGROUP_ROOT, CGROUP2_MAGIC),
        "{} is not cgroup v2\n  fix: boot with `systemd.unified_cgroup_hierarchy=1`",
        load::CGROUP_ROOT
    );
    ensure!(
        is("/sys/fs/bpf", BPFFS_MAGIC),
        "/sys/fs/bpf is not mounted\n  fix: `mount -t bpf bpf /sys/fs/bpf`"
    );
    Ok("cgroup v2 and bpffs are mounted".to_owned())
}

fn configuration() -> Result<String> {
    Config::load(&crate::paths::config()).map(|_| "is valid".to_owned())
}

fn daemon() -> Result<String> {
    let status: Status = admin::ask(Request::Status)?;
    if let EffectCoverage::Unseen { cause } = status.coverage {
        bail!("it judges calls, but not effects: {cause}");
    }
    Ok(format!("{} is running, with {} agents", status.release, status.agents.len()))
}

fn bpf_lsm() -> Result<String> {
    let Coverage::WithoutLsm { fix } = mode::coverage()? else {
        ensure!(load::modules_without_bpf().is_none(), "not active");
        return Ok("active".to_owned());
    };
    let skipped: u64 = loaded::loaded()?.programs.iter().map(|it| it.skipped).sum();
    bail!(
        "not active, so the kernel can skip a probe, as it has {skipped} times for all processes\n  holds, unless the agent is root: {}\n  best effort: {}\n  fix: {fix}",
        HOLDS_WITHOUT_LSM.join("; "),
        BEST_EFFORT_WITHOUT_LSM.join("; ")
    )
}

fn probes() -> Result<String> {
    match mode::coverage()? {
        Coverage::Full | Coverage::WithoutLsm { .. } => Ok("attached".to_owned()),
        Coverage::RecordOnly { cause, fix } => {
            bail!("{cause}: audit works, and enforce cannot\n  fix: {fix}")
        }
        Coverage::CallsOnly { cause } => bail!(
            "{cause}\n  fix: `systemctl restart turnguard`, then see `journalctl -u turnguard`"
        ),
    }
}

fn canary() -> Result<String> {
    canary::open()?;
    let opened = "the kernel allowed an open, and denied the same open once guarded";
    if !matches!(mode::coverage()?, Coverage::WithoutLsm { .. }) {
        return Ok(opened.to_owned());
    }
    canary::child_and_connect()?;
    if mode::is_enforcing()? { canary::helpers_gate() } else { canary::own_gate() }?;
    Ok(format!(
        "{opened}\n  with its probes passed over, it still denied a child's connect, and an open at the gate"
    ))
}

fn mode() -> Result<String> {
    let enforcing = mode::is_enforcing()?;
    ensure!(
        enforcing == paths::enforce_flag().exists(),
        "the kernel and the channels disagree on the mode\n  fix: `systemctl restart turnguard-enforce`, or `turnguard enforce off`"
    );
    Ok(if enforcing { "enforce" } else { "audit: decisions are recorded, not applied" }.to_owned())
}

/// The probes learn names from DNS packets. A lookup that another process makes on the agent's behalf sends none from the agent.
fn host_names() -> Result<String> {
    ensure!(
        ResolvedSocket::of_host() != ResolvedSocket::Alone,
        "lookups can go only through systemd-resolved's socket, so hosts are learned by address\n  fix: end the hosts line of /etc/nsswitch.conf with `dns`, and name a server in /etc/resolv.conf"
    );
    ensure!(
        !Path::new("/run/nscd/socket").exists(),
        "lookups may go through nscd, so hosts are learned by address\n  fix: set `enable-cache hosts no` in /etc/nscd.conf"
    );
    Ok("lookups are seen".to_owned())
}

/// For every home, and for the settings that this shell would start a client with.
fn hooks() -> Result<String> {
    let (mut working, mut causes) = (BTreeSet::new(), BTreeSet::new());
    let homes = kernel::homes();
    for client in clients::ALL {
        for files in in_force::all_files(client, &homes) {
            let cause = match in_force::state(client, &files) {
                HookState::Absent => continue,
                HookState::InForce(command) => in_force::missing_program(&command),
                HookState::Idle(cause) => Some(cause),
            };
            match cause {
                Some(cause) => causes.insert(format!(
                    "{}: not in force: {}",
                    client.name,
                    connect::inert_lines(&cause)
                )),
                None => working.insert(client.name),
            };
        }
    }
    ensure!(causes.is_empty(), "{}", Vec::from_iter(causes).join("\n  "));
    Ok(match Vec::from_iter(working).join(", ") {
        names if names.is_empty() => "no coding client is connected".to_owned(),
        names => format!("in force wherever they are connected: {names}"),
    })
}

/// Looks at the running agents, and at the shell from which the next may be started.
fn environment() -> Result<String> {
    let mut names = BTreeSet::new();
    let runtimes = mode::runtimes().unwrap_or_default().into_iter().map(|(pid, _)| pid);
    for pid in runtimes.chain([std::process::id()]) {
        let variables = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let variables = String::from_utf8_lossy(&variables);
        for (name, value) in variables.split('\0').filter_map(|it| it.split_once('=')) {
            if !value.is_empty() && !value.starts_with('/') && redact::names_secret(name) {
                names.insert(name.escape_debug().to_string());
            }
        }
    }
    let list = Vec::from_iter(names).join(", ");
    ensure!(
        list.is_empty(),
        "tools would inherit {list}\n  fix: keep each key in a file with a grant to the runtime, or in `turnguard gateway`"
    );
    Ok("no keys that tools would inherit".to_owned())
}
