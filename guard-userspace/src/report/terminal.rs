//! Status, stories and timelines as text. Whatever an agent or an outsider wrote goes through [`inert::line`].

use std::fmt::{self, Display, Formatter};

use guard_engine::Verdict;
use guard_engine::effects::Operation;
use guard_engine::severity::Severity;
use guard_engine::story::{
    Approval, Attribution, CallEntry, Detail, EffectEntry, Entry, Headline, Outcome, ResultEntry,
    ShownDeviation, Story, StoryState,
};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::inert::line;
use super::rule;
use super::tree::{self, effect};
use crate::admin::{AgentStatus, ChannelUse, EffectCoverage, SessionSummary, Status, Timeline};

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
    Inverse = 7,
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

fn list(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    items.into_iter().map(|item| short(item.as_ref())).collect::<Vec<_>>().join(", ")
}

/// `label` and the text, or nothing.
fn optional(label: &str, text: Option<impl AsRef<str>>) -> String {
    text.map(|text| format!("{label}{}", short(text.as_ref()))).unwrap_or_default()
}

/// Lines up all columns but the last.
pub fn table(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> impl Display {
    let head = titles.iter().map(|&title| title.to_owned()).collect();
    let rows: Vec<Vec<String>> = [head].into_iter().chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..titles.len() - 1).map(width).collect();
    fmt::from_fn(move |f| {
        rows.iter().try_for_each(|row| {
            row.iter().zip(&widths).try_for_each(|(cell, width)| write!(f, "{cell:width$}  "))?;
            writeln!(f, "{}", row.last().map_or("", String::as_str))
        })
    })
}

pub fn headline(story: &Headline) -> Vec<String> {
    let Headline { id, agent, outcome, rule, summary, last_seen, count, state, .. } = story;
    let summary = short(summary)
        + &if *state == StoryState::Open { String::new() } else { format!("  [{state}]") };
    let columns: [&dyn Display; _] = [id, &date(*last_seen), agent, outcome, rule, count, &summary];
    columns.map(ToString::to_string).into()
}

pub fn headlines(stories: &[Headline]) -> impl Display {
    let titles = &["ID", "LAST SEEN", "AGENT", "OUTCOME", "RULE", "TIMES", "SUMMARY"];
    table(titles, stories.iter().map(headline))
}

pub fn open_stories(stories: &[Headline]) -> impl Display {
    let row = |it: &Headline| {
        vec![
            it.id.to_string(),
            it.severity.to_string(),
            it.agent.clone(),
            it.rule.clone(),
            short(&it.summary),
        ]
    };
    table(&["ID", "SEVERITY", "AGENT", "RULE", "SUMMARY"], stories.iter().map(row))
}

fn grants(f: &mut Formatter, story: &Story) -> fmt::Result {
    if !story.grants.is_empty() {
        writeln!(f, "The narrowest that would lift its fixed rule, in the configuration:")?;
    }
    story.grants.iter().try_for_each(|grant| writeln!(f, "{grant}"))
}

pub fn sessions(sessions: &[SessionSummary]) -> impl Display {
    let row = |it: &SessionSummary| {
        vec![date(it.last_seen), it.agent.clone(), it.calls.to_string(), short(&it.session)]
    };
    table(&["LAST SEEN", "AGENT", "CALLS", "SESSION"], sessions.iter().map(row))
}

