//! Process, group and session ids.

use crate::kernel::prelude::*;

pub fn getpid(task: &Task) -> SysResult<Pid> {
    Ok(task.pid_to_user(task.process.pid))
}

pub fn gettid(task: &Task) -> SysResult<Pid> {
    Ok(task.own_tid())
}

pub fn getppid(task: &Task) -> SysResult<Pid> {
    Ok(task.pid_to_user(task.process.parent_pid()))
}

pub fn getpgrp(task: &Task) -> SysResult<Pid> {
    Ok(task.pid_to_user(task.process.group().id))
}

pub fn getpgid(task: &Task, pid: Pid) -> SysResult<Pid> {
    Ok(task.pid_to_user(task.find_or_self(pid)?.process.group().id))
}

pub fn setpgid(task: &Task, pid: Pid, group: Pid) -> SysResult<()> {
    if group < 0 || group == 0 && pid < 0 {
        return err(EINVAL);
    }
    let pid = if pid == 0 { task.process.pid } else { task.pid_from_user(pid)? };
    // No group has the id 0.
    let group = if group == 0 { pid } else { task.pid_from_user(group).unwrap_or(0) };
    task.kernel.tasks.lock().set_group(&task.process, pid, group)
}

pub fn getsid(task: &Task, pid: Pid) -> SysResult<Pid> {
    Ok(task.pid_to_user(task.find_or_self(pid)?.process.session().id))
}

pub fn setsid(task: &Task) -> SysResult<Pid> {
    task.kernel.tasks.lock().start_session(&task.process)?;
    Ok(task.pid_to_user(task.process.pid))
}
