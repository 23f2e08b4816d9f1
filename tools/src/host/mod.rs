//! Facts about the host and about the user who runs cloison.

pub mod access;
pub mod namespaces;
pub mod rlimits;
pub mod signals;

use crate::failure::{Failure, OWN_FAILURE};
use anyhow::{Context, Result};
use gofer::Owners;
use rustix::thread::CapabilitySet;
use sentry::config::ResourceLimits;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// The `PATH` in which cloison looks for host programs. The caller's could lead to a file that a guest wrote.
pub const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin:/run/current-system/sw/bin";

/// The host user and group that the Sentry runs as when the caller is root.
pub const NOBODY: u32 = 65534;

/// The host directories that a sandbox shows by default: those of programs, libraries and their settings.
pub const SYSTEM_DIRECTORIES: [&str; 11] =
    ["/usr", "/etc", "/opt", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix", "/gnu"];

/// Whether an empty home directory at this path would hide something that programs need.
pub fn is_reserved(path: &Path) -> bool {
    let mut needed = SYSTEM_DIRECTORIES.iter().chain(&["/dev", "/proc", "/sys"]);
    ["/", "/tmp", "/var", "/var/tmp"].iter().any(|own| path == Path::new(own))
        || needed.any(|needed| path.starts_with(needed))
}

/// The directory for reviews and other state that must outlast a restart.
pub fn state_home() -> Result<PathBuf> {
    let chosen = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = chosen.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(state.context("reviews need a home directory, or XDG_STATE_HOME")?.join("cloison"))
}

/// The directory for images and snapshots.
pub fn data_home() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(chosen.or_else(|| Some(std::env::home_dir()?.join(".local/share")))?.join("cloison"))
}

/// The directory for what `cloison serve` stores.
pub fn serve_directory() -> Option<PathBuf> {
    Some(data_home()?.join("serve"))
}

pub fn has_capabilities(wanted: CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(wanted))
}

/// Whether the caller is root and can switch to other users. The root of a namespace that maps one user cannot.
pub fn is_privileged() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let maps_nobody = |line: &str| {
            let numbers: Vec<u64> = line.split_whitespace().filter_map(|word| word.parse().ok()).collect();
            matches!(numbers[..], [first, _, count] if (first..first + count).contains(&NOBODY.into()))
        };
        rustix::process::geteuid().is_root()
            && has_capabilities(CapabilitySet::SETUID | CapabilitySet::SETGID)
            && std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.lines().any(maps_nobody))
    });
    *ANSWER
}

/// Whether the caller is root on the host, and not only in a user namespace as under a rootless engine.
pub fn is_hosts_root() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let maps_root = |map: String| map.split_whitespace().take(2).eq(["0", "0"]);
        rustix::process::geteuid().is_root()
            && std::fs::read_to_string("/proc/self/uid_map").is_ok_and(maps_root)
    });
    *ANSWER
}

/// An ownership mapping under which the caller's files belong to this guest user.
pub fn caller_as(uid: u32, gid: u32) -> Owners {
    Owners::Caller { uid, gid, alone: !is_privileged() }
}

/// The memory limit of this process's cgroup, or all of the host's memory if there is none.
pub fn memory_bytes() -> u64 {
    memory_limit().unwrap_or_else(total_memory)
}

pub fn memory_limit() -> Option<u64> {
    CGROUPS.memory_limit()
}

pub fn total_memory() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram.saturating_mul(host.mem_unit.into())
}

pub fn total_swap() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalswap.saturating_mul(host.mem_unit.into())
}

/// Whether a swap area is in use. A kernel that cannot swap lacks the file.
pub fn has_swap() -> bool {
    std::fs::read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1)
}

/// Reads a numeric sysctl.
pub fn sysctl(name: &str) -> Option<u64> {
    std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?.trim().parse().ok()
}

/// The hard `RLIMIT_NPROC`, which counts all of the caller's processes. `None` for root, whom it does not bind.
pub fn user_task_limit() -> Option<u64> {
    rustix::process::getrlimit(rustix::process::Resource::Nproc).maximum.filter(|_| !is_privileged())
}

/// The limit on processes and threads of a sandbox whose policy sets none.
pub fn default_tasks() -> u64 {
    const MOST_TASKS: u64 = 8192;
    /// However little the host has, a limit below this would only break small builds.
    const FEWEST_TASKS: u64 = 512;
    let host = ["kernel.pid_max", "kernel.threads-max"].into_iter().filter_map(sysctl).map(|all| all / 4);
    let user = user_task_limit().map(|all| all / 2);
    host.chain(user).fold(MOST_TASKS, u64::min).max(FEWEST_TASKS)
}

