//! The file gofer: the only process of a sandbox that opens host paths.
//!
//! It never follows a symbolic link, opens nothing but directories and regular files, and hands over only the
//! latter and the streams of `sockets`. Its working directory must be its own /proc/self/fd and its umask zero: a file is first pinned by
//! an `O_PATH` descriptor and checked, and only then acted on, through that descriptor's number.

mod access;
mod aliases;
mod break_hard_link;
mod copy;
mod event;
mod export;
mod git;
mod guard;
mod handle;
mod identity;
mod inotify_filter;
pub mod layer;
mod links;
mod modify;
mod names;
mod read;
mod resolve;
pub mod rules;
mod sockets;
mod xattr;

pub use access::{CopyAccess, KeptAccess};
pub use event::{Action, Event};
pub use export::{Export, Owners};
pub use guard::ServerPolicy;
pub use xattr::Xattrs;

/// What the supervisor needs of the guard on git.
pub mod git_guard {
    pub use super::git::{Git, HIDDEN_BUT_TRACKED, HostGitConfig, Notice, kept_name};
}

use crate::channel::Channel;
use crate::protocol::*;
use crate::wire;
use abi::{errno::*, file::FileKind};
use parking_lot::RwLock;
use rustix::fs::inotify;
use rustix::thread::{CpuSet, sched_setaffinity};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Bounds the threads and descriptors that a Sentry can make the gofer hold.
const MAX_CHANNELS: usize = 128;
const STACK_SIZE: usize = 256 << 10;

type Outcome = SysResult<(Reply, Option<OwnedFd>)>;

pub struct Server {
    exports: Vec<Export>,
    /// `None` if the user has no inotify instance left. The Sentry then trusts nothing that it has cached.
    changes: Option<OwnedFd>,
    /// Stands between `changes` and the Sentry, if anything is hidden or there is a layer.
    inotify_filter: Option<Arc<inotify_filter::InotifyFilter>>,
    channels: AtomicUsize,
    policy: ServerPolicy,
    hides_anything: bool,
    aliases: parking_lot::Mutex<aliases::Aliases>,
    links: links::Links,
    /// Each request holds this lock from its checks until it is done: shared, or exclusively if the request could
    /// invalidate another's checks.
    request_lock: RwLock<()>,
    /// Taken before `request_lock`, by each change under an audit log.
    may_change: parking_lot::Mutex<bool>,
}

