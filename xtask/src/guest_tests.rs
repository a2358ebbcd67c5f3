//! Runs tests/tests/guest against the installed package, on each kernel.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;
use crate::guest::{Guest, Kernel, WITHOUT_BPF_LSM, image};
use crate::process::{Run, step};
use crate::{build, clients, package, setup, workspace};

#[derive(clap::Args, Default)]
pub struct Args {
    /// Use this kernel alone
    #[arg(long)]
    pub kernel: Option<Kernel>,
    /// Use every kernel, and not only the oldest and the newest, and run some tests on arm64
    #[arg(long, conflicts_with = "kernel")]
    pub kernels: bool,
    /// Include the slow modules `clients`, `rpm` and `upgrade`, and the tests named `slow_…`
    #[arg(long)]
    pub clients: bool,
    /// Run only the tests whose names contain one of these
    pub filters: Vec<String>,
}

/// These take long and hardly depend on the kernel, so the default run shares them out between its two.
const ON_OLDEST: [&str; 8] = [
    "bad_input::",
    "client_habits::",
    "credentials::git_over",
    "manual::the_pages",
    "package::",
    "recovery::",
    "review::one_review",
    "without_bpf_lsm::doctor",
];
const ON_NEWEST: [&str; 7] = [
    "limits::no_full_map",
    "manual::the_quick_start",
    "privileges::",
    "profile::two_users",
    "secrets::curl",
    "secrets::with_the_proxy",
    "without_bpf_lsm::status",
];

/// The modules that need a long set-up, and the tests that take minutes. They run only with `--clients`.
const SLOW: [&str; 4] = ["clients::", "rpm::", "upgrade::", "::slow_"];

/// What runs on arm64, unless a filter says otherwise: the main job and the credential rule.
const ON_ARM64: [&str; 2] = ["support::", "credentials::"];

/// One guest's share of the tests.
struct Suite {
    name: &'static str,
    kernel_args: &'static [&'static str],
    /// For each boot, the tests of each run of the harness, which sorts them by name.
    boots: Vec<Vec<Vec<String>>>,
}

