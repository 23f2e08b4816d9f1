//! Writes a tree in the subset of EROFS that `abi::erofs` describes.
//!
//! The superblock and the device table come first. The inodes follow, breadth first so that a directory's files are
//! together, and then the blocks of the directories and links that are too large to be inline.

use super::tree::{Data, Directory, Node, NodeId, ROOT, Tree};
use abi::erofs::*;
use std::io::{self, Read, Write};
use zerocopy::{FromZeros, IntoBytes};

const BLOCK: usize = BLOCK_SIZE as usize;
const DEVICE_TABLE: u64 = SUPER_OFFSET + size_of::<SuperBlock>() as u64;

#[derive(Clone, Copy, Default)]
struct Place {
    nlink: u32,
    offset: u64,
    /// Where its data starts among the data blocks, unless it has none there.
    block: Option<u32>,
}

struct Layout<'a> {
    tree: &'a Tree,
    /// The nodes that have a name.
    order: Vec<NodeId>,
    /// By `NodeId`.
    places: Vec<Place>,
    first_data_block: u32,
    blocks: u32,
}

pub fn write(tree: &Tree, blob_sizes: &[u64], output: impl Write) -> io::Result<()> {
    let layout = Layout::new(tree, DEVICE_TABLE + (blob_sizes.len() * size_of::<DeviceSlot>()) as u64);
    let mut output = Output { output, offset: 0 };
    output.write_at(SUPER_OFFSET, layout.super_block(blob_sizes.len() as u16).as_bytes())?;
    for size in blob_sizes {
        let slot = DeviceSlot { blocks: (size / BLOCK_SIZE) as u32, ..DeviceSlot::new_zeroed() };
        output.write_at(output.offset, slot.as_bytes())?;
    }
    for (number, &id) in layout.order.iter().enumerate() {
        output.write_at(layout.places[id].offset, &layout.inode(id, number as u32 + 1))?;
    }
    for &id in &layout.order {
        if let Some(block) = layout.places[id].block {
            output.write_at(u64::from(layout.first_data_block + block) * BLOCK_SIZE, &layout.data(id))?;
        }
    }
    output.write_at(u64::from(layout.blocks) * BLOCK_SIZE, &[])
}

struct Output<W> {
    output: W,
    offset: u64,
}

impl<W: Write> Output<W> {
    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        io::copy(&mut io::repeat(0).take(offset - self.offset), &mut self.output)?;
        self.offset = offset + bytes.len() as u64;
        self.output.write_all(bytes)
    }
}

impl<'a> Layout<'a> {
    fn new(tree: &'a Tree, mut offset: u64) -> Self {
        let places = vec![Place::default(); tree.nodes.len()];
        let mut layout = Self { tree, order: vec![ROOT], places, first_data_block: 0, blocks: 0 };
        layout.count_links();
        for index in 0..layout.order.len() {
            let id = layout.order[index];
            let data_size = layout.data(id).len();
            if size_of::<Inode>() + xattrs(&tree.nodes[id]).len() + data_size > BLOCK && data_size > 0 {
                layout.places[id].block = Some(layout.blocks);
                layout.blocks += data_size.div_ceil(BLOCK) as u32;
            }
            // Inline data must not cross a block, and so no inode does unless it is larger than one.
            let size = layout.inode(id, 0).len() as u64;
            if offset % BLOCK_SIZE + size > BLOCK_SIZE {
                offset = offset.next_multiple_of(BLOCK_SIZE);
            }
            layout.places[id].offset = offset;
            offset = (offset + size).next_multiple_of(INODE_SLOT_SIZE);
        }
        layout.first_data_block = offset.div_ceil(BLOCK_SIZE) as u32;
        layout.blocks += layout.first_data_block;
        layout
    }

    /// Fills `order` too.
    fn count_links(&mut self) {
        self.places[ROOT].nlink = 1;
        let mut next = 0;
        while let Some(&id) = self.order.get(next) {
            next += 1;
            let Data::Directory(directory) = &self.tree.nodes[id].data else { continue };
            self.places[id].nlink += 1;
            for child in directory.children.values() {
                if self.places[child.node].nlink == 0 {
                    self.order.push(child.node);
                }
                self.places[child.node].nlink += 1;
                self.places[id].nlink +=
                    u32::from(matches!(self.tree.nodes[child.node].data, Data::Directory(_)));
            }
        }
    }

    fn nid(&self, id: NodeId) -> u64 {
        self.places[id].offset / INODE_SLOT_SIZE
    }

    fn super_block(&self, devices: u16) -> SuperBlock {
        let device_table = if devices > 0 { FEATURE_INCOMPAT_DEVICE_TABLE } else { 0 };
        SuperBlock {
            magic: MAGIC,
            blkszbits: BLOCK_BITS,
            root_nid: self.nid(ROOT) as u16,
            inos: self.order.len() as u64,
            blocks: self.blocks,
            feature_incompat: FEATURE_INCOMPAT_CHUNKED_FILE | device_table,
            extra_devices: devices,
            devt_slotoff: (DEVICE_TABLE / size_of::<DeviceSlot>() as u64) as u16,
            ..SuperBlock::new_zeroed()
        }
    }

