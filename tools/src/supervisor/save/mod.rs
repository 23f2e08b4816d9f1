//! Saves a sandbox. The Sentry freezes it, a thread of the supervisor's copies it, and it is thawed before the files are
//! synced.

mod job;
mod memory;
mod output;
mod pagemap;
mod requests;

pub use job::Destination;

use super::{Sandbox, Status, pause};
use crate::cgroup::Cgroup;
use crate::control::{Command, SaveReport};
use crate::plan::{Plan, SavePlan};
use crate::snapshot::{PagesFile, manifest};
use crate::{host, snapshot};
use anyhow::{Context, Result, anyhow};
use client::protocol::Forked;
use gofer::wire;
use job::Job;
use output::Limit;
use sentry::config::MountSource;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc;
use std::thread::JoinHandle;

/// The files of pages that the Sentry may point to, by their numbers.
type PagesFiles = BTreeMap<u32, PagesFile>;

pub struct Saves {
    plan: SavePlan,
    /// The thread has them during a save.
    files: PagesFiles,
    last_number: u32,
    /// The most bytes that the sandbox can hold, besides those in `files`.
    capacity: u64,
    running: Option<Running>,
    /// A save has frozen the sandbox, and it has not been thawed.
    needs_thaw: bool,
}

struct Running {
    /// It gets a byte when the sandbox may go on, and is closed when the thread ends.
    progress: OwnedFd,
    report: mpsc::SyncSender<SaveReport>,
    thread: JoinHandle<(PagesFiles, Result<()>)>,
    /// What the audit log says of it.
    name: Option<String>,
    is_fork: bool,
    /// The sandbox ends if the save succeeds.
    exits: bool,
    /// The sandbox was paused, and its stubs have not been continued yet.
    are_stubs_stopped: bool,
}

impl Saves {
    pub fn new(plan: &mut Plan) -> Result<Self> {
        let disk = plan.kernel.mounts.iter().map(|mount| match mount.source {
            MountSource::Image { disk_bytes } => disk_bytes,
            _ => 0,
        });
        // Pages that forks share, and deleted host files, count for less than they take in a snapshot.
        let capacity =
            (host::total_memory() + host::total_swap()).saturating_mul(4).saturating_add(disk.sum());
        let mut files = PagesFiles::new();
        for snapshot in plan.restore.iter().map(|restore| &restore.snapshot) {
            for (file, entry) in snapshot.pages.iter().zip(&snapshot.manifest.pages) {
                files.insert(entry.number, PagesFile { file: snapshot::reopen(file)?, entry: entry.clone() });
            }
        }
        let last_number = files.keys().last().copied().unwrap_or(0);
        let plan = std::mem::take(&mut plan.save);
        Ok(Self { plan, files, last_number, capacity, running: None, needs_thaw: false })
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// It is readable when `Sandbox::advance_save` has something to do.
    pub fn progress(&self) -> Option<BorrowedFd<'_>> {
        self.running.as_ref().map(|running| running.progress.as_fd())
    }

    pub fn can_fork(&self) -> bool {
        self.plan.policy.is_some()
    }

    /// Gives later clones this filter.
    pub fn keep_filter(&mut self, filter: client::protocol::NetworkFilter) {
        self.plan.policy.iter_mut().for_each(|policy| policy.filter = Some(filter.clone()));
    }

    pub fn take_report(&self, report: SaveReport) {
        // The Sentry may send more than one.
        self.running.iter().next().map(|running| running.report.try_send(report));
    }
}

