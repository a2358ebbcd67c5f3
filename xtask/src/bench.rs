//! Runs tests/src/bin/bench, in a guest or on this machine.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;
use crate::guest::{self, Guest, Kernel, image};
use crate::process::{Run, as_root};
use crate::{guest_tests, package};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
    /// Measure memory and loss under 100,000 processes, and latency under a flood, in wall time
    #[arg(long)]
    scale: bool,
    /// Measure a start under the coding profile
    #[arg(long, conflicts_with = "scale")]
    enrolment: bool,
    /// Load the probes into this machine's own kernel, as root, and measure wall time
    #[arg(long, conflicts_with = "kernel")]
    here: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let task = match (args.scale, args.enrolment) {
        (true, _) => "scale",
        (_, true) => "enrolment",
        _ => "overhead",
    };
    if args.here {
        package::build(Arch::HOST)?;
        let programs = guest_tests::programs(Arch::HOST, &[])?;
        let (_, bench) =
            programs.iter().find(|(name, _)| name == "bench").context("no benchmark")?;
        eprintln!("==> Measuring on this kernel. Figures are nanoseconds of wall time");
        return as_root("env")?
            .arg(format!("TURNGUARD_BIN={}", bench.with_file_name("turnguard").display()))
            .arg(bench)
            .arg(task)
            .run();
    }

    let arch = args.kernel.arch();
    let package = image::prepare_during(arch, || package::build(arch))?;
    let mut guest = Guest::new(args.kernel)?;
    guest.time_limit = Duration::from_secs(3600);
    let mut command = format!("bench {task}");
    guest.qemu_args.extend(["-smp", "1"].map(String::from));
    if !args.scale {
        // One instruction is one nanosecond, and idle time is skipped.
        guest.qemu_args.extend(["-icount", "shift=0,sleep=off"].map(String::from));
        // Debian's default, under which the figures of other monitors were taken.
        guest.kernel_args.push("preempt=voluntary".to_owned());
        // Or else khugepaged would add 4% to whichever tasks it happened to wake up during.
        guest.kernel_args.push("transparent_hugepage=madvise".to_owned());
    }
    if task == "overhead" {
        command.push_str(" --auditd");
    }
    let install = guest.stage(&package, &guest_tests::programs(arch, &[])?)?;
    let script = format!(
        "{install}systemctl stop turnguard; turnguard probes unload; cd /\nTURNGUARD_BIN=/usr/bin/turnguard {command}"
    );
    eprintln!("==> Measuring on Linux {}. Each row takes a minute or more", args.kernel);
    let passed = guest.run(&[&script], &mut guest::to_stdout)?;
    ensure!(passed, "the guest booted, and the benchmark failed");
    Ok(())
}
