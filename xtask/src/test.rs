//! Every check of the project: lints, host tests and guest tests.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use anyhow::Result;

use crate::arch::Arch;
use crate::guest::image;
use crate::process::{Run, cargo, find, step};
use crate::{clients, cluster, guest_tests, package, setup, workspace};

/// The linters, the schemas of OCSF and OTLP, and the guests' packages, which examples import and mypy must see.
const PYTHON_TOOLS: &str = concat!(
    "ruff==0.17.8\nmypy==2.5.0\nocsf-json-schema==1.2.0\nopentelemetry-proto==1.46.2\n",
    include_str!("../guest/requirements.txt")
);

const SHELL_LINTER: (&str, &str) = ("shellcheck", "shellcheck");

#[derive(clap::Args)]
pub struct Args {
    /// Also run the slow suites, which drive real agents and servers from npm and PyPI
    #[arg(long)]
    clients: bool,
    /// Run the guest tests on every kernel, and not only on the oldest and the newest, and some on arm64
    #[arg(long, conflicts_with_all = ["lints", "host"])]
    kernels: bool,
    /// Also run the tests on Kubernetes, Docker and Podman
    #[arg(long, conflicts_with_all = ["lints", "host"])]
    cluster: bool,
    /// Run the lints alone
    #[arg(long, conflicts_with = "clients")]
    lints: bool,
    /// Run the host tests alone
    #[arg(long, conflicts_with = "lints")]
    host: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if args.lints {
        return lint();
    }
    if args.host {
        return host_tests(args.clients);
    }
    // Clippy's first pass needs only the C compiler, so it can run while all else is fetched.
    setup::system(&[("cc", "build-essential")])?;
    setup::rust_linters()?;
    image::prepare_during(Arch::Amd64, || {
        thread::scope(|scope| {
            // A step whose tool could not be fetched tries again, and reports the error.
            scope.spawn(fetch_tools);
            lint()?;
            package::build(Arch::HOST)?;
            host_tests(args.clients)
        })
    })?;
    let Args { clients, kernels, .. } = *args;
    guest_tests::run(&guest_tests::Args { clients, kernels, ..Default::default() })?;
    if args.cluster {
        cluster::run(&cluster::Args::default())?;
    }
    eprintln!("==> All checks passed");
    Ok(())
}

/// In the order in which they are needed. Fetching mostly waits, so it overlaps well with compiling.
fn fetch_tools() -> Result<()> {
    setup::probe_toolchain()?;
    setup::system(&[SHELL_LINTER])?;
    python_tools()?;
    setup::cargo_deny()?;
    host_test_path().map(drop)
}

fn lint() -> Result<()> {
    setup::system(&[("cc", "build-essential")])?;
    setup::rust_linters()?;
    let clippy = |targets: &[&str]| {
        let mut command = cargo();
        command.arg("clippy").args(targets).args(["--", "--deny", "warnings"]);
        // Nothing that is only checked needs the probes built into it.
        command.env("TURNGUARD_PROBES", "/dev/null");
        command
    };
    step("Running rustfmt and clippy", || {
        cargo().args(["fmt", "--all", "--check"]).run()?;
        // The release profile shares its build scripts and macros with the package's build.
        clippy(&["--release", "--all-targets"]).run()?;
        // `--all-targets` leaves out the targets with `test = false`.
        clippy(&["--release", "--test", "*"]).run()?;
        setup::probe_toolchain()?;
        let probes =
            "--package guard-ebpf --target bpfel-unknown-none -Z build-std=core --profile probes";
        clippy(&probes.split(' ').collect::<Vec<_>>()).env("RUSTC_BOOTSTRAP", "1").run()
    })?;
    step("Checking shell and Python", || {
        setup::system(&[SHELL_LINTER])?;
        let python = python_tools()?;
        let tool = |program: &str, args: &[&str]| {
            Command::new(python.join(program)).args(args).current_dir(workspace()).run()
        };
        Command::new("sh").args(["-c", SHELLCHECK]).current_dir(workspace()).run()?;
        tool("ruff", &["format", "--check", "--no-cache"])?;
        tool("ruff", &["check", "--no-cache"])?;
        tool("mypy", &["--strict", "--cache-dir=target/mypy", "examples"])
    })?;
    step("Checking the dependencies", check_dependencies)
}

fn check_dependencies() -> Result<()> {
    let program = setup::cargo_deny()?;
    let deny = |args: &[&str]| Command::new(&program).args(args).current_dir(workspace()).run();
    deny(&["check", "licenses", "sources", "bans"])?;
    if deny(&["fetch", "db"]).is_err() {
        eprintln!("warning: advisories were not checked, because their database cannot be reached");
        return Ok(());
    }
    deny(&["check", "advisories"])
}

pub fn python_tools() -> Result<PathBuf> {
    Ok(setup::venv("python-tools", PYTHON_TOOLS)?.join("bin"))
}

const SHELLCHECK: &str = "shellcheck .ci/run guard-userspace/dist/scripts/* \
    $(find . -name target -prune -o -name node_modules -prune -o -name '*.sh' -print)";

/// A `PATH` with the programs that the host tests run.
fn host_test_path() -> Result<String> {
    setup::system(&[("chromium", "chromium")])?;
    let mut path = format!("{}:{}", env::var("PATH")?, setup::helm()?.display());
    if find("prometheus").is_none() {
        path += &format!(":{}/usr/bin", setup::unpacked("prometheus")?.display());
    }
    Ok(path)
}

fn host_tests(with_clients: bool) -> Result<()> {
    let binary = package::binary(Arch::HOST)?;
    let (path, python) = (host_test_path()?, python_tools()?.join("python"));
    let test = || {
        let mut command = cargo();
        command.args(["test", "--release", "--no-fail-fast"]).env("PATH", &path);
        // Black-box tests run the optimised binary. Optimising its crates again for their unit tests would take
        // longer than those tests do, and so would building the probes again.
        for package in ["guard-engine", "guard-userspace"] {
            for setting in ["opt-level=0", "codegen-units=16", "debug-assertions=true"] {
                command.arg(format!("--config=profile.release.package.{package}.{setting}"));
            }
        }
        command.env("TURNGUARD_PROBES", "/dev/null").env("TURNGUARD_BIN", &binary);
        command.env("TURNGUARD_PYTHON", &python);
        command
    };
    step("Running the host tests", || test().run())?;
    if with_clients {
        let folder = clients::install()?;
        step("Running the host tests of real clients", || {
            test().args(["--test", "clients"]).env(clients::VARIABLE, folder).run()
        })?;
    }
    Ok(())
}
