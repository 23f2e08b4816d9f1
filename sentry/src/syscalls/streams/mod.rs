//! Syscalls on pipes and eventfds, and those that wait for files.

mod aio;
mod epoll;
mod pipe;
mod poll;
mod select;
mod splice;

pub(super) use pipe::install_pair;

use crate::kernel::prelude::*;
use abi::{file::OpenFlags, signal::SignalSet};

super::table::syscalls! {
    pipe(Pointer) => pipe::pipe, Full;
    pipe2(Pointer, Flags(flag_names::<OpenFlags>)) => pipe::pipe2, Full;
    splice(Descriptor, In(8), Descriptor, In(8), Size, Hex) => splice::splice.await, Full;
    tee(Descriptor, Descriptor, Size, Hex) => splice::tee.await, Full;
    vmsplice(Descriptor, InArray(16), Size, Hex) => splice::vmsplice.await, Full;
    eventfd(Int) => eventfd, Full;
    eventfd2(Int, Hex) => eventfd2, Full;
    io_setup(Int, In(8)) => aio::setup.await, Full;
    io_destroy(Hex) => crate::fd::aio::destroy.await, Full;
    io_submit(Hex, Long, Pointer) => aio::submit.await, Partial("A transfer is done before the call returns.");
    io_cancel(Hex, Pointer, Pointer) => aio::cancel, Full;
    io_getevents(Hex, Long, Long, Pointer, In(16)) => aio::get_events.await, Full;
    io_pgetevents(Hex, Long, Long, Pointer, In(16), In(16)) => aio::get_events_with_mask.await, Full;
    poll(InArray(8), Int, Int) => poll::poll.await, Full;
    ppoll(InArray(8), Int, In(16), In(8), Size) => poll::ppoll.await, Full;
    select(Int, Pointer, Pointer, Pointer, In(16)) => select::select.await, Full;
    pselect6(Int, Pointer, Pointer, Pointer, In(16), In(16)) => select::pselect6.await, Full;
    epoll_create(Int) => epoll::create, Full;
    epoll_create1(Flags(flag_names::<OpenFlags>)) => epoll::create1, Full;
    epoll_ctl(Descriptor, Int, Descriptor, In(12)) => epoll::control, Full;
    epoll_wait(Descriptor, Pointer, Int, Int) => epoll::wait.await, Full;
    epoll_pwait(Descriptor, Pointer, Int, Int, In(8), Size) => epoll::pwait.await, Full;
    epoll_pwait2(Descriptor, Pointer, Int, In(16), In(8), Size) => epoll::pwait2.await, Full;
}

fn eventfd(task: &Task, count: u32) -> SysResult<Fd> {
    eventfd2(task, count, OpenFlags::empty())
}

fn eventfd2(task: &Task, count: u32, flags: OpenFlags) -> SysResult<Fd> {
    const SEMAPHORE: OpenFlags = OpenFlags::from_bits_retain(1);
    if !(SEMAPHORE | OpenFlags::NONBLOCK | OpenFlags::CLOEXEC).contains(flags) {
        return err(EINVAL);
    }
    let file =
        crate::fd::eventfd::new(task, count.into(), flags.contains(SEMAPHORE), flags & OpenFlags::NONBLOCK);
    task.files().insert(task, file, flags.contains(OpenFlags::CLOEXEC))
}

/// Blocks the signals in `mask`, if there is one, for the length of this call.
fn apply_mask(task: &Task, mask: UserPtr<SignalSet>, size: usize) -> SysResult<()> {
    if !mask.is_null() {
        if size != size_of::<SignalSet>() {
            return err(EINVAL);
        }
        task.set_temporary_mask(task.read(mask)?);
    }
    Ok(())
}
