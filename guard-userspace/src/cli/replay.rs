//! `turnguard replay`: what enforce would have done to recorded sessions.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use guard_engine::baseline::{self, Baseline, Baselines};
use guard_engine::judgement::{CallRule, Deviation, Policy};
use guard_engine::observation::Observation;
use guard_engine::profile::Profile;
use guard_engine::reflection::Gates;
use guard_engine::replay::{Recording, Replayed, Replayer};
use guard_engine::{Verdict, history, policy, reflection};
use indicatif::ProgressBar;
use jiff::Timestamp;
use serde::Serialize;

use super::{console, inspect, traces, workers};
use crate::admin::{Request, SessionSummary, ask};

#[derive(clap::Args)]
pub struct ReplayArgs {
    /// Files or folders: transcripts of Claude Code or Codex, messages, or OTLP JSON
    #[arg(required_unless_present = "history", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Judge every session as this agent's, whichever it names
    #[arg(long, value_name = "NAME", conflicts_with = "history", value_parser = traces::agent_name)]
    agent: Option<String>,
    /// Judge the calls that this host has stored instead, for the baseline's agents
    #[arg(long, conflicts_with = "files")]
    history: bool,
    /// Only the stored sessions that were active since then: 7d, 2026-01-31
    #[arg(long, value_name = "TIME", requires = "history", value_parser = console::moment)]
    since: Option<Timestamp>,
    /// A file from `turnguard learn` or `turnguard baseline export`
    #[arg(long, required_unless_present = "profile")]
    baseline: Option<PathBuf>,
    /// Judge under this profile. A baseline adds to it
    #[arg(long, value_name = "NAME", conflicts_with = "history", ignore_case = true)]
    #[arg(value_parser = super::profile::parser())]
    profile: Option<Profile>,
    /// balanced asks where a new value came from; strict denies any new tool, argument value or order
    #[arg(long, default_value = "balanced", ignore_case = true)]
    #[arg(value_parser = console::one_of::<Policy>(&["balanced", "strict"]))]
    policy: Policy,
    /// Apply the [reflection] table of this configuration file to the traces' results
    #[arg(long, value_name = "FILE", conflicts_with = "history")]
    config: Option<PathBuf>,
    /// Print one JSON object a session, with every call
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct SessionLine<'a> {
    session: &'a str,
    agent: &'a str,
    calls: Vec<CallLine<'a>>,
}

#[derive(Serialize)]
struct CallLine<'a> {
    id: &'a str,
    tool: &'a str,
    verdict: Verdict,
    rule: Option<CallRule>,
    source: Option<&'a str>,
    reflection: Option<reflection::GateVerdict>,
    withheld: bool,
    turn: u32,
    deviations: &'a [Deviation],
}

impl<'a> From<&'a Replayed> for CallLine<'a> {
    fn from(call: &'a Replayed) -> Self {
        Self {
            id: &call.id,
            tool: &call.tool,
            verdict: call.judgement.verdict,
            rule: call.judgement.rule(),
            source: call.judgement.source().map(|source| &*source.result),
            reflection: call.reflection,
            withheld: call.withheld,
            turn: call.judgement.turn,
            deviations: &call.judgement.deviations,
        }
    }
}

#[derive(Default)]
struct Totals {
    calls: usize,
    denied: usize,
    sessions: usize,
    stopped: usize,
}

impl Totals {
    fn add(&mut self, session: &JudgedSession) {
        self.calls += session.calls;
        self.denied += session.denied;
        self.sessions += 1;
        self.stopped += usize::from(session.denied > 0);
    }
}

struct SessionToJudge<'a> {
    recording: Recording,
    baseline: &'a Baseline,
    /// Its file and line.
    place: String,
    bar: ProgressBar,
}

struct JudgedSession {
    calls: usize,
    denied: usize,
    /// What to print for it.
    text: Vec<u8>,
}

impl JudgedSession {
    fn of(args: &ReplayArgs, session: &str, agent: &str, calls: &[Replayed]) -> Result<Self> {
        let denied = calls.iter().filter(|call| call.judgement.verdict == Verdict::Deny).count();
        let line =
            SessionLine { session, agent, calls: calls.iter().map(CallLine::from).collect() };
        let mut text = Vec::new();
        if args.json {
            serde_json::to_writer(&mut text, &line)?;
            text.push(b'\n');
        } else {
            describe(&line, &mut text)?;
        }
        Ok(Self { calls: calls.len(), denied, text })
    }
}

pub fn run(args: &ReplayArgs) -> Result<()> {
    let baselines = args.baseline.as_deref().map(read_baselines).transpose()?.unwrap_or_default();
    let Totals { calls, denied, sessions, stopped } = if args.history {
        replay_history(args, &baselines)
    } else {
        replay_traces(args, &baselines)
    }?;
    let summary = format!("Denied {denied} of {calls} calls, in {stopped} of {sessions} sessions.");
    if args.json {
        eprintln!("{summary}");
    } else {
        writeln!(io::stdout(), "{summary}")?;
    }
    Ok(())
}

