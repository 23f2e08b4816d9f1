//! A cgroup's settings as the properties of a systemd unit. At a reload, systemd rewrites the files from these.

use super::resources::{DEFAULT_PERIOD, parse_bandwidth, parse_limit};
use super::settings::{Setting, last_value};
use anyhow::{Context, Result};

/// A name, a D-Bus type and a value, as `busctl` takes them.
pub type Property = (&'static str, &'static str, String);

/// The files that hold one number, with the property of each.
const NUMBERS: [(&str, &str); 11] = [
    ("memory.max", "MemoryMax"),
    ("memory.high", "MemoryHigh"),
    ("memory.low", "MemoryLow"),
    ("memory.min", "MemoryMin"),
    ("memory.swap.max", "MemorySwapMax"),
    ("memory.limit_in_bytes", "MemoryLimit"),
    ("cpu.weight", "CPUWeight"),
    ("cpu.shares", "CPUShares"),
    ("io.weight", "IOWeight"),
    ("blkio.weight", "BlockIOWeight"),
    ("pids.max", "TasksMax"),
];
/// `CONFIG_NR_CPUS` can be no more.
const MAX_CPUS: usize = 8192;

/// A limit, with systemd's value for none.
fn unsigned(text: &str) -> Option<u64> {
    if text == "-1" { Some(u64::MAX) } else { parse_limit(text).ok().map(|limit| limit as u64) }
}

/// A list such as `0-2,9` as an array of bytes, with a bit for each number.
fn bit_mask(list: &str) -> Option<String> {
    let mut bytes = Vec::new();
    for range in list.split(',').map(str::trim).filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let last = last.parse().ok().filter(|last| *last < MAX_CPUS)?;
        bytes.resize(bytes.len().max(last / 8 + 1), 0);
        (first.parse::<usize>().ok()?..=last).for_each(|bit| bytes[bit / 8] |= 1 << (bit % 8));
    }
    Some(Vec::from_iter([bytes.len()].iter().chain(&bytes).map(usize::to_string)).join(" "))
}

fn cpu_quota(settings: &[Setting]) -> Result<Vec<Property>> {
    let value = |file| last_value(settings, file);
    let (quota, period) = match value("cpu.max") {
        Some(text) => parse_bandwidth(text).map(|(quota, period)| (Some(quota as u64), period))?,
        None => (value("cpu.cfs_quota_us").and_then(unsigned), value("cpu.cfs_period_us").and_then(unsigned)),
    };
    let period = period.filter(|period| *period != 0);
    // systemd stores a quota as a whole percentage, so round up to one.
    let per_second = |quota: u64| {
        let time = quota.checked_mul(1_000_000)?.div_ceil(period.unwrap_or(DEFAULT_PERIOD));
        time.checked_next_multiple_of(10_000)
    };
    let quota = quota.map(|quota| per_second(quota).unwrap_or(u64::MAX));
    let both = [("CPUQuotaPeriodUSec", period), ("CPUQuotaPerSecUSec", quota)];
    Ok(both.into_iter().filter_map(|(name, value)| Some((name, "t", value?.to_string()))).collect())
}

/// The properties that each supported version of systemd has. It leaves alone the limits of single devices.
pub fn common(settings: &[Setting]) -> Result<Vec<Property>> {
    let mut properties = Vec::new();
    for (file, name) in NUMBERS {
        let values = settings.iter().flat_map(|setting| &setting.0).filter(|choice| choice.0 == file);
        let mut numbers = values.filter_map(|(_, value)| unsigned(value.trim_start_matches("default ")));
        properties.extend(numbers.next_back().map(|number| (name, "t", number.to_string())));
    }
    properties.extend(cpu_quota(settings)?);
    for (file, name) in [("cpuset.cpus", "AllowedCPUs"), ("cpuset.mems", "AllowedMemoryNodes")] {
        if let Some(list) = last_value(settings, file) {
            properties.push((
                name,
                "ay",
                bit_mask(list).with_context(|| format!("invalid {file} \"{list}\""))?,
            ));
        }
    }
    Ok(properties)
}

/// The properties that came with systemd 252 and 253. Only a new scope can take `OOMPolicy`.
pub fn recent(settings: &[Setting], is_new: bool) -> Vec<Property> {
    let is_on = |file| last_value(settings, file) == Some("1");
    let zswap = last_value(settings, "memory.zswap.max").and_then(unsigned);
    let properties = [
        is_on("cpu.idle").then(|| ("CPUWeight", "t", "0".into())),
        // Or the next reload would make it idle again.
        (last_value(settings, "cpu.idle") == Some("0")
            && last_value(settings, "cpu.weight").is_none()
            && !is_new)
            .then(|| ("CPUWeight", "t", "100".into())),
        zswap.map(|bytes| ("MemoryZSwapMax", "t", bytes.to_string())),
        (is_new && is_on("memory.oom.group")).then(|| ("OOMPolicy", "s", "kill".into())),
    ];
    properties.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn described(resources: serde_json::Value, is_unified: bool) -> Result<String> {
        let settings = crate::cgroup::settings::list(&serde_json::from_value(resources)?, is_unified)?;
        let all = common(&settings)?.into_iter().chain(recent(&settings, true));
        Ok(all.map(|(name, _, value)| format!("{name}={value};")).collect())
    }

    #[test]
    fn limits_become_properties() {
        let resources = json!({"memory": {"limit": -1}, "cpu": {"quota": 12345}});
        for (is_unified, memory) in [(true, "MemoryMax"), (false, "MemoryLimit")] {
            let expected = format!("{memory}=18446744073709551615;CPUQuotaPerSecUSec=130000;");
            assert_eq!(described(resources.clone(), is_unified).unwrap(), expected);
        }
    }

    #[test]
    fn so_do_cpusets_and_unified_keys_which_have_the_last_word() {
        let resources = json!({
            "memory": {"limit": 4096}, "cpu": {"cpus": "0-2,9"},
            "unified": {"memory.max": "1M", "cpu.max": "max 50000", "io.weight": "default 7\n8:0 9", "memory.oom.group": "1"},
        });
        assert_eq!(
            described(resources, true).unwrap(),
            "MemoryMax=1048576;IOWeight=7;CPUQuotaPeriodUSec=50000;CPUQuotaPerSecUSec=18446744073709551615;\
             AllowedCPUs=2 7 2;OOMPolicy=kill;"
        );
        assert!(described(json!({"cpu": {"cpus": "0-99999999999"}}), true).is_err());
    }
}
