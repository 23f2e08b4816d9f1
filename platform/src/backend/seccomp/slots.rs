//! Allocates the slots of the shared memfd to address spaces.
//!
//! A slot passes to another address space only when every process that could map it has been reaped. A guest
//! that lies about a clone can make an untracked process, which has its slots and which we cannot name or reap. Once there
//! may be one, a slot moves to pages of the file that were never used, each time that it is freed.

use crate::backend::process::HostProcess;
use crate::host::SharedMemory;
use crate::layout::*;
use abi::errno::*;
use parking_lot::{Mutex, RwLock};
use rustix::process::{Resource, getrlimit};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, LazyLock, Once, Weak};

/// Enough for a shell to run a program.
const MIN_SLOTS: usize = 4;
/// The slots may take this fraction of an address space that is limited.
const SHARE_OF_ADDRESSES: u64 = 8;
/// The request bitmaps may take this fraction of the file. With fewer of them, cores share workers.
const SHARE_OF_BITMAPS: usize = 16;
/// The memory of free slots is given back to the host, but for the lowest few.
const WARM_SLOTS: usize = 32;

/// The host's limits on files and on addresses apply to the shared file. They are read before the Sentry's seccomp filter is installed.
static MAX_FILE_SIZE: LazyLock<usize> = LazyLock::new(|| {
    let limit = |resource| getrlimit(resource).current.unwrap_or(u64::MAX);
    limit(Resource::Fsize).min(limit(Resource::As) / SHARE_OF_ADDRESSES) as usize
});

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SlotLocation {
    number: usize,
    file_offset: u64,
}

/// How many request bitmaps there are. They come first in the file, a page each.
pub fn bitmap_count() -> usize {
    (*MAX_FILE_SIZE / SHARE_OF_BITMAPS / PAGE).clamp(1, MAX_CORES)
}

fn slot_count() -> usize {
    MAX_SLOTS.min(MAX_FILE_SIZE.saturating_sub(view_offset(0)) / SLOT_SIZE)
}

pub fn file_size() -> Result<usize, String> {
    match slot_count() {
        ..MIN_SLOTS => {
            Err(format!("a sandbox needs a file of {} KiB in memory", view_offset(MIN_SLOTS) >> 10))
        }
        count => Ok(view_offset(count)),
    }
}

/// The file of request bitmaps and slots, and which slots are in use.
pub struct SlotFile {
    pub file: OwnedFd,
    pub memory: &'static SharedMemory,
    /// The free slots, lowest first since those share a cache line with a request bitmap's summary; and how many were
    /// ever used.
    free: Mutex<(BinaryHeap<Reverse<SlotLocation>>, usize)>,
    /// By slot number.
    holders: RwLock<Vec<Weak<HostProcess>>>,
    /// How many slots have moved beyond the file's first size.
    moved: Mutex<usize>,
    may_have_untracked: AtomicBool,
}

impl SlotFile {
    /// `size` is what `file_size` gave.
    pub fn new(size: usize) -> SysResult<Self> {
        let file = crate::host::memfd(c"cloison-slots", size as u64, false)?;
        let memory = SharedMemory::map(&file, size)?.leak();
        let (free, holders, moved, may_have_untracked) = Default::default();
        Ok(Self { file, memory, free, holders, moved, may_have_untracked })
    }

    /// Call it before the slots that the untracked process would have inherited are freed.
    pub fn note_untracked_process(&self) {
        self.may_have_untracked.store(true, SeqCst);
    }

    pub fn wake_holder(&self, number: usize) {
        let holder = self.holders.read().get(number).and_then(Weak::upgrade);
        if let Some(holder) = holder {
            holder.wake();
        }
    }
}

/// The slots that are mapped in one address space.
pub struct SlotSet {
    pub file: &'static SlotFile,
    table: Mutex<SlotTable>,
}

#[derive(Default)]
struct SlotTable {
    /// The slot at each position from `SLOTS` on.
    slots: Vec<SlotLocation>,
    vacant: Vec<usize>,
}

/// One thread's use of a slot.
pub struct SlotHandle {
    pub slot_set: Arc<SlotSet>,
    pub slot: &'static Slot,
    /// The first slot of the set, which stays mapped when its own thread has ended.
    pub first: &'static Slot,
    position: usize,
    location: SlotLocation,
}

impl SlotSet {
    pub fn new(file: &'static SlotFile) -> Arc<Self> {
        Arc::new(Self { file, table: Mutex::default() })
    }

    pub fn has_several(&self) -> bool {
        self.table.lock().slots.len() > 1
    }

    /// The guest's address of each slot but the first.
    pub fn further_addresses(&self) -> impl Iterator<Item = u64> + use<> {
        (1..self.table.lock().slots.len()).map(|position| SLOTS + (position * SLOT_SIZE) as u64)
    }

