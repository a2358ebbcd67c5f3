//! What the probes send through the ring buffer.

pub mod operation {
    pub const READ: u8 = 0;
    pub const WRITE: u8 = 1;
    pub const READ_WRITE: u8 = 2;
    pub const CREATE: u8 = 3;
    pub const MKDIR: u8 = 4;
    pub const TRUNCATE: u8 = 5;
    pub const CHMOD: u8 = 6;
    pub const UNLINK: u8 = 7;
    pub const RENAME_FROM: u8 = 8;
    pub const RENAME_TO: u8 = 9;
    pub const LINK_FROM: u8 = 10;
    pub const LINK_TO: u8 = 11;
    pub const EXEC: u8 = 12;
    pub const CONNECT: u8 = 13;
    pub const SEND: u8 = 14;
    pub const LOOKUP: u8 = 15;
    pub const SOCKET: u8 = 16;
    pub const MOUNT: u8 = 17;
    pub const SIGNAL: u8 = 18;
    pub const TRACE: u8 = 19;
    pub const BPF: u8 = 20;
    pub const LOAD_MODULE: u8 = 21;
    /// No effect: the text is a new program's arguments and environment.
    pub const STARTED: u8 = 22;
}

pub mod ruling {
    pub const LEARNING: u8 = 0;
    pub const PRECEDENT: u8 = 1;
    /// This and every later one is denied under enforce.
    pub const NO_PRECEDENT: u8 = 2;
    pub const CREDENTIAL: u8 = 3;
    pub const DELEGATION: u8 = 4;
    pub const SELF_PROTECTION: u8 = 5;
    /// Only the egress proxy may take this. A TCP connection is led there, if anything listens.
    pub const PAST_PROXY: u8 = 6;
}

pub mod place {
    pub const FILESYSTEM: u8 = 0;
    pub const WORKSPACE: u8 = 1;
    pub const HOME: u8 = 2;
    pub const TEMPORARY: u8 = 3;
    pub const OWN_PROCESS: u8 = 4;
    pub const OTHER_PROCESS: u8 = 5;
    pub const MEMORY: u8 = 6;
}

/// Which fields of a record name its target.
pub mod target {
    /// The text, `place` and `place_depth`. `name` is the path's hash as a program.
    pub const PATH: u8 = 0;
    /// `address`, `port`, and the hash of a host name in `name`, or zero.
    pub const HOST: u8 = 1;
    pub const RESOLVER: u8 = 2;
    pub const OWN_PORT: u8 = 3;
    /// The text is a name in DNS wire format, and `name` its hash.
    pub const DNS_NAME: u8 = 4;
    /// The text is the name of an abstract socket.
    pub const ABSTRACT: u8 = 5;
    /// `name` is a word of up to eight letters.
    pub const KIND: u8 = 6;
    /// `name` is a pid.
    pub const PROCESS: u8 = 7;
}

/// `length` bytes of text follow it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct EventRecord {
    pub operation: u8,
    pub ruling: u8,
    pub flags: u8,
    pub target: u8,
    pub place: u8,
    /// How many components, from the root, the place stands for.
    pub place_depth: u8,
    pub port: u16,
    pub length: u32,
    pub agent: u32,
    pub pid: u32,
    pub parent: u32,
    pub branch: u32,
    /// For [`operation::STARTED`]: how much of the text's first [`STARTED_ARGUMENTS`] bytes is filled.
    pub arguments_length: u32,
    pub tree: u64,
    pub context: u64,
    pub program: u64,
    pub time: u64,
    pub name: u64,
    pub address: [u64; 2],
}

impl EventRecord {
    pub const BLOCKED: u8 = 1;
    pub const ATTEMPT: u8 = 1 << 1;
    /// The text lacks the path's start.
    pub const CUT: u8 = 1 << 2;
    /// A grant to the runtime holds for it.
    pub const BY_RUNTIME: u8 = 1 << 3;
}

pub const STARTED_ARGUMENTS: usize = 3072;
pub const STARTED_ENVIRONMENT: usize = 5120;

/// One for each agent, and the first for losses that are no agent's.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct EventCounters {
    pub lost: u64,
    /// Bytes sent since the ring buffer was last below half: of ordinary effects, new ones, and fixed-rule hits.
    pub sent_under_pressure: [u64; 3],
    /// Grows with each address that DNS gives the agent, which voids its cached connects.
    pub answers: u64,
}