pub fn approval(approval: &Approval) -> impl Display {
    fmt::from_fn(move |f| {
        let Approval { id, story, agent, by, time, .. } = approval;
        let (by, time) = (line(by), date(*time));
        write!(f, "Approval {id} of story {story} for {agent}, by {by} at {time}, ")?;
        match (&approval.revoked, approval.until) {
            (Some(revoked), _) => {
                writeln!(f, "revoked by {} at {}", line(&revoked.by), date(revoked.time))
            }
            (None, Some(until)) => writeln!(f, "until {}", date(until)),
            (None, None) if approval.is_trial => writeln!(f, "for one repeat"),
            (None, None) => writeln!(f, "for good"),
        }?;
        if let Some(reason) = &approval.reason {
            writeln!(f, "  because: {}", short(reason))?;
        }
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
                EffectCoverage::WithoutLsm { .. } => " (some denials are best effort)",
                EffectCoverage::RecordOnly { .. } => " (effects cannot be denied)",
                EffectCoverage::Unseen { .. } => " (effects are not judged)",
            };
            writeln!(f, "Mode     {}{caveat}", self.paint(Paint::Strong, status.mode))?;
            match &status.coverage {
                EffectCoverage::Full => {
                    let lost = status.lost_events;
                    writeln!(f, "Effects  recorded and judged in the kernel, {lost} events lost")
                }
                EffectCoverage::WithoutLsm { holds, best_effort, fix } => {
                    let lost = status.lost_events;
                    writeln!(
                        f,
                        "Effects  recorded and judged without BPF LSM, {lost} events lost"
                    )?;
                    writeln!(f, "  holds, unless the agent is root: {}", holds.join("; "))?;
                    writeln!(f, "  best effort: {}\n  fix: {fix}", best_effort.join("; "))
                }
                EffectCoverage::RecordOnly { cause, fix } => {
                    writeln!(f, "Effects  only recorded: {cause}\n  fix: {fix}")
                }
                EffectCoverage::Unseen { cause } => writeln!(f, "Effects  not judged: {cause}"),
            }?;
            writeln!(f, "Daemon   {}, since {}", status.release, date(status.started))?;
            let storage = &status.storage;
            write!(f, "Store    {:.1} MiB", storage.bytes as f64 / f64::from(1 << 20))?;
            let (stories, calls) = (storage.unstored_stories, storage.unstored_calls);
            if stories + calls > 0 {
                write!(f, ", {stories} stories and {calls} calls not stored")?;
            }
            writeln!(f)?;
            if let Some(gap) = status.gaps.first() {
                let cause = if gap.orderly { "a stop" } else { "a crash" };
                let (seconds, from) = (gap.to.duration_since(gap.from).as_secs(), date(gap.from));
                writeln!(f, "Gap      no daemon for {seconds} s from {from}, after {cause}")?;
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
        let profile = agent.profile.map(|it| format!(", profile {it}")).unwrap_or_default();
        writeln!(f, "\n{}  {phase}, {policy}{profile}{caveat}", self.paint(Paint::Strong, name))?;
        if let Some(exemption) = &agent.exemption {
            let reason = optional(": ", exemption.reason.as_ref());
            let (until, by) = (date(exemption.until), line(&exemption.by));
            writeln!(f, "  in {} until {until}, by {by}{reason}", exemption.kind)?;
        }
        let (calls, noted) = (counters.calls(), counters.calls_noted);
        let (denied, blocked) = (counters.calls_denied, counters.calls_blocked);
        writeln!(f, "  calls      {calls}: {noted} noted, {denied} denied, {blocked} blocked")?;
        if let Some(share) = agent.attributed {
            let (denied, blocked) = (counters.effects_denied, counters.effects_blocked);
            write!(f, "  effects    {}: {:.0}% tied to a call, ", counters.effects, share * 100.0)?;
            writeln!(f, "{denied} denied, {blocked} blocked")?;
        }
        writeln!(f, "  stories    {}", counters.stories)?;
        let used = |it: &ChannelUse| format!("{} (last at {})", it.channel, date(it.last_seen));
        let channels = Vec::from_iter(agent.channels.iter().map(used)).join(", ");
        writeln!(f, "  channels   {}", if channels.is_empty() { "none yet" } else { &channels })?;
        writeln!(f, "  readiness  {}", agent.readiness.summary)?;
        agent.warnings.iter().try_for_each(|warning| self.warning(f, "  ", warning))
    }

    pub fn story(self, story: &Story) -> impl Display {
        fmt::from_fn(move |f| {
            let headline @ Headline { id, agent, rule, count, .. } = &story.headline;
            let title = format!("Story {id}: {}", short(&headline.summary));
            writeln!(f, "{}", self.paint(Paint::Strong, title))?;
            let outcome = match headline.outcome {
                Outcome::Blocked => "BLOCKED",
                Outcome::Recorded => "NOT BLOCKED, only recorded",
            };
            let why = optional(": ", rule::explanation(rule));
            writeln!(f, "{} by {rule}{why}", self.paint(Paint::Alarm, outcome))?;
            let session = optional(", session ", headline.session.as_ref());
            write!(f, "Agent {agent}{session}, {}", date(headline.first_seen))?;
            if *count > 1 {
                write!(f, "; {count} times, last at {}", date(headline.last_seen))?;
            }
            writeln!(f)?;
            write!(f, "Severity {}, {}", headline.severity, headline.state)?;
            if let (StoryState::Dismissed, Some(it)) = (headline.state, &headline.dismissed) {
                write!(
                    f,
                    " by {} at {}{}",
                    line(&it.by),
                    date(it.time),
                    optional(": ", it.reason.as_ref())
                )?;
            }
            writeln!(f, "{}", optional("; run by the user ", headline.user.as_ref()))?;
            headline
                .pod
                .iter()
                .try_for_each(|pod| writeln!(f, "Pod {}", line(&pod.to_string())))?;
            self.entries(f, &story.timeline, belongs_in_story)?;
            story.approvals.iter().try_for_each(|given| write!(f, "\n{}", approval(given)))?;
            writeln!(f)?;
            grants(f, story)?;
            story.next.iter().try_for_each(|step| {
                writeln!(f, "{}: {}", step.purpose, self.paint(Paint::Strong, &step.command))
            })
        })
    }

    /// What a decision on these stories rests on: the outsider's words, each call, and what an approval would add.
    pub fn group(self, stories: &[Story]) -> impl Display {
        fmt::from_fn(move |f| {
            let Headline { agent, severity, rule, outcome, .. } = &stories[0].headline;
            let paint = if *severity >= Severity::High { Paint::Alarm } else { Paint::Strong };
            writeln!(
                f,
                "{}, {agent}, {outcome} by {rule}{}",
                self.paint(paint, severity),
                optional(": ", rule::explanation(rule))
            )?;
            for story in stories {
                writeln!(
                    f,
                    "  {} {}",
                    self.paint(Paint::Strong, format!("Story {}:", story.headline.id)),
                    short(&story.headline.summary)
                )?;
                for entry in &story.timeline {
                    match &entry.detail {
                        Detail::Result(result) => result.quotes.iter().try_for_each(|it| {
                            writeln!(
                                f,
                                "    {} said: {}»{}«{}",
                                short(&result.tool),
                                line(&it.before),
                                short(&it.span),
                                line(&it.after)
                            )
                        }),
                        // A trial runs all of it, so all that was kept is shown.
                        Detail::Call(call) => writeln!(
                            f,
                            "    call {} {}",
                            short(&call.tool),
                            line(&call.arguments.to_string())
                        ),
                        Detail::Effect(_) => Ok(()),
                    }?;
                }
                story
                    .approvable
                    .iter()
                    .try_for_each(|it| writeln!(f, "    approving adds {}", short(it)))?;
                grants(f, story)?;
            }
            Ok(())
        })
    }

    pub fn timeline(self, timeline: &Timeline) -> impl Display {
        fmt::from_fn(move |f| {
            write!(f, "Session {} of {}", short(&timeline.session), timeline.agent)?;
            if let Some(first) = timeline.timeline.first() {
                write!(f, ", from {}", date(first.time))?;
            }
            if timeline.omitted > 0 {
                write!(f, ", without its first {} calls", timeline.omitted)?;
            }
            writeln!(f)?;
            self.entries(f, &timeline.timeline, |_| true)
        })
    }

    fn entries(self, f: &mut Formatter, entries: &[Entry], shown: EffectFilter) -> fmt::Result {
        let mut turn = None;
        for group in tree::steps(entries) {
            let first = &group[0];
            if turn.replace(first.turn) != Some(first.turn) {
                writeln!(f, "\n{}", self.paint(Paint::Strong, format!("Turn {}", first.turn)))?;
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
        let error = if result.is_error { ", an error" } else { "" };
        write!(f, "result  {}{id}{error}", short(&result.tool))?;
        if result.withheld {
            write!(f, "  {}", self.paint(Paint::Alarm, "WITHHELD"))?;
        }
        writeln!(f)?;
        for quote in &result.quotes {
            let field = quote.field.as_deref().map(|it| short(it) + ": ").unwrap_or_default();
            let span = self.paint(Paint::Inverse, format!("»{}«", short(&quote.span)));
            writeln!(f, "{MARGIN}{field}{}{span}{}", line(&quote.before), line(&quote.after))?;
        }
        if result.quotes.is_empty()
            && let Some(content) = &result.content
        {
            writeln!(f, "{MARGIN}{}", short(content))?;
        }
        if !result.findings.is_empty() {
            let findings = list(&result.findings);
            writeln!(f, "{MARGIN}the scan found {findings} ({})", result.reflection)?;
        }
        Ok(())
    }

    fn call(self, f: &mut Formatter, id: &str, call: &CallEntry) -> fmt::Result {
        write!(f, "call    {}{id}", short(&call.tool))?;
        if call.verdict == Verdict::Deny && (call.blocked || call.question.is_none()) {
            write!(f, "  {}", self.denial(call.blocked, call.rule.as_deref().unwrap_or_default()))?;
        }
        f.write_str(&optional(
            "  folded into this story, from session ",
            call.folded_from.as_ref(),
        ))?;
        writeln!(f, "{}", if call.incomplete { "  (incomplete)" } else { "" })?;
        writeln!(f, "{MARGIN}{}", short(&call.arguments.to_string()))?;
        call.deviations.iter().try_for_each(|deviation| self.deviation(f, deviation))?;
        let Some(question) = &call.question else { return Ok(()) };
        question.text.lines().try_for_each(|it| writeln!(f, "{MARGIN}question: {}", line(it)))?;
        writeln!(f, "{MARGIN}answer: {}", question.answer)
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
        writeln!(f, "{}", optional(", from the result of ", deviation.source.as_ref()))?;
        if deviation.verdict == Verdict::Deny && !deviation.precedents.is_empty() {
            writeln!(f, "{MARGIN}  nearest precedents: {}", list(&deviation.precedents))?;
        }
        Ok(())
    }

    fn denial(self, blocked: bool, rule: &str) -> impl Display {
        let outcome = if blocked { "BLOCKED" } else { "WOULD BE DENIED" };
        self.paint(Paint::Alarm, format!("{outcome}: {rule}"))
    }

    fn effects(self, f: &mut Formatter, group: &[Entry], shown: EffectFilter) -> fmt::Result {
        let owner = group[0].call.as_deref().map_or_else(|| "the runtime".to_owned(), short);
        writeln!(f, "effects of {owner}")?;
        for process in tree::processes(group.iter().filter_map(effect)) {
            let indent = "  ".repeat(process.depth.min(16));
            let program = short(process.program.unwrap_or("a process"));
            writeln!(f, "{MARGIN}{indent}{program} (pid {})", process.pid)?;
            for effect in process.effects.into_iter().filter(|effect| shown(effect)) {
                write!(f, "{MARGIN}{indent}  {} {}", effect.operation, short(&effect.target))?;
                if let Some(rule) = &effect.rule {
                    write!(f, "  {}", self.denial(effect.blocked, rule))?;
                }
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
type EffectFilter = fn(&EffectEntry) -> bool;

/// A story lists what was denied, and every connection, since data may have left by it.
fn belongs_in_story(effect: &EffectEntry) -> bool {
    effect.rule.is_some() || matches!(effect.operation, Operation::Connect | Operation::Send)
}
