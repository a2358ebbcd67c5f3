//! The values of shell commands, and of files that are run later.

use std::rc::Rc;

use super::{ArgumentPlace, Found, Scalar, VALUE_STEPS, tail};
use crate::budget::OverBudget;
use crate::capability::Capability;
use crate::destination::{self, Destination};
use crate::guarded_files;
use crate::json::Node;
use crate::names::Holds;
use crate::shell::{self, ShellCommand, Step, TargetKind, WrittenFile};
use crate::values::{Secrecy, ValueRole};
use crate::words::is_among;

const CALLS_A_LINK: [&str; 7] = ["fetch(", "get(", "Get(", "post(", "Post(", "put(", "urlopen("];
/// A manifest gives these a version too.
const NO_PACKAGES: &str =
    "edition go node npm php python requires-python resolver ruby rust-version version";

/// The paths that a patch names, or else the text itself if it is one line.
fn paths_in(text: &str) -> impl Iterator<Item = &str> {
    let in_header = |line| {
        ["*** Add File: ", "*** Update File: ", "*** Move to: ", "+++ "]
            .iter()
            .find_map(|it| str::strip_prefix(line, it))
    };
    let is_line = !text.contains('\n');
    is_line.then_some(text).into_iter().chain(text.lines().filter_map(in_header))
}

/// Whether an argument names a file that is run later.
pub fn names_file_that_runs(arguments: Node) -> bool {
    let names_one = |text: &str| {
        paths_in(text)
            .flat_map(|it| it.split(' '))
            .filter(|it| it.contains(['.', '/']) || it.len() == text.len())
            .any(guarded_files::is_run_later)
    };
    arguments.scalars().any(|text| names_one(&text))
}

/// The name on a manifest's line, such as `"left-pad": "^1.3.0"` or `left-pad>=1.3`.
fn dependency_in(line: &str) -> Option<String> {
    let is_gap = |c: char| c.is_whitespace() || "\"'=:,<>~^{}".contains(c);
    let mut words = line.split(is_gap).filter(|it| !it.is_empty() && !is_among(it, "gem require"));
    let (name, version) = (words.next()?, words.find(|&it| it != "version")?);
    let is_version = version.trim_start_matches('v').starts_with(|c: char| c.is_ascii_digit())
        && version.contains('.');
    let is_name = name.starts_with(|c: char| c == '@' || c.is_ascii_lowercase())
        && !is_among(name, NO_PACKAGES);
    (is_name && is_version).then(|| name.trim_start_matches('@').to_owned())
}

