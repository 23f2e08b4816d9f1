//! User namespaces, and capability checks relative to them.

use super::id_map::{self, Extent, IdMap};
use super::ns_common::COST;
use super::ucounts::{Ucount, Ucounts};
use super::{Credentials, IdKind, Ids, MAX_DEPTH, NamespaceKind};
use crate::base::{Budget, Charge};
use abi::{Gid, Uid, capability::Caps, errno::*};
use platform::sync::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Where Linux starts the inode numbers of namespaces.
const FIRST_NEW_NUMBER: u64 = 0xf000_0000;

pub struct UserNamespace {
    /// The namespace's inode number.
    pub number: u64,
    pub(super) parent: Option<Arc<Self>>,
    /// For a new namespace of any kind. All user namespaces of a sandbox share it.
    pub(super) next_number: Arc<AtomicU64>,
    pub uids: IdMap,
    pub gids: IdMap,
    /// This user has every capability in it, from the parent.
    pub creator: Uid,
    /// Without this, its root could write file capabilities for the parent's.
    pub(super) creator_could_set_file_capabilities: bool,
    /// Held while a map is written, too.
    pub(super) allows_setgroups: Mutex<bool>,
    pub ucounts: Ucounts,
    pub(super) _ucount: Option<Ucount>,
    pub(super) _charge: Option<Charge>,
}

impl UserNamespace {
    pub fn initial() -> Arc<Self> {
        Arc::new(Self {
            number: NamespaceKind::User.initial_number(),
            parent: None,
            next_number: Arc::new(FIRST_NEW_NUMBER.into()),
            uids: IdMap::identity(),
            gids: IdMap::identity(),
            creator: 0,
            creator_could_set_file_capabilities: true,
            allows_setgroups: true.into(),
            ucounts: Ucounts::default(),
            _ucount: None,
            _charge: None,
        })
    }

    pub fn new(budget: &Arc<Budget>, who: &Credentials, is_chrooted: bool) -> SysResult<Arc<Self>> {
        if who.namespace.ancestry().count() > MAX_DEPTH + 1 {
            return err(ENOSPC);
        }
        // With its new capabilities a task could leave a chroot.
        if is_chrooted || !who.namespace.maps(who.uid.effective, who.gid.effective) {
            return err(EPERM);
        }
        Ok(Arc::new(Self {
            ucounts: Ucounts::default(),
            _ucount: Some(Ucount::new(&who.namespace, who.uid.effective, NamespaceKind::User)?),
            _charge: Some(budget.charge(COST).or_errno(ENOSPC)?),
            number: who.namespace.next_namespace_number(),
            parent: Some(who.namespace.clone()),
            next_number: who.namespace.next_number.clone(),
            uids: IdMap::default(),
            gids: IdMap::default(),
            creator: who.uid.effective,
            creator_could_set_file_capabilities: who.effective.contains(Caps::SETFCAP),
            allows_setgroups: who.namespace.allows_setgroups().into(),
        }))
    }

    pub(super) fn next_namespace_number(&self) -> u64 {
        self.next_number.fetch_add(1, Relaxed)
    }

    pub fn parent(&self) -> Option<&Arc<Self>> {
        self.parent.as_ref()
    }

    pub fn is_initial(&self) -> bool {
        self.parent().is_none()
    }

