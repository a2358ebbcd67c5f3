//! Brings what an operator has typed into the spelling that calls and results are looked up by, or refuses it.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use crate::baseline::{Precedent, Tool};
use crate::flow::Flow;
use crate::observation::START;
use crate::values::{DIGEST, digest, normalise};
use crate::{destination, redact};

/// A call's longer value is looked up by its digest.
const LONGEST_PLAIN: usize = 80;
/// A result's longer key is data, and stands in a path as `*`.
const LONGEST_KEY: usize = 40;

/// Something that could never apply.
pub struct Unusable {
    pub typed: String,
    pub cause: &'static str,
}

fn refuse<T>(typed: &str, cause: &'static str) -> Result<T, Unusable> {
    Err(Unusable { typed: typed.to_owned(), cause })
}

pub(super) fn respell(precedent: &mut Precedent) -> Result<(), Unusable> {
    for typed in take(&mut precedent.destinations) {
        precedent.destinations.extend(destinations(&typed)?);
    }
    for digests in precedent.definitions.values_mut() {
        *digests = digests.iter().map(|it| definition(it)).collect::<Result<_, _>>()?;
    }
    precedent.tools.values_mut().try_for_each(respell_tool)
}

fn respell_tool(tool: &mut Tool) -> Result<(), Unusable> {
    let start = |name: String| if name.eq_ignore_ascii_case(START) { START.into() } else { name };
    tool.after = take(&mut tool.after).into_iter().map(start).collect();
    // A command's program is known by its last part.
    let program = |typed: &String| {
        let is_step = typed.trim().contains(' ');
        value("", typed.rsplit('/').next().filter(|_| !is_step).unwrap_or(typed))
    };
    tool.programs = tool.programs.iter().map(program).collect();
    tool.targets = tool.targets.iter().map(|typed| value("", typed)).collect();

    for (name, argument) in &mut tool.arguments {
        argument.values = argument.values.iter().map(|typed| value(name, typed)).collect();
        for flow in take(&mut argument.flows) {
            argument.flows.insert(Flow { field: field_path(&flow.field)?, ..flow });
        }
    }
    // An argument can really be named `ids[]`, so that spelling stays beside the one that was probably meant.
    let closed = tool.arguments.iter().filter(|(_, it)| it.closed == Some(true));
    let meant = closed.map(|(name, it)| (argument_name(name), name, it));
    let meant = meant.filter(|(meant, name, _)| meant != *name && !meant.is_empty());
    for (name, typed) in Vec::from_iter(meant.map(|(meant, _, it)| (meant, it.clone()))) {
        let argument = tool.arguments.entry(name).or_default();
        argument.closed = Some(true);
        argument.values.extend(typed.values);
    }

    let mut fields = BTreeMap::new();
    for (typed, label) in take(&mut tool.fields) {
        if fields.insert(field_path(&typed)?, label).is_some_and(|other| other != label) {
            return refuse(&typed, "has another label under another spelling of its path");
        }
    }
    tool.fields = fields;
    for (typed, fed) in take(&mut tool.feeds) {
        tool.feeds.entry(field_path(&typed)?).or_default().extend(fed);
    }
    Ok(())
}

fn value(argument: &str, typed: &str) -> String {
    let (typed, text) = (typed.trim(), normalise(typed));
    let is_hidden = || {
        text.len() > LONGEST_PLAIN
            || redact::names_secret(argument)
            || !redact::secrets(typed).is_empty()
    };
    if !text.starts_with(DIGEST) && is_hidden() { digest(&text) } else { text }
}

fn definition(typed: &str) -> Result<String, Unusable> {
    let text = normalise(typed);
    let is_hex = |it: &str| it.bytes().all(|byte| byte.is_ascii_hexdigit());
    if text.len() == digest("").len() && text.strip_prefix(DIGEST).is_some_and(is_hex) {
        return Ok(text);
    }
    refuse(typed, "is no digest of a definition: approve the story of a changed one instead")
}

fn destinations(typed: &str) -> Result<BTreeSet<String>, Unusable> {
    let text = normalise(typed);
    if text.starts_with(['*', '.'])
        || text.contains("*.")
        || text.contains("*@")
        || text.ends_with('*')
    {
        return refuse(typed, "is a pattern, and a destination is one address, host or account");
    }
    let is_wrapped = text.contains([' ', '<', ',', ';']) || text.starts_with("mailto:");
    let mut found = BTreeSet::new();
    if text.contains('.') && is_wrapped {
        found.extend(destination::all_in(&text).map(|it| it.into_name()));
    } else if text.contains('.')
        && !text.contains('@')
        && (text.contains(['/', ':']) || !text.is_ascii())
    {
        found.extend(destination::host(&text));
    }
    if found.is_empty() {
        found.insert(destination::as_kept(&text));
    }
    Ok(found
        .into_iter()
        .map(|it| if it.len() > LONGEST_PLAIN { digest(&it) } else { it })
        .collect())
}

/// Writes `[0]` and `[*]` as `[]`, and leaves out the `$` of a JSONPath.
fn without_positions(typed: &str) -> String {
    let typed = typed.strip_prefix('$').filter(|it| it.starts_with(['.', '['])).unwrap_or(typed);
    let mut parts = typed.split('[');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |path, part| {
        let rest = part.trim_start_matches(|c: char| c.is_ascii_digit() || c == '*');
        path + "[" + if rest.starts_with(']') { rest } else { part }
    })
}

/// An argument's path has no lists, and no leading dot.
fn argument_name(typed: &str) -> String {
    without_positions(typed).replace("[]", "").trim_start_matches('.').to_owned()
}

/// A field's path is as `jq` writes it.
fn field_path(typed: &str) -> Result<String, Unusable> {
    let path = without_positions(typed);
    let steps = path.strip_prefix('.').unwrap_or(&path).replace(".[]", "[]");
    let is_key = |key: &str| {
        key.len() <= LONGEST_KEY
            && key.starts_with(|c: char| c.is_alphabetic() || matches!(c, '_' | '$' | '@'))
            && key.chars().skip(1).all(|c| c.is_alphanumeric() || matches!(c, '_' | '-' | ' '))
            && key.matches(' ').count() < 3
            && key.bytes().filter(u8::is_ascii_digit).count() < 3
    };
    let mut keys = steps.split('.').map(|step| step.trim_end_matches("[]")).enumerate();
    let is_path = !path.is_empty()
        && !path.starts_with("..")
        && keys.all(|(at, key)| is_key(key) || matches!((at, key), (0, "") | (_, "*" | "~")));
    if !is_path {
        return refuse(
            typed,
            "is the path of no field: write it like `.tickets[].from`, with `*` for a key that is data, such as an id",
        );
    }
    Ok(format!(".{steps}"))
}
