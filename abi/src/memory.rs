//! Pages and the flags of memory mappings.

pub const PAGE_SIZE: u64 = 4096;

pub const fn page_down(address: u64) -> u64 {
    address & !(PAGE_SIZE - 1)
}

/// `None` if rounding up wraps.
pub const fn page_up(address: u64) -> Option<u64> {
    address.checked_next_multiple_of(PAGE_SIZE)
}

pub const fn is_page_aligned(address: u64) -> bool {
    address.is_multiple_of(PAGE_SIZE)
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Protection: u32 {
        const READ = 0x1;
        const WRITE = 0x2;
        const EXEC = 0x4;
        const SEM = 0x8;
        const GROWSDOWN = 0x0100_0000;
        const GROWSUP = 0x0200_0000;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct MapFlags: u32 {
        const SHARED = 0x1;
        const PRIVATE = 0x2;
        const DROPPABLE = 0x8;
        const FIXED = 0x10;
        const ANONYMOUS = 0x20;
        const BIT32 = 0x40;
        const GROWSDOWN = 0x100;
        const DENYWRITE = 0x800;
        const EXECUTABLE = 0x1000;
        const LOCKED = 0x2000;
        const NORESERVE = 0x4000;
        const POPULATE = 0x8000;
        const NONBLOCK = 0x1_0000;
        const STACK = 0x2_0000;
        const HUGETLB = 0x4_0000;
        const FIXED_NOREPLACE = 0x10_0000;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct RemapFlags: u32 {
        const MAYMOVE = 0x1;
        const FIXED = 0x2;
        const DONTUNMAP = 0x4;
    }
}

impl Protection {
    pub const READ_WRITE: Self = Self::READ.union(Self::WRITE);
    pub const READ_EXEC: Self = Self::READ.union(Self::EXEC);
    /// The bits that describe access.
    pub const ACCESS: Self = Self::READ_WRITE.union(Self::EXEC);
}

/// The request of ioctl(2) on /proc/PID/maps.
pub const PROCMAP_QUERY: u32 = 0xc068_6611;

crate::wire_structs! {
    /// `struct procmap_query`
    pub struct ProcmapQuery {
        pub size: u64,
        pub flags: u64,
        pub address: u64,
        pub start: u64,
        pub end: u64,
        pub vma_flags: u64,
        pub page_size: u64,
        pub offset: u64,
        pub inode: u64,
        pub device: [u32; 2],
        pub name_size: u32,
        pub build_id_size: u32,
        pub name: u64,
        pub build_id: u64,
    }
}
