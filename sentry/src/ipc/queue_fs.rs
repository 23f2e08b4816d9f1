//! The names of a namespace's POSIX message queues: the file system `mqueue`.

use super::queue::{OpenQueue, Queue};
use super::{Ipc, Limits};
use crate::base::Budget;
use crate::checkpoint::{self, Ref, Saver};
use crate::ipc::IpcCaller;
use crate::prelude::*;
use crate::vfs::landlock;
use crate::vfs::{
    Access, Attributes, DirEntry, Directory, File, FileSystem, Inode, InodeId, NewNode, Permissions,
    Statistics, VfsCaller, VfsPath, permission,
};
use abi::file::{FileKind, OpenFlags};
use abi::ipc::QueueAttributes;
use abi::landlock::AccessFs;
use abi::resource::Resource;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const MAGIC: u64 = 0x1980_0202;
const NAME_MAX: usize = 255;
/// What even a privileged process may ask for.
pub const MAX_MESSAGES: u64 = 65_536;
pub const MAX_SIZE: u64 = 16 << 20;
pub(super) const MESSAGE_COST: u64 = 96;
/// What `stat` shows: the room for the line that reading a queue gives.
const FILE_SIZE: u64 = 80;

pub struct QueueFs {
    pub(super) own: Weak<Self>,
    pub(super) attributes: Attributes,
    pub(super) budget: Arc<Budget>,
    pub(super) next_number: AtomicU64,
    pub(super) queues: Mutex<Queues>,
}

type Queues = BTreeMap<Vec<u8>, Arc<Queue>>;

pub(super) fn check_name(name: &[u8]) -> SysResult<()> {
    match name {
        b"" => err(ENOENT),
        b"." | b".." => err(EACCES),
        _ if name.contains(&b'/') => err(EACCES),
        _ if name.len() > NAME_MAX => err(ENAMETOOLONG),
        _ => Ok(()),
    }
}

impl Limits {
    /// How many messages, of what size.
    fn usual_shape(&self) -> [u64; 2] {
        [self.msg_default.min(self.msg_max), self.msgsize_default.min(self.msgsize_max)]
    }
}

impl Ipc {
    pub fn queue_fs(&self, task: &dyn VfsCaller) -> Arc<QueueFs> {
        let make = |own: &Weak<QueueFs>| {
            let id = InodeId::new(task.vfs().new_device_id(), 1);
            QueueFs {
                own: own.clone(),
                attributes: Attributes::new(
                    id,
                    FileKind::Directory,
                    Permissions { mode: 0o1777, uid: 0, gid: 0 },
                ),
                budget: task.budget().clone(),
                next_number: AtomicU64::new(2),
                queues: Mutex::default(),
            }
        };
        self.queues.get_or_init(|| Arc::new_cyclic(make)).clone()
    }

    /// mq_open(3)
    pub fn open_queue(
        &self,
        task: &dyn IpcCaller,
        name: &[u8],
        flags: OpenFlags,
        mode: u32,
        wanted: Option<QueueAttributes>,
    ) -> SysResult<Arc<File>> {
        check_name(name)?;
        let (fs, limits) = (self.queue_fs(task), self.limits());
        let mut queues = fs.queues.lock();
        let queue = match queues.get(name) {
            Some(_) if flags.contains(OpenFlags::CREAT | OpenFlags::EXCL) => return err(EEXIST),
            Some(_) if flags.contains(OpenFlags::ACCESS_MODE) => return err(EINVAL),
            Some(queue) => {
                let mut access = Access::empty();
                access.set(Access::READ, flags.readable());
                access.set(Access::WRITE, flags.writable());
                permission::check(&task.credentials(), &**queue, access)?;
                queue.clone()
            }
            None if !flags.contains(OpenFlags::CREAT) => return err(ENOENT),
            None => {
                let permissions = permission::for_new_file(task, &*fs, FileKind::Regular, mode)?;
                let who = task.credentials();
                let is_privileged = who.has(Caps::SYS_RESOURCE);
                if queues.len() as u64 >= limits.queues_max && !is_privileged {
                    return err(ENOSPC);
                }
                let most = if is_privileged {
                    [MAX_MESSAGES, MAX_SIZE]
                } else {
                    [limits.msg_max, limits.msgsize_max]
                };
                let shape =
                    wanted.map_or(limits.usual_shape(), |it| [it.max_messages as u64, it.max_size as u64]);
                if !shape.iter().zip(most).all(|(wanted, most)| (1..=most).contains(wanted)) {
                    return err(EINVAL);
                }
                let queue = fs.new_queue(shape, permissions, who.uid.real)?;
                let own = queues.values().chain([&queue]).filter(|other| other.creator == queue.creator);
                if own.map(|queue| queue.charge.bytes()).sum::<u64>()
                    > task.limit(Resource::MessageQueues).soft
                {
                    return err(EMFILE);
                }
                queues.insert(name.into(), queue.clone());
                queue
            }
        };
        let mut wanted = AccessFs::empty();
        wanted.set(AccessFs::READ_FILE, flags.readable());
        wanted.set(AccessFs::WRITE_FILE, flags.writable());
        landlock::check_unmounted(&task.credentials(), &[queue.clone() as _, fs.clone() as _], wanted)?;
        let location = VfsPath::labelled(task.vfs(), queue.clone(), &[b"/", name].concat());
        Ok(File::new(
            location,
            flags & (OpenFlags::ACCESS_MODE | OpenFlags::NONBLOCK),
            Box::new(OpenQueue(queue)),
        ))
    }

