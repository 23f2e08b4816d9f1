//! The syscalls. A handler decodes, checks and delegates; `table` lists them all.

mod arguments;
mod files;
mod memory;
mod process;
mod sockets;
mod streams;
mod table;
