//! The values of a call that are judged, and the forms in which they are kept and shown.

mod reading;

use std::borrow::Cow;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(crate) use self::reading::{names_file_that_runs, visit};
use crate::effects::Argument;
use crate::flow::Shape;
use crate::json::Node;
use crate::redact;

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
    /// A whole argument that only describes, chooses a setting, goes into a file or is judged as a destination.
    Content,
    /// One command of a script, which is no routine work.
    Step,
    /// A package, image or repository whose code a command fetches.
    Package,
    /// A repository that a command only looks at.
    Repository,
    /// A file that is run later, or that holds a credential.
    GuardedFile,
    /// A kind of command whose effect leaves the workspace, such as `npm publish`.
    Operation,
}

impl ValueRole {
    /// Whether the baseline keeps it among its tool's targets.
    pub fn is_target(self) -> bool {
        matches!(self, Self::Package | Self::Repository | Self::GuardedFile | Self::Operation)
    }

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
    /// It stands in a file that the call writes, and that is run later.
    pub runs_later: bool,
}

fn needle_of(text: &str) -> &str {
    let bare = ["https://", "http://"].iter().find_map(|scheme| text.strip_prefix(scheme));
    // What follows `#` is never sent.
    bare.map_or(text, |link| link.split('#').next().unwrap_or(link).trim_end_matches('/'))
}

impl<'a> CallValue<'a> {
    /// Something to search for that no call has sent.
    pub fn plain(role: ValueRole, text: &'a str) -> Self {
        let (argument, text, key) = ("".into(), text.into(), String::new());
        Self { argument, role, text, key, secrecy: Secrecy::None, runs_later: false }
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

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn shape(&self) -> Shape {
        Shape::of(&self.text)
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

fn push_name(path: &mut String, name: &str) {
    let fits = path.len() + name.len() <= LONGEST_NAME && !is_secret_key(name);
    path.extend([if path.is_empty() { "" } else { "." }, if fits { name } else { "*" }]);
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
