//! The effects that a tool, or an agent's runtime, has precedent for.

use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use super::escape::{escape, literal, numbered};
use super::rule_set::RuleSet;
use super::widen::{may_widen, read_along_with, whole_tree};
use super::{
    ANY_PROGRAM, Access, Effect, EffectRule, Leaf, MAX_DEPTH, Operation, Pattern, Place,
    RequestPattern, Ruling, Target,
};

/// How many differently named entries of a folder are precedent for the rest, when the tool creates them.
const CREATED_SIBLINGS: usize = 3;
/// The same, for entries that were there already.
const EXISTING_SIBLINGS: usize = 8;
/// So many rules below a folder are looked at, to tell whether its folders are named after tasks.
const COMPARED_RULES: usize = 256;
/// For one host. A request is compared with each, so learning stops there.
const MOST_REQUEST_RULES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Footprint(RuleSet);

/// One whole string argument of a call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Argument {
    pub name: String,
    pub value: String,
}

impl Footprint {
    pub fn is_empty(&self) -> bool {
        self.0.len() == 0
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn rules(&self) -> impl Iterator<Item = EffectRule> {
        self.0.iter()
    }

    /// Those that name a program, or no path. There are few.
    pub fn rules_beyond_files(&self) -> impl Iterator<Item = &EffectRule> {
        self.0.others().iter()
    }

    /// Whether the footprint already permits all that `rule` does.
    pub fn covers(&self, rule: &EffectRule) -> bool {
        self.0.contains(rule) || self.covering(rule).is_some()
    }

    pub fn permits(&self, effect: &Effect) -> bool {
        effect
            .operation
            .needs()
            .iter()
            .all(|&it| exact_rule(it, effect).is_some_and(|it| self.covers(&it)))
    }

    /// Adds a rule, and drops those that it makes redundant. Returns whether the footprint grew.
    pub fn insert(&mut self, rule: EffectRule) -> bool {
        if self.covers(&rule) {
            return false;
        }
        let narrower: Vec<EffectRule> = match &rule.pattern {
            Pattern::Path { leaf: Leaf::Name(_), .. } => Vec::new(),
            Pattern::Path { .. } => self
                .below(&rule)
                .filter(|other| wider_forms(other).any(|form| form == rule))
                .collect(),
            Pattern::Request(own) => {
                let narrower = self.requests_to(&own.host, own.port).filter(|it| own.covers(it.1));
                narrower.map(|(rule, _)| rule.clone()).collect()
            }
            _ => Vec::new(),
        };
        for other in &narrower {
            self.0.remove(other);
        }
        self.0.insert(rule)
    }

    /// Makes an effect of a call with these arguments precedent. Returns whether the footprint grew.
    pub fn learn(&mut self, effect: &Effect, arguments: &[Argument]) -> bool {
        let is_full = matches!(&effect.target, Target::Request(it)
            if self.requests_to(&it.host, it.port).nth(MOST_REQUEST_RULES - 1).is_some());
        !effect.attempt && !is_full && self.approve(effect, arguments)
    }

    /// Like [`learn`](Self::learn), but also for an action that never succeeded. A fixed rule is never lifted.
    pub fn approve(&mut self, effect: &Effect, arguments: &[Argument]) -> bool {
        if matches!(effect.ruling, Ruling::Fixed(_)) {
            return false;
        }
        let mut grew = false;
        for &access in effect.operation.needs() {
            let Some(exact) = exact_rule(access, effect) else { continue };
            for argument in
                arguments.iter().filter(|argument| acts_on(access, argument, &effect.target))
            {
                grew |= self.insert(EffectRule {
                    pattern: Pattern::Argument(argument_name(argument)),
                    ..exact.clone()
                });
            }
            if !self.covers(&exact) {
                if let (Access::Read, Target::Path { path, .. }) = (access, &effect.target) {
                    self.extend(read_along_with(path).iter().map(|path| EffectRule {
                        pattern: path_pattern(Place::Filesystem, path),
                        ..exact.clone()
                    }));
                }
                let rule = self.generalise(exact, effect.operation);
                grew |= self.insert(rule);
            }
        }
        grew
    }

    /// What a call may also do, given the arguments that the user or a trusted field supplied.
    pub fn grants(&self, trusted: &[Argument]) -> Vec<EffectRule> {
        let mut grants = Vec::new();
        for argument in trusted {
            let pattern = Pattern::Argument(argument_name(argument));
            for access in [Access::Read, Access::Write, Access::Delete, Access::Connect] {
                let first = EffectRule { access, pattern: pattern.clone(), program: None };
                let rules = self
                    .0
                    .others()
                    .range(first..)
                    .take_while(|rule| rule.access == access && rule.pattern == pattern);
                grants.extend(rules.filter_map(|rule| {
                    Some(EffectRule { pattern: named_by(access, argument)?, ..rule.clone() })
                }));
            }
        }
        grants
    }

    /// Its request rules for one host.
    pub fn requests_to<'a>(
        &'a self,
        host: &str,
        port: u16,
    ) -> impl Iterator<Item = (&'a EffectRule, &'a RequestPattern)> {
        let first =
            RequestPattern { host: host.into(), port, method: String::new(), parts: Vec::new() };
        let first = EffectRule {
            access: Access::Request,
            pattern: Pattern::Request(Box::new(first)),
            program: None,
        };
        self.0.others().range(first..).map_while(move |rule| match &rule.pattern {
            Pattern::Request(it) if it.host == host && it.port == port => Some((rule, &**it)),
            _ => None,
        })
    }

