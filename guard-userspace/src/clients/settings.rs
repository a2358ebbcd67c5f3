//! A client's settings, as far as they decide whether it runs a hook.

use std::path::{Path, PathBuf};

use serde_json::Value;

/// Which settings hold a hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookScope {
    System,
    User,
    /// Those that `turnguard run` gives on the command line.
    Run,
}

pub struct SettingsFiles<'a> {
    /// The folder of the user's settings.
    pub folder: PathBuf,
    /// Where the client starts, if that is known.
    pub project: Option<PathBuf>,
    /// A JSON or TOML file, or the files of a folder as a list. Null if there is none.
    pub read: &'a dyn Fn(&Path) -> Value,
}

impl SettingsFiles<'_> {
    /// The setting at `pointer` in the first of the files that has it, with that file's path.
    pub(super) fn first(
        &self,
        files: impl IntoIterator<Item = PathBuf>,
        pointer: &str,
    ) -> Option<(Value, String)> {
        files.into_iter().find_map(|file| {
            let read = (self.read)(&file);
            let layers = read.as_array().map_or(std::slice::from_ref(&read), Vec::as_slice);
            let value = layers.iter().rev().find_map(|layer| layer.pointer(pointer))?;
            Some((value.clone(), file.display().to_string()))
        })
    }

    pub(super) fn in_project(&self, name: &str) -> Option<PathBuf> {
        Some(self.project.as_ref()?.join(name))
    }
}
