//! Takes a call's arguments apart into the values that are judged.

use std::borrow::Cow;
use std::rc::Rc;

use hashbrown::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::budget::{Budget, OverBudget};
use crate::destination::{self, Destination};
use crate::effects::Argument;
use crate::json::Node;
use crate::names::{self, Holds};
use crate::{redact, shell, words};

/// A longer value is kept as a digest, and shown cut short.
const LONGEST_KEPT: usize = 80;
const LONGEST_SHOWN: usize = 200;
/// A secret that starts in what is shown is recognised by what follows within this much.
const SHOWN_MARGIN: usize = 8 << 10;
const SHORTEST_TOKEN: usize = 20;
const LONGEST_NAME: usize = 120;
/// Only so many strings of a call, each at most as long as a path, can name its effects.
pub const MOST_WHOLE_ARGUMENTS: usize = 1024;
const LONGEST_PATH: usize = 4096;
/// So many values and names are remembered, to skip their repeats.
const REMEMBERED: usize = 3500;
const VALUE_STEPS: usize = 64;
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

/// How much of a value is a secret.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Secrecy {
    None,
    Part,
    Whole,
}

pub struct CallValue<'a> {
    /// The path of the argument, without list positions.
    pub argument: Rc<str>,
    pub role: ValueRole,
    text: Cow<'a, str>,
    /// The form in which a baseline keeps it.
    pub key: String,
    secrecy: Secrecy,
}

fn needle_of(text: &str) -> &str {
    let bare = ["https://", "http://"].iter().find_map(|scheme| text.strip_prefix(scheme));
    bare.map_or(text, |link| link.trim_end_matches('/'))
}

impl<'a> CallValue<'a> {
    /// Something to search for that no call has sent.
    pub fn plain(role: ValueRole, text: &'a str) -> Self {
        let (argument, text, key) = ("".into(), text.into(), String::new());
        Self { argument, role, text, key, secrecy: Secrecy::None }
    }

    /// The text to search for. A link loses its scheme, because models add one where the source has none.
    pub fn needle(&self) -> &str {
        needle_of(&self.text)
    }

    /// It copies only what the call does not hold as it is.
    pub fn shared_needle(&self) -> Cow<'a, str> {
        match &self.text {
            Cow::Borrowed(text) => needle_of(text).into(),
            Cow::Owned(text) => needle_of(text).to_owned().into(),
        }
    }

    /// A path or a URL.
    pub fn is_location(&self) -> bool {
        (self.text.starts_with('/') || self.text.contains("://"))
            && !self.text.contains(char::is_whitespace)
    }

    pub fn is_secret(&self) -> bool {
        self.secrecy != Secrecy::None
    }

    /// The key that it has in a baseline which was learned before such a value was taken for a secret.
    pub fn plain_key(&self) -> Option<String> {
        (self.is_secret() && self.text.len() <= LONGEST_KEPT).then(|| normalise(&self.text))
    }

    pub fn shown(&self) -> String {
        let start = &self.text[..self.text.floor_char_boundary(SHOWN_MARGIN)];
        let text = match self.secrecy {
            Secrecy::Whole => return redact::MASK.to_owned(),
            Secrecy::None if start.len() <= LONGEST_KEPT => return start.to_owned(),
            _ => redact::text(start),
        };
        let cut = text.floor_char_boundary(LONGEST_SHOWN);
        let goes_on = cut < text.len() || start.len() < self.text.len();
        format!("{}{}", &text[..cut], if goes_on { "…" } else { "" })
    }
}

/// The strings of a call's arguments, under the names that effect rules use for them.
pub fn whole_arguments(arguments: Node) -> Vec<Argument> {
    fn walk(node: Node, path: &mut String, whole: &mut Vec<Argument>) {
        if whole.len() == MOST_WHOLE_ARGUMENTS {
            return;
        }
        if let Some(value) = node.as_str().filter(|it| it.len() <= LONGEST_PATH) {
            whole.push(Argument { name: path.clone(), value: value.to_owned() });
        }
        node.items().for_each(|item| walk(item, path, whole));
        for (name, member) in node.members() {
            let length = path.len();
            push_name(path, name);
            walk(member, path, whole);
            path.truncate(length);
        }
    }
    let mut whole = Vec::new();
    walk(arguments, &mut String::new(), &mut whole);
    whole
}

/// Hands on each value of a call, some of them more than once. On an error, the call may hold more.
pub(crate) fn visit<'a>(
    tool: &str,
    arguments: Node<'a>,
    budget: &Budget,
    each: &mut dyn FnMut(CallValue<'a>),
) -> Result<(), OverBudget> {
    let (path, names, places, seen) = Default::default();
    let (secret_nodes, added, outcome) = (secret_nodes(arguments), 0, Ok(()));
    budget.spend(8 * arguments.size())?;
    let mut found =
        Found { tool, budget, each, secret_nodes, path, names, places, seen, added, outcome };
    let place = found.place();
    found.node(arguments, &place);
    found.outcome
}

