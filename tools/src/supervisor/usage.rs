//! What a sandbox uses, whether or not it has a cgroup.

use super::Sandbox;
use super::memory_stats::{field, stubs};
use client::protocol::{ProcessInfo, Usage};
use std::fs;

/// The clock ticks of a process and of the children that it has reaped.
fn ticks(pid: i32) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let numbers = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    numbers.split_whitespace().skip(11).take(4).map(|word| word.parse::<u64>().ok()).sum()
}

impl Sandbox {
    pub(super) fn usage(&self, processes: &[ProcessInfo], (disk, disk_limit): (u64, u64)) -> Usage {
        let (sentry, cgroup) = (self.sentry.process.pid(), self.any_cgroup());
        let cpu = cgroup.and_then(|it| it.cpu_stats()).map(|it| it.usage.total).unwrap_or_else(|| {
            let all: u64 = stubs(sentry).into_iter().chain([sentry.as_raw_pid()]).filter_map(ticks).sum();
            all * (1_000_000_000 / rustix::param::clock_ticks_per_second())
        });
        let (memory, cache) = match cgroup.and_then(|it| it.memory_stats()) {
            Some(stats) => (stats.usage.usage.saturating_sub(stats.cache), stats.cache),
            // The stubs of a process's threads share their memory, so only one of them counts.
            None => (processes.iter().map(|it| it.host_pid).chain([sentry.as_raw_pid()]))
                .filter_map(|pid| fs::read(format!("/proc/{pid}/status")).ok())
                .fold((0, 0), |(memory, cache), status| {
                    let status = String::from_utf8_lossy(&status);
                    let bytes = |name| field(&status, name).unwrap_or(0) << 10;
                    (memory + bytes("RssAnon:") + bytes("RssShmem:"), cache + bytes("RssFile:"))
                }),
        };
        Usage { cpu, memory, cache, disk, disk_limit }
    }
}
