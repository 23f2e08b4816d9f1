//! A regular host file that a process was started with. A guest gets only the access that the user opened it for.
//!
//! One that was opened to append is as if it had the append-only attribute, except that an open with `O_TRUNC`
//! leaves it as it is, as it does a pipe: scripts write `>/dev/stderr` and mean to add a line.

use super::{MODE, check_access, read_all, write_all};
use crate::base::{Sink, Source, with_whole_buffer};
use crate::checkpoint::{self, Ref, Saver};
use crate::fd::checkpoint::{save_host_inode, save_host_stream};
use crate::fs::host::HostFiles;
use crate::prelude::*;
use crate::vfs::{
    AttributeChange, Attributes, Backing, Content, Cursor, File, FileOps, HostLocks, Inode, InodeId, Io,
    Permissions, VfsCaller, VfsPath,
};
use abi::file::{FileKind, OpenFlags};
use abi::time::Timespec;
use gofer_protocol::files::Identity;
use rustix::fs::{FallocateFlags, SeekFrom, Stat};
use std::os::fd::OwnedFd;

struct FileInode {
    fd: Arc<OwnedFd>,
    access: OpenFlags,
    id: InodeId,
    permissions: Permissions,
    /// Held for each write, since a large one may take several host calls.
    writing: Mutex<()>,
    /// Each mapping of it holds a reference.
    mappings: Arc<()>,
}

struct HostFile {
    inode: Arc<FileInode>,
    /// Whether it is the open file that the host gave, whose offset other processes there share.
    is_original: bool,
}

pub(super) fn import(
    task: &dyn VfsCaller,
    host_files: &HostFiles,
    fd: OwnedFd,
    access: OpenFlags,
    status: &Stat,
) -> Arc<File> {
    let id = host_files.id_of(Identity { device: status.st_dev, inode: status.st_ino });
    let who = task.credentials();
    let permissions = Permissions { mode: MODE, uid: who.uid.fs, gid: who.gid.fs };
    let inode = Arc::new(FileInode {
        fd: fd.into(),
        access,
        id,
        permissions,
        writing: Mutex::default(),
        mappings: Arc::default(),
    });
    let location = VfsPath::detached(task.vfs(), inode.clone(), format!("host:[{}]", id.number).into());
    File::new(location, access, Box::new(HostFile { inode, is_original: true }))
}

pub fn is_host_file(file: &File) -> bool {
    file.downcast::<HostFile>().is_some()
}

impl FileInode {
    fn is_append_only(&self) -> bool {
        self.access.writable() && self.access.contains(OpenFlags::APPEND)
    }

    fn check_rewrite(&self) -> SysResult<()> {
        match self.access.writable() {
            false => err(EACCES),
            true if self.is_append_only() => err(EPERM),
            true => Ok(()),
        }
    }

    fn set_size(&self, size: u64) -> SysResult<()> {
        self.check_rewrite()?;
        Ok(rustix::fs::ftruncate(&self.fd, size)?)
    }

    fn write_whole(
        &self,
        task: &dyn VfsCaller,
        source: &mut dyn Source,
        write: impl Fn(&[u8], u64) -> rustix::io::Result<usize>,
    ) -> SysResult<usize> {
        with_whole_buffer(task.budget(), source.remaining(), |buffer| write_all(source, buffer, write))
    }
}

impl Inode for FileInode {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        save_host_inode(&*self, saver)
    }

    fn id(&self) -> InodeId {
        self.id
    }

    fn kind(&self) -> FileKind {
        FileKind::Regular
    }

    fn attributes(&self) -> SysResult<Attributes> {
        let status = rustix::fs::fstat(&self.fd)?;
        let time = |seconds, nanos| Timespec { seconds, nanos: nanos as i64 };
        let permissions = Permissions { mode: status.st_mode & 0o777, ..self.permissions };
        Ok(Attributes {
            links: status.st_nlink as u32,
            size: status.st_size as u64,
            blocks: status.st_blocks as u64,
            accessed: time(status.st_atime, status.st_atime_nsec),
            modified: time(status.st_mtime, status.st_mtime_nsec),
            changed: time(status.st_ctime, status.st_ctime_nsec),
            btime: None,
            ..Attributes::new(self.id, FileKind::Regular, permissions)
        })
    }

    fn permissions(&self) -> SysResult<Permissions> {
        Ok(self.permissions)
    }

    /// A guest may not change the file's mode, owners or times.
    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        self.set_size(change.size.or_errno(EPERM)?)
    }

    fn open(self: Arc<Self>, _task: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        check_access(self.access, flags)?;
        if flags.contains(OpenFlags::TRUNC) && !self.is_append_only() {
            self.set_size(0)?;
        }
        Ok(Box::new(HostFile { inode: self, is_original: false }))
    }

    fn as_host_locks(&self) -> Option<&dyn HostLocks> {
        Some(&*self.fd)
    }
}

