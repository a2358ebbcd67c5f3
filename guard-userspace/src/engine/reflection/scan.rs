//! The injection scan: patterns, kept as data, over normalised text.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use regex::bytes::{Regex, RegexBuilder, RegexSet, RegexSetBuilder};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{SettingsError, canonical, normalise, within};

/// What a space in a pattern stands for.
const GAP: &str = "(?:[[:space:][:punct:][:cntrl:]]+)";
/// For each rule, how many findings are kept inside echoes, and how many elsewhere.
const MAX_FINDINGS: usize = 8;
/// An echo ends at a letter, so its scan takes in this much of the punctuation around it.
const MARGIN: usize = 4;
const DFA_CACHE: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub id: String,
    pub pattern: String,
}

#[derive(Deserialize)]
struct BuiltIn {
    version: u32,
    rules: Vec<Rule>,
}

pub struct Match<'a> {
    pub rule: &'a str,
    pub range: Range<usize>,
    pub reflected: bool,
}

#[derive(Clone, Debug)]
pub struct Scanner {
    version: String,
    ids: Vec<String>,
    set: RegexSet,
    /// Most rules never match, and only a match needs its position.
    single: Arc<[OnceLock<Regex>]>,
}

impl Scanner {
    pub fn new(extra: &[Rule], disabled: &[String]) -> Result<Self, SettingsError> {
        let BuiltIn { version, mut rules } =
            toml::from_str(include_str!("rules.toml")).expect("the built-in rules parse");
        if let Some(id) = disabled.iter().find(|&id| rules.iter().all(|rule| rule.id != *id)) {
            let known = rules.iter().map(|rule| &*rule.id).collect::<Vec<_>>().join(", ");
            return Err(SettingsError::UnknownId { id: id.clone(), known });
        }
        rules.retain(|rule| !disabled.contains(&rule.id));
        for rule in extra {
            let regex = compile(&expand(&rule.pattern))
                .map_err(|cause| SettingsError::Pattern { id: rule.id.clone(), cause })?;
            if regex.is_match(b"") {
                return Err(SettingsError::MatchesNothing(rule.id.clone()));
            }
            rules.push(rule.clone());
        }
        let mut ids = HashSet::new();
        if let Some(rule) = rules.iter().find(|rule| !ids.insert(&rule.id)) {
            return Err(SettingsError::RepeatedId(rule.id.clone()));
        }
        let version = if extra.is_empty() && disabled.is_empty() {
            version.to_string()
        } else {
            format!("{version}+{:.12}", canonical::digest(&json!(rules)))
        };
        let set = RegexSetBuilder::new(rules.iter().map(|rule| expand(&rule.pattern)))
            .unicode(false)
            .dfa_size_limit(DFA_CACHE)
            .build()
            .map_err(SettingsError::TooLarge)?;
        let single = rules.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { version, ids: rules.into_iter().map(|rule| rule.id).collect(), set, single })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// The matches in `text`, sorted by their start.
    pub fn scan(&self, text: &str, echoes: &[Range<usize>]) -> Vec<Match<'_>> {
        let text = text.as_bytes();
        let mut matches = Vec::new();
        let matched = self.set.matches(text);
        if !matched.matched_any() {
            return matches;
        }
        let echoes: Vec<_> = echoes.iter().map(|echo| with_margin(text, echo)).collect();
        for index in matched.iter() {
            let rule = &*self.ids[index];
            let regex = self.single[index].get_or_init(|| {
                compile(&self.set.patterns()[index]).expect("it compiled as part of the set")
            });
            // Each echo is searched by itself, so that no number of matches elsewhere hides one in it.
            let inside = echoes.iter().filter_map(|echo| {
                let found = regex.find(&text[echo.clone()])?;
                let range = echo.start + found.start()..echo.start + found.end();
                Some(Match { rule, range, reflected: true })
            });
            let outside = (regex.find_iter(text).take(MAX_FINDINGS))
                .filter(|found| !within(&echoes, &found.range()))
                .map(|found| Match { rule, range: found.range(), reflected: false });
            matches.extend(inside.take(MAX_FINDINGS).chain(outside));
        }
        matches.sort_by_key(|found| found.range.start);
        matches
    }
}

fn compile(expanded: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(expanded).unicode(false).build()
}

/// Makes a pattern, as its author spelled it, match normalised text.
fn expand(pattern: &str) -> String {
    let mut expanded = String::from(if pattern.contains(char::is_uppercase) { "(?i)" } else { "" });
    for c in pattern.chars() {
        match c {
            ' ' => expanded.push_str(GAP),
            c if c.is_ascii() => expanded.push(c),
            c => expanded.extend(["(?:", &regex::escape(normalise::fold(c)), ")"]),
        }
    }
    expanded
}

fn with_margin(text: &[u8], echo: &Range<usize>) -> Range<usize> {
    let punctuation = |byte: &&u8| byte.is_ascii_punctuation() || **byte == b' ';
    let before = text[..echo.start].iter().rev().take(MARGIN).take_while(punctuation).count();
    let after = text[echo.end..].iter().take(MARGIN).take_while(punctuation).count();
    echo.start - before..echo.end + after
}
