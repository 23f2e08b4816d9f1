//! Dentries: the names that an open file, a working directory, a mount or a child dentry refers to.
//!
//! Unlike Linux's, they are not a cache. A dentry lives only while it is referenced, and a path walk creates one only if
//! its caller needs it.

use super::{Inode, Vfs, inotify::Watches};
use crate::base::ObjectId;
use crate::prelude::*;
use abi::file::{FileKind, PATH_MAX};
use hashbrown::HashMap;
use smallvec::SmallVec;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

pub type Name = SmallVec<[u8; 32]>;

pub struct Dentry {
    pub inode: Arc<dyn Inode>,
    pub kind: FileKind,
    /// How many mounts cover this dentry, in all namespaces.
    pub mounts: AtomicU32,
    /// Set on an `O_TMPFILE` file that may yet be linked.
    pub awaits_name: AtomicBool,
    /// The inotify watches to notify of the file's deletion when this dentry is dropped.
    pub deletion_watches: OnceLock<&'static Watches>,
    /// Assigned when the first mount covers this dentry, since no other dentry needs an id.
    id: OnceLock<ObjectId>,
    link: RwLock<ParentLink>,
    children: RwLock<HashMap<Name, Weak<Dentry>>>,
    deleted: AtomicBool,
}

struct ParentLink {
    parent: Option<Arc<Dentry>>,
    name: Name,
}

pub fn same_inode(a: &Arc<dyn Inode>, b: &Arc<dyn Inode>) -> bool {
    std::ptr::addr_eq(Arc::as_ptr(a), Arc::as_ptr(b))
}

impl Dentry {
    /// A dentry that is not among any parent's children: the root of a file system, or an object without a name.
    pub fn unlisted(parent: Option<Arc<Self>>, name: &[u8], inode: Arc<dyn Inode>) -> Arc<Self> {
        Arc::new(Self {
            kind: inode.kind(),
            inode,
            mounts: AtomicU32::new(0),
            awaits_name: AtomicBool::new(false),
            deletion_watches: OnceLock::new(),
            id: OnceLock::new(),
            link: RwLock::new(ParentLink { parent, name: Name::from_slice(name) }),
            children: RwLock::default(),
            deleted: AtomicBool::new(false),
        })
    }

    pub fn child(&self, name: &[u8]) -> Option<Arc<Self>> {
        self.children.read().get(name)?.upgrade()
    }

    /// The dentry of `name`, which the file system has just said is `inode`.
    pub fn adopt(self: &Arc<Self>, name: &[u8], inode: Arc<dyn Inode>) -> Arc<Self> {
        let mut children = self.children.write();
        let known = children.get(name).and_then(Weak::upgrade);
        if let Some(known) = known.as_ref().filter(|known| same_inode(&known.inode, &inode)) {
            return known.clone();
        }
        let child = Self::unlisted(Some(self.clone()), name, inode);
        children.insert(Name::from_slice(name), Arc::downgrade(&child));
        drop(children);
        child
    }

    pub fn parent(&self) -> Option<Arc<Self>> {
        self.link.read().parent.clone()
    }

    pub fn parent_and_name(&self) -> (Option<Arc<Self>>, Name) {
        let link = self.link.read();
        (link.parent.clone(), link.name.clone())
    }

    /// This dentry, then its parent, and so on up to the root of the file system.
    pub fn ancestry(self: &Arc<Self>) -> impl Iterator<Item = Arc<Self>> + use<> {
        std::iter::successors(Some(self.clone()), |dentry| dentry.parent())
    }

    pub fn is_within(self: &Arc<Self>, directory: &Arc<dyn Inode>) -> bool {
        self.ancestry().any(|dentry| same_inode(&dentry.inode, directory))
    }

    pub fn mount_point_id(&self, vfs: &Vfs) -> ObjectId {
        *self.id.get_or_init(|| vfs.ids.next())
    }

    pub fn is_covered(&self) -> bool {
        self.mounts.load(Relaxed) > 0
    }

    pub fn is_deleted(&self) -> bool {
        self.deleted.load(Relaxed)
    }

    pub fn mark_deleted(&self) {
        self.deleted.store(true, Relaxed);
    }

    /// Removes `name` from this directory's children, and returns its dentry if that is alive and refers to `inode`.
    pub fn take_child(&self, name: &[u8], inode: &Arc<dyn Inode>) -> Option<Arc<Self>> {
        let mut children = self.children.write();
        let child = children.get(name)?.upgrade()?;
        let matches = same_inode(&child.inode, inode);
        if matches {
            children.remove(name);
        }
        drop(children);
        matches.then_some(child)
    }

    /// Gives a new name to what `take_child` returned.
    pub fn move_to(self: &Arc<Self>, parent: &Arc<Self>, name: &[u8]) {
        let link = ParentLink { parent: Some(parent.clone()), name: Name::from_slice(name) };
        let _old = std::mem::replace(&mut *self.link.write(), link);
        parent.children.write().insert(Name::from_slice(name), Arc::downgrade(self));
    }

    /// If the host has renamed this directory, moves the dentry to the new parent and name.
    pub fn follow_host_rename(self: &Arc<Self>, vfs: &Vfs) {
        let Some(parent_entry) = self.inode.parent_entry() else { return };
        let (Some(parent), name) = self.parent_and_name() else { return };
        if same_inode(&parent.inode, &parent_entry.directory) && *name == *parent_entry.name
            || self.is_deleted()
        {
            return;
        }
        let _guard = vfs.reparenting.lock();
        let entries = std::iter::successors(self.inode.parent_entry(), |parent_entry| {
            parent_entry.directory.parent_entry()
        });
        let entries: Vec<_> = entries.take(PATH_MAX).collect();
        let (Some(mut new_parent), Some(top)) = (self.ancestry().last(), entries.last()) else { return };
        if !same_inode(&new_parent.inode, &top.directory) {
            return;
        }
        for pair in entries.windows(2).rev() {
            new_parent = new_parent.adopt(&pair[1].name, pair[0].directory.clone());
        }
        if !new_parent.is_within(&self.inode) {
            parent.take_child(&name, &self.inode);
            self.move_to(&new_parent, &entries[0].name);
        }
    }

    fn leave_parent(&mut self) -> Option<Arc<Self>> {
        if let Some(watches) = self.deletion_watches.take() {
            watches.deleted(self.inode.id());
        }
        let link = self.link.get_mut();
        let parent = link.parent.take()?;
        let mut siblings = parent.children.write();
        if siblings.get(&link.name).is_some_and(|entry| entry.strong_count() == 0) {
            siblings.remove(&link.name);
        }
        drop(siblings);
        Some(parent)
    }
}

impl Drop for Dentry {
    /// Iterative, because a guest can nest directories deeply enough to overflow the stack.
    fn drop(&mut self) {
        let mut next = self.leave_parent();
        while let Some(mut ancestor) = next.and_then(Arc::into_inner) {
            next = ancestor.leave_parent();
        }
    }
}
