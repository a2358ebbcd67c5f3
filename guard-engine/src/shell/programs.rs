//! What one simple command does with its words and with its standard input.

use super::findings::Findings;
use super::options::{self, OptionValue, ProgramOptions};
use super::{escapes, hosts, steps};

/// Stands in a word for the output of a command. A script that holds it runs that output, like piped text.
pub const OUTPUT: &str = "$_";

/// A command's words without their quoting, in one string, each ended by a NUL.
#[derive(Clone)]
pub struct Words<'a>(&'a str);

impl<'a> Words<'a> {
    pub fn new(joined: &'a str) -> Self {
        Self(joined)
    }

    fn peek(&self) -> Option<&'a str> {
        self.clone().next()
    }

    /// Reads the words as one script, as `eval` does. Tells whether it would run its standard input as another.
    fn evaluate(&self, found: &mut Findings) -> bool {
        match self.0.split_once('\0') {
            Some((script, "")) => found.script(script),
            _ => found.copying(self.0.len(), |found| found.script(&self.0.replace('\0', " "))),
        }
    }
}

impl<'a> Iterator for Words<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let end = self.0.bytes().position(|byte| byte == 0)?;
        let word = &self.0[..end];
        self.0 = &self.0[end + 1..];
        Some(word.trim_end_matches('\r'))
    }
}

/// What a command makes of the text that is piped or redirected into it.
#[derive(Clone, Default, PartialEq, Eq)]
pub enum InputUse {
    #[default]
    Data,
    Script,
    RemoteScript,
    /// More words for this command, as `xargs` adds them.
    Arguments(String),
}

impl InputUse {
    fn script_if(is_script: bool) -> Self {
        if is_script { Self::Script } else { Self::Data }
    }

    pub fn feed(&self, input: &str, found: &mut Findings) {
        match self {
            _ if input.is_empty() => {}
            Self::Data => {}
            Self::Script => _ = found.script(input),
            Self::RemoteScript => _ = found.hosts_only(|found| found.script(input)),
            Self::Arguments(command) => found.copying(command.len() + input.len(), |found| {
                let mut words = command.clone();
                for word in input.split_whitespace() {
                    words.extend(word.split(['\'', '"', '\\']).chain(["\0"]));
                }
                found.hosts_only(|found| run(Words(&words), found));
            }),
        }
    }
}

pub fn run(mut words: Words, found: &mut Findings) -> InputUse {
    found.spend(words.0.len());
    let mut after_xargs = None;
    let mut input = InputUse::Data;
    while let Some(first) = words.next() {
        let program = first.rsplit('/').next().unwrap_or(first);
        if !is_syntax(first) {
            found.program(program);
        }
        let options = options::of_wrapper(program);
        // With no command, `env` prints the environment.
        if options.is_none() || words.0.is_empty() {
            steps::read(first, words.clone(), found);
        }
        let Some(options) = options else {
            input = arguments(program, words, found);
            break;
        };
        if let Some(split) = skip_wrapper(program, &options, &mut words, found) {
            return found.copying(split.len() + words.0.len(), |found| {
                let script = format!("env {split} {}", words.0).replace('\0', " ");
                InputUse::script_if(found.script(&script))
            });
        }
        // With no command, `sudo -s` starts a shell.
        input = InputUse::script_if(matches!(program, "sudo" | "doas"));
        if program == "xargs" && !words.0.is_empty() {
            after_xargs = Some(words.0);
        }
    }
    match after_xargs {
        Some(command) if input == InputUse::Data => InputUse::Arguments(command.to_owned()),
        _ => input,
    }
}

/// Builtins that are written as part of the language, and are not counted as programs.
fn is_syntax(word: &str) -> bool {
    matches!(word, "[" | "declare" | "export" | "local" | "readonly" | "typeset" | "unset")
}

