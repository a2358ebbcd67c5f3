//! Holds each figure in the manual to its constant, by the rows of `limits/table.txt`.

mod constants;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::constants::Constants;

const TABLE: &str = include_str!("limits/table.txt");
/// The section of the limits that no page states.
const INTERNAL: &str = "internal";
/// A constant with one of these words in its name is taken for a limit.
const LIMIT_WORDS: &str =
    "MAX MOST LONGEST LARGEST DEEPEST KEPT LIMIT BACKLOG PATIENCE DEADLINE TIMEOUT";
/// In bytes, or in seconds.
const UNITS: [(&str, f64); 7] = [
    ("KiB", 1024.0),
    ("MiB", 1024.0 * 1024.0),
    ("GiB", 1024.0 * 1024.0 * 1024.0),
    ("min", 60.0),
    ("minutes", 60.0),
    ("hours", 3600.0),
    ("days", 86_400.0),
];

struct Row {
    page: &'static str,
    file: &'static str,
    /// Has an expression in braces for each figure.
    phrase: &'static str,
}

impl Row {
    /// Each expression, with the text that follows it.
    fn figures(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.phrase.split('{').skip(1).filter_map(|part| part.split_once('}'))
    }

    /// The phrase as the page must have it.
    fn expected(&self, constants: &Constants) -> Result<String> {
        let mut text = self.phrase.split('{').next().unwrap_or_default().to_owned();
        for (expression, after) in self.figures() {
            let word = after.trim_start().split(|c: char| !c.is_alphabetic()).next();
            let unit = UNITS.iter().find(|(name, _)| Some(*name) == word).map_or(1.0, |it| it.1);
            text += &with_commas(constants.evaluate(self.file, expression)? / unit);
            text += after;
        }
        Ok(text)
    }
}

fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn rows() -> Result<Vec<Row>> {
    let (mut rows, mut page) = (Vec::new(), "");
    for line in TABLE.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some(section) = line.strip_prefix('[') {
            page = section.trim_end_matches(']');
            continue;
        }
        let (file, phrase) = line.split_once(": ").with_context(|| format!("bad row: {line}"))?;
        let row = Row { page, file, phrase };
        ensure!(row.figures().next().is_some(), "this row has no figure: {line}");
        rows.push(row);
    }
    Ok(rows)
}

fn with_commas(number: f64) -> String {
    let mut text = number.to_string();
    let digits = text.find('.').unwrap_or(text.len());
    (3..digits).step_by(3).for_each(|from_end| text.insert(digits - from_end, ','));
    text
}

/// Line breaks count for nothing, and neither does a match that is part of a longer number.
fn states(page: &str, phrase: &str) -> bool {
    fn goes_on(mut beside: impl Iterator<Item = char>) -> bool {
        let next = beside.next();
        let next = if matches!(next, Some(',' | '.')) { beside.next() } else { next };
        next.is_some_and(|c| c.is_ascii_digit())
    }
    let page = Vec::from_iter(page.split_whitespace()).join(" ");
    page.match_indices(phrase).any(|(at, _)| {
        !goes_on(page[..at].chars().rev()) && !goes_on(page[at + phrase.len()..].chars())
    })
}

#[test]
fn the_manual_states_each_limit_with_the_figure_of_the_code() -> Result<()> {
    let (constants, mut faults) = (Constants::read(&workspace())?, Vec::new());
    for row in rows()?.iter().filter(|row| row.page != INTERNAL) {
        let (page, expected) = (format!("docs/{}.md", row.page), row.expected(&constants)?);
        if !states(&fs::read_to_string(workspace().join(&page))?, &expected) {
            faults.push(format!("{page} does not say {expected:?}, as {} does", row.file));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

#[test]
fn each_constant_that_is_named_like_a_limit_has_a_row() -> Result<()> {
    let (constants, mut listed) = (Constants::read(&workspace())?, BTreeSet::new());
    for row in rows()? {
        for (expression, _) in row.figures() {
            let names = expression.split(' ').filter(|it| it.starts_with(char::is_alphabetic));
            for name in names {
                listed.insert(constants.find(row.file, name)?.0);
            }
        }
    }
    let is_limit =
        |name: &str| name.split('_').any(|word| LIMIT_WORDS.split(' ').any(|it| it == word));
    let missing = constants.numbers().filter(|it| is_limit(&it.1) && !listed.contains(it));
    let missing = Vec::from_iter(missing.map(|(file, name)| format!("{file}: {name}")));
    assert!(
        missing.is_empty(),
        "{}\n  fix: state each in docs/, with what happens past it, and add its row to limits/table.txt",
        missing.join("\n")
    );
    Ok(())
}

#[test]
fn a_figure_is_not_found_inside_a_longer_one() {
    assert!(states("at most\n1,024 bytes, or 2.", &format!("{} bytes, or 2", with_commas(1024.0))));
    for (page, phrase) in [("16 MiB", "6 MiB"), ("1,256 calls", "256 calls"), ("of 4,096", "of 4")]
    {
        assert!(!states(page, phrase), "{page}");
    }
}
