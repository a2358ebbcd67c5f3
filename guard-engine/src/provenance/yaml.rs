//! Reads text as YAML, if that hides none of its words.

use std::cell::Cell;

use saphyr_parser::{Event, Input, Parser};

use crate::budget::{Budget, OverBudget};
use crate::json::{Json, JsonBuilder, Node};

/// Deeper YAML is read as text.
const MAX_DEPTH: usize = 64;
/// The parser keeps the tokens of a whole `[…]` or `{…}` before it gives out the first, at some 250 bytes for each of
/// these marks.
const MOST_PENDING_MARKS: usize = 16 << 10;
const MARKS: [char; 13] = ['\'', ',', ':', '[', ']', '{', '}', '?', '&', '*', '!', '"', '#'];
/// A node's slot, and its share of the check for repeated keys.
const NODE_BYTES: usize = 16;

/// One list or mapping, and what may be its comments: a parser drops those, but a model reads them.
///
/// Anchors and tags would hide words in the same way, so text that has them is not taken for YAML.
pub fn parse<'a>(
    text: &'a str,
    budget: &Budget,
) -> Result<Option<(Json, impl Iterator<Item = &'a str> + use<'a>)>, OverBudget> {
    // Every list and mapping has one of these, and starting the parser is slow.
    if !text.contains([':', '-', '[', '{', '?']) {
        return Ok(None);
    }
    let pending = Cell::new(0);
    let built = if text.len() <= MOST_PENDING_MARKS {
        build(Parser::new_from_str(text), &pending, budget)
    } else {
        let mut has_bracket = false;
        let counted = text.chars().take_while(|c| {
            has_bracket |= matches!(c, '[' | '{');
            pending.set(pending.get() + usize::from(has_bracket && MARKS.contains(c)));
            pending.get() <= MOST_PENDING_MARKS
        });
        build(Parser::new_from_iter(counted), &pending, budget)
    };
    if pending.get() > MOST_PENDING_MARKS {
        return Err(OverBudget);
    }
    Ok(built?.filter(|(document, _)| has_plain_keys(document.root())).map(|(document, hashes)| {
        let commented = text.matches('#').count() > hashes;
        let lines = commented.then(|| text.lines()).into_iter().flatten();
        (document, lines.filter_map(|line| Some(line.split_once('#')?.1)))
    }))
}

/// Also counts the `#` inside scalars.
fn build<'a>(
    parser: Parser<'a, impl Input>,
    pending: &Cell<usize>,
    budget: &Budget,
) -> Result<Option<(Json, usize)>, OverBudget> {
    let (mut builder, mut hashes, mut roots) = (JsonBuilder::default(), 0, 0);
    // For each open mapping, whether a key is due.
    let mut open: Vec<Option<bool>> = Vec::new();
    for event in parser {
        if pending.get() > MOST_PENDING_MARKS {
            break;
        }
        pending.set(0);
        let Ok((event, _)) = event else { return Ok(None) };
        let is_key = open.last() == Some(&Some(true));
        match &event {
            Event::SequenceStart(..) | Event::MappingStart(..) if open.len() == MAX_DEPTH => {
                return Err(OverBudget);
            }
            Event::SequenceStart(0, None) | Event::MappingStart(0, None) if !is_key => {
                roots += usize::from(open.is_empty())
            }
            Event::Scalar(scalar, _, 0, None) if !open.is_empty() => {
                hashes += scalar.matches('#').count();
                budget.hold(scalar.len())?;
                builder.string(scalar);
            }
            Event::SequenceEnd | Event::MappingEnd => {
                open.pop();
                builder.close();
                continue;
            }
            Event::StreamStart | Event::StreamEnd => continue,
            Event::DocumentStart(_) | Event::DocumentEnd => continue,
            _ => return Ok(None),
        }
        budget.hold(NODE_BYTES)?;
        budget.spend(4 * NODE_BYTES)?;
        open.last_mut().into_iter().flatten().for_each(|is_due| *is_due = !*is_due);
        match event {
            Event::SequenceStart(..) => {
                builder.open_array();
                open.push(None);
            }
            Event::MappingStart(..) => {
                builder.open_object();
                open.push(Some(true));
            }
            _ => {}
        }
    }
    Ok((roots == 1 && open.is_empty()).then(|| (builder.finish(), hashes)))
}

/// A repeated key shows that free text was written to look like a field.
fn has_plain_keys(node: Node) -> bool {
    let mut keys = Vec::from_iter(node.members().map(|(key, _)| key));
    keys.sort_unstable();
    keys.windows(2).all(|pair| pair[0] != pair[1])
        && node.items().chain(node.members().map(|(_, value)| value)).all(has_plain_keys)
}
