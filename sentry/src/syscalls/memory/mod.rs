//! Syscalls on memory.

super::table::syscalls! {}
