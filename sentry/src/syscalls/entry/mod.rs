//! The run loop of a task: it runs guest code, serves the syscall or fault that stops it, acts on signals, and again.
//!
//! Each turn waits for what the task's `RunState` waits for, and then moves to the next state. The freezer can end any of
//! those waits, and the task then parks with that state alone.

mod guest;
mod syscall;

use super::fastpath::History;
use crate::kernel::prelude::*;
use crate::kernel::signal;
use crate::kernel::task::{NewTask, RunState, SyscallWork, Unwound, WorkFlags};
use abi::process::WaitStatus;
use abi::signal::Signal;
use platform::runtime::{Instant, Timer};
use std::time::Duration;

/// A thread that only reads the clock spends most of its time in the host's vDSO.
const MAX_NUDGES: u32 = 500;
const NUDGE_TIME: Duration = Duration::from_micros(50);

pub fn start(new_task: NewTask) {
    let task = new_task.task.clone();
    task.kernel.freezer.note_start();
    platform::runtime::spawn(async move {
        if task.is_leader() {
            task.process.enforce_cpu_limit();
        }
        if new_task.prepare().await.is_err() {
            task.exit_process(WaitStatus::Killed(Signal::KILL));
        }
        drop(new_task);
        live(task, RunState::Signals(None)).await;
    });
}

/// Starts a restored task, which parks until the thaw.
pub fn resume(task: Arc<Task>, state: RunState) {
    task.kernel.freezer.note_start();
    platform::runtime::spawn(async move {
        // The leader may have exited.
        task.process.enforce_cpu_limit();
        let state = Box::pin(park(&task, state)).await;
        Box::pin(live(task, state)).await;
    });
}

async fn live(task: Arc<Task>, mut state: RunState) {
    while let Some(unwound) = run(&task, state).await {
        state = Box::pin(park(&task, unwound)).await;
    }
    task.finish().await;
    task.kernel.freezer.note_end();
}

/// Runs until the task exits, or until the freezer unwinds it. Then it returns the state to go on from.
async fn run(task: &Task, mut state: RunState) -> Option<RunState> {
    let (mut history, mut nudges) = (History::default(), 0);
    let mut may_be_premapping = true;
    loop {
        if may_be_premapping && !keeps_premapping(task, &state) {
            end_premapping(task).await;
            may_be_premapping = false;
        }
        let is_unwound = match state {
            RunState::Guest => {
                (task.kernel.freezer.is_active() || task.work_flags().intersects(WorkFlags::HELD))
                    && !task.is_exiting()
            }
            RunState::Syscall(_) => task.must_unwind(),
            RunState::Signals(_) | RunState::Exit => false,
            _ => Box::pin(wait(task, &state)).await.is_err(),
        };
        if is_unwound {
            end_premapping(task).await;
        }
        if is_unwound && nudges < MAX_NUDGES && matches!(state, RunState::Guest) && needs_nudge(task) {
            nudges += 1;
            state = Box::pin(nudge(task, &mut history)).await;
            continue;
        }
        if is_unwound {
            return Some(state);
        }
        state = match state {
            RunState::Guest => guest::run(task, &mut history).await,
            RunState::Syscall(call) => syscall::call_handler(task, call, &mut history).await,
            RunState::Signals(interrupted) => {
                finish_injected_calls(task).await;
                signal::handle_signals(task, interrupted).await
            }
            RunState::Exit => return None,
            _ => {
                // It may be an exec.
                may_be_premapping = true;
                Box::pin(after_wait(task, state)).await
            }
        };
    }
}

/// Whether the next step is one that a dynamic loader takes while it finds and maps libraries.
fn keeps_premapping(task: &Task, state: &RunState) -> bool {
    use abi::sysno::*;
    const CALLS: [u32; 18] = [
        open,
        openat,
        read,
        pread64,
        close,
        fcntl,
        stat,
        fstat,
        newfstatat,
        access,
        readlink,
        readlinkat,
        getcwd,
        uname,
        mmap,
        brk,
        arch_prctl,
        set_tid_address,
    ];
    let RunState::Syscall(call) = state else { return matches!(state, RunState::Guest) };
    let (number, address) = (call.number as u32, task.instruction_pointer());
    CALLS.contains(&number)
        && (number != brk || call.arguments[0] == 0)
        && task.memory().is_ok_and(|memory| memory.is_premapping_at(address))
}

async fn end_premapping(task: &Task) {
    if let Ok(memory) = task.memory() {
        Box::pin(memory.end_premapping(task)).await;
    }
}

/// A task that is only throttled is not about to be saved.
fn needs_nudge(task: &Task) -> bool {
    (task.kernel.freezer.is_active() || task.work_flags().contains(WorkFlags::FROZEN))
        && platform::is_in_host_vdso(task.context.lock().instruction_pointer())
}

/// Runs guest code for a moment. It gets a thread out of the host's vDSO, which another host kernel does not have.
async fn nudge(task: &Task, history: &mut History) -> RunState {
    let thread = task.thread();
    let _timer = Timer::new(Instant::after(NUDGE_TIME), move || thread.iter().for_each(|it| it.interrupt()));
    guest::run(task, history).await
}

/// For the states that are stops or other waits.
async fn wait(task: &Task, state: &RunState) -> Result<(), Unwound> {
    match state {
        RunState::GroupStop(_) => signal::wait_in_group_stop(task).await,
        RunState::SyscallWork(.., SyscallWork::DeThread(_)) => {
            task.wait_or_unwind(|| task.is_only_thread()).await
        }
        RunState::SyscallWork(.., SyscallWork::Vfork(vfork)) => vfork.wait(task).await,
        RunState::SeccompNotify(_, notification) => notification.wait(task).await,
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
        RunState::SeccompNotify(call, notification) => {
            syscall::after_answer(task, call, notification.answer()).await
        }
        RunState::SyscallWork(call, result, work) => syscall::after_work(task, call, result, work).await,
        RunState::SyscallExitStop { keeps_mask } => syscall::after_exit_stop(task, keeps_mask),
        RunState::ExitStop => {
            task.finish_stop();
            RunState::Exit
        }
        RunState::Guest | RunState::Signals(_) | RunState::Syscall(_) | RunState::Exit => state,
    }
}

/// Leaves nothing of the task's state with its stub, and waits for the thaw of the sandbox or of its cgroup.
async fn park(task: &Arc<Task>, state: RunState) -> RunState {
    if let RunState::Guest = state {
        finish_injected_calls(task).await;
    }
    task.files().apply_all_deferred_closes();
    task.with_space(|thread, _| {
        thread.flush();
        thread.expect_long_wait();
    });
    let freezer = &task.kernel.freezer;
    let (is_sandbox_frozen, holds) = match state {
        RunState::Guest => (freezer.is_active(), WorkFlags::HELD),
        _ => (freezer.is_unwinding(), WorkFlags::FROZEN),
    };
    let state = if is_sandbox_frozen {
        freezer.park(task, state).await
    } else {
        task.wait_while_held(holds).await;
        state
    };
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
