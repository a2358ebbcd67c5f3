//! Edits to agents' configuration that put a channel in, or take it out. Comments, order and layout stay.

pub mod hooks;
pub mod in_force;
pub mod servers;

use anyhow::{Context, Result};
use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstObject, CstRootNode};

/// Returns `text` as `change` leaves it. Empty text is an empty object.
fn edit_json(text: &str, change: impl FnOnce(&CstObject) -> Result<()>) -> Result<String> {
    let root = CstRootNode::parse(text, &ParseOptions::default()).context("it is not JSON")?;
    let object = root.object_value_or_create().context("it is not a JSON object")?;
    let before = root.to_serde_value();
    change(&object)?;
    Ok(if root.to_serde_value() == before { text.into() } else { root.to_string() })
}

fn text_of(object: &CstObject, name: &str) -> Option<String> {
    object.get(name)?.value()?.as_string_lit()?.decoded_value().ok()
}
