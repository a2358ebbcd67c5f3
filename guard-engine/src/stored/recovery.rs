//! Puts the agents together at a start, from the database and from the copies that are kept outside it.
//!
//! Whatever is missing, an agent that any of them knows as sealed stays sealed, and a revocation stays in force.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{AgentRecord, Approved, BaselineLoss};
use crate::baseline::Baseline;
use crate::ids::AgentId;
use crate::story::{Approval, Revocation};

/// What must be known of an agent even if the database is lost.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AgentCopy {
    pub record: AgentRecord,
    pub approvals: Vec<Approved>,
}

impl AgentCopy {
    /// Says of each approval only whether it holds.
    pub fn without_contents(&self) -> Self {
        let emptied = |(approval, _): &Approved| {
            (Approval { accepted: Vec::new(), reason: None, ..approval.clone() }, Vec::new())
        };
        Self {
            record: self.record.clone(),
            approvals: self.approvals.iter().map(emptied).collect(),
        }
    }
}

/// The baseline as the operator's change with this number left it.
#[derive(Serialize, Deserialize)]
pub struct BaselineCopy<B = Baseline> {
    pub changes: u64,
    pub baseline: B,
}

/// What could be read of one agent.
#[derive(Default)]
pub struct Remains {
    /// From the database, as are the three below.
    pub id: Option<AgentId>,
    pub record: Option<AgentRecord>,
    /// `Some(None)` for a row that cannot be read.
    pub baseline: Option<Option<Baseline>>,
    pub approvals: Vec<Approved>,
    /// The first has the id that running processes are labelled with. Of two that are as new, the last counts.
    pub copies: Vec<AgentCopy>,
    pub baseline_copy: Option<BaselineCopy>,
}

pub struct RecoveredAgent {
    pub record: AgentRecord,
    pub baseline: Baseline,
    pub approvals: Vec<Approved>,
    /// What the database lacked, if anything.
    pub lacked: Option<&'static str>,
}

impl RecoveredAgent {
    /// For when nothing tells how much of their time is left.
    pub fn end_timed_relief(&mut self, now: Timestamp) {
        let mut is_changed = self.record.exemption.take().is_some()
            | !std::mem::take(&mut self.record.trials).is_empty();
        for (approval, _) in &mut self.approvals {
            if approval.until.is_some() && approval.revoked.is_none() {
                approval.revoked = Some(in_doubt(now));
                is_changed = true;
            }
        }
        // A row or a copy that misses this must count as older.
        self.record.changes += u64::from(is_changed);
    }
}

fn in_doubt(now: Timestamp) -> Revocation {
    Revocation { by: "turnguard".into(), time: now }
}

impl AgentRecord {
    /// Without what only counts, and changes with every call.
    pub fn essentials(&self) -> Self {
        let (counters, channels, history, periods) = Default::default();
        Self { counters, channels, history, periods, ..self.clone() }
    }
}

/// `is_behind` says that the database lacks its latest writes.
pub fn recover(
    all: BTreeMap<String, Remains>,
    is_behind: bool,
    now: Timestamp,
) -> Vec<RecoveredAgent> {
    let claims = |it: &Remains| it.copies.first().map(|copy| copy.record.id).or(it.id);
    let mut last = all.values().filter_map(claims).max().unwrap_or_default();
    let (mut all, mut taken) = (Vec::from_iter(all), BTreeSet::new());
    all.sort_by_key(|(_, it)| std::cmp::Reverse(it.copies.len()));
    let each = all.into_iter().map(|(name, remains)| {
        let id = claims(&remains).filter(|&id| taken.insert(id)).unwrap_or_else(|| {
            last.0 += 1;
            last
        });
        recover_one((id, name), remains, is_behind, now)
    });
    each.collect()
}

