//! Replaces a file so that a failure leaves the former one whole.

#![forbid(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{self as unix, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use rustix::fs::{
    FallocateFlags, Mode, OFlags, PROC_SUPER_MAGIC, fallocate, fstatfs, openat, readlinkat,
};
use rustix::io::Errno;

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

/// For a user's file. It writes through symbolic links, and keeps the owner and the mode. A new file gets `new_mode`,
/// or else what the umask leaves.
pub fn replace(path: &Path, bytes: &[u8], new_mode: Option<u32>) -> io::Result<()> {
    let ResolvedPath { folder, name, old } = ResolvedPath::resolve(path)?;
    if let Some((old, found)) = &old
        && (!found.is_file() || is_in_proc(&folder)?)
    {
        // A device, a pipe or an open descriptor has no name to replace.
        return File::options().append(true).open(path_of(old))?.write_all(bytes);
    }
    let prepare = |file: &File| match (&old, new_mode) {
        (Some((_, found)), _) => {
            unix::fchown(file, Some(found.uid()), Some(found.gid()))?;
            file.set_permissions(found.permissions())
        }
        (None, Some(mode)) => file.set_permissions(Permissions::from_mode(mode)),
        (None, None) => Ok(()),
    };
    let mode = if old.is_some() { 0o600 } else { new_mode.unwrap_or(0o666) };
    let is_fixed = |kind| matches!(kind, ErrorKind::PermissionDenied | ErrorKind::ResourceBusy);
    let outcome = rename_over(&path_of(&folder).join(name), mode, true, |file| {
        prepare(file).and_then(|()| file.write_all(bytes))
    });
    match (outcome, old) {
        (Err(error), Some((old, _))) if is_fixed(error.kind()) => overwrite(&path_of(&old), bytes),
        // The text of this error names the draft by a path that means nothing to the user.
        (Err(error), _) if error.get_ref().is_some() => Err(error.kind().into()),
        (outcome, _) => outcome,
    }
}

/// For a file whose text goes back through [`replace`], so that no link can have another file's text copied into it.
pub fn read_to_edit(path: &Path) -> io::Result<String> {
    let (old, _) = ResolvedPath::resolve(path)?.old.ok_or(Errno::NOENT)?;
    fs::read_to_string(path_of(&old))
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

/// Leads to the open file, whatever has happened to its name.
fn path_of(handle: &File) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}

fn is_in_proc(folder: &File) -> io::Result<bool> {
    Ok(fstatfs(folder)?.f_type == PROC_SUPER_MAGIC)
}

fn look_up(folder: &File, name: &OsStr, flags: OFlags) -> io::Result<(File, Metadata)> {
    let open =
        |more| openat(folder, name, OFlags::PATH | OFlags::CLOEXEC | flags | more, Mode::empty());
    // Only a lookup that asks for a folder triggers an automount.
    let handle = File::from(open(OFlags::DIRECTORY).or_else(|_| open(OFlags::empty()))?);
    handle.metadata().map(|found| (handle, found))
}

/// Where a path leads, even if nothing is there yet. It is held by descriptors, so that no later rename changes it.
struct ResolvedPath {
    folder: File,
    name: OsString,
    old: Option<(File, Metadata)>,
}

impl ResolvedPath {
    fn resolve(path: &Path) -> io::Result<Self> {
        let caller = rustix::process::geteuid().as_raw();
        let is_stranger = |uid: u32, owner: u32| ![0, caller, owner].contains(&uid);
        let refusal = |text| Err(io::Error::new(ErrorKind::PermissionDenied, text));
        let names = |path: &Path| Vec::from_iter(path.iter().rev().map(OsStr::to_owned));
        if path.as_os_str().as_bytes().ends_with(b"/") {
            return Err(Errno::ISDIR.into());
        }
        let mut folder =
            File::from(rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
        let (mut ahead, mut link_owners) = (names(&path::absolute(path)?), Vec::new());
        while let Some(name) = ahead.pop().filter(|_| link_owners.len() <= MOST_LINKS) {
            let around = folder.metadata()?;
            let mut old = match look_up(&folder, &name, OFlags::NOFOLLOW) {
                Err(error) if error.kind() == ErrorKind::NotFound && ahead.is_empty() => None,
                entry => Some(entry?),
            };
            let is_planted = |it: &Metadata| !it.is_dir() && is_stranger(it.uid(), around.uid());
            if around.mode() & Mode::SVTX.bits() != 0 && old.iter().any(|it| is_planted(&it.1)) {
                return refusal("it is another user's file or link, in a shared folder");
            }
            if let Some((link, found)) = old.take_if(|it| it.1.is_symlink()) {
                link_owners.push(found.uid());
                if !is_in_proc(&folder)? {
                    let target = OsString::from_vec(readlinkat(link, "", Vec::new())?.into_bytes());
                    ahead.extend(names(target.as_ref()));
                    continue;
                }
                // Only the kernel can follow a link to an open descriptor, such as `/dev/stdout`.
                old = Some(look_up(&folder, &name, OFlags::empty())?);
            }
            if let Some((next, _)) = old.take_if(|_| !ahead.is_empty()) {
                folder = next;
                continue;
            }
            let owner = old.as_ref().map_or(&around, |it| &it.1).uid();
            if link_owners.iter().any(|&uid| is_stranger(uid, owner)) {
                return refusal("another user's link leads to a place that is not that user's");
            }
            return Ok(Self { folder, name, old });
        }
        Err(Errno::LOOP.into())
    }
}

/// Whether a shell would find this program. An absolute path needs no folder.
pub fn is_on_path(program: &str) -> bool {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&folders).any(|folder| folder.join(program).is_file())
}

