//! Directories. Every change is made under `Store::tree`, so it sees and leaves a consistent tree.

use super::node::{Body, Node, UpperState};
use crate::base::Charge;
use crate::prelude::*;
use crate::vfs::{DirEntry, Directory, Inode, NewNode, Permissions, RenameMode, VfsCaller};
use abi::file::FileKind;
use hashbrown::HashMap;
use platform::sync::MutexGuard;
use std::any::Any;

/// What an entry adds to the size of its directory, as in Linux's tmpfs.
pub const ENTRY_SIZE: u64 = 20;
/// What an entry is charged beyond its name.
const ENTRY_COST: u64 = 80;

pub(super) struct Entries {
    names: HashMap<Box<[u8]>, Entry>,
    next_serial: u64,
    charge: Charge,
}

struct Entry {
    /// The entry's sort key in a listing.
    serial: u64,
    /// `None` for a whiteout, which hides the lower directory's entry.
    node: Option<Arc<Node>>,
}

fn cost(name: &[u8]) -> u64 {
    ENTRY_COST + name.len() as u64
}

impl Entries {
    pub fn new(charge: Charge) -> Self {
        Self { names: HashMap::new(), next_serial: 0, charge }
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Arc<Node>> {
        self.names.drain().filter_map(|(_, entry)| entry.node)
    }

    /// Oldest first, with the whiteouts.
    pub fn in_order(&self) -> Vec<(Vec<u8>, Option<Arc<Node>>)> {
        let mut all = Vec::from_iter(&self.names);
        all.sort_unstable_by_key(|(_, entry)| entry.serial);
        all.into_iter().map(|(name, entry)| (name.to_vec(), entry.node.clone())).collect()
    }

    /// Fails only for a name that has no entry yet.
    pub fn set(&mut self, name: &[u8], node: Option<Arc<Node>>) -> SysResult<()> {
        if let Some(entry) = self.names.get_mut(name) {
            entry.node = node;
        } else if self.charge.resize(self.charge.bytes() + cost(name)) {
            self.next_serial += 1;
            self.names.insert(name.into(), Entry { serial: self.next_serial, node });
        } else {
            return err(ENOSPC);
        }
        Ok(())
    }

    fn remove(&mut self, name: &[u8]) {
        if self.names.remove(name).is_some() {
            let _ = self.charge.resize(self.charge.bytes() - cost(name));
        }
        if self.names.len() < self.names.capacity() / 8 {
            self.names.shrink_to_fit();
        }
    }
}

/// A directory that is being changed.
struct Edit<'a> {
    node: &'a Node,
    own: &'a UpperState,
    entries: &'a RwLock<Entries>,
    tree: &'a MutexGuard<'a, ()>,
}

impl<'a> Edit<'a> {
    fn begin(node: &'a Node, tree: &'a MutexGuard<'a, ()>) -> SysResult<Self> {
        let own = node.copy_up_under(tree)?;
        if own.metadata.read().attributes.links == 0 {
            return err(ENOENT);
        }
        Ok(Self { node, own, entries: node.entries().or_errno(ENOTDIR)?, tree })
    }

