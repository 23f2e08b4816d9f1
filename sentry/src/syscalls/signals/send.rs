//! Sending signals.

use crate::kernel::prelude::*;
use crate::kernel::task::{PidFd, Process};
use abi::signal::{SigInfo, Signal, code};

/// The words of a guest's `siginfo_t` that Linux keeps.
const KEPT_FIELDS: usize = 4;

/// A signal, or the 0 that only checks for a target.
fn from_task(task: &Task, signal: i32, code: i32) -> SysResult<Option<SigInfo>> {
    Ok(Signal::or_none(signal)?
        .map(|signal| SigInfo::from_sender(signal, code, task.process.pid, task.credentials().uid.real)))
}

/// Only to itself may a task pass a signal off as the kernel's or as kill(2)'s.
fn supplied(task: &Task, signal: i32, info: UserPtr<SigInfo>, target: Pid) -> SysResult<Option<SigInfo>> {
    let mut info = SigInfo { number: signal, ..task.read(info)? };
    if info.has_sender() {
        let (pid, uid) = (task.pid_from_user(info.sender_pid()), task.uid_from_user(info.sender_uid()));
        info = info.with_sender(pid.unwrap_or(0), uid.unwrap_or(Uid::MAX));
    }
    if (info.code >= 0 || info.code == code::TKILL) && target != task.own_tid() {
        return err(EPERM);
    }
    Ok(Signal::or_none(signal)?.map(|signal| SigInfo {
        errno: info.errno,
        ..SigInfo::new(signal, info.code, &info.fields[..KEPT_FIELDS])
    }))
}

fn to_process(task: &Task, process: &Process, info: Option<SigInfo>) -> SysResult<()> {
    let leader = process.leader().filter(|_| !process.state.lock().is_reaped).or_errno(ESRCH)?;
    task.may_signal(&leader, info.map(|info| info.signal()))?;
    info.map_or(Ok(()), |info| process.send_signal(info))
}

fn to_thread(task: &Task, pid: Option<Pid>, tid: Pid, info: SysResult<Option<SigInfo>>) -> SysResult<()> {
    if tid <= 0 || pid.is_some_and(|pid| pid <= 0) {
        return err(EINVAL);
    }
    let target = task.find_or_self(tid)?;
    if pid.is_some_and(|pid| pid != task.pid_to_user(target.process.pid)) {
        return err(ESRCH);
    }
    task.may_signal(&target, info?.map(|info| info.signal()))?;
    info?.map_or(Ok(()), |info| target.try_send_signal(info))
}

pub fn kill(task: &Task, pid: Pid, signal: i32) -> SysResult<()> {
    // Held throughout, so that no process can fork its way past the signal.
    let task_set = task.kernel.tasks.lock();
    let targets = match pid {
        Pid::MIN => return err(ESRCH),
        -0x7fff_ffff..-1 => task_set.group(task.pid_from_user(-pid)?)?.members(),
        -1 => task_set
            .processes()
            .filter(|process| task.pid_to_user(process.pid) > 1 && process.pid != task.process.pid)
            .cloned()
            .collect(),
        0 => task.process.group().members(),
        _ => vec![task_set.task(task.pid_from_user(pid)?)?.process.clone()],
    };
    let info = from_task(task, signal, code::USER)?;
    let results = targets.iter().map(|process| to_process(task, process, info));
    results
        .map(|result| if pid == -1 && result == Err(EPERM) { Ok(()) } else { result })
        .reduce(Result::or)
        .unwrap_or(err(ESRCH))
}

pub fn tkill(task: &Task, tid: Pid, signal: i32) -> SysResult<()> {
    to_thread(task, None, tid, from_task(task, signal, code::TKILL))
}

pub fn tgkill(task: &Task, pid: Pid, tid: Pid, signal: i32) -> SysResult<()> {
    to_thread(task, Some(pid), tid, from_task(task, signal, code::TKILL))
}

pub fn rt_sigqueueinfo(task: &Task, pid: Pid, signal: i32, info: UserPtr<SigInfo>) -> SysResult<()> {
    let info = supplied(task, signal, info, pid)?;
    let target = task.kernel.tasks.lock().task(task.pid_from_user(pid)?)?;
    to_process(task, &target.process, info)
}

pub fn rt_tgsigqueueinfo(
    task: &Task,
    pid: Pid,
    tid: Pid,
    signal: i32,
    info: UserPtr<SigInfo>,
) -> SysResult<()> {
    to_thread(task, Some(pid), tid, supplied(task, signal, info, tid))
}

pub fn pidfd_send_signal(
    task: &Task,
    pidfd: Fd,
    signal: i32,
    info: UserPtr<SigInfo>,
    flags: u32,
) -> SysResult<()> {
    if flags != 0 {
        return err(EINVAL);
    }
    let process = match PidFd::resolve(task, pidfd) {
        Ok((process, _)) => process,
        Err(_) => crate::pseudofs::proc::process_of(&*task.files().get(pidfd)?)?,
    };
    if !process.pids.is_within(&task.process.pids) {
        return err(EINVAL);
    }
    let info = match task.read_optional(info)? {
        None => from_task(task, signal, code::USER),
        Some(given) if given.number != signal => err(EINVAL),
        Some(_) => supplied(task, signal, info, task.pid_to_user(process.pid)),
    };
    to_process(task, &process, info?)
}
