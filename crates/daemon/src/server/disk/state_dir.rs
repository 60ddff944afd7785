//! The state directory: its lock, and where each namespace's log lies in it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf, absolute};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{Access, FlockOperation, access, flock};
use rustix::io::Errno;

use crate::server::Error;
use crate::server::error::Context;
use brokerd_log::{create_directory, names_in};

/// The directory that has a log for each namespace.
const LOGS: &str = "queues";

/// The longest name of a log's directory, which leaves room for what a salvage adds.
const MAX_NAME_BYTES: usize = 220;

/// A daemon holds its lock for a moment after its supervisor has been killed.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

pub(in crate::server) struct StateDir {
    pub path: PathBuf,
    /// The directory itself. It stays locked while any copy of this descriptor is open.
    lock: File,
}

impl StateDir {
    /// Makes the directory if need be, and locks it.
    pub fn lock(path: &Path) -> Result<Self, Error> {
        let open = || -> io::Result<_> {
            create_directory(path)?;
            Ok((absolute(path)?, File::open(path)?))
        };
        let (path, lock) = open().cannot(format!("make the state directory {path:?}"))?;
        let started = Instant::now();
        let locked = loop {
            match flock(&lock, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::WOULDBLOCK) if started.elapsed() < LOCK_TIMEOUT => {
                    thread::sleep(Duration::from_millis(10));
                }
                locked => break locked,
            }
        };
        if locked == Err(Errno::WOULDBLOCK) {
            return Err(Error::new(format!(
                "another daemon is using the state directory {path:?}; stop it, or give this one a \
                 directory of its own"
            )));
        }
        locked.cannot(format!("lock the state directory {path:?}"))?;
        access(&path, Access::WRITE_OK).cannot(format!("write in the state directory {path:?}"))?;
        Ok(Self { path, lock })
    }

    /// Takes over the lock of an earlier daemon, if it is on this directory.
    pub fn adopt(path: &Path, lock: OwnedFd) -> Option<Self> {
        let (path, lock) = (absolute(path).ok()?, File::from(lock));
        let (wanted, locked) = (path.metadata().ok()?, lock.metadata().ok()?);
        ((wanted.dev(), wanted.ino()) == (locked.dev(), locked.ino()))
            .then_some(Self { path, lock })
    }

    /// The directories of all logs. What a salvage has set aside has a dot in its name.
    pub(super) fn logs(&self) -> Result<Vec<PathBuf>, Error> {
        let parent = self.path.join(LOGS);
        let mut names = names_in(&parent).cannot(format!("read {parent:?}"))?;
        names.sort();
        Ok(names.iter().filter(|name| !name.contains('.')).map(|name| parent.join(name)).collect())
    }

    /// Tells the operator of queues that nobody will serve.
    pub fn warn_of_others<'n>(&self, namespaces: impl Iterator<Item = &'n str>) {
        let served: Vec<PathBuf> = namespaces.map(|name| log_path(&self.path, name)).collect();
        for path in self.logs().iter().flatten().filter(|path| !served.contains(path)) {
            tracing::warn!("leaving {path:?} alone, as its namespace is not in the config");
        }
    }
}

impl AsFd for StateDir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }
}

pub(super) fn log_path(state_dir: &Path, namespace: &str) -> PathBuf {
    state_dir.join(LOGS).join(directory_name(namespace))
}

/// A namespace's name may have any printable character, and a directory's only a few.
fn directory_name(namespace: &str) -> String {
    let escape = |byte: u8| match byte {
        b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'_' => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    };
    let name: String = namespace.bytes().map(escape).collect();
    if name.len() <= MAX_NAME_BYTES {
        return name;
    }
    format!("{}~{:08X}", &name[..MAX_NAME_BYTES - 9], crc32fast::hash(namespace.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::directory_name;

    #[test]
    fn any_namespace_has_a_directory_of_its_own() {
        assert_eq!(directory_name("team-1"), "team-1");
        assert_eq!(directory_name("../é"), "%2E%2E%2F%C3%A9");
        let [a, b] = ["a", "b"].map(|end| directory_name(&("é".repeat(99) + end)));
        assert!(a != b && a.len() == 220);
    }
}
