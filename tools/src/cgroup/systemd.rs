//! The systemd driver: a transient scope that systemd delegates to us, asked for with its own `busctl`.

use super::layout::{self, Hierarchy};
use super::properties::{self, Property};
use super::settings::Setting;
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

/// Where a user's systemd and its bus are. The variable is unset under cron and `su`, and in a system unit.
fn users_runtime_directory() -> PathBuf {
    let usual = || format!("/run/user/{}", rustix::process::geteuid().as_raw()).into();
    std::env::var_os("XDG_RUNTIME_DIR").map_or_else(usual, PathBuf::from)
}

/// Whether the caller's systemd runs, and so can make a cgroup of version 2 beside the caller's.
fn can_make_nearby(hierarchies: &[Hierarchy]) -> bool {
    let runtime = || if crate::host::is_hosts_root() { "/run".into() } else { users_runtime_directory() };
    matches!(hierarchies, [only] if only.is_unified()) && runtime().join("systemd").is_dir()
}

/// Whether only systemd can make a cgroup beside the caller's.
pub fn must_ask_for_nearby(hierarchies: &[Hierarchy]) -> bool {
    can_make_nearby(hierarchies) && !layout::is_writable(hierarchies[0].nearest_parent())
}

/// Whether a cgroup beside the caller's would be in a slice. There systemd turns off the controllers that no unit of its
/// own needs, at any time.
pub fn owns_nearby(hierarchies: &[Hierarchy]) -> bool {
    can_make_nearby(hierarchies)
        && hierarchies[0].nearest_parent().extension().is_some_and(|it| it == "slice")
        && shares_pid_namespace()
}

/// Whether systemd runs in this PID namespace. A container may have the host's bus, where our pids would name other
/// processes.
pub fn shares_pid_namespace() -> bool {
    // With `hidepid` the file cannot be read, and systemd is assumed.
    matches!(&*read("/proc/1/comm".as_ref()), "systemd" | "")
}

/// The innermost slice above a cgroup that belongs to the user's manager, or else to the system's.
fn slice_above(cgroup: &Path, is_users: bool) -> Option<&str> {
    let mut names = cgroup.iter().filter_map(|name| name.to_str());
    if is_users {
        names.find(|name| name.starts_with("user@"))?;
    }
    names.take_while(|name| name.ends_with(".slice")).last()
}

fn words(properties: Vec<Property>) -> Vec<String> {
    let count = properties.len().to_string();
    let each =
        properties.iter().flat_map(|(name, kind, value)| [*name, *kind].into_iter().chain(value.split(' ')));
    [count].into_iter().chain(each.map(Into::into)).collect()
}

/// Makes a call with all the properties, and if systemd refuses that, without the recent ones.
fn with_recent_if_known(
    common: Vec<Property>,
    recent: Vec<Property>,
    call: impl Fn(Vec<String>) -> Result<()>,
) -> Result<()> {
    if !recent.is_empty() && call(words([common.clone(), recent].concat())).is_ok() {
        return Ok(());
    }
    call(words(common))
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

    /// A scope in the caller's slice, so that the limits of that still apply.
    pub fn nearby(name: &str, Hierarchy { mount, origin, .. }: &Hierarchy) -> Self {
        let is_users = !crate::host::is_hosts_root();
        let slice = origin.strip_prefix(mount).ok().and_then(|cgroup| slice_above(cgroup, is_users));
        Self { unit: format!("{name}.scope"), slice: slice.unwrap_or_default().into(), is_users }
    }

    fn call(&self, method: &str, signature: &str, arguments: &[String], timeout: Duration) -> Result<()> {
        let mut command = Command::new("busctl");
        command.args([if self.is_users { "--user" } else { "--system" }, "--quiet", "--", "call"]);
        command.args(MANAGER).args([method, signature, &self.unit]).args(arguments);
        command.env("PATH", SYSTEM_PATH).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        command.env("XDG_RUNTIME_DIR", users_runtime_directory());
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
    pub fn start(&self, pid: u32, settings: &[Setting], timeout: Duration) -> Result<PathBuf> {
        let mut properties = vec![
            ("PIDs", "au", format!("1 {pid}")),
            ("Delegate", "b", "true".into()),
            ("DefaultDependencies", "b", "false".into()),
            ("CollectMode", "s", "inactive-or-failed".into()),
        ];
        let accounts = ["MemoryAccounting", "CPUAccounting", "TasksAccounting"];
        properties.extend(accounts.map(|name| (name, "b", "true".into())));
        properties.extend((!self.slice.is_empty()).then(|| ("Slice", "s", self.slice.clone())));
        properties.extend(properties::common(settings)?);
        with_recent_if_known(properties, properties::recent(settings, true), |words| {
            let arguments = [vec!["fail".into()], words, vec!["0".into()]].concat();
            self.call("StartTransientUnit", "ssa(sv)a(sa(sv))", &arguments, timeout)
        })?;
        let started = Instant::now();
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

    pub fn update(&self, settings: &[Setting]) -> Result<()> {
        with_recent_if_known(properties::common(settings)?, properties::recent(settings, false), |words| {
            self.call("SetUnitProperties", "sba(sv)", &[vec!["true".into()], words].concat(), BUS_TIMEOUT)
        })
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
    fn a_path_names_a_unit() {
        let scope = Scope::parse("system.slice:docker:abc", "other").unwrap();
        assert_eq!((scope.slice.as_str(), scope.unit.as_str()), ("system.slice", "docker-abc.scope"));
        assert!(Scope::parse("/docker/abc", "other").is_err());
    }

    #[test]
    fn each_manager_has_slices_of_its_own() {
        let terminal = Path::new("user.slice/user-7.slice/user@7.service/app.slice/app-x.slice/tab.scope");
        assert_eq!(slice_above(terminal, true), Some("app-x.slice"));
        assert_eq!(slice_above(terminal, false), Some("user-7.slice"));
        assert_eq!(slice_above("user.slice/user-7.slice/session-1.scope".as_ref(), true), None);
    }
}
