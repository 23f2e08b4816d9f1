//! Syscalls on files.

super::table::syscalls! {}