/// The start of a file that someone else may have made, so that neither a pipe nor a device can hold the reader.
pub fn read_start(path: &Path, most_bytes: u64) -> io::Result<String> {
    if !fs::metadata(path)?.is_file() {
        return Err(ErrorKind::InvalidInput.into());
    }
    let (file, mut bytes) =
        (File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?, Vec::new());
    file.take(most_bytes).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_and_the_mode_stay_and_a_reader_keeps_the_former_text() {
        let folder = tempfile::tempdir().unwrap();
        let [link, file] = ["link", "file"].map(|name| folder.path().join(name));
        unix::symlink("file", &link).unwrap();
        replace(&link, b"first", None).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
        let reader = File::open(&file).unwrap();
        replace(&link, b"2nd", None).unwrap();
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
        replace(Path::new(&format!("/dev/fd/{}", log.as_raw_fd())), b"later", None).unwrap();
        assert_eq!(fs::read(log.path()).unwrap(), b"earlier, later");
    }

    #[test]
    fn a_file_in_a_closed_folder_is_still_written() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        fs::write(&file, "a longer text").unwrap();
        let set = |mode| fs::set_permissions(folder.path(), Permissions::from_mode(mode)).unwrap();
        set(0o500);
        let outcome = replace(&file, b"short", None);
        set(0o700);
        outcome.unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"short");
    }

    #[test]
    fn a_new_file_gets_the_given_mode_and_a_ring_of_links_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let [ring, file] = ["ring", "file"].map(|name| folder.path().join(name));
        replace(&file, b"", Some(0o666)).unwrap();
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o666);
        unix::symlink("ring", &ring).unwrap();
        assert_eq!(replace(&ring, b"", None).unwrap_err().raw_os_error(), Some(libc::ELOOP));
    }

    #[test]
    fn another_user_steers_a_write_only_to_what_is_theirs_and_not_from_a_shared_folder() {
        // Only root can make another user's files.
        if !rustix::process::geteuid().is_root() {
            return;
        }
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        let give = |name| unix::lchown(at(name), Some(4242), None).unwrap();
        ["home", "shared"].iter().for_each(|name| fs::create_dir(at(name)).unwrap());
        fs::set_permissions(at("shared"), Permissions::from_mode(0o1777)).unwrap();
        ["ours", "home/theirs", "shared/file"]
            .iter()
            .for_each(|it| fs::write(at(it), "old").unwrap());
        ["home", "home/theirs", "shared/file"].into_iter().for_each(give);
        for (link, target) in [
            ("home/out", "../ours"),
            ("home/dangling", "../new"),
            ("home/up", ".."),
            ("home/own", "theirs"),
            ("shared/link", "../home/theirs"),
        ] {
            unix::symlink(target, at(link)).unwrap();
            give(link);
        }
        for name in ["home/out", "home/dangling", "home/up/ours", "shared/file", "shared/link"] {
            for outcome in [replace(&at(name), b"new", None), read_to_edit(&at(name)).map(drop)] {
                assert!(outcome.unwrap_err().to_string().contains("another user's"), "{name}");
            }
        }
        replace(&at("home/own"), b"new", None).unwrap();
        assert_eq!(read_to_edit(&at("home/theirs")).unwrap(), "new");
        assert_eq!(at("home/theirs").metadata().unwrap().uid(), 4242);
        assert_eq!(read_to_edit(&at("ours")).unwrap(), "old");
    }
}
