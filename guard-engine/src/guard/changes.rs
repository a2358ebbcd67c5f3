//! An operator's changes. Each is made on copies and stored, and only then put in force, one change at a time.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::action::{Action, Answer};
use super::agents::Agents;
use super::closing;
use super::host::HostState;
use super::input::Change;
use crate::baseline::Baseline;
use crate::ids::{AgentId, ApprovalId, RequestId};
use crate::layers::Layers;
use crate::redact;
use crate::settings::AgentName;
use crate::status::{Exemption, ExemptionKind};
use crate::stored::{AgentRecord, Write};
use crate::story::{Approval, Revocation};

type AgentEdit = Box<dyn Fn(&mut AgentRecord, &mut Layers)>;

struct PlannedChange {
    /// Each runs twice: on the copy that is stored, and on the agent, which may have learned more meanwhile.
    edits: Vec<(AgentId, AgentEdit)>,
    /// The agents that exist only for this change.
    introduced: Vec<AgentId>,
    answer: Answer,
    logged: String,
}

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
        let PlannedChange { edits, introduced, answer, logged } = planned;
        for (id, edit) in edits {
            let Ok(agent) = agents.get(id) else { continue };
            agent.unsaved.held_back = false;
            if outcome.is_ok() {
                agent.record.changes += 1;
                edit(&mut agent.record, &mut agent.layers);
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
        host.actions.extend(outcome.is_ok().then_some(Action::LogChange(logged)));
        host.actions.push(Action::Answer(request, outcome.map(|()| answer)));
        self.start_next(agents, host);
    }

    fn start_next(&mut self, agents: &mut Agents, host: &mut HostState) {
        while !self.is_busy()
            && let Some((request, change, by)) = self.waiting.pop_front()
        {
            match plan(agents, host, change, by) {
                Ok(planned) => {
                    let writes =
                        planned.edits.iter().flat_map(|edit| edited_copy(agents, host, edit));
                    let commit = Action::Commit(writes.collect());
                    host.actions.push(commit);
                    self.storing = Some((request, planned));
                }
                Err(error) => host.actions.push(Action::Answer(request, Err(error))),
            }
        }
    }
}

fn edited_copy(
    agents: &mut Agents,
    host: &HostState,
    (id, edit): &(AgentId, AgentEdit),
) -> Vec<Write> {
    let Ok(agent) = agents.get(*id) else { return Vec::new() };
    // What open calls have done so far was done before the change.
    closing::learn_from_open_calls(agent, host);
    agent.unsaved.held_back = true;
    let (mut record, mut layers) = (agent.record.clone(), agent.layers.clone());
    record.changes += 1;
    edit(&mut record, &mut layers);
    let state = [Write::Agent(Box::new(record)), Write::Baseline(*id, layers.learned().to_json())];
    let approvals = layers.approvals.into_iter().enumerate();
    let changed = approvals.filter(|(at, it)| agent.layers.approvals.get(*at) != Some(it));
    state.into_iter().chain(changed.map(|(_, it)| Write::Approval(Box::new(it)))).collect()
}