fn recover_one(
    (id, name): (AgentId, String),
    remains: Remains,
    is_behind: bool,
    now: Timestamp,
) -> RecoveredAgent {
    let Remains { record: row, baseline: stored, mut approvals, copies, baseline_copy, .. } =
        remains;
    let copy = copies.into_iter().max_by_key(|copy| copy.record.changes);
    let (row_changes, row_sealed_at) =
        (row.as_ref().map(|it| it.changes), row.as_ref().and_then(|it| it.sealed_at));
    let mut is_unknown = row.is_none() && copy.is_none();
    let (mut record, mut lacked) = newest(row, copy.as_ref().map(|it| &it.record), is_behind);
    // Any of the changes that only the baseline's copy has seen may have been a seal.
    if let Some(later) = baseline_copy.as_ref().filter(|it| it.changes > record.changes) {
        (record.changes, is_unknown) = (later.changes, true);
        lacked.get_or_insert("the latest changes");
    }
    if record.id != id {
        lacked.get_or_insert("the record");
    }
    (record.id, record.name) = (id, name);

    let has_row = stored.is_some();
    let row_is_current = row_changes.map_or(!is_behind, |it| it == record.changes);
    let mut loss = None;
    let mut baseline = match (stored.flatten(), baseline_copy) {
        (Some(stored), _) if row_is_current => stored,
        (None, _)
            if row_is_current
                && !has_row
                && record.changes == 0
                && !is_unknown
                && record.sealed_at.is_none() =>
        {
            Baseline::default()
        }
        (stored, copied) => {
            lacked.get_or_insert("the baseline");
            let copied = copied.filter(|it| stored.is_none() || Some(it.changes) >= row_changes);
            let is_current = copied.as_ref().is_some_and(|it| it.changes == record.changes);
            let best = copied.map(|it| it.baseline).or(stored);
            let kind = if best.is_some() { BaselineLoss::Outdated } else { BaselineLoss::Whole };
            loss = (!is_current).then_some(kind);
            best.unwrap_or_else(Baseline::without_precedent)
        }
    };
    if is_unknown {
        loss.get_or_insert(BaselineLoss::Outdated);
    }
    if loss.is_some() {
        record.sealed_at = record.sealed_at.or(row_sealed_at).or(is_unknown.then_some(now));
    }
    let loss = loss.filter(|_| record.sealed_at.is_some());
    if let Some(loss) = loss {
        (record.loss, record.exemption) = (Some(loss), None);
        baseline.seal();
        if loss == BaselineLoss::Whole {
            baseline.set_trust_prompts(false);
        }
    }

    let copy_is_current = |it: &AgentCopy| loss.is_none() && it.record.changes == record.changes;
    if let Some(copy) = copy {
        let doubt = in_doubt(now);
        let is_current = copy_is_current(&copy);
        if add_approvals(&mut approvals, copy.approvals, is_current, &doubt) {
            lacked.get_or_insert("an approval or a revocation");
        }
    }
    RecoveredAgent { record, baseline, approvals, lacked }
}

fn newest(
    row: Option<AgentRecord>,
    copy: Option<&AgentRecord>,
    is_behind: bool,
) -> (AgentRecord, Option<&'static str>) {
    let Some(row) = row else { return (copy.cloned().unwrap_or_default(), Some("the record")) };
    let is_newer = |copy: &&AgentRecord| {
        // Only a change seals or unseals, so a row that disagrees with the same count is damaged.
        let is_doubtful = is_behind || (copy.sealed_at.is_some() && row.sealed_at.is_none());
        copy.changes > row.changes
            || (copy.changes == row.changes && is_doubtful && **copy != row.essentials())
    };
    let Some(copy) = copy.filter(is_newer) else { return (row, None) };
    let AgentRecord { counters, channels, history, .. } = row;
    (AgentRecord { counters, channels, history, ..copy.clone() }, Some("the latest changes"))
}

