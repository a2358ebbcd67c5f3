//! Builds the probes from source, for the binary to embed.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

/// A packager can name an object that was built already.
const PREBUILT: &str = "TURNGUARD_PROBES";

fn main() -> ExitCode {
    match embed() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: cannot build turnguard's probes: {error}");
            ExitCode::FAILURE
        }
    }
}

fn embed() -> Result<(), Box<dyn std::error::Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rerun-if-env-changed={PREBUILT}");
    let object = match env::var_os(PREBUILT) {
        Some(path) => {
            println!("cargo::rerun-if-changed={}", path.display());
            PathBuf::from(path)
        }
        None => build(&out)?,
    };
    let bytes = fs::read(&object).map_err(|error| format!("{}: {error}", object.display()))?;
    let mut digest = DefaultHasher::new();
    digest.write(&bytes);
    fs::write(out.join("probes.o"), bytes)?;
    fs::write(out.join("probes.digest"), format!("{}", digest.finish()))?;
    Ok(())
}

fn build(out: &Path) -> Result<PathBuf, Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../guard-ebpf");
    println!("cargo::rerun-if-changed=../guard-common");
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("");
    let set_up = format!("`(cd '{}' && cargo xtask setup)`", checkout.display());
    let sysroot = Command::new(env::var("RUSTC")?).args(["--print", "sysroot"]).output()?.stdout;
    let source = Path::new(String::from_utf8(sysroot)?.trim()).join("lib/rustlib/src/rust/library");
    let has_linker = Command::new("bpf-linker").arg("--version").output().is_ok();
    let tools = [("rust-src", source.is_dir()), ("bpf-linker", has_linker)];
    let missing = Vec::from_iter(tools.into_iter().filter(|it| !it.1).map(|it| it.0));
    if !missing.is_empty() {
        return Err(
            format!("this machine lacks {}\n  fix: run {set_up}", missing.join(" and ")).into()
        );
    }

    // Cargo locks the folder that it builds in, so the inner build needs its own.
    let target = out.join("target");
    let architecture = format!("--cfg=bpf_target_arch=\"{}\"", env::var("CARGO_CFG_TARGET_ARCH")?);
    let status = Command::new(env::var("CARGO")?)
        .args([
            "build",
            "--package=guard-ebpf",
            "--profile=probes",
            "--target=bpfel-unknown-none",
            "-Zbuild-std=core",
        ])
        .arg("--target-dir")
        .arg(&target)
        // The BPF target has no prebuilt `core`, and stable Rust builds one only with this.
        .env("RUSTC_BOOTSTRAP", "1")
        .env(
            "CARGO_ENCODED_RUSTFLAGS",
            [&architecture, "-Clink-arg=--btf", "-Ctarget-cpu=v3"].join("\x1f"),
        )
        .env("CARGO_INCREMENTAL", "0")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err(format!("the compiler failed\n  fix: bpf-linker's LLVM must be the major version that `rustc -vV` prints; remove it, and run {set_up}").into());
    }
    Ok(target.join("bpfel-unknown-none/probes/guard-ebpf"))
}
