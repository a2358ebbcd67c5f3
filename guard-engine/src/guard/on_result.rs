//! A result arrives: it closes its call, passes the reflection gates and enters the session.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::action::Answer;
use super::agent::Agent;
use super::calls::{Call, CallResult, CallState, Evidence, digest};
use super::host::HostState;
use super::input::Speaker;
use super::stories::{self, StoryOwner};
use super::story_draft::Incident;
use super::{closing, joining, saving};
use crate::history::{CallRecord, KeptResult, LearnedAs, Record};
use crate::ids::{CallId, CallNumber, SessionId};
use crate::judgement::Judgement;
use crate::protocol::{Channel, ResultReply, ToolResult};
use crate::provenance::SentCall;
use crate::reflection::{Inspection, LeafKind, Receipt, Subject};
use crate::story::{CallEntry, Outcome, Quote, ResultEntry};
use crate::{excerpt, redact};

/// How much of a withheld result is kept for the operator.
const KEPT_WITHHELD: usize = 1 << 20;
const MOST_QUOTES: usize = 3;
const RECORD_BYTES: usize = 1024;

pub fn on_result(
    agent: &mut Agent,
    host: &mut HostState,
    (speaker, name): (Speaker, &SessionId),
    mut result: ToolResult,
) -> Result<Answer> {
    let (sent_id, channel) = (CallId::from(&*result.id), result.channel);
    let content = (channel == Channel::Gateway).then(|| digest(&result.content.root().to_value()));
    let known = joining::answered_call(&agent.calls, name, &result);
    let number = match (known.map(|call| (call.number, call.result())), result.tool.take()) {
        // A result passes the innermost channel first, and the others see what that one handed on.
        (Some((_, Some(first))), _) if first.channel != channel => {
            let (content, denied_effects, story) = (None, None, None);
            let reply = ResultReply {
                withheld: false,
                content,
                denied_effects,
                story,
                ..first.reply.clone()
            };
            return Ok(Answer::Result(reply, None));
        }
        (Some((_, Some(first))), _) if content.is_some() && first.content == content => {
            return Ok(Answer::Result(first.reply.clone(), None));
        }
        (Some((_, Some(_))), None) => {
            bail!(
                "the call {:?} has had its result\n  fix: send one result for each call",
                result.id
            )
        }
        (Some((number, _)), _) => number,
        (None, Some(tool)) => {
            let number = CallNumber(host.next_number());
            agent.calls.insert(Call {
                tree: speaker.peer.tree,
                ..Call::unjudged(number, name.clone(), tool)
            });
            number
        }
        (None, None) => bail!(
            "this session has no call {:?}\n  fix: send the call first, or add `tool` and `arguments`",
            result.id
        ),
    };
    if agent.calls.by_id(name, &sent_id).is_none() {
        agent.calls.add_id(number, sent_id, channel);
    }
    if let Some(arguments) = closing::close(agent, host, number) {
        result.arguments = arguments.into();
    } else if let Some(kept) = agent.calls.evidence(number)
        && result.arguments.root().is_null()
    {
        result.arguments = (&kept.record.entry.arguments).into();
    }
    let (reply, inspection) = admit(agent, host, number, &result).context("the call is gone")?;

    // Only the gateway asks again, so only it needs the content kept.
    let kept =
        ResultReply { content: content.and_then(|_| reply.content.clone()), ..reply.clone() };
    let answered =
        CallResult { time: host.now, turn: agent.turn(name), channel, content, reply: kept };
    agent.calls.close(number, CallState::Answered(Box::new(answered)), host.now);
    Ok(Answer::Result(reply, Some((inspection.verdict, inspection.action))))
}

/// Inspects a result, and enters what the model will read of it into the session.
fn admit(
    agent: &mut Agent,
    host: &mut HostState,
    number: CallNumber,
    result: &ToolResult,
) -> Option<(ResultReply, Inspection)> {
    let (learning, enforced) = (agent.is_learning(host.now), agent.is_enforced(host));
    let call = agent.calls.get_mut(number)?;
    let (id, tool, name) = (call.ids.first()?.0.clone(), call.tool.clone(), call.session.clone());
    let session = agent.sessions.get_mut(&name)?;
    let (arguments, content) =
        (&result.arguments.root().to_value(), &result.content.root().to_value());
    let subject = Subject { id: &id, tool: &tool, arguments, prompts: &session.prompts, content };
    let mut inspection = host.settings.gates.inspect(&subject, host.now);
    let sign = |key| Receipt::sign(key, &agent.record.name, &name, &subject, &inspection, host.now);
    let receipt = host.key().map(sign);
    let replacement = if enforced { inspection.replacement.take() } else { None };
    let objected = inspection.action.withholds();
    let withheld = objected && replacement.is_some();

    // The model reads the notice, and nothing of a withheld result.
    let read = if withheld { &Value::Null } else { content };
    // Without the call, what it sent is unknown, so no label of its tool may vouch for the result.
    let mut sent = call.sent.take().unwrap_or_else(|| SentCall::new(&id, "", []));
    if learning && !objected {
        agent.layers.learned_mut().learn_fields(&sent, read);
        agent.unsaved.baseline = true;
    }
    let echoes = inspection.echoes.iter().filter(|span| span.place == LeafKind::Value);
    sent.add_echoes(
        echoes.filter_map(|it| read.pointer(&it.pointer)?.as_str()?.get(it.start..it.end)),
    );
    let baseline = if learning { agent.layers.learned() } else { agent.layers.in_force() };
    session.memory.result(baseline, sent, read);
    agent.record.counters.results += 1;
    agent.record.counters.results_withheld += u64::from(withheld);

    let mut reply = ResultReply {
        reflection: inspection.verdict.as_str().to_owned(),
        action: inspection.action.as_str().to_owned(),
        manifest_digest: inspection.manifest_digest.clone(),
        withheld,
        content: replacement.map(Into::into),
        denied_effects: None,
        story: None,
    };
    if let Some(receipt) = receipt {
        record(agent, host, number, (result, &inspection, receipt), &mut reply);
    }
    Some((reply, inspection))
}

