//! Loads the probes and pins them, in place of any that are there, without a gap.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail, ensure};
use aya::maps::MapInfo;
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, CgroupSkbAttachType, Program, ProgramError};
use aya::{Btf, EbpfLoader, VerifierLogLevel};
use guard_common::event::place;
use guard_common::hash::Secret;
use guard_common::key;
use guard_common::layout::Constants;
use guard_common::policy::state;

use super::pins::{self, StateMap};
use super::{KernelSettings, btf};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/probes.o"));
const DIGEST: u64 = include!(concat!(env!("OUT_DIR"), "/probes.digest"));

pub use super::btf::VMLINUX;

pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";
const ACTIVE_MODULES: &str = "/sys/kernel/security/lsm";
const HOST_PID_NAMESPACE: u64 = 0xefff_fffc;
const TEMPORARY_FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
/// Older kernels pass what these see to `path_truncate` and `file_ioctl`.
const OPTIONAL_HOOKS: [&str; 2] = ["file_truncate", "file_ioctl_compat"];
/// The maps whose size is fixed.
const MAPS: [&str; 14] = [
    "AGENTS", "AYA_LOGS", "BLANK", "BORROWED", "COUNTERS", "GRANTS", "HOSTS", "NAMES", "OWNED",
    "REQUESTS", "SEEN", "SOCKETS", "STATE", "UNITS",
];

fn sized_maps(settings: &KernelSettings) -> [(&'static str, u32); 6] {
    [
        ("TASKS", settings.max_tasks),
        ("RULES", settings.max_rules),
        ("MARKS", settings.max_marks),
        ("ANSWERS", settings.max_addresses),
        ("OPEN_CALLS", settings.max_open_calls),
        ("EVENTS", settings.ring_kib.clamp(4, 1 << 20).next_power_of_two() * 1024),
    ]
}

/// The kernel's active security modules, if BPF is missing from them. LSM programs would load there, and never run.
pub fn modules_without_bpf() -> Option<String> {
    let modules = fs::read_to_string(ACTIVE_MODULES).ok()?;
    modules.trim().split(',').all(|module| module != "bpf").then(|| modules.trim().to_owned())
}

/// Whether this very build's probes are attached, all of them.
pub fn is_current() -> Result<bool> {
    let Some(state) = StateMap::if_pinned()? else { return Ok(false) };
    let links = fs::read_dir(pins::folder("links")).map_or(0, Iterator::count);
    Ok(state.get(state::OBJECT)? == DIGEST && state.get(state::LINKS)? == links as u64)
}

/// The pinned maps whose size is not the configured one. A map that holds labels cannot be replaced without a gap.
pub fn stale_sizes(settings: &KernelSettings) -> Vec<&'static str> {
    sized_maps(settings)
        .into_iter()
        .filter(|(name, size)| pinned_size(name).is_some_and(|pinned| pinned != *size))
        .map(|(name, _)| name)
        .collect()
}

fn pinned_size(name: &str) -> Option<u32> {
    MapInfo::from_pin(pins::map_path(name)).ok().map(|info| info.max_entries())
}

pub fn require_host_pids() -> Result<()> {
    ensure!(
        fs::metadata("/proc/self/ns/pid")?.ino() == HOST_PID_NAMESPACE,
        "turnguard is in a pid namespace of its own, where it cannot tell whose process is whose\n  fix: run it in the host's pid namespace"
    );
    Ok(())
}

