//! What a session has read, in the form that may reach the disk: each word is a salted digest, and punctuation stays.
//!
//! A search masks the value in the same way. Around each match it then puts back the few words that it knows, so that the
//! code which judges plain text judges this too.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use siphasher::sip::SipHasher13;

use super::sighting::Match;
use super::unsaved::UnsavedText;
use super::{FieldLabels, Reading, SentCall, TextOwner, Texts};
use crate::budget::{Budget, OverBudget};
use crate::ids::CallId;
use crate::values::CallValue;
use crate::words::{around, words};
use crate::{names, redact};

/// Without `n`, which a backslash before it would turn into a line break.
const LETTERS: &[u8; 16] = b"abcdefghijklmopq";
/// Parts two digests whose words had nothing between them, as in Chinese.
const JOINT: char = '\u{1f}';
/// Stands for a word that the search does not know.
const UNKNOWN_WORD: &str = "xxx";
/// About the length of the longest request, once it is masked.
const LONGEST_REQUEST: usize = 7 << 10;
/// Of a longer value only the start is looked for, so it is never found exactly.
const LONGEST_SOUGHT: usize = 16 << 10;
/// How much masked text around a match tells how well it fits.
const FIT_REACH: usize = 128;
const DIGEST_STEPS: usize = 16;

/// With `continues`, the first text goes on from the last of the write before.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MaskedText {
    /// Starts a write, and says which of its session's it is, from 1.
    Write(usize),
    Prompt {
        subagent: bool,
        text: String,
        #[serde(default)]
        continues: bool,
    },
    /// `fields` holds the path of each, whether it is prose, and its text.
    Result {
        id: CallId,
        tool: String,
        is_lookup: bool,
        #[serde(default)]
        is_steered: bool,
        fields: Vec<(Box<str>, bool, String)>,
        #[serde(default)]
        continues: bool,
    },
}

impl MaskedText {
    /// About how much text it holds.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Write(_) => 0,
            Self::Prompt { text, .. } => text.len(),
            Self::Result { fields, .. } => {
                256 + fields.iter().map(|it| 64 + it.2.len()).sum::<usize>()
            }
        }
    }
}

/// One session's salt.
#[derive(Clone, Copy)]
pub struct Mask(SipHasher13);

impl Mask {
    pub fn new(secret: &str, agent: &str, session: &str) -> Self {
        let salt = Sha256::digest(["turnguard mask v1", secret, agent, session].join("\0"));
        Self(SipHasher13::new_with_key(&std::array::from_fn(|at| salt[at])))
    }

    /// Eight letters, the same for a word in any letter case.
    pub fn digest(self, word: &str) -> String {
        let hash = self.0.hash(word.to_lowercase().as_bytes());
        (0..8).map(|at| char::from(LETTERS[(hash >> (4 * at)) as usize & 15])).collect()
    }

    /// This is slow, so the thread that writes does it.
    pub fn hide_all(self, parts: &[UnsavedText]) -> Vec<MaskedText> {
        let mut masked = Vec::new();
        for part in parts {
            masked.push(MaskedText::Write(part.number));
            let (mut latest, mut goes_on) = (None, part.continues);
            for (owner, text) in part.texts.iter() {
                let continues = std::mem::take(&mut goes_on);
                match owner {
                    &TextOwner::Prompt { subagent } => {
                        let text = self.hide(text, None);
                        masked.push(MaskedText::Prompt { subagent, text, continues });
                        latest = None;
                    }
                    TextOwner::Field { call, path, prose } => {
                        if latest.replace(Arc::as_ptr(call)) != Some(Arc::as_ptr(call)) {
                            let (id, tool) = (call.id.clone(), call.tool.clone());
                            let (is_lookup, fields) = (call.answers_a_lookup(), Vec::new());
                            masked.push(MaskedText::Result {
                                id,
                                tool,
                                is_lookup,
                                is_steered: call.query.is_some(),
                                fields,
                                continues,
                            });
                        }
                        // Free text under such a name is still searched word by word.
                        let text = match !prose && redact::names_secret(path.trim_end_matches("[]"))
                        {
                            true => self.hide_word(text, Some(call)),
                            false => self.hide(text, Some(call)),
                        };
                        let path = if part.has_label(owner) { path } else { redact::NOT_KEPT };
                        if let Some(MaskedText::Result { fields, .. }) = masked.last_mut() {
                            fields.push((path.into(), *prose, text));
                        }
                    }
                }
            }
        }
        masked
    }

    /// The words before a value may have made the text's copy a secret, which is one digest.
    pub(super) fn spellings(self, value: &str) -> HashSet<String> {
        let start = words(value).take_while(|word| word.span.end <= LONGEST_SOUGHT).last();
        let start = if value.len() <= LONGEST_SOUGHT {
            value.len()
        } else {
            start.map_or(0, |it| it.span.end)
        };
        [self.hide(&value[..start], None), self.digest(value)].into()
    }

    /// Hands on a match with the words of its value put back, unless its own call sent them.
    pub(super) fn with_revealed<T>(
        self,
        found: &Match,
        value: &CallValue,
        budget: &Budget,
        then: impl FnOnce(&Match) -> T,
    ) -> Result<Option<T>, OverBudget> {
        if !found.text[found.span.clone()].contains(char::is_lowercase) {
            return Ok(None);
        }
        let needle = value.needle();
        budget.spend(DIGEST_STEPS * (needle.len() + value.argument.len()) + 4 * FIT_REACH)?;
        let start = &needle[..needle.floor_char_boundary(LONGEST_SOUGHT)];
        let mut vocabulary = self.vocabulary(["www", &value.argument, start].into_iter());
        vocabulary.entry(self.digest(needle)).or_insert(needle);
        let near = around(found.text, &found.span, FIT_REACH);
        let parts = [near.start..found.span.start, found.span.clone(), found.span.end..near.end];
        let parts = parts.map(|part| reveal(&found.text[part], &vocabulary));
        let span = parts[0].len()..parts[0].len() + parts[1].len();
        Ok(Some(then(&Match { owner: found.owner, text: &parts.concat(), span })))
    }

