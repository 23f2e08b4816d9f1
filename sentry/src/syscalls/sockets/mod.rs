//! Syscalls on sockets.

mod messages;
mod setup;

use crate::kernel::prelude::*;
use crate::net::Address;
use abi::socket::{MAX_ADDRESS, MessageFlags};

super::arguments::flag_arguments!(MessageFlags);

super::table::syscalls! {
    socket(Int, Hex, Int) => setup::socket, Partial("Unix, netlink for routes and netfilter, and TCP, UDP and ping over IPv4 and IPv6. Raw ones carry only pings; no packet sockets.");
    socketpair(Int, Hex, Int, Pointer) => setup::socketpair, Full;
    bind(Descriptor, InBytes, Int) => setup::bind, Full;
    listen(Descriptor, Int) => setup::listen, Full;
    connect(Descriptor, InBytes, Int) => setup::connect.await, Full;
    accept(Descriptor, Pointer, In(4)) => setup::accept.await, Full;
    accept4(Descriptor, Pointer, In(4), Hex) => setup::accept4.await, Full;
    shutdown(Descriptor, Int) => setup::shutdown, Full;
    getsockname(Descriptor, Pointer, In(4)) => setup::getsockname, Full;
    getpeername(Descriptor, Pointer, In(4)) => setup::getpeername, Full;
    getsockopt(Descriptor, Int, Int, Pointer, In(4)) => setup::getsockopt,
        Partial("No filters, source-specific multicast or `SO_PEEK_OFF`.");
    setsockopt(Descriptor, Int, Int, InBytes, Int) => setup::setsockopt,
        Partial("No filters, source-specific multicast or `SO_PEEK_OFF`.");
    sendto(Descriptor, InBytes, Size, Flags(flag_names::<MessageFlags>), InBytes, Int) => messages::sendto.await,
        Partial("No `MSG_OOB` but on TCP inside the sandbox. No `MSG_FASTOPEN`.");
    sendmsg(Descriptor, In(56), Flags(flag_names::<MessageFlags>)) => messages::sendmsg.await, Full;
    sendmmsg(Descriptor, InArray(64), Int, Flags(flag_names::<MessageFlags>)) => messages::sendmmsg.await, Full;
    recvfrom(Descriptor, OutBytes, Size, Flags(flag_names::<MessageFlags>), Pointer, In(4)) =>
        messages::recvfrom.await, Full;
    recvmsg(Descriptor, In(56), Flags(flag_names::<MessageFlags>)) => messages::recvmsg.await, Full;
    recvmmsg(Descriptor, InArray(64), Int, Flags(flag_names::<MessageFlags>), In(16)) =>
        messages::recvmmsg.await, Full;
}

fn read_address(task: &Task, address: UserAddr, length: i32) -> SysResult<Address> {
    let length = usize::try_from(length).ok().filter(|length| *length <= MAX_ADDRESS).or_errno(EINVAL)?;
    let mut bytes = Address::from_elem(0, length);
    task.read_bytes(address, &mut bytes)?;
    Ok(bytes)
}

/// Stores as much of `address` as `room` allows, and returns its whole length.
fn write_address(task: &Task, address: &[u8], to: UserAddr, room: i32) -> SysResult<i32> {
    let room = usize::try_from(room).or_errno(EINVAL)?;
    task.write_bytes(to, &address[..address.len().min(room)])?;
    Ok(address.len() as i32)
}

/// The same, where the room is read from `length` and the whole length goes back there.
fn report_address(task: &Task, address: &[u8], to: UserAddr, length: UserPtr<i32>) -> SysResult<()> {
    task.write(length, &write_address(task, address, to, task.read(length)?)?)
}
