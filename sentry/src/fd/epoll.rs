//! epoll(7). A file that changes puts its entry on the ready list, and a wait looks at that list alone.

use super::poll::Timeout;
use crate::base::{Charge, ObjectId, WaitError, WaitQueue, Watch, Watcher};
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{CloseListener, File, FileOps, Io, Pollable, VfsCaller};
use abi::file::OpenFlags;
use abi::poll::{EpollEvent, Events, epoll_mode as mode};
use hashbrown::HashMap;
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering::Relaxed};

/// How many instances may be nested, each in the next.
const MAX_DEPTH: usize = 5;
/// Roughly the bytes that an entry uses, including its share of the maps and queues.
const ENTRY_COST: u64 = 512;

/// A descriptor, and the file that it then stood for.
type Key = (Fd, ObjectId);

pub struct Epoll(pub(super) Arc<Instance>);

#[derive(Default)]
pub(super) struct Instance {
    /// Held while entries are off the ready list to be examined, or are being changed.
    scan: Mutex<()>,
    pub(super) entries: Mutex<HashMap<Key, Arc<Entry>>>,
    ready: Mutex<ReadyList>,
    pub(super) queue: WaitQueue,
    /// The instances that this one is in, and those that are in it, once for each entry.
    outer: Mutex<Vec<Weak<Instance>>>,
    inner: Mutex<Vec<Weak<Instance>>>,
}

/// Entries that may be ready, oldest first.
#[derive(Default)]
struct ReadyList {
    last_sequence: u64,
    entries: BTreeMap<u64, Arc<Entry>>,
}

pub(super) const NOT_QUEUED: u64 = 0;
const REMOVED: u64 = u64::MAX;

pub(super) struct Entry {
    this: Weak<Entry>,
    instance: Arc<Instance>,
    pub(super) key: Key,
    pub(super) file: Weak<File>,
    /// The file's own instance, if it is one.
    nested: Option<Weak<Instance>>,
    /// Events and modes. A one-shot entry that has fired keeps only its modes.
    pub(super) interest: AtomicU32,
    pub(super) data: AtomicU64,
    /// The process that last set the interest.
    pub(super) armed_by: AtomicI32,
    /// The entry's key in the ready list, whose lock guards this field.
    pub(super) sequence: AtomicU64,
    watch: Mutex<Watch>,
    _charge: Charge,
}

impl Entry {
    fn wanted(&self) -> Events {
        Events::from_bits_truncate(self.interest.load(Relaxed))
    }

    fn event(&self, events: Events) -> EpollEvent {
        EpollEvent { events: events.bits(), data: self.data.load(Relaxed).to_ne_bytes() }
    }

    pub(super) fn found(&self, task: &dyn VfsCaller) -> Events {
        self.file.upgrade().map_or(Events::empty(), |file| file.readiness(task) & self.wanted())
    }

    pub(super) fn enqueue(&self) {
        let mut ready = self.instance.ready.lock();
        if self.sequence.load(Relaxed) == NOT_QUEUED
            && let Some(this) = self.this.upgrade()
        {
            ready.last_sequence += 1;
            let sequence = ready.last_sequence;
            self.sequence.store(sequence, Relaxed);
            ready.entries.insert(sequence, this);
        }
    }

    pub(super) fn set_interest(
        self: &Arc<Self>,
        task: &dyn VfsCaller,
        file: &File,
        interest: u32,
        data: u64,
    ) {
        self.interest.store(interest, Relaxed);
        self.data.store(data, Relaxed);
        self.armed_by.store(task.pid(), Relaxed);
        let watch = file.watch(task, self.wanted(), self.clone());
        *self.watch.lock() = watch;
    }

    fn arm(self: &Arc<Self>, task: &dyn VfsCaller, file: &File, event: EpollEvent) {
        self.set_interest(task, file, event.events | Events::ALWAYS.bits(), u64::from_ne_bytes(event.data));
        self.notify(file.readiness(task));
    }

    /// Takes it out of everything that holds it. Doing so twice is harmless.
    fn remove(&self) {
        {
            let mut ready = self.instance.ready.lock();
            match self.sequence.swap(REMOVED, Relaxed) {
                REMOVED => return,
                sequence => ready.entries.remove(&sequence),
            };
        }
        *self.watch.lock() = Watch::default();
        self.instance.entries.lock().remove(&self.key);
        if let Some(nested) = &self.nested {
            forget_one(&self.instance.inner, nested.as_ptr());
            if let Some(nested) = nested.upgrade() {
                forget_one(&nested.outer, Arc::as_ptr(&self.instance));
            }
        }
    }
}

