//! Spinning on a spare core, which makes a hand-off several times cheaper than one within a core.
//!
//! A worker whose guests make many calls asks the worker of another core to spin for them, so a large host has a spinner
//! for each busy core. The spinner learns that others want its core by yielding now and then, and seeing how long that
//! takes. It then keeps the core only while calls come so fast that it saves more than it takes.

use super::cores::Core;
use super::worker::{self, Assignment};
use crate::layout::Globals;
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

/// Times are in TSC ticks, which is what a stub can read. This is near enough on any host.
const MICROSECOND: u64 = 3000;
/// A worker asks for a spinner after so many requests, each within this time of the last.
const BUSY: RateThreshold = RateThreshold { requests: 4, gap: 300 * MICROSECOND };
/// The same, when no core is spare.
const DENSE: RateThreshold = RateThreshold { requests: 32, gap: 15 * MICROSECOND };
/// About what the spinner saves a guest on each request.
const SAVING: u64 = 5 * MICROSECOND;
/// How much more than it saves the spinner may take from others that want its core.
const MAX_DEBT: u64 = 200 * MICROSECOND;
/// After a spinner has taken this much more than it saved, the next one starts later, and twice as late each time.
const MAX_LOSS: u64 = 300 * MICROSECOND;
/// One that has saved this much more than it took ends that.
const PROFIT: u64 = 125 * MICROSECOND;
/// A sandbox that ends sooner than this would not earn back the threads that a spinner needs.
const WARM_UP: u64 = 8000 * MICROSECOND;
const IDLE_LIMIT: u64 = 1000 * MICROSECOND;
/// The spinner yields after each turn, which ends once it has spun this long.
const TURN_LENGTH: u64 = 40 * MICROSECOND;
/// A yield that takes this long has run somebody else, and not just a gofer thread that was preempted after its reply.
const SWITCHED: u64 = 15 * MICROSECOND;
/// After this long away, the spinner gives up at once.
const DISPLACED: u64 = 500 * MICROSECOND;
const MIN_BACK_OFF: u64 = 1000 * MICROSECOND;
const MAX_BACK_OFF: u64 = 256 * MIN_BACK_OFF;
/// How long a guest spins on a request that no worker has picked up, that is being served, or that is blocked. A
/// core that goes idle is slow to wake.
const SPIN_TICKS: [u64; 3] = [30 * MICROSECOND, 200 * MICROSECOND, 30 * MICROSECOND];

pub fn ticks() -> u64 {
    // SAFETY: the instruction only reads a counter.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[derive(Clone, Copy)]
struct SpinTurn {
    /// How long it has waited for requests. Serving them takes nothing from others: some core would have to.
    spun: u64,
    /// Those that were made on other cores.
    requests: u64,
    /// A guest on the spinner's own core has made a request, and cannot go on while it spins.
    blocks_guest: bool,
}

impl SpinTurn {
    fn begin() {
        TURN.set(Some(Self { spun: 0, requests: 0, blocks_guest: false }));
    }

    fn is_over(self) -> bool {
        self.blocks_guest || self.spun > TURN_LENGTH
    }
}

thread_local!(static TURN: Cell<Option<SpinTurn>> = const { Cell::new(None) });

/// Counts a request that was made on this host CPU, by a thread of which so many siblings wait in their stubs.
pub fn note_request(cpu: u16, waiting_siblings: u32) {
    let core = super::get().cores.serving(cpu.into());
    if !core.spinner.has_guest.load(Relaxed) {
        core.spinner.has_guest.store(true, Relaxed);
    }
    if core.spinner.waiting_guests.load(Relaxed) != waiting_siblings {
        core.spinner.waiting_guests.store(waiting_siblings, Relaxed);
    }
    if let Some(turn) = TURN.get() {
        let is_beside = worker::own_core().is_some_and(|own| own.index == core.index);
        let (blocks_guest, requests) =
            (turn.blocks_guest || is_beside, turn.requests + u64::from(!is_beside));
        TURN.set(Some(SpinTurn { requests, blocks_guest, ..turn }));
    }
}

/// Whether this thread is a spinner, and has nothing better to do than to watch the guest that it serves.
pub fn may_spin_for_event() -> bool {
    TURN.get().is_some_and(|turn| !turn.blocks_guest)
        && worker::own_core().is_some_and(|core| !core.has_work())
}

/// Spins until `attempt` gives a value, other work comes or the turn is over.
pub fn spin_for_event<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    let (core, mut turn) = (worker::own_core()?, TURN.get()?);
    let (mut value, mut last) = (None, ticks());
    while value.is_none() && !core.has_work() && !turn.is_over() {
        value = (0..8).find_map(|_| {
            std::hint::spin_loop();
            attempt()
        });
        let before = std::mem::replace(&mut last, ticks());
        turn.spun = turn.spun.saturating_add(last.wrapping_sub(before));
    }
    TURN.set(Some(turn));
    value
}