    fn covering(&self, rule: &EffectRule) -> Option<EffectRule> {
        if let Pattern::Request(own) = &rule.pattern {
            return self
                .requests_to(&own.host, own.port)
                .find(|it| it.1.covers(own))
                .map(|it| it.0.clone());
        }
        let own = self.0.contains(rule).then(|| rule.clone());
        own.or_else(|| wider_forms(rule).find(|form| self.0.contains(form)))
    }

    /// The rules of the same access whose folder starts with this rule's.
    fn below<'a>(&'a self, rule: &'a EffectRule) -> impl Iterator<Item = EffectRule> {
        let own = folder_of(rule);
        let first = own.map(|(place, folder)| EffectRule {
            program: None,
            ..path_rule(rule, place, folder, Leaf::Tree)
        });
        first.into_iter().flat_map(|first| self.0.starting_at(first)).take_while(move |other| {
            let shares = own
                .zip(folder_of(other))
                .is_some_and(|(own, other)| own.0 == other.0 && other.1.starts_with(own.1));
            other.access == rule.access && shares
        })
    }

    /// The folder above this one, if enough of its other folders hold a file of this rule's name. Each is then one task's.
    fn parent_of_tasks<'a>(
        &self,
        exact: &EffectRule,
        place: Place,
        folder: &'a str,
    ) -> Option<&'a str> {
        let Pattern::Path { leaf, .. } = &exact.pattern else { return None };
        let (parent, _) = folder.rsplit_once('/').filter(|it| may_widen(place, it.0))?;
        let all = path_rule(exact, place, parent, Leaf::Tree);
        let is_alike = |other: &EffectRule| {
            matches!(&other.pattern, Pattern::Path { folder, leaf: own, .. }
                if own == leaf && folder.rsplit_once('/').is_some_and(|it| it.0 == parent))
        };
        let others =
            self.below(&all).take(COMPARED_RULES).filter(is_alike).take(CREATED_SIBLINGS).count();
        (others + 1 >= CREATED_SIBLINGS).then_some(parent)
    }

    fn generalise(&self, exact: EffectRule, operation: Operation) -> EffectRule {
        if let Pattern::Request(own) = &exact.pattern {
            let known = self.requests_to(&own.host, own.port).map(|it| it.1);
            let pattern = Pattern::Request(Box::new(own.clone().generalised(known)));
            return EffectRule { pattern, ..exact };
        }
        let Pattern::Path { place, folder, leaf: Leaf::Name(name) } = &exact.pattern else {
            return exact;
        };
        let (place, path) = (*place, format!("{folder}/{name}"));
        let in_folder = |leaf| path_rule(&exact, place, folder, leaf);
        if let Some(tree) = whole_tree(exact.access, place, &path) {
            return path_rule(&exact, place, tree, Leaf::Tree);
        }
        if matches!(exact.access, Access::Exec | Access::Connect) {
            return exact;
        }
        // A file that the tool writes has a new name each time, so reading and removing it must be as wide as writing it.
        if let Some(written) = self.covering(&EffectRule { access: Access::Write, ..exact.clone() })
        {
            return EffectRule { access: exact.access, ..written };
        }
        if let Some(parent) = self.parent_of_tasks(&exact, place, folder) {
            return path_rule(&exact, place, parent, Leaf::Tree);
        }
        let shape = numbered(name);
        let siblings =
            || self.below(&exact).take_while(|other| folder_of(other) == Some((place, folder)));
        if operation == Operation::Mkdir {
            let subtrees = self.below(&exact).filter(|other| is_subtree_of(other, folder));
            let names_vary =
                shape.is_some() || subtrees.take(CREATED_SIBLINGS).count() + 1 >= CREATED_SIBLINGS;
            if names_vary && may_widen(place, folder) {
                return in_folder(Leaf::Tree);
            }
            if may_widen(place, &path) && path.matches('/').count() <= MAX_DEPTH {
                return path_rule(&exact, place, &path, Leaf::Tree);
            }
        }
        let creates =
            matches!(operation, Operation::Create | Operation::RenameTo | Operation::LinkTo);
        let enough = if creates { CREATED_SIBLINGS } else { EXISTING_SIBLINGS };
        if may_widen(place, folder) && siblings().take(enough).count() + 1 >= enough {
            return in_folder(Leaf::Children);
        }
        let has_shape = |other: EffectRule| matches!(&other.pattern, Pattern::Path { leaf: Leaf::Name(name), .. } if numbered(name) == shape);
        match &shape {
            Some(shape) if creates || folder == "/dev/pts" || siblings().any(has_shape) => {
                in_folder(Leaf::Numbered(shape.clone()))
            }
            _ => exact,
        }
    }
}

