//! Appends to the new file of pages. A second thread writes and sums each buffer while the next is being filled.

use crate::snapshot::manifest::Checksum;
use abi::memory::PAGE_SIZE;
use anyhow::{Context, Result, anyhow, ensure};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::JoinHandle;

/// A whole number of pages, and small enough to stay in the processor's cache.
pub const BUFFER_SIZE: usize = 512 << 10;
const BUFFERS: usize = 4;
/// The disk is given work once in so many buffers.
const BUFFERS_PER_WRITEBACK: usize = 16;
/// What the buffers and the rest of a save may take.
const OWN_MEMORY: u64 = 8 << 20;

/// How large a file of pages may get.
#[derive(Clone, Copy)]
pub struct Limit {
    pub bytes: u64,
    /// Of the sandbox's cgroup. A file in memory is charged to that, and must not get a guest killed.
    pub free_memory: Option<u64>,
}

pub struct Output {
    file: File,
    limit: Limit,
    /// How many bytes have been handed to the thread, and how many of those it has written.
    sent: u64,
    written: u64,
    buffer: Vec<u8>,
    spare: Vec<Vec<u8>>,
    full: Sender<Vec<u8>>,
    empty: Receiver<io::Result<Vec<u8>>>,
    thread: JoinHandle<u32>,
}

/// Starts a thread that begins write-back each time that it is told to. It may wait for the disk, which the frozen
/// sandbox must not.
fn write_back(file: &File) -> io::Result<SyncSender<()>> {
    let ((sender, requests), file) = (mpsc::sync_channel(1), file.try_clone()?);
    std::thread::Builder::new()
        .spawn(move || requests.iter().for_each(|()| platform::host::start_writeback(&file)))?;
    Ok(sender)
}

impl Output {
    /// A file that `will_be_synced` goes to the disk while it is being written.
    pub fn new(file: File, mut limit: Limit, will_be_synced: bool) -> Result<Self> {
        let is_in_memory = rustix::fs::fstatfs(&file)?.f_type == libc::TMPFS_MAGIC;
        limit.free_memory = limit.free_memory.filter(|_| is_in_memory);
        let ((full, to_write), (done, empty)) = (mpsc::channel::<Vec<u8>>(), mpsc::channel());
        let mut writer = file.try_clone()?;
        let writeback =
            will_be_synced.then(|| write_back(&file)).transpose().context("cannot start a thread")?;
        let write_all = move || {
            let mut crc = crc32fast::Hasher::new();
            for (count, buffer) in (1..).zip(to_write) {
                crc.update(&buffer);
                let _ = done.send(writer.write_all(&buffer).map(|()| buffer));
                if let Some(writeback) = writeback.as_ref().filter(|_| count % BUFFERS_PER_WRITEBACK == 0) {
                    let _ = writeback.try_send(());
                }
            }
            crc.finalize()
        };
        let thread = std::thread::Builder::new().spawn(write_all).context("cannot start a thread")?;
        let spare = vec![Vec::new(); BUFFERS - 1];
        Ok(Self { file, limit, sent: 0, written: 0, buffer: Vec::new(), spare, full, empty, thread })
    }

    pub fn end(&self) -> u64 {
        self.sent + self.buffer.len() as u64
    }

    /// Appends bytes, and zeros up to the next page.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let end = self.end() + bytes.len() as u64;
        ensure!(end <= self.limit.bytes, "the sandbox holds more than its limits allow");
        ensure!(
            self.limit.free_memory.is_none_or(|free| end + OWN_MEMORY <= free),
            "the snapshot would be kept in memory, and does not fit within the sandbox's limit"
        );
        self.buffer.extend_from_slice(bytes);
        self.buffer.resize(self.buffer.len().next_multiple_of(PAGE_SIZE as usize), 0);
        if self.buffer.len() >= BUFFER_SIZE { self.send() } else { Ok(()) }
    }

    fn send(&mut self) -> Result<()> {
        if self.spare.is_empty() {
            self.wait_for_one()?;
        }
        let buffer = std::mem::replace(&mut self.buffer, self.spare.pop().unwrap_or_default());
        self.sent += buffer.len() as u64;
        Ok(self.full.send(buffer)?)
    }

    fn wait_for_one(&mut self) -> Result<()> {
        let mut buffer = self.empty.recv()?.context("cannot write the snapshot")?;
        self.written += buffer.len() as u64;
        buffer.clear();
        self.spare.push(buffer);
        Ok(())
    }

    /// Whether the page that was appended at `offset` is this one.
    pub fn has_page(&mut self, offset: u64, page: &[u8]) -> Result<bool> {
        if let Some(start) = offset.checked_sub(self.sent) {
            return Ok(self.buffer[start as usize..].starts_with(page));
        }
        while self.written <= offset {
            self.wait_for_one()?;
        }
        let mut stored = [0; PAGE_SIZE as usize];
        self.file.read_exact_at(&mut stored, offset)?;
        Ok(stored == page)
    }

    pub fn finish(mut self) -> Result<(File, Checksum)> {
        self.send()?;
        while self.written < self.sent {
            self.wait_for_one()?;
        }
        drop(self.full);
        let crc32 = self.thread.join().map_err(|_| anyhow!("a thread has panicked"))?;
        Ok((self.file, Checksum { size: self.sent, crc32 }))
    }
}
