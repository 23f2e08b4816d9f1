//! A container's supervisor, from claiming the id until the sandbox ends.

use super::hooks::Stage;
use super::mirror::MirrorNamespaces;
use super::oom_score::OomScore;
use super::record::{Origin, Record};
use super::state::{Container, StateRoot};
use crate::cgroup::{Cgroup, Membership, Placement, Resources};
use crate::failure::Failure;
use crate::plan::Plan;
use crate::supervisor::Status;
use crate::supervisor::{ControlServer, HostSetup, Sandbox};
use anyhow::Result;
use client::protocol::WindowSize;
use rustix::process::Pid;
use std::os::fd::{BorrowedFd, OwnedFd};

/// A container to be made.
pub struct Launch {
    pub plan: Plan,
    pub origin: Origin,
    /// With `None`, the container gets a cgroup near the caller's if it has limits, or if it is detached and the host
    /// allows one.
    pub placement: Option<Placement>,
    /// The cgroup's limits. Where the plan has a stricter limit, that one applies.
    pub resources: Resources,
    pub oom_score: Option<OomScore>,
    pub console_size: WindowSize,
    pub creator: Option<Creator>,
}

/// The client that has asked for a sandbox, and waits for the supervisor's greeting.
pub struct Creator {
    pub socket: OwnedFd,
    /// The sandbox is killed when this client disconnects.
    pub owns_sandbox: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// This process is the supervisor, and removes the container when it ends, unless `keep`.
    Foreground { keep: bool },
    /// A child is the supervisor. The container waits for `start`, and stays until `delete`.
    Detached,
    /// A child is the supervisor. The container starts at once, and is removed when it ends.
    Background,
}

/// A container whose supervisor is this process. Dropping it removes the container, unless it is kept.
struct OwnedContainer {
    container: Container,
    record: Record,
    cgroup: Option<Membership>,
    is_kept: bool,
}

impl Drop for OwnedContainer {
    fn drop(&mut self) {
        if self.is_kept {
            // An engine reads the cgroup after the end, to learn whether memory ran out.
            return std::mem::forget(self.cgroup.take());
        }
        drop(self.cgroup.take());
        self.container.remove(&self.record).unwrap_or_else(|error| log::warn!("{}", Failure::from(error)));
    }
}

impl Launch {
    /// Makes this process the container's supervisor, and returns the container's exit status. It calls `announce` once
    /// the container exists. `preserved` become the first process's descriptors from 3 up. No other thread may be running.
    pub fn run(
        self,
        root: &StateRoot,
        id: &str,
        mode: Mode,
        preserved: &[BorrowedFd<'static>],
        announce: &mut (dyn FnMut() -> Result<()> + Send),
    ) -> Result<u8> {
        let Self { plan, origin, placement, resources, oom_score, creator, .. } = self;
        let (resources, is_detached) = (resources.within(plan.limits)?, mode == Mode::Detached);
        let (record, container) = (Record::new(origin)?, Container::create(root, id)?);
        let mut owned = OwnedContainer { container, record, cgroup: None, is_kept: false };
        owned.container.write(&owned.record)?;
        if is_detached || placement.is_some() || resources != Resources::default() {
            owned.enter_cgroup(placement, &resources, plan.has_default_limits && !plan.needs_cgroup())?;
        }
        let guest_oom_score = oom_score.map(OomScore::apply).transpose()?.flatten();
        let mut mirror = if is_detached { MirrorNamespaces::of(&plan) } else { MirrorNamespaces::default() };
        let resources = owned.cgroup.as_ref().map(|_| &resources);
        let cgroup = owned.cgroup.as_ref().map(|membership| membership.0.clone());
        let mut sandbox =
            Sandbox::create_in(plan, HostSetup { resources, cgroup, preserved, guest_oom_score })?;
        crate::messages::keep_transcript();
        sandbox.wait_until_created()?;
        mirror.network_holder = sandbox.network_holder();
        let created = CreatedContainer { sandbox, owned, creator };
        mirror.enter_and_run(|pid| created.supervise(pid, &mirror, mode, announce))
    }
}

impl OwnedContainer {
    fn enter_cgroup(
        &mut self,
        placement: Option<Placement>,
        resources: &Resources,
        can_do_without: bool,
    ) -> Result<()> {
        let is_needed = *resources != Resources::default() && !can_do_without
            || placement.is_some() && crate::host::is_hosts_root();
        let announce = |cgroup: &Cgroup| {
            let mut record = self.record.clone();
            record.cgroup = Some(cgroup.clone());
            self.container.write(&record)
        };
        match Cgroup::enter(&placement.unwrap_or(Placement::Nearby), resources, announce) {
            Ok(membership) => {
                (self.record.cgroup, self.cgroup) = (Some(membership.0.clone()), Some(membership))
            }
            Err(error) if is_needed => return Err(error.context("cannot enforce the limits")),
            Err(error) => log::debug!("the container has no cgroup: {}", Failure::from(error)),
        }
        Ok(())
    }
}

/// The fields are in the order in which they must be dropped.
struct CreatedContainer {
    sandbox: Sandbox,
    owned: OwnedContainer,
    creator: Option<Creator>,
}

impl CreatedContainer {
    fn supervise(
        mut self,
        pid: Pid,
        mirror: &MirrorNamespaces,
        mode: Mode,
        announce: &mut dyn FnMut() -> Result<()>,
    ) -> Result<u8> {
        let OwnedContainer { container, record, cgroup, is_kept } = &mut self.owned;
        let (container, cgroup) = (&*container, cgroup.as_ref().map(|membership| &membership.0));
        record.pid = Some(pid.as_raw_pid());
        let (hooks, state) = (&record.origin.hooks, record.describe(&container.id));
        hooks.run(Stage::Prestart, &state, cgroup)?;
        hooks.run(Stage::CreateRuntime, &state, cgroup)?;
        if !hooks.of(Stage::CreateContainer).is_empty() {
            mirror.in_network(|| hooks.run(Stage::CreateContainer, &state, cgroup))?;
        }
        let has_start_hooks =
            [Stage::StartContainer, Stage::Poststart].iter().any(|it| !hooks.of(*it).is_empty());
        let is_foreground = mode != Mode::Detached;
        let starts_at_once = is_foreground && !has_start_hooks;

        let listener = container.listen()?;
        let mut observer = |status| {
            record.status = status;
            container.write(record)
        };
        observer(if starts_at_once { Status::Running } else { Status::Created })?;
        announce()?;
        *is_kept = matches!(mode, Mode::Detached | Mode::Foreground { keep: true });
        let mut server = ControlServer::new(&container.id, listener, &mut observer)?;
        if let Some(Creator { socket, owns_sandbox }) = self.creator {
            server.add_connection(socket, owns_sandbox)?;
        }
        let mut sandbox = self.sandbox;
        if starts_at_once {
            sandbox.start()?;
        }
        std::thread::scope(|scope| {
            let start = || container.start(cgroup, || _ = container.request_end());
            let starter = (is_foreground && has_start_hooks).then(|| scope.spawn(start));
            let status = sandbox.serve(Some(server));
            starter.and_then(|starter| starter.join().ok()).transpose().and(status)
        })
    }
}
