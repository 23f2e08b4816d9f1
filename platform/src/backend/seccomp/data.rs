//! The data buffer of a slot: syscall arguments that the stub copied in, and results for it to copy out.

use super::{SeccompStub, StubState};
use crate::backend::process::HostProcess;
use crate::host::{load_bytes, process, store_bytes};
use crate::layout::{DATA_SIZE, Globals, MAX_READAHEAD, Slot};
use abi::registers::Registers;
use smallvec::SmallVec;
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

const RECORD_HEADER: usize = 16;

/// An argument, by its position, that the stub copies into the slot if it is small.
#[derive(Clone, Copy)]
pub enum Prefetch {
    Text {
        argument: usize,
    },
    Fixed {
        argument: usize,
        size: u16,
    },
    /// The next argument counts the elements.
    Array {
        argument: usize,
        element_size: u16,
    },
    /// What lies at the stack pointer.
    Stack {
        size: u16,
    },
}

/// The stack pointer counts as a seventh.
const ARGUMENT_OFFSETS: [usize; 7] = [
    offset_of!(Registers, rdi),
    offset_of!(Registers, rsi),
    offset_of!(Registers, rdx),
    offset_of!(Registers, r10),
    offset_of!(Registers, r8),
    offset_of!(Registers, r9),
    offset_of!(Registers, rsp),
];

impl Prefetch {
    /// From the low byte up: the address's register, the count's or 0xff, and the size or 0 for a string.
    pub(crate) fn encode(self) -> u32 {
        let (argument, count, size) = match self {
            Self::Text { argument } => (argument, 0xff, 0),
            Self::Fixed { argument, size } => (argument, 0xff, size),
            Self::Stack { size } => (6, 0xff, size),
            Self::Array { argument, element_size } => {
                (argument, ARGUMENT_OFFSETS[argument + 1], element_size)
            }
        };
        ARGUMENT_OFFSETS[argument] as u32 | (count as u32) << 8 | u32::from(size) << 16
    }
}

/// A range of guest memory and the offset of its copy in the slot's data.
#[derive(Clone, Copy, Default)]
struct Span {
    address: u64,
    offset: usize,
    length: usize,
}

impl Span {
    fn overlaps(&self, address: u64, length: usize) -> bool {
        address < self.address.saturating_add(self.length as u64)
            && self.address < address.saturating_add(length as u64)
    }
}

/// Our own record of what the slot's data holds.
#[derive(Default)]
pub struct SlotBuffer {
    arguments: [Span; 2],
    writes: SmallVec<[Span; 4]>,
    writes_start: usize,
    end: usize,
    /// How many bytes at the very end hold the read-ahead buffer.
    readahead_length: usize,
}

impl SlotBuffer {
    pub fn note_arguments(&mut self, slot: &Slot, globals: &Globals, registers: &Registers) {
        let Some(rules) = globals.prefetch.get(registers.rax as usize) else { return };
        let mut offset = 0;
        for ((span, rule), length) in self.arguments.iter_mut().zip(rules).zip(&slot.prefetched) {
            let register = rule.load(Relaxed) as usize & 0xff;
            let Some(argument) =
                ARGUMENT_OFFSETS.iter().position(|offset| *offset == register && rule.load(Relaxed) != 0)
            else {
                break;
            };
            let length = usize::from(length.load(Relaxed)).min(DATA_SIZE - offset);
            let address = registers.syscall_arguments().get(argument).copied().unwrap_or(registers.rsp);
            *span = Span { address, offset, length };
            offset += length;
        }
        self.end = offset.next_multiple_of(8);
        self.writes_start = self.end;
    }

    /// Copies what the stub fetched from `address` on, and returns how much that was.
    pub fn read(&self, slot: &Slot, address: u64, bytes: &mut [u8]) -> usize {
        let Some(span) = self.arguments.iter().find(|span| span.overlaps(address, 1)) else { return 0 };
        let fetched = &slot.data[span.offset + (address - span.address) as usize..span.offset + span.length];
        load_bytes(fetched, bytes);
        fetched.len().min(bytes.len())
    }

