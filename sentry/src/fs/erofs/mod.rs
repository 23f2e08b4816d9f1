//! An image's files: a read-only EROFS file system, whose index has the metadata and whose blobs have the contents.
//!
//! The index is mapped, so a lookup makes no host call, and all sandboxes share its pages and those of the blobs.
//! `Store::nodes` is the only lock.

mod checkpoint;
mod file;
pub mod index;
mod reader;

pub use checkpoint::ErofsRestorer;
pub use reader::ImageReader;

use crate::checkpoint::{Ref, Saver};
use crate::config::ImageFiles;
use crate::prelude::*;
use crate::vfs::{VfsCaller, *};
use abi::erofs::BLOCK_SIZE;
use abi::file::{DeviceId, FileKind, OpenFlags, mode};
use abi::time::Timespec;
use hashbrown::HashMap;
use index::{Index, IndexInode};
use std::os::fd::OwnedFd;

pub struct Erofs {
    root: Arc<Node>,
}

struct Store {
    device: DeviceId,
    index: Index<'static>,
    /// It stands in for the blob of an empty file.
    index_file: Arc<OwnedFd>,
    blobs: Vec<Arc<OwnedFd>>,
    /// The nodes that are in use, by nid.
    nodes: RwLock<HashMap<u64, Weak<Node>>>,
}

struct Node {
    store: Arc<Store>,
    inode: IndexInode<'static>,
}

impl Erofs {
    pub fn new(vfs: &Vfs, files: ImageFiles) -> SysResult<Arc<Self>> {
        let store = Store::new(vfs.new_device_id(), files)?;
        Ok(Arc::new(Self { root: store.node(store.index.root()?.nid)? }))
    }

    pub fn blobs(&self) -> &[Arc<OwnedFd>] {
        &self.root.store.blobs
    }
}

impl Store {
    fn new(device: DeviceId, ImageFiles { index, blobs }: ImageFiles) -> SysResult<Arc<Self>> {
        Ok(Arc::new(Self {
            device,
            index: Index::new(platform::host::map_immutable(&index)?)?,
            index_file: index.into(),
            blobs: blobs.into_iter().map(Arc::new).collect(),
            nodes: RwLock::default(),
        }))
    }

    fn node(self: &Arc<Self>, nid: u64) -> SysResult<Arc<Node>> {
        let known = self.nodes.read().get(&nid).and_then(Weak::upgrade);
        if let Some(node) = known {
            return Ok(node);
        }
        let inode = self.index.inode(nid)?;
        let mut nodes = self.nodes.write();
        let entry = nodes.entry(nid).or_default();
        Ok(entry.upgrade().unwrap_or_else(|| {
            let node = Arc::new(Node { store: self.clone(), inode });
            *entry = Arc::downgrade(&node);
            node
        }))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let mut nodes = self.store.nodes.write();
        if nodes.get(&self.inode.nid).is_some_and(|node| node.strong_count() == 0) {
            nodes.remove(&self.inode.nid);
        }
    }
}

impl FileSystem for Erofs {
    fn save(self: Arc<Self>, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn name(&self) -> &'static str {
        "erofs"
    }

    fn root(&self) -> Arc<dyn Inode> {
        self.root.clone()
    }

    fn statistics(&self) -> SysResult<Statistics> {
        Ok(Statistics { magic: abi::erofs::MAGIC.into(), block_size: BLOCK_SIZE, ..Statistics::default() })
    }

    fn is_stored(&self) -> bool {
        true
    }
}

/// The C library skips an entry whose inode number is 0.
fn inode_number(nid: u64) -> u64 {
    nid.wrapping_add(1)
}

impl Inode for Node {
    fn save(self: Arc<Self>, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn id(&self) -> InodeId {
        InodeId::new(self.store.device, inode_number(self.inode.nid))
    }

    fn kind(&self) -> FileKind {
        self.inode.kind
    }

    fn attributes(&self) -> SysResult<Attributes> {
        let IndexInode { kind, raw, .. } = self.inode;
        let time = Timespec { seconds: raw.mtime, nanos: raw.mtime_nsec.into() };
        let is_device = matches!(kind, FileKind::CharDevice | FileKind::BlockDevice);
        Ok(Attributes {
            id: self.id(),
            kind,
            permissions: self.permissions()?,
            links: raw.nlink.max(1),
            rdev: if is_device { DeviceId::decode(raw.union.into()) } else { DeviceId::default() },
            size: raw.size,
            blocks: if kind == FileKind::Symlink { 0 } else { raw.size.next_multiple_of(BLOCK_SIZE) / 512 },
            accessed: time,
            modified: time,
            changed: time,
            btime: None,
            flags: Default::default(),
        })
    }

    fn permissions(&self) -> SysResult<Permissions> {
        let abi::erofs::Inode { mode, uid, gid, .. } = self.inode.raw;
        Ok(Permissions { mode: u32::from(mode) & mode::ALL, uid, gid })
    }

    fn open(self: Arc<Self>, _: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        if flags.writable() || flags.contains(OpenFlags::TRUNC) {
            return err(EROFS);
        }
        let (blob, start) = match self.inode.chunk()? {
            Some(chunk) => (self.store.blobs.get(chunk.blob).or_errno(EIO)?, chunk.start),
            None => (&self.store.index_file, 0),
        };
        Ok(Box::new(file::ImageFile(Arc::new(Extent { fd: blob.clone(), start, size: self.inode.raw.size }))))
    }

    fn link_target(&self, _: &dyn VfsCaller) -> SysResult<LinkTarget> {
        Ok(LinkTarget::Path(self.store.index.link_target(&self.inode)?.into()))
    }

    fn as_directory(&self) -> Option<&dyn Directory> {
        (self.inode.kind == FileKind::Directory).then_some(self)
    }

    fn as_xattrs(&self) -> Option<&dyn Xattrs> {
        Some(self)
    }

    fn capabilities(&self) -> Option<Vec<u8>> {
        self.get(abi::capability::XATTR_NAME).ok()
    }
}

impl Directory for Node {
    fn lookup(&self, _: &dyn VfsCaller, name: &[u8], _: &[u8]) -> SysResult<Arc<dyn Inode>> {
        Ok(self.store.node(self.store.index.lookup(&self.inode, name)?)?)
    }

    fn list(&self, _: &dyn VfsCaller) -> SysResult<Arc<[DirEntry]>> {
        let entries = self.store.index.list(&self.inode)?.into_iter();
        Ok(entries
            .map(|it| DirEntry { name: it.name.into(), number: inode_number(it.nid), kind: it.kind })
            .collect())
    }
}

impl Xattrs for Node {
    fn get(&self, name: &[u8]) -> SysResult<Vec<u8>> {
        let found = self.inode.xattrs()?.into_iter().find(|(known, _)| known == name);
        found.map(|(_, value)| value.into()).or_errno(ENODATA)
    }

    fn names(&self) -> SysResult<Vec<Vec<u8>>> {
        Ok(self.inode.xattrs()?.into_iter().map(|(name, _)| name).collect())
    }

    fn set(&self, _: &[u8], _: &[u8], _: u32) -> SysResult<()> {
        err(EROFS)
    }

    fn remove(&self, _: &[u8]) -> SysResult<()> {
        err(EROFS)
    }

    fn acl_odds(&self) -> AclOdds {
        if self.inode.raw.xattr_size() == 0 { AclOdds::None } else { AclOdds::Possible }
    }
}
