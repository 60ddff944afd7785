//! Which budgets a daemon takes, and the one that it has if it was given none.

use std::fs;
use std::path::{Path, PathBuf};

use brokerd_protocol::limits::{MAX_BUDGET_BYTES, MIN_BUDGET_BYTES};

use brokerd_core::budget_within;
use brokerd_units::format_size;

pub fn check_budget(budget: u64) -> Result<u64, String> {
    if !(MIN_BUDGET_BYTES..=MAX_BUDGET_BYTES).contains(&budget) {
        let [least, most] = [MIN_BUDGET_BYTES, MAX_BUDGET_BYTES].map(format_size);
        return Err(format!(
            "the arena size cannot be {budget} bytes; choose from {least} to {most}"
        ));
    }
    Ok(budget)
}

/// An arena that has to fit a limit gets a byte of direct rings for each so many bytes of blocks.
pub(crate) const BLOCKS_PER_DIRECT_AREA: u64 = 8;

/// Half of the memory, or less if its arena would not fit in `room` bytes.
pub(super) fn default_budget(room: Option<u64>) -> u64 {
    let fitting =
        |room| budget_within(room / (BLOCKS_PER_DIRECT_AREA + 1) * BLOCKS_PER_DIRECT_AREA);
    room.map_or(u64::MAX, fitting).max(MIN_BUDGET_BYTES).min(memory() / 2)
}

/// Clients map an arena whole, so one with a small budget must not take much of their addresses.
const MOST_ROOM_TO_GROW: u64 = 64 << 30;

/// How far a reload can raise a budget, unless the config says so.
pub(super) fn default_max_budget(budget: u64, room: Option<u64>) -> u64 {
    match room {
        Some(_) => default_budget(room),
        None => ram().min(MOST_ROOM_TO_GROW.max(2 * budget)).min(MAX_BUDGET_BYTES),
    }
}

fn ram() -> u64 {
    let machine = rustix::system::sysinfo();
    machine.totalram as u64 * u64::from(machine.mem_unit)
}

/// The tighter of the machine's memory and this process's cgroup limits.
pub(crate) fn memory() -> u64 {
    let ram = ram();
    let [mounts, membership] = ["/proc/self/mountinfo", "/proc/self/cgroup"].map(read);
    cgroup_limit(&mounts, &membership).map_or(ram, |limit| limit.min(ram))
}

pub(super) fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The least memory limit of any group that `membership` names, or of any group above one.
fn cgroup_limit(mounts: &str, membership: &str) -> Option<u64> {
    let limit_under = |mount: Mount| {
        let group = membership.lines().find_map(|line| mount.version.group(line))?;
        // A container's mount begins at its own group, and may not know that group's name.
        let below = Path::new(group).strip_prefix(&mount.root).unwrap_or(Path::new(""));
        below.ancestors().filter_map(|group| mount.version.limit(&mount.point.join(group))).min()
    };
    mounts.lines().filter_map(Mount::parse).filter_map(limit_under).min()
}

fn names_memory(list: &str) -> bool {
    list.split(',').any(|name| name == "memory")
}

#[derive(Clone, Copy)]
enum Version {
    One,
    Two,
}

impl Version {
    /// The group in a line of `/proc/self/cgroup`, if that line is for this version's memory.
    fn group(self, line: &str) -> Option<&str> {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        match self {
            Self::One => names_memory(controllers).then_some(group),
            Self::Two => controllers.is_empty().then_some(group),
        }
    }

    fn limit(self, group: &Path) -> Option<u64> {
        let number = |file: &str| read(group.join(file)).trim().parse().ok();
        // Unlike the limit's own file, `memory.stat` also covers groups above the mount.
        let inherited = || {
            let stat = read(group.join("memory.stat"));
            stat.lines()
                .find_map(|line| line.strip_prefix("hierarchical_memory_limit ")?.parse().ok())
        };
        let limits = match self {
            Self::One => [number("memory.limit_in_bytes"), inherited()],
            Self::Two => [number("memory.max"), number("memory.high")],
        };
        limits.into_iter().flatten().min()
    }
}

/// Where a hierarchy that can limit memory is mounted, and which of its groups is found there.
struct Mount {
    version: Version,
    root: PathBuf,
    point: PathBuf,
}

impl Mount {
    /// Reads a line of `/proc/self/mountinfo`.
    fn parse(line: &str) -> Option<Self> {
        let (place, filesystem) = line.split_once(" - ")?;
        let version = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => Version::Two,
            ["cgroup", _, options] if names_memory(options) => Version::One,
            _ => return None,
        };
        let unescape = |path: &str| path.replace("\\040", " ").replace("\\134", "\\").into();
        let mut paths = place.split(' ').skip(3).map(unescape);
        Some(Self { version, root: paths.next()?, point: paths.next()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit of a process in `membership`, where the group `root` is mounted with these files.
    fn limit(
        filesystem: &str,
        root: &str,
        membership: &str,
        files: &[(&str, &str)],
    ) -> Option<u64> {
        let point = tempfile::Builder::new().prefix("with space").tempdir().unwrap();
        for (file, text) in files {
            let path = point.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        let escaped = point.path().to_str().unwrap().replace(' ', "\\040");
        cgroup_limit(
            &format!("40 36 0:36 {root} {escaped} rw shared:9 - {filesystem}\n"),
            membership,
        )
    }

    #[test]
    fn the_tightest_of_nested_cgroup_v2_limits_counts() {
        let unified = "cgroup2 cgroup2 rw";
        let nested =
            [("a/memory.max", "500"), ("a/b/memory.max", "max"), ("a/b/c/memory.max", "900")];
        assert_eq!(limit(unified, "/", "0::/a/b/c", &nested), Some(500));
        assert_eq!(limit(unified, "/", "0::/other", &nested), None);
        assert_eq!(limit(unified, "/pod", "0::/pod/a/b", &nested), Some(500));
        let throttled = [("memory.max", "500"), ("memory.high", "400")];
        assert_eq!(limit(unified, "/", "0::/", &throttled), Some(400));
    }

    #[test]
    fn the_tightest_of_nested_cgroup_v1_limits_counts() {
        let memory = "cgroup cgroup rw,cpu,memory";
        let membership = "5:pids:/elsewhere\n4:cpu,memory:/docker/a/b\n0::/";
        let nested = [("a/memory.limit_in_bytes", "500"), ("a/b/memory.limit_in_bytes", "900")];
        assert_eq!(limit(memory, "/docker", membership, &nested), Some(500));
        assert_eq!(limit("cgroup cgroup rw,pids", "/docker", membership, &nested), None);
        let hidden = [("memory.stat", "rss 1\nhierarchical_memory_limit 200\ntotal_rss 1")];
        assert_eq!(limit(memory, "/docker/a/b", membership, &hidden), Some(200));
    }
}
