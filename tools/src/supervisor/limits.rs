//! The default limit on memory, and the warnings that a guest has reached a limit.

use crate::cgroup::{Cgroup, Resources};
use crate::host;
use crate::plan::Limits;
use sentry::config::ResourceLimits;
use sentry::events::Limit;

const MAX_LINES: usize = 20;

/// Three quarters of the host's memory in whole mebibytes, or the caller's own limit if that is lower.
pub fn default_memory() -> u64 {
    ((host::total_memory() / 4 * 3) & !0xf_ffff).min(host::memory_bytes())
}

/// A cgroup's `pids.max` is eight times this value. With the full default, that would be every pid of a small host.
pub fn default_pids_limit() -> u64 {
    host::default_tasks() / 4
}

/// The default limits, for a cgroup. Unlike a limit that the policy sets, they let the sandbox use half of the swap.
pub fn default_resources(limits: Limits) -> Resources {
    let mut resources = Resources::default();
    resources.memory.limit = default_memory() as i64;
    resources.memory.swap = resources.memory.limit + (host::total_swap() / 2) as i64;
    resources.pids.limit = limits.pids.unwrap_or_else(default_pids_limit) as i64;
    resources
}

/// Warns the user when a sandbox with default limits reaches a limit.
pub struct LimitWarnings {
    /// The limit on memory in bytes, with the cgroup that counts OOM kills.
    memory: Option<(u64, Cgroup)>,
    /// The limit on memory comes from the caller's own cgroup.
    is_callers: bool,
    kills_reported: u64,
    lines: usize,
}

impl LimitWarnings {
    /// Adds the defaults to `resource_limits`. A `DefaultCgroup` has them already, and any other cgroup gets them now if it can.
    pub fn begin(
        limits: Limits,
        resource_limits: &mut ResourceLimits,
        cgroup: Option<Cgroup>,
        is_default: bool,
    ) -> Self {
        resource_limits.tasks = Some(limits.pids.unwrap_or_else(host::default_tasks));
        let is_callers = resource_limits.memory_bytes.is_some_and(|bytes| {
            limits.memory.map_or(bytes <= default_memory(), |own| bytes >> 20 < own >> 20)
        });
        let has_default =
            |cgroup: &Cgroup| is_default || cgroup.apply_supported(&default_resources(limits)).is_ok();
        if limits.memory.is_none() && cgroup.as_ref().is_some_and(has_default) {
            resource_limits.memory_bytes = Some(default_memory());
        }
        Self { memory: resource_limits.memory_bytes.zip(cgroup), is_callers, kills_reported: 0, lines: 0 }
    }

    /// Returns whether the limit was really reached.
    pub fn warn(&mut self, limit: Limit, tasks: Option<u64>) -> bool {
        let line = match limit {
            Limit::Tasks => tasks.map(|most| {
                format!(
                    "the sandbox has reached its limit of {most} processes and threads, which --pids sets"
                )
            }),
            Limit::HostTasks => {
                Some(format!("the host refuses the sandbox another process: {}", host::describe_task_limit()))
            }
            Limit::Memory => self.new_kills(),
        };
        let Some(line) = line else { return false };
        self.lines += 1;
        if self.lines <= MAX_LINES {
            log::warn!("{line}");
        }
        true
    }

    /// Resets the count of warnings, for the user of the next `exec`.
    pub fn forget_printed(&mut self) {
        self.lines = 0;
    }

    fn new_kills(&mut self) -> Option<String> {
        let (bytes, cgroup) = self.memory.as_ref()?;
        let kills = cgroup.oom_kills();
        (kills > self.kills_reported).then_some(())?;
        self.kills_reported = kills;
        let source = if self.is_callers { "which is that of your cgroup" } else { "which --memory sets" };
        Some(format!(
            "a process was killed for want of memory; the sandbox's limit is {} MiB, {source}",
            bytes >> 20
        ))
    }
}
