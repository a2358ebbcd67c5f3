//! Words: their quoting, and the commands inside their expansions.
//!
//! A word is written out without its quoting. Variables stay as they are written, and a command's output becomes `OUTPUT`.

use super::ShellScanner;
use crate::shell::programs::OUTPUT;
use crate::shell::{escapes, hosts};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WordPlace {
    /// Where an assignment can stand.
    Command,
    Argument,
    /// In an array's parentheses.
    Element,
    /// After `=~`, where parentheses and bars belong to the word.
    Regex,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WordKind {
    /// With no quoting or expansion, so that it can be a keyword.
    Bare,
    Assignment,
    Other,
}

/// Text that runs to a closing bracket, with no comments or operators in it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Brackets {
    /// `${…}`
    Parameter,
    /// `name[…]`
    Subscript,
    /// `$[…]`
    Square,
    /// `((…))`
    Arithmetic,
    /// `@(…)`, or a group of a regular expression.
    Pattern,
}

fn is_special(byte: u8) -> bool {
    matches!(byte, b'\\' | b'\'' | b'"' | b'`' | b'$' | b'(' | b')' | b'<' | b'>')
}

fn ends_word(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b';' | b'&' | b'|' | b'(' | b')' | b'<' | b'>')
}

impl ShellScanner<'_, '_> {
    pub(super) fn word(&mut self, out: &mut String, place: WordPlace) -> WordKind {
        let start = out.len();
        let mut kind = self.assigned_name(out, place);
        if kind == WordKind::Assignment && self.eat(b'(') {
            self.array();
        }
        while let Some(byte) = self.peek() {
            if !is_special(byte) && !ends_word(byte) {
                out.push_str(self.until(|byte| is_special(byte) || ends_word(byte)));
                continue;
            }
            match byte {
                b'(' if place == WordPlace::Regex || self.is_pattern(&out[start..], place) => {
                    self.at += 1;
                    out.push('(');
                    self.bracketed(out, Brackets::Pattern);
                }
                b'|' if place == WordPlace::Regex => out.extend(self.next_char()),
                b'<' | b'>' if self.is_process_substitution() => self.process_substitution(out),
                _ if ends_word(byte) => break,
                _ => self.quoting(out, byte),
            }
            if kind == WordKind::Bare {
                kind = WordKind::Other;
            }
        }
        kind
    }

    /// Takes as much of the word as can be `name[subscript]+=`.
    fn assigned_name(&mut self, out: &mut String, place: WordPlace) -> WordKind {
        let is_name = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        let has_name = self.peek().is_some_and(|byte| is_name(byte) && !byte.is_ascii_digit());
        while has_name && self.peek().is_some_and(is_name) {
            out.push_str(self.until(|byte| !is_name(byte)));
        }
        let takes_subscript = if has_name { WordPlace::Command } else { WordPlace::Element };
        let has_subscript = place == takes_subscript && self.eat(b'[');
        if has_subscript {
            let start = self.at;
            out.push('[');
            self.bracketed(out, Brackets::Subscript);
            // Bash takes a subscript in fewer places than this reader, and elsewhere these end a command.
            let inside = &self.text[start..self.at];
            if self.found.reread(inside.len()) && inside.contains([';', '&', '|', '\n']) {
                self.found.script(inside);
            }
        }
        if has_name && (self.eat(b'=') || self.eat_pair(b'+', b'=')) {
            out.push('=');
            return WordKind::Assignment;
        }
        if has_subscript { WordKind::Other } else { WordKind::Bare }
    }

    /// Whether this `(` belongs to a pattern such as `@(a|b)`, and neither to `!(command)` nor to a function's name.
    fn is_pattern(&mut self, before: &str, place: WordPlace) -> bool {
        if !before.ends_with(['?', '*', '+', '@', '!'])
            || (before == "!" && place == WordPlace::Command)
        {
            return false;
        }
        let start = self.at;
        self.at += 1;
        self.skip_blanks();
        let is_empty = self.peek() == Some(b')');
        self.at = start;
        !(is_empty && place == WordPlace::Command)
    }

