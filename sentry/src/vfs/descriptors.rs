//! The file descriptor table. Its descriptors are closed when its last `FdTableUser` is dropped.

use super::File;
use super::deferred_closes::DeferredCloses;
use super::locks::Owner;
use crate::base::{ObjectId, Quota};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::{file::OpenFlags, resource::Resource};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// `fs.nr_open`: no limit lets a descriptor reach this.
pub const MAX_DESCRIPTORS: u64 = 1 << 20;
/// Files at descriptors below this number are not charged to the memory budget separately from their task.
const FREE_FILES: usize = 64;

type SlotQuota = Quota<1024, { size_of::<Option<Entry>>() as u64 }>;

pub struct FdTable {
    pub id: ObjectId,
    slots: RwLock<Slots>,
    /// Locked before `slots`.
    deferred_closes: DeferredCloses,
    users: AtomicUsize,
}

/// A task's counted reference to its table. An observer, such as a reader of /proc, has a plain `Arc` and is not
/// counted.
pub struct FdTableUser(Arc<FdTable>);

impl From<Arc<FdTable>> for FdTableUser {
    fn from(table: Arc<FdTable>) -> Self {
        table.users.fetch_add(1, SeqCst);
        Self(table)
    }
}

impl FdTableUser {
    /// The first user of a new, empty table.
    pub fn new(vfs: &super::Vfs) -> Self {
        Self::with_slots(vfs, Slots::default())
    }

    fn with_slots(vfs: &super::Vfs, slots: Slots) -> Self {
        let table = FdTable::unused(vfs);
        *table.slots.write() = slots;
        table.into()
    }

    pub fn table(&self) -> &Arc<FdTable> {
        &self.0
    }

    pub fn is_alone(&self) -> bool {
        self.0.users.load(SeqCst) == 1
    }
}

impl Drop for FdTableUser {
    fn drop(&mut self) {
        if self.0.users.fetch_sub(1, SeqCst) == 1 {
            let slots = std::mem::take(&mut *self.0.slots.write());
            self.0.release(slots.entries.into_iter().flatten());
        }
    }
}

#[derive(Default)]
struct Slots {
    entries: Vec<Option<Entry>>,
    /// No descriptor number below this is free.
    first_free: usize,
    quota: SlotQuota,
}

#[derive(Clone)]
struct Entry {
    file: Arc<File>,
    close_on_exec: bool,
}

fn limit(task: &dyn VfsCaller) -> usize {
    task.limit(Resource::OpenFiles).soft.min(MAX_DESCRIPTORS) as usize
}

impl Slots {
    fn entry(&self, fd: Fd) -> SysResult<&Entry> {
        self.entries.get(fd.0 as usize).and_then(Option::as_ref).or_errno(EBADF)
    }

    fn lowest_free(&self, from: usize) -> usize {
        let from = from.max(self.first_free);
        from + self.entries.iter().skip(from).take_while(|slot| slot.is_some()).count()
    }

    /// Returns the entry that was at `index`.
    fn put(&mut self, task: &dyn VfsCaller, index: usize, entry: &Entry) -> SysResult<Option<Entry>> {
        if index >= FREE_FILES {
            entry.file.charge(task)?;
        }
        if index >= self.entries.len() {
            if !self.quota.cover(task.budget(), index + 1) {
                return err(ENOMEM);
            }
            self.entries.resize(index + 1, None);
        }
        Ok(self.entries[index].replace(entry.clone()).inspect(|old| old.file.recall()))
    }

    fn take(&mut self, index: usize) -> Option<Entry> {
        let entry = self.entries.get_mut(index)?.take()?;
        entry.file.recall();
        self.first_free = self.first_free.min(index);
        Some(entry)
    }
}

impl FdTable {
    /// An empty table that has no user yet.
    pub(super) fn unused(vfs: &super::Vfs) -> Arc<Self> {
        let (slots, deferred_closes) = (RwLock::default(), DeferredCloses::default());
        Arc::new(Self { id: vfs.ids.next(), slots, deferred_closes, users: 0.into() })
    }