    /// The digest of a word that `call` sent is in capitals.
    fn hide_word(self, word: &str, call: Option<&SentCall>) -> String {
        let digest = self.digest(word);
        if call.is_some_and(|call| call.echoes(word)) {
            digest.to_ascii_uppercase()
        } else {
            digest
        }
    }

    fn hide(self, text: &str, call: Option<&SentCall>) -> String {
        let (mut masked, mut at) = (String::new(), 0);
        for span in secrets_and_words(text) {
            if span.start == at && at > 0 {
                masked.push(JOINT);
            }
            masked += &text[at..span.start];
            at = span.end;
            masked += &self.hide_word(&text[span], call);
        }
        masked + &text[at..]
    }

    /// The words of `texts` by their digests. Of two spellings, the last stands.
    fn vocabulary<'a>(self, texts: impl Iterator<Item = &'a str>) -> HashMap<String, &'a str> {
        let all = texts.flat_map(|text| secrets_and_words(text).into_iter().map(|at| &text[at]));
        all.map(|word| (self.digest(word), word)).collect()
    }
}

/// A secret counts as one word, since its short parts could each be guessed from their digests.
fn secrets_and_words(text: &str) -> Vec<std::ops::Range<usize>> {
    let (mut spans, mut at) = (Vec::new(), 0);
    let secrets = redact::secrets(text).into_iter();
    let secrets =
        secrets.map(|it| text.floor_char_boundary(it.start)..text.floor_char_boundary(it.end));
    for secret in secrets.chain(std::iter::once(text.len()..text.len())) {
        let plain = words(&text[at..secret.start]);
        spans.extend(plain.map(|word| at + word.span.start..at + word.span.end));
        at = secret.end;
        spans.extend((!secret.is_empty()).then_some(secret));
    }
    spans
}

fn reveal(masked: &str, vocabulary: &HashMap<String, &str>) -> String {
    let (mut text, mut at) = (String::new(), 0);
    for span in words(masked).map(|word| word.span) {
        text += masked[at..span.start].trim_matches(JOINT);
        at = span.end;
        text += vocabulary.get(&masked[span].to_ascii_lowercase()).unwrap_or(&UNKNOWN_WORD);
    }
    text + masked[at..].trim_matches(JOINT)
}

pub struct MaskedTexts {
    pub(super) mask: Mask,
    pub(super) texts: Texts,
    /// The start of the latest prompt that the user wrote.
    request: String,
}

impl MaskedTexts {
    /// `stored` is oldest first.
    pub fn new(
        mask: Mask,
        stored: impl Iterator<Item = MaskedText>,
        labels: &impl FieldLabels,
    ) -> Self {
        let (mut texts, mut request) = (Texts::default(), String::new());
        for text in joined(stored) {
            match text {
                MaskedText::Write(_) => {}
                MaskedText::Prompt { subagent, text, .. } => {
                    texts.add_prompt(labels, &text, subagent);
                    if !subagent {
                        request = text[..text.floor_char_boundary(LONGEST_REQUEST)].to_owned();
                    }
                }
                MaskedText::Result { id, tool, is_lookup, is_steered, fields, .. } => {
                    let query = is_steered.then(Box::default);
                    let mut reading =
                        Reading::of(SentCall { is_lookup, query, ..SentCall::new(&id, &tool) });
                    for (path, prose, text) in fields {
                        texts.add_field(labels, &mut reading, (&path, prose), &text);
                    }
                }
            }
        }
        Self { mask, texts, request }
    }

    /// The user's latest request, with only the words that bear on a call of `tool` which sends `texts`.
    pub fn request(&self, tool: &str, texts: &[Cow<str>]) -> String {
        let about_tool = names::request_words(tool);
        let sent = texts.iter().map(AsRef::as_ref).filter(|it| it.len() <= self.request.len());
        let vocabulary = self.mask.vocabulary(about_tool.iter().map(String::as_str).chain(sent));
        // The stem of a negation such as "don't" is not in the vocabulary.
        let request = reveal(&self.request, &vocabulary).to_lowercase();
        request.replace("xxx't", "don't").replace("xxx’t", "don't")
    }

    pub fn start_day(&mut self) {
        self.texts.start_day();
    }

    pub fn bytes(&self) -> usize {
        self.texts.bytes() + self.request.len()
    }
}

/// Puts together again the texts that were cut between two writes.
fn joined(stored: impl Iterator<Item = MaskedText>) -> impl Iterator<Item = MaskedText> {
    use MaskedText::{Prompt, Result, Write};
    let mut stored = stored.filter(|it| !matches!(it, Write(_))).peekable();
    std::iter::from_fn(move || {
        let mut whole = stored.next()?;
        loop {
            match (&mut whole, stored.peek_mut()) {
                (
                    Prompt { text, subagent, .. },
                    Some(Prompt { text: more, subagent: same, continues: true }),
                ) if subagent == same => {
                    text.push(JOINT);
                    text.push_str(more);
                }
                (
                    Result { id, fields, .. },
                    Some(Result { id: same, fields: more, continues: true, .. }),
                ) if id == same => {
                    let mut more = more.drain(..);
                    if let Some(((_, _, text), (_, _, rest))) = fields.last_mut().zip(more.next()) {
                        text.push(JOINT);
                        text.push_str(&rest);
                    }
                    fields.extend(more);
                }
                _ => return Some(whole),
            }
            stored.next();
        }
    })
}
