//! The record of a task as a tracee.

use super::{Cause, Event, Options, Phase, PtraceLink, ResumeMode, Stop, Tracing};
use crate::arch::user_regs::DebugRegisters;
use crate::checkpoint::*;
use crate::kernel::prelude::*;
use crate::kernel::signal::restore_signal;
use crate::kernel::task::{StatusRecord, WorkFlags};
use abi::signal::SigInfo;

#[derive(Serialize, Deserialize)]
pub struct TracingRecord {
    link: Option<LinkRecord>,
    stop: Option<StopRecord>,
    orig_rax: u64,
    debug_registers: [u64; 4],
    /// `PTRACE_INTERRUPT` has yet to take effect.
    is_interrupted: bool,
    /// The tracer has yet to be told of a `SIGCONT`.
    is_continued: bool,
}

#[derive(Serialize, Deserialize)]
struct LinkRecord {
    tracer: Ref,
    credentials: Ref,
    is_seized: bool,
    options: u32,
    steps: bool,
    stops_at_syscalls: bool,
    skips_syscalls: bool,
    exit: Option<StatusRecord>,
}

#[derive(Serialize, Deserialize)]
struct StopRecord {
    cause: CauseRecord,
    siginfo: Option<Wire<SigInfo>>,
    event_message: u64,
    code: i32,
    tracer: (Pid, Uid),
    phase: PhaseRecord,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum CauseRecord {
    Signal(i32),
    SyscallEntry,
    SyscallExit,
    /// A `PTRACE_EVENT_*` number, and a signal.
    Event(u8, i32),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum PhaseRecord {
    Unreported,
    Reported,
    Listening,
    Resumed(Option<i32>),
}

impl From<Stop> for StopRecord {
    fn from(Stop { cause, info, message, code, tracer, phase }: Stop) -> Self {
        let cause = match cause {
            Cause::Signal(signal) => CauseRecord::Signal(signal.number()),
            Cause::SyscallEntry => CauseRecord::SyscallEntry,
            Cause::SyscallExit => CauseRecord::SyscallExit,
            Cause::Event(event, signal) => CauseRecord::Event(event as u8, signal.number()),
        };
        let phase = match phase {
            Phase::Unreported => PhaseRecord::Unreported,
            Phase::Reported => PhaseRecord::Reported,
            Phase::Listening => PhaseRecord::Listening,
            Phase::Over(signal) => PhaseRecord::Resumed(signal.map(|signal| signal.number())),
        };
        Self { cause, siginfo: info.map(Wire), event_message: message, code, tracer, phase }
    }
}

impl StopRecord {
    fn restore(self) -> Result<Stop> {
        use Event::*;
        let cause = match self.cause {
            CauseRecord::Signal(signal) => Cause::Signal(restore_signal(signal)?),
            CauseRecord::SyscallEntry => Cause::SyscallEntry,
            CauseRecord::SyscallExit => Cause::SyscallExit,
            CauseRecord::Event(number, signal) => {
                let event = [Fork, Vfork, Clone, Exec, VforkDone, Exit, Seccomp, Stop]
                    .into_iter()
                    .find(|it| *it as u8 == number);
                Cause::Event(
                    event.ok_or_else(|| damaged("a ptrace event is not valid"))?,
                    restore_signal(signal)?,
                )
            }
        };
        let phase = match self.phase {
            PhaseRecord::Unreported => Phase::Unreported,
            PhaseRecord::Reported => Phase::Reported,
            PhaseRecord::Listening => Phase::Listening,
            PhaseRecord::Resumed(signal) => Phase::Over(signal.map(restore_signal).transpose()?),
        };
        let (info, message) = (self.siginfo.map(|info| info.0), self.event_message);
        Ok(super::Stop { cause, info, message, code: self.code, tracer: self.tracer, phase })
    }
}

impl Task {
    /// `None` for a task that has nothing to do with a tracer.
    pub(in crate::kernel) fn save_tracing(&self, saver: &mut Saver) -> Option<TracingRecord> {
        let Tracing { link, stop, syscall, debug_registers } = &*self.tracing.lock();
        let save_link = |link: &PtraceLink| LinkRecord {
            tracer: saver.object(&link.tracer),
            credentials: saver.object(&link.credentials),
            is_seized: link.is_seized,
            options: link.options.bits(),
            steps: link.resume_mode.steps,
            stops_at_syscalls: link.resume_mode.stops_at_syscalls,
            skips_syscalls: link.resume_mode.skips_syscalls,
            exit: link.exit.map(Into::into),
        };
        // A filtered task keeps the number of its syscall here too.
        let has_state = link.is_some() || stop.is_some() || *syscall != 0;
        has_state.then(|| TracingRecord {
            link: link.as_ref().map(save_link),
            stop: stop.map(Into::into),
            orig_rax: *syscall,
            debug_registers: debug_registers.0,
            is_interrupted: self.work_flags().contains(WorkFlags::INTERRUPTED),
            is_continued: self.work_flags().contains(WorkFlags::CONTINUED),
        })
    }

    pub(in crate::kernel) fn restore_tracing(
        self: &Arc<Self>,
        record: TracingRecord,
        loader: &mut Loader,
    ) -> Result<()> {
        let restore_link = |link: LinkRecord| -> Result<_> {
            let LinkRecord { is_seized, steps, stops_at_syscalls, skips_syscalls, .. } = link;
            Ok(PtraceLink {
                tracer: loader.object(link.tracer)?,
                credentials: loader.object(link.credentials)?,
                is_seized,
                options: Options::from_bits_truncate(link.options),
                resume_mode: ResumeMode { steps, stops_at_syscalls, skips_syscalls },
                exit: link.exit.map(StatusRecord::restore).transpose()?,
            })
        };
        let (link, stop) =
            (record.link.map(restore_link).transpose()?, record.stop.map(StopRecord::restore).transpose()?);
        link.iter().for_each(|link| link.tracer.process.relations.lock().tracees.push(self.clone()));
        self.set_work_flags(WorkFlags::TRACED, link.is_some());
        self.set_work_flags(WorkFlags::INTERRUPTED, record.is_interrupted);
        self.set_work_flags(WorkFlags::CONTINUED, record.is_continued);
        let debug_registers = DebugRegisters(record.debug_registers);
        *self.tracing.lock() = Tracing { link, stop, syscall: record.orig_rax, debug_registers };
        Ok(())
    }
}
