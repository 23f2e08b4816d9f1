//! How a task waits, and how it is roused.

use super::Hooks;
use crate::prelude::*;
use platform::runtime::Instant;
use std::sync::atomic::{Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;
use std::{pin::pin, task::Poll};

#[derive(Default)]
pub(super) struct Restart {
    deadline: Option<Instant>,
    /// The next syscall is the restart of the one that set the deadline.
    pending: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Running,
    Sleeping,
    Stopped,
    /// Stopped for its tracer.
    Traced,
    Exited,
}

impl Task {
    pub fn activity(&self) -> Activity {
        use Activity::*;
        [Running, Sleeping, Stopped, Traced, Exited][usize::from(self.activity.load(Relaxed))]
    }

    pub fn set_activity(&self, activity: Activity) {
        self.activity.store(activity as u8, Relaxed);
    }

    /// How often it has waited.
    pub fn sleeps(&self) -> u64 {
        self.sleeps.load(Relaxed)
    }

    pub fn is_doomed(&self) -> bool {
        self.doomed.load(Relaxed)
    }

    /// Whether a wait must end so that a signal can be dealt with.
    pub fn is_interrupted(&self) -> bool {
        self.attention.load(Relaxed) && self.recheck_attention()
    }

    /// Gets the task out of guest code or out of a wait.
    pub fn alert(&self) {
        self.attention.store(true, SeqCst);
        self.with_space(|thread, _| thread.interrupt());
        self.bell.ring();
    }

    pub(crate) async fn sleep(&self) {
        self.sleep_as(Activity::Sleeping).await
    }

    /// Waits for this task's bell, or for the host to kill it.
    pub async fn sleep_as(&self, activity: Activity) {
        if self.hooks().contains(Hooks::ERRANDS) {
            self.run_errands().await;
        }
        let Ok(thread) = self.thread() else { return self.bell.rung().await };
        thread.flush();
        thread.expect_long_wait();
        self.set_activity(activity);
        self.sleeps.fetch_add(1, Relaxed);
        let (mut rung, mut death) = (pin!(self.bell.rung()), pin!(thread.death()));
        let death = std::future::poll_fn(|context| match rung.as_mut().poll(context) {
            Poll::Ready(()) => Poll::Ready(None),
            Poll::Pending if self.is_doomed() => Poll::Pending,
            Poll::Pending => death.as_mut().poll(context).map(Some),
        });
        if let Some(signal) = death.await {
            self.exit_process(abi::process::WaitStatus::Killed(signal));
        }
        if activity != Activity::Traced {
            self.set_activity(Activity::Running);
        }
    }

    /// Waits for `done`, which whoever brings it about must ring for. Only death cuts it short.
    pub async fn wait_killably(&self, done: impl Fn() -> bool) -> SysResult<()> {
        while !done() {
            if self.is_doomed() {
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
