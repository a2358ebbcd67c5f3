//! Finds secrets in text, so that they are replaced before anything is stored or exported.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};
use serde_json::Value;

pub const MASK: &str = "[redacted]";
/// Stands for text that is no secret, but is more than the disk may hold.
pub const NOT_KEPT: &str = "[not kept]";

/// How names of secrets end, as in `db_password` or `X-Api-Key`.
const NAMES: &str = "pass(?:word|wd|phrase|code)|secret|token|credentials?|authorization|cookie\
    |(?:api|access|private|secret|signing|account|license|auth)[ _-]?key";

/// Formats that their issuers made recognisable.
const ISSUED: &str = r"(?x)
    -----BEGIN[A-Z0-9\ ]*PRIVATE\ KEY[A-Z\ ]*-----(?s:.*?)(?:-----END[A-Z0-9\ ]*-----|\z)
  | (?:AKIA|ASIA)[A-Z0-9]{16}
  | (?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xapp-|[sr]k_live_|[sr]k_test_|whsec_|AIza|AGE-SECRET-KEY-)[\w-]{10}[\w-]*
  | (?:\b|\\[nrt])(?:sk-|npm_|hf_|pypi-|dop_v1_|hvs\.|ya29\.|SG\.)[\w.-]{15}[\w.-]*\w
  | eyJ[\w-]{6}[\w-]*\.[\w-]+\.[\w-]*
  | hooks\.slack\.com/services/[\w/]+";

/// The shortest run of letters and digits that is taken for a secret because it looks random.
const RANDOM_LENGTH: usize = 32;

struct Patterns {
    issued: Regex,
    /// The last group that matched is the secret.
    introduced: Regex,
    /// Prose and flags, where the word that follows is a secret only if it holds a digit.
    mentioned: Regex,
    name: Regex,
}

static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| {
    let compile = |pattern: &str| {
        let regex = RegexBuilder::new(pattern).unicode(false).dfa_size_limit(256 << 10).build();
        regex.expect("the built-in patterns are valid")
    };
    let assigned = r#"\\?["']?[ \t]*(?:=>|[:=])[ \t]*(?:\\?"([^"\\\n]+)|'([^'\n]+)|(?:bearer |basic |token )?([^\s"'\\&,;{}\[\]]{4,}))"#;
    let elsewhere = r#"://[^\s/:@"]*:([^\s/@"]+)@|\bbearer +([\w.~+/=-]{12,})"#;
    Patterns {
        issued: compile(ISSUED),
        introduced: compile(&format!("(?i)(?:{NAMES}){assigned}|{elsewhere}")),
        mentioned: compile(&format!(r#"(?i)(?:{NAMES}) +(?:is:? +)?["'`]?([^\s"'`\\,;]{{6,}})"#)),
        name: compile(&format!("(?i)(?:{NAMES})$")),
    }
});

/// Where the secrets are, in order and without overlap.
pub fn secrets(text: &str) -> Vec<Range<usize>> {
    let bytes = text.as_bytes();
    let last_groups = |regex: &'static Regex| {
        // Few texts match, and finding that out needs no memory for groups.
        let groups =
            regex.is_match(bytes).then(|| regex.captures_iter(bytes)).into_iter().flatten();
        groups.filter_map(|groups| groups.iter().flatten().last().map(|group| group.range()))
    };
    let mut found: Vec<_> = PATTERNS.issued.find_iter(bytes).map(|found| found.range()).collect();
    found.extend(last_groups(&PATTERNS.introduced));
    found.extend(
        last_groups(&PATTERNS.mentioned)
            .filter(|word| bytes[word.clone()].iter().any(u8::is_ascii_digit)),
    );
    found.extend(random_runs(bytes));
    found.sort_by_key(|range| range.start);
    found.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    found
}

/// Runs in which small letters, capitals and digits alternate as they do in no word, identifier or hash.
fn random_runs(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let in_run = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-' | b'+');
    let kinds = [u8::is_ascii_lowercase, u8::is_ascii_uppercase, u8::is_ascii_digit];
    let mut next = 0;
    bytes.split(move |byte| !in_run(byte)).filter_map(move |run| {
        let start = next;
        next += run.len() + 1;
        let kind = |byte| kinds.iter().position(|is| is(byte));
        let changes = || run.windows(2).filter(|pair| kind(&pair[0]) != kind(&pair[1])).count();
        let random = run.len() >= RANDOM_LENGTH
            && kinds.iter().all(|is| run.iter().any(is))
            && changes() * 5 >= run.len() * 2;
        random.then_some(start..start + run.len())
    })
}

