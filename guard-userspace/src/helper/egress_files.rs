//! Gives the egress proxy its keys, and each proxied agent its certificates and variables. All of it lies in `/run`.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use crate::config::Config;
use crate::egress::{AgentKeys, Authority, HeldSecret, KeyFile, host_roots};
use crate::egress_settings::{AUTHORITY_FILE, BUNDLE_FILE, environment};
use crate::{files, paths, users};

const DROP_IN: &str = "50-turnguard-egress.conf";
const VARIABLES_FILE: &str = "environment";

/// Changes when a secret's file does.
pub fn version(config: &Config) -> Vec<Option<SystemTime>> {
    config
        .secrets
        .iter()
        .map(|it| fs::metadata(&it.file).and_then(|it| it.modified()).ok())
        .collect()
}

/// Returns a warning for each secret that it had to leave out.
pub fn write(config: &Config) -> Result<Vec<String>> {
    let (proxied, mut warnings) = (config.proxied(), Vec::new());
    if proxied.is_empty() && !paths::egress_keys().exists() {
        return Ok(warnings);
    }
    let mut former = KeyFile::read().unwrap_or_default().agents;
    let (mut agents, roots) = (BTreeMap::new(), host_roots());
    let roots = String::from_iter(roots.iter().map(|it| Authority::pem(it)));
    for name in proxied {
        // Running agents have read the certificate, so it stays until the next boot.
        let authority = former
            .remove(name.as_str())
            .map_or_else(|| Authority::new(name.as_str()), |it| Ok(it.authority))?;
        let mut secrets = Vec::new();
        for secret in config.secrets.iter().filter(|it| it.agent == *name) {
            match secret.read() {
                Ok(value) => secrets.push(HeldSecret {
                    placeholder: secret.placeholder(),
                    value,
                    hosts: secret.hosts.clone(),
                }),
                Err(error) => warnings.push(format!("{error:#}")),
            }
        }
        let variables = environment(name.as_str(), config.secrets.iter());
        let folder = paths::egress_files_of(name.as_str());
        for (file, text) in [
            (AUTHORITY_FILE, authority.certificate.clone()),
            (BUNDLE_FILE, format!("{}{roots}", authority.certificate)),
            (
                VARIABLES_FILE,
                variables.iter().map(|(name, value)| format!("{name}={value}\n")).collect(),
            ),
        ] {
            write_public(&folder.join(file), &text)?;
        }
        agents.insert(name.to_string(), AgentKeys { authority, secrets });
    }
    write_keys(&KeyFile { settings: config.egress.clone(), agents })
        .context("cannot give the egress proxy its keys")?;
    Ok(warnings)
}

fn write_public(path: &Path, text: &str) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(path.parent().context("no folder")?)?;
    files::replace(path, text.as_bytes(), Some(0o644))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn write_keys(keys: &KeyFile) -> Result<()> {
    let path = paths::egress_keys();
    let folder = path.parent().context("no folder")?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    if !paths::is_private() {
        let fix = "fix: install the package again, which creates it";
        let (_, group) = users::egress_account()
            .with_context(|| format!("there is no user {}\n  {fix}", users::EGRESS_USER))?;
        chown(folder, Some(0), Some(group))?;
        fs::set_permissions(folder, Permissions::from_mode(0o750))?;
    }
    // The folder keeps all others out.
    Ok(files::replace(&path, &serde_json::to_vec(keys)?, Some(0o644))?)
}

/// Has systemd listen for the proxy, and give each proxied service its variables from its next start.
pub fn tell_systemd(config: &Config) -> Result<()> {
    let units = paths::transient_units();
    if paths::is_private() || !units.exists() {
        return Ok(());
    }
    let wanted =
        BTreeMap::<PathBuf, String>::from_iter(config.proxied().into_iter().filter_map(|name| {
            let unit = config
                .agents
                .get(name)?
                .enrolled_cgroup()
                .filter(|it| it.ends_with(".service") && !it.contains('/'))?;
            let variables = paths::egress_files_of(name.as_str()).join(VARIABLES_FILE);
            let text = format!("[Service]\nEnvironmentFile={}\n", variables.display());
            Some((units.join(format!("{unit}.d")).join(DROP_IN), text))
        }));
    let present = fs::read_dir(&units)?.flatten().map(|it| it.path().join(DROP_IN));
    let present = BTreeMap::from_iter(
        present.filter_map(|it| Some((it.clone(), fs::read_to_string(it).ok()?))),
    );
    if present != wanted {
        present.keys().filter(|it| !wanted.contains_key(*it)).try_for_each(fs::remove_file)?;
        wanted.iter().try_for_each(|(path, text)| write_public(path, text))?;
        systemctl(&["daemon-reload"])?;
    }
    if config.proxied().is_empty() {
        Ok(())
    } else {
        systemctl(&["start", "turnguard-egress.socket"])
    }
}

fn systemctl(arguments: &[&str]) -> Result<()> {
    let output =
        Command::new("systemctl").args(arguments).output().context("cannot run systemctl")?;
    ensure!(
        output.status.success(),
        "`systemctl {}` failed: {}",
        arguments.join(" "),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
