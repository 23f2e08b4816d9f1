//! Mounts and superblocks.

use super::dentry::Dentry;
use super::mount_events::MountEvents;
use super::propagation::Group;
use super::{FileSystem, Vfs, VfsPath};
use crate::auth::UserNamespace;
use crate::base::{Charge, ObjectId};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::file::MountFlags;
use hashbrown::HashMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

/// What a mount is charged to the kernel's budget, with the names that it holds.
pub(super) const MOUNT_COST: u64 = 1024;

/// What all mounts of one file system share.
pub(super) struct SuperBlock {
    pub fs: Arc<dyn FileSystem>,
    /// What /proc/mounts shows as the device.
    pub source: Vec<u8>,
    /// The user namespace of the task that first mounted the file system.
    pub owner: Arc<UserNamespace>,
    pub read_only: AtomicBool,
    /// Files that are open for writing.
    pub writers: AtomicU32,
    /// How many mounts the file system has, attached or not.
    pub mounts: AtomicU32,
}

pub struct Mount {
    pub id: u32,
    pub(super) vfs: &'static Vfs,
    /// How many open files and `BusyPath`s refer to this mount.
    pub(super) users: AtomicU32,
    pub(super) super_block: Arc<SuperBlock>,
    pub(super) root: Arc<Dentry>,
    pub(super) writers: AtomicU32,
    flags: AtomicU64,
    /// The mount's flags when it came into a less privileged namespace, which may not loosen them.
    pub(super) inherited_flags: Mutex<Option<MountFlags>>,
    /// Like Linux's `MNT_LOCKED`: the mount came with its parent into a less privileged namespace, which may not uncover
    /// what lies beneath it.
    pub(super) is_pinned: AtomicBool,
    /// It comes from open_tree(2) or fsmount(2), and has never been attached.
    is_attachable: AtomicBool,
    /// The propagation group. `None` for a private mount.
    pub(super) group: Mutex<Option<Arc<Group>>>,
    pub(super) events: OnceLock<Arc<MountEvents>>,
    place: RwLock<Option<(Weak<Mount>, Arc<Dentry>)>>,
    /// By the `mount_point_id` of the dentry that each covers.
    children: RwLock<HashMap<ObjectId, Arc<Mount>>>,
    _charge: Option<Charge>,
}

impl Mount {
    /// A mount of a whole new file system, not yet attached.
    pub fn new(
        task: &dyn VfsCaller,
        fs: Arc<dyn FileSystem>,
        source: &[u8],
        flags: MountFlags,
    ) -> SysResult<Arc<Self>> {
        let charge = task.budget().charge(MOUNT_COST + source.len() as u64).or_errno(ENOSPC)?;
        Ok(Self::whole(task.vfs(), fs, source, flags, Some(charge), task.credentials().namespace.clone()))
    }

    pub(super) fn whole(
        vfs: &'static Vfs,
        fs: Arc<dyn FileSystem>,
        source: &[u8],
        flags: MountFlags,
        charge: Option<Charge>,
        owner: Arc<UserNamespace>,
    ) -> Arc<Self> {
        let root = Dentry::unlisted(None, b"", fs.root());
        let read_only = AtomicBool::new(flags.contains(MountFlags::RDONLY) || fs.is_always_read_only());
        let super_block =
            SuperBlock { fs, source: source.into(), owner, read_only, writers: 0.into(), mounts: 0.into() };
        Self::build(vfs, Arc::new(super_block), root, flags, charge)
    }

    /// Another mount, not yet attached, of `root` in the same file system.
    pub(super) fn duplicate(&self, task: &dyn VfsCaller, root: Arc<Dentry>) -> SysResult<Arc<Self>> {
        let charge = task.budget().charge(MOUNT_COST).or_errno(ENOSPC)?;
        let copy = Self::build(self.vfs, self.super_block.clone(), root, self.flags(), Some(charge));
        *copy.inherited_flags.lock() = *self.inherited_flags.lock();
        copy.is_pinned.store(self.is_pinned(), Relaxed);
        copy.join(self.group());
        Ok(copy)
    }

    fn build(
        vfs: &'static Vfs,
        super_block: Arc<SuperBlock>,
        root: Arc<Dentry>,
        flags: MountFlags,
        charge: Option<Charge>,
    ) -> Arc<Self> {
        Self::with_id(vfs, vfs.last_mount_id.fetch_add(1, Relaxed) + 1, super_block, root, flags, charge)
    }

