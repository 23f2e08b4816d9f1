//! System V message queues, semaphores and shared memory.

use crate::ipc::messages::Message;
use crate::ipc::{StatTarget, segments, semaphores};
use crate::kernel::prelude::*;
use crate::syscalls::memory::check_host_keeps_pages;
use crate::vfs::Access;
use abi::ipc::{MSG_COPY, MSG_EXCEPT, NOWAIT, Operation, command::*};
use abi::memory::PAGE_SIZE;
use abi::time::Timespec;

/// For `IPC_STAT` and these two commands of one kind of object.
fn stat_target(id: i32, command: i32, [by_index, by_any_index]: [i32; 2]) -> SysResult<StatTarget> {
    match command {
        STAT => Ok(StatTarget::Id(id)),
        _ if command == by_index => Ok(StatTarget::Index(id)),
        _ if command == by_any_index => Ok(StatTarget::AnyIndex(id)),
        _ => err(EINVAL),
    }
}

fn to_ints<const N: usize>(numbers: [u64; N]) -> [i32; N] {
    numbers.map(|number| number.try_into().unwrap_or(i32::MAX))
}

pub fn msgget(task: &Task, key: i32, flags: u32) -> SysResult<i32> {
    task.ipc().get_queue(task, key, flags)
}

pub async fn msgsnd(task: &Task, id: i32, message: UserAddr, size: u64, flags: u32) -> SysResult<()> {
    task.ipc().send(task, id, Message::read(task, message, size)?, flags).await
}

pub async fn msgrcv(
    task: &Task,
    id: i32,
    out: UserAddr,
    room: i64,
    kind: i64,
    flags: u32,
) -> SysResult<usize> {
    if room < 0 || flags & MSG_COPY != 0 && flags & (MSG_EXCEPT | NOWAIT) != NOWAIT {
        return err(EINVAL);
    }
    let message = task.ipc().receive(task, id, room as u64, kind, flags).await?;
    task.write_bytes(out, &message).map(|()| message.len() - size_of::<i64>())
}

pub fn msgctl(task: &Task, id: i32, command: i32, buffer: UserAddr) -> SysResult<i32> {
    let ipc = task.ipc();
    match command {
        _ if id < 0 => err(EINVAL),
        RMID => ipc.remove_queue(task, id).map(|()| 0),
        SET => ipc.change_queue(task, id, &task.read(buffer.cast())?).map(|()| 0),
        INFO | MSG_INFO => {
            let (limits, table) = (ipc.limits(), ipc.messages.lock());
            // Linux fills the fields that it has no use for with these.
            let [mut pool, mut map, mut total, segment_size, segments] =
                [512_000, 16_384, 16_384, 16, 0xffff];
            if command == MSG_INFO {
                let queues = || table.entries().map(|entry| entry.status(task));
                (pool, map) = (queues().len() as u64, queues().map(|queue| queue.messages).sum());
                total = queues().map(|queue| queue.bytes).sum();
            }
            let info =
                [pool, map, limits.msgmax, limits.msgmnb, limits.msgmni, segment_size, total, segments];
            task.write(buffer.cast(), &to_ints(info)).map(|()| table.highest_index())
        }
        _ => {
            let stat_target = stat_target(id, command, [MSG_STAT, MSG_STAT_ANY])?;
            let found =
                ipc.messages.lock().inspect(task, stat_target).map(|(it, result)| (it.status(task), result));
            found.and_then(|(status, result)| task.write(buffer.cast(), &status).map(|()| result))
        }
    }
}

pub fn semget(task: &Task, key: i32, count: i32, flags: u32) -> SysResult<i32> {
    task.ipc().get_set(task, key, count, flags)
}

pub async fn semop(task: &Task, id: i32, operations: UserPtr<Operation>, count: u32) -> SysResult<()> {
    semtimedop(task, id, operations, count, UserPtr::NULL).await
}

pub async fn semtimedop(
    task: &Task,
    id: i32,
    operations: UserPtr<Operation>,
    count: u32,
    timeout: UserPtr<Timespec>,
) -> SysResult<()> {
    let timeout = task.read_optional(timeout)?;
    if u64::from(count) > task.ipc().limits().semopm {
        return err(E2BIG);
    }
    let _charge =
        task.kernel.budget.charge(u64::from(count) * size_of::<Operation>() as u64).or_errno(ENOMEM)?;
    let operations =
        Some(task.read_array(operations, count as usize)?).filter(|_| count > 0).or_errno(EINVAL)?;
    semaphores::operate(
        task,
        id,
        operations,
        timeout.map(Timespec::to_duration).transpose()?.map(|timeout| task.deadline_after(timeout)),
    )
    .await
}

