//! How a copy-on-write layer differs from what is below it, as the entries of an OCI layer.
//!
//! A directory that was renamed or replaced is given whole, with a whiteout for each name that its path had below. So no
//! directory needs to be opaque.

use super::Tmpfs;
use super::layer::Layer;
use super::node::Node;
use crate::base::Charge;
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{FileSystem, Inode, NewNode, Permissions, Statistics, VfsPath};
use abi::file::{FileKind, PATH_MAX};
use hashbrown::HashSet;
use std::any::Any;

/// What a name that waits to be visited is charged beyond its length.
const NAME_COST: usize = 32;

/// Paths are relative to the layer's root.
pub enum Change {
    Present(Vec<u8>, Arc<dyn Inode>),
    Removed(Vec<u8>),
}

/// A walk in the order of names, in which a directory comes before its contents.
pub struct Changes {
    root: Arc<Node>,
    /// The lower inode numbers of changed files with several names. Only a search of the whole tree finds those names.
    linked: HashSet<u64>,
    /// Not the call stack, which a guest's directories could overflow.
    open: Vec<OpenDirectory>,
    /// A change that waits until the directories above it have been given.
    held: Option<Change>,
    path: Vec<u8>,
}

struct OpenDirectory {
    node: Arc<Node>,
    path: Vec<u8>,
    /// The directory that has this path below the layer.
    base: Option<Arc<dyn Inode>>,
    /// Last first.
    names: Vec<Box<[u8]>>,
    is_given: bool,
    _charge: Charge,
}

/// One of a layer's trees, for a mount of its own. Unlike a second `Tmpfs`, it leaves the layer whole when it is dropped.
pub(super) struct Part {
    pub root: Arc<Node>,
    pub whole: Arc<dyn FileSystem>,
}

impl FileSystem for Part {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn name(&self) -> &'static str {
        self.whole.name()
    }

    fn root(&self) -> Arc<dyn Inode> {
        self.root.clone()
    }

    fn statistics(&self) -> SysResult<Statistics> {
        self.whole.statistics()
    }

    fn refresh(&self) -> bool {
        self.whole.refresh()
    }

    fn is_stored(&self) -> bool {
        true
    }
}

impl Node {
    /// Whether this node has been made or changed by anything but cloison's own mounts.
    fn is_changed(&self, layer: &Layer) -> bool {
        let changed = self.own.get().map(|own| own.metadata.read().attributes.changed);
        changed.is_some_and(|changed| layer.excluded.lock().get(&self.id.number) != Some(&changed))
    }

    fn comes_from(&self, inode: Option<&Arc<dyn Inode>>) -> bool {
        self.lower.as_ref().zip(inode).is_some_and(|(lower, inode)| lower.inode.id() == inode.id())
    }

    /// The node as it would be without what cloison itself did to it.
    fn as_saved(self: &Arc<Self>, layer: &Layer) -> Arc<dyn Inode> {
        match &self.lower {
            Some(lower) if !self.is_changed(layer) => lower.inode.clone(),
            _ => self.clone(),
        }
    }
}

impl Tmpfs {
    /// The copy-on-write layer whose root is mounted at `location`.
    pub fn layer_at(location: &VfsPath) -> SysResult<Arc<Self>> {
        let fs: Arc<dyn Any + Send + Sync> = location.mount().shared_fs();
        let is_layer = |fs: &Arc<Self>| fs.root.store.layer.is_some() && fs.root.id == location.inode().id();
        fs.downcast().ok().filter(is_layer).or_errno(EINVAL)
    }

    pub fn lower(&self) -> SysResult<Arc<dyn FileSystem>> {
        Ok(self.root.layer()?.lower.clone())
    }

    /// A directory that shares this file system's space, but has no name in it.
    pub fn unnamed_directory(&self, permissions: Permissions) -> SysResult<Arc<dyn Inode>> {
        Ok(Node::new(&self.root.store, NewNode::Directory, permissions)?)
    }

    /// A file system whose root is one of this one's files.
    pub fn part(self: &Arc<Self>, root: Arc<dyn Inode>) -> SysResult<Arc<dyn FileSystem>> {
        let root = (root as Arc<dyn Any + Send + Sync>).downcast().ok().or_errno(EXDEV)?;
        Ok(Arc::new(Part { root, whole: self.clone() }))
    }

    fn for_each_own_node(&self, mut visit: impl FnMut(&Node, &Layer)) {
        let Some(layer) = &self.root.store.layer else { return };
        let mut pending = vec![self.root.clone()];
        while let Some(node) = pending.pop() {
            visit(&node, layer);
            pending.extend(node.own_entries().into_iter().map(|(_, child)| child));
        }
    }