fn replay_traces(args: &ReplayArgs, baselines: &Baselines) -> Result<Totals> {
    let settings = args.config.as_deref().map(inspect::settings).transpose()?.unwrap_or_default();
    let (gates, now, mut totals) =
        (Arc::new(Gates::new(&settings)?), Timestamp::now(), Totals::default());
    let empty = Baseline::default();
    let read = |hand_out: &mut dyn FnMut(_) -> Result<()>| {
        let sessions = traces::each_session(
            &args.files,
            args.agent.as_deref(),
            |session, place, bar| {
                let mut recording = session.recording;
                if let Some(only) = baselines.keys().next().filter(|_| baselines.len() == 1)
                    && !session.names_agent
                {
                    recording.agent.clone_from(only);
                }
                let baseline = baselines.get(&recording.agent).or(args.profile.map(|_| &empty));
                let baseline = baseline.with_context(|| {
                format!(
                    "{} has no agent {:?}\n  fix: learn that agent too, or give --agent one of {:?}",
                    args.baseline.clone().unwrap_or_default().display(),
                    recording.agent,
                    baselines.keys()
                )
            })?;
                hand_out(SessionToJudge {
                    recording,
                    baseline,
                    place: place.into(),
                    bar: bar.clone(),
                })
            },
        );
        sessions.map(drop)
    };
    let judge = |replayers: &mut HashMap<String, Replayer>, session: SessionToJudge| {
        let SessionToJudge { recording: Recording { id, agent, events }, baseline, place, bar } =
            session;
        let rules = (Some(args.policy), args.profile);
        let new = || Replayer::with_profile(baseline.clone(), rules, Arc::clone(&gates), now);
        let calls =
            replayers.entry(agent.clone()).or_insert_with(new).play(events).context(place)?;
        anyhow::Ok((JudgedSession::of(args, &id, &agent, &calls)?, bar))
    };
    workers::in_order(read, judge, |outcome| {
        let (judged, bar) = outcome?;
        totals.add(&judged);
        if !judged.text.is_empty() {
            bar.suspend(|| io::stdout().write_all(&judged.text))?;
        }
        Ok(())
    })?;
    Ok(totals)
}

/// The store keeps where each value came from, and no result's text, so the reflection gates do not run again.
fn replay_history(args: &ReplayArgs, baselines: &Baselines) -> Result<Totals> {
    let mut totals = Totals::default();
    for (agent, baseline) in baselines {
        let mut sessions: Vec<SessionSummary> =
            ask(Request::Sessions { agent: Some(agent.clone()), limit: u32::MAX })?;
        sessions.retain(|it| it.calls > 0 && args.since.is_none_or(|since| it.last_seen >= since));
        for SessionSummary { agent, session, .. } in sessions.into_iter().rev() {
            let request = Request::Observations { agent: agent.clone(), session: session.clone() };
            let stored: Vec<(String, Observation)> = ask(request)?;
            let replayed = stored.into_iter().map(|(id, mut call)| {
                history::recognise(&mut call, baseline);
                let judgement = policy::judge(&call, baseline, args.policy);
                Replayed { id, tool: call.tool, judgement, reflection: None, withheld: false }
            });
            let judged = JudgedSession::of(args, &session, &agent, &Vec::from_iter(replayed))?;
            totals.add(&judged);
            io::stdout().write_all(&judged.text)?;
        }
    }
    Ok(totals)
}

pub(super) fn read_baselines(path: &Path) -> Result<Baselines> {
    baseline::parse(&baseline_text(path)?).with_context(|| path.display().to_string())
}

pub(super) fn baseline_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).map_err(|error| {
        anyhow!(
            "cannot read {}: {error}\n  fix: give a file from `turnguard learn` or `turnguard baseline export`",
            path.display()
        )
    })
}

fn describe(session: &SessionLine, out: &mut impl Write) -> io::Result<()> {
    for call in &session.calls {
        let place = || format!("{} {}", session.session.escape_debug(), call.id.escape_debug());
        if call.verdict == Verdict::Deny {
            writeln!(out, "{}: deny", place())?;
            describe_denials(call.deviations, out)?;
        }
        if let Some(verdict) = call.reflection
            && call.withheld
        {
            writeln!(out, "{}: result withheld, {}", place(), verdict.as_str())?;
        }
    }
    Ok(())
}

pub(super) fn describe_denials(deviations: &[Deviation], out: &mut impl Write) -> io::Result<()> {
    for deviation in deviations.iter().filter(|deviation| deviation.verdict == Verdict::Deny) {
        writeln!(out, "  {deviation}")?;
        if let Some(source) = deviation.origin.source().filter(|source| !source.quote.is_empty()) {
            writeln!(out, "    {:?}", source.quote)?;
        }
    }
    Ok(())
}
