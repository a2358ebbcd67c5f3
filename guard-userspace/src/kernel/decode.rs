//! Turns the probes' records into events.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use guard_common::event::{EventRecord, STARTED_ARGUMENTS, operation, place, ruling, target};
use guard_common::hash::Secret;
use guard_engine::effects::{
    Effect, EffectRule, FixedRule, Operation, Pattern, Place, Process, ReadPath, Ruling, Target,
    escape,
};
use guard_engine::guard::{EventSource, KernelEvent};
use guard_engine::ids::{AgentId, ContextId, TreeId};
use hashbrown::DefaultHashBuilder;
use lru::LruCache;

use super::compile::{PLACES, program_key};
use super::hosts;

/// How many programs, and how many host names, are remembered.
const MAX_NAMES: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();
const MAX_UNKNOWN: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// So many paths of reads are remembered, of up to so many bytes each.
const READ_PATHS: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
const READ_PATH_BYTES: usize = 256;

/// Gives the path of the program that a process runs now, if that has this key.
pub type ProgramLookup = Box<dyn Fn(u32, u64) -> Option<String>>;

/// Records name programs and hosts by their hashes. This remembers the text of those that it has met.
pub struct EventDecoder {
    secret: Secret,
    programs: LruCache<u64, Arc<str>>,
    hosts: LruCache<u64, Arc<str>>,
    path: Vec<u8>,
    /// By their records' text. The standard hash would take a tenth of the daemon's work on a call.
    reads: LruCache<Box<[u8]>, Arc<ReadPath>, DefaultHashBuilder>,
    /// The record with which the latest run of reads began.
    run: EventRecord,
    pub look_up: ProgramLookup,
    /// The lookups that gave nothing, which a flood of events must not repeat.
    unknown: LruCache<(u32, u64), ()>,
}

/// After a restart, records hold hashes whose text only the earlier daemon met. The rules name most of them.
#[derive(Default)]
pub struct RuleNames {
    programs: HashMap<u64, Arc<str>>,
    hosts: HashMap<u64, Arc<str>>,
}

impl RuleNames {
    pub fn of<'a>(secret: Secret, rules: impl IntoIterator<Item = &'a EffectRule>) -> Self {
        let mut names = Self::default();
        for rule in rules {
            if let Pattern::Host(name, _) = &rule.pattern {
                names.hosts.insert(hosts::name_key(secret, name), name.as_str().into());
            }
            if let Some(program) = &rule.program {
                names.programs.insert(program_key(secret, program), program.as_str().into());
            }
        }
        names
    }
}

fn remember(table: &mut LruCache<u64, Arc<str>>, key: u64, text: &str) -> Arc<str> {
    Arc::clone(table.get_or_insert(key, || text.into()))
}

impl EventDecoder {
    pub fn new(secret: Secret) -> Self {
        // `LruCache::new` would allocate for the whole limit at once.
        let [mut programs, mut hosts] = [LruCache::unbounded(), LruCache::unbounded()];
        programs.resize(MAX_NAMES);
        hosts.resize(MAX_NAMES);
        let (look_up, unknown) = (Box::new(|_, _| None), LruCache::new(MAX_UNKNOWN));
        let mut reads = LruCache::unbounded_with_hasher(DefaultHashBuilder::default());
        reads.resize(READ_PATHS);
        let run = EventRecord::default();
        Self { secret, programs, hosts, path: Vec::new(), reads, run, look_up, unknown }
    }

    pub fn meet_host(&mut self, name: &str) {
        remember(&mut self.hosts, hosts::name_key(self.secret, name), name);
    }

    pub fn meet_rules(&mut self, RuleNames { programs, hosts }: RuleNames) {
        for (table, names) in [(&mut self.programs, programs), (&mut self.hosts, hosts)] {
            for (key, name) in names.into_iter().take(MAX_NAMES.get()) {
                table.get_or_insert(key, || name);
            }
        }
    }

