//! Installs what the machine lacks. Off Debian, it names what to install.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Access;

use crate::arch::Arch;
use crate::cache::{cached, lock};
use crate::process::{Run, as_root, cargo, find, step};

const BPF_LINKER: &str = "bpf-linker@^0.13";
const CARGO_DEB: (&str, &str) = ("cargo-deb", "3.8.0");
const CARGO_DENY: (&str, &str) = ("cargo-deny", "0.19.0");
const CARGO_GENERATE_RPM: (&str, &str) = ("cargo-generate-rpm", "0.21.1");
const CARGO_FUZZ: (&str, &str) = ("cargo-fuzz", "0.13.2");

/// Makes sure of each `(program or absolute path, the Debian package that holds it)`.
pub fn system(needs: &[(&str, &str)]) -> Result<()> {
    let missing = || {
        let absent = |file: &str| find(file).is_none();
        needs.iter().filter(|(file, _)| absent(file)).map(|need| need.1).collect::<Vec<_>>()
    };
    if missing().is_empty() {
        return Ok(());
    }
    let _lock = lock("packages")?;
    let packages = missing();
    if packages.is_empty() {
        return Ok(());
    }
    let names = packages.join(" ");
    ensure!(
        find("apt-get").is_some(),
        "this machine lacks some programs\n  fix: install its equivalents of Debian's {names}"
    );
    step(&format!("Installing {names} with apt-get"), || {
        update_package_lists()?;
        as_root("env")?
            .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq", "--yes"])
            .args(["--no-install-recommends", "-o", "DPkg::Lock::Timeout=300"])
            .args(packages)
            .read()
            .map(drop)
    })
}

fn update_package_lists() -> Result<()> {
    // One unreachable third-party source fails the update, but leaves Debian's lists usable.
    if let Err(error) = as_root("apt-get")?.args(["update", "-qq"]).run() {
        eprintln!("warning: {error}");
    }
    Ok(())
}

/// Unpacks a Debian package into the cache. Installing a server's package would also start it.
pub fn unpacked(package: &str) -> Result<PathBuf> {
    cached(package, "unpacked", |folder| {
        ensure!(find("apt-get").is_some(), "{package} is missing\n  fix: install it on PATH");
        let _lock = lock("packages")?;
        update_package_lists()?;
        let unpack = r#"apt-get -qq download "$0" && dpkg-deb --extract ./*.deb . && rm ./*.deb"#;
        Command::new("sh").args(["-c", unpack, package]).current_dir(folder).run()
    })
}

/// A virtual environment with the packages of a requirements file.
pub fn venv(name: &str, requirements: &str) -> Result<PathBuf> {
    cached(name, requirements, |folder| {
        let import = Command::new("python3").args(["-c", "import ensurepip"]).output();
        if !import.is_ok_and(|output| output.status.success()) {
            system(&[("/usr/share/doc/python3-venv/copyright", "python3-venv")])?;
        }
        Command::new("python3").args(["-m", "venv"]).arg(folder).run()?;
        let file = folder.join("requirements.txt");
        fs::write(&file, requirements)?;
        if requirements.is_empty() {
            return Ok(());
        }
        Command::new(folder.join("bin/pip")).args(PIP_QUIET).args(["install", "-r"]).arg(file).run()
    })
}

const PIP_QUIET: [&str; 2] = ["--quiet", "--disable-pip-version-check"];

/// `pip SUBCOMMAND`, choosing packages for the guests' Python whatever the host's is.
pub fn pip_for_guests(subcommand: &str) -> Result<Command> {
    let mut pip = Command::new(venv("pip", "")?.join("bin/pip"));
    pip.args(PIP_QUIET).args([subcommand, "--only-binary=:all:", "--python-version=3.11"]);
    for glibc in ["2014", "_2_17", "_2_28", "_2_34"] {
        pip.arg(format!("--platform=manylinux{glibc}_x86_64"));
    }
    Ok(pip)
}

/// What compiling the probes takes beyond Rust: the standard library's source, and bpf-linker.
pub fn probe_toolchain() -> Result<()> {
    system(&[("cc", "build-essential")])?;
    let _lock = lock("toolchain")?;
    let sysroot = sysroot()?;
    if !sysroot.join("lib/rustlib/src/rust/library/core").exists() {
        step("Installing rust-src", || rust_src(&sysroot))?;
    }
    if find("bpf-linker").is_none() {
        bpf_linker()?;
    }
    Ok(())
}

pub fn sysroot() -> Result<PathBuf> {
    Ok(Command::new("rustc").args(["--print", "sysroot"]).read()?.into())
}

/// Returns the name of GCC for another processor.
pub fn cross_compiler(arch: Arch) -> Result<String> {
    let system_name = format!("{}-linux-gnu", arch.machine());
    let compiler = format!("{system_name}-gcc");
    system(&[
        (&compiler, &format!("gcc-{}", system_name.replace('_', "-"))),
        (&format!("/usr/{system_name}/lib/crt1.o"), &format!("libc6-dev-{}-cross", arch.debian())),
    ])?;
    Ok(compiler)
}

/// Returns false if rustup cannot give it, so that it must be built from its source.
pub fn add_standard_library(target: &str) -> Result<bool> {
    let added = || Command::new("rustup").args(["target", "add", target]).output();
    Ok(sysroot()?.join("lib/rustlib").join(target).join("lib").exists()
        || added().is_ok_and(|output| output.status.success()))
}

