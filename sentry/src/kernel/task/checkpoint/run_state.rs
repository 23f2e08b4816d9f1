//! The record of where a task is in its run loop.

use crate::checkpoint::*;
use crate::kernel::prelude::*;
use crate::kernel::seccomp::NotificationRecord;
use crate::kernel::signal::Interrupted;
use crate::kernel::task::{RunState, Syscall, SyscallWork, VforkWait};
use std::sync::atomic::Ordering::Relaxed;

/// The variants are those of `RunState`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunStateRecord {
    Guest,
    Signals(Option<InterruptedRecord>),
    GroupStop(Option<InterruptedRecord>),
    SignalDeliveryStop,
    TrapStop,
    SyscallEnterStop {
        skips: bool,
    },
    SeccompStop,
    SeccompNotify {
        call: SyscallRecord,
        notification: NotificationRecord,
    },
    Syscall(SyscallRecord),
    /// The stop for the event of a call that has been made, with its `rax`.
    EventStop {
        call: SyscallRecord,
        result: u64,
        vfork: Option<VforkRecord>,
    },
    Vfork {
        call: SyscallRecord,
        result: u64,
        vfork: VforkRecord,
    },
    SyscallExitStop {
        keeps_mask: bool,
    },
    ExitStop,
    Exit,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct InterruptedRecord {
    number: u64,
    /// The call's `rax`, which is a restart code.
    result: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SyscallRecord {
    number: u64,
    arguments: [u64; 6],
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct VforkRecord {
    child: Pid,
    is_over: bool,
}

impl RunStateRecord {
    pub fn new(state: &RunState) -> Self {
        let interrupted = |it: &Option<Interrupted>| {
            it.map(|it| InterruptedRecord { number: it.number, result: it.code.to_register() })
        };
        let syscall = |&Syscall { number, arguments, .. }| SyscallRecord { number, arguments };
        let vfork =
            |wait: &Arc<VforkWait>| VforkRecord { child: wait.child, is_over: wait.is_over.load(Relaxed) };
        match state {
            RunState::Guest => Self::Guest,
            RunState::Signals(call) => Self::Signals(interrupted(call)),
            RunState::GroupStop(call) => Self::GroupStop(interrupted(call)),
            RunState::SignalDeliveryStop => Self::SignalDeliveryStop,
            RunState::TrapStop => Self::TrapStop,
            &RunState::SyscallEnterStop { skips } => Self::SyscallEnterStop { skips },
            RunState::SeccompStop => Self::SeccompStop,
            RunState::SeccompNotify(call, notification) => Self::SeccompNotify {
                call: syscall(call),
                notification: NotificationRecord::new(notification),
            },
            RunState::Syscall(call) => Self::Syscall(syscall(call)),
            RunState::SyscallWork(call, result, work) => {
                let (call, result) = (syscall(call), result.unwrap_or_else(Errno::to_register));
                match work {
                    // So far the exec has only ended the other threads, so it can be made again.
                    SyscallWork::DeThread(_) => Self::Syscall(call),
                    SyscallWork::EventStop(wait) => {
                        Self::EventStop { call, result, vfork: wait.as_ref().map(vfork) }
                    }
                    SyscallWork::Vfork(wait) => Self::Vfork { call, result, vfork: vfork(wait) },
                }
            }
            &RunState::SyscallExitStop { keeps_mask } => Self::SyscallExitStop { keeps_mask },
            RunState::ExitStop => Self::ExitStop,
            RunState::Exit => Self::Exit,
        }
    }

    /// Every task must be in the task set by now.
    pub fn restore(self, task: &Arc<Task>) -> Result<RunState> {
        let interrupted = |call: Option<InterruptedRecord>| {
            let restore = |InterruptedRecord { number, result }| {
                let code = Errno::from_register(result).err().filter(|code| code.is_restart());
                code.map(|code| Interrupted { number, code })
                    .ok_or_else(|| damaged("a restart code is not valid"))
            };
            call.map(restore).transpose()
        };
        let syscall = |SyscallRecord { number, arguments }| Syscall { number, arguments, is_patched: false };
        let vfork = |VforkRecord { child, is_over }| -> Result<_> {
            let wait = Arc::new(VforkWait { child, is_over: is_over.into(), parent: task.notify.clone() });
            if !is_over {
                let child =
                    task.kernel.tasks.lock().task(child).map_err(|_| damaged("a vfork has no child"))?;
                child.info.lock().mm_release.vfork_parent = Some(wait.clone());
            }
            Ok(wait)
        };
        let with_work =
            |call, result, work| RunState::SyscallWork(syscall(call), Errno::from_register(result), work);
        Ok(match self {
            Self::Guest => RunState::Guest,
            Self::Signals(call) => RunState::Signals(interrupted(call)?),
            Self::GroupStop(call) => RunState::GroupStop(interrupted(call)?),
            Self::SignalDeliveryStop => RunState::SignalDeliveryStop,
            Self::TrapStop => RunState::TrapStop,
            Self::SyscallEnterStop { skips } => RunState::SyscallEnterStop { skips },
            Self::SeccompStop => RunState::SeccompStop,
            Self::SeccompNotify { call, notification } => {
                RunState::SeccompNotify(syscall(call), notification.restore(task)?)
            }
            Self::Syscall(call) => RunState::Syscall(syscall(call)),
            Self::EventStop { call, result, vfork: wait } => {
                with_work(call, result, SyscallWork::EventStop(wait.map(vfork).transpose()?))
            }
            Self::Vfork { call, result, vfork: wait } => {
                with_work(call, result, SyscallWork::Vfork(vfork(wait)?))
            }
            Self::SyscallExitStop { keeps_mask } => RunState::SyscallExitStop { keeps_mask },
            Self::ExitStop => RunState::ExitStop,
            Self::Exit => RunState::Exit,
        })
    }
}
