//! Ends a sandbox: kills its processes, and then records their last reports.

use super::events::Events;
use super::{ControlServer, NetworkGofer, Sandbox, Status};
use crate::audit::{Ending, Log, Source};
use crate::control::GoferCommand;
use crate::failure::{Failure, OWN_FAILURE, TIMED_OUT};
use crate::messages;
use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec};
use sentry::events::Limit;
use std::time::{Duration, Instant};

/// How long the gofer may take to finish its work. It may be stuck on a file system, or frozen.
const GOFER_TIMEOUT: Duration = Duration::from_secs(30);

impl Sandbox {
    /// Handles the gofers' pending reports, and relays what any jailed process has printed.
    pub(super) fn drain_reports(&mut self) {
        self.gofer.iter_mut().for_each(|gofer| gofer.drain(&mut self.events));
        self.network.iter_mut().for_each(|network| network.jailed.drain(&mut self.events));
        messages::relay(&self.log);
    }

    /// Returns false if the command cannot be sent.
    fn ask_gofer(&mut self, command: GoferCommand, is_done: impl Fn(&Events) -> bool) -> bool {
        let Some(gofer) = &mut self.gofer else { return false };
        if gofer.socket.send(&command, Vec::new()).is_err() {
            return false;
        }
        let started = Instant::now();
        while !is_done(&self.events) && started.elapsed() < GOFER_TIMEOUT {
            let mut polled = [PollFd::new(&gofer.socket, PollFlags::IN)];
            let _ = rustix::event::poll(&mut polled, Some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
            if polled[0].revents().contains(PollFlags::HUP) {
                break;
            }
            gofer.drain(&mut self.events);
        }
        true
    }

    /// Has the gofer finish its pending work on git, and tells the user which commits and refs a command has dropped.
    pub(super) fn check_git(&mut self) {
        self.gofer.iter_mut().for_each(|gofer| gofer.drain(&mut self.events));
        if self.events.git.is_pending && self.ask_gofer(GoferCommand::CheckGit, |it| !it.git.is_pending) {
            self.events.git.finish();
            // If the gofer has gone, that is noticed elsewhere.
            self.ask_gofer(GoferCommand::Resume, |_| true);
        } else {
            self.events.git.check_packs();
        }
    }

    pub(super) fn end(
        mut self,
        outcome: Result<u8>,
        timed_out: bool,
        mut server: Option<ControlServer<'_>>,
    ) -> Result<u8> {
        self.sentry.process.kill();
        // The Sentry may have been reaped already. The file gofer is never waited for, since its exit is slow.
        let _ = self.sentry.process.wait();
        if let (Some(outcome), Some(server)) = (self.finish_save(), &mut server) {
            server.complete_save(outcome);
        }
        if self.events.audit.is_some() {
            self.sentry.drain(&mut self.events);
            self.ask_gofer(GoferCommand::StopChanges, |events| events.have_changes_stopped);
            // A gofer may be blocked on sending a report.
            self.drain_reports();
        }
        self.check_git();
        self.gofer.iter().for_each(|gofer| gofer.process.kill());
        self.network.iter_mut().for_each(NetworkGofer::stop);
        self.drain_reports();
        // The OOM killer may have killed the Sentry itself.
        if outcome.is_err() {
            self.warnings.iter_mut().for_each(|warnings| _ = warnings.warn(Limit::Memory, None));
        }
        let (reason, status) = match &outcome {
            Err(_) if timed_out => (Ending::Timeout, TIMED_OUT),
            Err(error) => {
                (Ending::Failed, error.downcast_ref().map_or(OWN_FAILURE, |it: &Failure| it.status))
            }
            Ok(status) if self.status == Status::Stopped => (Ending::Killed, *status),
            Ok(status) => (Ending::Exited, *status),
        };
        let timeout = self.supervision.timeout.filter(|_| matches!(reason, Ending::Timeout));
        let cgroup = self.any_cgroup().cloned();
        if let Some(log) = &mut self.events.audit {
            if let Some(cgroup) = cgroup {
                let throttled = cgroup.cpu_stats().is_some_and(|cpu| cpu.throttling.throttled_periods > 0);
                let limits = [("memory", cgroup.oom_kills() > 0), ("cpus", throttled)];
                limits.iter().filter(|it| it.1).for_each(|(key, _)| log.limit(key, Source::Supervisor));
            }
            timeout.inspect(|_| log.limit("timeout", Source::Supervisor));
            log.end(reason, Some(status));
        }
        timeout.inspect(|it| log::warn!("timed out after {}", humantime::format_duration(*it)));
        let outcome = if timeout.is_some() { Ok(status) } else { outcome };
        let outcome = self.events.audit.iter().try_for_each(Log::check).and(outcome);
        if let Some(server) = server.as_mut().filter(|_| self.supervision.outlives_first_process) {
            // The supervisor has no standard error, so the error goes to the clients.
            let _ = outcome.as_ref().inspect_err(|error| log::warn!("{error:#}"));
            server.relay_messages();
        }
        self.processes.set_all_killed(timeout.is_some());
        server.into_iter().for_each(|server| server.close(&self));
        // An unread message could carry a relay's descriptor and keep that open, so close the socket first.
        drop(self.sentry);
        let status = self.proxy.finish(status, self.status == Status::Stopped);
        self.events.unsaved.warn();
        outcome.and(Ok(status))
    }
}
