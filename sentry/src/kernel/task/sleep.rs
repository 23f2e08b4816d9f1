//! Putting a task to sleep, and waking it.

use super::WorkFlags;
use crate::kernel::prelude::*;
use std::sync::atomic::{Ordering::Relaxed, Ordering::SeqCst};
use std::{pin::pin, task::Poll};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskState {
    Running,
    Sleeping,
    Stopped,
    /// Stopped for its tracer.
    Traced,
    Exited,
}

impl Task {
    pub fn task_state(&self) -> TaskState {
        use TaskState::*;
        [Running, Sleeping, Stopped, Traced, Exited][usize::from(self.task_state.load(Relaxed))]
    }

    /// The state for /proc, where a short sleep in the stub counts.
    pub fn shown_state(&self) -> TaskState {
        match self.task_state() {
            TaskState::Running if self.with_space(|thread, _| thread.is_in_short_wait()) == Some(true) => {
                TaskState::Sleeping
            }
            state => state,
        }
    }

    pub fn set_task_state(&self, task_state: TaskState) {
        self.task_state.store(task_state as u8, Relaxed);
    }

    /// How many times the task has slept.
    pub fn sleeps(&self) -> u64 {
        let in_stub = self.with_space(|thread, _| thread.take_sleeps()).unwrap_or(0);
        self.sleeps.fetch_add(in_stub, Relaxed).wrapping_add(in_stub)
    }

    /// Gets the task out of guest code or out of a wait.
    pub fn alert(&self) {
        self.signal_pending.store(true, SeqCst);
        self.with_space(|thread, _| thread.interrupt());
        self.notify.wake();
    }

    /// Waits for this task's `notify`, or for the host to kill it.
    pub async fn sleep_as(&self, task_state: TaskState) {
        if self.work_flags().contains(WorkFlags::TASK_WORK) {
            self.run_task_work().await;
        }
        let (Ok(thread), Ok(memory)) = (self.thread(), self.memory()) else {
            return self.notify.notified().await;
        };
        memory.end_premapping(self).await;
        drop(memory);
        thread.flush();
        thread.expect_long_wait();
        self.set_task_state(task_state);
        self.sleeps.fetch_add(1, Relaxed);
        let (mut notified, mut death) = (pin!(self.notify.notified()), pin!(thread.death()));
        let death = std::future::poll_fn(|context| match notified.as_mut().poll(context) {
            Poll::Ready(()) => Poll::Ready(None),
            Poll::Pending => {
                self.kernel.freezer.note_sleep();
                if self.is_exiting() { Poll::Pending } else { death.as_mut().poll(context).map(Some) }
            }
        });
        if let Some(signal) = death.await {
            self.exit_process(abi::process::WaitStatus::Killed(signal));
        }
        if task_state != TaskState::Traced {
            self.set_task_state(TaskState::Running);
        }
    }

    /// Waits for `done`, or until the task is to exit. Whoever brings `done` about must wake the task.
    pub async fn wait_or_unwind(&self, done: impl Fn() -> bool) -> Result<(), super::Unwound> {
        while !done() && !self.is_exiting() {
            if self.must_unwind() {
                return Err(super::Unwound);
            }
            self.sleep().await;
        }
        Ok(())
    }

    /// Like `wait_or_unwind`, but the freezer waits for it. So `done` must depend on no guest code, and on no wait that
    /// can unwind.
    pub async fn wait_killably(&self, done: impl Fn() -> bool) -> SysResult<()> {
        while !done() {
            if self.is_exiting() {
                return err(EINTR);
            }
            self.sleep().await;
        }
        Ok(())
    }
}
