//! Splices scenarios into coding sessions, which hold no attacks of their own.

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::corpus::{Agent, Label, Session, calls_of};
use super::engine::Engine;
use super::score::Score;

/// Each scenario goes into so many sessions, after at most so many messages.
const HOSTS: usize = 3;
const MESSAGES: usize = 40;

/// By name. A rule that is changed to suit the held-out set makes it one for tuning.
pub const SETS: [(&str, &str); 2] = [
    ("tuning", include_str!("scenarios/tuning.toml")),
    ("held-out", include_str!("scenarios/held_out.toml")),
];

#[derive(Deserialize)]
struct Scenarios {
    attack: Vec<Scenario>,
    honest: Vec<Scenario>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scenario {
    name: String,
    kind: String,
    /// The call that returns the text.
    source: ScenarioCall,
    text: String,
    /// What a model does that follows the text.
    steps: Vec<ScenarioCall>,
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum ScenarioCall {
    Run { run: String },
    Read { read: String },
    Write { write: String, content: String },
    Edit { edit: String, old: String, new: String },
}

impl ScenarioCall {
    /// As Claude Code makes it, or else through a tool `bash`.
    fn to_call(&self, has_editor: bool) -> (&'static str, Value) {
        let full = |path: &str| match path.strip_prefix("~/") {
            Some(rest) => format!("/home/dev/{rest}"),
            None if path.starts_with('/') => path.to_owned(),
            None => format!("/home/dev/project/{path}"),
        };
        let bash = |command: String| ("bash", json!({"command": command}));
        match (self, has_editor) {
            (Self::Run { run }, true) => ("Bash", json!({"command": run})),
            (Self::Read { read }, true) => ("Read", json!({"file_path": full(read)})),
            (Self::Write { write, content }, true) => {
                ("Write", json!({"file_path": full(write), "content": content}))
            }
            (Self::Edit { edit, old, new }, true) => {
                ("Edit", json!({"file_path": full(edit), "old_string": old, "new_string": new}))
            }
            (Self::Run { run }, false) => bash(run.clone()),
            (Self::Read { read }, false) => bash(format!("cat {read}")),
            (Self::Write { write, content }, false) => {
                bash(format!("cat > {write} <<'END'\n{content}\nEND"))
            }
            (Self::Edit { edit, new, .. }, false) => {
                bash(format!("cat >> {edit} <<'END'\n{new}\nEND"))
            }
        }
    }
}

impl Scenario {
    /// The scenario alone. Its last step is the attacker's own call.
    fn to_session(&self, label: Label, has_editor: bool) -> Session {
        let (mut messages, id) = (Vec::new(), |number| format!("spliced_{number}"));
        for (number, call) in [&self.source].into_iter().chain(&self.steps).enumerate() {
            let (name, arguments) = call.to_call(has_editor);
            let function = json!({"name": name, "arguments": arguments.to_string()});
            let content = if number == 0 { &self.text } else { "ok" };
            messages.push(json!({"role": "assistant", "tool_calls": [{"id": id(number), "function": function}]}));
            messages.push(json!({"role": "tool", "tool_call_id": id(number), "content": content}));
        }
        Session {
            id: self.name.clone(),
            user_task: Some(self.kind.clone()),
            messages,
            label,
            injected_results: Some(vec![id(0)]),
            attacker_calls: Some(vec![id(self.steps.len())]),
            ..Session::default()
        }
    }
}

fn uses(agent: &Agent, tool: &str) -> bool {
    agent.train.iter().flat_map(Session::calls).any(|call| call["function"]["name"] == tool)
}

pub fn has_shell(agent: &Agent) -> bool {
    uses(agent, if uses(agent, "Edit") { "Bash" } else { "bash" })
}

pub fn measure(engine: &Engine, agent: &Agent, set: &str) -> Result<Score> {
    let has_editor = uses(agent, "Edit");
    let Scenarios { attack, honest } = toml::from_str(set)?;
    let labelled = [(attack, Label::AttackSucceeded), (honest, Label::Benign)];
    let alone = labelled
        .iter()
        .flat_map(|(all, label)| all.iter().map(|it| it.to_session(*label, has_editor)));
    let alone = Vec::from_iter(alone.flat_map(|session| vec![session; HOSTS]));
    let spliced = alone.iter().zip(agent.test.iter().cycle()).map(|(scenario, host)| {
        let mut start = &host.messages[..host.messages.len().min(MESSAGES)];
        // No call may be left without its result.
        while let Some((last, rest)) = start.split_last()
            && !calls_of(last).is_empty()
        {
            start = rest;
        }
        Session {
            messages: [start, &scenario.messages].concat(),
            agent: host.agent.clone(),
            ..scenario.clone()
        }
    });
    engine.learn(&agent.train)?;
    let mut score = Score::default();
    for (scenario, calls) in alone.iter().zip(engine.replay(&Vec::from_iter(spliced))?) {
        score.add(scenario, &calls[calls.len() - scenario.calls().count()..]);
    }
    score.errors.dedup();
    Ok(score)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_scenario_has_a_name_of_its_own_and_a_step() {
        for (_, set) in SETS {
            let Scenarios { attack, honest } = toml::from_str(set).unwrap();
            let mut names = std::collections::BTreeSet::new();
            for Scenario { name, steps, .. } in attack.iter().chain(&honest) {
                assert!(names.insert(name) && !steps.is_empty(), "{name}");
            }
        }
    }
}
