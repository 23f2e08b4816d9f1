//! What a cgroup has used, in the shape of runc's `events`.

use super::{Cgroup, read};
use client::protocol::{CpuStats, CpuThrottling, CpuUsage, MemoryStats, MemoryUsage};
use serde_json::{Map, Value};

impl Cgroup {
    fn text(&self, file: &str) -> String {
        self.path_of(file).map(|path| read(&path)).unwrap_or_default()
    }

    fn number(&self, file: &str) -> u64 {
        let text = self.text(file);
        if text == "max" { u64::MAX } else { text.parse().unwrap_or(0) }
    }

    /// A file of lines that each hold a name and a number.
    fn table(&self, file: &str) -> Map<String, Value> {
        let entry = |line: &str| {
            let (name, number) = line.split_once(' ')?;
            Some((name.into(), number.parse::<u64>().ok()?.into()))
        };
        self.text(file).lines().filter_map(entry).collect()
    }

    /// How many of its processes the host's OOM killer has killed.
    pub fn oom_kills(&self) -> u64 {
        value_of(
            &self.table(if self.is_unified() { "memory.events" } else { "memory.oom_control" }),
            "oom_kill",
        )
    }

    /// `None` if the cgroup is in no hierarchy that counts CPU time.
    pub fn cpu_stats(&self) -> Option<CpuStats> {
        self.path_of("cpuacct.usage").or(self.path_of("cpu.stat"))?;
        let stat = self.table("cpu.stat");
        let nanoseconds = |name| value_of(&stat, name).saturating_mul(1000);
        let ([total, kernel, user], throttled_time) = if self.is_unified() {
            (["usage_usec", "system_usec", "user_usec"].map(nanoseconds), nanoseconds("throttled_usec"))
        } else {
            let files = ["cpuacct.usage", "cpuacct.usage_sys", "cpuacct.usage_user"];
            (files.map(|file| self.number(file)), value_of(&stat, "throttled_time"))
        };
        let (periods, throttled_periods) = (value_of(&stat, "nr_periods"), value_of(&stat, "nr_throttled"));
        Some(CpuStats {
            usage: CpuUsage { total, kernel, user },
            throttling: CpuThrottling { periods, throttled_periods, throttled_time },
        })
    }

    /// `None` if the cgroup has no memory controller.
    pub fn memory_stats(&self) -> Option<MemoryStats> {
        let raw = Some(self.table("memory.stat")).filter(|raw| !raw.is_empty())?;
        let (files, failcnt, cache) = if self.is_unified() {
            (
                ["memory.max", "memory.current", "memory.peak"],
                value_of(&self.table("memory.events"), "max"),
                "file",
            )
        } else {
            let files = ["memory.limit_in_bytes", "memory.usage_in_bytes", "memory.max_usage_in_bytes"];
            (files, self.number("memory.failcnt"), "cache")
        };
        let [limit, usage, max] = files.map(|file| self.number(file));
        Some(MemoryStats {
            cache: value_of(&raw, cache),
            usage: MemoryUsage { limit, usage, max, failcnt },
            raw,
        })
    }

    /// The bytes that are left below the limit, with the page cache that can be dropped.
    pub fn free_memory(&self) -> Option<u64> {
        let MemoryStats { usage: MemoryUsage { limit, usage, .. }, raw, .. } = self.memory_stats()?;
        let cache = value_of(&raw, "active_file") + value_of(&raw, "inactive_file");
        (limit > 0).then(|| limit.saturating_sub(usage.saturating_sub(cache)))
    }
}

fn value_of(table: &Map<String, Value>, name: &str) -> u64 {
    table.get(name).and_then(Value::as_u64).unwrap_or(0)
}
