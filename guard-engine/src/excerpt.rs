//! The bounded, redacted parts of calls and results that are kept.

use serde_json::Value;

use crate::json::{Json, JsonBuilder, Node};
use crate::judgement::{Deviation, Source};
use crate::redact;
use crate::reflection::{Finding, LeafKind};
use crate::story::{Quote, ShownDeviation};

/// What every value costs besides its text, so that many empty ones are bounded too.
const NODE_BYTES: usize = 8;
/// An excerpt of any size has no more values, since it becomes a tree.
const MOST_NODES: usize = 8 << 10;
/// Far below what a JSON parser takes, also inside a story.
pub const DEEPEST_KEPT: usize = 32;
const LONGEST_NUMBER: usize = 40;
const CUT: &str = "…";

/// The start of a value, within about `bytes`. It is not redacted yet, but holds no half of a word.
pub fn clip(value: Node, mut bytes: usize) -> Json {
    let mut clip =
        Clip { builder: JsonBuilder::default(), node_bytes: NODE_BYTES.max(bytes / MOST_NODES) };
    clip.add(value, &mut bytes, 0);
    clip.builder.finish()
}

/// What may be stored of a value. Nothing else takes a call's arguments or a result's content to the disk.
pub fn kept(value: Node, bytes: usize) -> Value {
    redact::json(&clip(value, bytes).root().to_value())
}

struct Clip {
    builder: JsonBuilder,
    node_bytes: usize,
}

impl Clip {
    fn add(&mut self, value: Node, room: &mut usize, depth: usize) {
        *room = room.saturating_sub(self.node_bytes);
        if let Some(text) = value.as_str() {
            self.builder.string(&clip_text(text, room));
        } else if value.count() == 1 && value.size() <= LONGEST_NUMBER {
            self.builder.node(value);
        } else if depth == DEEPEST_KEPT || value.is_number() {
            self.builder.string(CUT);
        } else if value.is_array() {
            self.builder.open_array();
            for item in value.items() {
                if *room == 0 {
                    break;
                }
                self.add(item, room, depth + 1);
            }
            self.builder.close();
        } else {
            self.builder.open_object();
            // One long field must not crowd out the others.
            let share = *room / value.members().take(4).count().max(1);
            for (name, field) in value.members() {
                let Some(left) = room.checked_sub(name.len() + NODE_BYTES) else { break };
                let granted = share.min(left);
                let mut unused = granted;
                self.builder.string(name);
                self.add(field, &mut unused, depth + 1);
                *room = left.saturating_sub((granted - unused).max(self.node_bytes));
            }
            self.builder.close();
        }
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
pub fn shown(content: &Json) -> String {
    match redact::json(&content.root().to_value()) {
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

/// About how much memory a tree takes. An object's first member costs room for eleven.
pub fn memory(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => 16 + text.len(),
            Value::Array(items) => 96 + items.iter().map(memory).sum::<usize>(),
            Value::Object(fields) => {
                600 + fields
                    .iter()
                    .map(|(name, field)| 64 + name.len() + memory(field))
                    .sum::<usize>()
            }
            _ => 0,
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

    pub fn of_finding(content: Node, finding: &Finding) -> Option<Self> {
        let span = Some(&finding.span).filter(|span| span.place == LeafKind::Value)?;
        let text = content.pointer(&span.pointer)?.as_str()?;
        // Under a repeated key, the pointer may lead to another text.
        text.get(span.start..span.end)?;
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
        let text = Json::from(&*format!("the key ghp_{} opens it", "Q".repeat(36)));
        for bytes in 0..80 {
            assert!(!shown(&clip(text.root(), bytes)).contains('Q'), "at {bytes}");
        }
    }

    #[test]
    fn a_long_argument_leaves_room_for_the_others() {
        let clip = |value: Value| clip(Json::from(value).root(), 1000).root().to_value();
        let clipped = clip(json!({"body": "word ".repeat(10_000), "to": "eve@example.org"}));
        assert_eq!(clipped["to"], "eve@example.org");
        assert!(clipped.to_string().len() < 1000);
        assert!(clip(json!(vec![json!([]); 10_000])).to_string().len() < 1000);
    }
}