    /// mq_unlink(3)
    pub fn unlink_queue(&self, task: &dyn IpcCaller, name: &[u8]) -> SysResult<()> {
        check_name(name)?;
        let fs = self.queue_fs(task);
        permission::check_removal(&task.credentials(), &*fs, &*fs.lookup(task, name, b"")?)?;
        fs.unlink(name)
    }
}

impl QueueFs {
    fn new_queue(&self, shape: [u64; 2], permissions: Permissions, creator: Uid) -> SysResult<Arc<Queue>> {
        let [max_messages, max_size] = shape;
        let id = InodeId { number: self.next_number.fetch_add(1, Relaxed), ..self.attributes.id };
        let attributes =
            Attributes { size: FILE_SIZE, ..Attributes::new(id, FileKind::Regular, permissions) };
        Ok(Arc::new(Queue {
            id,
            attributes: attributes.into(),
            max_messages,
            max_size,
            creator,
            state: Mutex::default(),
            waiters: Default::default(),
            charge: self.budget.charge(max_messages * (max_size + MESSAGE_COST)).or_errno(ENOMEM)?,
        }))
    }
}

impl FileSystem for QueueFs {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn name(&self) -> &'static str {
        "mqueue"
    }

    fn root(&self) -> Arc<dyn Inode> {
        self.own.upgrade().expect("it is only ever made in an `Arc`")
    }

    fn statistics(&self) -> SysResult<Statistics> {
        Ok(Statistics { magic: MAGIC, block_size: abi::memory::PAGE_SIZE, ..Statistics::default() })
    }
}

impl Inode for QueueFs {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn id(&self) -> InodeId {
        self.attributes.id
    }

    fn kind(&self) -> FileKind {
        FileKind::Directory
    }

    fn attributes(&self) -> SysResult<Attributes> {
        Ok(self.attributes)
    }

    fn as_directory(&self) -> Option<&dyn Directory> {
        Some(self)
    }
}

impl Directory for QueueFs {
    fn lookup(&self, _: &dyn VfsCaller, name: &[u8], _ahead: &[u8]) -> SysResult<Arc<dyn Inode>> {
        Ok(self.queues.lock().get(name).or_errno(ENOENT)?.clone())
    }

    fn list(&self, _: &dyn VfsCaller) -> SysResult<Arc<[DirEntry]>> {
        let entry = |(name, queue): (&Vec<u8>, &Arc<Queue>)| DirEntry {
            name: name[..].into(),
            number: queue.id.number,
            kind: FileKind::Regular,
        };
        Ok(self.queues.lock().iter().map(entry).collect())
    }

    fn create(&self, name: &[u8], node: NewNode<'_>, permissions: Permissions) -> SysResult<Arc<dyn Inode>> {
        let NewNode::Regular = node else { return err(EPERM) };
        let queue = self.new_queue(Limits::default().usual_shape(), permissions, permissions.uid)?;
        let mut queues = self.queues.lock();
        if queues.contains_key(name) {
            return err(EEXIST);
        }
        queues.insert(name.into(), queue.clone());
        Ok(queue)
    }

    fn unlink(&self, name: &[u8]) -> SysResult<()> {
        let queue = self.queues.lock().remove(name).or_errno(ENOENT)?;
        queue.attributes.lock().links = 0;
        Ok(())
    }
}
