//! An open file.

use super::{Cursor, FileOps, Io};
use super::{Vfs, VfsPath, locks::Owner, usage::UsageGuard};
use crate::base::{Charge, ObjectId, WaitError, Watch, Watcher};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::file::InotifyMask;
use abi::{file::OpenFlags, poll::Events};
use platform::OffsetDelegation;
use std::any::Any;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

/// Roughly the bytes of memory that an open file uses, with its name and the object behind it.
const COST: u64 = 1024;

bitflags::bitflags! {
    /// What was found out when a file was opened. Snapshots hold these names.
    #[derive(Clone, Copy)]
    pub struct OpenFacts: u8 {
        const CREATED = 1;
        /// These two are by the opener's Landlock domain.
        const NO_TRUNCATE = 1 << 1;
        const NO_IOCTL = 1 << 2;
    }
}

/// An open file description. Dropping the last reference closes it.
pub struct File {
    pub id: ObjectId,
    pub location: VfsPath,
    ops: Box<dyn FileOps>,
    flags: AtomicU32,
    facts: AtomicU8,
    close_listeners: Mutex<Vec<Weak<dyn CloseListener>>>,
    pub(super) position: AtomicU64,
    /// Held while the position is used and moved, like Linux's `f_pos_lock`.
    pub(super) position_lock: Mutex<()>,
    /// `Some` while a stub keeps the file position in its slot, to answer `lseek` and small reads. A leaf lock.
    delegation: Mutex<Option<OffsetDelegation>>,
    /// Set if the file was opened by name or has been locked, since closing it must then update shared VFS state.
    pub(super) vfs: OnceLock<&'static Vfs>,
    /// The value of `Vfs::set_id_grants` when the file was last seen to have no setuid or setgid bit to clear.
    pub(super) set_id_checked: AtomicU64,
    pub(super) owner: OnceLock<Arc<super::signalling::FileOwner>>,
    pub(super) usage_guard: Option<UsageGuard>,
    charge: OnceLock<Charge>,
}

/// An object that is notified when a file is closed, without keeping it open: an epoll entry.
pub trait CloseListener: Send + Sync {
    fn file_closed(&self);
}

impl File {
    pub fn new(location: VfsPath, flags: OpenFlags, ops: Box<dyn FileOps>) -> Arc<Self> {
        Self::build(location, flags, ops, None)
    }

    /// A file that was opened by name.
    pub(super) fn opened(
        vfs: &'static Vfs,
        location: VfsPath,
        flags: OpenFlags,
        ops: Box<dyn FileOps>,
        guard: Option<UsageGuard>,
    ) -> Arc<Self> {
        let file = Self::build(location, flags, ops, guard);
        file.vfs.get_or_init(|| vfs);
        file.report(InotifyMask::OPEN);
        file
    }

    pub(super) fn build(
        location: VfsPath,
        flags: OpenFlags,
        ops: Box<dyn FileOps>,
        guard: Option<UsageGuard>,
    ) -> Arc<Self> {
        let flags = if ops.is_append_only() { flags | OpenFlags::APPEND } else { flags };
        location.mount.users.fetch_add(1, SeqCst);
        // Two lock classes for lockdep: splice takes a plain file's position lock under a pipe's lock, while listing a
        // directory or reading /proc can close a pipe under the position lock.
        let is_plain =
            !location.is_directory() && (location.is_detached() || location.mount.fs().is_stored());
        let position_lock = if is_plain { Mutex::new(()) } else { Mutex::default() };
        Arc::new(Self {
            id: location.mount.vfs.ids.next(),
            location,
            ops,
            flags: AtomicU32::new(flags.bits()),
            facts: AtomicU8::new(0),
            close_listeners: Mutex::default(),
            position: AtomicU64::new(0),
            position_lock,
            delegation: Mutex::new(None),
            vfs: OnceLock::new(),
            set_id_checked: AtomicU64::new(u64::MAX),
            owner: OnceLock::new(),
            usage_guard: guard,
            charge: OnceLock::new(),
        })
    }

    /// A file on the anonymous inode. `label` is what /proc shows, such as `anon_inode:[eventfd]`.
    pub fn anonymous(
        task: &dyn VfsCaller,
        label: &'static str,
        flags: OpenFlags,
        ops: impl FileOps,
    ) -> Arc<Self> {
        let inode = super::detached_inode(task, abi::file::FileKind::Anonymous);
        Self::new(VfsPath::detached(task.vfs(), inode, label.into()), flags, Box::new(ops))
    }

    /// Charges the file to the memory budget until it is closed. Called for mapped files and high descriptor numbers.
    pub fn charge(&self, task: &dyn VfsCaller) -> SysResult<()> {
        if self.charge.get().is_none() {
            let _ = self.charge.set(task.budget().charge(COST).or_errno(ENOMEM)?);
        }
        Ok(())
    }

