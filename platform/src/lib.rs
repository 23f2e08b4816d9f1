//! Runs guest code and touches its memory.
//!
//! Each guest thread is a host process that starts as the `stub`; threads of one guest process share their memory.
//! `Thread` is the one interface to them, over the seccomp and ptrace back ends.
//!
//! Modules are declared lowest first, and each uses only those before it.

/// Locks, whose order a debug build checks.
pub mod sync;

/// The choice of back end, and the other options.
mod options;

/// Where the stub lies in a guest process, and the memory that it shares with the Sentry.
mod layout;

/// Safe wrappers for host calls.
pub mod host;

/// The executor, timers and host readiness.
pub mod runtime;

/// Vector registers, and the patching of syscall sites.
mod x86_64;

/// A thread's registers, and why it has stopped.
mod stop;

/// The host calls that the Sentry can have a stub make.
mod injected;

/// The program that every guest process starts as.
mod stub;

/// The host processes of guest threads, and the two ways to drive one.
mod backend;

/// A guest thread.
mod thread;

/// Empty address spaces for exec.
mod zygote;

/// Starts the platform.
mod platform;

pub use backend::seccomp::Prefetch;
pub use backend::seccomp::deferred_close::DeferredClose;
pub use backend::seccomp::delegation::{OffsetDelegation, ReadaheadBuffer};
pub use backend::seccomp::futex::FutexQueueMark;
pub use backend::seccomp::reply_cache::{CachedReplies, CachedReply, Generation, PathOutputs, Pattern};
pub use injected::{Advice, InjectedCall, Mapping};
pub use layout::{GUEST_TOP, MAX_READAHEAD, VDSO, is_in_host_vdso};
pub use options::{Backend, Options, StartError};
pub use platform::Platform;
pub use stop::{Context, Fault, Stop};
pub use stub::host_vdso_hash;
pub use thread::{CpuTime, Thread};
pub use x86_64::fp::FpState;
pub use x86_64::patch::{PatchedText, TRAMPOLINES_SIZE};
pub use zygote::EmptySpace;
