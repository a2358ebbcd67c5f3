//! Judges a program before it runs, and gives the process its new role once it does.

use guard_common::event::{STARTED_ARGUMENTS, STARTED_ENVIRONMENT, operation, ruling};
use guard_common::hash::word;
use guard_common::label::{Actor, Calls, Label, TEXT, role};
use guard_common::layout::Field;
use guard_common::marks::Marks;
use guard_common::policy::{denies, state};

use super::kernel::{
    ProbeArgs, at_most, copy_user, copy_user_string, current_task, file_type, is_root_owned,
    member, mount_namespace, repeat, typed_member,
};
use super::maps::{NAMES, entry, state, with_blank_label};
use super::subject::{self, PolicySnapshot, leave_calls, only_serves_a_call};
use super::{ProbeVerdict, path, report, task, unit, walk, watched};

/// Past this many variables, or pieces of long ones, a program counts as tampered with.
const MAX_VARIABLES: u32 = 4096;
const MAX_HOOK_COMMAND: usize = 128;
/// The starts of the variables that make a program load code of the caller's choice.
const LOADER_VARIABLES: [u64; 11] = [
    word(b"LD_"),
    word(b"GCONV_"),
    word(b"OPENSSL_"),
    word(b"NODE_OPT"),
    word(b"NODE_PAT"),
    word(b"PYTHONPA"),
    word(b"PYTHONHO"),
    word(b"PYTHONUS"),
    word(b"BASH_ENV"),
    word(b"PERL5"),
    word(b"RUBY"),
];

/// Runs for the file that was named, and again for a script's interpreter.
#[inline(always)]
pub fn check(args: ProbeArgs) -> ProbeVerdict {
    let binprm = args.get(0);
    let file: u64 = member(binprm, Field::BinprmFile);
    if state(state::HAS_UNITS) != 0
        && subject::label_of(current_task()).is_none()
        && with_blank_label(|blank| unit::enrol(blank, file)) == Some(ProbeVerdict::Deny)
    {
        return ProbeVerdict::Deny;
    }
    let Some(label) = subject::current() else { return ProbeVerdict::Allow };
    path::aim(
        label,
        operation::EXEC,
        member(file, Field::FileMnt),
        member(file, Field::FileDentry),
        file_type::REGULAR,
    );
    let verdict = path::judge(label, &PolicySnapshot::of(&label.identity.actor));
    note_program(label, binprm, file);
    if verdict == ProbeVerdict::Deny {
        forget_grant(label);
    }
    watched::expect_sockets(&mut label.scratch);
    verdict
}

/// A script is known to the fixed rules by its own name, through `env` and its interpreter, and to the baseline by the
/// interpreter's.
#[inline(never)]
fn note_program(label: &mut Label, binprm: u64, file: u64) {
    let is_interpreter = is_interpreter(binprm);
    let (found, next) = (&label.scratch.marks, &mut label.next_marks);
    if is_interpreter {
        next.actor_flags |= found.flags / Marks::ENV % 2 * Actor::IN_ENV;
    } else if label.identity.actor.flags & Actor::IN_ENV != 0 {
        *next = Marks {
            actor_flags: label.identity.actor.flags & Actor::ROOT_OWNED,
            ..label.identity.marks
        };
    } else {
        *next = Marks { actor_flags: Actor::ROOT_OWNED, ..*found };
    }
    if !is_root_owned(file) {
        next.actor_flags &= !Actor::ROOT_OWNED;
    }
    label.next_program = label.scratch.record.name;
    label.pending_dentries = [0, program_print(binprm)];
}

/// Without BPF LSM, a later script whose own check is skipped would take it over.
#[inline(always)]
fn forget_grant(label: &mut Label) {
    (label.next_marks.grantee, label.next_marks.flags) = (0, 0);
}

#[inline(always)]
fn is_interpreter(binprm: u64) -> bool {
    member::<u64>(binprm, Field::BinprmFilename) != member::<u64>(binprm, Field::BinprmInterp)
}

/// Tells the file that was judged from that of another exec. It equals no dentry's address.
#[inline(never)]
fn program_print(binprm: u64) -> u64 {
    let inode: u64 = member(member(binprm, Field::BinprmFile), Field::FileInode);
    inode | u64::from(is_interpreter(binprm))
}

/// Runs once the exec can no longer fail, and is never skipped.
#[inline(always)]
pub fn commit(_: ProbeArgs) -> ProbeVerdict {
    if let Some(label) = subject::label_of(current_task()) {
        label.identity.actor.flags |= Actor::EXECUTING;
    }
    ProbeVerdict::Allow
}

/// Runs when the new program is in place, before its first instruction.
#[inline(always)]
pub fn executed(args: ProbeArgs) {
    // It is attached twice, so it may have run already.
    let Some(label) = subject::label_of(current_task()).filter(|it| it.next_program != 0) else {
        return;
    };
    // If the check was skipped, the note is that of an earlier exec which failed.
    if state(state::DENIES) == denies::WITHOUT_LSM
        && label.pending_dentries[1] != program_print(args.get(2))
    {
        return;
    }
    label.identity.actor.flags &= !Actor::EXECUTING;
    subject::refresh(label);
    let role = next_role(label, typed_member(args.get(2), Field::BinprmArgc));
    let identity = &mut label.identity;
    identity.marks = label.next_marks;
    (identity.actor.role, identity.actor.program, identity.actor.flags) =
        (role, label.next_program, label.next_marks.actor_flags);
    label.next_program = 0;
    forget_grant(label);
    let identity = &mut label.identity;
    match role {
        role::CHANNEL | role::HOOK_SHELL => leave_calls(&mut identity.actor),
        role::RUNTIME | role::LAUNCHER => identity.runtime = identity.holder,
        _ => {}
    }
    if identity.marks.grantee != 0 && is_untampered(label) {
        label.identity.actor.flags |= Actor::UNTAMPERED;
    }
    let actor = &label.identity.actor;
    // Each program of the branch's first process is reported, since a client may start with a helper that names no call.
    if actor.pid == actor.branch && actor.calls.flags & Calls::SHARED != 0 {
        report_start(actor);
    }
}

