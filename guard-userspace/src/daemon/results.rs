//! A result: it closes its call, passes the reflection gates and enters the session.

use std::sync::Arc;

use anyhow::{Result, bail};
use guard_engine::protocol::{Channel, ResultReply, ToolResult};
use guard_engine::reflection::{Inspection, Receipt, Subject};
use guard_engine::replay::reflected;
use guard_engine::story::{CallEntry, Outcome, Quote, ResultEntry};
use guard_engine::{Verdict, excerpt, redact};
use jiff::Timestamp;
use serde_json::Value;

use super::agent::Agent;
use super::calls::{Speaker, fingerprint};
use super::case::{Charge, Party};
use super::conversation::{Answer, Seen, Shown};
use super::host::Host;
use super::ledger::Call;
use crate::store::{CallRecord, KeptResult, Lesson, Record};

/// How much of a withheld result is kept for the operator.
const KEPT_WITHHELD: usize = 1 << 20;
const MOST_QUOTES: usize = 3;
const RECORD_BYTES: usize = 1024;

impl Agent {
    /// Events must have been drained.
    pub fn result(
        &mut self,
        host: &mut Host,
        speaker: Speaker,
        result: ToolResult,
    ) -> Result<ResultReply> {
        let Speaker { peer, now, .. } = speaker;
        self.heard(result.channel, now);
        let name = self.enter_session(host, peer.tree, result.session.as_deref(), now);
        let known = self.find_seen(&name, &result.id).or_else(|| self.pair(&name, &result));
        let content = (result.channel == Channel::Gateway).then(|| fingerprint(&result.content));
        let (name, mut seen) = match known {
            Some((name, seen)) => match self.answer_of(&name, &seen) {
                None => (name, seen),
                // A result passes the innermost channel first, and the others see what that one handed on.
                Some(first) if first.channel != result.channel => {
                    let reply = first.reply.clone();
                    return Ok(ResultReply {
                        withheld: false,
                        content: None,
                        denied_effects: None,
                        story: None,
                        ..reply
                    });
                }
                Some(first) if content.is_some() && first.content == content => {
                    return Ok(first.reply.clone());
                }
                Some(_) if result.tool.is_some() => (name, seen),
                Some(_) => bail!(
                    "the call {:?} has had its result\n  fix: send one result for each call",
                    result.id
                ),
            },
            None => (Arc::clone(&name), self.missed(host, speaker, &result)?),
        };
        if !self.ledger.calls.contains_key(&seen.serial) {
            self.stand_in(host, &name, &seen, &result, now);
        }

        let ToolResult { id: sent_id, content: sent, is_error, channel, arguments, .. } = result;
        let serial = seen.serial;
        let arguments =
            self.close_call(host, serial, now).or(Some(arguments).filter(|it| !it.is_null()));
        let record = self.ledger.calls.get(&serial).map(|call| &call.record);
        let id = record.map_or_else(|| sent_id.clone(), |record| record.id.clone());
        let arguments =
            arguments.or_else(|| Some(record?.entry.arguments.clone())).unwrap_or_default();
        let arrival = Arrival {
            serial,
            id: &id,
            tool: &seen.tool,
            arguments: &arguments,
            content: &sent,
            is_error,
        };
        let (turn, reply) = self.admit(host, &name, &arrival, now);

        // Only the gateway asks again, so only it needs the content kept.
        let kept = ResultReply { content: content.and(reply.content.clone()), ..reply.clone() };
        seen.answer = Some(Answer { time: now, turn, channel, content, reply: kept });
        let session = self.session(host, &name, now).0;
        if id != sent_id {
            session.remember(&id, seen.clone());
        }
        session.remember(&sent_id, seen);
        Ok(reply)
    }

    /// The answer that the call has had, under any of its ids.
    fn answer_of<'a>(&'a self, name: &Arc<str>, seen: &'a Seen) -> Option<&'a Answer> {
        seen.answer.as_ref().or_else(|| {
            let first_id = &self.ledger.calls.get(&seen.serial)?.record.id;
            let first = self.sessions.get(name)?.seen(first_id)?;
            first.answer.as_ref().filter(|_| first.serial == seen.serial)
        })
    }

    /// For a client that has no ids: the oldest open call of its hook with this tool and these arguments or else, since
    /// a proxy's result may have closed it, the latest closed one.
    fn pair(&self, name: &Arc<str>, result: &ToolResult) -> Option<(Arc<str>, Seen)> {
        let tool = result.tool.as_ref().filter(|_| result.channel == Channel::Hook)?;
        let (session, arguments) = (self.sessions.get(name)?, fingerprint(&result.arguments));
        let matching = |call: &Call| {
            let seen =
                session.seen(&call.record.id).filter(|seen| seen.serial == call.record.serial)?;
            let alike = seen.tool == *tool && seen.reply.as_ref()?.0 == arguments;
            (alike && seen.channel == Channel::Hook).then_some(seen)
        };
        let relayed =
            |seen: &&Seen| seen.answer.as_ref().is_some_and(|it| it.channel != Channel::Hook);
        let open = self.ledger.open_calls().find_map(|(call, _)| matching(call));
        let seen =
            open.or_else(|| self.ledger.calls.values().rev().find_map(matching).filter(relayed))?;
        Some((Arc::clone(name), seen.clone()))
    }

    fn missed(&self, host: &mut Host, speaker: Speaker, result: &ToolResult) -> Result<Seen> {
        let Some(tool) = result.tool.clone() else {
            bail!(
                "this session has no call {:?}\n  fix: send the call first, or add `tool` and `arguments`",
                result.id
            );
        };
        let (tree, channel) = (speaker.peer.tree, result.channel);
        Ok(Seen { serial: host.serial(), tree, channel, tool, reply: None, answer: None })
    }

