//! Shared and slave mounts. The tree of mounts must be locked.
//!
//! Events pass among the members of a shared group, and down to the groups whose master it is. A group that has
//! lost its members still passes them down, so nothing has to be relinked when a mount goes.

use super::namespace::{copy_tree, holds_namespace};
use super::{Mount, VfsPath};
use crate::base::Charge;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

const GROUP_COST: u64 = 256;
/// `fs.mount-max`, which here bounds the copies that one event makes.
const MAX_COPIES: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Propagation {
    Shared,
    Slave,
    Private,
    Unbindable,
}

pub(super) struct Group {
    pub id: u64,
    /// If false, the members are not peers, only slaves of the same master.
    pub is_shared: bool,
    pub master: Option<Arc<Group>>,
    /// How many times propagation to this group crosses into a less privileged namespace. A mount that propagates across
    /// such a boundary has its flags locked.
    pub confinement: u32,
    members: Mutex<BTreeMap<u32, Weak<Mount>>>,
    slaves: Mutex<BTreeMap<u64, Weak<Group>>>,
    _charge: Charge,
}

impl Group {
    fn new(
        task: &dyn VfsCaller,
        is_shared: bool,
        master: Option<Arc<Self>>,
        confinement: u32,
    ) -> SysResult<Arc<Self>> {
        Self::with_id(
            task,
            task.vfs().last_peer_group.fetch_add(1, Relaxed) + 1,
            is_shared,
            master,
            confinement,
        )
    }

    pub fn with_id(
        task: &dyn VfsCaller,
        id: u64,
        is_shared: bool,
        master: Option<Arc<Self>>,
        confinement: u32,
    ) -> SysResult<Arc<Self>> {
        let group = Arc::new(Self {
            _charge: task.budget().charge(GROUP_COST).or_errno(ENOSPC)?,
            id,
            is_shared,
            confinement,
            master,
            members: Mutex::default(),
            slaves: Mutex::default(),
        });
        if let Some(master) = &group.master {
            master.slaves.lock().insert(group.id, Arc::downgrade(&group));
        }
        Ok(group)
    }

    fn members(&self) -> Vec<Arc<Mount>> {
        self.members.lock().values().filter_map(Weak::upgrade).collect()
    }

    fn slaves(&self) -> Vec<Arc<Self>> {
        self.slaves.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// This group and every group that it propagates to, masters first, each with the index of its master.
    fn receivers(self: Arc<Self>) -> Vec<(Arc<Self>, Option<usize>)> {
        let (mut found, mut next) = (vec![(self, None)], 0);
        while let Some((group, _)) = found.get(next) {
            found.extend(group.slaves().into_iter().map(|slave| (slave, Some(next))));
            next += 1;
        }
        found
    }

    fn leave_master(&mut self) -> Option<Arc<Self>> {
        self.master.take().inspect(|master| _ = master.slaves.lock().remove(&self.id))
    }
}

impl Drop for Group {
    /// Iterative, because a guest can chain masters deeply enough to overflow the stack.
    fn drop(&mut self) {
        let mut next = self.leave_master();
        while let Some(mut master) = next.and_then(Arc::into_inner) {
            next = master.leave_master();
        }
    }
}

impl Mount {
    pub(super) fn group(&self) -> Option<Arc<Group>> {
        self.group.lock().clone()
    }

    fn shared_group(&self) -> Option<Arc<Group>> {
        self.group().filter(|group| group.is_shared)
    }

    pub(super) fn is_shared(&self) -> bool {
        self.shared_group().is_some()
    }

    pub(super) fn join(self: &Arc<Self>, group: Option<Arc<Group>>) {
        self.leave_group();
        if let Some(group) = &group {
            group.members.lock().insert(self.id, Arc::downgrade(self));
        }
        *self.group.lock() = group;
    }

    pub(super) fn leave_group(&self) {
        let old = self.group.lock().take();
        old.inspect(|group| _ = group.members.lock().remove(&self.id));
    }

    pub(super) fn make_shared(self: &Arc<Self>, task: &dyn VfsCaller) -> SysResult<()> {
        if !self.is_shared() {
            let (master, confinement) =
                self.group().map_or((None, 0), |old| (old.master.clone(), old.confinement));
            self.join(Some(Group::new(task, true, master, confinement)?));
        }
        Ok(())
    }

    /// `loses_privilege` is for a mount that comes into a less privileged namespace.
    pub(super) fn make_slave(self: &Arc<Self>, task: &dyn VfsCaller, loses_privilege: bool) -> SysResult<()> {
        if let Some(old) = self.group().filter(|old| old.is_shared || loses_privilege) {
            let confinement = old.confinement.saturating_add(loses_privilege.into());
            let master = if old.is_shared { Some(old) } else { old.master.clone() };
            self.join(Some(Group::new(task, false, master, confinement)?));
        }
        Ok(())
    }

    /// The ids of its peer group and of its master.
    pub(super) fn group_ids(&self) -> (Option<u64>, Option<u64>) {
        let Some(group) = self.group() else { return (None, None) };
        let mut masters = std::iter::successors(group.master.as_ref(), |master| master.master.as_ref());
        let master = masters.find(|master| !master.members.lock().is_empty());
        (group.is_shared.then_some(group.id), master.map(|master| master.id))
    }

