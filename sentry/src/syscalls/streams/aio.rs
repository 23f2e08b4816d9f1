//! io_setup(2) and the other syscalls of asynchronous I/O.

use crate::base::Source;
use crate::caller::UserBuffer;
use crate::fd::aio::{self, Ring};
use crate::fd::eventfd;
use crate::kernel::prelude::*;
use abi::file::IoFlags;
use abi::ipc::{IoEvent, IoRequest};
use abi::{poll::Events, time::Timespec};

const READ: u16 = 0;
const WRITE: u16 = 1;
const SYNC: u16 = 2;
const SYNC_DATA: u16 = 3;
const POLL: u16 = 5;
const READ_VECTORS: u16 = 7;
const WRITE_VECTORS: u16 = 8;
const HAS_EVENT_FD: u32 = 1;

pub async fn setup(task: &Task, events: u32, id: UserPtr<u64>) -> SysResult<()> {
    if task.read(id)? != 0 || !(1..=1 << 22).contains(&events) {
        return err(EINVAL);
    }
    let made = aio::create(task, &task.kernel.aio_events, events).await?;
    let Err(error) = task.write(id, &made) else { return Ok(()) };
    aio::destroy(task, made).await.and(Err(error))
}

pub async fn submit(task: &Task, id: u64, count: i64, requests: UserPtr<UserAddr>) -> SysResult<usize> {
    let (count, ring) = (usize::try_from(count).or_errno(EINVAL)?, Ring::find(task, id)?);
    let count = count.min(ring.capacity());
    let restart = task.restart_block();
    for index in restart.messages()..count {
        let started = async { start(task, &ring, task.read(requests.at(index)?)?).await };
        if let Err(error) = started.await {
            restart.set_messages(index);
            return if index == 0 || error == ERESTARTSYS { Err(error) } else { Ok(index) };
        }
    }
    Ok(count)
}

async fn start(task: &Task, ring: &Arc<Ring>, address: UserAddr) -> SysResult<()> {
    let request: IoRequest = task.read(address.cast())?;
    if request.reserved != 0 || request.length > i64::MAX as u64 {
        return err(EINVAL);
    }
    let file = task.files().get(request.fd)?;
    let counter =
        (request.flags & HAS_EVENT_FD != 0).then(|| task.files().get(request.event_fd)).transpose()?;
    if !counter.as_deref().is_none_or(eventfd::is_one) {
        return err(EINVAL);
    }
    task.write(address.offset(std::mem::offset_of!(IoRequest, key))?.cast(), &0u32)?;
    let admit = || ring.admit(address, request.data, counter);
    let is_bare = request.offset == 0 && request.length == 0 && request.io_flags == 0;
    match request.operation {
        SYNC | SYNC_DATA if is_bare && request.buffer.is_null() && file.is_seekable() => {
            admit()?.complete(file.sync(request.operation == SYNC_DATA).map(|()| 0))
        }
        POLL if is_bare && request.buffer.0 <= u16::MAX.into() => {
            let (events, own) = (Events::from_bits_truncate(request.buffer.0 as u32), task.find_or_self(0)?);
            admit()?.complete_when_ready(own, file, events)
        }
        operation @ (READ | WRITE | READ_VECTORS | WRITE_VECTORS) => {
            let reads = matches!(operation, READ | READ_VECTORS);
            let flags = IoFlags::from_bits(request.io_flags as _).or_errno(EOPNOTSUPP)?;
            if !(if reads { file.flags().readable() } else { file.flags().writable() }) {
                return err(EBADF);
            }
            let mut buffer = match operation {
                READ | WRITE => UserBuffer::new(task, request.buffer, request.length as usize)?,
                _ => UserBuffer::vectored(task, request.buffer, request.length as usize)?,
            };
            let offset = Some(u64::try_from(request.offset).or_errno(EINVAL)?).filter(|_| file.is_seekable());
            let (admitted, restart) = (admit()?, task.restart_block());
            let result = match reads {
                true => file.read(task, offset, &mut buffer, flags).await,
                false => {
                    buffer.advance(restart.progress());
                    restart.add_progress(file.write(task, offset, &mut buffer, flags).await)
                }
            };
            if restart.is_unwound() && result.is_err_and(|error| error == EINTR || error.is_restart()) {
                admitted.withdraw();
                return err(ERESTARTSYS);
            }
            // Another thread may collect the event before this one returns.
            task.with_space(|thread, _| thread.flush());
            admitted.complete(result)
        }
        _ => return err(EINVAL),
    }
    Ok(())
}

pub fn cancel(task: &Task, id: u64, request: UserAddr, _unused: UserAddr) -> SysResult<()> {
    if task.read(request.cast::<IoRequest>())?.key != 0 {
        err(EINVAL)
    } else {
        Ring::find(task, id)?.cancel(request)
    }
}

pub async fn get_events(
    task: &Task,
    id: u64,
    least: i64,
    most: i64,
    out: UserPtr<IoEvent>,
    timeout: UserPtr<Timespec>,
) -> SysResult<usize> {
    let timeout = task.read_optional(timeout)?.map(|timeout| timeout.to_duration().unwrap_or_default());
    let ring = Some(Ring::find(task, id)?).filter(|_| (0..=most).contains(&least)).or_errno(EINVAL)?;
    let (restart, deadline) = (task.restart_block(), timeout.map(|timeout| task.deadline_after(timeout)));
    let [least, most] = [least, most].map(|count| (count as usize).saturating_sub(restart.progress()));
    restart.add_progress(ring.collect(task, least..=most, out.at(restart.progress())?, deadline).await)
}

pub async fn get_events_with_mask(
    task: &Task,
    id: u64,
    least: i64,
    most: i64,
    out: UserPtr<IoEvent>,
    timeout: UserPtr<Timespec>,
    mask: UserPtr<[u64; 2]>,
) -> SysResult<usize> {
    let [mask, size] = task.read_optional(mask)?.unwrap_or_default();
    super::apply_mask(task, UserAddr(mask).cast(), size as usize)?;
    get_events(task, id, least, most, out, timeout)
        .await
        .map_err(|it| if it == EINTR { errno(ERESTARTNOHAND) } else { it })
}
