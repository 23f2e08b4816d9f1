//! The records of open files and of descriptor tables.

use super::mount::PathRecord;
use super::{Restorer, kernel_task, restore_kind};
use crate::base::Watcher;
use crate::caller::SignalTarget;
use crate::checkpoint::*;
use crate::prelude::*;
use crate::vfs::directory::ENTRY_COST;
use crate::vfs::leases::LeaseRecord;
use crate::vfs::locks::{LockRecord, Owner};
use crate::vfs::open::{PathOnly, TRANSIENT};
use crate::vfs::signalling::Recipient;
use crate::vfs::usage::Use;
use crate::vfs::{DirEntry, FdTable, File, FileOps, MAX_DESCRIPTORS, OpenDirectory, VfsPath};
use abi::file::{FileKind, MAX_OFFSET, OpenFlags};
use abi::poll::Events;
use abi::signal::Signal;
use hashbrown::HashSet;
use std::sync::atomic::Ordering::Relaxed;

/// The kind of an open file that has no state of its own: its inode is opened again.
pub const REOPENED: &str = "reopened";

/// For the `Loader`'s context: restores what `SignalTarget::save` saved.
#[derive(Clone, Copy)]
pub struct RestoreSignalTarget(pub fn(Ref, &mut Loader) -> Result<Arc<dyn SignalTarget>>);

pub fn save_reopened(saver: &mut Saver) -> Result<Ref> {
    saver.record(REOPENED, &())
}

pub fn cannot_restore(action: &str, location: &VfsPath, error: Errno, loader: &Loader) -> Error {
    let path = location.path(&*kernel_task(loader));
    let hint = match error {
        ESTALE => "it is gone from the host, or its directory is not shared as it was".into(),
        EROFS => "it was open for writing, and its directory is now shared read-only".into(),
        EAGAIN => "another process holds a lock on it".into(),
        error => error.to_string(),
    };
    Error(format!("cannot {action} {:?} again: {hint}", String::from_utf8_lossy(&path)))
}

pub fn reopen(location: &VfsPath, flags: OpenFlags, loader: &Loader) -> Result<Box<dyn FileOps>> {
    if flags.contains(OpenFlags::PATH) {
        return Ok(Box::new(PathOnly));
    }
    check(location.kind() == FileKind::Regular, "an open file has the wrong type")?;
    let opened = location.inode().clone().open(&*kernel_task(loader), flags);
    opened.map_err(|error| cannot_restore("open", location, error, loader))
}

#[derive(Serialize, Deserialize)]
pub struct FileRecord {
    path: PathRecord,
    flags: u32,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    facts: String,
    position: u64,
    /// The record of what kind of file it is.
    ops: Ref,
    /// It was opened by name, and so raises inotify events.
    is_named: bool,
    /// It keeps the file from being executed, or from being written.
    denies_exec: bool,
    denies_write: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owner: Option<OwnerRecord>,
    /// Those of flock(2), and open file description locks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    locks: Vec<LockRecord>,
}

#[derive(Serialize, Deserialize)]
struct OwnerRecord {
    /// An `F_OWNER_*` number, the task, process or group, and the credentials of whoever chose it.
    recipient: Option<(u32, Ref, Ref)>,
    signal: Option<i32>,
    fd: i32,
    lease: Option<LeaseRecord>,
    /// The mask of `F_NOTIFY`.
    dnotify: Option<u32>,
    /// The poll events for which a signal has yet to be sent.
    unsent: u32,
}

impl File {
    fn save_owner(&self, saver: &mut Saver) -> Option<OwnerRecord> {
        let (vfs, settings) = (self.location.mount.vfs, self.owner.get()?.settings.lock().clone());
        let recipient = settings.recipient.and_then(|(Recipient { kind, target }, credentials)| {
            Some((kind, target.upgrade()?.save(saver), saver.object(&credentials)))
        });
        let (lease, dnotify) = (vfs.leases.save(self, saver), vfs.watches.dnotify_mask(self));
        Some(OwnerRecord {
            recipient,
            signal: settings.signal.map(Signal::number),
            fd: settings.fd,
            lease,
            dnotify,
            unsent: self.owner.get()?.unsent.lock().bits(),
        })
    }

    fn restore_owner(&self, record: OwnerRecord, loader: &mut Loader) -> Result<()> {
        let (task, owner) = (kernel_task(loader), self.owner());
        if let Some(mask) = record.dnotify {
            // The directory may be gone from the host, and then has no more events.
            let _ = task.vfs().watches.notify_by_signal(&*task, Fd(record.fd), self, mask);
        }
        record.lease.into_iter().for_each(|lease| task.vfs().leases.restore(self, lease, loader));
        self.set_signalling(&*task, Fd(record.fd), self.flags().contains(OpenFlags::ASYNC));
        let restore_recipient = |(kind, target, credentials)| -> Result<_> {
            let target = Arc::downgrade(&loader.context.get::<RestoreSignalTarget>().0(target, loader)?);
            Ok((Recipient { kind, target }, loader.object(credentials)?))
        };
        let recipient = record.recipient.map(restore_recipient).transpose()?;
        let mut settings = owner.settings.lock();
        (settings.recipient, settings.fd) = (recipient, record.fd);
        settings.signal = record.signal.and_then(|number| Signal::new(number).ok());
        drop(settings);
        if record.unsent != 0 {
            owner.notify(Events::from_bits_truncate(record.unsent));
        }
        Ok(())
    }
}

