//! Kills the Sentry at the deadline, and with it every guest process.
//!
//! A thread of its own does this, since the main one may be blocked writing to a caller that does not read.

use crate::policy::values::Name;
use crate::snapshot::Store;
use anyhow::{Context, Result};
use client::Client;
use rustix::process::{Pid, PidfdFlags, Signal};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

/// How often a stopped supervisor is continued, in case the terminal stops it again first.
const RETRY: Duration = Duration::from_millis(100);
/// A save relies on the Sentry, which must not be able to put its end off for ever.
const SAVE_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Deadline {
    outcome: Arc<OnceLock<Outcome>>,
    thread: std::thread::Thread,
}

enum Outcome {
    Passed,
    Cancelled,
}

/// A snapshot to take at the deadline.
pub struct LastSave {
    /// A connection to this supervisor, on which the save is asked for as by any client.
    pub socket: UnixStream,
    pub name: Name,
}

/// A POSIX timer that sends this process SIGCONT at the deadline. ^Z stops all of its threads, while parts of the guest
/// keep running.
struct ContinueTimer(libc::timer_t);

impl ContinueTimer {
    fn set(after: Duration) -> std::io::Result<Self> {
        let time =
            |it: Duration| libc::timespec { tv_sec: it.as_secs() as _, tv_nsec: it.subsec_nanos().into() };
        let times = libc::itimerspec { it_value: time(after), it_interval: time(RETRY) };
        // SAFETY: zeroes are a valid `sigevent`, and each pointer is to a live value of the type asked for.
        unsafe {
            let (mut event, mut timer) = (std::mem::zeroed::<libc::sigevent>(), std::ptr::null_mut());
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGCONT);
            let is_set = libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) == 0
                && libc::timer_settime(timer, 0, &times, std::ptr::null_mut()) == 0;
            if is_set { Ok(Self(timer)) } else { Err(std::io::Error::last_os_error()) }
        }
    }
}

// SAFETY: a timer belongs to the whole process, and its handle is only a name.
unsafe impl Send for ContinueTimer {}

impl Drop for ContinueTimer {
    fn drop(&mut self) {
        // SAFETY: the timer exists, and this is its only handle.
        unsafe { libc::timer_delete(self.0) };
    }
}

impl LastSave {
    /// Returns once the snapshot is in the store, or the save has failed or taken too long.
    fn run(self) -> Result<()> {
        let (done, outcome) = mpsc::channel();
        let save = move || {
            let client = Client::from_socket(self.socket, Client::DEFAULT_TIMEOUT)?;
            // What ran after the save would run again after the restore. A paused sandbox refuses, and is stopped anyway.
            let _ = client.freeze();
            Store::open()?.save(&client, &self.name, true)
        };
        std::thread::Builder::new().spawn(move || done.send(save()))?;
        outcome.recv_timeout(SAVE_TIMEOUT)?
    }
}

impl Deadline {
    pub fn start(sentry: Pid, timeout: Duration, save: Option<LastSave>) -> Result<Self> {
        let start = || {
            let sentry = rustix::process::pidfd_open(sentry, PidfdFlags::empty())?;
            let (timer, outcome) = (ContinueTimer::set(timeout + RETRY)?, Arc::new(OnceLock::new()));
            let (shared, due) = (outcome.clone(), Instant::now() + timeout);
            let thread = std::thread::Builder::new().spawn(move || {
                // A sleep that is stopped and continued may restart for its whole remainder, so wait in a way that
                // keeps the deadline.
                while let (None, Some(left)) = (shared.get(), due.checked_duration_since(Instant::now())) {
                    std::thread::park_timeout(left);
                }
                if shared.set(Outcome::Passed).is_ok() {
                    if let Some(Err(error)) = save.map(LastSave::run) {
                        log::warn!("cannot save the sandbox at its deadline: {error:#}");
                    }
                    // The Sentry may have exited already.
                    let _ = rustix::process::pidfd_send_signal(sentry, Signal::KILL);
                }
                drop(timer);
            })?;
            anyhow::Ok(Self { outcome, thread: thread.thread().clone() })
        };
        start().context("cannot set the deadline")
    }

    pub fn has_passed(&self) -> bool {
        matches!(self.outcome.get(), Some(Outcome::Passed))
    }

    /// Returns false if it is too late.
    pub fn cancel(&self) -> bool {
        let is_cancelled = self.outcome.set(Outcome::Cancelled).is_ok();
        self.thread.unpark();
        is_cancelled
    }
}
