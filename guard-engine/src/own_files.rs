//! The files that a session's calls have read and written. They are not stored, so after a restart they excuse nothing.

use hashbrown::HashSet;

use crate::capability::{self, Capability};
use crate::json::Node;
use crate::names::{self, Holds};

/// Of each kind. Past that, all are forgotten.
const MOST_FILES: usize = 1024;
const LONGEST_PATH: usize = 512;

#[derive(Default)]
pub struct OwnFiles {
    read: HashSet<Box<str>>,
    written: HashSet<Box<str>>,
    bytes: usize,
}

/// The file that one call is about.
#[derive(Clone)]
pub struct FileUse {
    path: Box<str>,
    is_written: bool,
}

impl FileUse {
    pub fn of(tool: &str, capability: Capability, arguments: Node) -> Option<Self> {
        let is_written = match capability {
            Capability::Read => false,
            Capability::Edit if capability::writes_text(tool) => true,
            _ => return None,
        };
        Some(Self { path: path_in(tool, arguments)?.into(), is_written })
    }

    pub fn path(&self) -> &str {
        &self.path
    }
}

pub fn path_in<'a>(tool: &str, arguments: Node<'a>) -> Option<&'a str> {
    let mut named = arguments.members().take(8).filter(|it| it.0.len() <= 64);
    let path = named.find(|(name, _)| names::holds(tool, name) == Holds::File)?.1.as_str();
    path.filter(|it| it.len() <= LONGEST_PATH)
}

impl OwnFiles {
    pub fn add(&mut self, FileUse { path, is_written }: FileUse) {
        if self.read.len().max(self.written.len()) >= MOST_FILES {
            *self = Self::default();
        }
        // A call may name what was written by its last part alone.
        let name = path.rsplit_once('/').filter(|_| is_written).map(|it| it.1.into());
        for path in name.into_iter().chain([path]) {
            let bytes = 48 + path.len();
            let is_new = if is_written { &mut self.written } else { &mut self.read }.insert(path);
            self.bytes += if is_new { bytes } else { 0 };
        }
    }

    pub fn has_read(&self, path: &str) -> bool {
        self.read.contains(path)
    }

    pub fn has_written(&self, path: &str) -> bool {
        self.written.contains(path)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
