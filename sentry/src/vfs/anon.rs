//! Anonymous inodes, which are in no mounted file system.

use super::*;
use crate::checkpoint::{Ref, Saver};
use crate::vfs::VfsCaller;
use abi::file::{DeviceId, FileKind, MountFlags};
use abi::raw::general::{ANON_INODE_FS_MAGIC, PID_FS_MAGIC, PIPEFS_MAGIC, SOCKFS_MAGIC, TMPFS_MAGIC};

/// The device of all these inodes.
pub(super) const DEVICE: DeviceId = DeviceId::new(0, 1);
/// The bit that the inode numbers of pidfds have.
const PIDFS_NUMBERS: u64 = 1 << 62;

pub(super) struct AnonInode {
    id: InodeId,
    kind: FileKind,
    pub attributes: Mutex<Attributes>,
}

impl AnonInode {
    pub fn new(attributes: Attributes) -> Arc<Self> {
        Arc::new(Self { id: attributes.id, kind: attributes.kind, attributes: Mutex::new(attributes) })
    }
}

fn new_inode(vfs: &Vfs, kind: FileKind, permissions: Permissions) -> Arc<dyn Inode> {
    let id = InodeId::new(DEVICE, vfs.last_anon_inode.fetch_add(1, Relaxed) + 1);
    AnonInode::new(Attributes::new(id, kind, permissions))
}

/// An inode outside the tree, owned by the task, with a fresh number: for a pipe, a socket, or (as
/// `FileKind::Anonymous`) an eventfd and the like.
pub fn detached_inode(task: &dyn VfsCaller, kind: FileKind) -> Arc<dyn Inode> {
    let credentials = task.credentials();
    let mode = if kind == FileKind::Socket { 0o777 } else { 0o600 };
    new_inode(task.vfs(), kind, Permissions { mode, uid: credentials.uid.fs, gid: credentials.gid.fs })
}

/// The inode of a pidfd. Those that get the same `key` count as one file.
pub fn pidfs_inode(key: u64) -> Arc<dyn Inode> {
    let (id, permissions) =
        (InodeId::new(DEVICE, PIDFS_NUMBERS | key), Permissions { mode: 0o700, uid: 0, gid: 0 });
    AnonInode::new(Attributes::new(id, FileKind::Anonymous, permissions))
}

impl Inode for AnonInode {
    fn save(self: Arc<Self>, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn id(&self) -> InodeId {
        self.id
    }

    fn kind(&self) -> FileKind {
        self.kind
    }

    fn attributes(&self) -> SysResult<Attributes> {
        Ok(*self.attributes.lock())
    }

    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        if self.kind == FileKind::Anonymous {
            return err(EOPNOTSUPP);
        }
        self.attributes.lock().apply(change);
        Ok(())
    }

    fn as_directory(&self) -> Option<&dyn Directory> {
        (self.kind == FileKind::Directory).then_some(self)
    }
}

impl Directory for AnonInode {
    fn lookup(&self, _: &dyn VfsCaller, _: &[u8], _: &[u8]) -> SysResult<Arc<dyn Inode>> {
        err(ENOENT)
    }

    fn list(&self, _: &dyn VfsCaller) -> SysResult<Arc<[DirEntry]>> {
        Ok(Arc::default())
    }
}

pub(super) struct EmptyFs(pub Arc<dyn Inode>);

/// A file system that has only its root.
pub fn lone_inode_fs(root: Arc<dyn Inode>) -> Arc<dyn FileSystem> {
    Arc::new(EmptyFs(root))
}

impl FileSystem for EmptyFs {
    fn save(self: Arc<Self>, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn name(&self) -> &'static str {
        "rootfs"
    }

    fn root(&self) -> Arc<dyn Inode> {
        self.0.clone()
    }

    fn statistics(&self) -> SysResult<Statistics> {
        Ok(with_magic(TMPFS_MAGIC))
    }
}

pub(super) fn empty_mount(vfs: &'static Vfs, owner: &Arc<UserNamespace>) -> Arc<Mount> {
    let root = new_inode(vfs, FileKind::Directory, Permissions { mode: 0o755, uid: 0, gid: 0 });
    Mount::whole(vfs, Arc::new(EmptyFs(root)), b"rootfs", MountFlags::empty(), None, owner.clone())
}

/// The statfs(2) values of the internal file system that Linux keeps this kind of inode in.
pub(super) fn statistics(inode: &dyn Inode) -> Statistics {
    with_magic(match inode.kind() {
        FileKind::Anonymous if inode.id().number & PIDFS_NUMBERS != 0 => PID_FS_MAGIC,
        FileKind::Fifo => PIPEFS_MAGIC,
        FileKind::Socket => SOCKFS_MAGIC,
        FileKind::Anonymous => ANON_INODE_FS_MAGIC,
        _ => TMPFS_MAGIC,
    })
}

fn with_magic(magic: u32) -> Statistics {
    Statistics { magic: magic.into(), block_size: abi::memory::PAGE_SIZE, ..Statistics::default() }
}
