//! What each request on the administration socket does, and who may send it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use guard_engine::baseline::{Baseline, Baselines};
use guard_engine::redact;
use guard_engine::story::{Approval, Revocation};
use jiff::Timestamp;
use serde::Serialize;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Shared;
use super::core::Core;
use super::lines::Sender;
use crate::admin::{Exemption, ExemptionKind, Request, StoryFilter};
use crate::config::AgentName;
use crate::kernel::AgentId;
use crate::report::inert;
use crate::store::{AgentRow, Store};
use crate::{paths, users};

/// How long a request for newer stories waits for one.
const FOLLOW_PATIENCE: Duration = Duration::from_secs(30);

fn reply(answer: impl Serialize) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Ok::<_, ()>(answer))?)
}

pub async fn answer(core: &Shared, sender: Sender, request: Request) -> Result<Vec<u8>> {
    authorise(&core.borrow(), sender, &request)?;
    core.borrow_mut().drain();
    let by = || users::behind(sender.pid, sender.uid);
    match request {
        Request::Status => reply(core.borrow().status()),
        Request::HostKey => reply(core.borrow().host.key.public()),
        Request::Stories(filter) => stories(core, filter).await,
        Request::Story { id } => {
            let row = read(core, move |store| store.story(&id)).await?;
            let mut approvals = core.borrow().approvals(Some(&row.headline.agent));
            approvals.retain(|approval| approval.story == row.headline.id);
            reply(row.into_story(approvals))
        }
        Request::Sessions { agent, limit } => {
            read(core, move |store| reply(store.sessions(agent.as_deref(), limit)?)).await
        }
        Request::Timeline { agent, session } => {
            read(core, move |store| reply(store.timeline(agent.as_deref(), &session)?)).await
        }
        Request::Observations { agent, session } => {
            read(core, move |store| reply(store.observations(&agent, &session)?)).await
        }
        Request::Receipts { id, agent, session } => {
            read(core, move |store| {
                reply(store.receipts(&id, agent.as_deref(), session.as_deref())?)
            })
            .await
        }
        Request::Approvals { agent } => reply(core.borrow().approvals(agent.as_deref())),
        Request::Baselines { agent } => reply(core.borrow().baselines(agent.as_deref())?),
        Request::Approve { story, chosen, lasting, reason } => {
            let row = read(core, move |store| store.story(&story)).await?;
            reply(core.borrow_mut().approve(row, &chosen, lasting, by(), reason)?)
        }
        Request::Revoke { approval } => reply(core.borrow_mut().revoke(approval, by())?),
        Request::Relieve { agent, relief, reason } => {
            reply(core.borrow_mut().relieve(&agent, relief, by(), reason)?)
        }
        Request::Seal { agent } => reply(core.borrow_mut().seal(&agent, &by())?),
        Request::Accept { agent, pending } => {
            reply(core.borrow_mut().accept(&agent, &pending, &by())?)
        }
        Request::Import(baselines) => reply(core.borrow_mut().import(baselines, &by())?),
        Request::Reset { agent } => reply(core.borrow_mut().reset(&agent, by())?),
        Request::Reload => reply(core.borrow_mut().reload()?),
    }
}

fn authorise(core: &Core, sender: Sender, request: &Request) -> Result<()> {
    let privileged = users::is_privileged(sender.uid);
    match request {
        Request::Status | Request::HostKey => {}
        Request::Stories(_)
        | Request::Story { .. }
        | Request::Sessions { .. }
        | Request::Timeline { .. }
        | Request::Observations { .. }
        | Request::Receipts { .. }
        | Request::Approvals { .. }
        | Request::Baselines { .. } => ensure!(
            privileged
                || core.host.config.daemon.readers.iter().any(|user| user.id() == Some(sender.uid)),
            "only root and the configured readers see what agents did\n  fix: use sudo, or list this user in `readers` under [daemon]"
        ),
        Request::Approve { .. }
        | Request::Revoke { .. }
        | Request::Relieve { .. }
        | Request::Seal { .. }
        | Request::Accept { .. }
        | Request::Import(_)
        | Request::Reset { .. }
        | Request::Reload => {
            ensure!(privileged, "only root changes what an agent may do\n  fix: use sudo")
        }
    }
    Ok(())
}

/// Reads on another thread, once all that happened so far is in the store.
async fn read<T: Send + 'static>(
    core: &Shared,
    work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
) -> Result<T> {
    core.borrow_mut().store(Timestamp::now(), false);
    let settled = core.borrow().host.writer.settled();
    settled.await;
    spawn_blocking(move || work(&Store::reader(&paths::database())?)).await?
}

