//! The Sentry's or a gofer's process, with the supervisor's socket to it.

use super::events::{Events, Role};
use super::socket::{ControlSocket, Received};
use crate::audit::Log;
use crate::control::{GoferCommand, Report};
use crate::failure::{Failure, NOT_FOUND, OWN_FAILURE};
use crate::jail::process::{Inheritance, Process};
use anyhow::{Result, anyhow};
use gofer::{git_guard::Notice, wire};
use rustix::net::SendFlags;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub struct JailedProcess {
    pub process: Process,
    pub socket: ControlSocket,
    /// For the network gofer: a socket that gets a byte for each of its events that is in the audit log.
    pub receipts: Option<OwnedFd>,
    role: Role,
}

impl JailedProcess {
    /// Runs `main` in a new process. It gets its end of the socket, and may also use the descriptors in `kept`.
    pub fn start(
        role: Role,
        new_user_namespace: bool,
        log: &OwnedFd,
        kept: &[BorrowedFd<'_>],
        main: impl FnOnce(&OwnedFd) -> u8,
    ) -> Result<Self> {
        let (socket, far_end) = wire::pair()?;
        let inheritance = Inheritance { log: log.as_fd(), descriptors: &[&[far_end.as_fd()], kept].concat() };
        Ok(Self {
            process: Process::start(new_user_namespace, inheritance, || main(&far_end))?,
            socket: ControlSocket::new(socket)?,
            receipts: None,
            role,
        })
    }

    /// As `Events::take`.
    fn take(&mut self, report: Report, events: &mut Events) -> Option<Report> {
        let (is_yes, fd) = match (self.role, report) {
            (Role::FileGofer, Report::Git(Notice::NeedsJournal)) => (true, events.git.share_journal()),
            (Role::FileGofer, Report::Git(Notice::Proposal(proposal))) => (events.git.judge(proposal), None),
            (Role::FileGofer, Report::NeedsAccessServer) => (true, start_access_server()),
            (Role::FileGofer, Report::NeedsAuditLog) => {
                (events.audit.as_ref().is_some_and(Log::is_whole), None)
            }
            (role, report) => {
                let is_event = matches!(report, Report::Network(_));
                let other = events.take(role, report);
                // Without its receipt the network gofer waits, until the end of the sandbox kills it.
                if is_event && events.audit.as_ref().is_some_and(Log::is_whole) {
                    self.receipts.iter().for_each(|socket| {
                        _ = rustix::net::send(socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
                    });
                }
                return other;
            }
        };
        // The file gofer has just asked, and reads all that it is sent.
        let _ = self.socket.send(&GoferCommand::Answer(is_yes), fd.into_iter().collect());
        None
    }

    /// The next report, if one is waiting and `events` does not handle it. Fails if the process has exited.
    pub fn report(&mut self, events: &mut Events) -> Result<Option<Report>> {
        match self.socket.receive() {
            Received::Message(report) => Ok(self.take(report, events)),
            Received::Incomplete => Ok(None),
            Received::Closed => Err(self.describe_end()),
        }
    }

    /// Like `report`, for a gofer, whose only other report is a failure.
    pub fn failure(&mut self, events: &mut Events) -> Option<anyhow::Error> {
        self.report(events).map_or_else(Some, |report| report.map(error_from_report))
    }

    /// Handles the events that are in the socket now. It returns even if more keep coming.
    pub fn drain(&mut self, events: &mut Events) {
        let waiting = rustix::io::ioctl_fionread(&self.socket).unwrap_or(0);
        for _ in 0..waiting / wire::HEADER as u64 {
            let Received::Message(report) = self.socket.receive() else { break };
            self.take(report, events);
        }
    }

    pub fn describe_end(&mut self) -> anyhow::Error {
        let role = self.role;
        self.process.kill();
        match self.process.wait().map(|status| (status.terminating_signal(), status.exit_status())) {
            Ok((Some(signal), _)) => anyhow!("the {role} was killed by signal {signal}"),
            Ok((_, status)) => anyhow!("the {role} exited unexpectedly with status {}", status.unwrap_or(0)),
            Err(error) => error,
        }
    }
}

fn start_access_server() -> Option<OwnedFd> {
    let (own_end, far_end) = wire::pair().ok()?;
    std::thread::Builder::new().spawn(move || crate::host::access::serve(own_end)).ok().and(Some(far_end))
}

pub fn error_from_report(report: Report) -> anyhow::Error {
    match report {
        Report::Failed(failure) | Report::NotSpawned(_, failure) => {
            Failure { status: failure.status.clamp(OWN_FAILURE, NOT_FOUND), ..failure }.into()
        }
        _ => anyhow!("a process of the sandbox sent an unexpected message"),
    }
}