    pub fn forget(&mut self, address: u64, length: usize) {
        self.arguments
            .iter_mut()
            .filter(|span| span.overlaps(address, length))
            .for_each(|span| span.length = 0);
    }

    pub fn will_write(&self, address: u64, length: usize) -> bool {
        self.writes.iter().any(|span| span.overlaps(address, length))
    }

    /// False if there is no room.
    pub fn defer(&mut self, slot: &Slot, address: u64, bytes: &[u8]) -> bool {
        let offset = self.end + RECORD_HEADER;
        let free = &slot.data[..DATA_SIZE - self.readahead_length];
        let Some(place) = free.get(offset..offset + bytes.len()) else { return false };
        store_bytes(&slot.data[self.end..], [address, bytes.len() as u64].as_bytes());
        store_bytes(place, bytes);
        self.forget(address, bytes.len());
        self.writes.push(Span { address, offset, length: bytes.len() });
        self.end = (offset + bytes.len()).next_multiple_of(8);
        true
    }

    pub fn free_space(&self) -> usize {
        DATA_SIZE - self.end
    }

    /// False if there is no room.
    pub fn put_at_end(&mut self, slot: &Slot, bytes: &[u8]) -> bool {
        let fits = bytes.len() <= self.free_space().min(MAX_READAHEAD);
        if fits {
            self.readahead_length = bytes.len();
            store_bytes(&slot.data[DATA_SIZE - bytes.len()..], bytes);
        }
        fits
    }

    /// Has `write` make the deferred writes now.
    pub fn flush(&mut self, slot: &Slot, write: impl Fn(u64, &[u8])) {
        for span in self.writes.drain(..) {
            let mut bytes = vec![0; span.length];
            load_bytes(&slot.data[span.offset..], &mut bytes);
            write(span.address, &bytes);
        }
        self.end = self.writes_start;
    }

    /// Leaves the deferred writes to the stub, which is about to resume the guest.
    pub fn leave_to_stub(&mut self, slot: &Slot) {
        slot.writes_start.store(self.writes_start as u16, Relaxed);
        slot.writes_end.store(self.end as u16, Relaxed);
        *self = Self::default();
    }
}

impl SeccompStub {
    pub(super) fn flush_buffer(&self, process: &HostProcess, stub_state: &mut StubState) {
        stub_state
            .buffer
            .flush(self.slot(), |address, bytes| _ = process::write_memory(process.pid(), address, bytes));
    }

    /// Makes the deferred writes before another task reads or changes the guest's memory.
    pub fn flush(&self, process: &HostProcess) {
        let mut stub_state = self.stub_state.lock();
        self.flush_buffer(process, &mut stub_state);
        stub_state.buffer.forget(0, usize::MAX);
    }

    /// Copies the start of what is wanted, if the stub fetched it. Otherwise makes sure that memory is current.
    pub fn read_prefetched(&self, process: &HostProcess, address: u64, bytes: &mut [u8]) -> usize {
        let mut stub_state = self.stub_state.lock();
        if stub_state.buffer.will_write(address, bytes.len()) {
            self.flush_buffer(process, &mut stub_state);
        }
        stub_state.buffer.read(self.slot(), address, bytes)
    }

    pub fn before_write(&self, process: &HostProcess, address: u64, length: usize) {
        let mut stub_state = self.stub_state.lock();
        stub_state.buffer.forget(address, length);
        if stub_state.buffer.will_write(address, length) {
            self.flush_buffer(process, &mut stub_state);
        }
    }

    pub fn defer_write(&self, address: u64, bytes: &[u8]) -> bool {
        self.stub_state.lock().buffer.defer(self.slot(), address, bytes)
    }
}
