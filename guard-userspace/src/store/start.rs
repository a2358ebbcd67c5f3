//! What a start reads of the store, and what it finds missing.

use std::path::Path;

use anyhow::Result;
use guard_engine::ids::{ContextId, StoryId};
use guard_engine::stored::{RecoveredAgent, Restored, Write, recover};
use jiff::Timestamp;

use super::copies::Copies;
use super::counter_file::{CounterFile, LAST_STORY, LAST_WRITE};
use super::{Store, clock_file, unstored};
use crate::paths;

/// So many agents are named in a warning.
const NAMED_AGENTS: usize = 10;

pub struct Started {
    pub store: Store,
    pub copies: Copies,
    pub restored: Restored,
    /// What was lost, each with its fix.
    pub warnings: Vec<String>,
    /// Some agents were recovered, and the database does not have them yet.
    pub is_unrepaired: bool,
    /// The state folder was empty.
    pub is_new: bool,
}

/// `ran_before` says that a daemon has used this state folder.
pub fn start(now: Timestamp, ran_before: bool, enforcing: bool) -> Result<Started> {
    let (state, run, path) = (paths::state_folder(), paths::run_folder(), paths::database());
    let was_empty = !path.metadata().is_ok_and(|it| it.len() > 0);
    let (store, was_damaged) = Store::open_or_replace(&path, now)?;
    let (mut copies, mut warnings) = (Copies::new(&state, &run), Vec::new());
    let is_new = was_empty && !ran_before && !copies.are_in_state_folder();
    // Under enforce a deleted folder must not unseal. In audit, deleting it is the way to start afresh.
    if is_new && !enforcing {
        [LAST_STORY, LAST_WRITE].iter().for_each(|name| CounterFile::open(&run, name).set(0));
        if let count @ 1.. = copies.forget_run_folder() {
            warnings.push(format!(
                "{} was deleted, with {count} agents\n  fix: put a backup in its place while the daemon is stopped, or start the agents again and let them learn",
                state.display()
            ));
        }
    }
    let counted =
        |name| [&state, &run].map(|it| CounterFile::open(it, name).get()).into_iter().max();
    let is_behind =
        was_damaged || (was_empty && !is_new) || counted(LAST_WRITE) > Some(store.writes()?);

    let (mut remains, unreadable) = store.agents()?;
    let damaged_copies = copies.read_into(&mut remains);
    let mut agents = recover(remains, is_behind, now);
    if is_behind {
        agents.iter().for_each(|agent| unstored::mark_lost(&agent.record.name));
        warnings.push(format!(
            "{} has lost some or all of its stories, history and sessions\n  fix: {}",
            path.display(),
            restore_or_restart(&state)
        ));
    }
    warnings.extend(describe(&agents, unreadable, &path));
    if let Some(first) = damaged_copies.first() {
        warnings.push(format!(
            "{} copies of agents' state could not be read, such as {}, so changes that the database lacks too are lost\n  fix: check each agent's phase and `turnguard approvals`: the copies are written anew, and this warning ends at the next start",
            damaged_copies.len(),
            first.display()
        ));
    }
    // A release that kept no copies kept no record of the clock either, and stored its deadlines by the wall clock.
    let is_time_lost = clock_file::was_unreadable() && copies.exist();
    if is_time_lost {
        agents.iter_mut().for_each(|agent| agent.end_timed_relief(now));
        warnings.push(format!(
            "{} was missing or damaged, so every exemption and timed approval has ended\n  fix: give again those that are still needed: this warning ends at the next start",
            clock_file::path().display()
        ));
    }

    let needs_repair =
        is_time_lost || unreadable > 0 || agents.iter().any(|agent| agent.lacked.is_some());
    let repaired = if needs_repair { store.replace_agents(&rows(&agents)) } else { Ok(()) };
    if let Err(error) = &repaired {
        tracing::error!("cannot repair {}: {error:#}", path.display());
    }
    let mut restored = Restored {
        recent_stories: store.recent_stories(now).unwrap_or_default(),
        last_story: store.last_story()?.max(StoryId(counted(LAST_STORY).unwrap_or(0))),
        last_context: ContextId(clock_file::first_number(store.last_number()?, now)),
        ..Restored::default()
    };
    for agent in agents {
        copies.adopt(&agent);
        restored.agents.push((agent.record, agent.baseline));
        restored.approvals.extend(agent.approvals);
    }
    restored.shift_deadlines(clock_file::skew());
    Ok(Started { store, copies, restored, warnings, is_unrepaired: repaired.is_err(), is_new })
}

fn restore_or_restart(state: &Path) -> String {
    format!(
        "put a backup in place of {} while the daemon is stopped, or go on without: this warning ends at the next start",
        state.display()
    )
}

fn describe(agents: &[RecoveredAgent], unreadable: usize, path: &Path) -> Option<String> {
    let mut lacked =
        Vec::from_iter(agents.iter().filter_map(|agent| {
            agent.lacked.map(|part| format!("{part} of {}", agent.record.name))
        }));
    if lacked.len() > NAMED_AGENTS {
        let more = lacked.drain(NAMED_AGENTS..).count();
        lacked.push(format!("parts of {more} more agents"));
    }
    lacked.extend(
        (unreadable > 0).then(|| format!("a sound form of {unreadable} approvals or baselines")),
    );
    let (path, lacked) = (path.display(), Some(lacked.join(", ")).filter(|it| !it.is_empty())?);
    Some(format!(
        "{path} lacked {lacked}. What was sealed stays sealed, and what was only learned may be gone\n  fix: check `turnguard baseline show` and `turnguard approvals`, and follow any warning under an agent: this one ends at the next start"
    ))
}

fn rows(agents: &[RecoveredAgent]) -> Vec<Write> {
    let each = |RecoveredAgent { record, baseline, approvals, .. }: &RecoveredAgent| {
        let approvals = approvals.iter().map(|it| Write::Approval(Box::new(it.clone())));
        let state = [
            Write::Agent(Box::new(record.clone())),
            Write::Baseline(record.id, baseline.to_json()),
        ];
        Vec::from_iter(state.into_iter().chain(approvals))
    };
    agents.iter().flat_map(each).collect()
}
