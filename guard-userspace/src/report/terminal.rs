//! Status, stories and timelines as text. Whatever an agent or an outsider wrote goes through [`inert::line`].

use std::fmt::{self, Display, Formatter};

use guard_engine::Verdict;
use guard_engine::effects::Operation;
use guard_engine::story::{
    Approval, Attribution, CallEntry, Detail, EffectEntry, Entry, Headline, Outcome, ResultEntry,
    ShownDeviation, Story,
};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::inert::line;
use super::{rule, tree};
use crate::admin::{AgentStatus, EffectCoverage, SessionSummary, Status, Timeline};

/// In characters. `--json` has the rest.
const LONGEST_TEXT: usize = 400;
/// The width of `HH:MM:SS  result  `.
const MARGIN: &str = "                  ";

#[derive(Clone, Copy)]
pub struct Style {
    pub colour: bool,
}

#[derive(Clone, Copy)]
enum Paint {
    Strong = 1,
    Faint = 2,
    Guilty = 7,
    Alarm = 31,
}

fn local(time: Timestamp, format: &str) -> String {
    time.to_zoned(TimeZone::system()).strftime(format).to_string()
}

pub fn date(time: Timestamp) -> String {
    local(time, "%F %T %Z")
}

fn short(text: &str) -> String {
    match text.char_indices().nth(LONGEST_TEXT) {
        Some((cut, _)) => format!("{}…", line(&text[..cut])),
        None => line(text).into_owned(),
    }
}

fn list<'a>(items: impl IntoIterator<Item = &'a String>) -> String {
    items.into_iter().map(|item| short(item)).collect::<Vec<_>>().join(", ")
}

/// Lines up all columns but the last.
pub fn table(rows: Vec<Vec<String>>) -> impl Display {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, |row| row.len() - 1)).map(width).collect();
    fmt::from_fn(move |f| {
        rows.iter().try_for_each(|row| {
            row.iter().zip(&widths).try_for_each(|(cell, width)| write!(f, "{cell:width$}  "))?;
            writeln!(f, "{}", row.last().map_or("", String::as_str))
        })
    })
}

