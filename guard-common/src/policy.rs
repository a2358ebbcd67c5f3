//! The policy that the daemon gives the probes.

pub const MAX_AGENTS: u32 = 4096;
/// Past so many cgroups with agents, the hooks on packets go onto the whole host.
pub const MOST_WATCHED: u32 = 1024;

/// Indices of the array of host-wide words.
pub mod state {
    pub const ENFORCE: u32 = 0;
    /// Changes after any change to a fixed rule, a grant or a mark. Cached verdicts are keyed by it.
    pub const EPOCH: u32 = 1;
    /// Whether the configuration enrols any cgroup.
    pub const HAS_UNITS: u32 = 2;
    /// Never written. A value read from here is one that the verifier cannot know.
    pub const ZERO: u32 = 3;
    /// The rest are written by the loader and the helper.
    pub const SECRET: u32 = 4;
    pub const OBJECT: u32 = 6;
    /// One of [`super::denies`].
    pub const DENIES: u32 = 7;
    pub const CONFIGURED_CREDENTIALS: u32 = 8;
    pub const LINKS: u32 = 9;
    /// Whether a lookup that cannot reach systemd-resolved's socket goes on to a name server.
    pub const FALLS_BACK_TO_DNS: u32 = 10;
    /// Whether the probes that lead connections to the egress proxy are attached.
    pub const LEADS: u32 = 11;
    pub const COUNT: u32 = 16;
}

/// By what means the attached probes deny.
pub mod denies {
    pub const NOTHING: u64 = 0;
    pub const BY_LSM: u64 = 1;
    pub const WITHOUT_LSM: u64 = 2;
}

/// The words of a map with a bit for every thread id that Linux can give.
pub const THREAD_WORDS: u32 = (1 << 22) / u64::BITS;

pub mod access {
    pub const READ: u32 = 1;
    pub const WRITE: u32 = 1 << 1;
    pub const DELETE: u32 = 1 << 2;
    pub const EXEC: u32 = 1 << 3;
    pub const CONNECT: u32 = 1 << 4;
    pub const LOOKUP: u32 = 1 << 5;
    pub const SOCKET: u32 = 1 << 6;
    pub const MOUNT: u32 = 1 << 7;
}

/// Where a profile's rules on paths do not hold as they stand.
pub mod exception {
    /// A start-up file or a client's settings here are only a repository's files, and so is a credential that the agent made.
    pub const OWN: u32 = 1;
    /// It is named like a credential, and is none.
    pub const PUBLIC: u32 = 1 << 1;
    pub const UNREAD: u32 = 1 << 2;
    /// It is neither changed nor the agent's own.
    pub const CLOSED: u32 = 1 << 3;
    pub const CLOSED_BUT_TO_GIT: u32 = 1 << 4;
    /// The same, but open outside any call, since without a channel nothing tells git's work from another's.
    pub const CLOSED_IN_CALLS: u32 = 1 << 5;
    /// An empty folder may be made here.
    pub const MAKEABLE: u32 = 1 << 6;
    /// Nothing is moved from or to this name, and no symlink takes it.
    pub const PINNED: u32 = 1 << 7;
}

/// All zeroes is a sealed agent with no precedent.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct AgentEntry {
    /// Part of every rule's key, so that writing it swaps the whole policy.
    pub generation: u64,
    /// Changes when a call's grants are withdrawn.
    pub epoch: u64,
    /// Nanoseconds on the boot clock.
    pub audit_until: u64,
    pub learn_until: u64,
}

impl AgentEntry {
    pub const FOREVER: u64 = u64::MAX;
}

/// What one scope may do with one target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Permit {
    /// The generation, the context or the tree that the entry belongs to.
    pub owner: u64,
    /// [`access`] bits, shifted by the reach that they have.
    pub access: u64,
}

impl Permit {
    pub const EXACT: u32 = 0;
    pub const CHILDREN: u32 = 8;
    pub const TREE: u32 = 16;
    /// Shifts [`exception`] bits, which have a reach too.
    pub const EXCEPTIONS: u32 = 32;
    /// The owner is a tree, so the entry outlives the daemon.
    pub const OF_TREE: u64 = 1 << 63;
}

/// How many names of one address are kept.
pub const NAMES_PER_ADDRESS: usize = 6;

/// What is known of an address: from the host's files, or from the DNS answers that a tree received.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct KnownAddress {
    /// Newest first.
    pub names: [u64; NAMES_PER_ADDRESS],
    pub used: u64,
    /// The pid that last looked it up or, for a credential, the number that grants know it by.
    pub asked_by: u32,
    pub flags: u32,
}

impl KnownAddress {
    pub const RESOLVER: u32 = 1;
    pub const CREDENTIAL: u32 = 1 << 1;
}