async fn stories(core: &Shared, filter: StoryFilter) -> Result<Vec<u8>> {
    let mut newest = core.borrow().host.shelf.newest.subscribe();
    let list = |filter: StoryFilter| read(core, move |store| store.stories(&filter));
    let mut found = list(filter.clone()).await?;
    if found.is_empty()
        && filter.after.is_some()
        && timeout(FOLLOW_PATIENCE, newest.changed()).await.is_ok()
    {
        found = list(filter).await?;
    }
    spawn_blocking(move || reply(found)).await?
}

fn after(now: Timestamp, lasting: Duration) -> Result<Timestamp> {
    now.checked_add(lasting).context("that time is too long\n  fix: give a shorter one")
}

fn redacted(reason: Option<String>) -> Option<String> {
    reason.map(|reason| redact::text(&reason).into_owned())
}

impl Core {
    fn named(&self, name: &str) -> Result<AgentId> {
        self.id_of(name).with_context(|| {
            format!("there is no agent {name:?}\n  fix: `turnguard status` lists the agents")
        })
    }

    fn approvals(&self, agent: Option<&str>) -> Vec<Approval> {
        let agents = self.agents.values().filter(|it| agent.is_none_or(|name| it.row.name == name));
        let mut all: Vec<_> =
            agents.flat_map(|it| &it.precedent.approvals).map(|(it, _)| it.clone()).collect();
        all.sort_by_key(|approval| std::cmp::Reverse(approval.id));
        all
    }

    fn baselines(&self, agent: Option<&str>) -> Result<Baselines> {
        let only = agent.map(|name| self.named(name)).transpose()?;
        let agents = self.agents.values().filter(|agent| only.is_none_or(|id| agent.row.id == id));
        Ok(agents.map(|agent| (agent.row.name.clone(), agent.precedent.lasting())).collect())
    }

    /// Edits copies of agents, stores them all at once, and only then puts them in force.
    fn change(
        &mut self,
        ids: &[AgentId],
        mut edit: impl FnMut(&mut Draft, Timestamp) -> Result<()>,
    ) -> Result<()> {
        let now = Timestamp::now();
        let (mut drafts, mut rows) = (Vec::new(), Vec::new());
        for &id in ids {
            let (agent, host) = self.agent(id)?;
            // What open calls have done so far was done before the change.
            agent.learn_from_open_calls(host, now);
            let before = &agent.precedent.approvals;
            let mut draft = Draft {
                row: agent.row.clone(),
                baseline: agent.precedent.learned.clone(),
                approvals: before.clone(),
            };
            edit(&mut draft, now)?;
            let changed =
                draft.approvals.iter().enumerate().filter(|(at, it)| before.get(*at) != Some(it));
            let changed: Vec<_> = changed.map(|(_, approval)| approval.clone()).collect();
            rows.push((draft.row.clone(), serde_json::to_string(&draft.baseline)?, changed));
            drafts.push(draft);
        }
        self.host.writer.commit(move |store| {
            rows.iter().try_for_each(|(row, baseline, approvals)| {
                store.save_agent(row)?;
                store.save_baseline(row.id, baseline)?;
                approvals
                    .iter()
                    .try_for_each(|(approval, remedies)| store.save_approval(approval, remedies))
            })
        })?;
        let mut unloaded = Vec::new();
        for Draft { row, baseline, approvals } in drafts {
            let (agent, host) = self.agent(row.id)?;
            (agent.row, agent.precedent.learned, agent.precedent.approvals) =
                (row, baseline, approvals);
            agent.apply(host, now);
            unloaded.extend(agent.policy_error.clone());
        }
        ensure!(
            unloaded.is_empty(),
            "the change is stored, but the kernel keeps the former policy: {}",
            unloaded.join("; ")
        );
        Ok(())
    }

    fn approve(
        &mut self,
        story: crate::store::StoryRow,
        chosen: &[usize],
        lasting: Option<Duration>,
        by: String,
        reason: Option<String>,
    ) -> Result<Approval> {
        let remedy =
            |&number: &usize| number.checked_sub(1).and_then(|at| story.remedies.get(at).cloned());
        let remedies: Option<Vec<_>> = chosen.iter().map(remedy).collect();
        let remedies = remedies.filter(|remedies| !remedies.is_empty()).with_context(|| {
            format!("this story has {} deviations that can be approved\n  fix: choose among their numbers", story.remedies.len())
        })?;
        let (now, agent) = (Timestamp::now(), self.named(&story.headline.agent)?);
        let approval = Approval {
            id: self.approvals(None).first().map_or(1, |newest| newest.id + 1),
            story: story.headline.id,
            agent: story.headline.agent,
            accepted: remedies.iter().map(ToString::to_string).collect(),
            by,
            reason: redacted(reason),
            time: now,
            until: lasting.map(|lasting| after(now, lasting)).transpose()?,
            revoked: None,
        };
        self.change(&[agent], |draft, _| {
            draft.approvals.push((approval.clone(), remedies.clone()));
            Ok(())
        })?;
        tracing::info!(
            "{} approved story {}, as approval {}",
            approval.by,
            approval.story,
            approval.id
        );
        Ok(approval)
    }

