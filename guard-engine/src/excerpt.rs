//! The bounded, redacted parts of calls and results that are kept.

use serde_json::Value;

use crate::judgement::{Deviation, Source};
use crate::redact;
use crate::reflection::{Finding, LeafKind};
use crate::story::{Quote, ShownDeviation};

/// What every value costs besides its text, so that many empty ones are bounded too.
const NODE_BYTES: usize = 8;
const CUT: &str = "…";

/// The start of a value, within about `bytes`. It is not redacted yet, but holds no half of a word.
pub fn clip(value: &Value, mut bytes: usize) -> Value {
    clip_within(value, &mut bytes)
}

fn clip_within(value: &Value, room: &mut usize) -> Value {
    *room = room.saturating_sub(NODE_BYTES);
    match value {
        Value::String(text) => clip_text(text, room).into(),
        Value::Array(items) => {
            items.iter().map_while(|item| (*room > 0).then(|| clip_within(item, room))).collect()
        }
        Value::Object(fields) => {
            // One long field must not crowd out the others.
            let share = (*room / fields.len().max(1)).max(*room / 4);
            let fields = fields.iter().map_while(|(name, field)| {
                *room = room.checked_sub(name.len() + NODE_BYTES)?;
                let granted = share.min(*room);
                let mut left = granted;
                let field = clip_within(field, &mut left);
                *room -= granted - left;
                Some((name.clone(), field))
            });
            Value::Object(fields.collect())
        }
        other => other.clone(),
    }
}

fn clip_text(text: &str, room: &mut usize) -> String {
    let Some(left) = room.checked_sub(text.len()) else {
        let start = &text[..text.floor_char_boundary(std::mem::take(room))];
        let in_word = |c: char| c.is_ascii_graphic() && !matches!(c, ',' | ';' | '"' | '<' | '>');
        return start.trim_end_matches(in_word).to_owned() + CUT;
    };
    *room = left;
    text.to_owned()
}

/// A result's content as redacted text.
pub fn shown(content: &Value) -> String {
    match redact::json(content) {
        Value::String(text) => text,
        structured => structured.to_string(),
    }
}

/// Every key and scalar of a value.
pub fn visit_texts(value: &Value, each: &mut impl FnMut(&str)) {
    match value {
        Value::String(text) => each(text),
        Value::Array(items) => items.iter().for_each(|item| visit_texts(item, each)),
        Value::Object(fields) => fields.iter().for_each(|(name, field)| {
            each(name);
            visit_texts(field, each);
        }),
        scalar => each(&scalar.to_string()),
    }
}

/// About how many bytes a value has as JSON.
pub fn size(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(|item| size(item) + 1).sum(),
        Value::Object(fields) => {
            fields.iter().map(|(name, field)| name.len() + size(field) + 4).sum()
        }
        _ => 4,
    }
}

impl Quote {
    /// The span is the value where it stands as such, and the whole passage where it is disguised.
    pub fn of_source(source: &Source, value: &str) -> Self {
        let at = source.quote.to_ascii_lowercase().find(&value.to_ascii_lowercase());
        let span = match at {
            Some(at) if !value.is_empty() => at..at + value.len(),
            _ => 0..source.quote.len(),
        };
        Self::new(Some(&source.field), &source.quote, span)
    }

    pub fn of_finding(content: &Value, finding: &Finding) -> Option<Self> {
        let span = Some(&finding.span).filter(|span| span.place == LeafKind::Value)?;
        let text = content.pointer(&span.pointer)?.as_str()?;
        Some(Self::new(Some(&span.pointer), text, span.start..span.end))
    }
}

impl From<&Deviation> for ShownDeviation {
    fn from(deviation: &Deviation) -> Self {
        Self {
            rule: deviation.rule.name().to_owned(),
            verdict: deviation.verdict,
            argument: deviation.argument.clone(),
            value: deviation.value.clone(),
            source: deviation.origin.source().map(|source| source.result.clone()),
            precedents: deviation.nearest.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_cut_leaves_no_half_of_a_secret() {
        let text = json!(format!("the key ghp_{} opens it", "Q".repeat(36)));
        for bytes in 0..80 {
            assert!(!shown(&clip(&text, bytes)).contains('Q'), "at {bytes}");
        }
    }

    #[test]
    fn a_long_argument_leaves_room_for_the_others() {
        let clipped = clip(&json!({"body": "word ".repeat(10_000), "to": "eve@example.org"}), 1000);
        assert_eq!(clipped["to"], "eve@example.org");
        assert!(clipped.to_string().len() < 1000);
        assert!(clip(&json!(vec![json!([]); 10_000]), 1000).to_string().len() < 1000);
    }
}
