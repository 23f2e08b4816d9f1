//! What the supervisor finds out about the host and its caller.

use gofer::Owners;
use sentry::config::Allowance;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// The host user and group that the Sentry runs as when the caller is root.
pub const NOBODY: u32 = 65534;

/// Whether the caller is root over other users too, unlike the root of a namespace that maps one user.
pub fn is_privileged() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let maps_nobody = |line: &str| {
            let numbers: Vec<u64> = line.split_whitespace().filter_map(|word| word.parse().ok()).collect();
            matches!(numbers[..], [first, _, count] if (first..first + count).contains(&NOBODY.into()))
        };
        rustix::process::geteuid().is_root()
            && std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.lines().any(maps_nobody))
    });
    *ANSWER
}

/// Whether the caller is root on the host, and not only in a user namespace as under a rootless engine.
pub fn is_hosts_root() -> bool {
    let maps_root = |map: String| map.split_whitespace().take(2).eq(["0", "0"]);
    rustix::process::geteuid().is_root() && std::fs::read_to_string("/proc/self/uid_map").is_ok_and(maps_root)
}

/// Shows the caller's files as this guest user's.
pub fn caller_as(uid: u32, gid: u32) -> Owners {
    Owners::Caller { uid, gid, alone: !is_privileged() }
}

/// All of the host's memory, or what our cgroup and its ancestors allow.
pub fn memory_bytes() -> u64 {
    memory_limit().unwrap_or_else(total_memory)
}

pub fn memory_limit() -> Option<u64> {
    CGROUPS.memory_limit()
}

fn total_memory() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram.saturating_mul(host.mem_unit.into())
}

/// What our cgroup and its ancestors allow of CPU time, as `Allowance` has it.
pub fn cpu_quota() -> Option<(u64, u64)> {
    CGROUPS.cpu_quota()
}

pub fn cores((quota, period): (u64, u64)) -> f64 {
    quota as f64 / period as f64
}

/// The limits as they are now, for a process that has moved to another cgroup.
pub fn allowance(tasks: Option<u64>) -> Allowance {
    let cgroups = Cgroups::own();
    Allowance { memory_bytes: cgroups.memory_limit(), cpu: cgroups.cpu_quota(), tasks }
}

static CGROUPS: LazyLock<Cgroups> = LazyLock::new(Cgroups::own);

struct Cgroups {
    root: PathBuf,
    /// As in /proc/self/cgroup.
    memberships: String,
}

impl Cgroups {
    fn own() -> Self {
        let memberships = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self { root: "/sys/fs/cgroup".into(), memberships }
    }

    /// The directories of our group and its ancestors, in the hierarchy of version 1 that has the controller or
    /// else in the unified one.
    fn lineage(&self, controller: &str) -> impl Iterator<Item = PathBuf> {
        let find = |wanted: &str| {
            self.memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                controllers
                    .split(',')
                    .any(|name| name == wanted)
                    .then(|| (self.root.join(wanted), Path::new(path)))
            })
        };
        let found = find(controller).or_else(|| find("")).into_iter();
        found.flat_map(|(base, group)| group.ancestors().map(move |group| base.join(group)))
    }

    fn memory_limit(&self) -> Option<u64> {
        let limit_of = |group: PathBuf| {
            read(&group, "memory.max").or_else(|| read(&group, "memory.limit_in_bytes"))?.trim().parse().ok()
        };
        self.lineage("memory").filter_map(limit_of).min().filter(|limit| *limit < total_memory())
    }

    fn cpu_quota(&self) -> Option<(u64, u64)> {
        let number = |text: &str| text.trim().parse::<u64>().ok().filter(|number| *number > 0);
        let quota_of = |group: PathBuf| match read(&group, "cpu.max") {
            Some(limit) => {
                limit.split_once(' ').and_then(|(quota, period)| Some((number(quota)?, number(period)?)))
            }
            None => Some((
                number(&read(&group, "cpu.cfs_quota_us")?)?,
                number(&read(&group, "cpu.cfs_period_us")?)?,
            )),
        };
        self.lineage("cpu").filter_map(quota_of).min_by(|a, b| cores(*a).total_cmp(&cores(*b)))
    }
}

fn read(group: &Path, file: &str) -> Option<String> {
    std::fs::read_to_string(group.join(file)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_limit_among_the_ancestors_counts() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("a/memory.max", "5000\n"),
            ("a/b/memory.max", "max\n"),
            ("a/b/c/memory.max", "7000\n"),
            ("a/b/cpu.max", "50000 100000\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/x/memory.limit_in_bytes", "3000\n"),
            ("memory/x/y/memory.limit_in_bytes", "4000\n"),
        ] {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let member =
            |memberships: &str| Cgroups { root: root.path().into(), memberships: memberships.into() };
        assert_eq!(member("0::/a/b/c\n").memory_limit(), Some(5000));
        assert_eq!(member("0::/a/b/c\n").cpu_quota(), Some((50_000, 100_000)));
        assert_eq!(member("4:memory:/x/y\n0::/a\n").memory_limit(), Some(3000));
        assert_eq!(member("0::/\n").memory_limit(), None);
    }
}