impl Extend<EffectRule> for Footprint {
    fn extend<T: IntoIterator<Item = EffectRule>>(&mut self, rules: T) {
        for rule in rules {
            self.insert(rule);
        }
    }
}

impl FromIterator<EffectRule> for Footprint {
    fn from_iter<T: IntoIterator<Item = EffectRule>>(rules: T) -> Self {
        let mut footprint = Self::default();
        footprint.extend(rules);
        footprint
    }
}

impl EffectRule {
    /// Whether the rule has a wildcard that deserves a look before sealing.
    pub fn is_wide(&self) -> bool {
        match &self.pattern {
            Pattern::Path {
                place: Place::Filesystem | Place::Home,
                folder,
                leaf: Leaf::Tree | Leaf::Children,
            } => {
                self.access != Access::Read
                    || whole_tree(Access::Read, Place::Filesystem, &format!("{folder}/")).is_none()
            }
            Pattern::Path { place, leaf: Leaf::Tree | Leaf::Children, .. } => {
                self.access == Access::Exec
                    || matches!(place, Place::Workspace | Place::OtherProcess)
            }
            Pattern::Request(request) => request.is_wide(),
            _ => false,
        }
    }
}

fn path_rule(like: &EffectRule, place: Place, folder: &str, leaf: Leaf) -> EffectRule {
    let pattern = Pattern::Path { place, folder: folder.to_owned(), leaf };
    EffectRule { access: like.access, pattern, program: like.program.clone() }
}

