//! The syscalls. A handler decodes, checks and delegates; `table` lists them all.

mod arguments;
mod dispatch;
mod entry;
mod fastpath;
mod files;
mod identity;
mod ipc;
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

pub use dispatch::declare_prefetches;
use dispatch::dispatch;
pub use entry::{resume, start};
pub use files::FsContextRestorer;
pub use reference::syscall_reference;
use trace::trace_fault;
