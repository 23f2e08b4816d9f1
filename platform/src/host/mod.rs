//! Safe wrappers for host calls that rustix lacks.

pub mod lock;
pub(crate) mod notify;
pub(crate) mod process;
mod shared;
pub(crate) mod trace;

pub(crate) use shared::{SharedMemory, load_bytes, memfd, store_bytes};

use abi::errno::*;

/// The result of a libc call that sets `errno`.
fn check(result: impl Into<i64>) -> SysResult<i64> {
    match result.into() {
        -1 => Err(std::io::Error::last_os_error().into()),
        value => Ok(value),
    }
}
