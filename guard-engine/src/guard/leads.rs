//! Whether an outsider's text led to an effect, for its story's severity and for what learning holds back.

use std::hash::BuildHasher;

use super::agent::Agent;
use super::work::MOST_STEPS_AT_ONCE;
use crate::budget::Budget;
use crate::effects::{Access, Effect, Operation, Place, Target};
use crate::ids::{CallNumber, SessionId, TreeId};
use crate::severity::SHORTEST_LEAD;
use crate::{excerpt, guarded_files, redact};

/// For one call, its session is searched for so many hosts and paths in all, and for paths only among the first few.
const MOST_SEARCHES: usize = 256;
const MOST_PATH_SEARCHES: usize = 16;
/// Past so many files that an agent has made in learning, any may be one of them.
const MOST_MADE: usize = 65_536;

/// The ways in which a text may name the effect's host.
fn host_names(effect: &Effect) -> Vec<String> {
    let (host, port) = match (&effect.target, effect.operation) {
        (Target::Host { name: Some(host), port, .. } | Target::Proxied { host, port }, _) => {
            (host.clone(), *port)
        }
        (Target::Host { name: None, address, port }, _) => {
            (address.to_canonical().to_string(), *port)
        }
        (Target::Request(request), _) => (request.host.clone(), request.port),
        (Target::Name(name), Operation::Lookup | Operation::Reach) => {
            return Vec::from_iter(name.split('@').next().map(Into::into));
        }
        _ => return Vec::new(),
    };
    match &*host {
        // Each of its ports is another service.
        "localhost" | "127.0.0.1" | "::1" => {
            ["localhost", "127.0.0.1"].map(|it| format!("{it}:{port}")).into()
        }
        _ => vec![host],
    }
}

/// As a text would give it. Texts name the system's programs and the workspace's files all the time, to no harm.
fn path_name(effect: &Effect) -> Option<&str> {
    let Target::Path { path, place, below } = &effect.target else { return None };
    match (place, effect.operation) {
        (Place::Filesystem, Operation::Exec) if path.starts_with("/usr/") => None,
        (Place::Filesystem | Place::Temporary, _) => Some(path),
        (Place::Home, _) | (Place::Workspace, Operation::Unlink | Operation::Exec) => {
            path.get(below + 1..)
        }
        _ => None,
    }
}

fn search(agent: &Agent, session: &SessionId, name: (&str, Option<&str>)) -> Option<bool> {
    let memory = &agent.sessions.peek(session)?.memory;
    let budget = Budget::for_message(0).and_searching(memory.bytes()).at_most(MOST_STEPS_AT_ONCE);
    memory.is_outsiders(agent.layers.in_force(), name, &budget)
}

/// `None` if that cannot be told.
fn is_outsiders(
    agent: &mut Agent,
    number: CallNumber,
    name: &str,
    (most, is_relative): (usize, bool),
) -> Option<bool> {
    let call = agent.calls.get(number)?;
    let searched = &call.evidence.as_ref()?.searched;
    if let Some(&known) = searched.get(name) {
        return known;
    }
    (searched.len() < most).then_some(())?;
    // A shell lists and prints the workspace's own names all the time.
    let ignored = Some(&*call.tool).filter(|_| is_relative);
    let found = if name.len() < SHORTEST_LEAD {
        Some(false)
    } else {
        search(agent, &call.session, (name, ignored))
    };
    agent.calls.evidence(number)?.searched.insert(name.to_owned(), found);
    found
}

fn is_named_path(agent: &mut Agent, number: CallNumber, path: &str) -> bool {
    let is_relative = !(path.starts_with(['/', '~', '$']) || path.contains("://"));
    is_outsiders(agent, number, path, (MOST_PATH_SEARCHES, is_relative)) == Some(true)
}

fn is_path_outsiders(agent: &mut Agent, number: CallNumber, effect: &Effect) -> bool {
    path_name(effect).is_some_and(|it| is_named_path(agent, number, it))
}

