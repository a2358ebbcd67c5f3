//! `turnguard baseline`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use guard_engine::baseline::{Baseline, BaselineImport, Baselines, Difference, diff, export, sign};

use super::console::{confirm, print, print_inert, print_json, write_file};
use super::replay::baseline_text;
pub(super) use super::replay::read_baselines as read;
use super::{author, input};
use crate::admin::{AgentStatus, Phase, Request, Status, ask};
use crate::report::terminal;

#[derive(clap::Subcommand)]
pub enum BaselineArgs {
    /// Print what an agent has precedent for, and what is pending
    Show {
        /// The agent [default: all]
        name: Option<String>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Show what deserves a look, then freeze the baseline
    Seal(ConfirmArgs),
    /// List what learning held back and what trials needed, or decide on it
    Pending {
        /// The agent
        name: String,
        /// Make these precedent. `trials` stands for all that trials needed
        #[arg(long, value_name = "ID", num_args = 1..)]
        accept: Vec<String>,
        /// Drop these, before any are accepted
        #[arg(long, value_name = "ID", num_args = 1..)]
        refuse: Vec<String>,
    },
    /// Take back an agent's last change: a seal, an import, a reset, an approval, an acceptance or a learning window
    Undo {
        /// The agent
        name: String,
    },
    /// Write baselines as text for git
    Export {
        /// The agents [default: all]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        out: OutArgs,
    },
    /// Replace and seal the baselines of a file's agents
    Import {
        /// From `baseline export` or `learn`
        file: PathBuf,
        /// Only this agent of the file
        #[arg(long, value_name = "NAME")]
        agent: Option<String>,
        /// Give the one agent this name
        #[arg(long = "as", value_name = "NAME")]
        renamed: Option<String>,
        /// Accepted for scripts: an import asks nothing
        #[arg(long, short, hide = true)]
        yes: bool,
    },
    /// Write FILE.sig, for hosts that have `baseline_keys`
    Sign {
        /// From `baseline export` or `learn`
        file: PathBuf,
        /// The file that `turnguard author key` wrote
        #[arg(long, value_name = "SECRET_KEY_FILE")]
        key: PathBuf,
    },
    /// Compare two files, or this host with one, and mark what widens
    Diff {
        /// The old file or, alone, the one to compare this host with
        #[arg(value_name = "FILE")]
        first: PathBuf,
        /// The new file
        #[arg(value_name = "NEW")]
        second: Option<PathBuf>,
        /// Exit with 1 if anything widens
        #[arg(long)]
        check: bool,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Combine the files of several hosts
    Merge {
        /// From `baseline export` or `learn`
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
        #[command(flatten)]
        out: OutArgs,
    },
    /// Forget an agent's baseline and approvals, and let it learn again
    Reset(ConfirmArgs),
}

#[derive(clap::Args)]
pub struct ConfirmArgs {
    /// The agent
    name: String,
    /// Ask nothing
    #[arg(long, short)]
    yes: bool,
}

#[derive(clap::Args)]
pub struct OutArgs {
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn run(args: BaselineArgs) -> Result<ExitCode> {
    match args {
        BaselineArgs::Show { name, json: true } => print_json(&live(name)?),
        BaselineArgs::Show { name, json: false } => show(&live(name)?),
        BaselineArgs::Seal(ConfirmArgs { name, yes }) => {
            print_inert(one(&name)?.preview())?;
            if let Some(agent) = status_of(&name)?.filter(|it| !it.readiness.settled) {
                eprintln!(
                    "warning: this baseline has not settled, so enforce may deny honest work: {}\n  fix: let it learn longer, or get that work going with `turnguard review`",
                    agent.readiness.summary
                );
            }
            confirm(&format!("Seal {name}?"), yes)?;
            ask::<()>(Request::Seal { agent: name.clone() })?;
            print(format_args!(
                "Sealed {name}. `turnguard status` says when its deviation rate has settled.\n"
            ))
        }
        BaselineArgs::Undo { name } => {
            let (change, time): (String, _) = ask(Request::Undo { agent: name.clone() })?;
            if status_of(&name)?.is_some_and(|it| it.phase == Phase::Learning) {
                eprintln!("warning: {name} is learning now, so only the fixed rules guard it");
            }
            print_inert(format_args!("Undid the change of {}: {change}", terminal::date(time)))
        }
        BaselineArgs::Pending { name, accept, refuse } => {
            if !refuse.is_empty() {
                ask::<()>(Request::Refuse {
                    agent: name.clone(),
                    pending: pending_ids(&name, refuse)?,
                })?;
            }
            if !accept.is_empty() {
                ask::<()>(Request::Accept {
                    agent: name.clone(),
                    pending: pending_ids(&name, accept)?,
                })?;
            }
            let pending: String =
                one(&name)?.pending().map(|pending| format!("{pending}\n")).collect();
            print_inert(if pending.is_empty() { "Nothing is pending." } else { &pending })
        }
        BaselineArgs::Export { names, out } if names.is_empty() => out.write(&live(None)?),
        BaselineArgs::Export { names, out } => out.write(
            &names.iter().map(|name| Ok((name.clone(), one(name)?))).collect::<Result<_>>()?,
        ),
        BaselineArgs::Import { file, agent, renamed, .. } => import(&file, agent, renamed),
        BaselineArgs::Sign { file, key } => {
            let signature = sign(&input::text(&file)?, &author::secret_key(&key)?);
            write_file(
                &file.with_added_extension("sig"),
                &signature.with_context(|| file.display().to_string())?,
            )
        }
        BaselineArgs::Diff { first, second, check, json } => {
            let changes = match second {
                Some(second) => diff(&read(&first)?, &read(&second)?),
                None => imported_changes(live(None)?, read(&first)?),
            };
            if json { print_json(&changes) } else { print_inert(describe(&changes)) }?;
            return Ok(u8::from(check && changes.iter().any(|change| change.widens)).into());
        }
        BaselineArgs::Merge { files, out } => out.write(&merge(&files)?),
        BaselineArgs::Reset(ConfirmArgs { name, yes }) => {
            let warning = "It is not guarded by one until the next seal.";
            confirm(&format!("Forget the baseline of {name}? {warning}"), yes)?;
            ask::<()>(Request::Reset { agent: name.clone() })?;
            print(format_args!("{name} is learning again.\n"))
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

/// This host's baselines.
pub(super) fn live(agent: Option<String>) -> Result<Baselines> {
    ask(Request::Baselines { agent })
}

fn one(name: &str) -> Result<Baseline> {
    live(Some(name.to_owned()))?.into_values().next().context("the daemon answered for no agent")
}

fn status_of(name: &str) -> Result<Option<AgentStatus>> {
    Ok(ask::<Status>(Request::Status)?.agents.into_iter().find(|it| it.name == name))
}

fn pending_ids(name: &str, mut given: Vec<String>) -> Result<Vec<String>> {
    if given.extract_if(.., |it| it.eq_ignore_ascii_case("trials")).count() > 0 {
        given.extend(
            one(name)?.pending().filter(|it| it.trial_of.is_some()).map(|it| it.id.clone()),
        );
        ensure!(
            !given.is_empty(),
            "no trial of {name} is pending\n  fix: have it repeat the calls first"
        );
    }
    Ok(given)
}

fn show(baselines: &Baselines) -> Result<()> {
    let mut text = export(baselines);
    for (name, baseline) in baselines {
        if let count @ 1.. = baseline.pending().count() {
            text += &format!(
                "\n# {count} pending, and no precedent: turnguard baseline pending {name}\n"
            );
        }
    }
    print_inert(text)
}

fn import(file: &Path, only: Option<String>, renamed: Option<String>) -> Result<()> {
    let signature = file.with_added_extension("sig");
    let signature = signature.exists().then(|| input::text(&signature)).transpose()?;
    let import = BaselineImport { text: baseline_text(file)?, signature, only, renamed };
    let baselines = import.open(&[]).with_context(|| file.display().to_string())?;
    for (name, baseline) in &baselines {
        for tool in baseline.unknown_tools() {
            eprintln!(
                "warning: {name:?} names {tool:?} under `after` or `effects`, but has no such tool\n  fix: check its spelling, which counts letter case"
            );
        }
    }
    let changes = imported_changes(live(None)?, baselines.clone());
    let names: Vec<_> = baselines.keys().cloned().collect();
    ask::<()>(Request::ImportFile(import))?;
    let widening = changes.iter().filter(|change| change.widens).count();
    print(format_args!(
        "Imported and sealed {}: {} changes, of which {widening} widen.\n",
        names.join(", "),
        changes.len()
    ))
}

/// What importing the file would change.
fn imported_changes(before: Baselines, file: Baselines) -> Vec<Difference> {
    let mut after = before.clone();
    for (name, baseline) in file {
        after.entry(name).or_default().import(baseline);
    }
    diff(&before, &after)
}

fn describe(changes: &[Difference]) -> String {
    match changes {
        [] => "No changes.".to_owned(),
        _ => changes.iter().map(|change| format!("{change}\n")).collect(),
    }
}

fn merge(files: &[PathBuf]) -> Result<Baselines> {
    let mut merged = Baselines::new();
    for file in files {
        for (name, baseline) in read(file)? {
            match merged.get_mut(&name) {
                Some(earlier) => earlier.merge(baseline),
                None => _ = merged.insert(name, baseline),
            }
        }
    }
    Ok(merged)
}

impl OutArgs {
    fn write(&self, baselines: &Baselines) -> Result<()> {
        let text = export(baselines);
        self.out.as_ref().map_or_else(|| print(&text), |path| write_file(path, &text))
    }
}