    /// The numbers of the nodes that count as changed now.
    pub fn changed_numbers(&self) -> HashSet<u64> {
        let mut numbers = HashSet::new();
        self.for_each_own_node(|node, layer| {
            numbers.extend(node.is_changed(layer).then_some(node.id.number))
        });
        numbers
    }

    /// Leaves every node but those of `kept` out of the changes, until it is changed again.
    pub fn exclude_changes(&self, kept: &HashSet<u64>) {
        self.for_each_own_node(|node, layer| {
            let Some(own) =
                node.own.get().filter(|_| node.is_changed(layer) && !kept.contains(&node.id.number))
            else {
                return;
            };
            let changed = &mut own.metadata.write().attributes.changed;
            // The clock of files is coarse. A change in the same tick must not give the same time.
            changed.nanos ^= 1;
            layer.excluded.lock().insert(node.id.number, *changed);
        });
    }

    pub fn changes(&self) -> SysResult<Changes> {
        let layer = self.root.layer()?;
        let linked = layer.linked().into_iter().filter(|node| node.is_changed(layer));
        let linked = linked.filter_map(|node| Some(node.lower.as_ref()?.inode.id().number)).collect();
        let mut changes =
            Changes { root: self.root.clone(), linked, open: Vec::new(), held: None, path: Vec::new() };
        changes.enter(self.root.clone(), Some(layer.lower.root()), true)?;
        Ok(changes)
    }
}

impl Changes {
    /// The path that was visited last, for an error's message.
    pub fn path(&self) -> &[u8] {
        &self.path
    }

    fn enter(&mut self, node: Arc<Node>, base: Option<Arc<dyn Inode>>, is_given: bool) -> SysResult<()> {
        let task = self.root.layer()?.task();
        let base = base.filter(|base| base.kind() == FileKind::Directory);
        let list = |inode: &dyn Inode| inode.as_directory().or_errno(ENOTDIR)?.list(task);
        let mut names = node.own_names();
        if !node.comes_from(base.as_ref()) {
            for lower in node.lower.iter().map(|lower| &lower.inode).chain(&base) {
                names.extend(list(&**lower)?.iter().map(|entry| entry.name.clone()));
            }
        } else if let Some(base) = base.as_ref().filter(|_| !self.linked.is_empty()) {
            let entries = list(&**base)?;
            let wanted = entries
                .iter()
                .filter(|it| it.kind == FileKind::Directory || self.linked.contains(&it.number));
            names.extend(wanted.map(|entry| entry.name.clone()));
        }
        names.sort_unstable_by(|a, b| b.cmp(a));
        names.dedup();
        let cost = self.path.len() + names.iter().map(|name| name.len() + NAME_COST).sum::<usize>();
        let _charge = task.budget().charge(cost as u64).or_errno(ENOMEM)?;
        self.open.push(OpenDirectory { node, path: self.path.clone(), base, names, is_given, _charge });
        Ok(())
    }

    /// Looks at one more name, and says whether there was one. `take` then has what it found, if anything.
    pub fn advance(&mut self) -> SysResult<bool> {
        let root = self.root.clone();
        let (layer, Some(directory)) = (root.layer()?, self.open.last_mut()) else { return Ok(false) };
        let Some(name) = directory.names.pop() else { return Ok(self.open.pop().is_some()) };
        self.path = crate::archive::join(&directory.path, &name);
        if self.path.len() >= PATH_MAX - 1 {
            return err(ENAMETOOLONG);
        }
        let base = directory.base.as_ref().and_then(|base| base.as_directory());
        let base = if_present(base.map_or(Err(ENOENT), |base| base.lookup(layer.task(), &name, b"")))?;
        // A socket is of no use without the process that listens on it, and tar has no entry for one.
        let node =
            if_present(directory.node.child(None, &name, b""))?.filter(|node| node.kind != FileKind::Socket);
        let Some(node) = node else {
            self.held = base.map(|_| Change::Removed(self.path.clone()));
            return Ok(true);
        };
        let is_moved = node.lower.is_some() && !node.comes_from(base.as_ref());
        let differs = is_moved || node.is_changed(layer);
        self.held = differs.then(|| Change::Present(self.path.clone(), node.as_saved(layer)));
        if node.kind == FileKind::Directory {
            self.enter(node, base, differs)?;
        }
        Ok(true)
    }

    /// The next of the changes that `advance` has found. A directory that is unchanged is given only above one that is not.
    pub fn take(&mut self) -> Option<Change> {
        self.held.as_ref()?;
        let Some(directory) = self.open.iter_mut().find(|directory| !directory.is_given) else {
            return self.held.take();
        };
        directory.is_given = true;
        Some(Change::Present(directory.path.clone(), directory.node.as_saved(self.root.layer().ok()?)))
    }
}

fn if_present<T>(found: SysResult<T>) -> SysResult<Option<T>> {
    match found {
        Err(ENOENT) => Ok(None),
        found => found.map(Some),
    }
}
