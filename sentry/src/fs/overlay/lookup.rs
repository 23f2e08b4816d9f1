//! Finding and listing names across the layers, and the table that gives each file one node.

use super::node::{Lowers, Name, Node, Place, Real};
use super::{Stack, address};
use crate::prelude::*;
use crate::vfs::{Access, DirEntry, Directory, Inode, VfsCaller};
use abi::file::{DeviceId, FileKind};
use hashbrown::{HashMap, HashSet};
use std::collections::VecDeque;

/// How many directories are kept although nothing else holds them, so that walks need not merge them again.
const RECENT_DIRECTORIES: usize = 1024;

#[derive(PartialEq, Eq, Hash)]
enum Key {
    /// The address of the upper inode.
    Upper(usize),
    /// The address of the directory's node, and the name in it.
    Lower(usize, Name),
}

#[derive(Default)]
pub(super) struct Table {
    nodes: HashMap<Key, Weak<Node>>,
    recent: VecDeque<Arc<Node>>,
}

impl Key {
    fn of(upper: Option<&Arc<dyn Inode>>, place: Option<&Place>) -> Option<Self> {
        let lower = || place.map(|place| Self::Lower(Arc::as_ptr(&place.parent).addr(), place.name.clone()));
        upper.map(|upper| Self::Upper(address(upper))).or_else(lower)
    }
}

pub(super) fn directory(inode: &Arc<dyn Inode>) -> SysResult<&dyn Directory> {
    inode.as_directory().or_errno(ENOTDIR)
}

pub(super) fn is_whiteout(inode: &Arc<dyn Inode>) -> bool {
    inode.kind() == FileKind::CharDevice && inode.attributes().is_ok_and(|it| it.rdev == DeviceId::default())
}

impl Stack {
    fn known(&self, key: &Key) -> Option<Arc<Node>> {
        self.table.lock().nodes.get(key)?.upgrade()
    }

    /// Returns the node that the table has for this one's file, which is another if two lookups have raced.
    pub fn register(&self, node: Arc<Node>) -> Arc<Node> {
        let Some(key) = Key::of(node.upper.get(), node.place.lock().as_ref()) else { return node };
        let mut table = self.table.lock();
        if let Some(winner) = table.nodes.get(&key).and_then(Weak::upgrade) {
            drop(table);
            return winner;
        }
        table.nodes.insert(key, Arc::downgrade(&node));
        table.recent.extend(node.is_directory().then(|| node.clone()));
        let evicted = if table.recent.len() > RECENT_DIRECTORIES { table.recent.pop_front() } else { None };
        drop(table);
        drop(evicted);
        node
    }

    /// A node is being dropped.
    pub fn forget(&self, upper: Option<&Arc<dyn Inode>>, place: Option<&Place>) {
        let (Some(key), nodes) = (Key::of(upper, place), &mut self.table.lock().nodes) else { return };
        if nodes.get(&key).is_some_and(|node| node.strong_count() == 0) {
            nodes.remove(&key);
        }
    }

    /// A node has left its place in the lower layers: it has been copied up, or removed.
    pub fn displace(&self, node: &Node) {
        let place = node.place.lock().take();
        let nodes = &mut self.table.lock().nodes;
        Key::of(None, place.as_ref()).inspect(|key| _ = nodes.remove(key));
        nodes.extend(Key::of(node.upper.get(), None).map(|key| (key, node.this.clone())));
    }

    /// Breaks the reference cycle between the table and its nodes.
    pub fn release_recent(&self) {
        let _recent = std::mem::take(&mut self.table.lock().recent);
    }

    /// What has this name in a real directory, be it a whiteout.
    pub fn look_up(&self, parent: &Arc<dyn Inode>, name: &[u8]) -> SysResult<Option<Arc<dyn Inode>>> {
        self.check(parent, Access::EXECUTE)?;
        match directory(parent)?.lookup(self.task(), name, b"") {
            Err(ENOENT) => Ok(None),
            Ok(found) if self.roots.contains(&address(&found)) => err(ELOOP),
            found => found.map(Some),
        }
    }

