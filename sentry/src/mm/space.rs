//! `MemoryManager`, one address space (Linux's `mm_struct`): creating, forking and querying it.

use super::Mdwe;
use super::map::Map;
use super::patching::{Patchable, Patches, text_version};
use super::premap::Premapping;
use super::vma::{VmFlags, Vma};
use crate::auth::Credentials;
use crate::base::ObjectId;
use crate::mm::MmCaller;
use crate::prelude::*;
use crate::vfs::{File, InodeId};
use abi::memory::Protection;
use platform::{InjectedCall, Mapping, Thread};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

pub struct MemoryManager {
    pub id: ObjectId,
    /// How many `MmUser`s there are.
    users: AtomicU32,
    /// Held from the check of a change until it is recorded.
    pub(super) changing: async_lock::Mutex<()>,
    pub(super) state: RwLock<State>,
    /// Whether its owner may inspect it, as `PR_SET_DUMPABLE` says.
    pub dumpable: AtomicBool,
    /// The commands of membarrier(2) that it has registered for.
    pub barriers: AtomicU32,
    pub executable: Arc<File>,
    /// Unlike the host's figure, it counts a snapshot's pages and outlasts a restore.
    pub hiwater_rss: AtomicU64,
}

/// A task's counted reference to its address space, as in Linux's `mm_users`. An observer, such as a reader of /proc,
/// has a plain `Arc` and is not counted.
pub struct MmUser(Arc<MemoryManager>);

impl From<Arc<MemoryManager>> for MmUser {
    fn from(memory: Arc<MemoryManager>) -> Self {
        memory.users.fetch_add(1, SeqCst);
        Self(memory)
    }
}

impl std::ops::Deref for MmUser {
    type Target = Arc<MemoryManager>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for MmUser {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, SeqCst);
    }
}

/// This many VMAs, and the files that they hold open, count as part of their process.
pub(super) const FREE_VMAS: usize = 256;
pub(super) type VmaQuota = crate::base::Quota<FREE_VMAS, 256>;

pub(super) struct State {
    pub map: Map,
    pub quota: Mutex<VmaQuota>,
    pub layout: MmLayout,
    /// `mlockall(MCL_FUTURE)`
    pub locks_new_vmas: bool,
    pub mdwe: Mdwe,
    pub patches: Patches,
    pub undo: Option<super::deferred::Undo>,
    pub premapping: Option<Box<Premapping>>,
}

pub const MAX_AUXILIARY_ENTRIES: usize = 64;

/// Where exec put things.
#[derive(Clone, Default)]
pub struct MmLayout {
    pub code: Range<u64>,
    pub data: Range<u64>,
    /// `heap.end` is the program break.
    pub heap: Range<u64>,
    /// New mappings go below this.
    pub mapping_top: u64,
    /// The first stack pointer.
    pub stack: u64,
    pub arguments: Range<u64>,
    pub environment: Range<u64>,
    pub auxiliary_vector: Arc<[[u64; 2]]>,
}

/// An address space that exec is laying out, with the injected calls that will build it.
#[derive(Default)]
pub struct MmBuilder {
    pub(super) map: Map,
    calls: Vec<InjectedCall>,
    patches: Patches,
    premapping: Option<Box<Premapping>>,
    pub layout: MmLayout,
}

impl MmBuilder {
    /// `range` must be whole pages within the guest's addresses.
    pub fn add(&mut self, task: &dyn MmCaller, range: Range<u64>, vma: Vma, mapping: Mapping) {
        let patchable = text_version(task, &vma)
            .and_then(|version| self.patches.consider(task, &self.map, &range, &vma, version, true));
        self.calls.extend(Patchable::calls(patchable.as_ref(), range.clone(), &vma, mapping));
        self.map.insert(range, vma);
        patchable.into_iter().for_each(|patchable| self.patches.add(&mut self.map, patchable));
    }

    pub(super) fn add_unpatched(&mut self, range: Range<u64>, vma: Vma, mapping: Mapping) {
        self.calls.extend(Patchable::calls(None, range.clone(), &vma, mapping));
        self.map.insert(range, vma);
    }

    pub fn is_free(&self, range: Range<u64>) -> bool {
        self.map.is_free(range)
    }

    /// Where `mmap` would put `size` bytes.
    pub fn get_unmapped_area(&self, size: u64, alignment: u64) -> SysResult<u64> {
        self.map.highest_gap(size, alignment, super::LOWEST_ADDRESS..self.layout.mapping_top).or_errno(ENOMEM)
    }

    /// Also maps what this program's loader mapped last time. Call it when all else has been added.
    pub fn premap(&mut self, task: &dyn MmCaller, who: &Credentials, program: InodeId, loader: InodeId) {
        let is_free = |range| self.map.is_free(range);
        let premapping = Premapping::new(task, who, [program, loader], self.layout.mapping_top, is_free);
        self.premapping = Some(Box::new(premapping));
    }

    /// Returns the address space with its first thread. `ESRCH` if the host has killed that.
    pub async fn build(
        mut self,
        task: &dyn MmCaller,
        executable: Arc<File>,
    ) -> SysResult<(Arc<MemoryManager>, Thread)> {
        let thread = loop {
            let space = task.platform().new_address_space().await;
            let space =
                space.map_err(|error| if matches!(error, EAGAIN | ESRCH) { error } else { ENOMEM })?;
            let ahead = self.premapping.as_ref().map_or(&[][..], |premapping| premapping.ahead());
            match space.load(&[&self.calls, ahead].concat()).await {
                // The program may not need what the host has refused.
                Err(error) if error != ESRCH && !ahead.is_empty() => {
                    self.premapping.take().iter().for_each(|it| it.forget(task))
                }
                thread => break thread?,
            }
        };
        Ok((self.finish(task, executable).0, thread))
    }