/// Adds a result to the history and to its call's story, and tells the reply of that story.
fn record(
    agent: &mut Agent,
    host: &mut HostState,
    number: CallNumber,
    (result, inspection, receipt): (&ToolResult, &Inspection, Receipt),
    reply: &mut ResultReply,
) -> Option<()> {
    let (call, time) = (agent.calls.get(number)?, host.now);
    let (id, tool, name) = (call.ids.first()?.0.clone(), call.tool.clone(), call.session.clone());
    let turn = agent.turn(&name);
    if call.evidence.is_none() {
        // The call was missed or is long closed, so its story shows what the result says of it.
        let mut entry = CallEntry::new(
            &tool,
            &result.arguments.root().to_value(),
            &Judgement::allow(turn),
            false,
        );
        entry.verdict = call.judged.as_ref().map_or(entry.verdict, |(_, reply)| reply.verdict);
        entry.incomplete = true;
        let record =
            CallRecord { number, time, turn, id: id.clone(), entry, learned_as: LearnedAs::None };
        agent.calls.add_evidence(number, Evidence::new(record, time));
    }
    let (owner, objected) = (StoryOwner::Call(number), inspection.action.withholds());
    if objected {
        let (verdict, outcome) = (inspection.verdict.as_str(), Outcome::of(reply.withheld));
        let summary = format!(
            "the result of {tool} repeats its input, and the reflection gates say {verdict}"
        );
        let (parts, rule) =
            ([verdict, &tool, &receipt.provenance.content_sha256], verdict.to_lowercase());
        stories::report(
            agent,
            host,
            owner,
            Incident::new(&agent.record.name, outcome, &parts, &rule, summary),
        );
    }

    let entry = result_entry(tool, result, inspection, reply.withheld);
    let content = objected
        .then(|| redact::json(&excerpt::clip(&result.content.root().to_value(), KEPT_WITHHELD)));
    let bytes = RECORD_BYTES + content.as_ref().map_or(0, excerpt::size);
    let kept = Box::new(KeptResult { receipt, content });
    let record = Record::Result { time, turn, call: id.clone(), entry: entry.clone(), kept };
    agent.unsaved.add_record(&name, record, bytes);

    let evidence = agent.calls.evidence(number)?;
    let recent =
        agent.sessions.get_mut(&name)?.keep_result(id, entry, &result.content.root().to_value());
    if evidence.draft.has_story() {
        evidence.draft.entries.push(recent.to_entry());
        evidence.draft.unsaved = true;
    }
    let refusals = std::mem::take(&mut evidence.refusals).join("; ");
    reply.story = evidence.draft.latest().map(Into::into);
    reply.denied_effects = (!refusals.is_empty()).then(|| {
        format!("turnguard made these actions fail: {refusals}. Do not work around that; an operator can review it.")
    });
    stories::save(agent, host, owner);
    if objected {
        // The history holds the only copy of a withheld result.
        saving::save_history(agent, host);
    }
    Some(())
}

fn result_entry(
    tool: String,
    result: &ToolResult,
    found: &Inspection,
    withheld: bool,
) -> ResultEntry {
    let mut findings: Vec<_> = found.findings.iter().map(|it| it.rule.clone()).collect();
    findings.sort_unstable();
    findings.dedup();
    let reflected = found.findings.iter().filter(|finding| finding.reflected).take(MOST_QUOTES);
    ResultEntry {
        tool,
        is_error: result.is_error,
        bytes: excerpt::size(&result.content.root().to_value()),
        content: None,
        quotes: reflected
            .filter_map(|it| Quote::of_finding(&result.content.root().to_value(), it))
            .collect(),
        reflection: found.verdict.as_str().to_owned(),
        withheld,
        findings,
    }
}
