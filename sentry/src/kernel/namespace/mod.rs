//! A task's namespaces: making, joining and naming them. Each subsystem has the type of its own namespace.

mod checkpoint;
mod file;
mod ns_set;

pub use file::NamespaceFile;
pub use ns_set::NsSet;

use crate::auth::{NamespaceKind, NsCommon, SimpleNamespace, UserNamespace};
use crate::ipc::IpcNamespace;
use crate::kernel::cgroup::{Cgroup, CgroupNamespace};
use crate::kernel::prelude::*;
use crate::net::{NamespaceName, NetNamespace, Stack};
use crate::pid::PidNamespace;
use crate::vfs::MountNamespace;

#[derive(Clone)]
pub struct UtsName {
    pub host: Vec<u8>,
    pub domain: Vec<u8>,
}

pub type UtsNamespace = SimpleNamespace<Mutex<UtsName>>;

/// A task's namespaces, except for the user namespace, which is in its credentials, the mount namespace, which goes
/// with its root, and its own PID namespace, which is its process's for life.
#[derive(Clone)]
pub struct NsProxy {
    pub uts: Arc<UtsNamespace>,
    pub ipc: Arc<IpcNamespace>,
    pub network: Arc<NetNamespace>,
    pub cgroup: Arc<CgroupNamespace>,
    pub pids_for_children: Arc<PidNamespace>,
}

impl NsProxy {
    pub fn initial(
        hostname: &str,
        owner: &Arc<UserNamespace>,
        stack: &'static Stack,
        cgroup: &Arc<Cgroup>,
    ) -> Arc<Self> {
        let names = UtsName { host: hostname.into(), domain: "(none)".into() };
        Arc::new(Self {
            uts: SimpleNamespace::new(NsCommon::initial(NamespaceKind::Uts, owner), names.into()),
            ipc: SimpleNamespace::new(NsCommon::initial(NamespaceKind::Ipc, owner), Default::default()),
            network: NetNamespace::initial(stack, owner),
            cgroup: SimpleNamespace::new(NsCommon::initial(NamespaceKind::Cgroup, owner), cgroup.clone()),
            pids_for_children: PidNamespace::initial(owner),
        })
    }
}

/// A namespace of any kind.
#[derive(Clone)]
pub enum Namespace {
    User(Arc<UserNamespace>),
    Mount(Arc<MountNamespace>),
    Uts(Arc<UtsNamespace>),
    Ipc(Arc<IpcNamespace>),
    Pid(Arc<PidNamespace>),
    Cgroup(Arc<CgroupNamespace>),
    Network(Arc<NetNamespace>),
}

impl Namespace {
    /// Its kind, its inode number, and the user namespace that owns it, which only the initial user namespace lacks.
    fn parts(&self) -> (NamespaceKind, u64, Option<&Arc<UserNamespace>>) {
        let (kind, ns) = match self {
            Self::User(it) => return (NamespaceKind::User, it.number, it.parent()),
            Self::Mount(it) => (NamespaceKind::Mount, &it.ns),
            Self::Uts(it) => (NamespaceKind::Uts, &it.ns),
            Self::Ipc(it) => (NamespaceKind::Ipc, &it.ns),
            Self::Pid(it) => (NamespaceKind::Pid, &it.ns),
            Self::Cgroup(it) => (NamespaceKind::Cgroup, &it.ns),
            Self::Network(it) => (NamespaceKind::Network, &it.ns),
        };
        (kind, ns.number, Some(ns.owner()))
    }

    pub fn kind(&self) -> NamespaceKind {
        self.parts().0
    }

    fn number(&self) -> u64 {
        self.parts().1
    }

    fn owner(&self) -> Option<&Arc<UserNamespace>> {
        self.parts().2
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

    /// For choosing the ids that a namespace gives out.
    pub fn require_restorer_of(&self, namespace: &crate::auth::NsCommon) -> SysResult<()> {
        self.require_over(namespace, Caps::CHECKPOINT_RESTORE)
            .or_else(|_| self.require_over(namespace, Caps::SYS_ADMIN))
    }

    pub fn uts(&self) -> Arc<UtsNamespace> {
        self.namespaces().uts.clone()
    }
}

/// The network namespace that a netlink request names.
pub fn find_network(task: &dyn VfsCaller, name: NamespaceName) -> SysResult<Arc<NetNamespace>> {
    match name {
        NamespaceName::Process(pid) => {
            let tid = task.pid_from_user(pid)?;
            let found = Task::of(task).kernel.tasks.lock().task(tid)?;
            Ok(found.network())
        }
        NamespaceName::File(fd) => match task.files().get(fd)?.downcast() {
            Some(NamespaceFile { namespace: Namespace::Network(network), .. }) => Ok(network.clone()),
            _ => err(EINVAL),
        },
    }
}
