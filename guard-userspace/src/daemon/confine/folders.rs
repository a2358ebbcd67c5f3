//! Gives the daemon's user its two folders, whose files may be root's from an earlier release or a restored backup.
//!
//! That user may have put anything there, so no link is followed and no file with a second name changes hands.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, chownat, fchown, fstat, openat};
use rustix::process::Uid;

use super::Account;
use crate::paths;

const MAX_DEPTH: usize = 4;

pub fn hand_over(account: Account) -> Result<()> {
    let (state, run) = (paths::state_folder(), paths::run_folder());
    let failure = |folder: &Path| format!("it cannot be given {}", folder.display());
    give(&state, (account.user, 0o700), account, &[]).with_context(|| failure(&state))?;
    // The folder stays root's and is sticky, so the daemon can make its sockets there and cannot remove root's files.
    let (flag, trees) = (paths::enforce_flag(), paths::trees());
    give(&run, (Uid::ROOT, 0o1775), account, &[flag.file_name(), trees.file_name()])
        .with_context(|| failure(&run))
}

fn give(path: &Path, own: (Uid, u32), account: Account, but: &[Option<&OsStr>]) -> Result<()> {
    let (owner, mode) = own;
    path.parent().map(fs::create_dir_all).transpose()?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let folder = File::open(path)?;
    folder.set_permissions(Permissions::from_mode(mode))?;
    give_entries(folder.as_fd(), account, but, MAX_DEPTH)?;
    Ok(fchown(&folder, Some(owner), Some(account.group))?)
}

fn give_entries(
    folder: BorrowedFd,
    account: Account,
    but: &[Option<&OsStr>],
    depth: usize,
) -> Result<()> {
    let listing = openat(folder, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    for entry in Dir::new(listing)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." || but.contains(&Some(name)) {
            continue;
        }
        // The checks and the change are made on one handle, so nothing can be swapped between them.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let Ok(handle) = openat(folder, name, flags, Mode::empty()) else { continue };
        let found = fstat(&handle)?;
        match FileType::from_raw_mode(found.st_mode) {
            FileType::Directory if depth > 0 => {
                give_entries(handle.as_fd(), account, &[], depth - 1)?
            }
            FileType::RegularFile | FileType::Socket if found.st_nlink == 1 => {}
            _ => continue,
        }
        chownat(&handle, "", Some(account.user), Some(account.group), AtFlags::EMPTY_PATH)?;
    }
    Ok(())
}