pub fn cargo_deb() -> Result<Command> {
    system(&[("dpkg-shlibdeps", "dpkg-dev")])?;
    Ok(Command::new(compiled(CARGO_DEB)?))
}

pub fn cargo_generate_rpm() -> Result<Command> {
    compiled(CARGO_GENERATE_RPM).map(Command::new)
}

pub fn cargo_fuzz() -> Result<PathBuf> {
    // libFuzzer is written in C++.
    system(&[("c++", "build-essential")])?;
    compiled(CARGO_FUZZ)
}

/// Compiling cargo-deny takes minutes, so that is the last resort.
pub fn cargo_deny() -> Result<PathBuf> {
    let (name, version) = CARGO_DENY;
    if let Some(program) = find(name) {
        return Ok(program);
    }
    if let Some(micromamba) = find("micromamba") {
        let fetch = |folder: &Path| {
            conda_forge(&micromamba, &format!("{name}={version}"), &folder.join("prefix")).run()
        };
        match cached("conda-forge", CARGO_DENY, fetch) {
            Ok(folder) => return Ok(folder.join("prefix/bin").join(name)),
            Err(error) => eprintln!("warning: {error:#}"),
        }
    }
    compiled(CARGO_DENY)
}

/// Compiles a crate's program unoptimised, which takes a fraction of the time.
fn compiled((name, version): (&str, &str)) -> Result<PathBuf> {
    let release = format!("{name}@{version}");
    let folder = cached(name, &release, |folder| {
        let flags = ["--locked", "--debug", "--no-default-features", "--root"];
        let mut install = cargo();
        install.args(["install", &release]).args(flags).arg(folder);
        install.env("CARGO_PROFILE_DEV_DEBUG", "false").run()
    })?;
    Ok(folder.join("bin").join(name))
}

/// Returns the folder of the programs in these packages, which Debian 12 lacks.
pub fn conda(name: &str, packages: &str) -> Result<PathBuf> {
    let folder = cached(name, packages, |folder| {
        let micromamba = find("micromamba").with_context(|| format!("{name} is missing\n  fix: install micromamba, with which it is taken from conda-forge"))?;
        conda_forge(&micromamba, packages, &folder.join("prefix")).run()
    })?;
    Ok(folder.join("prefix/bin"))
}

/// Returns its folder.
pub fn helm() -> Result<PathBuf> {
    let installed = find("helm").and_then(|it| Some(it.parent()?.to_owned()));
    installed.map_or_else(|| conda("helm", "kubernetes-helm=4.2.0"), Ok)
}

fn conda_forge(micromamba: &Path, packages: &str, prefix: &Path) -> Command {
    let mut create = Command::new(micromamba);
    create.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]);
    create.args(packages.split(' ')).arg("--prefix").arg(prefix);
    create
}

/// Adds rustfmt and clippy, which rustup's minimal profile leaves out.
pub fn rust_linters() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !cargo().args([subcommand, "--version"]).output()?.status.success() {
            step(&format!("Installing {component}"), || rustup_add(component))?;
        }
    }
    Ok(())
}

fn rustup_add(component: &str) -> Result<()> {
    Command::new("rustup").args(["component", "add", component]).run()
}

fn rustc_says(field: &str) -> Result<String> {
    let version = Command::new("rustc").arg("-vV").read()?;
    let value = version.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(": "));
    Ok(value.with_context(|| format!("`rustc -vV` gives no {field}"))?.to_owned())
}

fn rust_src(sysroot: &Path) -> Result<()> {
    let Err(error) = rustup_add("rust-src") else { return Ok(()) };
    let release = rustc_says("release")?;
    let Some(micromamba) = find("micromamba") else {
        bail!(
            "{error}\n  fix: install rust-src {release} into {}, or install micromamba, \
             with which it is taken from conda-forge",
            sysroot.display()
        );
    };
    eprintln!("    rustup could not add it, so it is taken from conda-forge");
    let scratch = tempfile::tempdir()?;
    let prefix = scratch.path().join("prefix");
    conda_forge(&micromamba, &format!("rust-src={release}"), &prefix).arg("--no-deps").run()?;
    let rustlib = sysroot.join("lib/rustlib");
    let writable = rustix::fs::access(&rustlib, Access::WRITE_OK).is_ok();
    let mut copy = if writable { Command::new("cp") } else { as_root("cp")? };
    copy.arg("-rL").arg(prefix.join("lib/rustlib/src")).arg(rustlib).run()
}

/// bpf-linker reads rustc's bitcode, so it must be built with the same major version of LLVM.
fn bpf_linker() -> Result<()> {
    let version = rustc_says("LLVM version")?;
    let llvm = format!("llvm-{}", version.split('.').next().unwrap_or(&version));
    let tools = format!("/usr/lib/{llvm}/bin");
    let mut install = cargo();
    install.args(["install", BPF_LINKER, "--no-default-features", "--features", &llvm]);
    system(&[(&format!("/usr/lib/{llvm}/include/llvm-c/Core.h"), &format!("{llvm}-dev"))])
        .with_context(|| format!("{BPF_LINKER}, with the feature {llvm}, is not on PATH"))?;
    install.env("PATH", format!("{tools}:{}", env::var("PATH")?));
    step(&format!("Installing {BPF_LINKER} with cargo"), || install.run())?;
    ensure!(find("bpf-linker").is_some(), "bpf-linker is not on PATH\n  fix: add ~/.cargo/bin");
    Ok(())
}