/// A core's part in spinning.
#[derive(Default)]
pub struct Spinner {
    /// One more than the core that this one spins for, or has been asked to.
    client: AtomicUsize,
    /// The worker has been asked to spin, and has not begun.
    pub is_asked: AtomicBool,
    /// It spins, and its last turn had no request.
    is_idle: AtomicBool,
    /// Set by each request that was made on this core.
    has_guest: AtomicBool,
    /// How many of `Globals::running_guests` were waiting in their stubs, as far as this core's last request showed.
    waiting_guests: AtomicU32,
}

pub struct Spin {
    globals: &'static Globals,
    cores: u32,
    /// How many cores the CPU quota pays for, if that is not all.
    quota: Option<u32>,
    /// How many workers spin or have been asked to.
    spinners: AtomicU32,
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
    /// Where among the other cores to look for a spinner first.
    next_choice: usize,
}

/// What one spell of spinning has saved guests, and taken from others that wanted its core.
#[derive(Default)]
struct Account {
    saved: u64,
    taken: u64,
    /// What it has lately taken beyond what it saved.
    debt: u64,
}

impl Account {
    fn add_turn(&mut self, requests: u64, taken: u64) {
        (self.saved, self.taken) = (self.saved + requests * SAVING, self.taken.saturating_add(taken));
        self.debt = self.debt.saturating_add(taken).saturating_sub(requests * SAVING);
    }
}