impl Sandbox {
    /// No other save may be running. `sandbox` is this one's name, and `name` the snapshot's.
    pub(super) fn begin_save(
        &mut self,
        sandbox: &str,
        destination: Destination,
        name: Option<String>,
        exits: bool,
    ) -> Result<()> {
        let free_memory = self.any_cgroup().and_then(Cgroup::free_memory);
        let (saves, sentry) = (&mut self.saves, self.sentry.process.pid());
        saves.last_number += 1;
        let earlier: u64 = saves.files.values().map(|pages| manifest::total(&pages.entry.written)).sum();
        let is_fork = matches!(destination, Destination::Unnamed { .. });
        let limit = Limit { bytes: saves.capacity.saturating_add(earlier), free_memory };
        let job = Job::new(sandbox, &saves.plan, destination, saves.last_number, limit)?;
        let ((socket, far_end), (progress, copied)) = (wire::pair()?, wire::pair()?);
        let ((report, reports), (give, take)) = (mpsc::sync_channel(1), mpsc::channel());
        let run = move || {
            let mut files = take.recv().unwrap_or_default();
            let tell = || _ = rustix::io::write(&copied, &[0]);
            let outcome = job.run(socket, sentry, reports, &mut files, tell);
            (files, outcome)
        };
        let thread = std::thread::Builder::new().spawn(run).context("cannot start a thread")?;
        let are_stubs_stopped = self.status == Status::Paused;
        self.sentry.socket.send(&Command::Save(saves.last_number), vec![far_end])?;
        let _ = give.send(std::mem::take(&mut saves.files));
        saves.running = Some(Running { progress, report, thread, name, is_fork, exits, are_stubs_stopped });
        saves.needs_thaw = true;
        if are_stubs_stopped {
            pause::resume_sentry(sentry)?;
        }
        Ok(())
    }

    /// The Sentry has begun to freeze, so the stubs of a paused sandbox can go on without running guest code.
    pub(super) fn note_freezing(&mut self) {
        let running = self.saves.running.as_mut().filter(|_| !self.is_quarantined);
        if running.is_some_and(|running| std::mem::take(&mut running.are_stubs_stopped)) {
            pause::resume_stubs(self.sentry.process.pid());
        }
    }

    /// Thaws the sandbox, if a save has frozen it.
    pub(super) fn thaw_after_save(&mut self) -> Result<()> {
        if std::mem::take(&mut self.saves.needs_thaw) { self.send(Command::EndSave) } else { Ok(()) }
    }

    /// A paused sandbox stays frozen too, until it is resumed.
    fn go_on(&mut self) -> Result<()> {
        match self.status {
            Status::Paused => pause::stop(self.sentry.process.pid()),
            _ => self.thaw_after_save(),
        }
    }

    /// Gives the outcome once the save has ended. That of a fork has the policy.
    pub(super) fn advance_save(&mut self) -> Result<Option<Result<Option<Forked>>>> {
        let Some(running) = &self.saves.running else { return Ok(None) };
        if rustix::io::read(&running.progress, &mut [0]) == Ok(1) {
            return if running.exits { Ok(None) } else { self.go_on().map(|()| None) };
        }
        let (exits, outcome) = (running.exits, self.finish_save());
        match exits {
            true if matches!(outcome, Some(Ok(_))) => self.kill(),
            true => self.go_on()?,
            false => {}
        }
        Ok(outcome)
    }

    /// Waits for the thread of a save. Unless that is about to end, the Sentry must be dead.
    pub(super) fn finish_save(&mut self) -> Option<Result<Option<Forked>>> {
        let Running { thread, report, name, is_fork, .. } = self.saves.running.take()?;
        drop(report);
        let outcome =
            thread.join().map_err(|_| anyhow!("a thread has panicked")).and_then(|(files, outcome)| {
                self.saves.files = files;
                outcome
            });
        if let Some(log) = &mut self.events.audit {
            log.save(name.as_deref(), is_fork, outcome.as_ref().err());
        }
        let policy = self.saves.plan.policy.as_ref().filter(|_| is_fork);
        let forked = policy.map(|policy| serde_json::to_value(policy).map(|policy| Forked { policy }));
        Some(outcome.and_then(|()| forked.transpose().context("cannot pass the policy on")))
    }
}
