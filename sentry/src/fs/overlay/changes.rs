//! Making, removing and renaming entries. Whatever can fail for lack of space comes before the first visible step.

use super::lookup::directory;
use super::node::{Lowers, Node};
use super::work::{self, Temporary};
use crate::prelude::*;
use crate::vfs::{
    Access, DirEntry, Directory, Inode, NewNode, Permissions, RenameMode, VfsCaller, acl, permission,
};
use abi::file::{DeviceId, FileKind};
use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;

/// All of these are for a caller that holds `Stack::tree` for writing.
impl Node {
    /// The upper directory, in which the mounter may change entries.
    fn edit(&self) -> SysResult<&Arc<dyn Inode>> {
        if self.is_removed.load(Relaxed) {
            return err(ENOENT);
        }
        let upper = self.copy_up_locked()?;
        self.stack.check(upper, Access::WRITE | Access::EXECUTE).map(|()| upper)
    }

    /// Has `make` give a real file a name in a real directory, so that it ends up here as `name`.
    fn add<T>(
        &self,
        name: &[u8],
        make: impl Fn(&Arc<dyn Inode>, &[u8], bool) -> SysResult<T>,
    ) -> SysResult<T> {
        if self.find(name)?.is_some() {
            return err(EEXIST);
        }
        let upper = self.edit()?;
        if self.upper_entry(name)?.is_none() {
            return make(upper, name, false);
        }
        let (temporary, made) =
            self.stack.work()?.make(self.stack.task(), |work, name| make(work, name, true))?;
        temporary.install(upper, name, true).map(|()| made)
    }

    /// Gives a file that was made in the work directory what it needs to take a whiteout's place here.
    fn prepare_replacement(&self, made: &Arc<dyn Inode>) -> SysResult<()> {
        for (name, value) in acl::inherited(self, made.kind())? {
            made.as_xattrs().or_errno(EOPNOTSUPP)?.set(&name, &value, 0)?;
        }
        if made.kind() == FileKind::Directory { self.stack.make_opaque(made) } else { Ok(()) }
    }

    /// A whiteout, if a lower file would show once this name is free.
    fn whiteout_for(&self, name: &[u8]) -> SysResult<Option<Temporary<'_>>> {
        let (stack, is_needed) = (&self.stack, !self.lower_entries(name, false)?.is_empty());
        let owner = Permissions { mode: 0, uid: stack.mounter.uid.fs, gid: stack.mounter.gid.fs };
        is_needed.then(|| stack.work()?.whiteout(stack.task(), owner)).transpose()
    }

    /// Leaves nothing under this name in the upper directory, but for the whiteout.
    fn vacate(&self, name: &[u8], whiteout: Option<Temporary>) -> SysResult<()> {
        let (upper, is_taken) = (self.upper.get().or_errno(EIO)?, self.upper_entry(name)?.is_some());
        match whiteout {
            Some(whiteout) => whiteout.install(upper, name, is_taken),
            None if is_taken => work::remove(self.stack.task(), upper, name),
            None => Ok(()),
        }
    }

    /// Checks that `victim` may lose its name here, to a directory or to another kind of file.
    fn check_removal(&self, victim: &Self, as_directory: bool) -> SysResult<()> {
        match (victim.is_directory(), as_directory) {
            (true, false) => return err(EISDIR),
            (false, true) => return err(ENOTDIR),
            (true, true) if !victim.entries(self.stack.task())?.is_empty() => return err(ENOTEMPTY),
            _ => {}
        }
        permission::check_removal(&self.stack.mounter, &**self.edit()?, &**victim.real())
    }

    fn note_lost_name(&self) {
        match self.upper.get() {
            Some(upper) if !self.is_directory() && upper.attributes().is_ok_and(|it| it.links > 0) => return,
            Some(upper) => _ = self.stack.origins.lock().numbers.remove(&upper.id().number),
            None => self.stack.displace(self),
        }
        self.is_removed.store(true, Relaxed);
    }

    fn remove(&self, name: &[u8], as_directory: bool) -> SysResult<()> {
        let victim = self.find(name)?.or_errno(ENOENT)?;
        self.check_removal(&victim, as_directory)?;
        self.vacate(name, self.whiteout_for(name)?)?;
        victim.note_lost_name();
        Ok(())
    }

    /// Without redirects, a directory that has a lower part cannot move.
    fn check_movable(&self) -> SysResult<()> {
        if self.is_directory() && !self.lowers.is_empty() { err(EXDEV) } else { Ok(()) }
    }

    /// Copies it up, and keeps it from being merged with what lies below its new name.
    fn prepare_move(&self, from: &Self, to: &Self, new_name: &[u8]) -> SysResult<()> {
        let upper = self.copy_up_locked()?;
        permission::check_removal(&self.stack.mounter, &**from.edit()?, &**upper)?;
        if self.is_directory() && !to.lower_entries(new_name, true)?.is_empty() {
            self.stack.make_opaque(upper).or(err(EXDEV))?;
        }
        Ok(())
    }

    fn sibling<'a>(&self, inode: &'a Arc<dyn Inode>) -> SysResult<&'a Self> {
        let node = (&**inode as &dyn Any).downcast_ref::<Self>();
        node.filter(|node| Arc::ptr_eq(&node.stack, &self.stack)).or_errno(EXDEV)
    }
}

