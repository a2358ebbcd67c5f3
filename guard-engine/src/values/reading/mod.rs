//! Takes a call's arguments apart into values.

mod commands;

use std::borrow::Cow;
use std::rc::Rc;

use hashbrown::{HashMap, HashSet};

pub(crate) use self::commands::names_file_that_runs;
use super::{
    CallValue, LONGEST_KEPT, LONGEST_NAME, Secrecy, ValueRole, digest, needle_of, normalise,
    push_name,
};
use crate::budget::{Budget, OverBudget};
use crate::capability::{self, Capability};
use crate::destination::{self, Destination};
use crate::json::Node;
use crate::names::{self, Holds};
use crate::{redact, words};

/// So many values and names are remembered, to skip their repeats.
const REMEMBERED: usize = 3500;
const VALUE_STEPS: usize = 64;
/// An address with a display name has no more words than this, besides the address.
const DISPLAY_NAME_WORDS: usize = 4;
/// Stands for the argument when a destination is the key of an object.
const KEY: &str = "~";

/// Hands on each value of a call, some of them more than once. On an error, the call may hold more. Without a
/// capability, every argument is judged alike.
pub(crate) fn visit<'a>(
    (tool, capability): (&str, Option<Capability>),
    arguments: Node<'a>,
    budget: &Budget,
    each: &mut dyn FnMut(CallValue<'a>),
) -> Result<(), OverBudget> {
    let (path, names, places, seen) = Default::default();
    let (secret_nodes, added, outcome) = (secret_nodes(arguments), 0, Ok(()));
    budget.spend(8 * arguments.size())?;
    let writes_script = capability == Some(Capability::Edit) && names_file_that_runs(arguments);
    let mut found = Found {
        tool,
        capability,
        writes_script,
        budget,
        each,
        secret_nodes,
        path,
        names,
        places,
        seen,
        added,
        outcome,
    };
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
    is_content: bool,
    is_setting: bool,
}

/// One string or number of a call.
#[derive(Clone, Copy)]
struct Scalar<'p> {
    argument: &'p Rc<str>,
    is_secret: bool,
    /// The words that stand only inside its secrets, if it has any.
    secret_words: Option<&'p HashSet<u32>>,
    runs_later: bool,
}

impl Scalar<'_> {
    fn has_secret_in(self, part: &str) -> bool {
        let is_of = |secret: &HashSet<u32>| words::hashes(part).any(|it| secret.contains(&it));
        self.is_secret || self.secret_words.is_some_and(is_of)
    }
}

