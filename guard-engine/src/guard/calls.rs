//! One agent's calls: one record for each, whichever channels reported it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anyhow::{Result, ensure};
use hashbrown::HashMap;
use jiff::{SignedDuration, Timestamp};

use super::story_draft::StoryDraft;
use crate::effect_log::EffectLog;
use crate::effects::{Argument, Effect, EffectRule};
use crate::excerpt;
use crate::history::CallRecord;
use crate::ids::{CallId, CallNumber, ConnectionId, HolderId, SessionId, StoryId, TreeId};
use crate::json::Json;
use crate::judgement::Deviation;
use crate::protocol::{CallReply, Channel, ResultReply};
use crate::provenance::SentCall;
use crate::story::Entry;
use crate::trial::RunningTrial;

/// The most different tools that the kernel can hold calls of on one holder.
pub const MAX_OPEN_TOOLS: usize = 10;
const MAX_OPEN_ON_HOLDER: usize = 256;
const MAX_OPEN: usize = 2048;
/// For the open calls, and again for the closed ones.
const MAX_BYTES: usize = 64 << 20;
const CALL_BYTES: usize = 768;
/// So many closed calls are known by their ids.
const KEPT_CLOSED: usize = 8192;
/// So many keep their evidence in memory, for so long. A later effect of one has it read back from the store.
const KEPT_EVIDENCE: usize = 256;
pub const KEPT_FOR: SignedDuration = SignedDuration::from_secs(60);

pub struct Call {
    pub number: CallNumber,
    pub session: SessionId,
    pub tree: TreeId,
    pub tool: String,
    /// Each id that it is known by, with the channel that last used it. The first is the one that stories show.
    pub ids: Vec<(CallId, Channel)>,
    /// The digest of its arguments, and what it was answered. Absent for a call that this daemon did not judge.
    pub judged: Option<(ValueDigest, CallReply)>,
    /// Present until its result arrives.
    pub sent: Option<SentCall>,
    pub state: CallState,
    /// Absent for a recorded call, and for one that closed long ago.
    pub evidence: Option<Box<Evidence>>,
}

pub enum CallState {
    Open(Box<OpenCall>),
    Blocked,
    /// Cancelled, timed out or cut off by a restart. A result may still come.
    Unanswered,
    Answered(Box<CallResult>),
}

pub struct OpenCall {
    pub since: Timestamp,
    pub arguments: Json,
    pub bytes: usize,
    pub grants: Vec<EffectRule>,
    /// Learned at the close, if no event was lost by then.
    pub unlearned: Vec<SeenEffect>,
    /// One for each channel that has reported the call.
    pub reports: Vec<Report>,
    pub runs_git: bool,
    pub is_trial: bool,
    /// Present until the user has said yes.
    pub question: Option<Box<Question>>,
}

#[derive(Clone)]
pub struct SeenEffect {
    pub effect: Effect,
    /// Why learning holds it back.
    pub doubt: Option<String>,
}

pub struct Question {
    /// Of the channel that asks.
    pub report: Report,
    /// What a yes allows.
    pub denied: Vec<Deviation>,
    pub effects: Vec<EffectRule>,
    /// The runtime has started the call's command.
    pub has_started: bool,
}

#[derive(Clone, Copy)]
pub struct Report {
    pub channel: Channel,
    pub connection: ConnectionId,
    /// Absent for a recorded call.
    pub holder: Option<HolderId>,
    pub is_subagents: bool,
}

pub struct CallResult {
    pub time: Timestamp,
    pub turn: u32,
    pub channel: Channel,
    pub is_error: bool,
    /// Kept only for the gateway, which sends a result again.
    pub content: Option<ValueDigest>,
    pub reply: ResultReply,
}

/// What a story of the call would show, and what its effects teach.
pub struct Evidence {
    pub record: CallRecord,
    pub deviations: Vec<Deviation>,
    /// The first words of its shell command.
    pub command: Option<String>,
    pub whole_arguments: Vec<Argument>,
    pub log: EffectLog,
    pub draft: StoryDraft,
    /// The effects that failed, in words for the model.
    pub refusals: Vec<String>,
    /// The story of the first of them that can be approved.
    pub approvable_in: Option<StoryId>,
    /// What tells a repeat of the call, if that could become a question.
    pub repeat_key: Option<String>,
    /// It has been counted towards the deviation rate.
    pub deviated: bool,
    /// The results of its turn, for a call that was read back from the store.
    pub stored_results: Vec<Entry>,
    /// Absent for such a call.
    pub arguments: Option<ValueDigest>,
    /// An outsider's text supplied one of its values, or named something that it touched.
    pub is_led: bool,
    /// The hosts and paths that its session was searched for, and whether only an outsider had named each.
    pub searched: HashMap<String, Option<bool>>,
    pub trial: Option<RunningTrial>,
    pub last_used: Timestamp,
}