    /// Like `replace`, for a free number, whatever the task's limit.
    pub(super) fn put(
        &self,
        task: &dyn VfsCaller,
        index: usize,
        file: Arc<File>,
        close_on_exec: bool,
    ) -> SysResult<()> {
        let entry = Entry { file, close_on_exec };
        let _old = self.slots.write().put(task, index, &entry)?;
        Ok(())
    }

    /// `EBADF` if `fd` is not open, or is open with `O_PATH`.
    pub fn get(&self, fd: Fd) -> SysResult<Arc<File>> {
        Some(self.get_any(fd)?).filter(|file| !file.flags().contains(OpenFlags::PATH)).or_errno(EBADF)
    }

    /// Like `get`, but allows `O_PATH`.
    pub fn get_any(&self, fd: Fd) -> SysResult<Arc<File>> {
        Ok(self.slots.read().entry(fd)?.file.clone())
    }

    /// `EMFILE` if `insert` would fail with it. Call this before creating or truncating a file.
    pub fn check_free_slot(&self, task: &dyn VfsCaller) -> SysResult<()> {
        if limit(task) > self.slots.read().lowest_free(0) { Ok(()) } else { err(EMFILE) }
    }

    /// Gives a file the lowest free number under the task's limit.
    pub fn insert(&self, task: &dyn VfsCaller, file: Arc<File>, close_on_exec: bool) -> SysResult<Fd> {
        self.insert_from(task, 0, file, close_on_exec)
    }

    /// Like `insert`, with a number of at least `lowest`.
    pub fn insert_from(
        &self,
        task: &dyn VfsCaller,
        lowest: usize,
        file: Arc<File>,
        close_on_exec: bool,
    ) -> SysResult<Fd> {
        let (limit, entry) = (limit(task), Entry { file, close_on_exec });
        let mut slots = self.slots.write();
        let index = slots.lowest_free(lowest);
        if index >= limit {
            return err(EMFILE);
        }
        slots.put(task, index, &entry)?;
        if lowest <= slots.first_free {
            slots.first_free = index + 1;
        }
        Ok(Fd(index as i32))
    }

    /// Installs a file at this descriptor number, and closes the file that was there.
    pub fn replace(
        &self,
        task: &dyn VfsCaller,
        fd: Fd,
        file: Arc<File>,
        close_on_exec: bool,
    ) -> SysResult<()> {
        let index = usize::try_from(fd.0).ok().filter(|index| *index < limit(task)).or_errno(EBADF)?;
        let entry = Entry { file, close_on_exec };
        let old = self.slots.write().put(task, index, &entry)?;
        self.release(old);
        Ok(())
    }

    pub fn closes_on_exec(&self, fd: Fd) -> SysResult<bool> {
        Ok(self.slots.read().entry(fd)?.close_on_exec)
    }

    pub fn set_close_on_exec(&self, fd: Fd, close_on_exec: bool) -> SysResult<()> {
        let mut slots = self.slots.write();
        slots.entries.get_mut(fd.0 as usize).and_then(Option::as_mut).or_errno(EBADF)?.close_on_exec =
            close_on_exec;
        Ok(())
    }

    pub fn close(&self, fd: Fd) -> SysResult<()> {
        let entry = self.slots.write().take(fd.0 as usize).or_errno(EBADF)?;
        let outcome = entry.file.ops().flush();
        self.release([entry]);
        outcome
    }

    /// Lets the thread's stub close `fd`, which takes effect at `collect_closes`.
    pub fn allow_deferred_close(&self, thread: &platform::Thread, fd: Fd, file: &Arc<File>) {
        self.deferred_closes.issue(fd, file, || thread.allow_deferred_close(fd.0 as u32));
    }

