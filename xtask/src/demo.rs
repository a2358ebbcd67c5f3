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
    let package = image::prepare_during(package::build)?;
    let guest = Guest::new(args.kernel)?;
    let script = format!("{}demo", guest.stage(&package, &guest_tests::programs(&[])?)?);
    eprintln!("==> Booting Linux {} and installing the package there", args.kernel);
    let passed = guest.run(&[&script], &mut guest::to_stdout)?;
    ensure!(passed, "the guest booted, and the demo failed");
    Ok(())
}
