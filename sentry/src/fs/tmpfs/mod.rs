//! Files in the Sentry's memory: tmpfs, memfds, and the throw-away layer.
//!
//! The layer is a tmpfs whose nodes start as views of another file system's. A node takes a copy of its
//! attributes when it is first changed, and of its data when that is; see `layer`. The layer over an image keeps
//! its files' data on disk; see `disk`.
//!
//! Lock order: `MemoryFiles::mounted`; `Store::tree`; a directory's entries or a file's contents; a node's metadata
//! or origin; the layer's table; the disk's locks.

mod changes;
mod checkpoint;
mod data;
mod directory;
mod disk;
mod disk_extents;
mod extents;
mod file;
mod layer;
mod mappable;
mod memfd;
mod node;
mod saved;
mod storage;
mod written;

pub use changes::Change;
pub use checkpoint::{DataRecord, MemoryFilesRecord, TmpfsRestorer, restore_shared_memory};
pub use file::MemoryFile;
pub use memfd::new_memfd;
pub use written::Filter;

use crate::base::Budget;
use crate::checkpoint::{Ref, Saver};
use crate::config::DiskFiles;
use crate::prelude::*;
use crate::vfs::{FileSystem, Inode, NewNode, Permissions, Statistics, Vfs, VfsCaller};
use abi::raw::general::TMPFS_MAGIC;
use abi::{file::DeviceId, memory::PAGE_SIZE};
use disk::Disk;
use layer::Layer;
use node::Node;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// What a node is charged, apart from its names, data and extended attributes.
const NODE_COST: u64 = 512;

/// What all files in memory share.
pub struct MemoryFiles {
    vfs: &'static Vfs,
    budget: Arc<Budget>,
    /// Holds memfds and shared memory.
    hidden: OnceLock<Arc<Store>>,
    mounted: Mutex<Vec<written::Mounted>>,
}

impl MemoryFiles {
    pub fn new(vfs: &'static Vfs, budget: &Arc<Budget>) -> Self {
        // Full file systems must leave enough for the pipes and listings that it takes to empty them.
        let budget = budget.part(budget.limit() / 8 * 7);
        Self { vfs, budget, hidden: OnceLock::new(), mounted: Mutex::default() }
    }
}

/// What the nodes of one file system share.
struct Store {
    device: DeviceId,
    /// For the pages of files: the `size` of the mount.
    space: Arc<Budget>,
    /// For everything else.
    overhead: Arc<Budget>,
    next_number: AtomicU64,
    /// Whether any node has ever had an ACL of its own. Until then, no check of permission looks for one.
    has_acls: AtomicBool,
    /// Likewise for inode flags.
    has_flags: AtomicBool,
    /// Held to change any directory. Readers do without it.
    tree: Mutex<()>,
    layer: Option<Layer>,
    /// Without it, the data of files is in memory.
    disk: Option<Arc<Disk>>,
}

impl Store {
    fn new(files: &MemoryFiles, size: Option<u64>, layer: Option<Layer>) -> Self {
        let all = &files.budget;
        Self {
            device: files.vfs.new_device_id(),
            space: all.part(size.filter(|size| *size > 0).unwrap_or(all.limit())),
            overhead: all.part(all.limit()),
            next_number: AtomicU64::new(if layer.is_some() { layer::FIRST_OWN_NUMBER } else { 1 }),
            has_acls: AtomicBool::new(false),
            has_flags: AtomicBool::new(false),
            tree: Mutex::new(()),
            layer,
            disk: None,
        }
    }

    fn new_number(&self) -> u64 {
        self.next_number.fetch_add(1, Relaxed)
    }
}

pub struct Tmpfs {
    root: Arc<Node>,
}

impl Tmpfs {
    pub fn is_layer(&self) -> bool {
        self.root.store.layer.is_some()
    }

    /// An empty tmpfs, whose files may take `size` bytes.
    pub fn new(files: &MemoryFiles, root: Permissions, size: Option<u64>) -> SysResult<Arc<Self>> {
        Self::with_root(files, NewNode::Directory, root, size)
    }

    pub(super) fn with_root(
        files: &MemoryFiles,
        root: NewNode,
        permissions: Permissions,
        size: Option<u64>,
    ) -> SysResult<Arc<Self>> {
        Ok(Arc::new(Self { root: Node::new(&Arc::new(Store::new(files, size, None)), root, permissions)? }))
    }

    /// `EINVAL` if its files take more. 0 means no limit of its own.
    pub fn resize(&self, size: u64) -> SysResult<()> {
        let Store { space, overhead, .. } = &*self.root.store;
        let size = if size == 0 { overhead.limit() } else { size };
        if space.used() > size {
            return err(EINVAL);
        }
        space.set_limit(size);
        Ok(())
    }

    /// A tmpfs that starts as `lower`, and never writes to it. `reader` reads `lower` outside a guest's syscall.
    /// With `disk`, the data of its files goes there, up to so many bytes.
    pub fn over(
        files: &MemoryFiles,
        reader: Arc<dyn VfsCaller>,
        lower: Arc<dyn FileSystem>,
        disk: Option<(DiskFiles, u64)>,
    ) -> Arc<Self> {
        let root = lower.root();
        let mut store = Store::new(files, None, Some(Layer::new(reader, lower)));
        if let Some((disk, size)) = disk {
            (store.disk, store.space) = (Some(Disk::new(disk)), Budget::new(size));
        }
        Arc::new(Self { root: Node::view(&Arc::new(store), root, None) })
    }
}

/// A file system that is one regular file, owned by root.
pub fn text_file(files: &MemoryFiles, text: &[u8]) -> SysResult<Arc<Tmpfs>> {
    let fs = Tmpfs::with_root(files, NewNode::Regular, Permissions { mode: 0o644, uid: 0, gid: 0 }, None)?;
    let written = fs.root.modify_data(|data, _| data.write(0, &mut &*text))?;
    if written == text.len() { Ok(fs) } else { err(ENOSPC) }
}

impl FileSystem for Tmpfs {
    fn save(self: Arc<Self>, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn is_stored(&self) -> bool {
        true
    }

    fn name(&self) -> &'static str {
        if self.root.store.layer.is_some() { "overlay" } else { "tmpfs" }
    }

    fn root(&self) -> Arc<dyn Inode> {
        self.root.clone()
    }

    fn statistics(&self) -> SysResult<Statistics> {
        let Store { space, overhead, .. } = &*self.root.store;
        let free_blocks = space.free_space() / PAGE_SIZE;
        Ok(Statistics {
            // A layer can be the upper one of an overlay. Podman would not try that on overlayfs.
            magic: TMPFS_MAGIC.into(),
            block_size: PAGE_SIZE,
            blocks: space.used() / PAGE_SIZE + free_blocks,
            free_blocks,
            available_blocks: free_blocks,
            files: (overhead.used() + overhead.free_space()) / NODE_COST,
            free_files: overhead.free_space() / NODE_COST,
        })
    }

    fn refresh(&self) -> bool {
        self.root.store.layer.as_ref().is_some_and(|layer| layer.lower.refresh())
    }

    fn options(&self) -> String {
        format!(",size={}k", self.root.store.space.limit() >> 10)
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        if let Some(layer) = &self.root.store.layer {
            layer.release_nodes();
        }
    }
}
