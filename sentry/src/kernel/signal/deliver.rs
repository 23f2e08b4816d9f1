//! Signal delivery on the return to guest code: handlers, stops, and syscall restart.

use super::actions::Disposition;
use super::frame;
use crate::kernel::prelude::*;
use crate::kernel::task::{RunState, TaskState, Unwound, WorkFlags};
use abi::signal::{ActionFlags, SigAction, SigInfo, Signal, SignalSet};
use std::sync::atomic::Ordering::Relaxed;

/// A syscall that ended with one of the restart codes.
#[derive(Clone, Copy)]
pub struct Interrupted {
    pub number: u64,
    pub code: Errno,
}

impl Interrupted {
    /// Restarts the call or fails it, given the handler that is about to run, if any.
    fn resolve(self, task: &Task, handler: Option<&SigAction>) {
        let restarts = handler.is_none_or(|action| {
            self.code == ERESTARTNOINTR || self.code == ERESTARTSYS && action.has(ActionFlags::RESTART)
        });
        task.restart_block().keep_deadline(restarts && self.code == ERESTART_RESTARTBLOCK);
        let mut context = task.context.lock();
        if restarts {
            context.restart_syscall(self.number);
        } else {
            context.set_return_value(EINTR.to_register());
        }
    }
}

/// Acts on everything that is pending, until the task has to stop. `RunState::Guest` says that nothing is left, or that
/// the task is to exit.
pub async fn handle_signals(task: &Task, mut interrupted: Option<Interrupted>) -> RunState {
    loop {
        while !task.is_exiting() && task.recheck_signal_pending() {
            if task.must_stop(&task.process.state.lock()) {
                return RunState::GroupStop(interrupted);
            }
            if task.work_flags().intersects(WorkFlags::TRAPS) {
                Box::pin(task.begin_job_control_stop(interrupted)).await;
                return RunState::TrapStop;
            }
            let Some(info) = task.take_signal(!task.signal_mask()) else { continue };
            if task.is_traced() && info.signal() != Signal::KILL {
                // The tracer may pass a stop signal in its place. Only a `SIGCONT` from here on cancels that.
                task.process.state.lock().stop_is_wanted = true;
                Box::pin(task.begin_signal_delivery_stop(info, interrupted)).await;
                return RunState::SignalDeliveryStop;
            }
            if let Some(stop) = act_on(task, info, &mut interrupted).await {
                return stop;
            }
        }
        if let Some(call) = interrupted.take() {
            call.resolve(task, None);
        }
        task.restore_signal_mask();
        if task.is_exiting() || !task.is_interrupted() {
            return RunState::Guest;
        }
    }
}

/// Acts on the signal that the tracer has passed, if any.
pub async fn finish_signal_delivery_stop(task: &Task) -> RunState {
    let (passed, mut interrupted) = (task.finish_stop(), task.interrupted_call());
    let stop = match passed {
        Some(info) if task.signal_mask().contains(info.signal()) => {
            task.requeue_signal(info);
            None
        }
        Some(info) => act_on(task, info, &mut interrupted).await,
        None => None,
    };
    stop.unwrap_or(RunState::Signals(interrupted))
}

/// Returns the ptrace stop that it has begun, if any.
async fn act_on(task: &Task, info: SigInfo, interrupted: &mut Option<Interrupted>) -> Option<RunState> {
    let signal = info.signal();
    let actions = task.process.state.lock().actions.clone();
    let action = actions.get(signal);
    match Disposition::of(signal, &action) {
        Disposition::Ignore => {}
        Disposition::Handle => {
            if action.has(ActionFlags::RESETHAND) {
                actions.reset(signal);
            }
            task.restart_block().keep_deadline(false);
            if let Some(call) = interrupted.take() {
                call.resolve(task, Some(&action));
            }
            match frame::enter_handler(task, &info, &action).await {
                Ok(()) if task.is_traced() && task.resume_mode().steps => {
                    Box::pin(task.begin_handler_stop()).await;
                    return Some(RunState::TrapStop);
                }
                Ok(()) => {}
                Err(_) if signal == Signal::SEGV => task.die_by(info),
                Err(_) => task.force_signal(SigInfo::kernel(Signal::SEGV)),
            }
        }
        _ if task.process.is_init() && !SignalSet::UNBLOCKABLE.contains(signal) => {}
        Disposition::Terminate => task.die_by(info),
        // Nobody would resume a job in an orphaned group.
        Disposition::Stop if signal != Signal::STOP && task.process.group().is_orphaned() => {}
        Disposition::Stop => {
            let mut state = task.process.state.lock();
            if state.exit.is_none() && std::mem::take(&mut state.stop_is_wanted) {
                (state.stop, state.stop_count, state.stopped_threads) =
                    (Some(signal), state.stop_count + 1, 0);
                state.threads.values().for_each(|thread| thread.alert());
            }
        }
    }
    None
}

/// Joins the process's group stop, and waits until that ends. A tracee only joins it, and is then its tracer's to resume.
pub async fn wait_in_group_stop(task: &Task) -> Result<(), Unwound> {
    let process = &task.process;
    loop {
        let completed = {
            let mut state = process.state.lock();
            if state.stop.is_none() || task.is_exiting() {
                task.set_task_state(TaskState::Running);
                return Ok(());
            }
            if task.joined_stop.swap(state.stop_count, Relaxed) != state.stop_count {
                state.stopped_threads += 1;
            }
            state.complete_stop()
        };
        task.set_task_state(TaskState::Stopped);
        completed.into_iter().for_each(|status| _ = process.notify_parent(status));
        if task.is_traced() {
            return Ok(());
        }
        if task.must_unwind() {
            return Err(Unwound);
        }
        task.sleep_as(TaskState::Stopped).await;
    }
}

pub async fn finish_group_stop(task: &Task, interrupted: Option<Interrupted>) -> RunState {
    if task.task_state() != TaskState::Stopped {
        return RunState::Signals(interrupted);
    }
    task.begin_job_control_stop(interrupted).await;
    RunState::TrapStop
}
