//! Tells which known call a message is about. A gateway, a hook and a proxy may each report one call, under three ids.

use anyhow::{Result, ensure};

use super::calls::{Call, CallTable, ValueDigest, digest};
use super::input::Proxy;
use crate::ids::{CallId, SessionId, TreeId};
use crate::names::same_tool;
use crate::protocol::{CallMessage, Channel, ResultReply, ToolResult};

/// The call that this one is, if another channel has it open or the gateway sends it again.
pub fn same_call<'a>(
    calls: &'a CallTable,
    (session, tree): (&SessionId, TreeId),
    new: &CallMessage,
    arguments: ValueDigest,
) -> Result<Option<&'a Call>> {
    if new.channel == Channel::Trace {
        return Ok(None);
    }
    let alike = |call: &Call| {
        same_tool(&call.tool, &new.tool) && call.judged.as_ref().is_some_and(|it| it.0 == arguments)
    };
    let id = CallId::from(&*new.id);
    if let Some(call) = calls.by_id(session, &id) {
        let resent = new.channel == Channel::Gateway;
        let same_channel = call.ids.contains(&(id, new.channel));
        let relayed = !same_channel && call.result().is_none();
        if (resent || relayed) && alike(call) {
            return Ok(Some(call));
        }
        // A resumed session is a new process, which may count from the start again.
        let in_use = call.tree == tree || call.open().is_some();
        ensure!(
            resent || !same_channel || !in_use,
            "this session has used the id {:?}\n  fix: give each call its own id",
            new.id
        );
    }
    let elsewhere = |call: &Call| call.reports().iter().all(|it| it.channel != new.channel);
    let unrelayed = || calls.open().filter(|call| elsewhere(call) && alike(call));
    if new.channel == Channel::Mcp && session.starts_with(Proxy::CLIENT_SESSION) {
        // The proxy cannot know what the client's hooks call its conversation.
        let in_tree = || unrelayed().filter(|call| call.tree == tree);
        let named = in_tree().find(|call| call.ids.iter().any(|(known, _)| **known == *new.id));
        return Ok(named.or_else(|| in_tree().next()));
    }
    Ok(unrelayed().find(|call| call.session == *session))
}

/// Looks in the session, and then among the proxies' open calls, since a tree's session may have changed meanwhile.
pub fn named_call<'a>(calls: &'a CallTable, session: &SessionId, id: &CallId) -> Option<&'a Call> {
    calls.by_id(session, id).or_else(|| {
        calls.open().find(|call| {
            call.reports().iter().any(|report| report.channel == Channel::Mcp)
                && call.ids.iter().any(|(known, _)| known == id)
        })
    })
}

/// Some clients give their hooks no ids. Such a result answers the oldest open call with its tool and arguments or else
/// the latest that a proxy's result has closed.
pub fn answered_call<'a>(
    calls: &'a CallTable,
    session: &SessionId,
    result: &ToolResult,
) -> Option<&'a Call> {
    let named = named_call(calls, session, &CallId::from(&*result.id));
    if named.is_some() || result.channel != Channel::Hook {
        return named;
    }
    let (tool, arguments) = (result.tool.as_ref()?, digest(&result.arguments));
    let alike = |call: &&Call| {
        (call.session == *session && call.tool == *tool)
            && call.judged.as_ref().is_some_and(|it| it.0 == arguments)
            && call.ids.first().is_some_and(|&(_, channel)| channel == Channel::Hook)
    };
    let relayed = |call: &&Call| call.result().is_some_and(|it| it.channel != Channel::Hook);
    calls.open().find(alike).or_else(|| calls.recent().rfind(alike).filter(relayed))
}

/// What a gateway was told of this result in a session that it has forgotten. It must rewrite the history as it did then,
/// since providers bind a model's reasoning to the history before it.
pub fn earlier_reply(
    calls: &CallTable,
    result: &ToolResult,
    content: ValueDigest,
) -> Option<ResultReply> {
    let is_same = |call: &&Call| {
        call.result().is_some_and(|it| it.content == Some(content))
            && result.tool.as_ref().is_some_and(|tool| same_tool(&call.tool, tool))
            && call.ids.iter().any(|(id, _)| **id == *result.id)
    };
    Some(calls.all().rfind(is_same)?.result()?.reply.clone())
}
