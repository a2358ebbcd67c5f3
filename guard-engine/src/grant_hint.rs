//! The narrowest grants that would lift the fixed rules of a story.

use crate::effects::{FixedRule, Operation, Ruling};
use crate::story::{Detail, EffectEntry, Entry, GrantHint};

pub fn of(agent: &str, timeline: &[Entry]) -> Vec<GrantHint> {
    let effects = Vec::from_iter(timeline.iter().filter_map(|entry| match &entry.detail {
        Detail::Effect(effect) => Some(effect),
        _ => None,
    }));
    let mut hints = Vec::new();
    for (at, effect) in effects.iter().enumerate() {
        let hint = granted(effect).zip(grantee(effect, &effects[..at]));
        let hint = hint.map(|(path, to)| GrantHint { path, to: to.into(), agent: agent.into() });
        hints.extend(
            hint.filter(|it| is_plain(&it.path) && is_plain(&it.to) && !hints.contains(it)),
        );
    }
    hints
}

/// An attacker chooses these names, and an operator pastes them into the configuration.
fn is_plain(text: &str) -> bool {
    text.chars().all(|c| c.is_alphanumeric() || "/._-+@:=, ".contains(c))
}

fn granted(effect: &EffectEntry) -> Option<String> {
    let rule = effect.rule.as_deref()?;
    [FixedRule::Credential, FixedRule::Delegation]
        .iter()
        .find(|&&it| Ruling::Fixed(it).name() == rule)?;
    let address = effect.target.parse::<std::net::SocketAddr>().map(|it| it.ip().to_string());
    // A process's files have another name each time.
    address.ok().or_else(|| {
        (effect.target.starts_with('/') && !effect.target.starts_with("/proc/"))
            .then(|| effect.target.clone())
    })
}

/// A grant knows a script by its own name, where an effect names its interpreter.
fn grantee<'a>(effect: &'a EffectEntry, earlier: &[&'a EffectEntry]) -> Option<&'a str> {
    if effect.process.is_runtime {
        return Some("runtime");
    }
    let is_own_start = |it: &&&EffectEntry| {
        it.operation == Operation::Exec && it.process.pid == effect.process.pid && !it.blocked
    };
    let (mut program, mut starter) = (effect.process.program.as_deref()?, None);
    // One exec reports the script and then its interpreter, both as started by the same program.
    for start in earlier.iter().rev().filter(is_own_start) {
        let own = start.process.program.as_deref();
        if starter
            .is_some_and(|it: Option<&str>| it != own && !it.is_some_and(|it| it.ends_with("/env")))
        {
            break;
        }
        if starter.is_some() && !start.target.ends_with("/env") {
            program = &start.target;
        }
        starter = Some(own);
    }
    // Nothing that the agent could have written holds a grant.
    (program.starts_with('/') && !program.starts_with("/tmp/")).then_some(program)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::effects::Process;
    use crate::story::Attribution;

    /// Each step is a program and its target. All but the last are execs.
    fn hints(steps: &[(&str, &str)], is_runtime: bool) -> String {
        let entries = steps.iter().enumerate().map(|(at, &(program, target))| {
            let blocked = at + 1 == steps.len();
            let (operation, rule) = if blocked {
                (Operation::Read, Some("credential".into()))
            } else {
                (Operation::Exec, None)
            };
            let process =
                Process { program: Some(program.into()), is_runtime, ..Process::default() };
            let effect = EffectEntry {
                operation,
                target: target.into(),
                attribution: Attribution::Exact,
                candidates: Vec::new(),
                blocked,
                rule,
                process,
            };
            Entry { time: Default::default(), turn: 1, call: None, detail: Detail::Effect(effect) }
        });
        of("a", &Vec::from_iter(entries))
            .iter()
            .map(|it| format!("{} {}", it.path, it.to))
            .collect()
    }

    #[test]
    fn a_grant_names_the_file_and_the_runtime_or_the_program_or_its_script() {
        assert_eq!(hints(&[("/usr/bin/node", "/srv/.env")], true), "/srv/.env runtime");
        let plain = [
            ("/usr/bin/node", "/usr/bin/sh"),
            ("/usr/bin/sh", "/usr/bin/curl"),
            ("/usr/bin/curl", "169.254.169.254:80"),
        ];
        assert_eq!(hints(&plain, false), "169.254.169.254 /usr/bin/curl");
        let script = [
            ("/usr/bin/sh", "/usr/bin/aws"),
            ("/usr/bin/sh", "/usr/bin/env"),
            ("/usr/bin/env", "/usr/bin/python3"),
            ("/usr/bin/python3", "/a/.aws/key"),
        ];
        assert_eq!(hints(&script, false), "/a/.aws/key /usr/bin/aws");
    }

    #[test]
    fn none_is_given_that_could_not_hold_or_could_say_more_than_it_shows() {
        for step in [
            ("$WORKSPACE", "/a/.env"),
            ("/usr/bin/ps", "/proc/7/environ"),
            ("/usr/bin/cat", "/a\"/.env"),
            ("/usr/bin/cat", "/*/.env"),
        ] {
            assert_eq!(hints(&[step], false), "");
        }
    }
}
