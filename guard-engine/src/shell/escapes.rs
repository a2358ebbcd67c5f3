//! Backslash escapes, as `$'…'`, `echo -e` and `printf` read them.

/// Appends the text with its escapes decoded. A NUL is left out.
pub fn decode(mut text: &str, out: &mut String) {
    while let Some((plain, rest)) = text.split_once('\\') {
        out.push_str(plain);
        let (decoded, length) = escape(rest);
        out.extend(decoded.filter(|&it| it != '\0'));
        text = &rest[length..];
    }
    out.push_str(text);
}

/// Appends the inside of `$'…'`, which a NUL ends.
pub fn decode_quoted(text: &str, out: &mut String) {
    let mut at = 0;
    while let Some(next) = text[at..].find('\\') {
        let (decoded, length) = escape(&text[at + next + 1..]);
        if decoded == Some('\0') {
            return decode(&text[..at + next], out);
        }
        at += next + 1 + length;
    }
    decode(text, out);
}

/// The character for what follows a backslash, and how many bytes spell it.
fn escape(text: &str) -> (Option<char>, usize) {
    let number = |start: usize, radix: u32, most: usize, mask: u32| {
        let digits = text[start..].chars().take(most).take_while(|it| it.is_digit(radix)).count();
        match u32::from_str_radix(&text[start..start + digits], radix) {
            Ok(code) => (char::from_u32(code & mask), start + digits),
            Err(_) => (Some('\\'), 0),
        }
    };
    match text.as_bytes() {
        [b'n', ..] => (Some('\n'), 1),
        [b't', ..] => (Some('\t'), 1),
        [b'r', ..] => (Some('\r'), 1),
        [own @ (b'\\' | b'\'' | b'"' | b'?'), ..] => (Some(char::from(*own)), 1),
        [b'c', control @ b'@'..=b'z', ..] if *control != b'\\' => {
            (Some(char::from(control & 0x1f)), 2)
        }
        [b'0'..=b'7', ..] => number(0, 8, 3, 0xff),
        [b'x', ..] => number(1, 16, 2, 0xff),
        [b'u', ..] => number(1, 16, 4, u32::MAX),
        [b'U', ..] => number(1, 16, 8, u32::MAX),
        _ => (Some('\\'), 0),
    }
}