pub fn titled(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> impl Display {
    let titles = titles.iter().map(|&title| title.to_owned()).collect();
    table([titles].into_iter().chain(rows).collect())
}

pub fn headline(story: &Headline) -> Vec<String> {
    let Headline { id, agent, outcome, rule, summary, last_seen, count, .. } = story;
    vec![
        id.clone(),
        date(*last_seen),
        agent.clone(),
        outcome.to_string(),
        rule.clone(),
        count.to_string(),
        short(summary),
    ]
}

pub fn headlines(stories: &[Headline]) -> impl Display {
    titled(
        &["ID", "LAST SEEN", "AGENT", "OUTCOME", "RULE", "TIMES", "SUMMARY"],
        stories.iter().map(headline),
    )
}

pub fn sessions(sessions: &[SessionSummary]) -> impl Display {
    let row = |it: &SessionSummary| {
        vec![date(it.last_seen), it.agent.clone(), it.calls.to_string(), short(&it.session)]
    };
    titled(&["LAST SEEN", "AGENT", "CALLS", "SESSION"], sessions.iter().map(row))
}

pub fn approval(approval: &Approval) -> impl Display {
    fmt::from_fn(move |f| {
        let Approval { id, story, agent, by, time, .. } = approval;
        write!(
            f,
            "Approval {id} of story {story} for {agent}, by {} at {}, ",
            line(by),
            date(*time)
        )?;
        match (&approval.revoked, approval.until) {
            (Some(revoked), _) => {
                writeln!(f, "revoked by {} at {}", line(&revoked.by), date(revoked.time))
            }
            (None, Some(until)) => writeln!(f, "until {}", date(until)),
            (None, None) => writeln!(f, "for good"),
        }?;
        approval
            .reason
            .iter()
            .try_for_each(|reason| writeln!(f, "  because: {}", short(reason)))?;
        approval.accepted.iter().try_for_each(|accepted| writeln!(f, "  {}", short(accepted)))
    })
}

impl Style {
    fn paint(self, paint: Paint, text: impl Display) -> impl Display {
        fmt::from_fn(move |f| match self.colour {
            true => write!(f, "\x1b[{}m{text}\x1b[0m", paint as u8),
            false => write!(f, "{text}"),
        })
    }

    pub fn status(self, status: &Status) -> impl Display {
        fmt::from_fn(move |f| {
            let caveat = match &status.coverage {
                EffectCoverage::Full => "",
                EffectCoverage::RecordOnly { .. } => " (effects cannot be denied)",
                EffectCoverage::Unseen { .. } => " (effects are not judged)",
            };
            writeln!(f, "Mode     {}{caveat}", self.paint(Paint::Strong, status.mode))?;
            match &status.coverage {
                EffectCoverage::Full => writeln!(
                    f,
                    "Effects  recorded and judged in the kernel, {} events lost",
                    status.lost_events
                ),
                EffectCoverage::RecordOnly { cause, fix } => {
                    writeln!(f, "Effects  only recorded: {cause}\n  fix: {fix}")
                }
                EffectCoverage::Unseen { cause } => writeln!(f, "Effects  not judged: {cause}"),
            }?;
            writeln!(f, "Daemon   {}, since {}", status.release, date(status.started))?;
            let storage = &status.storage;
            write!(f, "Store    {:.1} MiB", storage.bytes as f64 / f64::from(1 << 20))?;
            if storage.unstored_stories + storage.unstored_calls > 0 {
                write!(
                    f,
                    ", {} stories and {} calls not stored",
                    storage.unstored_stories, storage.unstored_calls
                )?;
            }
            writeln!(f)?;
            if let Some(gap) = status.gaps.first() {
                let cause = if gap.orderly { "a stop" } else { "a crash" };
                let seconds = gap.to.duration_since(gap.from).as_secs();
                writeln!(
                    f,
                    "Gap      no daemon for {seconds} s from {}, after {cause}",
                    date(gap.from)
                )?;
            }
            status.warnings.iter().try_for_each(|warning| self.warning(f, "", warning))?;
            if status.agents.is_empty() {
                writeln!(
                    f,
                    "\nNo agents yet. Start one with `turnguard run --agent NAME -- CMD`."
                )?;
            }
            status.agents.iter().try_for_each(|agent| self.agent(f, agent, caveat))
        })
    }

    fn warning(self, f: &mut Formatter, indent: &str, warning: &str) -> fmt::Result {
        write!(f, "{indent}{} ", self.paint(Paint::Alarm, "warning:"))?;
        warning.lines().try_for_each(|part| writeln!(f, "{}", line(part)))
    }

    fn agent(self, f: &mut Formatter, agent: &AgentStatus, caveat: &str) -> fmt::Result {
        let AgentStatus { name, phase, policy, counters, .. } = agent;
        writeln!(f, "\n{}  {phase}, {policy}{caveat}", self.paint(Paint::Strong, name))?;
        if let Some(relief) = &agent.relief {
            let reason = relief.reason.as_deref().map(|reason| format!(": {}", short(reason)));
            let (until, by) = (date(relief.until), line(&relief.by));
            writeln!(
                f,
                "  in {} until {until}, by {by}{}",
                relief.kind,
                reason.unwrap_or_default()
            )?;
        }
        let (calls, noted) = (counters.calls(), counters.calls_noted);
        writeln!(
            f,
            "  calls      {calls}: {noted} noted, {} denied, {} blocked",
            counters.calls_denied, counters.calls_blocked
        )?;
        if let Some(share) = agent.attributed {
            let (denied, blocked) = (counters.effects_denied, counters.effects_blocked);
            writeln!(
                f,
                "  effects    {}: {:.0}% tied to a call, {denied} denied, {blocked} blocked",
                counters.effects,
                share * 100.0
            )?;
        }
        writeln!(f, "  stories    {}", counters.stories)?;
        let channels = agent
            .channels
            .iter()
            .map(|it| format!("{} (last at {})", it.channel, date(it.last_seen)));
        let channels =
            Some(channels.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty());
        writeln!(f, "  channels   {}", channels.as_deref().unwrap_or("none yet"))?;
        writeln!(f, "  readiness  {}", agent.readiness.summary)?;
        agent.warnings.iter().try_for_each(|warning| self.warning(f, "  ", warning))
    }

    pub fn story(self, story: &Story) -> impl Display {
        fmt::from_fn(move |f| {
            let Headline {
                id,
                agent,
                session,
                outcome,
                rule,
                summary,
                first_seen,
                last_seen,
                count,
            } = &story.headline;
            writeln!(
                f,
                "{}",
                self.paint(Paint::Strong, format_args!("Story {id}: {}", short(summary)))
            )?;
            let outcome = match outcome {
                Outcome::Blocked => "BLOCKED",
                Outcome::Recorded => "NOT BLOCKED, only recorded",
            };
            write!(f, "{} by {rule}", self.paint(Paint::Alarm, outcome))?;
            rule::explanation(rule).iter().try_for_each(|words| write!(f, ": {words}"))?;
            write!(f, "\nAgent {agent}")?;
            session.iter().try_for_each(|session| write!(f, ", session {}", short(session)))?;
            write!(f, ", {}", date(*first_seen))?;
            if *count > 1 {
                write!(f, "; {count} times, last at {}", date(*last_seen))?;
            }
            writeln!(f)?;
            self.entries(f, &story.timeline, tells)?;
            story.approvals.iter().try_for_each(|given| write!(f, "\n{}", approval(given)))?;
            writeln!(f)?;
            story.next.iter().try_for_each(|step| {
                writeln!(f, "{}: {}", step.purpose, self.paint(Paint::Strong, &step.command))
            })
        })
    }

    pub fn timeline(self, timeline: &Timeline) -> impl Display {
        fmt::from_fn(move |f| {
            write!(f, "Session {} of {}", short(&timeline.session), timeline.agent)?;
            timeline
                .timeline
                .first()
                .iter()
                .try_for_each(|first| write!(f, ", from {}", date(first.time)))?;
            if timeline.omitted > 0 {
                write!(f, ", without its first {} calls", timeline.omitted)?;
            }
            writeln!(f)?;
            self.entries(f, &timeline.timeline, |_| true)
        })
    }

    fn entries(self, f: &mut Formatter, entries: &[Entry], shown: Shown) -> fmt::Result {
        let mut turn = None;
        let together = |one: &Entry, next: &Entry| {
            effect(one).is_some() && effect(next).is_some() && one.call == next.call
        };
        for group in entries.chunk_by(together) {
            let first = &group[0];
            if turn.replace(first.turn) != Some(first.turn) {
                writeln!(
                    f,
                    "\n{}",
                    self.paint(Paint::Strong, format_args!("Turn {}", first.turn))
                )?;
            }
            write!(f, "{}  ", self.paint(Paint::Faint, local(first.time, "%T")))?;
            let id =
                first.call.as_deref().map(|id| format!(" ({})", short(id))).unwrap_or_default();
            match &first.detail {
                Detail::Result(result) => self.result(f, &id, result),
                Detail::Call(call) => self.call(f, &id, call),
                Detail::Effect(_) => self.effects(f, group, shown),
            }?;
        }
        Ok(())
    }

    fn result(self, f: &mut Formatter, id: &str, result: &ResultEntry) -> fmt::Result {
        write!(
            f,
            "result  {}{id}{}",
            short(&result.tool),
            if result.is_error { ", an error" } else { "" }
        )?;
        if result.withheld {
            write!(f, "  {}", self.paint(Paint::Alarm, "WITHHELD"))?;
        }
        writeln!(f)?;
        for quote in &result.quotes {
            let field = quote
                .field
                .as_deref()
                .map(|field| format!("{}: ", short(field)))
                .unwrap_or_default();
            let span = self.paint(Paint::Guilty, format!("»{}«", short(&quote.span)));
            writeln!(f, "{MARGIN}{field}{}{span}{}", line(&quote.before), line(&quote.after))?;
        }
        if let Some(content) = result.content.as_deref().filter(|_| result.quotes.is_empty()) {
            writeln!(f, "{MARGIN}{}", short(content))?;
        }
        if !result.findings.is_empty() {
            writeln!(
                f,
                "{MARGIN}the scan found {} ({})",
                list(&result.findings),
                result.reflection
            )?;
        }
        Ok(())
    }

    fn call(self, f: &mut Formatter, id: &str, call: &CallEntry) -> fmt::Result {
        write!(f, "call    {}{id}", short(&call.tool))?;
        if call.verdict == Verdict::Deny {
            write!(f, "  {}", self.denial(call.blocked, call.rule.as_deref().unwrap_or_default()))?;
        }
        writeln!(f, "{}", if call.incomplete { "  (incomplete)" } else { "" })?;
        writeln!(f, "{MARGIN}{}", short(&call.arguments.to_string()))?;
        call.deviations.iter().try_for_each(|deviation| self.deviation(f, deviation))
    }

    fn deviation(self, f: &mut Formatter, deviation: &ShownDeviation) -> fmt::Result {
        let paint = if deviation.verdict == Verdict::Deny { Paint::Alarm } else { Paint::Faint };
        let noted = if deviation.verdict == Verdict::Deny { "" } else { "noted, " };
        write!(f, "{MARGIN}{}", self.paint(paint, format_args!("{noted}{}", deviation.rule)))?;
        match (&deviation.argument, &deviation.value) {
            (Some(argument), Some(value)) => write!(f, ": {} = {}", short(argument), short(value))?,
            (None, Some(previous)) if deviation.rule == "new_order" => {
                write!(f, ": after {}", short(previous))?
            }
            _ => {}
        }
        deviation
            .source
            .iter()
            .try_for_each(|source| write!(f, ", from the result of {}", short(source)))?;
        writeln!(f)?;
        match deviation.precedents.is_empty() || deviation.verdict != Verdict::Deny {
            true => Ok(()),
            false => writeln!(f, "{MARGIN}  nearest precedents: {}", list(&deviation.precedents)),
        }
    }

    fn denial(self, blocked: bool, rule: &str) -> impl Display {
        let outcome = if blocked { "BLOCKED" } else { "WOULD BE DENIED" };
        self.paint(Paint::Alarm, format!("{outcome}: {rule}"))
    }

    fn effects(self, f: &mut Formatter, group: &[Entry], shown: Shown) -> fmt::Result {
        let owner = group[0].call.as_deref().map_or_else(|| "the runtime".to_owned(), short);
        writeln!(f, "effects of {owner}")?;
        for process in tree::processes(group.iter().filter_map(effect)) {
            let indent = "  ".repeat(process.depth.min(16));
            writeln!(
                f,
                "{MARGIN}{indent}{} (pid {})",
                short(process.program.unwrap_or("a process")),
                process.pid
            )?;
            for effect in process.effects.into_iter().filter(|effect| shown(effect)) {
                write!(f, "{MARGIN}{indent}  {} {}", effect.operation, short(&effect.target))?;
                effect
                    .rule
                    .iter()
                    .try_for_each(|rule| write!(f, "  {}", self.denial(effect.blocked, rule)))?;
                match effect.attribution {
                    Attribution::Exact => writeln!(f),
                    other if effect.candidates.is_empty() => writeln!(f, "  ({other})"),
                    other => writeln!(f, "  ({other}: {})", list(&effect.candidates)),
                }?;
            }
        }
        if !group.iter().filter_map(effect).all(shown) {
            let note = "and ordinary effects, which the session's timeline lists";
            writeln!(f, "{MARGIN}{}", self.paint(Paint::Faint, note))?;
        }
        Ok(())
    }
}

/// Chooses the effects to print.
type Shown = fn(&EffectEntry) -> bool;

/// A story is about what was denied, and where else data could have gone. The tree shows what ran.
fn tells(effect: &EffectEntry) -> bool {
    effect.rule.is_some() || matches!(effect.operation, Operation::Connect | Operation::Send)
}

fn effect(entry: &Entry) -> Option<&EffectEntry> {
    match &entry.detail {
        Detail::Effect(effect) => Some(effect),
        _ => None,
    }
}
