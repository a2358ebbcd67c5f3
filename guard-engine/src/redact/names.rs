//! The names under which secrets are kept.

use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

/// How names of secrets end, as in `db_password` or `X-Api-Key`. `secret key` must come before `secret` to win.
pub const NAMES: &str = "(?:api|access|private|secret|signing|account|license|auth)[ _-]?key\
    |pass(?:word|wd|phrase|code)|secret|token|credentials?|authorization|cookie";

/// Endings that name a secret in a field, a variable or a flag, but not in prose.
pub const FIELD_NAMES: &str = "password[_-]?(?:confirm(?:ation)?|again|repeat|hash|value|[12])\
    |secret[_-]?(?:string|binary|value|data|key[_-]?base)|token[_-]?value\
    |(?:encryption|master|client|subscription|preshared)[_-]?key(?:[_-]data)?\
    |(?:db|admin|auth|ftp|key|mail|mysql|pg|proxy|redis|root|smtp|ssh|store|sudo|user)[_.-]?(?:pass|pwd)\
    |(?-i:[A-Z]_(?:PASS|PWD?))";

/// Whole names of fields. As endings they would take in `bypass` and `max_tokens`.
const WHOLE_NAMES: &str = "pass|pwd?|psk|cvv|cvc\
    |(?:(?:access|api|auth|client|refresh)[_-]?)?(?:secrets|tokens)|passwords|cookies|(?:api|access|private)[_-]?keys";

pub fn compile(pattern: &str) -> Regex {
    compile_within(pattern, 512 << 10)
}

/// `cache_bytes` is the most that a thread keeps of the states that texts have led to.
pub fn compile_within(pattern: &str, cache_bytes: usize) -> Regex {
    let regex = RegexBuilder::new(pattern).unicode(false).dfa_size_limit(cache_bytes).build();
    regex.expect("the built-in patterns are valid")
}

static STEP: LazyLock<Regex> = LazyLock::new(|| {
    compile(&format!(r"(?i)(?:{NAMES}|{FIELD_NAMES}|(?:^|\.)(?:{WHOLE_NAMES}))(?:\[\])*(?:$|\.)"))
});

/// Whether a field or argument holds a secret, whatever it looks like. In a path such as `.tokens[].value`, any step counts.
pub fn names_secret(path: &str) -> bool {
    STEP.is_match(path.as_bytes())
}
