//! Writes the OCI image: two static programs and three files, in one layer.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::arch::Arch;
use crate::build::{self, target_folder};
use crate::package::PROGRAMS;
use crate::process::{Run, step};
use crate::{setup, workspace};

const ROOTS: &str = "etc/ssl/certs/ca-certificates.crt";
const NAME: &str = concat!("localhost/turnguard:", env!("CARGO_PKG_VERSION"));

/// Returns the path of the archive.
pub fn build(arch: Arch) -> Result<PathBuf> {
    setup::probe_toolchain()?;
    setup::system(&[(&format!("/{ROOTS}"), "ca-certificates")])?;
    // Agents' containers run the binary too, whichever C library they have.
    let targets = Vec::from_iter(PROGRAMS.iter().flat_map(|it| ["--bin", it]));
    let programs = step("Building the static programs", || build::linked(arch, &targets, true))?;

    let scratch = tempfile::tempdir()?;
    let [root, layout] = ["root", "layout"].map(|it| scratch.path().join(it));
    for folder in ["usr/bin", "usr/share/licenses/turnguard", "etc/ssl/certs"] {
        fs::create_dir_all(root.join(folder))?;
    }
    for (name, path) in programs {
        fs::copy(path, root.join("usr/bin").join(name))?;
    }
    fs::copy(Path::new("/").join(ROOTS), root.join(ROOTS))?;
    fs::copy(workspace().join("LICENSE"), root.join("usr/share/licenses/turnguard/LICENSE"))?;
    fs::write(
        root.join("etc/passwd"),
        "root:x:0:0::/nonexistent:\nturnguard:x:65530:65530::/nonexistent:\n",
    )?;

    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let draft = scratch.path().join("draft");
    archive(&root, &draft)?;
    let unpacked = format!("sha256:{}", digest(&draft)?);
    Command::new("gzip").arg("--no-name").arg(&draft).run()?;
    let layer = add_blob(&layout, &draft.with_extension("gz"), "layer.v1.tar+gzip")?;
    let add_json = |value: Value, kind| {
        fs::write(&draft, value.to_string())
            .map_err(Into::into)
            .and_then(|()| add_blob(&layout, &draft, kind))
    };
    let start = json!({"Entrypoint": ["turnguard"], "Env": ["PATH=/usr/bin"]});
    let rootfs = json!({"type": "layers", "diff_ids": [unpacked]});
    let config = add_json(
        json!({"architecture": arch.debian(), "os": "linux", "config": start, "rootfs": rootfs}),
        "config.v1+json",
    )?;
    let kind = "application/vnd.oci.image.manifest.v1+json";
    let mut manifest = add_json(
        json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": [layer]}),
        "manifest.v1+json",
    )?;
    manifest["annotations"] =
        json!({"io.containerd.image.name": NAME, "org.opencontainers.image.ref.name": NAME});
    let path_of = |blob: &Value| {
        format!("blobs/{}", blob["digest"].as_str().unwrap_or_default().replace(':', "/"))
    };
    for (name, value) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
        // Docker before 25 loads only this.
        (
            "manifest.json",
            json!([{"Config": path_of(&config), "RepoTags": [NAME], "Layers": [path_of(&layer)]}]),
        ),
    ] {
        fs::write(layout.join(name), value.to_string())?;
    }
    let folder = target_folder()?.join(arch.foreign_target().unwrap_or_default()).join("image");
    fs::create_dir_all(&folder)?;
    archive(&layout, &folder.join("turnguard.tar")).map(|()| folder.join("turnguard.tar"))
}

/// The same files give the same bytes.
fn archive(folder: &Path, to: &Path) -> Result<()> {
    let mut names =
        fs::read_dir(folder)?.map(|it| Ok(it?.file_name())).collect::<Result<Vec<_>>>()?;
    names.sort();
    let flags = "--create --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX --file";
    Command::new("tar").args(flags.split(' ')).arg(to).args(names).current_dir(folder).run()
}

fn digest(file: &Path) -> Result<String> {
    Ok(Command::new("sha256sum").arg(file).read()?.get(..64).context("no digest")?.to_owned())
}

/// Moves the file into the layout, and returns its descriptor.
fn add_blob(layout: &Path, file: &Path, kind: &str) -> Result<Value> {
    let (digest, size) = (digest(file)?, fs::metadata(file)?.len());
    fs::rename(file, layout.join("blobs/sha256").join(&digest))?;
    Ok(
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{digest}"), "size": size}),
    )
}
