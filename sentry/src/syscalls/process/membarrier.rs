//! membarrier(2). Interrupting a thread is enough, since entering and leaving the host kernel serialises its core.

use crate::kernel::prelude::*;
use crate::kernel::task::TaskState;
use std::sync::atomic::{Ordering, fence};

const QUERY: u32 = 0;
const GLOBAL: u32 = 1;
const GLOBAL_EXPEDITED: u32 = 1 << 1;
const PRIVATE: u32 = 1 << 3;
const PRIVATE_SYNC_CORE: u32 = 1 << 5;
/// Each of these has the command that registers for it in the next bit.
const EXPEDITED: u32 = GLOBAL_EXPEDITED | PRIVATE | PRIVATE_SYNC_CORE;

pub async fn membarrier(task: &Task, command: u32, flags: u32) -> SysResult<u32> {
    let memory = task.memory()?;
    let has_registered =
        |memory: &crate::mm::MemoryManager| memory.barriers.load(Ordering::SeqCst) & command != 0;
    match command {
        _ if flags != 0 => return err(EINVAL),
        QUERY => return Ok(GLOBAL | EXPEDITED | EXPEDITED << 1),
        GLOBAL => stop_each(task, |_| true).await?,
        GLOBAL_EXPEDITED => stop_each(task, has_registered).await?,
        PRIVATE | PRIVATE_SYNC_CORE if !has_registered(&memory) => return err(EPERM),
        PRIVATE | PRIVATE_SYNC_CORE => stop_each(task, |other| std::ptr::eq(other, &*memory)).await?,
        _ if command.is_power_of_two() && command >> 1 & EXPEDITED != 0 => {
            memory.barriers.fetch_or(command >> 1, Ordering::SeqCst);
        }
        _ => return err(EINVAL),
    }
    Ok(0)
}

/// Returns once every task in the chosen address spaces has been out of guest code.
async fn stop_each(task: &Task, is_chosen: impl Fn(&crate::mm::MemoryManager) -> bool) -> SysResult<()> {
    fence(Ordering::SeqCst);
    let may_run = |other: &&Arc<Task>| {
        other.task_state() == TaskState::Running
            && other.tid() != task.tid()
            && other.with_space(|_, memory| is_chosen(memory)) == Some(true)
    };
    let running: Vec<_> = task.kernel.tasks.lock().tasks().filter(may_run).cloned().collect();
    let completions: Vec<_> =
        running.iter().map(|other| task.add_task_work(other, async { Ok(()) })).collect();
    for completion in completions {
        // A task that has exited is also out of guest code.
        completion.wait(task).await.or_else(|error| if error == ESRCH { Ok(()) } else { Err(error) })?;
    }
    Ok(())
}