/// By position, whether a node's context makes all of it a secret.
fn secret_nodes(arguments: Node) -> Vec<bool> {
    let mut secret = vec![false; arguments.position() + arguments.count()];
    redact::visit(arguments, &mut |leaf| secret[leaf.node.position()] = leaf.is_secret);
    secret
}

/// Where in a call a value stands.
#[derive(Clone)]
struct ArgumentPlace {
    argument: Rc<str>,
    holds: Holds,
}

/// One string or number of a call.
#[derive(Clone, Copy)]
struct Scalar<'p> {
    argument: &'p Rc<str>,
    is_secret: bool,
    /// The words that stand only inside its secrets, if it has any.
    secret_words: Option<&'p HashSet<u32>>,
}

struct Found<'a, 'v> {
    tool: &'v str,
    budget: &'v Budget,
    each: &'v mut dyn FnMut(CallValue<'a>),
    secret_nodes: Vec<bool>,
    path: String,
    /// Like `path`, but it ends in the real names however long they are, since they tell what a value is.
    names: String,
    places: HashMap<(String, String), ArgumentPlace>,
    seen: HashSet<(Rc<str>, ValueRole, Cow<'a, str>)>,
    added: usize,
    outcome: Result<(), OverBudget>,
}

fn tail(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}

fn push_name(path: &mut String, name: &str) {
    let fits = path.len() + name.len() <= LONGEST_NAME && !is_secret_key(name);
    path.extend([if path.is_empty() { "" } else { "." }, if fits { name } else { "*" }]);
}