    pub fn has_deferred_closes(&self) -> bool {
        self.deferred_closes.exist()
    }

    /// Carries out the closes that stubs have answered, and revokes their permission to close the descriptors that
    /// `keep_open` picks.
    pub fn collect_closes(&self, keep_open: impl Fn(Fd, &platform::DeferredClose) -> bool) {
        let close = |fd: Fd, file: &Weak<File>| {
            let mut slots = self.slots.write();
            slots.entry(fd).ok().filter(|entry| Arc::as_ptr(&entry.file) == file.as_ptr())?;
            let entry = slots.take(fd.0 as usize);
            drop(slots);
            // If this were done later, it could undo a lock that the closing thread has taken since.
            self.release(entry.clone());
            entry
        };
        self.deferred_closes.collect(keep_open, close);
    }

    /// Applies the closes that stubs have answered. This is for a task that does not use this table, but is about to
    /// depend on it.
    pub fn apply_all_deferred_closes(&self) {
        if self.has_deferred_closes() {
            self.collect_closes(|_, _| true);
        }
    }

    pub fn close_range(&self, range: RangeInclusive<usize>) {
        self.close_where(|index, _| range.contains(&index));
    }

    pub fn mark_close_on_exec(&self, range: RangeInclusive<usize>) {
        let mut slots = self.slots.write();
        for entry in
            slots.entries.iter_mut().take(range.end().saturating_add(1)).skip(*range.start()).flatten()
        {
            entry.close_on_exec = true;
        }
    }

    /// Closes the descriptors marked close-on-exec.
    pub fn close_for_exec(&self) {
        self.close_where(|_, entry| entry.close_on_exec);
    }

    fn close_where(&self, chosen: impl Fn(usize, &Entry) -> bool) {
        let mut closed = Vec::new();
        let mut slots = self.slots.write();
        for index in 0..slots.entries.len() {
            if slots.entries[index].as_ref().is_some_and(|entry| chosen(index, entry)) {
                closed.extend(slots.take(index));
            }
        }
        drop(slots);
        self.release(closed);
    }

    /// Closing any descriptor of a file gives up the table's record locks on it.
    fn release(&self, entries: impl IntoIterator<Item = Entry>) {
        for Entry { file, .. } in entries {
            if let Some(vfs) = file.vfs.get() {
                vfs.locks.release(&file, Owner::table(self));
            }
        }
    }

    /// The size that Linux's table would have grown to.
    pub fn table_size(&self) -> usize {
        match self.slots.read().entries.len() {
            ..=64 => 64,
            slots => slots.next_power_of_two().max(128),
        }
    }

    /// Every open descriptor in order, with its close-on-exec flag.
    pub fn list(&self) -> Vec<(Fd, Arc<File>, bool)> {
        let describe = |(slot, fd): (&Option<Entry>, i32)| {
            slot.as_ref().map(|entry| (Fd(fd), entry.file.clone(), entry.close_on_exec))
        };
        self.slots.read().entries.iter().zip(0..).filter_map(describe).collect()
    }

    pub fn fork(&self, task: &dyn VfsCaller) -> SysResult<FdTableUser> {
        let slots = self.slots.read();
        let used = slots.entries.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let mut quota = SlotQuota::default();
        if !quota.cover(task.budget(), used) {
            return err(ENOMEM);
        }
        let entries = slots.entries[..used].to_vec();
        Ok(FdTableUser::with_slots(task.vfs(), Slots { entries, first_free: slots.first_free, quota }))
    }
}

/// Applies the deferred closes of every task's descriptor table, and returns each table once.
pub fn flush_deferred_closes(task: &dyn VfsCaller) -> Vec<Arc<FdTable>> {
    let mut tables = task.all_fd_tables();
    tables.sort_unstable_by_key(|table| table.id);
    tables.dedup_by_key(|table| table.id);
    tables.iter().for_each(|table| table.apply_all_deferred_closes());
    tables
}
