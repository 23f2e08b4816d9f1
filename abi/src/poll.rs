//! Readiness, as poll and epoll report it.

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Events: u32 {
        const IN = 0x1;
        const PRI = 0x2;
        const OUT = 0x4;
        const ERR = 0x8;
        const HUP = 0x10;
        const NVAL = 0x20;
        const RDNORM = 0x40;
        const RDBAND = 0x80;
        const WRNORM = 0x100;
        const WRBAND = 0x200;
        const MSG = 0x400;
        const RDHUP = 0x2000;
    }
}

impl Events {
    pub const READABLE: Self = Self::IN.union(Self::RDNORM);
    pub const WRITABLE: Self = Self::OUT.union(Self::WRNORM);
    /// Reported whether asked for or not.
    pub const ALWAYS: Self = Self::ERR.union(Self::HUP);
}

/// The bits of an epoll interest that are not events.
pub mod epoll_mode {
    pub const EXCLUSIVE: u32 = 1 << 28;
    pub const WAKE_UP: u32 = 1 << 29;
    pub const ONE_SHOT: u32 = 1 << 30;
    pub const EDGE: u32 = 1 << 31;
    pub const ALL: u32 = EXCLUSIVE | WAKE_UP | ONE_SHOT | EDGE;
}

crate::wire_structs! {
    pub struct PollFd {
        pub fd: crate::Fd,
        pub wanted: u16,
        pub found: u16,
    }

    pub struct EpollEvent {
        pub events: u32,
        /// A `u64`, which this structure does not align.
        pub data: [u8; 8],
    }
}
