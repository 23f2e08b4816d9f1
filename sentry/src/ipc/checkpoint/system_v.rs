//! The records of System V message queues, semaphores and shared memory. No call waits on one during a save.

use super::charge;
use crate::checkpoint::*;
use crate::fs::tmpfs::restore_shared_memory;
use crate::ipc::IpcNamespace;
use crate::ipc::messages::{MESSAGE_COST, Message, Queue};
use crate::ipc::segments::{Attachment, Segment};
use crate::ipc::semaphores::{MAX_VALUE, Semaphore, Set, UNDO_COST, UndoList};
use crate::ipc::table::{COST, Entry, INDEXES, Table};
use crate::prelude::*;
use crate::vfs::Vfs;
use abi::file::MAX_OFFSET;
use abi::ipc::{IpcPermissions, PRIVATE, QueueStatus, SegmentStatus};
use abi::memory::PAGE_SIZE;

#[derive(Serialize, Deserialize)]
pub struct TableRecord<R> {
    entries: Vec<EntryRecord<R>>,
    /// What the next id is made from.
    next_index: u16,
    seq: u16,
    #[serde(default)]
    next_id: Option<i32>,
}

#[derive(Serialize, Deserialize)]
struct EntryRecord<R> {
    id: i32,
    ipc_perm: Wire<IpcPermissions>,
    ctime: i64,
    object: R,
}

impl<T> Table<T> {
    pub(super) fn save<R>(&self, mut save: impl FnMut(&T) -> R) -> TableRecord<R> {
        let entry = |it: &Entry<T>| EntryRecord {
            id: it.id,
            ipc_perm: Wire(it.permissions),
            ctime: it.changed,
            object: save(&it.object),
        };
        TableRecord {
            entries: self.entries().map(entry).collect(),
            next_index: self.next_index as u16,
            seq: self.sequence,
            next_id: self.wanted_id,
        }
    }
}

impl<R> TableRecord<R> {
    pub fn restore<T>(
        self,
        loader: &mut Loader,
        restore: fn(R, &mut Loader) -> Result<T>,
    ) -> Result<Table<T>> {
        let mut table = Table { next_index: self.next_index.into(), sequence: self.seq, ..Table::default() };
        table.wanted_id = self.next_id.filter(|id| *id >= 0);
        for EntryRecord { id, ipc_perm: Wire(permissions), ctime, object } in self.entries {
            let (object, _charge) = (restore(object, loader)?, charge(loader, COST)?);
            let entry = Entry { id, permissions, changed: ctime, object, _charge };
            let is_valid = id >= 0
                && table.entries.insert(id % INDEXES, entry).is_none()
                && (permissions.key == PRIVATE || table.ids_by_key.insert(permissions.key, id).is_none());
            check(is_valid, "an id or a key of IPC is not valid")?;
        }
        Ok(table)
    }
}

#[derive(Serialize, Deserialize)]
pub struct QueueRecord {
    /// Each with its type.
    messages: Vec<(i64, ByteBuf)>,
    qbytes: u64,
    stime: i64,
    rtime: i64,
    lspid: Pid,
    lrpid: Pid,
}

impl QueueRecord {
    pub fn new(Queue { messages, status, .. }: &Queue) -> Self {
        Self {
            messages: messages
                .iter()
                .map(|it| (it.kind, it.bytes[size_of::<i64>()..].to_vec().into()))
                .collect(),
            qbytes: status.capacity,
            stime: status.sent,
            rtime: status.received,
            lspid: status.sender,
            lrpid: status.receiver,
        }
    }