impl Spin {
    pub fn new(globals: &'static Globals, cores: usize, cpu_quota: Option<f64>) -> Self {
        for (place, ticks) in globals.spin_ticks.iter().zip(SPIN_TICKS) {
            place.store(ticks as u32, Relaxed);
        }
        let cores = cores as u32;
        globals.max_guests_beside_spinner.store(cores - 1, Relaxed);
        Self {
            globals,
            cores,
            quota: cpu_quota.map(|quota| quota as u32).filter(|quota| *quota < cores),
            spinners: AtomicU32::new(0),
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

    fn running_guests(&self, client: &Core) -> u32 {
        self.globals.running_guests.load(Relaxed).saturating_sub(client.spinner.waiting_guests.load(Relaxed))
    }

    fn fits_quota(&self, running: u32, spinners: u32) -> bool {
        self.quota.is_none_or(|quota| running.max(1) + spinners <= quota)
    }

    fn leaves_guests_short(&self, running: u32, spinners: u32) -> bool {
        running + spinners > self.cores
    }

    /// Tells the stubs on a core which other core spins for them. Each of their calls reads this, so it is written only if
    /// it changes.
    fn announce(&self, client: usize, spinner: Option<&Core>) {
        let (place, value) = (&self.globals.spinners[client], spinner.map_or(0, |core| core.index as u8 + 1));
        if place.load(Relaxed) != value {
            place.store(value, Relaxed);
        }
    }

    /// Asks another core's worker to spin if requests come fast enough. A worker calls this after serving its own core.
    pub fn maybe_start_spinner(&self, busy: &Core, load: &mut WorkerLoad) {
        // If there is a spinner, a guest has timed out on it, so the next should not wait. The spinner announces itself
        // again when it runs.
        self.announce(busy.index, None);
        let (now, spinners, running) = (ticks(), self.spinners.load(Relaxed), self.running_guests(busy));
        let gap = now.wrapping_sub(std::mem::replace(&mut load.last_request, now));
        let is_busy = BUSY.is_reached(&mut load.busy_streak, gap) && running > 0;
        let is_dense = DENSE.is_reached(&mut load.dense_streak, gap);
        if !is_busy || self.cores == 1 || now < self.not_before.load(Relaxed) {
            return;
        }
        load.busy_streak = 0;
        if spinners > 0 && self.share_spinner(busy) {
            return;
        }
        let has_room = !self.leaves_guests_short(running, spinners + 1) || is_dense && spinners == 0;
        if has_room
            && self.fits_quota(running, spinners + 1)
            && self.spinners.compare_exchange(spinners, spinners + 1, Relaxed, Relaxed).is_ok()
        {
            load.dense_streak = 0;
            if !self.start_spinner(busy, load) {
                self.spinners.fetch_sub(1, Relaxed);
            }
        }
    }

    /// True if a spinner is this core's already, or if one that had nothing to do has become so.
    fn share_spinner(&self, busy: &Core) -> bool {
        let others = || super::get().cores.all().iter().filter(|core| core.index != busy.index);
        let take = |Spinner { client, is_idle, .. }: &Spinner| {
            let change = |old| (old != 0).then_some(busy.index + 1);
            is_idle.load(Relaxed)
                && is_idle.swap(false, Relaxed)
                && client.fetch_update(Relaxed, Relaxed, change).is_ok()
        };
        others().any(|core| core.spinner.client.load(Relaxed) == busy.index + 1)
            || others().any(|core| take(&core.spinner))
    }

    /// Prefers a core on which no guest has made a call since it was last considered.
    fn start_spinner(&self, busy: &Core, load: &mut WorkerLoad) -> bool {
        let cores = &super::get().cores;
        let count = cores.all().len();
        let at = |step: usize| &cores.all()[(busy.index + 1 + step % (count - 1)) % count];
        let is_chosen = |step: &usize| {
            let Spinner { client, has_guest, .. } = &at(*step).spinner;
            client.load(Relaxed) == 0
                && !has_guest.swap(false, Relaxed)
                && client.compare_exchange(0, busy.index + 1, Relaxed, Relaxed).is_ok()
        };
        // Another program may be on the core that was chosen last.
        let first = load.next_choice + usize::from(self.back_offs.load(Relaxed) > 0);
        let Some(step) = (first..first + 2 * (count - 1)).find(is_chosen) else { return false };
        load.next_choice = step % (count - 1);
        let choice = at(step);
        let has_worker = cores.ensure_worker(choice);
        if has_worker {
            choice.spinner.is_asked.store(true, Relaxed);
            choice.wake();
        } else {
            choice.spinner.client.store(0, Relaxed);
            self.back_off();
        }
        has_worker
    }

    fn back_off(&self) {
        let times = self.back_offs.fetch_add(1, Relaxed).min(16);
        self.not_before.store(ticks() + (MIN_BACK_OFF << times).min(MAX_BACK_OFF), Relaxed);
    }

    /// Serves another core's requests while spinning saves more time than it costs.
    pub fn spin(&self, assignment: Assignment) {
        let spinner = &assignment.core.spinner;
        let Account { saved, taken, .. } = self.spin_while_worthwhile(assignment);
        TURN.set(None);
        spinner.is_idle.store(false, Relaxed);
        spinner.client.store(0, Relaxed);
        self.spinners.fetch_sub(1, Relaxed);
        if taken > saved.saturating_add(MAX_LOSS) {
            self.back_off();
        } else if saved - taken.min(saved) > PROFIT {
            self.back_offs.store(0, Relaxed);
        }
    }

    fn spin_while_worthwhile(&self, assignment: Assignment) -> Account {
        let (core, mut account) = (assignment.core, Account::default());
        let current_client = || core.spinner.client.load(Relaxed).saturating_sub(1);
        let mut client = current_client();
        let mut now = ticks();
        let mut last_work = now;
        SpinTurn::begin();
        while assignment.holds() && now.wrapping_sub(last_work) < IDLE_LIMIT {
            if client != current_client() {
                self.announce(std::mem::replace(&mut client, current_client()), None);
                last_work = now;
            }
            self.announce(client, Some(core));
            spin_for_event(|| {
                self.announce(client, Some(core));
                (core.has_work() || client != current_client()).then_some(())
            });
            if let Some(turn) = TURN.get().filter(|turn| turn.is_over())
                && !self.end_turn(core, client, turn, &mut account)
            {
                break;
            }
            if ticks().wrapping_sub(now) > DISPLACED {
                account.taken = account.taken.saturating_add(DISPLACED);
                break;
            }
            let worked = assignment.run_ready_tasks();
            now = ticks();
            if worked {
                last_work = now;
            }
        }
        self.announce(client, None);
        account
    }

    /// Lets others run, and returns whether to go on spinning.
    fn end_turn(&self, core: &Core, client: usize, turn: SpinTurn, account: &mut Account) -> bool {
        let (spinners, running) =
            (self.spinners.load(Relaxed), self.running_guests(&super::get().cores.all()[client]));
        let is_short = self.leaves_guests_short(running, spinners);
        // Unless guests are short of cores, another one is spare. If they are, one spinner at most may stay.
        if !self.fits_quota(running, spinners) || if is_short { spinners > 1 } else { turn.blocks_guest } {
            account.add_turn(turn.requests, 0);
            return false;
        }
        core.spinner.is_idle.store(turn.requests == 0, Relaxed);
        let ended = ticks();
        std::thread::yield_now();
        let away = ticks().wrapping_sub(ended);
        let length = turn.spun.min(2 * TURN_LENGTH);
        // Unless a guest of ours ran, the client may have spun in vain meanwhile.
        let taken = if away > SWITCHED && !turn.blocks_guest {
            length + away.min(SPIN_TICKS[0])
        } else {
            u64::from(is_short) * length
        };
        account.add_turn(turn.requests, taken);
        SpinTurn::begin();
        account.debt <= MAX_DEBT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_ends_a_streak() {
        let mut streak = 0;
        let reached = [0, 0, 0, BUSY.gap, 0, 0, 0, 0, 0].map(|gap| BUSY.is_reached(&mut streak, gap));
        assert_eq!(reached.iter().position(|it| *it), Some(7));
    }

    #[test]
    fn what_a_spinner_once_saved_does_not_pay_for_what_it_takes_later() {
        let mut account = Account::default();
        account.add_turn(1_000_000, 0);
        account.add_turn(0, MAX_DEBT + SAVING);
        assert!(account.debt > MAX_DEBT);
        account.add_turn(1, 0);
        assert_eq!(account.debt, MAX_DEBT);
    }

    #[test]
    fn a_spinner_needs_a_whole_core_of_the_quota() {
        // SAFETY: every field is an atomic integer.
        let globals = &*Box::leak(unsafe { Box::<Globals>::new_zeroed().assume_init() });
        let fits = |quota, running| Spin::new(globals, 4, quota).fits_quota(running, 1);
        assert_eq!([0.5, 1.0, 1.9, 2.0].map(|quota| fits(Some(quota), 1)), [false, false, false, true]);
        assert_eq!(
            [fits(Some(1.0), 0), fits(Some(2.0), 2), fits(Some(4.0), 4), fits(None, 9)],
            [false, false, true, true]
        );
    }
}
