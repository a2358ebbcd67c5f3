//! Labels: inherited at every fork, given and read by the daemon, dropped with the task.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::programs::LsmContext;
use guard_common::hash::chain;
use guard_common::label::{Actor, Calls, Label, LabelRequest, role};
use guard_common::layout::Field;

use super::ProbeVerdict;
use super::kernel::{ProbeArgs, current_pid, member, mount_namespace, offset, since_boot};
use super::maps::{REQUESTS, TASKS, count_loss, entry, with_blank_label};
use super::subject::{self, PolicySnapshot};

const CLONE_THREAD: u64 = 0x1_0000;

#[inline(always)]
pub fn fork(args: ProbeArgs) -> ProbeVerdict {
    let child = args.get(0);
    let is_followed = |label: &&mut Label| {
        !matches!(label.identity.actor.role, role::MARKER | role::UNSEEN_CANARY)
    };
    let Some(parent) = subject::current().filter(is_followed) else {
        // A delete that met a busy bucket can leave a dead task's label at this address.
        return forget(child);
    };
    let Some(label) = TASKS.insert(child, &*parent, 0).ok().and_then(|()| subject::label_of(child))
    else {
        let actor = &parent.identity.actor;
        count_loss(actor.agent);
        let context = LsmContext::new(args.0.cast_mut().cast());
        aya_log_ebpf::warn!(
            &context,
            "no room to label a child of process {}: raise kernel.max_tasks",
            actor.pid
        );
        return if PolicySnapshot::of(actor).is_enforcing() {
            ProbeVerdict::Deny
        } else {
            ProbeVerdict::Allow
        };
    };
    if args.get(1) & CLONE_THREAD == 0 {
        become_child(label);
    }
    ProbeVerdict::Allow
}

/// Without BPF LSM the kernel can skip [`fork`], which would leave a child with no label or with a dead task's. This is too
/// late to refuse the fork.
#[inline(always)]
pub fn settle_fork(args: ProbeArgs) -> ProbeVerdict {
    const PIDTYPE_PID: u32 = 0;
    if args.get(1) as u32 != PIDTYPE_PID {
        return ProbeVerdict::Allow;
    }
    let child = args.get(0);
    let Some(parent) = subject::current().filter(|label| label.identity.actor.role != role::MARKER)
    else {
        return forget(child);
    };
    let _ = subject::label_of(child).is_some() || TASKS.insert(child, &*parent, 0).is_ok();
    let Some(label) = subject::label_of(child) else {
        count_loss(parent.identity.actor.agent);
        return ProbeVerdict::Allow;
    };
    (label.identity, label.next_program) = (parent.identity, 0);
    if member::<u32>(child, Field::TaskTgid) != current_pid() {
        become_child(label);
    }
    ProbeVerdict::Allow
}

#[inline(always)]
fn become_child(label: &mut Label) {
    let identity = &mut label.identity;
    let actor = &mut identity.actor;
    (actor.parent, actor.pid) = (actor.pid, 0);
    actor.flags = actor.flags & !Actor::IN_ENV | Actor::FORKED;
    if actor.calls.context != 0 {
        actor.calls.flags |= Calls::INHERITED;
    }
    // A server, with whatever wraps it, shares its proxy's holder. Each child of the runtime gets its own.
    if matches!(actor.role, role::RUNTIME | role::LAUNCHER) {
        (identity.runtime, identity.holder) = (identity.holder, new_holder());
    }
}

#[inline(always)]
pub fn new_holder() -> u64 {
    // SAFETY: the helper takes no arguments.
    chain(since_boot(), unsafe { aya_ebpf::helpers::bpf_get_prandom_u32() }.into())
}

#[inline(always)]
pub fn free(args: ProbeArgs) -> ProbeVerdict {
    forget(args.get(0))
}

#[inline(always)]
fn forget(task: u64) -> ProbeVerdict {
    if subject::label_of(task).is_some() {
        let _ = TASKS.remove(task);
    }
    ProbeVerdict::Allow
}

/// Completes a label with what the kernel knows of the task.
#[inline(always)]
pub fn describe(label: &mut Label, task: u64) {
    let identity = &mut label.identity;
    identity.actor.pid = member(task, Field::TaskTgid);
    identity.actor.parent = member(member(task, Field::TaskRealParent), Field::TaskTgid);
    identity.namespace = mount_namespace(task);
    identity.root = member::<u64>(member(task, Field::TaskFs), Field::FsRootMnt)
        .wrapping_sub(offset(Field::MountMnt));
    identity.confinement = confinement(task);
}

/// Changes with a task's root folder and with its seccomp filter. Through either, its parent chooses what it loads.
#[inline(always)]
pub fn confinement(task: u64) -> u64 {
    let [mount, folder]: [u64; 2] = member(member(task, Field::TaskFs), Field::FsRootMnt);
    chain(chain(mount, folder), member(task, Field::TaskSeccompFilter))
}

/// Serves the request, if any, that the current thread left before it sent `task` signal 0.
#[inline(never)]
pub fn serve_request(task: u64) {
    let request = entry(REQUESTS.get_ptr_mut(bpf_get_current_pid_tgid() as u32));
    // The probe may be attached twice.
    let Some(request) = request.filter(|it| it.outcome == LabelRequest::UNSEEN) else { return };
    request.outcome = match subject::label_of(task) {
        Some(label)
            if label.identity.actor.role == role::MARKER
                && request.action == LabelRequest::ENROL =>
        {
            label.identity.marks = request.identity.marks;
            LabelRequest::ENROLLED
        }
        Some(label) => {
            request.identity = label.identity;
            LabelRequest::GUARDED
        }
        None if request.action == LabelRequest::ENROL => {
            let inserted = with_blank_label(|label| {
                label.identity = request.identity;
                describe(label, task);
                TASKS.insert(task, &*label, BPF_NOEXIST.into()).is_ok()
            });
            if inserted == Some(true) { LabelRequest::ENROLLED } else { LabelRequest::FULL }
        }
        None => LabelRequest::UNGUARDED,
    };
}