impl Server {
    /// An export's index is its `ExportId`.
    pub fn new(mut exports: Vec<Export>, policy: ServerPolicy) -> SysResult<Self> {
        let rules = &policy.rules;
        let has_rules = |export: &&Export| export.guards_git || !rules.0.is_empty();
        let with_rules: Vec<_> =
            exports.iter().filter(has_rules).map(|export| export.source.clone()).collect();
        for export in &mut exports {
            let within = with_rules.iter().filter_map(|source| source.strip_prefix(&export.source).ok());
            export.inner_exports =
                within.filter(|path| !path.as_os_str().is_empty()).map(Into::into).collect();
            if !rules.0.is_empty() {
                export.start = rules.locate(&export.source, export.host_status(&export.root, b"")?.kind());
                export.may_hide = rules.may_hide(&export.start);
            }
        }
        let hides_anything = exports.iter().any(|export| export.may_hide);
        let changes = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK).ok();
        let layers: Vec<_> = exports.iter().filter_map(|export| export.layer.as_ref()).collect();
        let filtered = changes.as_ref().filter(|_| hides_anything || !layers.is_empty());
        let inotify_filter = filtered
            .map(|changes| inotify_filter::InotifyFilter::new(changes, &layers).map(Arc::new))
            .transpose()?;
        for (layer, inotify_filter) in layers.iter().zip(inotify_filter.iter().cycle()) {
            layer.inotify_filter.get_or_init(|| inotify_filter.clone());
        }
        Ok(Self {
            inotify_filter,
            exports,
            changes,
            channels: AtomicUsize::new(0),
            policy,
            hides_anything,
            aliases: Default::default(),
            links: links::Links::default(),
            request_lock: RwLock::new(()),
            may_change: true.into(),
        })
    }

    /// Serves the Sentry at the other end of `control` until that closes it.
    pub fn serve(&'static self, control: BorrowedFd<'_>) -> SysResult<()> {
        let roots = self.exports.iter().map(|export| self.describe(&export.open_root()?, true));
        let xattr_scopes = self.exports.iter().map(Export::xattr_scope).collect();
        let greeting = Greeting { roots: roots.collect::<SysResult<_>>()?, xattr_scopes };
        let changes = self
            .inotify_filter
            .as_ref()
            .map_or(self.changes.as_slice(), |inotify_filter| &inotify_filter.sentry_ends);
        let mut connection =
            wire::send(control, &greeting, &changes.iter().map(AsFd::as_fd).collect::<Vec<_>>());
        while connection.is_ok() {
            connection =
                wire::receive(control).and_then(|(Connect { cpu }, _)| match self.start_channel(cpu) {
                    Ok(parts) => wire::send(control, &true, &parts.each_ref().map(AsFd::as_fd)),
                    Err(_) => wire::send(control, &false, &[]),
                });
        }
        Ok(())
    }

    fn start_channel(&'static self, cpu: usize) -> SysResult<[OwnedFd; 3]> {
        if self.channels.load(Relaxed) >= MAX_CHANNELS || cpu >= CpuSet::MAX_CPU {
            return Err(EAGAIN);
        }
        let (mut channel, far_end) = Channel::new()?;
        std::thread::Builder::new().stack_size(STACK_SIZE).spawn(move || {
            let mut cores = CpuSet::new();
            cores.set(cpu);
            // On a core that this process may not use, the channel is only slower.
            let _ = sched_setaffinity(None, &cores);
            while self.answer(&mut channel).is_ok() {}
            self.channels.fetch_sub(1, Relaxed);
        })?;
        self.channels.fetch_add(1, Relaxed);
        Ok(far_end)
    }

    fn answer(&self, channel: &mut Channel) -> SysResult<()> {
        let ((unwanted_watches, request), mut fds) = channel.receive::<(Vec<WatchId>, Request)>()?;
        if let Some(changes) = &self.changes {
            for watch in unwanted_watches {
                match &self.inotify_filter {
                    Some(inotify_filter) => inotify_filter.release(watch),
                    // The host removes the watch of a deleted directory by itself.
                    None => _ = inotify::remove_watch(changes, watch),
                }
            }
        }
        let outcome = match &request.operation {
            Operation::OpenMany(entries) => self.open_many(&request.file_ref, entries),
            _ => {
                self.perform_audited(request, fds.pop()).map(|(reply, fd)| (reply, fd.into_iter().collect()))
            }
        };
        match outcome {
            Ok((reply, fds)) => {
                channel.send(&Ok::<_, i32>(reply), &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())
            }
            Err(error) => channel.send(&Err::<Reply, _>(error.raw()), &[]),
        }
    }

    /// Under an audit log, changes take turns, and none starts before the last is recorded. So only one can follow a
    /// failure of the log, and the log has room set aside for that.
    fn perform_audited(&self, request: Request, fd: Option<OwnedFd>) -> Outcome {
        let Some(wait) = self.policy.wait_for_audit_log.as_ref().filter(|_| request.operation.is_change())
        else {
            return self.perform(request, fd);
        };
        let mut may_change = self.may_change.lock();
        let outcome = if *may_change { self.perform(request, fd) } else { return Err(EIO) };
        *may_change = wait();
        outcome
    }

    /// Waits for the change that is under way, if there is an audit log, and refuses all later ones.
    pub fn stop_changes(&self) {
        *self.may_change.lock() = false;
    }

    fn perform(&self, request: Request, fd: Option<OwnedFd>) -> Outcome {
        use Operation::*;
        let guards_git = self.exports.get(request.file_ref.export.0 as usize).is_some_and(|it| it.guards_git);
        let needs_exclusive_lock = match &request.operation {
            PassChanges => return Ok((self.pass_changes()?, None)),
            Rename { .. } | Link { .. } | Write { .. } => true,
            operation
                if self.export_at(&request.file_ref).is_some_and(|it| it.may_break_hard_link(operation)) =>
            {
                true
            }
            Create { name, .. } => git::is_repository_marker(name),
            Remove { name, directory } => *directory || git::is_repository_marker(name),
            Change(change) => change.size.is_some(),
            Open { write: true } | SetXattr { .. } | RemoveXattr { .. } => false,
            // What a file is to git depends on the directories above it, which must not move meanwhile.
            Open { .. } | Walk { .. } | List { .. } | GetXattr { .. } | LackXattrs(_) if guards_git => false,
            Open { write: false }
            | Walk { .. }
            | List { .. }
            | GetXattr { .. }
            | Inspect { .. }
            | OpenMany(_)
            | SyncDirectory
            | SyncFileSystem
            | MeasureSpace
            | ListXattrs
            | LackXattrs(_)
            | Connect(_)
            | Watch => return self.execute(request, fd),
        };
        let _request_lock =
            if needs_exclusive_lock { Ok(self.request_lock.write()) } else { Err(self.request_lock.read()) };
        self.execute(request, fd)
    }

    fn export_at(&self, file_ref: &FileRef) -> Option<&Export> {
        self.exports.get(file_ref.export.0 as usize)
    }

    fn layer_at(&self, file_ref: &FileRef) -> Option<&layer::Layer> {
        self.export_at(file_ref)?.layer.as_ref()
    }

    fn execute(&self, Request { file_ref, operation }: Request, fd: Option<OwnedFd>) -> Outcome {
        let _layer_lock = self.layer_at(&file_ref).map(|layer| layer.lock_request(&operation));
        let file = self.resolve(&file_ref, fd)?;
        if operation.is_change() && file.export.is_slave && !file.export.writable {
            // A mount that has propagated from the host has flags of its own.
            return Err(EROFS);
        }
        if operation.is_change() && file.export.writable {
            self.discover_repositories(&file)?;
        }
        let done = |()| Reply::Done;
        let other_directory = |file_ref| {
            self.resolve(file_ref, None)
                .and_then(|it| if it.is(FileKind::Directory) { Ok(it) } else { Err(ENOTDIR) })
        };
        let reply = match operation {
            Operation::Open { write: true } => return self.open_writer(&file),
            Operation::Open { write: false } => {
                let is_searched = self.is_searched(file.export);
                self.check_read(&file)?;
                let opened = file.open(false)?.into();
                if !is_searched && git::may_have_credentials(&opened) {
                    self.discover_repositories(&file)?;
                    self.check_git_read(&file)?;
                }
                return Ok((Reply::Done, Some(opened.into())));
            }
            Operation::Write { offset, bytes } => {
                let file = self.diverted_to(&file).unwrap_or(file);
                self.check_change(&file, Action::Write)?;
                self.break_hard_link(&file, Action::Write)?;
                self.write_checked(&file, offset, &bytes)
            }
            Operation::Connect(peer) => {
                self.check_read(&file)?;
                return Ok((Reply::Done, Some(file.connect_socket(peer)?)));
            }
            Operation::PassChanges | Operation::OpenMany(_) => Err(EINVAL),
            Operation::Create { name, file: new, access } => return self.create(&file, &name, &new, access),
            Operation::Inspect { watch } => self.describe(&file, watch).map(Reply::FileInfo),
            Operation::Watch => {
                self.watch(&file).and_then(|_| self.describe(&file, true)).map(Reply::FileInfo)
            }
            Operation::Walk { names, watch } => self.walk(file, &names, watch),
            Operation::List { cursor, watch } => self.list(&file, cursor, watch),
            Operation::Link { ref directory, ref name } => {
                self.link(&file, &other_directory(directory)?, name)
            }
            Operation::Remove { name, directory } => self.remove(&file, &name, directory).map(done),
            Operation::Rename { ref name, ref to, ref new_name, mode } => {
                self.rename([&file, &other_directory(to)?], [name, new_name], mode)
            }
            Operation::Change(change) => {
                self.permit(&file, change.size.map_or(Action::SetAttributes, |_| Action::Write), &change)?;
                self.describe(&file.change(&change)?, false).map(Reply::FileInfo)
            }
            Operation::SyncDirectory => file.sync_directory().map(done),
            Operation::SyncFileSystem => file.sync_file_system().map(done),
            Operation::MeasureSpace => file.measure_space().map(Reply::Space),
            Operation::GetXattr { name } => {
                if xattr::is_users(&name) {
                    self.check_read(&file)?;
                }
                file.get_xattr(&name).map(Reply::Bytes)
            }
            Operation::SetXattr { name, .. } | Operation::RemoveXattr { name }
                if !file.export.xattr_scope().may_write(&name) =>
            {
                Err(EOPNOTSUPP)
            }
            Operation::SetXattr { name, value, flags } => {
                self.permit(&file, Action::SetAttributes, &Change::default())?;
                file.set_xattr(&name, &value, flags).map(done)
            }
            Operation::ListXattrs => file.list_xattrs().map(Reply::Bytes),
            Operation::LackXattrs(names) => self.lack_xattrs(&file, &names).map(Reply::Verdicts),
            Operation::RemoveXattr { name } => {
                self.permit(&file, Action::SetAttributes, &Change::default())?;
                file.remove_xattr(&name).map(done)
            }
        };
        Ok((reply?, None))
    }
}