struct Payload {
    package: PathBuf,
    programs: Vec<(String, PathBuf)>,
    clients: Option<PathBuf>,
    /// Further packages, with their names in the guest.
    others: Vec<(&'static str, PathBuf)>,
}

pub fn run(args: &Args) -> Result<()> {
    let payload = |arch| -> Result<Payload> {
        let package = image::prepare_during(arch, || package::build(arch))?;
        let programs = step("Building the guest tests", || programs(arch, &["--test", TESTS]))?;
        Ok(Payload { package, programs, clients: None, others: Vec::new() })
    };
    let mut amd64 = payload(Arch::Amd64)?;
    let tests = amd64.programs.iter().find(|(name, _)| name == TESTS).context("no guest tests")?;
    let names = test_names(&tests.1, args)?;
    let runs = |prefix| names.iter().any(|name| name.starts_with(prefix));
    amd64.clients = runs("clients::").then(clients::install).transpose()?;
    if runs("upgrade::") {
        amd64.others.push(("released.deb", package::released()?));
    }
    if runs("rpm::") {
        for (name, release) in [("first.rpm", 1), ("second.rpm", 2)] {
            amd64.others.push((name, package::rpm(Arch::Amd64, release)?));
        }
    }
    let wants_arm64 = args.kernels || args.kernel == Some(Kernel::Arm64);
    let arm64 = wants_arm64.then(|| payload(Arch::Arm64)).transpose()?;

    let first = args.kernel.map_or(Kernel::OLDEST_AND_NEWEST.to_vec(), |kernel| vec![kernel]);
    let on_kernel = |kernel: Kernel| -> Vec<String> {
        let suites = suites(names.clone(), kernel, args);
        let payload = arm64.as_ref().filter(|_| kernel == Kernel::Arm64).unwrap_or(&amd64);
        let outcomes = suites.iter().map(|suite| run_suite(suite, kernel, payload));
        outcomes.filter_map(|outcome| Some(format!("{:#}", outcome.err()?))).collect()
    };
    let mut failures = Vec::new();
    let further = [&Kernel::BETWEEN[..], &[Kernel::Arm64]].into_iter().filter(|_| args.kernels);
    for kernels in [&first[..]].into_iter().chain(further) {
        thread::scope(|scope| {
            let guests =
                Vec::from_iter(kernels.iter().map(|&it| scope.spawn(move || on_kernel(it))));
            failures.extend(
                guests.into_iter().flat_map(|it| it.join().expect("the rig does not panic")),
            );
        });
    }
    ensure!(failures.is_empty(), "{}", failures.join("\nerror: "));
    Ok(())
}

/// A shared file of the tests that have passed, which a guest that is started again leaves out.
const SKIPS: &str = "skips";
/// The name of the test target.
const TESTS: &str = "guest";

/// Builds the tests crate's binaries, and any further targets.
pub fn programs(arch: Arch, targets: &[&str]) -> Result<Vec<(String, PathBuf)>> {
    let mut programs = build::release(arch, &[&["--bins"], targets].concat())?;
    programs.retain(|(name, _)| name != "xtask" && !package::PROGRAMS.contains(&name.as_str()));
    Ok(programs)
}

fn suites(mut names: Vec<String>, kernel: Kernel, args: &Args) -> Vec<Suite> {
    if kernel == Kernel::Arm64 && (args.kernels || args.filters.is_empty()) {
        names.retain(|name| ON_ARM64.iter().any(|module| name.starts_with(module)));
    }
    let mut take =
        |prefix| names.extract_if(.., |name| name.starts_with(prefix)).collect::<Vec<_>>();
    if args.kernel.is_none() && !args.kernels {
        let others = if kernel == Kernel::Newest { &ON_OLDEST[..] } else { &ON_NEWEST };
        others.iter().for_each(|&prefix| _ = take(prefix));
    }
    let without_bpf_lsm = vec![vec![take("without_bpf_lsm::")]];
    let (before, after) = (take("reboot::before"), take("reboot::"));
    let mut suites = vec![
        Suite { name: "main", kernel_args: &[], boots: vec![vec![names, before], vec![after]] },
        Suite { name: "without_bpf_lsm", kernel_args: &[WITHOUT_BPF_LSM], boots: without_bpf_lsm },
    ];
    for suite in &mut suites {
        suite.boots.iter_mut().for_each(|runs| runs.retain(|tests| !tests.is_empty()));
        suite.boots.retain(|runs| !runs.is_empty());
    }
    suites.retain(|suite| !suite.boots.is_empty());
    suites
}

fn test_names(tests: &Path, args: &Args) -> Result<Vec<String>> {
    let list = Command::new(tests).arg("--list").args(&args.filters).read()?;
    let mut names: Vec<_> =
        list.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect();
    names.retain(|name| args.clients || !SLOW.iter().any(|part| name.contains(part)));
    let count = |prefix| names.iter().filter(|name| name.starts_with(prefix)).count();
    ensure!(!names.is_empty(), "no guest test matches\n  fix: check the filter, or add --clients");
    let before = count("reboot::before");
    ensure!(
        (before == 0) == (count("reboot::") == before),
        "the filter selects tests on one side of the reboot\n  fix: add the filter `reboot::`"
    );
    Ok(names)
}

fn run_suite(suite: &Suite, kernel: Kernel, payload: &Payload) -> Result<()> {
    let mut guest = Guest::new(kernel)?;
    guest.kernel_args.extend(suite.kernel_args.iter().map(|&arg| arg.to_owned()));
    // Tests read the manual, fixtures and examples from the checkout.
    for name in ["docs", "examples", "tests"] {
        if workspace().join(name).exists() {
            guest.mount(name, &workspace().join(name))?;
        }
    }
    guest.mount("rust", &setup::sysroot()?)?;
    std::fs::copy(workspace().join("README.md"), guest.shared().join("README.md"))?;
    if let Some(folder) = &payload.clients {
        guest.mount("clients", folder)?;
    }
    for (name, package) in &payload.others {
        std::fs::copy(package, guest.shared().join(name))?;
    }
    let command = |tests: &Vec<String>| {
        // RUSTC_BOOTSTRAP lets the harness take --report-time. Uncaptured, a failure's cause is shown at once.
        let flags = "--test-threads=1 --nocapture -Z unstable-options --report-time --exact";
        let variables = format!("RUSTC_BOOTSTRAP=1 {}=/mnt/clients", clients::VARIABLE);
        format!("cd /\n{variables} {TESTS} {flags} $(cat /mnt/{SKIPS}) {}\n", tests.join(" "))
    };
    let mut scripts: Vec<String> =
        suite.boots.iter().map(|runs| runs.iter().map(command).collect()).collect();
    scripts[0].insert_str(0, guest.stage(&payload.package, &payload.programs)?);
    let scripts: Vec<_> = scripts.iter().map(String::as_str).collect();

    eprintln!("==> Booting Linux {kernel} for the suite {}", suite.name);
    let mut skips = File::create(guest.shared().join(SKIPS))?;
    let passed = guest.run(&scripts, &mut |line| {
        eprintln!("[{kernel:6}] {line}");
        let name =
            line.strip_prefix("test ").and_then(|it| it.split_once(" ... ok <")).map(|it| it.0);
        // Those before a reboot prepare for those after it.
        name.filter(|it| !it.starts_with("reboot::"))
            .into_iter()
            .for_each(|it| _ = writeln!(skips, "--skip {it}"));
    })?;
    ensure!(passed, "the {kernel} guest booted, and tests of the suite {} failed", suite.name);
    Ok(())
}
