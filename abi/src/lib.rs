//! Linux's x86-64 interface as data: numbers, structures, flags and errors. No I/O.
#![forbid(unsafe_code)]

pub mod capability;
pub mod elf;
pub mod errno;
pub mod file;
pub mod ipc;
pub mod memory;
pub mod netlink;
pub mod poll;
pub mod process;
pub mod registers;
pub mod resource;
pub mod signal;
pub mod socket;
pub mod sysno;
pub mod terminal;
pub mod time;
mod user;

/// Plain constants, generated from the kernel's headers.
pub use linux_raw_sys as raw;
pub use user::{Fd, UserAddr, UserPath, UserPtr};

pub type Pid = i32;
pub type Uid = u32;
pub type Gid = u32;

/// Declares `#[repr(C)]` structures that can be copied to and from guest memory.
/// Padding must be spelled out, so that no stray byte of the Sentry's reaches a guest.
#[macro_export]
macro_rules! wire_structs {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(::zerocopy::FromBytes, ::zerocopy::IntoBytes, ::zerocopy::Immutable, ::zerocopy::KnownLayout)]
        #[repr(C)]
        $item
    )*};
}
