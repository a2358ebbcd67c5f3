//! One line of a footprint, such as `read $WORKSPACE/**` or `connect example.org:443 by /usr/bin/curl`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::RequestPattern;

/// The most folders that a rule names below its place. A deeper path is learned as the tree at this depth.
pub const MAX_DEPTH: usize = 11;
/// What a rule names in place of a program, to hold for all.
pub const ANY_PROGRAM: &str = "*";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct EffectRule {
    pub access: Access,
    pub pattern: Pattern,
    /// The executable that the rule is for. Present exactly when [`Access::is_per_program`].
    pub program: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Access {
    Read,
    Write,
    Delete,
    Exec,
    Connect,
    Lookup,
    Socket,
    Mount,
    Request,
    Reach,
}

/// In the order of the variants.
pub(super) const ACCESSES: [(Access, &str); 10] = [
    (Access::Read, "read"),
    (Access::Write, "write"),
    (Access::Delete, "delete"),
    (Access::Exec, "exec"),
    (Access::Connect, "connect"),
    (Access::Lookup, "lookup"),
    (Access::Socket, "socket"),
    (Access::Mount, "mount"),
    (Access::Request, "request"),
    (Access::Reach, "reach"),
];

impl Access {
    /// One `git push` must not open a host to every shell command.
    pub fn is_per_program(self) -> bool {
        matches!(self, Self::Connect | Self::Socket | Self::Mount)
    }
}

/// What a path means to the agent, wherever it is on this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Filesystem,
    Workspace,
    Home,
    /// What the agent itself created in a temporary folder.
    Temporary,
    OwnProcess,
    OtherProcess,
    /// A file that exists only in memory.
    Memory,
}

/// In the order of the variants.
pub(super) const PLACES: [(Place, &str); 7] = [
    (Place::Filesystem, ""),
    (Place::Workspace, "$WORKSPACE"),
    (Place::Home, "$HOME"),
    (Place::Temporary, "$TMP"),
    (Place::OwnProcess, "$SELF"),
    (Place::OtherProcess, "$PROCESS"),
    (Place::Memory, "$MEMORY"),
];

