//! The kernel: it implements every syscall that a guest makes.
//!
//! Modules are declared lowest first, and each uses only those before it. Those below `kernel` know the calling task
//! only through a trait: `Caller`, or one that extends it.
#![forbid(unsafe_code)]

/// What the supervisor tells the Sentry, as plain data.
pub mod config;

/// What the Sentry tells the supervisor: audit events, and limits that were reached.
pub mod events;

/// The entries of a tar stream, with no I/O.
pub mod archive;

/// What the Sentry and the supervisor say to each other about snapshots.
pub mod snapshot;

/// Wait queues, memory budgets, host clocks and ids.
mod base;

/// Saving objects as records, and making them again.
mod checkpoint;

/// All that is particular to x86-64: registers, signal frames and CPUID.
mod arch;

/// Credentials and user namespaces.
mod auth;

/// PID namespaces.
mod pid;

/// The calling task as lower layers see it: user copies, id translation and waiting.
mod caller;

/// The imports that every module above needs.
mod prelude;

/// Paths, mounts, permissions, open files and descriptor tables.
mod vfs;

/// Address spaces.
mod mm;

/// File systems that store files: tmpfs, images, host files, overlays and /dev.
mod fs;

/// Files with no file system: pipes, eventfd, epoll, AIO and the host's streams.
mod fd;

/// Sockets.
mod net;

/// System V IPC and POSIX message queues.
mod ipc;

/// Tasks and what needs them: signals, ptrace, seccomp, futexes, timers and namespaces.
mod kernel;

/// Loading programs.
mod exec;

/// Terminals.
mod tty;

/// Generated file systems: proc, sysfs and cgroup.
mod pseudofs;

/// The run loop of a task, the syscall table and its handlers.
mod syscalls;

/// Booting a sandbox, and what the supervisor can ask of it.
mod sandbox;

/// The properties that each parser must satisfy, for the fuzzers.
#[doc(hidden)]
pub mod properties;

pub use fs::erofs::ImageReader;
pub use sandbox::{
    BootError, Child, Exit, Extraction, FileAccess, FileOperation, FileReply, FileRoot, FileStatus,
    HeldOperation, Hold, MAX_ENTRIES, MAX_HELD_BYTES, MAX_XATTR_BYTES, ModeChange, NewMount, Restore,
    Sandbox, SpawnError,
};
#[doc(hidden)]
pub use syscalls::syscall_reference;
