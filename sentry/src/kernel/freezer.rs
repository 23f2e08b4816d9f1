//! Brings every task to a point where no handler is in flight, and lets them go on. Guests see only that time has passed.
//!
//! A frozen task is *parked*: its future holds nothing, and its `RunState` is in the freezer's table.
//!
//! Freezing has two phases. First tasks park as they are about to run guest code, while those that wait stay asleep. Only
//! then do the waits unwind. Thawing is the reverse: the waits begin again before any guest code runs. So no guest can
//! find that a waiter is missing, as a wake-up of a futex or an open of a FIFO would.
//!
//! Lock order: `Freezer::state`, then any lock of a task.

use crate::base::Notify;
use crate::kernel::prelude::*;
use crate::kernel::task::{RunState, WorkFlags};
use platform::runtime::{Instant, Timer};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

/// How long unwound calls get to wait again after a freeze has failed. The busy handler may use all of it.
const RESUME_AFTER_FAILURE: std::time::Duration = std::time::Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Thawed,
    /// Tasks park instead of running guest code.
    Stopping,
    /// Tasks park instead of waiting, too.
    Unwinding,
    Frozen,
    /// Tasks that were waiting do so again.
    Resuming,
}

#[derive(Default)]
pub struct Freezer {
    /// A copy of `State::phase`, for the run loop.
    phase: AtomicU8,
    state: Mutex<State>,
    /// Woken when a task sleeps, parks or ends.
    progress: Arc<Notify>,
    /// Held for the whole of a freeze or a thaw.
    changing: async_lock::Mutex<()>,
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// How many tasks have started, and have neither parked nor ended.
    running: usize,
    /// By thread id.
    parked: BTreeMap<Pid, (Arc<Task>, RunState)>,
}

/// Whether a parked task has work that another task's handler may be waiting for.
fn must_run(task: &Task, state: &RunState) -> bool {
    task.work_flags().contains(WorkFlags::TASK_WORK)
        || match state {
            RunState::ExitStop => task.process.state.lock().is_killed,
            _ => task.is_exiting(),
        }
}

impl State {
    fn may_leave(&self, task: &Task, state: &RunState) -> bool {
        match self.phase {
            Phase::Thawed => true,
            Phase::Stopping | Phase::Unwinding => must_run(task, state),
            Phase::Frozen => false,
            Phase::Resuming => must_run(task, state) || !matches!(state, RunState::Guest),
        }
    }

    fn is_any_about_to_leave(&self) -> bool {
        self.parked.values().any(|(task, state)| self.may_leave(task, state))
    }
}

impl Freezer {
    /// Whether tasks must park instead of running guest code.
    pub fn is_active(&self) -> bool {
        self.phase.load(SeqCst) != Phase::Thawed as u8
    }

    /// Whether tasks must park instead of waiting.
    pub fn is_unwinding(&self) -> bool {
        [Phase::Unwinding as u8, Phase::Frozen as u8].contains(&self.phase.load(SeqCst))
    }

    pub fn note_start(&self) {
        self.state.lock().running += 1;
    }

    pub fn note_end(&self) {
        self.state.lock().running -= 1;
        self.note_sleep();
    }

    pub fn note_sleep(&self) {
        if self.is_active() {
            self.progress.wake();
        }
    }

    /// Keeps `state` until the task is to go on, and then gives it back.
    pub async fn park(&self, task: &Arc<Task>, state: RunState) -> RunState {
        task.suspend_exit_deadline();
        {
            let mut all = self.state.lock();
            all.running -= 1;
            all.parked.insert(task.tid(), (task.clone(), state));
        }
        self.progress.wake();
        loop {
            if let Some(state) = self.unpark(task) {
                task.resume_exit_deadline();
                return state;
            }
            task.notify().notified().await;
        }
    }

    /// Each parked task, with what `look` makes of its state.
    pub fn map_parked<T>(&self, look: impl Fn(&RunState) -> T) -> Vec<(Arc<Task>, T)> {
        self.state.lock().parked.values().map(|(task, state)| (task.clone(), look(state))).collect()
    }

