//! Syscalls that set signal actions and masks, and that wait for signals.

use crate::base::WaitError;
use crate::kernel::prelude::*;
use crate::kernel::signal::{self, SignalFd};
use crate::vfs::File;
use abi::file::OpenFlags;
use abi::raw::general::{SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK};
use abi::signal::{ActionFlags, SigAction, SigInfo, Signal, SignalSet, SignalStack};
use abi::time::Timespec;
use zerocopy::IntoBytes;

fn check_size(size: usize) -> SysResult<()> {
    if size == size_of::<SignalSet>() { Ok(()) } else { err(EINVAL) }
}

pub fn rt_sigaction(
    task: &Task,
    signal: i32,
    new: UserPtr<SigAction>,
    old: UserPtr<SigAction>,
    size: usize,
) -> SysResult<()> {
    check_size(size)?;
    let (new, signal) = (task.read_optional(new)?, Signal::new(signal)?);
    let previous = task.signal_action(signal);
    if let Some(new) = new {
        if SignalSet::UNBLOCKABLE.contains(signal) {
            return err(EINVAL);
        }
        task.set_signal_action(
            signal,
            SigAction {
                flags: new.flags & ActionFlags::all().bits(),
                mask: new.mask - SignalSet::UNBLOCKABLE,
                ..new
            },
        );
    }
    task.write_optional(old, &previous)
}

pub fn rt_sigprocmask(
    task: &Task,
    how: u32,
    new: UserPtr<SignalSet>,
    old: UserPtr<SignalSet>,
    size: usize,
) -> SysResult<()> {
    check_size(size)?;
    let previous = task.signal_mask();
    if let Some(signals) = task.read_optional(new)? {
        task.set_signal_mask(match how {
            SIG_BLOCK => previous | signals,
            SIG_UNBLOCK => previous - signals,
            SIG_SETMASK => signals,
            _ => return err(EINVAL),
        });
    }
    task.write_optional(old, &previous)
}

pub fn rt_sigpending(task: &Task, address: UserAddr, size: usize) -> SysResult<()> {
    task.write_bytes(
        address,
        (task.pending_signals() & task.signal_mask()).as_bytes().get(..size).or_errno(EINVAL)?,
    )
}

pub async fn pause(task: &Task) -> SysResult<()> {
    task.wait_until(None, || None).await.or_errno(ERESTARTNOHAND)
}

pub async fn rt_sigsuspend(task: &Task, mask: UserPtr<SignalSet>, size: usize) -> SysResult<()> {
    check_size(size)?;
    task.set_temporary_mask(task.read(mask)?);
    pause(task).await
}

pub async fn rt_sigtimedwait(
    task: &Task,
    wanted: UserPtr<SignalSet>,
    info: UserPtr<SigInfo>,
    timeout: UserPtr<Timespec>,
    size: usize,
) -> SysResult<i32> {
    check_size(size)?;
    let wanted = task.read(wanted)? - SignalSet::UNBLOCKABLE;
    let deadline = task
        .read_optional(timeout)?
        .map(Timespec::to_duration)
        .transpose()?
        .map(|timeout| task.deadline_after(timeout));
    let taken = task
        .await_signal(wanted, deadline)
        .await
        .map_err(|error| if error == WaitError::TimedOut { errno(EAGAIN) } else { errno(EINTR) })?;
    task.write_optional(info, &taken)?;
    Ok(taken.number)
}

pub async fn rt_sigreturn(task: &Task) -> SysResult<u64> {
    Ok(signal::return_from_handler(task).await)
}

pub fn sigaltstack(task: &Task, new: UserPtr<SignalStack>, old: UserPtr<SignalStack>) -> SysResult<()> {
    let (new, pointer) = (task.read_optional(new)?, task.context.lock().stack_pointer());
    let previous = task.signals.lock().stack(pointer);
    new.map_or(Ok(()), |new| task.signals.lock().set_stack(new, pointer))?;
    task.write_optional(old, &previous)
}

pub fn signalfd(task: &Task, fd: Fd, mask: UserPtr<SignalSet>, size: usize) -> SysResult<Fd> {
    signalfd4(task, fd, mask, size, OpenFlags::empty())
}

pub fn signalfd4(
    task: &Task,
    fd: Fd,
    mask: UserPtr<SignalSet>,
    size: usize,
    flags: OpenFlags,
) -> SysResult<Fd> {
    check_size(size)?;
    let mask = task.read(mask)?;
    if !(OpenFlags::CLOEXEC | OpenFlags::NONBLOCK).contains(flags) {
        return err(EINVAL);
    }
    if fd != Fd(-1) {
        task.files().get(fd)?.downcast::<SignalFd>().or_errno(EINVAL)?.set_mask(task, mask);
        return Ok(fd);
    }
    let signals = SignalFd::default();
    signals.set_mask(task, mask);
    let file = File::anonymous(
        task,
        "anon_inode:[signalfd]",
        flags & OpenFlags::NONBLOCK | OpenFlags::RDWR,
        signals,
    );
    task.files().insert(task, file, flags.contains(OpenFlags::CLOEXEC))
}
