//! Guests' resident memory. The host does the paging, so the Sentry asks the supervisor for these figures.

use crate::config::{MemoryQuery, Resident, SmapsEntry};
use crate::fs::tmpfs::MemoryFile;
use crate::kernel::prelude::*;
use crate::vfs::Io;
use abi::memory::PAGE_SIZE;
use gofer_protocol::wire;
use hashbrown::HashMap;
use platform::runtime::Instant;
use std::os::fd::OwnedFd;
use std::time::Duration;

#[derive(Default)]
pub struct MemoryStats {
    link: Mutex<Option<OwnedFd>>,
    /// The cached `Kernel::memory_use`, and when it expires.
    recent_use: Mutex<Option<([u64; 4], Instant)>>,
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
}

impl Task {
    /// For each page, 1 if it is in memory. The caller must have bounded `range`. `ENOMEM` if it has a hole.
    pub fn residence(&self, range: std::ops::Range<u64>) -> SysResult<Vec<u8>> {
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

    pub fn present_pages(&self, range: std::ops::Range<u64>) -> Option<Vec<u8>> {
        let (stub, count) =
            (self.thread().ok()?.host_pid(), (range.end - range.start) / abi::memory::PAGE_SIZE);
        let pages: Vec<u8> =
            self.kernel.memory_stats.ask(MemoryQuery::Pages { stub, start: range.start, count });
        (pages.len() as u64 == count).then_some(pages)
    }

    pub fn smaps(&self) -> Vec<SmapsEntry> {
        self.thread()
            .map(|thread| self.kernel.memory_stats.ask(MemoryQuery::Vmas(thread.host_pid())))
            .unwrap_or_default()
    }

    pub fn resident(&self) -> Resident {
        let stub = self.with_space(|thread, _| thread.host_pid());
        stub.and_then(|stub| self.kernel.memory_stats.measure(&[stub]).pop()).unwrap_or_default()
    }
}

impl Kernel {
    /// Gives the kernel a socket on which to send each `MemoryQuery`.
    pub fn attach_memory_stats(&self, link: OwnedFd) {
        *self.memory_stats.link.lock() = Some(link);
    }

    pub(crate) fn measure_threads(&self, tasks: &[Arc<Task>]) -> Vec<Resident> {
        self.memory_stats.measure(
            &tasks.iter().filter_map(|task| Some(task.thread().ok()?.host_pid())).collect::<Vec<_>>(),
        )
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
        let stub_of = |task: &Arc<Task>| task.with_space(|thread, memory| (memory.id, thread.host_pid()));
        let spaces: HashMap<_, _> = self.tasks.lock().tasks().filter_map(stub_of).collect();
        let residents = self.memory_stats.measure(&spaces.into_values().collect::<Vec<_>>());
        residents.iter().map(|resident| resident.total.saturating_sub(resident.shared)).sum()
    }
}
