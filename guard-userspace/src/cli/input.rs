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
    String::from_utf8(bytes(path)?).with_context(|| format!("cannot read {}", name(path)))
}

/// Without a byte order mark.
pub fn bytes(path: &Path) -> Result<Vec<u8>> {
    let name = name(path);
    let source: Box<dyn Read> = if path == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path).with_context(|| format!("cannot open {name}"))?)
    };
    let mut source = source.take(MAX_INPUT);
    let mut bytes = Vec::new();
    source.read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
    ensure!(source.limit() > 0, "{name} is larger than the {} MiB that are read", MAX_INPUT >> 20);
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).map(Vec::from).unwrap_or(bytes))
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
