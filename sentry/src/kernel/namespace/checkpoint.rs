//! The records of a task's set of namespaces, of UTS and cgroup namespaces, and of namespace files.

use super::{Namespace, NamespaceFile, NsProxy, UtsName, UtsNamespace};
use crate::auth::{NamespaceKind, NsRecord};
use crate::checkpoint::*;
use crate::kernel::cgroup::{Cgroup, CgroupNamespace};
use crate::kernel::prelude::*;

/// As Linux's `__NEW_UTS_LEN`.
const MAX_NAME: usize = 64;

#[derive(Serialize, Deserialize)]
pub struct NsProxyRecord {
    uts: Ref,
    ipc: Ref,
    net: Ref,
    cgroup: Ref,
    pid_for_children: Ref,
}

impl Save for NsProxy {
    const KIND: &'static str = "nsproxy";
    type Record = NsProxyRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(NsProxyRecord {
            uts: saver.object(&self.uts),
            ipc: saver.object(&self.ipc),
            net: saver.object(&self.network),
            cgroup: saver.object(&self.cgroup),
            pid_for_children: saver.object(&self.pids_for_children),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            uts: loader.object(record.uts)?,
            ipc: loader.object(record.ipc)?,
            network: loader.object(record.net)?,
            cgroup: loader.object(record.cgroup)?,
            pids_for_children: loader.object(record.pid_for_children)?,
        }))
    }
}

#[derive(Serialize, Deserialize)]
pub struct UtsRecord {
    ns: NsRecord,
    hostname: ByteBuf,
    domainname: ByteBuf,
}

impl Save for UtsNamespace {
    const KIND: &'static str = "uts_namespace";
    type Record = UtsRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let UtsName { host, domain } = self.lock().clone();
        Ok(UtsRecord { ns: NsRecord::new(&self.ns, saver), hostname: host.into(), domainname: domain.into() })
    }

    fn restore(
        UtsRecord { ns, hostname, domainname }: Self::Record,
        loader: &mut Loader,
    ) -> Result<Arc<Self>> {
        check(hostname.len().max(domainname.len()) <= MAX_NAME, "a host's name is too long")?;
        let names = UtsName { host: hostname.into_vec(), domain: domainname.into_vec() };
        if !ns.is_initial(NamespaceKind::Uts) {
            return Ok(Self::new(ns.restore(loader)?, names.into()));
        }
        let initial = Kernel::of(loader).initial_namespaces.uts.clone();
        *initial.lock() = names;
        Ok(initial)
    }
}

#[derive(Serialize, Deserialize)]
pub struct CgroupNamespaceRecord {
    ns: NsRecord,
    /// `None` for the root group.
    #[serde(default)]
    root: Option<Ref>,
}

impl Save for CgroupNamespace {
    const KIND: &'static str = "cgroup_namespace";
    type Record = CgroupNamespaceRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let root = (!self.is_root()).then(|| saver.object::<Cgroup>(self));
        Ok(CgroupNamespaceRecord { ns: NsRecord::new(&self.ns, saver), root })
    }

    fn restore(CgroupNamespaceRecord { ns, root }: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let root = loader.optional(root)?.unwrap_or_else(|| Kernel::of(loader).cgroups.root.clone());
        match ns.is_initial(NamespaceKind::Cgroup) {
            true => Ok(Kernel::of(loader).initial_namespaces.cgroup.clone()),
            false => Ok(Self::new(ns.restore(loader)?, root)),
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NamespaceFileRecord {
    User(Ref),
    Mnt(Ref),
    Uts(Ref),
    Ipc(Ref),
    Pid(Ref),
    Cgroup(Ref),
    Net(Ref),
}

impl Save for NamespaceFile {
    const KIND: &'static str = "nsfs";
    type Record = NamespaceFileRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(match &self.namespace {
            Namespace::User(it) => NamespaceFileRecord::User(saver.object(it)),
            Namespace::Mount(it) => NamespaceFileRecord::Mnt(saver.object(it)),
            Namespace::Uts(it) => NamespaceFileRecord::Uts(saver.object(it)),
            Namespace::Ipc(it) => NamespaceFileRecord::Ipc(saver.object(it)),
            Namespace::Pid(it) => NamespaceFileRecord::Pid(saver.object(it)),
            Namespace::Cgroup(it) => NamespaceFileRecord::Cgroup(saver.object(it)),
            Namespace::Network(it) => NamespaceFileRecord::Net(saver.object(it)),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let namespace = match record {
            NamespaceFileRecord::User(it) => Namespace::User(loader.object(it)?),
            NamespaceFileRecord::Mnt(it) => Namespace::Mount(loader.object(it)?),
            NamespaceFileRecord::Uts(it) => Namespace::Uts(loader.object(it)?),
            NamespaceFileRecord::Ipc(it) => Namespace::Ipc(loader.object(it)?),
            NamespaceFileRecord::Pid(it) => Namespace::Pid(loader.object(it)?),
            NamespaceFileRecord::Cgroup(it) => Namespace::Cgroup(loader.object(it)?),
            NamespaceFileRecord::Net(it) => Namespace::Network(loader.object(it)?),
        };
        Ok(Arc::new(Self { namespace, device: Kernel::of(loader).nsfs_device }))
    }
}
