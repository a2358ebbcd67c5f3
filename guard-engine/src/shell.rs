//! Reads a shell command for the programs that it runs and the hosts that it names. Paths are left to the kernel.

use std::collections::BTreeSet;

use tree_sitter::{Node, Parser};

use crate::budget::Budget;
use crate::destination::{self, Destination};

/// A longer command is not parsed, and every host in it counts.
const LONGEST: usize = 256 << 10;
/// The same holds below so many levels of `sh -c` and the like.
const DEEPEST: usize = 8;

const SHELLS: &[&str] = &["sh", "bash", "dash", "zsh", "ksh"];
/// Programs that run the rest of their arguments.
const WRAPPERS: &[&str] = &[
    "command", "doas", "env", "exec", "nice", "nohup", "setsid", "stdbuf", "sudo", "time",
    "timeout", "xargs",
];
/// Programs that take a host without a scheme.
const NETWORK: &[&str] = &[
    "curl", "dig", "ftp", "host", "http", "https", "nc", "ncat", "netcat", "nslookup", "ping",
    "sftp", "socat", "ssh", "telnet", "wget",
];
/// Programs that take `host:path`.
const COPYING: &[&str] = &["git", "rsync", "scp"];
/// Each program's options that take a value which is neither a host nor a command.
const VALUED: &[(&str, &str)] = &[
    ("curl", "-A -D -F -H -T -X -b -c -d -o -u --cacert --cert --key --header --output --form"),
    ("curl", "--data --data-binary --data-raw --data-urlencode --json --upload-file"),
    ("wget", "-O -P -U -o --header --output-document --post-data --post-file"),
    ("ssh", "-E -F -i -l -o"),
    ("sftp", "-F -b -i -o"),
    ("sudo", "-g -u"),
    ("doas", "-u"),
    ("env", "-C -u"),
    ("timeout", "-s"),
];
/// Programs to which a URL is only text.
const TEXTUAL: &[&str] =
    &["[", "awk", "echo", "egrep", "fgrep", "grep", "printf", "rg", "sed", "test"];

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ShellCommand {
    pub programs: BTreeSet<String>,
    pub hosts: BTreeSet<String>,
    /// Some of it could not be read, so it may run or reach more.
    pub is_partial: bool,
}

/// Reads a script, or a program and its arguments.
pub fn read(words: &[&str], _budget: &Budget) -> ShellCommand {
    let mut command = ShellCommand::default();
    match words {
        [program, _, ..] if !program.contains(char::is_whitespace) => {
            command.run(&words.iter().map(|&word| word.to_owned()).collect::<Vec<_>>(), 0);
        }
        scripts => scripts.iter().for_each(|script| command.script(script, 0)),
    }
    command.hosts.retain(|host| !destination::is_loopback(host));
    command
}

impl ShellCommand {
    fn script(&mut self, script: &str, depth: usize) {
        let mut parser = Parser::new();
        let readable = script.len() <= LONGEST
            && depth <= DEEPEST
            && parser.set_language(&tree_sitter_bash::LANGUAGE.into()).is_ok();
        let Some(tree) = readable.then(|| parser.parse(script, None)).flatten() else {
            return self.every_host(script);
        };
        let mut nodes = vec![tree.root_node()];
        while let Some(node) = nodes.pop() {
            let mut cursor = node.walk();
            match node.kind() {
                "command" => {
                    let arguments = node.children_by_field_name("argument", &mut cursor);
                    let words = node.child_by_field_name("name").into_iter().chain(arguments);
                    self.run(&words.map(|word| unquoted(word, script)).collect::<Vec<_>>(), depth);
                }
                "variable_assignment" => {
                    let value = node.child_by_field_name("value");
                    self.hosts.extend(value.and_then(|value| url_host(&unquoted(value, script))));
                }
                "file_redirect" => {
                    let target = node.child_by_field_name("destination");
                    self.hosts
                        .extend(target.and_then(|target| device_host(&unquoted(target, script))));
                }
                _ => {}
            }
            nodes.extend(node.named_children(&mut cursor));
        }
    }