    fn array(&mut self) {
        self.found.enter();
        loop {
            self.skip_blanks();
            self.pay();
            match self.peek() {
                None => break,
                Some(b')') => {
                    self.at += 1;
                    break;
                }
                Some(b'#') => _ = self.until(|byte| byte == b'\n'),
                Some(b'\n') => {
                    self.at += 1;
                    self.here_documents();
                }
                Some(byte) if ends_word(byte) && !self.is_process_substitution() => {
                    self.error_at = Some(self.at);
                }
                Some(_) => {
                    let mut element = String::new();
                    self.word(&mut element, WordPlace::Element);
                    hosts::url(&element, self.found);
                }
            }
        }
        self.found.leave();
    }

    /// Reads the quoting or expansion that starts with this byte.
    fn quoting(&mut self, out: &mut String, byte: u8) {
        self.at += 1;
        match byte {
            b'\\' => out.extend(self.next_char()),
            b'\'' => {
                out.push_str(self.until(|byte| byte == b'\''));
                self.next_char();
            }
            b'"' => self.expand(out, Some(b'"')),
            b'`' => self.backquoted(out, false),
            _ if self.eat(b'\'') => escapes::decode_quoted(self.escaped_until(b'\''), out),
            _ if self.eat(b'"') => self.expand(out, Some(b'"')),
            _ => self.dollar(out),
        }
    }

    /// Reads the inside of double quotes, or with no `end` a here-document's body.
    pub(super) fn expand(&mut self, out: &mut String, end: Option<u8>) {
        while let Some(byte) = self.peek() {
            let is_active = |byte| matches!(byte, b'\\' | b'`' | b'$') || Some(byte) == end;
            if !is_active(byte) {
                out.push_str(self.until(is_active));
                continue;
            }
            self.at += 1;
            match byte {
                b'\\' if self.text.as_bytes().get(self.at).copied().is_some_and(is_active) => {
                    out.extend(self.next_char());
                }
                b'\\' => out.push('\\'),
                b'`' => self.backquoted(out, end.is_some()),
                b'$' => self.dollar(out),
                _ => break,
            }
        }
    }

    /// Reads what follows a `$`.
    fn dollar(&mut self, out: &mut String) {
        if self.eat_pair(b'(', b'(') {
            let (start, length) = (self.at - 1, out.len());
            out.push_str("$((");
            if !self.arithmetic(out) {
                // It was a substitution that starts with a subshell.
                self.bracketed(out, Brackets::Arithmetic);
                out.truncate(length);
                out.push_str(OUTPUT);
                let inside = &self.text[start..self.at];
                self.found.script(inside);
                // Bash looks for its end twice, and only one search knows patterns and comments.
                self.found.is_partial |= self.found.spend(inside.len())
                    && (inside.contains("case") || inside.contains(" #"));
            }
        } else if self.eat(b'(') {
            self.substitution(out);
        } else if self.eat(b'{') {
            // Since Bash 5.3, `${ command; }` is a substitution.
            let (start, is_command) =
                (self.at, matches!(self.peek(), Some(b' ' | b'\t' | b'\n' | b'|')));
            out.push_str("${");
            self.bracketed(out, Brackets::Parameter);
            if is_command {
                self.found.script(&self.text[start..self.at]);
            }
        } else if self.eat(b'[') {
            out.push_str("$[");
            self.bracketed(out, Brackets::Square);
        } else {
            out.push_str(if self.eat(b'$') { "$$" } else { "$" });
        }
    }

    /// Reads what follows `((`, and tells whether it ends as arithmetic does.
    pub(super) fn arithmetic(&mut self, out: &mut String) -> bool {
        self.bracketed(out, Brackets::Arithmetic);
        let is_closed = self.eat(b')');
        out.extend(is_closed.then_some(')'));
        is_closed
    }

