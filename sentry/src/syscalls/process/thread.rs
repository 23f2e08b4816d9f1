//! Syscalls on a thread's own state, and exit(2).

use crate::kernel::prelude::*;
use abi::process::WaitStatus;
use std::sync::atomic::Ordering::Relaxed;

const ROBUST_HEAD_SIZE: usize = 24;

pub fn exit(task: &Task, code: i32) -> SysResult<()> {
    task.exit_thread(WaitStatus::Exited(code as u8));
    Ok(())
}

pub fn exit_group(task: &Task, code: i32) -> SysResult<()> {
    task.exit_process(WaitStatus::Exited(code as u8));
    Ok(())
}

pub fn set_tid_address(task: &Task, address: UserAddr) -> SysResult<Pid> {
    task.set_clear_tid(address);
    Ok(task.own_tid())
}

pub fn set_robust_list(task: &Task, head: UserAddr, size: usize) -> SysResult<()> {
    if size != ROBUST_HEAD_SIZE {
        return err(EINVAL);
    }
    task.set_robust_list(head);
    Ok(())
}

pub fn get_robust_list(
    task: &Task,
    tid: Pid,
    head: UserPtr<UserAddr>,
    size: UserPtr<usize>,
) -> SysResult<()> {
    let target = task.find_or_self(tid)?;
    if !task.may_inspect(&target, false) {
        return err(EPERM);
    }
    task.write(size, &ROBUST_HEAD_SIZE)?;
    task.write(head, &target.robust_list())
}

pub fn arch_prctl(task: &Task, request: u32, address: UserAddr) -> SysResult<u64> {
    crate::arch::arch_prctl(&mut task.context.lock(), request, address.0, |word| {
        task.write(address.cast(), &word)
    })
}

pub fn personality(task: &Task, new: u32) -> SysResult<u64> {
    Ok(if new == u32::MAX {
        task.personality.load(Relaxed)
    } else {
        task.personality.swap(new.into(), Relaxed)
    })
}
