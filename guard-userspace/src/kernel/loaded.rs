//! Lists the pinned programs and maps.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use anyhow::{Context, Result};
use aya::maps::MapData;
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::{ProgramInfo, loaded_programs};

use super::pins;

pub fn program_id(link: &Path) -> Result<u32> {
    Ok(FdLink::from(PinnedLink::from_pin(link)?).info()?.program_id())
}

/// What is loaded, and what it costs the kernel.
#[derive(serde::Serialize)]
pub struct LoadedProbes {
    pub programs: Vec<LoadedProgram>,
    pub maps: Vec<LoadedMap>,
}

#[derive(serde::Serialize)]
pub struct LoadedProgram {
    pub name: String,
    pub verified_instructions: u32,
    /// How often the kernel did not run it, because another task on that CPU was inside it.
    pub skipped: u64,
}

#[derive(serde::Serialize)]
pub struct LoadedMap {
    pub name: String,
    pub max_entries: u32,
    /// As the kernel accounts it. Before Linux 6.4 that is an estimate of the map when full.
    pub bytes: u64,
}

pub fn loaded() -> Result<LoadedProbes> {
    let programs: Vec<ProgramInfo> = loaded_programs().filter_map(Result::ok).collect();
    let mut all = LoadedProbes { programs: Vec::new(), maps: Vec::new() };
    let mut ids = Vec::new();
    for name in pinned("links")? {
        ids.push((program_id(&pins::folder("links").join(&name))?, name));
    }
    for name in pinned("programs").unwrap_or_default() {
        ids.push((ProgramInfo::from_pin(pins::folder("programs").join(&name))?.id(), name));
    }
    ids.sort_by(|a, b| a.1.cmp(&b.1));
    for (id, name) in ids {
        let program = programs.iter().find(|program| program.id() == id);
        let verified_instructions =
            program.and_then(ProgramInfo::verified_instruction_count).unwrap_or(0);
        let skipped = program.map_or(Ok(0), |it| detail(it.fd()?, "recursion_misses:"))?;
        all.programs.push(LoadedProgram { name, verified_instructions, skipped });
    }
    for name in pinned("maps")? {
        let map = MapData::from_pin(pins::map_path(&name))?;
        let bytes = detail(map.fd(), "memlock:")?;
        let max_entries = map.info()?.max_entries();
        all.maps.push(LoadedMap { name, max_entries, bytes });
    }
    Ok(all)
}

/// A number that the kernel tells of a descriptor, or zero.
pub(super) fn detail(descriptor: impl AsFd, label: &str) -> Result<u64> {
    let details =
        fs::read_to_string(format!("/proc/self/fdinfo/{}", descriptor.as_fd().as_raw_fd()))?;
    Ok(details.lines().find_map(|line| line.strip_prefix(label)?.trim().parse().ok()).unwrap_or(0))
}

fn pinned(kind: &str) -> Result<Vec<String>> {
    let entries = fs::read_dir(pins::folder(kind))
        .context("no probes are loaded\n  fix: as root, `systemctl start turnguard`")?;
    let mut names = entries
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect::<Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}
