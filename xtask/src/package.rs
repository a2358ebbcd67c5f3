//! Builds the packages that guard-userspace/Cargo.toml describes, with cargo-deb and cargo-generate-rpm.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::build::{self, target_folder};
use crate::cache::cached;
use crate::process::{Run, cargo, step};
use crate::{setup, workspace};

/// The last release whose daemon ran as root, in one process.
const RELEASED: &str = "d382d7e956f82136c3da0cac8868d315d13cedda";

pub const PROGRAMS: [&str; 2] = ["turnguard", "turnguard-cluster"];

/// Returns the path of the release binary. The other program lies beside it.
pub fn binary(arch: Arch) -> Result<PathBuf> {
    setup::probe_toolchain()?;
    let built = step(&format!("Building turnguard for {}", arch.debian()), || {
        build::release(arch, &["--bins"])
    })?;
    Ok(built.into_iter().find(|(name, _)| name == "turnguard").context("no binary")?.1)
}

/// Returns the path of the package.
pub fn build(arch: Arch) -> Result<PathBuf> {
    stage(arch)?;
    step("Packaging", || {
        let mut deb = setup::cargo_deb()?;
        deb.args(["--package=guard-userspace", "--no-build", "--no-strip"]).args(target_flag(arch));
        // Emulated guests unpack gzip faster than xz.
        deb.args(["--fast", "--compress-type=gz", "--compress-system"]);
        Ok(deb.current_dir(workspace()).read()?.into())
    })
}

fn target_flag(arch: Arch) -> Option<String> {
    arch.foreign_target().map(|target| format!("--target={target}"))
}

/// Returns the path of the package of [`RELEASED`], which that commit's own xtask builds from git's history.
pub fn released() -> Result<PathBuf> {
    let folder = cached("released-package", RELEASED, |folder| {
        let (archive, source) = (folder.join("source.tar"), folder.join("source"));
        let mut git = Command::new("git");
        git.args(["archive", RELEASED, "--output"]).arg(&archive).current_dir(workspace());
        git.run().context("the history lacks the release\n  fix: run `git fetch --unshallow`")?;
        fs::create_dir(&source)?;
        Command::new("tar").args(["--touch", "-xf"]).arg(&archive).current_dir(&source).run()?;
        let target = workspace().join("target/released");
        let mut xtask = cargo();
        xtask.args(["xtask", "package"]).current_dir(&source).env("CARGO_TARGET_DIR", &target);
        fs::copy(source.join(xtask.read()?), folder.join("turnguard.deb"))?;
        fs::remove_file(archive)?;
        Ok([source, target].iter().try_for_each(fs::remove_dir_all)?)
    })?;
    Ok(folder.join("turnguard.deb"))
}

/// Returns the path of an RPM of the files that [`build`] has prepared.
pub fn rpm(arch: Arch, release: u32) -> Result<PathBuf> {
    let (target, version) = (target_folder()?, env!("CARGO_PKG_VERSION"));
    let path = target.join(format!("rpm/turnguard-{version}-{release}.{}.rpm", arch.machine()));
    fs::create_dir_all(target.join("rpm"))?;
    let mut rpm = setup::cargo_generate_rpm()?;
    rpm.args(["--package=guard-userspace", "--payload-compress=gzip", "--auto-req=builtin"]);
    rpm.args(["--set-metadata", &format!("release = '{release}'"), "--target-dir"]).arg(target);
    rpm.args(target_flag(arch))
        .arg("--output")
        .arg(&path)
        .current_dir(workspace())
        .run()
        .map(|()| path)
}

/// Puts the binary, its manual pages and its completions where the packagers look for them.
fn stage(arch: Arch) -> Result<()> {
    // The pages are written by a binary that runs here.
    let runnable = binary(Arch::HOST)?;
    let binary = if arch == Arch::HOST { runnable.clone() } else { binary(arch)? };
    let folder = target_folder()?.join(arch.foreign_target().unwrap_or_default()).join("release");
    let share = folder.join("share");
    // An earlier run may have left the page of a command that no longer exists.
    _ = fs::remove_dir_all(&share);
    Command::new(&runnable).args(["generate", "man"]).arg(share.join("man")).run()?;
    Command::new("gzip").args(["--recursive", "--no-name"]).arg(&share).run()?;
    for shell in ["bash", "fish", "zsh"] {
        let script = Command::new(&runnable).args(["generate", "completions", shell]).read()?;
        fs::write(share.join(shell), script + "\n")?;
    }
    if binary.parent() != Some(&folder) {
        // Cargo may have left a hard link to a build of its own there.
        Command::new("cp")
            .arg("--remove-destination")
            .args(PROGRAMS.map(|it| binary.with_file_name(it)))
            .arg(folder)
            .run()?;
    }
    Ok(())
}