    /// Adds the record's event, unless it is malformed.
    #[expect(unsafe_code, reason = "the ring buffer hands over a record as bytes")]
    pub fn decode(&mut self, bytes: &[u8], events: &mut Vec<KernelEvent>) {
        let Some((header, text)) = bytes.split_at_checked(size_of::<EventRecord>()) else { return };
        // SAFETY: the header is as long as a record, and any bytes are one.
        let record = unsafe { header.as_ptr().cast::<EventRecord>().read_unaligned() };
        let Some(text) = text.get(..record.length as usize) else { return };
        let kind = (record.operation, record.ruling, record.flags, record.target);
        if kind == (operation::READ, ruling::PRECEDENT, 0, target::PATH)
            && record.place != place::MEMORY
            && text.len() <= READ_PATH_BYTES
        {
            self.add_read(&record, text, events);
        } else {
            events.extend(self.event(&record, text));
        }
    }

    fn add_read(&mut self, record: &EventRecord, text: &[u8], events: &mut Vec<KernelEvent>) {
        let path = self.reads.get(text).cloned().unwrap_or_else(|| {
            let path = Arc::new(ReadPath::new(self.whole_path(text)));
            self.reads.put(text.into(), Arc::clone(&path));
            path
        });
        let actor = |it: &EventRecord| {
            (it.agent, it.pid, it.parent, it.branch, it.tree, it.context, it.program)
        };
        let after = u32::try_from((record.time / 1000).wrapping_sub(self.run.time / 1000));
        match (events.last_mut(), after) {
            (Some(KernelEvent::Reads(.., reads)), Ok(after))
                if actor(record) == actor(&self.run) =>
            {
                reads.push((after, path))
            }
            _ => {
                self.run = *record;
                let process = self.process(record);
                events.push(KernelEvent::Reads(source_of(record), process, vec![(0, path)]));
            }
        }
    }

    fn process(&mut self, record: &EventRecord) -> Process {
        Process {
            is_runtime: record.flags & EventRecord::BY_RUNTIME != 0,
            pid: record.pid,
            parent: record.parent,
            program: self.program(record.pid, record.program),
        }
    }

    fn event(&mut self, record: &EventRecord, text: &[u8]) -> Option<KernelEvent> {
        let origin = source_of(record);
        if record.operation == operation::STARTED {
            let strings =
                [text.get(..record.arguments_length as usize)?, text.get(STARTED_ARGUMENTS..)?]
                    .join(&0);
            return Some(KernelEvent::Started(origin, strings));
        }
        let effect = Effect {
            operation: operation_of(record.operation)?,
            target: self.target(record, text),
            process: self.process(record),
            ruling: ruling_of(record.ruling),
            blocked: record.flags & EventRecord::BLOCKED != 0,
            attempt: record.flags & (EventRecord::ATTEMPT | EventRecord::BLOCKED) != 0,
        };
        Some(KernelEvent::Effect(origin, effect))
    }

    fn target(&mut self, record: &EventRecord, text: &[u8]) -> Target {
        let address = || hosts::address_from(record.address);
        match record.target {
            target::PATH => self.path(record, text),
            target::HOST => Target::Host {
                name: self.hosts.get(&record.name).map(ToString::to_string),
                address: address(),
                port: record.port,
            },
            target::RESOLVER => Target::Resolver(address()),
            target::OWN_PORT => Target::OwnPort(record.port),
            target::DNS_NAME => {
                Target::Name(remember(&mut self.hosts, record.name, &host_name(text)).to_string())
            }
            target::ABSTRACT => Target::Name(format!("@{}", escape(text))),
            target::PROCESS => Target::Name(format!("process {}", record.name)),
            _ => Target::Name(
                String::from_utf8_lossy(&record.name.to_le_bytes())
                    .trim_end_matches('\0')
                    .to_owned(),
            ),
        }
    }

    fn whole_path(&mut self, names: &[u8]) -> String {
        self.path.clear();
        let mut ends = memchr::memrchr_iter(b'/', names).peekable();
        while let Some(end) = ends.next() {
            self.path.push(b'/');
            self.path.extend_from_slice(&names[ends.peek().map_or(0, |before| before + 1)..end]);
        }
        if self.path.is_empty() { "/".to_owned() } else { escape(&self.path) }
    }

