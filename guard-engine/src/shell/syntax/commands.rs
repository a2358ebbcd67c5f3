//! Lists, pipelines, compound commands and redirections.

use super::ShellScanner;
use super::words::{WordKind, WordPlace};
use crate::shell::programs::{self, InputUse, Words};
use crate::shell::{hosts, targets};

/// Compound commands that are open at once, within one script or substitution.
pub const MOST_OPEN: usize = 256;

/// What the next word is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum NextWord {
    /// A keyword, an assignment or a program.
    #[default]
    Command,
    /// The same, after `time`, which can also be a program with options.
    Timed,
    /// The same, after `coproc`, where a name can come first.
    Coprocess,
    /// A keyword if the word before was a coprocess's name, or else an argument.
    CoprocessBody,
    /// An assignment or a program.
    Program,
    Argument,
    FunctionName,
    LoopVariable,
    LoopIn,
    LoopItem,
    CaseSubject,
    CaseIn,
    /// A pattern, or `esac`.
    FirstPattern,
    Pattern,
    /// A word between `[[` and `]]`.
    Condition,
    Regex,
}

/// A point in what is piped.
#[derive(Clone, Copy, Default)]
struct PipeMark {
    length: usize,
    announced: usize,
}

struct Compound {
    is_subshell: bool,
    pipeline: PipeMark,
    opened: PipeMark,
    outer_has_shell: bool,
}

#[derive(Default)]
struct CommandList {
    expected: NextWord,
    words: String,
    open: Vec<Compound>,
    pipeline: PipeMark,
    follows_pipe: bool,
    /// Whether a command in the innermost compound runs its input as a script.
    has_shell: bool,
    /// Where a compound with such a command has just ended, so that its redirections follow.
    shell_ended: Option<PipeMark>,
}

impl ShellScanner<'_, '_> {
    /// Reads to the end of the text, or of the open substitution. Tells whether a command runs its input as a script.
    pub(super) fn list(&mut self) -> bool {
        let mut list = CommandList { pipeline: self.mark(), ..CommandList::default() };
        loop {
            self.skip_blanks();
            self.pay();
            let Some(byte) = self.peek() else { break };
            let in_condition = matches!(list.expected, NextWord::Condition | NextWord::Regex);
            match byte {
                b'#' => _ = self.until(|byte| byte == b'\n'),
                b'\n' => self.newline(&mut list),
                b'(' | b'|' if list.expected == NextWord::Regex => self.next_word(&mut list),
                b'<' | b'>' if self.is_process_substitution() => self.next_word(&mut list),
                b'(' | b')' | b'<' | b'>' | b'&' | b'|' if in_condition => self.at += 1,
                b'<' | b'>' => self.redirection(&mut list),
                b'&' | b';' | b'|' => self.separator(&mut list),
                b'(' => self.opening(&mut list),
                b')' => {
                    if self.closing(&mut list) {
                        break;
                    }
                }
                _ => self.next_word(&mut list),
            }
        }
        self.end_command(&mut list, false);
        list.has_shell
    }

    fn mark(&self) -> PipeMark {
        PipeMark { length: self.piped.len(), announced: self.announced }
    }

    fn newline(&mut self, list: &mut CommandList) {
        use NextWord::*;
        self.at += 1;
        let goes_on = matches!(list.expected, CaseIn | FirstPattern | LoopIn | Condition)
            || (list.expected == Command && list.follows_pipe);
        if !goes_on {
            self.end_command(list, false);
        }
        self.here_documents();
        if !goes_on {
            self.end_pipeline(list);
        }
    }

    fn separator(&mut self, list: &mut CommandList) {
        if self.eat_pair(b'&', b'>') {
            self.eat(b'>');
            return self.redirection_target(list);
        }
        let is_or = self.eat_pair(b'|', b'|');
        if !is_or && self.eat(b'|') {
            if list.expected != NextWord::Pattern {
                self.eat(b'&');
                self.end_command(list, true);
                list.follows_pipe = true;
            }
            return;
        }
        let ends_case_item = !is_or && (self.eat_pair(b';', b';') || self.eat_pair(b';', b'&'));
        if ends_case_item {
            self.eat(b'&');
        } else if !is_or {
            _ = self.eat(b';') || self.eat_pair(b'&', b'&') || self.eat(b'&');
        }
        self.end_command(list, false);
        self.end_pipeline(list);
        if ends_case_item {
            list.expected = NextWord::FirstPattern;
        }
    }

