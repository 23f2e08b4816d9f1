//! The configuration that the supervisor sends to the kernel: the sandbox to build, and the processes to start in it.

use abi::{Gid, Uid};
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct KernelConfig {
    pub hostname: String,
    /// In mounting order. The first is the root.
    pub mounts: Vec<MountConfig>,
    /// Paths to cover with an empty directory or with /dev/null. One that does not exist is skipped.
    pub masked_paths: Vec<Vec<u8>>,
    /// Paths to bind read-only over themselves. One that does not exist is skipped.
    pub read_only_paths: Vec<Vec<u8>>,
    /// The memory that the sandbox may use: its limit, or else all of the host's.
    pub memory_bytes: u64,
    /// The host may write guests' pages to swap, so none can be locked.
    pub host_has_swap: bool,
    /// Log every syscall, with the target `strace`.
    pub strace: bool,
    /// Directories to make, if they are missing, once the mounts are in place.
    pub directories: Vec<Vec<u8>>,
    /// Values for files below /proc/sys, by their dotted names.
    pub settings: Vec<(String, String)>,
    /// A seccomp filter for each process that is started from outside, as `struct sock_filter`s. Empty for none.
    pub filter: Vec<u64>,
    /// The rlimits that cloison was started with. A process started from outside has them unless it is given others.
    pub limits: Vec<LimitConfig>,
    pub clock_offsets: ClockOffsets,
}

/// How far guests' clocks are ahead of the host's, in nanoseconds, as in a time namespace. The wall clock has no offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockOffsets {
    /// Also applies to `CLOCK_MONOTONIC_COARSE`.
    pub monotonic: i64,
    pub monotonic_raw: i64,
    pub boottime: i64,
}

/// What the sandbox may use. The host enforces `memory_bytes` and `cpu`, and the Sentry enforces `tasks`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceLimits {
    pub memory_bytes: Option<u64>,
    /// Microseconds of CPU time, and the period in which they may be used.
    pub cpu: Option<(u64, u64)>,
    /// Processes and threads, zombies included.
    pub tasks: Option<u64>,
}

/// A file that a guest made or changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WrittenFile {
    pub path: Vec<u8>,
    /// The topmost directory above the file that a guest made.
    pub new_directory: Option<Vec<u8>>,
}

