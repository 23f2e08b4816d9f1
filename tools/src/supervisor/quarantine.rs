//! Freezes a sandbox for good and cuts its network, so that what it has done can be inspected.

use super::{Sandbox, Status, pause};
use crate::audit::Ending;
use crate::failure::Failure;
use crate::messages;
use anyhow::Result;
use client::protocol::{ProcessInfo, QuarantineReport};
use rustix::net::{AddressFamily, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

impl Sandbox {
    /// A client may ask again, if it could not save the report.
    pub(super) fn quarantine(
        &mut self,
        list_processes: impl FnOnce(&Self) -> Vec<ProcessInfo>,
    ) -> Result<QuarantineReport> {
        let sentry = self.sentry.process.pid();
        self.network.iter_mut().try_for_each(|network| network.cut_off())?;
        let stopped = pause::stop(sentry);
        (self.status, self.is_quarantined) = (Status::Paused, true);
        let error =
            stopped.and_then(|()| self.network.iter().try_for_each(|_| reset_connections(sentry))).err();
        self.sentry.drain(&mut self.events);
        self.drain_reports();
        self.events.audit.iter_mut().for_each(|log| log.end(Ending::Quarantined, None));
        log::warn!("the sandbox is in quarantine, and will not go on");
        Ok(QuarantineReport {
            processes: list_processes(self),
            messages: messages::transcript(&mut 0),
            changes: self.events.changes(),
            audit_log: self.events.audit.as_ref().map(|log| log.path().into()),
            has_review: self.supervision.has_review,
            isolation_error: error.map(|error| Failure::from(error).message),
        })
    }
}

/// Resets each TCP socket that the Sentry holds, which drops its unsent data. The Sentry must be stopped.
fn reset_connections(sentry: Pid) -> Result<()> {
    let process = rustix::process::pidfd_open(sentry, PidfdFlags::empty())?;
    for entry in std::fs::read_dir(format!("/proc/{sentry}/fd"))? {
        let number = entry?.file_name().to_string_lossy().parse()?;
        let fd = rustix::process::pidfd_getfd(&process, number, PidfdGetfdFlags::empty())?;
        if matches!(sockopt::socket_domain(&fd), Ok(AddressFamily::INET | AddressFamily::INET6)) {
            rustix::net::connect_unspec(&fd)?;
        }
    }
    Ok(())
}
