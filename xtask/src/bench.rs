//! Runs tests/src/bin/bench, in a guest or on this machine.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;
use crate::guest::{self, Guest, Kernel, WITHOUT_BPF_LSM, image};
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
    /// Run in a guest what --here runs, by the wall clock and on two processors
    #[arg(long, conflicts_with = "here")]
    as_if_here: bool,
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
    let programs = guest_tests::programs(arch, &[])?;
    let is_table = task == "overhead" && !args.as_if_here;
    let measure = |has_lsm: bool, print: &mut dyn FnMut(&str)| {
        let mut guest = Guest::new(args.kernel)?;
        guest.time_limit = Duration::from_secs(3600);
        guest.kernel_args.extend((!has_lsm).then(|| WITHOUT_BPF_LSM.to_owned()));
        if !args.as_if_here {
            guest.qemu_args.extend(["-smp", "1"].map(String::from));
        }
        if !args.scale && !args.as_if_here {
            // One instruction is one nanosecond, and idle time is skipped.
            guest.qemu_args.extend(["-icount", "shift=0,sleep=off"].map(String::from));
            // Debian's default, under which the figures of other monitors were taken.
            guest.kernel_args.push("preempt=voluntary".to_owned());
            // Or else khugepaged would add 4% to whichever tasks it happened to wake up during.
            guest.kernel_args.push("transparent_hugepage=madvise".to_owned());
        }
        let install = guest.stage(&package, &programs)?;
        let flags = if is_table && has_lsm { "--auditd" } else { "" };
        let script = format!(
            "{install}systemctl stop turnguard; turnguard probes unload; cd /\nTURNGUARD_BIN=/usr/bin/turnguard bench {task} {flags}"
        );
        ensure!(guest.run(&[&script], print)?, "the guest booted, and the benchmark failed");
        Ok(())
    };
    eprintln!("==> Measuring on Linux {}. Each row takes a minute or more", args.kernel);
    if !is_table {
        return measure(true, &mut guest::to_stdout);
    }
    let mut later = String::new();
    let outcomes = thread::scope(|scope| {
        let other = scope.spawn(|| measure(false, &mut |line| later += &format!("\n{line}")));
        [measure(true, &mut guest::to_stdout), other.join().expect("the rig does not panic")]
    });
    guest::to_stdout(&later);
    outcomes.into_iter().collect()
}
