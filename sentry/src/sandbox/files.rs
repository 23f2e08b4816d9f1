//! File operations that the supervisor asks for. They go through the VFS with a guest user's credentials, so they see
//! and may do just what that user's processes would.
//!
//! The task that performs one has no pid and is in no task set, so no guest can see it, signal it or trace it.

use super::Sandbox;
use super::tar::{self, Extraction, NewMount};
use crate::config::ProcessConfig;
use crate::fs::tmpfs::Tmpfs;
use crate::kernel::prelude::*;
use crate::vfs::{
    self, File, FileSystem, LinkTarget, Lookup, Mount, NewNode, OpenDirectory, RenameMode, VfsPath,
};
use abi::file::{FileKind, IoFlags, MountFlags, OpenFlags, mode};
use abi::poll::Events;
use platform::runtime;
use serde::{Deserialize, Serialize};
use std::collections::BinaryHeap;
use std::os::fd::{AsFd, OwnedFd};

/// The default capacity of a pipe.
pub(super) const CHUNK_SIZE: usize = 64 << 10;
/// The most entries in one reply to `List`.
pub const MAX_ENTRIES: usize = 2048;
/// The most bytes of names and values of extended attributes in a status. Those that do not fit are left out.
pub const MAX_XATTR_BYTES: usize = 16 << 10;
/// A reply to `List` ends once it has this many.
const MAX_PAGE_XATTR_BYTES: usize = 256 << 10;

