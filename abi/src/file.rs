//! The flags and structures of the syscalls on files.

use crate::time::Timespec;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct OpenFlags: u32 {
        const WRONLY = 0o1;
        const RDWR = 0o2;
        const CREAT = 0o100;
        const EXCL = 0o200;
        const NOCTTY = 0o400;
        const TRUNC = 0o1000;
        const APPEND = 0o2000;
        const NONBLOCK = 0o4000;
        const DSYNC = 0o1_0000;
        const ASYNC = 0o2_0000;
        const DIRECT = 0o4_0000;
        const LARGEFILE = 0o10_0000;
        const DIRECTORY = 0o20_0000;
        const NOFOLLOW = 0o40_0000;
        const NOATIME = 0o100_0000;
        const CLOEXEC = 0o200_0000;
        /// `O_SYNC` is this and `DSYNC`.
        const SYNC = 0o400_0000;
        const PATH = 0o1000_0000;
        /// `O_TMPFILE` is this and `DIRECTORY`.
        const TMPFILE = 0o2000_0000;
    }
}

impl OpenFlags {
    pub const RDONLY: Self = Self::empty();
    pub const ACCESS_MODE: Self = Self::WRONLY.union(Self::RDWR);

    pub fn readable(self) -> bool {
        !self.intersects(Self::WRONLY | Self::PATH)
    }

    pub fn writable(self) -> bool {
        !self.contains(Self::PATH) && matches!(self & Self::ACCESS_MODE, Self::WRONLY | Self::RDWR)
    }
}

/// The `S_IFMT` part of a mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum FileKind {
    /// An eventfd, an epoll instance and the like.
    Anonymous = 0,
    Fifo = 0o01_0000,
    CharDevice = 0o02_0000,
    Directory = 0o04_0000,
    BlockDevice = 0o06_0000,
    Regular = 0o10_0000,
    Symlink = 0o12_0000,
    Socket = 0o14_0000,
}

impl FileKind {
    pub const MASK: u32 = 0o17_0000;

    pub fn from_mode(mode: u32) -> Option<Self> {
        use FileKind::*;
        [Fifo, CharDevice, Directory, BlockDevice, Regular, Symlink, Socket]
            .into_iter()
            .find(|kind| *kind as u32 == mode & Self::MASK)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DeviceId {
    pub major: u32,
    pub minor: u32,
}

impl DeviceId {
    pub const fn new(major: u32, minor: u32) -> Self {
        Self { major, minor }
    }

    /// From the `dev_t` of `stat` and `mknod`.
    pub const fn decode(raw: u64) -> Self {
        Self { major: (raw >> 8) as u32 & 0xfff, minor: raw as u32 & 0xff | (raw >> 12) as u32 & 0xf_ff00 }
    }

    pub const fn encode(self) -> u64 {
        (self.minor & 0xff) as u64 | (self.major as u64) << 8 | ((self.minor & !0xff) as u64) << 12
    }
}

/// The longest component of a path.
pub const NAME_MAX: usize = 255;
pub const PATH_MAX: usize = 4096;
/// The largest offset and size.
pub const MAX_OFFSET: u64 = i64::MAX as u64;

/// Bits of a mode.
pub mod mode {
    pub const SET_UID: u32 = 0o4000;
    pub const SET_GID: u32 = 0o2000;
    pub const STICKY: u32 = 0o1000;
    pub const GROUP_EXECUTE: u32 = 0o010;
    pub const ANY_EXECUTE: u32 = 0o111;
    /// All but the file's kind.
    pub const ALL: u32 = 0o7777;
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AtFlags: u32 {
        const SYMLINK_NOFOLLOW = 0x100;
        const REMOVEDIR = 0x200;
        const EACCESS = 0x200;
        const SYMLINK_FOLLOW = 0x400;
        const NO_AUTOMOUNT = 0x800;
        const EMPTY_PATH = 0x1000;
        const FORCE_SYNC = 0x2000;
        const DONT_SYNC = 0x4000;
    }

    /// openat2's `RESOLVE_*`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ResolveFlags: u64 {
        const NO_XDEV = 0x1;
        const NO_MAGICLINKS = 0x2;
        const NO_SYMLINKS = 0x4;
        const BENEATH = 0x8;
        const IN_ROOT = 0x10;
        const CACHED = 0x20;
    }

    /// The `RWF_*` of preadv2 and pwritev2.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct IoFlags: u32 {
        const HIPRI = 0x1;
        const DSYNC = 0x2;
        const SYNC = 0x4;
        const NOWAIT = 0x8;
        const APPEND = 0x10;
        const NOAPPEND = 0x20;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Seals: u32 {
        const SEAL = 0x1;
        const SHRINK = 0x2;
        const GROW = 0x4;
        const WRITE = 0x8;
        const FUTURE_WRITE = 0x10;
        const EXEC = 0x20;
    }

    /// The `MS_*` of mount(2).
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct MountFlags: u64 {
        const RDONLY = 1;
        const NOSUID = 1 << 1;
        const NODEV = 1 << 2;
        const NOEXEC = 1 << 3;
        const REMOUNT = 1 << 5;
        const NOSYMFOLLOW = 1 << 8;
        const NOATIME = 1 << 10;
        const NODIRATIME = 1 << 11;
        const BIND = 1 << 12;
        const MOVE = 1 << 13;
        const REC = 1 << 14;
        const SILENT = 1 << 15;
        const UNBINDABLE = 1 << 17;
        const PRIVATE = 1 << 18;
        const SLAVE = 1 << 19;
        const SHARED = 1 << 20;
        const RELATIME = 1 << 21;
        const STRICTATIME = 1 << 24;
        const NOUSER = 1 << 31;
    }

    /// inotify's event mask: the `IN_*` bits.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct InotifyMask: u32 {
        const ACCESS = 0x1;
        const MODIFY = 0x2;
        const ATTRIB = 0x4;
        const CLOSE_WRITE = 0x8;
        const CLOSE_NOWRITE = 0x10;
        const OPEN = 0x20;
        const MOVED_FROM = 0x40;
        const MOVED_TO = 0x80;
        const CREATE = 0x100;
        const DELETE = 0x200;
        const DELETE_SELF = 0x400;
        const MOVE_SELF = 0x800;
        const UNMOUNT = 0x2000;
        const Q_OVERFLOW = 0x4000;
        const IGNORED = 0x8000;
        const ONLYDIR = 0x100_0000;
        const DONT_FOLLOW = 0x200_0000;
        const EXCL_UNLINK = 0x400_0000;
        const MASK_CREATE = 0x1000_0000;
        const MASK_ADD = 0x2000_0000;
        const ISDIR = 0x4000_0000;
        const ONESHOT = 0x8000_0000;
    }
}

