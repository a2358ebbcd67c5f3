//! Baselines as sorted TOML, for review in git. Counters and pending values are left out.

mod spelling;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use self::spelling::Unusable;
use super::{Baseline, Baselines, Precedent, Version};
use crate::observation::START;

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
        spelling::respell(&mut precedent).map_err(|Unusable { typed, cause }| {
            let holds = |line: &&str| !line.trim_start().starts_with('#') && line.contains(&typed);
            let line = text.lines().position(|line| holds(&line)).unwrap_or(0) + 1;
            ParseError { line, cause: format!("{typed:?} of the agent {name:?} {cause}") }
        })?;
        Ok((name, Baseline { precedent, ..Baseline::default() }))
    });
    baselines.collect()
}

impl Baseline {
    /// Whether an earlier release has imported a label under a spelling that no field has.
    pub fn has_idle_labels(&self) -> bool {
        let mut paths = self.precedent.tools.values().flat_map(|tool| tool.fields.keys());
        paths.any(|path| !path.starts_with('.'))
    }

    /// The names under `after` and `effects` that are no tool of its own. Learning can leave such a name too.
    pub fn unknown_tools(&self) -> BTreeSet<&str> {
        let before = self.precedent.tools.values().flat_map(|tool| &tool.after);
        let names = before.chain(self.precedent.effects.keys()).map(String::as_str);
        names.filter(|&name| name != START && !self.knows_tool(name)).collect()
    }
}
