//! Keeps a guarded process from reaching the probes, the kernel or processes outside its tree.

use guard_common::event::{operation, ruling, target};
use guard_common::hash::word;
use guard_common::key;
use guard_common::label::{Actor, Label, role};
use guard_common::layout::Field;
use guard_common::policy::access;

use super::kernel::{
    OVERLAYFS_MAGIC, ProbeArgs, current_task, mount_namespace, secret, typed_member,
};
use super::subject::{self, PolicySnapshot};
use super::{ProbeVerdict, baseline, report, task};

const PTRACE_MODE_ATTACH: u64 = 2;
/// The kernel's reasons for reading a file that bring no code into it: none given, firmware, a policy and a certificate.
/// Any other counts as code, since new kernels add reasons, as 6.19 did for a compressed module.
const fn is_kernel_code(reason: u32) -> bool {
    !matches!(reason, 0 | 1 | 5 | 6)
}

#[inline(never)]
fn forbid(label: &mut Label, operation: u8, target: u8, name: u64) -> ProbeVerdict {
    let record = &mut label.scratch.record;
    report::begin(record, operation, target);
    (record.ruling, record.name) = (ruling::SELF_PROTECTION, name);
    report::conclude(label, &PolicySnapshot::of(&label.identity.actor), name)
}

/// Judges, by tool and program, something that has a kind but no target.
#[inline(always)]
pub fn judge_kind(label: &mut Label, operation: u8, access: u32, kind: u64) -> ProbeVerdict {
    let (actor, record) = (&label.identity.actor, &mut label.scratch.record);
    let policy = PolicySnapshot::of(actor);
    report::begin(record, operation, target::KIND);
    record.name = kind;
    record.ruling = baseline::ruling(
        &policy,
        baseline::permits_target(actor, &policy, actor.program, key::kind(secret(), kind)) & access
            != 0,
    );
    let target = kind ^ actor.program;
    report::conclude(label, &policy, target)
}

#[inline(always)]
fn in_own_tree(actor: &Actor, task: u64) -> Option<&'static Actor> {
    subject::label_of(task)
        .map(|label| &label.identity.actor)
        .filter(|other| other.tree == actor.tree && other.agent == actor.agent)
}

#[inline(always)]
pub fn signal(args: ProbeArgs) -> ProbeVerdict {
    let (target, is_probe) = (args.get(0), args.get(2) as u32 == 0);
    match subject::current().filter(|label| label.identity.actor.role != role::MARKER) {
        None if is_probe => task::serve_request(target),
        Some(label) if !is_probe && in_own_tree(&label.identity.actor, target).is_none() => {
            return forbid(
                label,
                operation::SIGNAL,
                target::PROCESS,
                typed_member::<u32>(target, Field::TaskTgid).into(),
            );
        }
        _ => {}
    }
    ProbeVerdict::Allow
}

#[inline(always)]
pub fn trace(args: ProbeArgs) -> ProbeVerdict {
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    let (actor, target) = (&label.identity.actor, args.get(0));
    let only_looks = args.get(1) & PTRACE_MODE_ATTACH == 0;
    // Even a look lets a tool reopen its runtime's pipes through `/proc`, and so speak as the user or as a server.
    let is_exposed = |other: &Actor| {
        (other.role == role::TOOL && other.flags & Actor::UNTAMPERED == 0)
            || actor.role == role::RUNTIME
            || (only_looks && actor.role != role::TOOL)
    };
    if in_own_tree(actor, target).is_some_and(is_exposed) {
        return ProbeVerdict::Allow;
    }
    if only_looks {
        // `ps` meets this for every process, and goes on. A refusal only hides what one user cannot see of another's.
        return report::apply(&PolicySnapshot::of(actor), ruling::SELF_PROTECTION);
    }
    forbid(
        label,
        operation::TRACE,
        target::PROCESS,
        typed_member::<u32>(target, Field::TaskTgid).into(),
    )
}

/// What is typed into a terminal would answer the agent's own question, or run in the user's shell once the agent ends.
#[inline(always)]
pub fn control_device(args: ProbeArgs) -> ProbeVerdict {
    const TIOCSTI: u32 = 0x5412;
    const TIOCLINUX: u32 = 0x541c;
    if !matches!(args.get(1) as u32, TIOCSTI | TIOCLINUX) {
        return ProbeVerdict::Allow;
    }
    match subject::current() {
        Some(label) if label.identity.actor.has_profile() => {
            forbid(label, operation::WRITE, target::KIND, word(b"keyboard"))
        }
        _ => ProbeVerdict::Allow,
    }
}

#[inline(always)]
pub fn use_bpf(_: ProbeArgs) -> ProbeVerdict {
    match subject::current() {
        Some(label) if label.identity.actor.role != role::MARKER => {
            forbid(label, operation::BPF, target::KIND, word(b"kernel"))
        }
        _ => ProbeVerdict::Allow,
    }
}

#[inline(always)]
fn load_kernel_code(reason: u64) -> ProbeVerdict {
    match subject::current() {
        Some(label) if is_kernel_code(reason as u32) => {
            forbid(label, operation::LOAD_MODULE, target::KIND, word(b"kernel"))
        }
        _ => ProbeVerdict::Allow,
    }
}

#[inline(always)]
pub fn load_kernel_file(args: ProbeArgs) -> ProbeVerdict {
    load_kernel_code(args.get(1))
}

#[inline(always)]
pub fn load_kernel_data(args: ProbeArgs) -> ProbeVerdict {
    load_kernel_code(args.get(0))
}

#[inline(always)]
pub fn change_mounts(_: ProbeArgs) -> ProbeVerdict {
    judge_mount(word(b"private"))
}

/// An overlay shows any folder's files under a path of the agent's choice, so precedent for other mounts is none for it.
#[inline(always)]
pub fn mount_filesystem(args: ProbeArgs) -> ProbeVerdict {
    let is_overlay = typed_member::<u64>(args.get(0), Field::SbMagic) == OVERLAYFS_MAGIC;
    judge_mount(if is_overlay { word(b"overlay") } else { word(b"private") })
}

/// A sandbox mounts in a namespace of its own, which needs only precedent.
#[inline(always)]
fn judge_mount(kind: u64) -> ProbeVerdict {
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    if mount_namespace(current_task()) == label.identity.namespace {
        return forbid(label, operation::MOUNT, target::KIND, word(b"host"));
    }
    judge_kind(label, operation::MOUNT, access::MOUNT, kind)
}
