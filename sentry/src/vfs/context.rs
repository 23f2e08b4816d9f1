//! A task's mount namespace, root, working directory and umask.

use super::{Access, BusyPath, MountNamespace, Vfs, VfsPath};
use crate::auth::NsCommon;
use crate::base::ObjectId;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub struct FsContext {
    pub id: ObjectId,
    places: RwLock<FsPaths>,
    umask: AtomicU32,
}

#[derive(Clone)]
pub(super) struct FsPaths {
    pub namespace: Arc<MountNamespace>,
    pub root: BusyPath,
    pub working_directory: BusyPath,
}

fn check_enterable(task: &dyn VfsCaller, location: &VfsPath) -> SysResult<()> {
    if location.is_directory() { location.check_access(task, Access::EXECUTE) } else { err(ENOTDIR) }
}

impl FsContext {
    /// At the root of the sandbox, which need not be mounted yet.
    pub fn new(vfs: &Vfs, umask: u32) -> Arc<Self> {
        Self::at_root_of(vfs.initial_namespace(), umask)
    }

    pub fn at_root_of(namespace: Arc<MountNamespace>, umask: u32) -> Arc<Self> {
        let root = BusyPath::from(namespace.root());
        Self::build(FsPaths { namespace, working_directory: root.clone(), root }, umask)
    }

    pub(super) fn build(places: FsPaths, umask: u32) -> Arc<Self> {
        let id = places.namespace.vfs().ids.next();
        Arc::new(Self { id, places: RwLock::new(places), umask: AtomicU32::new(umask & 0o777) })
    }

    pub fn fork(&self) -> Arc<Self> {
        Self::build(self.places.read().clone(), self.umask())
    }

    /// Like `fork`, but in a copy of the mount namespace: `CLONE_NEWNS`.
    pub fn fork_with_new_namespace(&self, task: &dyn VfsCaller, ns: NsCommon) -> SysResult<Arc<Self>> {
        let mut places = self.places.read().clone();
        let (namespace, copies) = places.namespace.copy(task, ns)?;
        places.namespace = namespace;
        for place in [&mut places.root, &mut places.working_directory] {
            if let Some((_, copy)) = copies.iter().find(|(original, _)| Arc::ptr_eq(original, &place.mount)) {
                *place = VfsPath { mount: copy.clone(), dentry: place.dentry.clone() }.into();
            }
        }
        Ok(Self::build(places, self.umask()))
    }

    pub fn namespace(&self) -> Arc<MountNamespace> {
        self.places.read().namespace.clone()
    }

    pub fn root(&self) -> VfsPath {
        VfsPath::clone(&self.places.read().root)
    }

    pub fn working_directory(&self) -> VfsPath {
        VfsPath::clone(&self.places.read().working_directory)
    }

    /// chdir(2), with its checks.
    pub fn change_directory(&self, task: &dyn VfsCaller, to: VfsPath) -> SysResult<()> {
        check_enterable(task, &to)?;
        let _old = std::mem::replace(&mut self.places.write().working_directory, to.into());
        Ok(())
    }

    /// chroot(2), with its checks.
    pub fn change_root(&self, task: &dyn VfsCaller, to: VfsPath) -> SysResult<()> {
        check_enterable(task, &to)?;
        task.credentials().require_locally(Caps::SYS_CHROOT)?;
        let _old = std::mem::replace(&mut self.places.write().root, to.into());
        Ok(())
    }

    /// Moves the root and the working directory to `new`, each if it is at `old`.
    pub fn relocate(&self, old: &VfsPath, new: &VfsPath) {
        let places = &mut *self.places.write();
        for place in [&mut places.root, &mut places.working_directory] {
            if **place == *old {
                *place = new.clone().into();
            }
        }
    }

    pub fn umask(&self) -> u32 {
        self.umask.load(Relaxed)
    }

    /// Returns the old mask.
    pub fn set_umask(&self, mask: u32) -> u32 {
        self.umask.swap(mask & 0o777, Relaxed)
    }

    /// The text of /proc/PID/mounts.
    pub fn mounts(&self) -> Vec<u8> {
        self.namespace().describe(&self.root(), false)
    }

    /// The text of /proc/PID/mountinfo.
    pub fn mount_info(&self) -> Vec<u8> {
        self.namespace().describe(&self.root(), true)
    }
}
