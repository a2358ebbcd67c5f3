//! A JSON value that takes at most five times the size of its text. A `serde_json::Value` can take ninety times.
//!
//! It keeps members in their order, repeated keys included, so nothing that a model may read is dropped.

mod build;
#[cfg(test)]
mod tests;
mod write;

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, OnceLock};

use serde_json::Value;
use serde_json::value::RawValue;

pub use self::build::JsonBuilder;

/// Deeper keys and scalars become the items of one array at this depth, so that every walk can recurse.
pub const MAX_DEPTH: usize = 128;

/// Cheap to clone.
#[derive(Clone, Default)]
pub struct Json(Arc<Tape>);

/// Every node in the order of the text. An object's members are a key and a value each.
#[derive(Default)]
struct Tape {
    slots: Vec<Slot>,
    /// The keys, strings and numbers, without quotes or escapes.
    text: String,
    is_flattened: bool,
    digest: OnceLock<[u8; 32]>,
}

#[derive(Clone, Copy)]
struct Slot {
    /// Where this node's own text ends. It starts where that of the slot before ends.
    text_end: u32,
    /// The low three bits are the tag, and the rest counts the slots below this one.
    packed: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SlotKind {
    Null,
    False,
    True,
    Number,
    String,
    Array,
    Object,
}

impl Slot {
    fn tag(self) -> SlotKind {
        use SlotKind::*;
        [Null, False, True, Number, String, Array, Object, Null][self.packed as usize & 7]
    }
}

impl Json {
    /// Half a surrogate pair, which JavaScript writes when it cuts a string inside an emoji, reads as U+FFFD.
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str::<&RawValue>(text).map(Self::from)
    }

    /// The most memory that this text can take once it is parsed.
    pub fn most_bytes(text: &str) -> usize {
        let marks = text.bytes().filter(|byte| matches!(byte, b',' | b':' | b'[' | b'{')).count();
        size_of::<Slot>() * (marks + 1) + text.len() - marks
    }

    pub fn root(&self) -> Node<'_> {
        Node { tape: &self.0, at: 0 }
    }

    /// It was nested deeper than [`MAX_DEPTH`].
    pub fn is_flattened(&self) -> bool {
        self.0.is_flattened
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        size_of::<Tape>() + size_of_val(&*self.0.slots) + self.0.text.len()
    }

    /// The SHA-256 of a string's own bytes, or of any other value with sorted keys and no spaces. It is computed once.
    pub fn digest(&self) -> [u8; 32] {
        *self.0.digest.get_or_init(|| self.root().digest())
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.root().is_string() == other.root().is_string() && self.digest() == other.digest()
    }
}

impl Eq for Json {}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.root().fmt(f)
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One value inside a [`Json`].
#[derive(Clone, Copy)]
pub struct Node<'a> {
    tape: &'a Tape,
    at: usize,
}

impl<'a> Node<'a> {
    fn slot(self) -> Slot {
        self.tape.slots.get(self.at).copied().unwrap_or(Slot { text_end: 0, packed: 0 })
    }

    fn text_start(self) -> usize {
        self.at.checked_sub(1).map_or(0, |before| self.tape.slots[before].text_end as usize)
    }

    fn own_text(self) -> &'a str {
        &self.tape.text[self.text_start()..self.slot().text_end as usize]
    }

    fn children(self, of: SlotKind) -> impl Iterator<Item = Self> + Clone {
        let end = self.at + if self.slot().tag() == of { self.count() } else { 0 };
        let within = move |at| (at < end).then_some(Self { at, ..self });
        std::iter::successors(within(self.at + 1), move |child| within(child.at + child.count()))
    }

    /// Its place among all the nodes and keys of its [`Json`], in the order of the text.
    pub fn position(self) -> usize {
        self.at
    }

    /// How many nodes and keys it has, itself included.
    pub fn count(self) -> usize {
        (self.slot().packed >> 3) as usize + 1
    }

    /// About how many bytes it has as text. It is never more than that.
    pub fn size(self) -> usize {
        let last = Self { at: self.at + self.count() - 1, ..self };
        last.slot().text_end as usize - self.text_start() + self.count() - 1
    }

    pub fn is_null(self) -> bool {
        self.slot().tag() == SlotKind::Null
    }

    pub fn is_number(self) -> bool {
        self.slot().tag() == SlotKind::Number
    }

    pub fn is_string(self) -> bool {
        self.slot().tag() == SlotKind::String
    }

    pub fn is_array(self) -> bool {
        self.slot().tag() == SlotKind::Array
    }

    pub fn is_object(self) -> bool {
        self.slot().tag() == SlotKind::Object
    }

    pub fn as_bool(self) -> Option<bool> {
        let tag = self.slot().tag();
        matches!(tag, SlotKind::True | SlotKind::False).then_some(tag == SlotKind::True)
    }

    pub fn as_str(self) -> Option<&'a str> {
        self.is_string().then(|| self.own_text())
    }

    /// A string, or a number or boolean as `serde_json` spells it, so that `1.50` and `1.5` are one value.
    pub fn text(self) -> Option<Cow<'a, str>> {
        let text = self.own_text();
        Some(match self.slot().tag() {
            SlotKind::Null | SlotKind::Array | SlotKind::Object => return None,
            SlotKind::True => "true".into(),
            SlotKind::False => "false".into(),
            SlotKind::Number
                if text.len() > 18 || !text.bytes().all(|byte| byte.is_ascii_digit()) =>
            {
                text.parse().map_or(text.into(), |it: serde_json::Number| it.to_string().into())
            }
            SlotKind::Number | SlotKind::String => text.into(),
        })
    }

    /// Empty unless it is an array.
    pub fn items(self) -> impl Iterator<Item = Self> + Clone {
        self.children(SlotKind::Array)
    }

    /// Empty unless it is an object.
    pub fn members(self) -> impl Iterator<Item = (&'a str, Self)> + Clone {
        let mut children = self.children(SlotKind::Object);
        std::iter::from_fn(move || Some((children.next()?.own_text(), children.next()?)))
    }

    /// Of a repeated key, the last. It looks at every member.
    pub fn get(self, key: &str) -> Option<Self> {
        self.members().filter(|(own, _)| *own == key).last().map(|(_, value)| value)
    }

    /// RFC 6901.
    pub fn pointer(self, pointer: &str) -> Option<Self> {
        pointer.split('/').skip(1).try_fold(self, |node, step| match node.is_array() {
            true => node.items().nth(step.parse().ok()?),
            false => node.get(&step.replace("~1", "/").replace("~0", "~")),
        })
    }

    /// Every string, number and boolean below it, without the keys.
    pub fn scalars(self) -> impl Iterator<Item = Cow<'a, str>> {
        // For each open array or object: where it ends and, for an object, where its next key is.
        let mut open: Vec<(usize, Option<usize>)> = Vec::new();
        (self.at..self.at + self.count()).filter_map(move |at| {
            let node = Self { at, ..self };
            while open.pop_if(|(end, _)| *end <= at).is_some() {}
            if let Some((_, Some(key))) = open.last_mut().filter(|(_, key)| *key == Some(at)) {
                *key += 1 + Self { at: at + 1, ..self }.count();
                return None;
            }
            if node.count() > 1 {
                open.push((at + node.count(), node.is_object().then_some(at + 1)));
            }
            node.text()
        })
    }

    /// For values that are known to be small.
    pub fn to_value(self) -> Value {
        serde_json::to_value(self).expect("every key is a string")
    }

    pub fn to_json(self) -> Json {
        let mut builder = JsonBuilder::default();
        builder.node(self);
        builder.finish()
    }
}
