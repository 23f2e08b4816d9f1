//! The limits of OCI's `linux.resources` that a cgroup gets. Zero leaves a value alone, and -1 lifts a limit.

use crate::plan::Limits;
use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{LinuxNetwork, LinuxResources, LinuxThrottleDevice};
use std::collections::{BTreeMap, HashMap};

pub const DEFAULT_PERIOD: u64 = 100_000;
/// The least quota that the host takes, in microseconds.
const MIN_QUOTA: f64 = 1000.0;

#[derive(Clone, Default, PartialEq)]
#[cfg_attr(test, derive(serde::Deserialize), serde(try_from = "LinuxResources"))]
pub struct Resources {
    pub memory: Memory,
    pub cpu: Cpu,
    pub pids: Pids,
    pub block_io: BlockIo,
    pub unified: BTreeMap<String, String>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Memory {
    pub limit: i64,
    pub reservation: i64,
    /// Memory and swap together.
    pub swap: i64,
    pub swappiness: Option<u64>,
    pub disable_oom_killer: bool,
}

#[derive(Clone, Default, PartialEq)]
pub struct Cpu {
    pub shares: u64,
    pub quota: i64,
    pub burst: Option<u64>,
    pub period: u64,
    pub realtime_runtime: i64,
    pub realtime_period: u64,
    pub cpus: String,
    pub mems: String,
    pub idle: Option<i64>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Pids {
    pub limit: i64,
}

#[derive(Clone, Default, PartialEq)]
pub struct BlockIo {
    pub weight: u64,
    pub weight_device: Vec<DeviceValue>,
    pub throttle_read_bps_device: Vec<DeviceValue>,
    pub throttle_write_bps_device: Vec<DeviceValue>,
    pub throttle_read_iops_device: Vec<DeviceValue>,
    pub throttle_write_iops_device: Vec<DeviceValue>,
}

#[derive(Clone, PartialEq)]
pub struct DeviceValue {
    pub major: i64,
    pub minor: i64,
    pub rate: u64,
}

impl TryFrom<LinuxResources> for Resources {
    type Error = anyhow::Error;

