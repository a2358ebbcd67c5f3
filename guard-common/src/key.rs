//! The keys of the maps. Each is one word, derived alike by the probes and the daemon.

use crate::hash::{Secret, chain};

/// Keeps the kinds of key apart.
#[derive(Clone, Copy)]
#[repr(u64)]
enum Tag {
    Place = 1,
    Stem,
    Extension,
    Numbered,
    Resolver,
    OwnPort,
    Lookup,
    Kind,
    CallGrants,
    Unit,
    Tree,
    WebPort,
}

#[inline(always)]
fn tagged(secret: Secret, tag: Tag, value: u64) -> u64 {
    chain(chain(secret.0[0], tag as u64), value)
}

/// Where the hash of a path starts. See [`crate::event::place`].
#[inline(always)]
pub fn place(secret: Secret, place: u8) -> u64 {
    tagged(secret, Tag::Place, place.into())
}

#[inline(always)]
pub fn stem(secret: Secret, stem: u64) -> u64 {
    tagged(secret, Tag::Stem, stem)
}

#[inline(always)]
pub fn extension(secret: Secret, extension: u64) -> u64 {
    tagged(secret, Tag::Extension, extension)
}

#[inline(always)]
pub fn numbered(secret: Secret, folder: u64, name: u64) -> u64 {
    chain(tagged(secret, Tag::Numbered, name), folder)
}

/// A port on a host name or an address.
#[inline(always)]
pub fn endpoint(host: u64, port: u16) -> u64 {
    chain(host, port.into())
}

#[inline(always)]
pub fn resolver(secret: Secret) -> u64 {
    tagged(secret, Tag::Resolver, 0)
}

#[inline(always)]
pub fn own_port(secret: Secret) -> u64 {
    tagged(secret, Tag::OwnPort, 0)
}

/// Among the runtime's rules, for an agent behind the egress proxy.
#[inline(always)]
pub fn web_port(secret: Secret, port: u16) -> u64 {
    tagged(secret, Tag::WebPort, port.into())
}

#[inline(always)]
pub fn lookup(secret: Secret, host: u64) -> u64 {
    tagged(secret, Tag::Lookup, host)
}

/// A kind of socket or mount, as a word of up to eight letters.
#[inline(always)]
pub fn kind(secret: Secret, word: u64) -> u64 {
    tagged(secret, Tag::Kind, word)
}

/// A cgroup of this name, wherever it stands.
#[inline(always)]
pub fn unit(secret: Secret, name: u64) -> u64 {
    tagged(secret, Tag::Unit, name)
}

/// The scope of the runtime's footprint is that of a tool with this number.
pub const RUNTIME: u32 = 0;

pub fn tool(secret: Secret, name: &str) -> u32 {
    (secret.name(name.as_bytes()) as u32).max(RUNTIME + 1)
}

/// The rules of one tool in one generation of an agent's policy.
#[inline(always)]
pub fn tool_scope(generation: u64, tool: u32) -> u64 {
    chain(generation, tool.into())
}

/// The rules that last as long as one context is open.
#[inline(always)]
pub fn call_scope(secret: Secret, context: u64) -> u64 {
    tagged(secret, Tag::CallGrants, context)
}

/// A target among a context's grants that stands for all which no fixed rule denies.
pub const TRIAL: u64 = 1;

/// The rules that a profile gives one tree: all its processes, or else its runtime.
#[inline(always)]
pub fn tree_scope(secret: Secret, tree: u64, of_runtime: bool) -> u64 {
    chain(tagged(secret, Tag::Tree, tree), of_runtime as u64)
}

/// `program` is zero for a rule that holds for every program.
#[inline(always)]
pub fn rule(scope: u64, program: u64, target: u64) -> u64 {
    chain(scope ^ program, target)
}

/// `agent` is zero for every agent, and `grantee` for the runtime.
#[inline(always)]
pub fn grant(agent: u32, granted: u32, grantee: u32) -> u64 {
    chain(chain(agent.into(), granted.into()), grantee.into())
}
