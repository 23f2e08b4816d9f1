//! Spinning on a spare core, which makes a hand-off several times cheaper than one within a core.
//!
//! A core is spare if the CPU quota allows its use and nothing else wants it for long. The spinner learns of other
//! programs by yielding now and then, and seeing how long that takes. When guests want every core, it keeps one
//! only while their calls come so fast that it saves more than it takes.

use super::cores::Core;
use super::worker::{self, Assignment};
use crate::layout::Globals;
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

/// Times are in TSC ticks, which is what a stub can read. This is near enough on any host.
const MICROSECOND: u64 = 3000;
/// A worker starts to spin after so many requests, each within this time of the last.
const BUSY: RateThreshold = RateThreshold { requests: 4, gap: 300 * MICROSECOND };
/// The same, when guests want every core.
const DENSE: RateThreshold = RateThreshold { requests: 32, gap: 15 * MICROSECOND };
/// About what the spinner saves a guest on each request.
const SAVING: u64 = 5 * MICROSECOND;
/// How much more than it saves the spinner may take from guests that want its core.
const MAX_DEBT: u64 = 200 * MICROSECOND;
/// A sandbox that ends sooner than this would not earn back the threads that a spinner needs.
const WARM_UP: u64 = 8000 * MICROSECOND;
const IDLE_LIMIT: u64 = 1000 * MICROSECOND;
/// The spinner yields after each turn.
const TURN_LENGTH: u64 = 40 * MICROSECOND;
/// A yield that takes this long has run somebody else for a time slice.
const CONTENDED: u64 = 500 * MICROSECOND;
const MIN_BACK_OFF: u64 = 1000 * MICROSECOND;
const MAX_BACK_OFF: u64 = 256 * MIN_BACK_OFF;
/// How long a guest spins on a request that no worker has picked up, that is being served, or that is blocked. A
/// core that goes idle is slow to wake.
const SPIN_TICKS: [u64; 3] = [15 * MICROSECOND, 200 * MICROSECOND, 30 * MICROSECOND];

pub fn ticks() -> u64 {
    // SAFETY: the instruction only reads a counter.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[derive(Clone, Copy)]
struct SpinTurn {
    started: u64,
    requests: u64,
    /// A guest on the spinner's own core has made a request, and cannot go on while it spins.
    blocks_guest: bool,
}

impl SpinTurn {
    fn begin() {
        TURN.set(Some(Self { started: ticks(), requests: 0, blocks_guest: false }));
    }

    fn is_over(self) -> bool {
        self.blocks_guest || ticks().wrapping_sub(self.started) > TURN_LENGTH
    }
}

thread_local!(static TURN: Cell<Option<SpinTurn>> = const { Cell::new(None) });

/// Counts a request that was made on this host CPU.
pub fn note_request(cpu: u16) {
    let core = super::get().cores.serving(cpu.into());
    if !core.has_guest.load(Relaxed) {
        core.has_guest.store(true, Relaxed);
    }
    if let Some(turn) = TURN.get() {
        let is_beside = worker::own_core().is_some_and(|own| own.index == core.index);
        let blocks_guest = turn.blocks_guest || is_beside;
        TURN.set(Some(SpinTurn { requests: turn.requests + 1, blocks_guest, ..turn }));
    }
}

/// Whether this thread is the spinner, and has nothing better to do than to watch the guest that it serves.
pub fn may_spin_for_event() -> bool {
    TURN.get().is_some_and(|turn| !turn.blocks_guest)
        && worker::own_core().is_some_and(|core| !core.has_work())
}

/// Spins until `attempt` gives a value, other work comes or the turn is over.
pub fn spin_for_event<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    let (core, turn) = (worker::own_core()?, TURN.get()?);
    while !core.has_work() && !turn.is_over() {
        for _ in 0..8 {
            if let Some(value) = attempt() {
                return Some(value);
            }
            std::hint::spin_loop();
        }
    }
    None
}

pub struct Spin {
    globals: &'static Globals,
    /// How many guests the CPU quota lets run beside a spinner.
    guest_limit: u32,
    /// A worker is spinning or has been asked to.
    taken: AtomicBool,
    next_choice: AtomicUsize,
    not_before: AtomicU64,
    back_offs: AtomicU32,
}

/// A rate of requests: so many in a row, each within `gap` ticks of the last.
struct RateThreshold {
    requests: u32,
    gap: u64,
}

impl RateThreshold {
    /// Adds a request to a streak, and says whether that is long enough.
    fn is_reached(&self, streak: &mut u32, gap: u64) -> bool {
        *streak = if gap < self.gap { streak.saturating_add(1) } else { 0 };
        *streak >= self.requests
    }
}

/// How busy one worker has lately been.
#[derive(Default)]
pub struct WorkerLoad {
    last_request: u64,
    busy_streak: u32,
    dense_streak: u32,
}