crate::wire_structs! {
    #[derive(Default)]
    pub struct Stat {
        pub device: u64,
        pub number: u64,
        pub links: u64,
        pub mode: u32,
        pub uid: u32,
        pub gid: u32,
        pub padding: u32,
        pub rdev: u64,
        pub size: u64,
        pub block_size: u64,
        pub blocks: u64,
        pub accessed: Timespec,
        pub modified: Timespec,
        pub changed: Timespec,
        pub unused: [u64; 3],
    }

    /// Its times have 32 bits of nanoseconds and 32 of zeros, which a `Timespec` matches.
    #[derive(Default)]
    pub struct Statx {
        pub mask: u32,
        pub block_size: u32,
        pub attributes: u64,
        pub links: u32,
        pub uid: u32,
        pub gid: u32,
        pub mode: u16,
        pub padding: u16,
        pub number: u64,
        pub size: u64,
        pub blocks: u64,
        pub attributes_mask: u64,
        pub accessed: Timespec,
        pub btime: Timespec,
        pub changed: Timespec,
        pub modified: Timespec,
        pub rdev: [u32; 2],
        pub device: [u32; 2],
        pub mount_id: u64,
        pub unused: [u64; 13],
    }

    #[derive(Default)]
    pub struct StatFs {
        pub magic: u64,
        pub block_size: u64,
        pub blocks: u64,
        pub free_blocks: u64,
        pub available_blocks: u64,
        pub files: u64,
        pub free_files: u64,
        pub id: u64,
        pub name_max: u64,
        pub fragment_size: u64,
        pub flags: u64,
        pub unused: [u64; 4],
    }

    pub struct Flock {
        pub kind: i16,
        pub whence: i16,
        pub padding: u32,
        pub start: i64,
        pub length: i64,
        pub pid: i32,
        pub end_padding: u32,
    }

    pub struct OpenHow {
        pub flags: u64,
        pub mode: u64,
        pub resolve: u64,
    }
}

const _: () = assert!(size_of::<Stat>() == 144 && size_of::<Statx>() == 256 && size_of::<StatFs>() == 120);

bitflags::bitflags! {
    /// `FS_*_FL`
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct InodeFlags: u32 {
        const IMMUTABLE = 0x10;
        const APPEND = 0x20;
        const NODUMP = 0x40;
        const NOATIME = 0x80;
    }
}

impl InodeFlags {
    /// Either keeps a file's names and attributes as they are.
    pub const PROTECTING: Self = Self::IMMUTABLE.union(Self::APPEND);
    /// These have the same values among the `STATX_ATTR_*`.
    pub const IN_STATX: Self = Self::PROTECTING.union(Self::NODUMP);
}
