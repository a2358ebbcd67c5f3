//! What one session has read and done, across all its tool servers, as far as a verdict depends on it.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::baseline::{Baseline, Standing};
use crate::budget::Budget;
use crate::capability::Capability;
use crate::ids::CallId;
use crate::json::Json;
use crate::judgement::ValueRole;
use crate::names;
use crate::observation::{Observation, START};
use crate::own_files::{self, FileUse, OwnFiles};
use crate::provenance::{MaskedTexts, SeenIn, SentCall, Texts, UnsavedText};
use crate::text_age::TextAge;
use crate::tracing::{TracedCall, Tracer, Tracing};
use crate::values::names_file_that_runs;

/// A shorter argument is in most prompts by chance.
const SHORTEST_NAME: usize = 3;
const LONGEST_REQUEST: usize = 4 << 10;
/// A call with more arguments is no lookup.
const MOST_LOOKED_UP: usize = 64;

/// How far a session has come. It holds no text, so it is stored as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The tool of the latest call that ran.
    pub previous: Option<String>,
    /// A result, or a prompt that a model wrote, has entered the session.
    pub exposed: bool,
    pub(crate) text_age: TextAge,
    /// A channel saw it begin.
    pub(crate) was_started: bool,
    prompted: bool,
    /// Free text has chosen an argument of a call since the user's last prompt.
    is_steered: bool,
    finished_turns: u32,
    turn_has_calls: bool,
}

impl Progress {
    pub(crate) fn has_begun(&self) -> bool {
        self.finished_turns > 0
    }

    /// A session that is first heard of in its middle may have read anything.
    pub(crate) fn join_unless_known(&mut self) {
        self.exposed |= !(self.was_started || self.prompted || self.turn_has_calls);
    }
}

#[derive(Default)]
pub struct SessionMemory {
    pub progress: Progress,
    texts: Texts,
    files: OwnFiles,
    /// What the session read before it was loaded from the store.
    earlier: Option<MaskedTexts>,
    /// The start of the latest prompt that the user wrote, in lower case.
    request: Option<String>,
    request_mentions_links: bool,
}

impl SessionMemory {
    /// Unlike the default, it collects new texts for [`take_unsaved`](Self::take_unsaved).
    pub fn stored(progress: Progress, earlier: Option<MaskedTexts>) -> Self {
        Self { progress, earlier, texts: Texts::collecting(), ..Self::default() }
    }

    /// A subagent's prompt is never trusted. Whether the others are is the baseline's setting.
    pub fn prompt(&mut self, baseline: &Baseline, text: &str, subagent: bool) {
        self.start_turn();
        self.progress.prompted = true;
        self.progress.exposed |= subagent;
        if !subagent {
            self.progress.is_steered = false;
            self.request = Some(text[..text.floor_char_boundary(LONGEST_REQUEST)].to_lowercase());
            self.request_mentions_links =
                self.request.as_deref().is_some_and(names::mentions_links);
        }
        self.texts.add_prompt(baseline, text, subagent);
    }

    /// Enters a call, which may be done again. Also returns what its [`result`](Self::result) needs to know of it.
    pub fn call(
        &mut self,
        baseline: &Baseline,
        (id, tool, arguments): (&CallId, &str, &Json),
        (tracing, offered): (Tracing, Option<Capability>),
        budget: &Budget,
    ) -> (Observation, SentCall) {
        self.progress.turn_has_calls = true;
        let Self { progress, texts, earlier, files, .. } = &*self;
        let first = Vec::from_iter(arguments.root().scalars().take(MOST_LOOKED_UP + 1));
        let request = match (&self.request, earlier) {
            (None, Some(earlier)) => Cow::Owned(earlier.request(tool, &first)),
            (request, _) => Cow::Borrowed(request.as_deref().unwrap_or_default()),
        };
        let (earlier, lacks_text) = (earlier.as_ref(), progress.text_age.lacks_text());
        let links_wanted = match self.request {
            Some(_) => self.request_mentions_links,
            None => names::mentions_links(&request),
        };
        let guess = Capability::of_call(tool, arguments.root(), offered);
        let (capability, is_steered) = (baseline.capability(tool, guess), progress.is_steered);
        let tracer = Tracer {
            file: capability.and_then(|_| own_files::path_in(tool, arguments.root())),
            files,
            texts,
            earlier,
            lacks_text,
            baseline,
            tool,
            capability,
            request: &request,
            links_wanted,
            is_steered,
            tracing,
            budget,
        };
        let TracedCall { values, is_partial, query } = tracer.trace(arguments);

        let mut sent = SentCall::new(id, tool);
        sent.query = query;
        sent.changes = capability.is_some_and(|it| it >= Capability::Edit && it != Capability::Run);
        sent.file = capability.and_then(|it| FileUse::of(tool, it, arguments.root()));
        sent.returns_text = capability == Some(Capability::Run)
            || sent.file.as_ref().is_some_and(|it| it.path().contains(['/', '.']));
        sent.reads_file_that_runs = capability.is_some() && names_file_that_runs(arguments.root());
        sent.add_echoes(arguments.root().scalars());
        sent.is_lookup = (1..=MOST_LOOKED_UP).contains(&first.len())
            && first.iter().all(|text| {
                (SHORTEST_NAME..=request.len()).contains(&text.len())
                    && request.contains(&text.to_lowercase())
            });
        let is_new = !baseline.knows_tool(tool);
        // A client that takes any tool has read its project's instructions, which no channel shows.
        let exposed = progress.exposed
            || baseline.takes_any_tool()
            || (progress.prompted && !baseline.trusts_prompts());
        let has_link =
            values.iter().any(|it| matches!(it.role, ValueRole::Fetch | ValueRole::Link));
        let order = (exposed && is_new).then(|| tracer.order()).flatten();
        let mention =
            || (exposed && is_new).then(|| texts.mention_of(tool, baseline, budget)).flatten();
        let observation = Observation {
            tool: tool.to_owned(),
            previous: progress.previous.clone().unwrap_or_else(|| START.to_owned()),
            turn: self.turn(),
            capability: guess,
            exposed,
            links_wanted: has_link && links_wanted,
            tool_wanted: (is_new || tracing == Tracing::AllValues)
                && names::requests(&request, tool),
            listed_by: (is_new && capability.is_some() && tracing == Tracing::AllValues)
                .then(|| tracer.listed_by())
                .flatten(),
            is_ordered: order.is_some(),
            mention: order.flatten().or_else(mention),
            values,
            is_partial,
        };
        (observation, sent)
    }

