//! Which files of a cgroup get which values.

use super::resources::{BlockIo, Cpu, DeviceValue, Memory, Resources};
use anyhow::{Result, ensure};

/// Alternative files for one setting, each with its value. The first file that exists is written.
pub struct Setting(pub Vec<(String, String)>);

impl Setting {
    pub fn new(file: &str, value: String) -> Self {
        Self(vec![(file.into(), value)])
    }
}

/// What a file holds once all of `settings` have been written, if one of them names it.
pub fn last_value<'a>(settings: &'a [Setting], file: &str) -> Option<&'a str> {
    let mut choices = settings.iter().flat_map(|setting| &setting.0);
    choices.rfind(|(name, _)| name == file).map(|(_, value)| value.trim())
}

#[derive(Default)]
struct Settings(Vec<Setting>);

impl Settings {
    /// `files` are separated by spaces.
    fn set(&mut self, files: &str, value: impl ToString) {
        self.0.push(Setting(files.split(' ').map(|file| (file.into(), value.to_string())).collect()));
    }

    /// BFQ keeps the old range of 10 to 1,000, and `io.weight` has 1 to 10,000.
    fn set_io_weight(&mut self, prefix: &str, weight: u64) {
        let text =
            |value: u64| if weight == 0 { format!("{prefix}default") } else { format!("{prefix}{value}") };
        let scaled = 1 + (weight.clamp(10, 1000) - 10) * 9999 / 990;
        self.0
            .push(Setting(vec![("io.bfq.weight".into(), text(weight)), ("io.weight".into(), text(scaled))]));
    }

    fn set_if_given<T: ToString + Default + PartialEq>(&mut self, files: &str, value: T) {
        if value != T::default() {
            self.set(files, value);
        }
    }
}

fn or_max(limit: i64) -> String {
    if limit < 0 { "max".into() } else { limit.to_string() }
}

/// Maps 2 to 1, the default 1024 to the default 100, and 262,144 to 10,000.
fn cpu_weight(shares: u64) -> u64 {
    let level = (shares.clamp(2, 1 << 18) as f64).log2();
    10f64.powf((level * level + 125.0 * level - 126.0) / 612.0).round() as u64
}

pub fn list(resources: &Resources, is_unified: bool) -> Result<Vec<Setting>> {
    // A host may lack the files for swap. If it also lacks swap, there is nothing to limit.
    list_for(resources, is_unified, rustix::system::sysinfo().totalswap > 0).map(|settings| settings.0)
}

fn list_for(resources: &Resources, is_unified: bool, has_swap: bool) -> Result<Settings> {
    let Resources { memory, cpu, block_io, unified, .. } = resources;
    let memory = &Memory { swap: if has_swap { memory.swap } else { 0 }, ..memory.clone() };
    let mut settings = Settings::default();
    if is_unified {
        version_2(&mut settings, memory, cpu, block_io)?;
    } else {
        ensure!(unified.is_empty(), "linux.resources.unified needs cgroup v2");
        version_1(&mut settings, memory, cpu, block_io);
    }
    cpu.idle.inspect(|idle| settings.set("cpu.idle", idle));
    settings.set_if_given("cpuset.cpus", cpu.cpus.as_str());
    settings.set_if_given("cpuset.mems", cpu.mems.as_str());
    for (file, value) in unified.iter().filter(|(file, _)| *file != "pids.max") {
        ensure!(!file.contains(['/', ' ']), "invalid name {file} in linux.resources.unified");
        value.lines().for_each(|line| settings.set(file, line));
    }
    if let Some(limit) = resources.host_task_limit() {
        settings.set("pids.max", limit.map_or("max".into(), |limit| limit.to_string()));
    }
    Ok(settings)
}

fn throttles(io: &BlockIo) -> impl Iterator<Item = (&'static str, &'static str, &DeviceValue)> {
    let kinds = [
        ("read_bps", "rbps", &io.throttle_read_bps_device),
        ("write_bps", "wbps", &io.throttle_write_bps_device),
        ("read_iops", "riops", &io.throttle_read_iops_device),
        ("write_iops", "wiops", &io.throttle_write_iops_device),
    ];
    kinds.into_iter().flat_map(|(old, new, devices)| devices.iter().map(move |device| (old, new, device)))
}

