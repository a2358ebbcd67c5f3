//! An agent's deviation rate, hour by hour.

use jiff::Timestamp;
use maud::{Markup, html};

use crate::admin::Hour;

const LEFT: f64 = 44.0;
const RIGHT: f64 = 410.0;
const TOP: f64 = 16.0;
const BOTTOM: f64 = 110.0;
/// The upper ends that the axis of rates can have, in percent.
const CEILINGS: [f64; 5] = [2.0, 10.0, 20.0, 50.0, 100.0];

fn percent(hour: &Hour) -> f64 {
    (100.0 * hour.deviating as f64 / hour.calls.max(1) as f64).min(100.0)
}

pub fn deviation_rate(history: &[Hour], sealed_at: Option<Timestamp>) -> Markup {
    let (Some(first), Some(last)) = (history.first(), history.last()) else {
        return html! { p.note { "No calls yet." } };
    };
    let highest = history.iter().map(percent).fold(0.0, f64::max);
    let ceiling = CEILINGS.into_iter().find(|&ceiling| ceiling >= highest).unwrap_or(100.0);
    let end = last.start.as_second() + 3600;
    let seconds = (end - first.start.as_second()) as f64;
    let x =
        |second: i64| LEFT + (RIGHT - LEFT) * (second - first.start.as_second()) as f64 / seconds;
    let y = |percent: f64| BOTTOM - (BOTTOM - TOP) * percent / ceiling;
    let point = |hour: &Hour| (x(hour.start.as_second() + 1800), y(percent(hour)));
    let line: Vec<_> = history.iter().map(point).map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
    let label = |time: Timestamp| time.strftime("%b %-d %H:%M").to_string();
    let sealed = sealed_at.filter(|&time| time >= first.start && time.as_second() <= end);

    html! {
        svg.chart viewBox="0 0 420 132" role="img" aria-label="The share of calls that deviated, by hour" {
            @for tick in [0.0, ceiling / 2.0, ceiling] {
                line.grid x1=(LEFT) x2=(RIGHT) y1=(y(tick)) y2=(y(tick)) {}
                text x=(LEFT - 6.0) y=(y(tick) + 4.0) text-anchor="end" { (tick) "%" }
            }
            @if let Some(x) = sealed.map(|time| x(time.as_second()).round()) {
                line.sealed x1=(x) x2=(x) y1=(TOP - 4.0) y2=(BOTTOM) {}
                text x=(x.min(RIGHT - 12.0)) y=(TOP - 7.0) text-anchor="middle" { "sealed" }
            }
            polyline points=(line.join(" ")) {}
            @for hour in history {
                @let (x, y) = point(hour);
                circle cx=(format!("{x:.1}")) cy=(format!("{y:.1}")) r=(if history.len() > 60 { 1.2 } else { 2.5 }) {
                    title { (label(hour.start)) ": " (hour.deviating) " of " (hour.calls) " calls" }
                }
            }
            text x=(LEFT) y="128" { (label(first.start)) }
            @if let Ok(end) = Timestamp::from_second(end) {
                text x=(RIGHT) y="128" text-anchor="end" { (label(end)) " UTC" }
            }
        }
    }
}