    pub fn ops(&self) -> &dyn FileOps {
        &*self.ops
    }

    pub fn downcast<T: FileOps>(&self) -> Option<&T> {
        (self.ops() as &dyn Any).downcast_ref()
    }

    pub fn flags(&self) -> OpenFlags {
        OpenFlags::from_bits_retain(self.flags.load(Relaxed))
    }

    pub fn facts(&self) -> OpenFacts {
        OpenFacts::from_bits_retain(self.facts.load(Relaxed))
    }

    /// No descriptor may refer to the file yet.
    pub(super) fn set_facts(&self, facts: OpenFacts) {
        self.facts.store(facts.bits(), Relaxed);
    }

    /// Gives the flags in `mask` the values that they have in `flags`.
    pub fn set_flags(&self, mask: OpenFlags, flags: OpenFlags) {
        self.flags.update(Relaxed, Relaxed, |old| old & !mask.bits() | (flags & mask).bits());
    }

    pub fn position(&self) -> u64 {
        self.recall();
        self.ops.as_cursor().map_or_else(|| self.position.load(Relaxed), Cursor::position)
    }

    /// Calls `grant` to hand the file position to a stub, unless the position is locked or kept by the host.
    pub fn delegate_offset(&self, grant: impl FnOnce(u64) -> Option<OffsetDelegation>) {
        if let (None, Some(_guard)) = (self.ops.as_cursor(), self.position_lock.try_lock()) {
            let delegation = grant(self.position());
            *self.delegation.lock() = delegation;
        }
    }

    pub(super) fn recall(&self) {
        let mut delegation = self.delegation.lock();
        if let Some(delegation) = delegation.take() {
            self.position.store(delegation.recall(), Relaxed);
        }
    }

    /// Raises an inotify event for this file.
    pub(super) fn report(&self, what: InotifyMask) {
        if let Some(vfs) = self.vfs.get() {
            vfs.watches.notify_with_parent(&self.location, what);
        }
    }

    pub fn on_close(&self, listener: Weak<dyn CloseListener>) {
        let mut listeners = self.close_listeners.lock();
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(listener);
    }

    pub fn readiness(&self, task: &dyn VfsCaller) -> Events {
        self.ops.as_pollable().map_or(Events::READABLE | Events::WRITABLE, |file| file.readiness(task))
    }

    pub fn watch(&self, task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.ops.as_pollable().map(|file| file.watch(task, events, watcher)).unwrap_or_default()
    }

    /// Repeats `attempt` for as long as it gives `EAGAIN`, waiting for `events` in between, unless the file is
    /// non-blocking. With a timeout, as in Linux, expiry gives `EAGAIN` and a signal gives `EINTR`.
    pub async fn when_ready<T>(
        &self,
        task: &dyn VfsCaller,
        events: Events,
        timeout: Option<std::time::Duration>,
        mut attempt: impl FnMut() -> SysResult<T> + Send,
    ) -> SysResult<T> {
        match attempt() {
            Err(EAGAIN) if !self.flags().contains(OpenFlags::NONBLOCK) => {}
            result => return result,
        }
        let _watch = self.watch(task, events, task.watcher());
        let retry = || Some(attempt()).filter(|result| !matches!(result, Err(EAGAIN)));
        match task.wait_until(timeout.map(|timeout| task.deadline_after(timeout)), retry).await {
            Ok(result) => result,
            Err(WaitError::TimedOut) => err(EAGAIN),
            Err(WaitError::Interrupted) => err(if timeout.is_some() { EINTR } else { ERESTARTSYS }),
        }
    }

    /// Reads into the kernel's own buffer, which is filled unless the file ends.
    pub fn read_at(&self, task: &dyn VfsCaller, offset: u64, mut buffer: &mut [u8]) -> SysResult<usize> {
        let Io::Content(content) = self.ops.io() else { return err(ESPIPE) };
        content.read_at(task, offset, &mut buffer)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        for listener in self.close_listeners.get_mut().drain(..).filter_map(|listener| listener.upgrade()) {
            listener.file_closed();
        }
        if let Some(vfs) = self.vfs.get() {
            vfs.locks.release(self, Owner::file(self));
            vfs.leases.release(self);
            vfs.watches.stop_notifying(self);
        }
        self.stop_signalling();
        self.location.mount.users.fetch_sub(1, SeqCst);
        self.report(if self.flags().writable() {
            InotifyMask::CLOSE_WRITE
        } else {
            InotifyMask::CLOSE_NOWRITE
        });
    }
}
