//! Shows the main job on a real kernel.

use std::io::{self, Write};

use anyhow::{Result, ensure};

use crate::guest::{Guest, Kernel, image};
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
    // A reader that has gone away is no fault of the demo.
    let passed = guest.run(&[&script], &mut |line| drop(writeln!(io::stdout(), "{line}")))?;
    ensure!(passed, "the guest booted, and the demo failed");
    Ok(())
}
