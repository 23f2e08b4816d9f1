//! Where a tracee stops. All of it runs in the tracee's own task.

use super::{Cause, Event, NO_SYSCALL, Options, Phase, ResumeMode, Stop};
use crate::kernel::prelude::*;
use crate::kernel::seccomp::Verdict;
use crate::kernel::signal::Interrupted;
use crate::kernel::task::{TaskState, WorkFlags};
use abi::process::WaitStatus;
use abi::raw::general::TRAP_BRKPT;
use abi::raw::ptrace::{PTRACE_EVENTMSG_SYSCALL_ENTRY, PTRACE_EVENTMSG_SYSCALL_EXIT};
use abi::signal::{SigInfo, Signal, code};

/// In the code of a syscall stop, for a tracer that asks for it.
const SYSCALL_MARK: i32 = 0x80;

impl Task {
    pub fn resume_mode(&self) -> ResumeMode {
        self.with_link(|link| link.resume_mode).unwrap_or_default()
    }

    /// Waits for the tracer, if there is one. Returns the signal that it passes.
    async fn stop(&self, cause: Cause, delivered: Option<SigInfo>, message: u64) -> Option<SigInfo> {
        if let Ok(memory) = self.memory() {
            memory.forbid_patches(self).await;
        }
        self.with_space(|thread, _| thread.flush());
        let own_ids = (self.own_tid(), self.uid_to_user(self.credentials().uid.real));
        let Some((code, tracer)) = self.begin_stop(cause, delivered, message, own_ids) else {
            return delivered;
        };
        self.set_task_state(TaskState::Traced);
        self.process.state.lock().pass_on_signals();
        self.tell_tracer(WaitStatus::Trapped(code));
        while !self.is_stop_over(cause) {
            self.sleep_as(TaskState::Traced).await;
        }
        self.set_task_state(TaskState::Running);
        self.signal_pending.store(true, std::sync::atomic::Ordering::Relaxed);
        let Some(Stop { phase: Phase::Over(Some(signal)), info, .. }) = self.tracing.lock().stop.take()
        else {
            return None;
        };
        let from_tracer =
            SigInfo::from_sender(signal, code::USER, tracer.tid(), tracer.credentials().uid.real);
        Some(info.filter(|info| info.number == signal.number()).unwrap_or(self.info_to_user(from_tracer)))
    }

    fn begin_stop(
        &self,
        cause: Cause,
        delivered: Option<SigInfo>,
        message: u64,
        (tid, uid): (Pid, Uid),
    ) -> Option<(i32, Arc<Task>)> {
        let tracing = &mut *self.tracing.lock();
        let link = tracing.link.as_ref()?;
        let mark = if link.options.contains(Options::MARK_SYSCALLS) { SYSCALL_MARK } else { 0 };
        let (signal, code) = match cause {
            Cause::Signal(signal) => (None, signal.number()),
            Cause::SyscallEntry | Cause::SyscallExit => (Some(Signal::TRAP), Signal::TRAP.number() | mark),
            Cause::Event(event, signal) => (Some(signal), signal.number() | (event as i32) << 8),
        };
        let info = signal.map(|signal| SigInfo::from_sender(signal, code, tid, uid)).or(delivered);
        // Any stop answers an interrupt.
        self.set_work_flags(WorkFlags::INTERRUPTED, false);
        tracing.stop = Some(Stop { cause, info, message, code, phase: Phase::Unreported });
        Some((code, link.tracer.clone()))
    }

    fn is_stop_over(&self, cause: Cause) -> bool {
        let is_cut_short = match cause {
            Cause::Event(Event::Exit, _) => self.process.state.lock().is_killed,
            _ => self.is_exiting(),
        };
        is_cut_short
            || self.tracing.lock().stop.is_none_or(|stop| match stop.phase {
                Phase::Over(_) => true,
                Phase::Listening => self.work_flags().intersects(WorkFlags::TRAPS),
                Phase::Unreported | Phase::Reported => false,
            })
    }

    /// A stop on the way back to the guest. The tracer's registers then say whether a call is to be restarted.
    async fn stop_amid(
        &self,
        cause: Cause,
        info: Option<SigInfo>,
        call: &mut Option<Interrupted>,
    ) -> Option<SigInfo> {
        if let Some(call) = call {
            self.tracing.lock().syscall = call.number;
        }
        let passed = self.stop(cause, info, 0).await;
        *call = self.interrupted_call();
        passed
    }

    fn interrupted_call(&self) -> Option<Interrupted> {
        let (number, result) = (self.traced_syscall(), self.context.lock().return_value());
        let code =
            Errno::from_register(result).err().filter(|code| code.is_restart() && number as i32 >= 0)?;
        Some(Interrupted { number, code })
    }

    /// Lets the tracer see, change or suppress a signal. Returns what is to be acted on now.
    pub async fn offer_signal(&self, info: SigInfo, call: &mut Option<Interrupted>) -> Option<SigInfo> {
        let passed = self.stop_amid(Cause::Signal(info.signal()), Some(info), call).await?;
        if self.signal_mask().contains(passed.signal()) {
            self.requeue_signal(passed);
            return None;
        }
        Some(passed)
    }

