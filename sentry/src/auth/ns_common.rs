//! What namespaces of every kind have in common.

use super::ucounts::Ucount;
use super::{Credentials, UserNamespace};
use crate::base::{Budget, Charge};
use abi::{errno::*, process::CloneFlags};
use std::sync::Arc;

/// How deep user namespaces may nest, and PID namespaces.
pub const MAX_DEPTH: usize = 32;
/// What a namespace is charged to the kernel's budget.
pub(super) const COST: u64 = 8192;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NamespaceKind {
    User,
    Mount,
    Uts,
    Ipc,
    Pid,
    Cgroup,
    Network,
}

impl NamespaceKind {
    /// In the order in which they are joined.
    pub const ALL: [Self; 7] =
        [Self::User, Self::Mount, Self::Uts, Self::Ipc, Self::Pid, Self::Cgroup, Self::Network];

    /// The kind's clone flag, its name in /proc, and the inode number that Linux gives the initial namespace.
    const fn facts(self) -> (CloneFlags, &'static str, u64) {
        match self {
            Self::User => (CloneFlags::NEWUSER, "user", 0xefff_fffd),
            Self::Mount => (CloneFlags::NEWNS, "mnt", 0xefff_fff8),
            Self::Uts => (CloneFlags::NEWUTS, "uts", 0xefff_fffe),
            Self::Ipc => (CloneFlags::NEWIPC, "ipc", 0xefff_ffff),
            Self::Pid => (CloneFlags::NEWPID, "pid", 0xefff_fffc),
            Self::Cgroup => (CloneFlags::NEWCGROUP, "cgroup", 0xefff_fffb),
            Self::Network => (CloneFlags::NEWNET, "net", 0xefff_fff9),
        }
    }

    pub const fn flag(self) -> CloneFlags {
        self.facts().0
    }

    /// As in /proc/PID/ns.
    pub const fn name(self) -> &'static str {
        self.facts().1
    }

    pub(super) const fn initial_number(self) -> u64 {
        self.facts().2
    }
}

/// Part of every namespace but a user namespace.
pub struct NsCommon {
    /// The namespace's inode number.
    pub number: u64,
    /// Capabilities over the namespace count here.
    pub(super) owner: Arc<UserNamespace>,
    pub(super) ucount: Option<Ucount>,
    pub(super) _charge: Option<Charge>,
}

impl NsCommon {
    pub fn initial(kind: NamespaceKind, owner: &Arc<UserNamespace>) -> Self {
        Self { number: kind.initial_number(), owner: owner.clone(), ucount: None, _charge: None }
    }

    pub fn new(budget: &Arc<Budget>, creator: &Credentials, kind: NamespaceKind) -> SysResult<Self> {
        let (owner, charge) = (creator.namespace.clone(), budget.charge(COST).or_errno(ENOSPC)?);
        let ucount = Some(Ucount::new(&owner, creator.uid.effective, kind)?);
        Ok(Self { number: owner.next_namespace_number(), owner, ucount, _charge: Some(charge) })
    }

    pub fn owner(&self) -> &Arc<UserNamespace> {
        &self.owner
    }
}

/// A namespace that is no more than some state of its own.
pub struct SimpleNamespace<T> {
    pub ns: NsCommon,
    state: T,
}

impl<T> SimpleNamespace<T> {
    pub fn new(ns: NsCommon, state: T) -> Arc<Self> {
        Arc::new(Self { ns, state })
    }
}

impl<T> std::ops::Deref for SimpleNamespace<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.state
    }
}
