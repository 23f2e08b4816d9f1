//! Keys, ids and permissions, which the three kinds of System V object share.

use crate::base::Charge;
use crate::ipc::IpcCaller;
use crate::prelude::*;
use crate::vfs::Access;
use abi::ipc::{CREAT, EXCL, IpcPermissions, PRIVATE};
use hashbrown::HashMap;
use std::collections::BTreeMap;

/// An id is an index below this, plus a multiple of it that tells the index's uses apart.
pub(super) const INDEXES: i32 = 1 << 15;
pub(super) const COST: u64 = 512;

pub struct Table<T> {
    pub(super) entries: BTreeMap<i32, Entry<T>>,
    pub(super) ids_by_key: HashMap<i32, i32>,
    pub(super) next_index: i32,
    pub(super) sequence: u16,
    /// The id that the next object is to have, if that is free: `kernel.msg_next_id` and its kin.
    pub wanted_id: Option<i32>,
}

pub struct Entry<T> {
    pub id: i32,
    /// With the kernel's ids.
    pub permissions: IpcPermissions,
    pub changed: i64,
    pub object: T,
    pub(super) _charge: Charge,
}

/// How a request for an object's status names it.
#[derive(Clone, Copy)]
pub enum StatTarget {
    Id(i32),
    Index(i32),
    /// No permission is needed.
    AnyIndex(i32),
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            ids_by_key: HashMap::new(),
            next_index: 0,
            sequence: 0,
            wanted_id: None,
        }
    }
}

pub(super) fn is_privileged(task: &dyn IpcCaller, capability: Caps) -> bool {
    task.require_over(&task.ipc().ns, capability).is_ok()
}

impl<T> Entry<T> {
    pub(super) fn check(&self, task: &dyn IpcCaller, access: Access) -> SysResult<()> {
        let (who, it) = (task.credentials(), &self.permissions);
        let granted = match () {
            () if self.is_owned_by(task) => it.mode >> 6,
            () if who.in_group(it.gid) || who.in_group(it.creator_gid) => it.mode >> 3,
            () => it.mode,
        };
        let allowed =
            Access::from_bits_truncate(granted).contains(access) || is_privileged(task, Caps::IPC_OWNER);
        if allowed { Ok(()) } else { err(EACCES) }
    }

    pub(super) fn is_owned_by(&self, task: &dyn IpcCaller) -> bool {
        [self.permissions.uid, self.permissions.creator_uid].contains(&task.credentials().uid.effective)
    }

    /// `IPC_SET`
    pub(super) fn set_permissions(&mut self, task: &dyn IpcCaller, new: &IpcPermissions) -> SysResult<()> {
        let (uid, gid) = (task.uid_from_user(new.uid)?, task.gid_from_user(new.gid)?);
        let mode = self.permissions.mode & !0o777 | new.mode & 0o777;
        self.permissions = IpcPermissions { uid, gid, mode, ..self.permissions };
        self.changed = super::now();
        Ok(())
    }

    pub(super) fn permissions_to_user(&self, task: &dyn IpcCaller) -> IpcPermissions {
        let it = self.permissions;
        IpcPermissions {
            uid: task.uid_to_user(it.uid),
            gid: task.gid_to_user(it.gid),
            creator_uid: task.uid_to_user(it.creator_uid),
            creator_gid: task.gid_to_user(it.creator_gid),
            ..it
        }
    }
}

impl<T> Table<T> {
    pub fn entries(&self) -> impl ExactSizeIterator<Item = &Entry<T>> {
        self.entries.values()
    }

    pub fn highest_index(&self) -> i32 {
        self.entries.last_key_value().map_or(0, |(index, _)| *index)
    }

    /// What the `*get` calls do. `suits` judges an object that exists, and `make` a new one.
    pub(super) fn find_or_make(
        &mut self,
        task: &dyn IpcCaller,
        (key, flags): (i32, u32),
        limit: u64,
        suits: impl FnOnce(&T) -> bool,
        make: impl FnOnce(&Self) -> SysResult<T>,
    ) -> SysResult<i32> {
        match self.ids_by_key.get(&key) {
            Some(_) if flags & (CREAT | EXCL) == CREAT | EXCL => err(EEXIST),
            Some(&id) => {
                let entry = Some(self.get(id)?).filter(|entry| suits(&entry.object)).or_errno(EINVAL)?;
                entry.check(task, Access::from_bits_truncate(flags >> 6 | flags >> 3 | flags)).map(|()| id)
            }
            None if key != PRIVATE && flags & CREAT == 0 => err(ENOENT),
            None => {
                let object = make(self)?;
                if self.entries.len() as u64 >= limit.min(INDEXES as u64) {
                    return err(ENOSPC);
                }
                self.insert(task, key, flags & 0o777, object)
            }
        }
    }

