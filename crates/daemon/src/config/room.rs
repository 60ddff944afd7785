//! How large an arena the limits of a process leave room for.

use rustix::process::{Resource, getrlimit};

use super::budget::read;

/// An arena takes at most a quarter of what a limit leaves. A client may map it twice, and its
/// program should keep the other half.
const SHARE: u64 = 4;

/// An arena is not made smaller than this just to leave the program its half.
const LEAST_SHARE: u64 = 48 << 20;

/// The most bytes for an arena's file, if anything but the memory limits it.
///
/// Limits are inherited, so ours stand for those of the `client`: a process id, or `self`.
pub fn arena_room(client: &str) -> Option<u64> {
    let status = read(format!("/proc/{client}/status"));
    let left = |resource, used| {
        Some(getrlimit(resource).current?.saturating_sub(bytes_in(&status, used).unwrap_or(0)))
    };
    let memory = [left(Resource::As, "VmSize:"), left(Resource::Data, "VmData:"), left_to_commit()];
    let shares = memory.into_iter().flatten().map(|left| (left / SHARE).max(LEAST_SHARE));
    shares.chain(getrlimit(Resource::Fsize).current).min()
}

/// How much more memory the kernel will commit, if overcommit is turned off.
fn left_to_commit() -> Option<u64> {
    if read("/proc/sys/vm/overcommit_memory").trim() != "2" {
        return None;
    }
    let memory = read("/proc/meminfo");
    Some(bytes_in(&memory, "CommitLimit:")?.saturating_sub(bytes_in(&memory, "Committed_AS:")?))
}

/// The bytes in a line such as `VmSize:  1024 kB`.
fn bytes_in(table: &str, key: &str) -> Option<u64> {
    let value = table.lines().find_map(|line| line.strip_prefix(key))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