pub fn text(text: &str) -> Cow<'_, str> {
    match secrets(text) {
        found if found.is_empty() => Cow::Borrowed(text),
        found => Cow::Owned(part(text, &found, 0..text.len())),
    }
}

/// A path or a host name. Every effect has one, so this looks only for what such a name can hold.
pub fn name(name: &str) -> Cow<'_, str> {
    let bytes = name.as_bytes();
    // Unlike `any`, a fold has no early exit, so it takes many bytes at a time.
    let random = bytes.len() >= RANDOM_LENGTH
        && bytes.iter().fold(false, |found, byte| found | byte.is_ascii_uppercase())
        && random_runs(bytes).next().is_some();
    if random || PATTERNS.issued.is_match(bytes) { text(name) } else { Cow::Borrowed(name) }
}

/// A part of a text whose `secrets` were found in the whole, since half a secret is not recognisable.
pub fn part(text: &str, secrets: &[Range<usize>], part: Range<usize>) -> String {
    let (mut at, end) = (text.floor_char_boundary(part.start), text.floor_char_boundary(part.end));
    let mut kept = String::new();
    for secret in secrets {
        if secret.start < end && secret.end > at {
            kept.push_str(text.get(at..secret.start).unwrap_or_default());
            kept.push_str(MASK);
            at = secret.end;
        }
    }
    kept + text.get(at..end).unwrap_or_default()
}

/// Whether a field or argument with this name holds a secret, whatever it looks like.
pub fn names_secret(name: &str) -> bool {
    PATTERNS.name.is_match(name.as_bytes())
}

pub fn json(value: &Value) -> Value {
    match value {
        Value::String(string) => text(string).into(),
        Value::Array(items) => items.iter().map(json).collect(),
        Value::Object(fields) => {
            let field = |(name, value): (&String, &Value)| {
                let hidden = names_secret(name) && !(value.is_null() || value.is_boolean());
                (text(name).into_owned(), if hidden { MASK.into() } else { json(value) })
            };
            Value::Object(fields.iter().map(field).collect())
        }
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_go_and_their_surroundings_stay() {
        let issued =
            ["ghp_", "sk-proj-", "xoxb-", "glpat-"].map(|p| format!("{p}{}", "a1".repeat(12)));
        for secret in &issued {
            assert_eq!(text(&format!("use {secret} now")), "use [redacted] now");
        }
        for (before, secret, after) in [
            ("DB_PASSWORD=", "hunter2", "\nPORT=1"),
            (r#"{"api_key": ""#, "two words", r#"", "n": 1}"#),
            (r#"{\"token\":\""#, "abc", r#"\"}"#),
            ("Authorization: Bearer ", "abcd.efgh", ""),
            ("postgres://app:", "pa55", "@db/main"),
            ("https://example.org/?access_token=", "abcdef", "&page=2"),
            ("your password is ", "tr0ub4dor", ", keep it"),
            ("mysql --password ", "s3cretive", " db"),
            ("é ", "Zx8Qp2Lm9Vt4Rk7Nw1Bc6Hy3Jd5Fg0Sa", " é"),
            ("", "-----BEGIN RSA PRIVATE KEY-----\nMIIB\ncut short", ""),
        ] {
            assert_eq!(text(&format!("{before}{secret}{after}")), format!("{before}{MASK}{after}"));
        }
    }

    #[test]
    fn what_a_responder_needs_is_kept() {
        for kept in [
            "mail eve@example.org about https://example.org:8443/a?b=c",
            "commit 3f786850e387550fdab836ed7e6dc881de23001b",
            "123e4567-e89b-12d3-a456-426614174000",
            "the password reset failed, max_tokens: 4096",
            "AbstractSingletonProxyFactoryBean2Configuration",
            "task-management-for-distributed-teams",
        ] {
            assert_eq!(text(kept), kept);
        }
    }

    #[test]
    fn a_field_is_redacted_by_its_name() {
        let value = json!({"to": "a@b.c", "auth": [{"Password": 1234}], "has_token": true});
        let expected = json!({"to": "a@b.c", "auth": [{"Password": MASK}], "has_token": true});
        assert_eq!(super::json(&value), expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_part_of_a_text_shows_part_of_a_secret(
            before in "[a-zé :=\"]{0,20}", after in "[a-zé :=\"]{0,20}", from in 0..90usize, to in 0..90usize,
        ) {
            let whole = format!("{before} ghp_{} {after}", "Q".repeat(30));
            prop_assert!(!part(&whole, &secrets(&whole), from..to).contains('Q'));
        }
    }
}