    /// Whether untrusted text names this, and neither the user nor a trusted field does. `None` if that cannot be told.
    /// What the tool `ignored` has returned does not count.
    pub fn is_outsiders(
        &self,
        baseline: &Baseline,
        (name, ignored): (&str, Option<&str>),
        budget: &Budget,
    ) -> Option<bool> {
        let Self { progress, texts, earlier, files, .. } = self;
        let (earlier, lacks_text) = (earlier.as_ref(), progress.text_age.lacks_text());
        let (file, capability, request, tool, links_wanted, is_steered) = Default::default();
        let tracing = Tracing::AllValues;
        let tracer = Tracer {
            texts,
            earlier,
            lacks_text,
            baseline,
            tool,
            capability,
            request,
            file,
            files,
            links_wanted,
            is_steered,
            tracing,
            budget,
        };
        let mut values = tracer.trace(&serde_json::json!({"value": name}).into()).values;
        let is_ignored =
            |place: &SeenIn| matches!(place, SeenIn::Result(it) if Some(&*it.tool) == ignored);
        values.iter_mut().for_each(|value| value.sightings.retain(|it| !is_ignored(&it.place)));
        let standings =
            Vec::from_iter(values.iter().filter_map(|it| Some(baseline.best(tool, it)?.0)));
        if standings.contains(&Standing::Trusted) {
            return Some(false);
        }
        Some(standings.iter().any(|it| it.is_text()))
            .filter(|&is_found| is_found || !(lacks_text || budget.is_spent()))
    }

    /// Says whether all of it can be searched. No value that the call sent, or that is among its echoes, gains trust.
    pub fn result(
        &mut self,
        baseline: &Baseline,
        call: SentCall,
        content: &Json,
        budget: &Budget,
    ) -> bool {
        self.start_turn();
        self.progress.exposed = true;
        call.file.clone().into_iter().for_each(|file| self.files.add(file));
        self.progress.is_steered |= call.query.is_some();
        self.texts.add_result(baseline, call, content.root(), budget).is_ok()
    }

    /// The texts that were read since the last time.
    pub fn take_unsaved(&mut self, baseline: &Baseline) -> Vec<UnsavedText> {
        self.texts.take_unsaved(baseline)
    }

    /// What was forgotten before the last such call no longer counts.
    pub fn start_day(&mut self) {
        self.texts.start_day();
        self.earlier.iter_mut().for_each(MaskedTexts::start_day);
    }

    /// Counts from 1.
    pub fn turn(&self) -> u32 {
        self.progress.finished_turns.saturating_add(1)
    }

    /// About how much memory the session holds.
    pub fn bytes(&self) -> usize {
        let request = self.request.as_ref().map_or(0, String::len);
        self.texts.bytes()
            + self.files.bytes()
            + request
            + self.earlier.as_ref().map_or(0, MaskedTexts::bytes)
    }

    fn start_turn(&mut self) {
        if std::mem::take(&mut self.progress.turn_has_calls) {
            self.progress.finished_turns = self.turn();
        }
    }
}
