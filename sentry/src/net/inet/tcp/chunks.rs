//! The bytes that wait in one direction of a connection. Each is copied in once and out once, and never moved.

use crate::base::{Budget, Charge, Sink, Source};
use crate::prelude::*;
use std::collections::VecDeque;

const SMALL: usize = 4 << 10;
const LARGE: usize = 64 << 10;
const MAX_SPARES: usize = 64;

/// A pool of free large chunks, so that a steady stream neither allocates nor clears memory.
static SPARES: Mutex<Vec<Box<[u8]>>> = Mutex::new(Vec::new());

struct Chunk {
    bytes: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if self.bytes.len() == LARGE
            && let mut spares = SPARES.lock()
            && spares.len() < MAX_SPARES
        {
            spares.push(std::mem::take(&mut self.bytes));
        }
    }
}

pub struct Chunks {
    chunks: VecDeque<Chunk>,
    length: usize,
    charge: Charge,
}

impl Chunks {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { chunks: VecDeque::new(), length: 0, charge: budget.open() }
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn to_vec(&self) -> Vec<u8> {
        Vec::from_iter(self.chunks.iter().map(|chunk| &chunk.bytes[chunk.start..chunk.end])).concat()
    }

    pub fn byte_at(&self, offset: usize) -> Option<u8> {
        let mut byte = [0];
        (self.peek(offset, 1, &mut &mut byte[..]) == Ok(1)).then_some(byte[0])
    }

    /// The last chunk, if `wanted` fits there or it is mostly empty, and else a new one.
    fn tail_for(&mut self, wanted: usize) -> SysResult<&mut Chunk> {
        let is_worth_filling = |chunk: &Chunk| chunk.bytes.len() - chunk.end >= wanted.min(LARGE / 2);
        if !self.chunks.back().is_some_and(is_worth_filling) {
            let size = if wanted <= SMALL { SMALL } else { LARGE };
            if !self.charge.resize(self.charge.bytes() + size as u64) {
                return err(ENOBUFS);
            }
            let spare = if size == LARGE { SPARES.lock().pop() } else { None };
            self.chunks.push_back(Chunk {
                bytes: spare.unwrap_or_else(|| vec![0; size].into()),
                start: 0,
                end: 0,
            });
        }
        self.chunks.back_mut().or_errno(ENOBUFS)
    }

    /// Appends at most `limit` bytes. An error counts only if nothing was appended.
    pub fn fill(&mut self, source: &mut dyn Source, limit: usize) -> SysResult<usize> {
        let (wanted, mut done) = (limit.min(source.remaining()), 0);
        while done < wanted {
            let appended = self.tail_for(wanted - done).and_then(|chunk| {
                let end = chunk.bytes.len().min(chunk.end + wanted - done);
                source.take(&mut chunk.bytes[chunk.end..end]).inspect(|count| chunk.end += count)
            });
            match appended {
                Err(error) if done == 0 => return Err(error),
                Err(_) | Ok(0) => break,
                Ok(count) => (done, self.length) = (done + count, self.length + count),
            }
        }
        Ok(done)
    }

    /// Copies out at most `limit` bytes from `offset` on, and keeps them.
    pub fn peek(&self, mut offset: usize, limit: usize, sink: &mut dyn Sink) -> SysResult<usize> {
        let (limit, mut done) = (limit.min(sink.free_space()), 0);
        for chunk in &self.chunks {
            let whole = &chunk.bytes[chunk.start..chunk.end];
            let part = whole.get(offset..).unwrap_or_default();
            let part = &part[..part.len().min(limit - done)];
            offset = offset.saturating_sub(whole.len());
            match if part.is_empty() { Ok(0) } else { sink.put(part) } {
                Err(error) if done == 0 => return Err(error),
                Err(_) => break,
                Ok(count) if count < part.len() || done + count == limit => return Ok(done + count),
                Ok(count) => done += count,
            }
        }
        Ok(done)
    }

    /// Discards from the front. One small chunk is kept, so that an exchange of small messages allocates nothing.
    pub fn consume(&mut self, count: usize) {
        let mut count = count.min(self.length);
        self.length -= count;
        while let (is_last, Some(chunk)) = (self.chunks.len() == 1, self.chunks.front_mut()) {
            let step = count.min(chunk.end - chunk.start);
            (chunk.start, count) = (chunk.start + step, count - step);
            if chunk.start < chunk.end {
                break;
            }
            if is_last && chunk.bytes.len() == SMALL {
                (chunk.start, chunk.end) = (0, 0);
                break;
            }
            let _ = self.charge.resize(self.charge.bytes() - chunk.bytes.len() as u64);
            self.chunks.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_keep_their_order_and_their_memory_is_refunded() {
        let budget = Budget::new(1 << 20);
        let (mut queue, input) =
            (Chunks::new(&budget), Vec::from_iter((0..900_000u32).map(|n| (n % 251) as u8)));
        let (mut source, mut output) = (&input[..], Vec::new());
        for size in [1, 5000, 70_000, 300, 4096].into_iter().cycle().take(200) {
            queue.fill(&mut source, size).unwrap();
            assert_eq!(queue.byte_at(7), input[..output.len() + queue.len()].get(output.len() + 7).copied());
            let mut part = [0; 12_345];
            let count = queue.peek(0, usize::MAX, &mut &mut part[..]).unwrap();
            queue.consume(count);
            output.extend_from_slice(&part[..count]);
        }
        assert!(output == input && budget.used() <= SMALL as u64);
    }
}
