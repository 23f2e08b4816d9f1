//! Work that one task needs another's stub for. Only a thread's own task may drive its stub, so that task
//! does the work, when it next sleeps or is about to run guest code. Its syscall is not interrupted.

use super::Hooks;
use crate::prelude::*;
use crate::wait::Bell;
use std::pin::Pin;

type Errand = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Default)]
pub(super) struct Errands {
    waiting: Vec<Errand>,
    is_closed: bool,
}

/// What will come of an errand.
pub struct Receipt<T>(Arc<Mutex<Option<SysResult<T>>>>);

/// Answers on drop, so that an errand that is never run fails.
struct Answer<T> {
    result: SysResult<T>,
    receipt: Receipt<T>,
    bell: Arc<Bell>,
}

impl<T> Answer<T> {
    fn give(mut self, result: SysResult<T>) {
        self.result = result;
    }
}

impl<T> Drop for Answer<T> {
    fn drop(&mut self) {
        *self.receipt.0.lock() = Some(std::mem::replace(&mut self.result, Err(ESRCH)));
        self.bell.ring();
    }
}

impl<T> Receipt<T> {
    /// `ESRCH` if the other task exited first.
    pub async fn wait(self, asker: &Task) -> SysResult<T> {
        asker.wait_killably(|| self.0.lock().is_some()).await?;
        self.0.lock().take().unwrap_or(Err(ESRCH))
    }
}

impl Task {
    /// Has `runner`, which may be this task, run `work`. That must not sleep on a task's bell.
    pub fn ask<T: Send + 'static>(
        &self,
        runner: &Task,
        work: impl Future<Output = SysResult<T>> + Send + 'static,
    ) -> Receipt<T> {
        let slot = Arc::<Mutex<_>>::default();
        let answer = Answer { result: Err(ESRCH), receipt: Receipt(slot.clone()), bell: self.bell.clone() };
        let mut errands = runner.errands.lock();
        if !errands.is_closed {
            errands.waiting.push(Box::pin(async move { answer.give(work.await) }));
            runner.set_hooks(Hooks::ERRANDS, true);
            drop(errands);
            runner.alert();
        }
        Receipt(slot)
    }

    pub async fn run_errands(&self) {
        let waiting = {
            let mut errands = self.errands.lock();
            self.set_hooks(Hooks::ERRANDS, false);
            std::mem::take(&mut errands.waiting)
        };
        for errand in waiting {
            errand.await;
        }
    }

    pub(super) fn refuse_errands(&self) {
        let _failed =
            std::mem::replace(&mut *self.errands.lock(), Errands { waiting: Vec::new(), is_closed: true });
    }
}
