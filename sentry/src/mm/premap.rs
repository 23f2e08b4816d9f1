//! Maps a program's libraries at exec, as its dynamic loader mapped them last time.
//!
//! A stub that has not run guest code needs no approval for its calls. When the loader then asks for the very call that
//! was made, only the map changes. At its first other step, what it has not asked for is taken back. So only the loader
//! runs while the host has more than the map says, and it touches nothing that it has not mapped.

use super::MemoryManager;
use crate::auth::Credentials;
use crate::mm::MmCaller;
use crate::prelude::*;
use crate::vfs::{Access, File, InodeId, Lookup, Walk};
use abi::memory::Protection;
use hashbrown::HashMap;
use platform::{InjectedCall, Mapping};
use std::ops::Range;
use std::os::fd::OwnedFd;

const MAX_PROGRAMS: usize = 256;
const MAX_CALLS: usize = 256;

/// What the loaders of recent programs have mapped.
#[derive(Default)]
pub struct Premaps(Mutex<HashMap<Key, Arc<[RecordedCall]>>>);

/// A program and its loader.
type Key = [InodeId; 2];

/// The guest's file that a call maps, or maps a patched copy of.
struct Source {
    path: Vec<u8>,
    id: InodeId,
}

/// It keeps no file open.
struct RecordedCall {
    /// How far below `MmLayout::mapping_top` it starts.
    depth: u64,
    size: u64,
    without_file: Mapping,
    file: Option<(Weak<OwnedFd>, u64)>,
    /// Only for the first of the calls that map one file.
    source: Option<Source>,
}

/// The state of an address space whose loader is still mapping libraries.
pub struct Premapping {
    key: Key,
    mapping_top: u64,
    /// Those that the loader has asked for, and then those that were made ahead of it.
    calls: Vec<InjectedCall>,
    /// The guest's file for each call that the loader has asked for.
    asked: Vec<Option<Arc<File>>>,
    /// The loader has done only what the recording says.
    is_as_recorded: bool,
}

impl Source {
    fn of(task: &dyn MmCaller, file: &File) -> Self {
        Self { path: file.location.path(task), id: file.location.inode().id() }
    }

    fn is_readable(&self, task: &dyn MmCaller, who: &Arc<Credentials>) -> bool {
        let walk = Walk::to_as(task, who.clone(), Fd::CWD, &self.path, Lookup::empty());
        walk.is_ok_and(|walk| walk.inode().id() == self.id && walk.check_access(Access::READ).is_ok())
    }
}

impl RecordedCall {
    /// `None` for a call that cannot be made ahead of need.
    fn new(call: &InjectedCall, mapping_top: u64) -> Option<Self> {
        let (range, mut mapping) = call.mapping().filter(|(range, _)| range.end <= mapping_top)?;
        let file = mapping.file.take().map(|(file, offset)| (Arc::downgrade(&file), offset));
        let (depth, size) = (mapping_top - range.start, range.end - range.start);
        let is_harmless = !mapping.shared && !mapping.populate && (file.is_none() || mapping.may_keep_file);
        is_harmless.then_some(Self { depth, size, without_file: mapping, file, source: None })
    }

    /// `None` if its file has been closed since.
    fn replay(&self, mapping_top: u64) -> Option<(Range<u64>, InjectedCall)> {
        let file = match &self.file {
            Some((file, offset)) => Some((file.upgrade()?, *offset)),
            None => None,
        };
        let start = mapping_top.checked_sub(self.depth).filter(|start| *start >= super::LOWEST_ADDRESS)?;
        let range = start..start + self.size;
        Some((range.clone(), InjectedCall::map(range, Mapping { file, ..self.without_file })))
    }
}

impl Premapping {
    /// Nothing is made ahead of a file that `who` may not read, or where `is_free` says no.
    pub(super) fn new(
        task: &dyn MmCaller,
        who: &Credentials,
        key: Key,
        mapping_top: u64,
        is_free: impl Fn(Range<u64>) -> bool,
    ) -> Self {
        let (recording, who) = (task.premaps().0.lock().get(&key).cloned(), Arc::new(who.clone()));
        let replay = |recorded: &RecordedCall| {
            let (range, call) = recorded.replay(mapping_top)?;
            let is_readable = recorded.source.as_ref().is_none_or(|source| source.is_readable(task, &who));
            (is_readable && is_free(range)).then_some(call)
        };
        let calls = recording.as_deref().unwrap_or_default().iter().map_while(replay).collect();
        Self { key, mapping_top, calls, asked: Vec::new(), is_as_recorded: true }
    }

