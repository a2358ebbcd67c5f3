//! What each of an operator's changes does to an agent.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::action::Answer;
use super::agents::Agents;
use super::host::HostState;
use super::input::Change;
use crate::baseline::Baseline;
use crate::ids::{AgentId, ApprovalId, StoryId};
use crate::layers::Layers;
use crate::redact;
use crate::settings::AgentName;
use crate::status::{Exemption, ExemptionKind};
use crate::stored::{AgentRecord, StoredStory, UndoPoint, Write};
use crate::story::{Approval, Dismissal, Revocation, repeatable_calls};
use crate::trial::Trial;

/// An agent's oldest trials lapse past this many.
const MOST_TRIALS: usize = 1024;

pub type AgentEdit = Box<dyn Fn(&mut AgentRecord, &mut Layers)>;

pub struct PlannedChange {
    /// Each runs twice: on the copy that is stored, and on the agent, which may have learned more meanwhile.
    pub edits: Vec<(AgentId, AgentEdit)>,
    /// The agents that exist only for this change.
    pub introduced: Vec<AgentId>,
    pub answer: Answer,
    pub logged: String,
    pub undo: UndoScope,
    /// The story whose calls get a trial.
    pub tried: Option<StoryId>,
    /// Stored with the edits.
    pub further: Option<Write>,
}

/// What undoing a change brings back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UndoScope {
    None,
    Approvals,
    All,
}

