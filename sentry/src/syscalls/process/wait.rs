//! Waiting for children, and pidfds.

use crate::kernel::prelude::*;
use crate::kernel::task::{PidFd, Report, Selector, reap_child};
use abi::file::OpenFlags;
use abi::process::WaitFlags;
use abi::raw::general::{P_ALL, P_PGID, P_PID, P_PIDFD};
use abi::resource::Rusage;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

/// The part of a `siginfo_t` that waitid(2) fills: up to `si_status`.
const INFO_SIZE: usize = 28;

async fn wait(
    task: &Task,
    selector: Selector,
    flags: WaitFlags,
    usage: UserPtr<Rusage>,
) -> SysResult<Option<Report>> {
    if usage.is_null() {
        return reap_child(task, selector, flags).await;
    }
    task.process.awaits_usage.store(true, Relaxed);
    let outcome = reap_child(task, selector, flags).await;
    task.process.awaits_usage.store(false, Relaxed);
    outcome
}

pub async fn wait4(
    task: &Task,
    pid: Pid,
    status: UserPtr<i32>,
    flags: WaitFlags,
    usage: UserPtr<Rusage>,
) -> SysResult<Pid> {
    if !(WaitFlags::all() - WaitFlags::EXITED - WaitFlags::NOWAIT).contains(flags) {
        return err(EINVAL);
    }
    let selector = match pid {
        Pid::MIN => return err(ESRCH),
        -0x7fff_ffff..-1 => Selector::Group(task.pid_from_user(-pid).or_errno(ECHILD)?),
        -1 => Selector::Any,
        0 => Selector::Group(task.process.group().id),
        _ => Selector::Process(task.pid_from_user(pid).or_errno(ECHILD)?),
    };
    let Some(report) = wait(task, selector, flags | WaitFlags::EXITED, usage).await? else { return Ok(0) };
    task.write_optional(status, &report.status.encode())?;
    task.write_optional(usage, &report.usage.into())?;
    Ok(report.info.sender_pid())
}

pub async fn waitid(
    task: &Task,
    kind: u32,
    id: i32,
    info: UserAddr,
    flags: WaitFlags,
    usage: UserPtr<Rusage>,
) -> SysResult<()> {
    if !WaitFlags::all().contains(flags)
        || !flags.intersects(WaitFlags::EXITED | WaitFlags::STOPPED | WaitFlags::CONTINUED)
    {
        return err(EINVAL);
    }
    let (selector, non_blocking) = match (kind, id) {
        (P_ALL, _) => (Selector::Any, false),
        (P_PID, 1..) => (Selector::Process(task.pid_from_user(id).or_errno(ECHILD)?), false),
        (P_PGID, 0) => (Selector::Group(task.process.group().id), false),
        (P_PGID, 1..) => (Selector::Group(task.pid_from_user(id).or_errno(ECHILD)?), false),
        (P_PIDFD, 0..) => PidFd::resolve(task, Fd(id))
            .map(|(pidfd, flags)| (Selector::Process(pidfd.id()), flags.contains(OpenFlags::NONBLOCK)))?,
        _ => return err(EINVAL),
    };
    let mut filled = [0; INFO_SIZE];
    match wait(task, selector, if non_blocking { flags | WaitFlags::NOHANG } else { flags }, usage).await? {
        None if !flags.contains(WaitFlags::NOHANG) => return err(EAGAIN),
        None => {}
        Some(report) => {
            task.write_optional(usage, &report.usage.into())?;
            filled.copy_from_slice(&report.info.as_bytes()[..INFO_SIZE]);
        }
    }
    task.write_optional(info.cast(), &filled)
}

pub fn pidfd_open(task: &Task, pid: Pid, flags: OpenFlags) -> SysResult<Fd> {
    if pid <= 0 || !(OpenFlags::NONBLOCK | PidFd::THREAD).contains(flags) {
        return err(EINVAL);
    }
    let target = task.find_or_self(pid)?;
    if target.is_leader() || flags.contains(PidFd::THREAD) {
        PidFd::of(&target).open(task, flags)
    } else {
        err(EINVAL)
    }
}

pub fn pidfd_getfd(task: &Task, pidfd: Fd, theirs: Fd, flags: u32) -> SysResult<Fd> {
    if flags != 0 {
        return err(EINVAL);
    }
    let target = PidFd::resolve(task, pidfd)?.0.task()?;
    let target = if target.is_leader() {
        target.process.threads().into_iter().next().or_errno(ESRCH)?
    } else {
        target
    };
    if !task.may_inspect(&target, false) {
        return err(EPERM);
    }
    task.files().insert(task, target.files_after_deferred_closes().get_any(theirs)?, true)
}
