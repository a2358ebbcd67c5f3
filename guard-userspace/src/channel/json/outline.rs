//! What can be told of a message that cannot be read.

use serde_json::{Map, Value};

use super::view::{JsonText, read};

/// The outermost members of an object that is too large or too broken to parse, so that it can still be answered.
#[derive(Default)]
pub struct Outline {
    members: Map<String, Value>,
    /// The member being read, with `0` for whatever is nested in it.
    member: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Outline {
    const MAX_MEMBERS: usize = 32;
    const MAX_MEMBER: usize = 1024;

    pub fn of(text: &[u8]) -> JsonText {
        let mut outline = Self::default();
        outline.push(text);
        outline.finish()
    }

    pub fn push(&mut self, mut text: &[u8]) {
        while let Some((&byte, rest)) = text.split_first() {
            text = rest;
            if self.in_string {
                self.keep(byte);
                self.in_string = self.escaped || byte != b'"';
                self.escaped = !self.escaped && byte == b'\\';
                if self.in_string && !self.escaped && self.depth != 1 {
                    text = &text[memchr::memchr2(b'"', b'\\', text).unwrap_or(text.len())..];
                }
                continue;
            }
            match byte {
                b'{' | b'[' => {
                    self.keep(b'0');
                    self.depth += 1;
                }
                b'}' | b']' | b',' => {
                    if self.depth == 1 {
                        self.end_member();
                    }
                    self.depth = self.depth.saturating_sub((byte != b',').into());
                }
                _ => {
                    self.keep(byte);
                    self.in_string = byte == b'"';
                }
            }
        }
    }

    pub fn finish(mut self) -> JsonText {
        self.end_member();
        JsonText::of(&self.members)
    }

    fn keep(&mut self, byte: u8) {
        if self.depth == 1 && self.member.len() < Self::MAX_MEMBER {
            self.member.push(byte);
        }
    }

    fn end_member(&mut self) {
        if self.members.len() < Self::MAX_MEMBERS
            && !self.member.is_empty()
            && let Ok(member) = read(&[b"{", &self.member[..], b"}"].concat())
            && let Value::Object(member) = member.to_json().root().to_value()
        {
            self.members.extend(member);
        }
        self.member.clear();
    }
}
