//! Follows agents' processes through `/proc` on a host without the probes. It sees no effects.
//!
//! A process whose parent exits leaves the tree, so this tells honest peers apart and contains nobody.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use guard_engine::guard::{Peer, ProcessRole};
use guard_engine::ids::{AgentId, HolderId, TreeId};
use procfs::FromRead;
use procfs::process::{Process, Stat, StatFlags};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::fixed;
use super::stalls::Stalls;
use crate::clients::{self, CodingClient};

/// Pids are below `PID_MAX_LIMIT`, which is 2 to this power.
const PID_BITS: u32 = 22;

pub struct Ancestry {
    /// Keeps the roots across restarts of the daemon.
    file: PathBuf,
    roots: BTreeMap<u64, TreeRoot>,
    own_program: Option<PathBuf>,
    launchers: Vec<PathBuf>,
    units: Vec<(String, AgentId)>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct TreeRoot {
    agent: AgentId,
    channel: bool,
}

#[derive(Clone, Copy)]
struct ProcessInfo {
    pid: u32,
    parent: u32,
    /// The pid and the start time, which no later process shares.
    id: u64,
    executed: bool,
}

impl ProcessInfo {
    fn read(pid: u32) -> Option<Self> {
        let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
        let id = stat.starttime << PID_BITS | u64::from(pid);
        let executed = stat.flags & StatFlags::PF_FORKNOEXEC.bits() == 0;
        Some(Self { pid, parent: stat.ppid.cast_unsigned(), id, executed })
    }

    fn program(self) -> Option<PathBuf> {
        let link = fs::read_link(format!("/proc/{}/exe", self.pid)).ok()?;
        Some(link.to_str()?.trim_end_matches(" (deleted)").into())
    }

    /// `procfs` refuses a command line that is not UTF-8, and drops empty arguments.
    fn arguments(self) -> Vec<String> {
        let line = fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&line).split_terminator('\0').map(str::to_owned).collect()
    }

    /// The file that an interpreter runs.
    fn script(self) -> Option<PathBuf> {
        let first = self.arguments().into_iter().skip(1).find(|word| !word.starts_with('-'))?;
        Path::new(&format!("/proc/{}/cwd", self.pid)).join(first).canonicalize().ok()
    }

    fn is_shell_with_one_command(self) -> bool {
        self.program().is_some_and(|program| fixed::is_shell(&program))
            && matches!(&self.arguments()[..], [.., flags, command]
                if flags.starts_with('-') && flags.ends_with('c') && is_one_command(command))
    }

    fn is_in_cgroup(self, cgroup: &str) -> bool {
        let all = Process::new(self.pid.cast_signed()).and_then(|process| process.cgroups());
        let own = all.into_iter().flatten().find(|own| own.hierarchy == 0);
        own.map(|own| PathBuf::from(own.pathname)).is_some_and(|own| match cgroup.contains('/') {
            true => own.starts_with(Path::new("/").join(cgroup)),
            false => own.iter().any(|part| part == cgroup),
        })
    }
}

pub fn parent_of(pid: u32) -> Option<u32> {
    ProcessInfo::read(pid).map(|task| task.parent)
}

/// Unlike a pid, no later process has it.
pub fn lasting_id(pid: u32) -> Option<u64> {
    ProcessInfo::read(pid).map(|task| task.id)
}

pub fn user_of(pid: u32) -> Result<u32> {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    // `procfs` refuses a process whose name is not UTF-8.
    let real = |line: &str| line.strip_prefix("Uid:")?.split_whitespace().next()?.parse().ok();
    let uid = String::from_utf8_lossy(&status).lines().find_map(real);
    uid.with_context(|| format!("process {pid} is gone"))
}

/// The daemon can create files in the same folder, so only a file of this user's is believed.
fn read_own(path: &Path) -> Option<BTreeMap<u64, TreeRoot>> {
    let mut options = File::options();
    let file =
        options.read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path).ok()?;
    let is_own = file.metadata().ok()?.uid() == rustix::process::geteuid().as_raw();
    is_own.then(|| serde_json::from_reader(BufReader::new(file)).ok())?
}

