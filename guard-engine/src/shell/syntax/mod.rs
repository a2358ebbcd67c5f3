//! Bash's syntax, read in one pass. Each simple command is handed on as soon as it ends.

mod commands;
mod here_documents;
mod words;

use super::findings::Findings;
use super::programs::InputUse;

/// Reads a script, and tells whether it would run its standard input as another.
pub fn read(mut script: &str, found: &mut Findings) -> bool {
    let mut has_shell = false;
    loop {
        let mut scanner = ShellScanner::new(script, found);
        has_shell |= scanner.list();
        let Some(error) = scanner.error_at else { return has_shell };
        // Bash drops the rest of that line, with whatever it opens, and runs the next.
        let (line, rest) = script[error..].split_once('\n').unwrap_or((&script[error..], ""));
        found.script(line);
        script = rest;
    }
}

struct ShellScanner<'a, 'b> {
    text: &'a str,
    at: usize,
    /// How far the budget has been paid.
    paid: usize,
    found: &'a mut Findings<'b>,
    /// What the open pipelines are known to carry: here-documents, here-strings, and what `echo` and `printf` print.
    piped: String,
    /// Here-documents whose bodies start on the next line.
    awaited: Vec<HereDocument>,
    /// How many here-documents have been announced.
    announced: usize,
    /// How many `$(`, `<(` and `>(` are open.
    substitutions: usize,
    /// Where an array holds an operator, the one syntax error after which Bash goes on.
    error_at: Option<usize>,
}

struct HereDocument {
    number: usize,
    delimiter: String,
    strips_tabs: bool,
    expands: bool,
    input: InputUse,
}

impl<'a, 'b> ShellScanner<'a, 'b> {
    fn new(text: &'a str, found: &'a mut Findings<'b>) -> Self {
        Self {
            text,
            at: 0,
            paid: 0,
            found,
            piped: String::new(),
            awaited: Vec::new(),
            announced: 0,
            substitutions: 0,
            error_at: None,
        }
    }

    /// The next byte after any line continuations. There is none once the reading has stopped.
    fn peek(&mut self) -> Option<u8> {
        if self.found.is_stopped() || self.error_at.is_some() {
            return None;
        }
        loop {
            match &self.text.as_bytes()[self.at..] {
                [b'\\', b'\n', ..] => self.at += 2,
                rest => return rest.first().copied(),
            }
        }
    }

    fn eat(&mut self, byte: u8) -> bool {
        let is_next = self.peek() == Some(byte);
        self.at += usize::from(is_next);
        is_next
    }

    /// Takes both bytes or neither.
    fn eat_pair(&mut self, first: u8, second: u8) -> bool {
        let start = self.at;
        let are_next = self.eat(first) && self.eat(second);
        self.at = if are_next { self.at } else { start };
        are_next
    }

    /// Takes the text up to a byte that `ends` it, which must be ASCII.
    fn until(&mut self, ends: impl Fn(u8) -> bool) -> &'a str {
        let rest = &self.text[self.at..];
        let length = rest.bytes().position(ends).unwrap_or(rest.len());
        self.at += length;
        &rest[..length]
    }

    fn next_char(&mut self) -> Option<char> {
        let next = self.text[self.at..].chars().next()?;
        self.at += next.len_utf8();
        Some(next)
    }

    fn skip_blanks(&mut self) {
        while self.eat(b' ') || self.eat(b'\t') {}
    }

    /// Pays for the bytes since the last payment, and for one token.
    fn pay(&mut self) {
        const STEPS_PER_TOKEN: usize = 8;
        self.found.spend(STEPS_PER_TOKEN + self.at.saturating_sub(self.paid));
        self.paid = self.at;
    }
}