/// Says whether the copy knew more. An approval that only the copy has returns as revoked, if it may have been taken
/// back since or its contents are gone.
fn add_approvals(
    approvals: &mut Vec<Approved>,
    copied: Vec<Approved>,
    is_current: bool,
    doubt: &Revocation,
) -> bool {
    let mut by_id = BTreeMap::from_iter(approvals.drain(..).map(|it| (it.0.id, it)));
    let mut knew_more = false;
    for (mut approval, accepted) in copied {
        match by_id.get_mut(&approval.id) {
            Some((known, _)) if known.revoked.is_some() || approval.revoked.is_none() => continue,
            Some((known, _)) => known.revoked = approval.revoked,
            None => {
                if !is_current || approval.accepted.is_empty() {
                    approval.revoked.get_or_insert_with(|| doubt.clone());
                }
                by_id.insert(approval.id, (approval, accepted));
            }
        }
        knew_more = true;
    }
    approvals.extend(by_id.into_values());
    knew_more
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::{ApprovalId, StoryId};
    use crate::tests::DESK;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    /// The agent after its first change, a seal, its second, an approval, and its third, the revocation.
    fn after(changes: u64) -> AgentCopy {
        let sealed_at = (changes >= 1).then_some(NOW);
        let (id, name) = (AgentId(7), "desk".to_owned());
        let approval = Approval {
            is_trial: false,
            id: ApprovalId(1),
            story: StoryId(1),
            agent: name.clone(),
            accepted: vec!["a destination".into()],
            by: "root".into(),
            reason: None,
            time: NOW,
            until: None,
            revoked: (changes >= 3).then(|| Revocation { by: "root".into(), time: NOW }),
        };
        AgentCopy {
            record: AgentRecord { id, name, sealed_at, changes, ..AgentRecord::default() },
            approvals: Vec::from_iter((changes >= 2).then_some((approval, Vec::new()))),
        }
    }

    fn database(changes: u64) -> Remains {
        let AgentCopy { record, approvals } = after(changes);
        let (id, baseline) = (Some(record.id), Some(Some(DESK.clone())));
        Remains { id, record: Some(record), baseline, approvals, ..Remains::default() }
    }

    fn recovered(remains: Remains, is_behind: bool) -> RecoveredAgent {
        recover([("desk".to_owned(), remains)].into(), is_behind, NOW).remove(0)
    }

    #[test]
    fn while_one_copy_is_current_no_loss_unseals_renumbers_or_undoes_a_revocation() {
        for (stored, lost) in (0..4).flat_map(|it| (0..32).map(move |lost| (it, lost))) {
            let is_lost = |bit: u32| lost >> bit & 1 == 1;
            let mut remains = database(stored);
            remains.record.take_if(|_| is_lost(0));
            remains.baseline.take_if(|_| is_lost(1));
            remains.approvals.retain(|_| !is_lost(2));
            remains.copies = vec![after(3), after(if is_lost(3) { 2 } else { 3 })];
            remains.baseline_copy =
                (!is_lost(4)).then(|| BaselineCopy { changes: 3, baseline: DESK.clone() });
            let agent = recovered(remains, stored < 3);
            let case = format!("{stored} {lost:05b}");
            assert_eq!(
                (agent.record.id, agent.record.sealed_at),
                (AgentId(7), Some(NOW)),
                "{case}"
            );
            assert_eq!(agent.approvals, after(3).approvals, "{case}");
            assert_eq!(agent.lacked.is_some(), stored < 3 || lost & 0b111 != 0, "{case}");
            let is_exact = !is_lost(4) || (stored == 3 && !is_lost(1));
            assert_eq!(agent.record.loss.is_none(), is_exact, "{case}");
            assert!(!is_exact || agent.baseline == *DESK, "{case}");
        }
    }

    #[test]
    fn a_copy_that_is_behind_changes_nothing() {
        let agent = recovered(Remains { copies: vec![after(2)], ..database(3) }, false);
        assert_eq!((agent.lacked, agent.approvals), (None, after(3).approvals));
    }

    #[test]
    fn an_agent_of_unknown_phase_is_sealed_and_a_learning_one_goes_on_learning() {
        let unknown = recovered(Remains { record: None, ..database(0) }, false).record;
        assert_eq!((unknown.sealed_at, unknown.loss), (Some(NOW), Some(BaselineLoss::Outdated)));
        for (baseline, lacked) in [(None, None), (Some(None), Some("the baseline"))] {
            let agent = recovered(Remains { baseline, ..database(0) }, false);
            assert_eq!((agent.record.sealed_at, agent.record.loss), (None, None));
            assert_eq!(agent.lacked, lacked);
        }
    }

    #[test]
    fn a_baseline_copy_that_is_ahead_of_every_record_seals() {
        for (changes, sealed_at) in [(0, None), (1, Some(NOW))] {
            let baseline_copy = Some(BaselineCopy { changes, baseline: DESK.clone() });
            let baseline = Some(Some(Baseline::default()));
            let agent = recovered(Remains { baseline, baseline_copy, ..database(0) }, false);
            assert_eq!((agent.record.sealed_at, agent.record.changes), (sealed_at, changes));
            assert_eq!(agent.baseline == *DESK, sealed_at.is_some());
        }
    }

    #[test]
    fn a_backup_undoes_a_later_reset_and_a_later_approval() {
        let mut reset = after(2);
        reset.record.sealed_at = None;
        let agent = recovered(Remains { copies: vec![reset], ..database(1) }, true);
        assert_eq!((agent.record.sealed_at, &agent.baseline), (Some(NOW), &*DESK));
        assert!(!agent.approvals[0].0.holds(NOW));
    }

    #[test]
    fn the_id_that_running_processes_hold_goes_to_no_other_agent() {
        let running = Remains { copies: vec![after(1)], ..Remains::default() };
        let all = [("a".to_owned(), database(1)), ("desk".to_owned(), running)];
        let ids =
            recover(all.into(), true, NOW).into_iter().map(|it| (it.record.name, it.record.id.0));
        assert_eq!(Vec::from_iter(ids), [("desk".to_owned(), 7), ("a".to_owned(), 8)]);
    }
}
