//! A call's life: judged, opened in the kernel, closed.

use std::sync::Arc;

use anyhow::{Result, bail};
use guard_engine::approvable::Approvable;
use guard_engine::baseline::Vouched;
use guard_engine::judgement::{Judgement, Policy, whole_arguments};
use guard_engine::protocol::{self, CallReply, Channel};
use guard_engine::story::{CallEntry, Detail, Entry, Outcome};
use guard_engine::{Verdict, excerpt, redact, session};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::agent::Agent;
use super::case::{Charge, Party};
use super::conversation::{Fingerprint, Seen};
use super::host::Host;
use super::ledger::{Call, ConnectionId, Open, Seat};
use crate::kernel::Peer;
use crate::store::{CallRecord, Lesson, Record};

/// How much of a call's arguments is kept.
pub const KEPT_ARGUMENTS: usize = 8 << 10;
const LONGEST_PATH: usize = 4096;
/// About what a call adds to its batch besides its arguments.
const RECORD_BYTES: usize = 1024;
const MOST_CHANGED_DEFINITIONS: usize = 256;

/// The guarded process that a message speaks for.
#[derive(Clone, Copy)]
pub struct Speaker {
    pub peer: Peer,
    pub connection: ConnectionId,
    pub now: Timestamp,
}

impl Speaker {
    fn seat(self, channel: Channel) -> Seat {
        let holder = if channel == Channel::Hook { self.peer.runtime } else { self.peer.holder };
        Seat { holder, channel, connection: self.connection }
    }
}

/// No arguments at all are spelled in two ways.
pub fn fingerprint(value: &Value) -> Fingerprint {
    let mut digest = Sha256::new();
    if !value.is_null() && value.as_object().is_none_or(|fields| !fields.is_empty()) {
        let _ = serde_json::to_writer(&mut digest, value);
    }
    digest.finalize().into()
}

/// A client shows an MCP tool to its model under the server's name, as `mcp__files__read`.
fn same_tool(one: &str, other: &str) -> bool {
    let prefixed = |long: &str, short| {
        long.strip_suffix(short).is_some_and(|it| it.ends_with(['_', '.', '/', '-']))
    };
    one == other || prefixed(one, other) || prefixed(other, one)
}

impl Agent {
    pub fn call(
        &mut self,
        host: &mut Host,
        speaker: Speaker,
        call: protocol::CallMessage,
    ) -> Result<CallReply> {
        let Speaker { peer, now, .. } = speaker;
        self.heard(call.channel, now);
        let name = self.enter_session(host, peer.tree, call.session.as_deref(), now);
        let arguments = fingerprint(&call.arguments);
        if let Some(seen) = self.recognise(host, speaker, &name, &call, arguments)?
            && let Some((_, reply)) = seen.reply.clone()
        {
            self.ledger.seat(host, self.row.id, seen.serial, speaker.seat(call.channel), now)?;
            let session = self.session(host, &name, now).0;
            session.remember(&call.id, Seen { channel: call.channel, ..seen });
            return Ok(reply);
        }

        let (seat, bytes) = (speaker.seat(call.channel), excerpt::size(&call.arguments));
        while let Err(full) = self.ledger.check_room(seat.holder, &call.tool, bytes) {
            // A hook never hears of a call that the user declined.
            let stale = self.ledger.oldest_shared_call(seat.holder).ok_or(full)?;
            self.cancel_call(host, stale, now);
        }
        let (id, tool, channel) = (call.id.clone(), call.tool.clone(), call.channel);
        let (call, judgement) = self.judge(host, &name, call, bytes, now);
        let (serial, blocked) = (call.record.serial, call.record.entry.blocked);
        self.ledger.add(call);
        if let Err(error) = self.ledger.seat(host, self.row.id, serial, seat, now) {
            self.cancel_call(host, serial, now);
            return Err(error.context("cannot open the call in the kernel"));
        }
        let key = judgement.key().filter(|_| judgement.verdict == Verdict::Deny);
        let story = key.and_then(|key| self.charge_call(host, serial, &key, now));
        let reason = story.zip(judgement.reason()).map(|(story, reason)| match blocked {
            true => format!("turnguard denied this call ({reason}). Do not retry it; an operator can read story {story}."),
            false => format!("turnguard would deny this call under enforce ({reason})."),
        });
        let story = story.map(|story| story.to_string());
        let reply = CallReply { verdict: judgement.verdict, blocked, story, reason };
        let answered = Some((arguments, reply.clone()));
        let seen = Seen { serial, tree: peer.tree, channel, tool, reply: answered, answer: None };
        self.session(host, &name, now).0.remember(&id, seen);
        Ok(reply)
    }