impl FileOps for HostFile {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        if Arc::strong_count(&self.inode.mappings) > 1 {
            return Err(checkpoint::Error(
                "a process has mapped a file that it was given as a standard stream".into(),
            ));
        }
        save_host_stream(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Content(self)
    }

    fn as_cursor(&self) -> Option<&dyn Cursor> {
        self.is_original.then_some(&*self.inode)
    }

    fn backing(&self, shared_writable: bool) -> SysResult<Backing> {
        if !self.inode.access.readable() || shared_writable && self.is_append_only() {
            return err(EACCES);
        }
        Ok(Backing::Host {
            fd: self.inode.fd.clone(),
            guard: Some(self.inode.mappings.clone()),
            extent: None,
        })
    }

    fn may_stay_open(&self) -> bool {
        false
    }

    fn flush(&self) -> SysResult<()> {
        if self.inode.access.writable() { platform::host::flush(&self.inode.fd) } else { Ok(()) }
    }

    fn is_append_only(&self) -> bool {
        self.inode.is_append_only()
    }
}

impl Cursor for FileInode {
    fn position(&self) -> u64 {
        rustix::fs::tell(&self.fd).unwrap_or(0)
    }

    fn set_position(&self, position: u64) -> SysResult<()> {
        Ok(rustix::fs::seek(&self.fd, SeekFrom::Start(position)).map(drop)?)
    }

    fn read(&self, sink: &mut dyn Sink) -> SysResult<usize> {
        read_all(sink, |bytes, _| rustix::io::read(&self.fd, bytes))
    }

    fn write(&self, task: &dyn VfsCaller, source: &mut dyn Source, appends: bool) -> SysResult<usize> {
        let _whole = self.writing.lock();
        if appends && !self.is_append_only() {
            return self.write_whole(task, source, |bytes, _| append(&self.fd, bytes, OWN_OFFSET));
        }
        self.write_whole(task, source, |bytes, _| rustix::io::write(&self.fd, bytes))
    }
}

/// As an offset, it has the host move the descriptor's own.
const OWN_OFFSET: u64 = u64::MAX;

fn append(fd: &OwnedFd, bytes: &[u8], offset: u64) -> rustix::io::Result<usize> {
    rustix::io::pwritev2(fd, &[std::io::IoSlice::new(bytes)], offset, rustix::io::ReadWriteFlags::APPEND)
}

impl Content for HostFile {
    fn read_at(&self, _task: &dyn VfsCaller, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        read_all(sink, |bytes, done| rustix::io::pread(&self.inode.fd, bytes, offset.saturating_add(done)))
    }

    fn write_at(&self, task: &dyn VfsCaller, offset: u64, source: &mut dyn Source) -> SysResult<usize> {
        let _whole = self.inode.writing.lock();
        self.inode.write_whole(task, source, |bytes, done| {
            platform::host::write_at(&self.inode.fd, bytes, offset.saturating_add(done))
        })
    }

    fn append(&self, task: &dyn VfsCaller, source: &mut dyn Source) -> SysResult<(usize, u64)> {
        let _whole = self.inode.writing.lock();
        let count = self.inode.write_whole(task, source, |bytes, _| append(&self.inode.fd, bytes, 0))?;
        Ok((count, self.size()?))
    }

    fn size(&self) -> SysResult<u64> {
        Ok(rustix::fs::fstat(&self.inode.fd)?.st_size as u64)
    }

    fn set_size(&self, size: u64) -> SysResult<()> {
        self.inode.set_size(size)
    }

    fn allocate(&self, mode: u32, offset: u64, length: u64) -> SysResult<()> {
        self.inode.check_rewrite()?;
        Ok(rustix::fs::fallocate(&self.inode.fd, FallocateFlags::from_bits_retain(mode), offset, length)?)
    }

    fn sync(&self, _data_only: bool) -> SysResult<()> {
        Ok(platform::runtime::blocking(|| rustix::fs::fsync(&self.inode.fd))?)
    }
}