/// Skips a wrapper's own words. Stops early at a command line in one word, which `env -S` takes.
fn skip_wrapper<'a>(
    program: &str,
    options: &ProgramOptions,
    words: &mut Words<'a>,
    found: &mut Findings,
) -> Option<&'a str> {
    while let Some(word) = words.peek() {
        if word.starts_with('-') {
            words.next();
            found.spend(options.steps(word));
            if let OptionValue::Leading(split) = options.value(word, words) {
                return Some(split);
            }
        } else if program == "timeout" {
            words.next();
            break;
        } else if word.contains('=') && matches!(program, "env" | "sudo" | "time") {
            words.next();
            hosts::url(word, found);
        } else {
            break;
        }
    }
    None
}

fn arguments(program: &str, mut words: Words, found: &mut Findings) -> InputUse {
    match program {
        "sh" | "ash" | "bash" | "dash" | "ksh" | "zsh" | "$SHELL" | "${SHELL}" | "$BASH" => {
            return shell(words, found);
        }
        "eval" | "trap" => {
            if words.peek() == Some("--") {
                words.next();
            }
            if program == "eval" {
                return InputUse::script_if(words.evaluate(found) || words.0.contains(OUTPUT));
            }
            found.hosts_only(|found| found.script(words.next().unwrap_or_default()));
        }
        "." | "source" => return InputUse::script_if(words.next().is_some_and(is_input)),
        // To these a URL is only text.
        "[" | "awk" | "echo" | "egrep" | "fgrep" | "grep" | "printf" | "rg" | "sed" | "test" => {}
        "git" | "rsync" | "scp" => {
            words.for_each(|word| hosts::remote_path(word, program == "git", found));
        }
        "find" => find(words, found),
        _ => match options::of_network_program(program) {
            Some(options) => return network(program, &options, words, found),
            None => words.for_each(|word| hosts::url(word, found)),
        },
    }
    InputUse::Data
}

fn is_input(file: &str) -> bool {
    matches!(file, "/dev/stdin" | "/dev/fd/0" | "/proc/self/fd/0" | OUTPUT)
}

fn shell(mut words: Words, found: &mut Findings) -> InputUse {
    let (mut is_inline, mut reads_input) = (false, false);
    let operand = loop {
        match words.next() {
            Some("-" | "--") => break words.next(),
            Some("--init-file" | "--rcfile") => _ = words.next(),
            Some(long) if long.starts_with("--") => {}
            Some(letters) if letters.starts_with(['-', '+']) => {
                is_inline |= letters.contains('c');
                reads_input |= letters.contains('s');
                letters.matches(['o', 'O']).for_each(|_| _ = words.next());
            }
            // A variable may hold options, or nothing.
            Some(word) if word.starts_with('$') && !is_inline => {}
            operand => break operand,
        }
    };
    words.for_each(|word| hosts::url(word, found));
    match operand {
        Some(script) if is_inline => {
            InputUse::script_if(found.script(script) || script.contains(OUTPUT))
        }
        Some(file) => InputUse::script_if(reads_input || is_input(file)),
        None => InputUse::Script,
    }
}

fn find(mut words: Words, found: &mut Findings) {
    while words.any(|word| matches!(word, "-exec" | "-execdir" | "-ok" | "-okdir")) {
        let rest = words.0;
        let mut previous = "";
        let mut length = 0;
        while let Some(word) = words.next().filter(|&it| it != ";" && (previous, it) != ("{}", "+"))
        {
            (previous, length) = (word, rest.len() - words.0.len());
        }
        found.inner(length, |found| found.hosts_only(|found| run(Words(&rest[..length]), found)));
    }
}

