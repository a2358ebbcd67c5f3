//! Finds the files that the fixed rules name, and has the probes mark their inodes.
//!
//! Names alone would miss a hard link made earlier, and the target of a symlinked `~/.ssh`. A probe computes each key,
//! because the device and inode numbers that `stat` reports differ from the kernel's on btrfs and overlayfs.

use std::collections::VecDeque;
use std::fs::{self, File, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use guard_common::label::{Actor, Identity, role};
use guard_common::marks::Marks;

use super::built_in;
use super::table::FixedRules;
use crate::kernel::gate::Gate;
use crate::kernel::request::{LabelRequests, TaskId};

/// Files past this many below one rule's folder are not marked. The folder's mark and their paths still cover them.
const MAX_FILES: usize = 512;
/// For the gate, so many entries of a workspace are looked at for credentials' names, from the top down.
const MAX_ENTRIES: usize = 20_000;
const ON_FILES: u32 =
    Marks::CREDENTIAL | Marks::PRIVATE | Marks::CONFIGURED | Marks::AUTOSTART | Marks::PROTECTED;

/// Where to look.
#[derive(Default)]
pub struct MarkScope {
    /// Also the rules' absolute paths.
    pub system: bool,
    /// Homes and workspaces.
    pub folders: Vec<PathBuf>,
    /// Those of them that are workspaces.
    pub workspaces: Vec<PathBuf>,
    /// A process's environment, which may move credentials elsewhere, and its user.
    pub environment: Option<(Vec<(String, PathBuf)>, u32)>,
}

pub struct InodeMarker {
    table: Arc<FixedRules>,
    requests: LabelRequests,
    /// While it is up, it is to hold what is found.
    gate: Option<Arc<Gate>>,
}

impl InodeMarker {
    /// Waits for the search until the deadline, since a home may be on a dead file server. The search goes on after that.
    pub fn run(
        (table, gate): (Arc<FixedRules>, Option<Arc<Gate>>),
        search: MarkScope,
        deadline: Instant,
    ) -> Result<()> {
        let mut marker = Self { table, requests: LabelRequests::open()?, gate };
        let (done, outcome) = mpsc::channel();
        // A thread cannot shed the marker's label, so the search has a thread of its own.
        thread::Builder::new()
            .name("marker".to_owned())
            .spawn(move || done.send(marker.search(&search)))?;
        outcome.recv_timeout(deadline.saturating_duration_since(Instant::now())).unwrap_or_else(|_| {
            tracing::warn!("a folder is slow to search for credentials; until that ends they are known by name only");
            Ok(())
        })
    }

    fn search(&mut self, search: &MarkScope) -> Result<()> {
        let table = Arc::clone(&self.table);
        // Whoever enrols a process chooses its folders, so only that user's files are marked through a link.
        let enroller = search.environment.as_ref().map(|(_, user)| *user);
        let owner = |folder: &Path| enroller.or_else(|| Some(fs::metadata(folder).ok()?.uid()));
        let folders: Vec<(&PathBuf, u32)> =
            search.folders.iter().filter_map(|folder| Some((folder, owner(folder)?))).collect();
        for (pattern, flags) in table.lasting.iter().filter(|(_, flags)| flags & ON_FILES != 0) {
            let relative = pattern.relative_path();
            if pattern.anchored {
                let path = Path::new("/").join(&relative);
                let home = folders.iter().find(|(folder, _)| path.starts_with(folder));
                if search.system || home.is_some() {
                    // The daemon can put links in its state folder, as a user can in a home.
                    let daemon = (flags & Marks::PRIVATE != 0).then(|| owner(&path)).flatten();
                    self.mark_tree(&path, &path, *flags, home.map(|(_, it)| *it).or(daemon))?;
                }
                continue;
            }
            for (folder, owner) in &folders {
                let path = folder.join(&relative);
                self.mark_tree(&path, &path, *flags, Some(*owner))?;
            }
            if let Some((variables, user)) = &search.environment {
                for (name, usual) in built_in::relocations() {
                    if let Some((_, moved)) =
                        variables.iter().find(|(variable, _)| variable == name)
                        && let Ok(below) = relative.strip_prefix(usual)
                    {
                        let path: PathBuf = moved.components().chain(below.components()).collect();
                        self.mark_tree(&path, &relative, *flags, Some(*user))?;
                    }
                }
            }
        }
        // Wildcards name no path to look at. The probes know them, and only a file with a second name needs a mark.
        for (folder, owner) in &folders {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_FILES) {
                if entry.metadata().is_ok_and(|found| found.is_file() && found.nlink() > 1) {
                    self.mark_tree(&entry.path(), &entry.path(), 0, Some(*owner))?;
                }
            }
            self.hold(folder);
            if self.gate.is_some() && search.workspaces.contains(folder) {
                for path in named_like_credentials(folder) {
                    self.mark_tree(&path, &path, 0, Some(*owner))?;
                }
            }
        }
        Ok(())
    }

    fn hold(&self, path: &Path) {
        let Some(gate) = &self.gate else { return };
        let handle = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path);
        if let Ok(Err(error)) = handle.map(|it| gate.hold(it)) {
            tracing::warn!("the gate cannot hold {path:?}: {error}");
        }
    }

    /// `known_as` is the path by which grants name it. Where that is not its real path, only files of `owner`, if given,
    /// are marked: otherwise anyone's `~/.aws` or `KUBECONFIG` could lead to `/usr`, and stop every agent on the host.
    fn mark_tree(
        &mut self,
        path: &Path,
        known_as: &Path,
        flags: u32,
        owner: Option<u32>,
    ) -> Result<()> {
        let mut waiting = VecDeque::from([(path.to_owned(), known_as.to_owned())]);
        for _ in 0..MAX_FILES {
            let Some((path, known_as)) = waiting.pop_front() else { break };
            // Opening a device or a pipe could have effects, so the type is checked on a handle that opens nothing.
            let Ok(handle) = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(&path)
            else {
                continue;
            };
            let Ok(found) = handle.metadata() else { continue };
            let fits = found.is_file() || (found.is_dir() && flags & Marks::FILE_ONLY == 0);
            let is_resolved = || path.canonicalize().is_ok_and(|resolved| resolved == known_as);
            if !fits || (owner.is_some_and(|owner| owner != found.uid()) && !is_resolved()) {
                continue;
            }
            // Only root can open the daemon's state or change the system's files, and the gate does not hold against root.
            if flags & Marks::PRIVATE == 0 && (flags & Marks::CREDENTIAL != 0 || owner.is_some()) {
                let opened = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
                self.hold(&opened);
                // A client renews its token by putting a new file in the old one's place.
                if let Some(folder) = path
                    .parent()
                    .filter(|_| found.is_file() && owner.is_some_and(|it| it == found.uid()))
                {
                    self.hold(folder);
                }
            }
            let marks = Marks { flags, granted: self.table.granted(&known_as), ..Marks::default() };
            let identity = Identity {
                actor: Actor { role: role::MARKER, ..Actor::default() },
                marks,
                ..Identity::default()
            };
            self.requests.enrol(TaskId::current(), identity)?;
            let _ = File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()));
            // Otherwise the next folder that this thread lists would take these marks too.
            self.requests
                .enrol(TaskId::current(), Identity { marks: Marks::default(), ..identity })?;
            if found.is_dir() && flags & (Marks::CREDENTIAL | Marks::PRIVATE) != 0 {
                let room = MAX_FILES - waiting.len();
                let entries = fs::read_dir(&path).into_iter().flatten().flatten().take(room);
                waiting
                    .extend(entries.map(|entry| (entry.path(), known_as.join(entry.file_name()))));
            }
        }
        Ok(())
    }
}

fn named_like_credentials(workspace: &Path) -> Vec<PathBuf> {
    let is_credential = built_in::credential_names();
    let (mut found, mut folders, mut room) =
        (Vec::new(), VecDeque::from([workspace.to_owned()]), MAX_ENTRIES);
    while let Some(folder) = folders.pop_front().filter(|_| room > 0) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().take(room) {
            let path = entry.path();
            room -= 1;
            match entry.file_type() {
                Ok(kind) if kind.is_dir() && !path.ends_with(".git") => folders.push_back(path),
                Ok(kind) if kind.is_file() && is_credential(&path.to_string_lossy()) => {
                    found.push(path)
                }
                _ => {}
            }
        }
    }
    found
}