/// Who performs an operation, and in which tree.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileAccess {
    /// The operation has the credentials, working directory and umask of a process started with this.
    pub user: ProcessConfig,
    /// It has every capability besides.
    pub is_privileged: bool,
    pub root: FileRoot,
    /// A status has the extended attributes whose names start with this.
    pub xattr_prefix: Option<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum FileRoot {
    /// The tree that processes see.
    Sandbox,
    /// The root's copy-on-write layer, with nothing mounted on it.
    Layer,
    /// What is below that layer, read-only.
    Lower,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FileOperation {
    /// Copies at most `limit` bytes of a regular file to the request's descriptor.
    Read {
        offset: u64,
        limit: u64,
    },
    /// Copies the request's descriptor, up to its end, to a regular file. `mode` is for a new file.
    Write {
        mode: u32,
        append: bool,
    },
    Stat {
        follow: bool,
    },
    /// The first entries, in the order of their names, that come after this name.
    List {
        after: Vec<u8>,
    },
    MakeDirectory {
        mode: u32,
    },
    /// Removes a file or an empty directory.
    Remove,
    Rename {
        to: Vec<u8>,
    },
    /// Writes a file or a tree to the descriptor as a tar stream, under `name`. An empty name stands for a directory's
    /// contents alone.
    Archive {
        name: Vec<u8>,
        follow: bool,
    },
    /// Extracts the descriptor's tar stream in a directory.
    Extract(Extraction),
    /// Writes the changes in the copy-on-write layer that is mounted at the path to the descriptor, as an OCI layer.
    Changes,
    /// Mounts the tree that the descriptor's tar stream holds.
    Mount(NewMount),
    /// Removes a file, or a directory with all that is in it.
    RemoveAll,
    /// As realpath(3).
    RealPath,
    ChangeOwner {
        uid: Uid,
        gid: Gid,
    },
    /// Without a value, it removes the attribute.
    SetXattr {
        name: Vec<u8>,
        value: Option<Vec<u8>>,
    },
    /// From the reply on, answers the descriptor's requests for the changes in a directory.
    Watch {
        is_recursive: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FileReply {
    Done,
    /// How many bytes were read or written.
    Copied(u64),
    Status(FileStatus),
    /// An operation on a tar stream has failed. The message names the file.
    Failed {
        errno: i32,
        message: String,
    },
    /// A status is `None` if the directory can be read but not searched. `next` is the `after` of the next page.
    Entries {
        entries: Vec<(Vec<u8>, Option<FileStatus>)>,
        next: Option<Vec<u8>>,
    },
    Path(Vec<u8>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileStatus {
    /// As `st_mode`, including the file type.
    pub mode: u32,
    pub uid: Uid,
    pub gid: Gid,
    pub size: u64,
    /// In seconds and nanoseconds.
    pub modified: (i64, u32),
    /// The target, if the file is a symbolic link. `List` leaves it out.
    pub link_target: Option<Vec<u8>>,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl FileStatus {
    pub fn xattr_bytes(&self) -> usize {
        self.xattrs.iter().map(|(name, value)| name.len() + value.len()).sum()
    }
}

impl Sandbox {
    /// `data` is the non-blocking descriptor of a read, a write or a tar stream.
    pub async fn access_file(
        self,
        FileAccess { user, is_privileged, root, xattr_prefix }: &FileAccess,
        path: &[u8],
        operation: FileOperation,
        data: Option<OwnedFd>,
    ) -> SysResult<FileReply> {
        let owned_task = Task::for_kernel(self.kernel);
        let (task, xattr_prefix) = (&*owned_task, xattr_prefix.as_deref());
        if !matches!(root, FileRoot::Sandbox) {
            let layer = Tmpfs::layer_at(&task.fs().root())?;
            match root {
                FileRoot::Lower => enter(task, layer.lower()?, MountFlags::RDONLY)?,
                _ => enter(task, layer.part(layer.root())?, MountFlags::empty())?,
            }
        }
        let mut credentials = super::spawn::credentials(self.kernel, user).after_exec(Default::default());
        if *is_privileged {
            (credentials.permitted, credentials.effective) = (Caps::all(), Caps::all());
        }
        task.set_credentials(credentials);
        task.fs().set_umask(user.umask);
        if !path.starts_with(b"/")
            || matches!(&operation, FileOperation::Rename { to } if !to.starts_with(b"/"))
        {
            task.fs()
                .change_directory(task, vfs::resolve(task, Fd::CWD, &user.directory, Lookup::empty())?)?;
        }
        let resolve = || vfs::resolve(task, Fd::CWD, path, Lookup::empty());
        let changed = match operation {
            FileOperation::Read { offset, limit } => {
                return read(task, path, offset, limit, data.ok_or(EBADF)?).await;
            }
            FileOperation::Stat { follow } => {
                return stat(task, path, follow, xattr_prefix).map(FileReply::Status);
            }
            FileOperation::List { after } => return list(task, path, &after, xattr_prefix).await,
            FileOperation::RealPath => return resolve()?.working_path(task).map(FileReply::Path),
            FileOperation::Watch { is_recursive } => {
                let watch = super::watch::start(owned_task.clone(), path, is_recursive, data.ok_or(EBADF)?);
                return watch.await.map(|()| FileReply::Done);
            }
            FileOperation::RemoveAll => remove_all(task, path).await.map(|()| FileReply::Done),
            FileOperation::ChangeOwner { uid, gid } => {
                vfs::metadata::change_owner(task, &resolve()?, Some(uid), Some(gid)).map(|()| FileReply::Done)
            }
            FileOperation::SetXattr { name, value: Some(value) } => {
                vfs::xattr::set(task, &resolve()?, &name, &value, 0).map(|()| FileReply::Done)
            }
            FileOperation::SetXattr { name, value: None } => {
                vfs::xattr::remove(task, &resolve()?, &name).map(|()| FileReply::Done)
            }
            FileOperation::Archive { name, follow } => {
                return Ok(tar::reply(tar::archive(task, path, &name, follow, data.ok_or(EBADF)?).await));
            }
            FileOperation::Changes => {
                return Ok(tar::reply(tar::changes(task, path, data.ok_or(EBADF)?).await));
            }
            FileOperation::Extract(how) => {
                Ok(tar::reply(tar::extract(task, path, &how, data.ok_or(EBADF)?).await))
            }
            FileOperation::Mount(how) => {
                Ok(tar::reply(tar::mount(task, path, &how, data.ok_or(EBADF)?).await))
            }
            FileOperation::Write { mode, append } => {
                write(task, path, mode, append, data.ok_or(EBADF)?).await
            }
            FileOperation::MakeDirectory { mode } => {
                vfs::names::create(task, Fd::CWD, path, NewNode::Directory, mode & (0o777 | mode::STICKY))
                    .map(|_| FileReply::Done)
            }
            FileOperation::Remove => remove(task, path).map(|()| FileReply::Done),
            FileOperation::Rename { to } => {
                vfs::names::rename(task, (Fd::CWD, path), (Fd::CWD, &to), RenameMode::Replace)
                    .map(|()| FileReply::Done)
            }
        };
        note_change(task);
        changed
    }
}

/// Makes a file system the task's root and working directory, through a mount that no process can reach.
pub(super) fn enter(task: &Task, fs: Arc<dyn FileSystem>, flags: MountFlags) -> SysResult<()> {
    let root = Mount::new(task, fs, b"none", flags)?.root();
    task.fs().change_root(task, root.clone())?;
    task.fs().change_directory(task, root)
}

/// Stubs answer some reads and stats from a cache. Invalidates it, as a syscall that changes a file does.
pub(super) fn note_change(task: &Task) {
    task.kernel.platform.end_generation();
}

/// Opens only a regular file: a FIFO or a device could block or never end, and opening one has side effects.
pub(super) async fn open_regular(
    task: &Task,
    path: &[u8],
    flags: OpenFlags,
    mode: u32,
) -> SysResult<Arc<File>> {
    let check = |location: &VfsPath| match location.kind() {
        FileKind::Regular => Ok(()),
        FileKind::Directory => Err(EISDIR),
        _ => Err(EINVAL),
    };
    // If the path does not resolve, the open creates the file or gives the error.
    vfs::resolve(task, Fd::CWD, path, Lookup::empty()).iter().try_for_each(check)?;
    // A guest may have replaced the file since.
    let file = vfs::open(task, Fd::CWD, path, flags | OpenFlags::NONBLOCK | OpenFlags::NOCTTY, mode).await?;
    check(&file.location).map(|()| file)
}

/// Retries a read or a write of a host descriptor until it does not fail with `EAGAIN`.
pub(super) async fn when_ready(
    fd: &OwnedFd,
    events: Events,
    mut attempt: impl FnMut() -> rustix::io::Result<usize>,
) -> SysResult<usize> {
    loop {
        match attempt().map_err(Errno::from) {
            Err(EAGAIN | EINTR) => runtime::ready(fd.as_fd(), events).await?,
            result => return result,
        }
    }
}

/// Lets guests' syscalls run between the chunks of a long copy.
pub(super) async fn yield_now() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return std::task::Poll::Ready(());
        }
        context.waker().wake_by_ref();
        std::task::Poll::Pending
    })
    .await
}

async fn read(task: &Task, path: &[u8], offset: u64, limit: u64, sink: OwnedFd) -> SysResult<FileReply> {
    let file = open_regular(task, path, OpenFlags::empty(), 0).await?;
    let (mut buffer, mut total) = (vec![0; CHUNK_SIZE], 0);
    while total < limit {
        let room = &mut buffer[..(limit - total).min(CHUNK_SIZE as u64) as usize];
        let count = file.try_read(task, Some(offset.saturating_add(total)), &mut &mut *room)?;
        if count == 0 {
            break;
        }
        let mut rest = &room[..count];
        while !rest.is_empty() {
            rest = &rest[when_ready(&sink, Events::OUT, || rustix::io::write(&sink, rest)).await?..];
        }
        total += count as u64;
        yield_now().await;
    }
    Ok(FileReply::Copied(total))
}

async fn write(task: &Task, path: &[u8], mode: u32, append: bool, source: OwnedFd) -> SysResult<FileReply> {
    let flags =
        OpenFlags::WRONLY | OpenFlags::CREAT | if append { OpenFlags::APPEND } else { OpenFlags::TRUNC };
    let file = open_regular(task, path, flags, mode & 0o7777).await?;
    let (mut buffer, mut total) = (vec![0; CHUNK_SIZE], 0);
    loop {
        note_change(task);
        let count = when_ready(&source, Events::IN, || rustix::io::read(&source, &mut buffer[..])).await?;
        if count == 0 {
            // As for close(2), this reports a write that NFS or FUSE has put off and then failed.
            return file.ops().flush().map(|()| FileReply::Copied(total));
        }
        let mut rest = &buffer[..count];
        while !rest.is_empty() {
            if file.write(task, None, &mut rest, IoFlags::empty()).await? == 0 {
                return Err(ENOSPC);
            }
        }
        total += count as u64;
        yield_now().await;
    }
}

/// It leaves out those that the user may not read.
fn xattrs_of(task: &Task, location: &VfsPath, prefix: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
    let (names, mut room) = (vfs::xattr::list(task, location).unwrap_or_default(), MAX_XATTR_BYTES);
    let read = |name: &[u8]| {
        let value = vfs::xattr::get(task, location, name).ok()?;
        room = room.checked_sub(name.len() + value.len())?;
        Some((name.to_vec(), value))
    };
    names
        .split(|byte| *byte == 0)
        .filter(|name| !name.is_empty() && name.starts_with(prefix))
        .filter_map(read)
        .collect()
}

fn status_of(task: &Task, location: &VfsPath, xattr_prefix: Option<&[u8]>) -> SysResult<FileStatus> {
    let vfs::Attributes { kind, permissions, size, modified, .. } = vfs::attributes(location)?;
    let vfs::Permissions { mode, uid, gid } = permissions;
    Ok(FileStatus {
        mode: kind as u32 | mode,
        uid,
        gid,
        size,
        modified: (modified.seconds, modified.nanos as u32),
        link_target: None,
        xattrs: xattr_prefix.map(|prefix| xattrs_of(task, location, prefix)).unwrap_or_default(),
    })
}

fn stat(task: &Task, path: &[u8], follow: bool, xattr_prefix: Option<&[u8]>) -> SysResult<FileStatus> {
    let location =
        vfs::resolve(task, Fd::CWD, path, if follow { Lookup::empty() } else { Lookup::NO_FOLLOW })?;
    let link_target = (location.kind() == FileKind::Symlink).then(|| location.inode().link_target(task));
    let link_target = link_target.transpose()?.map(|target| match target {
        LinkTarget::Path(target) => target,
        LinkTarget::Jump(location) => location.path(task),
    });
    Ok(FileStatus { link_target, ..status_of(task, &location, xattr_prefix)? })
}

/// Lists one page of entries. Pages start after a name, not at an index, so adding or removing a file between two
/// requests does not skip or repeat another entry.
async fn list(task: &Task, path: &[u8], after: &[u8], xattr_prefix: Option<&[u8]>) -> SysResult<FileReply> {
    let file = vfs::open(task, Fd::CWD, path, OpenFlags::DIRECTORY, 0).await?;
    let (mut first_names, mut has_more) = (BinaryHeap::new(), false);
    file.downcast::<OpenDirectory>().ok_or(ENOTDIR)?.read(task, &file, |name, _, _, _| {
        if name > after && name != b"." && name != b".." {
            first_names.push(name.to_vec());
            has_more |= first_names.len() > MAX_ENTRIES && first_names.pop().is_some();
        }
        true
    })?;
    let directory = task.files().insert(task, file, false)?;
    let (mut entries, mut xattr_bytes, mut last) = (Vec::new(), 0, None);
    for name in first_names.into_sorted_vec() {
        if xattr_bytes >= MAX_PAGE_XATTR_BYTES {
            has_more = true;
            break;
        }
        let location = vfs::resolve(task, directory, &name, Lookup::NO_FOLLOW);
        match location.and_then(|location| status_of(task, &location, xattr_prefix)) {
            Err(ENOENT) => {}
            status => {
                xattr_bytes += status.as_ref().map_or(0, FileStatus::xattr_bytes);
                entries.push((name.clone(), status.ok()));
            }
        }
        last = Some(name);
    }
    Ok(FileReply::Entries { entries, next: last.filter(|_| has_more) })
}

/// The next name of an open directory, other than `.` and `..`.
pub(super) fn next_entry(task: &Task, directory: &File) -> SysResult<Option<(Vec<u8>, FileKind)>> {
    let mut entry = None;
    let read =
        directory.downcast::<OpenDirectory>().ok_or(ENOTDIR)?.read(task, directory, |name, _, kind, _| {
            let is_wanted = entry.is_none();
            if is_wanted && name != b"." && name != b".." {
                entry = Some((name.to_vec(), kind));
            }
            is_wanted
        });
    // The directory has been removed.
    if read == Err(ENOENT) { Ok(None) } else { read.map(|_| entry) }
}

/// As `rm -r`. It follows no link, and stops at the first error.
async fn remove_all(task: &Task, path: &[u8]) -> SysResult<()> {
    let start = task.fs().working_directory();
    let (mut open, mut name) = (Vec::<(Arc<File>, Vec<u8>)>::new(), path.to_vec());
    loop {
        match remove(task, &name) {
            // Linux gives `ENOTEMPTY` for a path that ends in `..`, too.
            Err(ENOTEMPTY) if name.rsplit(|byte| *byte == b'/').find(|it| !it.is_empty()) != Some(b"..") => {
                let flags = OpenFlags::DIRECTORY | OpenFlags::NOFOLLOW;
                let directory = vfs::open(task, Fd::CWD, &name, flags, 0).await?;
                directory.charge(task)?;
                open.push((directory, name));
            }
            Err(ENOENT) if !open.is_empty() => {}
            removed => removed?,
        }
        name = loop {
            let Some((directory, own_name)) = open.pop() else { return Ok(()) };
            if let Some((name, _)) = next_entry(task, &directory)? {
                task.fs().change_directory(task, directory.location.clone())?;
                open.push((directory, own_name));
                break name;
            }
            task.fs().change_directory(task, open.last().map_or(&start, |it| &it.0.location).clone())?;
            remove(task, &own_name)?;
        };
        note_change(task);
        yield_now().await;
    }
}

/// As remove(3).
fn remove(task: &Task, path: &[u8]) -> SysResult<()> {
    match vfs::names::remove(task, Fd::CWD, path, false) {
        Err(EISDIR) => vfs::names::remove(task, Fd::CWD, path, true),
        result => result,
    }
}