fn forget_one(instances: &Mutex<Vec<Weak<Instance>>>, instance: *const Instance) {
    let mut instances = instances.lock();
    if let Some(index) = instances.iter().position(|known| known.as_ptr() == instance) {
        instances.swap_remove(index);
    }
}

impl Watcher for Entry {
    fn notify(&self, events: Events) {
        if self.wanted().intersects(events) {
            self.enqueue();
            self.instance.queue.notify(Events::READABLE);
        }
    }

    fn is_exclusive(&self) -> bool {
        // An entry that is already queued has woken a waiter, and another should take this event.
        self.interest.load(Relaxed) & mode::EXCLUSIVE != 0
            && self.sequence.load(Relaxed) == NOT_QUEUED
            && self.instance.queue.is_watched()
    }
}

impl CloseListener for Entry {
    fn file_closed(&self) {
        self.remove();
    }
}

impl Instance {
    /// Adds an entry, and has `arm` set its interest.
    pub(super) fn insert(
        self: &Arc<Self>,
        task: &dyn VfsCaller,
        fd: Fd,
        file: &Arc<File>,
        arm: impl FnOnce(&Arc<Entry>),
    ) -> SysResult<()> {
        let key = key_of(fd, file);
        let nested = file.downcast::<Epoll>().map(|nested| &nested.0);
        let _nesting = nested.map(|_| task.vfs().epoll_nesting.lock());
        if let Some(nested) = nested
            && nested.depth(|one| &one.inner, self)? + self.depth(|one| &one.outer, nested)? > MAX_DEPTH
        {
            return err(ELOOP);
        }
        let _scan = self.scan.lock();
        if self.entries.lock().contains_key(&key) {
            return err(EEXIST);
        }
        let charge = task.budget().charge(ENTRY_COST).or_errno(ENOSPC)?;
        let entry = Arc::new_cyclic(|this| Entry {
            this: this.clone(),
            instance: self.clone(),
            key,
            file: Arc::downgrade(file),
            nested: nested.map(Arc::downgrade),
            interest: AtomicU32::new(0),
            data: AtomicU64::new(0),
            armed_by: AtomicI32::new(0),
            sequence: AtomicU64::new(NOT_QUEUED),
            watch: Mutex::default(),
            _charge: charge,
        });
        self.entries.lock().insert(key, entry.clone());
        if let Some(nested) = nested {
            self.inner.lock().push(Arc::downgrade(nested));
            nested.outer.lock().push(Arc::downgrade(self));
        }
        file.on_close(entry.this.clone());
        arm(&entry);
        Ok(())
    }

    /// Takes the oldest entry off the ready list, unless its sequence number is above `last`.
    fn dequeue(&self, last: u64) -> Option<Arc<Entry>> {
        let mut ready = self.ready.lock();
        let entry = ready.entries.first_entry().filter(|first| *first.key() <= last)?.remove();
        entry.sequence.store(NOT_QUEUED, Relaxed);
        Some(entry)
    }

    /// The length of the longest chain that starts here and follows `links`. `ELOOP` if it meets `avoid`.
    fn depth(
        self: &Arc<Self>,
        links: fn(&Self) -> &Mutex<Vec<Weak<Self>>>,
        avoid: &Arc<Self>,
    ) -> SysResult<usize> {
        let (mut level, mut depth) = (vec![self.clone()], 0);
        while !level.is_empty() {
            if level.iter().any(|instance| Arc::ptr_eq(instance, avoid)) {
                return err(ELOOP);
            }
            level = level
                .iter()
                .flat_map(|one| links(one).lock().clone())
                .filter_map(|one| one.upgrade())
                .collect();
            level.sort_unstable_by_key(Arc::as_ptr);
            level.dedup_by_key(|instance| Arc::as_ptr(instance));
            depth += 1;
        }
        Ok(depth)
    }
}

fn key_of(fd: Fd, file: &Arc<File>) -> Key {
    (fd, file.id)
}

impl Epoll {
    pub fn create(task: &dyn VfsCaller) -> Arc<File> {
        File::anonymous(task, "anon_inode:[eventpoll]", OpenFlags::RDWR, Self(Arc::default()))
    }

    pub fn add(&self, task: &dyn VfsCaller, fd: Fd, file: &Arc<File>, event: EpollEvent) -> SysResult<()> {
        self.0.insert(task, fd, file, |entry| entry.arm(task, file, event))
    }

