//! Compiles the fixed rules and their grants into the entries of the probes' maps.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use guard_common::hash::{Secret, word};
use guard_common::key;
use guard_common::marks::Marks;
use guard_engine::ids::AgentId;

use super::built_in;
use crate::clients;
use crate::kernel::hosts;
use crate::kernel::pattern::PathPattern;
use crate::kernel::settings::{Grant, KernelSettings, RUNTIME};
use crate::paths;

const EVERY_AGENT: AgentId = AgentId(0);

pub struct FixedRules {
    secret: Secret,
    pub names: HashMap<u64, Marks>,
    pub grants: HashMap<u64, u32>,
    /// Each address that is a credential, with the number that grants know it by.
    pub addresses: Vec<(IpAddr, u32)>,
    /// The patterns that stay with an inode, with their flags.
    pub(super) lasting: Vec<(PathPattern, u32)>,
    granted: BTreeSet<PathPattern>,
}

struct CompiledGrant {
    agent: AgentId,
    flags: u32,
    paths: Vec<PathPattern>,
    /// `None` for the runtime.
    programs: Option<Vec<PathPattern>>,
}

impl FixedRules {
    pub fn compile(
        secret: Secret,
        settings: &KernelSettings,
        grants: &[Grant],
        agents: &[(&str, AgentId)],
        homes: &[PathBuf],
    ) -> Result<Self> {
        let addresses = built_in::CREDENTIAL_ADDRESSES.iter().chain(&settings.credential_addresses);
        let addresses =
            addresses.map(|address| (*address, address_number(secret, *address))).collect();
        let mut table = Self {
            secret,
            names: HashMap::new(),
            grants: HashMap::new(),
            addresses,
            lasting: Vec::new(),
            granted: BTreeSet::new(),
        };
        let list = |texts: &str| {
            let parsed = texts.split_whitespace().map(|text| PathPattern::parse(text, homes));
            parsed.collect::<Result<Vec<_>>>().map(|all| all.concat())
        };

        for (flags, texts) in built_in::rules() {
            for text in texts.split_whitespace() {
                let reach = if text.ends_with('/') { 0 } else { Marks::FILE_ONLY };
                table.add_all(&list(text)?, flags | reach);
            }
        }
        if paths::is_private() {
            table.add_all(&[PathPattern::at(&paths::run_folder())], Marks::PROTECTED);
            let socket = PathPattern::at(&paths::agent_socket());
            table.add_all(&[socket], Marks::AGENT_SOCKET | Marks::FILE_ONLY);
        }
        for text in &settings.credentials {
            table.add_all(&configured(text, homes)?, Marks::CREDENTIAL | Marks::CONFIGURED);
        }
        for text in &settings.launchers {
            table.add_all(&configured(text, homes)?, Marks::LAUNCHER | Marks::FILE_ONLY);
        }
        // After an upgrade the running daemon's own file is a deleted one.
        let own =
            std::env::current_exe()?.to_string_lossy().trim_end_matches(" (deleted)").to_owned();
        table.add_all(
            &[PathPattern::at(Path::new(&own)), PathPattern::at(Path::new(clients::INSTALLED))],
            Marks::CHANNEL | Marks::PROTECTED | Marks::FILE_ONLY,
        );
        table.names.extend(built_in::hook_arguments().map(|text| {
            (secret.name(text.as_bytes()), Marks { flags: Marks::CHANNEL, ..Marks::default() })
        }));
        for start in clients::ALL.iter().filter_map(|client| client.server_folder) {
            let entry = table.names.entry(key::stem(secret, word(&start.as_bytes()[..8])));
            entry.or_default().flags |= Marks::DELEGATING_SOCKET;
        }

        let mut compiled = Vec::new();
        for (flags, paths, to) in built_in::grants() {
            let programs = (to != RUNTIME).then(|| list(to)).transpose()?;
            compiled.push(CompiledGrant {
                agent: EVERY_AGENT,
                flags,
                paths: list(paths)?,
                programs,
            });
        }
        let mut address_grants = Vec::new();
        for Grant { path, to, agent, is_expanded, found_for } in grants {
            let id = |name: &String| {
                let id = agents.iter().find(|(known, _)| known == name).map(|(_, id)| *id);
                id.with_context(|| format!("a grant names the unknown agent `{name}`"))
            };
            let agent = agent.as_ref().map_or(Ok(EVERY_AGENT), id)?;
            if found_for.is_some_and(|it| agent != EVERY_AGENT && agent != it) {
                continue;
            }
            let agent = found_for.unwrap_or(agent);
            let programs =
                (!to.eq_ignore_ascii_case(RUNTIME)).then(|| configured(to, homes)).transpose()?;
            let address = path.parse().ok();
            let paths = match address {
                Some(_) => Vec::new(),
                None if *is_expanded => PathPattern::parse(path, homes)?,
                None => configured(path, homes)?,
            };
            address_grants
                .extend(address.map(|address| (address_number(secret, address), compiled.len())));
            compiled.push(CompiledGrant { agent, flags: Marks::LASTING, paths, programs });
        }
        table.grant(&compiled, &address_grants);
        Ok(table)
    }

    fn add_all(&mut self, patterns: &[PathPattern], flags: u32) {
        for pattern in patterns {
            self.add(pattern, Marks { flags, ..Marks::default() });
            if flags & Marks::LASTING != 0 {
                self.lasting.push((pattern.clone(), flags));
            }
        }
    }

