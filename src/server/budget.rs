//! The budget of a daemon that was given none.

use std::fs;
use std::path::Path;

/// Half of the tighter of the machine's memory and this process's cgroup limits.
pub(super) fn default_budget() -> u64 {
    let machine = rustix::system::sysinfo();
    let ram = machine.totalram as u64 * u64::from(machine.mem_unit);
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(Path::new("/sys/fs/cgroup"), &membership).map_or(ram, |limit| limit.min(ram)) / 2
}

/// The least memory limit of any group that `membership` names, or of any group above one.
fn cgroup_limit(root: &Path, membership: &str) -> Option<u64> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (root.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let read = |group: &Path| {
            fs::read_to_string(mount.join(group).join(file)).ok()?.trim().parse().ok()
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    membership.lines().filter_map(limit_of).min()
}
