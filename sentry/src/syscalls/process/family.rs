//! Process, group and session ids.

use crate::prelude::*;

pub fn getpid(task: &Task) -> SysResult<Pid> {
    Ok(task.process.pid)
}

pub fn gettid(task: &Task) -> SysResult<Pid> {
    Ok(task.tid())
}

pub fn getppid(task: &Task) -> SysResult<Pid> {
    Ok(task.process.parent_pid())
}

pub fn getpgrp(task: &Task) -> SysResult<Pid> {
    Ok(task.process.group().id)
}

pub fn getpgid(task: &Task, pid: Pid) -> SysResult<Pid> {
    Ok(task.find_or_self(pid)?.process.group().id)
}

pub fn setpgid(task: &Task, pid: Pid, group: Pid) -> SysResult<()> {
    let pid = if pid == 0 { task.process.pid } else { pid };
    let group = if group == 0 { pid } else { group };
    if group < 0 {
        return Err(EINVAL);
    }
    task.kernel.tasks.lock().set_group(&task.process, pid, group)
}

pub fn getsid(task: &Task, pid: Pid) -> SysResult<Pid> {
    Ok(task.find_or_self(pid)?.process.session().id)
}

pub fn setsid(task: &Task) -> SysResult<Pid> {
    task.kernel.tasks.lock().start_session(&task.process)?;
    Ok(task.process.pid)
}