    fn opening(&mut self, list: &mut CommandList) {
        self.at += 1;
        if list.expected == NextWord::FirstPattern {
            list.expected = NextWord::Pattern;
            return;
        }
        self.end_command(list, false);
        let inside = self.at;
        if self.eat(b'(') {
            if self.arithmetic(&mut String::new()) {
                return;
            }
            // It was two subshells. Bash reads them again from a copy, but takes here-documents from the lines after them.
            let copy = &self.text[inside..self.at];
            self.found.is_partial |= self.found.reread(copy.len())
                && copy.contains('\n')
                && (copy.contains("<<") || !self.awaited.is_empty());
            (self.at, self.paid) = (inside, inside);
        }
        self.open(list, true);
    }

    /// Tells whether it ends the substitution.
    fn closing(&mut self, list: &mut CommandList) -> bool {
        self.at += 1;
        if list.expected == NextWord::Pattern {
            list.words.clear();
            list.expected = NextWord::Command;
            return false;
        }
        self.end_command(list, false);
        while let Some(compound) = list.open.pop() {
            self.close(list, &compound);
            if compound.is_subshell {
                return false;
            }
        }
        self.substitutions > 0
    }

    fn open(&mut self, list: &mut CommandList, is_subshell: bool) {
        self.found.require(list.open.len() < MOST_OPEN);
        let opened = self.mark();
        let outer_has_shell = std::mem::take(&mut list.has_shell);
        list.open.push(Compound { is_subshell, pipeline: list.pipeline, opened, outer_has_shell });
        list.pipeline = opened;
    }

    fn close(&mut self, list: &mut CommandList, compound: &Compound) {
        list.pipeline = compound.pipeline;
        list.shell_ended = list.has_shell.then(|| self.mark());
        if list.has_shell {
            self.feed(&InputUse::Script, compound.pipeline, compound.opened);
        }
        list.has_shell |= compound.outer_has_shell;
    }

    fn next_word(&mut self, list: &mut CommandList) {
        use NextWord::*;
        let start = list.words.len();
        let place = match list.expected {
            Command | Timed | Coprocess | CoprocessBody | Program => WordPlace::Command,
            Regex => WordPlace::Regex,
            _ => WordPlace::Argument,
        };
        let kind = self.word(&mut list.words, place);
        let word = &list.words[start..];
        let bare = if kind == WordKind::Bare { word } else { "" };
        let is_descriptor = !bare.is_empty()
            && !matches!(list.expected, Condition | Regex)
            && matches!(self.peek(), Some(b'<' | b'>'))
            && (bare.bytes().all(|it| it.is_ascii_digit())
                || (bare.starts_with('{') && bare.ends_with('}')));
        let takes_keyword = matches!(list.expected, Command | Timed | Coprocess | CoprocessBody);
        if takes_keyword && let Some((nesting, next)) = keyword(bare) {
            list.words.truncate(start);
            return self.enter_keyword(list, nesting, next);
        }
        let (is_kept, next) = match (list.expected, bare) {
            _ if is_descriptor => (false, list.expected),
            (Command | Timed, "time") if !list.follows_pipe => (true, Timed),
            (Timed, "-p" | "--") => (true, Timed),
            (Command | Timed | Coprocess | Program, _) if kind == WordKind::Assignment => {
                hosts::url(word.split_once('=').map_or(word, |(_, value)| value), self.found);
                (false, Program)
            }
            (Coprocess, _) => (true, CoprocessBody),
            (Command | Timed | CoprocessBody | Program | Argument, _) => (true, Argument),
            (FunctionName, _) | (LoopIn, "do") | (Condition | Regex, "]]") => (false, Command),
            (LoopVariable, _) => (false, LoopIn),
            (LoopIn | LoopItem, _) => {
                hosts::url(word, self.found);
                (false, LoopItem)
            }
            (CaseSubject, _) => (false, CaseIn),
            (CaseIn, _) => (false, FirstPattern),
            (FirstPattern, "esac") => {
                list.words.truncate(start);
                return self.enter_keyword(list, Nesting::Closes, Command);
            }
            // Patterns are kept until their `)`, and are read as a command if none comes.
            (FirstPattern | Pattern, _) => (true, Pattern),
            (Condition, "=~") => (false, Regex),
            (Condition | Regex, _) => (false, Condition),
        };
        if is_kept {
            list.words.push('\0');
        } else {
            list.words.truncate(start);
        }
        list.expected = next;
    }