    pub fn restore(self, loader: &mut Loader) -> Result<Queue> {
        let status = QueueStatus {
            capacity: self.qbytes,
            bytes: self.messages.iter().map(|(_, text)| text.len() as u64).sum(),
            sent: self.stime,
            received: self.rtime,
            sender: self.lspid,
            receiver: self.lrpid,
            ..QueueStatus::default()
        };
        let message = |(kind, text): (i64, ByteBuf)| {
            let _charge = charge(loader, MESSAGE_COST + text.len() as u64)?;
            Ok(Message { bytes: [&kind.to_ne_bytes(), &text[..]].concat(), kind, _charge })
        };
        Ok(Queue {
            messages: self.messages.into_iter().map(message).collect::<Result<_>>()?,
            status,
            ..Queue::default()
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct SetRecord {
    /// `semval` and `sempid`.
    semaphores: Vec<(i32, Pid)>,
    otime: i64,
}

impl SetRecord {
    pub fn new(set: &Set) -> Self {
        Self {
            semaphores: set.semaphores.iter().map(|it| (it.value, it.last_user)).collect(),
            otime: set.operated,
        }
    }

    pub fn restore(self, loader: &mut Loader) -> Result<Set> {
        check(
            self.semaphores.iter().all(|it| (0..=MAX_VALUE).contains(&it.0)),
            "a semaphore's value is not valid",
        )?;
        Ok(Set {
            _charge: charge(loader, (self.semaphores.len() * size_of::<Semaphore>()) as u64)?,
            semaphores: self
                .semaphores
                .into_iter()
                .map(|(value, last_user)| Semaphore { value, last_user })
                .collect(),
            operated: self.otime,
            waiting: Vec::new(),
            adjustments: Default::default(),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct UndoListRecord {
    sets: Vec<UndoRecord>,
}

#[derive(Serialize, Deserialize)]
struct UndoRecord {
    ipc_namespace: Ref,
    semid: i32,
    pid: Pid,
    semadj: Vec<i16>,
}

impl Save for UndoList {
    const KIND: &'static str = "sem_undo_list";
    type Record = UndoListRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let sets = self.sets.lock().clone();
        let save = |(namespace, semid, pid): (Weak<IpcNamespace>, i32, Pid)| {
            let namespace = namespace.upgrade()?;
            let semadj = namespace
                .semaphores
                .lock()
                .get(semid)
                .ok()?
                .object
                .adjustments
                .get(&Some(self.id))?
                .0
                .clone();
            Some(UndoRecord { ipc_namespace: saver.object(&namespace), semid, pid, semadj })
        };
        Ok(UndoListRecord { sets: sets.into_iter().filter_map(save).collect() })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let list = Self::new(loader.context.get::<&Vfs>().ids.next());
        for UndoRecord { ipc_namespace, semid, pid, semadj } in record.sets {
            let namespace = loader.object::<IpcNamespace>(ipc_namespace)?;
            let mut table = namespace.semaphores.lock();
            let set = table
                .get(semid)
                .ok()
                .map(|entry| &mut entry.object)
                .filter(|set| set.count() == semadj.len());
            let set = set.ok_or_else(|| damaged("an undo list does not fit its semaphores"))?;
            let charge = charge(loader, UNDO_COST + 2 * semadj.len() as u64)?;
            set.adjustments.insert(Some(list.id), (semadj, charge));
            list.sets.lock().push((Arc::downgrade(&namespace), semid, pid));
        }
        Ok(list)
    }
}

#[derive(Serialize, Deserialize)]
pub struct SegmentRecord {
    /// The file that has its contents.
    memory: Ref,
    segsz: u64,
    atime: i64,
    dtime: i64,
    cpid: Pid,
    lpid: Pid,
}

impl SegmentRecord {
    pub fn new(Segment { memory, status, .. }: &Segment, saver: &mut Saver) -> Self {
        Self {
            memory: saver.object(memory),
            segsz: status.size,
            atime: status.attached,
            dtime: status.detached,
            cpid: status.creator,
            lpid: status.last_user,
        }
    }

    pub fn restore(self, loader: &mut Loader) -> Result<Segment> {
        let memory = restore_shared_memory(self.memory, loader)?;
        let room = memory.location.inode().attributes()?.size;
        check(self.segsz <= room.min(MAX_OFFSET - PAGE_SIZE), "a segment's size is not valid")?;
        let status = SegmentStatus {
            size: self.segsz,
            attached: self.atime,
            detached: self.dtime,
            creator: self.cpid,
            last_user: self.lpid,
            ..SegmentStatus::default()
        };
        Ok(Segment { memory, open_files: 0, mappings: Arc::default(), status })
    }
}

#[derive(Serialize, Deserialize)]
struct AttachmentRecord {
    /// `None` if the namespace is gone.
    ipc_namespace: Option<Ref>,
    shmid: i32,
    memory: Ref,
    size: u64,
}

impl Attachment {
    pub const KIND: &str = "shm_attachment";

    pub(in crate::ipc) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let (ipc_namespace, memory) = (saver.weak(&self.namespace), saver.object(&self.memory));
        saver.record(Self::KIND, &AttachmentRecord { ipc_namespace, shmid: self.id, memory, size: self.size })
    }

    pub(super) fn restore(number: Ref, loader: &mut Loader) -> Result<Self> {
        let AttachmentRecord { ipc_namespace, shmid: id, memory, size } =
            loader.record(number, Self::KIND)?;
        let (memory, namespace) =
            (restore_shared_memory(memory, loader)?, loader.weak::<IpcNamespace>(ipc_namespace)?);
        let mut mappings = Arc::default();
        if let Some(namespace) = namespace.upgrade() {
            let mut table = namespace.segments.lock();
            let segment = &mut table.get(id).map_err(|_| damaged("an attachment has no segment"))?.object;
            segment.open_files += 1;
            mappings = segment.mappings.clone();
        }
        Ok(Self { namespace, id, memory, mappings, size })
    }
}
