//! The files that stand for namespaces, to which /proc/PID/ns leads. One keeps its namespace alive.

use super::{Namespace, NamespaceKind};
use crate::prelude::*;
use crate::vfs::{self, Attributes, File, FileOps, FileSystem, Inode, InodeId, Io, Permissions, VfsPath};
use abi::file::{DeviceId, FileKind, OpenFlags};
use abi::raw::general::NSFS_MAGIC;
use std::any::Any;
use std::sync::LazyLock;

const GET_OWNER: u32 = 0xb701;
const GET_PARENT: u32 = 0xb702;
const GET_KIND: u32 = 0xb703;
const GET_CREATOR: u32 = 0xb704;

/// It is the inode, the open file, and the file system of a mount of it.
#[derive(Clone)]
pub struct NamespaceFile(pub Namespace);

impl Namespace {
    pub fn location(self) -> VfsPath {
        let (kind, ns) = self.parts();
        let label = format!("{}:[{}]", kind.facts().1, ns.number);
        VfsPath::detached(Arc::new(NamespaceFile(self)), label.into())
    }
}

impl NamespaceFile {
    pub fn at(location: &VfsPath) -> Option<&Self> {
        (&**location.inode() as &dyn Any).downcast_ref()
    }

    /// What a bind mount of it holds.
    pub fn to_file_system(&self) -> SysResult<Arc<dyn FileSystem>> {
        // Mount namespaces could then keep each other alive.
        if self.0.kind() == NamespaceKind::Mount {
            return Err(unsupported("mounting the file of a mount namespace", EINVAL));
        }
        Ok(Arc::new(self.clone()))
    }

    /// Its owner or its parent, unless that lies outside the task's own.
    fn relative(&self, task: &Task, request: u32) -> SysResult<Namespace> {
        let found = match (&self.0, request) {
            (Namespace::Pid(pids), GET_PARENT) => {
                let parent = pids.parent.clone().filter(|parent| parent.is_within(&task.process.pids));
                return parent.map(Namespace::Pid).ok_or(EPERM);
            }
            (Namespace::User(user), _) => user.parent(),
            (other, GET_OWNER) => Some(other.parts().1.owner()),
            _ => return Err(EINVAL),
        };
        found
            .filter(|user| user.is_within(&task.credentials().namespace))
            .cloned()
            .map(Namespace::User)
            .ok_or(EPERM)
    }
}

impl Inode for NamespaceFile {
    fn id(&self) -> InodeId {
        static DEVICE: LazyLock<DeviceId> = LazyLock::new(vfs::new_device_id);
        InodeId::new(*DEVICE, self.0.parts().1.number)
    }

    fn kind(&self) -> FileKind {
        FileKind::Regular
    }

    fn attributes(&self) -> SysResult<Attributes> {
        Ok(Attributes::new(self.id(), FileKind::Regular, Permissions { mode: 0o444, uid: 0, gid: 0 }))
    }

    fn open(self: Arc<Self>, _: &Task, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        if flags.writable() { Err(EPERM) } else { Ok(Box::new(Self::clone(&self))) }
    }
}

impl FileOps for NamespaceFile {
    fn io(&self) -> Io<'_> {
        Io::None
    }

    fn ioctl(&self, task: &Task, _: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        match (request, &self.0) {
            (GET_OWNER | GET_PARENT, _) => {
                let found = self.relative(task, request)?;
                let file = File::new(found.clone().location(), OpenFlags::empty(), Box::new(Self(found)));
                Ok(task.files().insert(task, file, true)?.0 as u64)
            }
            (GET_KIND, namespace) => Ok(namespace.kind().flag().bits()),
            (GET_CREATOR, Namespace::User(user)) => {
                task.write(argument.cast(), &task.uid_to_user(user.creator)).map(|()| 0)
            }
            (GET_CREATOR, _) => Err(EINVAL),
            _ => Err(ENOTTY),
        }
    }
}

impl FileSystem for NamespaceFile {
    fn name(&self) -> &'static str {
        "nsfs"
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
