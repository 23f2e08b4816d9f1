//! The file tree that results from applying layers in turn, as Docker does.

use crate::image::layer::tar::{Attributes, Kind, quote};
use crate::image::limits;
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// The files that AUFS keeps for itself at the top of a layer. Hard links may lead to them.
const AUFS: &[u8] = b".wh..wh.";

pub type NodeId = usize;
pub const ROOT: NodeId = 0;

pub struct Node {
    pub attributes: Attributes,
    pub data: Data,
}

pub enum Data {
    /// `start` is an offset in the layer's blob.
    File {
        layer: u16,
        start: u64,
        size: u64,
    },
    Directory(Directory),
    Symlink(Vec<u8>),
    /// A device or a FIFO, with its `S_IFMT` bits.
    Special {
        file_type: u32,
        device: u32,
    },
}

pub struct Directory {
    pub children: BTreeMap<Box<[u8]>, Child>,
    pub parent: NodeId,
    depth: u16,
    /// Nothing below the directory is from a layer lower than this.
    opaque_since: u16,
}

#[derive(Clone, Copy)]
pub struct Child {
    pub node: NodeId,
    /// The last layer that had this name, or a name below it.
    layer: u16,
}

/// Nodes that have lost their last name stay in `nodes`.
pub struct Tree {
    pub nodes: Vec<Node>,
    layer: u16,
    lookups: u64,
    metadata_size: u64,
}

impl Tree {
    pub fn new() -> Self {
        let root = Directory { children: BTreeMap::new(), parent: ROOT, depth: 0, opaque_since: 0 };
        let root = Node { attributes: implicit((0, 0)), data: Data::Directory(root) };
        Self { nodes: vec![root], layer: 0, lookups: 0, metadata_size: 0 }
    }

    pub fn end_layer(&mut self) {
        self.directory(ROOT).children.retain(|name, _| !name.starts_with(AUFS));
        self.layer += 1;
    }

    /// `start` is where a regular file's contents are in the layer's blob.
    pub fn add(&mut self, path: &[u8], kind: Kind, mut attributes: Attributes, start: u64) -> Result<()> {
        let mut names = clean(path)?;
        // Docker takes nothing from an entry for the root.
        let Some(name) = names.pop() else { return Ok(()) };
        let parent = self.make_directories(&names, attributes.mtime)?;
        if name == OPAQUE {
            self.make_opaque(parent);
            return Ok(());
        } else if let Some(hidden) = name.strip_prefix(WHITEOUT).filter(|_| !name.starts_with(AUFS)) {
            self.white_out(parent, hidden);
            return Ok(());
        }
        self.charge(attributes.xattrs.iter().map(|(name, value)| name.len() + value.len() + 64).sum())?;
        let data = match kind {
            Kind::File { size, .. } => Data::File { layer: self.layer, start, size },
            Kind::Directory => {
                let id = match self.child(parent, name) {
                    Some(Child { node, .. }) if self.is_directory(node) => node,
                    _ => self.new_directory(parent, attributes.mtime)?,
                };
                self.nodes[id].attributes = attributes;
                return self.link(parent, name, id);
            }
            Kind::HardLink(target) => {
                let id = self.find(&target).with_context(|| format!("its target {}", quote(&target)))?;
                let node = &mut self.nodes[id];
                if matches!(node.data, Data::Symlink(_)) {
                    attributes.mode = 0o777;
                }
                if attributes.xattrs.is_empty() {
                    attributes.xattrs = std::mem::take(&mut node.attributes.xattrs);
                }
                node.attributes = attributes;
                return self.link(parent, name, id);
            }
            Kind::Symlink(target) => {
                ensure!(!target.is_empty(), "it is a symbolic link to nothing");
                self.charge(target.len())?;
                attributes.mode = 0o777;
                Data::Symlink(target)
            }
            // This is overlayfs's own whiteout.
            Kind::CharacterDevice(0) => {
                self.directory(parent).children.remove(name);
                return Ok(());
            }
            Kind::CharacterDevice(device) => Data::Special { file_type: libc::S_IFCHR, device },
            Kind::BlockDevice(device) => Data::Special { file_type: libc::S_IFBLK, device },
            Kind::Fifo => Data::Special { file_type: libc::S_IFIFO, device: 0 },
        };
        let id = self.new_node(Node { attributes, data })?;
        self.link(parent, name, id)
    }

    fn charge(&mut self, size: usize) -> Result<()> {
        self.metadata_size += size as u64;
        let most = limits::METADATA_SIZE;
        ensure!(
            self.metadata_size <= most,
            "the image has more than {} MiB of names and attributes",
            most >> 20
        );
        Ok(())
    }

