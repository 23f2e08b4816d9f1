//! What a sandbox uses, in the shape of runc's `events`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// `cpu` and `memory` come from the sandbox's cgroup. Each is `None` if no cgroup measures it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stats {
    pub cpu: Option<CpuStats>,
    pub memory: Option<MemoryStats>,
    pub pids: PidsStats,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CpuStats {
    pub usage: CpuUsage,
    pub throttling: CpuThrottling,
}

/// In nanoseconds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CpuUsage {
    pub total: u64,
    pub kernel: u64,
    pub user: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CpuThrottling {
    pub periods: u64,
    pub throttled_periods: u64,
    /// In nanoseconds.
    pub throttled_time: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MemoryStats {
    /// Bytes of the page cache.
    pub cache: u64,
    pub usage: MemoryUsage,
    /// The cgroup's `memory.stat`.
    pub raw: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MemoryUsage {
    /// In bytes, as are `usage` and `max`.
    pub limit: u64,
    pub usage: u64,
    /// The peak of `usage`.
    pub max: u64,
    /// How often `usage` has reached the limit.
    pub failcnt: u64,
}

/// The guest's processes and threads.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PidsStats {
    pub current: u64,
    /// 0 for no limit.
    pub limit: u64,
}

/// Unlike `Stats`, it needs no cgroup. Without one, pages that processes share count once for each.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    /// In nanoseconds. The others are in bytes.
    pub cpu: u64,
    /// Without `cache`.
    pub memory: u64,
    pub cache: u64,
    /// Of the root file system, as the Sentry reports it.
    pub disk: u64,
    pub disk_limit: u64,
}