    /// The mounts at the same mount point on each mount that this mount's parent propagates to.
    fn counterparts(&self) -> Vec<Arc<Self>> {
        let Some(point) = self.mount_point() else { return Vec::new() };
        let groups = point.mount.shared_group().map(Group::receivers).unwrap_or_default();
        let parents = groups.iter().flat_map(|(group, _)| group.members());
        let others = parents.filter(|parent| parent.id != point.mount.id);
        others.filter_map(|parent| parent.child_at(&point.dentry)).collect()
    }
}

/// The other mounts that are unmounted by propagation when `top` and its descendants are.
pub(super) fn followers(top: &Arc<Mount>) -> Vec<Arc<Mount>> {
    let tree = top.subtree();
    let leaders: BTreeSet<_> = top.counterparts().iter().map(|mount| mount.id).collect();
    let counterparts = tree.iter().flat_map(|mount| mount.counterparts());
    let mut going: BTreeMap<_, _> = counterparts.map(|mount| (mount.id, mount)).collect();
    tree.iter().for_each(|mount| _ = going.remove(&mount.id));
    let mut doubtful: Vec<_> = going.values().cloned().collect();
    while let Some(mount) = doubtful.pop() {
        let parent = mount.mount_point().map(|point| point.mount);
        let children: Vec<_> = mount.children().into_iter().map(|(child, _)| child).collect();
        let goes = |mount: &Arc<Mount>| going.contains_key(&mount.id);
        // Otherwise a guest could copy a tree, unmount the copy, and so uncover what the original hides.
        let is_held = mount.is_pinned() && !leaders.contains(&mount.id) && !parent.as_ref().is_some_and(goes);
        if (is_held || !children.iter().all(goes)) && going.remove(&mount.id).is_some() {
            doubtful.extend(parent.into_iter().chain(children).filter(|it| going.contains_key(&it.id)));
        }
    }
    going.into_values().collect()
}

/// Attaches `source` at `point`, and a copy wherever that propagates to. If it fails, nothing is attached or moved.
pub(super) fn graft(task: &dyn VfsCaller, source: &Arc<Mount>, point: VfsPath) -> SysResult<()> {
    let point = point.topmost();
    let copies = match point.mount.shared_group() {
        Some(peers) => copies_for(task, source, &point, peers)?,
        None => Vec::new(),
    };
    source.detach();
    for (mount, point) in [(source.clone(), point)].into_iter().chain(copies) {
        mount.attach(point);
        mount.announce_change();
    }
    Ok(())
}

fn copies_for(
    task: &dyn VfsCaller,
    source: &Arc<Mount>,
    point: &VfsPath,
    peers: Arc<Group>,
) -> SysResult<Vec<(Arc<Mount>, VfsPath)>> {
    let tree: BTreeMap<_, _> = source.subtree().into_iter().map(|mount| (mount.id, mount)).collect();
    let sees_point = |mount: &Arc<Mount>| {
        mount.id != point.mount.id
            && !tree.contains_key(&mount.id)
            && point.dentry.is_within(&mount.root.inode)
    };
    // All are listed first, since the copies may join these very groups.
    let list = |(group, master): (Arc<Group>, _)| {
        (group.members().into_iter().filter(sees_point).collect::<Vec<_>>(), group, master)
    };
    let origin = peers.confinement;
    let receivers: Vec<_> = peers.receivers().into_iter().map(list).collect();
    if receivers.iter().map(|(parents, ..)| parents.len().max(1) * tree.len()).sum::<usize>() > MAX_COPIES {
        return err(ENOSPC);
    }
    if holds_namespace(source) && receivers.iter().any(|(parents, ..)| !parents.is_empty()) {
        return err(EINVAL);
    }
    tree.values().try_for_each(|mount| mount.make_shared(task))?;

    // For each receiving group, the group that the copies of each mount of the tree join.
    let (mut levels, mut copies) = (Vec::<BTreeMap<u32, Option<Arc<Group>>>>::new(), Vec::new());
    for (parents, group, master) in receivers {
        let group_for = |mount: &Mount| match master.map(|index: usize| levels[index][&mount.id].clone()) {
            None => Ok(mount.group()),
            Some(master) => Group::new(task, group.is_shared, master, group.confinement).map(Some),
        };
        let level = tree.values().map(|mount| Ok((mount.id, group_for(mount)?)));
        let level = level.collect::<SysResult<BTreeMap<_, _>>>()?;
        for parent in parents {
            let pairs = copy_tree(task, &source.root(), |mount| !holds_namespace(mount))?;
            for (original, copy) in &pairs {
                copy.join(level[&original.id].clone());
                if group.confinement > origin {
                    copy.lock_down();
                }
            }
            pairs[0].1.is_pinned.store(false, Relaxed);
            copies.push((pairs[0].1.clone(), VfsPath { mount: parent, dentry: point.dentry.clone() }));
        }
        levels.push(level);
    }
    Ok(copies)
}
