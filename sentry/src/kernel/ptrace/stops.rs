//! Ptrace stops. All of this runs in the tracee's own task.
//!
//! A stop is a `RunState`. A `begin_` method records it and tells the tracer, the run loop waits for the tracer, and
//! `finish_stop` gives what the tracer has passed.

use super::{Cause, Event, NO_SYSCALL, Options, Phase, ResumeMode, Stop};
use crate::kernel::prelude::*;
use crate::kernel::signal::Interrupted;
use crate::kernel::task::{TaskState, Unwound, WorkFlags};
use abi::process::WaitStatus;
use abi::raw::ptrace::{PTRACE_EVENTMSG_SYSCALL_ENTRY, PTRACE_EVENTMSG_SYSCALL_EXIT};
use abi::signal::{SigInfo, Signal, code};

/// In the code of a syscall stop, for a tracer that asks for it.
const SYSCALL_MARK: i32 = 0x80;

impl Task {
    pub fn resume_mode(&self) -> ResumeMode {
        self.with_link(|link| link.resume_mode).unwrap_or_default()
    }

    /// If the tracer has gone meanwhile, the stop is over at once and passes `delivered`.
    async fn begin_stop(&self, cause: Cause, delivered: Option<SigInfo>, message: u64) {
        if let Ok(memory) = self.memory() {
            memory.forbid_patches(self).await;
        }
        self.with_space(|thread, _| thread.flush());
        let (tid, uid) = (self.own_tid(), self.uid_to_user(self.credentials().uid.real));
        let tracer = self.tracer().map_or((0, 0), |tracer| (tracer.tid(), tracer.credentials().uid.real));
        let mut tracing = self.tracing.lock();
        let Some(link) = &tracing.link else {
            let phase = Phase::Over(delivered.map(|info| info.signal()));
            tracing.stop = Some(Stop { cause, info: delivered, message, code: 0, tracer, phase });
            return;
        };
        let mark = if link.options.contains(Options::MARK_SYSCALLS) { SYSCALL_MARK } else { 0 };
        let (signal, code) = match cause {
            Cause::Signal(signal) => (None, signal.number()),
            Cause::SyscallEntry | Cause::SyscallExit => (Some(Signal::TRAP), Signal::TRAP.number() | mark),
            Cause::Event(event, signal) => (Some(signal), signal.number() | (event as i32) << 8),
        };
        let info = signal.map(|signal| SigInfo::from_sender(signal, code, tid, uid)).or(delivered);
        // Any stop satisfies a pending `PTRACE_INTERRUPT`.
        self.set_work_flags(WorkFlags::INTERRUPTED, false);
        tracing.stop = Some(Stop { cause, info, message, code, tracer, phase: Phase::Unreported });
        drop(tracing);
        self.set_task_state(TaskState::Traced);
        self.process.state.lock().retarget_shared_pending();
        self.notify_tracer(WaitStatus::Trapped(code));
    }

    pub async fn wait_for_tracer(&self) -> Result<(), Unwound> {
        while !self.is_stop_over() {
            // Not `must_unwind`, since an exiting task can be stopped too.
            if self.kernel.freezer.is_unwinding() {
                return Err(Unwound);
            }
            self.sleep_as(TaskState::Traced).await;
        }
        Ok(())
    }

    fn is_stop_over(&self) -> bool {
        let Some(Stop { cause, phase, .. }) = self.tracing.lock().stop else { return true };
        let is_cut_short = match cause {
            Cause::Event(Event::Exit, _) => self.process.state.lock().is_killed,
            _ => self.is_exiting(),
        };
        is_cut_short
            || match phase {
                Phase::Over(_) => true,
                Phase::Listening => self.work_flags().intersects(WorkFlags::TRAPS),
                Phase::Unreported | Phase::Reported => false,
            }
    }

    /// Returns the signal that the tracer passes.
    pub fn finish_stop(&self) -> Option<SigInfo> {
        self.set_task_state(TaskState::Running);
        self.signal_pending.store(true, std::sync::atomic::Ordering::Relaxed);
        let stop = self.tracing.lock().stop.take()?;
        let Stop { phase: Phase::Over(Some(signal)), info, tracer: (tid, uid), .. } = stop else {
            return None;
        };
        let from_tracer = SigInfo::from_sender(signal, code::USER, tid, uid);
        Some(info.filter(|info| info.number == signal.number()).unwrap_or(self.info_to_user(from_tracer)))
    }

