//! Parses an image's index. It is hostile input: whatever is out of bounds or outside `abi::erofs` is `EIO`.

use abi::erofs::{self, BLOCK_SIZE, ChunkIndex, Dirent, SuperBlock, XattrEntry, XattrHeader};
use abi::errno::*;
use abi::file::FileKind;
use zerocopy::FromBytes;

const MAX_NAME: usize = 255;
/// This bounds the memory of a listing.
const MAX_DIRECTORY_SIZE: u64 = 256 << 20;
const MAX_LINK_SIZE: u64 = 4095;

#[derive(Clone, Copy)]
pub struct Index<'a> {
    bytes: &'a [u8],
    /// From `meta_blkaddr` on.
    inodes: &'a [u8],
    root: u64,
}

#[derive(Clone, Copy)]
pub struct IndexInode<'a> {
    pub nid: u64,
    pub kind: FileKind,
    pub raw: erofs::Inode,
    xattrs: &'a [u8],
    /// The rest of the index, which starts with the inline data or the chunk.
    after: &'a [u8],
}

pub struct Entry<'a> {
    pub name: &'a [u8],
    pub nid: u64,
    pub kind: FileKind,
}

/// Where a regular file's bytes are.
pub struct Chunk {
    /// 0 is the first extra device.
    pub blob: usize,
    pub start: u64,
}

fn from(bytes: &[u8], offset: u64) -> SysResult<&[u8]> {
    bytes.get(offset as usize..).or_errno(EIO)
}

fn read<T: FromBytes>(bytes: &[u8]) -> SysResult<(T, &[u8])> {
    T::read_from_prefix(bytes).or_errno(EIO)
}

impl<'a> Index<'a> {
    pub fn new(bytes: &'a [u8]) -> SysResult<Self> {
        const KNOWN: u32 = erofs::FEATURE_INCOMPAT_CHUNKED_FILE | erofs::FEATURE_INCOMPAT_DEVICE_TABLE;
        let (header, _) = read::<SuperBlock>(from(bytes, erofs::SUPER_OFFSET)?)?;
        if (header.magic, header.blkszbits) != (erofs::MAGIC, erofs::BLOCK_BITS)
            || header.feature_incompat & !KNOWN != 0
        {
            return err(EIO);
        }
        let inodes = from(bytes, u64::from(header.meta_blkaddr) * BLOCK_SIZE)?;
        Ok(Self { bytes, inodes, root: header.root_nid.into() })
    }

