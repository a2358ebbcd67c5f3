//! Self-contained pages. They hold no script and load nothing, and their policy forbids both.

mod chart;
mod overview;
mod story;

use guard_engine::story::Outcome;
use jiff::Timestamp;
use maud::{DOCTYPE, Markup, PreEscaped, html};
pub use overview::{Overview, overview};
pub use story::story;

use super::inert;

const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'";

fn page(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (text(title)) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { main { (body) } }
        }
    };
    page.into_string() + "\n"
}

/// Text that may be an attacker's.
fn text(text: &str) -> Markup {
    html! { (inert::line(text)) }
}

/// The same with its line breaks kept. Use it only inside a box, where a forged line is visibly part of the quotation.
fn lines(block: &str) -> Markup {
    html! { @for (index, line) in block.split('\n').enumerate() { @if index > 0 { br; } (text(line)) } }
}

fn time(time: Timestamp) -> Markup {
    html! { time datetime=(format!("{time:.3}")) { (time.strftime("%F %T UTC")) } }
}

/// How a badge or a row is coloured.
#[derive(Clone, Copy)]
enum Tone {
    Plain,
    Good,
    Warning,
    Alarm,
}

impl Tone {
    fn class(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Good => "good",
            Self::Warning => "warning",
            Self::Alarm => "alarm",
        }
    }

    fn of(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Blocked => Self::Alarm,
            Outcome::Recorded => Self::Warning,
        }
    }
}

fn badge(tone: Tone, label: &str) -> Markup {
    html! { " " span.badge.(tone.class()) { (text(label)) } " " }
}

fn fact(name: &str, value: impl maud::Render) -> Markup {
    html! { div { dt { (name) } dd { (value) } } }
}
