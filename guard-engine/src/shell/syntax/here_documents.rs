//! Here-documents: where each ends, and who reads it.

use std::borrow::Cow;

use super::words::WordPlace;
use super::{HereDocument, ShellScanner};
use crate::shell::programs::InputUse;

/// Here-documents that wait for the same line's end. Bash allows no more either.
pub const MOST_AWAITED: usize = 16;

impl<'a> ShellScanner<'a, '_> {
    /// Reads what follows `<<`.
    pub(super) fn announce_here_document(&mut self) {
        let strips_tabs = self.eat(b'-');
        self.skip_blanks();
        let start = self.at;
        let mut delimiter = String::new();
        self.word(&mut delimiter, WordPlace::Argument);
        let written = self.text[start..self.at].replace("\\\n", "");
        // Bash expands nothing in a delimiter, and respells some of it, so the end of the body is in doubt.
        self.found.is_partial |= written.contains(['(', '`', '\u{1}', '\u{7f}'])
            || ["${", "$[", "$'"].iter().any(|opening| written.contains(opening));
        if written.is_empty() || !self.found.require(self.awaited.len() < MOST_AWAITED) {
            return;
        }
        self.found.reread(written.len());
        self.awaited.push(HereDocument {
            number: self.announced,
            delimiter,
            strips_tabs,
            expands: !written.contains(['\'', '"', '\\']),
            input: InputUse::Data,
        });
        self.announced += 1;
    }

    /// Reads the bodies that start here, after a line's end.
    pub(super) fn here_documents(&mut self) {
        for document in std::mem::take(&mut self.awaited) {
            let written = self.body(&document);
            self.pay();
            let start = self.piped.len();
            if document.expands && written.contains(['$', '`', '\\']) {
                let piped = &mut self.piped;
                self.found.inner(written.len(), |found| {
                    ShellScanner::new(written, found).expand(piped, None)
                });
            } else {
                self.piped.push_str(written);
            }
            if document.input != InputUse::Data {
                let mut body = Cow::Borrowed(&self.piped[start..]);
                if document.strips_tabs {
                    body =
                        body.split_inclusive('\n').map(|it| it.trim_start_matches('\t')).collect();
                }
                document.input.feed(&body, self.found);
            }
        }
    }

    fn body(&mut self, document: &HereDocument) -> &'a str {
        let start = self.at;
        while self.at < self.text.len() {
            let line_start = self.at;
            let whole = self.line(document.expands);
            let line = if document.strips_tabs { whole.trim_start_matches('\t') } else { &whole };
            if line == document.delimiter || whole == document.delimiter {
                return &self.text[start..line_start];
            }
            // In a substitution, a line such as `EOF)` also ends the body, and its rest is read as commands.
            if self.substitutions > 0
                && let Some(rest) = line.strip_prefix(&document.delimiter)
                && rest.contains(')')
            {
                if self.found.require(matches!(whole, Cow::Borrowed(_))) {
                    self.found.reread(rest.len());
                    self.at = line_start + whole.len() - rest.len();
                }
                return &self.text[start..line_start];
            }
        }
        &self.text[start..]
    }

    /// Takes a line and its end. With `joins`, a backslash at the end continues it.
    fn line(&mut self, joins: bool) -> Cow<'a, str> {
        let mut line = Cow::Borrowed("");
        loop {
            let rest = &self.text[self.at..];
            let part = &rest[..memchr::memchr(b'\n', rest.as_bytes()).unwrap_or(rest.len())];
            self.at += rest.len().min(part.len() + 1);
            let backslashes = part.bytes().rev().take_while(|&byte| byte == b'\\').count();
            if joins && backslashes % 2 == 1 {
                line.to_mut().push_str(&part[..part.len() - 1]);
            } else if let Cow::Owned(joined) = line {
                return Cow::Owned(joined + part);
            } else {
                return Cow::Borrowed(part);
            }
        }
    }
}
