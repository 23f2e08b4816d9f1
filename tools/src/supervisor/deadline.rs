//! Kills the Sentry at the deadline, and with it every guest process.
//!
//! A thread of its own does this, since the main one may be blocked writing to a caller that does not read.

use crate::policy::values::Name;
use crate::snapshot::Store;
use anyhow::{Context, Result};
use client::Client;
use parking_lot::{Condvar, Mutex};
use rustix::process::{Pid, PidfdFlags, Signal};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// How often a stopped supervisor is continued, in case the terminal stops it again first.
const RETRY: Duration = Duration::from_millis(100);
/// A save relies on the Sentry, which must not be able to put its end off for ever.
const SAVE_TIMEOUT: Duration = Duration::from_secs(600);
/// The wait after a save that has failed. It doubles, since the Sentry runs during each attempt.
const FIRST_SAVE_RETRY: Duration = Duration::from_secs(5);

pub struct Deadline(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    cancelled: Condvar,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// For the deadline, or for the next attempt at its save.
    Waiting,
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

/// `None` if the save has taken too long.
fn save(client: &Client, name: &Name) -> Option<Result<()>> {
    let ((done, outcome), client, name) = (mpsc::channel(), client.clone(), name.clone());
    let save = move || {
        // What ran after the save would run again after the restore. A paused sandbox refuses, and is stopped anyway.
        let _ = client.freeze();
        Store::open()?.save(&client, &name, true)
    };
    match std::thread::Builder::new().spawn(move || done.send(save())) {
        Ok(_) => outcome.recv_timeout(SAVE_TIMEOUT).ok(),
        Err(error) => Some(Err(error.into())),
    }
}

impl Shared {
    /// Returns false if the deadline has been cancelled.
    fn pass_at(&self, due: Instant) -> bool {
        let mut state = self.state.lock();
        // A sleep that is stopped and continued may restart for its whole remainder, so this waits for an instant.
        self.cancelled.wait_while_until(&mut state, |state| *state == State::Waiting, due);
        if *state == State::Waiting {
            *state = State::Passed;
        }
        *state == State::Passed
    }

    /// A sandbox that cannot be saved stays paused, until it can be or gets a new deadline. Returns false in the last case.
    fn save_last(&self, LastSave { socket, name }: LastSave) -> Result<bool> {
        let (client, mut wait) = (Client::from_socket(socket, Client::DEFAULT_TIMEOUT)?, FIRST_SAVE_RETRY);
        while let Err(error) = save(&client, &name).context("it has taken too long")? {
            log::warn!("cannot save the sandbox at its deadline: {error:#}");
            *self.state.lock() = State::Waiting;
            // It refuses if it is paused already.
            let _ = client.pause();
            let is_paused = client.is_paused();
            if !self.pass_at(Instant::now() + if is_paused { wait } else { Duration::ZERO }) {
                return Ok(false);
            }
            anyhow::ensure!(is_paused, "it cannot be paused either");
            wait *= 2;
        }
        Ok(true)
    }
}

impl Deadline {
    pub fn start(sentry: Pid, timeout: Duration, save: Option<LastSave>) -> Result<Self> {
        let start = || {
            let sentry = rustix::process::pidfd_open(sentry, PidfdFlags::empty())?;
            let (timer, due) = (ContinueTimer::set(timeout + RETRY)?, Instant::now() + timeout);
            let shared = Arc::new(Shared { state: Mutex::new(State::Waiting), cancelled: Condvar::new() });
            let deadline = Self(shared.clone());
            std::thread::Builder::new().spawn(move || {
                let gives_up = |error| {
                    log::warn!("cannot save the sandbox at its deadline: {error:#}");
                    true
                };
                if shared.pass_at(due) && save.is_none_or(|it| shared.save_last(it).unwrap_or_else(gives_up))
                {
                    // The Sentry may have exited already.
                    let _ = rustix::process::pidfd_send_signal(sentry, Signal::KILL);
                }
                drop(timer);
            })?;
            anyhow::Ok(deadline)
        };
        start().context("cannot set the deadline")
    }

    pub fn has_passed(&self) -> bool {
        *self.0.state.lock() == State::Passed
    }

    /// Returns false if it is too late.
    pub fn cancel(&self) -> bool {
        let mut state = self.0.state.lock();
        let is_in_time = *state == State::Waiting;
        if is_in_time {
            *state = State::Cancelled;
            self.0.cancelled.notify_one();
        }
        is_in_time
    }
}
