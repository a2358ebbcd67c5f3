//! Reads the documents that the offline commands are given.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

use crate::channel::json;

const MAX_INPUT: u64 = 256 << 20;

/// The text of a file or, for `-`, of standard input.
pub fn text(path: &Path) -> Result<String> {
    let name = name(path);
    let source: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).with_context(|| format!("cannot open {name}"))?)
    };
    let mut source = source.take(MAX_INPUT);
    let text = io::read_to_string(&mut source).with_context(|| format!("cannot read {name}"))?;
    ensure!(source.limit() > 0, "{name} is larger than the {} MiB that are read", MAX_INPUT >> 20);
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// `shape` tells the user what was expected.
pub fn document<T: DeserializeOwned>(path: &Path, shape: &str) -> Result<T> {
    json::parse(text(path)?.as_bytes()).and_then(serde_json::from_value).map_err(|error| {
        anyhow::anyhow!("cannot use {}: {error}\n  fix: give it {shape}", name(path))
    })
}

fn name(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { path.display().to_string() }
}