impl<'a> Found<'a, '_> {
    fn spend(&mut self, steps: usize) -> bool {
        let spent = self.budget.spend(steps);
        self.outcome = self.outcome.and(spent);
        spent.is_ok()
    }

    fn place(&mut self) -> ArgumentPlace {
        if self.places.len() == REMEMBERED {
            self.places.clear();
        }
        let key = (self.path.clone(), tail(&self.names, LONGEST_NAME).to_owned());
        self.spend(VALUE_STEPS + key.0.len() + key.1.len());
        let new = |(path, names): &(String, String)| ArgumentPlace {
            argument: path.as_str().into(),
            holds: names::holds(self.tool, names),
        };
        self.places.entry(key).or_insert_with_key(new).clone()
    }

    fn node(&mut self, node: Node<'a>, place: &ArgumentPlace) {
        if !self.spend(VALUE_STEPS / 4) {
            return;
        }
        for (name, member) in node.members() {
            if name.contains(['@', '/']) && self.spend(16 * name.len()) {
                self.scalar(&KEY.into(), false, name, |found, at| {
                    found.written_in(at, Holds::Anything, name)
                });
            }
            let lengths = (self.path.len(), self.names.len());
            push_name(&mut self.path, name);
            self.names.extend([".", tail(name, LONGEST_NAME)]);
            let place = self.place();
            self.node(member, &place);
            self.path.truncate(lengths.0);
            self.names.truncate(lengths.1);
        }
        for item in node.items() {
            if item.text().is_some() { self.leaf(item, place) } else { self.node(item, place) }
        }
        self.leaf(node, place);
        if place.holds == Holds::Command {
            match node.as_str() {
                Some(script) => self.command(&[script], place),
                None => self.commands(node, place),
            }
        }
    }

    fn leaf(&mut self, node: Node<'a>, place: &ArgumentPlace) {
        let Some(text) = node.text() else { return };
        let (argument, is_secret) = (&place.argument, self.secret_nodes[node.position()]);
        if !self.spend(16 * text.len()) {
            return;
        }
        match (node.as_str(), place.holds) {
            (Some(text), Holds::Command) => self.scalar(argument, is_secret, text, |found, at| {
                found.add_whole(at, ValueRole::Command, text.into());
            }),
            (Some(text), holds) => {
                self.scalar(argument, is_secret, text, |found, at| found.text(at, holds, text))
            }
            (None, holds) => {
                let at = Scalar { argument, is_secret, secret_words: None };
                let text: Cow<str> = match text.strip_suffix(".0") {
                    Some(whole) => whole.to_owned().into(),
                    None => text,
                };
                if holds == Holds::Recipient && text.parse::<u64>().is_ok() {
                    self.extend(at, ValueRole::Destination, destination::account(&text));
                }
                self.add_whole(at, ValueRole::Plain, text);
            }
        }
    }

    /// Reads a list as one program with its arguments or, if its name says so, as one command after another.
    fn commands(&mut self, list: Node<'a>, place: &ArgumentPlace) {
        let words = || list.items().filter_map(Node::as_str);
        let name = tail(&self.names, 4).to_ascii_lowercase();
        if words().nth(1).is_none() || (name.ends_with('s') && name != "args") {
            return words().for_each(|script| self.command(&[script], place));
        }
        let budget = self.budget;
        budget.lend(|| match budget.hold(size_of::<&str>() * words().count()) {
            Ok(()) => self.command(&Vec::from_iter(words()), place),
            refused => self.outcome = refused,
        });
    }

    fn command(&mut self, words: &[&str], ArgumentPlace { argument, .. }: &ArgumentPlace) {
        let command = self.budget.lend(|| shell::read(words, self.budget));
        if command.is_partial {
            self.outcome = Err(OverBudget);
        }
        self.scalar(argument, false, &words.join(" "), |found, at| {
            found.extend(at, ValueRole::Fetch, command.hosts);
            found.extend(at, ValueRole::Program, command.programs);
        });
    }

    fn scalar(
        &mut self,
        argument: &Rc<str>,
        is_secret: bool,
        text: &str,
        read: impl FnOnce(&mut Self, Scalar),
    ) {
        let secrets = if is_secret { Vec::new() } else { redact::secrets(text) };
        let secret_words = (!secrets.is_empty()).then(|| words::only_within(text, &secrets));
        read(self, Scalar { argument, is_secret, secret_words: secret_words.as_ref() });
    }

    fn text(&mut self, at: Scalar, holds: Holds, text: &'a str) {
        let text = text.trim();
        let one_word = !text.contains(char::is_whitespace);
        let is_url =
            text.split_once("://").is_some_and(|(scheme, _)| !scheme.contains(char::is_whitespace));
        let before = self.added;
        let local_path = text.starts_with(['/', '.']) && !text.starts_with("//");
        if holds != Holds::Text && one_word && is_url || holds == Holds::Host && !local_path {
            self.extend(at, ValueRole::Fetch, destination::host(text));
        }
        if holds != Holds::File && !(one_word && self.added > before && !text.contains([',', ';']))
        {
            self.written_in(at, holds, text);
        }
        if self.added == before && holds != Holds::Text && holds != Holds::File {
            let numbered = holds == Holds::Recipient || text.starts_with('+');
            let account = destination::account(text).filter(|account| {
                holds == Holds::Recipient
                    || destination::is_iban(account)
                    || numbered && account.len() >= 8
            });
            // It is made of the whole text, but not of its words.
            let is_secret = at.is_secret || at.secret_words.is_some();
            self.extend(Scalar { is_secret, ..at }, ValueRole::Destination, account);
        }
        let names_one = matches!(holds, Holds::Recipient | Holds::Name) && self.added == before;
        self.add_whole(at, if names_one { ValueRole::Name } else { ValueRole::Plain }, text.into());
    }

    fn written_in(&mut self, at: Scalar, holds: Holds, text: &str) {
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
            self.extend(at, role, [found.into_name()]);
        }
    }

    /// Adds values that were taken out of a scalar. Apart from what stood around them, they no longer look like secrets.
    fn extend(&mut self, at: Scalar, role: ValueRole, texts: impl IntoIterator<Item = String>) {
        for text in texts {
            let is_of = |secret: &HashSet<u32>| words::hashes(&text).any(|it| secret.contains(&it));
            let is_secret = at.is_secret || at.secret_words.is_some_and(is_of);
            self.add(
                at.argument,
                role,
                text.into(),
                if is_secret { Secrecy::Whole } else { Secrecy::None },
            );
        }
    }

    fn add_whole(&mut self, at: Scalar, role: ValueRole, text: Cow<'a, str>) {
        let secrecy = match at {
            Scalar { is_secret: true, .. } => Secrecy::Whole,
            Scalar { secret_words: Some(_), .. } if text.len() <= LONGEST_KEPT => Secrecy::Part,
            _ => Secrecy::None,
        };
        self.add(at.argument, role, text, secrecy);
    }

    fn add(&mut self, argument: &Rc<str>, role: ValueRole, text: Cow<'a, str>, secrecy: Secrecy) {
        if text.trim().is_empty() || !self.spend(VALUE_STEPS + argument.len() / 8) {
            return;
        }
        self.added += 1;
        if self.seen.len() == REMEMBERED {
            self.seen.clear();
        }
        if self.seen.insert((Rc::clone(argument), role, text.clone())) {
            let is_digest = secrecy != Secrecy::None || text.len() > LONGEST_KEPT;
            let key = if is_digest { digest(&normalise(&text)) } else { normalise(&text) };
            (self.each)(CallValue { argument: Rc::clone(argument), role, text, key, secrecy });
        }
    }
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
