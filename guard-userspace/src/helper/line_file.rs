//! A file of lines that a log shipper follows, and that others may rotate.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

pub struct LineFile {
    pub path: PathBuf,
    open: Option<File>,
}

impl LineFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, open: None }
    }

    pub fn append(&mut self, line: &str) -> io::Result<()> {
        let mut file = match self.open.take() {
            Some(file) if self.is_at_path(&file) => file,
            _ => self.reopen()?,
        };
        file.write_all(format!("{line}\n").as_bytes())?;
        self.open = Some(file);
        Ok(())
    }

    fn is_at_path(&self, file: &File) -> bool {
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        fs::metadata(&self.path).map(identity).ok() == file.metadata().map(identity).ok()
    }

    fn reopen(&self) -> io::Result<File> {
        if let Some(folder) = self.path.parent() {
            fs::create_dir_all(folder)?;
        }
        // No link is followed, because the folder's owner could otherwise make root write to any file.
        let mut options = File::options();
        options.append(true).create(true).mode(0o640).custom_flags(libc::O_NOFOLLOW);
        let mut file = options.open(&self.path)?;
        // A full disk can leave half a line, which must not spoil the next.
        if let Some(last) = file.metadata()?.len().checked_sub(1) {
            let mut byte = [0];
            File::open(&self.path)?.read_exact_at(&mut byte, last)?;
            if byte != *b"\n" {
                file.write_all(b"\n")?;
            }
        }
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_follow_a_rotation_and_never_join_a_torn_line() {
        let folder = tempfile::tempdir().unwrap();
        let [path, rotated] = ["new", "old"].map(|name| folder.path().join(name));
        fs::write(&path, "torn").unwrap();
        let mut file = LineFile::new(path.clone());
        file.append("one").unwrap();
        fs::rename(&path, &rotated).unwrap();
        file.append("two").unwrap();
        assert_eq!(fs::read_to_string(rotated).unwrap(), "torn\none\n");
        assert_eq!(fs::read_to_string(path).unwrap(), "two\n");
    }
}
