//! Answers the administration socket: reads from the store or the engine, and hands changes to the engine.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use guard_engine::guard::{Answer, Change, Input, Right};
use jiff::Timestamp;
use serde::Serialize;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::executor::{self, Shared};
use super::lines::Sender;
use super::owners::Reach;
use super::{configure, messages, status};
use crate::admin::{Request, StoryFilter};
use crate::store::Store;
use crate::{paths, users};

/// How long a request for newer stories waits for one.
const FOLLOW_PATIENCE: Duration = Duration::from_secs(30);

fn reply(answer: impl Serialize) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Ok::<_, ()>(answer))?)
}

async fn reach(shared: &Shared, uid: u32, request: &Request) -> Result<Reach> {
    let caller = messages::caller(shared, uid).await?;
    let guard = &shared.borrow().guard;
    let owned = guard.approvable_by(uid);
    match (caller.check(request.needs().unwrap_or(Right::Read), guard.settings()), request.needs())
    {
        (Ok(()), _) => Ok(Reach::EveryAgent),
        (Err(refusal), Some(_)) if owned.is_empty() || !request.is_for_owners() => Err(refusal),
        (Err(_), _) => Ok(Reach::Owned(owned, uid)),
    }
}

pub async fn answer(shared: &Shared, sender: Sender, request: Request) -> Result<Vec<u8>> {
    let reach = reach(shared, sender.uid, &request).await?;
    executor::catch_up(shared).await;
    let story = async |id: String| {
        let (own, approved) =
            (id.clone(), shared.borrow().guard.approved_stories(Timestamp::now()));
        let story = read(shared, move |store| {
            let mut story = store.story(&own, &approved)?;
            story.headline.user = story.headline.uid.map(users::name);
            Ok(story)
        })
        .await?;
        reach.check_story(&story.headline.agent, &id).map(|()| story)
    };
    let own_agent = |agent| reach.first(Some(agent), |it| Ok(it.unwrap_or_default().to_owned()));
    let mut undone = None;
    let change = match request {
        Request::Status => {
            configure::check_users(shared.clone()).await;
            let mut status = status::of(&shared.borrow());
            if matches!(reach, Reach::Owned(..)) {
                let hidden = shared.borrow().guard.hidden_from(sender.uid);
                status.agents.retain(|it| !hidden.contains(&it.name));
            }
            return reply(status);
        }
        Request::HostKey => return reply(shared.borrow().key),
        Request::Reload => return reply(configure::reload(shared).await?),
        Request::FollowContainers => return reply(configure::follow_containers(shared).await?),
        Request::RefusedBaselines(refused) => {
            shared.borrow_mut().refused_baselines = refused;
            return reply(());
        }
        Request::Approvals { agent } => {
            let (mut all, agents) = (shared.borrow().guard.approvals(None), reach.select(agent));
            all.retain(|it| {
                agents.iter().any(|name| name.as_ref().is_none_or(|name| *name == it.agent))
            });
            return reply(all);
        }
        Request::Baselines { agent: None } => {
            let mut all = shared.borrow().guard.baselines(None)?;
            all.retain(|name, _| reach.has(name));
            return reply(all);
        }
        Request::Baselines { agent } => {
            return reply(reach.first(agent, |agent| shared.borrow().guard.baselines(agent))?);
        }
        Request::Stories(filter) => return stories(shared, filter, reach).await,
        Request::Story { id } => {
            let story = story(id).await?;
            let mut approvals = shared.borrow().guard.approvals(Some(&story.headline.agent));
            approvals.retain(|approval| approval.story == story.headline.id);
            return reply(story.into_story(approvals));
        }
        Request::Sessions { agent, limit } => {
            return read(shared, move |store| {
                let lists =
                    reach.select(agent).into_iter().map(|it| store.sessions(it.as_deref(), limit));
                let mut all = lists.collect::<Result<Vec<_>>>()?.concat();
                all.sort_by_key(|it| Reverse(it.last_seen));
                reply(&all[..all.len().min(limit as usize)])
            })
            .await;
        }
        Request::Timeline { agent, session } => {
            return read(shared, move |store| {
                reply(reach.first(agent, |it| store.timeline(it, &session))?)
            })
            .await;
        }
        Request::Observations { agent, session } => {
            return read(shared, move |store| {
                reply(reach.first(Some(agent), |it| {
                    store.observations(it.unwrap_or_default(), &session)
                })?)
            })
            .await;
        }
        Request::Receipts { id, agent, session } => {
            return read(shared, move |store| {
                let lists = reach
                    .select(agent)
                    .into_iter()
                    .map(|it| store.receipts(&id, it.as_deref(), session.as_deref()));
                reply(Vec::from_iter(lists.collect::<Result<Vec<_>>>()?.into_iter().flatten()))
            })
            .await;
        }
        Request::Approve { story: id, chosen, lasting, reason } => {
            Change::Approve { story: Box::new(story(id).await?), chosen, lasting, reason }
        }
        Request::Retry { story: id, calls, lasting, reason } => {
            Change::Retry { story: Box::new(story(id).await?), calls, lasting, reason }
        }
        Request::Dismiss { story: id, reason } => {
            Change::Dismiss { story: story(id).await?.headline.id, reason }
        }
        Request::Refuse { agent, pending } => Change::Refuse { agent: own_agent(agent)?, pending },
        Request::Undo { agent } => {
            let (id, number) = shared.borrow().guard.latest_change(&agent)?;
            let point = read(shared, move |store| store.undo_point(id, number)).await?;
            undone = Some((point.change.clone(), point.time));
            Change::Undo(Box::new(point))
        }
        Request::Window { agent } => {
            let window = shared.borrow().guard.window(&own_agent(agent)?)?;
            return read(shared, move |store| {
                let start = store.undo_point(window.agent, window.start)?;
                reply(window.report(start))
            })
            .await;
        }
        Request::Revoke { approval } => {
            reach.check_approval(&shared.borrow().guard.approvals(None), approval)?;
            Change::Revoke(approval)
        }
        Request::Exempt { agent, exemption, reason } => Change::Exempt { agent, exemption, reason },
        Request::Seal { agent } => Change::Seal(agent),
        Request::Accept { agent, pending } => Change::Accept { agent: own_agent(agent)?, pending },
        Request::Import(baselines) => {
            let is_open = shared.borrow().config.daemon.baseline_keys.is_empty();
            ensure!(
                is_open,
                "this host takes only signed baselines\n  fix: use this release's `turnguard baseline import`"
            );
            Change::Import(baselines)
        }
        Request::ImportFile(file) => {
            let keys = shared.borrow().config.daemon.baseline_keys.clone();
            Change::Import(spawn_blocking(move || file.open(&keys)).await??)
        }
        Request::Reset { agent } => Change::Reset(agent),
    };
    let person = messages::relatives(shared, sender.pid).login.unwrap_or(sender.uid);
    let by = spawn_blocking(move || users::name(person)).await?;
    match executor::ask(shared, |request| Input::Change { request, change, by }).await? {
        Answer::Approval(approval) => reply(approval),
        _ => reply(undone),
    }
}

