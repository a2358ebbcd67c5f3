//! The guests' disk and kernels.

use std::fs;
use std::path::PathBuf;
use std::thread;

use anyhow::Result;

use crate::cache::cached;
use crate::process::{Run, as_root};
use crate::{setup, workspace};

pub const QEMU: &str = "qemu-system-x86_64";

/// Returns a folder with `disk`, `SERIES/vmlinuz` and `SERIES/initrd`, and installs QEMU.
pub fn prepare() -> Result<PathBuf> {
    setup::system(&[(QEMU, "qemu-system-x86")])?;
    let source = workspace().join("xtask/guest");
    let files = ["image.sh", "init.sh", "job.service", "requirements.txt"];
    let recipe = files.iter().map(|name| fs::read(source.join(name)));
    cached("guest-image", recipe.collect::<Result<Vec<_>, _>>()?, |folder| {
        setup::system(&[
            ("mmdebstrap", "mmdebstrap"),
            ("mount", "mount"),
            ("mke2fs", "e2fsprogs"),
            ("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring"),
        ])?;
        setup::pip_for_guests("download")?
            .arg("--requirement")
            .arg(source.join("requirements.txt"))
            .arg("--dest")
            .arg(folder.join("wheels"))
            .run()?;
        as_root("sh")?.arg(source.join("image.sh")).arg(folder).run()
    })
}

/// Making the image mostly waits for the network and the disk, so it overlaps well with compiling.
pub fn prepare_during<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    thread::scope(|scope| {
        let image = scope.spawn(prepare);
        let done = work()?;
        image.join().expect("set-up does not panic").map(|_| done)
    })
}
