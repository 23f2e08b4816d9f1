//! The records of the VFS, and the way to those of each file system and kind of open file.

use super::{FdTable, File, FileOps, FileSystem, FsContext, Inode, MountNamespace, Vfs, VfsPath};
use crate::checkpoint::*;
use crate::prelude::*;
use abi::file::OpenFlags;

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

impl Vfs {
    pub fn save(&self, _: &mut Saver) -> Result<Ref> {
        Err(unwritten("vfs"))
    }

    pub fn restore(&'static self, _: Ref, _: &mut Loader) -> Result<()> {
        Err(unwritten("vfs"))
    }
}

crate::unwritten!(FdTable, File, FsContext, MountNamespace);
