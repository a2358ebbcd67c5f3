//! JSON as text that is known to be valid.

use std::borrow::Cow;
use std::fmt;
use std::hash::{BuildHasher, RandomState};

use guard_engine::json::Json;
use serde::{Serialize, de};
use serde_json::Value;
use serde_json::value::RawValue;

/// Refuses repeated keys, which parsers resolve differently. Errors never quote the input.
pub fn read(text: &[u8]) -> serde_json::Result<JsonView<'_>> {
    let view = JsonView::from(serde_json::from_slice::<&RawValue>(text)?);
    if repeats_a_key(view.0) { Err(de::Error::custom("a key is repeated")) } else { Ok(view) }
}

/// Keys are compared by a hash with a random seed, which takes less memory than the shortest of them.
fn repeats_a_key(mut rest: &str) -> bool {
    let (hasher, mut keys, mut objects) = (RandomState::new(), Vec::new(), Vec::new());
    while let Some(at) = memchr::memchr3(b'{', b'}', b'"', rest.as_bytes()) {
        let mut length = 1;
        match rest.as_bytes()[at] {
            b'{' => objects.push(keys.len()),
            b'}' => {
                let start = objects.pop().unwrap_or_default();
                keys[start..].sort_unstable();
                if keys[start..].windows(2).any(|pair| pair[0] == pair[1]) {
                    return true;
                }
                keys.truncate(start);
            }
            _ => {
                let string = first_value(&rest[at..]);
                length = string.0.len();
                if rest[at + length..].trim_ascii_start().starts_with(':') {
                    keys.push(hasher.hash_one(string.text()));
                }
            }
        }
        rest = &rest[at + length..];
    }
    false
}

/// The text is valid, so its end is found without checking it again.
fn first_value(text: &str) -> JsonView<'_> {
    let bytes = text.as_bytes();
    let (mut at, mut depth) = (0, 0);
    if !matches!(bytes[0], b'"' | b'[' | b'{') {
        let is_past = |byte: &u8| matches!(byte, b',' | b']' | b'}') || byte.is_ascii_whitespace();
        return JsonView(&text[..bytes.iter().position(is_past).unwrap_or(bytes.len())]);
    }
    loop {
        match bytes[at] {
            b'"' => at = closing_quote(bytes, at),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
        if depth == 0 {
            return JsonView(&text[..at]);
        }
    }
}

fn closing_quote(bytes: &[u8], mut at: usize) -> usize {
    loop {
        at += 1 + memchr::memchr(b'"', &bytes[at + 1..]).expect("a view is valid JSON");
        if bytes[..at].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 0 {
            return at;
        }
    }
}

/// One value in a text. Each look inside it reads all of it, so a caller must neither recurse without a bound nor
/// look once for each of its parts.
#[derive(Clone, Copy, Debug)]
pub struct JsonView<'a>(&'a str);

impl<'a> JsonView<'a> {
    pub const NULL: Self = Self("null");

