//! Host files, through the gofer.
//!
//! Names, misses, link targets, listings and attributes are cached in a tree of `Node`s. The gofer watches every cached
//! directory, and `refresh` applies the inotify queue before the cache is used. An entry that no watch covers is valid
//! for one walk only. Data is never cached: it is read, written and mapped through host descriptors.
//!
//! Lock order: `HostFiles::renaming`, `HostFiles::cache`, a directory's `entries`, a node's `state`. The other
//! locks are leaves, but for a node's `locks` and `writing`. Only those and `renaming` are held during a call to the gofer,
//! and `cache` while changes are fetched from it.

mod cache;
mod changes;
mod checkpoint;
mod copy_up;
mod descriptors;
mod directory;
mod file;
mod idle;
mod inode;
mod inotify_events;
mod locks;
mod missing;
mod node;
mod prefetch;
mod validity;
mod xattr;

pub use checkpoint::{HostFilesRecord, HostMounts, HostRestorer};

use crate::checkpoint::{Ref, Saver};
use crate::config::HostMount;
use crate::prelude::*;
use crate::vfs::{FileSystem, Inode, InodeId, Statistics, Vfs};
use abi::file::DeviceId;
use gofer_protocol::ExportId;
use gofer_protocol::files::{Identity, Operation, Reply, WatchId, XattrScope};
use hashbrown::HashMap;
use node::Node;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// `V9FS_MAGIC`. Like 9p, this is a view of another kernel's files.
const MAGIC: u64 = 0x0102_1997;

/// What all host mounts share.
pub struct HostFiles {
    vfs: &'static Vfs,
    gofer: gofer_protocol::Client,
    has_fast_paths: bool,
    /// The number that guests know each of the host's devices by.
    devices: Mutex<HashMap<u64, DeviceId>>,
    cache: Mutex<cache::Cache>,
    /// How many nodes use each of the host's watches.
    watch_users: Mutex<HashMap<WatchId, u32>>,
    /// How many changes have been read from the inotify queue.
    changes_seen: AtomicU64,
    /// Changes have left the queue that the cache does not show yet.
    applying_changes: AtomicBool,
    /// Held from a rename on the host until the cache shows it.
    renaming: Mutex<()>,
    idle_fds: Mutex<idle::IdleFds>,
    prefetch_budgets: prefetch::PrefetchBudgets,
    /// Changes only while the sandbox boots.
    writable_trees: RwLock<Vec<Arc<Tree>>>,
    /// Set once a guest has watched a host file.
    watches: std::sync::OnceLock<&'static crate::vfs::inotify::Watches>,
    /// An async task is reading the host's inotify queue for guests' watches.
    is_listening: AtomicBool,
    /// A host file has been seen to have an ACL, so others are likely to.
    has_met_acl: AtomicBool,
}

/// One export, as mounted once.
struct Tree {
    files: &'static HostFiles,
    export: ExportId,
    is_writable: bool,
    is_slave: bool,
    shares_sockets: bool,
    xattr_scope: XattrScope,
    nodes: Mutex<HashMap<Identity, Weak<Node>>>,
    /// If it is writable: the first directory seen on each of the host's devices that it spans.
    tops: Mutex<HashMap<u64, Arc<Node>>>,
}

pub struct HostFs {
    root: Arc<Node>,
}

impl HostFiles {
    pub fn new(vfs: &'static Vfs, gofer: gofer_protocol::Client, has_fast_paths: bool) -> Self {
        Self {
            vfs,
            gofer,
            has_fast_paths,
            devices: Mutex::default(),
            cache: Mutex::default(),
            watch_users: Mutex::default(),
            changes_seen: AtomicU64::new(0),
            applying_changes: AtomicBool::new(false),
            renaming: Mutex::default(),
            idle_fds: Mutex::default(),
            prefetch_budgets: Default::default(),
            writable_trees: RwLock::default(),
            watches: Default::default(),
            is_listening: AtomicBool::new(false),
            has_met_acl: AtomicBool::new(false),
        }
    }

    pub fn mount(&'static self, mount: &HostMount) -> SysResult<Arc<dyn FileSystem>> {
        let found = self.gofer.root(mount.export).or_errno(ENODEV)?;
        let tree = Tree {
            files: self,
            export: mount.export,
            is_writable: mount.is_writable,
            is_slave: mount.is_slave,
            shares_sockets: mount.shares_sockets,
            xattr_scope: self.gofer.xattr_scope(mount.export),
            nodes: Mutex::default(),
            tops: Mutex::default(),
        };
        let tree = Arc::new(tree);
        self.writable_trees.write().extend(tree.is_writable.then(|| tree.clone()));
        let root = tree.node_for(found)?;
        root.state.lock().name = node::Name::Root;
        // The gofer described its roots before any change could be seen.
        self.begin_update(0).set_attributes(&root, found, None);
        if tree.is_writable {
            tree.tops.lock().insert(root.identity.device, root.clone());
        }
        Ok(Arc::new(HostFs { root }))
    }

    /// The device and inode that guests see for a host file.
    pub fn id_of(&self, Identity { device, inode }: Identity) -> InodeId {
        InodeId::new(*self.devices.lock().entry(device).or_insert_with(|| self.vfs.new_device_id()), inode)
    }

    /// sync(2), which reports no error.
    pub fn sync(&self) {
        let trees = self.writable_trees.read().clone();
        trees.iter().for_each(|tree| _ = tree.sync());
    }
}

impl Tree {
    fn sync(&self) -> SysResult<()> {
        let tops: Vec<_> = self.tops.lock().values().cloned().collect();
        let sync = |top: &Arc<Node>| match top.ask(Operation::SyncFileSystem) {
            // A btrfs subvolume has its own device, and can be removed.
            Err(ENOENT) => Ok(()),
            outcome => outcome.map(drop),
        };
        platform::runtime::blocking(|| tops.iter().map(sync).fold(Ok(()), Result::and))
    }
}

impl FileSystem for HostFs {
    fn save(self: Arc<Self>, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn is_stored(&self) -> bool {
        true
    }

    fn name(&self) -> &'static str {
        "gofer"
    }

    fn root(&self) -> Arc<dyn Inode> {
        self.root.clone()
    }

    fn statistics(&self) -> SysResult<Statistics> {
        let Reply::Space(space) = self.root.ask(Operation::MeasureSpace)? else { return err(EIO) };
        Ok(Statistics {
            magic: MAGIC,
            block_size: space.block_size,
            blocks: space.blocks,
            free_blocks: space.free_blocks,
            available_blocks: space.available_blocks,
            files: space.files,
            free_files: space.free_files,
        })
    }

    fn sync(&self) -> SysResult<()> {
        self.root.tree.sync()
    }

    fn refresh(&self) -> bool {
        validity::begin_walk();
        self.root.files().apply_changes();
        true
    }
}
