//! The kernel: it implements every syscall that a guest makes.
//!
//! Dependencies point one way: `syscalls` to the subsystems, and those to `platform` and the gofer's client.
#![forbid(unsafe_code)]

mod census;
pub mod config;
mod core_dump;
mod exec;
mod fs;
mod futex;
mod ipc;
mod kernel;
mod mm;
mod namespace;
mod net;
#[doc(hidden)]
pub mod properties;
mod ptrace;
mod run;
mod seccomp;
mod signal;
mod spawn;
mod stream;
mod syscalls;
mod task;
mod time;
mod tty;
mod unsupported;
mod vfs;
mod wait;
pub mod witness;

pub use kernel::{BootError, Kernel};
pub use spawn::{Child, Exit, SpawnError};
#[doc(hidden)]
pub use syscalls::syscall_reference;

/// What nearly every module needs.
mod prelude {
    pub use crate::{kernel::Kernel, task::Task, unsupported::unsupported};
    pub use abi::{Fd, Gid, Pid, Uid, UserAddr, UserPath, UserPtr, capability::Caps, errno::*};
    pub use parking_lot::{Mutex, RwLock};
    pub use std::sync::{Arc, Weak};
}