    fn find(&self, name: &[u8]) -> SysResult<Option<Arc<Node>>> {
        match self.node.child(None, name, b"") {
            Err(ENOENT) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Like `find`, and makes sure that the node has state and an entry of its own, so that nothing that
    /// follows can fail.
    fn hold(&self, name: &[u8]) -> SysResult<Option<Arc<Node>>> {
        let Some(child) = self.find(name)? else { return Ok(None) };
        child.copy_up_under(self.tree)?;
        self.node.keep(name, &child)?;
        Ok(Some(child))
    }

    fn add(&self, name: &[u8], child: &Arc<Node>) -> SysResult<()> {
        if self.find(name)?.is_some() {
            return err(EEXIST);
        }
        self.entries.write().set(name, Some(child.clone()))?;
        self.account(Some(child), None);
        Ok(())
    }

    /// Takes away an entry that `hold` returned.
    fn take(&self, name: &[u8], child: &Node) -> SysResult<()> {
        let hides_nothing =
            self.node.lower.is_none() || self.node.lower_child(None, name, b"").err() == Some(ENOENT);
        if hides_nothing {
            self.entries.write().remove(name);
        } else {
            self.entries.write().set(name, None)?;
        }
        self.account(None, Some(child));
        Ok(())
    }

    /// Updates the directory's attributes for a child that came and one that went.
    fn account(&self, came: Option<&Node>, went: Option<&Node>) {
        self.own.mark_modified();
        let attributes = &mut self.own.metadata.write().attributes;
        let directories =
            |child: Option<&Node>| u32::from(child.is_some_and(|it| it.kind == FileKind::Directory));
        // Some lower file systems give every directory one link.
        if attributes.links > 1 {
            attributes.links =
                (attributes.links.saturating_add(directories(came)) - directories(went)).max(2);
        }
        if self.node.lower.is_none() {
            attributes.size = (self.entries.read().names.len() as u64 + 2) * ENTRY_SIZE;
        }
    }

    fn remove(&self, name: &[u8], directory: bool) -> SysResult<()> {
        let child = self.hold(name)?.or_errno(ENOENT)?;
        child.check_replaceable(directory)?;
        self.take(name, &child)?;
        child.drop_link()
    }
}

impl Node {
    pub fn entries(&self) -> Option<&RwLock<Entries>> {
        if let Body::Directory(entries) = &self.own.get()?.body { Some(entries) } else { None }
    }

    /// The entries that do not exist only in the lower directory, sorted by name.
    pub fn own_entries(&self) -> Vec<(Box<[u8]>, Arc<Node>)> {
        let Some(entries) = self.entries().map(|lock| lock.read()) else { return Vec::new() };
        let present =
            entries.names.iter().filter_map(|(name, entry)| Some((name.clone(), entry.node.clone()?)));
        let mut present: Vec<_> = present.collect();
        present.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        present
    }

    /// The names of those entries, and of the whiteouts.
    pub fn own_names(&self) -> Vec<Box<[u8]>> {
        self.entries().map_or(Vec::new(), |entries| entries.read().names.keys().cloned().collect())
    }

    fn lower_directory(&self) -> Option<&dyn Directory> {
        self.lower.as_ref()?.inode.as_directory()
    }

    fn lower_child(
        &self,
        task: Option<&dyn VfsCaller>,
        name: &[u8],
        ahead: &[u8],
    ) -> SysResult<Arc<dyn Inode>> {
        let (lower, layer) = (self.lower_directory().or_errno(ENOENT)?, self.layer()?);
        lower.lookup(task.unwrap_or_else(|| layer.task()), name, ahead)
    }

    pub fn child(&self, task: Option<&dyn VfsCaller>, name: &[u8], ahead: &[u8]) -> SysResult<Arc<Node>> {
        if let Some(entries) = self.entries()
            && let Some(entry) = entries.read().names.get(name)
        {
            return entry.node.clone().or_errno(ENOENT);
        }
        let inode = self.lower_child(task, name, ahead)?;
        Ok(self.layer()?.node_for(self, name, inode))
    }

    /// Gives a lower file an entry of its own, unless the name has one.
    pub fn keep(&self, name: &[u8], child: &Arc<Node>) -> SysResult<()> {
        let mut entries = self.entries().or_errno(ENOTDIR)?.write();
        if entries.names.contains_key(name) { Ok(()) } else { entries.set(name, Some(child.clone())) }
    }

    /// Checks that this node may be replaced by a directory, or by another kind of file.
    fn check_replaceable(&self, by_directory: bool) -> SysResult<()> {
        let Some(entries) = self.entries() else { return if by_directory { err(ENOTDIR) } else { Ok(()) } };
        if !by_directory {
            return err(EISDIR);
        }
        let is_empty = match &self.store.layer {
            Some(layer) if self.lower.is_some() => self.list(layer.task())?.is_empty(),
            _ => entries.read().names.is_empty(),
        };
        if is_empty { Ok(()) } else { err(ENOTEMPTY) }
    }

    /// Whether `directory`, which has been copied up, is this node or lies below it.
    fn leads_to(self: &Arc<Self>, directory: &Self) -> bool {
        let mut pending = vec![self.clone()];
        while let Some(node) = pending.pop() {
            if std::ptr::eq(&*node, directory) {
                return true;
            }
            let Some(entries) = node.entries().map(|lock| lock.read()) else { continue };
            let children = entries.names.values().filter_map(|entry| entry.node.as_ref());
            pending.extend(children.filter(|child| child.kind == FileKind::Directory).cloned());
        }
        false
    }

    fn drop_link(&self) -> SysResult<()> {
        let (own, is_directory) = (self.own.get().or_errno(EIO)?, self.kind == FileKind::Directory);
        own.update_links(|links| if is_directory { 0 } else { links.saturating_sub(1) });
        if let Some(lower) = self.lower.as_ref().filter(|_| own.metadata.read().attributes.links == 0) {
            self.layer()?.unlinked(&lower.inode);
        }
        Ok(())
    }

    fn sibling<'a>(&self, inode: &'a Arc<dyn Inode>) -> SysResult<&'a Node> {
        let node = (&**inode as &dyn Any).downcast_ref::<Node>();
        node.filter(|node| Arc::ptr_eq(&node.store, &self.store)).or_errno(EXDEV)
    }
}

