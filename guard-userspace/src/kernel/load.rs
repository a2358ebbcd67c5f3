//! Loads the probes and pins them, in place of any that are there, without a gap.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use aya::maps::MapInfo;
use aya::programs::links::FdLink;
use aya::programs::{CgroupAttachMode, Program, ProgramError};
use aya::{Btf, EbpfLoader, VerifierLogLevel};
use guard_common::event::place;
use guard_common::hash::Secret;
use guard_common::key;
use guard_common::layout::Constants;
use guard_common::policy::{THREAD_WORDS, denies, state};

use super::pins::{self, StateMap};
use super::tracing_program::{LinkedObject, last_lines};
use super::without_lsm::{self, OPTIONAL_HOOKS};
use super::{KernelSettings, btf, leads, watches};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/probes.o"));
const DIGEST: u64 = include!(concat!(env!("OUT_DIR"), "/probes.digest"));

pub use super::btf::VMLINUX;
pub use super::cgroups::CGROUP_ROOT;

const ACTIVE_MODULES: &str = "/sys/kernel/security/lsm";
const HOST_PID_NAMESPACE: u64 = 0xefff_fffc;
const TEMPORARY_FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
/// The maps whose size is fixed.
const MAPS: [&str; 20] = [
    "AGENTS",
    "AYA_LOGS",
    "BLANK",
    "BORROWED",
    "COUNTERS",
    "GRANTS",
    "HOSTS",
    "NAMES",
    "OWNED",
    "POSTED",
    "PROXIED",
    "RECORDED",
    "REFUSED",
    "REQUESTS",
    "SEEN",
    "SOCKETS",
    "STATE",
    "UNITS",
    "UNWATCHED",
    "WATCHED",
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

/// The programs that are pinned as such, for the helper to attach where they are needed.
fn on_demand() -> impl Iterator<Item = &'static str> {
    watches::PROGRAMS.map(|it| it.0).into_iter().chain(leads::PROGRAMS.map(|it| it.0))
}

/// Whether this very build's probes are attached, all of them.
pub fn is_current() -> Result<bool> {
    let Some(state) = StateMap::if_pinned()? else { return Ok(false) };
    let links = fs::read_dir(pins::folder("links")).map_or(0, Iterator::count);
    Ok(on_demand().all(|name| pins::folder("programs").join(name).exists())
        && state.get(state::OBJECT)? == DIGEST
        && state.get(state::LINKS)? == links as u64)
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
    for folder in [&pins::folder("maps"), &pins::folder("programs"), &links] {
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
    let (layout, gate_fields) = btf::layout()?;
    let constants = Constants {
        secret,
        temporary: TEMPORARY_FOLDERS
            .map(|folder| secret.path(key::place(secret, place::FILESYSTEM), folder.as_bytes())),
        ring_size: pinned_size(ring).unwrap_or(ring_size).into(),
        layout,
    };

    let btf = Btf::from_sys_fs()?;
    let mut loader = EbpfLoader::new();
    loader
        .btf(Some(&btf))
        .verifier_log_level(VerifierLogLevel::DEBUG | VerifierLogLevel::STATS)
        .override_global("CONSTANTS", &constants, true);
    let has_lsm = modules_without_bpf().is_none();
    loader.map_max_entries("REFUSED", if has_lsm { 1 } else { THREAD_WORDS });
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
    let (mut on_functions, mut means) = (Vec::new(), denies::BY_LSM);
    if !has_lsm {
        let names = Vec::from_iter(object.programs().map(|(name, _)| name.to_owned()));
        let linked = LinkedObject::new(OBJECT, &object)?;
        on_functions = without_lsm::on_hooks(&linked, &names, &btf)?;
        means = denies::WITHOUT_LSM;
        match gate_fields.and_then(|()| without_lsm::under_locks(&linked, &names, &btf)) {
            Ok(programs) => on_functions.extend(programs),
            Err(error) => {
                eprintln!("without BPF LSM this kernel can only record: {error:#}");
                means = denies::NOTHING;
            }
        }
    }
    let mut programs = Vec::new();
    for (name, program) in object.programs_mut() {
        if verify(name, program, &btf, has_lsm)
            .with_context(|| format!("the kernel refused the probe {name}"))?
        {
            programs.push((name, program));
        }
    }

    for (name, program) in programs.extract_if(.., |it| on_demand().any(|name| name == it.0)) {
        pins::pin_over(&pins::folder("programs").join(name), |pin| Ok(program.pin(pin)?))?;
    }
    // The first release has these on the root, and sockets that are open now may count on that.
    watches::renew(links.join("packet_out").exists())?;
    leads::renew()?;

    let mut attached = Vec::new();
    let mut replace = |name: &str, attach_and_pin: &mut dyn FnMut(&Path) -> Result<()>| {
        attached.push(links.join(name));
        pins::pin_over(&links.join(name), attach_and_pin)
            .with_context(|| format!("cannot attach the probe {name}"))
    };
    for (name, program) in &mut programs {
        replace(name, &mut |pin| Ok(attach(program)?.pin(pin).map(drop)?))?;
    }
    for (name, program) in &on_functions {
        replace(name, &mut |pin| program.attach_and_pin(pin))?;
    }
    for link in fs::read_dir(&links)? {
        let link = link?.path();
        if !attached.contains(&link) {
            fs::remove_file(link)?;
        }
    }
    state.set(state::DENIES, means)?;
    state.set(state::LINKS, attached.len() as u64)?;
    state.set(state::OBJECT, DIGEST)
}

/// Returns whether the program is one that aya loads on this kernel.
fn verify(name: &str, program: &mut Program, btf: &Btf, has_lsm: bool) -> Result<bool> {
    let hook = name.strip_prefix("lsm_");
    let loaded = match (program, hook) {
        (Program::Lsm(program), Some(hook)) if has_lsm => program.load(hook, btf),
        (Program::BtfTracePoint(program), _) => {
            program.load(name.trim_start_matches("again_"), btf)
        }
        (Program::CgroupSkb(program), _) => program.load(),
        (Program::CgroupSock(program), _) if !has_lsm => program.load(),
        (Program::CgroupSockAddr(program), _) if !has_lsm || name.starts_with("egress_") => {
            program.load()
        }
        _ => return Ok(false),
    };
    match loaded {
        Ok(()) => Ok(true),
        Err(ProgramError::Btf(_)) if hook.is_some_and(|it| OPTIONAL_HOOKS.contains(&it)) => {
            Ok(false)
        }
        Err(ProgramError::LoadError { io_error, verifier_log }) => {
            bail!("{io_error}{}", last_lines(&verifier_log.to_string()))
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
    // A link never displaces another program, and the kernel takes no flag to say so.
    let (root, mode) = (|| File::open(CGROUP_ROOT), CgroupAttachMode::Single);
    Ok(match program {
        Program::Lsm(program) => link!(program).into(),
        Program::BtfTracePoint(program) => link!(program).into(),
        Program::CgroupSock(program) => link!(program, root()?, mode).try_into()?,
        Program::CgroupSockAddr(program) => link!(program, root()?, mode).try_into()?,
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
