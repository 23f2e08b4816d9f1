//! Calls that open a file.

use crate::fs::tmpfs;
use crate::kernel::prelude::*;
use crate::vfs;
use abi::file::{NAME_MAX, OpenFlags, OpenHow, ResolveFlags, Seals, mode};
use abi::raw::general::{MFD_ALLOW_SEALING, MFD_CLOEXEC, MFD_EXEC, MFD_HUGETLB, MFD_NOEXEC_SEAL};

pub async fn open(task: &Task, path: UserPath, flags: OpenFlags, mode: u32) -> SysResult<Fd> {
    open_at(task, Fd::CWD, path, flags, mode, ResolveFlags::empty()).await
}

pub async fn creat(task: &Task, path: UserPath, mode: u32) -> SysResult<Fd> {
    open(task, path, OpenFlags::CREAT | OpenFlags::WRONLY | OpenFlags::TRUNC, mode).await
}

pub async fn openat(task: &Task, at: Fd, path: UserPath, flags: OpenFlags, mode: u32) -> SysResult<Fd> {
    open_at(task, at, path, flags, mode, ResolveFlags::empty()).await
}

pub async fn openat2(
    task: &Task,
    at: Fd,
    path: UserPath,
    how: UserPtr<OpenHow>,
    size: usize,
) -> SysResult<Fd> {
    let how = task.read_extensible(how, size, size_of::<OpenHow>())?;
    let flags = u32::try_from(how.flags).ok().and_then(OpenFlags::from_bits).or_errno(EINVAL)?;
    let resolve = ResolveFlags::from_bits(how.resolve).or_errno(EINVAL)?;
    let creates = flags.intersects(OpenFlags::CREAT | OpenFlags::TMPFILE);
    let for_path = OpenFlags::PATH | OpenFlags::DIRECTORY | OpenFlags::NOFOLLOW | OpenFlags::CLOEXEC;
    if how.mode > if creates { mode::ALL.into() } else { 0 }
        || resolve.contains(ResolveFlags::BENEATH | ResolveFlags::IN_ROOT)
        || flags.contains(OpenFlags::PATH) && !for_path.contains(flags)
    {
        return err(EINVAL);
    }
    // No walk is known beforehand to need no I/O, and the caller must be ready to retry without the flag.
    if resolve.contains(ResolveFlags::CACHED) {
        return err(EAGAIN);
    }
    open_at(task, at, path, flags, how.mode as u32, resolve).await
}

async fn open_at(
    task: &Task,
    at: Fd,
    path: UserPath,
    flags: OpenFlags,
    mode: u32,
    resolve: ResolveFlags,
) -> SysResult<Fd> {
    let (path, files) = (task.read_path(path)?, task.files());
    files.check_free_slot(task)?;
    let file = vfs::open_restricted(task, at, &path, flags, mode, resolve).await?;
    files.insert(task, file, flags.contains(OpenFlags::CLOEXEC))
}

pub fn memfd_create(task: &Task, name: UserAddr, flags: u32) -> SysResult<Fd> {
    const EXEC_CHOICES: u32 = MFD_EXEC | MFD_NOEXEC_SEAL;
    if flags & MFD_HUGETLB != 0 {
        return Err(unsupported("MFD_HUGETLB", EINVAL));
    }
    if flags & !(MFD_CLOEXEC | MFD_ALLOW_SEALING | EXEC_CHOICES) != 0 || flags & EXEC_CHOICES == EXEC_CHOICES
    {
        return err(EINVAL);
    }
    let name = task.read_c_string(name, NAME_MAX - "memfd:".len() + 1);
    let name = name.map_err(|error| if error == ENAMETOOLONG { errno(EINVAL) } else { error })?;
    let seals = match flags {
        _ if flags & MFD_NOEXEC_SEAL != 0 => Seals::EXEC,
        _ if flags & MFD_ALLOW_SEALING != 0 => Seals::empty(),
        _ => Seals::SEAL,
    };
    task.files().insert(
        task,
        tmpfs::new_memfd(&task.kernel.memory_files, task, &name, seals)?,
        flags & MFD_CLOEXEC != 0,
    )
}
