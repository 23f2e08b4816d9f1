//! fcntl(2), and the requests of ioctl(2) that any file takes.

use super::{locks, owner};
use crate::fd;
use crate::fs::tmpfs::MemoryFile;
use crate::kernel::prelude::*;
use crate::vfs::{File, LockKind, OpenFacts};
use abi::file::{FileKind, OpenFlags, Seals};
use abi::raw::general::*;
use abi::raw::ioctl::{FICLONE, FICLONERANGE, FS_IOC_FIEMAP};
use abi::raw::ioctl::{FIGETBSZ, FIOASYNC, FIOCLEX, FIONBIO, FIONCLEX, FIONREAD, FIOQSIZE};
use abi::raw::ioctl::{FIOGETOWN, FIOSETOWN, SIOCGPGRP, SIOCSPGRP};
use abi::raw::ioctl::{FS_IOC_FSGETXATTR, FS_IOC_FSSETXATTR, FS_IOC_GETFLAGS, FS_IOC_SETFLAGS};
use abi::{resource::Resource, signal::Signal};

const F_DUPFD_QUERY: u32 = 1027;
const F_CREATED_QUERY: u32 = 1028;

pub async fn fcntl(task: &Task, fd: Fd, command: u32, argument: u64) -> SysResult<u64> {
    let files = task.files();
    let (file, number) = (files.get_any(fd)?, argument as u32);
    match command {
        F_DUPFD | F_DUPFD_CLOEXEC if u64::from(number) >= task.limit(Resource::OpenFiles).soft => err(EINVAL),
        F_DUPFD | F_DUPFD_CLOEXEC => {
            files.insert_from(task, number as usize, file, command == F_DUPFD_CLOEXEC).map(|fd| fd.0 as u64)
        }
        F_DUPFD_QUERY => Ok(Arc::ptr_eq(&file, &files.get_any(Fd(number as i32))?).into()),
        F_CREATED_QUERY => Ok(file.facts().contains(OpenFacts::CREATED).into()),
        F_GETFD => files.closes_on_exec(fd).map(u64::from),
        F_SETFD => files.set_close_on_exec(fd, number & FD_CLOEXEC != 0).map(|()| 0),
        F_GETFL => Ok((file.flags() - OpenFlags::CLOEXEC).bits().into()),
        _ if file.flags().contains(OpenFlags::PATH) => err(EBADF),
        F_SETFL => set_flags(task, fd, &file, OpenFlags::from_bits_retain(number)).map(|()| 0),
        F_GETLK | F_OFD_GETLK => locks::test(task, &file, command, UserAddr(argument).cast()).map(|()| 0),
        F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => {
            Box::pin(locks::set(task, fd, &file, command, UserAddr(argument).cast())).await.map(|()| 0)
        }
        F_GET_SEALS => Ok(file.downcast::<MemoryFile>().or_errno(EINVAL)?.seals().bits().into()),
        F_ADD_SEALS if !file.flags().writable() => err(EPERM),
        F_ADD_SEALS => {
            let seals = Seals::from_bits(number).or_errno(EINVAL)?;
            file.downcast::<MemoryFile>().or_errno(EINVAL)?.add_seals(seals).map(|()| 0)
        }
        F_GETPIPE_SZ => fd::pipe_size(&file).map(|size| size as u64),
        F_SETPIPE_SZ => fd::set_pipe_size(task, &file, number.into()).map(|size| size as u64),
        F_GETLEASE => Ok(match task.kernel.vfs.leases.get(&file) {
            Some(LockKind::Shared) => F_RDLCK.into(),
            Some(LockKind::Exclusive) => F_WRLCK.into(),
            None => F_UNLCK.into(),
        }),
        F_SETLEASE => task.kernel.vfs.leases.set(task, fd, &file, locks::kind_of(number)?).map(|()| 0),
        F_GETOWN => Ok(owner::get_number(task, &file) as u64),
        F_SETOWN => owner::set_number(task, &file, number as i32).map(|()| 0),
        F_GETOWN_EX => task.write(UserAddr(argument).cast(), &owner::get(task, &file)).map(|()| 0),
        F_SETOWN_EX => owner::set(task, &file, task.read(UserAddr(argument).cast())?).map(|()| 0),
        F_GETSIG => Ok(file.owner().signal().map_or(0, |signal| signal.number() as u64)),
        F_SETSIG => {
            file.owner().set_signal((number != 0).then(|| Signal::new(number as i32)).transpose()?);
            Ok(0)
        }
        F_NOTIFY => task.kernel.vfs.watches.notify_by_signal(task, fd, &file, number).map(|()| 0),
        _ => err(EINVAL),
    }
}

