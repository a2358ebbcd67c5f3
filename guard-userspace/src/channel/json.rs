//! Reads JSON that another program will also read, so that both see the same thing.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// Refuses repeated keys, which parsers resolve differently. Errors never quote the input.
pub fn parse(text: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(&mend_surrogates(text)).map(|Unambiguous(value)| value)
}

/// JavaScript writes half a surrogate pair whenever it cuts a string inside an emoji. That reads as U+FFFD.
fn mend_surrogates(text: &[u8]) -> Cow<'_, [u8]> {
    let unit = |at: usize| {
        let digits = text.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut mended = Cow::Borrowed(text);
    let mut resume = 0;
    for at in memchr::memchr_iter(b'\\', text) {
        if at < resume {
            continue;
        }
        resume = at + 2;
        match unit(at) {
            Some(0xd800..=0xdbff) if matches!(unit(at + 6), Some(0xdc00..=0xdfff)) => {
                resume = at + 12;
            }
            Some(0xd800..=0xdfff) => mended.to_mut()[at + 2..at + 6].copy_from_slice(b"fffd"),
            _ => {}
        }
    }
    mended
}

struct Unambiguous(Value);

impl<'de> Deserialize<'de> for Unambiguous {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(UnambiguousVisitor).map(Self)
    }
}

struct UnambiguousVisitor;

impl<'de> Visitor<'de> for UnambiguousVisitor {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut array = Vec::new();
        while let Some(Unambiguous(item)) = items.next_element()? {
            array.push(item);
        }
        Ok(array.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some((key, Unambiguous(value))) = members.next_entry()? {
            if object.insert(key, value).is_some() {
                return Err(de::Error::custom("a key is repeated"));
            }
        }
        Ok(object.into())
    }
}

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

    pub fn of(text: &[u8]) -> Value {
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

    pub fn finish(mut self) -> Value {
        self.end_member();
        self.members.into()
    }

    fn keep(&mut self, byte: u8) {
        if self.depth == 1 && self.member.len() < Self::MAX_MEMBER {
            self.member.push(byte);
        }
    }

    fn end_member(&mut self) {
        if self.members.len() < Self::MAX_MEMBERS
            && let Ok(Value::Object(member)) = parse(&[b"{", &self.member[..], b"}"].concat())
        {
            self.members.extend(member);
        }
        self.member.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_repeated_key_is_refused_at_any_depth_however_it_is_spelled() {
        assert!(parse(br#"[{"p":{"to":1,"t\u006f":2}}]"#).is_err());
        assert!(parse(br#"{"to":{"to":1}}"#).is_ok());
    }

    #[test]
    fn half_a_surrogate_pair_is_read_as_the_replacement_character() {
        let parsed = parse(br#"["a\ud83d", "\ude00\ud83d\ude00", "\\ud83d"]"#).unwrap();
        assert_eq!(parsed, json!(["a\u{fffd}", "\u{fffd}😀", "\\ud83d"]));
    }

    #[test]
    fn an_outline_finds_the_id_of_broken_json() {
        assert_eq!(Outline::of(br#"{"result":{"id":1,"x":NaN},"id":2}"#)["id"], 2);
        assert_eq!(Outline::of(br#"{"id":"a","result":{"text":"cut"#)["id"], "a");
        assert_eq!(Outline::of(b"Server started"), json!({}));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn parsing_and_outlining_agree_with_the_plain_parser(text in r#"[\\"{}\[\],:ud8é]{0,20}"#, number: i64, size in 1..9usize) {
            let value = json!({"a": [{"id": text}, number, 0.5, null, true], "id": text, "z": {}});
            let bytes = value.to_string().into_bytes();
            prop_assert_eq!(parse(&bytes).unwrap(), value);
            let mut outline = Outline::default();
            bytes.chunks(size).for_each(|chunk| outline.push(chunk));
            prop_assert_eq!(outline.finish(), json!({"a": 0, "id": text, "z": 0}));
        }
    }
}
