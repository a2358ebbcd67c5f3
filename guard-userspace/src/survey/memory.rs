//! What one user's surveys keep between runs, in a folder that no agent can write.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use guard_engine::profile::Endpoint;
use serde::{Deserialize, Serialize};

use super::registries::Registries;
use super::{shown, warn};
use crate::files;
use crate::report::inert;

const FILE: &str = ".local/state/turnguard/surroundings.json";
const VERSION: u32 = 1;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Remote {
    /// As `host/path`.
    pub name: String,
    pub endpoint: Endpoint,
}

#[derive(Default, Serialize, Deserialize)]
pub struct SurveyMemory {
    version: u32,
    pub registries: Option<Registries>,
    /// By workspace and by git folder, as they were before any agent ran there.
    pub remotes: BTreeMap<PathBuf, BTreeSet<Remote>>,
    /// Absent when it cannot be read. No remote is trusted then, and the file is left as it is.
    #[serde(skip)]
    file: Option<(PathBuf, Vec<u8>)>,
}

impl SurveyMemory {
    pub fn open(home: &Path) -> Self {
        let path = home.join(FILE);
        let bytes = fs::read(&path).unwrap_or_default();
        let known = match path.exists() {
            true => serde_json::from_slice(&bytes).ok().filter(|it: &Self| it.version == VERSION),
            false => Some(Self { version: VERSION, ..Self::default() }),
        };
        let Some(known) = known else {
            warn(format!(
                "{} is damaged or of a later release, so no remote is trusted\n  fix: check each project's remotes, and delete it",
                shown(&path)
            ));
            return Self::default();
        };
        Self { file: Some((path, bytes)), ..known }
    }

    /// A repository inside one that is known may be the agent's own clone, so it has that one's remotes.
    pub fn trusted_remotes<'a>(
        &mut self,
        workspace: &Path,
        git_folder: Option<&Path>,
        present: impl Iterator<Item = &'a Remote>,
    ) -> BTreeSet<Remote> {
        let present = BTreeSet::from_iter(present.cloned());
        let earlier = workspace.ancestors().chain(git_folder).find_map(|it| self.remotes.get(it));
        let first = earlier
            .cloned()
            .unwrap_or_else(|| if self.file.is_some() { present.clone() } else { BTreeSet::new() });
        for new in present.difference(&first).filter(|_| self.file.is_some()) {
            warn(format!(
                "the remote {} was added after an agent first ran here, so the agent must ask to reach it",
                inert::line(&new.name)
            ));
        }
        for path in [workspace].into_iter().chain(git_folder) {
            self.remotes.entry(path.to_owned()).or_insert_with(|| first.clone());
        }
        first
    }

    pub fn save(mut self) {
        let Some((path, before)) = self.file.take() else { return };
        // Another run may have added a workspace meanwhile.
        let others = fs::read(&path)
            .ok()
            .filter(|it| *it != before)
            .and_then(|it| serde_json::from_slice::<Self>(&it).ok());
        self.remotes.extend(others.into_iter().flat_map(|it| it.remotes));
        self.remotes.retain(|folder, _| folder.exists());
        let write = || {
            let bytes = serde_json::to_vec(&self)?;
            path.parent().map(fs::create_dir_all).transpose()?;
            if bytes == before { Ok(()) } else { files::replace_private(&path, &bytes, false) }
        };
        if let Err(cause) = write() {
            warn(format!(
                "cannot write {}: {cause}. The next run will trust the remotes that it finds",
                shown(&path)
            ));
        }
    }
}