    /// The address space, and the calls that a thread of it must make first.
    pub(super) fn finish(
        self,
        task: &dyn MmCaller,
        executable: Arc<File>,
    ) -> (Arc<MemoryManager>, Vec<InjectedCall>) {
        let Self { map, calls, patches, premapping, layout } = self;
        let state = State {
            map,
            quota: Mutex::default(),
            layout,
            mdwe: Mdwe::empty(),
            locks_new_vmas: false,
            patches,
            undo: None,
            premapping,
        };
        (MemoryManager::new(task, state, executable, true), calls)
    }
}

impl MemoryManager {
    fn new(task: &dyn MmCaller, state: State, executable: Arc<File>, dumpable: bool) -> Arc<Self> {
        Arc::new(Self {
            id: task.vfs().ids.next(),
            users: 0.into(),
            changing: Default::default(),
            state: state.into(),
            dumpable: dumpable.into(),
            barriers: 0.into(),
            hiwater_rss: 0.into(),
            executable,
        })
    }

    /// A copy, and a thread in it. The thread must call `finish_fork` before it runs guest code.
    pub async fn fork(&self, task: &dyn MmCaller, thread: &Thread) -> SysResult<(Arc<Self>, Thread)> {
        let _changing = self.changing.lock().await;
        let mut quota = VmaQuota::default();
        if !quota.cover(task.budget(), self.state.read().map.count()) {
            return err(ENOMEM);
        }
        let child = thread.fork().await?;
        let state = {
            let State { map, layout, patches, mdwe, .. } = &*self.state.read();
            let (mut map, layout, patches) = (map.clone(), layout.clone(), patches.clone());
            map.peak = map.size();
            State {
                map,
                quota: quota.into(),
                layout,
                mdwe: mdwe.inherited(),
                locks_new_vmas: false,
                patches,
                undo: None,
                premapping: None,
            }
        };
        let copy = Self::new(task, state, self.executable.clone(), self.dumpable.load(Relaxed));
        copy.barriers.store(self.barriers.load(Relaxed), Relaxed);
        Ok((copy, child))
    }

    /// Drops what a child does not inherit.
    pub async fn finish_fork(&self, task: &dyn MmCaller, thread: &Thread) -> SysResult<()> {
        let special = VmFlags::DONT_FORK | VmFlags::WIPE_ON_FORK | VmFlags::LOCKED;
        let (mut calls, mut wiped) = (Vec::new(), Vec::new());
        {
            let map = &mut self.state.write().map;
            let vmas = map.all().filter(|(_, vma)| vma.vm_flags.intersects(special));
            for (range, vm_flags) in vmas.map(|(range, vma)| (range, vma.vm_flags)).collect::<Vec<_>>() {
                map.change(range.clone(), |vma| vma.vm_flags -= VmFlags::LOCKED);
                if vm_flags.contains(VmFlags::DONT_FORK) {
                    map.remove(range.clone());
                    calls.push(InjectedCall::unmap(range));
                } else if vm_flags.contains(VmFlags::WIPE_ON_FORK) {
                    wiped.push(range);
                }
            }
        }
        for range in wiped {
            self.discard(task, thread, range, platform::Advice::Discard).await?;
        }
        thread.execute(&calls).await
    }

    /// Whether more than one task runs in it.
    pub fn is_shared(&self) -> bool {
        self.users.load(SeqCst) > 1
    }

    pub fn layout(&self) -> MmLayout {
        self.state.read().layout.clone()
    }

    /// How far below its largest size it is, in bytes.
    pub fn shrinkage(&self) -> u64 {
        let map = &self.state.read().map;
        map.peak - map.size()
    }

    /// `change` must keep each range in order and within the guest's addresses.
    pub async fn change_layout(&self, change: impl FnOnce(&mut MmLayout) -> SysResult<()>) -> SysResult<()> {
        let _changing = self.changing.lock().await;
        let mut layout = self.layout();
        change(&mut layout).map(|()| self.state.write().layout = layout)
    }

    /// Every VMA that the guest knows of, lowest first.
    pub fn vmas(&self) -> Vec<(Range<u64>, Vma)> {
        let map = &self.state.read().map;
        let known = map.all().filter(|(_, vma)| !vma.vm_flags.contains(VmFlags::TRAMPOLINES));
        let mut vmas = Vec::from_iter(known.map(|(range, vma)| (range, vma.clone())));
        vmas.dedup_by(|(next, upper), (last, lower)| {
            let is_part = last.end == next.start && lower.continues(upper);
            last.end = if is_part { next.end } else { last.end };
            is_part
        });
        vmas
    }

    pub fn with_vma<T>(&self, address: u64, look: impl FnOnce(&Vma) -> T) -> Option<T> {
        self.state.read().map.find(address).map(|(_, vma)| look(vma))
    }

    pub fn is_mapped(&self, range: Range<u64>) -> bool {
        self.state.read().map.mapped_until(range.clone()) == range.end
    }

    /// False also while the map is being changed. It must not wait: user copies are made under any lock, and a change
    /// of the map can close a file, which takes others.
    pub fn is_privately_writable(&self, address: u64, length: usize) -> bool {
        let Some(state) = self.state.try_read() else { return false };
        state.map.find(address).is_some_and(|(range, vma)| {
            length as u64 <= range.end - address
                && vma.protection.contains(Protection::WRITE)
                && !vma.is_shared()
        })
    }
}
