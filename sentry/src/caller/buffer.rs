//! A buffer in the calling task's memory.

use super::{Caller, UserCopy};
use crate::base::{Sink, Source};
use abi::{UserAddr, errno::*};
use smallvec::SmallVec;

/// The most that one call transfers (`MAX_RW_COUNT`).
const MAX_TRANSFER: usize = 0x7fff_f000;
const MAX_SEGMENTS: usize = 1024;

/// A task's buffer or `iovec` array, and how far a transfer has come in it.
#[derive(Clone)]
pub struct UserBuffer<'a> {
    task: &'a dyn Caller,
    /// Address and length of what is left, last segment first. None is empty.
    segments: SmallVec<[(u64, usize); 4]>,
    remaining: usize,
}

impl<'a> UserBuffer<'a> {
    pub fn new(task: &'a dyn Caller, address: UserAddr, length: usize) -> SysResult<Self> {
        Self::from_segments(task, &[[address.0, length as u64]])
    }

    /// Reads an array of `struct iovec`.
    pub fn vectored(task: &'a dyn Caller, vectors: UserAddr, count: usize) -> SysResult<Self> {
        if count > MAX_SEGMENTS {
            return err(EINVAL);
        }
        let segments = task.read_array::<[u64; 2]>(vectors.cast(), count)?;
        if segments.iter().any(|[_, length]| *length > i64::MAX as u64) {
            return err(EINVAL);
        }
        Self::from_segments(task, &segments)
    }

    fn from_segments(task: &'a dyn Caller, segments: &[[u64; 2]]) -> SysResult<Self> {
        let mut buffer = Self { task, segments: SmallVec::new(), remaining: 0 };
        for &[address, length] in segments {
            if address.checked_add(length).is_none_or(|end| end > crate::arch::TASK_SIZE_MAX) {
                return err(EFAULT);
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
                return if done == 0 { err(EFAULT) } else { Ok(done) };
            }
        }
        Ok(done)
    }
}

impl Sink for UserBuffer<'_> {
    fn free_space(&self) -> usize {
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
