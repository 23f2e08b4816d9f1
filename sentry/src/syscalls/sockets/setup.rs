//! Making, naming, connecting and configuring sockets.

use super::{read_address, report_address};
use crate::kernel::prelude::*;
use crate::net::{self, OptionValue, SocketFile};
use crate::syscalls::streams::install_pair;
use abi::socket::{AF_MAX, MessageFlags, Shutdown, SocketKind};
use abi::{file::OpenFlags, poll::Events};
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

/// No option is larger.
const MAX_OPTION: usize = 4096;

fn check_flags(flags: OpenFlags) -> SysResult<OpenFlags> {
    if (OpenFlags::CLOEXEC | OpenFlags::NONBLOCK).contains(flags) { Ok(flags) } else { err(EINVAL) }
}

fn decode(family: i32, kind_and_flags: u32) -> SysResult<(u16, Option<SocketKind>, OpenFlags)> {
    let flags = check_flags(OpenFlags::from_bits_retain(kind_and_flags & !SocketKind::MASK))?;
    let family = u16::try_from(family).ok().filter(|family| *family < AF_MAX).or_errno(EAFNOSUPPORT)?;
    match kind_and_flags & SocketKind::MASK {
        kind if kind > SocketKind::Packet as u32 => err(EINVAL),
        kind => Ok((family, SocketKind::from_number(kind), flags)),
    }
}

pub fn socket(task: &Task, family: i32, kind: u32, protocol: i32) -> SysResult<Fd> {
    let (family, kind, flags) = decode(family, kind)?;
    let file = SocketFile::open(task, net::create(task, family, kind, protocol)?, flags);
    task.files().insert(task, file, flags.contains(OpenFlags::CLOEXEC))
}

pub fn socketpair(
    task: &Task,
    family: i32,
    kind: u32,
    protocol: i32,
    fds: UserPtr<[Fd; 2]>,
) -> SysResult<()> {
    let (family, kind, flags) = decode(family, kind)?;
    let pair = net::create_pair(task, family, kind, protocol)?;
    install_pair(task, pair.map(|socket| SocketFile::open(task, socket, flags)), flags, fds)
}

pub fn bind(task: &Task, fd: Fd, address: UserAddr, length: i32) -> SysResult<()> {
    let file = task.files().get(fd)?;
    SocketFile::of(&file)?.socket.bind(task, &read_address(task, address, length)?)
}

pub fn listen(task: &Task, fd: Fd, backlog: u32) -> SysResult<()> {
    let file = task.files().get(fd)?;
    let socket = &SocketFile::of(&file)?.socket;
    socket.listen(task, socket.common().network.max_backlog().load(Relaxed).min(backlog as usize))
}

pub async fn connect(task: &Task, fd: Fd, address: UserAddr, length: i32) -> SysResult<()> {
    let file = task.files().get(fd)?;
    let address = read_address(task, address, length)?;
    let (open, flags) = (SocketFile::of(&file)?, SocketFile::flags_for(&file, MessageFlags::empty()));
    let attempt = || open.socket.connect(task, &address);
    let progress = match open.retry_while_eagain(task, Events::OUT, flags, attempt).await {
        Err(progress @ (EINPROGRESS | EALREADY)) if !flags.contains(MessageFlags::DONTWAIT) => progress,
        outcome => return outcome,
    };
    let finish = || attempt().map_err(|error| if error == EALREADY { errno(EAGAIN) } else { error });
    open.retry_while_eagain(task, Events::OUT, flags, finish)
        .await
        .map_err(|error| if error == EAGAIN { progress } else { error })
}

pub async fn accept(task: &Task, fd: Fd, address: UserAddr, length: UserPtr<i32>) -> SysResult<Fd> {
    accept4(task, fd, address, length, OpenFlags::empty()).await
}

pub async fn accept4(
    task: &Task,
    fd: Fd,
    address: UserAddr,
    length: UserPtr<i32>,
    flags: OpenFlags,
) -> SysResult<Fd> {
    let files = task.files();
    let (file, flags) = (files.get(fd)?, check_flags(flags)?);
    files.check_free_slot(task)?;
    let (listener, waiting) = (SocketFile::of(&file)?, SocketFile::flags_for(&file, MessageFlags::empty()));
    let socket =
        listener.retry_while_eagain(task, Events::IN, waiting, || listener.socket.accept(waiting)).await?;
    let accepted = SocketFile::open(task, socket.clone(), flags);
    if !address.is_null() {
        report_address(task, &socket.origin().or_errno(ECONNABORTED)?, address, length)?;
    }
    files.insert(task, accepted, flags.contains(OpenFlags::CLOEXEC))
}

pub fn shutdown(task: &Task, fd: Fd, how: u32) -> SysResult<()> {
    let file = task.files().get(fd)?;
    SocketFile::of(&file)?
        .socket
        .shut_down(how.checked_add(1).and_then(Shutdown::from_bits).or_errno(EINVAL)?)
}

pub fn getsockname(task: &Task, fd: Fd, address: UserAddr, length: UserPtr<i32>) -> SysResult<()> {
    let file = task.files().get(fd)?;
    report_address(task, &SocketFile::of(&file)?.socket.local_address(), address, length)
}

pub fn getpeername(task: &Task, fd: Fd, address: UserAddr, length: UserPtr<i32>) -> SysResult<()> {
    let file = task.files().get(fd)?;
    report_address(task, &SocketFile::of(&file)?.socket.peer_address()?, address, length)
}

pub(super) fn open_pidfd(task: &Task, key: crate::caller::ProcessKey) -> SysResult<Fd> {
    crate::kernel::task::PidFd::of_key(task.kernel, key)?.open(task, abi::file::OpenFlags::empty())
}

pub fn getsockopt(
    task: &Task,
    fd: Fd,
    level: i32,
    name: u32,
    value: UserAddr,
    length: UserPtr<i32>,
) -> SysResult<()> {
    let file = task.files().get(fd)?;
    let open = SocketFile::of(&file)?;
    let room = usize::try_from(task.read(length)?).or_errno(EINVAL)?;
    let mut bytes = match open.option(level, name, room)? {
        OptionValue::Bytes(bytes) => bytes,
        OptionValue::Peer(peer) => crate::net::control::credentials_to_user(task, peer).as_bytes().into(),
        OptionValue::Groups(groups) => {
            groups.iter().flat_map(|gid| task.gid_to_user(*gid).to_ne_bytes()).collect()
        }
        OptionValue::Process(key) => {
            let fd = open_pidfd(task, key)?;
            let size = room.min(size_of::<Fd>());
            let told = task
                .write_bytes(value, &fd.as_bytes()[..size])
                .and_then(|()| task.write(length, &(size as i32)));
            return told.inspect_err(|_| _ = task.files().close(fd));
        }
        OptionValue::Needs(size) => return task.write(length, &(size as i32)).and(err(ERANGE)),
    };
    bytes.truncate(room);
    task.write_bytes(value, &bytes)?;
    task.write(length, &(bytes.len() as i32))
}

pub fn setsockopt(
    task: &Task,
    fd: Fd,
    level: i32,
    name: u32,
    value: UserPtr<u8>,
    length: i32,
) -> SysResult<()> {
    let file = task.files().get(fd)?;
    let open = SocketFile::of(&file)?;
    let length = usize::try_from(length).or_errno(EINVAL)?;
    open.set_option(task, level, name, &task.read_array(value, length.min(MAX_OPTION))?)
}
