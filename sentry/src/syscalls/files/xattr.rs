//! Extended attributes. Each call comes in three forms: by path, by path without following a symlink, and
//! by descriptor.

use super::{locate, locate_at};
use crate::kernel::prelude::*;
use crate::vfs::{Lookup, VfsPath, xattr};
use abi::raw::general::{XATTR_CREATE, XATTR_NAME_MAX, XATTR_REPLACE, XATTR_SIZE_MAX};

macro_rules! three_forms {
    ($($plain:ident, $link:ident, $open:ident => $body:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        pub fn $plain(task: &Task, path: UserPath, $($argument: $type),*) -> SysResult<$result> {
            $body(task, locate(task, path), $($argument),*)
        }

        pub fn $link(task: &Task, path: UserPath, $($argument: $type),*) -> SysResult<$result> {
            $body(task, locate_at(task, Fd::CWD, path, Lookup::NO_FOLLOW), $($argument),*)
        }

        pub fn $open(task: &Task, fd: Fd, $($argument: $type),*) -> SysResult<$result> {
            $body(task, locate_open(task, fd), $($argument),*)
        }
    )*};
}

three_forms! {
    get, lget, fget => get_value(name: UserAddr, value: UserAddr, size: usize) -> usize;
    set, lset, fset => set_value(name: UserAddr, value: UserAddr, size: usize, flags: u32) -> ();
    list, llist, flist => list_names(names: UserAddr, size: usize) -> usize;
    remove, lremove, fremove => remove_value(name: UserAddr) -> ();
}

/// No path walk has brought the cached attributes up to date.
fn locate_open(task: &Task, fd: Fd) -> SysResult<VfsPath> {
    let location = task.files().get(fd)?.location.clone();
    location.mount().fs().refresh();
    Ok(location)
}

fn read_name(task: &Task, name: UserAddr) -> SysResult<Vec<u8>> {
    match task.read_c_string(name, XATTR_NAME_MAX as usize + 1) {
        Err(ENAMETOOLONG) => err(ERANGE),
        Ok(name) if name.is_empty() => err(ERANGE),
        result => result,
    }
}

/// A size of zero asks only for the length.
fn deliver(task: &Task, bytes: &[u8], buffer: UserAddr, size: usize) -> SysResult<usize> {
    match bytes.len() {
        length if size == 0 => Ok(length),
        length if length.min(size + 1) > XATTR_SIZE_MAX as usize => err(E2BIG),
        length if length > size => err(ERANGE),
        length => task.write_bytes(buffer, bytes).map(|()| length),
    }
}

fn get_value(
    task: &Task,
    file: SysResult<VfsPath>,
    name: UserAddr,
    value: UserAddr,
    size: usize,
) -> SysResult<usize> {
    let name = read_name(task, name)?;
    deliver(task, &xattr::get(task, &file?, &name)?, value, size.min(XATTR_SIZE_MAX as usize))
}

fn set_value(
    task: &Task,
    file: SysResult<VfsPath>,
    name: UserAddr,
    value: UserAddr,
    size: usize,
    flags: u32,
) -> SysResult<()> {
    if flags & !(XATTR_CREATE | XATTR_REPLACE) != 0 {
        return err(EINVAL);
    }
    let name = read_name(task, name)?;
    if size > XATTR_SIZE_MAX as usize {
        return err(E2BIG);
    }
    let value = task.read_array(value.cast::<u8>(), size)?;
    xattr::set(task, &file?, &name, &value, flags)
}

fn list_names(task: &Task, file: SysResult<VfsPath>, names: UserAddr, size: usize) -> SysResult<usize> {
    deliver(task, &xattr::list(task, &file?)?, names, size.min(XATTR_SIZE_MAX as usize))
}

fn remove_value(task: &Task, file: SysResult<VfsPath>, name: UserAddr) -> SysResult<()> {
    let name = read_name(task, name)?;
    xattr::remove(task, &file?, &name)
}
