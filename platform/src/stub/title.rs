//! The command line that the host's `ps` shows for a stub. It lies where the host put the first stub's only argument.

use crate::host::process::{read_memory, write_memory};
use crate::layout::{HOST_STACK_TOP, PAGE};
use std::sync::OnceLock;

const SIZE: usize = 256;
const NAME: &[u8] = b"cloison-guest";

static ADDRESS: OnceLock<u64> = OnceLock::new();

/// The first stub's argument, with its NUL.
pub fn placeholder() -> [u8; SIZE] {
    let mut bytes = [b' '; SIZE];
    bytes[..NAME.len()].copy_from_slice(NAME);
    bytes[SIZE - 1] = 0;
    bytes
}

/// Finds that argument in the first stub, and trims it.
pub fn locate(pid: i32) {
    let (start, mut page) = (HOST_STACK_TOP - PAGE as u64, [0; PAGE]);
    read_memory(pid, start, &mut page);
    if let Some(offset) = page.windows(NAME.len()).rposition(|bytes| bytes == NAME) {
        let _ = ADDRESS.set(start + offset as u64);
    }
    of(NAME).map(|(address, bytes)| write_memory(pid, address, &bytes));
}

/// Where to write what, for arguments that each end in a NUL.
pub fn of(arguments: &[u8]) -> Option<(u64, [u8; SIZE])> {
    let mut bytes = [0; SIZE];
    let text = arguments.strip_suffix(&[0]).unwrap_or(arguments);
    for (place, byte) in bytes[..SIZE - 2].iter_mut().zip(text) {
        *place = if *byte == 0 { b' ' } else { *byte };
    }
    // Only if the last byte is not a NUL does the host stop at the first.
    bytes[SIZE - 1] = b' ';
    Some((*ADDRESS.get()?, bytes))
}