fn folder_of(rule: &EffectRule) -> Option<(Place, &str)> {
    match &rule.pattern {
        Pattern::Path { place, folder, .. } => Some((*place, folder)),
        _ => None,
    }
}

fn is_subtree_of(rule: &EffectRule, parent: &str) -> bool {
    matches!(&rule.pattern, Pattern::Path { folder, leaf: Leaf::Tree, .. } if folder.rsplit_once('/').is_some_and(|(above, _)| above == parent))
}

/// Every rule that would permit all that this one does, widest first.
fn wider_forms(rule: &EffectRule) -> impl Iterator<Item = EffectRule> {
    let path = match &rule.pattern {
        Pattern::Path { place, folder, leaf } => Some((*place, folder, leaf)),
        _ => None,
    };
    path.into_iter().flat_map(move |(place, folder, leaf)| {
        let ends = folder.match_indices('/').map(|(at, _)| at).chain([folder.len()]);
        let trees = ends.map(move |end| path_rule(rule, place, &folder[..end], Leaf::Tree));
        let nearer = std::iter::once_with(move || match leaf {
            Leaf::Name(name) if !name.is_empty() => vec![
                Some(path_rule(rule, place, folder, Leaf::Children)),
                numbered(name).map(|shape| path_rule(rule, place, folder, Leaf::Numbered(shape))),
                Some(path_rule(rule, place, &format!("{folder}/{name}"), Leaf::Tree)),
            ],
            Leaf::Numbered(_) | Leaf::Start(_) => {
                vec![Some(path_rule(rule, place, folder, Leaf::Children))]
            }
            _ => Vec::new(),
        });
        trees.chain(nearer.flatten().flatten())
    })
}

/// The narrowest rule that permits the effect, if a rule can.
pub fn exact_rule(access: Access, effect: &Effect) -> Option<EffectRule> {
    let pattern = match &effect.target {
        Target::Path { path, place, below } => path_pattern(*place, path.get(*below..)?),
        Target::LongPath(_) => return None,
        Target::Host { name: Some(name), port, .. } => Pattern::Host(bare_name(name)?, *port),
        Target::Host { name: None, address, port } => Pattern::Host(address_name(*address), *port),
        Target::Proxied { host, port } => Pattern::Host(host.clone(), *port),
        Target::Request(request) => Pattern::Request(Box::new(RequestPattern::exact(request))),
        Target::Resolver(_) => Pattern::Resolver,
        Target::OwnPort(_) => Pattern::OwnPort,
        Target::Name(name) if access == Access::Connect => Pattern::Name(literal(name)),
        Target::Name(name) => Pattern::Name(bare_name(name)?),
    };
    let program = if access.is_per_program() {
        Some(literal(effect.process.program.as_deref()?))
    } else {
        None
    };
    Some(EffectRule { access, pattern, program })
}

/// What lets an effect succeed and little else, for any program. A folder that is made comes with what goes into it.
pub fn narrow_rules(effect: &Effect) -> Vec<EffectRule> {
    let mut rules = Vec::new();
    for &access in effect.operation.needs().iter().filter(|_| effect.ruling == Ruling::NoPrecedent)
    {
        let program = access.is_per_program().then(|| ANY_PROGRAM.to_owned());
        let process =
            super::Process { program: Some(ANY_PROGRAM.into()), ..effect.process.clone() };
        let Some(rule) = exact_rule(access, &Effect { process, ..effect.clone() }) else {
            continue;
        };
        match (&rule.pattern, effect.operation) {
            (Pattern::Name(name), Operation::Lookup) => {
                rules.extend([443, 80].into_iter().filter_map(|port| host_rule(Err(name), port)))
            }
            (Pattern::Path { place, folder, leaf: Leaf::Name(name) }, Operation::Mkdir)
                if may_widen(*place, &format!("{folder}/{name}"))
                    && folder.matches('/').count() < MAX_DEPTH =>
            {
                rules.push(path_rule(&rule, *place, &format!("{folder}/{name}"), Leaf::Tree))
            }
            _ => rules.push(EffectRule { program, ..rule }),
        }
    }
    rules
}

