//! A task's credentials, like Linux's `struct cred`. They are immutable: a task replaces its own with a changed copy.

use super::UserNamespace;
use crate::checkpoint::{Ref, Saver};
use abi::{
    Gid, Uid,
    capability::{Caps, FileCaps},
    errno::*,
};
use std::sync::Arc;

/// The user ids of a task, or its group ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ids {
    pub real: u32,
    pub effective: u32,
    pub saved: u32,
    pub fs: u32,
}

/// The ids are the kernel's, whatever the namespace.
#[derive(Clone)]
pub struct Credentials {
    /// Where the capabilities count.
    pub namespace: Arc<UserNamespace>,
    /// Where the task was when it executed its program. An undumpable task is open only to that one's root.
    pub program_namespace: Arc<UserNamespace>,
    pub uid: Ids,
    pub gid: Ids,
    /// Sorted.
    pub groups: Vec<Gid>,
    pub effective: Caps,
    pub permitted: Caps,
    pub inheritable: Caps,
    pub bounding: Caps,
    pub ambient: Caps,
    pub secure_bits: u32,
    pub no_new_privileges: bool,
    pub security: Option<Arc<dyn Security>>,
}

/// A Landlock domain, which only a higher layer can name.
pub trait Security: std::any::Any + Send + Sync {
    /// For `RestoreSecurity`.
    fn save(self: Arc<Self>, saver: &mut Saver) -> Ref;
}

impl Credentials {
    /// For the sandbox as a whole, which only the initial user namespace has power over. See also `has_in`.
    pub fn has(&self, capability: Caps) -> bool {
        self.effective.contains(capability) && self.namespace.is_initial()
    }

    /// `EPERM` without the capability.
    pub fn require(&self, capability: Caps) -> SysResult<()> {
        if self.has(capability) { Ok(()) } else { err(EPERM) }
    }

    /// Membership as file permissions see it.
    pub fn in_group(&self, gid: Gid) -> bool {
        self.gid.fs == gid || self.groups.binary_search(&gid).is_ok()
    }
}

/// What a program's file asks for, by its set-id bits and its capabilities.
#[derive(Clone, Copy, Default)]
pub struct FilePrivileges {
    pub set_uid: Option<Uid>,
    pub set_gid: Option<Gid>,
    pub capabilities: Option<FileCaps>,
}

/// Bits of `Credentials::secure_bits`. Each has a lock in the next bit up.
pub mod secure {
    pub const NO_ROOT: u32 = 1;
    pub const NO_SETUID_FIXUP: u32 = 1 << 2;
    pub const KEEP_CAPS: u32 = 1 << 4;
    pub const NO_AMBIENT_RAISE: u32 = 1 << 6;
    pub const ALL: u32 = NO_ROOT | NO_SETUID_FIXUP | KEEP_CAPS | NO_AMBIENT_RAISE;
}

/// The capabilities that follow a file system user id of 0 (`CAP_FS_MASK`).
const FILE_CAPS: Caps = Caps::CHOWN
    .union(Caps::DAC_OVERRIDE)
    .union(Caps::DAC_READ_SEARCH)
    .union(Caps::FOWNER)
    .union(Caps::FSETID)
    .union(Caps::LINUX_IMMUTABLE)
    .union(Caps::MKNOD)
    .union(Caps::MAC_OVERRIDE);

impl Ids {
    pub fn all(id: u32) -> Self {
        Self { real: id, effective: id, saved: id, fs: id }
    }

    /// Whether it is the real, effective or saved id.
    pub fn includes(self, id: u32) -> bool {
        [self.real, self.effective, self.saved].contains(&id)
    }
}

impl Credentials {
    pub fn root(namespace: &Arc<UserNamespace>) -> Self {
        Self {
            namespace: namespace.clone(),
            program_namespace: namespace.clone(),
            uid: Ids::all(0),
            gid: Ids::all(0),
            groups: Vec::new(),
            effective: Caps::all(),
            permitted: Caps::all(),
            inheritable: Caps::empty(),
            bounding: Caps::all(),
            ambient: Caps::empty(),
            secure_bits: 0,
            no_new_privileges: false,
            security: None,
        }
    }

