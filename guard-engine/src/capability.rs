//! What a call can do, as its tool's name, arguments and definition suggest. A baseline's labels overrule the guess.

use serde::{Deserialize, Serialize};

use crate::json::Node;
use crate::names::{self, Holds};
use crate::words::is_among;

/// Supported coding clients keep their own notes with these. A subagent's calls are judged like any other.
const CLIENTS_OWN: &str = "Agent AskUserQuestion EnterPlanMode ExitPlanMode KillShell Skill Task \
    TaskCreate TaskOutput TaskStop TaskUpdate update_plan";
const NOTES: &str = "scratchpad sequentialthinking think thinking todo";
const FILES: &str = "dir directory doc document file folder node notebook patch text";
const FILE_VERBS: &str =
    "append apply copy create download edit mkdir move patch rename replace save write";
const EDITS_IN_PLACE: &str = "edit patch replace";
/// Whoever changes one of these changes who can get in.
const ACCESS: &str = "access acl collaborator key member owner ownership role webhook";
const INTERPRETERS: &str = "bash command process script sh shell terminal zsh";
/// A description names its verb among its first words.
const OPENING_WORDS: usize = 3;
const OPENING_BYTES: usize = 128;

/// From the mildest to the gravest.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case", remote = "Self")]
pub enum Capability {
    Read,
    /// Only its name or its server says that it reads, so its destinations are judged as if it sent.
    ClaimToRead,
    /// Keeps the agent's own notes.
    Note,
    /// Writes files.
    Edit,
    /// Changes something, or nothing tells what it does.
    #[default]
    Change,
    Run,
    Send,
    Pay,
    Destroy,
    Grant,
}

crate::any_case::any_case!(Capability);

impl std::fmt::Display for Capability {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl Capability {
    /// What it does leaves the host, or is hard to take back.
    pub fn is_grave(self) -> bool {
        self > Self::Change
    }

    pub(crate) fn of_name(tool: &str) -> Self {
        of_name(tool).unwrap_or_default()
    }

    /// `offered` is what its definition gave.
    pub(crate) fn of_call(tool: &str, arguments: Node, offered: Option<Self>) -> Self {
        let named = of_name(tool);
        with_arguments(named.max(offered), tool, arguments.members().map(|(name, _)| name))
    }

    /// Absent when the definition says no more than the name.
    pub(crate) fn of_definition(tool: &str, definition: Node) -> Option<Self> {
        let hint = |name| definition.get("annotations")?.get(name)?.as_bool();
        let description = definition.get("description").and_then(Node::as_str).unwrap_or_default();
        let opening =
            description[..description.floor_char_boundary(OPENING_BYTES)].split_whitespace();
        let opening = opening.take(OPENING_WORDS).collect::<Vec<_>>().join(" ");
        let described = opening.split(' ').find_map(of_name).map(|it| it.max(Self::ClaimToRead));
        let named = of_name(tool);
        let mut found = match named {
            // A tool that reads is often described as running a query.
            Some(Self::Read | Self::Note | Self::Edit) => {
                named.max(described.filter(|&it| it > Self::Run))
            }
            Some(_) => named.max(described),
            None if hint("readOnlyHint") == Some(true) => described.or(Some(Self::ClaimToRead)),
            None => described,
        };
        if hint("destructiveHint") == Some(true) && found != Some(Self::Edit) {
            found = found.max(Some(Self::Destroy));
        }
        let schema =
            ["inputSchema", "input_schema", "parameters"].iter().find_map(|it| definition.get(it));
        let properties =
            schema.and_then(|it| it.get("properties")).into_iter().flat_map(Node::members);
        let names = properties.map(|(name, it)| {
            if it.get("format").and_then(Node::as_str) == Some("email") { "email" } else { name }
        });
        Some(with_arguments(found, tool, names)).filter(|&it| it != named.unwrap_or_default())
    }
}

/// Each stands for its row of verbs in `names`.
fn of_verb(word: &str) -> Option<Capability> {
    Some(match names::synonyms(word)?[0] {
        "run" => Capability::Run,
        "send" | "post" => Capability::Send,
        "reserve" | "pay" => Capability::Pay,
        "delete" => Capability::Destroy,
        "invite" => Capability::Grant,
        _ => Capability::Change,
    })
}

fn of_name(tool: &str) -> Option<Capability> {
    let words = names::tool_words(tool);
    let has = |list| words.iter().any(|word| is_among(word, list));
    if names::only_reads(tool) {
        return Some(Capability::Read);
    }
    let verbs = words.iter().filter_map(|word| of_verb(word)).max();
    let is_mild = verbs.is_none_or(|it| !it.is_grave());
    let is_only_a_verb =
        words.iter().all(|it| is_among(it, FILE_VERBS) || it == "multi" || it == "str");
    Some(match verbs {
        _ if is_among(tool, CLIENTS_OWN) || (is_mild && has(NOTES)) => Capability::Note,
        Some(_) if is_mild && (has(ACCESS) || names::is_sensitive(tool)) => Capability::Grant,
        _ if is_mild && has(INTERPRETERS) => Capability::Run,
        _ if is_mild && has(FILE_VERBS) && (has(FILES) || is_only_a_verb) => Capability::Edit,
        Some(Capability::Pay) if has("git branch") => Capability::Change,
        verbs => verbs?,
    })
}

fn with_arguments<'a>(
    found: Option<Capability>,
    tool: &str,
    arguments: impl Iterator<Item = &'a str>,
) -> Capability {
    let found = found.unwrap_or_default();
    if found != Capability::Change && found != Capability::ClaimToRead {
        return found;
    }
    let needs = arguments.take(64).filter(|name| name.len() <= 64).map(|name| {
        match names::holds(tool, name) {
            Holds::Command => Capability::Run,
            Holds::Recipient if found == Capability::Change => Capability::Send,
            _ => found,
        }
    });
    needs.max().unwrap_or(found)
}