    fn allocate_id(&mut self) -> SysResult<i32> {
        if let Some(wanted) = self.wanted_id.take() {
            let index = (wanted % INDEXES..INDEXES).find(|index| !self.entries.contains_key(index));
            return Ok(wanted - wanted % INDEXES + index.or_errno(ENOSPC)?);
        }
        // Indexes stay low, for programs that try each, and an id comes back late, for those that keep a stale one.
        let end = (self.entries.len() as i32 * 3 / 2).clamp(64, INDEXES);
        let mut candidates = (self.next_index..end).chain(0..end);
        let index = candidates.find(|index| !self.entries.contains_key(index)).or_errno(ENOSPC)?;
        self.sequence = self.sequence.wrapping_add((index < self.next_index).into());
        self.next_index = index + 1;
        Ok(i32::from(self.sequence) * INDEXES + index)
    }

    fn insert(&mut self, task: &dyn IpcCaller, key: i32, mode: u32, object: T) -> SysResult<i32> {
        let (charge, id) = (task.budget().charge(COST).or_errno(ENOMEM)?, self.allocate_id()?);
        let who = task.credentials();
        let (uid, gid, sequence) = (who.uid.effective, who.gid.effective, (id / INDEXES) as _);
        let permissions = IpcPermissions {
            key,
            uid,
            gid,
            creator_uid: uid,
            creator_gid: gid,
            mode,
            sequence,
            padding: [0; 5],
        };
        self.entries
            .insert(id % INDEXES, Entry { id, permissions, changed: super::now(), object, _charge: charge });
        if key != PRIVATE {
            self.ids_by_key.insert(key, id);
        }
        Ok(id)
    }

    pub(super) fn get(&mut self, id: i32) -> SysResult<&mut Entry<T>> {
        self.entries.get_mut(&(id % INDEXES)).filter(|entry| entry.id == id).or_errno(EINVAL)
    }

    pub(super) fn access(
        &mut self,
        task: &dyn IpcCaller,
        id: i32,
        access: Access,
    ) -> SysResult<&mut Entry<T>> {
        let entry = self.get(id)?;
        entry.check(task, access).map(|()| entry)
    }

    /// For `IPC_SET` and `IPC_RMID`.
    pub(super) fn control(&mut self, task: &dyn IpcCaller, id: i32) -> SysResult<&mut Entry<T>> {
        let entry = self.get(id)?;
        if entry.is_owned_by(task) || is_privileged(task, Caps::SYS_ADMIN) { Ok(entry) } else { err(EPERM) }
    }

    /// The entry, and what the call returns.
    pub fn inspect(&mut self, task: &dyn IpcCaller, naming: StatTarget) -> SysResult<(&Entry<T>, i32)> {
        let (StatTarget::Id(number) | StatTarget::Index(number) | StatTarget::AnyIndex(number)) = naming;
        if let StatTarget::Id(id) = naming {
            return Ok((self.access(task, id, Access::READ)?, 0));
        }
        let entry = self.entries.get(&(number % INDEXES)).or_errno(EINVAL)?;
        if let StatTarget::Index(_) = naming {
            entry.check(task, Access::READ)?;
        }
        Ok((entry, entry.id))
    }

    /// Frees the object's key for another.
    pub(super) fn forget_key(&mut self, id: i32) {
        if let Ok(entry) = self.get(id) {
            let key = std::mem::replace(&mut entry.permissions.key, PRIVATE);
            self.ids_by_key.remove(&key);
        }
    }

    pub(super) fn remove(&mut self, id: i32) -> Option<T> {
        self.forget_key(id);
        self.entries.remove(&(id % INDEXES)).map(|entry| entry.object)
    }
}
