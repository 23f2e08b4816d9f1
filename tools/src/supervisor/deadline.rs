//! Killing the Sentry on time, and with it every guest process.
//!
//! It has a thread of its own, since the supervisor's may be waiting for a caller that does not read its messages.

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

/// Has the host continue this process when the time comes: ^Z stops all its threads, and not all of the guest.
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
                // A sleep that is stopped may go on for all that was left of it.
                while let Some(left) = due.checked_duration_since(std::time::Instant::now()) {
                    std::thread::park_timeout(left);
                }
                has_passed.store(true, SeqCst);
                // It may have ended by itself.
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