    /// Whether changing from `old` to these must stop the old owner from inspecting the process.
    pub fn exposes_more_than(&self, old: &Self) -> bool {
        let acting = |who: &Self| [who.uid.effective, who.uid.fs, who.gid.effective, who.gid.fs];
        let gains_nothing = match self.namespace == old.namespace {
            true => old.permitted.contains(self.permitted),
            false => self.namespace.is_owned_by_user_in(&old.namespace, old.uid.effective),
        };
        acting(self) != acting(old) || !gains_nothing
    }

    /// Changes the user ids, and the capabilities that go with being root.
    pub fn set_uids(&mut self, new: Ids) {
        let old = std::mem::replace(&mut self.uid, new);
        if self.secure_bits & secure::NO_SETUID_FIXUP != 0 {
            return;
        }
        let Some(root) = self.namespace.uids.to_kernel_id(0) else { return };
        if old.includes(root) && !new.includes(root) {
            self.ambient = Caps::empty();
            if self.secure_bits & secure::KEEP_CAPS == 0 {
                (self.permitted, self.effective) = (Caps::empty(), Caps::empty());
            }
        }
        self.effective = match (
            [old.effective, new.effective].map(|id| id == root),
            [old.fs, new.fs].map(|id| id == root),
        ) {
            ([true, false], _) => Caps::empty(),
            ([false, true], _) => self.permitted,
            (_, [true, false]) => self.effective - FILE_CAPS,
            (_, [false, true]) => self.effective | self.permitted & FILE_CAPS,
            _ => self.effective,
        };
    }

    /// What a file's capabilities would add to the permitted set.
    pub fn granted_by(&self, file: FileCaps) -> Caps {
        self.bounding & file.permitted | self.inheritable & file.inheritable
    }

    /// The credentials that a program starts with.
    pub fn after_exec(&self, FilePrivileges { set_uid, set_gid, capabilities }: FilePrivileges) -> Self {
        let take_on = |ids: Ids, id: Option<u32>| Ids {
            real: ids.real,
            ..Ids::all(id.filter(|_| !self.no_new_privileges).unwrap_or(ids.effective))
        };
        let mut new =
            Self { uid: take_on(self.uid, set_uid), gid: take_on(self.gid, set_gid), ..self.clone() };
        if (new.uid.effective, new.gid.effective) != (self.uid.effective, self.gid.effective)
            || capabilities.is_some()
        {
            new.ambient = Caps::empty();
        }
        new.program_namespace = self.namespace.clone();
        let is_root = |id| self.namespace.is_root(id) && self.secure_bits & secure::NO_ROOT == 0;
        // A set-user-ID-root program that has capabilities gives another user only those.
        let acts_as_root = is_root(new.uid.effective) && (capabilities.is_none() || is_root(new.uid.real));
        new.permitted = if is_root(new.uid.real) || acts_as_root {
            self.inheritable | self.bounding
        } else {
            capabilities.map_or(Caps::empty(), |file| self.granted_by(file))
        };
        if self.no_new_privileges {
            new.permitted &= self.permitted;
        }
        new.permitted |= new.ambient;
        let is_effective = acts_as_root || capabilities.is_some_and(|file| file.is_effective);
        new.effective = if is_effective { new.permitted } else { new.ambient };
        new.secure_bits &= !secure::KEEP_CAPS;
        new
    }

    /// Whether a program with these must distrust its environment: `AT_SECURE`.
    pub fn is_elevated(&self) -> bool {
        let has_gained = !self.namespace.is_root(self.uid.real) && self.permitted != self.ambient;
        self.uid.effective != self.uid.real || self.gid.effective != self.gid.real || has_gained
    }
}