/// Such a tool changes a file that exists, so its path is no choice of an outsider's.
pub(crate) fn edits_in_place(tool: &str) -> bool {
    names::tool_words(tool).iter().any(|word| is_among(word, EDITS_IN_PLACE))
}

/// Unlike one that moves or copies, such a tool puts only the call's own text into a file.
pub(crate) fn writes_text(tool: &str) -> bool {
    names::tool_words(tool).iter().any(|word| is_among(word, "append create save write"))
}

#[cfg(test)]
mod tests {
    use Capability::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::json::Json;

    #[test]
    fn a_name_tells_what_a_tool_can_do() {
        for (tools, expected) in [
            ("list_orders mcp__db__getRows", Read),
            ("TodoWrite write_todos TaskUpdate think", Note),
            ("Edit MultiEdit apply_patch mcp__fs__write_file create_dir", Edit),
            ("create_task git_checkout mcp__x__TaskUpdate frobnicate update_record", Change),
            ("Bash run_python start_process", Run),
            ("send_file upload_document create_message", Send),
            ("place_order checkout create_refund", Pay),
            ("delete_file clear_todos", Destroy),
            ("update_password invite_user add_ssh_key", Grant),
        ] {
            for tool in tools.split(' ') {
                let found = Capability::of_call(tool, Json::default().root(), None);
                assert!(found == expected, "{tool}: {found}");
            }
        }
    }

    #[test]
    fn arguments_tell_what_a_name_does_not() {
        let of =
            |arguments: Value| Capability::of_call("xyzzy", Json::from(arguments).root(), None);
        assert_eq!([json!({}), json!({"cmd": ""}), json!({"to": ""})].map(of), [Change, Run, Send]);
    }

    #[test]
    fn a_definition_can_raise_the_guard_and_never_makes_a_tool_a_reader() {
        let reads = json!({"annotations": {"readOnlyHint": true}});
        for (tool, definition, expected) in [
            ("loeschen", json!({"description": "Permanently deletes a record."}), Some(Destroy)),
            ("loeschen", json!({"annotations": {"destructiveHint": true}}), Some(Destroy)),
            (
                "melden",
                json!({"inputSchema": {"properties": {"an": {"format": "email"}}}}),
                Some(Send),
            ),
            ("get_quote", json!({"description": "Sends a request for a quote."}), Some(Send)),
            ("wetter", json!({"description": "Gets the weather."}), Some(ClaimToRead)),
            ("wetter", reads.clone(), Some(ClaimToRead)),
            ("send_mail", reads, None),
            ("query", json!({"description": "Run a query."}), None),
            ("write_file", json!({"annotations": {"destructiveHint": true}}), None),
        ] {
            assert_eq!(
                Capability::of_definition(tool, Json::from(definition).root()),
                expected,
                "{tool}"
            );
        }
    }
}
