//! One story as a page.

use guard_engine::Verdict;
use guard_engine::story::{
    Approval, Attribution, CallEntry, Detail, EffectEntry, Entry, Outcome, ResultEntry,
    ShownDeviation, Story,
};
use maud::{Markup, html};
use serde_json::Value;

use super::{Tone, badge, fact, lines, page, text, time};
use crate::report::{rule, tree};

/// Deeper processes are indented no further.
const DEEPEST: usize = 8;

pub fn story(story: &Story) -> String {
    let headline = &story.headline;
    let title = format!("Attack Story {}", headline.id);
    let outcome = match headline.outcome {
        Outcome::Blocked => "blocked",
        Outcome::Recorded => "recorded, not blocked",
    };
    let body = html! {
        header {
            p.kicker { (text(&title)) (badge(Tone::of(headline.outcome), outcome)) }
            h1 { (text(&headline.summary)) }
            p.why {
                code { (text(&headline.rule)) }
                @if let Some(words) = rule::explanation(&headline.rule) { ": " (words) }
            }
            dl.facts {
                (fact("Severity", headline.severity.to_string()))
                (fact("State", headline.state.to_string()))
                (fact("Agent", text(&headline.agent)))
                @if let Some(user) = &headline.user { (fact("User", text(user))) }
                @if let Some(session) = &headline.session { (fact("Session", text(session))) }
                @if let Some(pod) = &headline.pod { (fact("Pod", text(&pod.to_string()))) }
                (fact("First seen", time(headline.first_seen)))
                @if headline.count > 1 {
                    (fact("Last seen", time(headline.last_seen)))
                    (fact("Times", headline.count))
                }
            }
        }
        ol.timeline { @for entries in tree::steps(&story.timeline) { (step(entries)) } }
        @if !story.approvals.is_empty() {
            h2 { "Approvals" }
            ul { @for item in &story.approvals { li { (approval(item)) } } }
        }
        @if !story.grants.is_empty() {
            h2 { "The narrowest grants that would lift it" }
            @for grant in &story.grants { pre { (grant) } }
        }
        @if !story.next.is_empty() {
            h2 { "Next" }
            dl.next { @for next in &story.next {
                dt { (text(&next.purpose)) }
                dd { code { (text(&next.command)) } }
            } }
        }
    };
    page(&title, body)
}

/// A result, a call, or a run of effects.
fn step(entries: &[Entry]) -> Markup {
    let entry = &entries[0];
    let (kind, (tone, title, body)) = match &entry.detail {
        Detail::Result(detail) => ("Result", result(detail)),
        Detail::Call(detail) => ("Call", call(detail)),
        Detail::Effect(_) => ("Effects", effects(entries)),
    };
    html! {
        li.(tone.class()) {
            h2 { span.kind { (kind) } " " (title) }
            p.when {
                "turn " (entry.turn) " · "
                @if let Some(call) = &entry.call { "call " (text(call)) } @else { "outside any call" }
                " · " (entry.time.strftime("%T%.3f"))
            }
            (body)
        }
    }
}

fn result(result: &ResultEntry) -> (Tone, Markup, Markup) {
    let title = html! {
        code { (text(&result.tool)) }
        @if result.is_error { (badge(Tone::Plain, "error")) }
        @if result.withheld { (badge(Tone::Alarm, "withheld")) }
    };
    let body = html! {
        @for quote in &result.quotes {
            @if let Some(field) = &quote.field { p.note { "In " code { (text(field)) } } }
            blockquote { (lines(&quote.before)) mark { (lines(&quote.span)) } (lines(&quote.after)) }
        }
        @if !result.findings.is_empty() {
            p.note { "The scan found " (text(&result.findings.join(", "))) ": " (text(&result.reflection)) }
        }
        @if let Some(content) = &result.content {
            details open[result.quotes.is_empty()] {
                summary { "The result, of " (result.bytes) " bytes" }
                blockquote { (lines(content)) }
            }
        }
    };
    let is_source = result.withheld || !result.quotes.is_empty();
    (if is_source { Tone::Warning } else { Tone::Plain }, title, body)
}

