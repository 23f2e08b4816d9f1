//! The epoll calls.

use crate::caller::UserBuffer;
use crate::fd::epoll::Epoll;
use crate::fd::poll::Timeout;
use crate::kernel::prelude::*;
use abi::poll::{EpollEvent, Events, epoll_mode as mode};
use abi::raw::general::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};
use abi::{file::OpenFlags, signal::SignalSet, time::Timespec};
use std::time::Duration;

const MAX_EVENTS: usize = i32::MAX as usize / size_of::<EpollEvent>();
const ALLOWED_IF_EXCLUSIVE: u32 =
    Events::IN.union(Events::OUT).union(Events::ALWAYS).bits() | mode::WAKE_UP | mode::EDGE | mode::EXCLUSIVE;

pub fn create(task: &Task, size: i32) -> SysResult<Fd> {
    if size <= 0 { err(EINVAL) } else { create1(task, OpenFlags::empty()) }
}

pub fn create1(task: &Task, flags: OpenFlags) -> SysResult<Fd> {
    if !OpenFlags::CLOEXEC.contains(flags) {
        return err(EINVAL);
    }
    task.files().insert(task, Epoll::create(task), flags.contains(OpenFlags::CLOEXEC))
}

pub fn control(task: &Task, epoll: Fd, operation: u32, fd: Fd, event: UserPtr<EpollEvent>) -> SysResult<()> {
    let event = if operation == EPOLL_CTL_DEL { None } else { Some(task.read(event)?) };
    let files = task.files();
    let (epoll, file) = (files.get(epoll)?, files.get(fd)?);
    file.ops().as_pollable().or_errno(EPERM)?;
    let epoll = epoll.downcast::<Epoll>().filter(|_| !Arc::ptr_eq(&epoll, &file)).or_errno(EINVAL)?;
    let Some(event) = event else { return epoll.delete(fd, &file) };
    if event.events & mode::EXCLUSIVE != 0
        && (operation == EPOLL_CTL_MOD
            || file.downcast::<Epoll>().is_some()
            || event.events & !ALLOWED_IF_EXCLUSIVE != 0)
    {
        return err(EINVAL);
    }
    match operation {
        EPOLL_CTL_ADD => epoll.add(task, fd, &file, event),
        EPOLL_CTL_MOD => epoll.modify(task, fd, &file, event),
        _ => err(EINVAL),
    }
}

pub async fn wait(
    task: &Task,
    fd: Fd,
    events: UserPtr<EpollEvent>,
    limit: i32,
    milliseconds: i32,
) -> SysResult<usize> {
    wait_for(task, fd, events, limit, u64::try_from(milliseconds).ok().map(Duration::from_millis)).await
}

pub async fn pwait(
    task: &Task,
    fd: Fd,
    events: UserPtr<EpollEvent>,
    limit: i32,
    milliseconds: i32,
    mask: UserPtr<SignalSet>,
    mask_size: usize,
) -> SysResult<usize> {
    super::apply_mask(task, mask, mask_size)?;
    wait(task, fd, events, limit, milliseconds).await
}

pub async fn pwait2(
    task: &Task,
    fd: Fd,
    events: UserPtr<EpollEvent>,
    limit: i32,
    timeout: UserPtr<Timespec>,
    mask: UserPtr<SignalSet>,
    mask_size: usize,
) -> SysResult<usize> {
    let timeout = task.read_optional(timeout)?.map(Timespec::to_duration).transpose()?;
    super::apply_mask(task, mask, mask_size)?;
    wait_for(task, fd, events, limit, timeout).await
}

async fn wait_for(
    task: &Task,
    fd: Fd,
    events: UserPtr<EpollEvent>,
    limit: i32,
    timeout: Option<Duration>,
) -> SysResult<usize> {
    let file = task.files().get(fd)?;
    let limit =
        usize::try_from(limit).ok().filter(|limit| (1..=MAX_EVENTS).contains(limit)).or_errno(EINVAL)?;
    UserBuffer::new(task, events.addr(), limit * size_of::<EpollEvent>())?;
    file.downcast::<Epoll>().or_errno(EINVAL)?.wait(task, events, limit, Timeout::of(task, timeout)).await
}
