//! The on-disk format of EROFS, as far as an image's index uses it.
//!
//! An index has 4 KiB blocks and only extended inodes, with their extended attributes inline. A directory or a symbolic
//! link has its data in the index, plain or with an inline tail. A regular file that is not empty is one chunk of an extra
//! device: a layer's blob, in which the file starts at a block and is padded to the next with zeros.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub const MAGIC: u32 = 0xe0f5_e1e2;
pub const SUPER_OFFSET: u64 = 1024;
pub const BLOCK_BITS: u8 = 12;
pub const BLOCK_SIZE: u64 = 1 << BLOCK_BITS;
/// A nid counts these from `meta_blkaddr`.
pub const INODE_SLOT_SIZE: u64 = 32;

pub const FEATURE_INCOMPAT_CHUNKED_FILE: u32 = 0x4;
pub const FEATURE_INCOMPAT_DEVICE_TABLE: u32 = 0x8;

/// Values of `Inode::format`: the extended version, and a data layout.
pub const FORMAT_FLAT_PLAIN: u16 = 1;
pub const FORMAT_FLAT_INLINE: u16 = 1 | 2 << 1;
pub const FORMAT_CHUNK_BASED: u16 = 1 | 4 << 1;

/// In a chunk-based inode's `union`: a chunk has `BLOCK_SIZE` shifted left by these bits.
pub const CHUNK_FORMAT_BLKBITS_MASK: u32 = 0x1f;
/// In a chunk-based inode's `union`: `ChunkIndex`es follow the inode and its attributes, aligned to 8 bytes.
pub const CHUNK_FORMAT_INDEXES: u32 = 0x20;

/// The start of an extended attribute's name, by `XattrEntry::name_index`.
pub const XATTR_PREFIXES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct SuperBlock {
    pub magic: u32,
    pub checksum: u32,
    pub feature_compat: u32,
    pub blkszbits: u8,
    pub sb_extslots: u8,
    pub root_nid: u16,
    pub inos: u64,
    pub build_time: u64,
    pub build_time_nsec: u32,
    pub blocks: u32,
    pub meta_blkaddr: u32,
    pub xattr_blkaddr: u32,
    pub uuid: [u8; 16],
    pub volume_name: [u8; 16],
    pub feature_incompat: u32,
    pub available_compr_algs: u16,
    pub extra_devices: u16,
    /// Where the `DeviceSlot`s start, in units of their size.
    pub devt_slotoff: u16,
    pub reserved: [u8; 38],
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct DeviceSlot {
    pub tag: [u8; 64],
    pub blocks: u32,
    pub mapped_blkaddr: u32,
    pub reserved: [u8; 56],
}

/// `struct erofs_inode_extended`.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Inode {
    pub format: u16,
    pub xattr_icount: u16,
    pub mode: u16,
    pub reserved: u16,
    pub size: u64,
    /// The first block of flat data, the chunk format, or a device's number as `new_encode_dev` gives it.
    pub union: u32,
    pub ino: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: i64,
    pub mtime_nsec: u32,
    pub nlink: u32,
    pub reserved2: [u8; 16],
}

impl Inode {
    /// The bytes of the `XattrHeader` and the entries that follow the inode.
    pub fn xattr_size(&self) -> usize {
        match usize::from(self.xattr_icount) {
            0 => 0,
            count => size_of::<XattrHeader>() + (count - 1) * size_of::<XattrEntry>(),
        }
    }
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct XattrHeader {
    pub name_filter: u32,
    pub shared_count: u8,
    pub reserved: [u8; 7],
}

/// The rest of the name and the value follow, padded together to 4 bytes.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct XattrEntry {
    pub name_len: u8,
    pub name_index: u8,
    pub value_size: u16,
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct ChunkIndex {
    pub advise: u16,
    /// 1 is the first extra device.
    pub device_id: u16,
    pub blkaddr: u32,
}

/// A directory block has these and then their names. All of a directory's names, `.` and `..` among them, are sorted.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C, packed)]
pub struct Dirent {
    pub nid: u64,
    pub nameoff: u16,
    /// Linux's `FT_*`: 1 to 7 are regular, directory, character, block, FIFO, socket and symbolic link.
    pub file_type: u8,
    pub reserved: u8,
}

const _: () = assert!(size_of::<SuperBlock>() == 128 && size_of::<DeviceSlot>() == 128);
const _: () = assert!(size_of::<Inode>() == 64 && size_of::<Dirent>() == 12);