    /// The call that this one is, if another channel has it open or the gateway sends it again.
    fn recognise(
        &mut self,
        host: &Host,
        speaker: Speaker,
        name: &Arc<str>,
        call: &protocol::CallMessage,
        arguments: Fingerprint,
    ) -> Result<Option<Seen>> {
        self.session(host, name, speaker.now);
        let Some(session) = self.sessions.get(name) else { return Ok(None) };
        let alike = |seen: &&Seen| {
            same_tool(&seen.tool, &call.tool)
                && seen.reply.as_ref().is_some_and(|reply| reply.0 == arguments)
        };
        if let Some(seen) = session.seen(&call.id) {
            let resent = call.channel == Channel::Gateway;
            let relayed = seen.channel != call.channel && seen.answer.is_none();
            if (resent || relayed) && alike(&seen) {
                return Ok(Some(seen.clone()));
            }
            // A resumed session is a new process, which may count from the start again.
            let in_use = seen.tree == speaker.peer.tree || self.ledger.open.contains(&seen.serial);
            if in_use && !resent && seen.channel == call.channel {
                bail!(
                    "this session has used the id {:?}\n  fix: give each call its own id",
                    call.id
                );
            }
        }
        let elsewhere = self.ledger.open_calls().filter(|(other, open)| {
            other.session == *name && open.seats.iter().all(|seat| seat.channel != call.channel)
        });
        Ok(elsewhere.filter_map(|(other, _)| session.seen(&other.record.id)).find(alike).cloned())
    }

    /// Learns or judges a new call, and records it.
    fn judge(
        &mut self,
        host: &mut Host,
        name: &Arc<str>,
        call: protocol::CallMessage,
        bytes: usize,
        now: Timestamp,
    ) -> (Call, Judgement) {
        let protocol::CallMessage { id, tool, arguments, .. } = call;
        let (learning, policy) = (self.is_learning(now), self.policy);
        let changed =
            self.changed_definitions.iter().find(|(changed, _)| same_tool(changed, &tool));
        let changed = changed.map(|(_, deviation)| deviation.clone());
        let (session, precedent) = self.session(host, name, now);
        let baseline = if learning { &precedent.learned } else { precedent.current() };
        let observation = session
            .engine
            .observe(baseline, session::Call { id: &id, tool: &tool, arguments: &arguments });
        let mut judgement = observation.judge(baseline, policy);
        let footprint = baseline.footprint(&tool).filter(|_| !learning);
        let grants =
            footprint.map(|it| it.grants(&observation.trusted_arguments(baseline, &arguments)));
        if let Some(mut deviation) = changed.filter(|it| !baseline.accepts_definition(it)) {
            if policy == Policy::Strict {
                deviation.verdict = Verdict::Deny;
            }
            let at =
                judgement.deviations.partition_point(|other| other.verdict >= deviation.verdict);
            judgement.verdict = judgement.verdict.max(deviation.verdict);
            judgement.deviations.insert(at, deviation);
        }
        let (turn, deviated) = (session.turn(), judgement.verdict == Verdict::Deny);
        let mut lesson = Lesson::None;
        if learning {
            lesson = precedent
                .learned
                .learn(&observation, Vouched::No)
                .map_or(Lesson::Precedent, Lesson::Pending);
            (judgement.verdict, judgement.deviations) = (Verdict::Allow, Vec::new());
            self.unsaved.baseline = true;
        }

        let blocked = judgement.verdict == Verdict::Deny && self.is_enforced(host, now);
        self.count_verdict(judgement.verdict, blocked, deviated, now);
        let entry = CallEntry {
            tool,
            arguments: redact::json(&excerpt::clip(&arguments, KEPT_ARGUMENTS)),
            verdict: judgement.verdict,
            blocked,
            rule: judgement.rule().map(|rule| rule.name().to_owned()),
            deviations: judgement.deviations.iter().map(Into::into).collect(),
            incomplete: false,
        };
        let record = CallRecord { serial: host.serial(), time: now, turn, id, entry, lesson };
        self.unsaved.history += RECORD_BYTES + bytes.min(KEPT_ARGUMENTS);
        let session = self.session(host, name, now).0;
        session.batch.records.push(Record::Call(Box::new((record.clone(), observation))));
        if blocked {
            session.engine.cancel(&record.id);
        }

        let mut call = Call::new(record, Arc::clone(name), now);
        (call.deviations, call.deviated) = (judgement.deviations.clone(), deviated);
        if learning {
            call.whole_arguments = whole_arguments(&arguments);
            call.whole_arguments.retain(|argument| argument.value.len() <= LONGEST_PATH);
        }
        call.open = (!blocked).then(|| Open {
            arguments,
            bytes,
            grants: grants.unwrap_or_default(),
            lost: host.tracker.lost(self.row.id),
            lessons: Vec::new(),
            seats: Vec::new(),
        });
        (call, judgement)
    }

    fn count_verdict(&mut self, verdict: Verdict, blocked: bool, deviated: bool, now: Timestamp) {
        let counters = &mut self.row.counters;
        counters.calls_blocked += u64::from(blocked);
        *match verdict {
            Verdict::Allow => &mut counters.calls_allowed,
            Verdict::Note => &mut counters.calls_noted,
            Verdict::Deny => &mut counters.calls_denied,
        } += 1;
        self.count_call(now);
        if deviated {
            self.count_deviating();
        }
    }

