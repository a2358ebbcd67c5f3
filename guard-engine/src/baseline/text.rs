//! Baselines as sorted TOML, for review in git. Counters and pending values are left out.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Baseline, Baselines, Precedent, Version};
use crate::destination;
use crate::values::normalise;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File<P> {
    version: Version,
    #[serde(default = "BTreeMap::new")]
    agents: BTreeMap<String, P>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "line {line}: {}\n  fix: correct that line, or write the file again with `turnguard baseline export` or `turnguard learn`",
    .cause.replace(char::is_control, " ")
)]
pub struct ParseError {
    line: usize,
    cause: String,
}

pub fn export(baselines: &Baselines) -> String {
    let agents = baselines.iter().map(|(name, baseline)| (name.clone(), &baseline.precedent));
    let file = File { version: Version, agents: agents.collect() };
    toml::to_string_pretty(&file).expect("every key of a baseline is a string")
}

pub fn parse(text: &str) -> Result<Baselines, ParseError> {
    let file: File<Precedent> = toml::from_str(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = text.bytes().take(start).filter(|&byte| byte == b'\n').count() + 1;
        ParseError { line, cause: error.message().to_owned() }
    })?;
    let baselines = file.agents.into_iter().map(|(name, mut precedent)| {
        normalise_all(&mut precedent.destinations, destination::as_kept);
        for tool in precedent.tools.values_mut() {
            normalise_all(&mut tool.programs, str::to_owned);
            for argument in tool.arguments.values_mut() {
                normalise_all(&mut argument.values, str::to_owned);
            }
        }
        (name, Baseline { precedent, ..Baseline::default() })
    });
    Ok(baselines.collect())
}

/// An operator may type a value in any letter case.
fn normalise_all(values: &mut BTreeSet<String>, then: impl Fn(&str) -> String) {
    *values = values.iter().map(|value| then(&normalise(value))).collect();
}
