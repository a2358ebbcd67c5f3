//! Builds the Debian package from the release binary and guard-userspace/dist.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::{Run, build_release, cargo, step};
use crate::{setup, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DIST: &str = "guard-userspace/dist";

/// Each file's source in `DIST`, its place in the package, and its mode.
const FILES: &[(&str, &str, u32)] = &[
    ("turnguard.service", "lib/systemd/system/turnguard.service", 0o644),
    ("turnguard-enforce.service", "lib/systemd/system/turnguard-enforce.service", 0o644),
    ("turnguard.toml", "etc/turnguard/turnguard.toml", 0o644),
    ("../../LICENSE", "usr/share/doc/turnguard/copyright", 0o644),
    ("debian/conffiles", "DEBIAN/conffiles", 0o644),
    ("debian/postinst", "DEBIAN/postinst", 0o755),
    ("debian/prerm", "DEBIAN/prerm", 0o755),
    ("debian/postrm", "DEBIAN/postrm", 0o755),
];

/// Returns the path of the package.
pub fn build() -> Result<PathBuf> {
    setup::probe_toolchain()?;
    setup::system(&[("dpkg-deb", "dpkg"), ("dpkg-shlibdeps", "dpkg-dev")])?;
    let built = step("Building turnguard", || build_release(&["--bins"]))?;
    let (_, binary) = built.iter().find(|(name, _)| name == "turnguard").context("no binary")?;
    let metadata = cargo().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let target = Path::new(metadata["target_directory"].as_str().context("no target folder")?);
    let promised = target.join("release/turnguard");
    if *binary != promised {
        // Cargo may have left a hard link to a build of its own there.
        Command::new("cp").arg("--remove-destination").args([binary, &promised]).run()?;
    }
    let folder = target.join("debian");
    fs::create_dir_all(&folder)?;
    step("Packaging", || pack(binary, &folder))
}

fn pack(binary: &Path, folder: &Path) -> Result<PathBuf> {
    let scratch = tempfile::tempdir_in(folder)?;
    // dpkg-shlibdeps expects the layout of a source package.
    let root = scratch.path().join("debian/turnguard");
    let dist = workspace().join(DIST);
    install(binary, &root.join("usr/bin/turnguard"), 0o755)?;
    for (source, place, mode) in FILES {
        install(&dist.join(source), &root.join(place), *mode)?;
    }
    add_documentation(binary, &root.join("usr/share"))?;
    // Undoes the builder's umask.
    Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root).run()?;

    let architecture = Command::new("dpkg").arg("--print-architecture").read()?;
    let size = Command::new("du").args(["-sk", "."]).current_dir(&root).read()?;
    let control = format!(
        "Package: turnguard\nVersion: {VERSION}\nArchitecture: {architecture}\n\
         Installed-Size: {}\nDepends: {}\n{}",
        size.trim_end_matches(['\t', '.']),
        libraries(&root.join("usr/bin/turnguard"), scratch.path())?,
        fs::read_to_string(dist.join("debian/control"))?
    );
    fs::write(root.join("DEBIAN/control"), control)?;

    let package = folder.join(format!("turnguard_{VERSION}_{architecture}.deb"));
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "-z1", "--build"])
        .args([&root, &package])
        .read()?;
    Ok(package)
}

fn add_documentation(binary: &Path, share: &Path) -> Result<()> {
    let man = share.join("man/man1");
    Command::new(binary).args(["generate", "man"]).arg(&man).run()?;
    Command::new("gzip").args(["--recursive", "--no-name"]).arg(man).run()?;
    for (shell, folder, name) in [
        ("bash", "bash-completion/completions", "turnguard"),
        ("zsh", "zsh/vendor-completions", "_turnguard"),
        ("fish", "fish/vendor_completions.d", "turnguard.fish"),
    ] {
        let script = Command::new(binary).args(["generate", "completions", shell]).read()?;
        fs::create_dir_all(share.join(folder))?;
        fs::write(share.join(folder).join(name), script + "\n")?;
    }
    let manual = share.join("doc/turnguard");
    Command::new("cp").args(["-r", "README.md", "docs"]).arg(manual).current_dir(workspace()).run()
}

fn install(source: &Path, place: &Path, mode: u32) -> Result<()> {
    fs::create_dir_all(place.parent().context("a file has a folder")?)?;
    fs::copy(source, place).with_context(|| format!("cannot copy {}", source.display()))?;
    Ok(fs::set_permissions(place, Permissions::from_mode(mode))?)
}

/// The packages of the shared libraries that the binary needs.
fn libraries(binary: &Path, scratch: &Path) -> Result<String> {
    fs::write(scratch.join("debian/control"), "")?;
    let line = Command::new("dpkg-shlibdeps").arg("-O").arg(binary).current_dir(scratch).read()?;
    Ok(line.trim_start_matches("shlibs:Depends=").to_owned())
}