impl Directory for Node {
    fn lookup(&self, _: &dyn VfsCaller, name: &[u8], _: &[u8]) -> SysResult<Arc<dyn Inode>> {
        let _tree = self.stack.tree.read();
        let found = if self.is_removed.load(Relaxed) { None } else { self.find(name)? };
        Ok(found.or_errno(ENOENT)?)
    }

    fn list(&self, task: &dyn VfsCaller) -> SysResult<Arc<[DirEntry]>> {
        let _tree = self.stack.tree.read();
        if self.is_removed.load(Relaxed) { err(ENOENT) } else { Ok(self.entries(task)?.into()) }
    }

    fn create(&self, name: &[u8], node: NewNode<'_>, permissions: Permissions) -> SysResult<Arc<dyn Inode>> {
        if let NewNode::Special(kind @ (FileKind::CharDevice | FileKind::BlockDevice), device) = node {
            self.stack.mounter.require(Caps::MKNOD)?;
            if (kind, device) == (FileKind::CharDevice, DeviceId::default()) {
                return err(EPERM);
            }
        }
        let _tree = self.stack.tree.write();
        let upper = self.add(name, |parent, name, covers_whiteout| {
            let made = directory(parent)?.create(name, node, permissions)?;
            if covers_whiteout {
                let undo = |_: &Errno| _ = work::remove(self.stack.task(), parent, name);
                self.prepare_replacement(&made).inspect_err(undo)?;
            }
            Ok(made)
        })?;
        Ok(Self::new(&self.stack, Some(upper), Lowers::new(), None)?)
    }

    fn create_unnamed(&self, permissions: Permissions) -> SysResult<Arc<dyn Inode>> {
        let _tree = self.stack.tree.write();
        let upper = directory(self.edit()?)?.create_unnamed(permissions)?;
        Ok(Self::new(&self.stack, Some(upper), Lowers::new(), None)?)
    }

    fn link(&self, name: &[u8], inode: &Arc<dyn Inode>) -> SysResult<()> {
        let upper = self.sibling(inode)?.copy_up()?;
        let _tree = self.stack.tree.write();
        self.add(name, |parent, name, _| directory(parent)?.link(name, upper))
    }

    fn unlink(&self, name: &[u8]) -> SysResult<()> {
        let _tree = self.stack.tree.write();
        self.remove(name, false)
    }

    fn remove_directory(&self, name: &[u8]) -> SysResult<()> {
        let _tree = self.stack.tree.write();
        self.remove(name, true)
    }

    fn rename(&self, name: &[u8], to: &Arc<dyn Inode>, new_name: &[u8], mode: RenameMode) -> SysResult<()> {
        // A file's data is copied before the lock is taken, so that lookups go on meanwhile.
        let found = Some(self.stack.tree.read()).map(|_tree| self.find(name)).transpose()?.flatten();
        found
            .filter(|node| node.kind == FileKind::Regular)
            .map(|node| node.copy_up().map(drop))
            .transpose()?;
        let (to, _tree) = (self.sibling(to)?, self.stack.tree.write());
        let (moved, target) = (self.find(name)?.or_errno(ENOENT)?, to.find(new_name)?);
        moved.check_movable()?;
        match (&target, mode) {
            (Some(_), RenameMode::NoReplace) => return err(EEXIST),
            (None, RenameMode::Exchange) => return err(ENOENT),
            (Some(target), _) if Arc::ptr_eq(target, &moved) => return Ok(()),
            (Some(target), RenameMode::Replace) => to.check_removal(target, moved.is_directory())?,
            (Some(target), RenameMode::Exchange) => {
                target.check_movable().and_then(|()| target.prepare_move(to, self, name))?
            }
            (None, _) => {}
        }
        moved.prepare_move(self, to, new_name)?;
        let (from_upper, to_upper) = (directory(self.edit()?)?, to.edit()?);
        if mode == RenameMode::Exchange {
            return from_upper.rename(name, to_upper, new_name, mode);
        }
        let whiteout = self.whiteout_for(name)?;
        // What has the new name may be a whiteout, or a directory of them, which a plain rename could not replace.
        let mode =
            if to.upper_entry(new_name)?.is_some() { RenameMode::Exchange } else { RenameMode::NoReplace };
        from_upper.rename(name, to_upper, new_name, mode)?;
        let vacated = self.vacate(name, whiteout);
        target.inspect(|target| target.note_lost_name());
        vacated
    }

    fn sync(&self) -> SysResult<()> {
        self.upper.get().filter(|_| !self.stack.options.volatile).map_or(Ok(()), |it| directory(it)?.sync())
    }
}
