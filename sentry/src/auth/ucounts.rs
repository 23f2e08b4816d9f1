//! How many namespaces each user has, within the limits of /proc/sys/user.
//!
//! A namespace counts for its creator in the user namespace that owns it, for that one's creator in its parent, and so on.

use super::{NamespaceKind, UserNamespace};
use abi::{Uid, errno::*};
use platform::sync::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The highest limit, and the first.
pub const MAX_NAMESPACES: u32 = i32::MAX as u32;

/// Part of a user namespace.
pub struct Ucounts {
    limits: [AtomicU32; NamespaceKind::ALL.len()],
    /// No count is 0.
    counts: Mutex<BTreeMap<(Uid, NamespaceKind), u32>>,
}

impl Default for Ucounts {
    fn default() -> Self {
        Self { limits: NamespaceKind::ALL.map(|_| MAX_NAMESPACES.into()), counts: Mutex::default() }
    }
}

impl Ucounts {
    pub fn limit(&self, kind: NamespaceKind) -> u32 {
        self.limits[kind as usize].load(Relaxed)
    }

    pub fn set_limit(&self, kind: NamespaceKind, limit: u32) {
        self.limits[kind as usize].store(limit.min(MAX_NAMESPACES), Relaxed);
    }
}

/// Counts one namespace until it is dropped.
pub(super) struct Ucount {
    owner: Arc<UserNamespace>,
    pub creator: Uid,
    pub kind: NamespaceKind,
}

impl Ucount {
    /// `ENOSPC` if that would pass a limit.
    pub fn new(owner: &Arc<UserNamespace>, creator: Uid, kind: NamespaceKind) -> SysResult<Self> {
        let (count, fits) = Self::add(owner, creator, kind);
        if fits { Ok(count) } else { err(ENOSPC) }
    }

    /// For a restored namespace, which may be older than a limit.
    pub fn regardless(owner: &Arc<UserNamespace>, creator: Uid, kind: NamespaceKind) -> Self {
        Self::add(owner, creator, kind).0
    }

    fn add(owner: &Arc<UserNamespace>, creator: Uid, kind: NamespaceKind) -> (Self, bool) {
        let (this, mut fits) = (Self { owner: owner.clone(), creator, kind }, true);
        for (ucounts, user) in this.levels() {
            let mut counts = ucounts.counts.lock();
            let count = counts.entry((user, kind)).or_default();
            *count += 1;
            fits &= *count <= ucounts.limit(kind);
        }
        (this, fits)
    }

    fn levels(&self) -> impl Iterator<Item = (&Ucounts, Uid)> {
        let users = [self.creator].into_iter().chain(self.owner.ancestry().map(|it| it.creator));
        self.owner.ancestry().map(|it| &it.ucounts).zip(users)
    }
}

impl Drop for Ucount {
    fn drop(&mut self) {
        for (ucounts, user) in self.levels() {
            let (mut counts, key) = (ucounts.counts.lock(), (user, self.kind));
            if let Some(count @ 2..) = counts.remove(&key) {
                counts.insert(key, count - 1);
            }
        }
    }
}