impl Directory for Node {
    fn lookup(&self, task: &dyn VfsCaller, name: &[u8], ahead: &[u8]) -> SysResult<Arc<dyn Inode>> {
        Ok(self.child(Some(task), name, ahead)?)
    }

    fn list(&self, task: &dyn VfsCaller) -> SysResult<Arc<[DirEntry]>> {
        let below = self.lower_directory().map_or(Ok(Arc::default()), |lower| lower.list(task));
        let (Some(own), Some(entries)) = (self.own.get(), self.entries()) else { return below };
        let below =
            below.or_else(
                |error| if matches!(error, ENOENT | ESTALE) { Ok(Arc::default()) } else { Err(error) },
            )?;
        own.mark_accessed();
        let names = &entries.read().names;
        let mut present: Vec<_> = names
            .iter()
            .filter_map(|(name, entry)| Some((entry.serial, name, entry.node.as_ref()?)))
            .collect();
        present.sort_unstable_by_key(|(serial, ..)| std::cmp::Reverse(*serial));
        let present = present.into_iter().map(|(_, name, node)| DirEntry {
            name: name.clone(),
            number: node.id.number,
            kind: node.kind,
        });
        Ok(present.chain(below.iter().filter(|entry| !names.contains_key(&entry.name)).cloned()).collect())
    }

    fn create(&self, name: &[u8], node: NewNode<'_>, permissions: Permissions) -> SysResult<Arc<dyn Inode>> {
        let child = self.new_child(node, permissions)?;
        Edit::begin(self, &self.store.tree.lock())?.add(name, &child)?;
        Ok(child)
    }

    fn create_unnamed(&self, permissions: Permissions) -> SysResult<Arc<dyn Inode>> {
        let file = self.new_child(NewNode::Regular, permissions)?;
        file.drop_link()?;
        Ok(file)
    }

    fn link(&self, name: &[u8], inode: &Arc<dyn Inode>) -> SysResult<()> {
        let (child, tree) = (self.sibling(inode)?, self.store.tree.lock());
        let own = child.copy_up_under(&tree)?;
        Edit::begin(self, &tree)?.add(name, &child.this.upgrade().or_errno(ENOENT)?)?;
        own.update_links(|links| links.saturating_add(1));
        Ok(())
    }

    fn unlink(&self, name: &[u8]) -> SysResult<()> {
        Edit::begin(self, &self.store.tree.lock())?.remove(name, false)
    }

    fn remove_directory(&self, name: &[u8]) -> SysResult<()> {
        Edit::begin(self, &self.store.tree.lock())?.remove(name, true)
    }

    fn rename(&self, name: &[u8], to: &Arc<dyn Inode>, new_name: &[u8], mode: RenameMode) -> SysResult<()> {
        let tree = self.store.tree.lock();
        let (from, to) = (Edit::begin(self, &tree)?, Edit::begin(self.sibling(to)?, &tree)?);
        let (moved, target) = (from.hold(name)?.or_errno(ENOENT)?, to.hold(new_name)?);
        match (&target, mode) {
            (Some(_), RenameMode::NoReplace) => return err(EEXIST),
            (None, RenameMode::Exchange) => return err(ENOENT),
            (Some(target), _) if Arc::ptr_eq(target, &moved) => return Ok(()),
            (Some(target), RenameMode::Replace) => {
                target.check_replaceable(moved.kind == FileKind::Directory)?
            }
            _ => {}
        }
        // The VFS has checked by its dentries, which do not show what was moved through an overlay, or beneath one.
        let exchanged = target.as_ref().filter(|_| mode == RenameMode::Exchange);
        if !std::ptr::eq(self, to.node)
            && (moved.leads_to(to.node) || exchanged.is_some_and(|it| it.leads_to(self)))
        {
            return err(EINVAL);
        }
        to.entries.write().set(new_name, Some(moved.clone()))?;
        to.account(Some(&moved), target.as_deref());
        moved.copy_up_under(&tree)?.update_links(|links| links);
        match target {
            Some(target) if mode == RenameMode::Exchange => {
                target.copy_up_under(&tree)?.update_links(|links| links);
                from.account(Some(&target), Some(&moved));
                from.entries.write().set(name, Some(target))
            }
            target => from.take(name, &moved).and(target.map_or(Ok(()), |target| target.drop_link())),
        }
    }
}