fn is_one_command(text: &str) -> bool {
    !text.contains([';', '&', '|', '\n', '`', '(', '<', '>'])
}

impl Ancestry {
    pub fn new(file: PathBuf) -> Self {
        Self {
            roots: read_own(&file).unwrap_or_default(),
            file,
            own_program: env::current_exe().ok(),
            launchers: Vec::new(),
            units: Vec::new(),
        }
    }

    fn save(&self) -> Result<()> {
        let mut draft = NamedTempFile::new_in(self.file.parent().context("no folder")?)?;
        draft.write_all(&serde_json::to_vec(&self.roots)?)?;
        Ok(draft.persist(&self.file).map(drop)?)
    }

    /// The task and its ancestors, up to the root of its tree.
    fn lineage(&self, task: ProcessInfo) -> Option<(Vec<ProcessInfo>, TreeRoot)> {
        let mut line = Vec::new();
        for ancestor in std::iter::successors(Some(task), |task| ProcessInfo::read(task.parent)) {
            line.push(ancestor);
            if let Some(&root) = self.roots.get(&ancestor.id) {
                return Some((line, root));
            }
        }
        let (cgroup, agent) = self.units.iter().find(|(cgroup, _)| task.is_in_cgroup(cgroup))?;
        line.truncate(line.iter().take_while(|task| task.is_in_cgroup(cgroup)).count());
        Some((line, TreeRoot { agent: *agent, channel: false }))
    }

    /// How many enrolled processes it follows.
    pub fn trees(&self) -> usize {
        self.roots.len()
    }

    /// `units` holds each enrolled cgroup with its agent.
    pub fn configure(&mut self, launchers: &[String], units: Vec<(String, AgentId)>) {
        (self.launchers, self.units) =
            (launchers.iter().flat_map(fs::canonicalize).collect(), units);
    }

    pub fn enrol(&mut self, pid: u32, agent: AgentId, role: ProcessRole) -> Result<Peer> {
        let id = ProcessInfo::read(pid).with_context(|| format!("process {pid} is gone"))?.id;
        self.roots.insert(id, TreeRoot { agent, channel: role == ProcessRole::Channel });
        if let Err(error) = self.save() {
            tracing::warn!("a restart will forget process {pid}: {error}");
        }
        Ok(Peer { agent, tree: TreeId(id), role, holder: HolderId(id), runtime: HolderId(id) })
    }

    pub fn descent(&self, pid: u32) -> Result<Option<Descent>> {
        let task = ProcessInfo::read(pid).with_context(|| format!("process {pid} is gone"))?;
        let Some((mut line, root)) = self.lineage(task) else { return Ok(None) };
        let Some(top) = line.pop() else { return Ok(None) };
        let role = if root.channel { ProcessRole::Channel } else { ProcessRole::Runtime };
        let (tree, holder, runtime) = (TreeId(top.id), HolderId(task.id), HolderId(top.id));
        let peer = Peer { agent: root.agent, tree, role, holder, runtime };
        let (own_program, launchers) = (self.own_program.clone(), self.launchers.clone());
        Ok(Some(Descent { peer, top, line, own_program, launchers }))
    }

    pub fn forget_ended(&mut self) {
        let pid = |id: u64| (id & ((1 << PID_BITS) - 1)) as u32;
        self.roots.retain(|&id, _| ProcessInfo::read(pid(id)).is_some_and(|task| task.id == id));
    }
}

/// How a process descends from the root of its tree, with all that its role depends on, so that no lock is held for that.
pub struct Descent {
    /// With the root's role.
    peer: Peer,
    top: ProcessInfo,
    /// From the process up to the root's child.
    line: Vec<ProcessInfo>,
    own_program: Option<PathBuf>,
    launchers: Vec<PathBuf>,
}

