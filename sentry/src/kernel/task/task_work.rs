//! Task work, as in Linux: a callback that one task queues on another. Only a thread's own task may drive its stub, so
//! that task runs the callback, when it next sleeps or is about to run guest code. Its syscall is not interrupted.

use super::WorkFlags;
use crate::base::Notify;
use crate::kernel::prelude::*;
use std::pin::Pin;

type TaskWork = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Default)]
pub(super) struct TaskWorks {
    waiting: Vec<TaskWork>,
    is_closed: bool,
}

/// The pending result of a task work item.
pub struct Completion<T>(Arc<Mutex<Option<SysResult<T>>>>);

/// Completes a `Completion` on drop, so that task work that never runs fails.
struct Completer<T> {
    result: SysResult<T>,
    completion: Completion<T>,
    notify: Arc<Notify>,
}

impl<T> Completer<T> {
    fn give(mut self, result: SysResult<T>) {
        self.result = result;
    }
}

impl<T> Drop for Completer<T> {
    fn drop(&mut self) {
        *self.completion.0.lock() = Some(std::mem::replace(&mut self.result, err(ESRCH)));
        self.notify.wake();
    }
}

impl<T> Completion<T> {
    /// `ESRCH` if the other task exited first.
    pub async fn wait(self, asker: &Task) -> SysResult<T> {
        asker.wait_killably(|| self.0.lock().is_some()).await?;
        self.0.lock().take().unwrap_or(err(ESRCH))
    }
}

impl Task {
    /// Has `runner`, which may be this task, run `work`. `work` must not sleep on a task's `Notify`.
    pub fn add_task_work<T: Send + 'static>(
        &self,
        runner: &Task,
        work: impl Future<Output = SysResult<T>> + Send + 'static,
    ) -> Completion<T> {
        let slot = Arc::<Mutex<_>>::default();
        let completer = Completer {
            result: err(ESRCH),
            completion: Completion(slot.clone()),
            notify: self.notify.clone(),
        };
        let mut task_works = runner.task_works.lock();
        if !task_works.is_closed {
            task_works.waiting.push(Box::pin(async move { completer.give(work.await) }));
            runner.set_work_flags(WorkFlags::TASK_WORK, true);
            drop(task_works);
            runner.alert();
        }
        Completion(slot)
    }

    pub async fn run_task_work(&self) {
        let waiting = {
            let mut task_works = self.task_works.lock();
            self.set_work_flags(WorkFlags::TASK_WORK, false);
            std::mem::take(&mut task_works.waiting)
        };
        if let Ok(memory) = self.memory() {
            memory.end_premapping(self).await;
        }
        for task_work in waiting {
            task_work.await;
        }
    }

    pub(super) fn close_task_work(&self) {
        let _failed = std::mem::replace(
            &mut *self.task_works.lock(),
            TaskWorks { waiting: Vec::new(), is_closed: true },
        );
    }
}
