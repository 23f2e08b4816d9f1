//! System V shared memory. Each attachment is an open file, which only the VMAs that map it hold. So the
//! end of the last one is noticed, whether by `munmap`, `execve` or death.

use super::table::{Entry, is_privileged};
use super::{Ipc, Table, now};
use crate::checkpoint::{self, Ref, Saver};
use crate::ipc::{IpcCaller, IpcNamespace};
use crate::mm::MapRequest;
use crate::prelude::*;
use crate::vfs::{Access, Backing, File, FileOps, Io, VfsPath};
use abi::file::{MAX_OFFSET, OpenFlags};
use abi::ipc::*;
use abi::memory::{MapFlags, PAGE_SIZE, Protection, is_page_aligned, page_down, page_up};
use abi::resource::Resource;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub struct Segment {
    pub(super) memory: Arc<File>,
    /// How many `Attachment`s there are.
    pub(super) open_files: usize,
    /// `shm_nattch`: how many VMAs map it.
    pub(super) mappings: Arc<AtomicU32>,
    /// The attachment count, the permissions and the change time are kept elsewhere, not in this field.
    pub(super) status: SegmentStatus,
}

pub(super) struct Attachment {
    pub(super) namespace: Weak<IpcNamespace>,
    pub(super) id: i32,
    pub(super) memory: Arc<File>,
    pub(super) mappings: Arc<AtomicU32>,
    pub(super) size: u64,
}

impl FileOps for Attachment {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        self.memory.ops().io()
    }

    fn backing(&self, shared_writable: bool) -> SysResult<Backing> {
        self.memory.ops().backing(shared_writable)
    }

    fn mapping_count(&self) -> Option<&AtomicU32> {
        Some(&self.mappings)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let Some(namespace) = self.namespace.upgrade() else { return };
        let (is_forced, mut table) = (namespace.limits().shm_rmid_forced != 0, namespace.segments.lock());
        if let Ok(entry) = table.get(self.id) {
            entry.object.status.detached = now();
            entry.object.open_files -= 1;
            if is_forced && entry.object.open_files == 0 {
                table.remove(self.id);
            }
            table.remove_if_abandoned(self.id);
        }
    }
}

impl Segment {
    pub fn pages(&self) -> u64 {
        self.status.size.div_ceil(PAGE_SIZE)
    }

    pub fn resident_bytes(&self) -> u64 {
        self.memory.location.inode().attributes().map_or(0, |attributes| attributes.blocks * 512)
    }
}

impl Entry<Segment> {
    pub fn status(&self, task: &dyn IpcCaller) -> SegmentStatus {
        let Segment { mappings, status, .. } = &self.object;
        SegmentStatus {
            permissions: self.permissions_to_user(task),
            changed: self.changed,
            creator: task.pid_to_user(status.creator),
            last_user: task.pid_to_user(status.last_user),
            attachments: mappings.load(Relaxed).into(),
            ..*status
        }
    }
}

impl Table<Segment> {
    fn remove_if_abandoned(&mut self, id: i32) {
        if self.get(id).is_ok_and(|it| it.permissions.mode & SHM_DEST != 0 && it.object.open_files == 0) {
            self.remove(id);
        }
    }
}

/// shmat(2)
pub async fn attach(task: &dyn IpcCaller, id: i32, address: u64, flags: u32) -> SysResult<u64> {
    let (is_fixed, replaces) = (address != 0, flags & SHM_REMAP != 0);
    let address = if flags & SHM_RND != 0 { page_down(address) } else { address };
    if !is_page_aligned(address) || address == 0 && replaces {
        return err(EINVAL);
    }
    let (mut access, mut protection, mut mode) = (Access::READ, Protection::READ, OpenFlags::RDONLY);
    if flags & SHM_RDONLY == 0 {
        (access, protection, mode) = (access | Access::WRITE, Protection::READ_WRITE, OpenFlags::RDWR);
    }
    if flags & SHM_EXEC != 0 {
        (access, protection) = (access | Access::EXECUTE, protection | Protection::EXEC);
    }
    let ipc = task.ipc();
    let (file, size) = {
        let mut table = ipc.segments.lock();
        let Entry { object: segment, permissions, .. } = table.access(task, id, access)?;
        let (memory, size) = (segment.memory.clone(), segment.pages() * PAGE_SIZE);
        let label = format!("/SYSV{:08x} (deleted)", permissions.key);
        let location = VfsPath::labelled(task.vfs(), memory.location.inode().clone(), label.as_bytes());
        let file = File::new(
            location,
            mode,
            Box::new(Attachment {
                namespace: Arc::downgrade(&ipc),
                id,
                memory,
                mappings: segment.mappings.clone(),
                size,
            }),
        );
        segment.open_files += 1;
        (segment.status.attached, segment.status.last_user) = (now(), task.pid());
        (file, size)
    };
    let flags = match (is_fixed, replaces) {
        (false, _) => MapFlags::SHARED,
        (true, false) if address.checked_add(size).is_none() => return err(EINVAL),
        (true, false) => MapFlags::SHARED | MapFlags::FIXED_NOREPLACE,
        (true, true) => MapFlags::SHARED | MapFlags::FIXED,
    };
    let request = MapRequest { address, size, protection, flags, file: Some((file, 0)) };
    task.memory()?
        .map(task, request)
        .await
        .map_err(|error| if error == EEXIST { errno(EINVAL) } else { error })
}

