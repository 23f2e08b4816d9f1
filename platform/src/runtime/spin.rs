//! Spinning on a spare core, which makes a hand-off ten times cheaper than one within a core.
//!
//! A core is spare if the CPU quota has room and nothing else wants it for long, be that a guest or another
//! program. The spinner learns that by yielding now and then, and seeing how long that takes.

use super::cores::Core;
use super::worker::Tenure;
use crate::stub::layout::Globals;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

/// Times are in TSC ticks, which is what a stub can read. This is near enough on any host.
const MICROSECOND: u64 = 3000;
/// A spinner is invited after this many requests, each within `BUSY_GAP` of the last.
const BUSY_REQUESTS: u32 = 4;
const BUSY_GAP: u64 = 300 * MICROSECOND;
const IDLE_LIMIT: u64 = 1000 * MICROSECOND;
const YIELD_INTERVAL: u64 = 40 * MICROSECOND;
/// A yield that takes this long has run somebody else for a time slice.
const CONTENDED: u64 = 500 * MICROSECOND;
const MIN_BACK_OFF: u64 = 1000 * MICROSECOND;
const MAX_BACK_OFF: u64 = 256 * MIN_BACK_OFF;
/// How long a guest spins on a request that is untaken, taken, or blocked. A core that goes idle is dear to wake.
const PATIENCE: [u64; 3] = [60 * MICROSECOND, 200 * MICROSECOND, 30 * MICROSECOND];

fn ticks() -> u64 {
    // SAFETY: the instruction only reads a counter.
    unsafe { std::arch::x86_64::_rdtsc() }
}

pub struct Spin {
    globals: &'static Globals,
    /// How many guests may be running beside a spinner.
    guest_limit: usize,
    running_guests: AtomicUsize,
    /// A worker is spinning or has been invited to.
    taken: AtomicBool,
    next_choice: AtomicUsize,
    not_before: AtomicU64,
    back_offs: AtomicU32,
}

/// How busy one worker has lately been.
#[derive(Default)]
pub struct Demand {
    last_request: u64,
    streak: u32,
}

impl Spin {
    pub fn new(globals: &'static Globals, cores: usize, cpu_quota: Option<f64>) -> Self {
        for (place, ticks) in globals.patience.iter().zip(PATIENCE) {
            place.store(ticks as u32, Relaxed);
        }
        Self {
            globals,
            guest_limit: match cpu_quota.map(|quota| quota as usize) {
                _ if cores == 1 => 0,
                Some(quota) if quota < cores => quota.saturating_sub(1),
                _ => usize::MAX,
            },
            running_guests: AtomicUsize::new(0),
            taken: AtomicBool::new(false),
            next_choice: AtomicUsize::new(0),
            not_before: AtomicU64::new(0),
            back_offs: AtomicU32::new(0),
        }
    }

    pub fn guest_runs(&self) {
        self.running_guests.fetch_add(1, Relaxed);
    }

    pub fn guest_blocks(&self) {
        self.running_guests.fetch_sub(1, Relaxed);
    }

    fn fits_quota(&self) -> bool {
        self.running_guests.load(Relaxed).max(1) <= self.guest_limit
    }

    /// For a worker that has just served its own core.
    pub fn consider_inviting(&self, busy: &Core, demand: &mut Demand) {
        let now = ticks();
        let gap = now.wrapping_sub(std::mem::replace(&mut demand.last_request, now));
        demand.streak = if gap < BUSY_GAP { demand.streak.saturating_add(1) } else { 0 };
        let wanted = demand.streak >= BUSY_REQUESTS && self.running_guests.load(Relaxed) > 0;
        if !wanted
            || !self.fits_quota()
            || now < self.not_before.load(Relaxed)
            || self.taken.swap(true, Relaxed)
        {
            return;
        }
        demand.streak = 0;
        let cores = &super::get().cores;
        let count = cores.all().len();
        let choice = &cores.all()[(busy.index + 1 + self.next_choice.load(Relaxed) % (count - 1)) % count];
        if cores.ensure_worker(choice) {
            choice.invited.store(true, Relaxed);
            choice.wake();
        } else {
            self.back_off();
            self.taken.store(false, Relaxed);
        }
    }

    fn back_off(&self) {
        let times = self.back_offs.fetch_add(1, Relaxed).min(16);
        self.not_before.store(ticks() + (MIN_BACK_OFF << times).min(MAX_BACK_OFF), Relaxed);
        self.next_choice.fetch_add(1, Relaxed);
    }

    /// Serves every guest's requests for as long as that pays.
    pub fn spin(&self, tenure: Tenure) {
        self.globals.spinner.store(tenure.core.index as u32 + 1, Relaxed);
        let started = ticks();
        let (mut now, mut last_work, mut last_yield) = (started, started, started);
        while tenure.holds() && self.fits_quota() {
            for _ in 0..32 {
                if tenure.core.has_work() {
                    break;
                }
                std::hint::spin_loop();
            }
            if ticks().wrapping_sub(last_yield) > YIELD_INTERVAL {
                std::thread::yield_now();
                last_yield = ticks();
            }
            // A yield or a preemption has kept us from the core.
            if ticks().wrapping_sub(now) > CONTENDED {
                self.globals.spinner.store(0, Relaxed);
                tenure.core.has_guest.store(false, Relaxed);
                tenure.run_ready_tasks();
                // A guest that keeps making calls is no reason to stay away.
                if !tenure.core.has_guest.load(Relaxed) {
                    self.back_off();
                }
                break;
            }
            let worked = tenure.run_ready_tasks();
            now = ticks();
            if worked {
                last_work = now;
            } else if now.wrapping_sub(last_work) > IDLE_LIMIT {
                break;
            }
            if now.wrapping_sub(started) > 10 * CONTENDED && self.back_offs.load(Relaxed) > 0 {
                self.back_offs.store(0, Relaxed);
            }
        }
        self.globals.spinner.store(0, Relaxed);
        self.taken.store(false, Relaxed);
    }
}
