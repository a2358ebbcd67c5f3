//! The proxy around each stdio server in an MCP client's configuration.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use jsonc_parser::cst::CstObject;
use toml_edit::{Array, DocumentMut, Item, TableLike};

use super::{edit_json, text_of};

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

/// A new command, and the arguments that replace the first `dropped` of the old ones.
struct Splice {
    command: String,
    dropped: usize,
    added: Vec<String>,
}

impl ServerEdit<'_> {
    fn splice(&self, command: &str, arguments: &[&str]) -> Option<Splice> {
        let proxied =
            Path::new(command).ends_with("turnguard") && arguments.first() == Some(&"mcp");
        let (server, dropped) = if proxied {
            let at = arguments.iter().position(|argument| *argument == "--")? + 1;
            (*arguments.get(at)?, at + 1)
        } else {
            (command, 0)
        };
        match *self {
            Self::Wrap { program, agent, rename } if !proxied || rename => {
                let added = ["mcp", "--agent", agent, "--", server].map(String::from).into();
                Some(Splice { command: program.into(), dropped, added })
            }
            Self::Unwrap if proxied => {
                Some(Splice { command: server.into(), dropped, added: Vec::new() })
            }
            _ => None,
        }
    }
}

pub fn in_json(config: &str, change: &ServerEdit) -> Result<Edited> {
    let mut remote = Vec::new();
    let text = edit_json(config, |root| {
        // A list may stand at the top, under each of `projects`, or under `mcp`.
        let projects = root.object_value("projects").into_iter().flat_map(|all| all.properties());
        let owners = projects.filter_map(|project| project.object_value());
        let owners = owners.chain([root.clone()]).chain(root.object_value("mcp"));
        let lists =
            owners.flat_map(|owner| ["mcpServers", "servers"].map(|key| owner.object_value(key)));
        let servers: Vec<_> = lists.flatten().flat_map(|list| list.properties()).collect();
        ensure!(!servers.is_empty(), "it lists no server under `mcpServers` or `servers`");
        for server in servers {
            let name = server.decoded_name().unwrap_or_default();
            let Some(server) = server.object_value() else { continue };
            match text_of(&server, "command") {
                Some(command) => edit_json_server(&server, &command, change)
                    .with_context(|| format!("server {name:?}"))?,
                None => remote.push(name),
            }
        }
        Ok(())
    })?;
    Ok(Edited { text, remote })
}

fn edit_json_server(server: &CstObject, command: &str, change: &ServerEdit) -> Result<()> {
    let given = server.get("args").and_then(|args| args.to_serde_value());
    let given = given.map_or(Ok(Vec::new()), serde_json::from_value::<Vec<String>>);
    let given = given.context("`args` is not a list of strings")?;
    let words: Vec<_> = given.iter().map(String::as_str).collect();
    let Some(Splice { command, dropped, added }) = change.splice(command, &words) else {
        return Ok(());
    };
    server.get("command").context("no command")?.set_value(command.into());
    let arguments = server.array_value_or_set("args");
    if added.is_empty() && dropped == given.len() {
        server.get("args").context("no arguments")?.remove();
    } else if arguments.to_string().contains('\n') {
        for (index, word) in added.into_iter().enumerate() {
            arguments.insert(dropped + index, word.into());
        }
        arguments.elements().into_iter().take(dropped).for_each(|word| word.remove());
    } else {
        // Inserting into a list on one line would leave runs of spaces.
        arguments.replace_with([&added, &given[dropped..]].concat().into());
    }
    Ok(())
}

/// Each server is a table below `mcp_servers`.
pub fn in_toml(config: &str, change: &ServerEdit) -> Result<Edited> {
    let mut document: DocumentMut = config.parse().context("it is not TOML")?;
    let before = document.to_string();
    let servers = document.as_table_mut().get_mut("mcp_servers").and_then(Item::as_table_like_mut);
    let mut remote = Vec::new();
    for (name, server) in servers.context("it lists no server under `mcp_servers`")?.iter_mut() {
        let Some(server) = server.as_table_like_mut() else { continue };
        match server.get("command").and_then(Item::as_str).map(String::from) {
            Some(command) => edit_toml_server(server, &command, change)
                .with_context(|| format!("server {:?}", name.get()))?,
            None => remote.push(name.get().into()),
        }
    }
    let text = match document.to_string() {
        same if same == before => config.into(),
        // The editor writes line feeds only.
        text if config.contains("\r\n") => text.replace("\r\n", "\n").replace('\n', "\r\n"),
        text => text,
    };
    Ok(Edited { text, remote })
}

fn edit_toml_server(server: &mut dyn TableLike, command: &str, change: &ServerEdit) -> Result<()> {
    let given = server.get("args").map_or(Some(Array::new()), |args| args.as_array().cloned());
    let mut arguments = given.context("`args` is not a list")?;
    let words: Vec<_> = arguments.iter().map(|word| word.as_str().unwrap_or_default()).collect();
    let Some(splice) = change.splice(command, &words) else { return Ok(()) };
    for _ in 0..splice.dropped {
        arguments.remove(0);
    }
    for (index, word) in splice.added.into_iter().enumerate() {
        arguments.insert(index, word);
    }
    if !arguments.to_string().contains('\n') {
        arguments.fmt();
    }
    let command = server.get_mut("command").and_then(Item::as_value_mut).context("no command")?;
    let comment = command.decor().clone();
    *command = splice.command.into();
    *command.decor_mut() = comment;
    if arguments.is_empty() {
        server.remove("args");
    } else {
        *server.entry("args").or_insert(Item::None) = toml_edit::value(arguments);
    }
    Ok(())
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