    /// Whether directories of the same name in the layers below are merged with this file.
    fn is_see_through(&self, inode: &Arc<dyn Inode>) -> SysResult<bool> {
        if inode.kind() != FileKind::Directory || self.marker(inode, "opaque").is_some_and(|it| it == b"y") {
            return Ok(false);
        }
        match self.marker(inode, "redirect") {
            Some(_) => Err(unsupported("redirects of overlayfs", EPERM)),
            None => Ok(true),
        }
    }
}

impl Node {
    pub fn upper_entry(&self, name: &[u8]) -> SysResult<Option<Arc<dyn Inode>>> {
        self.upper.get().map_or(Ok(None), |upper| self.stack.look_up(upper, name))
    }

    /// The lower files of this name that show. With `merges`, they lie under a directory, and so must be directories.
    pub fn lower_entries(&self, name: &[u8], mut merges: bool) -> SysResult<Lowers> {
        let mut found = Lowers::new();
        for (index, parent) in self.lowers.iter().enumerate() {
            let Some(inode) = self.stack.look_up(&parent.inode, name)? else { continue };
            if is_whiteout(&inode) || merges && inode.kind() != FileKind::Directory {
                break;
            }
            if inode.kind() == FileKind::Regular && self.stack.marker(&inode, "metacopy").is_some() {
                return Err(unsupported("metacopy files of overlayfs", EPERM));
            }
            merges = index + 1 < self.lowers.len() && self.stack.is_see_through(&inode)?;
            found.push(Real { inode, layer: parent.layer });
            if !merges {
                break;
            }
        }
        Ok(found)
    }

    /// The caller holds `Stack::tree`.
    pub fn find(&self, name: &[u8]) -> SysResult<Option<Arc<Self>>> {
        let stack = &self.stack;
        if let Some(upper) = self.upper_entry(name)? {
            if is_whiteout(&upper) {
                return Ok(None);
            }
            if let Some(node) = stack.known(&Key::Upper(address(&upper))) {
                return Ok(Some(node));
            }
            let merges = !self.lowers.is_empty() && stack.is_see_through(&upper)?;
            let lowers = if merges { self.lower_entries(name, true)? } else { Lowers::new() };
            return Self::new(stack, Some(upper), lowers, None).map(Some);
        }
        if self.lowers.is_empty() {
            return Ok(None);
        }
        if let Some(node) = stack.known(&Key::Lower(std::ptr::from_ref(self).addr(), name.into())) {
            return Ok(Some(node));
        }
        let lowers = self.lower_entries(name, false)?;
        let place = || self.this.upgrade().map(|parent| Place { parent, name: name.into() });
        (!lowers.is_empty()).then(|| Self::new(stack, None, lowers, place())).transpose()
    }

    /// The caller holds `Stack::tree`.
    pub fn entries(&self, task: &dyn VfsCaller) -> SysResult<Vec<DirEntry>> {
        let stack = &self.stack;
        let lowers = self.lowers.iter().map(|real| (&real.inode, Some(stack.lowers[real.layer].tag)));
        let mut layers = self.upper.get().map(|upper| (upper, None)).into_iter().chain(lowers).peekable();
        let (mut merged, mut seen) = (Vec::new(), HashSet::new());
        while let Some((inode, tag)) = layers.next() {
            stack.check(inode, Access::READ)?;
            for entry in directory(inode)?.list(task)?.iter() {
                let is_hidden = match layers.peek() {
                    Some(_) => !seen.insert(entry.name.clone()),
                    None => seen.contains(&entry.name),
                };
                let is_device = entry.kind == FileKind::CharDevice;
                if is_hidden
                    || is_device && stack.look_up(inode, &entry.name)?.is_some_and(|it| is_whiteout(&it))
                {
                    continue;
                }
                let number = tag
                    .map_or_else(|| stack.origins.lock().number_of(entry.number), |tag| entry.number ^ tag);
                merged.push(DirEntry { number, ..entry.clone() });
            }
        }
        Ok(merged)
    }
}
