//! The two ends of a transfer of data, wherever its bytes live.

use crate::prelude::*;
use smallvec::SmallVec;
use std::cell::Cell;

/// The most that one call transfers (`MAX_RW_COUNT`).
const MAX_TRANSFER: usize = 0x7fff_f000;
const MAX_SEGMENTS: usize = 1024;
/// Linux's `TASK_SIZE_MAX`.
const USER_LIMIT: u64 = 0x7fff_ffff_f000;
pub const SCRATCH_SIZE: usize = 256 << 10;
const MAX_WHOLE_BUFFER: u64 = 64 << 20;

/// Where a read puts its bytes.
pub trait Sink: Send {
    fn room(&self) -> usize;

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
    fn room(&self) -> usize {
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

/// Lends this thread's buffer, cut to `size` or to 256 KiB if that is less. It holds old data.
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
pub fn with_whole_buffer<T>(task: &Task, size: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    let budget = &task.kernel.budget;
    if size > SCRATCH_SIZE
        && size as u64 <= MAX_WHOLE_BUFFER.min(budget.limit() / 16)
        && let Some(_charge) = budget.charge(size as u64)
        && let Ok(mut buffer) = <u8 as zerocopy::FromZeros>::new_vec_zeroed(size)
    {
        return work(&mut buffer);
    }
    with_scratch(size, work)
}

/// A task's buffer or `iovec` array, and how far a transfer has come in it.
#[derive(Clone)]
pub struct UserBuffer<'a> {
    task: &'a Task,
    /// Address and length of what is left, last segment first. None is empty.
    segments: SmallVec<[(u64, usize); 4]>,
    remaining: usize,
}

impl<'a> UserBuffer<'a> {
    pub fn new(task: &'a Task, address: UserAddr, length: usize) -> SysResult<Self> {
        Self::from_segments(task, &[[address.0, length as u64]])
    }

    /// Reads an array of `struct iovec`.
    pub fn vectored(task: &'a Task, vectors: UserAddr, count: usize) -> SysResult<Self> {
        if count > MAX_SEGMENTS {
            return Err(EINVAL);
        }
        let segments = task.read_array::<[u64; 2]>(vectors.cast(), count)?;
        if segments.iter().any(|[_, length]| *length > i64::MAX as u64) {
            return Err(EINVAL);
        }
        Self::from_segments(task, &segments)
    }

    fn from_segments(task: &'a Task, segments: &[[u64; 2]]) -> SysResult<Self> {
        let mut buffer = Self { task, segments: SmallVec::new(), remaining: 0 };
        for &[address, length] in segments {
            if address.checked_add(length).is_none_or(|end| end > USER_LIMIT) {
                return Err(EFAULT);
            }
            let length = (length as usize).min(MAX_TRANSFER - buffer.remaining);
            if length > 0 {
                buffer.segments.push((address, length));
                buffer.remaining += length;
            }
        }
        buffer.segments.reverse();
        Ok(buffer)
    }

    /// Calls `copy` with each address and the part of `0..length` that belongs there, until one falls short.
    fn transfer(
        &self,
        length: usize,
        mut copy: impl FnMut(UserAddr, std::ops::Range<usize>) -> usize,
    ) -> SysResult<usize> {
        let mut done = 0;
        for &(address, size) in self.segments.iter().rev() {
            let wanted = size.min(length - done);
            if wanted == 0 {
                break;
            }
            let copied = copy(UserAddr(address), done..done + wanted);
            done += copied;
            if copied < wanted {
                return if done == 0 { Err(EFAULT) } else { Ok(done) };
            }
        }
        Ok(done)
    }
}

impl Sink for UserBuffer<'_> {
    fn room(&self) -> usize {
        self.remaining
    }

    fn put(&mut self, bytes: &[u8]) -> SysResult<usize> {
        let count =
            self.transfer(bytes.len(), |address, part| self.task.write_some(address, &bytes[part]))?;
        self.advance(count);
        Ok(count)
    }
}

impl Source for UserBuffer<'_> {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn peek(&mut self, bytes: &mut [u8]) -> SysResult<usize> {
        self.transfer(bytes.len(), |address, part| self.task.read_some(address, &mut bytes[part]))
    }

    fn advance(&mut self, mut count: usize) {
        while let Some((address, size)) = self.segments.last_mut().filter(|_| count > 0) {
            let step = count.min(*size);
            (*address, *size) = (*address + step as u64, *size - step);
            (count, self.remaining) = (count - step, self.remaining - step);
            if *size == 0 {
                self.segments.pop();
            }
        }
    }
}