    /// A stop on the way back to the guest. Afterwards `interrupted_call` says whether a call is to be restarted.
    async fn begin_stop_on_return(&self, cause: Cause, info: Option<SigInfo>, call: Option<Interrupted>) {
        if let Some(call) = call {
            self.tracing.lock().syscall = call.number;
        }
        self.begin_stop(cause, info, 0).await;
    }

    /// The syscall that the registers say is to be restarted, as the tracer has left them.
    pub fn interrupted_call(&self) -> Option<Interrupted> {
        let (number, result) = (self.traced_syscall(), self.context.lock().return_value());
        let code =
            Errno::from_register(result).err().filter(|code| code.is_restart() && number as i32 >= 0)?;
        Some(Interrupted { number, code })
    }

    /// Lets the tracer see, change or suppress a signal.
    pub async fn begin_signal_delivery_stop(&self, info: SigInfo, call: Option<Interrupted>) {
        self.begin_stop_on_return(Cause::Signal(info.signal()), Some(info), call).await;
    }

    /// For a group stop, or for one of `WorkFlags::TRAPS`.
    pub async fn begin_job_control_stop(&self, call: Option<Interrupted>) {
        let signal = {
            // Together, so that a `SIGCONT` that comes after this look gets a stop of its own.
            let state = self.process.state.lock();
            self.set_work_flags(WorkFlags::TRAPS, false);
            state.stop.unwrap_or(Signal::TRAP)
        };
        let is_seized = self.with_link(|link| link.is_seized) == Some(true);
        let cause = if is_seized { Cause::Event(Event::Stop, signal) } else { Cause::Signal(signal) };
        self.begin_stop_on_return(cause, None, call).await;
    }

    /// A single step that has led into a signal handler ends at its first instruction.
    pub async fn begin_handler_stop(&self) {
        let info = SigInfo::from_sender(Signal::TRAP, Signal::TRAP.number(), self.own_tid(), 0);
        self.begin_stop(Cause::Signal(Signal::TRAP), Some(info), 0).await;
    }

    /// False if no tracer asks for it. `message` is given the tracer, whose ids it must be in.
    pub async fn begin_event_stop(&self, event: Event, message: impl FnOnce(&Task) -> u64) -> bool {
        let tracer =
            self.with_link(|link| link.options.asks_for(event).then(|| link.tracer.clone())).flatten();
        let Some(tracer) = tracer else { return false };
        Box::pin(self.begin_stop(Cause::Event(event, Signal::TRAP), None, message(&tracer))).await;
        true
    }

    /// For the events that name a task.
    pub async fn begin_task_event_stop(&self, event: Event, tid: Pid) -> bool {
        self.is_traced() && self.begin_event_stop(event, |tracer| tracer.pid_to_user(tid) as u64).await
    }

    /// A tracer that has neither asked for the event nor seized the task is sent `SIGTRAP` instead.
    pub async fn begin_exec_stop(&self, former_tid: Pid) -> bool {
        let has_stopped = self.begin_task_event_stop(Event::Exec, former_tid).await;
        if !has_stopped && self.with_link(|link| link.is_seized) == Some(false) {
            self.raise(Signal::TRAP);
        }
        has_stopped
    }

    pub async fn begin_exit_stop(&self, status: WaitStatus) -> bool {
        let is_killed = self.process.state.lock().is_killed;
        !is_killed && self.begin_event_stop(Event::Exit, |_| status.encode() as u64).await
    }

    pub async fn begin_syscall_enter_stop(&self) {
        self.begin_stop(Cause::SyscallEntry, None, PTRACE_EVENTMSG_SYSCALL_ENTRY.into()).await;
    }

    pub async fn begin_syscall_exit_stop(&self) {
        self.begin_stop(Cause::SyscallExit, None, PTRACE_EVENTMSG_SYSCALL_EXIT.into()).await;
    }

    /// A signal that the tracer passes at a syscall stop is queued as a new one.
    pub fn finish_syscall_stop(&self) {
        if let Some(info) = self.finish_stop() {
            self.requeue_signal(SigInfo::kernel(info.signal()));
        }
    }

    /// `None` when the task has left guest code for some other reason than a syscall.
    pub fn set_traced_syscall(&self, number: Option<u64>) {
        self.tracing.lock().syscall = number.unwrap_or(NO_SYSCALL);
    }
}