    /// Stands for a call that was missed or is long closed. It is neither judged nor learned.
    fn stand_in(
        &mut self,
        host: &Host,
        name: &Arc<str>,
        seen: &Seen,
        result: &ToolResult,
        now: Timestamp,
    ) {
        let entry = CallEntry {
            tool: seen.tool.clone(),
            arguments: redact::json(&excerpt::clip(
                &result.arguments,
                super::calls::KEPT_ARGUMENTS,
            )),
            verdict: seen.reply.as_ref().map_or(Verdict::Allow, |(_, reply)| reply.verdict),
            blocked: false,
            rule: None,
            deviations: Vec::new(),
            incomplete: true,
        };
        let (turn, id) = (self.session(host, name, now).0.turn(), result.id.clone());
        let record =
            CallRecord { serial: seen.serial, time: now, turn, id, entry, lesson: Lesson::None };
        self.ledger.add(Call::new(record, Arc::clone(name), now));
    }

    /// Returns the result's turn, and the answer.
    fn admit(
        &mut self,
        host: &mut Host,
        name: &Arc<str>,
        arrival: &Arrival,
        now: Timestamp,
    ) -> (u32, ResultReply) {
        let &Arrival { serial, id, tool, arguments, content, .. } = arrival;
        let (agent, learning) = (self.row.name.clone(), self.is_learning(now));
        let prompts = &self.session(host, name, now).0.prompts;
        let subject = Subject { id, tool, arguments, prompts, content };
        let mut inspection = host.guard.inspect(&subject, now);
        let receipt = Receipt::sign(&host.key, &agent, name, &subject, &inspection, now);
        let digest = receipt.provenance.content_sha256.clone();
        let replacement = inspection.replacement.take().filter(|_| self.is_enforced(host, now));
        let objected = inspection.action.withholds();
        let withheld = objected && replacement.is_some();

        let (session, precedent) = self.session(host, name, now);
        // The model reads the notice, and nothing of a withheld result.
        let (read, echoes) = if withheld {
            (&Value::Null, Vec::new())
        } else {
            (content, reflected(content, &inspection.echoes))
        };
        if learning && !objected {
            session.engine.learn_result(&mut precedent.learned, id, read, &echoes);
        } else {
            session.engine.result(precedent.current(), id, read, &echoes);
        }
        let (turn, entry) = (session.turn(), arrival.entry(&inspection, withheld));
        let kept = objected.then(|| redact::json(&excerpt::clip(content, KEPT_WITHHELD)));
        let bytes = RECORD_BYTES + kept.as_ref().map_or(0, excerpt::size);
        let kept = Box::new(KeptResult { receipt, content: kept });
        session.batch.records.push(Record::Result {
            time: now,
            turn,
            call: id.to_owned(),
            entry: entry.clone(),
            kept,
        });
        let first_result = std::mem::replace(&mut session.batch.turn, turn) == 0;
        let shown = Shown::new(now, turn, id, entry, content);
        self.unsaved.history += bytes;
        self.unsaved.baseline |= learning;
        self.row.counters.results += 1;
        self.row.counters.results_withheld += u64::from(withheld);

        let party = Party::Call(serial);
        if objected {
            let verdict = inspection.verdict.as_str();
            let summary = format!(
                "the result of {tool} repeats its input, and the reflection gates say {verdict}"
            );
            let rule = verdict.to_ascii_lowercase();
            let charge = Charge {
                key: &[verdict, tool, &digest],
                outcome: Outcome::of(withheld),
                rule: &rule,
                summary,
            };
            self.charge(host, party, charge, now);
        }
        let call = self.ledger.calls.get_mut(&serial);
        let (story, refusals) = call.map_or((None, Vec::new()), |call| {
            if call.case.has_story() {
                call.case.entries.push(shown.to_entry());
                call.case.grown = true;
            }
            (call.case.latest, std::mem::take(&mut call.refusals))
        });
        self.save_case(host, party);
        self.session(host, name, now).0.show(shown);
        // From here on a denial can apply, so a crash must not make the session look fresh.
        if first_result || objected {
            self.store_history(host, now);
        }
        let reply = ResultReply {
            reflection: inspection.verdict.as_str().to_owned(),
            action: inspection.action.as_str().to_owned(),
            manifest_digest: inspection.manifest_digest,
            withheld,
            content: replacement,
            denied_effects: (!refusals.is_empty()).then(|| {
                format!("turnguard made these actions fail: {}. Do not work around that; an operator can review it.", refusals.join("; "))
            }),
            story: story.map(|story| story.to_string()),
        };
        (turn, reply)
    }
}

struct Arrival<'a> {
    serial: u64,
    id: &'a str,
    tool: &'a str,
    arguments: &'a Value,
    content: &'a Value,
    is_error: bool,
}

impl Arrival<'_> {
    fn entry(&self, inspection: &Inspection, withheld: bool) -> ResultEntry {
        let mut findings: Vec<_> = inspection.findings.iter().map(|it| it.rule.clone()).collect();
        findings.sort_unstable();
        findings.dedup();
        let reflected =
            inspection.findings.iter().filter(|finding| finding.reflected).take(MOST_QUOTES);
        ResultEntry {
            tool: self.tool.to_owned(),
            is_error: self.is_error,
            bytes: excerpt::size(self.content),
            content: None,
            quotes: reflected
                .filter_map(|finding| Quote::of_finding(self.content, finding))
                .collect(),
            reflection: inspection.verdict.as_str().to_owned(),
            withheld,
            findings,
        }
    }
}