/// Names the limit that is most likely to have made a fork or a new thread fail.
pub fn describe_task_limit() -> String {
    /// A failed start has freed at most this many tasks by now.
    const SLACK: u64 = 64;
    let number = |group: &Path, file| read(group, file)?.trim().parse::<u64>().ok();
    let full = CGROUPS.ancestors("pids").find_map(|group| {
        let (most, now) = (number(&group, "pids.max")?, number(&group, "pids.current")?);
        (now + SLACK >= most)
            .then(|| format!("the cgroup {} has reached its pids.max of {most}", group.display()))
    });
    let user = rustix::process::getrlimit(rustix::process::Resource::Nproc).maximum;
    let user = user.map_or(String::new(), |most| format!("your limit on processes (ulimit -u {most}), "));
    full.unwrap_or_else(|| {
        format!("{user}a cgroup's pids.max, kernel.threads-max or kernel.pid_max has been reached")
    })
}

/// Adds to an error of cloison's own the host's limit or policy that caused it, if there is one.
pub fn explain_host_limit(error: anyhow::Error) -> anyhow::Error {
    let mut failure = Failure::from(error);
    if failure.status == OWN_FAILURE {
        let with_limit = host_limit_in(&failure.message).map(|limit| format!("{}: {limit}", failure.message));
        failure.message =
            with_limit.or_else(|| namespaces::explain(&failure.message)).unwrap_or(failure.message);
    }
    failure.into()
}

/// Matches on the message, since a jailed process reports its error only as text.
pub fn host_limit_in(message: &str) -> Option<String> {
    let has = |error: abi::errno::Errno| message.to_lowercase().contains(&error.to_string().to_lowercase());
    if has(abi::errno::EAGAIN) && ["process", "thread", "namespaces"].iter().any(|it| message.contains(it)) {
        Some(describe_task_limit())
    } else if has(abi::errno::ENOSPC) && message.contains("namespaces") {
        let limits =
            ["user", "pid", "mnt", "net", "ipc", "uts"].map(|kind| format!("user.max_{kind}_namespaces"));
        let (most, name) = limits.iter().filter_map(|name| Some((sysctl(name)?, name))).min()?;
        (most > 0).then(|| {
            format!("a limit on your namespaces has been reached, of which the lowest is {name} = {most}")
        })
    } else if has(abi::errno::ENFILE) {
        Some("fs.file-max or your limit on open files (ulimit -n) has been reached".into())
    } else {
        has(abi::errno::EMFILE).then(|| "your limit on open files (ulimit -n) has been reached".into())
    }
}

/// A sandbox works without an inotify instance, but every path walk then costs a request.
pub fn warn_if_out_of_inotify() {
    const LIMIT: &str = "fs.inotify.max_user_instances";
    if rustix::fs::inotify::init(rustix::fs::inotify::CreateFlags::CLOEXEC).err()
        == Some(rustix::io::Errno::MFILE)
    {
        let most = sysctl(LIMIT).unwrap_or(0);
        log::warn!("you have reached {LIMIT} ({most}), so this sandbox looks files up more slowly");
    }
}

/// The strictest CPU quota of this process's cgroup and its ancestors, with its period, in microseconds.
pub fn cpu_quota() -> Option<(u64, u64)> {
    CGROUPS.cpu_quota()
}

pub fn cores((quota, period): (u64, u64)) -> f64 {
    quota as f64 / period as f64
}

/// Reads this process's cgroup limits afresh. The other functions here cache the membership from the start.
pub fn resource_limits(tasks: Option<u64>) -> ResourceLimits {
    let cgroups = Cgroups::own();
    ResourceLimits { memory_bytes: cgroups.memory_limit(), cpu: cgroups.cpu_quota(), tasks }
}

static CGROUPS: LazyLock<Cgroups> = LazyLock::new(Cgroups::own);

struct Cgroups {
    root: PathBuf,
    /// The contents of /proc/self/cgroup.
    memberships: String,
}

impl Cgroups {
    fn own() -> Self {
        let memberships = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self { root: "/sys/fs/cgroup".into(), memberships }
    }

    /// The directories of this process's cgroup and its ancestors: in the v1 hierarchy that has the controller, or else
    /// in v2.
    fn ancestors(&self, controller: &str) -> impl Iterator<Item = PathBuf> {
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
        self.ancestors("memory").filter_map(limit_of).min().filter(|limit| *limit < total_memory())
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
        self.ancestors("cpu").filter_map(quota_of).min_by(|a, b| cores(*a).total_cmp(&cores(*b)))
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
