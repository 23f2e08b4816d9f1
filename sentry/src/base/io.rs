//! `Source` and `Sink`: the two ends of a data transfer, in guest or in kernel memory. Compare Linux's `iov_iter`.

use super::Budget;
use abi::errno::*;
use std::cell::Cell;
use std::sync::Arc;

pub const SCRATCH_SIZE: usize = 256 << 10;

/// Where a read puts its bytes.
pub trait Sink: Send {
    fn free_space(&self) -> usize;

    /// Takes what fits, and says how much. It takes less only on a fault, and fails if it can take nothing.
    fn put(&mut self, bytes: &[u8]) -> SysResult<usize>;
}

/// Where a write gets its bytes.
pub trait Source: Send {
    fn remaining(&self) -> usize;

    /// Copies the next bytes without consuming them. It gives less than is there only on a fault, and fails
    /// if it can give nothing.
    fn peek(&mut self, bytes: &mut [u8]) -> SysResult<usize>;

    fn advance(&mut self, count: usize);

    fn take(&mut self, bytes: &mut [u8]) -> SysResult<usize> {
        let count = self.peek(bytes)?;
        self.advance(count);
        Ok(count)
    }
}

impl Sink for &mut [u8] {
    fn free_space(&self) -> usize {
        self.len()
    }

    fn put(&mut self, bytes: &[u8]) -> SysResult<usize> {
        Ok(std::io::Write::write(self, bytes)?)
    }
}

impl Source for &[u8] {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn peek(&mut self, bytes: &mut [u8]) -> SysResult<usize> {
        let count = self.len().min(bytes.len());
        bytes[..count].copy_from_slice(&self[..count]);
        Ok(count)
    }

    fn advance(&mut self, count: usize) {
        *self = self.get(count..).unwrap_or_default();
    }
}

/// Repeats `step`, which gets the count so far, until `length` is done or it does nothing. An error after
/// some progress is a short count.
pub fn in_steps(length: usize, mut step: impl FnMut(usize) -> SysResult<usize>) -> SysResult<usize> {
    let mut done = 0;
    while done < length {
        match step(done) {
            Err(error) if done == 0 => return Err(error),
            Ok(0) | Err(_) => break,
            Ok(count) => done += count,
        }
    }
    Ok(done)
}

/// Borrows this thread's scratch buffer, cut to `size` or to 256 KiB if that is less. It holds old data.
pub fn with_scratch<T>(size: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    let (mut buffer, size) = (SCRATCH.take(), size.min(SCRATCH_SIZE));
    if buffer.len() < size {
        buffer.resize(size, 0);
    }
    let result = work(&mut buffer[..size]);
    SCRATCH.set(buffer);
    result
}

/// Like `with_scratch`, but with all of `size` where memory allows. Only what one host call writes is never mixed with
/// the writes of host processes.
pub fn with_whole_buffer<T>(budget: &Arc<Budget>, size: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    if size > SCRATCH_SIZE
        && size as u64 <= budget.limit() / 4
        && let Some(_charge) = budget.charge(size as u64)
        && let Ok(mut buffer) = <u8 as zerocopy::FromZeros>::new_vec_zeroed(size)
    {
        return work(&mut buffer);
    }
    with_scratch(size, work)
}
