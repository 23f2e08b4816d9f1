//! Copy-on-write for a tmpfs that is the upper layer over another file system, as in overlayfs.
//!
//! Looking a lower file up gives a view: a node with no state of its own, which remembers the name that it
//! was found under. Its first change copies its attributes up and enters it in its directory, which is
//! copied up in turn. From then on it is held by name like any other node, wherever it is moved, and
//! a directory keeps showing the lower entries that its own do not hide.

use super::Store;
use super::node::{Node, UpperState};
use crate::prelude::*;
use crate::vfs::{FileSystem, Inode, InodeId, LinkTarget, VfsCaller};
use abi::file::{DeviceId, FileKind};
use hashbrown::HashMap;
use platform::sync::MutexGuard;
use std::collections::VecDeque;
use std::sync::OnceLock;

/// Lower files keep their numbers, and new ones start here. All stay exact as doubles.
pub const FIRST_OWN_NUMBER: u64 = 1 << 44;
/// How many views are kept although nothing else holds them, so that walks need not make them again.
const RECENT_VIEWS: usize = 4096;

pub(super) struct Layer {
    pub lower: Arc<dyn FileSystem>,
    reader: Arc<dyn VfsCaller>,
    table: RwLock<Table>,
    /// The nodes that cloison itself made or changed, by number, with the change times that it left.
    pub excluded: Mutex<HashMap<u64, abi::time::Timespec>>,
}

#[derive(Default)]
struct Table {
    /// By the address of the lower inode.
    nodes: HashMap<usize, Weak<Node>>,
    recent: VecDeque<Arc<Node>>,
    /// Changed files that may have other names below, which nothing else would hold.
    linked: HashMap<usize, Arc<Node>>,
    /// The host devices met below, in order.
    devices: Vec<DeviceId>,
}

pub(super) struct Lower {
    pub inode: Arc<dyn Inode>,
    /// Where a view was last found. `None` for the root and for what has been copied up.
    pub origin: Mutex<Option<Origin>>,
}

pub(super) struct Origin {
    pub parent: Arc<Node>,
    pub name: Box<[u8]>,
}

impl Lower {
    pub fn take_parent(&mut self) -> Option<Arc<Node>> {
        self.origin.get_mut().take().map(|origin| origin.parent)
    }
}

fn key(inode: &Arc<dyn Inode>) -> usize {
    Arc::as_ptr(inode).addr()
}

impl Layer {
    pub fn new(reader: Arc<dyn VfsCaller>, lower: Arc<dyn FileSystem>) -> Self {
        let table = Table { devices: vec![lower.root().id().device], ..Table::default() };
        Self { lower, reader, table: RwLock::new(table), excluded: Mutex::default() }
    }

    /// The caller that reads the lower file system outside a guest's syscall.
    pub fn task(&self) -> &dyn VfsCaller {
        &*self.reader
    }

    /// The number that a lower file has in the layer, which is one device.
    fn number(&self, lower: InodeId) -> u64 {
        let devices = &mut self.table.write().devices;
        let index = devices.iter().position(|device| *device == lower.device).unwrap_or_else(|| {
            devices.push(lower.device);
            devices.len() - 1
        });
        lower.number ^ (index as u64 * 2 * FIRST_OWN_NUMBER)
    }

    /// The node for what `name` is below `parent`.
    pub fn node_for(&self, parent: &Node, name: &[u8], inode: Arc<dyn Inode>) -> Arc<Node> {
        let key = key(&inode);
        let origin = || Some(Origin { parent: parent.this.upgrade()?, name: name.into() });
        let known = self.table.read().nodes.get(&key).and_then(Weak::upgrade);
        if let Some(node) = known {
            node.found_as(parent, name, origin);
            return node;
        }
        let node = Node::view(&parent.store, inode, origin());
        let mut table = self.table.write();
        if let Some(winner) = table.nodes.get(&key).and_then(Weak::upgrade) {
            drop(table);
            return winner;
        }
        table.nodes.insert(key, Arc::downgrade(&node));
        table.recent.push_back(node.clone());
        let evicted = if table.recent.len() > RECENT_VIEWS { table.recent.pop_front() } else { None };
        drop(table);
        drop(evicted);
        node
    }

    /// Makes a restored node the one for its lower inode.
    pub fn adopt(&self, node: &Arc<Node>) {
        self.table
            .write()
            .nodes
            .extend(node.lower.as_ref().map(|lower| (key(&lower.inode), Arc::downgrade(node))));
    }

    pub fn hold_linked(&self, node: &Arc<Node>) {
        let _old = node
            .lower
            .as_ref()
            .map(|lower| self.table.write().linked.insert(key(&lower.inode), node.clone()));
    }