    pub(super) fn ahead(&self) -> &[InjectedCall] {
        &self.calls[self.asked.len()..]
    }

    /// For a recording that the host has refused to replay.
    pub(super) fn forget(&self, task: &dyn MmCaller) {
        task.premaps().0.lock().remove(&self.key);
    }

    /// Forgets the calls that were made ahead, and returns those that undo them.
    pub(super) fn take_back(&mut self) -> Vec<InjectedCall> {
        let ahead = self.calls.split_off(self.asked.len());
        self.is_as_recorded &= ahead.is_empty();
        let mut undoing = Vec::new();
        for (range, _) in ahead.iter().filter_map(InjectedCall::mapping) {
            undoing.push(InjectedCall::unmap(range.clone()));
            // What lay there has never been writable, so mapping it again loses nothing.
            for (whole, mapping) in self.calls.iter().filter_map(InjectedCall::mapping) {
                let part = whole.start.max(range.start)..whole.end.min(range.end);
                if !part.is_empty() {
                    let file =
                        mapping.file.clone().map(|(file, offset)| (file, offset + part.start - whole.start));
                    undoing.push(InjectedCall::map(part, Mapping { file, ..mapping }));
                }
            }
        }
        undoing
    }

    /// Adds calls that are about to be made. False if they end the recording.
    fn record(&mut self, calls: &[InjectedCall]) -> bool {
        let is_recordable = self.calls.len() + calls.len() <= MAX_CALLS
            && calls.iter().all(|call| RecordedCall::new(call, self.mapping_top).is_some());
        if is_recordable {
            self.calls.extend_from_slice(calls);
            self.is_as_recorded = false;
        }
        is_recordable
    }

    fn save(self, task: &dyn MmCaller) {
        let mut last = None;
        let record = |(call, file): (_, &Option<Arc<File>>)| {
            let is_new = |file: &&Arc<File>| last.replace(Arc::as_ptr(file)) != Some(Arc::as_ptr(file));
            let source = file.as_ref().filter(is_new).map(|file| Source::of(task, file));
            Some(RecordedCall { source, ..RecordedCall::new(call, self.mapping_top)? })
        };
        let calls = self.calls.iter().zip(&self.asked).map_while(record).collect();
        let mut recordings = task.premaps().0.lock();
        if recordings.len() >= MAX_PROGRAMS && !recordings.contains_key(&self.key) {
            recordings.clear();
        }
        recordings.insert(self.key, calls);
    }
}

impl MemoryManager {
    /// For mmap(2), with `changing` held: whether `calls`, which map `range`, were made at exec.
    pub(super) async fn claim_premapped(
        &self,
        task: &dyn MmCaller,
        range: &Range<u64>,
        file: Option<&Arc<File>>,
        calls: &[InjectedCall],
    ) -> bool {
        let (undoing, goes_on) = {
            let state = &mut *self.state.write();
            let Some(premapping) = &mut state.premapping else { return false };
            let replaces_data =
                (state.map.within(range.clone())).any(|(_, vma)| vma.protection.contains(Protection::WRITE));
            let is_made = !replaces_data && premapping.ahead().starts_with(calls);
            let undoing = if is_made { Vec::new() } else { premapping.take_back() };
            let goes_on = is_made || !replaces_data && premapping.record(calls);
            if goes_on {
                premapping.asked.extend(calls.iter().map(|_| file.cloned()));
            }
            if is_made {
                return true;
            }
            (undoing, goes_on)
        };
        undo(task, &undoing).await;
        if !goes_on {
            self.end_premapping(task).await;
        }
        false
    }

    /// Call it before anything but the loader's mapping of libraries happens to this address space.
    pub async fn end_premapping(&self, task: &dyn MmCaller) {
        if self.state.read().premapping.is_none() {
            return;
        }
        let Some(mut premapping) = self.state.write().premapping.take() else { return };
        undo(task, &premapping.take_back()).await;
        if !premapping.is_as_recorded {
            premapping.save(task);
        }
    }

    /// Whether the loader is mapping libraries, and the address is in its code.
    pub fn is_premapping_at(&self, address: u64) -> bool {
        let state = self.state.read();
        state.premapping.is_some() && state.is_in_loader(address)
    }
}

async fn undo(task: &dyn MmCaller, calls: &[InjectedCall]) {
    // No guest code may run in an address space that differs from its map.
    if !calls.is_empty() && task.execute(calls).await.is_err() {
        task.thread().iter().for_each(|thread| thread.kill());
    }
}
