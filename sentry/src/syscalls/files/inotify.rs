//! inotify(7).

use super::locate_at;
use crate::kernel::prelude::*;
use crate::vfs::inotify::Inotify;
use crate::vfs::{Access, File, Lookup};
use abi::file::{InotifyMask, OpenFlags};

pub fn init(task: &Task) -> SysResult<Fd> {
    init1(task, OpenFlags::empty())
}

pub fn init1(task: &Task, flags: OpenFlags) -> SysResult<Fd> {
    if !(OpenFlags::CLOEXEC | OpenFlags::NONBLOCK).contains(flags) {
        return err(EINVAL);
    }
    let file = File::anonymous(task, "anon_inode:inotify", flags & OpenFlags::NONBLOCK, Inotify::new(task)?);
    task.files().insert(task, file, flags.contains(OpenFlags::CLOEXEC))
}

pub fn add_watch(task: &Task, fd: Fd, path: UserPath, mask: InotifyMask) -> SysResult<i32> {
    if mask.is_empty() || !InotifyMask::all().contains(mask) {
        return err(EINVAL);
    }
    let file = task.files().get(fd)?;
    let is_contradictory = mask.contains(InotifyMask::MASK_ADD | InotifyMask::MASK_CREATE);
    let inotify = file.downcast::<Inotify>().filter(|_| !is_contradictory).or_errno(EINVAL)?;
    let lookup = if mask.contains(InotifyMask::DONT_FOLLOW) { Lookup::NO_FOLLOW } else { Lookup::empty() };
    let location = locate_at(task, Fd::CWD, path, lookup)?;
    if mask.contains(InotifyMask::ONLYDIR) && !location.is_directory() {
        return err(ENOTDIR);
    }
    location.check_access(task, Access::READ)?;
    let inode = location.inode();
    inode.prepare_for_watch()?;
    if task.kernel.vfs.watches.is_idle() {
        // From now on each close must raise its event at once, so none may stay deferred.
        crate::vfs::flush_deferred_closes(task);
    }
    inotify.add_watch(inode, mask).inspect(|_| inode.report_outside_changes(&task.kernel.vfs.watches))
}

pub fn rm_watch(task: &Task, fd: Fd, descriptor: i32) -> SysResult<()> {
    task.files().get(fd)?.downcast::<Inotify>().or_errno(EINVAL)?.remove_watch(descriptor)
}