fn version_1(settings: &mut Settings, memory: &Memory, cpu: &Cpu, io: &BlockIo) {
    settings.set_if_given("memory.limit_in_bytes", memory.limit);
    settings.set_if_given("memory.memsw.limit_in_bytes", memory.swap);
    settings.set_if_given("memory.soft_limit_in_bytes", memory.reservation);
    if let Some(swappiness) = memory.swappiness.filter(|swappiness| *swappiness != u64::MAX) {
        settings.set("memory.swappiness", swappiness);
    }
    settings.set_if_given("memory.oom_control", u8::from(memory.disable_oom_killer));
    settings.set_if_given("cpu.shares", cpu.shares);
    settings.set_if_given("cpu.cfs_period_us", cpu.period);
    settings.set_if_given("cpu.cfs_quota_us", cpu.quota);
    cpu.burst.inspect(|burst| settings.set("cpu.cfs_burst_us", burst));
    settings.set_if_given("cpu.rt_period_us", cpu.realtime_period);
    settings.set_if_given("cpu.rt_runtime_us", cpu.realtime_runtime);
    settings.set_if_given("blkio.weight blkio.bfq.weight", io.weight);
    for DeviceValue { major, minor, rate } in &io.weight_device {
        settings.set("blkio.weight_device blkio.bfq.weight_device", format!("{major}:{minor} {rate}"));
    }
    for (kind, _, DeviceValue { major, minor, rate }) in throttles(io) {
        settings.set(&format!("blkio.throttle.{kind}_device"), format!("{major}:{minor} {rate}"));
    }
}

fn version_2(settings: &mut Settings, memory: &Memory, cpu: &Cpu, io: &BlockIo) -> Result<()> {
    ensure!(!memory.disable_oom_killer, "linux.resources.memory.disableOOMKiller needs cgroup v1");
    ensure!(cpu.realtime_runtime == 0, "linux.resources.cpu.realtimeRuntime needs cgroup v1");
    for (file, limit) in [("memory.max", memory.limit), ("memory.low", memory.reservation)] {
        if limit != 0 {
            settings.set(file, or_max(limit));
        }
    }
    match memory.swap {
        0 => {}
        ..0 => settings.set("memory.swap.max", "max"),
        both => {
            ensure!(
                (1..=both).contains(&memory.limit),
                "a limit on swap needs a lower or equal one on memory"
            );
            settings.set("memory.swap.max", both - memory.limit);
        }
    }
    if cpu.shares != 0 {
        settings.set("cpu.weight", cpu_weight(cpu.shares));
    }
    let quota = or_max(if cpu.quota == 0 { -1 } else { cpu.quota });
    match (cpu.quota, cpu.period) {
        (0, 0) => {}
        (_, 0) => settings.set("cpu.max", quota),
        (_, period) => settings.set("cpu.max", format!("{quota} {period}")),
    }
    cpu.burst.inspect(|burst| settings.set("cpu.max.burst", burst));
    if io.weight != 0 {
        settings.set_io_weight("", io.weight);
    }
    for DeviceValue { major, minor, rate } in &io.weight_device {
        settings.set_io_weight(&format!("{major}:{minor} "), *rate);
    }
    for (_, kind, DeviceValue { major, minor, rate }) in throttles(io) {
        let rate = if *rate == 0 { "max".into() } else { rate.to_string() };
        settings.set("io.max", format!("{major}:{minor} {kind}={rate}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn lines(resources: serde_json::Value, is_unified: bool) -> Result<String> {
        let settings = list_for(&serde_json::from_value(resources)?, is_unified, true)?;
        Ok(settings
            .0
            .iter()
            .flat_map(|setting| &setting.0)
            .map(|(file, value)| format!("{file}={value};"))
            .collect())
    }

    #[test]
    fn each_version_gets_its_own_files() {
        let resources = json!({
            "memory": {"limit": 1000, "swap": 3000, "reservation": 0},
            "cpu": {"shares": 1024, "quota": 50000, "period": 100000, "cpus": "0-1"},
            "pids": {"limit": -1},
            "blockIO": {"weight": 0, "throttleReadBpsDevice": [{"major": 8, "minor": 0, "rate": 5}]},
        });
        assert_eq!(
            lines(resources.clone(), false).unwrap(),
            "memory.limit_in_bytes=1000;memory.memsw.limit_in_bytes=3000;cpu.shares=1024;cpu.cfs_period_us=100000;\
             cpu.cfs_quota_us=50000;blkio.throttle.read_bps_device=8:0 5;cpuset.cpus=0-1;pids.max=max;"
        );
        assert_eq!(
            lines(resources, true).unwrap(),
            "memory.max=1000;memory.swap.max=2000;cpu.weight=100;cpu.max=50000 100000;io.max=8:0 rbps=5;\
             cpuset.cpus=0-1;pids.max=max;"
        );
        let weights =
            json!({"blockIO": {"weight": 1000, "weightDevice": [{"major": 8, "minor": 0, "weight": 0}]}});
        assert_eq!(
            lines(weights, true).unwrap(),
            "io.bfq.weight=1000;io.weight=10000;io.bfq.weight=8:0 default;io.weight=8:0 default;"
        );
        assert_eq!([2, 262_144].map(cpu_weight), [1, 10_000]);
    }

    #[test]
    fn a_unified_name_cannot_be_a_path() {
        assert_eq!(lines(json!({"unified": {"memory.high": "5"}}), true).unwrap(), "memory.high=5;");
        assert!(lines(json!({"unified": {"../memory.high": "5"}}), true).is_err());
        assert!(lines(json!({"unified": {"memory.high": "5"}}), false).is_err());
    }
}
