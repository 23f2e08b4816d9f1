//! `VfsPath`: a mount and a dentry, like Linux's `struct path`.

use super::dentry::{Dentry, Name};
use super::{Access, Attributes, Inode, Mount, Statistics, Vfs, anon, permission};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::file::{FileKind, MountFlags};
use std::sync::atomic::Ordering::SeqCst;

/// A name under a mount; or an object that has none, such as a pipe.
#[derive(Clone)]
pub struct VfsPath {
    pub(super) mount: Arc<Mount>,
    pub(super) dentry: Arc<Dentry>,
}

impl PartialEq for VfsPath {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.dentry, &other.dentry) && Arc::ptr_eq(&self.mount, &other.mount)
    }
}

/// An absolute path from its components, last first.
fn join(names: &[Name]) -> Vec<u8> {
    if names.is_empty() {
        return b"/".into();
    }
    names.iter().rev().flat_map(|name| b"/".iter().chain(name)).copied().collect()
}

impl VfsPath {
    /// For an object outside the tree. `label` is what /proc/PID/fd shows, such as `anon_inode:[eventfd]`.
    pub fn detached(vfs: &Vfs, inode: Arc<dyn Inode>, label: std::borrow::Cow<'static, str>) -> Self {
        Self::labelled(vfs, inode, label.as_bytes())
    }

    /// Like `detached`, with a label that need not be text.
    pub fn labelled(vfs: &Vfs, inode: Arc<dyn Inode>, label: &[u8]) -> Self {
        Self { mount: vfs.roots().anon_mount.clone(), dentry: Dentry::unlisted(None, label, inode) }
    }

    pub(super) fn is_detached(&self) -> bool {
        Arc::ptr_eq(&self.mount, &self.mount.vfs.roots().anon_mount)
    }

    pub fn inode(&self) -> &Arc<dyn Inode> {
        &self.dentry.inode
    }

    pub fn kind(&self) -> FileKind {
        self.dentry.kind
    }

    pub fn is_directory(&self) -> bool {
        self.kind() == FileKind::Directory
    }

    pub fn mount(&self) -> &Arc<Mount> {
        &self.mount
    }

    pub fn is_mount_root(&self) -> bool {
        Arc::ptr_eq(&self.dentry, &self.mount.root)
    }

    pub(super) fn as_mount_root(&self) -> SysResult<&Arc<Mount>> {
        if self.is_mount_root() { Ok(&self.mount) } else { err(EINVAL) }
    }

    /// The root of the topmost mount on this path, or the path itself if nothing is mounted on it.
    pub(super) fn topmost(mut self) -> Self {
        while let Some(mount) = self.mount.child_at(&self.dentry) {
            self = Self { dentry: mount.root.clone(), mount };
        }
        self
    }

    pub(super) fn child(&self, name: &[u8], inode: Arc<dyn Inode>) -> Self {
        Self { mount: self.mount.clone(), dentry: self.dentry.adopt(name, inode) }
    }

    /// The names from here up to `root`, and whether `root` was reached before the top of the mount tree.
    fn climb(&self, root: &Self) -> (Vec<Name>, bool) {
        let (mut names, mut here) = (Vec::new(), self.clone());
        while here != *root {
            if here.is_mount_root() {
                let Some(point) = here.mount.mount_point() else { return (names, false) };
                here = point;
            } else {
                // What was moved out from under a bind mount has no path through it.
                let (Some(parent), name) = here.dentry.parent_and_name() else { return (Vec::new(), false) };
                names.push(name);
                here.dentry = parent;
            }
        }
        (names, true)
    }

    /// Its inode, then its directory's, and so on up to the root of the file system.
    pub fn inodes_upward(&self) -> impl Iterator<Item = Arc<dyn Inode>> + use<> {
        self.dentry.ancestry().map(|dentry| dentry.inode.clone())
    }

    pub fn is_beneath(&self, root: &Self) -> bool {
        self.climb(root).1
    }

    /// The path, and whether it really starts at `root`.
    pub(super) fn path_from(&self, root: &Self) -> (Vec<u8>, bool) {
        let (names, reachable) = self.climb(root);
        (join(&names), reachable)
    }

    /// `path_from` the task's root, once the host's renames are accounted for.
    fn present_path(&self, task: &dyn VfsCaller) -> (Vec<u8>, bool) {
        self.mount.fs().refresh();
        let mut next = Some(self.dentry.clone());
        while let Some(dentry) = next {
            dentry.follow_host_rename(task.vfs());
            next = dentry.parent();
        }
        self.path_from(&task.fs().root())
    }

    pub(super) fn path_in_file_system(&self) -> Vec<u8> {
        let links = self.dentry.ancestry().map(|dentry| dentry.parent_and_name());
        join(&links.filter_map(|(parent, name)| parent.and(Some(name))).collect::<Vec<_>>())
    }

    /// The path from `task`'s root, with ` (deleted)` where that applies.
    pub fn path(&self, task: &dyn VfsCaller) -> Vec<u8> {
        if self.is_detached() {
            return self.dentry.parent_and_name().1.into_vec();
        }
        let (mut path, _) = self.present_path(task);
        if self.dentry.is_deleted() {
            path.extend(b" (deleted)");
        }
        path
    }

    /// The path as getcwd(2) gives it.
    pub fn working_path(&self, task: &dyn VfsCaller) -> SysResult<Vec<u8>> {
        if self.dentry.is_deleted() {
            return err(ENOENT);
        }
        Ok(match self.present_path(task) {
            (path, true) => path,
            (path, false) => [b"(unreachable)", &path[..]].concat(),
        })
    }

    /// Whether the mount is `nosuid`.
    pub fn ignores_setuid(&self) -> bool {
        self.mount.flags().contains(MountFlags::NOSUID)
    }

    /// Whether the mount is `noexec`.
    pub fn forbids_exec(&self) -> bool {
        self.mount.flags().contains(MountFlags::NOEXEC)
    }

    /// `EACCES` unless the task has this access; `EROFS` for a write that the mount forbids.
    pub fn check_access(&self, task: &dyn VfsCaller, access: Access) -> SysResult<()> {
        permission::check_mounted(&task.credentials(), &self.mount, &**self.inode(), access)
    }

    pub fn statistics(&self) -> SysResult<Statistics> {
        match self.inode().clone().own_file_system() {
            Some(fs) => fs.statistics(),
            None if self.is_detached() => Ok(anon::statistics(&**self.inode())),
            None => self.mount.fs().statistics(),
        }
    }
}

/// The current attributes of a file, which may have changed since it was looked up.
pub fn attributes(location: &VfsPath) -> SysResult<Attributes> {
    location.mount.fs().refresh();
    location.inode().attributes()
}

/// A path that keeps its mount busy, so that umount(2) gives `EBUSY`. A plain `VfsPath` does not: a task that only
/// looks, as a reader of /proc does, must not change the result of another's call.
pub struct BusyPath(VfsPath);

impl From<VfsPath> for BusyPath {
    fn from(path: VfsPath) -> Self {
        path.mount.users.fetch_add(1, SeqCst);
        Self(path)
    }
}

impl Clone for BusyPath {
    fn clone(&self) -> Self {
        self.0.clone().into()
    }
}

impl std::ops::Deref for BusyPath {
    type Target = VfsPath;

    fn deref(&self) -> &VfsPath {
        &self.0
    }
}

impl Drop for BusyPath {
    fn drop(&mut self) {
        self.0.mount.users.fetch_sub(1, SeqCst);
    }
}
