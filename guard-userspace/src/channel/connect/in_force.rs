//! Whether a client will really run the hook that its settings list.

use std::path::{Path, PathBuf};
use std::{env, fs};

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::CstRootNode;
use serde_json::Value;

use super::hooks::is_wide;
use crate::clients::CodingClient;
use crate::clients::settings::{HookScope, SettingsFiles};
use crate::files;

const LONGEST_SETTINGS: u64 = 4 << 20;

#[derive(Debug, PartialEq, Eq)]
pub enum HookState {
    Absent,
    /// With the command that the settings give.
    InForce(String),
    /// With the cause and the fix.
    Idle(String),
}

/// The files on this machine, for the user whose settings are in `folder`.
fn files(folder: PathBuf, project: Option<PathBuf>) -> SettingsFiles<'static> {
    SettingsFiles { folder, project, read: &read }
}

/// The same for this process's user and current folder.
pub fn own_files(client: &CodingClient) -> SettingsFiles<'static> {
    let folder = client.folder_of_this_user(&env::home_dir().unwrap_or_default());
    files(folder, env::current_dir().ok())
}

/// Those of each home, and this process's own.
pub fn all_files(
    client: &CodingClient,
    homes: &[PathBuf],
) -> impl Iterator<Item = SettingsFiles<'static>> {
    let of_homes = homes.iter().map(|home| files(home.join(client.settings_folder.1), None));
    of_homes.chain([own_files(client)])
}

fn read(path: &Path) -> Value {
    let has_type = |path: &Path, kind: &str| path.extension().is_some_and(|it| it == kind);
    if has_type(path, "d") {
        let entries = fs::read_dir(path).into_iter().flatten().flatten().map(|it| it.path());
        let mut paths = Vec::from_iter(entries.filter(|it| has_type(it, "json")));
        paths.sort();
        return paths.iter().map(|it| read(it)).collect();
    }
    let text = files::read_start(path, LONGEST_SETTINGS).unwrap_or_default();
    let text = text.trim_start_matches('\u{feff}');
    let parsed = match has_type(path, "toml") {
        true => toml::from_str(text).ok(),
        false => CstRootNode::parse(text, &ParseOptions::default())
            .ok()
            .and_then(|it| it.to_serde_value()),
    };
    parsed.unwrap_or_default()
}

/// The hook is in force if it is so in either file.
pub fn state(client: &CodingClient, files: &SettingsFiles) -> HookState {
    match [HookScope::System, HookScope::User].map(|scope| state_in(client, files, scope)) {
        [_, found @ HookState::InForce(_)] | [HookState::Absent, found] | [found, _] => found,
    }
}

/// The command that either file gives the hook.
pub fn listed_command(client: &CodingClient, files: &SettingsFiles) -> Option<String> {
    let paths = [client.system_settings.into(), files.folder.join(client.user_settings)];
    paths.iter().find_map(|path: &PathBuf| any_command(client, &(files.read)(path)))
}

fn any_command(client: &CodingClient, settings: &Value) -> Option<String> {
    client.events.iter().find_map(|(event, _)| command_for(client, settings, event, false))
}

/// A client does not wait for an `async` hook, so that can refuse nothing.
fn command_for(
    client: &CodingClient,
    settings: &Value,
    event: &str,
    must_be_wide: bool,
) -> Option<String> {
    let groups = settings["hooks"][event].as_array()?.iter();
    let groups = groups.filter(|it| !must_be_wide || is_wide(it["matcher"].as_str()));
    let handlers = groups.filter_map(|group| group["hooks"].as_array()).flatten();
    let mut commands = handlers.filter(|it| it["async"] != true).map(|it| &it["command"]);
    commands.find_map(|it| client.hook_commands().into_iter().find(|own| it == own))
}

fn state_in(client: &CodingClient, files: &SettingsFiles, scope: HookScope) -> HookState {
    let (path, option) = match scope {
        HookScope::System => (client.system_settings.into(), " --system"),
        HookScope::User | HookScope::Run => (files.folder.join(client.user_settings), ""),
    };
    let settings = (files.read)(&path);
    let Some(command) = any_command(client, &settings) else { return HookState::Absent };
    let lacking = client
        .events
        .iter()
        .map(|it| it.0)
        .filter(|it| command_for(client, &settings, it, true).is_none());
    let (lacking, name) = (Vec::from_iter(lacking).join(", "), client.name);
    let partial = (!lacking.is_empty()).then(|| {
        format!(
            "{} does not give it every {lacking}\n  fix: run `turnguard connect {name}{option}` again",
            path.display()
        )
    });
    let obstacle = (client.hook_obstacle)(files, scope).or(partial);
    obstacle.map_or(HookState::InForce(command), HookState::Idle)
}