impl Descent {
    /// A process whose ancestors cannot be read in time gets the role with the fewest rights.
    pub fn into_peer(self, stalls: &Stalls) -> Peer {
        if self.line.is_empty() {
            return self.peer;
        }
        let tool = Peer { role: ProcessRole::Tool, ..self.peer };
        stalls.attempt(tool.agent, move || self.follow()).unwrap_or(tool)
    }

    fn follow(&self) -> Peer {
        let (mut peer, mut parent) = (self.peer, self.top);
        let mut below_runtimes_shell = false;
        for &child in self.line.iter().rev() {
            if child.executed {
                let below_runtime = peer.role == ProcessRole::Runtime;
                peer.role = if (below_runtime || below_runtimes_shell) && self.is_ours(child) {
                    ProcessRole::Channel
                } else if below_runtime && self.launches(parent, child) {
                    ProcessRole::Runtime
                } else {
                    ProcessRole::Tool
                };
                below_runtimes_shell = below_runtime && child.is_shell_with_one_command();
            }
            if peer.role == ProcessRole::Runtime {
                peer.runtime = HolderId(child.id);
            }
            parent = child;
        }
        peer
    }

    fn launches(&self, parent: ProcessInfo, child: ProcessInfo) -> bool {
        let script = parent.script();
        let is_launcher = |client: &CodingClient, script: &PathBuf| match client.relaunching_package
        {
            // Its tools are its children too, so only a child that runs the same script is the runtime.
            Some(package) => {
                script.to_string_lossy().contains(package)
                    && child.script().as_ref() == Some(script)
            }
            None => (client.launchers.split_whitespace())
                .any(|pattern| script.ends_with(pattern.trim_start_matches("**/"))),
        };
        script.iter().any(|script| clients::ALL.iter().any(|client| is_launcher(client, script)))
            || script.iter().chain(&parent.program()).any(|path| self.launchers.contains(path))
    }

    fn is_ours(&self, task: ProcessInfo) -> bool {
        self.own_program.is_some() && task.program() == self.own_program
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_process_whose_name_and_arguments_are_not_utf8_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let name = OsStr::from_bytes(b"a) \xff (b");
        std::os::unix::fs::symlink("/bin/sh", folder.path().join(name)).unwrap();
        let mut shell = Command::new(folder.path().join(name));
        shell
            .args(["-c", "echo; read line"])
            .arg(name)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = shell.spawn().unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        let task = ProcessInfo::read(child.id()).unwrap();
        assert_eq!((task.parent, task.executed), (std::process::id(), true));
        assert_eq!(task.arguments()[3], "a) \u{fffd} (b");
        assert_eq!(user_of(child.id()).unwrap(), rustix::process::getuid().as_raw());
        child.wait().unwrap();
    }

    #[test]
    fn a_child_of_the_runtime_is_a_tool_while_its_agents_reads_are_stuck() {
        let (folder, agent) = (tempfile::tempdir().unwrap(), AgentId(1));
        let mut ancestry = Ancestry::new(folder.path().join("trees.json"));
        ancestry.enrol(std::process::id(), agent, ProcessRole::Runtime).unwrap();
        ancestry.configure(&[env::current_exe().unwrap().display().to_string()], Vec::new());
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let descent = |pid| ancestry.descent(pid).unwrap().unwrap();
        let (stalls, mut held) = (Stalls::default(), Vec::new());
        while stalls.attempt(agent, || ()).is_some() {
            let (hold, released) = std::sync::mpsc::channel::<()>();
            held.push(hold);
            stalls.attempt(agent, move || released.recv());
        }
        assert_eq!(descent(child.id()).follow().role, ProcessRole::Runtime);
        assert_eq!(descent(child.id()).into_peer(&stalls).role, ProcessRole::Tool);
        assert_eq!(descent(std::process::id()).into_peer(&stalls).role, ProcessRole::Runtime);
        child.wait().unwrap();
    }
}