#[inline(never)]
fn next_role(label: &mut Label, argument_count: u32) -> u32 {
    let (actor, next) = (&label.identity.actor, label.next_marks);
    let is_runtime = matches!(actor.role, role::RUNTIME | role::LAUNCHER);
    if (is_runtime || actor.role == role::HOOK_SHELL)
        && next.flags & Marks::CHANNEL != 0
        && !only_serves_a_call(actor)
    {
        return role::CHANNEL;
    }
    if !is_runtime || only_serves_a_call(actor) {
        return role::TOOL;
    }
    let is_trusted_shell =
        next.flags & Marks::SHELL != 0 && next.actor_flags & Actor::ROOT_OWNED != 0;
    if is_trusted_shell && argument_count == 3 && runs_only_a_hook(label) {
        return role::HOOK_SHELL;
    }
    let actor = &label.identity.actor;
    // Any tool can give a file that name, so it must be the same program too.
    let restarts = next.flags & Marks::RESTARTS_ITSELF != 0 && label.next_program == actor.program;
    match (actor.calls.context, next.flags & Marks::LAUNCHER != 0) {
        (0, true) => role::LAUNCHER,
        (0, false)
            if restarts || actor.role == role::LAUNCHER || actor.flags & Actor::FORKED == 0 =>
        {
            role::RUNTIME
        }
        _ => role::TOOL,
    }
}

/// The bounds of the current process's arguments and environment.
struct ArgumentBounds {
    arguments: u64,
    environment: u64,
    end: u64,
}

#[inline(always)]
fn strings() -> ArgumentBounds {
    let memory: u64 = member(current_task(), Field::TaskMm);
    ArgumentBounds {
        arguments: member(memory, Field::MmArgStart),
        environment: member(memory, Field::MmEnvStart),
        end: member(memory, Field::MmEnvEnd),
    }
}

/// The daemon lists the hooks' arguments among the names, NUL bytes and all.
#[inline(never)]
fn runs_only_a_hook(label: &mut Label) -> bool {
    let (scratch, strings) = (&mut label.scratch, strings());
    let start = strings.arguments + copy_user_string(&mut scratch.text[..TEXT], strings.arguments);
    let length = at_most::<MAX_HOOK_COMMAND>(strings.environment.wrapping_sub(start));
    copy_user(&mut scratch.text[..length], start);
    entry(NAMES.get_ptr_mut(walk::hash_text(scratch, 0, length as u64)))
        .is_some_and(|marks| marks.flags & Marks::CHANNEL != 0)
}

#[inline(never)]
fn is_untampered(label: &mut Label) -> bool {
    let (task, identity) = (current_task(), &label.identity);
    // A process that shares this one's root could change it later.
    if member::<u32>(task, Field::TaskPtrace) != 0
        || mount_namespace(task) != identity.namespace
        || task::confinement(task) != identity.confinement
        || member::<u32>(member(task, Field::TaskFs), Field::FsUsers) != 1
    {
        return false;
    }
    let (scratch, strings) = (&mut label.scratch, strings());
    scratch.literal = strings.environment;
    repeat(MAX_VARIABLES, |_| {
        if scratch.literal >= strings.end {
            return false;
        }
        let length = copy_user_string(&mut scratch.text[..TEXT], scratch.literal);
        let start = walk::word_at(scratch, 0);
        if length == 0
            || LOADER_VARIABLES
                .iter()
                .any(|name| (start ^ name) << (name.leading_zeros() / 8 * 8) == 0)
        {
            return false;
        }
        // A full buffer ends in a NUL of the helper's own, so the next piece starts at that byte.
        scratch.literal += length.min(TEXT as u64 - 1);
        true
    });
    scratch.literal >= strings.end
}

/// Under a hook, only a child's arguments and environment can tell the daemon which call it runs.
#[inline(never)]
fn report_start(actor: &Actor) {
    let strings = strings();
    report::in_place::<{ STARTED_ARGUMENTS + STARTED_ENVIRONMENT }>(
        actor,
        ruling::PRECEDENT,
        |record, text| {
            report::begin(record, operation::STARTED, 0);
            report::sign(record, actor, ProbeVerdict::Allow);
            let length =
                at_most::<STARTED_ARGUMENTS>(strings.environment.wrapping_sub(strings.arguments));
            copy_user(&mut text[..length], strings.arguments);
            record.arguments_length = length as u32;
            let length =
                at_most::<STARTED_ENVIRONMENT>(strings.end.wrapping_sub(strings.environment));
            copy_user(
                &mut text[STARTED_ARGUMENTS..STARTED_ARGUMENTS + length],
                strings.environment,
            );
            record.length = (STARTED_ARGUMENTS + length) as u32;
        },
    );
}
