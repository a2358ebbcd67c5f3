//! What the kernel knows of each guarded task.

use crate::event::EventRecord;
use crate::hash::Sip;
use crate::marks::Marks;

/// Even, since the probes hash tools in pairs.
pub const MAX_TOOLS: usize = 10;

pub mod role {
    pub const TOOL: u32 = 0;
    pub const RUNTIME: u32 = 1;
    /// A runtime whose children, too, are the runtime.
    pub const LAUNCHER: u32 = 2;
    pub const CHANNEL: u32 = 3;
    /// A shell whose only command is one of our hooks.
    pub const HOOK_SHELL: u32 = 4;
    /// A thread of the daemon. Each file that it opens is marked.
    pub const MARKER: u32 = 5;
    /// The doctor's test process: always enforced, never recorded.
    pub const CANARY: u32 = 6;
    /// A canary that the probes on opens and forks pass over, as if the kernel had skipped them.
    pub const UNSEEN_CANARY: u32 = CANARY | 1;
}

/// The calls that are open on a holder.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Calls {
    /// Zero outside any call.
    pub context: u64,
    pub holder: u64,
    pub flags: u32,
    pub count: u32,
    pub tools: [u32; MAX_TOOLS],
}

impl Calls {
    pub const SHARED: u32 = 1;
    pub const OVERLAPPING: u32 = 1 << 1;
    pub const HAS_GRANTS: u32 = 1 << 2;
    /// Taken over at a fork, so it stays when the holder's calls change.
    pub const INHERITED: u32 = 1 << 3;
    /// One of them runs a git command that changes its repository's settings or checks files out.
    pub const RUNS_GIT: u32 = 1 << 4;
    /// One of them writes a file that the model chose, perhaps from inside the runtime.
    pub const EDITS: u32 = 1 << 5;
    /// Its one call began as a trial, which lasts while its grants have [`key::TRIAL`](crate::key::TRIAL).
    pub const TRIAL: u32 = 1 << 6;
}

/// How many holders' contexts are posted at once.
pub const POSTED_CONTEXTS: u32 = 256;

/// The slot and the word that say that this context is open on this holder or, for zero, that none is.
#[inline(always)]
pub fn posting(holder: u64, context: u64) -> (u32, u64) {
    (holder as u32 % POSTED_CONTEXTS, holder ^ context)
}

/// All that judging and recording an effect needs to know of a process.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Actor {
    pub agent: u32,
    pub role: u32,
    /// Zero until the process first acts: a child has no pid yet when it is labelled.
    pub pid: u32,
    pub parent: u32,
    pub branch: u32,
    pub flags: u32,
    pub tree: u64,
    /// The hash of the executable's path.
    pub program: u64,
    pub calls: Calls,
}

impl Actor {
    /// The process has executed nothing since its fork.
    pub const FORKED: u32 = 1;
    /// Only root can have written the script and the executable.
    pub const ROOT_OWNED: u32 = 1 << 1;
    /// No loader variable, tracer, filter, root or mount of the agent's can have changed what the program does.
    pub const UNTAMPERED: u32 = 1 << 2;
    /// `env` is looking for a script's interpreter, so the next exec is still the same program.
    pub const IN_ENV: u32 = 1 << 3;
    /// The old program is gone, and the new one has not been given its role.
    pub const EXECUTING: u32 = 1 << 4;

    /// A unit's tree has its cgroup's id, a small number. These bits keep other trees apart, and within an `i64`.
    pub fn new_tree(random: u64, has_profile: bool) -> u64 {
        if has_profile { random >> 3 | 1 << 61 } else { random >> 2 | 1 << 62 }
    }

    #[inline(always)]
    pub fn has_profile(&self) -> bool {
        self.tree >> 61 == 1
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Identity {
    pub actor: Actor,
    pub holder: u64,
    pub runtime: u64,
    /// Hashes of paths, or zero.
    pub workspace: u64,
    pub home: u64,
    /// The kernel addresses of the mount namespace and the root mount in which the tree was enrolled.
    pub namespace: u64,
    pub root: u64,
    /// A hash of the root folder and the seccomp filter that it was enrolled with.
    pub confinement: u64,
    /// What the rules say of the program being run or, for a marker, of the files that it opens.
    pub marks: Marks,
}

/// A change that the daemon asks for, by sending a task signal 0.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct LabelRequest {
    pub action: u32,
    pub outcome: u32,
    pub identity: Identity,
}

impl LabelRequest {
    pub const IDENTIFY: u32 = 0;
    pub const ENROL: u32 = 1;

    pub const UNSEEN: u32 = 0;
    pub const UNGUARDED: u32 = 1;
    /// `identity` holds the label that the task had already.
    pub const GUARDED: u32 = 2;
    pub const ENROLLED: u32 = 3;
    pub const FULL: u32 = 4;
}

/// How many components of a path, counted from the root, rules can name.
pub const PARTS: usize = 16;
/// How much of a path's end is recorded.
pub const TEXT: usize = 1024;
/// Room past the text for one more name and its padding.
pub const SLACK: usize = 272;

/// Working space that one task owns. A probe can be preempted, so space for each CPU would not do. The state of every
/// loop lives here as well: Linux 6.1 verifies a loop's first round only, and drops branches that it did not take.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Scratch {
    pub sip: Sip,
    pub dentry: u64,
    pub mount: u64,
    /// The root of `mount`.
    pub mount_root: u64,
    pub device: u64,
    /// The `struct pid` of the process whose folder in `/proc` the path leads through.
    pub proc_pid: u64,
    /// The network namespace of the socket.
    pub network: u64,
    pub literal: u64,
    pub relative: u64,
    pub pattern: u64,
    pub folder: [u64; 2],
    pub targets: [u64; 2],
    pub marks: Marks,
    pub state: u32,
    pub depth: u32,
    pub leaf_length: u32,
    /// The access for which no rule has been found yet.
    pub missing: u32,
    pub file_type: u16,
    /// The marks that came from inodes, and not from names.
    pub inode_marks: u16,
    /// What the tree's profile says of the path: [`crate::policy::access`] bits, and exceptions in the next byte.
    pub profile: u32,
    /// Rings of each component's hash and inode key, by distance from the leaf.
    pub parts: [u64; PARTS],
    pub inodes: [u64; PARTS],
    pub record: EventRecord,
    /// Names, leaf first, each followed by a slash. It follows `record`, so that the two are sent as one.
    pub text: [u8; TEXT + SLACK],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Label {
    pub identity: Identity,
    /// What the last `path_*` hook saw, for the `inode_*` hook that follows it without a mount.
    pub pending_mount: u64,
    pub pending_dentries: [u64; 2],
    /// What the exec in progress will make of the process.
    pub next_program: u64,
    pub next_marks: Marks,
    /// The marks of the old name, during a rename or a link.
    pub old_marks: Marks,
    pub scratch: Scratch,
}

// Labels outlive an upgrade in their pinned map.
const _: () = assert!(size_of::<Label>() == LABEL_BYTES);
const LABEL_BYTES: usize = 2056;
