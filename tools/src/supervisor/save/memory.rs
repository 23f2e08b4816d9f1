//! Copies the pages that stubs have of their own to the new file of pages.

use super::output::{BUFFER_SIZE, Output};
use super::pagemap::{self, Page};
use crate::supervisor::memory_stats;
use abi::memory::{PAGE_SIZE, is_page_aligned};
use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};
use sentry::snapshot::{MemoryRange, MemoryRun};
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

const PAGE: usize = PAGE_SIZE as usize;
/// How much of an address space one read of the pagemap covers.
const PAGEMAP_SPAN: u64 = 64 << 20;
const MAX_RUNS_PER_REPLY: usize = 1 << 14;
/// Fewer pages of zeros than this are written, so that they do not cut a run in two.
const FEWEST_SKIPPED: usize = 16;

pub struct MemoryCopier {
    sentry: Pid,
    host_ids: HashMap<i32, i32>,
    /// Where the pages that forks may share have gone, by their addresses and CRCs.
    shared: HashMap<(u64, u32), u64>,
    buffer: Vec<u8>,
}

struct Stub {
    pid: Pid,
    pidfd: OwnedFd,
    mem: File,
}

impl Stub {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
        let count = platform::host::read_memory(self.pid.as_raw_pid(), address, buffer);
        // Only the slower /proc/PID/mem reads pages that have no protection.
        self.mem
            .read_exact_at(&mut buffer[count..], address + count as u64)
            .context("cannot read a guest's memory")?;
        // If the stub has ended, its pid may be another process's by now.
        let ended =
            rustix::event::poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&Timespec::default()))?;
        ensure!(ended == 0, "a process was killed during the save");
        Ok(())
    }
}

/// Joins pages into runs, within one range of the request.
struct Runs<F> {
    runs: Vec<MemoryRun>,
    range_start: u64,
    send: F,
}

impl<F: FnMut(Vec<MemoryRun>) -> Result<()>> Runs<F> {
    fn add(&mut self, addresses: Range<u64>, offset: Option<u64>) -> Result<()> {
        let continues = |last: &&mut MemoryRun| {
            let next = last.offset.map(|offset| offset + (last.addresses.end - last.addresses.start));
            (last.addresses.end, next) == (addresses.start, offset) && addresses.start != self.range_start
        };
        if let Some(last) = self.runs.last_mut().filter(continues) {
            last.addresses.end = addresses.end;
            return Ok(());
        }
        if self.runs.len() == MAX_RUNS_PER_REPLY {
            (self.send)(std::mem::take(&mut self.runs))?;
        }
        self.runs.push(MemoryRun { addresses, offset });
        Ok(())
    }
}

impl MemoryCopier {
    pub fn new(sentry: Pid) -> Self {
        Self { sentry, host_ids: HashMap::new(), shared: HashMap::new(), buffer: Vec::new() }
    }

    pub fn copy(
        &mut self,
        stub: i32,
        ranges: &[MemoryRange],
        output: &mut Output,
        send: impl FnMut(Vec<MemoryRun>) -> Result<()>,
    ) -> Result<()> {
        let edges = || ranges.iter().flat_map(|range| [range.addresses.start, range.addresses.end]);
        let are_valid =
            edges().is_sorted() && edges().all(|it| is_page_aligned(it) && it <= platform::GUEST_TOP);
        ensure!(are_valid, "the Sentry's ranges of memory are not valid");
        // Not before the first request, since guests start processes until they are frozen.
        if self.host_ids.is_empty() {
            self.host_ids = memory_stats::host_ids(self.sentry);
        }
        let pid = self
            .host_ids
            .get(&stub)
            .copied()
            .and_then(Pid::from_raw)
            .context("a process was killed during the save")?;
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        let open = |name| {
            File::open(format!("/proc/{pid}/{name}")).with_context(|| format!("cannot open a stub's {name}"))
        };
        let (pagemap, smaps, stub) =
            (open("pagemap")?, open("smaps")?, Stub { pid, pidfd, mem: open("mem")? });
        ensure!(memory_stats::is_child(pid, self.sentry), "a process was killed during the save");

        let candidates = pagemap::candidates(&pagemap, smaps)?;
        let mut runs = Runs { runs: Vec::new(), range_start: 0, send };
        for MemoryRange { addresses, skips_zeros } in ranges {
            runs.range_start = addresses.start;
            let first = candidates.partition_point(|it| it.end <= addresses.start);
            for candidate in candidates[first..].iter().take_while(|it| it.start < addresses.end) {
                let end = candidate.end.min(addresses.end);
                for start in (candidate.start.max(addresses.start)..end).step_by(PAGEMAP_SPAN as usize) {
                    let (pages, mut address) =
                        (pagemap::read(&pagemap, start..end.min(start + PAGEMAP_SPAN))?, start);
                    for chunk in pages.chunk_by(|a, b| (*a == Page::Absent) == (*b == Page::Absent)) {
                        for pages in chunk.chunks(BUFFER_SIZE / PAGE) {
                            if pages[0] != Page::Absent {
                                self.copy_pages(&stub, (address, pages), *skips_zeros, output, &mut runs)?;
                            }
                            address += (pages.len() * PAGE) as u64;
                        }
                    }
                }
            }
        }
        (runs.send)(runs.runs)
    }

    fn copy_pages(
        &mut self,
        stub: &Stub,
        (mut address, pages): (u64, &[Page]),
        skips_zeros: bool,
        output: &mut Output,
        runs: &mut Runs<impl FnMut(Vec<MemoryRun>) -> Result<()>>,
    ) -> Result<()> {
        self.buffer.resize(BUFFER_SIZE, 0);
        let buffer = &mut self.buffer[..pages.len() * PAGE];
        stub.read(address, buffer)?;
        let contents = buffer.chunks(PAGE).zip(pages);
        let contents =
            Vec::from_iter(contents.map(|(bytes, page)| (bytes, *page, skips_zeros && bytes == [0; PAGE])));
        for group in contents.chunk_by(|a, b| a.2 == b.2) {
            if group[0].2 && (group.len() >= FEWEST_SKIPPED || group.len() == pages.len()) {
                let end = address + (group.len() * PAGE) as u64;
                runs.add(std::mem::replace(&mut address, end)..end, None)?;
                continue;
            }
            for &(bytes, page, _) in group {
                let key = (page == Page::Shared).then(|| (address, crc32fast::hash(bytes)));
                let offset = match key.and_then(|key| self.shared.get(&key).copied()) {
                    Some(offset) if output.has_page(offset, bytes)? => offset,
                    _ => {
                        let offset = output.end();
                        self.shared.extend(key.map(|key| (key, offset)));
                        output.append(bytes).map(|()| offset)?
                    }
                };
                runs.add(address..address + PAGE_SIZE, Some(offset))?;
                address += PAGE_SIZE;
            }
        }
        Ok(())
    }
}
