//! execve and execveat.

use crate::exec::{self, Request, Strings};
use crate::kernel::prelude::*;
use crate::kernel::task::SyscallWork;
use crate::vfs::{self, Lookup};
use abi::file::FileKind;
use abi::raw::general::{AT_EMPTY_PATH, AT_SYMLINK_NOFOLLOW};

pub async fn execve(
    task: &Task,
    path: UserPath,
    arguments: UserAddr,
    environment: UserAddr,
) -> SysResult<()> {
    execveat(task, Fd::CWD, path, arguments, environment, 0).await
}

pub async fn execveat(
    task: &Task,
    at: Fd,
    path: UserPath,
    arguments: UserAddr,
    environment: UserAddr,
    flags: u32,
) -> SysResult<()> {
    let path = task.read_path(path)?;
    if flags & !(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) != 0 {
        return err(EINVAL);
    }
    let mut lookup = Lookup::empty();
    lookup.set(Lookup::EMPTY_PATH, flags & AT_EMPTY_PATH != 0);
    lookup.set(Lookup::NO_FOLLOW, flags & AT_SYMLINK_NOFOLLOW != 0);
    let location = vfs::resolve(task, at, &path, lookup)?;
    if location.inode().kind() == FileKind::Symlink {
        return err(ELOOP);
    }
    let name = if path.is_empty() { exec::base_name(&location.path(task)) } else { exec::base_name(&path) };
    let path = if at == Fd::CWD || path.starts_with(b"/") {
        Some(path)
    } else {
        let closes = task.files().closes_on_exec(at)?;
        let separator = if path.is_empty() { "" } else { "/" };
        (!closes).then(|| [format!("/dev/fd/{}{separator}", at.0).as_bytes(), &path].concat())
    };
    let room = Strings::limit(task);
    let arguments = Strings::read(task, arguments, room)?;
    let environment = Strings::read(task, environment, room - arguments.size())?;
    let request = Request { location, path, name, arguments, environment };
    let program = exec::load(task, request).await.map_err(|failure| failure.error)?;
    task.begin_de_thread()?;
    task.set_syscall_work(SyscallWork::DeThread(Box::new(program)));
    Ok(())
}
