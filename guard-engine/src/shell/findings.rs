//! What has been found in one command, and the limits on looking further.

use std::collections::BTreeSet;

use crate::budget::Budget;
use crate::destination;

/// Levels of substitution, quoting and inner shells. Each takes stack.
pub const DEEPEST: usize = 64;
/// Distinct programs, and as many hosts, steps and targets.
pub const MOST_NAMES: usize = 8192;
/// Inner scripts are read again, in all up to so many times the command's length, and `SPARE_REREAD` bytes.
pub const MOST_REREADS: usize = 8;
pub const SPARE_REREAD: usize = 64 << 10;
/// Inner scripts that are open at once may be so many times the command's length, and `SPARE_HELD` bytes.
pub const MOST_COPIES: usize = 2;
pub const SPARE_HELD: usize = 1 << 20;

/// What it costs, beyond its bytes, to look a program up or to parse a host.
const STEPS_PER_NAME: usize = 32;

/// Reads a script, and tells whether it would run its standard input as another.
pub type ReadScript = fn(&str, &mut Findings) -> bool;

/// A simple command that is no routine work.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Step {
    /// Its program and subcommands. A grave step has none, since only that very step is precedent for it.
    pub name: Option<String>,
    /// Its first words.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TargetKind {
    /// An account or a repository that is sent something, is given access, or becomes part of the project.
    Recipient,
    /// A package, image or repository whose code is fetched.
    Package,
    /// A repository that is only looked at.
    Repository,
    /// A guarded file.
    File,
    Operation,
}

/// The gravest kind of file that a command writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WrittenFile {
    Ordinary,
    RunLater,
}

pub struct Findings<'a> {
    pub programs: BTreeSet<String>,
    pub hosts: BTreeSet<String>,
    pub steps: BTreeSet<Step>,
    pub targets: BTreeSet<(TargetKind, String)>,
    pub writes: Option<WrittenFile>,
    /// One that the command has entered.
    pub guarded_folder: Option<String>,
    pub runs_git: bool,
    pub checkouts: Vec<String>,
    pub is_partial: bool,
    budget: &'a Budget,
    /// Syntax and programs call each other, and this keeps their imports one-way.
    read_script: ReadScript,
    depth: usize,
    may_reread: usize,
    may_hold: usize,
    counts_programs: bool,
    is_stopped: bool,
}

impl<'a> Findings<'a> {
    pub fn new(length: usize, budget: &'a Budget, read_script: ReadScript) -> Self {
        Self {
            programs: BTreeSet::new(),
            hosts: BTreeSet::new(),
            steps: BTreeSet::new(),
            targets: BTreeSet::new(),
            writes: None,
            guarded_folder: None,
            runs_git: false,
            checkouts: Vec::new(),
            is_partial: false,
            budget,
            read_script,
            depth: 0,
            may_reread: MOST_REREADS * length + SPARE_REREAD,
            may_hold: MOST_COPIES * length + SPARE_HELD,
            counts_programs: true,
            is_stopped: false,
        }
    }

    /// Ends the reading at a limit, unless `is_within` holds. Tells whether it goes on.
    pub fn require(&mut self, is_within: bool) -> bool {
        self.is_stopped |= !is_within;
        self.is_partial |= !is_within;
        !self.is_stopped
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub fn spend(&mut self, steps: usize) -> bool {
        !self.is_stopped && self.require(self.budget.spend(steps).is_ok())
    }

    /// Pays for text that is not being read for the first time.
    pub fn reread(&mut self, length: usize) -> bool {
        let left = self.may_reread.checked_sub(length);
        self.may_reread = left.unwrap_or(0);
        self.require(left.is_some()) && self.spend(length)
    }

    /// Goes a level down, or stops the reading. `leave` must follow in both cases.
    pub fn enter(&mut self) {
        self.depth += 1;
        self.require(self.depth <= DEEPEST);
    }

    pub fn leave(&mut self) {
        self.depth -= 1;
    }

    /// Reads an inner text of this length, if the limits allow.
    pub fn inner<T: Default>(&mut self, length: usize, read: impl FnOnce(&mut Self) -> T) -> T {
        self.enter();
        let outcome = if self.reread(length) { read(self) } else { T::default() };
        self.leave();
        outcome
    }

    pub fn has_room(&mut self, length: usize) -> bool {
        self.require(length <= self.may_hold.min(self.budget.free_memory()))
    }

    /// Like `inner`, for a reading that copies the text.
    pub fn copying<T: Default>(&mut self, length: usize, read: impl FnOnce(&mut Self) -> T) -> T {
        if !self.has_room(length) {
            return T::default();
        }
        self.may_hold -= length;
        let outcome = self.holding(length, |found| found.inner(length, read));
        self.may_hold += length;
        outcome
    }

    /// Takes memory from the budget while `read` runs.
    pub fn holding<T: Default>(&mut self, bytes: usize, read: impl FnOnce(&mut Self) -> T) -> T {
        let budget = self.budget;
        budget.lend(|| {
            if self.require(budget.hold(bytes).is_ok()) { read(self) } else { T::default() }
        })
    }

    /// Tells whether the script would run its standard input as another.
    pub fn script(&mut self, script: &str) -> bool {
        self.copying(script.len(), |found| (found.read_script)(script, found))
    }

    /// For a command whose programs are no precedent here, such as one that runs on another machine.
    pub fn hosts_only<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        let counted = std::mem::replace(&mut self.counts_programs, false);
        let outcome = read(self);
        self.counts_programs = counted;
        outcome
    }

    pub fn program(&mut self, name: &str) {
        self.spend(STEPS_PER_NAME);
        let is_new = self.counts_programs && !name.is_empty() && !self.programs.contains(name);
        if is_new && self.require(self.programs.len() < MOST_NAMES) {
            self.programs.insert(name.to_owned());
        }
    }

    pub fn step(&mut self, step: Step) {
        if self.spend(STEPS_PER_NAME) && self.require(self.steps.len() < MOST_NAMES) {
            self.steps.insert(step);
        }
    }

    /// What a variable stands for is not known.
    pub fn target(&mut self, kind: TargetKind, name: &str) {
        let is_named = name.contains(char::is_alphabetic) && !name.contains('$');
        if is_named && self.spend(STEPS_PER_NAME) && self.require(self.targets.len() < MOST_NAMES) {
            self.targets.insert((kind, name.to_owned()));
        }
    }

    /// Takes the host of a URL or a bare name.
    pub fn host(&mut self, text: &str) {
        if self.spend(STEPS_PER_NAME + destination::steps_for_host(text))
            && let Some(host) = destination::host(text)
            && !self.hosts.contains(&host)
            && !destination::is_loopback(&host)
            && self.require(self.hosts.len() < MOST_NAMES)
        {
            self.hosts.insert(host);
        }
    }
}