pub fn plan(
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
    let approval = |story: &StoredStory, accepted, lasting: Option<Duration>, reason| {
        anyhow::Ok(Approval {
            id: ApprovalId(agents.approvals().first().map_or(1, |newest| newest.id.0 + 1)),
            story: story.headline.id,
            agent: story.headline.agent.clone(),
            accepted,
            by: by.clone(),
            reason: redacted(reason),
            time: now,
            until: lasting.map(after).transpose()?,
            revoked: None,
            is_trial: false,
        })
    };
    let undo = match change {
        Change::Approve { .. } | Change::Retry { .. } | Change::Revoke(_) => UndoScope::Approvals,
        Change::Exempt { exemption: None | Some((ExemptionKind::Audit, _)), .. }
        | Change::Dismiss { .. }
        | Change::Undo(_) => UndoScope::None,
        _ => UndoScope::All,
    };
    let (edits, introduced, logged, tried, further) = Default::default();
    let mut planned =
        PlannedChange { edits, introduced, answer: Answer::Done, logged, undo, tried, further };
    let (name, logged, edit): (_, _, AgentEdit) = match change {
        Change::Approve { story, chosen, lasting, reason } => {
            let numbered = |number: &usize| story.approvable.get(number.checked_sub(1)?).cloned();
            let accepted: Option<Vec<_>> = chosen.iter().map(numbered).collect();
            let accepted = accepted.filter(|it| !it.is_empty()).with_context(|| {
                format!("this story has {} deviations that can be approved\n  fix: choose among their numbers", story.approvable.len())
            })?;
            let approval = approval(
                &story,
                accepted.iter().map(ToString::to_string).collect(),
                lasting,
                reason,
            )?;
            let logged = format!("approved story {}, as approval {}", approval.story, approval.id);
            planned.answer = Answer::Approval(approval.clone());
            let approved = (approval, accepted);
            (
                story.headline.agent,
                logged,
                Box::new(move |_, layers| layers.approvals.push(approved.clone())),
            )
        }
        Change::Retry { story, calls, lasting, reason } => {
            let shown =
                repeatable_calls(&story.timeline).filter(|it| calls.iter().any(|own| own == it.1));
            let (calls, id) = (Vec::from_iter(shown), story.headline.id);
            ensure!(
                !calls.is_empty(),
                "story {id} has no call that could be repeated\n  fix: approve it without --retry"
            );
            let accepted = calls
                .iter()
                .map(|(call, _)| format!("one trial: {} {}", call.tool, call.arguments));
            let approval = Approval {
                is_trial: true,
                ..approval(&story, accepted.collect(), lasting, reason)?
            };
            let trials = Vec::from_iter(
                calls.iter().map(|it| Trial { approval: approval.id, fingerprint: it.1.into() }),
            );
            let logged = format!("gave story {id} a trial, as approval {}", approval.id);
            (planned.answer, planned.tried) = (Answer::Approval(approval.clone()), Some(id));
            let edit = move |record: &mut AgentRecord, layers: &mut Layers| {
                layers.approvals.push((approval.clone(), Vec::new()));
                record.trials.extend(trials.clone());
                record.trials.drain(..record.trials.len().saturating_sub(MOST_TRIALS));
            };
            (story.headline.agent, logged, Box::new(edit))
        }
        Change::Dismiss { story, reason } => {
            let holding =
                agents.approvals().into_iter().find(|it| it.story == story && it.holds(now));
            if let Some(Approval { id, .. }) = holding {
                anyhow::bail!(
                    "story {story} is approved\n  fix: take that back first, with `turnguard revoke {id}`"
                );
            }
            let (logged, reason) = (format!("{by} dismissed story {story}"), redacted(reason));
            let further = Some(Write::Dismissal(story, Dismissal { by, time: now, reason }));
            return Ok(PlannedChange { logged, further, ..planned });
        }
        Change::Undo(point) => {
            let AgentRecord { name, undoable, .. } = &agents.get(point.agent)?.record;
            ensure!(
                undoable.last() == Some(&point.number),
                "{name} has changed meanwhile\n  fix: look at it again"
            );
            let logged = format!("undid this: {}", point.change);
            (
                name.clone(),
                logged,
                Box::new(move |record, layers| go_back(record, layers, &point, &revocation)),
            )
        }
        Change::Refuse { agent, pending } => {
            check_pending(agents, &agent, &pending)?;
            let logged = format!("refused {} pending calls of {agent}", pending.len());
            (
                agent,
                logged,
                Box::new(move |_, it| {
                    pending.iter().for_each(|id| it.learned_mut().refuse_pending(id))
                }),
            )
        }
        Change::Revoke(id) => {
            let found = agents.approvals().into_iter().find(|approval| approval.id == id);
            let mut approval = found.with_context(|| {
                format!("there is no approval {id}\n  fix: `turnguard approvals` lists them")
            })?;
            approval.revoked.get_or_insert(revocation.clone());
            let name = approval.agent.clone();
            planned.answer = Answer::Approval(approval);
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
            let edit = move |record: &mut AgentRecord, _: &mut Layers| {
                let before = record.exemption.replace(exemption.clone());
                if kind == ExemptionKind::Learning
                    && before.is_none_or(|it| it.kind != kind || it.until <= now)
                {
                    record.window = Some(record.changes);
                }
            };
            (agent, logged, Box::new(edit))
        }
        Change::Seal(agent) => {
            let edit = move |record: &mut AgentRecord, layers: &mut Layers| {
                layers.learned_mut().seal();
                mark_sealed(record, now);
            };
            (agent.clone(), format!("sealed {agent}"), Box::new(edit))
        }
        Change::Accept { agent, pending } => {
            check_pending(agents, &agent, &pending)?;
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
            return Ok(PlannedChange { edits, introduced, logged, ..planned });
        }
    };
    let edits = vec![(agents.named(&name)?.record.id, edit)];
    Ok(PlannedChange { edits, logged: format!("{by} {logged}"), ..planned })
}

fn check_pending(agents: &Agents, agent: &str, ids: &[String]) -> Result<()> {
    let learned = agents.named(agent)?.layers.learned();
    for id in ids {
        let fix = format!("fix: `turnguard baseline pending {agent}` lists what is");
        ensure!(learned.pending().any(|it| it.id == *id), "{id:?} is not pending\n  {fix}");
    }
    Ok(())
}

fn go_back(
    record: &mut AgentRecord,
    layers: &mut Layers,
    point: &UndoPoint,
    revocation: &Revocation,
) {
    record.undoable.pop();
    record.window.take_if(|it| *it == point.number);
    // No window outlasts the change that opened or extended it.
    if let Some(window) = record.exemption.take_if(|it| it.kind == ExemptionKind::Learning) {
        record.exemption =
            point.window_end.map(|end| Exemption { until: end.min(window.until), ..window });
    }
    if let Some(baseline) = &point.baseline {
        layers.learned_mut().clone_from(baseline);
        (record.sealed_at, record.loss) = (point.sealed_at, point.loss);
    }
    for (approval, _) in &mut layers.approvals {
        let since = approval.revoked.take().unwrap_or_else(|| revocation.clone());
        approval.revoked = Some(since).filter(|_| !point.unrevoked.contains(&approval.id));
    }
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
