//! Sending signals.

use crate::kernel::prelude::*;
use crate::kernel::task::{PidFd, Process};
use abi::file::OpenFlags;
use abi::signal::{SigInfo, Signal, code};

/// The words of a guest's `siginfo_t` that Linux keeps.
const KEPT_FIELDS: usize = 4;
/// `PIDFD_SIGNAL_*`
const TO_THREAD: u32 = 1;
const TO_PROCESS: u32 = 2;
const TO_GROUP: u32 = 4;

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
    if !matches!(flags, 0 | TO_THREAD | TO_PROCESS | TO_GROUP) {
        return err(EINVAL);
    }
    let (pidfd, open_flags) = match PidFd::resolve(task, pidfd) {
        Ok(found) => found,
        Err(_) => {
            let process = crate::pseudofs::proc::process_of(&*task.files().get(pidfd)?)?;
            (PidFd::of(&*process.leader().or_errno(ESRCH)?), OpenFlags::empty())
        }
    };
    if !pidfd.process.pids.is_within(&task.process.pids) {
        return err(EINVAL);
    }
    let is_to_thread = flags == TO_THREAD || flags == 0 && open_flags.contains(PidFd::THREAD);
    let info = match task.read_optional(info)? {
        None => from_task(task, signal, if is_to_thread { code::TKILL } else { code::USER }),
        Some(given) if given.number != signal => err(EINVAL),
        Some(_) => {
            supplied(task, signal, info, if flags == TO_GROUP { 0 } else { task.pid_to_user(pidfd.id()) })
        }
    }?;
    if flags == TO_GROUP {
        let task_set = task.kernel.tasks.lock();
        // The group may outlive its leader, but a later task with that id leads another.
        let is_reused = pidfd.task().is_err() && task_set.task(pidfd.id()).is_ok();
        let members = task_set.group(pidfd.id()).ok().filter(|_| !is_reused).or_errno(ESRCH)?.members();
        return members
            .iter()
            .map(|process| to_process(task, process, info))
            .reduce(Result::or)
            .unwrap_or(err(ESRCH));
    }
    let target = pidfd.task()?;
    if !is_to_thread {
        return to_process(task, &pidfd.process, info);
    }
    task.may_signal(&target, info.map(|info| info.signal()))?;
    info.map_or(Ok(()), |info| target.try_send_signal(info))
}
