//! Syscalls on streams.

super::table::syscalls! {}
