//! Searches homes and workspaces for credentials and, without BPF LSM, keeps what it finds at the gate.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use guard_common::label::role;

use super::{ENROLMENT_SEARCH, Probes, within};
use crate::kernel::fixed::{InodeMarker, MarkScope};
use crate::kernel::gate::Gate;
use crate::kernel::mode::{self, Coverage};
use crate::kernel::{ancestry, folders};
use crate::locks::locked;
use crate::paths;

/// How long a start or a reload waits for the search for credentials.
const SYSTEM_SEARCH: Duration = Duration::from_secs(10);

/// The home and the workspace of a process that is about to be enrolled.
pub struct AgentFolders {
    pub home: Option<PathBuf>,
    pub workspace: Option<PathBuf>,
}

#[derive(Default)]
pub struct GateState {
    /// Made when it is first needed, and then kept.
    gate: Option<Arc<Gate>>,
    is_up: bool,
}

impl Probes {
    fn mark(&self, scope: MarkScope, deadline: Instant) -> Result<()> {
        let state = locked(&self.gate);
        let gate = state.gate.clone().filter(|_| state.is_up);
        drop(state);
        InodeMarker::run((self.fixed(), gate), scope, deadline)
    }

    pub(super) fn search_host(&self) -> Result<()> {
        let workspaces = locked(&self.source).workspaces.clone();
        let folders = [&locked(&self.homes)[..], &workspaces].concat();
        let scope = MarkScope { system: true, folders, workspaces, environment: None };
        self.mark(scope, Instant::now() + SYSTEM_SEARCH)
    }

    /// Without BPF LSM, has the gate up while the host enforces or is about to, and down otherwise, so that audit makes
    /// no process wait. Says whether it is up, for which it has searched the host.
    pub fn follow_mode(&self) -> bool {
        let follow = || {
            let flag = File::options()
                .read(true)
                .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
                .open(paths::enforce_flag());
            let mut state = locked(&self.gate);
            if flag.is_err() && !mode::is_enforcing()? {
                state.is_up = false;
                state.gate.as_deref().map(Gate::release_all).transpose()?;
                return anyhow::Ok(false);
            }
            let gate = state.gate.clone().map_or_else(|| Gate::new().map(Arc::new), Ok)?;
            *state = GateState { gate: Some(Arc::clone(&gate)), is_up: true };
            drop(state);
            self.search_host()?;
            self.search_for_running_agents()?;
            flag.into_iter().try_for_each(|flag| gate.hold(flag))?;
            Ok(true)
        };
        matches!(self.coverage, Coverage::WithoutLsm { .. })
            && follow()
                .inspect_err(|error| tracing::error!("the gate is not up: {error:#}"))
                .unwrap_or(false)
    }

    /// The gate's marks end with the helper, and in audit there are none.
    fn search_for_running_agents(&self) -> Result<()> {
        let mut searched = HashSet::new();
        for (pid, identity) in mode::guarded_processes()? {
            let current = || {
                fs::read_link(format!("/proc/{pid}/cwd"))
                    .ok()
                    .filter(|_| identity.actor.role == role::RUNTIME)
            };
            let Some(workspace) = self.workspace_of(pid, &identity).or_else(current) else {
                continue;
            };
            if searched.insert((identity.home, workspace.clone())) {
                // The process may end meanwhile.
                let _ = self.search(pid, workspace);
            }
        }
        Ok(())
    }

    /// Finds a process's folders and marks the credentials in them.
    pub(super) fn search(&self, pid: u32, workspace: PathBuf) -> Result<AgentFolders> {
        let (uid, homes) = (ancestry::user_of(pid)?, locked(&self.homes).clone());
        let find = move || {
            let (variables, own_home) = (folders::path_variables(pid), folders::home_of(uid));
            let named = variables.iter().find(|(name, _)| name == "HOME");
            let home = named.and_then(|(_, home)| folders::as_home(home)).or(own_home.clone());
            let mut folders: Vec<PathBuf> = home.iter().chain(&own_home).cloned().collect();
            let is_workspace =
                [&folders, &homes].iter().all(|it| folders::may_be_workspace(&workspace, it));
            let workspace = is_workspace.then_some(workspace);
            folders.extend(workspace.clone());
            folders.dedup();
            let workspaces = Vec::from_iter(workspace.clone());
            let scope = MarkScope {
                system: false,
                folders,
                workspaces,
                environment: Some((variables, uid)),
            };
            (AgentFolders { home, workspace }, scope, own_home)
        };
        let deadline = Instant::now() + ENROLMENT_SEARCH;
        let fix = "fix: check the name service, and the file system of the home";
        let (found, scope, own_home) = within(ENROLMENT_SEARCH, find)
            .with_context(|| format!("cannot find the user's home in time\n  {fix}"))?;
        own_home.map_or(Ok(()), |home| self.meet_home(home))?;
        self.mark(scope, deadline).map(|()| found)
    }
}
