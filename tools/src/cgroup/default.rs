//! The cgroup that enforces the default limits of a sandbox whose policy sets none. It holds only the Sentry and the
//! guest's processes.
//!
//! The supervisor stays in its caller's cgroup, so whatever kills that cgroup ends the sandbox too. Moving a
//! multi-threaded supervisor or a gofer out again would also take as long as a whole short run.

use super::layout::{self, Hierarchy};
use super::{Cgroup, Resources, Scope, Setting, nearby_settings, systemd, write};
use crate::failure::Failure;
use anyhow::{Context, Result, ensure};
use rustix::process::Pid;
use std::time::Duration;

/// How long systemd may take to answer, and then to create a scope. The user did not ask for a cgroup, but a busy host
/// is where a sandbox most needs one.
const SCOPE_TIMEOUT: Duration = Duration::from_secs(3);

/// Dropping it removes the cgroup, whose processes must have been killed.
pub struct DefaultCgroup(pub Cgroup);

impl Drop for DefaultCgroup {
    fn drop(&mut self) {
        // systemd removes a scope when its last process has gone.
        if self.0.scope.is_none() {
            self.0.remove().unwrap_or_else(|error| log::warn!("{}", Failure::from(error)));
        }
    }
}

fn log_failure<T>(outcome: Result<T>) -> Option<T> {
    outcome.map_err(|error| log::debug!("the sandbox has no limit on memory: {}", Failure::from(error))).ok()
}

impl DefaultCgroup {
    /// Calls `fork`, and puts the new process in a cgroup with these limits if the host allows that. The process must
    /// start no other until it is told to. No other thread may be running.
    pub fn with_process<T>(
        resources: &Resources,
        fork: impl FnOnce() -> Result<T>,
        pid_of: impl FnOnce(&T) -> Pid,
    ) -> Result<(T, Option<Self>)> {
        let mut hierarchies = log_failure(layout::discover()).unwrap_or_default();
        let name = super::own_name();
        hierarchies.retain(|it| it.is_unified() || it.has("memory") || it.has("pids"));
        if hierarchies.first().is_some_and(Hierarchy::is_unified) {
            let process = fork()?;
            let cgroup = log_failure(Self::adopt(pid_of(&process), &name, hierarchies, resources));
            return Ok((process, cgroup));
        }
        // In cgroup v1, moving another process waits for an RCU grace period and moving oneself does not. So this
        // thread enters the cgroup, forks, and leaves.
        let can_return = |it: &Hierarchy| layout::is_writable(&it.origin.join(it.join_file()));
        hierarchies.retain(can_return);
        let Some(cgroup) = log_failure(Self::make(&name, hierarchies, resources)) else {
            return Ok((fork()?, None));
        };
        let groups = || cgroup.0.groups.iter();
        let entered = groups().try_for_each(|it| write(&it.directory.join(it.hierarchy.join_file()), "0"));
        let leave =
            || groups().try_for_each(|it| write(&it.hierarchy.origin.join(it.hierarchy.join_file()), "0"));
        if log_failure(entered.context("cannot join a cgroup")).is_none() {
            leave().context("cannot leave a cgroup")?;
            return Ok((fork()?, None));
        }
        let process = fork();
        leave().context("cannot leave a cgroup")?;
        Ok((process?, Some(cgroup)))
    }

    fn make(name: &str, hierarchies: Vec<Hierarchy>, resources: &Resources) -> Result<Self> {
        let cgroup = Self(Cgroup::nearby(name, hierarchies)?);
        // A controller stays enabled in every ancestor, and `cpu` or `io` would change how the host shares those out.
        cgroup.0.make(|controller| matches!(controller, "memory" | "pids"))?;
        cgroup.0.write_supported(resources)?;
        Ok(cgroup)
    }

    fn adopt(pid: Pid, name: &str, hierarchies: Vec<Hierarchy>, resources: &Resources) -> Result<Self> {
        let pid = pid.as_raw_pid();
        ensure!(super::is_offered(&hierarchies[0], "memory"), "our cgroup has no memory controller");
        if systemd::must_ask_for_nearby(&hierarchies) {
            ensure!(systemd::shares_pid_namespace(), "systemd is not in our PID namespace");
            let (scope, settings) =
                (Scope::nearby(name, &hierarchies[0]), nearby_settings(resources, &hierarchies[0])?);
            let cgroup = Self(Cgroup::in_scope(scope, pid as u32, hierarchies, &settings, SCOPE_TIMEOUT)?);
            return cgroup.0.write_supported(resources).and(Ok(cgroup));
        }
        let cgroup = Self::make(name, hierarchies, resources)?;
        write(&cgroup.0.groups[0].directory.join("cgroup.procs"), &pid.to_string())
            .context("cannot join a cgroup")?;
        Ok(cgroup)
    }
}

impl Cgroup {
    /// Sets the limit on memory, which must succeed, and those on swap and tasks if the host supports them.
    pub fn apply_supported(&self, resources: &Resources) -> Result<()> {
        self.tell_systemd(&self.write_supported(resources)?)
    }

    /// Returns what it has written.
    fn write_supported(&self, resources: &Resources) -> Result<Vec<Setting>> {
        let mut least = Resources::default();
        least.memory.limit = resources.memory.limit;
        let write = |resources| {
            let settings = nearby_settings(resources, &self.groups[0].hierarchy)?;
            self.write_settings(&settings).and(Ok(settings))
        };
        write(resources).or_else(|_| write(&least))
    }
}
