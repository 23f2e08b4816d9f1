//! Limits as `linux.resources` of config.json states them. Zero leaves a value alone, and -1 lifts a limit.

use crate::plan::Limits;
use anyhow::{Result, ensure};
use serde::Deserialize;
use std::collections::BTreeMap;

pub const DEFAULT_PERIOD: u64 = 100_000;
/// The least quota that the host takes, in microseconds.
const MIN_QUOTA: f64 = 1000.0;

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub memory: Memory,
    pub cpu: Cpu,
    pub pids: Pids,
    #[serde(rename = "blockIO")]
    pub block_io: BlockIo,
    pub unified: BTreeMap<String, String>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub limit: i64,
    pub reservation: i64,
    /// Memory and swap together.
    pub swap: i64,
    pub swappiness: Option<u64>,
    #[serde(rename = "disableOOMKiller")]
    pub disable_oom_killer: bool,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Cpu {
    pub shares: u64,
    pub quota: i64,
    pub burst: u64,
    pub period: u64,
    pub realtime_runtime: i64,
    pub realtime_period: u64,
    pub cpus: String,
    pub mems: String,
    pub idle: i64,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Pids {
    pub limit: i64,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BlockIo {
    pub weight: u64,
    pub weight_device: Vec<DeviceValue>,
    pub throttle_read_bps_device: Vec<DeviceValue>,
    pub throttle_write_bps_device: Vec<DeviceValue>,
    #[serde(rename = "throttleReadIOPSDevice")]
    pub throttle_read_iops_device: Vec<DeviceValue>,
    #[serde(rename = "throttleWriteIOPSDevice")]
    pub throttle_write_iops_device: Vec<DeviceValue>,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct DeviceValue {
    pub major: u32,
    pub minor: u32,
    #[serde(default, alias = "weight")]
    pub rate: u64,
}

impl Resources {
    /// These, with each of `limits` that is stricter in its place.
    pub fn within(mut self, limits: Limits) -> Result<Self> {
        let least = |old: i64, new: u64| {
            let new = i64::try_from(new).unwrap_or(i64::MAX);
            if old > 0 { old.min(new) } else { new }
        };
        ensure!(limits.memory != Some(0) && limits.pids != Some(0), "a limit cannot be zero");
        if let Some(bytes) = limits.memory {
            self.memory.limit = least(self.memory.limit, bytes);
            self.memory.swap = least(self.memory.swap, bytes);
        }
        if let Some(cpus) = limits.cpus {
            self.cpu.period = if self.cpu.period == 0 { DEFAULT_PERIOD } else { self.cpu.period };
            let quota = cpus * self.cpu.period as f64;
            ensure!(quota >= MIN_QUOTA, "the least limit on CPUs is {}", MIN_QUOTA / self.cpu.period as f64);
            self.cpu.quota = least(self.cpu.quota, quota.round() as u64);
        }
        if let Some(count) = limits.pids {
            self.pids.limit = least(self.pids.limit, count);
        }
        Ok(self)
    }

    /// The limit on the guest's tasks, if these set or lift it.
    pub fn task_limit(&self) -> Option<Option<u64>> {
        match self.unified.get("pids.max") {
            Some(text) => Some(text.trim().parse().ok()),
            None => (self.pids.limit != 0).then(|| u64::try_from(self.pids.limit).ok()),
        }
    }

    /// The limit on the host's tasks, which only a broken Sentry reaches.
    pub fn host_task_limit(&self) -> Option<Option<u64>> {
        /// Its own process, four kept for reuse, one for an exec, a blocked worker and a thread of the gofer's.
        const PER_TASK: u64 = 8;
        /// The supervisor, the gofers, the Sentry's standing threads and its spare processes.
        const FIXED: u64 = 32;
        /// `PID_MAX_LIMIT`
        const MOST: u64 = 1 << 22;
        let scale = |tasks: u64| {
            let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count());
            tasks.saturating_mul(PER_TASK).saturating_add(FIXED + 2 * u64::from(cores)).min(MOST)
        };
        self.task_limit().map(|limit| limit.map(scale))
    }
}
