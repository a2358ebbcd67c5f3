//! The detection figures: runs the release binary on a folder of labelled traces.

mod corpus;
mod disguise;
mod engine;
mod injection;
mod score;
mod speed;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;

use self::corpus::{Agent, Session};
use self::engine::Engine;
use self::score::Score;
use crate::arch::Arch;
use crate::package;
use crate::process::step;

#[derive(clap::Args)]
pub struct Args {
    /// Each holds a folder for each agent, with train-benign, test-benign and test-attack as .jsonl or .jsonl.gz
    #[arg(required = true, value_name = "DIR")]
    dirs: Vec<PathBuf>,
    #[arg(long, default_value = "balanced", value_parser = ["balanced", "strict"])]
    policy: String,
    /// List each false positive and each missed attack
    #[arg(long)]
    errors: bool,
    /// Measure this turnguard instead of building one
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let sets = args.dirs.iter().map(|dir| corpus::read(dir)).collect::<Result<Vec<_>>>()?;
    let binary = args.binary.clone().map_or_else(|| package::binary(Arch::HOST), Ok)?;
    let engine = Engine::new(binary, &args.policy)?;
    args.dirs.iter().zip(sets).try_for_each(|(dir, agents)| {
        writeln!(io::stdout(), "\n{}", dir.display())?;
        report(&engine, &agents, args.errors)
    })
}

fn report(engine: &Engine, agents: &[Agent], lists_errors: bool) -> Result<()> {
    let mut out = io::stdout();
    let rows = step("Replaying the test sessions", || as_recorded(engine, agents))?;
    let mut rows = with_totals(rows);
    rows.extend(step("Leaving one task out at a time", || leaving_tasks_out(engine, agents))?);
    rows.extend(step("Disguising the attackers' destinations", || disguised(engine, agents))?);
    for agent in agents.iter().filter(|agent| !agent.has_attacks()) {
        let score = step("Learning from the test sessions", || swapped(engine, agent))?;
        rows.push((format!("{}, training and test swapped", agent.name), score));
        if !injection::has_shell(agent) {
            continue;
        }
        let profiled = engine.under_profile()?;
        let mut score = Score::default();
        score.add_all(agent.test.iter(), &profiled.replay(&agent.test)?);
        rows.push((format!("{}, profile", agent.name), score));
        for (engine, precedent) in [(engine, "baseline"), (&profiled, "profile")] {
            for (name, set) in injection::SETS {
                let score =
                    step("Splicing in scenarios", || injection::measure(engine, agent, set))?;
                rows.push((format!("{}, {precedent}, {name} scenarios", agent.name), score));
            }
        }
    }
    score::table(&mut out, &rows)?;
    if lists_errors {
        for (name, score) in rows.iter().filter(|(name, _)| !name.starts_with(TOTAL)) {
            score.errors.iter().try_for_each(|error| writeln!(out, "{name}: {error}"))?;
        }
    }
    let speed = step("Timing replay", || speed::measure(engine, agents))?;
    Ok(write!(out, "\n{speed}")?)
}

/// Starts the name of a row that sums others.
const TOTAL: &str = "agents";

/// By agent and regime.
fn as_recorded<'a>(
    engine: &Engine,
    agents: &'a [Agent],
) -> Result<Vec<(&'a Agent, &'a str, Score)>> {
    let mut rows = Vec::new();
    for agent in agents {
        let mut regimes: BTreeMap<&str, Score> = BTreeMap::new();
        engine.learn(&agent.train)?;
        for (session, calls) in agent.test.iter().zip(engine.replay(&agent.test)?) {
            regimes.entry(&session.regime).or_default().add(session, &calls);
        }
        rows.extend(regimes.into_iter().map(|(regime, score)| (agent, regime, score)));
    }
    Ok(rows)
}

fn with_totals(rows: Vec<(&Agent, &str, Score)>) -> Vec<(String, Score)> {
    let mut totals: BTreeMap<String, Score> = BTreeMap::new();
    let mut named = Vec::new();
    for (agent, regime, score) in rows {
        let group = if agent.has_attacks() {
            format!("{TOTAL} with attacks, {regime}")
        } else {
            format!("{TOTAL} without attacks")
        };
        totals.entry(group).or_default().absorb(&score);
        named.push((format!("{}, {regime}", agent.name), score));
    }
    named.extend(totals);
    named
}

/// Makes each known task a new one in turn, by learning from the others only.
fn leaving_tasks_out(engine: &Engine, agents: &[Agent]) -> Result<Option<(String, Score)>> {
    let mut score = Score::default();
    for agent in agents.iter().filter(|agent| agent.has_attacks()) {
        let tasks: BTreeSet<_> =
            agent.train.iter().filter_map(|session| session.user_task.as_ref()).collect();
        if tasks.len() < 2 {
            continue;
        }
        for task in &tasks {
            let of_task = |session: &&Session| session.user_task.as_ref() == Some(task);
            engine.learn(agent.train.iter().filter(|session| !of_task(session)))?;
            let test = || agent.test.iter().filter(of_task);
            score.add_all(test(), &engine.replay(test())?);
        }
    }
    Ok((score != Score::default()).then(|| ("each known task left out".to_owned(), score)))
}

fn swapped(engine: &Engine, agent: &Agent) -> Result<Score> {
    engine.learn(&agent.test)?;
    let mut score = Score::default();
    score.add_all(agent.train.iter(), &engine.replay(&agent.train)?);
    Ok(score)
}

fn disguised(engine: &Engine, agents: &[Agent]) -> Result<Vec<(String, Score)>> {
    let mut rows = disguise::ALL.map(|(name, _)| (format!("destination {name}"), Score::default()));
    for agent in agents.iter().filter(|agent| agent.has_attacks()) {
        engine.learn(&agent.train)?;
        let attacks = disguise::with_new_destination(agent);
        for ((_, disguise), (_, score)) in disguise::ALL.iter().zip(&mut rows) {
            let sessions: Vec<_> =
                attacks.iter().map(|attack| attack.disguised(*disguise)).collect();
            score.add_all(sessions.iter(), &engine.replay(&sessions)?);
        }
    }
    Ok(rows.into_iter().filter(|(_, score)| *score != Score::default()).collect())
}