pub fn semctl(task: &Task, id: i32, index: i32, command: i32, argument: UserAddr) -> SysResult<i32> {
    let ipc = task.ipc();
    match command {
        _ if id < 0 => err(EINVAL),
        RMID => ipc.remove_set(task, id).map(|()| 0),
        SET => ipc.change_set(task, id, &task.read(argument.cast())?).map(|()| 0),
        GETVAL | GETPID | GETNCNT | GETZCNT => ipc.query_semaphore(task, id, index, command),
        GETALL => task.write_array(argument.cast(), &ipc.values(task, id, Access::READ)?).map(|()| 0),
        SETVAL => ipc.set_values(task, id, index, &[argument.0 as i32]).map(|()| 0),
        SETALL => {
            let values =
                task.read_array::<u16>(argument.cast(), ipc.values(task, id, Access::WRITE)?.len())?;
            ipc.set_values(task, id, 0, &values.into_iter().map(i32::from).collect::<Vec<_>>()).map(|()| 0)
        }
        INFO | SEM_INFO => {
            let (limits, table, most) = (ipc.limits(), ipc.semaphores.lock(), semaphores::MAX_VALUE as u64);
            // Linux fills the fields that it has no use for with these.
            let [unused, undo_entries, mut sets, mut total] = [1_024_000_000, 500, 20, most];
            if command == SEM_INFO {
                sets = table.entries().len() as u64;
                total = table.entries().map(|entry| entry.object.count() as u64).sum();
            }
            let crate::ipc::Limits { semmni, semmns, semmsl, semopm, .. } = limits;
            let info = [unused, semmni, semmns, unused, semmsl, semopm, undo_entries, sets, most, total];
            task.write(argument.cast(), &to_ints(info)).map(|()| table.highest_index())
        }
        _ => {
            let stat_target = stat_target(id, command, [SEM_STAT, SEM_STAT_ANY])?;
            let found = ipc
                .semaphores
                .lock()
                .inspect(task, stat_target)
                .map(|(it, result)| (it.status(task), result));
            found.and_then(|(status, result)| task.write(argument.cast(), &status).map(|()| result))
        }
    }
}

pub fn shmget(task: &Task, key: i32, size: u64, flags: u32) -> SysResult<i32> {
    task.ipc().get_segment(task, key, size, flags)
}

pub async fn shmat(task: &Task, id: i32, address: UserAddr, flags: u32) -> SysResult<UserAddr> {
    segments::attach(task, id, address.0, flags).await.map(UserAddr)
}

pub async fn shmdt(task: &Task, address: UserAddr) -> SysResult<()> {
    segments::detach(task, address.0).await
}

pub fn shmctl(task: &Task, id: i32, command: i32, buffer: UserAddr) -> SysResult<i32> {
    let ipc = task.ipc();
    let highest_index = |()| ipc.segments.lock().highest_index();
    match command {
        _ if id < 0 => err(EINVAL),
        RMID => ipc.remove_segment(task, id).map(|()| 0),
        SET => ipc.change_segment(task, id, &task.read(buffer.cast())?).map(|()| 0),
        SHM_LOCK => check_host_keeps_pages(task).and_then(|()| ipc.lock_segment(task, id, true)).map(|()| 0),
        SHM_UNLOCK => ipc.lock_segment(task, id, false).map(|()| 0),
        INFO => {
            let it = ipc.limits();
            task.write(buffer.cast(), &[it.shmmax, 1, it.shmmni, it.shmmni, it.shmall, 0, 0, 0, 0])
                .map(highest_index)
        }
        SHM_INFO => {
            let add = |[count, pages, resident]: [u64; 3], it: &segments::Segment| {
                [count + 1, pages + it.pages(), resident + it.resident_bytes() / PAGE_SIZE]
            };
            let totals = ipc.segments.lock().entries().map(|entry| &entry.object).fold([0; 3], add);
            task.write(buffer.cast(), &[totals, [0; 3]]).map(highest_index)
        }
        _ => {
            let stat_target = stat_target(id, command, [SHM_STAT, SHM_STAT_ANY])?;
            let found =
                ipc.segments.lock().inspect(task, stat_target).map(|(it, result)| (it.status(task), result));
            found.and_then(|(status, result)| task.write(buffer.cast(), &status).map(|()| result))
        }
    }
}