impl Evidence {
    pub fn new(record: CallRecord, now: Timestamp) -> Box<Self> {
        Box::new(Self {
            record,
            deviations: Vec::new(),
            command: None,
            whole_arguments: Vec::new(),
            log: EffectLog::default(),
            draft: StoryDraft::default(),
            refusals: Vec::new(),
            approvable_in: None,
            repeat_key: None,
            deviated: false,
            stored_results: Vec::new(),
            arguments: None,
            is_led: false,
            searched: HashMap::new(),
            trial: None,
            last_used: now,
        })
    }

    /// About how much memory it holds, without its effects.
    pub fn bytes(&self) -> usize {
        let whole = self.whole_arguments.iter().map(|it| 96 + it.name.len() + it.value.len());
        let command = self.command.as_ref().map_or(0, String::len);
        whole.sum::<usize>()
            + command
            + 2048 * (1 + self.deviations.len())
            + excerpt::memory(&self.record.entry.arguments)
    }
}

pub type ValueDigest = [u8; 32];

/// Clients spell "no arguments" as null or as an empty object, so those two have one digest.
pub fn digest(value: &Json) -> ValueDigest {
    let root = value.root();
    if root.is_null() || (root.is_object() && root.count() == 1) {
        return ValueDigest::default();
    }
    let mut digest = value.digest();
    // A string's digest is that of its own bytes, which may spell another value.
    digest[0] ^= u8::from(root.is_string());
    digest
}

impl Call {
    /// A call that was missed, or that an earlier daemon judged.
    pub fn unjudged(number: CallNumber, session: SessionId, tool: String) -> Self {
        let (tree, ids, state) = (TreeId::default(), Vec::new(), CallState::Unanswered);
        Self { number, session, tree, tool, ids, judged: None, sent: None, state, evidence: None }
    }

    pub fn open(&self) -> Option<&OpenCall> {
        if let CallState::Open(open) = &self.state { Some(open) } else { None }
    }

    pub fn question(&self) -> Option<&Question> {
        self.open()?.question.as_deref()
    }

    pub fn result(&self) -> Option<&CallResult> {
        if let CallState::Answered(result) = &self.state { Some(result) } else { None }
    }

    /// Its reports, while it is open.
    pub fn reports(&self) -> &[Report] {
        self.open().map_or(&[], |open| &open.reports)
    }

    /// About how much memory a closed call holds, without its evidence.
    fn bytes(&self) -> usize {
        let content = self.result().and_then(|result| result.reply.content.as_ref());
        let names = self.tool.len() + self.ids.iter().map(|(id, _)| id.len()).sum::<usize>();
        CALL_BYTES
            + names
            + self.sent.as_ref().map_or(0, SentCall::bytes)
            + content.map_or(0, Json::bytes)
    }
}

#[derive(Default)]
pub struct CallTable {
    calls: BTreeMap<CallNumber, Box<Call>>,
    by_id: HashMap<(SessionId, CallId), CallNumber>,
    open: BTreeSet<CallNumber>,
    /// Oldest first, with the bytes of each.
    closed: VecDeque<(CallNumber, usize)>,
    closed_bytes: usize,
    closed_with_evidence: BTreeSet<CallNumber>,
}

impl CallTable {
    pub fn get(&self, number: CallNumber) -> Option<&Call> {
        self.calls.get(&number).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, number: CallNumber) -> Option<&mut Call> {
        self.calls.get_mut(&number).map(Box::as_mut)
    }

    pub fn evidence(&mut self, number: CallNumber) -> Option<&mut Evidence> {
        self.calls.get_mut(&number)?.evidence.as_deref_mut()
    }

    pub fn by_id(&self, session: &SessionId, id: &CallId) -> Option<&Call> {
        self.get(*self.by_id.get(&(session.clone(), id.clone()))?)
    }

    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Call> {
        self.calls.values().map(Box::as_ref)
    }

    /// Oldest first.
    pub fn open(&self) -> impl Iterator<Item = &Call> {
        self.open.iter().filter_map(|&number| self.get(number))
    }

    pub fn open_on(&self, holder: HolderId) -> impl Iterator<Item = &Call> {
        self.open().filter(move |call| call.reports().iter().any(|it| it.holder == Some(holder)))
    }

    /// The calls whose evidence is in memory: the open ones, and then the closed ones.
    pub fn recent(&self) -> impl DoubleEndedIterator<Item = &Call> {
        self.open.iter().chain(&self.closed_with_evidence).filter_map(|&it| self.get(it))
    }

    pub fn open_bytes(&self) -> usize {
        self.open().filter_map(Call::open).map(|open| open.bytes).sum()
    }

    pub fn closed_bytes(&self) -> usize {
        let evidence =
            self.closed_with_evidence.iter().filter_map(|&it| self.get(it)?.evidence.as_ref());
        self.closed_bytes + evidence.map(|it| it.bytes()).sum::<usize>()
    }

