//! The proxy around each stdio server in an MCP client's configuration. Edits splice the text, so that undoing them
//! restores every byte.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use jsonc_parser::ast::{Object as JsonObject, Value as JsonValue};
use jsonc_parser::common::Ranged;
use jsonc_parser::parse_to_ast;
use toml_edit::{Document, Item, TableLike};

pub enum ServerEdit<'a> {
    Wrap {
        /// The path of this binary.
        program: &'a str,
        agent: &'a str,
        /// Also moves the servers that are already guarded to this agent.
        rename: bool,
    },
    Unwrap,
}

pub struct Edited {
    pub text: String,
    /// The servers without a command, which are left as they were.
    pub remote: Vec<String>,
}

/// A string, and where its literal is.
struct ConfigWord {
    text: String,
    at: Range<usize>,
}

struct WordList {
    words: Vec<ConfigWord>,
    /// With the brackets.
    at: Range<usize>,
    /// Where its key starts.
    key: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum EntrySyntax {
    Json,
    TomlTable,
    TomlInline,
}

enum ServerLaunch {
    Program {
        command: ConfigWord,
        key: usize,
        arguments: Option<WordList>,
        syntax: EntrySyntax,
    },
    /// The program is the first of the list.
    Listed(WordList),
    Remote,
    Unreadable,
}

/// New text for a range of the old.
type Splice = (Range<usize>, String);

impl ServerEdit<'_> {
    fn apply(&self, config: &str, servers: Vec<(String, ServerLaunch)>) -> Edited {
        let (mut splices, mut remote) = (Vec::new(), Vec::new());
        for (name, launch) in servers {
            match self.splices(config, &launch) {
                _ if matches!(launch, ServerLaunch::Remote) => remote.push(name),
                Ok(own) => splices.extend(own),
                Err(_) if matches!(self, Self::Unwrap) => {}
                Err(doubt) => eprintln!(
                    "warning: server {name:?} is left as it is, and unguarded: {doubt}\n  \
                     fix: put the program's path alone in `command`, and its arguments in `args` as strings"
                ),
            }
        }
        splices.sort_by_key(|(at, _)| at.start);
        let mut text = config.to_owned();
        splices.into_iter().rev().for_each(|(at, new)| text.replace_range(at, &new));
        Edited { text, remote }
    }

    fn splices(&self, config: &str, launch: &ServerLaunch) -> Result<Vec<Splice>, &'static str> {
        let (command, arguments) = match launch {
            ServerLaunch::Program { command, arguments, .. } => {
                (command, arguments.as_ref().map_or(&[][..], |it| &it.words))
            }
            ServerLaunch::Listed(list) => {
                list.words.split_first().ok_or("its `command` is empty")?
            }
            _ => return Err("its `command` or `args` has a form that turnguard does not know"),
        };
        let is_proxied = Path::new(&command.text).ends_with("turnguard")
            && arguments.first().is_some_and(|it| it.text == "mcp");
        let dashes =
            arguments.iter().position(|it| it.text == "--").filter(|at| at + 1 < arguments.len());
        match (self, dashes.filter(|_| is_proxied)) {
            (&Self::Wrap { program, agent, .. }, None) if !is_proxied => {
                doubt(&command.text).map_or(Ok(()), Err)?;
                Ok(add_proxy(config, launch, program, agent))
            }
            (&Self::Wrap { program, agent, rename: true }, Some(dashes)) => {
                let (start, end) = (arguments[0].at.start, arguments[dashes].at.end);
                let own = proxy_words(agent).join(&separator(config, start));
                Ok(vec![(command.at.clone(), literal(program)), (start..end, own)])
            }
            (Self::Unwrap, Some(dashes)) => {
                Ok(remove_proxy(config, launch, command, &arguments[dashes + 1]))
            }
            _ => Ok(Vec::new()),
        }
    }
}

