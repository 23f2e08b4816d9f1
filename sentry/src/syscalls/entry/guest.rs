//! Runs guest code, and handles the syscall, fault or interrupt that stops it.

use super::{finish_injected_calls, syscall};
use crate::events::Limit;
use crate::kernel::prelude::*;
use crate::kernel::task::{RunState, Syscall, WorkFlags};
use crate::syscalls::fastpath::{self, History};
use abi::process::WaitStatus;
use abi::signal::{SigInfo, Signal, code};
use platform::{Context, Fault, Stop, Thread};

pub async fn run(task: &Task, history: &mut History) -> RunState {
    let steps = !task.work_flags().is_empty() && Box::pin(prepare_to_run(task)).await;
    let Some(thread) = task.thread().ok().filter(|_| !task.is_exiting()) else {
        return Box::pin(task.begin_exit()).await;
    };
    let mut context = *task.context.lock();
    if context.uses_gs_base()
        && let Ok(memory) = task.memory()
    {
        memory.forbid_patches(task).await;
    }
    let stop =
        if steps { Box::pin(step(&thread, &mut context)).await } else { thread.run(&mut context).await };
    history.readahead.recall();
    let (number, arguments) = (context.syscall_number(), context.syscall_arguments());
    fastpath::apply_deferred_closes(
        task,
        matches!(stop, Stop::Syscall { .. }).then_some((number as u32, arguments)),
    );
    drop(thread);
    let was_in_trampoline = !matches!(stop, Stop::Syscall { .. }) && leave_trampoline(task, &mut context);
    *task.context.lock() = context;
    if task.is_traced() {
        task.set_traced_syscall(None);
    }
    match stop {
        Stop::Syscall { trapped } => {
            if trapped
                && task.kernel.platform.can_patch()
                && is_worth_patching(number)
                && let Ok(memory) = task.memory()
            {
                memory.note_trap(task, context.instruction_pointer()).await;
            }
            if task.work_flags().intersects(WorkFlags::TRACED | WorkFlags::FILTERED) {
                return Box::pin(syscall::enter_observed(task, number)).await;
            }
            return RunState::Syscall(Syscall { number, arguments, is_patched: !trapped });
        }
        // As on a Linux built without 32-bit support.
        Stop::ForeignSyscall => task.force_signal(SigInfo::kernel(Signal::SEGV)),
        // The guest has taken the GS base without asking. It tries again, unpatched.
        Stop::Fault(_) if was_in_trampoline && context.uses_gs_base() => {}
        Stop::Fault(fault) => serve_fault(task, &fault).await,
        Stop::Interrupted => {}
        Stop::InjectedCallFailed(error) => {
            if let Ok(memory) = task.memory() {
                let value = memory.undo(error).return_value();
                task.context.lock().set_return_value(value);
            }
        }
        Stop::Died(signal) => {
            if signal == Signal::KILL && !task.is_exiting() {
                task.kernel.listeners.limit_reached(Limit::Memory);
            }
            task.exit_process(WaitStatus::Killed(signal))
        }
    }
    syscall::exit_to_guest(task, None)
}

/// Returns whether the task is to run only one instruction.
async fn prepare_to_run(task: &Task) -> bool {
    if task.work_flags().contains(WorkFlags::TASK_WORK) {
        finish_injected_calls(task).await;
        task.run_task_work().await;
    }
    task.is_traced() && task.resume_mode().steps
}

/// Runs with the trap flag, which the guest is not to see unless it has set it itself.
async fn step(thread: &Thread, context: &mut Context) -> Stop {
    let is_ours = context.enable_single_step();
    let stop = thread.run(context).await;
    if is_ours {
        context.disable_single_step(matches!(stop, Stop::Syscall { .. }));
    }
    stop
}

/// Calls that need the vector registers gain nothing: only a trap saves those.
fn is_worth_patching(number: u64) -> bool {
    use abi::sysno::{clone, clone3, fork, rt_sigreturn, vfork};
    ![clone, clone3, fork, vfork, rt_sigreturn].contains(&(number as u32))
}

/// Makes sure that the guest never sees an address in a trampoline.
fn leave_trampoline(task: &Task, context: &mut Context) -> bool {
    let original =
        task.memory().ok().and_then(|memory| memory.original_address(context.instruction_pointer()));
    original.inspect(|address| context.set_instruction_pointer(*address)).is_some()
}

async fn serve_fault(task: &Task, fault: &Fault) {
    if (fault.signal, fault.code) == (Signal::SEGV, code::SEGV_MAPERR)
        && let Ok(memory) = task.memory()
        && memory.grow_stack(task, fault.address).await
    {
        return;
    }
    if task.kernel.config.strace {
        crate::syscalls::trace_fault(task, fault);
    }
    task.take_fault(fault);
}
