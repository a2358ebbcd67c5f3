//! Takes from the daemon all that it does not need, before it reads its configuration, its state or any agent's text.
//!
//! Credentials belong to a thread, so this runs while there is only one, and later threads inherit them.

mod folders;
mod reading;

use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::process::{Gid, Resource, Rlimit, Uid, geteuid, getrlimit, setrlimit};
use rustix::thread::{self as credentials, CapabilitySet, CapabilitySets};

use crate::{paths, users};

/// Past this much data the daemon aborts. The unit's `MemoryMax` is higher, so the probes' maps can always grow.
const MAX_MEMORY: u64 = 3 << 30;

#[derive(Clone, Copy)]
struct Account {
    user: Uid,
    group: Gid,
}

const ROOT: Account = Account { user: Uid::ROOT, group: Gid::ROOT };

/// Returns a warning for what could not be taken. It fails only if it is left halfway.
pub fn confine() -> Result<Option<String>> {
    let Rlimit { current, maximum } = getrlimit(Resource::Data);
    let lower = |limit: Option<u64>| Some(limit.unwrap_or(MAX_MEMORY).min(MAX_MEMORY));
    setrlimit(Resource::Data, Rlimit { current: lower(current), maximum: lower(maximum) })?;
    if !geteuid().is_root() {
        return shed(None).map(|()| None);
    }
    // A private instance keeps its user, because no other may be able to reach its folder.
    let mut no_account = None;
    if !paths::is_private() {
        let own = account().and_then(|it| folders::hand_over(it).and_then(|()| rehearse(Some(it))));
        match own {
            Ok(own) => return shed(own).and_then(|()| reading::restrict()).map(|()| None),
            Err(cause) => no_account = Some(cause),
        }
        // If this fails and it matters, so does the next rehearsal.
        let _ = folders::hand_over(ROOT);
    }
    let (kept, cause) = match rehearse(None) {
        Ok(own) => shed(own).map(|()| ("", no_account))?,
        Err(cause) => (", with root's capabilities", no_account.or(Some(cause))),
    };
    let fix =
        "install the package's turnguard.service, and let the daemon's user reach its folders";
    Ok(cause.map(|cause| {
        format!("the daemon could not drop its privileges, and parses agents' text as root{kept}: {cause:#}. To mend it, {fix}")
    }))
}

fn account() -> Result<Account> {
    let (user, group) = users::daemon_account()
        .with_context(|| format!("there is no user {}", users::DAEMON_USER))?;
    Ok(Account { user: Uid::from_raw(user), group: Gid::from_raw(group) })
}

/// There is no way back, so a thread that then ends tries it first.
fn rehearse(account: Option<Account>) -> Result<Option<Account>> {
    let nearest = |folder: PathBuf| folder.ancestors().find(|it| it.exists()).map(Path::to_owned);
    let folders = [paths::state_folder(), paths::run_folder()].map(nearest);
    let rehearsal = thread::Builder::new().spawn(move || {
        shed(account)?;
        folders.iter().flatten().try_for_each(|folder| {
            accessat(CWD, folder, Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS)
                .with_context(|| format!("it could not use {}", folder.display()))
        })
    })?;
    rehearsal.join().map_err(|_| anyhow!("the rehearsal failed"))?.map(|()| account)
}

/// Without an account, the user stays the same.
fn shed(account: Option<Account>) -> Result<()> {
    credentials::set_no_new_privs(true)?;
    if credentials::capabilities(None)?.effective.contains(CapabilitySet::SETPCAP) {
        // The kernel refuses the first number past those that it knows.
        let mut each = (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
        each.all(|it| credentials::remove_capability_from_bounding_set(it).is_ok());
    }
    if let Some(Account { user, group }) = account {
        credentials::set_thread_groups(&[])
            .and_then(|()| credentials::set_thread_res_gid(group, group, group))
            .and_then(|()| credentials::set_thread_res_uid(user, user, user))
            .with_context(|| format!("it cannot become user {}", user.as_raw()))?;
    }
    let [effective, permitted, inheritable] = [CapabilitySet::empty(); 3];
    Ok(credentials::set_capabilities(None, CapabilitySets { effective, permitted, inheritable })?)
}
