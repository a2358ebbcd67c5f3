//! Keeps the hooks on packets attached to the cgroups that agents are in, and to no other.
//!
//! A socket keeps the hooks of the cgroup in which it was made, whatever becomes of its process. So a watch ends only with its
//! cgroup's last socket, or when the whole host is watched.

use std::collections::{HashMap as Entries, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, MapData, RingBuf};
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, CgroupSkb, CgroupSkbAttachType};
use guard_common::policy::MOST_WATCHED;
use rustix::event::{PollFd, PollFlags, poll};

use super::cgroups::{self, CGROUP_ROOT};
use super::tracing_program::open_pinned;
use super::{loaded, pins};
use crate::locks::locked;

pub const PROGRAMS: [(&str, CgroupSkbAttachType); 2] =
    [("packet_in", CgroupSkbAttachType::Ingress), ("packet_out", CgroupSkbAttachType::Egress)];

/// Held while the watches change.
static CHANGING: Mutex<()> = Mutex::new(());

fn folder_of(id: u64) -> PathBuf {
    pins::folder("watches").join(id.to_string())
}

/// The ids of the cgroups that have links, whole or not.
fn pinned() -> Vec<u64> {
    let entries = fs::read_dir(pins::folder("watches")).into_iter().flatten().flatten();
    entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect()
}

/// The kernel detaches a link once its cgroup and that cgroup's sockets are gone.
fn is_attached(id: u64) -> Result<bool> {
    for (name, _) in PROGRAMS {
        let link = folder_of(id).join(name);
        if !link.try_exists()? || loaded::detail(open_pinned(&link)?, "cgroup_id:")? == 0 {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Tells the probes which cgroups are watched.
fn publish() -> Result<()> {
    let (mut attached, mut ended) = (Entries::new(), Vec::new());
    for id in pinned() {
        match is_attached(id)? {
            true => _ = attached.insert(id, 1_u8),
            false => ended.push(folder_of(id)),
        }
    }
    pins::replace(&mut pins::open("WATCHED")?, &attached)?;
    Ok(ended.into_iter().try_for_each(fs::remove_dir_all)?)
}

/// Attaches the pinned programs, in place of any that are there, without a gap.
fn attach(cgroup: &Path) -> Result<()> {
    let cgroup = File::open(cgroup)?;
    let folder = folder_of(cgroup.metadata()?.ino());
    fs::create_dir_all(&folder)?;
    for (name, direction) in PROGRAMS {
        let mut program = CgroupSkb::from_pin(pins::folder("programs").join(name), direction)?;
        // A link never displaces another program, and the kernel takes no flag to say so.
        let link = program.attach(&cgroup, direction, CgroupAttachMode::Single)?;
        let link = FdLink::try_from(program.take_link(link)?)?;
        pins::pin_over(&folder.join(name), |pin| Ok(link.pin(pin).map(drop)?))?;
    }
    Ok(())
}

fn attach_at_root() -> Result<()> {
    attach(Path::new(CGROUP_ROOT)).context("cannot attach the probes on packets")?;
    let root = fs::metadata(CGROUP_ROOT)?.ino();
    pins::open::<HashMap<MapData, u64, u8>>("WATCHED")?.insert(root, 1, 0)?;
    pinned()
        .into_iter()
        .filter(|&it| it != root)
        .map(folder_of)
        .try_for_each(fs::remove_dir_all)?;
    publish()
}

/// Watches this cgroup and those below it or, failing that, the whole host.
pub fn watch(cgroup: &Path) -> Result<()> {
    let _alone = locked(&CHANGING);
    let watched: HashMap<MapData, u64, u8> = pins::open("WATCHED")?;
    let is_watched = |it: &Path| it.metadata().is_ok_and(|it| watched.get(&it.ino(), 0).is_ok());
    if cgroup.ancestors().take_while(|it| it.starts_with(CGROUP_ROOT)).any(is_watched) {
        return Ok(());
    }
    let narrowly = || {
        attach(cgroup).and_then(|()| publish())?;
        // One entry stays free for the root.
        ensure!(pinned().len() + 1 < MOST_WATCHED as usize, "too many cgroups are watched");
        Ok(())
    };
    if cgroup == Path::new(CGROUP_ROOT) {
        attach_at_root()
    } else {
        narrowly().or_else(|_| attach_at_root())
    }
}

/// Gives every watch the programs that were just pinned. `whole_host` adds that of the root.
pub fn renew(whole_host: bool) -> Result<()> {
    let ids = HashSet::<u64>::from_iter(pinned());
    let is_watched = |it: &PathBuf| it.metadata().is_ok_and(|it| ids.contains(&it.ino()));
    let each = || cgroups::below(CGROUP_ROOT.into(), |_| true).into_iter().filter(is_watched);
    if whole_host || (!ids.is_empty() && each().any(|it| attach(&it).is_err())) {
        return attach_at_root();
    }
    publish()
}

/// From now on, watches the whole host as soon as the probes meet an agent's process elsewhere.
pub fn follow_agents() -> Result<()> {
    let alone = locked(&CHANGING);
    publish()?;
    drop(alone);
    let mut notices: RingBuf<MapData> = pins::open("UNWATCHED")?;
    thread::Builder::new().spawn(move || {
        loop {
            let _ = poll(&mut [PollFd::new(&notices, PollFlags::IN)], None);
            if std::iter::from_fn(|| notices.next().map(drop)).take(1 << 10).count() > 0
                && let Err(error) = watch(Path::new(CGROUP_ROOT))
            {
                tracing::error!("{error:#}");
            }
        }
    })?;
    Ok(())
}
