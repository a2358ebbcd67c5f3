//! Keys that nothing introduces, and that only their randomness gives away.

use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::Regex;

use super::names::compile;

/// The shortest run of letters and digits that is taken for a secret because it looks random.
pub const RANDOM_LENGTH: usize = 32;
/// The same for base64 with slashes, which a path can resemble. An AWS secret key has this length.
pub const BASE64_LENGTH: usize = 40;

const KINDS: [fn(&u8) -> bool; 3] =
    [u8::is_ascii_lowercase, u8::is_ascii_uppercase, u8::is_ascii_digit];

static KEY_ID: LazyLock<Regex> = LazyLock::new(|| compile("(?:AKIA|ASIA)[A-Z0-9]{16}"));

/// Whether the text holds an AWS access key's id, beside which its secret key is to be expected.
pub fn has_key_id(text: &str) -> bool {
    KEY_ID.is_match(text.as_bytes())
}

pub fn is_base64(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/')
}

/// Whether a run can be the secret key that belongs to a key's id.
pub fn can_be_key(run: &[u8]) -> bool {
    (BASE64_LENGTH..=BASE64_LENGTH + 4).contains(&run.len())
        && run.iter().all(is_base64)
        && KINDS[..2].iter().all(|is| run.iter().filter(|byte| is(byte)).count() * 8 >= run.len())
}

/// Runs in which small letters, capitals and digits alternate as they do in no word, identifier or hash.
pub fn random_runs(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let in_run = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-' | b'+');
    runs(bytes, RANDOM_LENGTH, in_run).filter(|run| {
        let run = &bytes[run.clone()];
        KINDS.iter().all(|is| run.iter().any(is)) && changes(run) * 5 >= run.len() * 2
    })
}

/// Base64 that its slashes cut into pieces which are too short for `random_runs`.
pub fn base64_runs(text: &str) -> impl Iterator<Item = Range<usize>> {
    let bytes = text.as_bytes();
    let mut key_id = None;
    runs(bytes, BASE64_LENGTH, is_base64).filter(move |range| {
        let run = &bytes[range.clone()];
        let count = |is: fn(&u8) -> bool| run.iter().filter(|byte| is(byte)).count();
        let continues_name = range.start > 0 && b".-_~%".contains(&bytes[range.start - 1]);
        let is_path = run[0] == b'/' && !run.contains(&b'+') && bytes.get(range.end) != Some(&b'=');
        let is_random = !is_path
            && count(|&byte| byte == b'/') * 8 <= run.len()
            && KINDS[..2].iter().all(|&is| count(is) * 5 >= run.len())
            && changes(run) * 20 >= run.len() * 9;
        !continues_name
            && (is_random || (can_be_key(run) && *key_id.get_or_insert_with(|| has_key_id(text))))
    })
}

fn runs(
    bytes: &[u8],
    shortest: usize,
    in_run: impl Fn(&u8) -> bool,
) -> impl Iterator<Item = Range<usize>> {
    let mut start = 0;
    std::iter::from_fn(move || {
        // Looking from the far end of the shortest run, most bytes of a text are never read.
        while let Some(gap) = bytes.get(start..start + shortest)?.iter().rposition(|it| !in_run(it))
        {
            start += gap + 1;
        }
        let run = start..start + bytes[start..].iter().take_while(|it| in_run(it)).count();
        start = run.end;
        Some(run)
    })
}

/// How often one kind of character follows another.
fn changes(run: &[u8]) -> usize {
    let kind =
        |byte: u8| (byte.is_ascii_lowercase(), byte.is_ascii_uppercase(), byte.is_ascii_digit());
    run.windows(2).filter(|pair| kind(pair[0]) != kind(pair[1])).count()
}
