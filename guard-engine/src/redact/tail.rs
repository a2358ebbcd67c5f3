//! Takes the secret that follows a lead, such as `password=`.
//!
//! A `Tail` only moves forward, and the search for the next lead starts where it stopped. That keeps the work linear.

use std::ops::Range;

use super::flags::FlagReader;

pub struct Tail<'a> {
    pub text: &'a str,
    pub lead: Range<usize>,
    pub at: usize,
    pub found: &'a mut Vec<Range<usize>>,
}

/// What may stand between `Authorization:` and the secret.
const SCHEMES: &[&str] = &[
    "bearer ",
    "basic ",
    "token ",
    "apikey ",
    "api-key ",
    "bot ",
    "negotiate ",
    "ntlm ",
    "oauth ",
    "ssws ",
];

impl<'a> Tail<'a> {
    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    fn bytes(&self, range: &Range<usize>) -> &'a [u8] {
        &self.text.as_bytes()[range.clone()]
    }

    fn eat(&mut self, start: &str) -> bool {
        let is_next = self
            .rest()
            .get(..start.len())
            .is_some_and(|it| it.eq_ignore_ascii_case(start.as_bytes()));
        self.at += if is_next { start.len() } else { 0 };
        is_next
    }

    fn take(&mut self, belongs: impl Fn(u8) -> bool) -> Range<usize> {
        let start = self.at;
        self.at += self.rest().iter().take_while(|&&byte| belongs(byte)).count();
        start..self.at
    }

    fn word(&mut self, ends: &[u8]) -> Range<usize> {
        self.take(|byte| !byte.is_ascii_whitespace() && !ends.contains(&byte))
    }

    /// Takes the text before `end`, or all that is left.
    fn before(&mut self, end: &str) -> Range<usize> {
        let start = self.at;
        self.at += memchr::memmem::find(self.rest(), end.as_bytes()).unwrap_or(self.rest().len());
        start..self.at
    }

    fn keep_if(&mut self, secret: Range<usize>, holds: impl FnOnce(&[u8]) -> bool) {
        if !secret.is_empty() && holds(self.bytes(&secret)) {
            self.found.push(secret);
        }
    }

    fn keep(&mut self, secret: Range<usize>) {
        self.keep_if(secret, |_| true);
    }

    /// The inside of quotes, if they open here.
    fn quoted(&mut self) -> Option<Range<usize>> {
        if let Some(quotes) = ["\"\"\"", "'''"].into_iter().find(|quotes| self.eat(quotes)) {
            return Some(self.before(quotes));
        }
        if self.eat("'") {
            return Some(self.take(|byte| !b"'\n".contains(&byte)));
        }
        // JSON inside a string has escaped quotes, so there a backslash ends the value.
        let is_escaped = self.eat("\\\"");
        if !is_escaped && !self.eat("\"") {
            return None;
        }
        let start = self.at;
        loop {
            self.take(|byte| !b"\"\\\n".contains(&byte));
            if is_escaped || !self.eat("\\") {
                return Some(start..self.at);
            }
            _ = self.eat("\"") || self.eat("\\");
        }
    }

    /// The lead is itself the secret.
    pub fn lead(&mut self) {
        self.keep(self.lead.clone());
    }

    pub fn private_key(&mut self) {
        self.before("-----END");
        if self.eat("-----END") {
            self.take(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b' ');
            self.eat("-----");
        }
        self.keep(self.lead.start..self.at);
    }

    pub fn assigned(&mut self) {
        self.assigned_if(|_| true);
    }

    /// For a name that can also mean a folder or an outcome, such as `pwd` or `pass`.
    pub fn assigned_unless_plain(&mut self) {
        self.assigned_if(|value| {
            !b"/~$(`%<".contains(&value[0])
                && !value.iter().all(u8::is_ascii_digit)
                && ![&b"true"[..], b"false", b"null", b"none"]
                    .iter()
                    .any(|it| it.eq_ignore_ascii_case(value))
        });
    }

    /// For a name that mostly holds something else, such as `auth` or `key`.
    pub fn assigned_if_encoded(&mut self) {
        self.assigned_if(|value| {
            let kinds = [u8::is_ascii_lowercase, u8::is_ascii_uppercase, u8::is_ascii_digit];
            value.len() >= 12
                && value.iter().all(|it| it.is_ascii_alphanumeric() || b"+/=%".contains(it))
                && kinds.iter().all(|is| value.iter().any(is))
        });
    }

    fn assigned_if(&mut self, holds: impl FnOnce(&[u8]) -> bool) {
        if let Some(value) = self.quoted().or_else(|| self.yaml_block()) {
            return self.keep_if(value, holds);
        }
        SCHEMES.iter().any(|scheme| self.eat(scheme));
        let value = self.word(b"\"'\\&,;{}[]");
        self.keep_if(value, |value| value.len() >= 4 && holds(value));
    }

    /// The lines after `|` or `>` that are indented at least as far as the first.
    fn yaml_block(&mut self) -> Option<Range<usize>> {
        let line_start = |rest: &[u8]| match rest {
            [b'\n', b' ', ..] => Some(1),
            [b'\r', b'\n', b' ', ..] => Some(2),
            _ => None,
        };
        self.at += match self.rest() {
            [b'|' | b'>', b'-' | b'+', rest @ ..] => 2 + line_start(rest)?,
            [b'|' | b'>', rest @ ..] => 1 + line_start(rest)?,
            _ => return None,
        };
        let indent = self.take(|byte| byte == b' ').len();
        let mut block = self.take(|byte| byte != b'\n');
        while self.eat("\n") && self.take(|byte| byte == b' ').len() >= indent {
            block.end = self.take(|byte| byte != b'\n').end;
        }
        Some(block)
    }

    /// In prose, the word that follows is a secret only if it holds a digit.
    pub fn mentioned(&mut self) {
        _ = self.eat("\"") || self.eat("'") || self.eat("`");
        let start = self.at;
        let word = self.word(b"\"'`\\,;");
        if word.len() < 6 {
            // So short a word can be the next lead, as in `secret token 1a2b3c`.
            self.at = start;
        }
        self.keep_if(word, |word| word.len() >= 6 && word.iter().any(u8::is_ascii_digit));
    }

    pub fn next_word(&mut self) {
        let word = self.quoted().unwrap_or_else(|| self.word(b"\"'\\"));
        self.keep(word);
    }

    pub fn next_quoted(&mut self) {
        if let Some(value) = self.quoted() {
            self.keep(value);
        }
    }

    pub fn bearer(&mut self) {
        let token = self.take(|byte| byte.is_ascii_alphanumeric() || b"_.~+/=-".contains(&byte));
        self.keep_if(token, |token| token.len() >= 12);
    }

    pub fn cookies(&mut self) {
        let line = self.take(|byte| !b"\"'\\\r\n".contains(&byte));
        self.keep_if(line, |line| {
            line.split(|&it| it == b' ').next().is_some_and(|it| it.contains(&b'='))
        });
    }

    pub fn element(&mut self) {
        let is_data = self.eat("<![CDATA[");
        let content = if is_data { self.before("]]>") } else { self.take(|byte| byte != b'<') };
        // `<password>` alone is a placeholder.
        let is_closed = is_data || self.rest().starts_with(b"</");
        self.keep_if(content, |_| is_closed);
    }

    /// Follows `://user:`. A password can hold `/` and `@` unescaped, but so can the path after a port.
    pub fn url_password(&mut self) {
        let start = self.at;
        let is_address = self.bytes(&self.lead).contains(&b'[');
        let first = self.word(b"\"/@");
        let is_port = match self.bytes(&first) {
            [b'$' | b'{' | b'%' | b'<', ..] => true,
            port => {
                port.first().is_some_and(u8::is_ascii_digit)
                    && !port.iter().any(u8::is_ascii_alphabetic)
            }
        };
        if !is_port && !is_address {
            while !self.is_in_scheme(start) && self.eat("/") {
                self.word(b"\"/@");
            }
        }
        let mut end = start;
        while self.rest().starts_with(b"@") {
            end = self.at;
            self.at += 1;
            self.word(b"\"'/@,;?");
        }
        // That colon can start the next lead.
        self.at -= usize::from(self.is_in_scheme(start));
        self.keep(start..end);
    }

    fn is_in_scheme(&self, start: usize) -> bool {
        self.at > start && self.text.as_bytes()[self.at - 1..].starts_with(b"://")
    }

    /// The lead is `:password@tcp(` or `:password@host:port`.
    pub fn data_source(&mut self) {
        let end = self.bytes(&self.lead).iter().rposition(|&byte| byte == b'@').unwrap_or(0);
        self.keep(self.lead.start + 1..self.lead.start + end);
    }

    /// The lead is `echo password | …`.
    pub fn echoed(&mut self) {
        let printed = self.text[self.lead.clone()].split('|').next().unwrap_or_default().trim_end();
        let word = printed.rsplit(' ').next().unwrap_or_default();
        let end = self.lead.start + printed.len();
        self.keep_if(end - word.len()..end, |word| !word.contains(&b'$'));
    }

    /// The lead is a program or a flag, and its command runs to the next operator or line.
    pub fn command_line(&mut self) {
        let mut reader = FlagReader::default();
        let mut in_quotes = None;
        self.at = self.lead.start;
        loop {
            // Commas and quotes let a command pass that is written as a list.
            let gap = self.take(|byte| b" \t,([".contains(&byte));
            if self.eat("\\\n")
                || self.eat("\\\r\n")
                || (self.bytes(&gap).contains(&b',') && self.eat("\n"))
            {
                continue;
            }
            let word = self.command_word(&mut in_quotes);
            if word.is_empty() {
                break;
            }
            let written = &self.text[word.clone()];
            let opened = written.trim_start_matches(['"', '\'', '\\']);
            let bare = opened.trim_end_matches(['"', '\'', '\\', ',', ']']);
            if let Some(offset) = reader.secret_in(bare) {
                let start = word.end - opened.len();
                let mut end = start + bare.len();
                // A password in quotes of its own can hold spaces.
                if let Some(quote) = in_quotes.filter(|it| self.bytes(&word).contains(it)) {
                    end = self.take(|byte| byte != quote && byte != b'\n').end;
                }
                self.keep(start + offset..end);
            }
        }
        self.at = self.at.max(self.lead.end);
    }

    /// Quoted text is split too, since it can hold another command.
    fn command_word(&mut self, in_quotes: &mut Option<u8>) -> Range<usize> {
        let start = self.at;
        while let Some(&byte) = self.rest().first() {
            let follows_quote =
                self.at > start && b"\"'".contains(&self.text.as_bytes()[self.at - 1]);
            match byte {
                b' ' | b'\t' | b'\r' | b'\n' => break,
                b',' if follows_quote => {
                    *in_quotes = None;
                    break;
                }
                b';' | b'&' | b'|' if in_quotes.is_none() => break,
                b'"' | b'\'' if *in_quotes == Some(byte) => *in_quotes = None,
                b'"' | b'\'' if in_quotes.is_none() => *in_quotes = Some(byte),
                _ => {}
            }
            self.at += 1;
        }
        start..self.at
    }
}
