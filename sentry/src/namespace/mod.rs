//! Namespaces within the sandbox: making, joining and naming them.
//!
//! The kernel keeps every process, user and group id as the first namespaces number it. An id is translated
//! where it crosses to a guest (`Task::pid_to_user` and the like) or comes from one (`Task::pid_from_user`).
//! The locks here are leaves.

mod file;
mod ids;
mod ns_set;
mod pid;
mod user;

pub use file::NamespaceFile;
pub use ids::{IdKind, NOBODY};
pub use ns_set::NsSet;
pub use pid::{PidNamespace, PidRef};
pub use user::UserNamespace;

use crate::mm::Charge;
use crate::prelude::*;
use crate::vfs::MountNamespace;
use abi::process::CloneFlags;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How deep user namespaces may nest, and PID namespaces.
pub const MAX_DEPTH: usize = 32;
/// What a namespace is charged to the kernel's budget.
const COST: u64 = 8192;

#[derive(Clone, Copy, PartialEq, Eq)]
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

    /// Its flag, its name in /proc, and the inode number that Linux gives the first of its kind.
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
}

/// What every namespace has.
pub struct NsCommon {
    number: u64,
    /// Capabilities count here. `None` for the first namespaces, which the first user namespace owns.
    owner: Option<Arc<UserNamespace>>,
    _charge: Option<Charge>,
}

impl NsCommon {
    pub const fn first(kind: NamespaceKind) -> Self {
        Self { number: kind.facts().2, owner: None, _charge: None }
    }

    pub fn new(kernel: &Kernel, owner: &Arc<UserNamespace>) -> SysResult<Self> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0xf000_0000);
        let charge = kernel.budget.charge(COST).ok_or(ENOSPC)?;
        Ok(Self {
            number: NEXT_NUMBER.fetch_add(1, Relaxed),
            owner: Some(owner.clone()),
            _charge: Some(charge),
        })
    }

    pub fn owner(&self) -> &Arc<UserNamespace> {
        self.owner.as_ref().unwrap_or_else(|| UserNamespace::first())
    }
}

/// A namespace that is no more than some state of its own.
pub struct SimpleNamespace<T> {
    pub ns: NsCommon,
    state: T,
}

impl<T> SimpleNamespace<T> {
    fn new(ns: NsCommon, state: T) -> Arc<Self> {
        Arc::new(Self { ns, state })
    }
}

impl<T> std::ops::Deref for SimpleNamespace<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.state
    }
}

#[derive(Clone)]
pub struct Names {
    pub host: Vec<u8>,
    pub domain: Vec<u8>,
}

pub type UtsNamespace = SimpleNamespace<Mutex<Names>>;
pub type IpcNamespace = SimpleNamespace<crate::ipc::Ipc>;
pub type NetworkNamespace = crate::net::NetNamespace;

/// Those of a task, but for the user namespace, which is in its credentials, the mount namespace, which goes
/// with its root, and its own PID namespace, which is its process's for life.
#[derive(Clone)]
pub struct NsProxy {
    pub uts: Arc<UtsNamespace>,
    pub ipc: Arc<IpcNamespace>,
    pub network: Arc<NetworkNamespace>,
    /// Every process is in the one root cgroup, so there is nothing in it.
    cgroup: Arc<SimpleNamespace<()>>,
    pub pids_for_children: Arc<PidNamespace>,
}

impl NsProxy {
    pub fn first(hostname: &str) -> Arc<Self> {
        let names = Names { host: hostname.into(), domain: "(none)".into() };
        Arc::new(Self {
            uts: SimpleNamespace::new(NsCommon::first(NamespaceKind::Uts), names.into()),
            ipc: SimpleNamespace::new(NsCommon::first(NamespaceKind::Ipc), Default::default()),
            network: Arc::new(NetworkNamespace::first()),
            cgroup: SimpleNamespace::new(NsCommon::first(NamespaceKind::Cgroup), ()),
            pids_for_children: PidNamespace::first().clone(),
        })
    }
}

/// One of any kind.
#[derive(Clone)]
pub enum Namespace {
    User(Arc<UserNamespace>),
    Mount(Arc<MountNamespace>),
    Uts(Arc<UtsNamespace>),
    Ipc(Arc<IpcNamespace>),
    Pid(Arc<PidNamespace>),
    Cgroup(Arc<SimpleNamespace<()>>),
    Network(Arc<NetworkNamespace>),
}

impl Namespace {
    fn parts(&self) -> (NamespaceKind, &NsCommon) {
        match self {
            Self::User(it) => (NamespaceKind::User, &it.ns),
            Self::Mount(it) => (NamespaceKind::Mount, &it.ns),
            Self::Uts(it) => (NamespaceKind::Uts, &it.ns),
            Self::Ipc(it) => (NamespaceKind::Ipc, &it.ns),
            Self::Pid(it) => (NamespaceKind::Pid, &it.ns),
            Self::Cgroup(it) => (NamespaceKind::Cgroup, &it.ns),
            Self::Network(it) => (NamespaceKind::Network, &it.ns),
        }
    }

    pub fn kind(&self) -> NamespaceKind {
        self.parts().0
    }
}

impl Task {
    pub fn namespace(&self, kind: NamespaceKind) -> Namespace {
        match kind {
            NamespaceKind::User => Namespace::User(self.credentials().namespace.clone()),
            NamespaceKind::Mount => Namespace::Mount(self.fs().namespace()),
            NamespaceKind::Uts => Namespace::Uts(self.uts()),
            NamespaceKind::Ipc => Namespace::Ipc(self.ipc()),
            NamespaceKind::Pid => Namespace::Pid(self.process.pids.clone()),
            NamespaceKind::Cgroup => Namespace::Cgroup(self.namespaces().cgroup.clone()),
            NamespaceKind::Network => Namespace::Network(self.network()),
        }
    }

    pub fn uts(&self) -> Arc<UtsNamespace> {
        self.namespaces().uts.clone()
    }

    pub fn ipc(&self) -> Arc<IpcNamespace> {
        self.namespaces().ipc.clone()
    }

    pub fn network(&self) -> Arc<NetworkNamespace> {
        self.namespaces().network.clone()
    }

    /// `EPERM` unless the task has the capability where it counts for this namespace.
    pub fn require_over(&self, namespace: &NsCommon, capability: Caps) -> SysResult<()> {
        self.credentials().require_in(namespace.owner(), capability)
    }
}
