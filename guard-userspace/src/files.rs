//! Replaces a file so that a failure leaves the former one whole.

#![forbid(unsafe_code)]

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{self as unix, MetadataExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

/// For a user's file. It writes through symbolic links, and keeps the owner and the mode.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    let target = final_name(path)?.filter(|_| old.as_ref().is_none_or(Metadata::is_file));
    let Some(target) = target else {
        // A device, a pipe or an open descriptor has no name to replace.
        return File::options().append(true).open(path)?.write_all(bytes);
    };
    let prepare = |file: &File| {
        let Some(old) = &old else { return Ok(()) };
        unix::fchown(file, Some(old.uid()), Some(old.gid()))?;
        file.set_permissions(old.permissions())
    };
    let mode = if old.is_some() { 0o600 } else { 0o666 };
    let is_fixed = |kind| matches!(kind, ErrorKind::PermissionDenied | ErrorKind::ResourceBusy);
    match rename_over(&target, mode, true, |file| {
        prepare(file).and_then(|()| file.write_all(bytes))
    }) {
        Err(error) if old.is_some() && is_fixed(error.kind()) => overwrite(&target, bytes),
        outcome => outcome,
    }
}

/// For a file of the daemon's own. With `durable`, it survives a loss of power.
pub fn replace_private(path: &Path, bytes: &[u8], durable: bool) -> io::Result<()> {
    rename_over(path, 0o600, durable, |file| file.write_all(bytes))
}

fn rename_over(
    path: &Path,
    mode: u32,
    durable: bool,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let folder = path.parent().ok_or(ErrorKind::IsADirectory)?;
    let mut builder = tempfile::Builder::new();
    let mut draft = builder.permissions(Permissions::from_mode(mode)).tempfile_in(folder)?;
    fill(draft.as_file_mut())?;
    if durable {
        draft.as_file().sync_all()?;
    }
    draft.persist(path)?;
    if durable {
        // The file is replaced by now, so a folder that cannot be read or synced is no failure.
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
    }
    Ok(())
}

/// For a file that is a mount point, belongs to another user, or lies in a folder that is closed to this one. The room
/// is secured first, so a full disk leaves it whole.
fn overwrite(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let (mut file, length) = (File::options().write(true).open(path)?, bytes.len() as u64);
    match fallocate(&file, FallocateFlags::empty(), 0, length.max(1)) {
        Ok(()) | Err(Errno::OPNOTSUPP) => {}
        Err(error) => return Err(error.into()),
    }
    file.write_all(bytes)?;
    file.set_len(length)?;
    file.sync_all()
}

/// Where the links lead, even if nothing is there yet. `None` if they lead through `/proc`, as `/dev/stdout` does.
fn final_name(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        let folder = path.parent().ok_or(ErrorKind::IsADirectory)?.canonicalize()?;
        if folder.starts_with("/proc") {
            return Ok(None);
        }
        let Ok(target) = fs::read_link(&path) else { return Ok(Some(path)) };
        path = folder.join(target);
    }
    Err(Errno::LOOP.into())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn links_and_the_mode_stay_and_a_reader_keeps_the_former_text() {
        let folder = tempfile::tempdir().unwrap();
        let [link, file] = ["link", "file"].map(|name| folder.path().join(name));
        unix::symlink("file", &link).unwrap();
        replace(&link, b"first").unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
        let reader = File::open(&file).unwrap();
        replace(&link, b"2nd").unwrap();
        assert_eq!(io::read_to_string(reader).unwrap(), "first");
        assert_eq!(fs::read(&file).unwrap(), b"2nd");
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o640);
        assert!(link.is_symlink());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }

    #[test]
    fn an_open_descriptor_is_written_to_and_not_replaced() {
        let mut log = tempfile::NamedTempFile::new().unwrap();
        log.write_all(b"earlier, ").unwrap();
        replace(Path::new(&format!("/dev/fd/{}", log.as_raw_fd())), b"later").unwrap();
        assert_eq!(fs::read(log.path()).unwrap(), b"earlier, later");
    }

    #[test]
    fn a_file_in_a_closed_folder_is_still_written() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        fs::write(&file, "a longer text").unwrap();
        let set = |mode| fs::set_permissions(folder.path(), Permissions::from_mode(mode)).unwrap();
        set(0o500);
        let outcome = replace(&file, b"short");
        set(0o700);
        outcome.unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"short");
    }
}
