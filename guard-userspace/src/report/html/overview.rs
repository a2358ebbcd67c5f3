//! The host on one page: what needs a decision, each agent's readiness, the ranked inventory, and recent stories.

use guard_engine::baseline::{Inventory, ToolInventory};
use guard_engine::severity::Severity;
use guard_engine::story::{Headline, StoryState};
use jiff::Timestamp;
use maud::{Markup, html};

use super::{Tone, badge, chart, fact, page, text, time};
use crate::admin::{AgentStatus, EffectCoverage, Mode, Phase, Status};

pub struct Overview {
    pub hostname: String,
    pub time: Timestamp,
    pub status: Status,
    /// The most exposed agent first.
    pub inventory: Vec<Inventory>,
    pub stories: Vec<Headline>,
    /// The gravest first.
    pub open: Vec<Headline>,
    /// How many entries are pending, of each agent that has any.
    pub pending: Vec<(String, usize)>,
}

pub fn overview(overview: &Overview) -> String {
    let Overview { hostname, status, inventory, stories, .. } = overview;
    let title = format!("turnguard on {hostname}");
    let mode = match status.mode {
        Mode::Enforce => badge(Tone::Good, "enforce"),
        Mode::Audit => badge(Tone::Warning, "audit: nothing is blocked"),
    };
    let body = html! {
        header {
            p.kicker { "Report of " (time(overview.time)) (mode) }
            h1 { (text(&title)) }
            @match &status.coverage {
                EffectCoverage::Full => {},
                EffectCoverage::WithoutLsm { best_effort, fix, .. } => {
                    (notice(&format!("Without BPF LSM, these are best effort: {}. Fix: {fix}", best_effort.join("; "))))
                },
                EffectCoverage::RecordOnly { cause, fix } => {
                    (notice(&format!("Effects are recorded, but cannot be denied: {cause}. Fix: {fix}")))
                },
                EffectCoverage::Unseen { cause } => (notice(&format!("Effects are not judged: {cause}"))),
            }
            @if let Some(error) = &status.storage.error {
                (notice(&format!("Stories are not being stored: {error}")))
            }
            @for warning in &status.warnings { (notice(warning)) }
        }
        (decisions(overview))
        h2 { "Deviation rate and readiness" }
        @if status.agents.is_empty() {
            p { "No agent is enrolled. Start one with " code { "turnguard run --agent NAME -- COMMAND" } "." }
        }
        div.agents { @for item in &status.agents { (agent(item)) } }
        @if !inventory.is_empty() {
            h2 { "Inventory, by exposure" }
            (table(&["Agent", "Score", "Untrusted fields", "State-changing tools"], inventory.iter().map(exposure)))
        }
        h2 { "Recent stories" }
        @if stories.is_empty() {
            p { "None." }
        } @else {
            (table(&["Story", "Last seen", "Agent", "Outcome", "Summary"], stories.iter().map(headline)))
            p.note { "Open one with " code { "turnguard story ID" } "." }
        }
    };
    page(&title, body)
}

fn decisions(Overview { open, pending, status, .. }: &Overview) -> Markup {
    let is_ready = |it: &&AgentStatus| {
        it.readiness.settled && it.sealed_at.is_none() && it.phase == Phase::Learning
    };
    let ready = Vec::from_iter(status.agents.iter().filter(is_ready));
    let row = |story: &Headline| html! { td { (severity(story.severity)) } (headline(story)) };
    html! {
        h2 { "Needs a decision" }
        @if open.is_empty() && pending.is_empty() && ready.is_empty() { p { "Nothing." } }
        @if !open.is_empty() {
            (table(&["Severity", "Story", "Last seen", "Agent", "Outcome", "Summary"], open.iter().map(row)))
            p.note { "These are the gravest open stories. Decide on them with " code { "turnguard review" } "." }
        }
        @for (name, count) in pending {
            p { (text(name)) " has " (count) " pending: " code { "turnguard baseline pending " (text(name)) } }
        }
        @for AgentStatus { name, .. } in ready {
            p { (text(name)) " is ready to seal: " code { "turnguard baseline seal " (text(name)) } }
        }
    }
}

fn severity(severity: Severity) -> Markup {
    badge(
        if severity >= Severity::High { Tone::Warning } else { Tone::Plain },
        &severity.to_string(),
    )
}

fn notice(message: &str) -> Markup {
    html! { p.notice.warning { (text(message)) } }
}

fn table(columns: &[&str], rows: impl Iterator<Item = Markup>) -> Markup {
    html! {
        div.list { table {
            thead { tr { @for column in columns { th { (column) } } } }
            tbody { @for row in rows { tr { (row) } } }
        } }
    }
}

fn agent(agent: &AgentStatus) -> Markup {
    let counters = &agent.counters;
    html! {
        section.agent {
            h3 {
                (text(&agent.name))
                (badge(Tone::Plain, &agent.phase.to_string()))
                @match (agent.readiness.settled, agent.phase) {
                    (true, Phase::Learning) => (badge(Tone::Good, "ready to seal")),
                    (true, Phase::Sealed) => (badge(Tone::Good, "settled")),
                    (false, _) => (badge(Tone::Warning, "not settled")),
                }
            }
            p.note { (text(&agent.readiness.summary)) }
            @if let Some(exemption) = &agent.exemption {
                p.notice.warning { "In " (exemption.kind) " until " (time(exemption.until)) ", by " (text(&exemption.by)) }
            }
            @for warning in &agent.warnings { (notice(warning)) }
            (chart::deviation_rate(&agent.history, agent.sealed_at))
            dl.facts {
                (fact("Calls", counters.calls()))
                (fact("Calls denied", counters.calls_denied))
                (fact("Effects", counters.effects))
                (fact("Effects denied", counters.effects_denied))
                (fact("Stories", counters.stories))
            }
        }
    }
}

fn exposure(inventory: &Inventory) -> Markup {
    let tools = || inventory.tools.iter();
    let fields = |tool: &ToolInventory| -> Vec<_> {
        tool.free_text_fields.iter().map(|field| format!("{}: {field}", tool.name)).collect()
    };
    let changing = tools().filter(|tool| tool.changes_state).map(|tool| tool.name.clone());
    html! {
        td.short { (text(&inventory.agent)) }
        td.short { (inventory.score) }
        td { (chips(tools().flat_map(fields).collect())) }
        td { (chips(changing.collect())) }
    }
}

fn chips(names: Vec<String>) -> Markup {
    let row = |names: &[String]| html! { @for name in names { code.chip { (text(name)) } " " } };
    let (first, rest) = names.split_at(names.len().min(6));
    html! {
        (row(first))
        @if !rest.is_empty() { details { summary { (rest.len()) " more" } (row(rest)) } }
    }
}

fn headline(story: &Headline) -> Markup {
    html! {
        td.short { (story.id) }
        td { (time(story.last_seen)) }
        td.short { (text(&story.agent)) }
        td { (badge(Tone::of(story.outcome), &story.outcome.to_string())) @if story.state != StoryState::Open { (badge(Tone::Plain, &story.state.to_string())) } }
        td { (text(&story.summary)) @if story.count > 1 { span.note { " (" (story.count) " times)" } } }
    }
}