/// shmdt(2). It unmaps what is left of the attachment that was made at `address`.
pub async fn detach(task: &dyn IpcCaller, address: u64) -> SysResult<()> {
    let memory = task.memory()?;
    let (mut first, mut pieces) = (None, Vec::new());
    for (range, vma) in memory.vmas() {
        if let Some(mapped) =
            vma.file.filter(|mapped| range.start >= address && mapped.offset_of(address) == 0)
            && mapped.file.downcast::<Attachment>().is_some_and(|it| range.start - address < it.size)
            && Arc::ptr_eq(first.get_or_insert_with(|| mapped.file.clone()), &mapped.file)
        {
            pieces.push(range);
        }
    }
    let Attachment { namespace, id, .. } =
        first.as_ref().and_then(|file| file.downcast()).or_errno(EINVAL)?;
    if let Some(namespace) = namespace.upgrade()
        && let Ok(Entry { object: Segment { status, .. }, .. }) = namespace.segments.lock().get(*id)
    {
        (status.detached, status.last_user) = (now(), task.pid());
    }
    for range in pieces {
        memory.unmap(task, range).await?;
    }
    Ok(())
}

impl Ipc {
    /// shmget(2)
    pub fn get_segment(&self, task: &dyn IpcCaller, key: i32, size: u64, flags: u32) -> SysResult<i32> {
        let limits = self.limits();
        let make = |table: &Table<Segment>| {
            let rounded = page_up(size).filter(|it| (1..=limits.shmmax).contains(&size) && *it <= MAX_OFFSET);
            let rounded = rounded.or_errno(EINVAL)?;
            let used = || table.entries().map(|entry| entry.object.pages()).sum::<u64>();
            if limits.shmall < MAX_OFFSET && used() + rounded / PAGE_SIZE > limits.shmall {
                return err(ENOSPC);
            }
            if flags & SHM_HUGETLB != 0 {
                return Err(unsupported("SHM_HUGETLB", EINVAL));
            }
            let status = SegmentStatus { size, creator: task.pid(), ..SegmentStatus::default() };
            Ok(Segment {
                memory: task.vfs().shared_memory(task, rounded)?,
                open_files: 0,
                mappings: Arc::default(),
                status,
            })
        };
        self.segments.lock().find_or_make(
            task,
            (key, flags),
            limits.shmmni,
            |it| it.status.size >= size,
            make,
        )
    }

    /// Under `shm_rmid_forced`, removes the segments that a process which has exited made, and that none has attached.
    pub fn remove_orphans(&self, creator: Pid) {
        if self.limits().shm_rmid_forced != 0 {
            let mut table = self.segments.lock();
            let orphans =
                table.entries().filter(|it| it.object.status.creator == creator && it.object.open_files == 0);
            Vec::from_iter(orphans.map(|it| it.id)).into_iter().for_each(|id| drop(table.remove(id)));
        }
    }

    pub fn change_segment(&self, task: &dyn IpcCaller, id: i32, new: &SegmentStatus) -> SysResult<()> {
        self.segments.lock().control(task, id)?.set_permissions(task, &new.permissions)
    }

    /// `SHM_LOCK` and `SHM_UNLOCK`
    pub fn lock_segment(&self, task: &dyn IpcCaller, id: i32, locked: bool) -> SysResult<()> {
        let mut table = self.segments.lock();
        let entry = table.get(id)?;
        let limit = task.limit(Resource::LockedMemory).soft;
        if !is_privileged(task, Caps::IPC_LOCK) {
            if !entry.is_owned_by(task) || locked && limit == 0 {
                return err(EPERM);
            }
            if locked && entry.object.status.size > limit {
                return err(ENOMEM);
            }
        }
        entry.permissions.mode = entry.permissions.mode & !SHM_LOCKED | if locked { SHM_LOCKED } else { 0 };
        Ok(())
    }

    pub fn remove_segment(&self, task: &dyn IpcCaller, id: i32) -> SysResult<()> {
        let mut table = self.segments.lock();
        table.control(task, id)?.permissions.mode |= SHM_DEST;
        table.forget_key(id);
        table.remove_if_abandoned(id);
        Ok(())
    }
}
