//! POSIX message queues.

use crate::ipc::queue::{Notice, OpenQueue, Queue};
use crate::kernel::prelude::*;
use crate::kernel::time::Clock;
use crate::vfs::File;
use abi::file::OpenFlags;
use abi::ipc::QueueAttributes;
use abi::raw::general::{SIGEV_NONE, SIGEV_SIGNAL, SIGEV_THREAD};
use abi::signal::{SigEvent, Signal};
use abi::time::Timespec;
use platform::runtime::Instant;

const PRIORITIES: u32 = 32_768;

fn queue_of(file: &File) -> SysResult<&Queue> {
    Ok(&file.downcast::<OpenQueue>().or_errno(EBADF)?.0)
}

fn read_deadline(task: &Task, time: UserPtr<Timespec>) -> SysResult<Option<Instant>> {
    task.read_optional(time)?.map(|time| Ok(Clock::REALTIME.instant_of(time.to_duration()?))).transpose()
}

pub fn open(
    task: &Task,
    name: UserPath,
    flags: OpenFlags,
    mode: u32,
    shape: UserPtr<QueueAttributes>,
) -> SysResult<Fd> {
    let (shape, name, files) = (task.read_optional(shape)?, task.read_path(name)?, task.files());
    files.check_free_slot(task)?;
    files.insert(task, task.ipc().open_queue(task, &name, flags, mode, shape)?, true)
}

pub fn unlink(task: &Task, name: UserPath) -> SysResult<()> {
    task.ipc().unlink_queue(task, &task.read_path(name)?)
}

pub async fn send(
    task: &Task,
    fd: Fd,
    message: UserPtr<u8>,
    size: u64,
    priority: u32,
    time: UserPtr<Timespec>,
) -> SysResult<()> {
    let deadline = read_deadline(task, time)?;
    if priority >= PRIORITIES {
        return err(EINVAL);
    }
    let file = Some(task.files().get(fd)?).filter(|file| file.flags().writable()).or_errno(EBADF)?;
    let queue = Some(queue_of(&file)?).filter(|queue| size <= queue.max_size).or_errno(EMSGSIZE)?;
    queue.send(task, &file, task.read_array(message, size as usize)?, priority, deadline).await
}

pub async fn receive(
    task: &Task,
    fd: Fd,
    buffer: UserAddr,
    room: u64,
    priority_out: UserPtr<u32>,
    time: UserPtr<Timespec>,
) -> SysResult<usize> {
    let deadline = read_deadline(task, time)?;
    let file = Some(task.files().get(fd)?).filter(|file| file.flags().readable()).or_errno(EBADF)?;
    let queue = Some(queue_of(&file)?).filter(|queue| room >= queue.max_size).or_errno(EMSGSIZE)?;
    let (message, priority) = queue.receive(task, &file, deadline).await?;
    task.write_optional(priority_out, &priority)?;
    task.write_bytes(buffer, &message).map(|()| message.len())
}

pub fn notify(task: &Task, fd: Fd, event: UserPtr<SigEvent>) -> SysResult<()> {
    let decode = |event: SigEvent| match event.notify {
        SIGEV_NONE => Ok(Notice::Nothing),
        SIGEV_SIGNAL if event.signal == 0 => Ok(Notice::Nothing),
        SIGEV_SIGNAL => Ok(Notice::Signal(Signal::new(event.signal)?, event.value)),
        SIGEV_THREAD => {
            let (cookie, socket) =
                (task.read(UserAddr(event.value).cast())?, task.files().get(Fd(event.signal))?);
            crate::net::netlink::check_file(&socket).map(|()| Notice::Cookie(socket, cookie))
        }
        _ => err(EINVAL),
    };
    let notice = task.read_optional(event)?.map(decode).transpose()?;
    let file = task.files().get(fd)?;
    queue_of(&file)?.subscribe(task, &file, notice)
}

pub fn exchange_attributes(
    task: &Task,
    fd: Fd,
    new: UserPtr<QueueAttributes>,
    old: UserPtr<QueueAttributes>,
) -> SysResult<()> {
    let flags = task.read_optional(new)?.map(|new| new.flags);
    if flags.is_some_and(|flags| flags & !i64::from(OpenFlags::NONBLOCK.bits()) != 0) {
        return err(EINVAL);
    }
    let file = task.files().get(fd)?;
    let attributes = queue_of(&file)?.describe(&file);
    flags.inspect(|flags| file.set_flags(OpenFlags::NONBLOCK, OpenFlags::from_bits_retain(*flags as u32)));
    task.write_optional(old, &attributes)
}
