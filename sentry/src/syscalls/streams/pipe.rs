//! Making pipes.

use crate::kernel::prelude::*;
use crate::vfs::File;
use abi::file::OpenFlags;

pub fn pipe(task: &Task, fds: UserPtr<[Fd; 2]>) -> SysResult<()> {
    pipe2(task, fds, OpenFlags::empty())
}

pub fn pipe2(task: &Task, fds: UserPtr<[Fd; 2]>, flags: OpenFlags) -> SysResult<()> {
    const NOTIFICATION_PIPE: OpenFlags = OpenFlags::EXCL;
    if !(OpenFlags::CLOEXEC | OpenFlags::NONBLOCK | OpenFlags::DIRECT | NOTIFICATION_PIPE).contains(flags) {
        return err(EINVAL);
    }
    if flags.contains(NOTIFICATION_PIPE) {
        return Err(unsupported("O_NOTIFICATION_PIPE", ENOPKG));
    }
    install_pair(task, crate::fd::new_pipe(task, flags - OpenFlags::CLOEXEC), flags, fds)
}

/// Gives both files descriptors and stores those, or leaves neither open.
pub fn install_pair(
    task: &Task,
    pair: [Arc<File>; 2],
    flags: OpenFlags,
    fds: UserPtr<[Fd; 2]>,
) -> SysResult<()> {
    let (files, close_on_exec) = (task.files(), flags.contains(OpenFlags::CLOEXEC));
    let [first, second] = pair.map(|file| files.insert(task, file, close_on_exec));
    first.and_then(|first| task.write(fds, &[first, second?])).inspect_err(|_| {
        for fd in [first, second].into_iter().flatten() {
            let _ = files.close(fd);
        }
    })
}
