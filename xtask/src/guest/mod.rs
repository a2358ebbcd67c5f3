//! Runs scripts as root in throwaway Debian 12 guests, which have systemd and no network.

pub mod image;

use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use tempfile::TempDir;

use crate::arch::Arch;

const BOOT_LIMIT: Duration = Duration::from_secs(240);
/// Under `preempt=full` probes can be interrupted midway, which is when their races show.
/// With `norandmaps` the emulator translates a program once, and not at each start.
const KERNEL_ARGS: &str = "quiet oops=panic mitigations=off norandmaps preempt=full no_timer_check";

/// Ubuntu's list of security modules.
pub const WITHOUT_BPF_LSM: &str = "lsm=lockdown,capability,landlock,yama,apparmor";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kernel {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
    #[value(name = "6.18")]
    V6_18,
    /// The newest of Debian's backports
    Newest,
    /// Linux 6.12 on arm64
    Arm64,
}

impl Kernel {
    pub const OLDEST_AND_NEWEST: [Self; 2] = [Self::V6_1, Self::Newest];
    pub const BETWEEN: [Self; 2] = [Self::V6_12, Self::V6_18];

    pub fn arch(self) -> Arch {
        if self == Self::Arm64 { Arch::Arm64 } else { Arch::Amd64 }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

pub struct Guest {
    kernel: Kernel,
    /// Added to the kernel's command line, where a later value wins.
    pub kernel_args: Vec<String>,
    /// Added to QEMU's command line, where a later `-smp` or `-m` wins.
    pub qemu_args: Vec<String>,
    /// How long the scripts may take in all.
    pub time_limit: Duration,
    /// In the place of the usual one.
    pub image: Option<PathBuf>,
    shared: TempDir,
    mounts: Vec<(String, PathBuf)>,
}

/// Why a guest stopped before its scripts ended.
enum Fault {
    /// The guest never reached its first script, or the emulator crashed it. Worth another try.
    Rig(&'static str),
    Job(&'static str),
}

impl Guest {
    pub fn new(kernel: Kernel) -> Result<Self> {
        Ok(Self {
            kernel,
            kernel_args: Vec::new(),
            qemu_args: Vec::new(),
            time_limit: Duration::from_secs(50 * 60),
            image: None,
            shared: tempfile::Builder::new().prefix("turnguard-guest").tempdir()?,
            mounts: Vec::new(),
        })
    }

    /// The folder that the guest has at `/mnt`, where its scripts start. Both sides can write to it.
    pub fn shared(&self) -> &Path {
        self.shared.path()
    }

    /// Shows a folder of the host at `/mnt/NAME`, read-only.
    pub fn mount(&mut self, name: &str, folder: &Path) -> Result<()> {
        fs::create_dir(self.shared().join(name))?;
        self.mounts.push((name.to_owned(), folder.to_owned()));
        Ok(())
    }

    /// Copies in the package, at `/mnt/turnguard.deb`, and programs. Returns the script that
    /// installs the package and puts the programs on `PATH`.
    pub fn stage(&self, package: &Path, programs: &[(String, PathBuf)]) -> Result<&'static str> {
        fs::copy(package, self.shared().join("turnguard.deb"))?;
        let bin = self.shared().join("bin");
        fs::create_dir(&bin)?;
        for (name, path) in programs {
            fs::copy(path, bin.join(name))?;
        }
        Ok("cp -r /mnt/bin /usr/local/\n\
            dpkg --install /mnt/turnguard.deb >/dev/null\n\
            systemctl --quiet is-active turnguard || journalctl --lines=60 --unit=turnguard\n")
    }

    /// Runs each script with `bash -eu -o pipefail`, with a reboot between two, and hands each line
    /// that they print to `print` as it comes. Returns whether all passed. An error means that the
    /// guest gave no answer.
    pub fn run(&self, scripts: &[&str], print: &mut dyn FnMut(&str)) -> Result<bool> {
        let image = self.image.clone().map_or_else(|| image::prepare(self.kernel.arch()), Ok)?;
        let mut outcome = self.attempt(&image, scripts, print)?;
        if let Err(Fault::Rig(cause)) = outcome {
            eprintln!("warning: the {} guest {cause}; starting it once more", self.kernel);
            outcome = self.attempt(&image, scripts, print)?;
        }
        match outcome {
            Ok(passed) => Ok(passed),
            Err(Fault::Rig(cause) | Fault::Job(cause)) => {
                let console = self.console()?;
                let lines: Vec<_> = console.lines().collect();
                let end = lines[lines.len().saturating_sub(60)..].join("\n");
                bail!("the {} guest {cause}. Its console ends:\n{end}", self.kernel)
            }
        }
    }

    fn job(&self, name: &str) -> PathBuf {
        self.shared().join(".job").join(name)
    }

    fn console(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.job("console"))?).into_owned())
    }

