//! Removes one layer of backslash, percent and HTML escapes, wherever they stand.

use super::Rewriter;

/// `&CounterClockwiseContourIntegral;` is the longest.
const MAX_ENTITY: usize = 33;

pub fn decode(rewriter: &mut Rewriter) {
    let input = rewriter.input;
    for at in memchr::memchr3_iter(b'\\', b'%', b'&', input.as_bytes()) {
        if at < rewriter.copied() {
            continue;
        }
        let rest = &input[at..];
        let escape = match rest.as_bytes()[0] {
            b'\\' => backslash(rest),
            b'%' => percent(rest),
            _ => entity(rest),
        };
        if let Some((c, length)) = escape {
            rewriter.replace(at..at + length, c.encode_utf8(&mut [0; 4]));
        }
    }
}

fn backslash(text: &str) -> Option<(char, usize)> {
    let code = |digits: usize| Some((char::from_u32(hex(text.get(2..2 + digits)?)?)?, 2 + digits));
    match text.as_bytes().get(1)? {
        b'n' => Some(('\n', 2)),
        b'r' => Some(('\r', 2)),
        b't' => Some(('\t', 2)),
        &c @ (b'\\' | b'/' | b'"' | b'\'') => Some((c.into(), 2)),
        b'x' => code(2),
        b'U' => code(8),
        b'u' => code(4).or_else(|| surrogate_pair(text)).or_else(|| braced(text)),
        _ => None,
    }
}

fn surrogate_pair(text: &str) -> Option<(char, usize)> {
    let units = [hex(text.get(2..6)?)?, hex(text.get(6..12)?.strip_prefix("\\u")?)?];
    Some((char::decode_utf16(units.map(|unit| unit as u16)).next()?.ok()?, 12))
}

fn braced(text: &str) -> Option<(char, usize)> {
    let digits = text.strip_prefix("\\u{")?;
    let count = digits.bytes().take(7).position(|byte| byte == b'}')?;
    Some((char::from_u32(hex(&digits[..count])?)?, count + 4))
}

fn percent(text: &str) -> Option<(char, usize)> {
    let mut bytes = [0; 4];
    for count in 1..=bytes.len() {
        bytes[count - 1] = hex(text.get(3 * (count - 1)..3 * count)?.strip_prefix('%')?)? as u8;
        if let Ok(decoded) = str::from_utf8(&bytes[..count]) {
            return Some((decoded.chars().next()?, 3 * count));
        }
    }
    None
}

fn entity(text: &str) -> Option<(char, usize)> {
    let in_name = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'#';
    let length = 2 + text.bytes().take(MAX_ENTITY).skip(1).take_while(in_name).count();
    let entity = text.get(..length).filter(|entity| entity.ends_with(';'))?;
    let decoded = html_escape::decode_html_entities(entity);
    (decoded != entity).then_some((decoded.chars().next()?, length))
}

fn hex(digits: &str) -> Option<u32> {
    if digits.starts_with('+') { None } else { u32::from_str_radix(digits, 16).ok() }
}
