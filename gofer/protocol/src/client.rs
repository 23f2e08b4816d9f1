//! The Sentry's end of the connection to the file gofer.

use crate::channel::Channel;
use crate::files::*;
use crate::{ExportId, wire};
use abi::errno::*;
use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The most watches that one request removes.
const MAX_REMOVALS: usize = 1 << 16;

/// Calls block, and any number of threads may make them. Each call takes a channel whose gofer thread is
/// pinned to the caller's core, because waking another core costs ten times a switch on this one.
///
/// The default is for a sandbox that has no exports, and so no gofer.
#[derive(Default)]
pub struct Client {
    control: Option<Mutex<OwnedFd>>,
    roots: Vec<FileInfo>,
    xattr_scopes: Vec<XattrScope>,
    changes: Option<OwnedFd>,
    /// Readable while the gofer has inotify events that it has not yet forwarded.
    wake_fd: Option<OwnedFd>,
    pool: Mutex<Pool>,
    channel_returned: Condvar,
}

#[derive(Default)]
struct Pool {
    /// The unused channels, each with the core that serves it.
    idle: Vec<(usize, Channel)>,
    /// How many channels calls are using.
    busy: usize,
    /// Watches to remove along with the next request.
    unwanted_watches: Vec<WatchId>,
}

impl Client {
    /// Has the gofer make a channel for this core while the caller does other things. `connect` is to follow.
    pub fn call_ahead(control: BorrowedFd<'_>, cpu: usize) -> SysResult<()> {
        wire::send(control, &Connect { cpu }, &[])
    }

    /// Takes the channel that `call_ahead` asked for.
    pub fn take_first_channel(&self, cpu: usize) {
        let channel = self.control.as_ref().and_then(|control| receive_channel(&control.lock()));
        self.pool.lock().idle.extend(channel.map(|channel| (cpu, channel)));
    }

    /// Waits until the gofer at the other end of `control` is ready.
    pub fn connect(control: OwnedFd) -> SysResult<Self> {
        let (Greeting { roots, xattr_scopes }, fds) = wire::receive(&control)?;
        let mut fds = fds.into_iter();
        Ok(Self {
            control: Some(Mutex::new(control)),
            roots,
            xattr_scopes,
            changes: fds.next(),
            wake_fd: fds.next(),
            pool: Mutex::default(),
            channel_returned: Condvar::new(),
        })
    }

    /// An export's root, as it was when the gofer started.
    pub fn root(&self, export: ExportId) -> Option<&FileInfo> {
        self.roots.get(export.0 as usize)
    }

    pub fn xattr_scope(&self, export: ExportId) -> XattrScope {
        self.xattr_scopes.get(export.0 as usize).copied().unwrap_or(XattrScope::User)
    }

    /// The non-blocking inotify instance in which the gofer places its watches.
    pub fn changes(&self) -> Option<BorrowedFd<'_>> {
        self.changes.as_ref().map(AsFd::as_fd)
    }

    /// The descriptor to poll for inotify events.
    pub fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        self.wake_fd.as_ref().map(AsFd::as_fd).or(self.changes())
    }

    /// Whether `fetch_changes` would put anything in `changes`. Never, unless names are hidden.
    pub fn holds_changes(&self) -> bool {
        let is_readable =
            |wake_fd| poll(&mut [PollFd::new(wake_fd, PollFlags::IN)], Some(&Timespec::default())) != Ok(0);
        self.wake_fd.as_ref().is_some_and(is_readable)
    }

    pub fn fetch_changes(&self, cpu: usize) -> SysResult<()> {
        let identity = Identity { device: 0, inode: 0 };
        let file_ref = FileRef { export: ExportId(0), locator: Locator::Descriptor, identity };
        self.call(cpu, &Request { file_ref, operation: Operation::PassChanges }, None).map(drop)
    }

    pub fn release_watch(&self, watch: WatchId) {
        self.pool.lock().unwanted_watches.push(watch);
    }

    /// `cpu` is the caller's core. `EIO` if the gofer has gone.
    pub fn call(
        &self,
        cpu: usize,
        request: &Request,
        fd: Option<BorrowedFd<'_>>,
    ) -> SysResult<(Reply, Option<OwnedFd>)> {
        self.call_for_many(cpu, request, fd).map(|(reply, mut fds)| (reply, fds.pop()))
    }

    /// Like `call`, for a reply with any number of descriptors.
    pub fn call_for_many(
        &self,
        cpu: usize,
        request: &Request,
        fd: Option<BorrowedFd<'_>>,
    ) -> SysResult<(Reply, Vec<OwnedFd>)> {
        let (mut entry, unwanted_watches) = self.take_channel(cpu)?;
        let channel = &mut entry.1;
        let outcome = channel
            .send(&(unwanted_watches, request), fd.as_slice())
            .and_then(|()| channel.receive::<Result<Reply, i32>>());
        let mut pool = self.pool.lock();
        pool.busy -= 1;
        pool.idle.extend(outcome.is_ok().then_some(entry));
        drop(pool);
        self.channel_returned.notify_one();
        let (reply, fds) = outcome.map_err(|_| EIO)?;
        Ok((reply.map_err(|number| errno(Errno::from_raw(number)))?, fds))
    }

    fn take_channel(&self, cpu: usize) -> SysResult<((usize, Channel), Vec<WatchId>)> {
        let mut pool = self.pool.lock();
        let mut entry =
            pool.idle.iter().rposition(|(core, _)| *core == cpu).map(|at| pool.idle.swap_remove(at));
        if entry.is_none() {
            entry =
                parking_lot::MutexGuard::unlocked(&mut pool, || self.new_channel(cpu)).map(|new| (cpu, new));
        }
        // No more channels can be opened, so use one that is served on another core.
        let entry = loop {
            match entry.take().or_else(|| pool.idle.pop()) {
                Some(entry) => break entry,
                None if pool.busy > 0 => self.channel_returned.wait(&mut pool),
                None => {
                    self.channel_returned.notify_all();
                    return Err(EIO);
                }
            }
        };
        pool.busy += 1;
        let kept = pool.unwanted_watches.len().saturating_sub(MAX_REMOVALS);
        Ok((entry, pool.unwanted_watches.split_off(kept)))
    }

    fn new_channel(&self, cpu: usize) -> Option<Channel> {
        let control = self.control.as_ref()?.lock();
        Self::call_ahead(control.as_fd(), cpu).ok()?;
        receive_channel(&control)
    }
}

fn receive_channel(control: &OwnedFd) -> Option<Channel> {
    let (_granted, parts) = wire::receive::<bool>(control).ok()?;
    parts.try_into().ok().map(Channel::from_parts)
}
