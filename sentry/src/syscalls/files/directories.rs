//! Reading directories, and a task's own directories and umask.

use super::locate;
use crate::base::with_scratch;
use crate::kernel::prelude::*;
use crate::vfs::OpenDirectory;
use abi::file::PATH_MAX;

/// The inode number, the next position and the record's length.
const HEADER_SIZE: usize = 18;

pub fn getdents(task: &Task, fd: Fd, buffer: UserAddr, size: u32) -> SysResult<usize> {
    read_entries(task, fd, buffer, size, false)
}

pub fn getdents64(task: &Task, fd: Fd, buffer: UserAddr, size: u32) -> SysResult<usize> {
    read_entries(task, fd, buffer, size, true)
}

/// A record's kind comes before its name if `kind_first`, and else in its last byte.
fn read_entries(task: &Task, fd: Fd, address: UserAddr, size: u32, kind_first: bool) -> SysResult<usize> {
    let file = task.files().get(fd)?;
    let directory = file.downcast::<OpenDirectory>().or_errno(ENOTDIR)?;
    with_scratch(size as usize, |buffer| {
        let (mut used, mut is_full) = (0, false);
        let start = directory.read(task, &file, |name, number, kind, next| {
            let length = (HEADER_SIZE + name.len() + 2).next_multiple_of(8);
            let Some(record) = buffer.get_mut(used..used + length) else {
                is_full = true;
                return false;
            };
            record.fill(0);
            record[..8].copy_from_slice(&number.to_ne_bytes());
            record[8..16].copy_from_slice(&next.to_ne_bytes());
            record[16..HEADER_SIZE].copy_from_slice(&(length as u16).to_ne_bytes());
            let (kind_at, name_at) =
                if kind_first { (HEADER_SIZE, HEADER_SIZE + 1) } else { (length - 1, HEADER_SIZE) };
            record[kind_at] = (kind as u32 >> 12) as u8;
            record[name_at..][..name.len()].copy_from_slice(name);
            used += length;
            true
        })?;
        if used == 0 && is_full {
            return err(EINVAL);
        }
        task.write_bytes(address, &buffer[..used])
            .inspect_err(|_| directory.go_back(&file, start))
            .map(|()| used)
    })
}

pub fn getcwd(task: &Task, buffer: UserAddr, size: usize) -> SysResult<usize> {
    let mut path = task.fs().working_directory().working_path(task)?;
    path.push(0);
    match path.len() {
        length if length > PATH_MAX => err(ENAMETOOLONG),
        length if length > size => err(ERANGE),
        length => task.write_bytes(buffer, &path).map(|()| length),
    }
}

pub fn chdir(task: &Task, path: UserPath) -> SysResult<()> {
    task.fs().change_directory(task, locate(task, path)?)
}

pub fn fchdir(task: &Task, fd: Fd) -> SysResult<()> {
    task.fs().change_directory(task, task.files().get_any(fd)?.location.clone())
}

pub fn chroot(task: &Task, path: UserPath) -> SysResult<()> {
    task.fs().change_root(task, locate(task, path)?)
}

pub fn umask(task: &Task, mask: u32) -> SysResult<u32> {
    Ok(task.fs().set_umask(mask))
}