fn network(
    program: &str,
    options: &ProgramOptions,
    mut words: Words,
    found: &mut Findings,
) -> InputUse {
    let (mut has_host, mut takes_options) = (false, true);
    while let (rest, Some(word)) = (words.clone(), words.next()) {
        if word == "--" {
            takes_options = false;
        } else if takes_options && word.starts_with('-') {
            found.spend(options.steps(word));
            match options.value(word, &mut words) {
                OptionValue::Plain(value) => hosts::url(value, found),
                OptionValue::Leading(value) => route(value, found),
                OptionValue::None => hosts::url(word, found),
            }
        } else if program == "ssh" && has_host {
            let reads_script = found.hosts_only(|found| rest.evaluate(found));
            return if reads_script { InputUse::RemoteScript } else { InputUse::Data };
        } else {
            has_host = true;
            // To dig this is the server, and to curl a URL with no user.
            let server = word.strip_prefix('@').filter(|_| matches!(program, "curl" | "dig"));
            hosts::operand(server.unwrap_or(word), found);
        }
    }
    if program == "ssh" { InputUse::RemoteScript } else { InputUse::Data }
}

/// A proxy, a jump host, a forwarding such as `80:host:80`, or a setting of ssh or wget.
fn route(value: &str, found: &mut Findings) {
    let places = match value.split_once(['=', ' ']) {
        Some((name, setting)) if name.chars().all(|it| it.is_alphanumeric() || it == '_') => {
            match name.to_ascii_lowercase().as_str() {
                "hostname" | "proxyjump" => setting.trim_start_matches(['=', ' ']),
                "localcommand" | "proxycommand" | "remotecommand" => {
                    found.hosts_only(|found| found.script(setting));
                    return;
                }
                proxy if proxy.ends_with("proxy") => return hosts::operand(setting, found),
                _ => return hosts::url(setting, found),
            }
        }
        _ if value.contains("://") => return hosts::url(value, found),
        _ => value,
    };
    for place in places.split(',') {
        let place = place.rsplit('@').next().unwrap_or(place);
        place.split(':').for_each(|name| hosts::operand(name, found));
    }
}

/// Appends what the command prints, if its words alone say so.
pub fn print(mut words: Words, out: &mut String, found: &mut Findings) {
    let program = loop {
        let program = words.next().and_then(|first| first.rsplit('/').next()).unwrap_or_default();
        let Some(options) = options::of_wrapper(program) else { break program };
        skip_wrapper(program, &options, &mut words, found);
    };
    match program {
        "echo" => {
            let is_option = |word: &str| {
                word.strip_prefix('-').is_some_and(|it| it.trim_matches(['n', 'e', 'E']).is_empty())
            };
            let (mut decodes, mut ends_line) = (false, true);
            while let Some(option) = words.peek().filter(|word| is_option(word)) {
                decodes |= option.contains('e');
                ends_line &= !option.contains('n');
                words.next();
            }
            for (index, word) in words.enumerate() {
                out.extend((index > 0).then_some(' '));
                if decodes { escapes::decode(word, out) } else { out.push_str(word) }
            }
            out.extend(ends_line.then_some('\n'));
        }
        "printf" => {
            let Some(format) = words.find(|&word| word != "--") else { return };
            // The format is used again for as long as arguments are left.
            while printf(format, &mut words, out)
                && !words.0.is_empty()
                && found.reread(format.len())
                && found.has_room(out.len())
            {}
        }
        _ => {}
    }
}

/// Tells whether the format takes an argument.
fn printf(mut format: &str, arguments: &mut Words, out: &mut String) -> bool {
    let mut takes_one = false;
    while let Some((plain, rest)) = format.split_once('%') {
        escapes::decode(plain, out);
        let mut rest =
            rest.trim_start_matches(|it: char| it.is_ascii_digit() || "-+ #.".contains(it)).chars();
        match rest.next() {
            Some('%') => out.push('%'),
            Some('b') => escapes::decode(arguments.next().unwrap_or_default(), out),
            _ => out.push_str(arguments.next().unwrap_or_default()),
        }
        takes_one |= !format[plain.len()..].starts_with("%%");
        format = rest.as_str();
    }
    escapes::decode(format, out);
    takes_one
}
