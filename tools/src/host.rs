//! What the supervisor finds out about the host and its caller.

use gofer::Owners;
use std::path::Path;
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

/// Shows the caller's files as this guest user's.
pub fn caller_as(uid: u32, gid: u32) -> Owners {
    Owners::Caller { uid, gid, alone: !is_privileged() }
}

pub fn memory_bytes() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram.saturating_mul(host.mem_unit.into())
}

/// How many cores' worth of time our cgroup and its ancestors allow.
pub fn cpu_quota() -> Option<f64> {
    let memberships = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let group_of = |controller| {
        memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == controller).then_some(Path::new(path))
        })
    };
    let version_1 = group_of("cpu");
    let quota_of = |group: &Path| {
        let read = |base, file| std::fs::read_to_string(Path::new(base).join(group).join(file)).ok();
        let number = |text: &str| text.trim().parse::<f64>().ok().filter(|number| *number > 0.0);
        if version_1.is_some() {
            let read = |file| number(&read("/sys/fs/cgroup/cpu", file)?);
            return Some(read("cpu.cfs_quota_us")? / read("cpu.cfs_period_us")?);
        }
        let limit = read("/sys/fs/cgroup", "cpu.max")?;
        let (quota, period) = limit.split_once(' ')?;
        Some(number(quota)? / number(period)?)
    };
    version_1.or_else(|| group_of(""))?.ancestors().filter_map(quota_of).min_by(f64::total_cmp)
}
