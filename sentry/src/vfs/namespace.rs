//! A mount namespace: its tree of mounts, and the operations that change it.

use super::dentry::Dentry;
use super::propagation::{Propagation, followers, graft};
use super::{Mount, Vfs, VfsPath, anon};
use crate::auth::UserNamespace;
use crate::auth::{NamespaceKind, NsCommon};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::file::{FileKind, MountFlags};
use hashbrown::HashSet;
use platform::sync::MutexGuard;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub struct MountNamespace {
    pub ns: NsCommon,
    /// An empty directory that the real root covers, so that the root is a mount like any other.
    pub(super) base: Arc<Mount>,
}

/// Pairs of a mount and its copy, parents first.
pub(super) type Copies = Vec<(Arc<Mount>, Arc<Mount>)>;

/// Copies the mount of `from`, with that as its root, and the mounts below it that `wanted` accepts.
pub(super) fn copy_tree(
    task: &dyn VfsCaller,
    from: &VfsPath,
    wanted: impl Fn(&Mount) -> bool,
) -> SysResult<Copies> {
    let mut copies = vec![(from.mount.clone(), from.mount.duplicate(task, from.dentry.clone())?)];
    let mut next = 0;
    while let Some((original, copy)) = copies.get(next).cloned() {
        for (child, dentry) in original.children() {
            if !dentry.is_within(&copy.root.inode) {
                continue;
            }
            if wanted(&child) {
                let child_copy = child.duplicate(task, child.root.clone())?;
                child_copy.attach(VfsPath { mount: copy.clone(), dentry });
                copies.push((child, child_copy));
            } else if child.is_pinned() {
                return err(EINVAL);
            }
        }
        next += 1;
    }
    Ok(copies)
}

fn check_mount_point(target: &VfsPath, kind: FileKind) -> SysResult<()> {
    if target.dentry.is_deleted() {
        return err(ENOENT);
    }
    if (kind == FileKind::Directory) == target.is_directory() { Ok(()) } else { err(ENOTDIR) }
}

fn is_bindable(mount: &Mount) -> bool {
    !mount.flags().contains(MountFlags::UNBINDABLE)
}

/// Such a mount is never copied to another namespace.
pub(super) fn holds_namespace(mount: &Mount) -> bool {
    mount.fs().held_mount_namespace().is_some()
}

fn has_shared_parent(mount: &Mount) -> bool {
    mount.mount_point().is_some_and(|point| point.mount.is_shared())
}

impl MountNamespace {
    pub(super) fn initial(vfs: &'static Vfs, owner: &Arc<UserNamespace>) -> Arc<Self> {
        Arc::new(Self {
            ns: NsCommon::initial(NamespaceKind::Mount, owner),
            base: anon::empty_mount(vfs, owner),
        })
    }