    fn run(&mut self, mut words: &[String], depth: usize) {
        while let [first, arguments @ ..] = words {
            let program = first.rsplit('/').next().unwrap_or(first);
            self.programs.insert(program.to_owned());
            if !WRAPPERS.contains(&program) {
                return self.arguments(program, arguments, depth);
            }
            let own = |(previous, word): &(&String, &String)| {
                word.starts_with(|c: char| c == '-' || c == '{' || c.is_ascii_digit())
                    || word.contains('=')
                    || takes_value(program, previous)
            };
            words = &arguments[words.iter().zip(arguments).take_while(own).count()..];
        }
    }

    fn arguments(&mut self, program: &str, arguments: &[String], depth: usize) {
        if program == "eval" {
            return self.script(&arguments.join(" "), depth + 1);
        }
        let inline = |pair: &&[String]| pair[0].starts_with('-') && pair[0].ends_with('c');
        if SHELLS.contains(&program)
            && let Some(pair) = arguments.windows(2).find(inline)
        {
            return self.script(&pair[1], depth + 1);
        }
        if TEXTUAL.contains(&program) {
            return;
        }
        let network = NETWORK.contains(&program);
        let mut previous = "";
        for word in arguments {
            let valued = takes_value(program, previous);
            if network && !valued && !word.starts_with('-') && !word.contains("://") {
                self.hosts.extend(bare_host(word));
            } else if COPYING.contains(&program) && !word.contains("://") {
                self.hosts.extend(word.split_once(':').and_then(|(host, _)| {
                    if program != "git" || host.contains('@') { bare_host(host) } else { None }
                }));
            } else {
                self.hosts.extend(url_host(word));
            }
            previous = word;
        }
    }

    fn every_host(&mut self, text: &str) {
        let hosts =
            destination::all_in(text).filter(|found| matches!(found, Destination::Host { .. }));
        self.hosts.extend(hosts.map(Destination::into_name));
    }
}

fn takes_value(program: &str, option: &str) -> bool {
    VALUED.iter().any(|&(own, options)| own == program && options.split(' ').any(|it| it == option))
}

/// A word without its quoting. Expansions stay as they are written, but a command inside one is read on its own.
fn unquoted(word: Node, script: &str) -> String {
    let mut text = String::new();
    let mut parts = vec![word];
    while let Some(part) = parts.pop() {
        let written = script.get(part.byte_range()).unwrap_or_default();
        match part.kind() {
            "command_name" | "concatenation" | "string" => {
                let first = parts.len();
                parts.extend(part.named_children(&mut part.walk()));
                parts[first..].reverse();
            }
            "command_substitution" | "process_substitution" => text.push_str("$_"),
            "raw_string" | "ansi_c_string" => {
                text.push_str(written.trim_start_matches('$').trim_matches('\''))
            }
            _ => text.extend(written.split('\\')),
        }
    }
    text
}

/// The host of a word that is a URL, or an option that is set to one.
fn url_host(word: &str) -> Option<String> {
    let (before, _) = word.split_once("://")?;
    let start = before.rfind(['=', '+']).map_or(0, |at| at + 1);
    let is_scheme =
        !before.contains(char::is_whitespace) && before[start..].chars().all(char::is_alphanumeric);
    is_scheme.then(|| destination::host(&word[start..]))?
}

fn bare_host(word: &str) -> Option<String> {
    // socat writes `TCP4:host:port`.
    let word = word
        .split_once(':')
        .filter(|(kind, _)| kind.chars().all(char::is_alphanumeric))
        .map_or(word, |(_, rest)| rest);
    let plausible = !word.starts_with(['.', '/', '~', '@']) && !word.contains(char::is_whitespace);
    let named = word.split('/').next()?.contains(['.', '@']);
    (plausible && named).then(|| destination::host(word))?
}

/// Bash connects for a redirection to `/dev/tcp/HOST/PORT`.
fn device_host(path: &str) -> Option<String> {
    destination::host(path.strip_prefix("/dev/tcp/").or_else(|| path.strip_prefix("/dev/udp/"))?)
}
