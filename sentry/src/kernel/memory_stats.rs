//! Guests' resident memory. The host does the paging, so the Sentry asks the supervisor for these figures.
//!
//! To the host, memory that a snapshot backs is a file's, and absent until it is touched. To the guest it stays resident
//! and anonymous.

use crate::config::{MemoryQuery, Resident, SMAPS_FIELDS, SmapsEntry};
use crate::fs::tmpfs::MemoryFile;
use crate::kernel::prelude::*;
use crate::mm::MemoryManager;
use crate::vfs::Io;
use abi::memory::PAGE_SIZE;
use gofer_protocol::wire;
use hashbrown::HashMap;
use platform::runtime::Instant;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

#[derive(Default)]
pub struct MemoryStats {
    link: Mutex<Option<OwnedFd>>,
    /// The cached `Kernel::memory_use`, and when it expires.
    recent_use: Mutex<Option<([u64; 4], Instant)>>,
    /// The last `SavedUse`, and the figures that it was measured for. It costs the host a walk of the page tables.
    recent_saved: Mutex<Option<([u64; 4], SavedUse)>>,
}

/// Of the memory that a snapshot backs, the bytes that the host counts as absent, and as a file's.
#[derive(Clone, Copy, Default)]
struct SavedUse {
    absent: u64,
    file: u64,
}

fn is_saved(saved: &[Range<u64>], address: u64) -> bool {
    saved.get(saved.partition_point(|it| it.end <= address)).is_some_and(|it| it.contains(&address))
}

impl MemoryStats {
    /// Sends a query to the supervisor. Returns `T::default()` if there is no answer.
    fn ask<T: serde::de::DeserializeOwned + Default>(&self, query: MemoryQuery) -> T {
        let link = self.link.lock();
        let ask = |link| wire::send(link, &query, &[]).and_then(|()| wire::receive(link)).ok();
        link.as_ref().and_then(ask).map(|(answer, _)| answer).unwrap_or_default()
    }

    /// Takes the host ids of stubs. One that has died uses nothing.
    fn measure(&self, stubs: &[i32]) -> Vec<Resident> {
        self.ask(MemoryQuery::Totals(stubs.into()))
    }

    fn saved_use(&self, stub: i32, host: Resident, saved: &[Range<u64>]) -> SavedUse {
        let key = [stub as u64, host.total, host.shared, saved.iter().map(|it| it.end - it.start).sum()];
        let recent = self.recent_saved.lock().filter(|(known, _)| *known == key);
        let recent = recent.unwrap_or_else(|| {
            let (entries, mut sum) =
                (self.ask::<Vec<SmapsEntry>>(MemoryQuery::Vmas(stub)), SavedUse::default());
            for (range, [rss, .., anonymous, _, _]) in
                entries.into_iter().filter(|it| is_saved(saved, it.0.start))
            {
                sum.absent += (range.end - range.start).saturating_sub(rss << 10);
                sum.file += rss.saturating_sub(anonymous) << 10;
            }
            (key, sum)
        });
        self.recent_saved.lock().insert(recent).1
    }
}

impl Task {
    /// For each page, 1 if it is in memory. The caller must have bounded `range`. `ENOMEM` if it has a hole.
    pub fn residence(&self, range: Range<u64>) -> SysResult<Vec<u8>> {
        let memory =
            Some(self.memory()?).filter(|memory| memory.is_mapped(range.clone())).or_errno(ENOMEM)?;
        let mut pages = self.present_pages(range.clone()).or_errno(EAGAIN)?;
        let files: Vec<_> = memory
            .vmas_within(range.clone())
            .into_iter()
            .filter_map(|(part, vma)| Some((part, vma.file?)))
            .collect();
        // The pages of an in-memory file are resident whether or not this process has touched them.
        for (part, mapped) in files {
            let Io::Content(content) = mapped.file.ops().io() else { continue };
            if mapped.file.downcast::<MemoryFile>().is_none() {
                continue;
            }
            let mut data = 0..0;
            for address in part.step_by(PAGE_SIZE as usize) {
                let offset = mapped.offset_of(address);
                if offset >= data.end {
                    let Ok(start) = content.next_extent(offset, false) else { break };
                    data = start..content.next_extent(start, true)?;
                }
                pages[((address - range.start) / PAGE_SIZE) as usize] |= u8::from(data.contains(&offset));
            }
        }
        Ok(pages)
    }

    pub fn present_pages(&self, range: Range<u64>) -> Option<Vec<u8>> {
        let (stub, count) =
            (self.thread().ok()?.host_pid(), (range.end - range.start) / abi::memory::PAGE_SIZE);
        let mut pages: Vec<u8> =
            self.kernel.memory_stats.ask(MemoryQuery::Pages { stub, start: range.start, count });
        let index = |address: u64| ((address - range.start) / PAGE_SIZE) as usize;
        for part in self.memory().ok()?.saved_within(range.clone()) {
            pages.get_mut(index(part.start)..index(part.end))?.fill(1);
        }
        (pages.len() as u64 == count).then_some(pages)
    }

