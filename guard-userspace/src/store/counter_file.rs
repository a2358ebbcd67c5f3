//! A number that is kept outside the database, to tell at a start what that has lost.
//!
//! It is the name of an empty file, which needs no free block, so it advances on a full disk too.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// The id of the latest story, stored or not.
pub const LAST_STORY: &str = "last-story";
/// How many transactions the database has taken.
pub const LAST_WRITE: &str = "last-write";

pub struct CounterFile {
    folder: PathBuf,
    name: &'static str,
    value: u64,
}

impl CounterFile {
    pub fn open(folder: &Path, name: &'static str) -> Self {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let mut values = Vec::from_iter(entries.filter_map(|entry| {
            entry.file_name().to_str()?.strip_prefix(name)?.strip_prefix('.')?.parse::<u64>().ok()
        }));
        values.sort_unstable();
        let counter = Self { folder: folder.to_owned(), name, value: values.pop().unwrap_or(0) };
        values.into_iter().for_each(|value| _ = fs::remove_file(counter.path(value)));
        counter
    }

    fn path(&self, value: u64) -> PathBuf {
        self.folder.join(format!("{}.{value}", self.name))
    }

    pub fn get(&self) -> u64 {
        self.value
    }

    pub fn set(&mut self, value: u64) {
        let (from, to) = (self.path(self.value), self.path(value));
        if value != self.value && (fs::rename(from, &to).is_ok() || File::create(to).is_ok()) {
            self.value = value;
        }
    }

    pub fn raise(&mut self, value: u64) {
        self.set(self.value.max(value));
    }
}