    fn enter_keyword(&mut self, list: &mut CommandList, nesting: Nesting, next: NextWord) {
        self.end_command(list, false);
        match nesting {
            Nesting::Opens => self.open(list, false),
            Nesting::Closes => {
                if let Some(compound) = list.open.pop_if(|compound| !compound.is_subshell) {
                    self.close(list, &compound);
                }
            }
            Nesting::Stays => {}
        }
        list.expected = next;
    }

    fn redirection(&mut self, list: &mut CommandList) {
        if self.eat_pair(b'<', b'<') {
            if self.eat(b'<') {
                let mut text = String::new();
                self.skip_blanks();
                self.word(&mut text, WordPlace::Argument);
                self.piped.extend([&text, "\n"]);
            } else {
                self.announce_here_document();
            }
            return list.follow_redirection();
        }
        self.peek();
        self.at += 1;
        if self.eat(b'&') {
            self.skip_blanks();
            // The `-` that closes a descriptor is a token, so a word can touch it.
            if self.eat(b'-') {
                return list.follow_redirection();
            }
        } else if !self.is_process_substitution() {
            _ = self.eat(b'>') || self.eat(b'|');
        }
        self.redirection_target(list);
    }

    fn redirection_target(&mut self, list: &mut CommandList) {
        self.skip_blanks();
        if self.peek() != Some(b'#') {
            let mut target = String::new();
            self.word(&mut target, WordPlace::Argument);
            hosts::device(&target, self.found);
            targets::redirection(&target, self.found);
        }
        list.follow_redirection();
    }

    fn end_command(&mut self, list: &mut CommandList, is_piped: bool) {
        let words = std::mem::take(&mut list.words);
        let input = programs::run(Words::new(&words), self.found);
        if is_piped || !list.open.is_empty() || self.substitutions > 0 {
            programs::print(Words::new(&words), &mut self.piped, self.found);
        }
        // An inner script may be as long as the whole, so the words make room for it.
        drop(words);
        self.feed(&input, list.pipeline, self.mark());
        if let Some(ended) = list.shell_ended.take() {
            self.feed(&InputUse::Script, ended, self.mark());
        }
        list.has_shell |= input == InputUse::Script;
        (list.expected, list.follows_pipe) = (NextWord::Command, false);
    }

    fn end_pipeline(&mut self, list: &mut CommandList) {
        // What a compound or a substitution prints may yet be piped on.
        if list.open.is_empty() && self.substitutions == 0 {
            self.piped = String::new();
        }
        list.pipeline = self.mark();
    }

    fn feed(&mut self, input: &InputUse, from: PipeMark, to: PipeMark) {
        if *input == InputUse::Data {
            return;
        }
        input.feed(&self.piped[from.length..to.length], self.found);
        for document in &mut self.awaited {
            if (from.announced..to.announced).contains(&document.number)
                && document.input == InputUse::Data
            {
                if let InputUse::Arguments(command) = input {
                    self.found.reread(command.len());
                }
                document.input = input.clone();
            }
        }
    }
}

impl CommandList {
    /// After a redirection no word is a keyword.
    fn follow_redirection(&mut self) {
        match self.expected {
            NextWord::Command | NextWord::Timed | NextWord::Coprocess => {
                self.expected = NextWord::Program;
            }
            NextWord::CoprocessBody => self.expected = NextWord::Argument,
            _ => {}
        }
    }
}

enum Nesting {
    Opens,
    Closes,
    Stays,
}

fn keyword(word: &str) -> Option<(Nesting, NextWord)> {
    Some(match word {
        "{" | "if" | "until" | "while" => (Nesting::Opens, NextWord::Command),
        "for" | "select" => (Nesting::Opens, NextWord::LoopVariable),
        "case" => (Nesting::Opens, NextWord::CaseSubject),
        "}" | "done" | "esac" | "fi" => (Nesting::Closes, NextWord::Command),
        "!" | "do" | "elif" | "else" | "then" => (Nesting::Stays, NextWord::Command),
        "[[" => (Nesting::Stays, NextWord::Condition),
        "coproc" => (Nesting::Stays, NextWord::Coprocess),
        "function" => (Nesting::Stays, NextWord::FunctionName),
        _ => return None,
    })
}