fn call(call: &CallEntry) -> (Tone, Markup, Markup) {
    let (tone, verdict) = match call.verdict {
        Verdict::Allow => (Tone::Plain, "has precedent"),
        Verdict::Note => (Tone::Plain, "noted"),
        Verdict::Deny if call.blocked => (Tone::Alarm, "blocked"),
        Verdict::Deny if call.question.is_some() => (Tone::Warning, "the user allowed this"),
        Verdict::Deny => (Tone::Warning, "enforce would block this"),
    };
    let title = html! { code { (text(&call.tool)) } (badge(tone, verdict)) };
    let (denied, noted): (Vec<_>, Vec<_>) =
        call.deviations.iter().partition(|deviation| deviation.verdict == Verdict::Deny);
    let body = html! {
        table.arguments { @match &call.arguments {
            Value::Object(arguments) => @for (name, value) in arguments {
                tr { th { (text(name)) } td { (argument(value, &denied)) } }
            },
            Value::Null => {},
            whole => tr { td { (argument(whole, &denied)) } },
        } }
        @for item in &denied { (deviation(item, tone)) }
        @if !noted.is_empty() {
            details open[denied.is_empty()] {
                summary { (noted.len()) " noted, not denied" }
                @for item in &noted { (deviation(item, Tone::Plain)) }
            }
        }
        @if let Some(question) = &call.question {
            blockquote { (lines(&question.text)) }
            p.note { "The answer: " (question.answer) }
        }
        @if call.incomplete { p.note { "Some of this call's effects were lost." } }
    };
    (tone, title, body)
}

/// An argument's value, with the denied value in it marked.
fn argument(value: &Value, denied: &[&ShownDeviation]) -> Markup {
    let shown = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let mut values = denied.iter().filter_map(|deviation| deviation.value.as_deref());
    match values.find_map(|new| Some((new, shown.split_once(new)?))) {
        Some((new, (before, after))) => {
            html! { (lines(before)) mark { (lines(new)) } (lines(after)) }
        }
        None => lines(&shown),
    }
}

fn deviation(deviation: &ShownDeviation, tone: Tone) -> Markup {
    html! {
        div.novelty {
            (badge(tone, &deviation.rule))
            @if let Some(argument) = &deviation.argument { (text(argument)) " = " }
            @if let Some(value) = &deviation.value { code { (text(value)) } }
            @if let Some(source) = &deviation.source { ", from the result of call " (text(source)) }
            @if !deviation.precedents.is_empty() {
                p.note {
                    "Nearest precedents:"
                    @for precedent in &deviation.precedents { " " code.chip { (text(precedent)) } }
                }
            }
        }
    }
}

fn effects(entries: &[Entry]) -> (Tone, Markup, Markup) {
    let all = || entries.iter().filter_map(tree::effect);
    let denied = all().filter(|effect| effect.rule.is_some()).count();
    let outcome = Outcome::of(all().any(|effect| effect.blocked));
    let tone = if denied > 0 { Tone::of(outcome) } else { Tone::Plain };
    let title = html! { @if denied > 0 { (badge(tone, &format!("{denied} {outcome}"))) } };
    let body = html! {
        @for process in tree::processes(all()) {
            @let (denied, ordinary): (Vec<_>, Vec<_>) =
                process.effects.iter().partition(|effect| effect.rule.is_some());
            div.process style=(format!("--depth:{}", process.depth.min(DEEPEST))) {
                code { (text(process.program.unwrap_or("process"))) }
                span.note { " pid " (process.pid) }
                @for item in denied { (effect(item)) }
                @if !ordinary.is_empty() {
                    details {
                        summary { (ordinary.len()) " ordinary" }
                        @for item in ordinary { (effect(item)) }
                    }
                }
            }
        }
    };
    (tone, title, body)
}

fn effect(effect: &EffectEntry) -> Markup {
    let outcome = Outcome::of(effect.blocked);
    html! {
        div.effect {
            span.operation { (effect.operation) } " "
            span {
                code { (text(&effect.target)) }
                @if let Some(rule) = &effect.rule {
                    (badge(Tone::of(outcome), &format!("{outcome}: {rule}")))
                }
                @if effect.attribution != Attribution::Exact {
                    span.note { " " (effect.attribution) " " (text(&effect.candidates.join(", "))) }
                }
            }
        }
    }
}

fn approval(approval: &Approval) -> Markup {
    html! {
        (text(&approval.by)) " accepted " code { (text(&approval.accepted.join("; "))) }
        " on " (time(approval.time))
        @if let Some(until) = approval.until { ", until " (time(until)) }
        @if let Some(reason) = &approval.reason { ": " q { (text(reason)) } }
        @if let Some(revoked) = &approval.revoked {
            (badge(Tone::Plain, &format!("revoked by {}", revoked.by)))
        }
    }
}
