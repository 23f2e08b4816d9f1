//! Kills the Sentry at the deadline, and with it every guest process.
//!
//! A thread of its own does this, since the main one may be blocked writing to a caller that does not read.

use anyhow::{Context, Result};
use rustix::process::{Pid, PidfdFlags, Signal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// How often a stopped supervisor is continued, in case the terminal stops it again first.
const RETRY: Duration = Duration::from_millis(100);

pub struct Deadline {
    has_passed: Arc<AtomicBool>,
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

impl Deadline {
    pub fn start(sentry: Pid, timeout: Duration) -> Result<Self> {
        let start = || {
            let sentry = rustix::process::pidfd_open(sentry, PidfdFlags::empty())?;
            let (timer, has_passed) =
                (ContinueTimer::set(timeout + RETRY)?, Arc::new(AtomicBool::new(false)));
            let (deadline, due) =
                (Self { has_passed: has_passed.clone() }, std::time::Instant::now() + timeout);
            std::thread::Builder::new().spawn(move || {
                // A sleep that is stopped and continued may restart for its whole remainder, so wait in a way that
                // keeps the deadline.
                while let Some(left) = due.checked_duration_since(std::time::Instant::now()) {
                    std::thread::park_timeout(left);
                }
                has_passed.store(true, SeqCst);
                // The Sentry may have exited already.
                let _ = rustix::process::pidfd_send_signal(sentry, Signal::KILL);
                drop(timer);
            })?;
            anyhow::Ok(deadline)
        };
        start().context("cannot set the deadline")
    }

    pub fn has_passed(&self) -> bool {
        self.has_passed.load(SeqCst)
    }
}
