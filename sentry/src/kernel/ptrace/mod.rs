//! ptrace(2) among guests. It has nothing to do with the platform's back end of that name.
//!
//! A tracee stops by waiting in its own task, at the places in `stops`. Meanwhile its tracer reads and changes
//! its saved registers, and leaves it task work for whatever needs its stub.
//!
//! Who traces whom changes with the task set locked. `Task::tracing` comes after `Process::state`, and is a leaf.

mod checkpoint;
mod link;
mod registers;
mod stops;

pub use checkpoint::TracingRecord;
pub use link::poll_tracees;

use crate::auth::Credentials;
use crate::kernel::prelude::*;
use crate::kernel::task::WorkFlags;
use abi::raw::ptrace::*;
use abi::signal::{SigInfo, Signal};

/// `Tracing::syscall` of a task that did not stop in a syscall.
const NO_SYSCALL: u64 = u64::MAX;

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    pub struct Options: u32 {
        const MARK_SYSCALLS = PTRACE_O_TRACESYSGOOD;
        const EVENTS = 0xfe;
        const KILL_ON_EXIT = PTRACE_O_EXITKILL;
    }
}

/// The `PTRACE_EVENT_*` numbers. Each but `Stop` is enabled by the option bit `1 << number`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Fork = 1,
    Vfork,
    Clone,
    Exec,
    VforkDone,
    Exit,
    Seccomp,
    Stop = 128,
}

/// How far a tracee is to run.
#[derive(Clone, Copy, Default)]
pub struct ResumeMode {
    pub steps: bool,
    pub stops_at_syscalls: bool,
    /// The tracee stops as it enters a syscall, which is then not made.
    pub skips_syscalls: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// A signal is about to be delivered, or a stop signal has taken effect.
    Signal(Signal),
    SyscallEntry,
    SyscallExit,
    Event(Event, Signal),
}

/// A task's state as a tracee.
#[derive(Default)]
pub struct Tracing {
    link: Option<PtraceLink>,
    /// Outlasts the attachment, so that a tracer can pass a signal as it detaches.
    stop: Option<Stop>,
    /// The number of the syscall that the task has stopped in.
    syscall: u64,
    debug_registers: crate::arch::user_regs::DebugRegisters,
}

#[derive(Clone)]
struct PtraceLink {
    tracer: Arc<Task>,
    /// The credentials of the task that asked for tracing, at that time (Linux's `ptracer_cred`).
    credentials: Arc<Credentials>,
    is_seized: bool,
    options: Options,
    resume_mode: ResumeMode,
    /// How the task ended, until the tracer has collected that.
    exit: Option<abi::process::WaitStatus>,
}

#[derive(Clone, Copy)]
pub struct Stop {
    pub cause: Cause,
    /// `None` in a group stop, unless the task was seized.
    pub info: Option<SigInfo>,
    /// What `PTRACE_GETEVENTMSG` gives.
    pub message: u64,
    /// What wait(2) gives, less its low byte.
    code: i32,
    /// The tracer's thread id and real user id, which become the sender of a signal that it passes.
    tracer: (Pid, Uid),
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Unreported,
    Reported,
    /// After `PTRACE_LISTEN`: the task stays stopped, but does not count as stopped for the tracer.
    Listening,
    /// With the signal that the task is to take.
    Over(Option<Signal>),
}

impl Options {
    pub fn new(bits: u64) -> SysResult<Self> {
        bits.try_into().ok().and_then(Self::from_bits).or_errno(EINVAL)
    }

    fn asks_for(self, event: Event) -> bool {
        1u32.checked_shl(event as u32).is_none_or(|bit| self.bits() & bit != 0)
    }
}

impl Task {
    pub fn is_traced(&self) -> bool {
        self.work_flags().contains(WorkFlags::TRACED)
    }

    pub fn tracer(&self) -> Option<Arc<Task>> {
        self.with_link(|link| link.tracer.clone())
    }

    fn with_link<T>(&self, work: impl FnOnce(&mut PtraceLink) -> T) -> Option<T> {
        self.tracing.lock().link.as_mut().map(work)
    }

    /// Whether its tracer, if it has one, could have attached to a privileged task in `namespace`.
    pub fn is_tracer_privileged(&self, namespace: &crate::auth::UserNamespace) -> bool {
        self.with_link(|link| link.credentials.has_in(namespace, Caps::SYS_PTRACE)).unwrap_or(true)
    }

    /// For a tracee of `tracer`. `ESRCH` for any other task.
    pub fn check_tracer(&self, tracer: &Task) -> SysResult<()> {
        self.with_link(|link| std::ptr::eq(&*link.tracer, tracer))
            .filter(|is_it| *is_it)
            .map(drop)
            .or_errno(ESRCH)
    }

    /// `ESRCH` unless the task is stopped for its tracer.
    pub fn current_stop(&self) -> SysResult<Stop> {
        self.tracing
            .lock()
            .stop
            .filter(|stop| matches!(stop.phase, Phase::Unreported | Phase::Reported))
            .or_errno(ESRCH)
    }

    pub fn set_stop_info(&self, info: SigInfo) -> SysResult<()> {
        *self.tracing.lock().stop.as_mut().and_then(|stop| stop.info.as_mut()).or_errno(EINVAL)? = info;
        Ok(())
    }

    pub fn set_trace_options(&self, options: Options) {
        self.with_link(|link| link.options = options);
    }

    /// The number of the syscall that the task has stopped in, which a tracer may have changed.
    pub fn traced_syscall(&self) -> u64 {
        self.tracing.lock().syscall
    }

    pub fn resume(&self, resume_mode: ResumeMode, signal: Option<Signal>) {
        self.with_link(|link| link.resume_mode = resume_mode);
        self.end_stop(signal);
    }

    fn end_stop(&self, signal: Option<Signal>) {
        if let Some(stop) =
            self.tracing.lock().stop.as_mut().filter(|stop| !matches!(stop.phase, Phase::Over(_)))
        {
            stop.phase = Phase::Over(signal);
        }
        self.notify.wake();
    }

    /// Has a seized task stop soon, for one of the reasons in `WorkFlags::TRAPS`. False for any other task.
    /// `Process::state` must be locked.
    pub fn request_trap(&self, reason: WorkFlags) -> bool {
        let tracing = self.tracing.lock();
        if !tracing.link.as_ref().is_some_and(|link| link.is_seized) {
            return false;
        }
        self.set_work_flags(reason, true);
        drop(tracing);
        self.alert();
        true
    }

    /// `PTRACE_LISTEN`
    pub fn listen(&self) -> SysResult<()> {
        let tracing = &mut *self.tracing.lock();
        let stop = tracing.stop.as_mut().filter(|stop| matches!(stop.cause, Cause::Event(Event::Stop, _)));
        stop.or_errno(EIO)?.phase = Phase::Listening;
        self.notify.wake();
        Ok(())
    }
}