/// A living process, as a listing shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessSummary {
    pub pid: i32,
    pub parent: i32,
    pub uid: Uid,
    pub threads: u32,
    /// The host process that runs one of its threads, by its pid in the Sentry's PID namespace.
    pub stub: i32,
    /// The start of its command line.
    pub command: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountConfig {
    /// An absolute guest path. It is created if it is missing and its parent directory is writable; a read-only flag
    /// takes effect only once every mount has been made.
    pub target: Vec<u8>,
    pub source: MountSource,
    pub read_only: bool,
    pub no_exec: bool,
    pub no_suid: bool,
    pub no_dev: bool,
    pub no_symfollow: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MountSource {
    /// A directory or a single file that the gofer serves.
    Host(HostMount),
    /// Like `Host`, under a copy-on-write layer in memory.
    ThrowAway(HostMount),
    /// The sandbox's `ImageFiles`, under a copy-on-write layer that may keep so many bytes in its `DiskFiles`.
    Image {
        disk_bytes: u64,
    },
    Tmpfs {
        mode: u32,
        uid: Uid,
        gid: Gid,
        size: Option<u64>,
    },
    /// The inner source, filled with a copy of the directory that it is mounted over.
    CopiedUp(Box<MountSource>),
    /// A tmpfs that starts with the standard devices and links.
    Dev,
    DevPts,
    MessageQueues,
    Proc,
    Sys,
    /// A cgroup2 file system that shows the sandbox's `ResourceLimits` and usage.
    Cgroup,
    /// No mount: a symbolic link at `target`, such as /bin to usr/bin.
    Symlink(Vec<u8>),
    /// No mount: a file at `target`, with the directories above it, in the tmpfs that is there.
    File {
        contents: Vec<u8>,
        uid: Uid,
        gid: Gid,
    },
    /// A file in memory with these contents, owned by root.
    Text(Vec<u8>),
    /// No mount: writes these contents to the file, if it can. It must come before any writable host mount.
    Contents(Vec<u8>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HostMount {
    pub export: gofer_protocol::ExportId,
    /// Only a hint: the gofer's mount is what forbids changes.
    pub is_writable: bool,
    /// The host's later mounts appear in it. No inotify event tells of those.
    pub is_slave: bool,
    /// The gofer binds and connects Unix stream sockets in it.
    pub shares_sockets: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessConfig {
    /// By default the first argument. It is looked up in the `PATH` of `environment` unless it has a slash.
    pub program: Option<Vec<u8>>,
    pub arguments: Vec<Vec<u8>>,
    /// `NAME=value` entries. Without `HOME`, it is taken from the guest's /etc/passwd.
    pub environment: Vec<Vec<u8>>,
    pub directory: Vec<u8>,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub capabilities: CapabilityConfig,
    pub no_new_privileges: bool,
    pub umask: u32,
    pub limits: Vec<LimitConfig>,
    /// The value that /proc/PID/oom_score_adj shows.
    pub oom_score_adjustment: i32,
    /// Be PID 1: adopt orphans and ignore signals that have no handler. Otherwise the process is an
    /// ordinary one, and in a sandbox without a PID 1 the kernel reaps orphans itself.
    pub is_init: bool,
}

/// Bits of `abi::capability::Caps`, as they stand before the program is executed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CapabilityConfig {
    pub bounding: u64,
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub ambient: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LimitConfig {
    /// An `RLIMIT_*` number.
    pub resource: u32,
    pub soft: u64,
    pub hard: u64,
}

/// The read-only files of an image, as `abi::erofs` describes them.
#[derive(Debug)]
pub struct ImageFiles {
    pub index: OwnedFd,
    /// The extra devices, in order.
    pub blobs: Vec<OwnedFd>,
}

/// Where the layer over an image keeps its data.
#[derive(Debug)]
pub struct DiskFiles {
    /// An empty file with no name.
    pub file: OwnedFd,
    /// A socket on which the supervisor answers each empty message with another such file.
    pub supervisor: OwnedFd,
}

/// The descriptors that a process starts with.
#[derive(Debug, Default)]
pub struct Streams {
    /// Descriptor 0 first.
    pub descriptors: Vec<Stream>,
    /// Present if any descriptor is `Stream::Terminal`.
    pub terminal: Option<HostTerminal>,
}

#[derive(Debug)]
pub enum Stream {
    Null,
    /// A regular file; or a pipe or stream socket, which the guest sees as a pipe. Only input may be blocking.
    Host(OwnedFd),
    /// The same open file as an earlier descriptor.
    SameAs(usize),
    /// The process's controlling terminal: a pty inside the sandbox.
    Terminal,
}

/// The master side of a pty inside the sandbox. The supervisor relays it to the user's terminal.
#[derive(Debug)]
pub struct HostTerminal {
    /// A non-blocking stream socket that carries the terminal's input and output. End of file on it hangs the terminal
    /// up.
    pub relay: OwnedFd,
    pub size: WindowSize,
    /// Other commands may be reading the user's terminal, so input is relayed only when `Notice::Wants` asks for it.
    pub is_shared: bool,
    /// The user's shell can resume the process, so ^Z stops it.
    pub is_job: bool,
    /// Its output goes to a file or a pipe, so it starts without `ONLCR`.
    pub is_redirected: bool,
}

/// Job-control and input events of a guest process. The host process that represents it to the user's shell needs them to
/// treat the user's terminal as the guest process would.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    Stopped,
    /// The process's group has had SIGCONT, which would have undone an earlier ^Z.
    Continued,
    Wants(Input),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Input {
    #[default]
    None,
    /// One line, which the user's terminal echoes and edits.
    Line,
    /// Each key as it is typed, until the next `Notice::Wants`.
    Keys,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// The bytes of a guest's address space that are in memory.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Resident {
    pub total: u64,
    /// The resident bytes of files and of shared memory.
    pub shared: u64,
    /// Of those, the bytes of shared memory and of files in memory.
    pub shmem: u64,
    pub page_tables: u64,
    pub peak: u64,
    /// The faults of the queried thread only, not of the whole address space.
    pub minor_faults: u64,
    pub major_faults: u64,
}

/// What the Sentry asks the supervisor about guests' host processes (stubs), by their pids in the Sentry's PID namespace.
#[derive(Debug, Serialize, Deserialize)]
pub enum MemoryQuery {
    /// Answered with a `Resident` for each pid.
    Totals(Vec<i32>),
    /// Answered with a byte for each page, which is 1 if it is in memory.
    Pages { stub: i32, start: u64, count: u64 },
    /// Answered with an `SmapsEntry` for each of the host's VMAs, lowest first.
    Vmas(i32),
}

pub const MAX_PAGES_ASKED: u64 = 1 << 16;
/// The lines of /proc/PID/smaps that the host is asked for.
pub const SMAPS_FIELDS: [&str; 10] = [
    "Rss:",
    "Pss:",
    "Shared_Clean:",
    "Shared_Dirty:",
    "Private_Clean:",
    "Private_Dirty:",
    "Referenced:",
    "Anonymous:",
    "Swap:",
    "SwapPss:",
];

/// A range of addresses, and its `SMAPS_FIELDS` in KiB.
pub type SmapsEntry = (std::ops::Range<u64>, [u64; SMAPS_FIELDS.len()]);
