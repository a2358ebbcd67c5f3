//! File names are bytes. These spell them as text without losing any.

use std::fmt::Write;

/// Writes backslashes, control characters and bytes that are not UTF-8 as `\xNN`.
pub fn escape(bytes: &[u8]) -> String {
    // Nearly every name is plain. Without an early exit, this check takes many bytes at a time.
    let plain = bytes
        .iter()
        .fold(true, |plain, &byte| plain & (b' '..=b'~').contains(&byte) & (byte != b'\\'));
    if plain && let Ok(text) = str::from_utf8(bytes) {
        return text.to_owned();
    }
    let special = |c: char| c == '\\' || c.is_control();
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        push_escaped(&mut text, chunk.valid(), special);
        push_hex(&mut text, chunk.invalid());
    }
    text
}

/// Further escapes the characters that mean something in a rule.
pub(super) fn literal(escaped: &str) -> String {
    let mut text = String::with_capacity(escaped.len());
    push_escaped(&mut text, escaped, |c| matches!(c, '*' | '#') || c.is_whitespace());
    text
}

pub fn unescape(text: &str) -> Vec<u8> {
    let mut pieces = text.split("\\x");
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match piece.split_at_checked(2).map(|(hex, rest)| (u8::from_str_radix(hex, 16), rest)) {
            Some((Ok(byte), rest)) => bytes.extend([byte].iter().chain(rest.as_bytes())),
            _ => bytes.extend(b"\\x".iter().chain(piece.as_bytes())),
        }
    }
    bytes
}

fn push_escaped(text: &mut String, mut rest: &str, special: impl Fn(char) -> bool) {
    while let Some((at, c)) = rest.char_indices().find(|&(_, c)| special(c)) {
        text.push_str(&rest[..at]);
        push_hex(text, &rest.as_bytes()[at..at + c.len_utf8()]);
        rest = &rest[at + c.len_utf8()..];
    }
    text.push_str(rest);
}

fn push_hex(text: &mut String, bytes: &[u8]) {
    for byte in bytes {
        let _ = write!(text, "\\x{byte:02x}");
    }
}

/// The name with `#` for each run of digits, if it has any. The digits of a `\xNN` escape do not count.
pub fn numbered(name: &str) -> Option<String> {
    let mut shape = String::with_capacity(name.len());
    let mut rest = name.chars();
    while let Some(c) = rest.next() {
        match c {
            '\\' => shape.extend([c].into_iter().chain(rest.by_ref().take(3))),
            '0'..='9' if shape.ends_with('#') => {}
            '0'..='9' => shape.push('#'),
            _ => shape.push(c),
        }
    }
    shape.contains('#').then_some(shape)
}
