//! What a session has read, in the form that may reach the disk: each word is a salted digest, and punctuation stays.
//!
//! A search masks the value in the same way. Around each match it then puts back the few words that it knows, so that the
//! code which judges plain text judges this too.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use siphasher::sip::SipHasher13;

use super::index::Match;
use super::words::{around, hashes, words};
use super::{ASKING_REACH, FieldLabels, MATCHES, SeenIn, SentCall, Sighting, TextOwner, Texts};
use crate::ids::CallId;
use crate::names::{self, ActionWords};
use crate::redact;
use crate::values::CallValue;

/// Without `n`, which a backslash before it would turn into a line break.
const LETTERS: &[u8; 16] = b"abcdefghijklmopq";
/// Parts two digests whose words had nothing between them, as in Chinese.
const JOINT: char = '\u{1f}';
/// Stands for a word that the search does not know. It is shorter than most, so distances err towards a denial.
const UNKNOWN_WORD: &str = "xxx";
/// Secrets are looked for in pieces of this size, since that search is not linear in hostile text.
const PIECE: usize = 2 << 10;
/// About the length of the longest request, once it is masked.
const LONGEST_REQUEST: usize = 7 << 10;

pub struct UnsavedText {
    pub(super) owner: TextOwner,
    pub(super) text: String,
    /// A field's name is part of the result's text, so it is stored only if a verdict needs its label.
    pub(super) has_label: bool,
}

impl UnsavedText {
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.text.len()
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MaskedText {
    Prompt {
        subagent: bool,
        text: String,
    },
    /// `fields` holds the path of each, whether it is prose, and its text.
    Result {
        id: CallId,
        tool: String,
        is_lookup: bool,
        fields: Vec<(Box<str>, bool, String)>,
    },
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
    pub fn hide_all(self, texts: &[UnsavedText]) -> Vec<MaskedText> {
        let (mut masked, mut latest) = (Vec::new(), None);
        for UnsavedText { owner, text, has_label } in texts {
            match owner {
                &TextOwner::Prompt { subagent } => {
                    masked.push(MaskedText::Prompt { subagent, text: self.hide(text, None) });
                }
                TextOwner::Field { call, path, prose } => {
                    if latest.replace(Arc::as_ptr(call)) != Some(Arc::as_ptr(call)) {
                        let (id, tool) = (call.id.clone(), call.tool.clone());
                        let is_lookup = call.answers_a_lookup();
                        masked.push(MaskedText::Result { id, tool, is_lookup, fields: Vec::new() });
                    }
                    let text = match redact::names_secret(path.trim_end_matches("[]")) {
                        true => self.hide_word(text, Some(call)),
                        false => self.hide(text, Some(call)),
                    };
                    let path = if *has_label { path } else { redact::NOT_KEPT };
                    if let Some(MaskedText::Result { fields, .. }) = masked.last_mut() {
                        fields.push((path.into(), *prose, text));
                    }
                }
            }
        }
        masked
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
    while at < text.len() {
        let (start, most) = (at, text.floor_char_boundary(at + PIECE));
        let space = if most < text.len() { text[at..most].rfind([' ', '\n']) } else { None };
        let end = space.map_or(most, |space| at + space + 1);
        let secrets = redact::secrets(&text[start..end]).into_iter().map(|it| {
            text.floor_char_boundary(start + it.start)..text.floor_char_boundary(start + it.end)
        });
        for secret in secrets.chain(std::iter::once(end..end)) {
            let plain = words(&text[at..secret.start]);
            spans.extend(plain.map(|word| at + word.span.start..at + word.span.end));
            at = secret.end;
            spans.extend((!secret.is_empty()).then_some(secret));
        }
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
    mask: Mask,
    texts: Texts,
    /// The start of the latest prompt that the user wrote.
    request: String,
}

impl MaskedTexts {
    /// `stored` is oldest first.
    pub fn new(mask: Mask, stored: Vec<MaskedText>, labels: &impl FieldLabels) -> Self {
        let (mut texts, mut request) = (Texts::default(), String::new());
        for text in stored {
            match text {
                MaskedText::Prompt { subagent, text } => {
                    texts.add_prompt(&text, subagent);
                    if !subagent {
                        request = text[..text.floor_char_boundary(LONGEST_REQUEST)].to_owned();
                    }
                }
                MaskedText::Result { id, tool, is_lookup, fields } => {
                    let call = Arc::new(SentCall { is_lookup, ..SentCall::new(&id, &tool, []) });
                    for (path, prose, text) in fields {
                        texts.add_field(labels, &call, path, prose, &text);
                    }
                }
            }
        }
        Self { mask, texts, request }
    }

    /// Like [`Texts::sightings`]. A source's quote is the value alone, since the text is gone.
    pub fn sightings(&self, value: &CallValue, action: &ActionWords) -> Vec<Sighting> {
        let needle = value.needle();
        // The words before it may have made the text's copy a secret, which is one digest.
        let whole = self.mask.digest(needle);
        let mut runs = vec![Vec::from_iter(hashes(&self.mask.hide(needle, None)))];
        runs.push(hashes(&whole).collect());
        runs.dedup();
        let forms = std::cell::LazyCell::new(|| action.forms());
        let vocabulary = std::cell::LazyCell::new(|| {
            let known = forms.iter().map(String::as_str).chain(["www", &value.argument, needle]);
            let mut vocabulary = self.mask.vocabulary(known);
            vocabulary.entry(whole.clone()).or_insert(needle);
            vocabulary
        });
        let mut sightings = Vec::new();
        for index in [&self.texts.given, &self.texts.other] {
            let matches = runs.iter().flat_map(|run| index.find(run).take(MATCHES));
            let is_echo = |it: &Match<_>| !it.text[it.span.clone()].contains(char::is_lowercase);
            let revealed = matches.filter(|found| !is_echo(found)).map(|found| {
                // A digest with its space is under three times as long as an unknown word with its own.
                let near = around(found.text, &found.span, 3 * ASKING_REACH);
                let parts =
                    [near.start..found.span.start, found.span.clone(), found.span.end..near.end];
                (found.owner, found.whole, parts.map(|part| reveal(&found.text[part], &vocabulary)))
            });
            let revealed = Vec::from_iter(revealed.map(|(owner, whole, parts)| {
                (owner, whole, parts[0].len()..parts[0].len() + parts[1].len(), parts.concat())
            }));
            let matches = revealed.iter().map(|(owner, whole, span, text)| Match {
                owner: *owner,
                text,
                span: span.clone(),
                whole: *whole,
            });
            let matches = matches.filter(|found| !super::is_chance(found, value));
            super::note(&mut sightings, matches, value, action);
        }
        for sighting in &mut sightings {
            if let SeenIn::Result(source) = &mut sighting.place {
                source.quote = value.shown();
            }
        }
        sightings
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

    pub fn bytes(&self) -> usize {
        self.texts.bytes() + self.request.len()
    }
}
