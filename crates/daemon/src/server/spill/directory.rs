//! Where a spill file goes, and how large it may be.

use std::fs::{DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use brokerd_core::SPARSENESS;
use brokerd_units::format_size;
use rustix::fs::{fstatfs, fstatvfs};
use rustix::process::{Resource, getrlimit};

/// What `statfs` calls tmpfs and ramfs.
const IN_MEMORY: [u32; 2] = [libc::TMPFS_MAGIC as u32, 0x8584_58f6];

/// A twentieth of a disk is left to others, or so much.
const MOST_LEFT_FREE: u64 = 1 << 30;

/// An unlinked file in the `chosen` directory, or else in the first that will do.
pub fn create_file(chosen: Option<&Path>, state_dir: Option<&Path>) -> Result<File, String> {
    if let Some(path) = chosen {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        return made
            .and_then(|()| create_in(path))
            .map_err(|cause| format!("spill_dir {path:?}: {cause}"));
    }
    let cache = env::home_dir().map(|home| home.join(".cache"));
    let usual =
        [state_dir.map(PathBuf::from), Some(env::temp_dir()), Some("/var/tmp".into()), cache];
    let mut causes = Vec::new();
    for path in usual.into_iter().flatten() {
        match create_in(&path) {
            Ok(file) => return Ok(file),
            Err(cause) => causes.push(format!("{path:?}: {cause}")),
        }
    }
    Err(causes.join("; "))
}

fn create_in(directory: &Path) -> io::Result<File> {
    let file = tempfile::tempfile_in(directory)?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    match IN_MEMORY.contains(&(fstatfs(&file)?.f_type as u32)) {
        true => Err(io::Error::other("it is in memory, and not on a disk")),
        false => Ok(file),
    }
}

/// The bound for one of so many `files`. Unless one is `chosen`, they share half of the free space.
pub fn size_for(file: &File, chosen: Option<u64>, files: u64) -> u64 {
    let own = file.metadata().map_or(0, |it| it.blocks() * 512);
    let free = fstatvfs(file).map_or(0, |it| it.f_bavail * it.f_frsize);
    let longest = getrlimit(Resource::Fsize).current.unwrap_or(i64::MAX as u64 / 4);
    (chosen.unwrap_or((free + own) / 2) / files).min(longest / SPARSENESS)
}

/// Refuses a write that would leave the disk nearly full, whoever has filled it.
pub fn check_room(file: &File, len: u64) -> io::Result<()> {
    let disk = fstatvfs(file)?;
    let [free, all] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks * disk.f_frsize);
    match free >= len + MOST_LEFT_FREE.min(all / 20) {
        true => Ok(()),
        false => Err(io::Error::other(format!("its disk has only {} free", format_size(free)))),
    }
}