/// Reads on another thread, once all that happened so far is in the store.
async fn read<T: Send + 'static>(
    shared: &Shared,
    work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
) -> Result<T> {
    shared.borrow_mut().feed(Input::Flush);
    let settled = shared.borrow().writer.settled();
    settled.await?;
    spawn_blocking(move || work(&Store::reader(&paths::database())?)).await?
}

async fn stories(shared: &Shared, mut filter: StoryFilter, reach: Reach) -> Result<Vec<u8>> {
    if let Some(name) = filter.user.take() {
        let unknown = format!(
            "this host has no user {name:?}\n  fix: check the name, or give the user's number"
        );
        filter.user =
            Some(spawn_blocking(move || users::id(&name)).await?.context(unknown)?.to_string());
    }
    let mut newest = shared.borrow().newest_story.subscribe();
    let list = |filter: StoryFilter| {
        let agents = reach.select(filter.agent.clone());
        let approved = shared.borrow().guard.approved_stories(Timestamp::now());
        read(shared, move |store| {
            let lists = agents
                .into_iter()
                .map(|agent| store.stories(&StoryFilter { agent, ..filter.clone() }, &approved));
            let mut all = Vec::from_iter(lists.collect::<Result<Vec<_>>>()?.into_iter().flatten());
            all.sort_by_key(|it| Reverse((filter.gravest_first.then_some(it.severity), it.id)));
            all.truncate(filter.limit.map_or(usize::MAX, |it| it as usize));
            let mut names = HashMap::new();
            for story in &mut all {
                story.user = story
                    .uid
                    .map(|uid| names.entry(uid).or_insert_with(|| users::name(uid)).clone());
            }
            Ok(all)
        })
    };
    let mut found = list(filter.clone()).await?;
    if found.is_empty()
        && filter.after.is_some()
        && timeout(FOLLOW_PATIENCE, newest.changed()).await.is_ok()
    {
        found = list(filter).await?;
    }
    spawn_blocking(move || reply(found)).await?
}
