//! Where a task is in its run loop.
//!
//! Every wait that another guest can prolong is either in a syscall handler, which can unwind, or is one of these states.
//! So this value and the `Task` say all there is about a task that the freezer has parked.

use super::{Binprm, VforkWait, WorkFlags};
use crate::kernel::prelude::*;
use crate::kernel::seccomp::Notification;
use crate::kernel::signal::Interrupted;

/// The stops are named as in ptrace(2).
pub enum RunState {
    /// About to run guest code.
    Guest,
    /// About to act on pending signals. It holds the syscall that they have cut short, if any.
    Signals(Option<Interrupted>),
    /// Stopped by job control.
    GroupStop(Option<Interrupted>),
    SignalDeliveryStop,
    /// Any other ptrace stop on the way back to the guest.
    TrapStop,
    /// With `skips`, the tracer has asked that the call not be made.
    SyscallEnterStop {
        skips: bool,
    },
    SeccompStop,
    /// A seccomp filter's listener is to answer for the call.
    SeccompNotify(Syscall, Notification),
    /// About to call the handler, perhaps again after it was unwound.
    Syscall(Syscall),
    /// The handler has returned this result, but the syscall is not over.
    SyscallWork(Syscall, SysResult<u64>, SyscallWork),
    /// With `keeps_mask`, the call's temporary signal mask holds until its signal has been delivered.
    SyscallExitStop {
        keeps_mask: bool,
    },
    /// `PTRACE_EVENT_EXIT`
    ExitStop,
    /// About to give up its resources.
    Exit,
}

#[derive(Clone, Copy)]
pub struct Syscall {
    pub number: u64,
    pub arguments: [u64; 6],
    /// The syscall came from a patched site, and not by a trap.
    pub is_patched: bool,
}

/// A wait that comes after a syscall has had effects that cannot be repeated. The handler leaves it to the run loop.
pub enum SyscallWork {
    /// execve(2) waits for the other threads to exit.
    DeThread(Box<Binprm>),
    /// A ptrace stop for the event of clone(2) or execve(2). A vfork then goes on to its wait.
    EventStop(Option<Arc<VforkWait>>),
    Vfork(Arc<VforkWait>),
}

/// The freezer has ended a wait. The task keeps its `RunState`, and waits again after the thaw.
pub struct Unwound;

impl Task {
    /// Has the run loop do `work` once the current handler has returned.
    pub fn set_syscall_work(&self, work: SyscallWork) {
        self.info.lock().syscall_work = Some(work);
        self.set_work_flags(WorkFlags::SYSCALL_WORK, true);
    }

    pub fn take_syscall_work(&self) -> Option<SyscallWork> {
        if !self.work_flags().contains(WorkFlags::SYSCALL_WORK) {
            return None;
        }
        self.set_work_flags(WorkFlags::SYSCALL_WORK, false);
        self.info.lock().syscall_work.take()
    }
}