    pub fn smaps(&self) -> Vec<SmapsEntry> {
        let (Ok(thread), Ok(memory)) = (self.thread(), self.memory()) else { return Vec::new() };
        let mut entries: Vec<SmapsEntry> = self.kernel.memory_stats.ask(MemoryQuery::Vmas(thread.host_pid()));
        let saved = self.kernel.saved_memory(&memory);
        for (range, figures) in entries.iter_mut().filter(|it| is_saved(&saved, it.0.start)) {
            let is_whole =
                |name| matches!(name, "Rss:" | "Pss:" | "Private_Dirty:" | "Referenced:" | "Anonymous:");
            *figures =
                SMAPS_FIELDS.map(|name| if is_whole(name) { (range.end - range.start) >> 10 } else { 0 });
        }
        entries
    }

    /// The bytes of its private memory, where a page that forks share is divided among them.
    pub(super) fn proportional_private_memory(&self) -> u64 {
        let share = |(_, [rss, pss, .., anonymous, _, _]): SmapsEntry| {
            anonymous.saturating_mul(pss).checked_div(rss).unwrap_or(0) << 10
        };
        self.smaps().into_iter().filter(|(range, _)| range.start < platform::GUEST_TOP).map(share).sum()
    }

    pub fn resident(&self) -> Resident {
        self.kernel.measure_threads([self]).pop().unwrap_or_default()
    }
}

impl Kernel {
    /// Gives the kernel a socket on which to send each `MemoryQuery`.
    pub fn attach_memory_stats(&self, link: OwnedFd) {
        *self.memory_stats.link.lock() = Some(link);
    }

    fn saved_memory(&self, memory: &MemoryManager) -> Vec<Range<u64>> {
        let has_saved = !self.pages_files.lock().is_empty();
        if has_saved { memory.saved_within(0..platform::GUEST_TOP) } else { Vec::new() }
    }

    /// The tasks must have one address space.
    pub(crate) fn measure_threads<'a>(&self, tasks: impl IntoIterator<Item = &'a Task>) -> Vec<Resident> {
        let space = |task: &Task| task.thread().ok().map(|it| it.host_pid()).zip(task.memory().ok());
        let (stubs, spaces): (Vec<_>, Vec<_>) = tasks.into_iter().filter_map(space).unzip();
        let threads = self.memory_stats.measure(&stubs);
        let Some((&host, memory)) = threads.first().zip(spaces.first()) else { return threads };
        let saved = Some(self.saved_memory(memory)).filter(|saved| !saved.is_empty());
        let SavedUse { absent, file } =
            saved.map(|saved| self.memory_stats.saved_use(stubs[0], host, &saved)).unwrap_or_default();
        let (total, shared) = (host.total + absent, host.shared.saturating_sub(file));
        let peak = host.peak.max(total);
        let peak = memory.hiwater_rss.fetch_max(peak, Relaxed).max(peak);
        threads.into_iter().map(|thread| Resident { total, shared, peak, ..thread }).collect()
    }

    /// The sandbox's memory in bytes: all of it, guests' private pages, what the Sentry holds, and the rest.
    pub(crate) fn memory_use(&self) -> [u64; 4] {
        let total = self.memory_bytes();
        let held = self.budget.used().min(total);
        let anonymous = self.anonymous_memory().min(total - held);
        [total, anonymous, held, total - anonymous - held]
    }

    /// Like `memory_use`, but up to a second old. For sysinfo(2), which the C library calls in any process that sorts.
    pub(crate) fn recent_memory_use(&self) -> [u64; 4] {
        let recent = self.memory_stats.recent_use.lock().filter(|(_, expiry)| Instant::now() < *expiry);
        let recent = recent.unwrap_or_else(|| (self.memory_use(), Instant::after(Duration::from_secs(1))));
        self.memory_stats.recent_use.lock().insert(recent).0
    }

    /// The bytes of all guests' private memory. Pages that a fork still shares count in both processes.
    fn anonymous_memory(&self) -> u64 {
        let tasks = Vec::from_iter(self.tasks.lock().tasks().cloned());
        self.private_memory(&tasks)
    }

    /// Like `anonymous_memory`, for the address spaces of some tasks.
    pub(super) fn private_memory(&self, tasks: &[Arc<Task>]) -> u64 {
        let stub_of = |task: &Arc<Task>| task.with_space(|thread, memory| (memory.id, thread.host_pid()));
        let spaces: HashMap<_, _> = tasks.iter().filter_map(stub_of).collect();
        let residents = self.memory_stats.measure(&spaces.into_values().collect::<Vec<_>>());
        residents.iter().map(|resident| resident.total.saturating_sub(resident.shared)).sum()
    }
}
