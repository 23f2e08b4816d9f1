//! Makes a host process act for a guest process: it shares its streams and terminal with the guest process, forwards
//! its signals, and stops when that stops. The supervisor does this for the first process, and `cloison exec` for its
//! own.

mod input;
mod relay;
mod streams;
mod terminal;

use crate::control::ProcessControl;
use crate::failure::{OWN_FAILURE, TIMED_OUT};
use crate::host::signals::{self, Received, Signals};
use crate::messages;
use crate::plan::TerminalUse;
use anyhow::Result;
use client::protocol::{Event, ExitStatus, Request, TerminalNotice};
use client::{Client, Process, Streams};
use rustix::event::{PollFd, PollFlags};
use rustix::process::Signal;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use streams::HostStreams;
use terminal::TerminalInput;

/// After a sandbox is killed, how long its remaining output may wait for a caller that is not reading.
const KILLED_OUTPUT_TIMEOUT: Duration = Duration::from_millis(500);

pub struct ProcessProxy {
    signals: Signals,
    streams: HostStreams,
}

impl ProcessProxy {
    /// Also returns the guest process's ends of the streams. It may start threads.
    pub fn new(
        signals: Signals,
        terminal: TerminalUse,
        preserved: &[BorrowedFd<'static>],
    ) -> Result<(Self, Streams)> {
        let (streams, guest) = HostStreams::new(terminal, preserved)?;
        Ok((Self { signals, streams }, guest))
    }

    /// Acts for a process that `client` has started with `ProcessSpec::events`, until it ends. Returns the status to exit with.
    pub fn follow(mut self, client: &Client, process: &Process) -> Result<u8> {
        loop {
            let exit = process.wait_timeout(Duration::ZERO);
            for event in client.take_events() {
                match event {
                    Event::Message(line) => messages::relay_line(&line),
                    Event::Terminal { notice, .. } => self.handle_notice(notice),
                }
            }
            match exit {
                Ok(None) => {}
                Ok(Some(exit)) => {
                    return Ok(
                        self.finish(if exit.timed_out { TIMED_OUT } else { exit.status.shell_code() }, false)
                    );
                }
                // The supervisor was killed, and the process with it.
                Err(_) => return Ok(self.finish(ExitStatus::KILLED.shell_code(), false)),
            }
            let mut polled = [PollFd::new(client, PollFlags::IN), PollFd::new(&self, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None))?;
            // If the supervisor has gone, the next round finds out.
            let _ = self.forward(|control| {
                Ok(client.notify(&match control {
                    ProcessControl::Signal { number, whole_group } => {
                        Request::Signal { process: process.id, signal: number, group: whole_group }
                    }
                    ProcessControl::Resize(size) => Request::Resize { process: process.id, size },
                })?)
            });
        }
    }

    /// Passes on a signal, if one has come.
    pub fn forward(&mut self, mut send: impl FnMut(ProcessControl) -> Result<()>) -> Result<()> {
        let Some(Received { number, from_terminal }) = self.signals.next() else { return Ok(()) };
        let resize = |streams: &HostStreams| streams.window_size().map(ProcessControl::Resize);
        if number == libc::SIGTSTP {
            send(ProcessControl::Signal { number: libc::SIGSTOP, whole_group: true })?;
            self.keyboard().inspect(|keyboard| keyboard.suspend());
            if !signals::stop_as_job(false) {
                // SIGTSTP does not stop an orphaned group, so use SIGSTOP. The call returns once this process is
                // continued.
                let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::STOP);
            }
            return Ok(());
        }
        if number == libc::SIGCONT {
            resize(&self.streams).map(&mut send).transpose()?;
        }
        let signal = ProcessControl::Signal { number, whole_group: from_terminal || number == libc::SIGCONT };
        send((number == libc::SIGWINCH).then(|| resize(&self.streams)).flatten().unwrap_or(signal))
    }

    fn keyboard(&self) -> Option<&TerminalInput> {
        self.streams.keyboard.as_ref()
    }

    /// The Sentry is untrusted, so a notice can stop only a job that relays the terminal, which its user can resume.
    pub fn handle_notice(&self, notice: TerminalNotice) {
        let Some(keyboard) = self.keyboard() else { return };
        match notice {
            TerminalNotice::Wants(input) => keyboard.want(input),
            TerminalNotice::Continued => keyboard.resume(),
            TerminalNotice::Stopped if terminal::is_job() => {
                // A raw terminal did not send SIGTSTP to the rest of the job, such as a script that waits for us, so we
                // must.
                let has_taken_key = keyboard.is_raw();
                self.streams.wait_for_output();
                keyboard.suspend();
                if !signals::stop_as_job(has_taken_key) {
                    // This process was not stopped, so the guest must not stay stopped: SIGCONT is forwarded to it.
                    let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::CONT);
                }
            }
            TerminalNotice::Stopped => {}
        }
    }

    /// Waits until the output of a process that has ended has reached the caller, and returns the status to exit with.
    /// If a relayed write failed, which the process could not know, a status of 0 becomes an error.
    pub fn finish(self, status: u8, was_killed: bool) -> u8 {
        let is_written = self.streams.finish(was_killed.then_some(KILLED_OUTPUT_TIMEOUT));
        if status == 0 && !is_written { OWN_FAILURE } else { status }
    }
}

/// The descriptor is readable when there is a signal to forward.
impl AsFd for ProcessProxy {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}
