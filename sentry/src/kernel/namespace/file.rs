//! Namespace files (Linux's nsfs), the targets of the links in /proc/PID/ns. Each keeps its namespace alive.

use super::{Namespace, NamespaceKind};
use crate::checkpoint::{self, Ref, Saver};
use crate::kernel::prelude::*;
use crate::vfs::{self, Attributes, File, FileOps, FileSystem, Inode, InodeId, Io, Permissions, VfsPath};
use abi::file::{DeviceId, FileKind, OpenFlags};
use abi::raw::general::NSFS_MAGIC;
use std::cell::RefCell;

const GET_OWNER: u32 = 0xb701;
const GET_PARENT: u32 = 0xb702;
const GET_KIND: u32 = 0xb703;
const GET_CREATOR: u32 = 0xb704;
/// `NS_GET_PID_FROM_PIDNS`. Its counterpart for a thread group follows each of these two.
const GET_PID_FROM: u32 = 0x8004_b706;
const GET_PID_IN: u32 = 0x8004_b708;
const GET_TGID_IN: u32 = 0x8004_b709;

/// One type serves as the inode, the open file, and the file system of a bind mount of the namespace.
#[derive(Clone)]
pub struct NamespaceFile {
    pub namespace: Namespace,
    pub(super) device: DeviceId,
}

impl Namespace {
    pub fn location(self, kernel: &Kernel) -> VfsPath {
        let label = format!("{}:[{}]", self.kind().name(), self.number());
        let file = NamespaceFile { namespace: self, device: kernel.nsfs_device };
        VfsPath::detached(kernel.vfs, Arc::new(file), label.into())
    }

    pub fn open(self, task: &Task) -> SysResult<Fd> {
        let ops = NamespaceFile { namespace: self.clone(), device: task.kernel.nsfs_device };
        task.files().insert(
            task,
            File::new(self.location(task.kernel), OpenFlags::empty(), Box::new(ops)),
            true,
        )
    }
}

impl NamespaceFile {
    /// The namespace's owner or parent, unless that lies outside the task's own namespace.
    fn relative(&self, task: &Task, request: u32) -> SysResult<Namespace> {
        let found = match (&self.namespace, request) {
            (Namespace::Pid(pids), GET_PARENT) => {
                let parent = pids.parent.clone().filter(|parent| parent.is_within(&task.process.pids));
                return parent.map(Namespace::Pid).or_errno(EPERM);
            }
            (Namespace::User(user), _) => user.parent(),
            (other, GET_OWNER) => other.owner(),
            _ => return err(EINVAL),
        };
        found
            .filter(|user| user.is_within(&task.credentials().namespace))
            .cloned()
            .map(Namespace::User)
            .or_errno(EPERM)
    }
}

impl Drop for NamespaceFile {
    /// Iterative, because a guest can mount each namespace's file in another, deeply enough to overflow the stack.
    fn drop(&mut self) {
        // `Some` while this thread is in the loop below.
        thread_local!(static PENDING: RefCell<Option<Vec<Namespace>>> = const { RefCell::new(None) });
        let Namespace::Mount(mounts) = &self.namespace else { return };
        let stand_in = Namespace::User(mounts.ns.owner().clone());
        let held = std::mem::replace(&mut self.namespace, stand_in);
        let is_outermost = PENDING.with_borrow(Option::is_none);
        PENDING.with_borrow_mut(|pending| pending.get_or_insert_default().push(held));
        if is_outermost {
            while PENDING.with_borrow_mut(|pending| pending.as_mut()?.pop()).is_some() {}
            PENDING.set(None);
        }
    }
}

impl Inode for NamespaceFile {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn id(&self) -> InodeId {
        InodeId::new(self.device, self.namespace.number())
    }

    fn kind(&self) -> FileKind {
        FileKind::Regular
    }

    fn attributes(&self) -> SysResult<Attributes> {
        Ok(Attributes::new(self.id(), FileKind::Regular, Permissions { mode: 0o444, uid: 0, gid: 0 }))
    }

    fn own_file_system(self: Arc<Self>) -> Option<Arc<dyn FileSystem>> {
        Some(self)
    }

    fn open(self: Arc<Self>, _: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        if flags.writable() { err(EPERM) } else { Ok(Box::new(Self::clone(&self))) }
    }
}

impl FileOps for NamespaceFile {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&Arc::new(self.clone())))
    }

    fn io(&self) -> Io<'_> {
        Io::None
    }

    fn ioctl(&self, task: &dyn VfsCaller, _: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        let task = Task::of(task);
        match (request, &self.namespace) {
            (GET_OWNER | GET_PARENT, _) => Ok(self.relative(task, request)?.open(task)?.0 as u64),
            (GET_PID_FROM..=GET_TGID_IN, Namespace::Pid(pids)) => {
                let own = &task.process.pids;
                let (from, to) = if request < GET_PID_IN { (pids, own) } else { (own, pids) };
                let found = task.kernel.tasks.lock().task(from.resolve(argument.0 as Pid)?)?;
                let id = if matches!(request, GET_PID_FROM | GET_PID_IN) {
                    found.tid()
                } else {
                    found.process.pid
                };
                Some(to.show(id) as u64).filter(|number| *number != 0).or_errno(ESRCH)
            }
            (GET_PID_FROM..=GET_TGID_IN, _) => err(EINVAL),
            (GET_KIND, namespace) => Ok(namespace.kind().flag().bits()),
            (GET_CREATOR, Namespace::User(user)) => {
                task.write(argument.cast(), &task.uid_to_user(user.creator)).map(|()| 0)
            }
            (GET_CREATOR, _) => err(EINVAL),
            _ => err(ENOTTY),
        }
    }
}

impl FileSystem for NamespaceFile {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn name(&self) -> &'static str {
        "nsfs"
    }

    fn held_mount_namespace(&self) -> Option<u64> {
        (self.namespace.kind() == NamespaceKind::Mount).then(|| self.namespace.number())
    }

    fn root(&self) -> Arc<dyn Inode> {
        Arc::new(self.clone())
    }

    fn statistics(&self) -> SysResult<vfs::Statistics> {
        Ok(vfs::Statistics {
            magic: NSFS_MAGIC.into(),
            block_size: abi::memory::PAGE_SIZE,
            ..Default::default()
        })
    }
}