fn plan(
    agents: &mut Agents,
    host: &mut HostState,
    change: Change,
    by: String,
) -> Result<PlannedChange> {
    let now = host.now;
    let after = |lasting: Duration| {
        now.checked_add(lasting).context("that time is too long\n  fix: give a shorter one")
    };
    let redacted = |reason: Option<String>| reason.map(|it| redact::text(&it).into_owned());
    let revocation = Revocation { by: by.clone(), time: now };
    let mut answer = Answer::Done;
    let (name, logged, edit): (_, _, AgentEdit) = match change {
        Change::Approve { story, chosen, lasting, reason } => {
            let numbered = |number: &usize| story.approvable.get(number.checked_sub(1)?).cloned();
            let accepted: Option<Vec<_>> = chosen.iter().map(numbered).collect();
            let accepted = accepted.filter(|it| !it.is_empty()).with_context(|| {
                format!("this story has {} deviations that can be approved\n  fix: choose among their numbers", story.approvable.len())
            })?;
            let approval = Approval {
                id: ApprovalId(agents.approvals().first().map_or(1, |newest| newest.id.0 + 1)),
                story: story.headline.id,
                agent: story.headline.agent.clone(),
                accepted: accepted.iter().map(ToString::to_string).collect(),
                by: by.clone(),
                reason: redacted(reason),
                time: now,
                until: lasting.map(after).transpose()?,
                revoked: None,
            };
            let logged = format!("approved story {}, as approval {}", approval.story, approval.id);
            answer = Answer::Approval(approval.clone());
            let approved = (approval, accepted);
            (
                story.headline.agent,
                logged,
                Box::new(move |_, layers| layers.approvals.push(approved.clone())),
            )
        }
        Change::Revoke(id) => {
            let found = agents.approvals().into_iter().find(|approval| approval.id == id);
            let mut approval = found.with_context(|| {
                format!("there is no approval {id}\n  fix: `turnguard approvals` lists them")
            })?;
            approval.revoked.get_or_insert(revocation.clone());
            let name = approval.agent.clone();
            answer = Answer::Approval(approval);
            (
                name,
                format!("revoked approval {id}"),
                Box::new(move |_, layers| revoke(layers, Some(id), &revocation)),
            )
        }
        Change::Exempt { agent, exemption: None, .. } => {
            let logged = format!("returned {agent} to the host's mode");
            (agent, logged, Box::new(|record, _| record.exemption = None))
        }
        Change::Exempt { agent, exemption: Some((kind, lasting)), reason } => {
            let (until, reason) = (after(lasting)?, redacted(reason));
            let why = reason.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
            let logged = format!("put {agent} into {kind} until {until:.0}{why}");
            let exemption = Exemption { kind, until, by: by.clone(), reason };
            (agent, logged, Box::new(move |record, _| record.exemption = Some(exemption.clone())))
        }
        Change::Seal(agent) => {
            let edit = move |record: &mut AgentRecord, layers: &mut Layers| {
                layers.learned_mut().seal();
                mark_sealed(record, now);
            };
            (agent.clone(), format!("sealed {agent}"), Box::new(edit))
        }
        Change::Accept { agent, pending } => {
            let learned = agents.named(&agent)?.layers.learned();
            for id in &pending {
                let fix = format!("fix: `turnguard baseline pending {agent}` lists what is");
                ensure!(learned.pending().any(|it| it.id == *id), "{id:?} is not pending\n  {fix}");
            }
            let logged = format!("accepted {} pending calls of {agent}", pending.len());
            (
                agent,
                logged,
                Box::new(move |_, it| {
                    pending.iter().for_each(|id| _ = it.learned_mut().approve_pending(id))
                }),
            )
        }
        Change::Reset(agent) => {
            let edit = move |record: &mut AgentRecord, layers: &mut Layers| {
                *layers.learned_mut() = Baseline::default();
                (record.sealed_at, record.periods, record.changed_definitions) = Default::default();
                record.loss = None;
                revoke(layers, None, &revocation);
            };
            (agent.clone(), format!("reset {agent}"), Box::new(edit))
        }
        Change::Import(baselines) => {
            let parse =
                |name: &String| name.parse().with_context(|| format!("cannot import {name:?}"));
            let names: Vec<AgentName> = baselines.keys().map(parse).collect::<Result<_>>()?;
            let introduced = agents.add_unstored(host, &Vec::from_iter(&names))?;
            let logged = format!(
                "{by} imported the baseline of {}",
                Vec::from_iter(baselines.keys().cloned()).join(", ")
            );
            let mut edits = Vec::<(_, AgentEdit)>::new();
            for (name, baseline) in baselines {
                let edit = move |record: &mut AgentRecord, layers: &mut Layers| {
                    layers.learned_mut().import(baseline.clone());
                    mark_sealed(record, now);
                };
                edits.push((agents.named(&name)?.record.id, Box::new(edit)));
            }
            return Ok(PlannedChange { edits, introduced, answer, logged });
        }
    };
    let edits = vec![(agents.named(&name)?.record.id, edit)];
    Ok(PlannedChange { edits, introduced: Vec::new(), answer, logged: format!("{by} {logged}") })
}

fn mark_sealed(record: &mut AgentRecord, now: Timestamp) {
    (record.sealed_at, record.periods, record.loss) = (Some(now), Vec::new(), None);
    record.exemption.take_if(|exemption| exemption.kind == ExemptionKind::Learning);
}

/// Without an id, revokes them all.
fn revoke(layers: &mut Layers, only: Option<ApprovalId>, revocation: &Revocation) {
    for (approval, _) in
        layers.approvals.iter_mut().filter(|it| only.is_none_or(|id| it.0.id == id))
    {
        approval.revoked.get_or_insert_with(|| revocation.clone());
    }
}
