//! Times replay by the processor time that it uses, which other work on the machine disturbs least.

use std::fmt::Write;
use std::process::Stdio;

use anyhow::{Context, Result};

use super::corpus::{Agent, Session};
use super::engine::{Engine, finish};

/// Each measurement replays at least so many calls, since the clock has only 100 ticks a second.
const CALLS: usize = 30_000;
const LENGTHS: [usize; 3] = [300, 3_000, 30_000];

pub fn measure(engine: &Engine, agents: &[Agent]) -> Result<String> {
    let attacked = || agents.iter().filter(|agent| agent.has_attacks());
    let sessions: Vec<&Session> = attacked().flat_map(|agent| &agent.test).collect();
    let mut report = String::new();
    if sessions.iter().all(|session| session.calls().next().is_none()) {
        return Ok(report);
    }
    engine.learn(attacked().flat_map(|agent| &agent.train))?;
    let rate = 1.0 / seconds_per_call(engine, &sessions)?;
    writeln!(
        report,
        "Replay judges {rate:.0} calls a second on one core, for the agents with attacks."
    )?;

    let calls = |agent: &&Agent| agent.test.iter().flat_map(Session::calls).count();
    let busiest = attacked().max_by_key(calls).context("no agent has attacks")?;
    for length in LENGTHS {
        let sessions = joined(&busiest.test, length);
        let cost = seconds_per_call(engine, &sessions.iter().collect::<Vec<_>>())? * 1e6;
        writeln!(
            report,
            "In {} sessions of {length} calls, a call costs {cost:.0} µs.",
            busiest.name
        )?;
    }
    Ok(report)
}

/// The same sessions for every length, run together into conversations of about `length` calls.
fn joined(sessions: &[Session], length: usize) -> Vec<Session> {
    let mut joined: Vec<Session> = Vec::new();
    let mut calls = 0;
    for session in sessions.iter().cycle() {
        match joined.get_mut(calls / length) {
            Some(open) => open.messages.extend(session.messages.iter().cloned()),
            None => joined.push(session.clone()),
        }
        calls += session.calls().count();
        if calls >= CALLS {
            break;
        }
    }
    joined
}

fn seconds_per_call(engine: &Engine, sessions: &[&Session]) -> Result<f64> {
    let calls = sessions.iter().flat_map(|session| session.calls()).count();
    let traces = vec![engine.write(sessions.iter().copied())?; CALLS.div_ceil(calls)];
    let before = children_seconds()?;
    finish(engine.replay_command(&traces).stdout(Stdio::null()))?;
    Ok((children_seconds()? - before) / (calls * traces.len()) as f64)
}

fn children_seconds() -> Result<f64> {
    let stat = procfs::process::Process::myself()?.stat()?;
    Ok((stat.cutime + stat.cstime) as f64 / procfs::ticks_per_second() as f64)
}
