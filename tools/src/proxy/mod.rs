//! A host process's part as a guest process's stand-in: its streams, its terminal and its signals are the guest's.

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

/// How long a caller that does not read its output can put off the end of a sandbox that was killed.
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
    pub fn handle_notice(&self, notice: TerminalNotice) {
        let Some(keyboard) = self.keyboard() else { return };
        match notice {
            TerminalNotice::Wants(input) => keyboard.want(input),
            TerminalNotice::Continued => keyboard.resume(),
            TerminalNotice::Stopped if terminal::is_job() => {
                // A raw terminal has not signalled the rest of the job, such as a script that waits for us.
                let has_taken_key = keyboard.is_raw();
                self.streams.wait_for_output();
                keyboard.suspend();
                if !signals::stop_as_job(has_taken_key) {
                    // To signal oneself cannot fail.
                    let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::CONT);
                }
            }
            TerminalNotice::Stopped => {}
        }
    }

    /// Waits for the last output of a process that has ended to reach the caller, and returns the status to exit with.
    /// The process cannot know that a relayed write has failed, and its success must not hide that.
    pub fn finish(self, status: u8, was_killed: bool) -> u8 {
        let is_written = self.streams.finish(was_killed.then_some(KILLED_OUTPUT_TIMEOUT));
        if status == 0 && !is_written { OWN_FAILURE } else { status }
    }
}

/// It is readable when there is a signal to forward.
impl AsFd for ProcessProxy {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}
