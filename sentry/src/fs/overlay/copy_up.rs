//! Copying a lower file to the upper layer, with the directories above it.

use super::file::content_of;
use super::lookup::directory;
use super::node::Node;
use super::work::Temporary;
use crate::base::with_scratch;
use crate::prelude::*;
use crate::vfs::{Access, AttributeChange, Attributes, Inode, LinkTarget, NewNode, NewTime, VfsCaller};
use abi::file::{FileKind, InodeFlags, MAX_OFFSET, OpenFlags};

/// A whole copy that is still in the work directory.
type Staged<'a> = (Temporary<'a>, Arc<dyn Inode>);

fn set_times(inode: &Arc<dyn Inode>, like: &Attributes) -> SysResult<()> {
    let [accessed, modified] = [like.accessed, like.modified].map(|time| Some(NewTime::At(time)));
    inode.change(&AttributeChange { accessed, modified, ..Default::default() })
}

/// Copies the first `size` bytes. Holes stay holes.
fn copy_data(task: &dyn VfsCaller, from: &Arc<dyn Inode>, to: &Arc<dyn Inode>, size: u64) -> SysResult<()> {
    let from = from.clone().open(task, OpenFlags::RDONLY | OpenFlags::NOATIME)?;
    let to = to.clone().open(task, OpenFlags::WRONLY)?;
    let (from, to, mut offset) = (content_of(&*from)?, content_of(&*to)?, 0);
    while offset < size {
        offset = match from.next_extent(offset, false) {
            Err(ENXIO) => break,
            start => start?,
        };
        let length = from.next_extent(offset, true)?.min(size).saturating_sub(offset);
        let count = with_scratch(length as usize, |buffer| {
            let count = from.read_at(task, offset, &mut &mut *buffer)?;
            if to.write_at(task, offset, &mut &buffer[..count])? < count { err(ENOSPC) } else { Ok(count) }
        })?;
        if count == 0 {
            break;
        }
        offset += count as u64;
    }
    to.set_size(size)
}

impl Node {
    /// The upper file, which is made now if there is none.
    pub fn copy_up(&self) -> SysResult<&Arc<dyn Inode>> {
        self.copy_up_keeping(MAX_OFFSET)
    }

    /// Like `copy_up`, but copies no more than `limit` bytes of data.
    pub fn copy_up_keeping(&self, limit: u64) -> SysResult<&Arc<dyn Inode>> {
        self.stack.work()?;
        if let Some(upper) = self.upper.get() {
            return Ok(upper);
        }
        // Lookups go on while the data is copied.
        let staged = self.stage(limit)?;
        let _tree = self.stack.tree.write();
        self.parent().map(|parent| parent.copy_up_locked().map(drop)).transpose()?;
        self.install(staged)
    }

    /// Like `copy_up`, for a caller that holds `Stack::tree` for writing.
    pub fn copy_up_locked(&self) -> SysResult<&Arc<dyn Inode>> {
        self.stack.work()?;
        if self.upper.get().is_none() {
            let chain = std::iter::successors(self.this.upgrade(), |node| node.parent());
            let chain = Vec::from_iter(chain.take_while(|node| node.upper.get().is_none()));
            chain.iter().rev().try_for_each(|node| node.install(node.stage(MAX_OFFSET)?).map(drop))?;
        }
        self.upper.get().or_errno(ENOENT)
    }

    fn parent(&self) -> Option<Arc<Self>> {
        Some(self.place.lock().as_ref()?.parent.clone())
    }

    /// Checks that the mounter could read the file, and make one like it.
    fn check_copyable(&self, lower: &Arc<dyn Inode>, attributes: &Attributes) -> SysResult<()> {
        let (mounter, owner) = (&self.stack.mounter, attributes.permissions);
        if !mounter.namespace.maps(owner.uid, owner.gid) {
            return err(EOVERFLOW);
        }
        if owner.uid != mounter.uid.fs || !mounter.in_group(owner.gid) {
            mounter.require_locally(Caps::CHOWN | Caps::FOWNER)?;
        }
        match self.kind {
            FileKind::Regular => self.stack.check(lower, Access::READ),
            FileKind::CharDevice | FileKind::BlockDevice => mounter.require(Caps::MKNOD),
            _ => Ok(()),
        }
    }

    fn stage(&self, limit: u64) -> SysResult<Staged<'_>> {
        let (stack, lower) = (&self.stack, &self.lowers.first().or_errno(EIO)?.inode);
        let (task, attributes) = (stack.task(), lower.attributes()?);
        self.check_copyable(lower, &attributes)?;
        let target = (self.kind == FileKind::Symlink).then(|| lower.link_target(task)).transpose()?;
        let node = match (self.kind, &target) {
            (_, Some(LinkTarget::Path(target))) => NewNode::Symlink(target),
            (_, Some(LinkTarget::Jump(_))) => return err(EXDEV),
            (FileKind::Regular, _) => NewNode::Regular,
            (FileKind::Directory, _) => NewNode::Directory,
            (kind, _) => NewNode::Special(kind, attributes.rdev),
        };
        let (temporary, copy) = stack
            .work()?
            .make(task, |work, name| directory(work)?.create(name, node, attributes.permissions))?;
        if self.kind == FileKind::Regular && attributes.size.min(limit) > 0 {
            copy_data(task, lower, &copy, attributes.size.min(limit))?;
        }
        // After the data, since a write takes capabilities away.
        stack.copy_xattrs(lower, &copy)?;
        set_times(&copy, &attributes)?;
        let may_protect = stack.mounter.has(Caps::LINUX_IMMUTABLE);
        let flags = lower.flags() - if may_protect { InodeFlags::empty() } else { InodeFlags::PROTECTING };
        if flags != copy.flags() {
            copy.change(&AttributeChange { flags: Some(flags), ..Default::default() })?;
        }
        Ok((temporary, copy))
    }

    /// The directory above has been copied up, and the caller holds `Stack::tree` for writing.
    fn install(&self, (temporary, copy): Staged) -> SysResult<&Arc<dyn Inode>> {
        if let Some(upper) = self.upper.get() {
            return Ok(upper);
        }
        let (stack, place) = (&self.stack, self.place.lock().clone().or_errno(ENOENT)?);
        let parent = place.parent.upper.get().or_errno(EIO)?;
        match stack.check(parent, Access::WRITE | Access::EXECUTE) {
            // A directory that is immutable still shows the same entries.
            Err(EPERM) if stack.mounter.has(Caps::LINUX_IMMUTABLE) => {}
            verdict => verdict?,
        }
        let before = parent.attributes()?;
        if !self.is_alias {
            stack.origins.lock().insert(copy.id().number, self.id.number)?;
        }
        temporary
            .install(parent, &place.name, false)
            .inspect_err(|_| _ = stack.origins.lock().numbers.remove(&copy.id().number))?;
        let upper = self.upper.get_or_init(|| copy);
        stack.displace(self);
        let _ = set_times(parent, &before);
        Ok(upper)
    }
}
