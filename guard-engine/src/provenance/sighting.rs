//! What one occurrence of a value says: how well it fits, and the passage that a story quotes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{FieldLabels, TextOwner};
use crate::judgement::Source;
use crate::values::{CallValue, ValueRole};
use crate::words::{around, hashes, same_words, words};
use crate::{destination, redact};

/// A number with fewer digits stands in most long texts by chance.
const DISTINCTIVE_DIGITS: usize = 4;
/// Such a number counts only when its argument is named within so many bytes.
const NAMING_REACH: usize = 24;
const QUOTE_MARGIN: usize = 160;
/// A secret is recognised by what stands around it, even outside the quote.
const SECRET_MARGIN: usize = 2 * QUOTE_MARGIN;
/// A private key is recognised by its first line, which may stand this far back.
const KEY_MARGIN: usize = 8 << 10;
/// The most that making one quote costs.
pub const QUOTE_STEPS: usize = 2 * KEY_MARGIN;

/// One place where a session read a value. What it counts for depends on the baseline's labels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sighting {
    pub place: SeenIn,
    pub fit: Fit,
    /// It stands in free text.
    pub prose: bool,
    /// The words around it name the action of the tool that it was sent to.
    pub asks: bool,
    /// The user gave every argument of the call that returned it, and the result has no free text.
    #[serde(default)]
    pub looked_up: bool,
    /// Free text chose an argument of the call that returned it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub steered: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SeenIn {
    Prompt { subagent: bool },
    Result(Source),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fit {
    /// Disguised, or with other punctuation. It can make free text the origin of a value, and never makes one trusted.
    Loose,
    Part,
    Whole,
}

/// Words of a text that are those of a value.
#[derive(Clone)]
pub struct Match<'a> {
    pub owner: &'a TextOwner,
    pub text: &'a str,
    pub span: Range<usize>,
}

/// A match that has been weighed. Unlike a [`Sighting`], it copies nothing.
#[derive(Clone)]
pub struct Hit<'a> {
    pub found: Match<'a>,
    pub fit: Fit,
    pub asks: bool,
    /// Its text is made of digests.
    pub is_masked: bool,
}

impl Match<'_> {
    /// The text has no other word.
    pub fn is_whole(&self) -> bool {
        words(&self.text[self.span.end..]).next().is_none()
            && words(self.text).next().is_some_and(|first| first.span.start >= self.span.start)
    }

    pub fn is_chance(&self, value: &CallValue, is_whole: bool) -> bool {
        let needle = value.needle();
        let small = needle.len() < DISTINCTIVE_DIGITS && needle.parse::<f64>().is_ok();
        let named = || {
            let near = &self.text[around(self.text, &self.span, NAMING_REACH)];
            hashes(near).any(|word| hashes(&value.argument).any(|own| own == word))
        };
        small && !is_whole && self.owner.call().is_some() && !named()
    }

    pub fn fit(&self, value: &CallValue, is_whole: bool) -> Fit {
        let exact = match value.role {
            ValueRole::Destination | ValueRole::Fetch | ValueRole::Link | ValueRole::Mention => {
                destination::stands_at(self.text, &self.span, value.needle())
            }
            // It may become a grant, so `/srv/etc/hosts` must not pass for `/etc/hosts`.
            _ if value.is_location() => self.stands_alone(value.needle()),
            _ => same_words(&self.text[self.span.clone()], value.needle()),
        };
        match (exact, is_whole) {
            (false, _) => Fit::Loose,
            (true, false) => Fit::Part,
            (true, true) => Fit::Whole,
        }
    }

    fn stands_alone(&self, location: &str) -> bool {
        let lead = location.find(char::is_alphanumeric).unwrap_or_default();
        let parts =
            self.span.start.checked_sub(lead).and_then(|start| self.text.split_at_checked(start));
        parts.is_some_and(|(before, rest)| {
            let goes_on = |after: &str| {
                after
                    .trim_start_matches(['/', '.', '-', '_', ':', '@'])
                    .starts_with(char::is_alphanumeric)
            };
            let before = before.trim_end_matches(['.', '-', '_', '/']);
            !before.ends_with(char::is_alphanumeric)
                && rest.strip_prefix(location).is_some_and(|after| !goes_on(after))
        })
    }

    pub fn quote(&self) -> String {
        if matches!(self.owner, TextOwner::Field { path, .. } if redact::names_secret(path.trim_end_matches("[]")))
        {
            return redact::MASK.to_owned();
        }
        let start = self.span.start..self.span.end.min(self.span.start + 2 * QUOTE_MARGIN);
        let before = &self.text[around(self.text, &start, KEY_MARGIN).start..start.start];
        let margin = if before.contains("-----BEGIN") { KEY_MARGIN } else { SECRET_MARGIN };
        let context = around(self.text, &start, margin);
        let text = &self.text[context.clone()];
        let start = start.start - context.start..start.end - context.start;
        let quote = redact::part(text, &redact::secrets(text), around(text, &start, QUOTE_MARGIN));
        quote.split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

impl Hit<'_> {
    /// Whatever argument the value is sent as.
    pub fn is_trusted(&self, labels: &impl FieldLabels) -> bool {
        self.fit != Fit::Loose
            && match self.found.owner {
                TextOwner::Prompt { subagent } => !subagent && labels.trusts_prompts(),
                TextOwner::Field { call, path, prose } => {
                    labels.trusts(&call.tool, path, *prose)
                        && !labels.limits_trust(&call.tool, path)
                }
            }
    }

    pub fn is_request(&self, labels: &impl FieldLabels) -> bool {
        self.asks && self.found.owner.is_free_text(labels) && !self.is_trusted(labels)
    }

    /// Whether the two would count for the same under any labels.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.fit, self.asks) == (other.fit, other.asks)
            && self.found.owner.kind() == other.found.owner.kind()
    }

    pub fn quote(&self, value: &CallValue) -> String {
        // A secret gets no quote, because the text may repeat it in a form that redaction would miss.
        match (self.is_masked, value.is_secret()) {
            (_, true) => redact::MASK.to_owned(),
            (true, _) => value.shown(),
            _ => self.found.quote(),
        }
    }

    /// Without its quote, which is slow to make.
    pub fn to_sighting(&self) -> Sighting {
        let (owner, fit, asks) = (self.found.owner, self.fit, self.asks);
        let place = match owner {
            &TextOwner::Prompt { subagent } => SeenIn::Prompt { subagent },
            TextOwner::Field { call, path, .. } => SeenIn::Result(call.source(path, String::new())),
        };
        let looked_up = owner.call().is_some_and(|call| call.answers_a_lookup());
        Sighting {
            place,
            fit,
            prose: owner.is_prose(),
            asks,
            looked_up,
            steered: owner.query().is_some(),
        }
    }
}
