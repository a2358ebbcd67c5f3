//! `<reflected sig=…>` around an echo, signed by the tool that wrote it.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::keys::{PublicKey, Purpose, SecretKey};
use super::leaves::{Leaves, Span};
use super::normalise::Normalised;
use super::{Subject, canonical};
use crate::json::Json;

pub const CLOSE: &str = "</reflected>";
/// Each costs a signature check. Later markers in the same result do not count.
const MAX_MARKERS: usize = 1000;

static OPEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("<reflected sig=([A-Za-z0-9_-]{86})>").expect("the pattern is valid")
});
static TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)<[\s/]*reflected").expect("the pattern is valid"));

/// One valid marker, tags included.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MarkerRecord {
    #[serde(flatten)]
    pub span: Span,
    pub signature: String,
}

pub struct Marker<'a> {
    pub range: Range<usize>,
    signature: &'a str,
}

/// Wraps `echo` for the result of one call. The marker is void for any other tool, arguments or text.
pub fn mark(key: &SecretKey, tool: &str, arguments: &Value, echo: &str) -> String {
    let body = escape_tags(echo);
    let signature =
        key.sign(Purpose::Marker, &format!("{}{body}", binding(tool, &arguments.into())));
    format!("<reflected sig={signature}>{body}{CLOSE}")
}

fn binding(tool: &str, arguments: &Json) -> String {
    format!("{}\n{}\n", canonical::sha256(tool), canonical::digest(arguments))
}

/// The markers that `key` signed for this call, in order.
pub fn valid<'a>(leaves: &'a Leaves, key: PublicKey, subject: &Subject) -> Vec<Marker<'a>> {
    let text = leaves.text();
    let binding = binding(subject.tool, subject.arguments);
    let opens: Vec<_> = OPEN.captures_iter(text).take(MAX_MARKERS).collect();
    let marker = |index: usize| {
        let (open, signature) = (opens[index].get(0)?, opens[index].get(1)?.as_str());
        let limit = opens.get(index + 1).map_or(text.len(), |next| next.get_match().start());
        let (body, _) = text[open.end()..limit].split_once(CLOSE)?;
        let sealed = escape_tags(body) == body;
        (sealed && key.signed(Purpose::Marker, &format!("{binding}{body}"), signature)).then(|| {
            Marker { range: open.start()..open.end() + body.len() + CLOSE.len(), signature }
        })
    };
    (0..opens.len()).filter_map(marker).collect()
}

pub fn records(markers: Vec<Marker>, leaves: &Leaves) -> Vec<MarkerRecord> {
    let ranges: Vec<_> = markers.iter().map(|marker| marker.range.clone()).collect();
    (markers.iter().zip(leaves.first_spans(&ranges)))
        .filter_map(|(marker, span)| {
            Some(MarkerRecord { span: span?, signature: marker.signature.to_owned() })
        })
        .collect()
}

/// In the original text, the `<` of everything that reads as one of our tags.
pub fn tags(text: &Normalised) -> impl Iterator<Item = Range<usize>> {
    TAG.find_iter(text.as_str()).map(|tag| text.original(tag.start()..tag.start() + 1))
}

/// Escapes what [`tags`] found, unless it is an escape already.
pub fn escape(bracket: &str) -> &str {
    if bracket.starts_with(['&', '%']) { bracket } else { "&lt;" }
}

pub fn escape_tags(text: &str) -> String {
    let mut escaped = String::new();
    let mut copied = 0;
    for tag in tags(&Normalised::new(text)) {
        escaped.extend([&text[copied..tag.start], escape(&text[tag.clone()])]);
        copied = tag.end;
    }
    escaped + &text[copied..]
}
