//! The pinned maps, through which the daemon and the commands reach probes that outlive them.

use std::collections::HashMap as Entries;
use std::fs;
use std::hash::Hash;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aya::Pod;
use aya::maps::{Array, HashMap, Map, MapData, MapError};
use guard_common::PIN_VERSION;
use guard_common::hash::Secret;
use guard_common::policy::state;

pub const ROOT: &str = "/sys/fs/bpf/turnguard";

pub fn folder(kind: &str) -> PathBuf {
    Path::new(ROOT).join(format!("v{PIN_VERSION}")).join(kind)
}

pub fn map_path(name: &str) -> PathBuf {
    folder("maps").join(name)
}

/// Has `pin` pin something, and puts that in the place of whatever is pinned at `path`, in one step.
pub fn pin_over(path: &Path, pin: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let mut staged = path.as_os_str().to_owned();
    staged.push("_new");
    let _ = fs::remove_file(&staged);
    pin(staged.as_ref())?;
    Ok(fs::rename(staged, path)?)
}

pub fn open<M: TryFrom<Map, Error = MapError>>(name: &str) -> Result<M> {
    let typed =
        MapData::from_pin(map_path(name)).and_then(Map::from_map_data).and_then(M::try_from);
    typed.with_context(|| format!("cannot open the probes' map {name}"))
}

pub fn descriptor(name: &str) -> Result<OwnedFd> {
    let map = MapData::from_pin(map_path(name));
    let map = map.with_context(|| format!("cannot open the probes' map {name}"))?;
    Ok(map.fd().as_fd().try_clone_to_owned()?)
}

pub fn adopt<M: TryFrom<Map, Error = MapError>>(descriptor: OwnedFd) -> Result<M> {
    let typed = MapData::from_fd(descriptor).and_then(Map::from_map_data).and_then(M::try_from);
    typed.context("cannot use one of the probes' maps")
}

/// Makes a map hold exactly these entries. New ones go in first, so no rule that stays is ever missing.
pub fn replace<K: Pod + Eq + Hash, V: Pod>(
    map: &mut HashMap<MapData, K, V>,
    entries: &Entries<K, V>,
) -> Result<(), MapError> {
    entries.iter().try_for_each(|(key, value)| map.insert(key, value, 0))?;
    let keys: Vec<K> = map.keys().collect::<Result<_, _>>()?;
    keys.iter().filter(|key| !entries.contains_key(key)).try_for_each(|key| map.remove(key))
}

pub fn remove_where<V: Pod>(
    map: &mut HashMap<MapData, u64, V>,
    is_stale: impl Fn(&V) -> bool,
) -> Result<()> {
    let stale: Vec<_> = map.iter().flatten().filter(|(_, value)| is_stale(value)).collect();
    Ok(stale.iter().try_for_each(|(key, _)| map.remove(key))?)
}

/// The host-wide words of [`guard_common::policy::state`].
pub struct StateMap(Array<MapData, u64>);

impl StateMap {
    pub fn open() -> Result<Self> {
        open("STATE").map(Self)
    }

    /// `None` if the probes were never loaded since the boot.
    pub fn if_pinned() -> Result<Option<Self>> {
        let is_pinned = map_path("STATE")
            .try_exists()
            .context("cannot look for the probes\n  fix: run this as root")?;
        is_pinned.then(Self::open).transpose()
    }

    pub fn get(&self, index: u32) -> Result<u64> {
        Ok(self.0.get(&index, 0)?)
    }

    pub fn set(&mut self, index: u32, value: u64) -> Result<()> {
        Ok(self.0.set(index, value, 0)?)
    }

    pub fn secret(&self) -> Result<Secret> {
        Ok(Secret([self.get(state::SECRET)?, self.get(state::SECRET + 1)?]))
    }

    /// Voids every cached verdict. The probes add one to the epoch too, so adding one here could repeat a value of theirs.
    pub fn advance_epoch(&mut self) -> Result<()> {
        self.set(state::EPOCH, random()? >> 33)
    }
}

pub fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom::getrandom(&mut bytes)
        .map_err(|error| anyhow::anyhow!("no random numbers: {error}"))?;
    Ok(u64::from_ne_bytes(bytes))
}
