//! The systemd driver: a transient scope that systemd delegates to us, asked for with its own `busctl`.

use super::layout::{self, Hierarchy};
use super::resources::{DEFAULT_PERIOD, Resources};
use super::settings::cpu_weight;
use super::{POLL_INTERVAL, read};
use crate::host::SYSTEM_PATH;
use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// The default timeout of a D-Bus call.
pub const BUS_TIMEOUT: Duration = Duration::from_secs(25);
const MANAGER: [&str; 3] =
    ["org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Scope {
    unit: String,
    /// Empty for the manager's default.
    slice: String,
    /// The scope belongs to the user's manager, not the system's.
    is_users: bool,
}

/// A name, a D-Bus type and a value, as `busctl` takes them.
type Property = (&'static str, &'static str, String);

/// Whether the caller cannot create a cgroup beside its own, but has a systemd user manager that can.
pub fn must_ask_for_nearby(hierarchies: &[Hierarchy]) -> bool {
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    matches!(hierarchies, [only] if only.is_unified() && !layout::is_writable(only.nearest_parent()))
        && runtime.is_some_and(|runtime| runtime.join("systemd").is_dir())
}

/// Whether systemd runs in this PID namespace. A container may have the host's bus, where our pids would name other
/// processes.
pub fn shares_pid_namespace() -> bool {
    // With `hidepid` the file cannot be read, and systemd is assumed.
    matches!(&*read("/proc/1/comm".as_ref()), "systemd" | "")
}

/// The limits as unit properties. systemd rewrites the cgroup's files from these when it reloads.
fn limits(resources: &Resources, is_unified: bool) -> Vec<Property> {
    let Resources { memory, cpu, .. } = resources;
    let unsigned = |limit: i64| u64::try_from(limit).unwrap_or(u64::MAX);
    let period = if cpu.period == 0 { DEFAULT_PERIOD } else { cpu.period };
    // systemd stores a quota as a whole percentage, so round up to one.
    let per_second = unsigned(cpu.quota).checked_mul(1_000_000).map(|time| time.div_ceil(period));
    let per_second = per_second.and_then(|time| time.checked_next_multiple_of(10_000)).unwrap_or(u64::MAX);
    let swap = if memory.swap < 0 { u64::MAX } else { unsigned(memory.swap.saturating_sub(memory.limit)) };
    let tasks = resources.host_task_limit();
    let properties = [
        (memory.limit != 0, if is_unified { "MemoryMax" } else { "MemoryLimit" }, unsigned(memory.limit)),
        (memory.reservation != 0 && is_unified, "MemoryLow", unsigned(memory.reservation)),
        (memory.swap != 0 && is_unified, "MemorySwapMax", swap),
        (cpu.shares != 0 && is_unified, "CPUWeight", cpu_weight(cpu.shares)),
        (cpu.shares != 0 && !is_unified, "CPUShares", cpu.shares),
        (cpu.period != 0, "CPUQuotaPeriodUSec", cpu.period),
        (cpu.quota != 0, "CPUQuotaPerSecUSec", per_second),
        (tasks.is_some(), "TasksMax", tasks.flatten().unwrap_or(u64::MAX)),
    ];
    let given = properties.into_iter().filter(|(is_given, ..)| *is_given);
    given.map(|(_, name, value)| (name, "t", value.to_string())).collect()
}

fn words(properties: Vec<Property>) -> Vec<String> {
    let count = properties.len().to_string();
    let each =
        properties.iter().flat_map(|(name, kind, value)| [*name, *kind].into_iter().chain(value.split(' ')));
    [count].into_iter().chain(each.map(Into::into)).collect()
}

