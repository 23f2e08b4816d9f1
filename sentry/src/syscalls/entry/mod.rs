//! The run loop of a task: it runs guest code, serves the syscall or fault that stops it, acts on signals, and again.
//!
//! Each turn waits for what the task's `RunState` waits for, and then moves to the next state. The freezer can end any of
//! those waits, and the task then parks with that state alone.

mod guest;
mod syscall;

use super::fastpath::Readahead;
use crate::kernel::prelude::*;
use crate::kernel::signal;
use crate::kernel::task::{NewTask, RunState, SyscallWork, Unwound};
use abi::process::WaitStatus;
use abi::signal::Signal;

pub fn start(new_task: NewTask) {
    let task = new_task.task.clone();
    let kernel = task.kernel;
    kernel.freezer.note_start();
    platform::runtime::spawn(async move {
        if task.is_leader() {
            task.process.enforce_cpu_limit();
        }
        if new_task.prepare().await.is_err() {
            task.exit_process(WaitStatus::Killed(Signal::KILL));
        }
        drop(new_task);
        let mut state = RunState::Signals(None);
        while let Some(unwound) = run(&task, state).await {
            state = Box::pin(park(&task, unwound)).await;
        }
        task.finish().await;
        kernel.freezer.note_end();
    });
}

/// Runs until the task exits, or until the freezer unwinds it. Then it returns the state to go on from.
async fn run(task: &Task, mut state: RunState) -> Option<RunState> {
    let mut readahead = Readahead::default();
    loop {
        let is_unwound = match state {
            RunState::Guest => task.kernel.freezer.is_active() && !task.is_exiting(),
            RunState::Syscall(_) => task.must_unwind(),
            RunState::Signals(_) | RunState::Exit => false,
            _ => Box::pin(wait(task, &state)).await.is_err(),
        };
        if is_unwound {
            return Some(state);
        }
        state = match state {
            RunState::Guest => guest::run(task, &mut readahead).await,
            RunState::Syscall(call) => syscall::call_handler(task, call, &mut readahead).await,
            RunState::Signals(interrupted) => {
                finish_injected_calls(task).await;
                signal::handle_signals(task, interrupted).await
            }
            RunState::Exit => return None,
            _ => Box::pin(after_wait(task, state)).await,
        };
    }
}

/// For the states that are stops or other waits.
async fn wait(task: &Task, state: &RunState) -> Result<(), Unwound> {
    match state {
        RunState::GroupStop(_) => signal::wait_in_group_stop(task).await,
        RunState::SyscallWork(.., SyscallWork::DeThread(_)) => {
            task.wait_or_unwind(|| task.is_only_thread()).await
        }
        RunState::SyscallWork(.., SyscallWork::Vfork(vfork)) => vfork.wait(task).await,
        _ => task.wait_for_tracer().await,
    }
}

async fn after_wait(task: &Task, state: RunState) -> RunState {
    match state {
        RunState::GroupStop(interrupted) => signal::finish_group_stop(task, interrupted).await,
        RunState::SignalDeliveryStop => signal::finish_signal_delivery_stop(task).await,
        RunState::TrapStop => {
            task.finish_stop();
            RunState::Signals(task.interrupted_call())
        }
        RunState::SyscallEnterStop { skips } => syscall::after_enter_stop(task, skips).await,
        RunState::SeccompStop => syscall::after_seccomp_stop(task).await,
        RunState::SyscallWork(call, result, work) => syscall::after_work(task, call, result, work).await,
        RunState::SyscallExitStop { keeps_mask } => syscall::after_exit_stop(task, keeps_mask),
        RunState::ExitStop => {
            task.finish_stop();
            RunState::Exit
        }
        RunState::Guest | RunState::Signals(_) | RunState::Syscall(_) | RunState::Exit => state,
    }
}

/// Leaves nothing of the task's state with its stub, and waits for the thaw.
async fn park(task: &Arc<Task>, state: RunState) -> RunState {
    if let RunState::Guest = state {
        finish_injected_calls(task).await;
    }
    task.files().apply_all_deferred_closes();
    task.with_space(|thread, _| {
        thread.flush();
        thread.expect_long_wait();
    });
    let state = task.kernel.freezer.park(task, state).await;
    task.run_task_work().await;
    match state {
        RunState::Guest => RunState::Signals(None),
        // A task that was killed meanwhile must not take a connection or a message.
        RunState::Syscall(_) if task.is_exiting() => RunState::Signals(None),
        state => state,
    }
}

/// Makes the last syscall's effects and its result final.
async fn finish_injected_calls(task: &Task) {
    if let Ok(memory) = task.memory() {
        memory
            .finish_injected_calls(task)
            .await
            .unwrap_or_else(|deferred| task.context.lock().set_return_value(deferred.return_value()));
    }
}
