//! One save, as its thread carries it out.

use super::PagesFiles;
use super::output::Limit;
use super::requests::{self, SaveFiles, Saved};
use crate::control::SaveReport;
use crate::plan::SavePlan;
use crate::snapshot::manifest::{self, Manifest, Range};
use crate::snapshot::{self, Directory, PagesFile, Snapshot};
use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::Pid;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::mpsc::Receiver;

const CANNOT_WRITE: &str = "cannot write the snapshot";

pub enum Destination {
    Named(Directory),
    /// The files are made on the directory's file system, and their descriptors are sent on the socket.
    Unnamed {
        directory: Directory,
        socket: OwnedFd,
    },
}

pub struct Job {
    destination: Destination,
    /// With no files yet.
    manifest: Manifest,
    review: Option<PathBuf>,
    number: u32,
    limit: Limit,
}

/// Closes the narrowest gaps between ranges, until a manifest has room for them. Each stays within one of `written`.
fn coarsen(ranges: Vec<std::ops::Range<u64>>, written: &[Range]) -> Vec<Range> {
    let index = |offset| written.partition_point(|(start, _)| *start <= offset);
    let (mut ranges, mut gap) = (Vec::from_iter(ranges.into_iter().map(|it| (it.start, it.end))), 0u64);
    loop {
        ranges.dedup_by(|next, last| {
            (next.0 - last.1 <= gap && index(last.0) == index(next.0)).then(|| last.1 = next.1).is_some()
        });
        if ranges.len() <= manifest::MAX_RANGES {
            return ranges;
        }
        gap = gap.saturating_mul(2).max(abi::memory::PAGE_SIZE);
    }
}

impl Job {
    pub fn new(name: &str, plan: &SavePlan, to: Destination, number: u32, limit: Limit) -> Result<Self> {
        if let Destination::Named(directory) = &to {
            directory.ensure_unused()?;
        }
        let manifest = Manifest {
            version: manifest::VERSION,
            created: crate::text::now(),
            sandbox: name.into(),
            has_first_process: false,
            is_imported: false,
            settings: plan.settings.clone(),
            state: Default::default(),
            review: None,
            pages: Vec::new(),
        };
        Ok(Self { destination: to, manifest, review: plan.review.clone(), number, limit })
    }

    /// `socket` has the Sentry's requests. `release` is called once the sandbox may go on, whatever the outcome.
    pub fn run(
        mut self,
        socket: OwnedFd,
        sentry: Pid,
        reports: Receiver<SaveReport>,
        files: &mut PagesFiles,
        release: impl FnOnce(),
    ) -> Result<()> {
        let copied = self.copy(socket, sentry, reports, files);
        release();
        let outcome = copied.and_then(|(state, review)| self.deliver(state, review, files));
        if let (Err(_), Destination::Named(directory)) = (&outcome, &self.destination) {
            directory.clear();
        }
        outcome
    }

    fn directory(&self) -> &Directory {
        let (Destination::Named(directory) | Destination::Unnamed { directory, .. }) = &self.destination;
        directory
    }

    fn create(&self, named: impl FnOnce(&Directory) -> std::io::Result<File>) -> Result<File> {
        match &self.destination {
            Destination::Named(directory) => named(directory),
            Destination::Unnamed { directory, .. } => directory.create_unnamed(),
        }
        .context(CANNOT_WRITE)
    }

    fn create_files(&self) -> Result<(File, SaveFiles)> {
        let state = self.create(Directory::create_state)?;
        // The sandbox is about to map the pages, and some as code.
        let pages = if snapshot::is_noexec(self.directory())? {
            snapshot::memory_file()?
        } else {
            self.create(|directory| directory.create_pages(self.number))?
        };
        let will_be_synced = matches!(self.destination, Destination::Named(_));
        Ok((snapshot::reopen(&state)?, SaveFiles { state, pages, limit: self.limit, will_be_synced }))
    }

    /// All that needs the sandbox frozen. It gives the state and the review.
    fn copy(
        &mut self,
        socket: OwnedFd,
        sentry: Pid,
        reports: Receiver<SaveReport>,
        files: &mut PagesFiles,
    ) -> Result<(File, Option<File>)> {
        let served = self.create_files().map(|(state, new)| (state, requests::serve(socket, sentry, new)));
        let report = reports.recv().context("the sandbox has ended")?;
        let (state, saved) = served?;
        let saved = saved.transpose()?;
        let report = report.map_err(|cause| anyhow!(cause))?;
        let Saved { state: checksum, pages, pages_file, used } = saved.context("the Sentry saved nothing")?;
        files.insert(self.number, PagesFile::new(pages_file, self.number, pages.size, pages.crc32)?);
        files.retain(|number, _| used.contains_key(number) || report.pages_files.contains(number));
        for (number, ranges) in used {
            let pages = files.get_mut(&number).context("the Sentry has used a file of pages that is gone")?;
            let written = &pages.entry.written;
            let is_written = |range: &std::ops::Range<u64>| {
                let next = written.partition_point(|(start, _)| *start <= range.start);
                written[..next].last().is_some_and(|(_, end)| range.end <= *end)
            };
            ensure!(ranges.iter().all(is_written), "the Sentry has used pages that were not written");
            pages.entry.used = coarsen(ranges, written);
            self.manifest.pages.push(pages.entry.clone());
        }
        (self.manifest.state, self.manifest.has_first_process) = (checksum, report.has_first_process);
        let Some(directory) = &self.review else { return Ok((state, None)) };
        let review = self.create(Directory::create_review)?;
        crate::review::snapshot::save(directory, &review).context("cannot save the review")?;
        Ok((state, Some(snapshot::reopen(&review)?)))
    }

    fn deliver(&mut self, state: File, review: Option<File>, files: &mut PagesFiles) -> Result<()> {
        self.manifest.review = review.as_ref().map(snapshot::checksum).transpose()?;
        let numbers = Vec::from_iter(self.manifest.pages.iter().map(|entry| entry.number));
        let used = files.values_mut().filter(|pages| numbers.contains(&pages.entry.number));
        match &self.destination {
            Destination::Named(directory) => {
                for (pages, entry) in used.zip(&mut self.manifest.pages) {
                    directory.add_pages(pages).context(CANNOT_WRITE)?;
                    *entry = pages.entry.clone();
                }
                directory.finish(&self.manifest).context(CANNOT_WRITE)
            }
            Destination::Unnamed { socket, .. } => {
                let pages = used.map(|pages| snapshot::reopen(&pages.file)).collect::<Result<_, _>>()?;
                let fds =
                    Snapshot { manifest: self.manifest.clone(), state, review, pages }.into_descriptors()?;
                rustix::io::ioctl_fionbio(socket, true)?;
                gofer::wire::send_bytes(socket.as_fd(), &[0], &Vec::from_iter(fds.iter().map(AsFd::as_fd)))
                    .context("cannot send the snapshot's files")
                    .map(drop)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_pages_fit_in_a_manifest_and_none_is_left_out() {
        let page = |number: u64| number * 4096..(number + 1) * 4096;
        assert_eq!(coarsen(vec![page(0), page(1), page(3)], &[]), [(0, 8192), (12288, 16384)]);
        let scattered = Vec::from_iter((0..100_000).map(|it| page(it * 2 + it / 10 * 100)));
        let coarse = coarsen(scattered.clone(), &[]);
        assert_eq!(coarse.len(), 10_000);
        let mut runs = scattered.chunks(10).zip(coarse);
        assert!(runs.all(|(run, (start, end))| (run[0].start, run[9].end) == (start, end)));
    }
}