/// Why a shell would not find the program of a hook's command.
pub fn missing_program(command: &str) -> Option<String> {
    let program = command.split(' ').next()?;
    (!files::is_on_path(program)).then(|| {
        format!("its program `{program}` is not found\n  fix: install the package, or put this program on PATH")
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::channel::connect::hooks;
    use crate::clients;

    /// With the hook in the file of `scope`, and these other settings.
    fn cause(name: &str, scope: HookScope, others: &[(&str, Value)]) -> Option<String> {
        let client = clients::named(name).unwrap();
        let hooked = match scope {
            HookScope::System => client.system_settings.into(),
            _ => Path::new("/user").join(client.user_settings),
        };
        let read = |path: &Path| {
            let own = others.iter().find(|it| Path::new(it.0) == path).map(|it| it.1.to_string());
            let text = match path == hooked {
                true => {
                    hooks::add(&own.unwrap_or_default(), client, &client.hook_commands()[0]).ok()
                }
                false => own,
            };
            text.map_or(Value::Null, |text| text.parse().unwrap())
        };
        let files =
            SettingsFiles { folder: "/user".into(), project: Some("/app".into()), read: &read };
        match state(client, &files) {
            HookState::Absent => panic!("the hook is not seen"),
            HookState::InForce(_) => None,
            HookState::Idle(cause) => Some(cause),
        }
    }

    #[test]
    fn each_setting_that_silences_a_hook_is_named_and_no_other() {
        use HookScope::{System, User};
        let (remote, more) = ("/user/remote-settings.json", "/etc/claude-code/managed-settings.d");
        let (off, only) =
            (json!({"disableAllHooks": true}), json!({"allowManagedHooksOnly": true}));
        let no_feature = json!({"features": {"hooks": false}});
        let listed = json!({"hooksConfig": {"disabled": ["turnguard hook gemini"]}});
        for (name, scope, file, settings, word) in [
            ("claude-code", System, remote, json!({"model": "m"}), Some("managedSourcesBehavior")),
            ("claude-code", System, remote, json!({"managedSourcesBehavior": "merge"}), None),
            ("claude-code", System, remote, json!({}), None),
            ("claude-code", User, remote, json!({"model": "m"}), None),
            ("claude-code", User, remote, only.clone(), Some("only managed")),
            ("claude-code", User, more, json!([only]), Some("only managed")),
            ("claude-code", System, more, json!([only]), None),
            ("claude-code", System, more, json!([{}, off]), Some("disableAllHooks")),
            ("claude-code", User, "/app/.claude/settings.json", off.clone(), Some("/app/")),
            ("claude-code", System, "/user/settings.json", off.clone(), None),
            ("codex", User, "/user/config.toml", json!({}), Some("trusted")),
            ("codex", System, "/user/config.toml", json!({}), None),
            ("codex", System, "/user/config.toml", no_feature, Some("feature off")),
            ("gemini", System, "/app/.gemini/settings.json", listed, Some("disabled")),
            (
                "gemini",
                User,
                "/user/.gemini/settings.json",
                json!({"hooksConfig": {"enabled": false}}),
                Some("off"),
            ),
        ] {
            let cause = cause(name, scope, &[(file, settings.clone())]);
            let is_named = cause.as_ref().map(|it| word.is_some_and(|word| it.contains(word)));
            assert_eq!(is_named, word.map(|_| true), "{name} {settings}: {cause:?}");
        }
    }

    #[test]
    fn a_hook_that_misses_an_event_or_a_tool_is_not_in_force() {
        let client = clients::named("claude-code").unwrap();
        let group = json!([{"matcher": "Bash", "hooks": [{"command": client.hook_commands()[0]}]}]);
        let read = |_: &Path| json!({"hooks": {"PreToolUse": group}});
        let files = SettingsFiles { folder: "/user".into(), project: None, read: &read };
        let HookState::Idle(cause) = state_in(client, &files, HookScope::User) else { panic!() };
        assert!(cause.contains("SessionStart, UserPromptSubmit, PreToolUse"), "{cause}");
    }
}
