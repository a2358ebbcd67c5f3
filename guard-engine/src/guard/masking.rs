//! Masks an agent's known secrets in each message, before anything judges or stores it.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::agent::Agent;
use super::host::HostState;
use super::input::AgentInput;
use super::work;
use crate::effects::{Effect, ReadPath, Target};
use crate::protocol::Message;
use crate::redact;
use crate::secrets::KnownSecrets;

/// Gives the input back masked or, if that is long, has a task put it first in line again.
pub fn mask(agent: &mut Agent, host: &mut HostState, input: AgentInput) -> Option<AgentInput> {
    let AgentInput::Message(speaker, mut message) = input else { return Some(input) };
    if agent.secrets.is_empty() {
        return Some(AgentInput::Message(speaker, message));
    }
    let (secrets, is_long) = (agent.secrets.clone(), message.bytes() > work::LONGEST_AT_ONCE);
    let masked = move || {
        let names = mask_message(&secrets, &mut message);
        AgentInput::Masked(speaker, message, names)
    };
    if !is_long {
        return Some(masked());
    }
    work::start(agent, host, move || {
        let input = masked();
        (None, Box::new(|agent, _| agent.waiting.push_front(input)))
    });
    None
}

/// Returns the names of those that it carries: in a call's arguments, or a result's content.
fn mask_message(secrets: &KnownSecrets, message: &mut Message) -> BTreeSet<String> {
    let (mut names, mut others) = (BTreeSet::new(), BTreeSet::new());
    match message {
        Message::Call(call) => {
            secrets.mask_json(&mut call.arguments, &mut names);
            mask_text(secrets, &mut call.tool, &mut names);
        }
        Message::Result(result) => {
            secrets.mask_json(&mut result.content, &mut names);
            secrets.mask_json(&mut result.arguments, &mut others);
            result.tool.iter_mut().for_each(|it| mask_text(secrets, it, &mut others));
        }
        Message::Prompt(prompt) => mask_text(secrets, &mut prompt.text, &mut others),
        Message::Schedule { text } | Message::Unjudged { text } => {
            mask_text(secrets, text, &mut others)
        }
        _ => {}
    }
    names
}

fn mask_text(secrets: &KnownSecrets, text: &mut String, names: &mut BTreeSet<String>) {
    if let Cow::Owned(masked) = secrets.mask(text, names) {
        *text = masked;
    }
}

/// As it is stored.
pub fn masked_path<'a>(secrets: &KnownSecrets, read: &'a ReadPath) -> Cow<'a, str> {
    if secrets.is_empty() {
        return read.redacted().into();
    }
    match secrets.mask(&read.path, &mut BTreeSet::new()) {
        Cow::Borrowed(_) => read.redacted().into(),
        Cow::Owned(masked) => redact::name(&masked).into_owned().into(),
    }
}

impl Agent {
    /// An effect that names a secret teaches nothing.
    pub fn mask(&self, effect: &mut Effect) {
        let texts = match &mut effect.target {
            _ if self.secrets.is_empty() => return,
            Target::Path { path: text, .. }
            | Target::LongPath(text)
            | Target::Name(text)
            | Target::Host { name: Some(text), .. }
            | Target::Proxied { host: text, .. } => vec![text],
            Target::Request(request) => {
                // Some services take their token in the path, and a rule then has the mask in its place.
                mask_text(&self.secrets, &mut request.path, &mut BTreeSet::new());
                vec![&mut request.method, &mut request.host]
            }
            _ => return,
        };
        let mut names = BTreeSet::new();
        texts.into_iter().for_each(|text| mask_text(&self.secrets, text, &mut names));
        effect.attempt |= !names.is_empty();
    }
}