    fn new_node(&mut self, node: Node) -> Result<NodeId> {
        ensure!(self.nodes.len() <= limits::FILES, "the image has more than {} files", limits::FILES);
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    fn new_directory(&mut self, parent: NodeId, mtime: (i64, u32)) -> Result<NodeId> {
        let depth = self.directory(parent).depth + 1;
        ensure!(depth <= limits::DEPTH, "it is more than {} directories deep", limits::DEPTH);
        let directory = Directory { children: BTreeMap::new(), parent, depth, opaque_since: self.layer };
        self.new_node(Node { attributes: implicit(mtime), data: Data::Directory(directory) })
    }

    fn is_directory(&self, id: NodeId) -> bool {
        matches!(self.nodes[id].data, Data::Directory(_))
    }

    fn directory(&mut self, id: NodeId) -> &mut Directory {
        match &mut self.nodes[id].data {
            Data::Directory(directory) => directory,
            _ => unreachable!("a node's type never changes"),
        }
    }

    fn child(&mut self, parent: NodeId, name: &[u8]) -> Option<Child> {
        self.directory(parent).children.get(name).copied()
    }

    fn link(&mut self, parent: NodeId, name: &[u8], node: NodeId) -> Result<()> {
        ensure!(name.len() <= limits::NAME, "a name is longer than {} bytes", limits::NAME);
        let child = Child { node, layer: self.layer };
        match self.directory(parent).children.insert(name.into(), child) {
            Some(_) => Ok(()),
            None => self.charge(name.len() + 32),
        }
    }

    /// Walks from the root to a directory. `step` looks a name up, and a symbolic link that it returns is followed as in a
    /// chroot.
    fn walk(
        &mut self,
        names: &[&[u8]],
        step: impl Fn(&mut Self, NodeId, &[u8]) -> Result<NodeId>,
    ) -> Result<NodeId> {
        let (mut path, mut at, mut links, mut current) = (names.join(&b'/'), 0, 0, ROOT);
        while at < path.len() {
            self.lookups += 1;
            ensure!(self.lookups <= limits::LOOKUPS, "the image's paths have too many names in all");
            let name = path[at..].split(|byte| *byte == b'/').next().unwrap_or_default();
            at += name.len() + 1;
            let next = match name {
                b"" | b"." => current,
                b".." => self.directory(current).parent,
                _ => step(self, current, name)?,
            };
            match &self.nodes[next].data {
                Data::Directory(_) => current = next,
                Data::Symlink(target) => {
                    links += 1;
                    ensure!(links <= limits::SYMLINKS, "it is below too many symbolic links");
                    current = if target.starts_with(b"/") { ROOT } else { current };
                    (path, at) = ([&target[..], path.get(at..).unwrap_or_default()].join(&b'/'), 0);
                    // The copy costs time too.
                    self.lookups += path.len() as u64 / 16;
                }
                _ => bail!("it is below a file that is not a directory"),
            }
        }
        Ok(current)
    }

    /// Docker unpacks each layer by itself and stacks them with overlayfs. So only this layer's links are followed, and a
    /// lower layer's link or file is hidden by a new directory.
    fn make_directories(&mut self, names: &[&[u8]], mtime: (i64, u32)) -> Result<NodeId> {
        self.walk(names, |tree, parent, name| {
            let id = match tree.child(parent, name) {
                Some(child) if child.layer == tree.layer => return Ok(child.node),
                Some(child) if tree.is_directory(child.node) => child.node,
                _ => tree.new_directory(parent, mtime)?,
            };
            tree.link(parent, name, id).map(|()| id)
        })
    }

    /// The target of a hard link.
    fn find(&mut self, path: &[u8]) -> Result<NodeId> {
        let step = |tree: &mut Self, parent, name: &[u8]| {
            tree.child(parent, name).map(|child| child.node).context("it is not in the image")
        };
        let mut names = clean(path)?;
        let name = names.pop().unwrap_or_default();
        let parent = self.walk(&names, step)?;
        let id = step(self, parent, name)?;
        ensure!(!self.is_directory(id), "it is a directory");
        Ok(id)
    }

    /// A whiteout hides only what lower layers have.
    fn white_out(&mut self, parent: NodeId, name: &[u8]) {
        match self.child(parent, name) {
            Some(child) if child.layer == self.layer => self.make_opaque(child.node),
            _ => _ = self.directory(parent).children.remove(name),
        }
    }

    fn make_opaque(&mut self, top: NodeId) {
        let (layer, mut pending) = (self.layer, vec![top]);
        while let Some(id) = pending.pop() {
            if let Data::Directory(directory) = &mut self.nodes[id].data
                && std::mem::replace(&mut directory.opaque_since, layer) != layer
            {
                directory.children.retain(|_, child| child.layer == layer);
                pending.extend(directory.children.values().map(|child| child.node));
            }
        }
    }
}

/// The attributes of a directory that has no entry of its own.
fn implicit(mtime: (i64, u32)) -> Attributes {
    Attributes { mode: 0o755, mtime, ..Attributes::default() }
}

/// The names in a path, with `.` and `..` resolved as text.
fn clean(path: &[u8]) -> Result<Vec<&[u8]>> {
    let mut names = Vec::new();
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => ensure!(names.pop().is_some() || path.starts_with(b"/"), "it leads out of the root"),
            _ => names.push(name),
        }
    }
    Ok(names)
}