    pub(super) fn with_id(
        vfs: &'static Vfs,
        id: u32,
        super_block: Arc<SuperBlock>,
        root: Arc<Dentry>,
        flags: MountFlags,
        charge: Option<Charge>,
    ) -> Arc<Self> {
        super_block.mounts.fetch_add(1, SeqCst);
        Arc::new(Self {
            id,
            vfs,
            users: 0.into(),
            super_block,
            root,
            writers: AtomicU32::new(0),
            flags: AtomicU64::new(flags.bits()),
            inherited_flags: Mutex::default(),
            is_pinned: AtomicBool::new(false),
            is_attachable: AtomicBool::new(false),
            group: Mutex::default(),
            events: OnceLock::new(),
            place: RwLock::default(),
            children: RwLock::default(),
            _charge: charge,
        })
    }

    /// The id of statmount(2).
    pub fn unique_id(&self) -> u64 {
        abi::mount::UNIQUE_ID_OFFSET + u64::from(self.id)
    }

    pub fn allow_attachment(&self) {
        self.is_attachable.store(true, Relaxed);
    }

    pub(super) fn is_attachable(&self) -> bool {
        self.is_attachable.load(Relaxed)
    }

    /// Sets whether the file system is read-only, under all of its mounts.
    pub fn set_fs_read_only(&self, read_only: bool) -> SysResult<()> {
        if read_only && self.super_block.writers.load(Relaxed) > 0 {
            return err(EBUSY);
        }
        if !read_only && self.fs().is_always_read_only() {
            return err(EROFS);
        }
        self.super_block.read_only.store(read_only, Relaxed);
        Ok(())
    }

    pub fn fs(&self) -> &dyn FileSystem {
        &*self.super_block.fs
    }

    pub fn shared_fs(&self) -> Arc<dyn FileSystem> {
        self.super_block.fs.clone()
    }

    /// The user namespace that the mount's file system belongs to.
    pub fn owner(&self) -> &UserNamespace {
        &self.super_block.owner
    }

    /// Keeps the mount's current `ro`, `nosuid`, `nodev`, `noexec` and atime flags from being cleared.
    pub(super) fn lock_flags(&self) {
        *self.inherited_flags.lock() = Some(self.flags());
    }

    /// Changes whether a mount is locked read-only. One that a guest has made so stays so.
    pub fn lock_read_only(&self, read_only: bool) {
        if let Some(locked) = self.inherited_flags.lock().as_mut()
            && locked.contains(MountFlags::RDONLY) != read_only
        {
            let mut flags = self.flags();
            [&mut flags, locked].into_iter().for_each(|it| it.set(MountFlags::RDONLY, read_only));
            self.set_flags(flags);
        }
    }

    /// Locks the flags and sets `is_pinned`, for a mount that comes into a less privileged namespace.
    pub(super) fn lock_down(&self) {
        self.lock_flags();
        self.is_pinned.store(true, Relaxed);
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.is_pinned.load(Relaxed)
    }

    /// Whether the mount exposes its whole file system: it is a mount of the root, pinned children cover only empty
    /// directories, and, unless `read_only`, it is not locked read-only.
    pub(super) fn shows_all(&self, task: &dyn VfsCaller, read_only: bool) -> bool {
        let is_empty = |point: &Dentry| {
            point.inode.as_directory().is_some_and(|it| it.list(task).is_ok_and(|all| all.is_empty()))
        };
        self.root.inode.id() == self.fs().root().id()
            && (read_only || self.inherited_flags.lock().is_none_or(|old| !old.contains(MountFlags::RDONLY)))
            && self.children().iter().all(|(child, point)| !child.is_pinned() || is_empty(point))
    }

    pub(super) fn may_take_flags(&self, new: MountFlags) -> bool {
        let limits = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        let times = MountFlags::NOATIME | MountFlags::NODIRATIME | MountFlags::RELATIME;
        self.inherited_flags.lock().is_none_or(|old| new.contains(old & limits) && new & times == old & times)
    }

    pub fn flags(&self) -> MountFlags {
        MountFlags::from_bits_retain(self.flags.load(Relaxed))
    }

