//! Open flags, file kinds and device numbers.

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
