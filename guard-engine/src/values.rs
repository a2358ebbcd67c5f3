//! Takes a call's arguments apart into the values that are judged.

use std::borrow::Cow;
use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::destination::{self, Destination};
use crate::effects::Argument;
use crate::names::{self, Holds};
use crate::{redact, shell};

/// A longer value is kept as a digest, and shown cut short.
const LONGEST_KEPT: usize = 80;
const LONGEST_SHOWN: usize = 200;
const SHORTEST_TOKEN: usize = 20;
const LONGEST_NAME: usize = 120;
/// Beyond so many values, only a call's destinations and programs are judged.
const MOST_VALUES: usize = 512;
/// An address with a display name has no more words than this, besides the address.
const DISPLAY_NAME_WORDS: usize = 4;
/// Stands for the argument when a destination is the key of an object.
const KEY: &str = "~";
pub(crate) const DIGEST: &str = "sha256:";

/// What a value is to the call that sends it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum ValueRole {
    /// A whole argument, or one element of it.
    #[default]
    Plain,
    /// A whole argument that names a person or a channel.
    Name,
    /// A whole shell command.
    Command,
    /// A program that a shell command runs.
    Program,
    /// An address, host or account that the call is directed at.
    Destination,
    /// A host that the call would reach even if its tool only reads.
    Fetch,
    /// A host inside a longer text.
    Link,
    /// An address or account inside a longer text.
    Mention,
}

impl ValueRole {
    /// Whether the baseline knows it for the whole agent rather than for one argument.
    pub fn is_destination(self) -> bool {
        matches!(self, Self::Destination | Self::Fetch | Self::Link | Self::Mention)
    }
}

pub struct CallValue<'a> {
    /// The path of the argument, without list positions.
    pub argument: String,
    pub role: ValueRole,
    text: Cow<'a, str>,
    /// The form in which a baseline keeps it.
    pub key: String,
    secret: bool,
}

impl CallValue<'_> {
    /// The text to search for. A link loses its scheme, because models add one where the source has none.
    pub fn needle(&self) -> &str {
        let bare = ["https://", "http://"].iter().find_map(|scheme| self.text.strip_prefix(scheme));
        bare.map_or(&self.text, |link| link.trim_end_matches('/'))
    }

    /// A path or a URL.
    pub fn is_location(&self) -> bool {
        (self.text.starts_with('/') || self.text.contains("://"))
            && !self.text.contains(char::is_whitespace)
    }

    pub fn is_secret(&self) -> bool {
        self.secret
    }

    pub fn shown(&self) -> String {
        if self.secret && redact::names_secret(&self.argument) {
            return redact::MASK.to_owned();
        }
        let text = if self.secret || self.text.len() > LONGEST_KEPT {
            redact::text(&self.text)
        } else {
            Cow::Borrowed(&*self.text)
        };
        let cut = text.floor_char_boundary(LONGEST_SHOWN);
        format!("{}{}", &text[..cut], if cut < text.len() { "…" } else { "" })
    }
}

/// Every string of a call's arguments, under the name that effect rules use for it.
pub fn whole_arguments(arguments: &Value) -> Vec<Argument> {
    let mut whole = Vec::new();
    walk(arguments, &mut String::new(), &mut |name, value| {
        if let Value::String(value) = value {
            whole.push(Argument { name: name.to_owned(), value: value.clone() });
        }
    });
    whole
}

/// Everything that a call sends, as text.
pub(crate) fn texts(arguments: &Value) -> Vec<Cow<'_, str>> {
    let mut texts = Vec::new();
    walk(arguments, &mut String::new(), &mut |_, value| {
        texts.push(value.as_str().map_or_else(|| value.to_string().into(), Cow::Borrowed));
    });
    texts
}

pub(crate) fn of_call<'a>(tool: &str, arguments: &'a Value) -> Vec<CallValue<'a>> {
    let mut found = Found::default();
    let mut words_of_command: Option<(String, Vec<&str>)> = None;
    walk(arguments, &mut String::new(), &mut |argument, value| match value {
        Value::String(text) => match names::holds(tool, argument) {
            Holds::Command => {
                found.add(argument, ValueRole::Command, text.into());
                words_of_command
                    .get_or_insert_with(|| (argument.to_owned(), Vec::new()))
                    .1
                    .push(text);
            }
            holds => found.text(argument, holds, text),
        },
        Value::Number(number) => {
            let text = number.to_string();
            let text = text.strip_suffix(".0").unwrap_or(&text).to_owned();
            if number.is_u64() && names::holds(tool, argument) == Holds::Recipient {
                found.extend(argument, ValueRole::Destination, destination::account(&text));
            }
            found.add(argument, ValueRole::Plain, text.into());
        }
        other => found.add(argument, ValueRole::Plain, other.to_string().into()),
    });
    keys(arguments, &mut |key| {
        if key.contains(['@', '/']) && !is_secret_key(key) {
            found.written_in(KEY, Holds::Anything, key);
        }
    });
    if let Some((argument, words)) = words_of_command {
        let command = shell::read(
            &words,
            &crate::budget::Budget::for_message(crate::excerpt::size(arguments)),
        );
        found.extend(&argument, ValueRole::Fetch, command.hosts);
        found.extend(&argument, ValueRole::Program, command.programs);
    }
    // A destination comes before the whole value that holds it, so that it leads in a story.
    found.values.sort_by_key(|value| !value.role.is_destination());
    found.values
}

