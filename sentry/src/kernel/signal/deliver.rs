//! What a task does on its way back to the guest: handlers, stops, and restarting its syscall.

use super::actions::Disposition;
use super::frame;
use crate::kernel::prelude::*;
use crate::kernel::task::{TaskState, WorkFlags};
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
        task.keep_deadline(restarts && self.code == ERESTART_RESTARTBLOCK);
        let mut context = task.context.lock();
        if restarts {
            context.restart_syscall(self.number);
        } else {
            context.set_return_value(EINTR.to_register());
        }
    }
}

/// Deals with everything that is pending. Afterwards the task is either doomed or fit to resume.
pub async fn handle_signals(task: &Task, mut interrupted: Option<Interrupted>) {
    loop {
        while !task.is_exiting() && task.recheck_signal_pending() {
            if task.must_stop(&task.process.state.lock()) {
                stay_stopped(task, &mut interrupted).await;
            } else if task.work_flags().intersects(WorkFlags::TRAPS) {
                Box::pin(task.report_job_state(&mut interrupted)).await;
            } else if let Some(info) = next_signal(task, &mut interrupted).await {
                act_on(task, info, &mut interrupted).await;
            }
        }
        if let Some(call) = interrupted.take() {
            call.resolve(task, None);
        }
        task.restore_signal_mask();
        if task.is_exiting() || !task.is_interrupted() {
            return;
        }
    }
}

async fn next_signal(task: &Task, interrupted: &mut Option<Interrupted>) -> Option<SigInfo> {
    let info = task.take_signal(!task.signal_mask())?;
    if !task.is_traced() || info.signal() == Signal::KILL {
        return Some(info);
    }
    // The tracer may pass a stop signal in its place. Only a `SIGCONT` from here on cancels that.
    task.process.state.lock().stop_is_wanted = true;
    Box::pin(task.offer_signal(info, interrupted)).await
}

async fn act_on(task: &Task, info: SigInfo, interrupted: &mut Option<Interrupted>) {
    let signal = info.signal();
    let actions = task.process.state.lock().actions.clone();
    let action = actions.get(signal);
    match Disposition::of(signal, &action) {
        Disposition::Ignore => {}
        Disposition::Handle => {
            if action.has(ActionFlags::RESETHAND) {
                actions.reset(signal);
            }
            task.keep_deadline(false);
            if let Some(call) = interrupted.take() {
                call.resolve(task, Some(&action));
            }
            match frame::enter_handler(task, &info, &action).await {
                Ok(()) if task.is_traced() => Box::pin(task.report_handler()).await,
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
}

async fn stay_stopped(task: &Task, interrupted: &mut Option<Interrupted>) {
    let process = &task.process;
    loop {
        let completed = {
            let mut state = process.state.lock();
            if state.stop.is_none() || task.is_exiting() {
                return task.set_task_state(TaskState::Running);
            }
            if task.joined_stop.swap(state.stop_count, Relaxed) != state.stop_count {
                state.stopped_threads += 1;
            }
            state.complete_stop()
        };
        task.set_task_state(TaskState::Stopped);
        completed.into_iter().for_each(|status| _ = process.tell_parent(status));
        if task.is_traced() {
            Box::pin(task.report_job_state(interrupted)).await;
            return task.set_task_state(TaskState::Running);
        }
        task.sleep_as(TaskState::Stopped).await;
    }
}