impl Place {
    pub fn variable(self) -> &'static str {
        spelling(&PLACES, self)
    }

    /// Splits `$HOME/a/b` into the place and `/a/b`.
    pub fn split(path: &str) -> Option<(Self, &str)> {
        let (variable, below) = path.split_at(path.find('/').unwrap_or(path.len()));
        Some((meaning(&PLACES, variable)?, below))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pattern {
    /// `folder` is empty or starts with a slash.
    Path {
        place: Place,
        folder: String,
        leaf: Leaf,
    },
    /// A name or an address, and a port.
    Host(String, u16),
    /// `$RESOLVER`: the host's name servers.
    Resolver,
    /// `$OWN_PORT`: loopback ports on which the agent listens.
    OwnPort,
    /// A host name, an abstract socket, a kind of socket or of mount.
    Name(String),
    /// `{name}`: whatever the user or a trusted field gives as this argument, during that call.
    Argument(String),
    Request(Box<RequestPattern>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Leaf {
    /// `**`: the folder and everything below it.
    Tree,
    /// `*`: the folder's own entries.
    Children,
    /// A name in which each `#` stands for a run of digits.
    Numbered(String),
    /// With its `*`: the names that start so. The start ends at the name's first `.`, `_` or `-`, within 8 bytes.
    Start(String),
    /// Empty for the place itself.
    Name(String),
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("`{}` is not an effect rule: {cause}", .rule.escape_debug())]
pub struct RuleError {
    rule: String,
    cause: &'static str,
}

fn spelling<T: PartialEq>(table: &[(T, &'static str)], value: T) -> &'static str {
    table.iter().find(|(entry, _)| *entry == value).map_or("", |(_, word)| word)
}

fn meaning<T: Copy>(table: &[(T, &str)], word: &str) -> Option<T> {
    table.iter().find(|(_, entry)| entry.eq_ignore_ascii_case(word)).map(|(value, _)| *value)
}

impl fmt::Display for EffectRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", spelling(&ACCESSES, self.access), self.pattern)?;
        self.program.iter().try_for_each(|program| write!(f, " by {program}"))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path { place, folder, leaf } => {
                let leaf = match leaf {
                    Leaf::Tree => "**",
                    Leaf::Children => "*",
                    Leaf::Numbered(name) | Leaf::Start(name) | Leaf::Name(name) => name,
                };
                write!(f, "{}{folder}/{leaf}", place.variable())
            }
            Self::Host(host, port) => write!(f, "{host}:{port}"),
            Self::Resolver => f.write_str("$RESOLVER"),
            Self::OwnPort => f.write_str("$OWN_PORT"),
            Self::Name(name) => f.write_str(name),
            Self::Request(request) => request.fmt(f),
            Self::Argument(name) => write!(f, "{{{name}}}"),
        }
    }
}

impl FromStr for EffectRule {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        parse(text).map_err(|cause| RuleError { rule: text.to_owned(), cause })
    }
}

fn parse(text: &str) -> Result<EffectRule, &'static str> {
    let (access, target, program) = match text.split_whitespace().collect::<Vec<_>>()[..] {
        [access, ref rest @ ..] if access.eq_ignore_ascii_case("request") && rest.len() < 3 => {
            let pattern = Pattern::Request(Box::new(rest.join(" ").parse()?));
            return Ok(EffectRule { access: Access::Request, pattern, program: None });
        }
        [access, target] => (access, target, None),
        [access, target, by, program] if by.eq_ignore_ascii_case("by") => {
            (access, target, Some(program))
        }
        _ => {
            return Err(
                "write `ACCESS TARGET` or `ACCESS TARGET by PROGRAM`, with `\\x20` for a space in a name",
            );
        }
    };
    let access = meaning(&ACCESSES, access)
        .ok_or("it must start with read, write, delete, exec, connect, lookup, socket, mount, request or reach")?;
    match (access.is_per_program(), program) {
        (true, None) => {
            return Err("end it with `by` and the path of the program that may do this");
        }
        (false, Some(_)) => return Err("only connect, socket and mount rules name a program"),
        (_, Some(program)) if program != ANY_PROGRAM && Place::split(program).is_none() => {
            return Err("give the program's full path");
        }
        _ => {}
    }
    Ok(EffectRule {
        access,
        pattern: parse_pattern(access, target)?,
        program: program.map(str::to_owned),
    })
}

fn parse_pattern(access: Access, target: &str) -> Result<Pattern, &'static str> {
    if let Some(name) = target.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
        return Ok(Pattern::Argument(name.to_owned()));
    }
    match access {
        Access::Reach
            if !["@private", "@loopback"]
                .iter()
                .any(|it| target.to_ascii_lowercase().ends_with(it)) =>
        {
            Err("write `reach HOST@private` or `reach HOST@loopback`")
        }
        Access::Lookup | Access::Socket | Access::Mount | Access::Reach => {
            Ok(Pattern::Name(target.to_ascii_lowercase()))
        }
        Access::Connect if target.eq_ignore_ascii_case("$RESOLVER") => Ok(Pattern::Resolver),
        Access::Connect if target.eq_ignore_ascii_case("$OWN_PORT") => Ok(Pattern::OwnPort),
        Access::Connect if target.starts_with('@') => Ok(Pattern::Name(target.to_owned())),
        Access::Connect if !target.starts_with(['/', '$']) => {
            let (host, port) =
                target.rsplit_once(':').ok_or("add the port, as in example.org:443")?;
            let port = port.parse().map_err(|_| "the port must be a number up to 65535")?;
            if host.contains('*') {
                return Err("name each host: a wildcard would admit names that carry data out");
            }
            Ok(Pattern::Host(host.to_ascii_lowercase(), port))
        }
        _ => parse_path(target),
    }
}

fn parse_path(target: &str) -> Result<Pattern, &'static str> {
    let start = "a path starts with /, $WORKSPACE/, $HOME/, $TMP/, $SELF/, $PROCESS/ or $MEMORY/";
    let (place, below) = Place::split(target).ok_or(start)?;
    let (folder, leaf) = below.rsplit_once('/').ok_or(start)?;
    let is_start = leaf.strip_suffix('*').is_some_and(|start| {
        let end = start.bytes().skip(1).position(|byte| b"._-".contains(&byte));
        start.len() <= 8
            && !start.contains(['*', '#', '\\'])
            && end.is_some_and(|at| at + 2 == start.len())
    });
    if folder.contains(['*', '#'])
        || (leaf.contains('*') && !matches!(leaf, "*" | "**") && !is_start)
    {
        return Err(
            "a wildcard is `*`, `**`, `#` or a short start such as `core.*`, and stands only in the last part of a path",
        );
    }
    let unresolved = |part: &str| matches!(part, "" | "." | "..");
    if folder.split('/').skip(1).any(unresolved) || (unresolved(leaf) && below != "/") {
        return Err("write the path without `.`, `..`, doubled or final slashes");
    }
    if folder.matches('/').count() > MAX_DEPTH {
        return Err("a path has at most 11 folders: end it with `/**` sooner");
    }
    let leaf = match leaf {
        "**" => Leaf::Tree,
        "*" => Leaf::Children,
        name if is_start => Leaf::Start(name.to_owned()),
        name if name.contains('#') => Leaf::Numbered(name.to_owned()),
        name => Leaf::Name(name.to_owned()),
    };
    Ok(Pattern::Path { place, folder: folder.to_owned(), leaf })
}

impl TryFrom<String> for EffectRule {
    type Error = RuleError;

    fn try_from(text: String) -> Result<Self, RuleError> {
        text.parse()
    }
}

impl From<EffectRule> for String {
    fn from(rule: EffectRule) -> Self {
        rule.to_string()
    }
}
