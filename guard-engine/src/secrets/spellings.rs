//! The ways in which programs commonly write a secret.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

pub fn spellings(secret: &str) -> Vec<String> {
    let quoted = serde_json::Value::from(secret).to_string();
    let escaped = &quoted[1..quoted.len() - 1];
    let mut all = vec![secret.to_owned(), escaped.to_owned(), escaped.replace('/', "\\/")];
    all.extend([hex::encode(secret), hex::encode_upper(secret)]);
    all.extend([secret.to_ascii_lowercase(), secret.to_ascii_uppercase()]);
    for set in [RESERVED, IN_PATH, NON_ALPHANUMERIC] {
        let pieces = utf8_percent_encode(secret, set);
        let lower =
            |it: &str| if it.starts_with('%') { it.to_ascii_lowercase() } else { it.to_owned() };
        all.extend([pieces.to_string(), pieces.map(lower).collect()]);
    }
    // Inside a longer text it starts at any of three offsets. The characters that it shares with its neighbours are left out.
    for offset in 0..3_usize {
        let shifted = [&[0; 2][..offset], secret.as_bytes()].concat();
        let own = (offset * 8).div_ceil(6)..shifted.len() * 8 / 6;
        let both = [STANDARD_NO_PAD, URL_SAFE_NO_PAD].map(|it| it.encode(&shifted));
        all.extend(both.map(|text| text[own.clone()].to_owned()));
    }
    all.sort_unstable();
    all.dedup();
    all
}