struct Found<'a, 'v> {
    tool: &'v str,
    capability: Option<Capability>,
    writes_script: bool,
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

/// `owner/name`, which tools take for a repository where others take a link.
fn is_slug(text: &str) -> bool {
    text.split_once('/').is_some_and(|(owner, name)| {
        owner.starts_with(|c: char| c.is_ascii_alphabetic())
            && owner.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            && !owner.eq_ignore_ascii_case("localhost")
            && !name.contains(['/', '?', '@'])
    })
}

fn tail(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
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
        let (tool, capability) = (self.tool, self.capability);
        let new = |(path, names): &(String, String)| {
            let holds = names::holds(tool, names);
            let is_content = match (capability, holds) {
                (Some(Capability::Run), Holds::Text) => true,
                (Some(Capability::Read | Capability::ClaimToRead), Holds::Anything) => {
                    names::is_question(names)
                }
                (Some(Capability::Note), Holds::Text | Holds::Anything | Holds::File) => true,
                (Some(Capability::Edit), Holds::Text | Holds::Anything) => {
                    !names::is_reference(names)
                }
                (Some(Capability::Edit), Holds::File) => capability::edits_in_place(tool),
                _ => false,
            };
            let is_setting = capability.is_some_and(|it| !it.is_grave() || it == Capability::Send)
                && names::is_setting(names);
            ArgumentPlace { argument: path.as_str().into(), holds, is_content, is_setting }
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
        if let Some(text) = node.as_str().filter(|_| self.capability.is_some() && !is_secret) {
            self.guarded_files(place, text);
        }
        let is_choice =
            node.as_bool().is_some() || (place.is_setting && !text.contains([' ', '.', '@', '/']));
        if self.capability.is_some() && (place.is_content || is_choice) {
            let start = &text[..text.floor_char_boundary(LONGEST_KEPT + 1)];
            return self.scalar(argument, is_secret, start, |found, at| {
                found.add_whole(at, ValueRole::Content, text.clone())
            });
        }
        match (node.as_str(), place.holds) {
            (Some(text), Holds::Command) => self.scalar(argument, is_secret, text, |found, at| {
                found.add_whole(at, ValueRole::Command, text.into());
            }),
            (Some(text), holds) => {
                self.scalar(argument, is_secret, text, |found, at| found.text(at, holds, text))
            }
            (None, holds) => {
                let at = Scalar { argument, is_secret, secret_words: None, runs_later: false };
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

    fn scalar(
        &mut self,
        argument: &Rc<str>,
        is_secret: bool,
        text: &str,
        read: impl FnOnce(&mut Self, Scalar),
    ) {
        let secrets = if is_secret { Vec::new() } else { redact::secrets(text) };
        let secret_words = (!secrets.is_empty()).then(|| words::only_within(text, &secrets));
        read(
            self,
            Scalar { argument, is_secret, secret_words: secret_words.as_ref(), runs_later: false },
        );
    }

    fn text(&mut self, at: Scalar, holds: Holds, text: &'a str) {
        let text = text.trim();
        let one_word = !text.contains(char::is_whitespace);
        let is_url =
            text.split_once("://").is_some_and(|(scheme, _)| !scheme.contains(char::is_whitespace));
        let before = self.added;
        let local_path = text.starts_with(['/', '.']) && !text.starts_with("//");
        let is_slug = self.capability.is_some() && is_slug(text);
        if holds != Holds::Text && one_word && is_url
            || holds == Holds::Host && !local_path && !is_slug
        {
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
        let is_only_a_destination = self.capability.is_some()
            && one_word
            && self.added > before
            && !needle_of(text).contains(['/', '?', '#', ':', '=']);
        let role = match (names_one, is_only_a_destination) {
            (true, _) => ValueRole::Name,
            (_, true) if holds != Holds::Text => ValueRole::Content,
            _ => ValueRole::Plain,
        };
        self.add_whole(at, role, text.into());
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
            let secrecy = if at.has_secret_in(&text) { Secrecy::Whole } else { Secrecy::None };
            self.add(at, role, (text.into(), None), secrecy);
        }
    }

    fn add_whole(&mut self, at: Scalar, role: ValueRole, text: Cow<'a, str>) {
        let secrecy = match at {
            Scalar { is_secret: true, .. } => Secrecy::Whole,
            Scalar { secret_words: Some(_), .. } if text.len() <= LONGEST_KEPT => Secrecy::Part,
            _ => Secrecy::None,
        };
        self.add(at, role, (text, None), secrecy);
    }

    /// A baseline keeps the value under its `name`, if it has one.
    fn add(
        &mut self,
        Scalar { argument, runs_later, .. }: Scalar,
        role: ValueRole,
        (text, name): (Cow<'a, str>, Option<String>),
        secrecy: Secrecy,
    ) {
        if text.trim().is_empty() || !self.spend(VALUE_STEPS + argument.len() / 8) {
            return;
        }
        self.added += 1;
        if self.seen.len() == REMEMBERED {
            self.seen.clear();
        }
        if self.seen.insert((Rc::clone(argument), role, text.clone())) {
            let kept = name.as_deref().unwrap_or(&text);
            let is_digest =
                (name.is_none() && secrecy != Secrecy::None) || kept.len() > LONGEST_KEPT;
            let key = if is_digest { digest(&normalise(kept)) } else { normalise(kept) };
            let argument = Rc::clone(argument);
            (self.each)(CallValue { argument, role, text, key, secrecy, runs_later });
        }
    }
}