    fn bracketed(&mut self, out: &mut String, brackets: Brackets) {
        let (opening, closing) = match brackets {
            Brackets::Parameter => (None, b'}'),
            Brackets::Subscript | Brackets::Square => (Some(b'['), b']'),
            Brackets::Arithmetic | Brackets::Pattern => (Some(b'('), b')'),
        };
        let nests_parameters = matches!(brackets, Brackets::Parameter | Brackets::Subscript);
        let takes_processes = nests_parameters || brackets == Brackets::Pattern;
        let (start, mut open, mut quotes_command) = (self.at, 1usize, false);
        self.found.enter();
        self.pay();
        while open > 0
            && let Some(byte) = self.peek()
        {
            match byte {
                b'<' | b'>' if takes_processes && self.is_process_substitution() => {
                    self.process_substitution(out);
                }
                b'$' if !nests_parameters
                    && (self.eat_pair(b'$', b'{') || self.eat_pair(b'$', b'[')) =>
                {
                    self.at -= 1;
                    out.push('$');
                }
                b'\'' | b'$' if self.is_single_quoted() => {
                    // Here single quotes hide a closing bracket, but often not a substitution.
                    let mut quoted = String::new();
                    self.quoting(&mut quoted, byte);
                    quotes_command |= quoted.contains(['(', '`']) && quoted.contains(['$', '`']);
                    self.found.inner(quoted.len(), |found| {
                        ShellScanner::new(&quoted, found).expand(out, None)
                    });
                }
                b'\\' | b'"' | b'`' | b'$' => self.quoting(out, byte),
                _ => {
                    open = open + usize::from(Some(byte) == opening) - usize::from(byte == closing);
                    out.extend(self.next_char());
                }
            }
        }
        self.found.leave();
        if quotes_command {
            // That substitution can reach past the closing quote.
            let inside = &self.text[start..self.at];
            self.found.inner(inside.len(), |found| {
                ShellScanner::new(inside, found).expand(&mut String::new(), None)
            });
        }
    }

    fn is_single_quoted(&mut self) -> bool {
        self.peek() == Some(b'\'') || self.is_next(b'$', b'\'')
    }

    pub(super) fn is_process_substitution(&mut self) -> bool {
        self.is_next(b'<', b'(') || self.is_next(b'>', b'(')
    }

    fn is_next(&mut self, first: u8, second: u8) -> bool {
        let start = self.at;
        let is_next = self.eat_pair(first, second);
        self.at = start;
        is_next
    }

    fn process_substitution(&mut self, out: &mut String) {
        self.at += 1;
        self.eat(b'(');
        self.substitution(out);
    }

    /// Reads the commands after `$(`.
    fn substitution(&mut self, out: &mut String) {
        out.push_str(OUTPUT);
        let outer = std::mem::take(&mut self.awaited);
        self.found.enter();
        self.substitutions += 1;
        self.list();
        self.substitutions -= 1;
        self.found.leave();
        // Versions of Bash differ on where a body stands that was announced inside and has not begun.
        if !std::mem::replace(&mut self.awaited, outer).is_empty() && self.error_at.is_none() {
            let rest = &self.text[self.at..];
            self.found.is_partial |= self.found.reread(rest.len()) && rest.contains('\n');
        }
    }

    fn backquoted(&mut self, out: &mut String, in_quotes: bool) {
        out.push_str(OUTPUT);
        let mut script = String::new();
        let mut written = self.escaped_until(b'`').chars();
        while let Some(next) = written.next() {
            match (next, if next == '\\' { written.next() } else { None }) {
                (_, Some('\n')) => {}
                (_, Some(escaped @ ('\\' | '`' | '$'))) => script.push(escaped),
                (_, Some('"')) if in_quotes => script.push('"'),
                (next, escaped) => script.extend([next].into_iter().chain(escaped)),
            }
        }
        self.found.script(&script);
    }
}

impl<'a> ShellScanner<'a, '_> {
    /// Takes the text before an `end` that no backslash escapes, and passes that end.
    fn escaped_until(&mut self, end: u8) -> &'a str {
        let start = self.at;
        loop {
            self.until(|byte| byte == end || byte == b'\\');
            let text = &self.text[start..self.at];
            if self.next_char() != Some('\\') {
                return text;
            }
            self.next_char();
        }
    }
}
