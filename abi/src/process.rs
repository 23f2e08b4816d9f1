//! The flags and structures of clone(2) and the wait calls.

use crate::signal::{Signal, code};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct CloneFlags: u64 {
        const NEWTIME = 0x80;
        const VM = 0x100;
        const FS = 0x200;
        const FILES = 0x400;
        const SIGHAND = 0x800;
        const PIDFD = 0x1000;
        const PTRACE = 0x2000;
        const VFORK = 0x4000;
        const PARENT = 0x8000;
        const THREAD = 0x1_0000;
        const NEWNS = 0x2_0000;
        const SYSVSEM = 0x4_0000;
        const SETTLS = 0x8_0000;
        const PARENT_SETTID = 0x10_0000;
        const CHILD_CLEARTID = 0x20_0000;
        const DETACHED = 0x40_0000;
        const UNTRACED = 0x80_0000;
        const CHILD_SETTID = 0x100_0000;
        const NEWCGROUP = 0x200_0000;
        const NEWUTS = 0x400_0000;
        const NEWIPC = 0x800_0000;
        const NEWUSER = 0x1000_0000;
        const NEWPID = 0x2000_0000;
        const NEWNET = 0x4000_0000;
        const IO = 0x8000_0000;
        const CLEAR_SIGHAND = 0x1_0000_0000;
        const INTO_CGROUP = 0x2_0000_0000;
    }

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct WaitFlags: u32 {
        const NOHANG = 1;
        const STOPPED = 2;
        const EXITED = 4;
        const CONTINUED = 8;
        const NOWAIT = 0x100_0000;
        const NOTHREAD = 0x2000_0000;
        const ALL = 0x4000_0000;
        const CLONE = 0x8000_0000;
    }
}

impl CloneFlags {
    pub const NAMESPACES: Self = Self::from_bits_retain(0x7e02_0080);
}

crate::wire_structs! {
    /// `struct clone_args`
    #[derive(Default)]
    pub struct CloneArguments {
        pub flags: u64,
        pub pidfd: u64,
        pub child_tid: u64,
        pub parent_tid: u64,
        pub exit_signal: u64,
        pub stack: u64,
        pub stack_size: u64,
        pub tls: u64,
        pub set_tid: u64,
        pub set_tid_size: u64,
        pub cgroup: u64,
    }

    /// The first version of `struct pidfd_info`.
    #[derive(Default)]
    pub struct PidFdInfo {
        pub mask: u64,
        pub cgroup: u64,
        pub thread: i32,
        pub process: i32,
        pub parent: i32,
        /// A user and a group for each of the real, effective, saved and file system ids.
        pub ids: [[u32; 2]; 4],
        pub exit_status: i32,
    }
}

impl PidFdInfo {
    pub const PIDS: u64 = 1;
    pub const CREDENTIALS: u64 = 2;
    pub const EXIT: u64 = 8;
}

/// What a parent can learn of a child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitStatus {
    Exited(u8),
    Killed(Signal),
    /// Killed, with a core dump.
    Dumped(Signal),
    Stopped(Signal),
    Continued,
    /// A stop for a tracer: a signal, with an event in the next byte.
    Trapped(i32),
}

impl WaitStatus {
    /// As wait4(2) gives it.
    pub const fn encode(self) -> i32 {
        match self {
            Self::Exited(code) => (code as i32) << 8,
            Self::Killed(signal) => signal.number(),
            Self::Dumped(signal) => signal.number() | 0x80,
            Self::Stopped(signal) => signal.number() << 8 | 0x7f,
            Self::Continued => 0xffff,
            Self::Trapped(code) => code << 8 | 0x7f,
        }
    }

    /// The `si_code` and `si_status` of a `SIGCHLD`.
    pub const fn code_and_status(self) -> (i32, i32) {
        match self {
            Self::Exited(status) => (code::CHILD_EXITED, status as i32),
            Self::Killed(signal) => (code::CHILD_KILLED, signal.number()),
            Self::Dumped(signal) => (code::CHILD_DUMPED, signal.number()),
            Self::Stopped(signal) => (code::CHILD_STOPPED, signal.number()),
            Self::Trapped(code) => (code::CHILD_TRAPPED, code),
            Self::Continued => (code::CHILD_CONTINUED, Signal::CONT.number()),
        }
    }
}
