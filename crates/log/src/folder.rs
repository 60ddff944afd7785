//! The files of one log. Tests put a folder that can lose power in place of the real one.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// A file's contents last once it is [synced](Self::sync), and its name once
/// [the names are](Self::sync_names).
pub trait Folder {
    fn path(&self) -> &Path;
    fn names(&self) -> io::Result<Vec<String>>;
    fn len(&self, name: &str) -> io::Result<u64>;
    fn read_at(&mut self, name: &str, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    /// Makes an empty file, in place of any with that name.
    fn create(&mut self, name: &str) -> io::Result<()>;
    fn write_at(&mut self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn truncate(&mut self, name: &str, len: u64) -> io::Result<()>;
    fn sync(&mut self, name: &str) -> io::Result<()>;
    fn rename(&mut self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&mut self, name: &str) -> io::Result<()>;
    fn sync_names(&mut self) -> io::Result<()>;
}

/// A real directory, which is made when its first file is.
pub struct Directory {
    path: PathBuf,
    /// The last file that was read, and the last that was written.
    open: [Option<(String, File)>; 2],
    /// Whether the two directories above it have been synced, so that its path survives a power
    /// cut.
    are_parents_synced: bool,
}

/// Makes a directory and those above it, for their owner alone, so that they outlast a power cut.
pub fn create_directory(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let parent = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    create_directory(parent)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    File::open(parent)?.sync_all()
}

/// The names in a directory, of which one that does not exist has none.
pub fn names_in(path: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect(),
    }
}

impl Directory {
    pub fn new(path: PathBuf) -> Self {
        Self { path, open: [None, None], are_parents_synced: false }
    }

    fn file(&mut self, name: &str, for_writing: bool) -> io::Result<&File> {
        let slot = &mut self.open[usize::from(for_writing)];
        let open = match slot.take().filter(|(open, _)| open == name) {
            Some(open) => open,
            None => {
                let path = self.path.join(name);
                (name.into(), File::options().read(true).write(for_writing).open(path)?)
            }
        };
        Ok(&slot.insert(open).1)
    }

    fn close(&mut self, name: &str) {
        for slot in &mut self.open {
            slot.take_if(|(open, _)| open == name);
        }
    }
}

impl Folder for Directory {
    fn path(&self) -> &Path {
        &self.path
    }

    fn names(&self) -> io::Result<Vec<String>> {
        names_in(&self.path)
    }

    fn len(&self, name: &str) -> io::Result<u64> {
        Ok(File::open(self.path.join(name))?.metadata()?.len())
    }

    fn read_at(&mut self, name: &str, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file(name, false)?.read_exact_at(bytes, offset)
    }

    fn create(&mut self, name: &str) -> io::Result<()> {
        create_directory(&self.path)?;
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        options.open(self.path.join(name)).map(drop)
    }

    fn write_at(&mut self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file(name, true)?.write_all_at(bytes, offset)
    }

    fn truncate(&mut self, name: &str, len: u64) -> io::Result<()> {
        self.file(name, true)?.set_len(len)
    }

    fn sync(&mut self, name: &str) -> io::Result<()> {
        self.file(name, true)?.sync_data()
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        self.close(from);
        self.close(to);
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        self.close(name);
        match fs::remove_file(self.path.join(name)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn sync_names(&mut self) -> io::Result<()> {
        // Whoever made them may have died before their sync, or seen it fail.
        for directory in self.path.ancestors().take(if self.are_parents_synced { 1 } else { 3 }) {
            File::open(directory)?.sync_all()?;
        }
        self.are_parents_synced = true;
        Ok(())
    }
}
