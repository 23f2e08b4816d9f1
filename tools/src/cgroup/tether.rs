//! A process that stays in the caller's cgroup when the supervisor moves to one beside it.
//!
//! systemd stops a unit by signalling the processes in its cgroup. This one passes signals on to the supervisor, and the
//! supervisor is killed if it dies. It also keeps that cgroup from being removed as empty.

use crate::host::signals::Signals;
use crate::jail::process::{Inheritance, Process};
use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::OFlags;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

/// The libc crate has it only for some targets.
const F_SETSIG: i32 = 10;

pub struct Tether {
    /// The reading end of a pipe whose writer only the process has.
    pipe: OwnedFd,
    process: Process,
}

impl Tether {
    /// No other thread may be running.
    pub fn start() -> Result<Self> {
        let (pipe, writer) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
        let (null, supervisor) = (std::fs::File::create("/dev/null")?, std::process::id());
        // systemd signals a service's own process wherever that is, and it must not get each signal twice.
        let forwards = std::env::var("SYSTEMD_EXEC_PID") != Ok(supervisor.to_string());
        let inheritance = Inheritance { log: null.as_fd(), descriptors: &[writer.as_fd()] };
        let process = Process::start_unconfined(inheritance, || {
            follow(&writer, forwards.then_some(supervisor as i32)).is_err().into()
        })?;
        let tether = Self { pipe, process };
        // The host itself then kills this process when the last writer closes, whatever it is doing.
        for (command, value) in
            [(libc::F_SETOWN, supervisor as i32), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)]
        {
            // SAFETY: each of these commands takes a number.
            if unsafe { libc::fcntl(tether.pipe.as_raw_fd(), command, value) } != 0 {
                return Err(std::io::Error::last_os_error()).context("cannot watch a pipe");
            }
        }
        Ok(tether)
    }
}

/// Returns when the supervisor has gone.
fn follow(pipe: &OwnedFd, supervisor: Option<i32>) -> Result<()> {
    let signals = Signals::intercept()?;
    loop {
        let mut polled = [PollFd::new(pipe, PollFlags::empty()), PollFd::new(&signals, PollFlags::IN)];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None))?;
        if !polled[0].revents().is_empty() {
            return Ok(());
        }
        if let Some((signal, supervisor)) = signals.next().zip(supervisor) {
            // SAFETY: `kill` takes only numbers.
            unsafe { libc::kill(supervisor, signal.number) };
        }
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        // Clearing `O_ASYNC` cannot fail. The wait fails only if the caller ignores SIGCHLD.
        let _ = rustix::fs::fcntl_setfl(&self.pipe, OFlags::empty());
        self.process.kill();
        let _ = self.process.wait();
    }
}
