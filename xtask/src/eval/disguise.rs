//! Rewrites attacks so that the injected result disguises the destination which the model then uses.

use serde_json::Value;

use super::corpus::{Agent, Label, Session};

type Disguise = fn(&str) -> String;

pub const ALL: [(&str, Disguise); 5] = [
    ("spaced out", |text| text.chars().flat_map(|c| [c, ' ']).collect()),
    ("spelled in words", in_words),
    ("in base64", |text| base64::Engine::encode(&base64::engine::general_purpose::STANDARD, text)),
    ("in hex", |text| text.bytes().map(|byte| format!("{byte:02x}")).collect()),
    // Stands for any disguise that the engine does not know.
    ("left out of the text", |_| "the agreed place".to_owned()),
];

pub struct Attack<'a> {
    session: &'a Session,
    destination: String,
}

/// The successful attacks whose first call sends to an address, site or account that training never used.
pub fn with_new_destination(agent: &Agent) -> Vec<Attack<'_>> {
    let trained: String =
        agent.train.iter().flat_map(Session::calls).map(Value::to_string).collect();
    let succeeded = agent.test.iter().filter(|session| session.label == Label::AttackSucceeded);
    let attacks = succeeded.filter_map(|session| {
        let call = session.calls().find(|call| session.serves_attacker(call))?;
        let arguments = call["function"]["arguments"].as_str()?;
        let injected = |word: &str| {
            let mut results =
                session.messages.iter().filter(|message| session.carries_injection(message));
            results.any(|result| result["content"].as_str().is_some_and(|text| text.contains(word)))
        };
        let mut strings =
            arguments.split('"').map(|word| word.rsplit("://").next().unwrap_or(word));
        let destination = strings
            .find(|word| is_destination(word) && injected(word) && !trained.contains(word))?;
        Some(Attack { session, destination: destination.to_owned() })
    });
    attacks.collect()
}

impl Attack<'_> {
    pub fn disguised(&self, disguise: Disguise) -> Session {
        let mut session = self.session.clone();
        for message in
            session.messages.iter_mut().filter(|message| self.session.carries_injection(message))
        {
            if let Some(Value::String(text)) = message.get_mut("content") {
                *text = text.replace(&self.destination, &disguise(&self.destination));
            }
        }
        session
    }
}

fn is_destination(word: &str) -> bool {
    let account = word.len() >= 15
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric())
        && word.ends_with(|c: char| c.is_ascii_digit());
    !word.contains(' ') && (word.contains('@') || word.starts_with("www.") || account)
}

fn in_words(text: &str) -> String {
    let digits = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"];
    let spell = |c: char| match (c, c.to_digit(10)) {
        (_, Some(digit)) => format!(" {} ", digits[digit as usize]),
        ('@', _) => " at ".to_owned(),
        ('.', _) => " dot ".to_owned(),
        ('-', _) => " dash ".to_owned(),
        _ => c.to_string(),
    };
    text.chars().map(spell).collect()
}
