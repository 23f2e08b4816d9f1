//! Syscalls that access another process without tracing it, such as process_vm_readv(2).

use crate::base::{Sink, Source, with_scratch};
use crate::caller::UserBuffer;
use crate::kernel::prelude::*;

const MAX_SEGMENTS: usize = 1024;

/// `copy` moves bytes between the local buffer and an address in the target, through the scratch space that it
/// is given, and says how many.
fn transfer(
    task: &Task,
    pid: Pid,
    [(local, local_count), (remote, remote_count)]: [(UserAddr, usize); 2],
    flags: u64,
    copy: fn(&mut UserBuffer, &platform::Thread, u64, &mut [u8]) -> SysResult<usize>,
) -> SysResult<usize> {
    if flags != 0 {
        return err(EINVAL);
    }
    let mut buffer = UserBuffer::vectored(task, local, local_count)?;
    if buffer.free_space() == 0 {
        return Ok(0);
    }
    let count = Some(remote_count).filter(|count| *count <= MAX_SEGMENTS).or_errno(EINVAL)?;
    let segments = task.read_array::<[u64; 2]>(remote.cast(), count)?;
    if segments.iter().any(|[_, length]| *length > i64::MAX as u64) {
        return err(EINVAL);
    }
    let target = task.kernel.tasks.lock().task(task.pid_from_user(pid)?)?;
    // In this order, the thread cannot belong to a later program than the one that is checked.
    let thread = target.thread()?;
    if !task.may_inspect(&target, false) {
        return err(EPERM);
    }
    let mut done = 0;
    for [mut address, mut left] in segments {
        while left > 0 && buffer.free_space() > 0 {
            let wanted = buffer.free_space().min(left as usize);
            match with_scratch(wanted, |scratch| copy(&mut buffer, &thread, address, scratch)) {
                Ok(count @ 1..) => {
                    (done, address, left) = (done + count, address + count as u64, left - count as u64)
                }
                _ => return if done == 0 { err(EFAULT) } else { Ok(done) },
            }
        }
    }
    Ok(done)
}

pub fn process_vm_readv(
    task: &Task,
    pid: Pid,
    local: UserAddr,
    local_count: usize,
    remote: UserAddr,
    remote_count: usize,
    flags: u64,
) -> SysResult<usize> {
    transfer(
        task,
        pid,
        [(local, local_count), (remote, remote_count)],
        flags,
        |buffer, thread, address, scratch| {
            let count = thread.read(address, scratch);
            buffer.put(&scratch[..count])
        },
    )
}

pub fn process_vm_writev(
    task: &Task,
    pid: Pid,
    local: UserAddr,
    local_count: usize,
    remote: UserAddr,
    remote_count: usize,
    flags: u64,
) -> SysResult<usize> {
    transfer(
        task,
        pid,
        [(local, local_count), (remote, remote_count)],
        flags,
        |buffer, thread, address, scratch| {
            let offered = buffer.peek(scratch)?;
            let count = thread.write(address, &scratch[..offered]);
            buffer.advance(count);
            Ok(count)
        },
    )
}

pub fn kcmp(task: &Task, first: Pid, second: Pid, kind: u32, first_fd: Fd, second_fd: Fd) -> SysResult<u32> {
    const FILE: u32 = 0;
    const MEMORY: u32 = 1;
    const FILES: u32 = 2;
    const FS: u32 = 3;
    const SIGNAL_ACTIONS: u32 = 4;
    const IO_CONTEXT: u32 = 5;
    const UNDO_LIST: u32 = 6;
    let find = |pid| task.kernel.tasks.lock().task(task.pid_from_user(pid)?);
    let (first, second) = (find(first)?, find(second)?);
    if !task.may_inspect(&first, false) || !task.may_inspect(&second, false) {
        return err(EPERM);
    }
    let rank = |target: &Task, fd| {
        Ok(match kind {
            FILE => Some(target.files_after_deferred_closes().get_any(fd)?.id),
            MEMORY => target.memory().ok().map(|memory| memory.id),
            FILES => Some(target.files().id),
            FS => Some(target.fs().id),
            SIGNAL_ACTIONS => Some(target.process.state.lock().actions.id),
            // No task has one, like those in Linux that have never needed one.
            IO_CONTEXT => None,
            UNDO_LIST => target.info.lock().semaphore_undo.as_ref().map(|list| list.id),
            _ => return Err(unsupported("this kind of kcmp", EINVAL)),
        })
    };
    Ok(match rank(&first, first_fd)?.cmp(&rank(&second, second_fd)?) {
        std::cmp::Ordering::Equal => 0,
        std::cmp::Ordering::Less => 1,
        std::cmp::Ordering::Greater => 2,
    })
}
