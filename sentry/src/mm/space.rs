//! An address space: its making, its copying, and what can be asked of it.

use super::area::{Area, Traits};
use super::map::Map;
use super::patching::{Patchable, Patches};
use crate::prelude::*;
use crate::vfs::File;
use abi::memory::Protection;
use platform::{Mapping, Order, Thread};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

pub struct Memory {
    /// Held from the check of a change until it is recorded.
    pub(super) changing: async_lock::Mutex<()>,
    pub(super) state: RwLock<State>,
    /// Whether its owner may inspect it, as `PR_SET_DUMPABLE` says.
    pub dumpable: AtomicBool,
    /// The commands of membarrier(2) that it has registered for.
    pub barriers: AtomicU32,
    pub executable: Arc<File>,
}

/// This many areas, and the files that they hold open, count as part of their process.
pub(super) const FREE_AREAS: usize = 256;
type AreaQuota = super::Quota<FREE_AREAS, 256>;

pub(super) struct State {
    pub map: Map,
    pub quota: Mutex<AreaQuota>,
    pub landmarks: Landmarks,
    /// `mlockall(MCL_FUTURE)`
    pub locks_new_areas: bool,
    pub patches: Patches,
    pub undo: Option<super::deferred::Undo>,
}

/// Where exec put things.
#[derive(Clone, Default)]
pub struct Landmarks {
    pub code: Range<u64>,
    pub data: Range<u64>,
    /// Its end is the program break.
    pub heap: Range<u64>,
    /// New mappings go below this.
    pub mapping_top: u64,
    /// The first stack pointer.
    pub stack: u64,
    pub arguments: Range<u64>,
    pub environment: Range<u64>,
    pub auxiliary_vector: Arc<[[u64; 2]]>,
}

/// An address space that exec is laying out, with the orders that will make it so.
#[derive(Default)]
pub struct Plan {
    pub(super) map: Map,
    orders: Vec<Order>,
    patches: Patches,
    pub landmarks: Landmarks,
}

impl Plan {
    /// `range` must be whole pages within the guest's addresses.
    pub fn add(&mut self, kernel: &Kernel, range: Range<u64>, area: Area, mapping: Mapping) {
        let patchable = self.patches.consider(kernel, &self.map, &range, &area, true);
        self.orders.extend(Patchable::orders(patchable.as_ref(), range.clone(), mapping));
        self.map.insert(range, area);
        patchable.into_iter().for_each(|patchable| self.patches.add(&mut self.map, patchable));
    }

    pub fn is_free(&self, range: Range<u64>) -> bool {
        self.map.is_free(range)
    }

    /// Where `mmap` would put `size` bytes.
    pub fn find_room(&self, size: u64, alignment: u64) -> SysResult<u64> {
        self.map.highest_gap(size, alignment, super::LOWEST_ADDRESS..self.landmarks.mapping_top).ok_or(ENOMEM)
    }

    /// `thread` is the first of an empty address space.
    pub async fn carry_out(self, thread: &Thread, executable: Arc<File>) -> SysResult<Arc<Memory>> {
        thread.execute(&self.orders).await?;
        Ok(Memory::new(
            State {
                map: self.map,
                quota: Mutex::default(),
                landmarks: self.landmarks,
                locks_new_areas: false,
                patches: self.patches,
                undo: None,
            },
            executable,
            true,
        ))
    }
}

impl Memory {
    fn new(state: State, executable: Arc<File>, dumpable: bool) -> Arc<Self> {
        Arc::new(Self {
            changing: Default::default(),
            state: state.into(),
            dumpable: dumpable.into(),
            barriers: 0.into(),
            executable,
        })
    }

    /// A copy, and a thread in it. The thread must call `finish_fork` before it runs guest code.
    pub async fn fork(&self, kernel: &Kernel, thread: &Thread) -> SysResult<(Arc<Self>, Thread)> {
        let _changing = self.changing.lock().await;
        let mut quota = AreaQuota::default();
        if !quota.cover(&kernel.budget, self.state.read().map.count()) {
            return Err(ENOMEM);
        }
        let child = thread.fork().await?;
        let state = {
            let State { map, landmarks, patches, .. } = &*self.state.read();
            let (map, landmarks, patches) = (map.clone(), landmarks.clone(), patches.clone());
            State { map, quota: quota.into(), landmarks, locks_new_areas: false, patches, undo: None }
        };
        let copy = Self::new(state, self.executable.clone(), self.dumpable.load(Relaxed));
        copy.barriers.store(self.barriers.load(Relaxed), Relaxed);
        Ok((copy, child))
    }

    /// Drops what a child does not inherit.
    pub async fn finish_fork(&self, thread: &Thread) -> SysResult<()> {
        let special = Traits::DONT_FORK | Traits::WIPE_ON_FORK | Traits::LOCKED;
        let mut orders = Vec::new();
        {
            let map = &mut self.state.write().map;
            let areas = map.all().filter(|(_, area)| area.traits.intersects(special));
            for (range, traits) in areas.map(|(range, area)| (range, area.traits)).collect::<Vec<_>>() {
                map.change(range.clone(), |area| area.traits -= Traits::LOCKED);
                if traits.contains(Traits::DONT_FORK) {
                    map.remove(range.clone());
                    orders.push(Order::unmap(range));
                } else if traits.contains(Traits::WIPE_ON_FORK) {
                    orders.push(Order::advise(range, platform::Advice::Discard));
                }
            }
        }
        thread.execute(&orders).await
    }

    pub fn landmarks(&self) -> Landmarks {
        self.state.read().landmarks.clone()
    }

    /// Every area that the guest knows of, lowest first.
    pub fn areas(&self) -> Vec<(Range<u64>, Area)> {
        let map = &self.state.read().map;
        let known = map.all().filter(|(_, area)| !area.traits.contains(Traits::TRAMPOLINES));
        known.map(|(range, area)| (range, area.clone())).collect()
    }

    /// The bytes that are mapped.
    pub fn size(&self) -> u64 {
        self.state.read().map.size()
    }

    pub fn with_area<T>(&self, address: u64, look: impl FnOnce(&Area) -> T) -> Option<T> {
        self.state.read().map.find(address).map(|(_, area)| look(area))
    }

    pub fn is_mapped(&self, range: Range<u64>) -> bool {
        self.state.read().map.mapped_until(range.clone()) == range.end
    }

    pub(super) fn is_privately_writable(&self, address: u64, length: usize) -> bool {
        self.state.read().map.find(address).is_some_and(|(range, area)| {
            length as u64 <= range.end - address
                && area.protection.contains(Protection::WRITE)
                && !area.is_shared()
        })
    }
}