pub fn load(settings: &KernelSettings) -> Result<()> {
    require_host_pids()?;
    let links = pins::folder("links");
    for folder in [&pins::folder("maps"), &links] {
        fs::create_dir_all(folder).context(
            "cannot pin the probes\n  fix: run as root, after `mount -t bpf bpf /sys/fs/bpf`",
        )?;
    }
    let secret = match StateMap::if_pinned()?.map(|state| state.secret()).transpose()? {
        Some(secret) if secret.0 != [0; 2] => secret,
        _ => Secret([pins::random()?, pins::random()?]),
    };
    let sized = sized_maps(settings);
    let [.., (ring, ring_size)] = sized;
    let constants = Constants {
        secret,
        temporary: TEMPORARY_FOLDERS
            .map(|folder| secret.path(key::place(secret, place::FILESYSTEM), folder.as_bytes())),
        ring_size: pinned_size(ring).unwrap_or(ring_size).into(),
        layout: btf::layout()?,
    };

    let btf = Btf::from_sys_fs()?;
    let mut loader = EbpfLoader::new();
    loader
        .btf(Some(&btf))
        .verifier_log_level(VerifierLogLevel::DEBUG | VerifierLogLevel::STATS)
        .override_global("CONSTANTS", &constants, true);
    for (name, size) in sized {
        loader.map_max_entries(name, size);
    }
    for name in MAPS.into_iter().chain(sized.map(|(name, _)| name)) {
        loader.map_pin_path(name, pins::map_path(name));
    }
    let mut object = loader.load(OBJECT).context("the kernel refused the probes' maps")?;
    let mut state = StateMap::open()?;
    state.set(state::SECRET, secret.0[0])?;
    state.set(state::SECRET + 1, secret.0[1])?;

    // Everything is verified before anything is attached, so a refusal leaves the old probes as they were.
    let denies = modules_without_bpf().is_none();
    let mut programs = Vec::new();
    for (name, program) in object.programs_mut() {
        if verify(name, program, &btf, denies)
            .with_context(|| format!("the kernel refused the probe {name}"))?
        {
            programs.push((name, program));
        }
    }
    for (name, program) in &mut programs {
        let link = attach(program).with_context(|| format!("cannot attach the probe {name}"))?;
        let staged = links.join(format!("{name}_new"));
        let _ = fs::remove_file(&staged);
        link.pin(&staged)?;
        fs::rename(staged, links.join(name))?;
    }
    for link in fs::read_dir(&links)? {
        let link = link?;
        if programs.iter().all(|(name, _)| link.file_name() != *name) {
            fs::remove_file(link.path())?;
        }
    }
    state.set(state::DENIES, denies.into())?;
    state.set(state::LINKS, programs.len() as u64)?;
    state.set(state::OBJECT, DIGEST)
}

/// Returns whether the program is one for this kernel.
fn verify(name: &str, program: &mut Program, btf: &Btf, denies: bool) -> Result<bool> {
    let hook = name.split_once('_').map_or(name, |(_, hook)| hook);
    let loaded = match program {
        Program::Lsm(program) if denies => program.load(hook, btf),
        Program::FEntry(program) if !denies => {
            program.load(&format!("security_{}", hook.trim_end_matches("_security")), btf)
        }
        Program::BtfTracePoint(program) => program.load(name, btf),
        Program::CgroupSkb(program) => program.load(),
        _ => return Ok(false),
    };
    match loaded {
        Ok(()) => Ok(true),
        Err(ProgramError::Btf(_)) if OPTIONAL_HOOKS.contains(&hook) => Ok(false),
        Err(ProgramError::LoadError { io_error, verifier_log }) => {
            let log = verifier_log.to_string();
            let last_lines = log.match_indices('\n').nth_back(60).map_or(0, |(at, _)| at);
            bail!("{io_error}{}", &log[last_lines..])
        }
        Err(error) => Err(error.into()),
    }
}

fn attach(program: &mut Program) -> Result<FdLink> {
    macro_rules! link {
        ($program:ident $(, $argument:expr)*) => {{
            let id = $program.attach($($argument),*)?;
            $program.take_link(id)?
        }};
    }
    Ok(match program {
        Program::Lsm(program) => link!(program).into(),
        Program::FEntry(program) => link!(program).into(),
        Program::BtfTracePoint(program) => link!(program).into(),
        Program::CgroupSkb(program) => {
            let direction = program.expected_attach_type().unwrap_or(CgroupSkbAttachType::Egress);
            // A link never displaces another program, and the kernel takes no flag to say so.
            link!(program, File::open(CGROUP_ROOT)?, direction, CgroupAttachMode::Single)
                .try_into()?
        }
        _ => bail!("it is of an unknown type"),
    })
}

/// Detaches every probe, of this release or another, and drops all labels.
pub fn unload() -> Result<()> {
    match fs::remove_dir_all(pins::ROOT) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).context("cannot unload the probes\n  fix: run this as root")
        }
        _ => Ok(()),
    }
}
