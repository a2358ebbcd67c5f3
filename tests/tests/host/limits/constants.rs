//! Reads constants from the source's text, since most are private and the probes' cannot be linked.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

const CRATES: [&str; 4] = ["common", "ebpf", "engine", "userspace"];

/// A file, as `engine/json/mod.rs`, and a name in it.
pub type ConstantName = (String, String);

/// The expression of each constant, each map's size and each setting's default.
#[derive(Default)]
pub struct Constants(BTreeMap<ConstantName, String>);

impl Constants {
    pub fn read(workspace: &Path) -> Result<Self> {
        let mut constants = Self::default();
        for name in CRATES {
            constants.read_path(&workspace.join(format!("guard-{name}/src")), name)?;
        }
        Ok(constants)
    }

    fn read_path(&mut self, path: &Path, file: &str) -> Result<()> {
        if path.file_stem().is_some_and(|stem| stem == "tests") {
            return Ok(());
        }
        if path.is_dir() {
            for entry in fs::read_dir(path)? {
                let entry = entry?;
                self.read_path(&entry.path(), &format!("{file}/{}", entry.file_name().display()))?;
            }
        } else if file.ends_with(".rs") {
            let source = fs::read_to_string(path)?;
            let mut rest = source.split("\nmod tests {").next().unwrap_or_default();
            while let Some((line, next)) = rest.split_once('\n') {
                if let Some((name, expression)) = item(rest).or_else(|| default(line)) {
                    self.0.insert((file.to_owned(), name.to_owned()), expression);
                }
                rest = next;
            }
        }
        Ok(())
    }

    /// Those that are no text.
    pub fn numbers(&self) -> impl Iterator<Item = &ConstantName> {
        self.0.iter().filter(|(_, expression)| !expression.contains('"')).map(|(name, _)| name)
    }

    /// A name is that of `file`, or else it has its module before it, as `client::DEADLINE`.
    pub fn find(&self, file: &str, path: &str) -> Result<(&ConstantName, &String)> {
        let (module, name) = path.rsplit_once("::").unwrap_or(("", path));
        let endings = [format!("/{module}.rs"), format!("/{module}/mod.rs")];
        let is_there = |own: &str| match module {
            "" => own == file,
            _ => endings.iter().any(|ending| own.ends_with(ending)),
        };
        let mut found = self.0.iter().filter(|(it, _)| it.1 == name && is_there(&it.0));
        let first = found.next().with_context(|| format!("{file} has no constant {path}"))?;
        ensure!(found.next().is_none(), "several modules have a constant {path}");
        Ok(first)
    }

    /// A duration is in seconds. Operators have spaces around them, and there are no parentheses but a call's.
    pub fn evaluate(&self, file: &str, expression: &str) -> Result<f64> {
        let value = |part: &str| self.evaluate(file, part);
        let expression = expression.trim_end_matches(".unwrap()");
        if let Some((callee, argument)) =
            expression.strip_suffix(')').and_then(|call| call.split_once('('))
        {
            if let Some(receiver) = callee.strip_suffix(".saturating_add") {
                return Ok(value(receiver)? + value(argument)?);
            }
            return match callee.rsplit("::").next() {
                Some("new" | "from_secs") => value(argument),
                Some("from_millis") => Ok(value(argument)? / 1000.0),
                Some("from_mins") => Ok(value(argument)? * 60.0),
                Some("from_hours") => Ok(value(argument)? * 3600.0),
                Some("with_max_entries") => value(argument.split(',').next().unwrap_or_default()),
                _ => bail!("cannot evaluate {expression} in {file}"),
            };
        }
        // The last of the operators that bind least is applied last.
        for level in [&[" << "][..], &[" + ", " - "], &[" * ", " / "]] {
            let places = level.iter().filter_map(|&sign| Some((expression.rfind(sign)?, sign)));
            let Some((at, sign)) = places.max() else { continue };
            let (left, right) = (value(&expression[..at])?, value(&expression[at + sign.len()..])?);
            return Ok(match sign.trim() {
                "<<" => left * right.exp2(),
                "+" => left + right,
                "-" => left - right,
                "*" => left * right,
                _ => left / right,
            });
        }
        expression.replace('_', "").parse().or_else(|_| {
            let ((file, _), definition) = self.find(file, expression)?;
            self.evaluate(file, definition)
        })
    }
}

/// The `const` or `static` that `source` starts with. An array stands for its length.
fn item(source: &str) -> Option<(&str, String)> {
    let source = source.trim_start_matches(' ');
    let source = if source.starts_with("pub") { source.split_once(' ')?.1 } else { source };
    let source = source.strip_prefix("const ").or_else(|| source.strip_prefix("static "))?;
    let (name, rest) = source.split_once(": ").filter(|(name, _)| !name.contains(' '))?;
    let (kind, rest) = rest.split_once(" =")?;
    let length = kind.strip_suffix(']').and_then(|array| array.rsplit_once("; "));
    let expression = length.map_or(rest.split_once(';')?.0, |(_, length)| length);
    Some((name, Vec::from_iter(expression.split_whitespace()).join(" ")))
}

/// A field with a number, as `max_tasks: 65_536,` or `story_days: positive::<90>(),`.
fn default(line: &str) -> Option<(&str, String)> {
    let (before, value) = line.rsplit_once(": ")?;
    let digits = value.trim_start_matches("positive::<");
    let digits = digits.trim_end_matches(['>', '(', ')', ',', ' ', '}']);
    digits.replace('_', "").parse::<u64>().ok()?;
    Some((before.rsplit(' ').next()?, digits.to_owned()))
}