    /// For a kernel that is being restored, before it has started any task.
    pub fn start_frozen(&self) {
        self.set_phase(&mut self.state.lock(), Phase::Frozen);
    }

    pub async fn wait_until_parked(&self, deadline: Instant) {
        self.wait_until(deadline, || self.state.lock().running == 0).await;
    }

    fn unpark(&self, task: &Task) -> Option<RunState> {
        let mut all = self.state.lock();
        all.parked.get(&task.tid()).filter(|(_, state)| all.may_leave(task, state))?;
        all.running += 1;
        all.parked.remove(&task.tid()).map(|(_, state)| state)
    }

    fn set_phase(&self, state: &mut State, phase: Phase) {
        state.phase = phase;
        self.phase.store(phase as u8, SeqCst);
    }

    /// Enters a phase, and has every task look at it.
    fn enter(&self, kernel: &Kernel, phase: Phase) {
        self.set_phase(&mut self.state.lock(), phase);
        for task in all_tasks(kernel) {
            match phase {
                Phase::Stopping => _ = task.with_space(|thread, _| thread.interrupt()),
                _ => task.notify().wake(),
            }
        }
    }

    /// Whether every task that has started is asleep or parked.
    fn is_quiet(&self, kernel: &Kernel) -> bool {
        let tasks = all_tasks(kernel);
        let state = self.state.lock();
        let is_asleep =
            |task: &&Arc<Task>| !state.parked.contains_key(&task.tid()) && task.notify().has_sleeper();
        tasks.iter().filter(is_asleep).count() >= state.running && !state.is_any_about_to_leave()
    }

    /// Enters `Phase::Frozen`, if every task is parked.
    fn try_finish(&self) -> bool {
        let mut state = self.state.lock();
        let is_done = state.running == 0 && !state.is_any_about_to_leave();
        if is_done {
            self.set_phase(&mut state, Phase::Frozen);
        }
        is_done
    }

    /// False if the deadline passes first.
    async fn wait_until(&self, deadline: Instant, done: impl Fn() -> bool) -> bool {
        let progress = self.progress.clone();
        let _timer = Timer::new(deadline, move || progress.wake());
        while !done() {
            if deadline <= Instant::now() {
                return false;
            }
            self.progress.notified().await;
        }
        true
    }

    async fn resume(&self, kernel: &Kernel, deadline: Instant) {
        self.enter(kernel, Phase::Resuming);
        self.wait_until(deadline, || self.is_quiet(kernel)).await;
        self.enter(kernel, Phase::Thawed);
    }
}

fn all_tasks(kernel: &Kernel) -> Vec<Arc<Task>> {
    kernel.tasks.lock().tasks().cloned().collect()
}

impl Kernel {
    /// Parks every task. If a handler is still busy after `timeout`, as on a stalled file system, the sandbox runs on and
    /// the error has the ids of the threads that did not park.
    pub async fn freeze(&self, timeout: std::time::Duration) -> Result<(), Vec<Pid>> {
        let (freezer, deadline) = (&self.freezer, Instant::after(timeout));
        let _changing = freezer.changing.lock().await;
        if freezer.is_active() {
            return Ok(());
        }
        freezer.enter(self, Phase::Stopping);
        if freezer.wait_until(deadline, || freezer.is_quiet(self)).await {
            freezer.enter(self, Phase::Unwinding);
            if freezer.wait_until(deadline, || freezer.try_finish()).await {
                return Ok(());
            }
        }
        let mut busy = all_tasks(self);
        let is_stopping = !freezer.is_unwinding();
        busy.retain(|task| {
            let is_parked = freezer.state.lock().parked.contains_key(&task.tid());
            !(is_parked || is_stopping && task.notify().has_sleeper()) && task.memory().is_ok()
        });
        freezer.resume(self, Instant::after(RESUME_AFTER_FAILURE)).await;
        Err(busy.iter().map(|task| task.tid()).collect())
    }

    /// Guest code runs again once the unwound calls wait again, or after `timeout` at the latest.
    pub async fn thaw(&self, timeout: std::time::Duration) {
        let _changing = self.freezer.changing.lock().await;
        if self.freezer.is_active() {
            self.freezer.resume(self, Instant::after(timeout)).await;
        }
    }
}
