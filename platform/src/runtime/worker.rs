//! The threads that run tasks.

use super::cores::Core;
use super::spin::WorkerLoad;
use async_task::Runnable;
use parking_lot::{Condvar, Mutex};
use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// Workers that are stuck in slow host calls count too, so guests could otherwise make any number.
const MAX_WORKERS: usize = 512;
const SPARE_LIFETIME: Duration = Duration::from_secs(2);
const STACK_SIZE: usize = 4 << 20;

/// A worker's ownership of a core. It ends when the core is given to another worker.
#[derive(Clone, Copy)]
pub struct Assignment {
    pub core: &'static Core,
    owner: u64,
}

thread_local!(static ASSIGNMENT: Cell<Option<Assignment>> = const { Cell::new(None) });

/// Workers without a core.
#[derive(Default)]
pub struct Spares {
    state: Mutex<SpareState>,
    offered: Condvar,
}

#[derive(Default)]
struct SpareState {
    workers: usize,
    waiting: usize,
    offers: Vec<Assignment>,
}

pub fn own_core() -> Option<&'static Core> {
    ASSIGNMENT.get().filter(Assignment::holds).map(|assignment| assignment.core)
}

/// A task that is woken runs on the waker's core, whose caches hold what it needs and which is awake.
pub fn schedule(runnable: Runnable) {
    if let Some(core) = own_core() {
        return core.push(runnable);
    }
    let runtime = super::get();
    let core = runtime.cores.serving(super::current_cpu());
    core.push(runnable);
    core.wake();
    runtime.monitor.note_activity();
}

/// Gives a core to a spare or new worker. False, with nothing changed, if none can be had.
pub fn replace(core: &'static Core) -> bool {
    let spares = &super::get().spare_workers;
    let mut state = spares.state.lock();
    if state.waiting <= state.offers.len() {
        let thread = std::thread::Builder::new().stack_size(STACK_SIZE);
        if state.workers == MAX_WORKERS || thread.spawn(|| work(spares)).is_err() {
            return false;
        }
        state.workers += 1;
        state.waiting += 1;
    }
    state.offers.push(Assignment { core, owner: core.owner.fetch_add(1, SeqCst) + 1 });
    // Whatever task the old worker is in no longer holds up the core.
    let _ = core.progress.fetch_update(SeqCst, SeqCst, |progress| Some(progress.next_multiple_of(2)));
    spares.offered.notify_one();
    drop(state);
    core.wake();
    true
}

fn work(spares: &Spares) {
    crate::host::process::prefer_low_latency();
    let mut state = spares.state.lock();
    loop {
        spares.offered.wait_while_for(&mut state, |state| state.offers.is_empty(), SPARE_LIFETIME);
        state.waiting -= 1;
        let Some(assignment) = state.offers.pop() else { break };
        parking_lot::MutexGuard::unlocked(&mut state, || assignment.serve());
        state.waiting += 1;
    }
    state.workers -= 1;
}

impl Assignment {
    pub fn holds(&self) -> bool {
        self.core.owner.load(Relaxed) == self.owner
    }

    fn serve(self) {
        let mut cpus = rustix::thread::CpuSet::new();
        cpus.set(self.core.cpu);
        // It fails if the cpuset has shrunk since, which costs only speed.
        let _ = rustix::thread::sched_setaffinity(None, &cpus);
        ASSIGNMENT.set(Some(self));
        let (spin, mut load) = (&super::get().spin, WorkerLoad::default());
        while self.holds() {
            if self.run_ready_tasks() {
                spin.maybe_start_spinner(self.core, &mut load);
            }
            if self.core.spinner.is_asked.swap(false, Relaxed) {
                spin.spin(self);
            } else if self.holds() {
                self.core.sleep();
            }
        }
        // If we slept on the same futex as our replacement, we cleared its `asleep` flag as we woke.
        self.core.force_wake();
    }

    /// Returns whether any task ran.
    pub fn run_ready_tasks(&self) -> bool {
        let (core, mut ran) = (self.core, false);
        while self.holds() {
            core.drain_bitmap();
            let Some(runnable) = core.pop() else { break };
            let progress = (core.progress.load(Relaxed) + 1) | 1;
            core.progress.store(progress, SeqCst);
            super::get().monitor.note_activity();
            runnable.run();
            if self.holds() {
                core.progress.store(progress + 1, Relaxed);
            }
            ran = true;
        }
        ran
    }
}
