//! Printing, asking, and the values that several commands read.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::{Span, SpanRelativeTo, Timestamp, civil, tz::TimeZone};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::admin::{self, Request, Status};
use crate::files;
use crate::report::inert;
use crate::report::terminal::Style;

pub fn style() -> Style {
    let wanted = std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
    Style { colour: wanted && io::stdout().is_terminal() }
}

pub fn print(text: impl Display) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    write!(out, "{text}")?;
    Ok(out.flush()?)
}

pub fn write_file(path: &Path, text: &str) -> Result<()> {
    // A rename would replace a file that its mode protects.
    let written = match rustix::fs::access(path, rustix::fs::Access::WRITE_OK) {
        Err(error @ rustix::io::Errno::ACCESS) => Err(error.into()),
        _ => files::replace(path, text.as_bytes(), None),
    };
    written.map_err(|error| {
        anyhow!(
            "cannot write {}: {error}\n  fix: give a path that you may write, on a disk with free space",
            path.display()
        )
    })
}

/// A filter by a mistyped name finds nothing, which must not read as if nothing had happened.
pub fn warn_of_unknown_agent(name: Option<&str>) -> Result<()> {
    let Some(name) = name else { return Ok(()) };
    if admin::ask::<Status>(Request::Status)?.agents.iter().all(|agent| agent.name != name) {
        eprintln!(
            "warning: there is no agent {name:?}\n  fix: `turnguard status` lists the agents"
        );
    }
    Ok(())
}

/// For text of several lines that quotes what an agent sent.
pub fn print_inert(text: impl Display) -> Result<()> {
    print(text.to_string().lines().map(|line| inert::line(line) + "\n").collect::<String>())
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print(inert::json(value)? + "\n")
}

/// The answer, trimmed and in small letters.
pub fn ask(question: &str) -> Result<String> {
    eprint!("{question} ");
    let mut answer = String::new();
    ensure!(
        io::stdin().read_line(&mut answer)? > 0,
        "nothing was changed, since no answer came\n  fix: add --yes"
    );
    Ok(answer.trim().to_lowercase())
}

pub fn confirm(question: &str, yes: bool) -> Result<()> {
    ensure!(
        yes || matches!(&*ask(&format!("{question} [y/N]"))?, "y" | "yes"),
        "nothing was changed"
    );
    Ok(())
}

pub fn duration(text: &str) -> Result<Duration> {
    let span = text.trim().to_lowercase().parse::<Span>().ok();
    let length = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    let length = length.filter(|length| length.is_positive()).map(|length| length.unsigned_abs());
    length.context("give a length of time such as 90s, 30m, 12h or 7d")
}

/// A length of time back from now, or a date and time, which is local unless it has an offset.
pub fn moment(text: &str) -> Result<Timestamp> {
    let local = || text.parse::<civil::DateTime>()?.to_zoned(TimeZone::system());
    let ago = duration(text).ok().and_then(|ago| Timestamp::now().checked_sub(ago).ok());
    let moment = ago.or_else(|| text.parse().or_else(|_| local().map(Timestamp::from)).ok());
    moment.context("give a time such as 2h, 2026-01-31 or \"2026-01-31 14:00\"")
}

/// Parses one of an enum's words, in any letter case. The engine's enums cannot derive this, since it has no clap.
pub fn one_of<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    words: &'static [&'static str],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(words)
        .try_map(|word| serde_json::from_value(word.to_ascii_lowercase().into()))
}
