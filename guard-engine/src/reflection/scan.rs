//! The injection scan: patterns, kept as data, over normalised text.

use std::collections::HashSet;
use std::ops::Range;
use std::slice;

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{canonical, normalise, within};

/// What a space in a pattern stands for.
const GAP: &str = "(?:[[:space:][:punct:][:cntrl:]]+)";
/// How many findings are kept inside echoes, and how many elsewhere.
const MAX_FINDINGS: usize = 16;
/// An echo ends at a letter, so its scan takes in this much of the punctuation around it.
const MARGIN: usize = 4;
const DFA_CACHE: usize = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScanRule {
    pub id: String,
    pub pattern: String,
}

#[derive(Debug, thiserror::Error)]
pub enum ScanRuleError {
    #[error("scan rule {id:?} is invalid: {cause}\n  fix: correct its `pattern`")]
    Pattern { id: String, cause: String },
    #[error("scan rule {0:?} matches empty text\n  fix: make its `pattern` require some text")]
    MatchesNothing(String),
    #[error("two scan rules have the id {0:?}\n  fix: rename one")]
    RepeatedId(String),
    #[error(
        "no built-in scan rule has the id {id:?}\n  fix: in `disabled_rules`, choose from {known}"
    )]
    UnknownId { id: String, known: String },
    #[error("the scan rules are too large together: {0}\n  fix: remove or shorten some")]
    TooLarge(String),
}

#[derive(Deserialize)]
struct BuiltIn {
    version: u32,
    rules: Vec<ScanRule>,
}

pub struct ScanMatch<'a> {
    pub rule: &'a str,
    pub range: Range<usize>,
    pub reflected: bool,
}

#[derive(Clone, Debug)]
pub struct Scanner {
    version: String,
    ids: Vec<String>,
    patterns: Regex,
}

impl Scanner {
    pub fn new(extra: &[ScanRule], disabled: &[String]) -> Result<Self, ScanRuleError> {
        let BuiltIn { version, mut rules } =
            toml::from_str(include_str!("rules.toml")).expect("the built-in rules parse");
        if let Some(id) = disabled.iter().find(|&id| rules.iter().all(|rule| rule.id != *id)) {
            let known = rules.iter().map(|rule| &*rule.id).collect::<Vec<_>>().join(", ");
            return Err(ScanRuleError::UnknownId { id: id.clone(), known });
        }
        rules.retain(|rule| !disabled.contains(&rule.id));
        for rule in extra {
            let regex = compile(slice::from_ref(rule))
                .map_err(|cause| ScanRuleError::Pattern { id: rule.id.clone(), cause })?;
            if regex.is_match("") {
                return Err(ScanRuleError::MatchesNothing(rule.id.clone()));
            }
            rules.push(rule.clone());
        }
        let mut ids = HashSet::new();
        if let Some(rule) = rules.iter().find(|rule| !ids.insert(&rule.id)) {
            return Err(ScanRuleError::RepeatedId(rule.id.clone()));
        }
        let version = if extra.is_empty() && disabled.is_empty() {
            version.to_string()
        } else {
            format!("{version}+{:.12}", canonical::digest(&json!(rules).into()))
        };
        let patterns = compile(&rules).map_err(ScanRuleError::TooLarge)?;
        Ok(Self { version, ids: rules.into_iter().map(|rule| rule.id).collect(), patterns })
    }

    pub fn version(&self) -> &str {
        &self.version
    }

    /// The matches in `text`, sorted by their start.
    pub fn scan(&self, text: &str, echoes: &[Range<usize>]) -> Vec<ScanMatch<'_>> {
        let text = text.as_bytes();
        let in_range = |range: Range<usize>, reflected| {
            self.patterns.find_iter(&text[range.clone()]).map(move |found| ScanMatch {
                rule: &self.ids[found.pattern()],
                range: range.start + found.start()..range.start + found.end(),
                reflected,
            })
        };
        let mut matches: Vec<_> = in_range(0..text.len(), false).take(MAX_FINDINGS).collect();
        if matches.is_empty() {
            return matches;
        }
        matches.retain(|found| {
            let first = echoes.partition_point(|echo| echo.end + MARGIN < found.range.end);
            let near =
                Vec::from_iter(echoes[first..].iter().take(2).map(|echo| with_margin(text, echo)));
            !within(&near, &found.range)
        });
        let echoes = echoes.iter().map(|echo| with_margin(text, echo));
        // Each echo is searched by itself, so that no number of matches elsewhere hides one in it.
        matches.extend(echoes.flat_map(|echo| in_range(echo, true)).take(MAX_FINDINGS));
        matches.sort_by_key(|found| found.range.start);
        matches
    }
}

fn compile(rules: &[ScanRule]) -> Result<Regex, String> {
    let patterns: Vec<_> = rules.iter().map(|rule| expand(&rule.pattern)).collect();
    Regex::builder()
        .syntax(syntax::Config::new().unicode(false).utf8(false))
        // The rules start with common words, so a search for those first would only slow prose down.
        .configure(Regex::config().hybrid_cache_capacity(DFA_CACHE).auto_prefilter(false))
        .build_many(&patterns)
        .map_err(|error| error.syntax_error().map_or(error.to_string(), ToString::to_string))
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
