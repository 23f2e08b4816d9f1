//! Notifying a parent of its children's state changes, and the wait calls that collect them.

use super::{Process, Usage};
use crate::base::WaitError;
use crate::kernel::prelude::*;
use abi::process::{WaitFlags, WaitStatus};
use abi::signal::{ActionFlags, SigAction, SigInfo, Signal};
use abi::time::to_ticks;

/// With the kernel's ids.
#[derive(Clone, Copy)]
pub enum Selector {
    Any,
    Process(Pid),
    Group(Pid),
}

pub struct Report {
    pub info: SigInfo,
    pub status: WaitStatus,
    pub usage: Usage,
}

impl Process {
    pub fn describe(&self, signal: Signal, status: WaitStatus) -> SigInfo {
        let uid = self.leader().map_or(0, |leader| leader.credentials().uid.real);
        let ((code, value), cpu) = (status.code_and_status(), self.usage().cpu);
        SigInfo::child(signal, code, self.pid, uid, value, [to_ticks(cpu.user), to_ticks(cpu.system)])
    }

    /// Returns whether the parent will want to reap this process.
    pub fn notify_parent(&self, status: WaitStatus) -> bool {
        let Some(parent) = self.parent() else {
            if matches!(status, WaitStatus::Stopped(_)) {
                self.child_events.notify_all();
            }
            return false;
        };
        let action = parent.state.lock().actions.get(Signal::CHLD);
        let ignored = action.handler == SigAction::IGNORE;
        let (signal, reaps) = match (status, self.relations.lock().exit_signal) {
            (WaitStatus::Stopped(_) | WaitStatus::Continued, _) => {
                ((!ignored && !action.has(ActionFlags::NOCLDSTOP)).then_some(Signal::CHLD), true)
            }
            (_, Some(Signal::CHLD)) => {
                ((!ignored).then_some(Signal::CHLD), !ignored && !action.has(ActionFlags::NOCLDWAIT))
            }
            (_, other) => (other, true),
        };
        if let Some(signal) = signal {
            let _ = parent.send_signal(self.describe(signal, status));
        }
        parent.child_events.notify_all();
        reaps
    }

    /// What this child has to report, of the kinds that are asked for.
    fn take_report(&self, flags: WaitFlags) -> Option<WaitStatus> {
        let mut state = self.state.lock();
        if state.is_zombie {
            return state.exit.filter(|_| state.is_announced && flags.contains(WaitFlags::EXITED));
        }
        let wanted = |status: &WaitStatus| {
            flags.contains(if *status == WaitStatus::Continued {
                WaitFlags::CONTINUED
            } else {
                WaitFlags::STOPPED
            })
        };
        let status = state.report.filter(wanted)?;
        if !flags.contains(WaitFlags::NOWAIT) {
            state.report = None;
        }
        Some(status)
    }
}

/// `Ok(None)` if there are children to wait for, but none has anything to report.
fn poll_children(task: &Task, selector: Selector, flags: WaitFlags) -> SysResult<Option<Report>> {
    let mut task_set = task.kernel.tasks.lock();
    let children: Vec<_> = match (selector, &task.process.relations.lock().children) {
        (Selector::Process(pid), children) => children.get(&pid).into_iter().cloned().collect(),
        (_, children) => children.values().cloned().collect(),
    };
    let mut outcome = crate::kernel::ptrace::poll_tracees(&mut task_set, task, selector, flags);
    if let Ok(Some(_)) = outcome {
        return outcome;
    }
    let has_tracees = outcome.is_ok();
    for child in children {
        let (group, exit_signal) = {
            let relations = child.relations.lock();
            (relations.group.id, relations.exit_signal)
        };
        let right_kind = flags.contains(WaitFlags::ALL)
            || flags.contains(WaitFlags::CLONE) == (exit_signal != Some(Signal::CHLD));
        if !right_kind || matches!(selector, Selector::Group(id) if id != group) {
            continue;
        }
        // A child that we trace has told us of its stops already.
        let is_tracee = has_tracees
            && child
                .leader()
                .and_then(|it| it.tracer())
                .is_some_and(|it| Arc::ptr_eq(&it.process, &task.process));
        let Some(status) = child.take_report(if is_tracee { flags - WaitFlags::STOPPED } else { flags })
        else {
            outcome = if child.state.lock().is_announced { outcome } else { Ok(None) };
            continue;
        };
        let report = Report {
            info: task.info_to_user(child.describe(Signal::CHLD, status)),
            status,
            usage: child.usage() + child.children_usage(),
        };
        if matches!(status, WaitStatus::Exited(_) | WaitStatus::Killed(_) | WaitStatus::Dumped(_))
            && !flags.contains(WaitFlags::NOWAIT)
        {
            task_set.reap(&task.process, &child, report.usage);
        }
        return Ok(Some(report));
    }
    outcome
}

/// The common part of wait4(2) and waitid(2). `None` only with `NOHANG`.
pub async fn reap_child(task: &Task, selector: Selector, flags: WaitFlags) -> SysResult<Option<Report>> {
    let attempt = || match poll_children(task, selector, flags) {
        Ok(None) if !flags.contains(WaitFlags::NOHANG) => None,
        result => Some(result),
    };
    match task.wait_on(&task.process.child_events, None, attempt).await {
        Ok(result) => result,
        Err(WaitError::Interrupted | WaitError::TimedOut) => err(ERESTARTSYS),
    }
}
