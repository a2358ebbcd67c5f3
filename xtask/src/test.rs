//! Every check of the project: lints, host tests and guest tests.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::guest::image;
use crate::process::{Run, cargo, find, step};
use crate::{clients, guest_tests, package, setup, workspace};

/// The linters, the OCSF schema, and the guests' packages, which examples import and mypy must see.
const PYTHON_TOOLS: &str = concat!(
    "ruff==0.17.8\nmypy==2.5.0\nocsf-json-schema==1.2.0\n",
    include_str!("../guest/requirements.txt")
);

#[derive(clap::Args)]
pub struct Args {
    /// Also run the slow suites, which drive real agents and servers from npm and PyPI
    #[arg(long)]
    clients: bool,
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
    image::prepare_during(|| {
        lint()?;
        package::build()?;
        host_tests(args.clients)
    })?;
    guest_tests::run(&guest_tests::Args { clients: args.clients, ..Default::default() })?;
    eprintln!("==> All checks passed");
    Ok(())
}

fn lint() -> Result<()> {
    setup::probe_toolchain()?;
    setup::rust_linters()?;
    setup::system(&[("shellcheck", "shellcheck")])?;
    let python = python_tools()?;
    let tool = |program: &str, args: &[&str]| {
        Command::new(python.join(program)).args(args).current_dir(workspace()).run()
    };
    let clippy = |targets: &[&str]| {
        let mut command = cargo();
        command.arg("clippy").args(targets).args(["--", "--deny", "warnings"]);
        // Nothing that is only checked needs the probes built into it.
        command.env("TURNGUARD_PROBES", "/dev/null");
        command
    };
    step("Checking formatting, shell and Python", || {
        cargo().args(["fmt", "--all", "--check"]).run()?;
        Command::new("sh").args(["-c", SHELLCHECK]).current_dir(workspace()).run()?;
        tool("ruff", &["format", "--check", "--no-cache"])?;
        tool("ruff", &["check", "--no-cache"])?;
        tool("mypy", &["--strict", "--cache-dir=target/mypy", "examples"])
    })?;
    step("Running clippy", || {
        // The release profile shares its build scripts and macros with the package's build.
        clippy(&["--release", "--all-targets"]).run()?;
        // `--all-targets` leaves out the targets with `test = false`.
        clippy(&["--release", "--test", "*"]).run()?;
        let probes =
            "--package guard-ebpf --target bpfel-unknown-none -Z build-std=core --profile probes";
        clippy(&probes.split(' ').collect::<Vec<_>>()).env("RUSTC_BOOTSTRAP", "1").run()
    })
}

fn python_tools() -> Result<PathBuf> {
    Ok(setup::venv("python-tools", PYTHON_TOOLS)?.join("bin"))
}

const SHELLCHECK: &str = "shellcheck .ci/run guard-userspace/dist/debian/p* \
    $(find . -name target -prune -o -name node_modules -prune -o -name '*.sh' -print)";

fn host_tests(with_clients: bool) -> Result<()> {
    setup::probe_toolchain()?;
    setup::system(&[("chromium", "chromium")])?;
    let mut path = env::var("PATH")?;
    if find("prometheus").is_none() {
        path += &format!(":{}/usr/bin", setup::unpacked("prometheus")?.display());
    }
    let python = python_tools()?.join("python");
    let test = || {
        let mut command = cargo();
        command.args(["test", "--release", "--no-fail-fast"]).env("PATH", &path);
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
