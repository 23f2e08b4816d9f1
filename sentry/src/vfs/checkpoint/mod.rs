//! The records of the VFS, and the way to those of each file system and kind of open file.

mod attributes;
mod file;
mod mount;

pub use attributes::{AttributesRecord, restore_kind};
pub use file::{REOPENED, RestoreSignalTarget, cannot_restore, save_reopened};
pub use mount::PathRecord;

use super::landlock::{Ruleset, RulesetFile};
use super::{FileOps, FileSystem, Inode, Mount, Vfs, VfsPath};
use crate::checkpoint::*;
use crate::prelude::*;
use abi::file::OpenFlags;
use std::sync::atomic::Ordering::Relaxed;

const KIND: &str = "vfs";
/// Counters are cut to this, so that they can go on.
const MAX_COUNTER: u32 = i32::MAX as u32;

/// Restores what the `save` methods of a subsystem's inodes, file systems and open files have saved. Each method gives
/// `None` for a record of another subsystem's kind. The `Loader`'s context has one that asks them all.
pub trait Restorer: Sync {
    fn inode(&self, _number: Ref, _loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
        Ok(None)
    }

    fn file_system(&self, _number: Ref, _loader: &mut Loader) -> Result<Option<Arc<dyn FileSystem>>> {
        Ok(None)
    }

    /// `file` is where the file is, and how it is open.
    fn file_ops(
        &self,
        _number: Ref,
        _file: (&VfsPath, OpenFlags),
        _loader: &mut Loader,
    ) -> Result<Option<Box<dyn FileOps>>> {
        Ok(None)
    }
}

pub fn restore_inode(number: Ref, loader: &mut Loader) -> Result<Arc<dyn Inode>> {
    loader.context.get::<&dyn Restorer>().inode(number, loader)?.ok_or_else(|| loader.unexpected(number))
}

pub fn restore_file_system(number: Ref, loader: &mut Loader) -> Result<Arc<dyn FileSystem>> {
    loader
        .context
        .get::<&dyn Restorer>()
        .file_system(number, loader)?
        .ok_or_else(|| loader.unexpected(number))
}

/// The kernel's own task, which may do anything.
pub fn kernel_task(loader: &Loader) -> Arc<dyn super::VfsCaller> {
    loader.context.get()
}

#[derive(Serialize, Deserialize)]
struct VfsRecord {
    mount_namespace: Ref,
    /// The mount of pipes, sockets and other objects outside the tree. Its record is not read.
    anon_mount: Ref,
    last_device: u32,
    last_mount_id: u32,
    last_peer_group: u64,
    last_anon_inode: u64,
    last_inotify_cookie: u32,
}

impl Vfs {
    pub fn save(&self, saver: &mut Saver) -> Result<Ref> {
        let record = VfsRecord {
            mount_namespace: saver.object(&self.initial_namespace()),
            anon_mount: saver.object(&self.roots().anon_mount),
            last_device: self.last_device.load(Relaxed),
            last_mount_id: self.last_mount_id.load(Relaxed),
            last_peer_group: self.last_peer_group.load(Relaxed),
            last_anon_inode: self.last_anon_inode.load(Relaxed),
            last_inotify_cookie: self.watches.cookies.load(Relaxed),
        };
        saver.record(KIND, &record)
    }

    /// Restores the counters, and the mounts that processes from outside start with.
    pub fn restore(&'static self, number: Ref, loader: &mut Loader) -> Result<()> {
        let record: VfsRecord = loader.record(number, KIND)?;
        self.last_device.fetch_max(record.last_device.min(MAX_COUNTER), Relaxed);
        self.last_mount_id.store(record.last_mount_id.min(MAX_COUNTER), Relaxed);
        self.last_peer_group.store(record.last_peer_group.min(i64::MAX as u64), Relaxed);
        self.last_anon_inode.store(record.last_anon_inode.min(i64::MAX as u64), Relaxed);
        self.watches.cookies.store(record.last_inotify_cookie, Relaxed);
        loader.provide::<Mount>(record.anon_mount, self.roots().anon_mount.clone());
        let namespace = loader.object(record.mount_namespace)?;
        let _empty = std::mem::replace(&mut *self.roots().initial_namespace.write(), namespace);
        mount::attach_children(loader)
    }
}

pub struct VfsRestorer;

impl Restorer for VfsRestorer {
    fn inode(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
        Ok(loader.object_if::<super::anon::AnonInode>(number)?.map(|it| it as _))
    }

    fn file_system(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn FileSystem>>> {
        Ok(loader.object_if::<super::anon::EmptyFs>(number)?.map(|it| it as _))
    }

    fn file_ops(
        &self,
        number: Ref,
        (location, flags): (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> Result<Option<Box<dyn FileOps>>> {
        Ok(Some(match loader.kind(number)? {
            REOPENED => file::reopen(location, flags, loader)?,
            super::OpenDirectory::KIND => Box::new(super::OpenDirectory::restore(number, loader)?),
            super::inotify::Inotify::KIND => Box::new(super::inotify::Inotify::restore(number, loader)?),
            Ruleset::KIND => Box::new(RulesetFile(loader.object(number)?)),
            _ => return Ok(None),
        }))
    }
}
