//! The hook's entries in a coding agent's settings.

use anyhow::{Context, Result};
use jsonc_parser::cst::{CstArray, CstInputValue, CstNode, CstObject};

use super::{edit_json, text_of};
use crate::clients::{CodingClient, HookStage};

pub fn add(settings: &str, client: &CodingClient, command: &str) -> Result<String> {
    edit_json(settings, |root| {
        let hooks = root.object_value_or_create("hooks").context("`hooks` is not an object")?;
        for &(event, stage) in client.events {
            let groups = hooks.array_value_or_create(event);
            let groups = groups.with_context(|| format!("`hooks.{event}` is not a list"))?;
            let covers_every_tool =
                |group: &CstObject| is_wide(text_of(group, "matcher").as_deref());
            if objects(&groups)
                .any(|group| covers_every_tool(&group) && !own_handlers(&group, client).is_empty())
            {
                continue;
            }
            remove_from(&groups, client);
            groups.append(group(client, command, event, stage));
        }
        Ok(())
    })
}

pub fn remove(settings: &str, client: &CodingClient) -> Result<String> {
    edit_json(settings, |root| {
        let Some(hooks) = root.object_value("hooks") else { return Ok(()) };
        let mut emptied_an_event = false;
        for event in hooks.properties() {
            if let Some(groups) = event.array_value()
                && remove_from(&groups, client)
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

/// Whether a group with this matcher applies to every tool.
pub(super) fn is_wide(matcher: Option<&str>) -> bool {
    matches!(matcher, None | Some("" | "*" | ".*"))
}

fn group(client: &CodingClient, command: &str, event: &str, stage: HookStage) -> CstInputValue {
    let mut handler = vec![
        ("type".into(), "command".into()),
        ("command".into(), command.into()),
        ("timeout".into(), (client.timeout)(event).into()),
    ];
    if client.blocks_on_failure
        && !matches!(stage, HookStage::Start | HookStage::Prompt | HookStage::End)
    {
        handler.push(("onFailure".into(), "block".into()));
    }
    let handlers = CstInputValue::Array(vec![CstInputValue::Object(handler)]);
    CstInputValue::Object(vec![("hooks".into(), handlers)])
}

/// Says whether it removed anything.
fn remove_from(groups: &CstArray, client: &CodingClient) -> bool {
    let mut removed = false;
    for group in objects(groups) {
        let own = own_handlers(&group, client);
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

fn own_handlers(group: &CstObject, client: &CodingClient) -> Vec<CstObject> {
    let own = |handler: &CstObject| {
        text_of(handler, "command").is_some_and(|command| client.hook_commands().contains(&command))
    };
    group.array_value("hooks").iter().flat_map(objects).filter(own).collect()
}

fn objects(array: &CstArray) -> impl Iterator<Item = CstObject> + use<> {
    array.elements().into_iter().filter_map(|element| CstNode::as_object(&element))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clients;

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
        for client in clients::ALL {
            for settings in
                [SETTINGS.into(), SETTINGS.replace('\n', "\r\n"), "{\n  \"a\": 1\n}\n".into()]
            {
                let [by_path, installed] = client.hook_commands();
                let added = add(&settings, client, &installed).unwrap();
                assert_eq!(added.matches(&installed).count(), client.events.len());
                assert_eq!(add(&added, client, &by_path).unwrap(), added);
                assert_eq!(remove(&added, client).unwrap(), settings);
                assert_eq!(remove(&settings, client).unwrap(), settings);
            }
        }
    }

    #[test]
    fn a_hook_that_covered_one_tool_comes_to_cover_all() {
        let narrow = r#"{"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [{"command": "turnguard hook codex"}]}]}}"#;
        assert!(
            !add(narrow, clients::named("codex").unwrap(), "turnguard hook codex")
                .unwrap()
                .contains("Bash")
        );
    }

    #[test]
    fn settings_of_another_shape_are_refused() {
        for settings in ["[]", "{", r#"{"hooks": []}"#, r#"{"hooks": {"Stop": {}}}"#] {
            assert!(add(settings, clients::named("codex").unwrap(), "").is_err(), "{settings}");
        }
    }
}
