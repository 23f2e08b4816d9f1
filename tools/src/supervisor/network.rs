//! Starting and ending the network gofer.

use super::events::Role;
use super::jailed::{JailedProcess, error_from_report};
use super::socket::Received;
use crate::control::Report;
use crate::plan::network::{self, NetworkNamespace, NetworkPlan};
use crate::roles;
use anyhow::{Context, Result, bail};
use client::{Error, ErrorKind};
use gofer::net::{ControlMessage, Filter, Rule};
use gofer::wire;
use rustix::event::{PollFd, PollFlags};
use std::os::fd::{AsFd, OwnedFd};

pub struct NetworkGofer {
    pub(super) jailed: JailedProcess,
    /// The gofer is in the container's own network namespace.
    pub holds_namespace: bool,
    /// The hosts for which it has a certificate.
    intercepted: Vec<Rule>,
    filters_sent: u64,
}

impl NetworkGofer {
    /// Also returns the Sentry's end of a socket to the gofer. It may start a thread.
    pub fn start(plan: NetworkPlan, caller: Option<(u32, u32)>, log: &OwnedFd) -> Result<(Self, OwnedFd)> {
        let is_joined = matches!(plan.namespace, NetworkNamespace::Joined(_));
        let holds_namespace = is_joined || plan.namespace == NetworkNamespace::New;
        // Under a rootless engine, a new user namespace would lose the capability to join the engine's network
        // namespace.
        let caller = caller.filter(|_| !is_joined || !rustix::process::geteuid().is_root());
        let (sentry_end, gofer_end) = wire::pair()?;
        // Only a sandbox on the host's network follows the host's resolv.conf and proxy variables. A container has its
        // own, and may be able to change them.
        let is_callers = plan.namespace == NetworkNamespace::Hidden;
        let (watcher_end, updates) = is_callers.then(wire::pair).transpose()?.unzip();
        let updates = updates.as_ref().map(AsFd::as_fd);
        let (receipts, receipts_writer) = plan.is_audited.then(wire::pair).transpose()?.unzip();
        let receipts = receipts.as_ref().map(AsFd::as_fd);
        let listeners = plan.published.iter().map(|published| published.0.as_fd());
        let kept: Vec<_> = listeners.chain([gofer_end.as_fd()]).chain(updates).chain(receipts).collect();
        let main = |socket: &OwnedFd| {
            roles::network::main(&plan, caller, socket.as_fd(), gofer_end.as_fd(), updates, receipts)
        };
        let mut jailed = JailedProcess::start(Role::NetworkGofer, caller.is_some(), log, &kept, main)?;
        jailed.receipts = receipts_writer;
        // The Sentry and the file gofer are forks of this process, so the secrets are read only now that they exist.
        let values = plan.secret_config.as_ref().map(network::read_secrets).transpose()?.unwrap_or_default();
        let proxies = is_callers.then(network::read_proxies).transpose()?.unwrap_or_default();
        jailed.socket.send(&ControlMessage::SetSecretsAndProxies(values, proxies.into()), Vec::new())?;
        if let Some(socket) = watcher_end {
            std::thread::Builder::new()
                .spawn(|| super::resolver::serve(socket))
                .context("cannot start a thread")?;
        }
        let intercepted = plan.secret_config.iter().flat_map(|it| it.hosts()).cloned().collect();
        Ok((Self { jailed, holds_namespace, intercepted, filters_sent: 0 }, sentry_end))
    }

    /// The gofer reads nothing from the guest before it is ready, so no guest can prolong this wait.
    pub fn wait_until_ready(&mut self) -> Result<()> {
        loop {
            let mut polled = [PollFd::new(&self.jailed.socket, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None))?;
            match self.jailed.socket.receive() {
                Received::Message(Report::Ready) => return Ok(()),
                Received::Message(report) => return Err(error_from_report(report)),
                Received::Closed => return Err(self.jailed.describe_end()),
                Received::Incomplete => {}
            }
        }
    }

    /// Returns the value that `Events::filters_set` has once the filter is in force.
    pub fn set_filter(&mut self, filter: Filter) -> Result<u64> {
        if let Some(rule) = filter.headers.iter().find(|rule| !self.intercepted.contains(&rule.host)) {
            let message = format!("headers can be set for {} only if the sandbox starts with it", rule.host);
            bail!(Error::new(ErrorKind::InvalidRequest, message));
        }
        self.jailed.socket.send(&ControlMessage::SetFilter(filter), Vec::new())?;
        self.filters_sent += 1;
        Ok(self.filters_sent)
    }

    /// Has the gofer drop the secrets and close every connection that it relays.
    pub fn cut_off(&mut self) -> Result<()> {
        self.jailed.socket.send(&ControlMessage::CutOff, Vec::new())
    }

    /// Kills and reaps the gofer, which frees its published ports.
    pub fn stop(&mut self) {
        self.jailed.process.kill();
        // The gofer may have been reaped already.
        let _ = self.jailed.process.wait();
    }
}
