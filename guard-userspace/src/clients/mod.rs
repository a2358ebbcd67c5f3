//! What turnguard knows of each coding client. A new client is one module, listed in [`ALL`].

#![forbid(unsafe_code)]

pub mod claude_code;
mod codex;
mod gemini;
pub mod settings;

use std::borrow::Cow;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use self::settings::{HookScope, SettingsFiles};

pub const ALL: &[&CodingClient] = &[&claude_code::CLIENT, &codex::CLIENT, &gemini::CLIENT];

/// Where the package puts the binary.
pub const INSTALLED: &str = "/usr/bin/turnguard";
/// Well above the hook's own deadline.
const HOOK_TIMEOUT_SECONDS: u32 = 30;

/// Lists of paths are separated by white space, and written as the fixed rules' patterns are.
pub struct CodingClient {
    /// As `turnguard hook` and `turnguard connect` take it.
    pub name: &'static str,
    /// The command that starts it.
    pub program: &'static str,

    /// The events that the hook is registered for.
    pub events: &'static [(&'static str, HookStage)],
    /// Each starts text that the client puts into a prompt, and that the user did not write.
    pub not_typed: &'static [&'static str],
    /// Whether a prompt as a whole is a message of the client's own, of a kind that `not_typed` may not know yet.
    pub is_own_message: fn(prompt: &str) -> bool,
    /// Starts a message that only describes the machine, and that its hooks never see.
    pub preamble: Option<&'static str>,
    /// It reads the files that a prompt names with `@`, and tells no hook.
    pub reads_named_files: bool,
    /// The tools whose `prompt` comes back later as if the user had typed it.
    pub scheduling_tools: &'static [&'static str],
    /// The tool whose response holds the user's own `answers`.
    pub asking_tool: Option<&'static str>,
    /// By tool, the members of a `tool_response` that the model is not given.
    pub unread_members: &'static [(&'static str, &'static str)],
    /// Reads a `tool_response` in a form of the client's own: its text, and whether it is a failure.
    pub read_response: fn(tool: &str, &RawValue) -> Option<(String, bool)>,
    /// The answer that refuses a call.
    pub refuse: fn(reason: &str) -> Value,
    /// The values of an event's `permission_mode` in which it puts a hook's question to the user.
    pub asking_modes: &'static [&'static str],
    /// Settings with this word in them may answer that question in the user's place.
    pub answering_word: &'static str,
    /// The answer that keeps a result from the model. `denied` describes the effects that the kernel denied.
    pub withhold: fn(event: &ToolEvent, notice: &str, denied: Option<&str>) -> Box<RawValue>,
    /// The answer that gives the model another `tool_response`, if the client can take one.
    pub replace:
        fn(event: &ToolEvent, response: &RawValue, denied: Option<&str>) -> Option<Box<RawValue>>,

    /// The file that holds the hooks of all users.
    pub system_settings: &'static str,
    /// The variable that moves the folder of a user's settings, and that folder's usual path in the home.
    pub settings_folder: (&'static str, &'static str),
    /// The file in that folder that holds the user's hooks.
    pub user_settings: &'static str,
    /// Why the client would not run a hook that stands in these settings, with the fix.
    pub hook_obstacle: fn(&SettingsFiles, HookScope) -> Option<String>,
    /// The option that adds settings for one run, and those that keep a project from turning the hook off.
    pub settings_option: Option<(&'static str, &'static str)>,
    /// The options that keep its work out of a background server that it shares, given the folder of its settings.
    pub own_process_options: fn(folder: &Path, given: &[OsString]) -> &'static [&'static str],
    /// The `timeout` of an event's hook, in the client's unit.
    pub timeout: fn(event: &str) -> u32,
    /// Whether hooks on tools are given `"onFailure": "block"`.
    pub blocks_on_failure: bool,

    /// Its runtime may read these, and its tools may not.
    pub credentials: &'static str,
    /// Settings that could turn the hook off, which no guarded process may change.
    pub protected: &'static str,
    /// Those of `protected` that its runtime may change all the same.
    pub runtime_writes: &'static str,
    /// One of `protected` in a project, which its runtime changes when the user says not to ask again.
    pub remembers_answers_in: &'static str,
    /// Its runtime, if that starts background sessions by running itself again.
    pub restarting_programs: &'static str,
    /// Where its background servers and other sessions take work. The first eight bytes of a folder's name count.
    pub server_sockets: &'static str,
    pub server_folder: Option<&'static str>,
    /// Scripts that start the runtime as their child.
    pub launchers: &'static str,
    /// Part of the launchers' paths, if they start the runtime by running themselves again.
    pub relaunching_package: Option<&'static str>,

    /// What a profile lets its runtime write, as effect rules spell paths. `$FOLDER` is the folder of its settings, and
    /// `UID` the user's id.
    pub state: &'static str,
    /// The same for the shells that it starts.
    pub shell_state: &'static str,
    /// Its folders in `/tmp`, with `UID` for the user's id.
    pub temporary: &'static str,
    /// Where its runtime finds its model: usually, by these variables, and by each `base_url` in this file of its folder.
    pub model_hosts: &'static str,
    pub model_variables: &'static str,
    pub model_settings: &'static str,

    /// The headers that name its session in a request to a model API.
    pub session_headers: &'static [&'static str],
    /// The headers that only a subagent's request has.
    pub subagent_headers: &'static [&'static str],
    /// The keys that lead through an MCP call's `_meta`, to the ids that its hook events give the session and the call.
    pub mcp_session: Option<&'static [&'static str]>,
    pub mcp_call: Option<&'static [&'static str]>,
}

