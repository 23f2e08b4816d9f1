//! What a cgroup has used, in the shape of runc's `events`.

use super::{Cgroup, read};
use serde_json::{Map, Value, json};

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

    /// How many processes the host has killed for want of memory.
    pub fn oom_kills(&self) -> u64 {
        figure(
            &self.table(if self.is_unified() { "memory.events" } else { "memory.oom_control" }),
            "oom_kill",
        )
    }

    pub fn statistics(&self) -> Value {
        let (cpu, memory) = (self.table("cpu.stat"), self.table("memory.stat"));
        let nanoseconds = |name| figure(&cpu, name).saturating_mul(1000);
        let (time, throttled_time, usage, cache) = if self.is_unified() {
            let usage = json!({
                "limit": self.number("memory.max"),
                "usage": self.number("memory.current"),
                "max": self.number("memory.peak"),
                "failcnt": figure(&self.table("memory.events"), "max"),
            });
            let time = ["usage_usec", "system_usec", "user_usec"].map(nanoseconds);
            (time, nanoseconds("throttled_usec"), usage, figure(&memory, "file"))
        } else {
            let usage = json!({
                "limit": self.number("memory.limit_in_bytes"),
                "usage": self.number("memory.usage_in_bytes"),
                "max": self.number("memory.max_usage_in_bytes"),
                "failcnt": self.number("memory.failcnt"),
            });
            let time =
                ["cpuacct.usage", "cpuacct.usage_sys", "cpuacct.usage_user"].map(|file| self.number(file));
            (time, figure(&cpu, "throttled_time"), usage, figure(&memory, "cache"))
        };
        json!({
            "cpu": {
                "usage": {"total": time[0], "kernel": time[1], "user": time[2]},
                "throttling": {
                    "periods": figure(&cpu, "nr_periods"),
                    "throttledPeriods": figure(&cpu, "nr_throttled"),
                    "throttledTime": throttled_time,
                },
            },
            "memory": {"cache": cache, "usage": usage, "raw": memory},
        })
    }
}

fn figure(table: &Map<String, Value>, name: &str) -> u64 {
    table.get(name).and_then(Value::as_u64).unwrap_or(0)
}
