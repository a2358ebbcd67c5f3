//! Answers the administration socket: reads from the store or the engine, and hands changes to the engine.

use std::time::Duration;

use anyhow::Result;
use guard_engine::guard::{Answer, Change, Input};
use serde::Serialize;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::executor::{self, Shared};
use super::lines::Sender;
use super::{configure, messages, status};
use crate::admin::{Request, StoryFilter};
use crate::store::Store;
use crate::{paths, users};

/// How long a request for newer stories waits for one.
const FOLLOW_PATIENCE: Duration = Duration::from_secs(30);

fn reply(answer: impl Serialize) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Ok::<_, ()>(answer))?)
}

pub async fn answer(shared: &Shared, sender: Sender, request: Request) -> Result<Vec<u8>> {
    if let Some(right) = request.needs() {
        let caller = messages::caller(shared, sender.uid).await?;
        caller.check(right, shared.borrow().guard.settings())?;
    }
    executor::catch_up(shared).await;
    let change = match request {
        Request::Status => {
            configure::check_users(shared.clone()).await;
            return reply(status::of(&shared.borrow()));
        }
        Request::HostKey => return reply(shared.borrow().key),
        Request::Reload => return reply(configure::reload(shared).await?),
        Request::Approvals { agent } => {
            return reply(shared.borrow().guard.approvals(agent.as_deref()));
        }
        Request::Baselines { agent } => {
            return reply(shared.borrow().guard.baselines(agent.as_deref())?);
        }
        Request::Stories(filter) => return stories(shared, filter).await,
        Request::Story { id } => {
            let story = read(shared, move |store| store.story(&id)).await?;
            let mut approvals = shared.borrow().guard.approvals(Some(&story.headline.agent));
            approvals.retain(|approval| approval.story == story.headline.id);
            return reply(story.into_story(approvals));
        }
        Request::Sessions { agent, limit } => {
            return read(shared, move |it| reply(it.sessions(agent.as_deref(), limit)?)).await;
        }
        Request::Timeline { agent, session } => {
            return read(shared, move |it| reply(it.timeline(agent.as_deref(), &session)?)).await;
        }
        Request::Observations { agent, session } => {
            return read(shared, move |it| reply(it.observations(&agent, &session)?)).await;
        }
        Request::Receipts { id, agent, session } => {
            return read(shared, move |it| {
                reply(it.receipts(&id, agent.as_deref(), session.as_deref())?)
            })
            .await;
        }
        Request::Approve { story, chosen, lasting, reason } => {
            let story = Box::new(read(shared, move |store| store.story(&story)).await?);
            Change::Approve { story, chosen, lasting, reason }
        }
        Request::Revoke { approval } => Change::Revoke(approval),
        Request::Exempt { agent, exemption, reason } => Change::Exempt { agent, exemption, reason },
        Request::Seal { agent } => Change::Seal(agent),
        Request::Accept { agent, pending } => Change::Accept { agent, pending },
        Request::Import(baselines) => Change::Import(baselines),
        Request::Reset { agent } => Change::Reset(agent),
    };
    let person = messages::relatives(shared, sender.pid).login.unwrap_or(sender.uid);
    let by = spawn_blocking(move || users::name(person)).await?;
    match executor::ask(shared, |request| Input::Change { request, change, by }).await? {
        Answer::Approval(approval) => reply(approval),
        _ => reply(()),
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

async fn stories(shared: &Shared, filter: StoryFilter) -> Result<Vec<u8>> {
    let mut newest = shared.borrow().newest_story.subscribe();
    let list = |filter: StoryFilter| read(shared, move |store| store.stories(&filter));
    let mut found = list(filter.clone()).await?;
    if found.is_empty()
        && filter.after.is_some()
        && timeout(FOLLOW_PATIENCE, newest.changed()).await.is_ok()
    {
        found = list(filter).await?;
    }
    spawn_blocking(move || reply(found)).await?
}
