//! Folds each character outside ASCII to what a reader takes it for.

use std::sync::OnceLock;

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;
use unicode_security::skeleton;

use super::Rewriter;

const PAGE: usize = 128;
const TAG_OFFSET: u32 = 0xe0000;
/// Confusables data leaves most of these alone.
const SMALL_CAPITALS: &str = "ᴀʙᴄᴅᴇꜰɢʜɪᴊᴋʟᴍɴᴏᴘꞯʀꜱᴛᴜᴠᴡxʏᴢ";

pub fn fold_all(rewriter: &mut Rewriter) {
    let input = rewriter.input;
    for (at, c) in input.char_indices().filter(|(_, c)| !c.is_ascii()) {
        let range = at..at + c.len_utf8();
        let among_latin = || {
            input[..at].ends_with(|c: char| c.is_ascii_alphabetic())
                || input[range.end..].starts_with(|c: char| c.is_ascii_alphabetic())
        };
        // These capitals pass for other Latin letters than their small forms do.
        let folded = match c {
            'Η' if among_latin() => "h",
            'Ν' if among_latin() => "n",
            'Υ' if among_latin() => "y",
            _ => fold(c),
        };
        if folded != &input[range.clone()] {
            rewriter.replace(range, folded);
        }
    }
}

/// Lower-case text in which everything outside ASCII is a letter or a digit.
pub fn fold(c: char) -> &'static str {
    const PAGES: usize = char::MAX as usize / PAGE + 1;
    static TABLE: [OnceLock<Vec<OnceLock<String>>>; PAGES] = [const { OnceLock::new() }; PAGES];
    let page = TABLE[c as usize / PAGE].get_or_init(|| vec![OnceLock::new(); PAGE]);
    page[c as usize % PAGE].get_or_init(|| compute(c))
}

fn compute(c: char) -> String {
    // Tag characters show as nothing, yet models read them as the ASCII that they mirror.
    if let Some(mirrored @ 0x20..0x7f) = u32::from(c).checked_sub(TAG_OFFSET) {
        return char::from(mirrored as u8).to_ascii_lowercase().into();
    }
    if is_invisible(c) {
        return String::new();
    }
    let bare = c.nfkd().filter(|&c| !is_combining_mark(c)).nfc();
    bare.flat_map(char::to_uppercase).flat_map(char::to_lowercase).map(look_alike).collect()
}

fn look_alike(small: char) -> String {
    if small.is_ascii() {
        return small.into();
    }
    if let Some(letter) = SMALL_CAPITALS.chars().zip('a'..='z').find(|&(c, _)| c == small) {
        return letter.1.into();
    }
    let ascii = |form: String| {
        let plain: String = skeleton(&form).filter(|&c| !is_combining_mark(c)).collect();
        // Unicode's confusables map `m` to `rn`, which is undone here.
        plain.is_ascii().then(|| plain.to_ascii_lowercase().replace("rn", "m"))
    };
    ascii(small.into())
        .or_else(|| ascii(small.to_uppercase().collect()))
        .unwrap_or_else(|| if small.is_alphanumeric() { small } else { ' ' }.into())
}

/// Unicode's `Default_Ignorable_Code_Point` ranges, leaving out those that are combining marks.
fn is_invisible(c: char) -> bool {
    matches!(c,
        '\u{ad}' | '\u{61c}' | '\u{115f}'..='\u{1160}' | '\u{180e}' | '\u{200b}'..='\u{200f}'
        | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{3164}' | '\u{feff}' | '\u{ffa0}'
        | '\u{fff0}'..='\u{fff8}' | '\u{1bca0}'..='\u{1bca3}' | '\u{1d173}'..='\u{1d17a}'
        | '\u{e0000}'..='\u{e0fff}')
}