    fn revoke(&mut self, id: u64, by: String) -> Result<Approval> {
        let found = self.approvals(None).into_iter().find(|approval| approval.id == id);
        let mut approval = found.with_context(|| {
            format!("there is no approval {id}\n  fix: `turnguard approvals` lists them")
        })?;
        let revocation =
            approval.revoked.get_or_insert(Revocation { by, time: Timestamp::now() }).clone();
        self.change(&[self.named(&approval.agent)?], |draft, _| {
            draft.revoke(&revocation, |approval| approval.id == id);
            Ok(())
        })?;
        tracing::info!("{} revoked approval {id}", revocation.by);
        Ok(approval)
    }

    fn relieve(
        &mut self,
        name: &str,
        relief: Option<(ExemptionKind, Duration)>,
        by: String,
        reason: Option<String>,
    ) -> Result<()> {
        let timed = relief.map(|(kind, lasting)| {
            anyhow::Ok(Exemption {
                kind,
                until: after(Timestamp::now(), lasting)?,
                by: by.clone(),
                reason: redacted(reason),
            })
        });
        let timed = timed.transpose()?;
        self.change(&[self.named(name)?], |draft, _| {
            draft.row.relief.clone_from(&timed);
            Ok(())
        })?;
        match timed {
            Some(Exemption { kind, until, reason, .. }) => {
                let reason = reason.map(|it| format!(": {}", inert::line(&it))).unwrap_or_default();
                tracing::info!("{by} put {name} into {kind} until {until:.0}{reason}")
            }
            None => tracing::info!("{by} returned {name} to the host's mode"),
        }
        Ok(())
    }

    fn seal(&mut self, name: &str, by: &str) -> Result<()> {
        self.change(&[self.named(name)?], |draft, now| {
            draft.baseline.seal();
            draft.mark_sealed(now);
            Ok(())
        })?;
        tracing::info!("{by} sealed {name}");
        Ok(())
    }

    fn accept(&mut self, name: &str, pending: &[String], by: &str) -> Result<()> {
        self.change(&[self.named(name)?], |draft, _| {
            pending.iter().try_for_each(|id| {
                let fix = format!("fix: `turnguard baseline pending {name}` lists what is");
                ensure!(draft.baseline.approve_pending(id), "{id:?} is not pending\n  {fix}");
                Ok(())
            })
        })?;
        tracing::info!("{by} accepted {} pending calls of {name}", pending.len());
        Ok(())
    }

    fn import(&mut self, mut baselines: Baselines, by: &str) -> Result<()> {
        let name = |name: &String| {
            name.parse::<AgentName>().with_context(|| format!("cannot import {name:?}"))
        };
        let names = baselines.keys().map(name).collect::<Result<Vec<_>>>()?;
        let now = Timestamp::now();
        let ids = names.iter().map(|name| self.introduce(name, now)).collect::<Result<Vec<_>>>()?;
        self.change(&ids, |draft, now| {
            draft.baseline.import(baselines.remove(&draft.row.name).unwrap_or_default());
            draft.mark_sealed(now);
            Ok(())
        })?;
        names.iter().for_each(|name| tracing::info!("{by} imported the baseline of {name}"));
        Ok(())
    }

    fn reset(&mut self, name: &str, by: String) -> Result<()> {
        let (id, revocation) = (self.named(name)?, Revocation { by, time: Timestamp::now() });
        self.change(&[id], |draft, _| {
            draft.baseline = Baseline::default();
            (draft.row.sealed_at, draft.row.periods) = (None, Vec::new());
            draft.revoke(&revocation, |_| true);
            Ok(())
        })?;
        self.agent(id)?.0.changed_definitions.clear();
        tracing::info!("{} reset {name}", revocation.by);
        Ok(())
    }
}

/// What administration can change of an agent.
struct Draft {
    row: AgentRow,
    baseline: Baseline,
    approvals: Vec<(Approval, Vec<guard_engine::approvable::Approvable>)>,
}

impl Draft {
    fn mark_sealed(&mut self, now: Timestamp) {
        (self.row.sealed_at, self.row.periods) = (Some(now), Vec::new());
        self.row.relief.take_if(|relief| relief.kind == ExemptionKind::Learning);
    }

    fn revoke(&mut self, revocation: &Revocation, chosen: impl Fn(&Approval) -> bool) {
        for (approval, _) in self.approvals.iter_mut().filter(|(approval, _)| chosen(approval)) {
            approval.revoked.get_or_insert_with(|| revocation.clone());
        }
    }
}