    fn path(&mut self, record: &EventRecord, names: &[u8]) -> Target {
        let place = PLACES
            .iter()
            .find(|(_, code)| *code == record.place)
            .map_or(Place::Filesystem, |(place, _)| *place);
        let path = match place {
            Place::Memory => "(memory file)".to_owned(),
            _ => self.whole_path(names),
        };
        if record.flags & EventRecord::CUT != 0 {
            return Target::LongPath(path);
        }
        let mut slashes = memchr::memchr_iter(b'/', path.as_bytes());
        let below = slashes.nth(record.place_depth.into()).unwrap_or(path.len());
        if record.operation == operation::EXEC {
            let named =
                if matches!(place, Place::Filesystem | Place::Home) { &path[below..] } else { "" };
            remember(&mut self.programs, record.name, &format!("{}{named}", place.variable()));
        }
        Target::Path { path, place, below }
    }

    pub fn program(&mut self, pid: u32, key: u64) -> Option<Arc<str>> {
        if let Some(known) = self.programs.get(&key) {
            return Some(Arc::clone(known));
        }
        if self.unknown.contains(&(pid, key)) {
            return None;
        }
        let Some(path) = (self.look_up)(pid, key) else {
            self.unknown.put((pid, key), ());
            return None;
        };
        Some(remember(&mut self.programs, key, &path))
    }
}

fn source_of(record: &EventRecord) -> EventSource {
    EventSource {
        agent: AgentId(record.agent),
        tree: TreeId(record.tree),
        context: (record.context != 0).then_some(ContextId(record.context)),
        branch: record.branch,
        since_boot: Duration::from_nanos(record.time),
    }
}

/// From DNS wire format.
fn host_name(mut wire: &[u8]) -> String {
    let mut labels = Vec::new();
    while let Some((&length @ 1.., rest)) = wire.split_first() {
        let (label, rest) = rest.split_at(rest.len().min(length.into()));
        labels.push(escape(&label.to_ascii_lowercase()).replace('.', "\\x2e"));
        wire = rest;
    }
    labels.join(".")
}

fn operation_of(code: u8) -> Option<Operation> {
    Some(match code {
        operation::READ => Operation::Read,
        operation::WRITE => Operation::Write,
        operation::READ_WRITE => Operation::ReadWrite,
        operation::CREATE => Operation::Create,
        operation::MKDIR => Operation::Mkdir,
        operation::TRUNCATE => Operation::Truncate,
        operation::CHMOD => Operation::Chmod,
        operation::UNLINK => Operation::Unlink,
        operation::RENAME_FROM => Operation::RenameFrom,
        operation::RENAME_TO => Operation::RenameTo,
        operation::LINK_FROM => Operation::LinkFrom,
        operation::LINK_TO => Operation::LinkTo,
        operation::EXEC => Operation::Exec,
        operation::CONNECT => Operation::Connect,
        operation::SEND => Operation::Send,
        operation::LOOKUP => Operation::Lookup,
        operation::SOCKET => Operation::Socket,
        operation::MOUNT => Operation::Mount,
        operation::SIGNAL => Operation::Signal,
        operation::TRACE => Operation::Trace,
        operation::BPF => Operation::Bpf,
        operation::LOAD_MODULE => Operation::LoadModule,
        _ => return None,
    })
}

fn ruling_of(code: u8) -> Ruling {
    match code {
        ruling::LEARNING => Ruling::Learning,
        ruling::PRECEDENT => Ruling::Precedent,
        ruling::CREDENTIAL => Ruling::Fixed(FixedRule::Credential),
        ruling::DELEGATION => Ruling::Fixed(FixedRule::Delegation),
        ruling::SELF_PROTECTION => Ruling::Fixed(FixedRule::SelfProtection),
        ruling::PAST_PROXY => Ruling::Fixed(FixedRule::PastProxy),
        _ => Ruling::NoPrecedent,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        /// Otherwise a learned lookup would be denied, or a dot inside a label would pass for another name.
        #[test]
        fn a_name_read_from_a_query_hashes_as_the_probe_hashed_it(labels in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..20), 1..5)) {
            let secret = Secret([8, 9]);
            let wire: Vec<u8> = labels.iter().flat_map(|label| [label.len() as u8].into_iter().chain(label.iter().copied())).chain([0]).collect();
            prop_assert_eq!(hosts::name_key(secret, &host_name(&wire)), secret.host(labels.iter().map(Vec::as_slice)));
        }
    }
}
