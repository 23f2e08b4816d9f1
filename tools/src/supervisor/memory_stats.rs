//! Tells the Sentry how much memory its stubs use, which only the host's /proc knows.

use gofer::wire;
use rustix::process::Pid;
use sentry::config::{MAX_PAGES_ASKED, MemoryQuery, Resident, SMAPS_FIELDS, SmapsEntry};
use std::collections::HashMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

/// The most stubs in one query, which is more than a sandbox can have. It bounds the reply, which is much larger than
/// the query.
const MAX_STUBS: usize = 1 << 16;

/// Answers each query until the Sentry exits.
pub fn serve(socket: OwnedFd, sentry: Pid) {
    let mut memory_stats = MemoryStats { sentry, host_ids: HashMap::new() };
    while let Ok((question, _)) = wire::receive(&socket) {
        let sent = match question {
            MemoryQuery::Totals(stubs) if stubs.len() > MAX_STUBS => return,
            MemoryQuery::Totals(stubs) => wire::send(&socket, &memory_stats.measure(&stubs), &[]),
            MemoryQuery::Pages { stub, start, count } => {
                wire::send(&socket, &memory_stats.pages(stub, start, count).unwrap_or_default(), &[])
            }
            MemoryQuery::Vmas(stub) => wire::send(&socket, &memory_stats.vmas(stub).unwrap_or_default(), &[]),
        };
        if sent.is_err() {
            return;
        }
    }
}

/// The host's id of each stub, by its id in the Sentry's namespace.
pub fn host_ids(sentry: Pid) -> HashMap<i32, i32> {
    let mut memory_stats = MemoryStats { sentry, host_ids: HashMap::new() };
    memory_stats.rescan();
    memory_stats.host_ids
}

pub fn is_child(process: Pid, sentry: Pid) -> bool {
    MemoryStats { sentry, host_ids: HashMap::new() }.status(process.as_raw_pid()).is_some()
}

/// The host's ids of the stubs.
pub fn stubs(sentry: Pid) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{sentry}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

struct MemoryStats {
    sentry: Pid,
    host_ids: HashMap<i32, i32>,
}

/// The last number on the line of /proc/PID/status that starts with `name`.
pub fn field(status: &str, name: &str) -> Option<u64> {
    let line = status.lines().find_map(|line| line.strip_prefix(name))?;
    line.split_whitespace().rev().find_map(|word| word.parse().ok())
}

impl MemoryStats {
    fn measure(&mut self, stubs: &[i32]) -> Vec<Resident> {
        if !stubs.iter().all(|stub| self.host_ids.contains_key(stub)) {
            self.rescan();
        }
        let mut measured = HashMap::new();
        let measure =
            |stub: &i32| *measured.entry(*stub).or_insert_with(|| self.resident(*stub).unwrap_or_default());
        stubs.iter().map(measure).collect()
    }

    /// A process's id in the Sentry's namespace, and its status. `None` unless it is the Sentry's child.
    fn status(&self, host_id: i32) -> Option<(i32, String)> {
        let status = String::from_utf8_lossy(&fs::read(format!("/proc/{host_id}/status")).ok()?).into_owned();
        (field(&status, "PPid:")? == self.sentry.as_raw_pid() as u64)
            .then_some((field(&status, "NSpid:")? as i32, status))
    }

    fn resident(&mut self, stub: i32) -> Option<Resident> {
        let host_id = *self.host_ids.get(&stub)?;
        let Some((_, status)) = self.status(host_id).filter(|(id, _)| *id == stub) else {
            self.host_ids.remove(&stub);
            return None;
        };
        let stat = fs::read(format!("/proc/{host_id}/stat")).ok()?;
        let numbers = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
        let number = |index| numbers.split_whitespace().nth(index)?.parse().ok();
        let bytes = |name| field(&status, name).map(|kibibytes| kibibytes << 10);
        Some(Resident {
            total: bytes("VmRSS:")?,
            shared: bytes("RssFile:")? + bytes("RssShmem:")?,
            shmem: bytes("RssShmem:")?,
            page_tables: bytes("VmPTE:")?,
            peak: bytes("VmHWM:")?,
            minor_faults: number(7)?,
            major_faults: number(9)?,
        })
    }

    /// Opens a file in a stub's /proc directory. It checks the process afterwards, since the pid may have been reused.
    fn open(&mut self, stub: i32, name: &str) -> Option<fs::File> {
        let attempt = |memory_stats: &Self| {
            let host_id = *memory_stats.host_ids.get(&stub)?;
            let file = fs::File::open(format!("/proc/{host_id}/{name}")).ok()?;
            (memory_stats.status(host_id)?.0 == stub).then_some(file)
        };
        attempt(self).or_else(|| {
            self.host_ids.remove(&stub);
            self.rescan();
            attempt(self)
        })
    }

    fn pages(&mut self, stub: i32, start: u64, count: u64) -> Option<Vec<u8>> {
        let mut entries = vec![0; count.min(MAX_PAGES_ASKED) as usize * 8];
        self.open(stub, "pagemap")?.read_exact_at(&mut entries, start / abi::memory::PAGE_SIZE * 8).ok()?;
        // Only the top bit of each: for root, the rest is a physical address.
        Some(entries.chunks(8).map(|entry| entry[7] >> 7).collect())
    }

    fn vmas(&mut self, stub: i32) -> Option<Vec<SmapsEntry>> {
        let mut vmas = Vec::<SmapsEntry>::new();
        for line in std::io::BufRead::split(std::io::BufReader::new(self.open(stub, "smaps")?), b'\n') {
            let line = String::from_utf8_lossy(&line.ok()?).into_owned();
            let (first, address) = (line.split(' ').next()?, |text| u64::from_str_radix(text, 16).ok());
            if let Some(index) = SMAPS_FIELDS.iter().position(|name| *name == first) {
                vmas.last_mut()?.1[index] = field(&line, first)?;
            } else if let Some((start, end)) = first.split_once('-') {
                vmas.push((address(start)?..address(end)?, Default::default()));
            }
        }
        Some(vmas)
    }

    /// Adds new stubs to `host_ids`, and removes dead ones.
    fn rescan(&mut self) {
        let known: HashMap<i32, i32> = self.host_ids.drain().map(|(stub, host_id)| (host_id, stub)).collect();
        for host_id in stubs(self.sentry) {
            if let Some(stub) = known.get(&host_id).copied().or_else(|| Some(self.status(host_id)?.0)) {
                self.host_ids.insert(stub, host_id);
            }
        }
    }
}
