//! Linux's x86-64 interface as data: numbers, structures, flags and errors. No I/O.
//!
//! Modules are declared lowest first, and each uses only those before it.
#![forbid(unsafe_code)]

/// Plain constants, generated from the kernel's headers.
pub use linux_raw_sys as raw;

mod wire;

pub mod errno;

mod types;

pub mod acl;
pub mod bpf;
pub mod capability;
pub mod landlock;
pub mod memory;
pub mod mount;
pub mod netfilter;
pub mod netlink;
pub mod poll;
pub mod seccomp;
pub mod signal;
pub mod socket;
pub mod sysno;
pub mod terminal;
pub mod time;

pub mod elf;
pub mod erofs;
pub mod file;
pub mod ipc;
pub mod process;
pub mod registers;
pub mod resource;

pub use types::{Fd, Gid, Pid, Uid, UserAddr, UserPath, UserPtr};
