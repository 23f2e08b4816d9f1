//! The supervisor's end of a save: it writes the state and the new file of pages, as the Sentry asks.
//!
//! The Sentry is untrusted. It can have only its own stubs' memory and its own descriptors copied, and only so much.

use super::memory::MemoryCopier;
use super::output::{BUFFER_SIZE, Limit, Output};
use crate::snapshot::manifest::{Checksum, MAX_PAGES_FILES, MAX_STATE_SIZE};
use anyhow::{Context, Result, bail, ensure};
use gofer::wire;
use rustix::process::Pid;
use sentry::snapshot::{MemoryReply, PagesRequest, UsedPages};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

const MAX_USED_RANGES: usize = 1 << 22;

/// What a save writes to. Both files are empty.
pub struct SaveFiles {
    pub state: File,
    pub pages: File,
    pub limit: Limit,
    pub will_be_synced: bool,
}

/// Neither file has been synced.
pub struct Saved {
    pub state: Checksum,
    pub pages: Checksum,
    /// A read-only descriptor of the new file of pages.
    pub pages_file: File,
    /// The ranges that the state points to, by the number of their file.
    pub used: BTreeMap<u32, Vec<Range<u64>>>,
}

struct Save {
    state: File,
    state_crc: crc32fast::Hasher,
    state_size: u64,
    pages: Output,
    memory: MemoryCopier,
    used: BTreeMap<u32, Vec<Range<u64>>>,
}

/// Serves one save, on a thread of its own. `None` if the Sentry gave it up, and so has the cause.
pub fn serve(
    socket: OwnedFd,
    sentry: Pid,
    SaveFiles { state, pages, limit, will_be_synced }: SaveFiles,
) -> Option<Result<Saved>> {
    let mut save = Output::new(pages, limit, will_be_synced).map(|pages| Save {
        state,
        state_crc: Default::default(),
        state_size: 0,
        pages,
        memory: MemoryCopier::new(sentry),
        used: BTreeMap::new(),
    });
    let cause = |error: &anyhow::Error| format!("{error:#}");
    loop {
        let Ok((request, mut fds)) = wire::receive::<PagesRequest>(&socket) else {
            return save.err().map(Err);
        };
        if let PagesRequest::Finish = request {
            let saved = save.and_then(Save::finish);
            let fds = Vec::from_iter(saved.iter().map(|saved| saved.pages_file.as_fd()));
            return wire::send(&socket, &saved.as_ref().map(drop).map_err(cause), &fds).ok().and(Some(saved));
        }
        let is_answered = matches!(request, PagesRequest::Memory { .. });
        save = save.and_then(|mut save| save.handle(request, fds.pop(), &socket).map(|()| save));
        if is_answered {
            let reply = save.as_ref().map_or_else(
                |it| MemoryReply::Failed(cause(it)),
                |it| MemoryReply::Done { end: it.pages.end() },
            );
            wire::send(&socket, &reply, &[]).ok()?;
        }
    }
}

impl Save {
    fn handle(&mut self, request: PagesRequest, fd: Option<OwnedFd>, socket: &OwnedFd) -> Result<()> {
        match request {
            PagesRequest::Write(bytes) => self.pages.append(&bytes)?,
            PagesRequest::Copy(range) => {
                self.copy(fd.context("the file to copy is missing")?.into(), range)?
            }
            PagesRequest::Memory { stub, ranges } => {
                let send = |runs| Ok(wire::send(socket, &MemoryReply::Runs(runs), &[])?);
                self.memory.copy(stub, &ranges, &mut self.pages, send)?
            }
            PagesRequest::State(bytes) => {
                self.state_size += bytes.len() as u64;
                ensure!(self.state_size <= MAX_STATE_SIZE, "the kernel's state is larger than 4 GiB");
                self.state_crc.update(&bytes);
                self.state.write_all(&bytes).context("cannot write the snapshot")?
            }
            PagesRequest::Used(UsedPages { file, ranges }) => {
                self.used.entry(file).or_default().extend(ranges);
                let count: usize = self.used.values().map(|ranges| ranges.len() + 1).sum();
                ensure!(
                    count <= MAX_USED_RANGES && self.used.len() <= MAX_PAGES_FILES,
                    "the snapshot's pages are too scattered"
                );
            }
            PagesRequest::Finish => bail!("the save has finished"),
        }
        Ok(())
    }

    /// What lies past the file's end is written as zeros.
    fn copy(&mut self, file: File, Range { mut start, end }: Range<u64>) -> Result<()> {
        ensure!(file.metadata()?.is_file(), "only a regular file can be copied");
        let mut buffer = vec![0; end.saturating_sub(start).min(BUFFER_SIZE as u64) as usize];
        while start < end {
            let (chunk, mut filled) = (&mut buffer[..(end - start).min(BUFFER_SIZE as u64) as usize], 0);
            while filled < chunk.len() {
                match file
                    .read_at(&mut chunk[filled..], start + filled as u64)
                    .context("cannot read a file of the sandbox")?
                {
                    0 => break,
                    count => filled += count,
                }
            }
            chunk[filled..].fill(0);
            self.pages.append(chunk)?;
            start += chunk.len() as u64;
        }
        Ok(())
    }

    fn finish(self) -> Result<Saved> {
        let (file, pages) = self.pages.finish()?;
        let pages_file = crate::snapshot::reopen(&file)?;
        // The sandbox is about to give up its own copy of these pages, and NFS reports a full disk only now.
        platform::host::flush(&file).context("cannot write the snapshot")?;
        let ascend = |ranges: &Vec<Range<u64>>| ranges.iter().flat_map(|it| [it.start, it.end]).is_sorted();
        ensure!(self.used.values().all(ascend), "the Sentry's list of pages is not in order");
        let state = Checksum { size: self.state_size, crc32: self.state_crc.finalize() };
        Ok(Saved { state, pages, pages_file, used: self.used })
    }
}
