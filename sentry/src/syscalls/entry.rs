//! The life of a task: run guest code, serve the stop, attend to signals, and again.

use super::fastpath::{self, Lender};
use crate::kernel::prelude::*;
use crate::kernel::signal::{self, Interrupted};
use crate::kernel::task::{NewTask, WorkFlags};
use abi::process::WaitStatus;
use abi::signal::{SigInfo, Signal, code};
use platform::{Context, Fault, Stop, Thread};
use std::sync::atomic::Ordering::Relaxed;

pub fn start(new_task: NewTask) {
    platform::runtime::spawn(async move {
        let task = new_task.task.clone();
        if task.tid() == task.process.pid {
            task.process.enforce_cpu_limit();
        }
        if new_task.prepare().await.is_err() {
            task.exit_process(WaitStatus::Killed(Signal::KILL));
        }
        drop(new_task);
        run(&task).await;
        task.finish().await;
    });
}

async fn run(task: &Task) {
    let (mut interrupted, mut lender) = (None, Lender::default());
    loop {
        if interrupted.is_some() || task.signal_pending.load(Relaxed) {
            finish_orders(task).await;
            signal::handle_signals(task, interrupted.take()).await;
        }
        let steps = !task.work_flags().is_empty() && Box::pin(prepare_to_run(task)).await;
        let Some(thread) = task.thread().ok().filter(|_| !task.is_exiting()) else { return };
        let mut context = *task.context.lock();
        if context.uses_gs_base()
            && let Ok(memory) = task.memory()
        {
            memory.forbid_patches(task).await;
        }
        let stop =
            if steps { Box::pin(step(&thread, &mut context)).await } else { thread.run(&mut context).await };
        lender.recall();
        let call = (context.syscall_number() as u32, context.syscall_arguments());
        fastpath::catch_up(task, matches!(stop, Stop::Syscall { .. }).then_some(call));
        drop(thread);
        let was_in_trampoline = !matches!(stop, Stop::Syscall { .. }) && leave_trampoline(task, &mut context);
        *task.context.lock() = context;
        if task.is_traced() {
            task.note_trap();
        }
        match stop {
            Stop::Syscall { trapped } => {
                let number = context.syscall_number();
                if trapped
                    && task.kernel.platform.can_patch()
                    && is_worth_patching(number)
                    && let Ok(memory) = task.memory()
                {
                    memory.note_trap(task, context.instruction_pointer()).await;
                }
                interrupted = serve_syscall(task, &context, (!trapped).then_some(&mut lender)).await;
            }
            // As on a Linux built without 32-bit support.
            Stop::ForeignSyscall => task.force_signal(SigInfo::kernel(Signal::SEGV)),
            // The guest has taken the GS base without asking. It tries again, unpatched.
            Stop::Fault(_) if was_in_trampoline && context.uses_gs_base() => {}
            Stop::Fault(fault) => serve_fault(task, &fault).await,
            Stop::Interrupted => {}
            Stop::OrderFailed(error) => {
                _ = task
                    .memory()
                    .map(|memory| task.context.lock().set_return_value(memory.undo(error).return_value()))
            }
            Stop::Died(signal) => {
                if signal == Signal::KILL && !task.is_exiting() {
                    task.kernel.listeners.limit_reached(crate::events::Limit::Memory);
                }
                task.exit_process(WaitStatus::Killed(signal))
            }
        }
    }
}

/// Makes the last syscall's effects and its result final.
async fn finish_orders(task: &Task) {
    if let Ok(memory) = task.memory() {
        memory
            .finish_orders(task)
            .await
            .unwrap_or_else(|deferred| task.context.lock().set_return_value(deferred.return_value()));
    }
}

/// Returns whether the task is to run only one instruction.
async fn prepare_to_run(task: &Task) -> bool {
    if task.work_flags().contains(WorkFlags::TASK_WORK) {
        finish_orders(task).await;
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

/// Returns the call if a signal has cut it short.
async fn serve_syscall(task: &Task, context: &Context, lender: Option<&mut Lender>) -> Option<Interrupted> {
    let call = if task.work_flags().intersects(WorkFlags::TRACED | WorkFlags::FILTERED) {
        Box::pin(task.admit_syscall()).await.map(|number| (number, task.context.lock().syscall_arguments()))
    } else {
        Some((context.syscall_number(), context.syscall_arguments()))
    };
    let (mut interrupted, mut keeps_mask) = (None, false);
    if let Some((number, arguments)) = call {
        let result = super::dispatch(task, number, arguments).await;
        if let Ok(thread) = task.thread() {
            fastpath::look_ahead(task, &thread, lender, number as u32, &arguments, result);
        }
        task.keep_deadline(false);
        task.context.lock().set_return_value(result.unwrap_or_else(Errno::to_register));
        interrupted = result.err().filter(|code| code.is_restart()).map(|code| Interrupted { number, code });
        keeps_mask = result == Err(EINTR);
    }
    if task.is_traced() {
        finish_orders(task).await;
        interrupted = Box::pin(task.report_syscall_exit(call.map(|(number, _)| number))).await;
    }
    // An interrupted call's temporary mask holds until its signal has been delivered.
    if keeps_mask {
        task.signal_pending.store(true, Relaxed);
    } else if interrupted.is_none() {
        task.restore_signal_mask();
    }
    interrupted
}

/// Calls that need the vector registers gain nothing: only a trap saves those.
fn is_worth_patching(number: u64) -> bool {
    use abi::sysno::{clone, clone3, fork, rt_sigreturn, vfork};
    ![clone, clone3, fork, vfork, rt_sigreturn].contains(&(number as u32))
}

/// Makes sure that the guest never sees an address in a trampoline.
fn leave_trampoline(task: &Task, context: &mut Context) -> bool {
    let original =
        task.with_space(|_, memory| memory.original_address(context.instruction_pointer())).flatten();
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
        super::trace_fault(task, fault);
    }
    task.take_fault(fault);
}