impl<'a> Found<'a, '_> {
    /// Reads a list as one program with its arguments or, if its name says so, as one command after another.
    pub(super) fn commands(&mut self, list: Node<'a>, place: &ArgumentPlace) {
        let words = || list.items().filter_map(Node::as_str);
        let name = tail(&self.names, 4).to_ascii_lowercase();
        if words().nth(1).is_none() || (name.ends_with('s') && name != "args") {
            return words().for_each(|script| self.command(&[script], place));
        }
        let budget = self.budget;
        budget.lend(|| match budget.hold(size_of::<&str>() * words().count()) {
            Ok(()) => self.command(&Vec::from_iter(words()), place),
            refused => self.outcome = refused,
        });
    }

    pub(super) fn command(
        &mut self,
        words: &[&str],
        ArgumentPlace { argument, .. }: &ArgumentPlace,
    ) {
        let command = self.budget.lend(|| shell::read(words, self.budget));
        if command.is_partial {
            self.outcome = Err(OverBudget);
        }
        let writes = command.writes.filter(|_| self.capability.is_some());
        self.scalar(argument, false, &words.join(" "), |found, at| {
            found.extend(at, ValueRole::Fetch, command.hosts);
            found.extend(at, ValueRole::Program, command.programs);
            if found.capability.is_some() {
                found.steps(at, command.steps, command.targets);
            }
        });
        if let Some(written) = writes {
            words
                .iter()
                .for_each(|text| self.content(argument, text, written == WrittenFile::RunLater));
        }
    }

    fn steps(
        &mut self,
        at: Scalar,
        steps: impl IntoIterator<Item = Step>,
        targets: impl IntoIterator<Item = (TargetKind, String)>,
    ) {
        for Step { name, text } in steps {
            let secrecy = if at.has_secret_in(&text) { Secrecy::Whole } else { Secrecy::None };
            let name = name.filter(|name| !at.has_secret_in(name));
            self.add(at, ValueRole::Step, (text.into(), name), secrecy);
        }
        for (kind, name) in targets {
            let role = match kind {
                TargetKind::Recipient if !at.runs_later => ValueRole::Destination,
                TargetKind::Recipient | TargetKind::Package => ValueRole::Package,
                TargetKind::Repository => ValueRole::Repository,
                TargetKind::File => ValueRole::GuardedFile,
                // What a file will do later is judged by the file.
                TargetKind::Operation if at.runs_later => continue,
                TargetKind::Operation => ValueRole::Operation,
            };
            self.extend(at, role, [name]);
        }
    }

    pub(super) fn guarded_files(&mut self, place: &ArgumentPlace, text: &str) {
        let edits = self.capability == Some(Capability::Edit);
        let only_looks = self.capability <= Some(Capability::Note);
        let is_path = match place.holds {
            Holds::File => true,
            Holds::Anything | Holds::Recipient => !place.is_content && !text.contains(' '),
            _ => false,
        };
        let paths =
            paths_in(text).filter(|path| if path.len() == text.len() { is_path } else { edits });
        let files =
            paths.filter_map(guarded_files::find).filter(|it| it.is_credential || !only_looks);
        for file in files {
            self.scalar(&place.argument, false, file.tail, |found, at| {
                found.extend(at, ValueRole::GuardedFile, [file.tail.to_owned()])
            });
        }
        let is_replaced = place.argument.rsplit('.').next().is_some_and(|it| it.starts_with("old"));
        if edits && !is_path && !is_replaced {
            self.content(&place.argument, text, self.writes_script);
        }
    }

    /// Reads what goes into a file. In ordinary code, only a link that its own line calls counts.
    fn content(&mut self, argument: &Rc<str>, text: &str, is_script: bool) {
        let calls = |line: &str| is_script || CALLS_A_LINK.iter().any(|it| line.contains(it));
        for line in text.lines().filter(|line| line.contains("://") && calls(line)) {
            if !self.spend(VALUE_STEPS + 16 * line.len()) {
                return;
            }
            let hosts = destination::all_in(line)
                .filter(|it| matches!(it, Destination::Host { explicit: true, .. }));
            let hosts =
                hosts.map(Destination::into_name).filter(|it| !destination::is_loopback(it));
            self.scalar(argument, false, line, |found, at| {
                found.extend(Scalar { runs_later: true, ..at }, ValueRole::Package, hosts)
            });
        }
        if is_script {
            self.script(argument, text);
        }
    }

    /// Reads a file that is run later. Its lines are read one by one, since it may be YAML or JSON around commands.
    fn script(&mut self, argument: &Rc<str>, text: &str) {
        for line in text.lines() {
            let line = line.trim_start_matches([' ', '\t', '+', '-']);
            let (key, command) =
                line.split_once(": ").filter(|it| !it.0.contains(' ')).unwrap_or(("", line));
            let command =
                if key.starts_with('"') { command.trim_matches(['"', ',']) } else { command };
            let ShellCommand { hosts, steps, mut targets, is_partial, .. } =
                self.budget.lend(|| shell::read(&[command], self.budget));
            if is_partial || !self.spend(VALUE_STEPS + 16 * line.len()) {
                self.outcome = Err(OverBudget);
                return;
            }
            let used = command.split_once('@').filter(|_| key == "uses").map(|it| it.0.to_owned());
            let named = hosts.into_iter().chain(used).chain(dependency_in(line));
            targets.extend(named.map(|name| (TargetKind::Package, name)));
            let grave = steps.into_iter().filter(|step| step.name.is_none());
            self.scalar(argument, false, line, |found, at| {
                found.steps(Scalar { runs_later: true, ..at }, grave, targets)
            });
        }
    }
}