    /// Whether one more call fits. `share` is what the host can spare, if that is little.
    pub fn check_room(
        &self,
        holder: Option<HolderId>,
        tool: &str,
        bytes: usize,
        share: Option<usize>,
    ) -> Result<()> {
        let fix = "fix: send the results of the open calls, or cancel them";
        let beside = Vec::from_iter(holder.into_iter().flat_map(|holder| self.open_on(holder)));
        ensure!(
            beside.len() < MAX_OPEN_ON_HOLDER,
            "{MAX_OPEN_ON_HOLDER} calls are open in this process\n  {fix}"
        );
        ensure!(
            BTreeSet::from_iter(beside.iter().map(|it| &*it.tool).chain([tool])).len()
                <= MAX_OPEN_TOOLS,
            "calls of {MAX_OPEN_TOOLS} different tools are open in this process\n  {fix}"
        );
        // Alone, a call may be as large as a line can make it.
        let fits = match share {
            None => self.open.is_empty() || self.open_bytes() + bytes <= MAX_BYTES,
            Some(share) => self.open_bytes() + bytes <= share.min(MAX_BYTES),
        };
        ensure!(self.open.len() < MAX_OPEN && fits, "this agent has too many open calls\n  {fix}");
        Ok(())
    }

    pub fn insert(&mut self, call: Call) {
        let number = call.number;
        if call.open().is_some() {
            self.open.insert(number);
        } else {
            self.closed.push_back((number, call.bytes()));
            self.closed_bytes += call.bytes();
        }
        self.calls.insert(number, Box::new(call));
    }

    pub fn add_id(&mut self, number: CallNumber, id: CallId, channel: Channel) {
        let Some(call) = self.calls.get_mut(&number) else { return };
        match call.ids.iter_mut().find(|(known, _)| *known == id) {
            Some(known) => known.1 = channel,
            None => call.ids.push((id.clone(), channel)),
        }
        self.by_id.insert((call.session.clone(), id), number);
    }

    pub fn add_evidence(&mut self, number: CallNumber, evidence: Box<Evidence>) {
        let Some(call) = self.calls.get_mut(&number) else { return };
        call.evidence.get_or_insert(evidence);
        if call.open().is_none() {
            self.closed_with_evidence.insert(number);
        }
    }

    /// Gives a call one of the closed states. Returns what it held, if it was open.
    pub fn close(
        &mut self,
        number: CallNumber,
        state: CallState,
        now: Timestamp,
    ) -> Option<OpenCall> {
        let call = self.calls.get_mut(&number)?;
        let before = std::mem::replace(&mut call.state, state);
        if let Some(evidence) = &mut call.evidence {
            evidence.last_used = now;
            self.closed_with_evidence.insert(number);
        }
        if self.open.remove(&number) {
            self.closed.push_back((number, 0));
        }
        if let Some((_, counted)) = self.closed.iter_mut().rfind(|it| it.0 == number) {
            self.closed_bytes = self.closed_bytes + call.bytes() - *counted;
            *counted = call.bytes();
        }
        if let CallState::Open(open) = before { Some(*open) } else { None }
    }

    /// Their effects must have been handed to the store.
    pub fn drop_old(&mut self, now: Timestamp) {
        let mut surplus = 0..self.closed_with_evidence.len().saturating_sub(KEPT_EVIDENCE);
        self.closed_with_evidence.retain(|number| {
            let Some(call) = self.calls.get_mut(number) else { return false };
            let is_surplus = surplus.next().is_some();
            call.evidence.take_if(|it| is_surplus || it.last_used <= now - KEPT_FOR).is_none()
        });
        while (self.closed.len() > KEPT_CLOSED || self.closed_bytes > MAX_BYTES)
            && let Some((number, bytes)) = self.closed.pop_front()
        {
            self.remove(number, bytes);
        }
    }

    /// Forgets the oldest closed calls. Their effects must have been handed to the store.
    pub fn drop_closed_past(&mut self, most_bytes: usize) {
        let mut held = self.closed_bytes();
        while held > most_bytes
            && let Some((number, bytes)) = self.closed.pop_front()
        {
            let evidence = self.evidence(number).map_or(0, |it| it.bytes());
            held = held.saturating_sub(bytes + evidence);
            self.remove(number, bytes);
        }
    }

    /// Forgets the closed calls of sessions that have left memory. Their effects must have been handed to the store.
    pub fn drop_closed(&mut self, is_gone: impl Fn(&SessionId) -> bool) {
        for (number, bytes) in std::mem::take(&mut self.closed) {
            if self.get(number).is_none_or(|it| it.evidence.is_none() && is_gone(&it.session)) {
                self.remove(number, bytes);
            } else {
                self.closed.push_back((number, bytes));
            }
        }
    }

    fn remove(&mut self, number: CallNumber, bytes: usize) {
        self.closed_bytes -= bytes;
        self.closed_with_evidence.remove(&number);
        self.forget_ids(number);
        self.calls.remove(&number);
    }

    pub fn forget_ids(&mut self, number: CallNumber) {
        let Some(call) = self.calls.get_mut(&number) else { return };
        for key in call.ids.drain(..).map(|(id, _)| (call.session.clone(), id)) {
            if self.by_id.get(&key) == Some(&number) {
                self.by_id.remove(&key);
            }
        }
    }
}
