//! The project's chores. Each one first installs what it lacks.

mod arch;
mod bench;
mod build;
mod cache;
mod clients;
mod cluster;
mod demo;
mod eval;
mod fuzz;
mod guest;
mod guest_tests;
mod oci;
mod package;
mod process;
mod setup;
mod test;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use arch::Arch;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Show the main job on a real kernel
    Demo(demo::Args),
    /// Run the lints, the host tests and the guest tests
    Test(test::Args),
    /// Run guest tests alone
    Guest(guest_tests::Args),
    /// Run the tests on Kubernetes, Docker and Podman alone
    Cluster(cluster::Args),
    /// Run each fuzz target
    Fuzz(fuzz::Args),
    /// Write target/release/turnguard, target/debian/turnguard_*.deb and target/rpm/turnguard-*.rpm
    Package {
        /// Build for another processor than this machine's. The binary then goes to target/TRIPLE/release
        #[arg(long)]
        arch: Option<Arch>,
    },
    /// Write target/image/turnguard.tar, an OCI image
    Image {
        /// Build for another processor than this machine's. The image then goes to target/TRIPLE/image
        #[arg(long)]
        arch: Option<Arch>,
    },
    /// Measure the overhead, in a guest's instructions
    Bench(bench::Args),
    /// Measure detection, false positives and speed on a folder of traces
    Eval(eval::Args),
    /// Install what `cargo build` and `cargo install` need to compile the probes
    Setup,
    /// Install the third-party clients of the slow suites, and print their folder
    Clients,
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo(args) => demo::run(&args),
        Task::Test(args) => test::run(&args),
        Task::Guest(args) => guest_tests::run(&args),
        Task::Cluster(args) => cluster::run(&args),
        Task::Image { arch } => {
            oci::build(arch.unwrap_or(Arch::HOST)).map(|it| println!("{}", it.display()))
        }
        Task::Fuzz(args) => fuzz::run(&args),
        Task::Package { arch } => {
            let arch = arch.unwrap_or(Arch::HOST);
            // Scripts read the one path on standard output.
            println!("{}", package::build(arch)?.display());
            package::rpm(arch, 1).map(|rpm| eprintln!("==> Also wrote {}", rpm.display()))
        }
        Task::Bench(args) => bench::run(&args),
        Task::Eval(args) => eval::run(&args),
        Task::Setup => setup::probe_toolchain(),
        Task::Clients => clients::install().map(|folder| println!("{}", folder.display())),
    }
}

/// The root of the checkout.
fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}
