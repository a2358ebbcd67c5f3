//! Shows the main job on a real kernel.

use anyhow::{Result, ensure};

use crate::guest::{self, Guest, Kernel, image};
use crate::{guest_tests, package};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
}

pub fn run(args: &Args) -> Result<()> {
    let arch = args.kernel.arch();
    let package = image::prepare_during(arch, || package::build(arch))?;
    let guest = Guest::new(args.kernel)?;
    let script = format!("{}demo", guest.stage(&package, &guest_tests::programs(arch, &[])?)?);
    eprintln!("==> Booting Linux {} and installing the package there", args.kernel);
    let passed = guest.run(&[&script], &mut guest::to_stdout)?;
    ensure!(passed, "the guest booted, and the demo failed");
    Ok(())
}