    fn entry(&self, fd: Fd, file: &Arc<File>) -> SysResult<Arc<Entry>> {
        self.0.entries.lock().get(&key_of(fd, file)).cloned().or_errno(ENOENT)
    }

    pub fn modify(&self, task: &dyn VfsCaller, fd: Fd, file: &Arc<File>, event: EpollEvent) -> SysResult<()> {
        let _scan = self.0.scan.lock();
        let entry = self.entry(fd, file)?;
        if entry.interest.load(Relaxed) & mode::EXCLUSIVE != 0 {
            return err(EINVAL);
        }
        entry.arm(task, file, event);
        Ok(())
    }

    pub fn delete(&self, fd: Fd, file: &Arc<File>) -> SysResult<()> {
        let _scan = self.0.scan.lock();
        self.entry(fd, file).map(|entry| entry.remove())
    }

    /// Stores at most `limit` events, and says how many. Those that cannot be stored are not lost.
    fn send_events(
        &self,
        task: &dyn VfsCaller,
        events: UserPtr<EpollEvent>,
        limit: usize,
    ) -> SysResult<usize> {
        let _scan = self.0.scan.lock();
        let last = self.0.ready.lock().last_sequence;
        let mut found = SmallVec::<[EpollEvent; 16]>::new();
        let mut fired = SmallVec::<[Arc<Entry>; 16]>::new();
        while found.len() < limit
            && let Some(entry) = self.0.dequeue(last)
        {
            let events = entry.found(task);
            if !events.is_empty() {
                found.push(entry.event(events));
                fired.push(entry);
            }
        }
        if found.is_empty() {
            return Ok(0);
        }
        let bytes = zerocopy::IntoBytes::as_bytes(&found[..]);
        let stored = task.write_some(events.addr(), bytes) / size_of::<EpollEvent>();
        for (index, entry) in fired.iter().enumerate() {
            let interest = entry.interest.load(Relaxed);
            if index >= stored || interest & (mode::ONE_SHOT | mode::EDGE) == 0 {
                entry.enqueue();
            } else if interest & mode::ONE_SHOT != 0 {
                entry.interest.store(interest & mode::ALL, Relaxed);
            }
        }
        if stored == 0 { err(EFAULT) } else { Ok(stored) }
    }

    pub async fn wait(
        &self,
        task: &dyn VfsCaller,
        events: UserPtr<EpollEvent>,
        limit: usize,
        wait: Timeout,
    ) -> SysResult<usize> {
        if let Timeout::None = wait {
            return self.send_events(task, events, limit);
        }
        let send_events = || Some(self.send_events(task, events, limit)).filter(|count| *count != Ok(0));
        match task.wait_on(&self.0.queue, wait.deadline(), send_events).await {
            Ok(count) => count,
            Err(WaitError::TimedOut) => Ok(0),
            Err(WaitError::Interrupted) => err(EINTR),
        }
    }
}

impl Drop for Epoll {
    fn drop(&mut self) {
        let entries = std::mem::take(&mut *self.0.entries.lock());
        entries.values().for_each(|entry| entry.remove());
    }
}

impl FileOps for Epoll {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::None
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }

    fn describe(&self, text: &mut String) {
        let mut entries: Vec<_> = self.0.entries.lock().values().cloned().collect();
        entries.sort_unstable_by_key(|entry| entry.key);
        for entry in entries {
            let Some(file) = entry.file.upgrade() else { continue };
            let id = file.location.inode().id();
            *text += &format!(
                "tfd: {:8} events: {:8x} data: {:16x}  pos:{} ino:{:x} sdev:{:x}\n",
                entry.key.0.0,
                entry.interest.load(Relaxed),
                entry.data.load(Relaxed),
                file.position(),
                id.number,
                id.device.major << 20 | id.device.minor,
            );
        }
    }
}

impl Pollable for Epoll {
    fn readiness(&self, task: &dyn VfsCaller) -> Events {
        let _scan = self.0.scan.lock();
        let last = self.0.ready.lock().last_sequence;
        loop {
            // A ready entry keeps its position in the list. Any other is dequeued before the check that drops it.
            let first = self.0.ready.lock().entries.first_key_value().map(|(_, entry)| entry.clone());
            if first.is_some_and(|entry| !entry.found(task).is_empty()) {
                return Events::READABLE;
            }
            let Some(entry) = self.0.dequeue(last) else { return Events::empty() };
            if !entry.found(task).is_empty() {
                entry.enqueue();
                return Events::READABLE;
            }
        }
    }

    fn watch(&self, _task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.0.queue.watch(events, watcher)
    }
}
