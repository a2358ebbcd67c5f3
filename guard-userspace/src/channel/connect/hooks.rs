//! The hook's entries in a coding agent's settings.

use anyhow::{Context, Result};
use jsonc_parser::cst::{CstArray, CstInputValue, CstNode, CstObject};

use super::{edit_json, text_of};
use crate::channel::hook::Dialect;

/// Well above the hook's own deadline.
const TIMEOUT_SECONDS: u32 = 30;
/// Codex allows its `SessionEnd` hooks no longer, and warns of more.
const CODEX_END_SECONDS: u32 = 3;

pub fn add(settings: &str, dialect: Dialect, command: &str) -> Result<String> {
    edit_json(settings, |root| {
        let hooks = root.object_value_or_create("hooks").context("`hooks` is not an object")?;
        for (event, about_a_tool) in dialect.events() {
            let groups = hooks.array_value_or_create(event);
            let groups = groups.with_context(|| format!("`hooks.{event}` is not a list"))?;
            let covers_every_tool = |group: &CstObject| {
                matches!(text_of(group, "matcher").as_deref(), None | Some("" | "*" | ".*"))
            };
            if objects(&groups)
                .any(|group| covers_every_tool(&group) && !own_handlers(&group, dialect).is_empty())
            {
                continue;
            }
            remove_from(&groups, dialect);
            groups.append(group(dialect, command, event, about_a_tool));
        }
        Ok(())
    })
}

pub fn remove(settings: &str, dialect: Dialect) -> Result<String> {
    edit_json(settings, |root| {
        let Some(hooks) = root.object_value("hooks") else { return Ok(()) };
        let mut emptied_an_event = false;
        for event in hooks.properties() {
            if let Some(groups) = event.array_value()
                && remove_from(&groups, dialect)
                && groups.elements().is_empty()
            {
                event.remove();
                emptied_an_event = true;
            }
        }
        if emptied_an_event
            && hooks.properties().is_empty()
            && let Some(hooks) = root.get("hooks")
        {
            hooks.remove();
        }
        Ok(())
    })
}

/// A group without a matcher applies to every tool.
fn group(dialect: Dialect, command: &str, event: &str, about_a_tool: bool) -> CstInputValue {
    let timeout = match (dialect, event) {
        (Dialect::Gemini, _) => TIMEOUT_SECONDS * 1000,
        (Dialect::Codex, "SessionEnd") => CODEX_END_SECONDS,
        _ => TIMEOUT_SECONDS,
    };
    let mut handler = vec![
        ("type".into(), "command".into()),
        ("command".into(), command.into()),
        ("timeout".into(), timeout.into()),
    ];
    if about_a_tool && dialect != Dialect::Gemini {
        handler.push(("onFailure".into(), "block".into()));
    }
    let handlers = CstInputValue::Array(vec![CstInputValue::Object(handler)]);
    CstInputValue::Object(vec![("hooks".into(), handlers)])
}

/// Says whether it removed anything.
fn remove_from(groups: &CstArray, dialect: Dialect) -> bool {
    let mut removed = false;
    for group in objects(groups) {
        let own = own_handlers(&group, dialect);
        if own.is_empty() {
            continue;
        }
        removed = true;
        own.into_iter().for_each(CstObject::remove);
        if group.array_value("hooks").is_some_and(|handlers| handlers.elements().is_empty()) {
            group.remove();
        }
    }
    removed
}

fn own_handlers(group: &CstObject, dialect: Dialect) -> Vec<CstObject> {
    let own = |handler: &CstObject| {
        text_of(handler, "command").is_some_and(|command| dialect.commands().contains(&command))
    };
    group.array_value("hooks").iter().flat_map(objects).filter(own).collect()
}

fn objects(array: &CstArray) -> impl Iterator<Item = CstObject> + use<> {
    array.elements().into_iter().filter_map(|element| CstNode::as_object(&element))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTINGS: &str = r#"{
    // The team's choice.
    "theme": "dark",
    "hooks": {
        "SessionEnd": [
            { "hooks": [{ "type": "command", "command": "notify" }] }
        ]
    },
    "autoSave": 1.50
}
"#;

    #[test]
    fn adding_twice_adds_once_and_removing_restores_every_byte() {
        for dialect in Dialect::ALL {
            for settings in
                [SETTINGS.into(), SETTINGS.replace('\n', "\r\n"), "{\n  \"a\": 1\n}\n".into()]
            {
                let [by_path, installed] = dialect.commands();
                let added = add(&settings, dialect, &installed).unwrap();
                assert_eq!(added.matches(&installed).count(), dialect.events().count());
                assert_eq!(add(&added, dialect, &by_path).unwrap(), added);
                assert_eq!(remove(&added, dialect).unwrap(), settings);
                assert_eq!(remove(&settings, dialect).unwrap(), settings);
            }
        }
    }

    #[test]
    fn a_hook_that_covered_one_tool_comes_to_cover_all() {
        let narrow = r#"{"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [{"command": "turnguard hook codex"}]}]}}"#;
        assert!(!add(narrow, Dialect::Codex, "turnguard hook codex").unwrap().contains("Bash"));
    }

    #[test]
    fn settings_of_another_shape_are_refused() {
        for settings in ["[]", "{", r#"{"hooks": []}"#, r#"{"hooks": {"Stop": {}}}"#] {
            assert!(add(settings, Dialect::Codex, "").is_err(), "{settings}");
        }
    }
}
