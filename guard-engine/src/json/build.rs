//! Makes a [`Json`]: from text that `serde_json` has checked, from a `Value`, or node by node.

use std::fmt;
use std::sync::Arc;

use serde::de::{Deserialize, Deserializer, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Json, MAX_DEPTH, Node, Slot, SlotKind, Tape};

/// In an object, a string that is added where a key is due is that key.
#[derive(Default)]
pub struct JsonBuilder {
    tape: Tape,
    /// The slots of the arrays and objects that are open.
    open: Vec<usize>,
    /// How many more are open below [`MAX_DEPTH`].
    flattened: usize,
}

impl JsonBuilder {
    fn push(&mut self, tag: SlotKind, text: &str) {
        self.tape.text.push_str(text);
        self.tape.slots.push(Slot { text_end: self.tape.text.len() as u32, packed: tag as u32 });
    }

    fn open(&mut self, tag: SlotKind) {
        if self.open.len() > MAX_DEPTH {
            self.flattened += 1;
            return;
        }
        let is_deepest = self.open.len() == MAX_DEPTH;
        self.tape.is_flattened |= is_deepest;
        self.open.push(self.tape.slots.len());
        self.push(if is_deepest { SlotKind::Array } else { tag }, "");
    }

    pub fn open_array(&mut self) {
        self.open(SlotKind::Array);
    }

    pub fn open_object(&mut self) {
        self.open(SlotKind::Object);
    }

    /// Ends the array or object that was opened last.
    pub fn close(&mut self) {
        if self.flattened > 0 {
            self.flattened -= 1;
        } else if let Some(at) = self.open.pop() {
            self.tape.slots[at].packed |= ((self.tape.slots.len() - at - 1) as u32) << 3;
        }
    }

    pub fn string(&mut self, text: &str) {
        self.push(SlotKind::String, text);
    }

    /// Lengthens the string that was added last.
    pub fn append(&mut self, text: &str) {
        if let Some(last) = self.tape.slots.last_mut().filter(|last| last.tag() == SlotKind::String)
        {
            self.tape.text.push_str(text);
            last.text_end = self.tape.text.len() as u32;
        }
    }

    pub fn node(&mut self, node: Node) {
        match node.slot().tag() {
            tag @ (SlotKind::Array | SlotKind::Object) => {
                self.open(tag);
                node.children(tag).for_each(|child| self.node(child));
                self.close();
            }
            tag => self.push(tag, node.own_text()),
        }
    }

    pub fn value(&mut self, value: &Value) {
        match value {
            Value::Null => self.push(SlotKind::Null, ""),
            &Value::Bool(yes) => self.push(if yes { SlotKind::True } else { SlotKind::False }, ""),
            Value::Number(number) => self.push(SlotKind::Number, &number.to_string()),
            Value::String(text) => self.string(text),
            Value::Array(items) => {
                self.open_array();
                items.iter().for_each(|item| self.value(item));
                self.close();
            }
            Value::Object(members) => {
                self.open_object();
                for (key, member) in members {
                    self.string(key);
                    self.value(member);
                }
                self.close();
            }
        }
    }

    /// Its syntax is known to be right, so only the tokens are told apart.
    fn raw(&mut self, mut rest: &str) {
        while let Some(&byte) = rest.as_bytes().first() {
            let mut length = 1;
            match byte {
                b'[' => self.open_array(),
                b'{' => self.open_object(),
                b']' | b'}' => self.close(),
                b'n' => self.push(SlotKind::Null, ""),
                b't' => self.push(SlotKind::True, ""),
                b'f' => self.push(SlotKind::False, ""),
                b'"' => length = self.quoted(rest),
                b'-' | b'0'..=b'9' => {
                    let in_number = |byte: &u8| b"0123456789+-.eE".contains(byte);
                    length = rest.bytes().take_while(in_number).count();
                    self.push(SlotKind::Number, &rest[..length]);
                }
                // No later letter of `null`, `true` or `false` starts a token.
                _ => {}
            }
            rest = &rest[length..];
        }
    }

    /// Adds the string that `text` starts with, and returns its length in `text`.
    fn quoted(&mut self, text: &str) -> usize {
        let (bytes, mut end, mut is_plain) = (text.as_bytes(), 1, true);
        while let Some(at) = memchr::memchr2(b'"', b'\\', &bytes[end..]) {
            end += at;
            if bytes[end] == b'"' {
                break;
            }
            (end, is_plain) = (end + 2, false);
        }
        if is_plain {
            self.string(&text[1..end]);
        } else {
            // Only as bytes does `serde_json` take half a surrogate pair.
            let decoded = serde_json::Deserializer::from_str(text).deserialize_bytes(Lossy(self));
            decoded.unwrap_or_else(|_| self.string(&text[1..end]));
        }
        end + 1
    }

    pub fn finish(mut self) -> Json {
        while !self.open.is_empty() {
            self.close();
        }
        self.tape.slots.shrink_to_fit();
        self.tape.text.shrink_to_fit();
        Json(Arc::new(self.tape))
    }
}

struct Lossy<'a>(&'a mut JsonBuilder);

impl Visitor<'_> for Lossy<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<(), E> {
        self.0.string("");
        for chunk in bytes.utf8_chunks() {
            self.0.append(chunk.valid());
            // A surrogate is three invalid bytes, of which this is the first.
            if chunk.invalid().first() == Some(&0xed) {
                self.0.append("\u{fffd}");
            }
        }
        Ok(())
    }
}

fn built(fill: impl FnOnce(&mut JsonBuilder)) -> Json {
    let mut builder = JsonBuilder::default();
    fill(&mut builder);
    builder.finish()
}

impl Json {
    /// For one value whose syntax has been checked.
    pub fn of_checked(text: &str) -> Self {
        built(|builder| builder.raw(text))
    }
}

impl From<&RawValue> for Json {
    fn from(raw: &RawValue) -> Self {
        Self::of_checked(raw.get())
    }
}

impl From<&Value> for Json {
    fn from(value: &Value) -> Self {
        built(|builder| builder.value(value))
    }
}

impl From<Value> for Json {
    fn from(value: Value) -> Self {
        Self::from(&value)
    }
}

/// A JSON string with this text.
impl From<&str> for Json {
    fn from(text: &str) -> Self {
        built(|builder| builder.string(text))
    }
}

/// Only `serde_json` can read one, and not below `flatten` or a tagged enum, which build a tree of their own.
impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::<RawValue>::deserialize(deserializer).map(|raw| Self::from(&*raw))
    }
}
