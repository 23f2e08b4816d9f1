//! How a task waits, and how it is roused.

use super::WorkFlags;
use crate::kernel::prelude::*;
use platform::runtime::Instant;
use std::sync::atomic::{Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;
use std::{pin::pin, task::Poll};

#[derive(Default)]
pub(super) struct RestartBlock {
    deadline: Option<Instant>,
    /// The next syscall is the restart of the one that set the deadline.
    pending: bool,
}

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

    pub fn set_task_state(&self, task_state: TaskState) {
        self.task_state.store(task_state as u8, Relaxed);
    }

    /// How often it has waited.
    pub fn sleeps(&self) -> u64 {
        self.sleeps.load(Relaxed)
    }

    /// Gets the task out of guest code or out of a wait.
    pub fn alert(&self) {
        self.signal_pending.store(true, SeqCst);
        self.with_space(|thread, _| thread.interrupt());
        self.notify.wake();
    }

    /// Waits for this task's bell, or for the host to kill it.
    pub async fn sleep_as(&self, task_state: TaskState) {
        if self.work_flags().contains(WorkFlags::TASK_WORK) {
            self.run_task_work().await;
        }
        let Ok(thread) = self.thread() else { return self.notify.notified().await };
        thread.flush();
        thread.expect_long_wait();
        self.set_task_state(task_state);
        self.sleeps.fetch_add(1, Relaxed);
        let (mut notified, mut death) = (pin!(self.notify.notified()), pin!(thread.death()));
        let death = std::future::poll_fn(|context| match notified.as_mut().poll(context) {
            Poll::Ready(()) => Poll::Ready(None),
            Poll::Pending if self.is_exiting() => Poll::Pending,
            Poll::Pending => death.as_mut().poll(context).map(Some),
        });
        if let Some(signal) = death.await {
            self.exit_process(abi::process::WaitStatus::Killed(signal));
        }
        if task_state != TaskState::Traced {
            self.set_task_state(TaskState::Running);
        }
    }

    /// Waits for `done`, which whoever brings it about must ring for. Only death cuts it short.
    pub async fn wait_killably(&self, done: impl Fn() -> bool) -> SysResult<()> {
        while !done() {
            if self.is_exiting() {
                return Err(EINTR);
            }
            self.sleep().await;
        }
        Ok(())
    }

    /// The deadline of a call that may end with `ERESTART_RESTARTBLOCK`: `timeout` from now, or the
    /// deadline that it had if this is its restart.
    pub fn restartable_deadline(&self, timeout: Duration) -> Instant {
        let mut restart = self.restart.lock();
        let kept = restart.deadline.filter(|_| std::mem::take(&mut restart.pending));
        *restart.deadline.insert(kept.unwrap_or_else(|| Instant::after(timeout)))
    }

    /// Says whether the next syscall is a restart that keeps its deadline.
    pub fn keep_deadline(&self, keep: bool) {
        self.restart.lock().pending = keep;
    }
}