    /// Device rules are left out, since a guest reaches no host device, and so are huge pages, which it cannot map.
    fn try_from(all: LinuxResources) -> Result<Self> {
        let sets_network = |it: &LinuxNetwork| {
            it.class_id().unwrap_or(0) != 0 || it.priorities().iter().flatten().count() > 0
        };
        ensure!(
            !all.network().as_ref().is_some_and(sets_network),
            "linux.resources.network is not supported"
        );
        ensure!(all.rdma().iter().all(HashMap::is_empty), "linux.resources.rdma is not supported");
        let (memory, cpu) = (all.memory().unwrap_or_default(), all.cpu().clone().unwrap_or_default());
        let io = all.block_io().clone().unwrap_or_default();
        let throttles = |devices: &Option<Vec<LinuxThrottleDevice>>| {
            devices
                .iter()
                .flatten()
                .map(|it| DeviceValue { major: it.major(), minor: it.minor(), rate: it.rate() })
                .collect()
        };
        let weights = io.weight_device().iter().flatten().map(|it| DeviceValue {
            major: it.major(),
            minor: it.minor(),
            rate: it.weight().unwrap_or(0).into(),
        });
        Ok(Self {
            memory: Memory {
                limit: memory.limit().unwrap_or(0),
                reservation: memory.reservation().unwrap_or(0),
                swap: memory.swap().unwrap_or(0),
                swappiness: memory.swappiness(),
                disable_oom_killer: memory.disable_oom_killer().unwrap_or(false),
            },
            cpu: Cpu {
                shares: cpu.shares().unwrap_or(0),
                quota: cpu.quota().unwrap_or(0),
                burst: cpu.burst(),
                period: cpu.period().unwrap_or(0),
                realtime_runtime: cpu.realtime_runtime().unwrap_or(0),
                realtime_period: cpu.realtime_period().unwrap_or(0),
                cpus: cpu.cpus().clone().unwrap_or_default(),
                mems: cpu.mems().clone().unwrap_or_default(),
                idle: cpu.idle(),
            },
            pids: Pids { limit: all.pids().as_ref().map_or(0, |pids| pids.limit()) },
            block_io: BlockIo {
                weight: io.weight().unwrap_or(0).into(),
                weight_device: weights.collect(),
                throttle_read_bps_device: throttles(io.throttle_read_bps_device()),
                throttle_write_bps_device: throttles(io.throttle_write_bps_device()),
                throttle_read_iops_device: throttles(io.throttle_read_iops_device()),
                throttle_write_iops_device: throttles(io.throttle_write_iops_device()),
            },
            unified: all.unified().clone().into_iter().flatten().collect(),
        })
    }
}

/// Parses a size as tmpfs does: bytes, a binary multiple, or a percentage of memory.
pub fn parse_size(text: &str) -> Option<u64> {
    let (digits, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match suffix.to_ascii_lowercase().as_str() {
        "" => 1,
        "k" => 1 << 10,
        "m" => 1 << 20,
        "g" => 1 << 30,
        "t" => 1 << 40,
        "%" => crate::host::memory_bytes() / 100,
        _ => return None,
    };
    digits.parse::<u64>().ok()?.checked_mul(unit)
}

/// Parses a limit in the form of a cgroup v2 file, with -1 for "max".
pub(super) fn parse_limit(text: &str) -> Result<i64> {
    let limit = parse_size(text.trim()).and_then(|limit| limit.try_into().ok());
    limit.or((text.trim() == "max").then_some(-1)).with_context(|| format!("invalid limit \"{text}\""))
}

/// A limit that may be followed by a period, as in `cpu.max`.
pub(super) fn parse_bandwidth(text: &str) -> Result<(i64, Option<u64>)> {
    let Some((limit, period)) = text.trim().split_once(' ') else { return Ok((parse_limit(text)?, None)) };
    Ok((parse_limit(limit)?, Some(period.parse().with_context(|| format!("invalid period \"{period}\""))?)))
}

impl Resources {
    /// Applies each of `limits` that is stricter than the value here.
    pub fn within(mut self, limits: Limits) -> Result<Self> {
        let least = |old: i64, new: u64| {
            let new = i64::try_from(new).unwrap_or(i64::MAX);
            if old > 0 { old.min(new) } else { new }
        };
        ensure!(limits.memory != Some(0) && limits.pids != Some(0), "a limit cannot be zero");
        // The matching `unified` entries are folded in, since they are written last and would override the limits.
        if let Some(bytes) = limits.memory {
            if let Some(text) = self.unified.remove("memory.max") {
                self.memory.limit = parse_limit(&text)?;
            }
            self.memory.limit = least(self.memory.limit, bytes);
            self.memory.swap = least(self.memory.swap, bytes).max(self.memory.limit);
            if let Some(swap @ 0..) =
                self.unified.remove("memory.swap.max").map(|it| parse_limit(&it)).transpose()?
            {
                self.memory.swap = self.memory.swap.min(self.memory.limit.saturating_add(swap));
            }
        }
        if let Some(cpus) = limits.cpus {
            if let Some(text) = self.unified.remove("cpu.max") {
                let (quota, period) = parse_bandwidth(&text)?;
                (self.cpu.quota, self.cpu.period) = (quota, period.unwrap_or(self.cpu.period));
            }
            self.cpu.period = if self.cpu.period == 0 { DEFAULT_PERIOD } else { self.cpu.period };
            let quota = cpus * self.cpu.period as f64;
            ensure!(quota >= MIN_QUOTA, "the least limit on CPUs is {}", MIN_QUOTA / self.cpu.period as f64);
            self.cpu.quota = least(self.cpu.quota, quota.round() as u64);
        }
        if let Some(count) = limits.pids {
            if let Some(text) = self.unified.remove("pids.max") {
                self.pids.limit = parse_limit(&text)?;
            }
            self.pids.limit = least(self.pids.limit, count);
        }
        Ok(self)
    }

    /// The limit on the guest's tasks: `None` to leave it alone, and `Some(None)` to lift it.
    pub fn task_limit(&self) -> Option<Option<u64>> {
        match self.unified.get("pids.max") {
            Some(text) => Some(text.trim().parse().ok()),
            None => (self.pids.limit != 0).then(|| u64::try_from(self.pids.limit).ok()),
        }
    }

    /// The value for the cgroup's `pids.max`. The Sentry enforces the guest's limit, so only a broken Sentry reaches
    /// this one.
    pub fn host_task_limit(&self) -> Option<Option<u64>> {
        /// Host tasks for each guest task: its stub, four stubs kept for reuse, one for an exec, a blocked worker and a
        /// gofer thread.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unified_values_cannot_lift_a_policys_limits() {
        let unified = serde_json::json!({"unified": {
            "memory.max": "1M", "memory.swap.max": "4096", "memory.high": "5", "cpu.max": "max 50000", "pids.max": "99",
        }});
        let limits = Limits { memory: Some(2 << 20), cpus: Some(0.5), pids: Some(7) };
        let all = serde_json::from_value::<Resources>(unified).unwrap().within(limits).unwrap();
        assert_eq!((all.memory.limit, all.memory.swap), (1 << 20, (1 << 20) + 4096));
        assert_eq!((all.cpu.quota, all.cpu.period, all.task_limit()), (25_000, 50_000, Some(Some(7))));
        assert_eq!(all.unified.into_keys().collect::<Vec<_>>(), ["memory.high"]);
    }
}