    pub(super) fn vfs(&self) -> &'static Vfs {
        self.base.vfs
    }

    pub fn root(&self) -> VfsPath {
        self.base.root().topmost()
    }

    pub fn listen(&self) -> Box<dyn super::Pollable> {
        self.base.listen()
    }

    /// Keeps guests from unmounting the namespace's current mounts or loosening their flags. The guest's root may clear
    /// `nosuid`, which protects only that root. runc does so when it makes a volume read-only.
    pub fn lock_down(&self) {
        for mount in self.base.subtree() {
            mount.lock_down();
            mount.inherited_flags.lock().iter_mut().for_each(|flags| flags.remove(MountFlags::NOSUID));
        }
    }

    pub fn mount_of(&self, device: abi::file::DeviceId) -> Option<Arc<Mount>> {
        self.base.subtree().into_iter().find(|mount| mount.root.inode.id().device == device)
    }

    /// Locks the mount tree. `EINVAL` unless all of `places` are in this namespace.
    fn lock_for(&self, places: &[&VfsPath]) -> SysResult<MutexGuard<'_, ()>> {
        let guard = self.vfs().mount_lock.lock();
        let held = |place: &&VfsPath| place.mount.ancestry().any(|mount| Arc::ptr_eq(&mount, &self.base));
        if places.iter().all(held) { Ok(guard) } else { err(EINVAL) }
    }

    /// Like `lock_for`, but the place may also be in a tree that waits to be attached.
    fn lock_for_tree(&self, place: &VfsPath) -> SysResult<MutexGuard<'_, ()>> {
        let guard = self.vfs().mount_lock.lock();
        let top = place.mount.ancestry().last();
        if top.is_some_and(|top| Arc::ptr_eq(&top, &self.base) || top.is_attachable()) {
            Ok(guard)
        } else {
            err(EINVAL)
        }
    }

    pub(super) fn covers(&self, dentry: &Arc<Dentry>) -> bool {
        dentry.is_covered() && self.base.subtree().iter().any(|mount| mount.child_at(dentry).is_some())
    }

    pub(super) fn copy(&self, task: &dyn VfsCaller, ns: NsCommon) -> SysResult<(Arc<Self>, Copies)> {
        let _guard = self.vfs().mount_lock.lock();
        let copies = copy_tree(task, &self.base.root(), |mount| !holds_namespace(mount))?;
        if ns.owner() != self.ns.owner() {
            for (_, copy) in &copies {
                copy.lock_down();
                copy.make_slave(task, true)?;
            }
        }
        Ok((Arc::new(Self { ns, base: copies[0].1.clone() }), copies))
    }

    /// A less privileged namespace may have a new /proc or /sys only if it can see all of one already, and may
    /// write to it only if it can write to that one.
    pub fn check_mount_too_revealing(&self, task: &dyn VfsCaller, new: &Mount) -> SysResult<()> {
        let is_shown = |read_only| {
            let is_like =
                |old: &Arc<Mount>| old.fs().name() == new.fs().name() && old.shows_all(task, read_only);
            self.base.subtree().iter().any(is_like)
        };
        if !matches!(new.fs().name(), "proc" | "sysfs") || self.ns.owner().is_initial() || is_shown(false) {
            return Ok(());
        }
        new.lock_flags();
        // Only the mount's own flag is locked. The file system's could be cleared later.
        if new.flags().contains(MountFlags::RDONLY) && is_shown(true) { Ok(()) } else { err(EPERM) }
    }

    /// A namespace may hold the files only of later ones, so that none keeps itself alive.
    fn may_hold(&self, tree: &Arc<Mount>) -> bool {
        tree.subtree()
            .iter()
            .filter_map(|mount| mount.fs().held_mount_namespace())
            .all(|it| it > self.ns.number)
    }

    pub fn attach(&self, task: &dyn VfsCaller, mount: &Arc<Mount>, target: VfsPath) -> SysResult<()> {
        let _guard = self.lock_for(&[&target])?;
        check_mount_point(&target, mount.root.kind)?;
        if self.may_hold(mount) { graft(task, mount, target) } else { err(EINVAL) }
    }

    pub fn bind(
        &self,
        task: &dyn VfsCaller,
        source: &VfsPath,
        target: VfsPath,
        recursive: bool,
    ) -> SysResult<Arc<Mount>> {
        let mount = self.clone_tree(task, source, recursive)?;
        if source.dentry.is_deleted() {
            return err(ENOENT);
        }
        self.attach(task, &mount, target).map(|()| mount)
    }

    /// A bind mount of `source` that is not attached yet.
    pub fn clone_tree(
        &self,
        task: &dyn VfsCaller,
        source: &VfsPath,
        recursive: bool,
    ) -> SysResult<Arc<Mount>> {
        let mount = if let Some(fs) = source.inode().clone().own_file_system() {
            Mount::new(task, fs.clone(), fs.name().as_bytes(), MountFlags::empty())?
        } else {
            let _guard = self.lock_for(&[source])?;
            if !is_bindable(&source.mount) {
                return err(EINVAL);
            }
            copy_tree(task, source, |mount| recursive && is_bindable(mount))?.swap_remove(0).1
        };
        mount.is_pinned.store(false, Relaxed);
        mount.allow_attachment();
        Ok(mount)
    }

    /// The same place on a mount of its own, which is never attached and receives no mounts. As for a bind mount, it is
    /// `EINVAL` if that would uncover what a pinned mount hides.
    pub fn clone_private(&self, task: &dyn VfsCaller, source: &VfsPath) -> SysResult<VfsPath> {
        let _guard = self.lock_for(&[source])?;
        if !is_bindable(&source.mount) {
            return err(EINVAL);
        }
        let mount = copy_tree(task, source, |_| false)?.swap_remove(0).1;
        mount.leave_group();
        Ok(mount.root())
    }

    /// mount_setattr(2): changes the flags of every mount, or of none.
    pub fn change_flags(
        &self,
        target: &VfsPath,
        recursive: bool,
        change: impl Fn(MountFlags) -> MountFlags,
    ) -> SysResult<()> {
        let _guard = self.lock_for_tree(target)?;
        let top = target.as_mount_root()?;
        let mounts = if recursive { top.subtree() } else { vec![top.clone()] };
        for mount in &mounts {
            let flags = change(mount.flags());
            if !mount.may_take_flags(flags) {
                return err(EPERM);
            }
            if flags.contains(MountFlags::RDONLY) && mount.writers.load(Relaxed) > 0 {
                return err(EBUSY);
            }
        }
        mounts.iter().for_each(|mount| mount.set_flags(change(mount.flags())));
        top.announce_change();
        Ok(())
    }

    /// Sets a mount's flags; with `whole`, also whether its file system is read-only everywhere.
    pub fn remount(&self, target: &VfsPath, flags: MountFlags, whole: bool) -> SysResult<()> {
        let _guard = self.lock_for(&[target])?;
        let mount = target.as_mount_root()?;
        if !mount.may_take_flags(flags) {
            return err(EPERM);
        }
        let read_only = flags.contains(MountFlags::RDONLY);
        if whole {
            mount.set_fs_read_only(read_only)?;
        } else if read_only && mount.writers.load(Relaxed) > 0 {
            return err(EBUSY);
        }
        mount.set_flags(flags | mount.flags() & MountFlags::UNBINDABLE);
        self.base.announce_change();
        Ok(())
    }

    pub fn set_propagation(
        &self,
        task: &dyn VfsCaller,
        target: &VfsPath,
        kind: Propagation,
        recursive: bool,
    ) -> SysResult<()> {
        let _guard = self.lock_for_tree(target)?;
        let top = target.as_mount_root()?;
        for mount in if recursive { top.subtree() } else { vec![top.clone()] } {
            match kind {
                Propagation::Shared => mount.make_shared(task)?,
                Propagation::Slave => {
                    mount.make_slave(task, false)?;
                    continue;
                }
                Propagation::Private | Propagation::Unbindable => mount.leave_group(),
            }
            let mut flags = mount.flags();
            flags.set(MountFlags::UNBINDABLE, kind == Propagation::Unbindable);
            mount.set_flags(flags);
        }
        Ok(())
    }

    /// With `beneath`, the mount goes under the topmost one at `target`.
    pub fn move_mount(
        &self,
        task: &dyn VfsCaller,
        source: &VfsPath,
        target: VfsPath,
        beneath: bool,
    ) -> SysResult<()> {
        let _guard = self.lock_for(&[&target])?;
        let (mount, target) = (source.as_mount_root()?, target.topmost());
        let is_here = mount.ancestry().skip(1).any(|above| Arc::ptr_eq(&above, &self.base));
        if !is_here && !mount.is_attachable()
            || mount.is_pinned()
            || source.is_directory() != target.is_directory()
            || has_shared_parent(mount)
            || target.mount.is_shared() && !mount.subtree().iter().all(|mount| is_bindable(mount))
        {
            return err(EINVAL);
        }
        check_mount_point(&target, source.kind())?;
        if target.mount.ancestry().any(|above| Arc::ptr_eq(&above, mount)) {
            return err(if beneath && Arc::ptr_eq(&target.mount, mount) { EINVAL } else { ELOOP });
        }
        if !self.may_hold(mount) {
            return err(ELOOP);
        }
        if !beneath {
            return graft(task, mount, target);
        }
        let top = target.as_mount_root()?;
        let point =
            top.mount_point().filter(|point| !Arc::ptr_eq(&point.mount, &self.base)).or_errno(EINVAL)?;
        if top.is_pinned()
            || Arc::ptr_eq(top, task.fs().root().mount())
            || mount.child_at(&mount.root).is_some()
            || mount.ancestry().any(|above| Arc::ptr_eq(&above, top))
        {
            return err(EINVAL);
        }
        if point.mount.is_shared() {
            return Err(unsupported("MOVE_MOUNT_BENEATH within a shared mount", EINVAL));
        }
        mount.detach();
        mount.attach_beneath(top, point);
        self.base.announce_change();
        Ok(())
    }

    /// Unless `lazy`, a mount that is in use gives `EBUSY`.
    pub fn unmount(&self, task: &dyn VfsCaller, target: VfsPath, lazy: bool) -> SysResult<()> {
        let target = target.topmost();
        let _guard = self.lock_for(&[&target])?;
        let mount = target.as_mount_root()?;
        if Arc::ptr_eq(mount, &self.base) || mount.is_pinned() {
            return err(EINVAL);
        }
        let is_used = |mount: &Arc<Mount>| mount.users.load(SeqCst) > 0;
        let followers = followers(mount);
        if !lazy && (is_used(mount) || !mount.children().is_empty() || followers.iter().any(is_used)) {
            return err(EBUSY);
        }
        let ids: HashSet<_> = followers.iter().map(|follower| follower.id).collect();
        for follower in followers {
            follower.leave_group();
            let Some(parent) = follower.mount_point().map(|point| point.mount) else { continue };
            if !follower.is_pinned() || !ids.contains(&parent.id) {
                follower.detach();
                parent.announce_change();
            }
        }
        for mount in mount.subtree() {
            mount.leave_group();
            if !mount.is_pinned() {
                mount.detach();
            }
            if mount.super_block.mounts.load(SeqCst) == 1 && !mount.fs().outlives_mounts() {
                task.vfs().watches.unmounted(mount.root.inode.id().device);
            }
        }
        self.base.announce_change();
        Ok(())
    }

    /// pivot_root(2): mounts `new_root` where `root` is mounted, and moves `root` to `put_old`.
    pub fn pivot(&self, root: &VfsPath, new_root: &VfsPath, put_old: VfsPath) -> SysResult<()> {
        let put_old = put_old.topmost();
        let _guard = self.lock_for(&[root, new_root, &put_old])?;
        if new_root.dentry.is_deleted() || put_old.dentry.is_deleted() {
            return err(ENOENT);
        }
        if [new_root, &put_old].iter().any(|place| Arc::ptr_eq(&place.mount, &root.mount)) {
            return err(EBUSY);
        }
        let (old, new) = (root.as_mount_root()?, new_root.as_mount_root()?);
        let root_point = old.mount_point().or_errno(EINVAL)?;
        let would_propagate = put_old.mount.is_shared() || has_shared_parent(new) || has_shared_parent(old);
        if would_propagate || new.is_pinned() || !put_old.is_beneath(new_root) || !new_root.is_beneath(root) {
            return err(EINVAL);
        }
        new.is_pinned.store(old.is_pinned.swap(false, Relaxed), Relaxed);
        new.detach();
        old.detach();
        new.attach(root_point);
        old.attach(put_old);
        self.base.announce_change();
        Ok(())
    }
}
