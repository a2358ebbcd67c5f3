//! Enrolment by cgroup. The probes label a process when it executes a program there; this labels those that did so earlier.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};

use anyhow::Result;
use guard_common::hash::Secret;
use guard_common::key;
use guard_common::label::{Identity, role};
use guard_common::marks::Marks;
use procfs::process::Process;

use super::ancestry::parent_of;
use super::cgroups::{CGROUP_ROOT, as_path, below};
use super::compile::file_key;
use super::fixed::FixedRules;
use super::pins;
use super::request::{LabelRequests, TaskId};

/// Each pass labels the children that were forked during the one before.
const MAX_PASSES: usize = 16;

pub fn unit_key(secret: Secret, cgroup: &str) -> u64 {
    as_path(cgroup).map_or_else(
        || key::unit(secret, secret.name(cgroup.as_bytes())),
        |path| file_key(secret, Path::new(path)),
    )
}

pub fn threads(pid: u32) -> impl Iterator<Item = u32> {
    let tasks = Process::new(pid.cast_signed()).and_then(|process| process.tasks());
    tasks.into_iter().flatten().flatten().map(|task| task.tid.cast_unsigned())
}

struct UnitProcess {
    parent: u32,
    program: PathBuf,
    tree: u64,
}

fn running_in(cgroup: &str) -> HashMap<u32, UnitProcess> {
    let root = PathBuf::from(CGROUP_ROOT);
    let tops = match as_path(cgroup) {
        Some(path) => vec![root.join(path)],
        None => below(root, |folder| folder.extension().is_some_and(|ending| ending == "slice"))
            .into_iter()
            .filter(|folder| folder.ends_with(cgroup))
            .collect(),
    };
    let mut running = HashMap::new();
    for folder in tops.into_iter().flat_map(|top| below(top, |_| true)) {
        let (Ok(pids), Ok(found)) =
            (fs::read_to_string(folder.join("cgroup.procs")), folder.metadata())
        else {
            continue;
        };
        running.extend(pids.lines().filter_map(|pid| {
            let pid: u32 = pid.parse().ok()?;
            let program = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
            Some((pid, UnitProcess { parent: parent_of(pid)?, program, tree: found.ino() }))
        }));
    }
    running
}

/// Labels every thread in the cgroup that has no label. A process whose parent is elsewhere is the runtime, as are its
/// forks; the rest are tools.
pub fn adopt(
    secret: Secret,
    requests: &mut LabelRequests,
    table: &FixedRules,
    cgroup: &str,
    template: Identity,
) -> Result<()> {
    let manager = fs::read_link("/proc/1/exe").ok();
    for _ in 0..MAX_PASSES {
        let running = running_in(cgroup);
        let mut labelled_any = false;
        for (&pid, process) in &running {
            // The helper and the daemon stay unguarded. The others are still setting the unit up, and are labelled when
            // they execute its program.
            if [std::process::id(), parent_id()].contains(&pid)
                || manager.as_ref() == Some(&process.program)
                || table.flags(&process.program) & Marks::STARTER != 0
            {
                continue;
            }
            let ancestors =
                std::iter::successors(Some(process), |process| running.get(&process.parent))
                    .take(running.len());
            let is_runtime = ancestors.skip(1).all(|ancestor| {
                ancestor.program == process.program
                    || table.flags(&ancestor.program) & Marks::LAUNCHER != 0
            });
            let Ok(known) = requests.identify(TaskId::leader(pid)) else { continue };
            let mut identity = template;
            identity.actor.role = if is_runtime { role::RUNTIME } else { role::TOOL };
            if template.actor.tree == 0 {
                identity.actor.tree = process.tree;
            }
            identity.actor.program = file_key(secret, &process.program);
            identity.holder = pins::random()?;
            identity.runtime = identity.holder;

            for thread in threads(pid) {
                match requests.enrol(TaskId { pid, thread }, known.unwrap_or(identity)) {
                    Ok(labelled) => labelled_any |= labelled,
                    Err(error) if error.is::<std::io::Error>() => {}
                    Err(error) => return Err(error),
                }
            }
        }
        if !labelled_any {
            break;
        }
    }
    Ok(())
}
