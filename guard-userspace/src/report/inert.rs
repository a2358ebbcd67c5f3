//! Attackers write the text that we show. These keep it from steering a terminal or forging a line.

use std::borrow::Cow;
use std::fmt::Write;

use serde::Serialize;

/// Whether a character moves the cursor, ends a line, or hides or reorders text.
fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}')
}

/// One line, with every active character spelled out, as `\n` or `\u{1b}`.
pub fn line(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return text.into();
    }
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        if is_active(c) { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line.into()
}

/// One line of JSON. It escapes the active characters that JSON would leave as they are.
pub fn json(value: &impl Serialize) -> serde_json::Result<String> {
    let mut line = String::new();
    for c in serde_json::to_string(value)?.chars() {
        if is_active(c) {
            for unit in c.encode_utf16(&mut [0; 2]) {
                write!(line, "\\u{unit:04x}").expect("a string takes any text");
            }
        } else {
            line.push(c);
        }
    }
    Ok(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "é\u{1b}[2J\r\n\u{9b}\u{2028}\u{202e}\u{e0041}";

    #[test]
    fn what_would_act_is_spelled_out() {
        assert_eq!(line(HOSTILE), r"é\u{1b}[2J\r\n\u{9b}\u{2028}\u{202e}\u{e0041}");
    }

    #[test]
    fn json_keeps_its_meaning_and_nothing_in_it_acts() {
        let text = json(&HOSTILE).unwrap();
        assert!(!text.contains(is_active), "{text:?}");
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), HOSTILE);
    }
}
