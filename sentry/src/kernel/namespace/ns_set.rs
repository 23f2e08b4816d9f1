//! Moving to other namespaces. All changes are made to a `NsSet`, which then takes effect as a whole.

use super::{Namespace, NsCommon, NsProxy, SimpleNamespace, UserNamespace};
use crate::auth::{Credentials, NamespaceKind};
use crate::kernel::cgroup::Cgroup;
use crate::kernel::prelude::*;
use crate::vfs::FsContext;
use abi::process::CloneFlags;

pub struct NsSet {
    pub credentials: Arc<Credentials>,
    pub fs: Arc<FsContext>,
    pub namespaces: Arc<NsProxy>,
}

impl NsSet {
    pub fn of(task: &Task) -> Self {
        Self { credentials: task.credentials(), fs: task.fs(), namespaces: task.namespaces() }
    }

    /// Makes the namespaces that `flags` ask for. A new user namespace owns the others. `cgroup` is where the task is to
    /// be, if not where it is.
    pub fn create(&mut self, task: &Task, flags: CloneFlags, cgroup: Option<&Arc<Cgroup>>) -> SysResult<()> {
        if flags.contains(CloneFlags::NEWTIME) {
            return Err(unsupported("time namespaces", EINVAL));
        }
        if flags.contains(CloneFlags::NEWUSER) {
            let fs = task.fs();
            let user =
                UserNamespace::new(task.budget(), &task.credentials(), fs.root() != fs.namespace().root())?;
            self.credentials = self.credentials.entering(user).into();
        }
        if !flags.intersects(CloneFlags::NAMESPACES - CloneFlags::NEWUSER) {
            return Ok(());
        }
        self.credentials.require_locally(Caps::SYS_ADMIN)?;
        let ns = |kind| NsCommon::new(task.budget(), &self.credentials, kind);
        let new = Arc::make_mut(&mut self.namespaces);
        if flags.contains(CloneFlags::NEWNS) {
            self.fs = self.fs.fork_with_new_namespace(task, ns(NamespaceKind::Mount)?)?;
        }
        if flags.contains(CloneFlags::NEWUTS) {
            let names = new.uts.lock().clone();
            new.uts = SimpleNamespace::new(ns(NamespaceKind::Uts)?, names.into());
        }
        if flags.contains(CloneFlags::NEWIPC) {
            new.ipc = SimpleNamespace::new(ns(NamespaceKind::Ipc)?, Default::default());
        }
        if flags.contains(CloneFlags::NEWPID) {
            if !Arc::ptr_eq(&new.pids_for_children, &task.process.pids) {
                return err(EINVAL);
            }
            new.pids_for_children = task.process.pids.child(ns(NamespaceKind::Pid)?)?;
        }
        if flags.contains(CloneFlags::NEWCGROUP) {
            new.cgroup = SimpleNamespace::new(
                ns(NamespaceKind::Cgroup)?,
                cgroup.cloned().unwrap_or_else(|| task.process.cgroup()),
            );
        }
        if flags.contains(CloneFlags::NEWNET) {
            new.network = crate::net::NetNamespace::fresh(task.kernel.sockets, ns(NamespaceKind::Network)?);
        }
        Ok(())
    }

    /// setns(2), for one namespace.
    pub fn join(&mut self, task: &Task, namespace: Namespace) -> SysResult<()> {
        if !matches!(namespace, Namespace::User(_)) {
            self.credentials.require_in(namespace.owner().or_errno(EPERM)?, Caps::SYS_ADMIN)?;
            self.credentials.require_locally(Caps::SYS_ADMIN)?;
        }
        let new = Arc::make_mut(&mut self.namespaces);
        match namespace {
            Namespace::User(user) => {
                // Re-entering its own user namespace would give a task back the capabilities that it has dropped.
                if user == self.credentials.namespace || task.process.threads().len() > 1 || task.shares_fs()
                {
                    return err(EINVAL);
                }
                self.credentials.require_in(&user, Caps::SYS_ADMIN)?;
                self.credentials = self.credentials.entering(user).into();
            }
            Namespace::Mount(mounts) => {
                self.credentials.require_locally(Caps::SYS_CHROOT)?;
                if task.shares_fs() {
                    return err(EINVAL);
                }
                self.fs = FsContext::at_root_of(mounts, self.fs.umask());
            }
            Namespace::Pid(pids) if pids.is_within(&task.process.pids) => new.pids_for_children = pids,
            Namespace::Pid(_) => return err(EINVAL),
            Namespace::Uts(uts) => new.uts = uts,
            Namespace::Ipc(ipc) => new.ipc = ipc,
            Namespace::Cgroup(cgroup) => new.cgroup = cgroup,
            Namespace::Network(network) => new.network = network,
        }
        Ok(())
    }

    pub fn apply(self, task: &Task) {
        task.set_credentials(Credentials::clone(&self.credentials));
        task.set_fs(self.fs);
        task.set_namespaces(self.namespaces);
    }
}

impl Task {
    fn shares_fs(&self) -> bool {
        let fs = self.fs();
        self.kernel
            .tasks
            .lock()
            .tasks()
            .any(|other| other.tid() != self.tid() && Arc::ptr_eq(&other.fs(), &fs))
    }
}
