//! The slots in the shared file, and which address space has which.
//!
//! A slot passes to another address space only when every process that could map it has been reaped.

use crate::host::SharedMemory;
use crate::process::HostProcess;
use crate::stub::layout::*;
use abi::errno::*;
use parking_lot::{Mutex, RwLock};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

pub const FILE_SIZE: usize = DOORBELLS_SIZE + MAX_SLOTS * SLOT_SIZE;
/// The memory of free slots is given back to the host, but for the lowest few.
const WARM_SLOTS: usize = 32;

/// Slots by number, the lowest first: those share a cache line with a doorbell's summary.
static FREE: Mutex<(BinaryHeap<Reverse<usize>>, usize)> = Mutex::new((BinaryHeap::new(), 0));
static HOLDERS: RwLock<Vec<Weak<HostProcess>>> = RwLock::new(Vec::new());

pub fn rang(number: usize) {
    let holder = HOLDERS.read().get(number).and_then(Weak::upgrade);
    if let Some(holder) = holder {
        holder.wake();
    }
}

/// The slots that are mapped in one address space.
pub struct Bench {
    pub memory: &'static SharedMemory,
    places: Mutex<Places>,
}

#[derive(Default)]
struct Places {
    /// The slot at each position from `SLOTS` on.
    numbers: Vec<usize>,
    vacant: Vec<usize>,
}

/// One thread's use of a slot.
pub struct Seat {
    pub bench: Arc<Bench>,
    pub slot: &'static Slot,
    position: usize,
    number: usize,
}

impl Bench {
    pub fn new(memory: &'static SharedMemory) -> Arc<Self> {
        Arc::new(Self { memory, places: Mutex::default() })
    }

    pub fn has_several(&self) -> bool {
        self.places.lock().numbers.len() > 1
    }

    pub fn take_seat(self: &Arc<Self>) -> SysResult<Seat> {
        let mut places = self.places.lock();
        let position = places.vacant.pop().unwrap_or(places.numbers.len());
        if position == places.numbers.len() {
            places.numbers.push(allocate()?);
        }
        let number = places.numbers[position];
        let seat =
            Seat { bench: self.clone(), slot: self.memory.view(file_offset(number)), position, number };
        // The last holder's data is not for the next to see.
        self.memory.write(seat.file_offset(), &[0; SLOT_SIZE]);
        seat.slot.number.store(number as u32, Relaxed);
        seat.slot.address.store(seat.address(), Relaxed);
        seat.slot.entry.store(crate::stub::address::entry(), Relaxed);
        Ok(seat)
    }
}

fn file_offset(number: usize) -> usize {
    DOORBELLS_SIZE + number * SLOT_SIZE
}

fn allocate() -> SysResult<usize> {
    let (free, ever_used) = &mut *FREE.lock();
    match free.pop() {
        Some(Reverse(number)) => Ok(number),
        None if *ever_used == MAX_SLOTS => Err(EAGAIN),
        None => Ok(std::mem::replace(ever_used, *ever_used + 1)),
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        for &number in &self.places.get_mut().numbers {
            if number >= WARM_SLOTS {
                self.memory.discard(file_offset(number), SLOT_SIZE);
            }
            FREE.lock().0.push(Reverse(number));
        }
    }
}

impl Seat {
    /// In the guest.
    pub fn address(&self) -> u64 {
        SLOTS + (self.position * SLOT_SIZE) as u64
    }

    pub fn file_offset(&self) -> usize {
        file_offset(self.number)
    }

    /// Has this slot's rings wake `process`.
    pub fn assign(&self, process: &Arc<HostProcess>) {
        let mut holders = HOLDERS.write();
        if holders.len() <= self.number {
            holders.resize(self.number + 1, Weak::new());
        }
        holders[self.number] = Arc::downgrade(process);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.bench.places.lock().vacant.push(self.position);
    }
}
