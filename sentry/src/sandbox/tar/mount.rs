//! Mounts a tree that comes as a tar stream. Neither the tree nor its mount point is among the root layer's changes.

use super::extract::{Extraction, Extractor, make_directories};
use super::stream::Input;
use super::{Failure, Outcome};
use crate::fs::tmpfs::Tmpfs;
use crate::kernel::prelude::*;
use crate::sandbox::files::enter;
use crate::sandbox::mounts::{MAX_LINKS, ROOT_OWNED, attach, find_or_make};
use crate::vfs::FileSystem;
use abi::file::{FileKind, MountFlags};
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;

#[derive(Debug, Serialize, Deserialize)]
pub struct NewMount {
    pub is_read_only: bool,
    /// The size of a tmpfs of its own, or 0 for the default. Without it, the tree takes its space from the root layer.
    pub tmpfs_size: Option<u64>,
}

/// The stream must have one file or directory at its top, which becomes the mount's root.
pub async fn mount(task: &Task, path: &[u8], how: &NewMount, source: OwnedFd) -> Outcome<u64> {
    task.credentials().require(Caps::SYS_ADMIN)?;
    let layer =
        Tmpfs::layer_at(&task.fs().root()).map_err(|errno| Failure::new(errno, b"/", "it is not a layer"))?;
    let fs = match how.tmpfs_size {
        Some(size) => Tmpfs::new(&task.kernel.memory_files, ROOT_OWNED, Some(size))?,
        None => layer.clone(),
    };
    let (holder, filler) = (fs.unnamed_directory(ROOT_OWNED)?, Task::for_kernel(task.kernel));
    enter(&filler, fs.part(holder.clone())?, MountFlags::empty())?;
    let extraction = Extraction { keeps_owners: true, ..Extraction::default() };
    let total =
        Extractor { task: &filler, how: &extraction, input: Input::new(source), shown: b"" }.run().await?;
    let holder = holder.as_directory().or_errno(ENOTDIR)?;
    let root = match &*holder.list(task)? {
        [top] if matches!(top.kind, FileKind::Directory | FileKind::Regular) => {
            holder.lookup(task, &top.name, b"")?
        }
        _ => {
            return Err(Failure::new(EINVAL, path, "the archive must have one file or directory at its top"));
        }
    };
    let changed = layer.changed_numbers();
    let attached = attach_at(task, path, fs.part(root)?, how.is_read_only);
    layer.exclude_changes(&changed);
    attached.map(|()| total).map_err(Failure::at(path))
}

fn attach_at(task: &Task, path: &[u8], fs: Arc<dyn FileSystem>, is_read_only: bool) -> SysResult<()> {
    task.fs().set_umask(0);
    let slash =
        path.iter().rposition(|byte| *byte == b'/').filter(|_| path.starts_with(b"/")).or_errno(EINVAL)?;
    make_directories(task, &path[..slash.max(1)])?;
    let point = find_or_make(task, path, fs.root().kind() == FileKind::Directory, MAX_LINKS)?;
    if point == task.fs().root() {
        return err(EBUSY);
    }
    attach(task, fs, if is_read_only { MountFlags::RDONLY } else { MountFlags::RELATIME }, point).map(drop)
}