    /// This namespace, its parent, and so on.
    pub(super) fn ancestry(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |it| it.parent().map(|parent| &**parent))
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.ancestry().any(|it| it == other)
    }

    /// Whether this lies in a child of `parent` that `user` made.
    pub fn is_owned_by_user_in(&self, parent: &Self, user: Uid) -> bool {
        self.ancestry().any(|it| it.creator == user && it.parent().is_some_and(|it| **it == *parent))
    }

    pub fn map(&self, kind: IdKind) -> &IdMap {
        if kind == IdKind::User { &self.uids } else { &self.gids }
    }

    pub fn maps(&self, uid: Uid, gid: Gid) -> bool {
        self.is_initial() || self.uids.to_namespace_id(uid).and(self.gids.to_namespace_id(gid)).is_some()
    }

    pub fn is_root(&self, uid: Uid) -> bool {
        self.uids.to_kernel_id(0) == Some(uid)
    }

    pub fn allows_setgroups(&self) -> bool {
        *self.allows_setgroups.lock()
    }

    /// A denial is permanent, and must come before the gid map is written.
    pub fn allow_setgroups(&self, allow: bool) -> SysResult<()> {
        let mut allowed = self.allows_setgroups.lock();
        let possible = if allow { *allowed } else { self.gids.extents().is_empty() };
        *allowed = if possible { allow } else { return err(EPERM) };
        Ok(())
    }

    /// The text of a `uid_map` or `gid_map`, for a reader in `viewer`.
    pub fn describe_map(&self, kind: IdKind, viewer: &Self) -> String {
        let viewer = self.parent().filter(|_| viewer == self).map_or(viewer, |parent| parent);
        let line = |&Extent { inside, outside, count }| {
            format!(
                "{inside:10} {:10} {count:10}\n",
                viewer.map(kind).to_namespace_id(outside).unwrap_or(u32::MAX)
            )
        };
        self.map(kind).extents().iter().map(line).collect()
    }

    /// The opener of the file counts too, so that a privileged program cannot be tricked into the write.
    pub fn set_map(
        &self,
        kind: IdKind,
        text: &[u8],
        opener: &Credentials,
        writer: &Credentials,
    ) -> SysResult<()> {
        let parent = self.parent().or_errno(EPERM)?;
        let allows_setgroups = self.allows_setgroups.lock();
        let is_from_inside = *opener.namespace == *self;
        if !is_from_inside && opener.namespace != *parent || !self.map(kind).extents().is_empty() {
            return err(EPERM);
        }
        opener.require_in(self, Caps::SYS_ADMIN)?;
        let mut extents = id_map::parse(text).or_errno(EINVAL)?;
        let may_map_root = match is_from_inside {
            true => self.creator_could_set_file_capabilities,
            false => opener.has_in(parent, Caps::SETFCAP),
        };
        if kind == IdKind::User && !may_map_root && extents.iter().any(|extent| extent.outside == 0) {
            return err(EPERM);
        }
        for extent in &mut extents {
            extent.outside =
                parent.map(kind).range_to_kernel_id(extent.outside, extent.count).or_errno(EPERM)?;
        }
        let maps_only_creator = opener.uid.effective == self.creator
            && (kind == IdKind::User || !*allows_setgroups)
            && matches!(extents[..], [Extent { outside, count: 1, .. }] if outside == opener.ids(kind).effective);
        if !maps_only_creator {
            let capability = if kind == IdKind::User { Caps::SETUID } else { Caps::SETGID };
            opener.require_in(parent, capability).and(writer.require_in(parent, capability))?;
        }
        self.map(kind).0.set(extents.into()).or_errno(EPERM)
    }
}

impl PartialEq for UserNamespace {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Credentials {
    pub fn ids(&self, kind: IdKind) -> Ids {
        if kind == IdKind::User { self.uid } else { self.gid }
    }

    /// For what belongs to `namespace`.
    pub fn has_in(&self, namespace: &UserNamespace, capability: Caps) -> bool {
        self.effective.contains(capability) && namespace.is_within(&self.namespace)
            || namespace.is_owned_by_user_in(&self.namespace, self.uid.effective)
    }

    pub fn require_in(&self, namespace: &UserNamespace, capability: Caps) -> SysResult<()> {
        if self.has_in(namespace, capability) { Ok(()) } else { err(EPERM) }
    }

    /// For what concerns only the task's own user namespace.
    pub fn require_locally(&self, capability: Caps) -> SysResult<()> {
        self.require_in(&self.namespace, capability)
    }

    /// For a file, or the like, with this owner.
    pub fn has_over(&self, uid: Uid, gid: Gid, capability: Caps) -> bool {
        self.effective.contains(capability) && self.namespace.maps(uid, gid)
    }

    /// The credentials of a task that has just entered `namespace`.
    pub fn entering(&self, namespace: Arc<UserNamespace>) -> Self {
        let (all, none) = (Caps::all(), Caps::empty());
        Self {
            namespace,
            effective: all,
            permitted: all,
            bounding: all,
            inheritable: none,
            ambient: none,
            secure_bits: 0,
            ..self.clone()
        }
    }
}