    pub fn set_flags(&self, flags: MountFlags) {
        self.flags.store(flags.bits(), Relaxed);
    }

    pub fn is_read_only(&self) -> bool {
        self.flags().contains(MountFlags::RDONLY) || self.super_block.read_only.load(Relaxed)
    }

    pub fn check_writable(&self) -> SysResult<()> {
        if self.is_read_only() { err(EROFS) } else { Ok(()) }
    }

    pub fn root(self: &Arc<Self>) -> VfsPath {
        VfsPath { mount: self.clone(), dentry: self.root.clone() }
    }

    /// The path that this mount covers.
    pub(super) fn mount_point(&self) -> Option<VfsPath> {
        let place = self.place.read();
        let (parent, dentry) = place.as_ref()?;
        Some(VfsPath { mount: parent.upgrade()?, dentry: dentry.clone() })
    }

    /// This mount, then its parent mount, and so on.
    pub(super) fn ancestry(self: &Arc<Self>) -> impl Iterator<Item = Arc<Self>> + use<> {
        std::iter::successors(Some(self.clone()), |mount| Some(mount.mount_point()?.mount))
    }

    pub(super) fn child_at(&self, dentry: &Arc<Dentry>) -> Option<Arc<Self>> {
        if dentry.is_covered() {
            self.children.read().get(&dentry.mount_point_id(self.vfs)).cloned()
        } else {
            None
        }
    }

    /// The child mounts, oldest first, each with the dentry that it covers.
    pub(super) fn children(&self) -> Vec<(Arc<Self>, Arc<Dentry>)> {
        let mut children: Vec<_> = self.children.read().values().cloned().collect();
        children.sort_by_key(|child| child.id);
        children.into_iter().filter_map(|child| Some((child.clone(), child.mount_point()?.dentry))).collect()
    }

    /// This mount and all its descendants, parents first.
    pub(super) fn subtree(self: &Arc<Self>) -> Vec<Arc<Self>> {
        let (mut found, mut pending) = (Vec::new(), vec![self.clone()]);
        while let Some(mount) = pending.pop() {
            pending.extend(mount.children().into_iter().rev().map(|(child, _)| child));
            found.push(mount);
        }
        found
    }

    /// Attaches a detached mount on top of whatever covers `point`.
    pub(super) fn attach(self: &Arc<Self>, point: VfsPath) {
        let VfsPath { mount, dentry } = point.topmost();
        self.is_attachable.store(false, Relaxed);
        *self.place.write() = Some((Arc::downgrade(&mount), dentry.clone()));
        mount.children.write().insert(dentry.mount_point_id(self.vfs), self.clone());
        dentry.mounts.fetch_add(1, Relaxed);
    }

    /// Attaches a detached mount where `top` is, with `top` on its root. No walk finds neither of them there.
    pub(super) fn attach_beneath(self: &Arc<Self>, top: &Arc<Self>, VfsPath { mount, dentry }: VfsPath) {
        self.is_attachable.store(false, Relaxed);
        *self.place.write() = Some((Arc::downgrade(&mount), dentry.clone()));
        top.attach(self.root());
        mount.children.write().insert(dentry.mount_point_id(self.vfs), self.clone());
    }

    pub(super) fn detach(self: &Arc<Self>) {
        let Some((parent, dentry)) = self.place.write().take() else { return };
        dentry.mounts.fetch_sub(1, Relaxed);
        if let Some(parent) = parent.upgrade() {
            parent.children.write().remove(&dentry.mount_point_id(self.vfs));
        }
    }
}

impl Drop for Mount {
    /// Iterative, because a guest can nest mounts deeply enough to overflow the stack.
    fn drop(&mut self) {
        self.super_block.mounts.fetch_sub(1, SeqCst);
        self.leave_group();
        let mut orphans: Vec<_> = self.children.get_mut().drain().map(|(_, child)| child).collect();
        while let Some(orphan) = orphans.pop() {
            orphan.detach();
            // One that is still in use keeps its pinned children, or what they cover would show.
            orphans
                .extend(orphan.children.write().extract_if(|_, it| !it.is_pinned()).map(|(_, child)| child));
            if let Some(mut unused) = Arc::into_inner(orphan) {
                orphans.extend(unused.children.get_mut().drain().map(|(_, child)| child));
            }
        }
    }
}
