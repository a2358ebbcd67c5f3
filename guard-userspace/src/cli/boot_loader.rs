//! `doctor --fix`: has the boot loader turn BPF LSM on.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::console::{confirm, print};
use crate::files;

/// Its name makes it the last, since a cloud image's own file replaces the line that this adds to.
const GRUB_SETTINGS: &str = "/etc/default/grub.d/zz-turnguard.cfg";
const GRUB_MENU: &str = "/boot/grub/grub.cfg";

/// `modules` are the active ones. `lsm=` replaces the kernel's whole list, so they are named too.
pub fn add_bpf_lsm(modules: &str, yes: bool) -> Result<()> {
    let parameter = format!("lsm={modules},bpf");
    ensure!(
        fs::read_to_string("/proc/kallsyms")?.contains(" bpf_lsm_file_open\n"),
        "this kernel was built without BPF LSM\n  fix: install one with CONFIG_BPF_LSM"
    );
    // Red Hat's systems keep each kernel's parameters outside GRUB's own settings.
    if files::is_on_path("grubby") {
        let arguments = ["--update-kernel=ALL", &format!("--args={parameter}")];
        print(format_args!(
            "\nTo turn BPF LSM on, this runs:\n  grubby {}\n",
            arguments.join(" ")
        ))?;
        confirm("Go ahead?", yes)?;
        run("grubby", &arguments)?;
    } else if files::is_on_path("update-grub") && Path::new(GRUB_MENU).exists() {
        add_to_grub(&parameter, yes)?;
    } else {
        bail!(
            "this host boots with neither GRUB nor grubby\n  fix: add `{parameter}` to the kernel's command line yourself. Under WSL2, that is kernelCommandLine in .wslconfig"
        );
    }
    print("BPF LSM will be on from the next boot. Run `turnguard doctor` again then.\n")
}

fn add_to_grub(parameter: &str, yes: bool) -> Result<()> {
    // This variable comes last on the command line, where the last `lsm=` counts.
    let line = format!("GRUB_CMDLINE_LINUX_DEFAULT=\"$GRUB_CMDLINE_LINUX_DEFAULT {parameter}\"\n");
    print(format_args!(
        "\nTo turn BPF LSM on, this writes {GRUB_SETTINGS} and runs update-grub:\n  {line}"
    ))?;
    confirm("Go ahead?", yes)?;
    let path = Path::new(GRUB_SETTINGS);
    fs::create_dir_all(path.parent().context("no folder")?)
        .and_then(|()| files::replace(path, line.as_bytes(), Some(0o644)))
        .with_context(|| format!("cannot write {GRUB_SETTINGS}"))?;
    let outcome = run("update-grub", &[]).and_then(|()| {
        ensure!(
            fs::read_to_string(GRUB_MENU)?.contains(parameter),
            "{GRUB_MENU} did not get the parameter\n  fix: add `{parameter}` where this host sets its kernel's command line"
        );
        Ok(())
    });
    outcome.inspect_err(|_| _ = fs::remove_file(path))
}

fn run(program: &str, arguments: &[&str]) -> Result<()> {
    let status = Command::new(program).args(arguments).status();
    let status = status.with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} failed\n  fix: mend what it reports, and run this again");
    Ok(())
}