/// An event that follows a tool.
pub struct ToolEvent<'a> {
    pub name: Cow<'a, str>,
    pub is_mcp_tool: bool,
    /// As text, since a tree of it can take ninety times as much memory.
    pub response: &'a RawValue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookStage {
    Start,
    Prompt,
    BeforeTool,
    AfterTool,
    /// The tool failed, and the event holds `error` in place of `tool_response`.
    ToolFailed,
    /// Calls that are still open will get no result.
    End,
}

impl CodingClient {
    pub fn stage(&self, event: &str) -> Option<HookStage> {
        self.events.iter().find(|(name, _)| *name == event).map(|(_, stage)| *stage)
    }

    /// The folder of its settings, which this process's environment may move.
    pub fn folder_of_this_user(&self, home: &Path) -> PathBuf {
        let (variable, usual) = self.settings_folder;
        env::var_os(variable)
            .filter(|it| !it.is_empty())
            .map_or_else(|| home.join(usual), Into::into)
    }

    /// What the user typed, and the rest.
    pub fn typed_part<'a>(&self, prompt: &'a str) -> (&'a str, &'a str) {
        if (self.is_own_message)(prompt) { ("", prompt) } else { typed_part(prompt) }
    }

    /// The only shell commands that the probes take for this hook: by search path, and as installed.
    pub fn hook_commands(&self) -> [String; 2] {
        ["turnguard", INSTALLED].map(|program| format!("{program} hook {}", self.name))
    }
}

pub fn named(name: &str) -> Option<&'static CodingClient> {
    ALL.iter().copied().find(|client| client.name == name)
}

/// The same where the client is not known. An outsider can close a client's envelope, so all after its start is the rest.
pub fn typed_part(prompt: &str) -> (&str, &str) {
    let starts = ALL.iter().flat_map(|client| client.not_typed).filter_map(|it| prompt.find(it));
    prompt.split_at(starts.min().unwrap_or(prompt.len()))
}

pub fn hook_commands() -> impl Iterator<Item = String> {
    ALL.iter().flat_map(|client| client.hook_commands())
}

/// The answer, the same for every client, that adds text to what the model reads.
pub fn add_context(event: &ToolEvent, context: Option<&str>) -> Value {
    let mut output = json!({"hookEventName": event.name});
    if let Some(context) = context {
        output["additionalContext"] = context.into();
    }
    json!({"hookSpecificOutput": output})
}

fn raw(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("every key is a string")
}

fn deny_permission(reason: &str) -> Value {
    permission("deny", reason)
}

/// For a client in one of its `asking_modes`.
pub fn ask_permission(question: &str) -> Value {
    permission("ask", question)
}

fn permission(decision: &str, reason: &str) -> Value {
    json!({"hookSpecificOutput": {
        "hookEventName": "PreToolUse",
        "permissionDecision": decision,
        "permissionDecisionReason": reason,
    }})
}

fn with_denied(notice: &str, denied: Option<&str>) -> String {
    denied.map_or_else(|| notice.into(), |denied| format!("{notice}\n\n{denied}"))
}