impl Scope {
    /// `default_name` serves if the path gives none.
    pub fn parse(path: &str, default_name: &str) -> Result<Self> {
        let is_plain = path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b":-_.\\@".contains(&byte));
        let (&[slice, prefix, name], true) = (&path.split(':').collect::<Vec<_>>()[..], is_plain) else {
            bail!("with --systemd-cgroup, linux.cgroupsPath must be slice:prefix:name, not \"{path}\"");
        };
        let unit = match (prefix, name) {
            (_, "") => format!("{default_name}.scope"),
            ("", _) => format!("{name}.scope"),
            _ => format!("{prefix}-{name}.scope"),
        };
        Ok(Self { unit, slice: slice.into(), is_users: !crate::host::is_hosts_root() })
    }

    fn call(&self, method: &str, signature: &str, arguments: &[String], timeout: Duration) -> Result<()> {
        let mut command = Command::new("busctl");
        command.args([if self.is_users { "--user" } else { "--system" }, "--quiet", "--", "call"]);
        command.args(MANAGER).args([method, signature, &self.unit]).args(arguments);
        command.env("PATH", SYSTEM_PATH).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut busctl = command.spawn().context("cannot run busctl")?;
        // busctl's own timeout does not cover the handshake with the bus.
        let mut hang_up = Vec::from_iter(busctl.stderr.iter().map(|it| PollFd::new(it, PollFlags::empty())));
        if poll(&mut hang_up, timeout.try_into().ok().as_ref()) == Ok(0) {
            busctl.kill().and_then(|()| busctl.wait()).context("cannot end busctl")?;
            bail!("systemd does not answer");
        }
        let output = busctl.wait_with_output().context("cannot wait for busctl")?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "systemd refuses {}: {}", self.unit, errors.trim());
        Ok(())
    }

    /// Has systemd create the scope with a process in it. Returns the cgroup's path from the root of a hierarchy.
    pub fn start(
        &self,
        pid: u32,
        resources: &Resources,
        is_unified: bool,
        timeout: Duration,
    ) -> Result<PathBuf> {
        let mut properties = vec![
            ("PIDs", "au", format!("1 {pid}")),
            ("Delegate", "b", "true".into()),
            ("DefaultDependencies", "b", "false".into()),
            ("CollectMode", "s", "inactive-or-failed".into()),
        ];
        let accounts = ["MemoryAccounting", "CPUAccounting", "TasksAccounting"];
        properties.extend(accounts.map(|name| (name, "b", "true".into())));
        properties.extend((!self.slice.is_empty()).then(|| ("Slice", "s", self.slice.clone())));
        properties.extend(limits(resources, is_unified));
        let arguments = [vec!["fail".into()], words(properties), vec!["0".into()]].concat();
        let started = Instant::now();
        self.call("StartTransientUnit", "ssa(sv)a(sa(sv))", &arguments, timeout)?;
        loop {
            let memberships = read(format!("/proc/{pid}/cgroup").as_ref());
            let mut paths = memberships.lines().filter_map(|line| Some(Path::new(line.split_once(":/")?.1)));
            if let Some(path) = paths.find(|path| path.ends_with(&self.unit)) {
                return Ok(path.into());
            }
            ensure!(started.elapsed() < timeout, "systemd does not start {}", self.unit);
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    pub fn update(&self, resources: &Resources, is_unified: bool) -> Result<()> {
        let arguments = [vec!["true".into()], words(limits(resources, is_unified))].concat();
        self.call("SetUnitProperties", "sba(sv)", &arguments, BUS_TIMEOUT)
    }

    pub fn stop(&self) {
        // systemd has usually removed the empty scope already.
        let _ = self.call("StopUnit", "ss", &["replace".into()], BUS_TIMEOUT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_names_a_unit_and_limits_become_properties() {
        let scope = Scope::parse("system.slice:docker:abc", "other").unwrap();
        assert_eq!((scope.slice.as_str(), scope.unit.as_str()), ("system.slice", "docker-abc.scope"));
        assert!(Scope::parse("/docker/abc", "other").is_err());
        let resources = serde_json::json!({"memory": {"limit": -1}, "cpu": {"quota": 12345}});
        assert_eq!(
            words(limits(&serde_json::from_value(resources).unwrap(), true)).join(" "),
            "2 MemoryMax t 18446744073709551615 CPUQuotaPerSecUSec t 130000"
        );
    }
}