    /// For a group stop, or for one of `WorkFlags::TRAPS`.
    pub async fn report_job_state(&self, call: &mut Option<Interrupted>) {
        let signal = {
            // Together, so that a `SIGCONT` that comes after this look gets a stop of its own.
            let state = self.process.state.lock();
            self.set_work_flags(WorkFlags::TRAPS, false);
            state.stop.unwrap_or(Signal::TRAP)
        };
        let is_seized = self.with_link(|link| link.is_seized) == Some(true);
        let cause = if is_seized { Cause::Event(Event::Stop, signal) } else { Cause::Signal(signal) };
        self.stop_amid(cause, None, call).await;
    }

    /// A step that has led into a signal handler ends at its first instruction.
    pub async fn report_handler(&self) {
        if self.resume_mode().steps {
            let info = SigInfo::from_sender(Signal::TRAP, Signal::TRAP.number(), self.own_tid(), 0);
            self.stop(Cause::Signal(Signal::TRAP), Some(info), 0).await;
        }
    }

    /// False if no tracer asks for it. `message` is given the tracer, whose ids it must be in.
    async fn report(&self, event: Event, message: impl FnOnce(&Task) -> u64) -> bool {
        let tracer =
            self.with_link(|link| link.options.asks_for(event).then(|| link.tracer.clone())).flatten();
        let Some(tracer) = tracer else { return false };
        Box::pin(self.stop(Cause::Event(event, Signal::TRAP), None, message(&tracer))).await;
        true
    }

    /// For the events that name a task.
    pub async fn report_task(&self, event: Event, tid: Pid) -> bool {
        self.is_traced() && self.report(event, |tracer| tracer.pid_to_user(tid) as u64).await
    }

    pub async fn report_exec(&self, former_tid: Pid) {
        if self.is_traced()
            && !self.report_task(Event::Exec, former_tid).await
            && self.with_link(|link| link.is_seized) == Some(false)
        {
            self.raise(Signal::TRAP);
        }
    }

    pub async fn report_exit(&self, status: WaitStatus) {
        if !self.process.state.lock().is_killed {
            self.report(Event::Exit, |_| status.encode() as u64).await;
        }
    }

    /// The task has left guest code for some other reason than a syscall.
    pub fn note_trap(&self) {
        self.tracing.lock().syscall = NO_SYSCALL;
    }

    async fn stop_at_syscall(&self, cause: Cause, message: u32) {
        if let Some(info) = self.stop(cause, None, message.into()).await {
            self.requeue_signal(SigInfo::kernel(info.signal()));
        }
    }

    /// Puts a syscall before the tracer and the filters. Returns the number of the call to make, with the
    /// arguments that are now in the registers; or nothing, with the result in `rax`.
    pub async fn admit_syscall(&self) -> Option<u64> {
        let number = self.context.lock().syscall_number();
        self.context.lock().set_return_value(ENOSYS.to_register());
        self.tracing.lock().syscall = number;
        let resume_mode = self.resume_mode();
        if resume_mode.stops_at_syscalls || resume_mode.skips_syscalls {
            self.stop_at_syscall(Cause::SyscallEntry, PTRACE_EVENTMSG_SYSCALL_ENTRY).await;
        }
        if resume_mode.skips_syscalls || self.is_exiting() {
            return None;
        }
        let mut has_asked_tracer = false;
        while self.work_flags().contains(WorkFlags::FILTERED) {
            match self.filter_syscall(self.traced_syscall()) {
                Verdict::Skip(result) => {
                    self.context.lock().set_return_value(result);
                    return None;
                }
                // What the tracer makes of the call is judged again.
                Verdict::Trace(data) if !std::mem::replace(&mut has_asked_tracer, true) => {
                    let was_seen = self.report(Event::Seccomp, |_| data.into()).await;
                    if !was_seen || self.is_exiting() || (self.traced_syscall() as i32) < 0 {
                        return None;
                    }
                }
                Verdict::Trace(_) | Verdict::Allow => break,
            }
        }
        Some(self.traced_syscall()).filter(|number| *number as i32 != -1)
    }

    /// Once the result is in `rax`. `made` is the call, unless it was skipped. Returns it if it is to be restarted.
    pub async fn report_syscall_exit(&self, made: Option<u64>) -> Option<Interrupted> {
        if let Some(number) = made {
            // What that one restores is not a result.
            self.tracing.lock().syscall =
                if number as u32 == abi::sysno::rt_sigreturn { NO_SYSCALL } else { number };
        }
        match self.resume_mode() {
            resume_mode if resume_mode.skips_syscalls || self.is_exiting() => {}
            resume_mode if resume_mode.steps => {
                let address = self.context.lock().instruction_pointer();
                self.force_signal(SigInfo::fault(Signal::TRAP, TRAP_BRKPT as i32, address));
            }
            resume_mode if resume_mode.stops_at_syscalls => {
                self.stop_at_syscall(Cause::SyscallExit, PTRACE_EVENTMSG_SYSCALL_EXIT).await
            }
            _ => {}
        }
        self.interrupted_call()
    }
}
