//! Timers on the monotonic clock.

use super::Instant;
use abi::errno::*;
use parking_lot::Mutex;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

type Key = (Instant, u64);

/// A call that is due at some instant. Dropping it cancels the call, unless that has begun.
pub struct Timer(Key);

impl Timer {
    /// `callback` runs on the monitor and must not wait for anything but short locks.
    pub fn new(due: Instant, callback: impl FnOnce() + Send + 'static) -> Self {
        let timers = &super::get().timers;
        let mut pending = timers.pending.lock();
        pending.serial += 1;
        let key = (due, pending.serial);
        pending.calls.insert(key, Box::new(callback));
        timers.arm(&mut pending, due);
        Self(key)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // The host's timer stays armed: most timeouts are cancelled, and the next is seldom sooner.
        let call = super::get().timers.pending.lock().calls.remove(&self.0);
        drop(call);
    }
}

/// Runs `work` with no timer's call in progress. Those that fall due meanwhile are made afterwards.
pub fn without_timers<T>(work: impl FnOnce() -> T) -> T {
    let timers = &super::get().timers;
    let result = {
        let _firing = timers.firing.lock();
        work()
    };
    let mut pending = timers.pending.lock();
    pending.armed_for = None;
    timers.arm(&mut pending, Instant::now());
    result
}

pub(super) struct Timers {
    host_timer: OwnedFd,
    pending: Mutex<Pending>,
    /// Held while calls are made.
    firing: Mutex<()>,
}

#[derive(Default)]
struct Pending {
    calls: BTreeMap<Key, Box<dyn FnOnce() + Send>>,
    serial: u64,
    armed_for: Option<Instant>,
}

impl Timers {
    pub fn new() -> SysResult<Self> {
        let host_timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Self { host_timer, pending: Mutex::default(), firing: Mutex::default() })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.host_timer.as_fd()
    }

    fn arm(&self, pending: &mut Pending, due: Instant) {
        if pending.armed_for.is_some_and(|armed| armed <= due) {
            return;
        }
        pending.armed_for = Some(due);
        let time = abi::time::Timespec::from(due.0.max(Duration::from_nanos(1)));
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Timespec { tv_sec: time.seconds, tv_nsec: time.nanos },
        };
        rustix::time::timerfd_settime(&self.host_timer, TimerfdTimerFlags::ABSTIME, &setting)
            .expect("the time is valid");
    }

    /// Makes the calls that were due on entry, so that a short period cannot keep the monitor here.
    pub fn fire(&self) {
        let Some(_firing) = self.firing.try_lock() else { return };
        let mut pending = self.pending.lock();
        let later = pending.calls.split_off(&(Instant::now(), u64::MAX));
        let due = std::mem::replace(&mut pending.calls, later);
        pending.armed_for = None;
        if let Some(&(next, _)) = pending.calls.keys().next() {
            self.arm(&mut pending, next);
        }
        drop(pending);
        due.into_values().for_each(|call| call());
    }
}
