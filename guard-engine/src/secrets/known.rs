//! Finds and masks the secrets of one agent's environment. They are kept in memory only.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};

use super::NamedSecret;
use super::spellings::spellings;
use crate::json::{Json, JsonBuilder, Node};

/// Of one agent. Past either, the secret that was met longest ago is forgotten.
const MOST_SECRETS: usize = 256;
const MOST_SECRET_BYTES: usize = 64 << 10;

/// Cheap to clone.
#[derive(Clone, Default)]
pub struct KnownSecrets(Option<Arc<SecretSearch>>);

struct SecretSearch {
    /// Newest first.
    secrets: Vec<NamedSecret>,
    patterns: AhoCorasick,
    /// The secret that each pattern spells.
    owners: Vec<usize>,
}

impl KnownSecrets {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn add(&mut self, new: Vec<NamedSecret>) {
        let known = self.0.as_ref().map_or(&[][..], |it| &it.secrets);
        if new.iter().all(|it| known.contains(it)) {
            return;
        }
        let (mut seen, mut bytes) = (BTreeSet::new(), 0);
        let all = new.iter().chain(known).filter(|it| seen.insert(&it.value)).take(MOST_SECRETS);
        let secrets = Vec::from_iter(all.cloned().take_while(|it| {
            bytes += it.value.len();
            bytes <= MOST_SECRET_BYTES
        }));
        let each = secrets.iter().enumerate();
        let (owners, texts): (Vec<_>, Vec<_>) = each
            .flat_map(|(at, it)| spellings(&it.value).into_iter().map(move |it| (at, it)))
            .unzip();
        // A host name loses its case.
        let patterns = AhoCorasick::builder()
            .ascii_case_insensitive(true)
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(texts)
            .expect("the patterns are far below the library's limits");
        self.0 = Some(Arc::new(SecretSearch { secrets, patterns, owners }));
    }

    /// Adds the names of those that it masked to `names`. The work is linear in the text's length.
    pub fn mask<'a>(&self, text: &'a str, names: &mut BTreeSet<String>) -> Cow<'a, str> {
        let Some(search) = self.0.as_ref().filter(|_| !text.is_empty()) else { return text.into() };
        let (mut masked, mut at) = (String::new(), 0);
        for (range, owner) in search.find(text) {
            let name = &search.secrets[owner].name;
            names.insert(name.clone());
            if range.start >= at {
                masked.extend([
                    &text[at..text.floor_char_boundary(range.start)],
                    "[masked $",
                    name,
                    "]",
                ]);
            }
            at = at.max(text.ceil_char_boundary(range.end));
        }
        if at == 0 { text.into() } else { (masked + &text[at..]).into() }
    }

    /// In every key and string.
    pub fn mask_json(&self, json: &mut Json, names: &mut BTreeSet<String>) {
        let (mut own, mut copy) = (BTreeSet::new(), JsonBuilder::default());
        self.copy(json.root(), &mut copy, &mut own);
        if !own.is_empty() {
            *json = copy.finish();
            names.append(&mut own);
        }
    }

    fn copy(&self, node: Node, to: &mut JsonBuilder, names: &mut BTreeSet<String>) {
        if let Some(text) = node.as_str() {
            to.string(&self.mask(text, names));
        } else if node.is_array() {
            to.open_array();
            node.items().for_each(|item| self.copy(item, to, names));
            to.close();
        } else if node.is_object() {
            to.open_object();
            for (key, value) in node.members() {
                to.string(&self.mask(key, names));
                self.copy(value, to, names);
            }
            to.close();
        } else {
            to.node(node);
        }
    }
}

impl SecretSearch {
    /// By their starts. They may overlap.
    fn find(&self, text: &str) -> Vec<(Range<usize>, usize)> {
        let search = |bytes: &[u8]| {
            let found = self.patterns.find_iter(bytes);
            Vec::from_iter(found.map(|it| (it.range(), self.owners[it.pattern().as_usize()])))
        };
        let mut found = search(text.as_bytes());
        let joined = Vec::from_iter(joined_bytes(text).map(|(byte, _)| byte));
        if joined.len() < text.len() {
            let (mut places, mut next) = (joined_bytes(text).map(|(_, place)| place), 0);
            for (range, owner) in search(&joined) {
                let (first, last) = (places.nth(range.start - next), places.nth(range.len() - 2));
                found.extend(first.zip(last).map(|(first, last)| (first.start..last.end, owner)));
                next = range.end;
            }
            found.sort_unstable_by_key(|(range, _)| range.start);
        }
        found
    }
}

/// The text without its percent-encoding, and without the gaps that tools put into long base64 and hex. Each byte comes
/// with its place in the text.
fn joined_bytes(text: &str) -> impl Iterator<Item = (u8, Range<usize>)> {
    let (bytes, mut at) = (text.as_bytes(), 0);
    std::iter::from_fn(move || {
        loop {
            let (start, rest) = (at, bytes.get(at..)?);
            let (byte, length) = match *rest {
                [] => return None,
                [b'%', high, low, ..] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => {
                    (percent_encoding::percent_decode(&rest[..3]).next(), 3)
                }
                [b'\\', b'n', ..] | [b'\\', b'x', ..] => (None, 2),
                [byte, ..] => ((!byte.is_ascii_whitespace()).then_some(byte), 1),
            };
            at += length;
            if let Some(byte) = byte {
                return Some((byte, start..at));
            }
        }
    })
}
