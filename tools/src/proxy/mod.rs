//! A host process's part as a guest process's stand-in: its streams, its terminal and its signals are the guest's.

mod relay;
mod streams;
mod terminal;

use crate::control::{ProcessControl, Program};
use crate::host::signals::{self, Received, Signals};
use crate::plan::TerminalUse;
use anyhow::Result;
use rustix::process::Signal;
use sentry::config::{Notice, ProcessConfig};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use streams::HostStreams;
use terminal::TerminalInput;

/// How long a caller that does not read its output can put off the end of a sandbox that was killed.
const KILLED_OUTPUT_TIMEOUT: std::time::Duration = std::time::Duration::from_millis(500);

pub struct ProcessProxy {
    signals: Signals,
    streams: HostStreams,
}

impl ProcessProxy {
    /// Also returns what to send to the Sentry. It may start threads.
    pub fn new(
        signals: Signals,
        config: ProcessConfig,
        terminal: TerminalUse,
        preserved: &[BorrowedFd<'static>],
    ) -> Result<(Self, Box<Program>, Vec<OwnedFd>)> {
        let (streams, guest) = HostStreams::new(terminal, preserved)?;
        let program = Program { config, streams: guest.kinds, terminal: streams.window_size() };
        Ok((Self { signals, streams }, Box::new(program), guest.fds))
    }

    /// Passes on a signal, if one has come.
    pub fn forward(&mut self, mut send: impl FnMut(ProcessControl) -> Result<()>) -> Result<()> {
        let Some(Received { number, from_terminal }) = self.signals.next() else { return Ok(()) };
        let resize = |streams: &HostStreams| streams.window_size().map(ProcessControl::Resize);
        if number == libc::SIGTSTP {
            send(ProcessControl::Signal { number: libc::SIGSTOP, whole_group: true })?;
            self.keyboard().inspect(|keyboard| keyboard.suspend());
            if !signals::stop_as_job(false) {
                // To signal oneself cannot fail. It returns once the sender lets us go on.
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

    /// The Sentry may be lying, so it can stop only a job that has the keyboard, which its user can resume.
    pub fn handle_notice(&self, notice: Notice) {
        let Some(keyboard) = self.keyboard() else { return };
        match notice {
            Notice::Wants(input) => keyboard.want(input),
            Notice::Continued => keyboard.resume(),
            Notice::Stopped if terminal::is_job() => {
                // A raw terminal has not signalled the rest of the job, such as a script that waits for us.
                let has_taken_key = keyboard.is_raw();
                self.streams.wait_for_output();
                keyboard.suspend();
                if !signals::stop_as_job(has_taken_key) {
                    // To signal oneself cannot fail.
                    let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::CONT);
                }
            }
            Notice::Stopped => {}
        }
    }

    /// Waits for the last output of a process that has ended to reach the caller, and returns the status to exit with.
    /// The process cannot know that a relayed write has failed, and its success must not hide that.
    pub fn finish(self, status: u8, was_killed: bool) -> u8 {
        let is_written = self.streams.finish(was_killed.then_some(KILLED_OUTPUT_TIMEOUT));
        if status == 0 && !is_written { crate::failure::OWN_FAILURE } else { status }
    }
}

/// It is readable when there is a signal to forward.
impl AsFd for ProcessProxy {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}
