//! The syscalls. A handler decodes, checks and delegates; `table` lists them all.

mod arguments;
mod dispatch;
mod files;
pub mod foresight;
mod identity;
mod ipc;
pub mod lending;
mod memory;
mod process;
mod reference;
mod signals;
mod sockets;
mod streams;
mod system;
mod table;
mod time;
mod trace;

pub use dispatch::{declare_prefetches, dispatch};
pub use reference::syscall_reference;
pub use trace::trace_fault;
