//! Syscalls on sockets.

super::table::syscalls! {}
