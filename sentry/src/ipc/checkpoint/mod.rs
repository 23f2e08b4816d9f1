//! The records of IPC namespaces.

mod posix;
mod system_v;

use super::queue::Queue;
use super::queue_fs::QueueFs;
use super::segments::Attachment;
use super::{Ipc, IpcNamespace, Limits};
use crate::auth::{NamespaceKind, NsRecord};
use crate::base::{Budget, Charge};
use crate::checkpoint::*;
use crate::prelude::*;
use crate::vfs::{FileOps, FileSystem, Inode, Restorer, VfsPath};
use abi::file::OpenFlags;
use system_v::{QueueRecord, SegmentRecord, SetRecord, TableRecord};

fn charge(loader: &Loader, bytes: u64) -> Result<Charge> {
    loader.context.get::<Arc<Budget>>().charge(bytes).ok_or_else(out_of_memory)
}

#[derive(Serialize, Deserialize)]
pub struct NamespaceRecord {
    ns: NsRecord,
    limits: Limits,
    msg: TableRecord<QueueRecord>,
    sem: TableRecord<SetRecord>,
    shm: TableRecord<SegmentRecord>,
    mqueue: Option<Ref>,
}

impl Save for IpcNamespace {
    const KIND: &'static str = "ipc_namespace";
    type Record = NamespaceRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let msg = self.messages.lock().save(QueueRecord::new);
        let sem = self.semaphores.lock().save(SetRecord::new);
        let shm = self.segments.lock().save(|segment| SegmentRecord::new(segment, saver));
        let mqueue = self.queues.get().map(|fs| saver.object(fs));
        Ok(NamespaceRecord {
            ns: NsRecord::new(&self.ns, saver),
            limits: self.limits(),
            msg,
            sem,
            shm,
            mqueue,
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let namespace = match record.ns.is_initial(NamespaceKind::Ipc) {
            true => loader.context.get::<Arc<Self>>(),
            false => Self::new(record.ns.restore(loader)?, Ipc::default()),
        };
        check(record.limits.are_valid(), "a limit of IPC is not valid")?;
        let messages = record.msg.restore(loader, QueueRecord::restore)?;
        let semaphores = record.sem.restore(loader, SetRecord::restore)?;
        let segments = record.shm.restore(loader, SegmentRecord::restore)?;
        // Attachments and undo lists rely on the objects that they have found.
        let is_first = loader.context.state::<Filled>().0.insert(Arc::as_ptr(&namespace).addr());
        check(is_first, "it has two initial IPC namespaces")?;
        *namespace.limits.write() = record.limits;
        *namespace.messages.lock() = messages;
        *namespace.semaphores.lock() = semaphores;
        *namespace.segments.lock() = segments;
        if let Some(fs) = loader.optional(record.mqueue)? {
            namespace.queues.get_or_init(|| fs);
        }
        Ok(namespace)
    }
}

/// In the context of a `Loader`: the addresses of the namespaces that have been restored.
#[derive(Default)]
struct Filled(hashbrown::HashSet<usize>);

impl Limits {
    /// Whether they are within what /proc/sys accepts.
    fn are_valid(&self) -> bool {
        let numbers =
            [self.msgmax, self.msgmnb, self.msgmni, self.semmsl, self.semmns, self.semopm, self.semmni];
        numbers.iter().all(|number| *number <= i32::MAX as u64)
            && self.msg_max.max(self.msg_default) <= super::queue_fs::MAX_MESSAGES
            && self.msgsize_max.max(self.msgsize_default) <= super::queue_fs::MAX_SIZE
    }
}

pub struct IpcRestorer;

impl Restorer for IpcRestorer {
    fn inode(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
        let queue = loader.object_if::<Queue>(number)?.map(|it| it as _);
        Ok(queue.or(loader.object_if::<QueueFs>(number)?.map(|it| it as _)))
    }

    fn file_system(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn FileSystem>>> {
        Ok(loader.object_if::<QueueFs>(number)?.map(|it| it as _))
    }

    fn file_ops(
        &self,
        number: Ref,
        _: (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> Result<Option<Box<dyn FileOps>>> {
        let attachment =
            (loader.kind(number)? == Attachment::KIND).then(|| Attachment::restore(number, loader));
        Ok(attachment.transpose()?.map(|it| Box::new(it) as _))
    }
}
