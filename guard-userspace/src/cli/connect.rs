//! `turnguard connect`: puts the hook or the proxy into an agent's configuration.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Write};
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use guard_engine::redact;
use guard_engine::settings::AgentName;
use similar::TextDiff;

use crate::channel::connect::servers::{self, ServerEdit};
use crate::channel::connect::{hooks, in_force};
use crate::clients::settings::HookScope;
use crate::clients::{self, CodingClient, INSTALLED};
use crate::report::inert;
use crate::{files, kernel};

#[derive(clap::Args)]
pub struct ConnectArgs {
    #[arg(value_name = "CLIENT|FILE", help = target_help())]
    target: String,
    /// The agent that the file's servers belong to [default: the name of the file's folder]
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Add the hook for every user, under /etc
    #[arg(long, conflicts_with = "agent")]
    system: bool,
    /// Take out what `connect` put in
    #[arg(long)]
    undo: bool,
    /// Show the change without applying it
    #[arg(long)]
    dry_run: bool,
}

fn client_names() -> Vec<&'static str> {
    clients::ALL.iter().map(|client| client.name).collect()
}

fn target_help() -> String {
    let mut names = client_names();
    let (last, others) = (names.pop().unwrap_or_default(), names.join(", "));
    format!(
        "{others} or {last} to add the hook; an MCP client's JSON or TOML file to wrap its servers"
    )
}

pub fn run(args: &ConnectArgs) -> Result<()> {
    if let Some(Err(error)) = args.agent.as_deref().map(str::parse::<AgentName>) {
        return Err(anyhow!("cannot use --agent: {error}\n  fix: choose another name"));
    }
    match clients::named(&args.target.to_ascii_lowercase()) {
        Some(client) => connect_hook(args, client),
        None => connect_servers(args, Path::new(&args.target)),
    }
}

fn connect_hook(args: &ConnectArgs, client: &CodingClient) -> Result<()> {
    let path = if args.system { client.system_settings.into() } else { user_settings(client)? };
    let settings = match files::read_to_edit(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    if args.undo {
        return update(args, &path, &settings, |text| hooks::remove(text, client));
    }
    let command = hook_command(client)?;
    update(args, &path, &settings, |text| hooks::add(text, client, &command))?;
    warn_unless_in_force(args, client, &command);
    let program = client.program;
    let agent = args.agent.as_deref().unwrap_or(program);
    eprintln!("next: start it with `turnguard run --agent {agent} -- {program}`");
    Ok(())
}

/// The hook of all users depends on each one's settings too.
fn warn_unless_in_force(args: &ConnectArgs, client: &CodingClient, command: &str) {
    let scope = if args.system { HookScope::System } else { HookScope::User };
    let others = if args.system { kernel::homes() } else { Vec::new() };
    let users = in_force::all_files(client, &others);
    let causes = users.filter_map(|files| (client.hook_obstacle)(&files, scope));
    for cause in BTreeSet::from_iter(causes.chain(in_force::missing_program(command))) {
        eprintln!("warning: the hook is not in force: {}", inert_lines(&cause));
    }
}

/// A cause names files, whose names a user chooses.
pub(super) fn inert_lines(cause: &str) -> String {
    Vec::from_iter(cause.lines().map(inert::line)).join("\n")
}

pub(super) fn hook_command(client: &CodingClient) -> Result<String> {
    let [by_path, installed] = client.hook_commands();
    Ok(if env::current_exe()? == Path::new(INSTALLED) { installed } else { by_path })
}

fn user_settings(client: &CodingClient) -> Result<PathBuf> {
    let home = env::home_dir().context("there is no home folder\n  fix: set HOME")?;
    Ok(client.folder_of_this_user(&home).join(client.user_settings))
}

fn connect_servers(args: &ConnectArgs, path: &Path) -> Result<()> {
    ensure!(
        !args.system,
        "--system is for a client's hook, and not for a file\n  fix: leave it out, or name {}",
        client_names().join(", ")
    );
    let config = files::read_to_edit(path).map_err(|cause| {
        let fix =
            format!("name {} or an MCP client's configuration file", client_names().join(", "));
        anyhow!("cannot read {}: {cause}\n  fix: {fix}", path.display())
    })?;
    let program = env::current_exe()?;
    let program = program.to_str().context("the path of this program is not UTF-8")?;
    let agent = args.agent.clone().map_or_else(|| agent_named_after(path), Ok)?;
    let change = match args.undo {
        true => ServerEdit::Unwrap,
        false => ServerEdit::Wrap { program, agent: &agent, rename: args.agent.is_some() },
    };
    let toml = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml"));
    update(args, path, &config, |text| {
        let edited =
            if toml { servers::in_toml(text, &change) } else { servers::in_json(text, &change) }?;
        if args.undo {
            return Ok(edited.text);
        }
        for name in &edited.remote {
            eprintln!(
                "warning: server {name:?} has no command, so it is left as it is\n  fix: run `turnguard mcp \
                 --agent {agent} --listen 127.0.0.1:PORT --upstream URL`, and give the client that address"
            );
        }
        Ok(edited.text)
    })
}

fn agent_named_after(file: &Path) -> Result<String> {
    let file = path::absolute(file)?;
    let folder = file.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
    let words = folder.split(|letter: char| !letter.is_ascii_alphanumeric());
    let mut name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    name.truncate(AgentName::LONGEST);
    Ok(if name.is_empty() { "mcp".into() } else { name.to_ascii_lowercase() })
}

fn update(
    args: &ConnectArgs,
    path: &Path,
    old: &str,
    edit: impl FnOnce(&str) -> Result<String>,
) -> Result<()> {
    let name = path.display().to_string();
    let body = old.trim_start_matches('\u{feff}');
    let edited = edit(body).map_err(|cause| {
        anyhow!("cannot change {name}: {cause:#}\n  fix: correct the file, and run this again")
    })?;
    if edited == body {
        eprintln!("{name} needs no change");
        return Ok(());
    }
    let diff = TextDiff::from_lines(body, &edited).unified_diff().header(&name, &name).to_string();
    // These files hold tokens, so the diff is redacted. An outsider may have written a project's, so it is made inert.
    let shown = redact::text(&diff);
    _ = shown.lines().try_for_each(|line| {
        writeln!(io::stdout(), "{}", inert::line(&line.replace('\t', "    ")))
    });
    if !args.dry_run {
        let mark = &old[..old.len() - body.len()];
        replace(path, &format!("{mark}{edited}")).map_err(|cause| {
            anyhow!("cannot write {name}: {cause}\n  fix: run this as its owner, outside any agent")
        })?;
        eprintln!("changed {name}");
    }
    Ok(())
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    // Every user's client must be able to read the settings under /etc, whatever root's umask.
    files::replace(path, text.as_bytes(), Some(0o644))
}
