//! `turnguard run`: enrols this process and then becomes the command, so stdio, signals and exit code are its own.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};
use guard_engine::profile::Profile;
use guard_engine::protocol::{Enrolment, Message, SurveyRequest};
use serde::Deserialize;

use super::connect;
use crate::channel::client::{DaemonClient, DaemonError, StartVariables};
use crate::channel::connect::hooks;
use crate::channel::connect::in_force::{self, HookState};
use crate::clients::CodingClient;
use crate::clients::settings::HookScope;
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
    Enrolled(StartVariables),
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
    let client = known_client(program);
    if let Some(client) = client {
        command.args((client.own_process_options)(&in_force::own_files(client).folder, arguments));
    }
    let mut reply =
        daemon.request(Message::Enrol(Enrolment { can_survey: true, ..enrolment.clone() }));
    if let Ok(EnrolReply::Survey(SurveyRequest { workspace, .. })) = reply {
        let found = Box::new(survey::survey(workspace)?);
        command
            .args(client.map(|it| hook_arguments(it, arguments)).transpose()?.unwrap_or_default());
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
        Ok(EnrolReply::Enrolled(it)) => _ = command.envs(it.environment),
        Ok(EnrolReply::Survey(_)) => bail!("the daemon did not enrol the agent {agent}"),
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

fn known_client(program: &OsStr) -> Option<&'static CodingClient> {
    let name = Path::new(program).file_stem()?;
    clients::ALL.iter().copied().find(|it| name == it.program)
}

/// What gives a client the hook for this run alone. Where no hook will be in force, the user is told.
fn hook_arguments(client: &CodingClient, given: &[OsString]) -> Result<Vec<String>> {
    let files = in_force::own_files(client);
    let is_free = |(option, _): &(&str, &str)| {
        !given.iter().any(|it| it.as_encoded_bytes().starts_with(option.as_bytes()))
    };
    let option = client.settings_option.filter(is_free);
    let obstacle = option.and_then(|_| (client.hook_obstacle)(&files, HookScope::Run));
    if let (Some((option, start)), None) = (option, &obstacle) {
        // The client runs a command once, however many of its settings list it.
        let listed = in_force::listed_command(client, &files);
        let command = listed.map_or_else(|| connect::hook_command(client), Ok)?;
        return Ok(vec![option.to_owned(), hooks::add(start, client, &command)?]);
    }
    let cause = match (in_force::state(client, &files), obstacle) {
        (HookState::InForce(_), _) => return Ok(Vec::new()),
        (HookState::Idle(cause), _) | (_, Some(cause)) => cause,
        _ => format!("it has none\n  fix: run `sudo turnguard connect {} --system`", client.name),
    };
    survey::warn(format!(
        "{} has no hook in force, so its calls may go unjudged, and it is told of no story: {}",
        client.name,
        connect::inert_lines(&cause)
    ));
    Ok(Vec::new())
}