    pub fn source(self) -> &'a str {
        self.0
    }

    pub fn is_null(self) -> bool {
        self.0 == "null"
    }

    pub fn is_true(self) -> bool {
        self.0 == "true"
    }

    pub fn is_number(self) -> bool {
        matches!(self.0.as_bytes(), [b'-' | b'0'..=b'9', ..])
    }

    pub fn is_string(self) -> bool {
        self.0.starts_with('"')
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub fn as_u64(self) -> Option<u64> {
        self.0.parse().ok()
    }

    pub fn as_str(self) -> Option<Cow<'a, str>> {
        let inside = self.0.strip_prefix('"')?.strip_suffix('"')?;
        if !inside.contains('\\') {
            return Some(inside.into());
        }
        let with_half_a_pair = || self.to_json().root().as_str().map(str::to_owned);
        serde_json::from_str(self.0).ok().or_else(with_half_a_pair).map(Cow::Owned)
    }

    /// Empty unless it is a string.
    pub fn text(self) -> Cow<'a, str> {
        self.as_str().unwrap_or_default()
    }

    /// Null unless it is a string or a number, as an id is.
    pub fn to_id(self) -> Value {
        if self.is_string() || self.is_number() {
            self.to_json().root().to_value()
        } else {
            Value::Null
        }
    }

    pub fn to_json(self) -> Json {
        Json::of_checked(self.0)
    }

    pub fn to_raw(self) -> &'a RawValue {
        serde_json::from_str(self.0).expect("a view is valid JSON")
    }

    fn children(self, opening: char) -> impl Iterator<Item = Self> + Clone {
        let mut rest = self.0.strip_prefix(opening).unwrap_or("]");
        std::iter::from_fn(move || {
            rest = rest.trim_start_matches([',', ':', ' ', '\t', '\n', '\r']);
            if rest.starts_with([']', '}']) {
                return None;
            }
            let child = first_value(rest);
            rest = &rest[child.0.len()..];
            Some(child)
        })
    }

    /// Empty unless it is an array.
    pub fn items(self) -> impl Iterator<Item = Self> + Clone {
        self.children('[')
    }

    /// Empty unless it is an object.
    pub fn members(self) -> impl Iterator<Item = (Cow<'a, str>, Self)> + Clone {
        let mut children = self.children('{');
        std::iter::from_fn(move || Some((children.next()?.text(), children.next()?)))
    }

    pub fn member(self, key: &str) -> Option<Self> {
        self.members().find(|(own, _)| own == key).map(|(_, value)| value)
    }

    /// Null if it is missing.
    pub fn get(self, key: &str) -> Self {
        self.member(key).unwrap_or(Self::NULL)
    }

    /// Several members in one look.
    pub fn pick<const N: usize>(self, keys: [&str; N]) -> [Self; N] {
        let mut found = [Self::NULL; N];
        for (key, value) in self.members() {
            if let Some(at) = keys.iter().position(|wanted| *wanted == key) {
                found[at] = value;
            }
        }
        found
    }

    /// With some of its own parts replaced, or `None` if there are none. They must be in the order of the text.
    pub fn replace(self, parts: impl IntoIterator<Item = (Self, JsonText)>) -> Option<JsonText> {
        let (mut text, mut done) = (String::new(), 0);
        for (old, new) in parts {
            let start = old.0.as_ptr().addr() - self.0.as_ptr().addr();
            text.extend([&self.0[done..start], &new.0]);
            done = start + old.0.len();
        }
        (done > 0).then(|| JsonText(text + &self.0[done..]))
    }

    /// With this member changed, if it is there and `change` gives a new value.
    pub fn edit(
        self,
        key: &str,
        change: impl FnOnce(Self) -> Option<JsonText>,
    ) -> Option<JsonText> {
        let old = self.member(key)?;
        self.replace([(old, change(old)?)])
    }

    /// With the items changed for which `change` gives a new value, if there are any.
    pub fn edit_items(self, mut change: impl FnMut(Self) -> Option<JsonText>) -> Option<JsonText> {
        self.replace(self.items().filter_map(|item| Some((item, change(item)?))))
    }

    /// An object with its members, if it has any, and this one.
    pub fn with(self, key: &str, value: impl Into<JsonText>) -> JsonText {
        let Some(old) = self.member(key) else {
            let own = self.members().map(|(key, value)| (key, value.into()));
            return JsonText::object(own.chain([(key.into(), value.into())]));
        };
        self.replace([(old, value.into())]).expect("one part is replaced")
    }

    pub fn without(self, key: &str) -> JsonText {
        JsonText::object(self.members().filter(|(own, _)| own != key))
    }

    /// An array with its items, if it has any, and this one last.
    pub fn with_item(self, item: impl Into<JsonText>) -> JsonText {
        JsonText::array(self.items().map(JsonText::from).chain([item.into()]))
    }
}

impl<'a> From<&'a RawValue> for JsonView<'a> {
    fn from(raw: &'a RawValue) -> Self {
        Self(raw.get())
    }
}

/// Whether it is that string.
impl PartialEq<&str> for JsonView<'_> {
    fn eq(&self, text: &&str) -> bool {
        self.as_str().is_some_and(|own| own == *text)
    }
}

/// The owned form of a [`JsonView`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JsonText(String);

impl JsonText {
    pub fn of(value: &impl Serialize) -> Self {
        Self(serde_json::to_string(value).expect("every key is a string"))
    }

    pub fn array(items: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::joined('[', items.into_iter().map(|item| [item.into().0]), ']')
    }

    pub fn object(members: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Self>)>) -> Self {
        let members = members.into_iter();
        let parts = members.map(|(key, value)| [Self::from(key.as_ref()).0 + ":", value.into().0]);
        Self::joined('{', parts, '}')
    }

    fn joined<const N: usize>(
        opening: char,
        children: impl Iterator<Item = [String; N]>,
        closing: char,
    ) -> Self {
        let mut text = String::from(opening);
        for child in children {
            text.extend((text.len() > 1).then_some(','));
            text.extend(child);
        }
        text.push(closing);
        Self(text)
    }

    pub fn view(&self) -> JsonView<'_> {
        JsonView(&self.0)
    }

    pub fn with(self, key: &str, value: impl Into<Self>) -> Self {
        self.view().with(key, value)
    }

    pub fn into_json(self) -> Json {
        self.view().to_json()
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0.into_bytes()
    }
}

impl fmt::Display for JsonText {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl From<JsonView<'_>> for JsonText {
    fn from(view: JsonView) -> Self {
        Self(view.0.into())
    }
}

impl From<Value> for JsonText {
    fn from(value: Value) -> Self {
        Self::of(&value)
    }
}

/// A JSON string with this text.
impl From<&str> for JsonText {
    fn from(text: &str) -> Self {
        Self::of(&text)
    }
}