impl Save for File {
    const KIND: &'static str = "file";
    type Record = FileRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let usage = self.usage_guard.as_ref().map(|guard| guard.purpose());
        Ok(FileRecord {
            path: self.location.save(saver),
            flags: self.flags().bits(),
            facts: flag_names(self.facts()),
            position: self.position(),
            ops: self.ops().save(saver)?,
            is_named: self.vfs.get().is_some(),
            denies_exec: usage == Some(Use::Write),
            denies_write: usage == Some(Use::Execute),
            owner: self.save_owner(saver),
            locks: self.location.mount.vfs.locks.save(self, Owner::file(self)),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let (task, flags) = (kernel_task(loader), OpenFlags::from_bits_truncate(record.flags) - TRANSIENT);
        let location = VfsPath::restore(record.path, loader)?;
        let ops = loader.context.get::<&dyn Restorer>().file_ops(record.ops, (&location, flags), loader)?;
        let ops = ops.ok_or_else(|| loader.unexpected(record.ops))?;
        let usage =
            if record.denies_exec { Some(Use::Write) } else { record.denies_write.then_some(Use::Execute) };
        let guard = usage.map(|usage| task.vfs().usage.acquire(&location, usage)).transpose();
        let guard = guard.map_err(|error| cannot_restore("open", &location, error, loader))?;
        let file = Self::build(location, flags, ops, guard);
        // The position in /proc/PID/mem is an address.
        check(
            record.position <= MAX_OFFSET || !file.location.mount.fs().is_stored(),
            "a file's position is not valid",
        )?;
        file.set_facts(parse_flags(&record.facts)?);
        file.position.store(record.position, Relaxed);
        if record.is_named {
            file.vfs.get_or_init(|| task.vfs());
        }
        if record.owner.is_some() || !record.locks.is_empty() {
            let (file, owner, locks) = (file.clone(), record.owner, record.locks);
            loader.finally(move |loader| {
                task.vfs().locks.restore(&file, Owner::file(&file), locks, loader)?;
                owner.map_or(Ok(()), |owner| file.restore_owner(owner, loader))
            });
        }
        Ok(file)
    }
}

#[derive(Serialize, Deserialize)]
pub struct TableRecord {
    /// The number, the file and `FD_CLOEXEC`.
    descriptors: Vec<(u32, Ref, bool)>,
    /// POSIX locks, with a file that they are on.
    locks: Vec<(Ref, Vec<LockRecord>)>,
}

impl Save for FdTable {
    const KIND: &'static str = "files_struct";
    type Record = TableRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let (mut descriptors, mut locks, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for (fd, file, close_on_exec) in self.list() {
            descriptors.push((fd.0 as u32, saver.object(&file), close_on_exec));
            let held = file.location.mount.vfs.locks.save(&file, Owner::table(self));
            if !held.is_empty()
                && !file.flags().contains(OpenFlags::PATH)
                && seen.insert(file.location.inode().id())
            {
                locks.push((saver.object(&file), held));
            }
        }
        Ok(TableRecord { descriptors, locks })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let task = kernel_task(loader);
        let table = Self::unused(task.vfs());
        for (fd, file, close_on_exec) in record.descriptors {
            check(u64::from(fd) < MAX_DESCRIPTORS, "a descriptor's number is not valid")?;
            table
                .put(&*task, fd as usize, loader.object(file)?, close_on_exec)
                .map_err(|_| out_of_memory())?;
        }
        let owner = Owner::table(&table);
        for (file, locks) in record.locks {
            let (file, vfs) = (loader.object::<File>(file)?, task.vfs());
            loader.finally(move |loader| vfs.locks.restore(&file, owner, locks, loader));
        }
        Ok(table)
    }
}

#[derive(Serialize, Deserialize)]
struct DirectoryRecord {
    /// What the position counts in, once reading has begun: the name, inode number and `S_IFMT` bits of each entry.
    entries: Option<Vec<(ByteBuf, u64, u32)>>,
}

impl OpenDirectory {
    pub const KIND: &str = "directory";

    pub(in crate::vfs) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let listing = self.listing.lock().as_ref().map(|(entries, _)| entries.clone());
        let save = |entry: &DirEntry| (entry.name.to_vec().into(), entry.number, entry.kind as u32);
        saver
            .record(Self::KIND, &DirectoryRecord { entries: listing.map(|it| it.iter().map(save).collect()) })
    }

    pub(super) fn restore(number: Ref, loader: &Loader) -> Result<Self> {
        let Some(entries) = loader.record::<DirectoryRecord>(number, Self::KIND)?.entries else {
            return Ok(Self::default());
        };
        let charge = kernel_task(loader)
            .budget()
            .charge(entries.len() as u64 * ENTRY_COST)
            .ok_or_else(out_of_memory)?;
        let restore = |(name, number, kind): (ByteBuf, u64, u32)| {
            check(name.len() <= 255, "a file's name is too long")?;
            Ok(DirEntry { name: name.into_vec().into(), number, kind: restore_kind(kind)? })
        };
        let entries = entries.into_iter().map(restore).collect::<Result<_>>()?;
        Ok(Self { listing: Mutex::new(Some((entries, charge))) })
    }
}