fn set_flags(task: &Task, fd: Fd, file: &File, flags: OpenFlags) -> SysResult<()> {
    if (flags ^ file.flags()).contains(OpenFlags::APPEND) && file.is_append_only() {
        return err(EPERM);
    }
    if (flags - file.flags()).contains(OpenFlags::NOATIME) {
        file.location.inode().permissions()?.require_owner(&task.credentials())?;
    }
    if flags.contains(OpenFlags::DIRECT)
        && !matches!(file.location.kind(), FileKind::Regular | FileKind::Fifo)
    {
        return err(EINVAL);
    }
    if (flags ^ file.flags()).contains(OpenFlags::ASYNC) {
        file.set_signalling(task, fd, flags.contains(OpenFlags::ASYNC));
    }
    file.set_flags(OpenFlags::APPEND | OpenFlags::NONBLOCK | OpenFlags::DIRECT | OpenFlags::NOATIME, flags);
    Ok(())
}

/// Gives the error of a file system that cannot share extents.
fn refuse_clone(task: &Task, from: Fd, to: &File) -> SysResult<()> {
    let from = task.files().get(from)?;
    let [source, target] = [&*from, to].map(|file| file.location.inode());
    match [source.kind(), target.kind()] {
        _ if source.id().device != target.id().device => err(EXDEV),
        kinds if kinds.contains(&FileKind::Directory) => err(EISDIR),
        kinds if kinds != [FileKind::Regular; 2] => err(EINVAL),
        _ if !from.flags().readable() || !to.flags().writable() || to.flags().contains(OpenFlags::APPEND) => {
            err(EBADF)
        }
        _ => Err(unsupported("sharing extents between files", EOPNOTSUPP)),
    }
}

pub async fn ioctl(task: &Task, fd: Fd, request: u32, argument: UserAddr) -> SysResult<u64> {
    let files = task.files();
    let file = files.get(fd)?;
    let is_on = || task.read(argument.cast::<i32>()).map(|value| value != 0);
    match (request, file.location.kind()) {
        (FIOCLEX | FIONCLEX, _) => files.set_close_on_exec(fd, request == FIOCLEX)?,
        (FIONBIO, _) => file
            .set_flags(OpenFlags::NONBLOCK, if is_on()? { OpenFlags::NONBLOCK } else { OpenFlags::empty() }),
        (FIOASYNC, _) => {
            let on = is_on()?;
            if on != file.flags().contains(OpenFlags::ASYNC) && !file.set_signalling(task, fd, on) {
                return err(ENOTTY);
            }
        }
        (FIOSETOWN | SIOCSPGRP, FileKind::Socket) => {
            owner::set_number(task, &file, task.read(argument.cast())?)?
        }
        (FIOGETOWN | SIOCGPGRP, FileKind::Socket) => {
            task.write(argument.cast(), &owner::get_number(task, &file))?
        }
        (FIGETBSZ, _) => task.write(argument.cast(), &(file.location.statistics()?.block_size as u32))?,
        (FIOQSIZE, FileKind::Regular | FileKind::Directory) => {
            task.write(argument.cast(), &file.location.inode().attributes()?.blocks.saturating_mul(512))?
        }
        (FIONREAD, FileKind::Regular) => {
            let size = crate::vfs::attributes(&file.location)?.size;
            task.write(argument.cast(), &(size.wrapping_sub(file.position()) as i32))?
        }
        (
            FS_IOC_GETFLAGS | FS_IOC_SETFLAGS | FS_IOC_FSGETXATTR | FS_IOC_FSSETXATTR,
            FileKind::Regular | FileKind::Directory,
        ) => crate::vfs::inode_flags::ioctl(task, &file.location, request, argument)?,
        (abi::seccomp::NOTIF_RECV, FileKind::Anonymous) => {
            let listener = file.downcast::<crate::kernel::seccomp::ListenerFile>().or_errno(ENOTTY)?;
            Box::pin(listener.receive(task, argument.cast())).await?
        }
        (FICLONE, _) => refuse_clone(task, Fd(argument.0 as i32), &file)?,
        (FICLONERANGE, _) => {
            refuse_clone(task, Fd(task.read::<[i64; 4]>(argument.cast())?[0] as i32), &file)?
        }
        (FS_IOC_FIEMAP, _) => return Err(unsupported("extent maps", EOPNOTSUPP)),
        _ if file.facts().contains(OpenFacts::NO_IOCTL) => return err(EACCES),
        _ => return file.ops().ioctl(task, &file, request, argument),
    }
    Ok(0)
}