impl Spin {
    pub fn new(globals: &'static Globals, cores: usize, cpu_quota: Option<f64>) -> Self {
        for (place, ticks) in globals.spin_ticks.iter().zip(SPIN_TICKS) {
            place.store(ticks as u32, Relaxed);
        }
        globals.max_guests_beside_spinner.store(cores as u32 - 1, Relaxed);
        Self {
            globals,
            guest_limit: match cpu_quota.map(|quota| quota as u32) {
                _ if cores == 1 => 0,
                Some(quota) if quota < cores as u32 => quota.saturating_sub(1),
                _ => u32::MAX,
            },
            taken: AtomicBool::new(false),
            next_choice: AtomicUsize::new(0),
            not_before: AtomicU64::new(ticks() + WARM_UP),
            back_offs: AtomicU32::new(0),
        }
    }

    pub fn guest_runs(&self) {
        self.globals.running_guests.fetch_add(1, Relaxed);
    }

    pub fn guest_blocks(&self) {
        self.globals.running_guests.fetch_sub(1, Relaxed);
    }

    fn running_guests(&self) -> u32 {
        self.globals.running_guests.load(Relaxed)
    }

    fn fits_quota(&self) -> bool {
        self.guest_limit == u32::MAX || self.running_guests().max(1) <= self.guest_limit
    }

    fn guests_need_every_core(&self) -> bool {
        self.running_guests() > self.globals.max_guests_beside_spinner.load(Relaxed)
    }

    /// Tells the stubs which core spins. Each of their calls reads this, so it is written only if it changes.
    fn announce(&self, core: Option<&Core>) {
        let value = core.map_or(0, |core| core.index as u32 + 1);
        if self.globals.spinner.load(Relaxed) != value {
            self.globals.spinner.store(value, Relaxed);
        }
    }

    /// Asks another core's worker to spin if requests come fast enough. A worker calls this after serving its own core.
    pub fn maybe_start_spinner(&self, busy: &Core, load: &mut WorkerLoad) {
        // If there is a spinner, a guest has timed out on it, so the next should not wait. The spinner announces itself
        // again when it runs.
        self.announce(None);
        let now = ticks();
        let gap = now.wrapping_sub(std::mem::replace(&mut load.last_request, now));
        let is_busy = BUSY.is_reached(&mut load.busy_streak, gap);
        let is_dense = DENSE.is_reached(&mut load.dense_streak, gap);
        let is_worthwhile =
            if self.guests_need_every_core() { is_dense } else { is_busy && self.running_guests() > 0 };
        if !is_worthwhile
            || !self.fits_quota()
            || now < self.not_before.load(Relaxed)
            || self.taken.swap(true, Relaxed)
        {
            return;
        }
        (load.busy_streak, load.dense_streak) = (0, 0);
        let cores = &super::get().cores;
        let count = cores.all().len();
        let choice = &cores.all()[(busy.index + 1 + self.next_choice.load(Relaxed) % (count - 1)) % count];
        if cores.ensure_worker(choice) {
            choice.should_spin.store(true, Relaxed);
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

    /// Serves every guest's requests while spinning saves more time than it costs.
    pub fn spin(&self, assignment: Assignment) {
        SpinTurn::begin();
        let was_displaced = self.spin_loop_until_idle(assignment);
        TURN.set(None);
        self.announce(None);
        if was_displaced {
            assignment.core.has_guest.store(false, Relaxed);
            assignment.run_ready_tasks();
            // Back off only if the core was taken by something other than a guest that makes calls.
            if !assignment.core.has_guest.load(Relaxed) {
                self.back_off();
            }
        }
        self.taken.store(false, Relaxed);
    }

    /// True if it ends because a yield or a preemption has kept us from the core.
    fn spin_loop_until_idle(&self, assignment: Assignment) -> bool {
        let started = ticks();
        let (mut now, mut last_work, mut debt) = (started, started, 0u64);
        while assignment.holds() && self.fits_quota() && now.wrapping_sub(last_work) < IDLE_LIMIT {
            self.announce(Some(assignment.core));
            for _ in (0..32).take_while(|_| !assignment.core.has_work()) {
                std::hint::spin_loop();
            }
            if let Some(turn) = TURN.get().filter(|turn| turn.is_over()) {
                let owed = debt.saturating_add(ticks().wrapping_sub(turn.started));
                debt = if self.guests_need_every_core() {
                    owed.saturating_sub(turn.requests * SAVING)
                } else {
                    0
                };
                // Unless guests want every core, another one is spare.
                if debt > MAX_DEBT || turn.blocks_guest && !self.guests_need_every_core() {
                    break;
                }
                std::thread::yield_now();
                SpinTurn::begin();
            }
            if ticks().wrapping_sub(now) > CONTENDED {
                return true;
            }
            let worked = assignment.run_ready_tasks();
            now = ticks();
            if worked {
                last_work = now;
            }
            if now.wrapping_sub(started) > 10 * CONTENDED && self.back_offs.load(Relaxed) > 0 {
                self.back_offs.store(0, Relaxed);
            }
        }
        false
    }
}