    pub fn devices(&self) -> Vec<DeviceId> {
        self.table.read().devices.clone()
    }

    pub fn set_devices(&self, devices: Vec<DeviceId>) {
        self.table.write().devices = devices;
    }

    /// A node for this inode is being dropped.
    pub fn forget(&self, inode: &Arc<dyn Inode>) {
        let nodes = &mut self.table.write().nodes;
        if nodes.get(&key(inode)).is_some_and(|node| node.strong_count() == 0) {
            nodes.remove(&key(inode));
        }
    }

    /// The file made from this inode has lost its last name.
    pub fn unlinked(&self, inode: &Arc<dyn Inode>) {
        let _node = self.table.write().linked.remove(&key(inode));
    }

    /// The changed files that may have names which no directory of the layer holds.
    pub fn linked(&self) -> Vec<Arc<Node>> {
        self.table.read().linked.values().cloned().collect()
    }

    /// Drops the layer's references to its nodes, to break the reference cycle.
    pub fn release_nodes(&self) {
        let mut table = self.table.write();
        let held = (std::mem::take(&mut table.recent), std::mem::take(&mut table.linked));
        drop(table);
        drop(held);
    }
}

impl Node {
    pub fn view(store: &Arc<Store>, inode: Arc<dyn Inode>, origin: Option<Origin>) -> Arc<Self> {
        let number = store.layer.as_ref().map_or(0, |layer| layer.number(inode.id()));
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            store: store.clone(),
            id: InodeId::new(store.device, number),
            kind: inode.kind(),
            lower: Some(Lower { inode, origin: Mutex::new(origin) }),
            own: OnceLock::new(),
        })
    }

    /// Follows a view to a new name: another link, or one that the host gave it.
    fn found_as(&self, parent: &Node, name: &[u8], new_origin: impl FnOnce() -> Option<Origin>) {
        let Some(lower) = &self.lower else { return };
        let is_current = |origin: &Origin| std::ptr::eq(&*origin.parent, parent) && *origin.name == *name;
        if lower.origin.lock().as_ref().is_none_or(is_current) {
            return;
        }
        // Origins must not form a loop, however the host has shuffled directories.
        let mut above = std::iter::successors(parent.this.upgrade(), |node| node.origin_parent());
        if !above.any(|node| std::ptr::eq(&*node, self)) {
            let _old =
                lower.origin.lock().as_mut().zip(new_origin()).map(|(old, new)| std::mem::replace(old, new));
        }
    }

    fn origin_parent(&self) -> Option<Arc<Node>> {
        Some(self.lower.as_ref()?.origin.lock().as_ref()?.parent.clone())
    }

    pub fn layer(&self) -> SysResult<&Layer> {
        self.store.layer.as_ref().or_errno(EIO)
    }

    /// The node's own state, which a view gets now.
    pub fn copy_up(&self) -> SysResult<&UpperState> {
        self.own.get().map_or_else(|| self.copy_up_under(&self.store.tree.lock()), |own| Ok(own))
    }

    pub fn copy_up_under(&self, _tree: &MutexGuard<()>) -> SysResult<&UpperState> {
        if self.own.get().is_none() {
            let chain = std::iter::successors(self.this.upgrade(), |node| node.origin_parent());
            let views: Vec<_> = chain.take_while(|node| node.own.get().is_none()).collect();
            views.iter().rev().try_for_each(Self::copy_one_up)?;
        }
        self.own.get().map(|own| &**own).or_errno(EIO)
    }

    fn copy_one_up(self: &Arc<Self>) -> SysResult<()> {
        let (layer, lower) = (self.layer()?, self.lower.as_ref().or_errno(EIO)?);
        let attributes = self.lower_attributes()?;
        let target = match (self.kind == FileKind::Symlink).then(|| lower.inode.link_target(layer.task())) {
            None => Vec::new(),
            Some(target) => match target? {
                LinkTarget::Path(target) => target,
                LinkTarget::Jump(_) => return err(EXDEV),
            },
        };
        let own = UpperState::new(&self.store, attributes, &target, false)?;
        let origin = lower.origin.lock().as_ref().map(|origin| (origin.parent.clone(), origin.name.clone()));
        if let Some((parent, name)) = origin {
            parent.keep(&name, self)?;
        }
        self.own.get_or_init(|| own);
        let _origin = lower.origin.lock().take();
        let mut table = layer.table.write();
        // From now on only its names may keep it, or removing it would not free its data.
        if let Some(index) = table.recent.iter().rposition(|node| Arc::ptr_eq(node, self)) {
            table.recent.remove(index);
        }
        if self.kind != FileKind::Directory && attributes.links > 1 {
            table.linked.insert(key(&lower.inode), self.clone());
        }
        Ok(())
    }
}
