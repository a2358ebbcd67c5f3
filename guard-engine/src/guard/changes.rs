//! An operator's changes. Each is made on copies and stored, and only then put in force, one change at a time.

use std::collections::VecDeque;

use anyhow::Result;

use super::action::Action;
use super::agents::Agents;
use super::closing;
use super::host::HostState;
use super::input::Change;
use super::planning::{AgentEdit, PlannedChange, UndoScope, plan};
use crate::ids::{AgentId, RequestId};
use crate::layers::Layers;
use crate::status::ExemptionKind;
use crate::stored::{AgentRecord, UndoPoint, Write};

/// So many of an agent's latest changes can be undone.
const KEPT_UNDO_POINTS: usize = 10;

#[derive(Default)]
pub struct ChangeQueue {
    storing: Option<(RequestId, PlannedChange)>,
    waiting: VecDeque<(RequestId, Change, String)>,
}

impl ChangeQueue {
    pub fn is_busy(&self) -> bool {
        self.storing.is_some()
    }

    pub fn push(
        &mut self,
        agents: &mut Agents,
        host: &mut HostState,
        change: (RequestId, Change, String),
    ) {
        self.waiting.push_back(change);
        self.start_next(agents, host);
    }

    pub fn committed(&mut self, agents: &mut Agents, host: &mut HostState, outcome: Result<()>) {
        let Some((request, planned)) = self.storing.take() else { return };
        let PlannedChange { edits, introduced, answer, logged, undo, tried, .. } = planned;
        for (id, edit) in edits {
            let Ok(agent) = agents.get(id) else { continue };
            agent.unsaved.held_back = false;
            if outcome.is_ok() {
                apply(&edit, undo, &mut agent.record, &mut agent.layers);
                agent.apply_policy(host, Some(request));
            } else if introduced.contains(&id) {
                // Left behind, it would be a learning agent that any user may run under enforce.
                let name = &agent.record.name;
                let is_configured = host.settings.agents.contains_key(name.as_str())
                    || host.settings.granted.iter().any(|it| it.as_str() == name);
                if is_configured || agent.record.owner.is_some() {
                    agent.unsaved.record = true;
                } else {
                    agents.0.remove(&id);
                }
            }
        }
        // If its call is denied again, that needs a new decision.
        tried.filter(|_| outcome.is_ok()).into_iter().for_each(|it| host.stories.forget(vec![it]));
        host.actions.extend(outcome.is_ok().then_some(Action::LogChange(logged)));
        host.actions.push(Action::Answer(request, outcome.map(|()| answer)));
        self.start_next(agents, host);
    }

    fn start_next(&mut self, agents: &mut Agents, host: &mut HostState) {
        while !self.is_busy()
            && let Some((request, change, by)) = self.waiting.pop_front()
        {
            match plan(agents, host, change, by) {
                Ok(mut planned) => {
                    let further = planned.further.take();
                    let writes = planned
                        .edits
                        .iter()
                        .flat_map(|edit| edited_copy(agents, host, &planned, edit));
                    let commit = Action::Commit(writes.chain(further).collect());
                    host.actions.push(commit);
                    self.storing = Some((request, planned));
                }
                Err(error) => host.actions.push(Action::Answer(request, Err(error))),
            }
        }
    }
}

fn apply(edit: &AgentEdit, undo: UndoScope, record: &mut AgentRecord, layers: &mut Layers) {
    record.changes += 1;
    if undo != UndoScope::None {
        record.undoable.drain(..record.undoable.len().saturating_sub(KEPT_UNDO_POINTS - 1));
        record.undoable.push(record.changes);
    }
    edit(record, layers);
}

fn edited_copy(
    agents: &mut Agents,
    host: &HostState,
    &PlannedChange { undo, ref logged, .. }: &PlannedChange,
    (id, edit): &(AgentId, AgentEdit),
) -> Vec<Write> {
    let Ok(agent) = agents.get(*id) else { return Vec::new() };
    // What open calls have done so far was done before the change.
    closing::learn_from_open_calls(agent, host);
    agent.unsaved.held_back = true;
    let (mut record, mut layers) = (agent.record.clone(), agent.layers.clone());
    apply(edit, undo, &mut record, &mut layers);
    let point = (undo != UndoScope::None).then(|| {
        let point = UndoPoint {
            agent: *id,
            number: record.changes,
            change: logged.clone(),
            time: host.now,
            sealed_at: agent.record.sealed_at,
            loss: agent.record.loss,
            window_end: agent
                .record
                .exemption
                .as_ref()
                .filter(|it| it.kind == ExemptionKind::Learning)
                .map(|it| it.until),
            baseline: (undo == UndoScope::All).then(|| agent.layers.learned().clone()),
            unrevoked: agent
                .layers
                .approvals
                .iter()
                .filter(|it| it.0.revoked.is_none())
                .map(|it| it.0.id)
                .collect(),
        };
        Write::UndoPoint(
            Box::new(point),
            record.undoable.iter().copied().chain(record.window).collect(),
        )
    });
    let state = [Write::Agent(Box::new(record)), Write::Baseline(*id, layers.learned().to_json())];
    let approvals = layers.approvals.into_iter().enumerate();
    let changed = approvals.filter(|(at, it)| agent.layers.approvals.get(*at) != Some(it));
    state
        .into_iter()
        .chain(changed.map(|(_, it)| Write::Approval(Box::new(it))))
        .chain(point)
        .collect()
}
