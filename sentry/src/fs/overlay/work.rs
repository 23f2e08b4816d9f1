//! The work directory, in which a file is made whole before it is moved into the upper layer.

use super::lookup::{directory, is_whiteout};
use crate::prelude::*;
use crate::vfs::{Access, Inode, NewNode, Permissions, RenameMode, VfsCaller, permission};
use abi::file::{DeviceId, FileKind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const NAME: &[u8] = b"work";

pub(super) struct WorkDirectory {
    pub inode: Arc<dyn Inode>,
    next_name: AtomicU64,
}

/// A name in the work directory. Whatever has it when this is dropped is removed.
pub(super) struct Temporary<'a> {
    work: &'a WorkDirectory,
    task: &'a dyn VfsCaller,
    name: String,
}

/// Removes an entry of a real directory. If it is a directory, it may hold whiteouts.
pub(super) fn remove(task: &dyn VfsCaller, parent: &Arc<dyn Inode>, name: &[u8]) -> SysResult<()> {
    let (parent, victim) = (directory(parent)?, directory(parent)?.lookup(task, name, b"")?);
    let Some(victim) = victim.as_directory() else { return parent.unlink(name) };
    for entry in victim.list(task)?.iter() {
        if is_whiteout(&victim.lookup(task, &entry.name, b"")?) {
            victim.unlink(&entry.name)?;
        }
    }
    parent.remove_directory(name)
}

impl WorkDirectory {
    pub fn new(inode: Arc<dyn Inode>) -> Self {
        Self { inode, next_name: AtomicU64::new(0) }
    }

    /// Makes it within the directory that the mounter has named. `EINVAL` if the file system cannot hold whiteouts, or
    /// attributes with this prefix.
    pub fn prepare(task: &dyn VfsCaller, base: &Arc<dyn Inode>, prefix: Option<&str>) -> SysResult<Self> {
        let (who, access) = (task.credentials(), Access::WRITE | Access::EXECUTE);
        let owner = Permissions { mode: 0, uid: who.uid.fs, gid: who.gid.fs };
        permission::check(&who, &**base, access)?;
        let (inode, is_new) = match directory(base)?.lookup(task, NAME, b"") {
            Err(ENOENT) => (directory(base)?.create(NAME, NewNode::Directory, owner)?, true),
            found => (found?, false),
        };
        permission::check(&who, &*inode, access)?;
        // What is made here must inherit nothing.
        if let Some(xattrs) = inode.as_xattrs().filter(|it| it.get(abi::acl::DEFAULT_NAME).is_ok()) {
            inode.permissions()?.require_owner(&who)?;
            xattrs.remove(abi::acl::DEFAULT_NAME)?;
        }
        let work = Self::new(inode);
        let probe = || {
            work.whiteout(task, owner)?;
            let Some(name) = prefix.map(|prefix| format!("{prefix}opaque")) else { return Ok(()) };
            let xattrs = work.inode.as_xattrs().or_errno(EOPNOTSUPP)?;
            xattrs.set(name.as_bytes(), b"0", 0).and_then(|()| xattrs.remove(name.as_bytes()))
        };
        let outcome = probe();
        if outcome.is_err() && is_new {
            directory(base)?.remove_directory(NAME)?;
        }
        match outcome {
            Err(ENOSPC) => err(ENOSPC),
            Err(_) => Err(unsupported("an upper layer of overlayfs on this file system", EINVAL)),
            Ok(()) => Ok(work),
        }
    }

    /// Calls `make` with the directory and a free name.
    pub fn make<'a, T>(
        &'a self,
        task: &'a dyn VfsCaller,
        make: impl Fn(&Arc<dyn Inode>, &[u8]) -> SysResult<T>,
    ) -> SysResult<(Temporary<'a>, T)> {
        loop {
            let name = format!("#{:x}", self.next_name.fetch_add(1, Relaxed));
            match make(&self.inode, name.as_bytes()) {
                Err(EEXIST) => {}
                made => return made.map(|made| (Temporary { work: self, task, name }, made)),
            }
        }
    }

    pub fn whiteout<'a>(&'a self, task: &'a dyn VfsCaller, owner: Permissions) -> SysResult<Temporary<'a>> {
        let node = NewNode::Special(FileKind::CharDevice, DeviceId::default());
        Ok(self.make(task, |work, name| directory(work)?.create(name, node, owner))?.0)
    }
}

impl Temporary<'_> {
    /// Moves the file to a real directory. With `replaces`, what has the name there is removed.
    pub fn install(self, parent: &Arc<dyn Inode>, name: &[u8], replaces: bool) -> SysResult<()> {
        let mode = if replaces { RenameMode::Exchange } else { RenameMode::NoReplace };
        directory(&self.work.inode)?.rename(self.name.as_bytes(), parent, name, mode)
    }
}

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        let _ = remove(self.task, &self.work.inode, self.name.as_bytes());
    }
}