    fn add(&mut self, pattern: &PathPattern, marks: Marks) {
        let mut keys = pattern.keys(self.secret);
        let Some(own) = keys.pop() else { return };
        for key in keys {
            self.names.entry(key).or_default().flags |=
                Marks::CONTINUES | (marks.flags & Marks::LASTING) << Marks::LEADS_TO;
        }
        // `FILE_ONLY` holds for the whole entry, so it stays only if every rule on the name has it. A grant leaves it.
        let entry = self.names.entry(own).or_default();
        let has_rule = entry.flags & (Marks::FILE_ONLY - 1) != 0;
        let file_only = match (has_rule, marks.flags) {
            (false, flags) => flags,
            (true, 0) => entry.flags,
            (true, flags) => flags & entry.flags,
        };
        entry.add(&marks);
        entry.flags = entry.flags & !Marks::FILE_ONLY | file_only & Marks::FILE_ONLY;
    }

    /// The kernel knows only the narrowest granted path and program that match, so each inherits the wider ones' grants.
    fn grant(&mut self, compiled: &[CompiledGrant], address_grants: &[(u32, usize)]) {
        let secret = self.secret;
        let paths: BTreeSet<&PathPattern> =
            compiled.iter().flat_map(|grant| &grant.paths).collect();
        let programs: BTreeSet<&PathPattern> =
            compiled.iter().flat_map(|grant| grant.programs.iter().flatten()).collect();
        let covered = |all: &BTreeSet<&PathPattern>, own: &[PathPattern]| -> Vec<u32> {
            all.iter()
                .filter(|narrow| own.iter().any(|wide| wide.covers(narrow)))
                .map(|pattern| pattern.number(secret))
                .collect()
        };
        for (index, grant) in compiled.iter().enumerate() {
            let grantees = grant.programs.as_ref().map_or(vec![0], |own| covered(&programs, own));
            let addresses = address_grants
                .iter()
                .filter(|(_, grant)| *grant == index)
                .map(|(number, _)| *number);
            for granted in covered(&paths, &grant.paths).into_iter().chain(addresses) {
                for grantee in &grantees {
                    *self
                        .grants
                        .entry(key::grant(grant.agent.0, granted, *grantee))
                        .or_default() |= grant.flags;
                }
            }
        }
        for path in &paths {
            self.add(path, Marks { granted: path.number(secret), ..Marks::default() });
        }
        for program in programs {
            self.add(program, Marks { grantee: program.number(secret), ..Marks::default() });
        }
        self.granted = paths.into_iter().cloned().collect();
    }

    /// The number that grants know the file at this path by.
    pub(super) fn granted(&self, path: &Path) -> u32 {
        let path = PathPattern::at(path);
        let covering = self.granted.iter().filter(|pattern| pattern.covers(&path));
        covering.map(|pattern| pattern.number(self.secret)).max().unwrap_or(0)
    }

    /// Whether a fixed rule names this file, or a folder above it.
    pub fn covers(&self, path: &Path) -> bool {
        self.lasting.iter().any(|(pattern, _)| pattern.covers(&PathPattern::at(path)))
    }

    /// The flags on the file at this path, of the rules that name it whole.
    pub fn flags(&self, path: &Path) -> u32 {
        let PathPattern { parts, .. } = PathPattern::at(path);
        let endings = (0..parts.len())
            .map(|start| PathPattern { anchored: false, parts: parts[start..].to_vec() });
        let keys = endings
            .chain([PathPattern::at(path)])
            .filter_map(|pattern| pattern.keys(self.secret).pop());
        keys.filter_map(|key| self.names.get(&key)).fold(0, |flags, marks| flags | marks.flags)
    }
}

/// The kernel sees paths with their symlinks resolved, so a configured one stands for that form too.
fn configured(text: &str, homes: &[PathBuf]) -> Result<Vec<PathPattern>> {
    let mut patterns = PathPattern::parse(text, homes)?;
    if text.starts_with('/') {
        let resolved = Path::new(text).canonicalize().map(|resolved| PathPattern::at(&resolved));
        patterns.extend(resolved.ok().filter(|resolved| !resolved.parts.is_empty()));
        patterns.dedup();
    }
    Ok(patterns)
}

fn address_number(secret: Secret, address: IpAddr) -> u32 {
    hosts::address_key(secret, address) as u32 | 1
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: Secret = Secret([5, 6]);

    fn table(grants: &[Grant]) -> FixedRules {
        FixedRules::compile(
            SECRET,
            &KernelSettings::default(),
            grants,
            &[("mailer", AgentId(7))],
            &[PathBuf::from("/home/user")],
        )
        .unwrap()
    }

    fn number(text: &str) -> u32 {
        PathPattern::parse(text, &[]).unwrap()[0].number(SECRET)
    }

    #[test]
    fn granting_one_key_keeps_the_grants_on_its_folder() {
        let table = table(&[Grant {
            path: "~/.ssh/deploy".into(),
            to: "runtime".into(),
            agent: Some("mailer".into()),
            ..Grant::default()
        }]);
        let (deploy, other) = (
            table.granted(Path::new("/home/user/.ssh/deploy")),
            table.granted(Path::new("/home/user/.ssh/id")),
        );
        assert!(table.grants.contains_key(&key::grant(7, deploy, 0)));
        assert!(table.grants.contains_key(&key::grant(
            EVERY_AGENT.0,
            deploy,
            number("/usr/bin/ssh")
        )));
        assert!(!table.grants.contains_key(&key::grant(EVERY_AGENT.0, deploy, 0)));
        assert!(!table.grants.contains_key(&key::grant(7, other, 0)));
    }

    #[test]
    fn granting_a_file_does_not_make_a_folder_of_that_name_a_credential() {
        let table =
            table(&[Grant { path: "**/.env".into(), to: "runtime".into(), ..Grant::default() }]);
        assert_ne!(table.flags(Path::new("/srv/.env")) & Marks::FILE_ONLY, 0);
    }
}
