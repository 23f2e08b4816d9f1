//! Who a task is. A value is never changed in place: a task replaces its own.

use crate::prelude::*;

/// The user ids of a task, or its group ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ids {
    pub real: u32,
    pub effective: u32,
    pub saved: u32,
    pub fs: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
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
}

impl Credentials {
    pub fn has(&self, capability: Caps) -> bool {
        self.effective.contains(capability)
    }

    /// `EPERM` without the capability.
    pub fn require(&self, capability: Caps) -> SysResult<()> {
        if self.has(capability) { Ok(()) } else { Err(EPERM) }
    }

    /// Membership as file permissions see it.
    pub fn in_group(&self, gid: Gid) -> bool {
        self.gid.fs == gid || self.groups.binary_search(&gid).is_ok()
    }
}
