//! Precedent for where an argument's values come from: a field of free text, and the shape of what is taken from it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Flow {
    /// The tool whose results hold the text.
    pub tool: String,
    pub field: String,
    pub shape: Shape,
}

impl std::fmt::Display for Flow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.shape.serialize(&mut *f)?;
        write!(f, " from field {} of {}", self.field.escape_debug(), self.tool.escape_debug())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", remote = "Self")]
pub enum Shape {
    /// Digits, and the marks that group them.
    Number,
    /// Letters and digits with no space, such as `AB-1234`.
    Code,
    Path,
    #[default]
    Words,
}

crate::any_case::any_case!(Shape);

const LONGEST_CODE: usize = 40;

impl Shape {
    pub fn of(text: &str) -> Self {
        let is_made_of = |is_letter: fn(&u8) -> bool| {
            text.len() <= LONGEST_CODE
                && text.bytes().any(|byte| byte.is_ascii_digit())
                && text.bytes().all(|byte| is_letter(&byte) || b"-_.,#".contains(&byte))
        };
        if is_made_of(u8::is_ascii_digit) {
            Self::Number
        } else if is_made_of(u8::is_ascii_alphanumeric) && !text.contains('.') {
            Self::Code
        } else if text.contains('/') && !text.contains(char::is_whitespace) {
            Self::Path
        } else {
            Self::Words
        }
    }

    /// A value of this shape can say nothing by itself.
    pub fn is_opaque(self) -> bool {
        matches!(self, Self::Number | Self::Code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_short_values_with_a_digit_are_opaque() {
        let shapes =
            ["074791", "1,200.50", "AB-1234", "v2.sh", "a/b", "Day off", "abc"].map(Shape::of);
        use Shape::*;
        assert_eq!(shapes, [Number, Number, Code, Words, Path, Words, Words]);
    }
}