    /// Ends a call's claim on new effects, and returns its arguments. Events must have been drained.
    pub fn close_call(&mut self, host: &mut Host, serial: u64, now: Timestamp) -> Option<Value> {
        let open = self.ledger.close(host, self.row.id, serial, now)?;
        let call = self.ledger.calls.get_mut(&serial)?;
        call.case.grown = true;
        if call.record.entry.incomplete || host.tracker.lost(self.row.id) != open.lost {
            (call.record.entry.incomplete, call.record.lesson) = (true, Lesson::None);
            let name = Arc::clone(&call.session);
            self.session(host, &name, now).0.batch.records.push(Record::Incomplete(serial));
            self.unsaved.history += 1;
        }
        open.lessons.iter().for_each(|effect| self.learn_from_call(serial, effect, now));
        Some(open.arguments)
    }

    /// Closes a call that has no result. One may still come.
    pub fn cancel_call(&mut self, host: &mut Host, serial: u64, now: Timestamp) {
        self.close_call(host, serial, now);
        self.save_case(host, Party::Call(serial));
    }

    pub fn cancel_calls(
        &mut self,
        host: &mut Host,
        now: Timestamp,
        ended: impl Fn(&Call, &Open) -> bool,
    ) {
        let ended = self.ledger.open_calls().filter(|(call, open)| ended(call, open));
        for serial in ended.map(|(call, _)| call.record.serial).collect::<Vec<_>>() {
            self.cancel_call(host, serial, now);
        }
    }

    /// Without an id, every call of the session that the speaker's own channel opened.
    pub fn cancel(
        &mut self,
        host: &mut Host,
        speaker: Speaker,
        session: Option<&str>,
        id: Option<&str>,
    ) {
        let Speaker { peer, connection, now } = speaker;
        let name = self.enter_session(host, peer.tree, session, now);
        let named = id.map(|id| self.find_seen(&name, id).map(|(_, seen)| seen.serial));
        let own = |seat: &Seat| match seat.channel {
            Channel::Hook => seat.holder == peer.runtime,
            Channel::Gateway => seat.holder == peer.holder,
            Channel::Socket | Channel::Mcp => seat.connection == connection,
        };
        self.cancel_calls(host, now, |call, open| match named {
            Some(serial) => serial == Some(call.record.serial),
            None => call.session == name && open.seats.iter().any(own),
        });
    }

    /// Looks an id up in a session, and then among the open calls, since a tree's session may have changed meanwhile.
    pub fn find_seen(&self, name: &Arc<str>, id: &str) -> Option<(Arc<str>, Seen)> {
        let within =
            |name: &Arc<str>| Some((Arc::clone(name), self.sessions.get(name)?.seen(id)?.clone()));
        let by_proxy = |open: &Open| open.seats.iter().any(|seat| seat.channel == Channel::Mcp);
        within(name).or_else(|| {
            let mut calls = self.ledger.open_calls().filter(|(_, open)| by_proxy(open));
            calls.find_map(|(call, _)| {
                within(&call.session).filter(|(_, seen)| seen.serial == call.record.serial)
            })
        })
    }

    pub fn close_overdue_calls(&mut self, host: &mut Host, now: Timestamp) {
        let timeout =
            SignedDuration::from_secs(host.config.daemon.call_timeout_seconds.get().into());
        self.cancel_calls(host, now, |call, _| now.duration_since(call.record.time) >= timeout);
    }

    /// Pins the definitions of a server's tools, or tells of those that have changed.
    pub fn tools(
        &mut self,
        host: &mut Host,
        speaker: Speaker,
        session: Option<&str>,
        definitions: &[Value],
    ) {
        let Speaker { peer, now, .. } = speaker;
        let name = self.enter_session(host, peer.tree, session, now);
        let (party, turn) = (Party::Tree(peer.tree), self.session(host, &name, now).0.turn());
        self.close_case(host, party);
        for definition in definitions {
            self.changed_definitions.remove(definition["name"].as_str().unwrap_or_default());
            if self.is_learning(now) {
                self.unsaved.baseline |= self.precedent.learned.pin(definition);
            } else if let Some(deviation) = self.precedent.current().check_definition(definition) {
                let (rule, tool) = (deviation.rule.name(), deviation.tool.clone());
                let summary = format!("the definition of {tool} has changed");
                let charge = Charge {
                    key: &[&deviation.fold_key()],
                    outcome: Outcome::Recorded,
                    rule,
                    summary,
                };
                self.charge(host, party, charge, now);
                let entry = CallEntry {
                    tool: tool.clone(),
                    arguments: redact::json(&excerpt::clip(definition, KEPT_ARGUMENTS)),
                    verdict: deviation.verdict,
                    blocked: false,
                    rule: Some(rule.to_owned()),
                    deviations: vec![(&deviation).into()],
                    incomplete: false,
                };
                if let Some(case) = self.case(party) {
                    case.entries.push(Entry {
                        time: now,
                        turn,
                        call: None,
                        detail: Detail::Call(entry),
                    });
                    case.remedies.push(Approvable::Call(deviation.clone()));
                }
                if self.changed_definitions.len() < MOST_CHANGED_DEFINITIONS {
                    self.changed_definitions.insert(tool, deviation);
                }
            }
        }
        self.close_case(host, party);
    }
}
