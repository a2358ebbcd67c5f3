//! The guests' disk and kernels.

use std::fs;
use std::path::PathBuf;
use std::thread;

use anyhow::Result;

use crate::arch::Arch;
use crate::cache::cached;
use crate::process::{Run, as_root};
use crate::{setup, workspace};

pub fn qemu(arch: Arch) -> String {
    format!("qemu-system-{}", arch.machine())
}

/// Returns a folder with `disk`, `KERNEL/vmlinuz` and `KERNEL/initrd`, and installs QEMU.
pub fn prepare(arch: Arch) -> Result<PathBuf> {
    build(arch, arch.debian(), if arch == Arch::Arm64 { "image-arm64.sh" } else { "image.sh" })
}

/// The same for a guest with container runtimes, and Linux 6.12 alone.
pub fn prepare_node() -> Result<PathBuf> {
    build(Arch::Amd64, "node", "image-node.sh")
}

fn build(arch: Arch, name: &str, script: &str) -> Result<PathBuf> {
    let emulator = if arch == Arch::Arm64 { "qemu-system-arm" } else { "qemu-system-x86" };
    setup::system(&[(&qemu(arch), emulator)])?;
    let source = workspace().join("xtask/guest");
    let files = [script, "common.sh", "init.sh", "job.service", "requirements.txt"];
    let recipe = files.iter().map(|name| fs::read(source.join(name)));
    let name = format!("guest-image-{name}");
    cached(&name, recipe.collect::<Result<Vec<_>, _>>()?, |folder| {
        setup::system(&[
            ("mmdebstrap", "mmdebstrap"),
            ("mount", "mount"),
            ("mke2fs", "e2fsprogs"),
            ("depmod", "kmod"),
            ("xz", "xz-utils"),
            ("cpio", "cpio"),
            ("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring"),
        ])?;
        if script == "image.sh" {
            setup::pip_for_guests("download")?
                .arg("--requirement")
                .arg(source.join("requirements.txt"))
                .arg("--dest")
                .arg(folder.join("wheels"))
                .run()?;
        }
        as_root("sh")?.arg(source.join(script)).arg(folder).run()
    })
}

/// Making the image mostly waits for the network and the disk, so it overlaps well with compiling.
pub fn prepare_during<T>(arch: Arch, work: impl FnOnce() -> Result<T>) -> Result<T> {
    thread::scope(|scope| {
        let image = scope.spawn(|| prepare(arch));
        let done = work()?;
        image.join().expect("set-up does not panic").map(|_| done)
    })
}