/// Why a command might not start once it is an argument. Clients split and expand `command` in ways of their own, but
/// those that know `${NAME}` expand it in `args` too.
fn doubt(command: &str) -> Option<&'static str> {
    let after_variables = command.rsplit_once('}').map(|(_, rest)| rest);
    if command.is_empty()
        || (command.contains(char::is_whitespace) && !Path::new(command).is_file())
    {
        Some("its `command` may be a whole command line")
    } else if command.starts_with('~') || command.replace("${", "").contains(['$', '%']) {
        Some("its `command` needs an expansion that the client may not apply to `args`")
    } else if after_variables.is_some_and(|rest| !rest.contains('/')) {
        Some("its `command` is a variable, which may hold a whole command line")
    } else {
        None
    }
}

/// TOML reads JSON's escapes too.
fn literal(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn proxy_words(agent: &str) -> [String; 4] {
    ["mcp", "--agent", agent, "--"].map(literal)
}

/// The line break before a place, and all of its line up to there.
fn line_before(config: &str, at: usize) -> &str {
    let start = config[..at].rfind('\n').unwrap_or(0);
    &config[start - usize::from(config[..start].ends_with('\r'))..at]
}

/// What goes between items, where one of them starts at this place.
fn separator(config: &str, at: usize) -> String {
    let line = line_before(config, at);
    format!(",{}", if line.trim().is_empty() { line } else { " " })
}

fn add_proxy(config: &str, launch: &ServerLaunch, program: &str, agent: &str) -> Vec<Splice> {
    let before = |first: &ConfigWord, words: &[String]| {
        let (at, separator) = (first.at.start, separator(config, first.at.start));
        (at..at, words.join(&separator) + &separator)
    };
    let (command, key, arguments, syntax) = match launch {
        ServerLaunch::Program { command, key, arguments, syntax } => {
            (command, *key, arguments, syntax)
        }
        ServerLaunch::Listed(list) => {
            return vec![before(
                &list.words[0],
                &[&[literal(program)][..], &proxy_words(agent)].concat(),
            )];
        }
        _ => return Vec::new(),
    };
    let words = [&proxy_words(agent)[..], &[config[command.at.clone()].into()]].concat();
    let (joined, end) = (words.join(", "), command.at.end);
    let added = match (arguments, syntax) {
        (Some(list), _) if !list.words.is_empty() => before(&list.words[0], &words),
        // The space tells `remove_proxy` that the list was there before.
        (Some(list), _) => (list.at.start + 1..list.at.start + 1, format!("{joined} ")),
        (None, EntrySyntax::Json) => {
            (end..end, format!("{}\"args\": [{joined}]", separator(config, key)))
        }
        (None, EntrySyntax::TomlInline) => (end..end, format!(", args = [{joined}]")),
        (None, EntrySyntax::TomlTable) => {
            let end = config[end..].find(['\r', '\n']).map_or(config.len(), |it| end + it);
            let line = line_before(config, key);
            let start = if line.contains('\n') { "" } else { "\n" };
            (end..end, format!("{start}{line}args = [{joined}]"))
        }
    };
    vec![(command.at.clone(), literal(program)), added]
}

fn remove_proxy(
    config: &str,
    launch: &ServerLaunch,
    command: &ConfigWord,
    server: &ConfigWord,
) -> Vec<Splice> {
    let ServerLaunch::Program { arguments: Some(list), syntax, .. } = launch else {
        return vec![(command.at.start..server.at.start, String::new())];
    };
    let (first, rest) = (list.words[0].at.start, &config[server.at.end..]);
    let past_comma =
        rest.trim_start().strip_prefix(',').map(|it| config.len() - it.trim_start().len());
    let comma_before = config[..list.key].trim_end().strip_suffix(',').map(str::len);
    let removed = match list.words.iter().find(|it| it.at.start > server.at.start) {
        Some(next) => first..past_comma.unwrap_or(next.at.start),
        None if rest.starts_with(' ') && past_comma.is_none() => first..server.at.end + 1,
        None if *syntax == EntrySyntax::TomlTable => {
            list.key - line_before(config, list.key).len()..list.at.end
        }
        None => comma_before.map_or(list.at.start + 1..list.at.end - 1, |comma| comma..list.at.end),
    };
    vec![(command.at.clone(), config[server.at.clone()].into()), (removed, String::new())]
}

pub fn in_json(config: &str, change: &ServerEdit) -> Result<Edited> {
    let parsed =
        parse_to_ast(config, &Default::default(), &Default::default()).context("it is not JSON")?;
    let root =
        parsed.value.as_ref().and_then(JsonValue::as_object).context("it is not a JSON object")?;
    // A list may stand at the top, under each of `projects`, or under `mcp`, which may also be the list itself.
    let projects = root.get_object("projects").into_iter().flat_map(|all| &all.properties);
    let owners =
        projects.filter_map(|it| it.value.as_object()).chain([root]).chain(root.get_object("mcp"));
    let lists = owners.flat_map(|owner| ["mcpServers", "servers"].map(|key| owner.get_object(key)));
    let direct = root.get_object("mcp").into_iter().flat_map(|it| &it.properties);
    let direct =
        direct.filter(|it| it.value.as_object().is_some_and(|it| it.get_string("type").is_some()));
    let servers = Vec::from_iter(lists.flatten().flat_map(|list| &list.properties).chain(direct));
    ensure!(!servers.is_empty(), "it lists no server under `mcpServers` or `servers`");
    let servers = servers.iter().filter_map(|it| {
        Some((
            it.name.as_str().into(),
            json_launch(it.value.as_object()?).unwrap_or(ServerLaunch::Unreadable),
        ))
    });
    Ok(change.apply(config, servers.collect()))
}

fn json_launch(server: &JsonObject) -> Option<ServerLaunch> {
    let word = |it: &JsonValue| {
        Some(ConfigWord { text: it.as_string_lit()?.value.to_string(), at: it.start()..it.end() })
    };
    let list = |name| {
        let (key, value) = server.get(name).map(|it| (it.start(), &it.value))?;
        let words = value.as_array()?.elements.iter().map(word).collect::<Option<_>>()?;
        Some(WordList { words, at: value.start()..value.end(), key })
    };
    let Some(command) = server.get("command") else { return Some(ServerLaunch::Remote) };
    let arguments = if server.get("args").is_some() { Some(list("args")?) } else { None };
    let (key, syntax) = (command.start(), EntrySyntax::Json);
    match word(&command.value) {
        Some(command) => Some(ServerLaunch::Program { command, key, arguments, syntax }),
        None => list("command").map(ServerLaunch::Listed),
    }
}

/// Each server is a table below `mcp_servers`.
pub fn in_toml(config: &str, change: &ServerEdit) -> Result<Edited> {
    let document = Document::parse(config).context("it is not TOML")?;
    let servers = document.as_table().get("mcp_servers").and_then(Item::as_table_like);
    let servers = servers.context("it lists no server under `mcp_servers`")?.iter().filter_map(
        |(name, server)| {
            let syntax =
                if server.is_table() { EntrySyntax::TomlTable } else { EntrySyntax::TomlInline };
            let is_dotted_inline = server.as_inline_table().is_some_and(|it| it.is_dotted());
            let launch = toml_launch(server.as_table_like()?, syntax).filter(|_| !is_dotted_inline);
            Some((name.into(), launch.unwrap_or(ServerLaunch::Unreadable)))
        },
    );
    Ok(change.apply(config, servers.collect()))
}

fn toml_launch(server: &dyn TableLike, syntax: EntrySyntax) -> Option<ServerLaunch> {
    let word =
        |it: &toml_edit::Value| Some(ConfigWord { text: it.as_str()?.into(), at: it.span()? });
    let list = |name| {
        let (key, value) = server.get_key_value(name)?;
        let words = value.as_array()?.iter().map(word).collect::<Option<_>>()?;
        Some(WordList { words, at: value.span()?, key: key.span()?.start })
    };
    let Some((key, command)) = server.get_key_value("command") else {
        return Some(ServerLaunch::Remote);
    };
    let arguments = if server.contains_key("args") { Some(list("args")?) } else { None };
    match word(command.as_value()?) {
        Some(command) => {
            Some(ServerLaunch::Program { command, key: key.span()?.start, arguments, syntax })
        }
        None => list("command").map(ServerLaunch::Listed),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const JSON: &str = r#"{
  "mcpServers": {
    "git": {
      "command": "uvx",
      "args": ["mcp-server-git", "--", "C:\\a \"b\""],
      "env": { "B": "1", "A": "2" }
    },
    "long": {
      "command": "npx",
      "args": [
        "-y", // No prompt.
        "server"
      ]
    },
    "bare": {
      "command": "server"
    },
    "web": { "url": "https://mcp.example/mcp" }
  }
}
"#;
    const TOML: &str = r#"model = "m"

[mcp_servers.git]
command = "uvx" # pinned
# Why these.
args = ["mcp-server-git"]

[mcp_servers.long]
command = "npx"
args = [
  "server",
]

[mcp_servers.bare]
command = "server"

[mcp_servers.web]
url = "https://mcp.example/mcp"
"#;

    fn wrap(agent: &str, rename: bool) -> ServerEdit<'_> {
        ServerEdit::Wrap { program: "/usr/bin/turnguard", agent, rename }
    }

    #[test]
    fn each_stdio_server_is_wrapped_once_and_unwrapping_restores_every_byte() {
        type Edit = fn(&str, &ServerEdit) -> Result<Edited>;
        for (edit, config) in [(in_json as Edit, JSON), (in_toml, TOML)] {
            for config in [config.into(), config.replace('\n', "\r\n")] {
                let Edited { text, remote } = edit(&config, &wrap("dev", false)).unwrap();
                assert_eq!(
                    (text.matches("/usr/bin/turnguard").count(), remote),
                    (3, vec!["web".into()])
                );
                assert_eq!(edit(&text, &wrap("other", false)).unwrap().text, text);
                assert_eq!(edit(&text, &wrap("dev", true)).unwrap().text, text);
                assert_eq!(
                    edit(&text, &wrap("ops", true)).unwrap().text,
                    text.replace("dev", "ops")
                );
                assert_eq!(edit(&text, &ServerEdit::Unwrap).unwrap().text, config);
            }
        }
    }

    #[test]
    fn any_layout_is_wrapped_and_comes_back_byte_for_byte() {
        let entries = [
            r#"{"command":"a","args":[]}"#,
            r#"{"args":["x","y" , "\u00e9"],"command":"\/bin\/a"}"#,
            r#"{"command":"${HOME}/bin/a","env":{}}"#,
            r#"{"type":"local","command":["a","x"]}"#,
        ];
        for config in entries.map(|it| format!(r#"{{"servers":{{"s":{it}}}}}"#)) {
            let wrapped = in_json(&config, &wrap("dev", false)).unwrap().text;
            assert!(
                wrapped.parse::<Value>().unwrap().to_string().contains(r#""dev","--","#),
                "{wrapped}"
            );
            assert_eq!(in_json(&wrapped, &ServerEdit::Unwrap).unwrap().text, config);
        }
        for config in [
            "[mcp_servers.s]\ncommand='a' # why",
            "[mcp_servers.s]\ncommand = 'a'\nargs = [ ]\n",
            "[mcp_servers]\ns = { command = 'a' }\n",
            "mcp_servers.s.command = 'a'\n",
            "[mcp_servers.s]\ncommand = 'a'\nargs = ['x','y']\n",
        ] {
            let wrapped = in_toml(config, &wrap("dev", false)).unwrap().text;
            let read: toml::Table = wrapped.parse().unwrap();
            assert_eq!(read["mcp_servers"]["s"]["args"][4].as_str(), Some("a"), "{wrapped}");
            assert_eq!(in_toml(&wrapped, &ServerEdit::Unwrap).unwrap().text, config);
        }
    }

    #[test]
    fn a_wrapped_server_keeps_its_arguments() {
        let wrapped: Value = in_json(JSON, &wrap("dev", false))
            .unwrap()
            .text
            .replace("// No prompt.", "")
            .parse()
            .unwrap();
        let expected =
            json!(["mcp", "--agent", "dev", "--", "uvx", "mcp-server-git", "--", "C:\\a \"b\""]);
        assert_eq!(wrapped["mcpServers"]["git"]["args"], expected);
    }
}