    /// The inode, its extended attributes, and its chunk index or inline data.
    fn inode(&self, id: NodeId, ino: u32) -> Vec<u8> {
        let (node, place) = (&self.tree.nodes[id], self.places[id]);
        let (attributes, xattrs) = (&node.attributes, xattrs(node));
        let mut inode = Inode {
            format: FORMAT_FLAT_PLAIN,
            xattr_icount: xattrs.len().checked_sub(size_of::<XattrHeader>()).map_or(0, |it| it / 4 + 1)
                as u16,
            mode: file_type(node).0 as u16 | attributes.mode,
            ino,
            uid: attributes.uid,
            gid: attributes.gid,
            mtime: attributes.mtime.0,
            mtime_nsec: attributes.mtime.1,
            nlink: place.nlink,
            ..Inode::new_zeroed()
        };
        let mut tail = Vec::new();
        match node.data {
            Data::File { size: 0, .. } => {}
            Data::File { layer, start, size } => {
                let chunk_bits = size.div_ceil(BLOCK_SIZE).next_power_of_two().trailing_zeros();
                (inode.format, inode.size) = (FORMAT_CHUNK_BASED, size);
                inode.union = CHUNK_FORMAT_INDEXES | chunk_bits;
                let chunk =
                    ChunkIndex { advise: 0, device_id: layer + 1, blkaddr: (start / BLOCK_SIZE) as u32 };
                tail.resize(xattrs.len() % size_of::<ChunkIndex>(), 0);
                tail.extend(chunk.as_bytes());
            }
            Data::Special { device, .. } => inode.union = device,
            Data::Directory(_) | Data::Symlink(_) => {
                let data = self.data(id);
                inode.size = data.len() as u64;
                match place.block {
                    Some(block) => inode.union = self.first_data_block + block,
                    None => (inode.format, tail) = (FORMAT_FLAT_INLINE, data),
                }
            }
        }
        [inode.as_bytes(), &xattrs, &tail].concat()
    }

    /// What the index itself holds of a node's contents.
    fn data(&self, id: NodeId) -> Vec<u8> {
        match &self.tree.nodes[id].data {
            Data::Directory(directory) => self.directory_blocks(id, directory),
            Data::Symlink(target) => target.clone(),
            Data::File { .. } | Data::Special { .. } => Vec::new(),
        }
    }

    fn directory_blocks(&self, id: NodeId, directory: &Directory) -> Vec<u8> {
        let mut entries: Vec<(&[u8], NodeId)> = vec![(b".", id), (b"..", directory.parent)];
        entries.extend(directory.children.iter().map(|(name, child)| (&name[..], child.node)));
        entries.sort();
        let (mut bytes, mut rest) = (Vec::new(), &entries[..]);
        while !rest.is_empty() {
            let mut used = 0;
            let fits = |(name, _): &&(&[u8], NodeId)| {
                used += size_of::<Dirent>() + name.len();
                used <= BLOCK
            };
            let block;
            (block, rest) = rest.split_at(rest.iter().take_while(fits).count());
            bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
            let mut nameoff = (block.len() * size_of::<Dirent>()) as u16;
            for &(name, node) in block {
                let file_type = file_type(&self.tree.nodes[node]).1;
                bytes.extend_from_slice(
                    Dirent { nid: self.nid(node), nameoff, file_type, reserved: 0 }.as_bytes(),
                );
                nameoff += name.len() as u16;
            }
            block.iter().for_each(|(name, _)| bytes.extend_from_slice(name));
        }
        bytes
    }
}

/// As `S_IFMT` bits, and as `Dirent::file_type`.
fn file_type(node: &Node) -> (u32, u8) {
    match node.data {
        Data::File { .. } => (libc::S_IFREG, 1),
        Data::Directory(_) => (libc::S_IFDIR, 2),
        Data::Special { file_type: libc::S_IFCHR, .. } => (libc::S_IFCHR, 3),
        Data::Special { file_type: libc::S_IFBLK, .. } => (libc::S_IFBLK, 4),
        Data::Special { file_type, .. } => (file_type, 5),
        Data::Symlink(_) => (libc::S_IFLNK, 7),
    }
}

/// Leaves out the attributes that Linux would not let Docker set, and those that overlayfs hides.
fn xattrs(node: &Node) -> Vec<u8> {
    let takes_user = matches!(node.data, Data::File { .. } | Data::Directory(_));
    let mut bytes = Vec::new();
    for (name, value) in &node.attributes.xattrs {
        let split = |&(index, prefix): &(u8, &[u8])| {
            let rest = name.strip_prefix(prefix)?;
            (prefix.ends_with(b".") != rest.is_empty()).then_some((index, rest))
        };
        let Some((name_index, rest)) = XATTR_PREFIXES.iter().find_map(split) else { continue };
        if name.starts_with(b"trusted.overlay.") || name.starts_with(b"user.") && !takes_user {
            continue;
        }
        if bytes.is_empty() {
            bytes.extend(XattrHeader::new_zeroed().as_bytes());
        }
        let entry = XattrEntry { name_len: rest.len() as u8, name_index, value_size: value.len() as u16 };
        bytes.extend([entry.as_bytes(), rest, value].concat());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    bytes
}
