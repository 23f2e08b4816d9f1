//! The monitor, the Sentry's first thread. It waits for timers, host descriptors and child processes, replaces stuck
//! workers, and is the ptrace tracer.

use super::{Instant, Runtime, worker};
use crate::host::{headroom, process};
use abi::{errno::*, poll::Events};
use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// How often workers are looked at while any is busy.
const TICK: Duration = Duration::from_millis(5);
/// The same, after `QUIET_TICKS` with no sign of a slow task. On a busy core each tick costs a guest its caches.
const SLOW_TICK: Duration = Duration::from_millis(20);
const QUIET_TICKS: u32 = 20;

// Watched descriptors are known by their numbers, and these by what no number can be.
const KICK: u64 = u64::MAX;
const TIMERS: u64 = u64::MAX - 1;
const CHILDREN: u64 = u64::MAX - 2;

type Job = Box<dyn FnOnce() + Send>;

pub struct Monitor {
    pub(super) epoll: OwnedFd,
    kick: OwnedFd,
    child_signals: OwnedFd,
    /// The monitor is not ticking.
    is_idle: AtomicBool,
    jobs: Mutex<Vec<Job>>,
}

impl Monitor {
    pub(super) fn new(timers: BorrowedFd<'_>) -> SysResult<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let kick = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let child_signals = process::child_signals()?;
        for (fd, token) in [(kick.as_fd(), KICK), (timers, TIMERS), (child_signals.as_fd(), CHILDREN)] {
            epoll::add(&epoll, fd, EventData::new_u64(token), EventFlags::IN | EventFlags::ET)?;
        }
        Ok(Self { epoll, kick, child_signals, is_idle: AtomicBool::new(false), jobs: Mutex::default() })
    }

    fn kick(&self) {
        let _ = rustix::io::write(&self.kick, &1u64.to_ne_bytes());
    }

    pub(super) fn note_activity(&self) {
        if self.is_idle.load(SeqCst) && self.is_idle.swap(false, SeqCst) {
            self.kick();
        }
    }

    /// Has the monitor's thread run `job`, after any that were posted before.
    pub fn post(&self, job: impl FnOnce() + Send + 'static) {
        self.jobs.lock().push(Box::new(job));
        self.kick();
    }
}

pub fn run(child_changed: impl Fn(i32, process::Change)) -> ! {
    let runtime = super::get();
    let monitor = &runtime.monitor;
    process::prefer_low_latency();
    let mut progress = vec![0; runtime.cores.all().len()];
    let tick_after = |quiet_ticks| Instant::after(if quiet_ticks < QUIET_TICKS { TICK } else { SLOW_TICK });
    let (mut next_tick, mut quiet_ticks) = (tick_after(0), 0);
    let mut events = [const { MaybeUninit::uninit() }; 64];
    loop {
        let tick = Timespec { tv_sec: 0, tv_nsec: next_tick.remaining().subsec_nanos().into() };
        let timeout = (!monitor.is_idle.load(SeqCst)).then_some(&tick);
        let ready = epoll::wait(&monitor.epoll, &mut events, timeout).map_or(&mut [][..], |(ready, _)| ready);
        for event in ready {
            match event.data.u64() {
                KICK => {
                    let jobs = std::mem::take(&mut *monitor.jobs.lock());
                    jobs.into_iter().for_each(|job| job());
                }
                TIMERS => runtime.timers.fire(),
                CHILDREN => {
                    let _ = rustix::io::read(&monitor.child_signals, &mut [0; 128]);
                    while let Some((pid, change)) = process::wait(-1, false) {
                        child_changed(pid, change);
                    }
                }
                fd => runtime.watches.dispatch(fd as _, Events::from_bits_truncate({ event.flags }.bits())),
            }
        }
        if timeout.is_none() {
            next_tick = tick_after(quiet_ticks);
        } else if Instant::now() >= next_tick {
            // Set first, so that a worker which starts meanwhile is either seen or sees it.
            monitor.is_idle.store(true, SeqCst);
            let activity = check_workers(runtime, &mut progress);
            if activity != Activity::Idle {
                monitor.is_idle.store(false, SeqCst);
            }
            quiet_ticks = if activity == Activity::Slow { 0 } else { quiet_ticks.saturating_add(1) };
            next_tick = tick_after(quiet_ticks);
        }
    }
}

/// What the workers have done since the last tick.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Activity {
    Idle,
    Busy,
    /// One has been in the same task throughout, or is in one while others wait.
    Slow,
}

/// Replaces each worker that keeps others waiting.
fn check_workers(runtime: &'static Runtime, last_progress: &mut [u64]) -> Activity {
    let mut activity = Activity::Idle;
    for (core, last) in runtime.cores.all().iter().zip(last_progress) {
        let progress = core.progress.load(SeqCst);
        let (moved, in_task) = (std::mem::replace(last, progress) != progress, progress % 2 == 1);
        let waiting = core.owner.load(SeqCst) != 0 && core.has_work();
        if !moved && waiting {
            if !in_task {
                // A guest can overwrite the futex word that the worker sleeps on.
                core.force_wake();
            } else if !headroom::is_exhausted() {
                worker::replace(core);
            }
        }
        if moved || in_task || waiting {
            activity =
                activity.max(if in_task && (waiting || !moved) { Activity::Slow } else { Activity::Busy });
        }
    }
    activity
}
