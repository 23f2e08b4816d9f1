//! The states of a syscall, in order: the tracer's entry stop, seccomp, the handler, the work that the handler leaves, and
//! the tracer's exit stop. A task that is neither traced nor filtered starts at the handler.

use super::finish_injected_calls;
use crate::kernel::prelude::*;
use crate::kernel::ptrace::Event;
use crate::kernel::seccomp::{Answer, Verdict};
use crate::kernel::signal::Interrupted;
use crate::kernel::task::{RunState, Syscall, SyscallWork, WorkFlags};
use crate::syscalls::dispatch;
use crate::syscalls::fastpath::{self, History};
use abi::raw::general::TRAP_BRKPT;
use abi::signal::{SigInfo, Signal};
use std::sync::atomic::Ordering::Relaxed;

/// For a task that is traced or filtered.
pub async fn enter_observed(task: &Task, number: u64) -> RunState {
    task.context.lock().set_return_value(ENOSYS.to_register());
    task.set_traced_syscall(Some(number));
    let mode = task.resume_mode();
    if mode.stops_at_syscalls || mode.skips_syscalls {
        task.begin_syscall_enter_stop().await;
        return RunState::SyscallEnterStop { skips: mode.skips_syscalls };
    }
    filter(task, false).await
}

pub async fn after_enter_stop(task: &Task, skips: bool) -> RunState {
    task.finish_syscall_stop();
    if skips { skip(task).await } else { filter(task, false).await }
}

/// What the tracer has made of the call is filtered again.
pub async fn after_seccomp_stop(task: &Task) -> RunState {
    task.finish_stop();
    if (task.traced_syscall() as i32) < 0 { skip(task).await } else { filter(task, true).await }
}

pub async fn after_answer(task: &Task, call: Syscall, answer: Answer) -> RunState {
    let (result, interrupted) = match answer {
        Answer::Continue if call.number as i32 != -1 && !task.is_exiting() => return RunState::Syscall(call),
        Answer::Continue => (ENOSYS.to_register(), None),
        Answer::Skip(result) => (result, None),
        Answer::Interrupted => {
            (ERESTARTSYS.to_register(), Some(Interrupted { number: call.number, code: ERESTARTSYS }))
        }
    };
    task.context.lock().set_return_value(result);
    if task.is_traced() { exit_traced(task, false).await } else { end(task, interrupted, false) }
}

async fn filter(task: &Task, has_asked_tracer: bool) -> RunState {
    if task.is_exiting() {
        return skip(task).await;
    }
    let number = task.traced_syscall();
    let call = || Syscall { number, arguments: task.context.lock().syscall_arguments(), is_patched: false };
    let is_filtered = task.work_flags().contains(WorkFlags::FILTERED);
    match if is_filtered { task.filter_syscall(number) } else { Verdict::Allow } {
        Verdict::Skip(result) => task.context.lock().set_return_value(result),
        Verdict::Trace(data) if !has_asked_tracer => {
            if task.begin_event_stop(Event::Seccomp, |_| data.into()).await {
                return RunState::SeccompStop;
            }
        }
        Verdict::Trace(_) | Verdict::Allow if number as i32 == -1 => {}
        Verdict::Trace(_) | Verdict::Allow => return RunState::Syscall(call()),
        Verdict::Notify(notification) => return RunState::SeccompNotify(call(), notification),
    }
    skip(task).await
}

/// Ends a call that is not made. Its result is in the registers already.
async fn skip(task: &Task) -> RunState {
    if task.is_traced() { exit_traced(task, false).await } else { end(task, None, false) }
}

pub async fn call_handler(task: &Task, call: Syscall, history: &mut History) -> RunState {
    let result = dispatch(task, call.number, call.arguments).await;
    let Some(result) = task.restart_block().end_call(result) else { return RunState::Syscall(call) };
    match task.take_syscall_work() {
        Some(work) => RunState::SyscallWork(call, result, work),
        None => exit(task, call, result, call.is_patched.then_some(history)).await,
    }
}

pub async fn after_work(
    task: &Task,
    call: Syscall,
    mut result: SysResult<u64>,
    work: SyscallWork,
) -> RunState {
    let event_stop = |has_stopped: bool| has_stopped.then_some(SyscallWork::EventStop(None));
    let next = match work {
        SyscallWork::DeThread(program) => {
            let former_tid = task.tid();
            result = task.commit_exec(*program).await.and(result);
            event_stop(result.is_ok() && task.is_traced() && task.begin_exec_stop(former_tid).await)
        }
        SyscallWork::EventStop(vfork) => {
            task.finish_stop();
            vfork.map(SyscallWork::Vfork)
        }
        SyscallWork::Vfork(vfork) => {
            event_stop(task.begin_task_event_stop(Event::VforkDone, vfork.child).await)
        }
    };
    match next {
        Some(work) => RunState::SyscallWork(call, result, work),
        None => exit(task, call, result, None).await,
    }
}

/// Ends a call that was made.
async fn exit(task: &Task, call: Syscall, result: SysResult<u64>, history: Option<&mut History>) -> RunState {
    let Syscall { number, arguments, .. } = call;
    if let Ok(thread) = task.thread() {
        fastpath::prepare_next_calls(task, &thread, history, number as u32, &arguments, result);
    }
    task.context.lock().set_return_value(result.unwrap_or_else(Errno::to_register));
    let keeps_mask = result == Err(EINTR);
    if task.is_traced() {
        // What rt_sigreturn(2) restores is not a result.
        task.set_traced_syscall(Some(number).filter(|number| *number as u32 != abi::sysno::rt_sigreturn));
        return Box::pin(exit_traced(task, keeps_mask)).await;
    }
    end(
        task,
        result.err().filter(|code| code.is_restart()).map(|code| Interrupted { number, code }),
        keeps_mask,
    )
}

async fn exit_traced(task: &Task, keeps_mask: bool) -> RunState {
    finish_injected_calls(task).await;
    match task.resume_mode() {
        mode if mode.skips_syscalls || task.is_exiting() => {}
        mode if mode.steps => {
            let address = task.context.lock().instruction_pointer();
            task.force_signal(SigInfo::fault(Signal::TRAP, TRAP_BRKPT as i32, address));
        }
        mode if mode.stops_at_syscalls => {
            task.begin_syscall_exit_stop().await;
            return RunState::SyscallExitStop { keeps_mask };
        }
        _ => {}
    }
    end(task, task.interrupted_call(), keeps_mask)
}

pub fn after_exit_stop(task: &Task, keeps_mask: bool) -> RunState {
    task.finish_syscall_stop();
    end(task, task.interrupted_call(), keeps_mask)
}

/// An interrupted call's temporary signal mask holds until its signal has been delivered.
fn end(task: &Task, interrupted: Option<Interrupted>, keeps_mask: bool) -> RunState {
    if keeps_mask {
        return RunState::Signals(interrupted);
    }
    if interrupted.is_none() {
        task.restore_signal_mask();
    }
    exit_to_guest(task, interrupted)
}

pub fn exit_to_guest(task: &Task, interrupted: Option<Interrupted>) -> RunState {
    if interrupted.is_some() || task.signal_pending.load(Relaxed) {
        RunState::Signals(interrupted)
    } else {
        RunState::Guest
    }
}