    fn attempt(
        &self,
        image: &Path,
        scripts: &[&str],
        print: &mut dyn FnMut(&str),
    ) -> Result<Result<bool, Fault>> {
        if self.job("").exists() {
            fs::remove_dir_all(self.job(""))?;
        }
        fs::create_dir(self.job(""))?;
        fs::write(self.job("run.sh"), include_str!("../../guest/run.sh"))?;
        for (script, boot) in scripts.iter().zip(1..) {
            fs::write(self.job(&format!("{boot}.sh")), script)?;
        }
        File::create(self.job("output"))?;
        let mut output = BufReader::new(File::open(self.job("output"))?);
        let mut line = Vec::new();

        let mut qemu = Emulator(self.qemu(image)?.spawn().context("cannot start QEMU")?);
        let started = Instant::now();
        loop {
            thread::sleep(Duration::from_millis(200));
            let outcome = self.outcome(&mut qemu, started.elapsed())?;
            output.read_until(b'\n', &mut line)?;
            while line.ends_with(b"\n") || (outcome.is_some() && !line.is_empty()) {
                print(String::from_utf8_lossy(&line).trim_end());
                line.clear();
                output.read_until(b'\n', &mut line)?;
            }
            if let Some(outcome) = outcome {
                return Ok(outcome);
            }
        }
    }

    fn outcome(&self, qemu: &mut Emulator, age: Duration) -> Result<Option<Result<bool, Fault>>> {
        if let Ok(status) = fs::read_to_string(self.job("status")) {
            return Ok(Some(Ok(status.trim() == "0")));
        }
        let console = self.console()?;
        let crashed = console.contains("end Kernel panic") || qemu.0.try_wait()?.is_some();
        let booted = self.job("boots").exists();
        let fault = match (booted, crashed) {
            (false, _) if crashed || age > BOOT_LIMIT => {
                Fault::Rig("failed to boot, so nothing ran")
            }
            // Emulated CPUs can run a stale breakpoint while the kernel patches its own code.
            (true, true) if console.contains("int3: 0000") => Fault::Rig("met an emulator fault"),
            (true, true) => Fault::Job("booted, then crashed"),
            (true, false) if age > self.time_limit => Fault::Job("booted, then ran out of time"),
            _ => return Ok(None),
        };
        Ok(Some(Err(fault)))
    }

    fn qemu(&self, image: &Path) -> Result<Command> {
        // In QEMU's options, a comma is written twice.
        let quote = |path: &Path| path.display().to_string().replace(',', ",,");
        let share = |tag: &str, path: &Path, access: &str| {
            let options = "security_model=none,multidevs=remap";
            [
                "-virtfs".into(),
                format!("local,mount_tag={tag},path={},{options}{access}", quote(path)),
            ]
        };
        let kernel = image.join(self.kernel.to_string());
        let arch = self.kernel.arch();
        let (machine, terminal) = match arch {
            Arch::Amd64 => (["-machine", "pc", "-cpu", "max"], "ttyS0"),
            // Emulating a newer one's pointer authentication would take most of the time.
            Arch::Arm64 => (["-machine", "virt", "-cpu", "cortex-a72"], "ttyAMA0"),
        };
        let emulate =
            arch != Arch::HOST || !has_kvm()? || self.qemu_args.iter().any(|arg| arg == "-icount");
        let console = File::create(self.job("console"))?;
        // setpriv ends the guest with xtask, however that ends.
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL", &image::qemu(arch)])
            .args(["-accel", if emulate { "tcg" } else { "kvm" }])
            .args(machine)
            .args(["-smp", "2", "-m", "3G", "-nodefaults", "-display", "none"])
            .args(["-nic", "none", "-serial", "stdio", "-kernel"])
            .args([kernel.join("vmlinuz"), "-initrd".into(), kernel.join("initrd")])
            .args([
                "-append",
                &format!("console={terminal} {KERNEL_ARGS} {}", self.kernel_args.join(" ")),
            ])
            .arg("-drive")
            .arg(format!("file={},format=raw,if=virtio,snapshot=on", quote(&image.join("disk"))))
            .args(share("job", self.shared(), ""))
            .args(self.mounts.iter().flat_map(|(tag, path)| share(tag, path, ",readonly=on")))
            .args(&self.qemu_args)
            .stdin(Stdio::null())
            .stdout(console.try_clone()?)
            .stderr(console);
        Ok(qemu)
    }
}

/// Unlike `println!`, it does not panic when a reader such as `head` closes the output.
pub fn to_stdout(line: &str) {
    _ = writeln!(io::stdout(), "{line}");
}

/// Some virtual machines offer `/dev/kvm` on a CPU that cannot run guests.
fn has_kvm() -> Result<bool> {
    let cpu = fs::read_to_string("/proc/cpuinfo")?;
    let capable = cpu.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm"));
    Ok(capable && File::options().read(true).write(true).open("/dev/kvm").is_ok())
}

/// A running QEMU, which ends when dropped. Its disk is a snapshot, so nothing is lost.
struct Emulator(Child);

impl Drop for Emulator {
    fn drop(&mut self) {
        if let Err(error) = self.0.kill().and_then(|()| self.0.wait()) {
            eprintln!("warning: cannot stop QEMU: {error}");
        }
    }
}