    pub fn slot_at(&self, position: usize) -> Option<&'static Slot> {
        Some(self.file.memory.view(view_offset(self.table.lock().slots.get(position)?.number)))
    }

    pub fn take_slot(self: &Arc<Self>) -> SysResult<SlotHandle> {
        let mut table = self.table.lock();
        let position = table.vacant.pop().unwrap_or(table.slots.len());
        let is_new = position == table.slots.len();
        if is_new {
            table.slots.push(allocate(self.file)?);
        }
        let location @ SlotLocation { number, .. } = table.slots[position];
        let slot_handle = SlotHandle {
            slot_set: self.clone(),
            slot: self.file.memory.view(view_offset(number)),
            first: self.file.memory.view(view_offset(table.slots[0].number)),
            position,
            location,
        };
        // The last holder's data is not for the next to see. `futex_waiters` is the whole address space's.
        let kept = if is_new { 0..0 } else { offset_of!(Slot, futex_waiters)..offset_of!(Slot, futex) };
        for part in [0..kept.start, kept.end..SLOT_SIZE] {
            self.file.memory.write(view_offset(number) + part.start, &[0; SLOT_SIZE][part]);
        }
        slot_handle.slot.number.store(number as u32, Relaxed);
        slot_handle.slot.address.store(slot_handle.address(), Relaxed);
        slot_handle.slot.entry.store(crate::stub::address::entry(), Relaxed);
        Ok(slot_handle)
    }
}

/// Where we see a slot, and where it first lies in the file.
fn view_offset(number: usize) -> usize {
    bitmap_count() * PAGE + number * SLOT_SIZE
}

fn allocate(file: &SlotFile) -> SysResult<SlotLocation> {
    let (free, ever_used) = &mut *file.free.lock();
    match free.pop() {
        Some(Reverse(location)) => Ok(location),
        None if *ever_used == MAX_SLOTS => Err(EAGAIN),
        None if *ever_used == slot_count() => {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                log::warn!("ulimit -f or -v leaves room for only {ever_used} processes and threads")
            });
            Err(EAGAIN)
        }
        None => {
            let number = std::mem::replace(ever_used, *ever_used + 1);
            Ok(SlotLocation { number, file_offset: view_offset(number) as u64 })
        }
    }
}

impl SlotLocation {
    fn moved(self, slots: &SlotFile) -> SysResult<Self> {
        let (file, mut moved) = (&slots.file, slots.moved.lock());
        let file_offset = view_offset(slot_count() + *moved) as u64;
        rustix::fs::ftruncate(file, file_offset + SLOT_SIZE as u64)?;
        *moved += 1;
        slots.memory.redirect(view_offset(self.number), SLOT_SIZE, file, file_offset)?;
        Ok(Self { file_offset, ..self })
    }
}

impl Drop for SlotSet {
    fn drop(&mut self) {
        let must_move = self.file.may_have_untracked.load(SeqCst);
        for &location in &self.table.get_mut().slots {
            if must_move || location.number >= WARM_SLOTS {
                self.file.memory.discard(view_offset(location.number), SLOT_SIZE);
            }
            // One that cannot move is never used again.
            if let Ok(location) = if must_move { location.moved(self.file) } else { Ok(location) } {
                self.file.free.lock().0.push(Reverse(location));
            }
        }
    }
}

impl SlotHandle {
    /// In the guest.
    pub fn address(&self) -> u64 {
        SLOTS + (self.position * SLOT_SIZE) as u64
    }

    pub fn file_offset(&self) -> u64 {
        self.location.file_offset
    }

    /// Makes requests from this slot wake the task that waits for `process`.
    pub fn assign(&self, process: &Arc<HostProcess>) {
        let mut holders = self.slot_set.file.holders.write();
        if holders.len() <= self.location.number {
            holders.resize(self.location.number + 1, Weak::new());
        }
        holders[self.location.number] = Arc::downgrade(process);
    }
}

impl Drop for SlotHandle {
    fn drop(&mut self) {
        // A thread that was killed as it waited would take a wake.
        if let Some(word) = self.first.futex_waiters.get(self.position / 64) {
            word.fetch_and(!(1 << (self.position % 64)), SeqCst);
        }
        self.slot_set.table.lock().vacant.push(self.position);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn futex_waiters_outlast_the_first_thread_but_not_their_own() {
        let set = SlotSet::new(Box::leak(Box::new(SlotFile::new(file_size().unwrap()).unwrap())));
        let [first, second, _third] = [(); 3].map(|()| set.take_slot().unwrap());
        first.slot.futex_waiters[0].store(0b110, Relaxed);
        drop((second, first));
        let next = set.take_slot().unwrap();
        assert_eq!((next.position, next.slot.futex_waiters[0].load(Relaxed)), (0, 0b100));
    }

    #[test]
    fn an_untracked_process_does_not_see_the_next_holder_of_its_slot() {
        let size = file_size().unwrap();
        let ours = &*Box::leak(Box::new(SlotFile::new(size).unwrap()));
        let untracked = SharedMemory::map(&ours.file, size).unwrap().leak();
        let first = SlotSet::new(ours).take_slot().unwrap();
        let (location, inherited) = (first.location, untracked.view::<Slot>(first.file_offset() as usize));
        ours.note_untracked_process();
        drop(first);

        let next = SlotSet::new(ours).take_slot().unwrap();
        next.slot.result.store(7, Relaxed);
        assert_eq!((next.location.number, inherited.result.load(Relaxed)), (location.number, 0));
        let mut result = [0; 8];
        let offset = next.file_offset() + offset_of!(Slot, result) as u64;
        rustix::io::pread(&ours.file, &mut result, offset).unwrap();
        assert_eq!(u64::from_ne_bytes(result), 7);
    }
}
