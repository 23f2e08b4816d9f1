//! The buffer of a pipe or a stream socket.

use crate::base::{Budget, Charge, Sink, Source};
use crate::prelude::*;
use std::collections::VecDeque;

/// An empty queue keeps this much, so that an exchange of small messages allocates nothing.
const KEPT_WHEN_EMPTY: usize = 4096;
const SMALLEST: usize = 256;

/// A ring of bytes, so that any transfer is at most two copies. Its capacity is charged to a budget.
pub struct ByteQueue {
    bytes: VecDeque<u8>,
    charge: Charge,
}

impl ByteQueue {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { bytes: VecDeque::new(), charge: budget.open() }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Appends at most `limit` bytes, and fewer than the source has only on a fault. `ENOMEM` if the budget
    /// has no room.
    pub fn fill(&mut self, source: &mut dyn Source, limit: usize) -> SysResult<usize> {
        let (start, wanted) = (self.len(), limit.min(source.remaining()));
        if start + wanted > self.charge.bytes() as usize {
            let capacity = (start + wanted).next_power_of_two().max(SMALLEST);
            if !self.charge.resize(capacity as u64) {
                return err(ENOMEM);
            }
            self.bytes.reserve_exact(capacity - start);
        }
        self.bytes.resize(start + wanted, 0);
        let (front, back) = self.bytes.as_mut_slices();
        let in_front = start.min(front.len());
        let mut copied = Copied::default();
        for part in [&mut front[in_front..], &mut back[start - in_front..]] {
            if !part.is_empty() && !copied.add(source.take(part), part.len()) {
                break;
            }
        }
        self.bytes.truncate(start + copied.count);
        copied.result()
    }

    /// Copies out at most `limit` bytes from `offset` on, and keeps them.
    pub fn peek(&self, offset: usize, limit: usize, sink: &mut dyn Sink) -> SysResult<usize> {
        let limit = limit.min(sink.free_space());
        let (front, back) = self.bytes.as_slices();
        let mut copied = Copied::default();
        for part in
            [front.get(offset..), back.get(offset.saturating_sub(front.len())..)].into_iter().flatten()
        {
            let part = &part[..part.len().min(limit - copied.count)];
            if !part.is_empty() && !copied.add(sink.put(part), part.len()) {
                break;
            }
        }
        copied.result()
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let (front, back) = self.bytes.as_slices();
        [front, back].concat()
    }

    /// Discards from the back.
    pub fn truncate(&mut self, length: usize) {
        self.bytes.truncate(length);
    }

    /// Discards from the front.
    pub fn consume(&mut self, count: usize) {
        if count < self.len() {
            self.bytes.drain(..count);
        } else if self.bytes.capacity() <= KEPT_WHEN_EMPTY {
            self.bytes.clear();
        } else if self.charge.resize(0) {
            self.bytes = VecDeque::new();
        }
    }

    /// The queue's first `limit` bytes, for a write that says afterwards how many it took.
    pub fn as_source(&self, limit: usize) -> QueueSource<'_> {
        QueueSource { queue: self, start: 0, end: limit.min(self.len()) }
    }
}

/// The progress of a copy in parts. An error counts only if nothing was copied.
#[derive(Default)]
struct Copied {
    count: usize,
    error: Option<Errno>,
}

impl Copied {
    /// Whether the part was copied whole.
    fn add(&mut self, part: SysResult<usize>, length: usize) -> bool {
        match part {
            Ok(count) => self.count += count,
            Err(error) => self.error = Some(error),
        }
        part == Ok(length)
    }

    fn result(self) -> SysResult<usize> {
        self.error.filter(|_| self.count == 0).map_or(Ok(self.count), Err)
    }
}

pub struct QueueSource<'a> {
    queue: &'a ByteQueue,
    start: usize,
    end: usize,
}

impl Source for QueueSource<'_> {
    fn remaining(&self) -> usize {
        self.end - self.start
    }

    fn peek(&mut self, mut bytes: &mut [u8]) -> SysResult<usize> {
        self.queue.peek(self.start, self.remaining(), &mut bytes)
    }

    fn advance(&mut self, count: usize) {
        self.start += count.min(self.remaining());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_keep_their_order_around_the_ring() {
        let mut queue = ByteQueue::new(&Budget::new(SMALLEST as u64));
        let input: Vec<u8> = (0..5000u32).map(|n| (n % 251) as u8).collect();
        let (mut source, mut output) = (&input[..], Vec::new());
        while output.len() < input.len() {
            queue.fill(&mut source, 200 - queue.len()).unwrap();
            let mut part = [0; 77];
            let count = queue.peek(0, usize::MAX, &mut &mut part[..]).unwrap();
            queue.consume(count);
            output.extend_from_slice(&part[..count]);
        }
        assert_eq!(output, input);
    }

    #[test]
    fn a_large_buffer_is_charged_and_refunded_once_empty() {
        let budget = Budget::new(1 << 16);
        let mut queue = ByteQueue::new(&budget);
        assert_eq!(queue.fill(&mut &[1; 1 << 16][..], usize::MAX), Ok(1 << 16));
        assert_eq!(queue.fill(&mut &[1][..], usize::MAX), Err(ENOMEM));
        queue.consume(1 << 16);
        assert_eq!(budget.used(), 0);
    }
}
