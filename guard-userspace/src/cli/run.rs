//! `turnguard run`: enrols this process and then becomes the command, so stdio, signals and exit code are its own.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use guard_engine::profile::Profile;
use guard_engine::protocol::{Enrolment, Message, SurveyRequest};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::connect;
use crate::channel::client::{DaemonClient, DaemonError};
use crate::channel::connect::hooks;
use crate::config::AgentName;
use crate::{clients, survey, users};

#[derive(clap::Args)]
pub struct RunArgs {
    /// The agent's name [default with a profile: the command's and the user's]
    #[arg(long, value_name = "NAME", required_unless_present = "profile")]
    agent: Option<AgentName>,
    /// Guard it at once by this kind of work, with nothing to learn or seal
    #[arg(long, value_name = "NAME", value_parser = super::profile::parser(), ignore_case = true)]
    profile: Option<Profile>,
    /// The agent's runtime, with its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum EnrolReply {
    Survey(SurveyRequest),
    Enrolled(IgnoredAny),
}

pub fn run(args: RunArgs) -> Result<()> {
    let (program, arguments) = args.command.split_first().context("no command is named")?;
    let agent = args.agent.map_or_else(|| default_name(program), |it| it.to_string());
    let workspace = env::current_dir().context("cannot tell the current folder")?;
    let enrolment = Enrolment {
        agent: agent.clone(),
        workspace,
        profile: args.profile,
        ..Enrolment::default()
    };
    let (mut daemon, mut command) = (DaemonClient::default(), Command::new(program));
    let mut reply =
        daemon.request(Message::Enrol(Enrolment { can_survey: true, ..enrolment.clone() }));
    if let Ok(EnrolReply::Survey(SurveyRequest { workspace, .. })) = reply {
        let found = Box::new(survey::survey(workspace)?);
        command.args(hook_arguments(program, arguments)?);
        let workspace = found.workspace.clone().unwrap_or(enrolment.workspace);
        reply = daemon.request(Message::Enrol(Enrolment {
            workspace,
            surroundings: Some(found),
            ..enrolment
        }));
        if !daemon.enforcing() {
            survey::warn(
                "this host is in audit, so nothing is blocked\n  fix: run `sudo systemctl enable --now turnguard-enforce`",
            );
        }
    }
    match reply {
        Ok(_) => {}
        Err(cause @ DaemonError::Unreachable { .. }) if !daemon.enforcing() => {
            eprintln!("warning: {agent} runs unguarded: {cause}");
        }
        Err(cause) => bail!("cannot run the agent {agent}: {cause}"),
    }
    let cause = command.args(arguments).exec();
    bail!(
        "cannot run {}: {cause}\n  fix: check the command, and `turnguard stories` for a denial",
        program.display()
    )
}

fn default_name(program: &OsStr) -> String {
    let own = Path::new(program).file_stem().unwrap_or_default().to_string_lossy();
    let both = format!("{own} {}", users::name(rustix::process::getuid().as_raw()));
    let words = both.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    let mut name = Vec::from_iter(words).join("-");
    name.truncate(AgentName::LONGEST);
    if name.is_empty() { "agent".to_owned() } else { name }
}

/// What gives a known client the hook for this run alone, if its settings lack it. Where nothing can, the user is told.
fn hook_arguments(program: &OsStr, given: &[OsString]) -> Result<Vec<String>> {
    let name = Path::new(program).file_stem().unwrap_or_default();
    let Some(client) = clients::ALL.iter().find(|it| name == it.program) else {
        return Ok(Vec::new());
    };
    let files = [client.system_settings.into(), connect::user_settings(client)?];
    let texts = Vec::from_iter(files.iter().flat_map(fs::read_to_string));
    let connected = client
        .hook_commands()
        .into_iter()
        .find(|command| texts.iter().any(|it| it.contains(&format!("\"{command}\""))));
    match client.settings_option.filter(|(option, _)| {
        !given.iter().any(|it| it.as_encoded_bytes().starts_with(option.as_bytes()))
    }) {
        // The client runs a command once, however many of its settings list it.
        Some((option, start)) => {
            let command = connected.map_or_else(|| connect::hook_command(client), Ok)?;
            return Ok(vec![option.to_owned(), hooks::add(start, client, &command)?]);
        }
        None if connected.is_some() => {}
        None => survey::warn(format!(
            "{0} has no hook, so only its effects are judged, and it is told of no story\n  fix: run `sudo turnguard connect {0} --system`",
            client.name
        )),
    }
    Ok(Vec::new())
}