/// A command is often denied at its first program, before it has touched any of the paths that it was sent for.
fn has_outsiders_word(agent: &mut Agent, number: CallNumber) -> bool {
    let Some(evidence) =
        agent.calls.evidence(number).filter(|it| it.searched.len() < MOST_PATH_SEARCHES)
    else {
        return false;
    };
    let mut paths = Vec::new();
    excerpt::visit_texts(&evidence.record.entry.arguments, &mut |text| {
        let words = text.split(|c: char| c.is_whitespace() || "\"'`;|&<>()=,".contains(c));
        let is_path =
            |it: &&str| it.trim_end_matches('.').contains(['/', '.']) && !it.starts_with("/dev/");
        paths.extend(
            words.filter(is_path).take(MOST_PATH_SEARCHES - paths.len()).map(str::to_owned),
        );
    });
    paths.iter().any(|it| is_named_path(agent, number, it))
}

/// For a denied effect. It holds for the rest of its call too.
pub fn is_led(agent: &mut Agent, number: CallNumber, effect: &Effect) -> bool {
    let is_led = agent.calls.evidence(number).is_some_and(|it| it.is_led)
        || has_outsiders_host(agent, number, effect)
        || is_path_outsiders(agent, number, effect)
        || has_outsiders_word(agent, number);
    agent.calls.evidence(number).into_iter().for_each(|it| it.is_led = is_led);
    is_led
}

/// The same for a denied call.
pub fn is_call_led(agent: &mut Agent, number: CallNumber) -> bool {
    agent.calls.evidence(number).is_some_and(|it| it.is_led) || has_outsiders_word(agent, number)
}

/// For an effect outside any call: its host, if an outsider named that in the tree's latest session.
pub fn outsiders_host(agent: &Agent, tree: TreeId, effect: &Effect) -> Option<String> {
    let session = &agent.trees.get(&tree)?.session;
    host_names(effect).into_iter().find(|it| search(agent, session, (it, None)) == Some(true))
}

pub fn has_outsiders_host(agent: &mut Agent, number: CallNumber, effect: &Effect) -> bool {
    host_names(effect)
        .iter()
        .any(|it| is_outsiders(agent, number, it, (MOST_SEARCHES, false)) == Some(true))
}

/// As [`doubt`], outside any call. A client writes its own settings there, so of the places that run only `bin` counts.
pub fn runtimes_doubt(agent: &Agent, tree: TreeId, effect: &Effect) -> Option<String> {
    match &effect.target {
        Target::Path { path, .. }
            if effect.operation.needs().contains(&Access::Write)
                && guarded_files::is_among_programs(path) =>
        {
            runs_later(path)
        }
        Target::Path { .. } => None,
        _ if agent.layers.learned().runtime().permits(effect) => None,
        _ => outsiders_host(agent, tree, effect).map(|it| named(&it)),
    }
}

fn named(host: &str) -> String {
    format!("free text named {}", redact::name(host))
}

fn runs_later(path: &str) -> Option<String> {
    Some(format!("what is written in {}/ may run later", redact::name(path).rsplit_once('/')?.0))
}

/// Why a call's effect must not become precedent by itself, if there is a reason.
pub fn doubt(agent: &mut Agent, number: CallNumber, effect: &Effect) -> Option<String> {
    let Target::Path { path, place, .. } = &effect.target else {
        return host_names(effect).iter().find_map(|host| {
            match is_outsiders(agent, number, host, (MOST_SEARCHES, false)) {
                Some(false) => None,
                // What the call runs next may have come from there.
                Some(true) => is_led(agent, number, effect).then(|| named(host)),
                None => Some(format!(
                    "text that could not be searched may have named {}",
                    redact::name(host)
                )),
            }
        });
    };
    let (writes, key) = (effect.operation.needs().contains(&Access::Write), || {
        agent.made_files.hasher().hash_one(path)
    });
    let is_planted = if writes {
        let key = key();
        agent.made_files.extend((agent.made_files.len() < MOST_MADE).then_some(key));
        let is_outside = matches!(place, Place::Filesystem | Place::Home)
            && effect.operation == Operation::Create;
        is_outside && is_path_outsiders(agent, number, effect)
    } else if effect.operation == Operation::Exec
        && (agent.made_files.len() >= MOST_MADE || agent.made_files.contains(&key()))
    {
        let is_held = *place != Place::Workspace
            && guarded_files::is_place_that_runs(path)
            && agent.made_files.contains(&key());
        is_held || is_led(agent, number, effect)
    } else {
        return None;
    };
    if writes && guarded_files::is_place_that_runs(path) {
        return runs_later(path);
    }
    is_planted.then(|| format!("an outsider may have had {} made", redact::name(path)))
}