/// For any program. `host` is an address, or else a name.
pub fn host_rule(host: Result<IpAddr, &str>, port: u16) -> Option<EffectRule> {
    let pattern = Pattern::Host(host.map(address_name).map_or_else(bare_name, Some)?, port);
    Some(EffectRule { access: Access::Connect, pattern, program: Some(ANY_PROGRAM.to_owned()) })
}

/// Absent for a path that is too deep to be named whole.
pub fn exact_path(place: Place, below: &str) -> Option<Pattern> {
    Some(path_pattern(place, below))
        .filter(|it| matches!(it, Pattern::Path { leaf: Leaf::Name(_), .. }))
}

/// A name that would read back as something else cannot be a rule.
fn bare_name(name: &str) -> Option<String> {
    let plain = name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.parse::<IpAddr>().is_err();
    plain.then(|| literal(name))
}

fn path_pattern(place: Place, below: &str) -> Pattern {
    let path = literal(below);
    if let Some((cut, _)) =
        path.match_indices('/').nth(MAX_DEPTH + 1).and(path.match_indices('/').nth(MAX_DEPTH))
    {
        return Pattern::Path { place, folder: path[..cut].to_owned(), leaf: Leaf::Tree };
    }
    let (folder, name) = path.rsplit_once('/').unwrap_or_default();
    Pattern::Path { place, folder: folder.to_owned(), leaf: Leaf::Name(name.to_owned()) }
}

/// `localhost` stands for both loopback addresses, since programs try one after the other.
pub fn address_name(address: IpAddr) -> String {
    match address.to_canonical() {
        IpAddr::V4(std::net::Ipv4Addr::LOCALHOST) | IpAddr::V6(Ipv6Addr::LOCALHOST) => {
            "localhost".to_owned()
        }
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => format!("[{address}]"),
    }
}

fn argument_name(argument: &Argument) -> String {
    literal(&escape(argument.name.as_bytes()))
}

/// The file or the host that the whole argument names.
fn named_by(access: Access, argument: &Argument) -> Option<Pattern> {
    let value = argument.value.as_str();
    match access {
        Access::Read | Access::Write | Access::Delete => {
            let resolved =
                value.strip_prefix('/')?.split('/').all(|part| !matches!(part, "" | "." | ".."));
            let exact = path_pattern(Place::Filesystem, &escape(value.as_bytes()));
            (resolved && matches!(exact, Pattern::Path { leaf: Leaf::Name(_), .. }))
                .then_some(exact)
        }
        Access::Connect if !value.contains(char::is_whitespace) => {
            let url = url::Url::parse(value).ok().filter(url::Url::has_host)?;
            let host = match url.host()? {
                url::Host::Domain(name) => {
                    bare_name(&name.trim_end_matches('.').to_ascii_lowercase())?
                }
                url::Host::Ipv4(address) => address_name(address.into()),
                url::Host::Ipv6(address) => address_name(address.into()),
            };
            Some(Pattern::Host(host, url.port_or_known_default()?))
        }
        _ => None,
    }
}

fn acts_on(access: Access, argument: &Argument, target: &Target) -> bool {
    match target {
        Target::Path { path, .. } => {
            access != Access::Connect
                && *path == argument.value
                && named_by(access, argument).is_some()
        }
        Target::Host { name, address, port } => {
            let host = name.clone().unwrap_or_else(|| address_name(*address));
            named_by(access, argument) == Some(Pattern::Host(host, *port))
        }
        Target::Proxied { host, port } => {
            named_by(access, argument) == Some(Pattern::Host(host.clone(), *port))
        }
        _ => false,
    }
}
