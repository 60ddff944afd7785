//! Which segments must exist. Without this, a log that lacks its oldest or newest would look whole.

use std::io;

use crate::folder::Folder;
use crate::format::MAX_NUMBER;

const PREFIX: &str = "manifest-";

/// It is kept as the name of an empty file, since a rename is atomic and works on a full disk.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Manifest {
    pub first: u64,
    pub last: u64,
    /// The least length of the last segment. It covers the messages that were copied there from
    /// segments before the first.
    pub last_len: u64,
}

impl Manifest {
    /// That of a log whose first segment is yet to be made.
    pub const EMPTY: Self = Self { first: 1, last: 0, last_len: 0 };

    /// The newest among a directory's names. A copy that was made over another may have several.
    pub fn among(names: &[String]) -> Option<Self> {
        names.iter().filter_map(|name| Self::parse(name)).max()
    }

    fn parse(name: &str) -> Option<Self> {
        let mut numbers = name.strip_prefix(PREFIX)?.split('-');
        let mut next = || numbers.next()?.parse().ok().filter(|&number| number < MAX_NUMBER);
        let manifest = Self { first: next()?, last: next()?, last_len: next()? };
        (manifest.name() == name).then_some(manifest)
    }

    pub fn name(self) -> String {
        format!("{PREFIX}{}-{}-{}", self.first, self.last, self.last_len)
    }

    /// Puts this one in place of `old`. The caller syncs the names.
    pub fn replace(self, old: Option<Self>, folder: &mut impl Folder) -> io::Result<()> {
        match old {
            Some(old) if old == self => Ok(()),
            Some(old) => match folder.rename(&old.name(), &self.name()) {
                // Someone has removed the empty file, which must not stop the log.
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                    folder.create(&self.name())
                }
                renamed => renamed,
            },
            None => folder.create(&self.name()),
        }
    }
}
