//! Resource limits and usage.

use crate::time::Timeval;

/// An `RLIMIT_*` number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Cpu,
    FileSize,
    Data,
    Stack,
    Core,
    Rss,
    Processes,
    OpenFiles,
    LockedMemory,
    AddressSpace,
    Locks,
    PendingSignals,
    MessageQueues,
    Nice,
    RealtimePriority,
    RealtimeCpu,
}

impl Resource {
    /// Every resource, in the order of their numbers.
    pub const ALL: [Self; 16] = [
        Self::Cpu,
        Self::FileSize,
        Self::Data,
        Self::Stack,
        Self::Core,
        Self::Rss,
        Self::Processes,
        Self::OpenFiles,
        Self::LockedMemory,
        Self::AddressSpace,
        Self::Locks,
        Self::PendingSignals,
        Self::MessageQueues,
        Self::Nice,
        Self::RealtimePriority,
        Self::RealtimeCpu,
    ];
}

pub const UNLIMITED: u64 = u64::MAX;

crate::wire_structs! {
    pub struct Rlimit {
        pub soft: u64,
        pub hard: u64,
    }

    #[derive(Default)]
    pub struct Rusage {
        pub user_time: Timeval,
        pub system_time: Timeval,
        pub max_rss_kib: i64,
        pub unused_sizes: [i64; 3],
        pub minor_faults: i64,
        pub major_faults: i64,
        pub swaps: i64,
        pub blocks_in: i64,
        pub blocks_out: i64,
        pub unused_messages: [i64; 3],
        pub voluntary_switches: i64,
        pub involuntary_switches: i64,
    }

    #[derive(Default)]
    pub struct Sysinfo {
        pub uptime: i64,
        pub loads: [u64; 3],
        pub total_ram: u64,
        pub free_ram: u64,
        pub shared_ram: u64,
        pub buffer_ram: u64,
        pub total_swap: u64,
        pub free_swap: u64,
        pub processes: u16,
        pub padding: [u16; 3],
        pub total_high: u64,
        pub free_high: u64,
        pub unit: u32,
        pub end_padding: u32,
    }
}