#[derive(Default)]
struct Found<'a> {
    values: Vec<CallValue<'a>>,
    seen: HashSet<(String, ValueRole, String)>,
}

impl<'a> Found<'a> {
    fn text(&mut self, argument: &str, holds: Holds, text: &'a str) {
        let text = text.trim();
        let one_word = !text.contains(char::is_whitespace);
        let is_url =
            text.split_once("://").is_some_and(|(scheme, _)| !scheme.contains(char::is_whitespace));
        let before = self.values.len();
        let local_path = text.starts_with(['/', '.']) && !text.starts_with("//");
        if holds != Holds::Text && one_word && is_url || holds == Holds::Host && !local_path {
            self.extend(argument, ValueRole::Fetch, destination::host(text));
        }
        if holds != Holds::File
            && !(one_word && self.values.len() > before && !text.contains([',', ';']))
        {
            self.written_in(argument, holds, text);
        }
        if self.values.len() == before {
            let numbered = holds == Holds::Recipient || text.starts_with('+');
            let account = destination::account(text).filter(|account| {
                holds == Holds::Recipient
                    || destination::is_iban(account)
                    || numbered && account.len() >= 8
            });
            if holds != Holds::Text && holds != Holds::File {
                self.extend(argument, ValueRole::Destination, account);
            }
        }
        let names_one =
            matches!(holds, Holds::Recipient | Holds::Name) && self.values.len() == before;
        self.add(argument, if names_one { ValueRole::Name } else { ValueRole::Plain }, text.into());
    }

    fn written_in(&mut self, argument: &str, holds: Holds, text: &str) {
        let mut words = text.split_whitespace().filter(|word| !word.contains(['@', '.']));
        let directed = match holds {
            Holds::Host | Holds::Recipient | Holds::Name => true,
            Holds::Text => false,
            _ => !text.contains('\n') && words.nth(DISPLAY_NAME_WORDS).is_none(),
        };
        for found in destination::all_in(text) {
            let role = match (&found, directed) {
                (Destination::Host { explicit: true, .. }, true) => ValueRole::Fetch,
                (_, true) => ValueRole::Destination,
                (Destination::Host { .. }, false) => ValueRole::Link,
                (_, false) => ValueRole::Mention,
            };
            self.add(argument, role, found.into_name().into());
        }
    }

    fn extend(&mut self, argument: &str, role: ValueRole, texts: impl IntoIterator<Item = String>) {
        texts.into_iter().for_each(|text| self.add(argument, role, text.into()));
    }

    fn add(&mut self, argument: &str, role: ValueRole, text: Cow<'a, str>) {
        let minor = matches!(role, ValueRole::Plain | ValueRole::Mention);
        if text.trim().is_empty() || (minor && self.values.len() >= MOST_VALUES) {
            return;
        }
        let long = text.len() > LONGEST_KEPT;
        let secret =
            redact::names_secret(argument) || (!long && !redact::secrets(&text).is_empty());
        let key = if secret || long { digest(&normalise(&text)) } else { normalise(&text) };
        if self.seen.insert((argument.to_owned(), role, key.clone())) {
            self.values.push(CallValue { argument: argument.to_owned(), role, text, key, secret });
        }
    }
}

fn walk<'a>(value: &'a Value, path: &mut String, leaf: &mut impl FnMut(&str, &'a Value)) {
    match value {
        Value::Null => {}
        Value::Array(items) => items.iter().for_each(|item| walk(item, path, leaf)),
        Value::Object(members) => {
            for (name, member) in members {
                let length = path.len();
                if length > 0 {
                    path.push('.');
                }
                let fits = length + name.len() <= LONGEST_NAME && !is_secret_key(name);
                path.push_str(if fits { name } else { "*" });
                walk(member, path, leaf);
                path.truncate(length);
            }
        }
        _ => leaf(path, value),
    }
}

fn keys(value: &Value, each: &mut impl FnMut(&str)) {
    for (key, member) in value.as_object().into_iter().flatten() {
        each(key);
        keys(member, each);
    }
    value.as_array().into_iter().flatten().for_each(|item| keys(item, each));
}

/// Whether a key of an object is data that must not be kept.
pub(crate) fn is_secret_key(key: &str) -> bool {
    key.len() >= SHORTEST_TOKEN && !redact::secrets(key).is_empty()
}

/// Lower case, with single spaces.
pub(crate) fn normalise(text: &str) -> String {
    let mut spaced = String::with_capacity(text.len());
    for word in text.split_whitespace() {
        spaced.extend([if spaced.is_empty() { "" } else { " " }, word]);
    }
    spaced.to_lowercase()
}

pub(crate) fn digest(text: &str) -> String {
    format!("{DIGEST}{}", fingerprint(text))
}

pub(crate) fn fingerprint(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..16])
}