    pub fn root(self) -> SysResult<IndexInode<'a>> {
        Some(self.inode(self.root)?).filter(|root| root.kind == FileKind::Directory).or_errno(EIO)
    }

    pub fn inode(self, nid: u64) -> SysResult<IndexInode<'a>> {
        let offset = nid.checked_mul(erofs::INODE_SLOT_SIZE).or_errno(EIO)?;
        let (raw, rest) = read::<erofs::Inode>(from(self.inodes, offset)?)?;
        let (xattrs, after) = rest.split_at_checked(raw.xattr_size()).or_errno(EIO)?;
        let kind = FileKind::from_mode(raw.mode.into()).filter(|kind| *kind != FileKind::Anonymous);
        let kind = kind.or_errno(EIO)?;
        let max_size = match kind {
            FileKind::Directory => MAX_DIRECTORY_SIZE,
            FileKind::Symlink => MAX_LINK_SIZE,
            _ => BLOCK_SIZE << erofs::CHUNK_FORMAT_BLKBITS_MASK,
        };
        let formats = [erofs::FORMAT_FLAT_PLAIN, erofs::FORMAT_FLAT_INLINE, erofs::FORMAT_CHUNK_BASED];
        if !formats.contains(&raw.format) || raw.size > max_size || raw.mtime_nsec >= 1_000_000_000 {
            return err(EIO);
        }
        Ok(IndexInode { nid, kind, raw, xattrs, after })
    }

    /// A block of a directory or a symbolic link. The last may be short.
    fn block(self, inode: &IndexInode<'a>, number: u64) -> SysResult<&'a [u8]> {
        let length = inode.raw.size.saturating_sub(number * BLOCK_SIZE).min(BLOCK_SIZE);
        let is_last = (number + 1) * BLOCK_SIZE >= inode.raw.size;
        let start = match inode.raw.format {
            erofs::FORMAT_FLAT_INLINE if is_last => inode.after,
            erofs::FORMAT_CHUNK_BASED => return err(EIO),
            _ => from(self.bytes, (u64::from(inode.raw.union) + number) * BLOCK_SIZE)?,
        };
        start.get(..length as usize).or_errno(EIO)
    }

    pub fn link_target(self, link: &IndexInode<'a>) -> SysResult<&'a [u8]> {
        if link.kind != FileKind::Symlink {
            return err(EINVAL);
        }
        Some(self.block(link, 0)?).filter(|target| !target.is_empty() && !target.contains(&0)).or_errno(EIO)
    }

    /// The nid that has this name.
    pub fn lookup(self, directory: &IndexInode<'a>, name: &[u8]) -> SysResult<u64> {
        let block = |number| DirectoryBlock::new(self.block(directory, number)?);
        let blocks = directory.raw.size.div_ceil(BLOCK_SIZE);
        let block = block(last_where(blocks, |number| Ok(block(number)?.name(0)? <= name))?)?;
        let position = last_where(block.count as u64, |position| Ok(block.name(position as usize)? <= name))?;
        let found = block.entry(position as usize)?;
        if found.name == name { Ok(found.nid) } else { err(ENOENT) }
    }

    /// Every entry but `.` and `..`.
    pub fn list(self, directory: &IndexInode<'a>) -> SysResult<Vec<Entry<'a>>> {
        let mut entries = Vec::new();
        for number in 0..directory.raw.size.div_ceil(BLOCK_SIZE) {
            let block = DirectoryBlock::new(self.block(directory, number)?)?;
            for position in 0..block.count {
                entries.extend(Some(block.entry(position)?).filter(|it| !matches!(it.name, b"." | b"..")));
            }
        }
        Ok(entries)
    }
}

/// A binary search for the last of `0..count` that `is_before` accepts. 0 if it accepts none.
fn last_where(count: u64, is_before: impl Fn(u64) -> SysResult<bool>) -> SysResult<u64> {
    let (mut low, mut high) = (0, count);
    while high - low > 1 {
        let middle = low.midpoint(high);
        if is_before(middle)? { low = middle } else { high = middle }
    }
    Ok(low)
}

struct DirectoryBlock<'a> {
    bytes: &'a [u8],
    count: usize,
}

impl<'a> DirectoryBlock<'a> {
    fn new(bytes: &'a [u8]) -> SysResult<Self> {
        let count = usize::from(read::<Dirent>(bytes)?.0.nameoff) / size_of::<Dirent>();
        if count == 0 { err(EIO) } else { Ok(Self { bytes, count }) }
    }

    fn dirent(&self, position: usize) -> SysResult<Dirent> {
        Ok(read(from(self.bytes, (position * size_of::<Dirent>()) as u64)?)?.0)
    }

    fn name(&self, position: usize) -> SysResult<&'a [u8]> {
        let start = self.dirent(position)?.nameoff.into();
        if position + 1 < self.count {
            return self.bytes.get(start..self.dirent(position + 1)?.nameoff.into()).or_errno(EIO);
        }
        // The last name ends at a NUL or with the block.
        self.bytes.get(start..).and_then(|rest| rest.split(|byte| *byte == 0).next()).or_errno(EIO)
    }

    fn entry(&self, position: usize) -> SysResult<Entry<'a>> {
        use FileKind::*;
        let (Dirent { nid, file_type, .. }, name) = (self.dirent(position)?, self.name(position)?);
        let kinds = [Regular, Directory, CharDevice, BlockDevice, Fifo, Socket, Symlink];
        let kind = *kinds.get(usize::from(file_type).wrapping_sub(1)).or_errno(EIO)?;
        let is_valid =
            (1..=MAX_NAME).contains(&name.len()) && !name.iter().any(|byte| matches!(byte, 0 | b'/'));
        if is_valid { Ok(Entry { name, nid, kind }) } else { err(EIO) }
    }
}

impl<'a> IndexInode<'a> {
    /// `None` for an empty file.
    pub fn chunk(&self) -> SysResult<Option<Chunk>> {
        let erofs::Inode { format, size, union, .. } = self.raw;
        if size == 0 {
            return Ok(None);
        }
        let chunk_size = BLOCK_SIZE << (union & erofs::CHUNK_FORMAT_BLKBITS_MASK);
        if format != erofs::FORMAT_CHUNK_BASED
            || union & erofs::CHUNK_FORMAT_INDEXES == 0
            || size > chunk_size
        {
            return err(EIO);
        }
        let padding = self.xattrs.len() % size_of::<ChunkIndex>();
        let (ChunkIndex { device_id, blkaddr, .. }, _) = read(from(self.after, padding as u64)?)?;
        let blob = usize::from(device_id).checked_sub(1).or_errno(EIO)?;
        Ok(Some(Chunk { blob, start: u64::from(blkaddr) * BLOCK_SIZE }))
    }

    /// The names and values of its extended attributes.
    pub fn xattrs(&self) -> SysResult<Vec<(Vec<u8>, &'a [u8])>> {
        let (mut rest, mut all) =
            (self.xattrs.get(size_of::<XattrHeader>()..).unwrap_or_default(), Vec::new());
        while !rest.is_empty() {
            let (XattrEntry { name_len, name_index, value_size }, text) = read(rest)?;
            let length = usize::from(name_len) + usize::from(value_size);
            let (name, value) = text.get(..length).or_errno(EIO)?.split_at(name_len.into());
            let prefix = erofs::XATTR_PREFIXES.iter().find(|(index, _)| *index == name_index);
            all.extend(prefix.filter(|_| !name.contains(&0)).map(|(_, it)| ([it, name].concat(), value)));
            rest = from(text, length.next_multiple_of(size_of::<XattrEntry>()) as u64)?;
        }
        Ok(all)
    }
}

const _: () = assert!(MAX_LINK_SIZE < BLOCK_SIZE);
