//! The records of dentries, mounts, mount namespaces, and a task's root and working directory.

use super::{kernel_task, restore_file_system, restore_inode};
use crate::auth::{NamespaceKind, NsCommon, NsRecord};
use crate::checkpoint::*;
use crate::prelude::*;
use crate::vfs::context::FsPaths;
use crate::vfs::dentry::Dentry;
use crate::vfs::mount::{MOUNT_COST, SuperBlock};
use crate::vfs::propagation::Group;
use crate::vfs::{FsContext, Mount, MountNamespace, VfsPath};
use abi::file::{MountFlags, PATH_MAX};
use std::sync::atomic::Ordering::Relaxed;

#[derive(Serialize, Deserialize)]
pub struct DentryRecord {
    inode: Ref,
    parent: Option<Ref>,
    name: ByteBuf,
    /// Its parent has it under that name.
    is_hashed: bool,
    is_deleted: bool,
    /// An `O_TMPFILE` file that may yet be linked.
    is_linkable: bool,
    /// `IN_DELETE_SELF` is due when it goes.
    reports_deletion: bool,
}

impl Save for Dentry {
    const KIND: &'static str = "dentry";
    type Record = DentryRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let (parent, name) = self.parent_and_name();
        Ok(DentryRecord {
            inode: self.inode.clone().save(saver)?,
            is_hashed: parent
                .as_ref()
                .and_then(|it| it.child(&name))
                .is_some_and(|it| Arc::ptr_eq(&it, self)),
            parent: parent.map(|parent| saver.object(&parent)),
            name: name.to_vec().into(),
            is_deleted: self.is_deleted(),
            is_linkable: self.awaits_name.load(Relaxed),
            reports_deletion: self.deletion_watches.get().is_some(),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        check(record.name.len() < PATH_MAX, "a file's name is too long")?;
        let (parent, inode) = (loader.optional::<Self>(record.parent)?, restore_inode(record.inode, loader)?);
        let dentry = match parent {
            Some(parent) if record.is_hashed => parent.adopt(&record.name, inode),
            parent => Self::unlisted(parent, &record.name, inode),
        };
        if record.is_deleted {
            dentry.mark_deleted();
        }
        dentry.awaits_name.store(record.is_linkable, Relaxed);
        if record.reports_deletion {
            let _ = dentry.deletion_watches.set(&kernel_task(loader).vfs().watches);
        }
        Ok(dentry)
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        record.parent
    }
}

#[derive(Serialize, Deserialize)]
pub struct SuperBlockRecord {
    fs: Ref,
    source: ByteBuf,
    user_namespace: Ref,
    is_read_only: bool,
}

impl Save for SuperBlock {
    const KIND: &'static str = "super_block";
    type Record = SuperBlockRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(SuperBlockRecord {
            fs: self.fs.clone().save(saver)?,
            source: self.source.clone().into(),
            user_namespace: saver.object(&self.owner),
            is_read_only: self.read_only.load(Relaxed),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            fs: restore_file_system(record.fs, loader)?,
            source: record.source.into_vec(),
            owner: loader.object(record.user_namespace)?,
            read_only: record.is_read_only.into(),
            writers: 0.into(),
            mounts: 0.into(),
        }))
    }
}

#[derive(Serialize, Deserialize)]
pub struct GroupRecord {
    id: u64,
    is_shared: bool,
    master: Option<Ref>,
    confinement: u32,
}

impl Save for Group {
    const KIND: &'static str = "peer_group";
    type Record = GroupRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let Self { id, is_shared, confinement, .. } = **self;
        Ok(GroupRecord {
            id,
            is_shared,
            master: self.master.as_ref().map(|it| saver.object(it)),
            confinement,
        })
    }

    fn restore(
        GroupRecord { id, is_shared, master, confinement }: Self::Record,
        loader: &mut Loader,
    ) -> Result<Arc<Self>> {
        let master = loader.optional(master)?;
        Self::with_id(&*kernel_task(loader), id, is_shared, master, confinement).map_err(|_| out_of_memory())
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        record.master
    }
}

#[derive(Serialize, Deserialize)]
pub struct MountRecord {
    id: u32,
    super_block: Ref,
    root: Ref,
    /// `MS_*`
    flags: u64,
    locked_flags: Option<u64>,
    is_locked: bool,
    #[serde(default)]
    is_attachable: bool,
    peer_group: Option<Ref>,
    /// Each mount on it, with the dentry that it covers.
    children: Children,
}

type Children = Vec<(Ref, Ref)>;

/// In the context of a `Loader`: the mounts whose children are still to be attached.
#[derive(Default)]
struct Parents(Vec<(Arc<Mount>, Children)>);

pub fn attach_children(loader: &mut Loader) -> Result<()> {
    while let Some((parent, children)) = loader.context.state::<Parents>().0.pop() {
        for (child, dentry) in children {
            let (child, dentry) = (loader.object::<Mount>(child)?, loader.object(dentry)?);
            let is_tree = child.mount_point().is_none() && parent.child_at(&dentry).is_none();
            check(
                is_tree && parent.ancestry().all(|it| !Arc::ptr_eq(&it, &child)),
                "the mounts are not a tree",
            )?;
            child.attach(VfsPath { mount: parent.clone(), dentry });
        }
    }
    Ok(())
}

impl Save for Mount {
    const KIND: &'static str = "mount";
    type Record = MountRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let locked_flags = self.inherited_flags.lock().map(|flags| flags.bits());
        Ok(MountRecord {
            id: self.id,
            super_block: saver.object(&self.super_block),
            root: saver.object(&self.root),
            flags: self.flags().bits(),
            locked_flags,
            is_locked: self.is_pinned(),
            is_attachable: self.is_attachable(),
            peer_group: self.group().map(|group| saver.object(&group)),
            children: self
                .children()
                .iter()
                .map(|(child, dentry)| (saver.object(child), saver.object(dentry)))
                .collect(),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let (task, flags) = (kernel_task(loader), MountFlags::from_bits_truncate(record.flags));
        let charge = task.budget().charge(MOUNT_COST).ok_or_else(out_of_memory)?;
        let (super_block, root) = (loader.object(record.super_block)?, loader.object(record.root)?);
        let mount = Self::with_id(task.vfs(), record.id, super_block, root, flags, Some(charge));
        *mount.inherited_flags.lock() = record.locked_flags.map(MountFlags::from_bits_truncate);
        mount.is_pinned.store(record.is_locked, Relaxed);
        if record.is_attachable {
            mount.allow_attachment();
        }
        mount.join(loader.optional(record.peer_group)?);
        loader.context.state::<Parents>().0.push((mount.clone(), record.children));
        loader.later(attach_children);
        Ok(mount)
    }
}

#[derive(Serialize, Deserialize)]
pub struct NamespaceRecord {
    ns: NsRecord,
    /// The empty file system that its root is mounted on.
    rootfs: Ref,
}

impl Save for MountNamespace {
    const KIND: &'static str = "mount_namespace";
    type Record = NamespaceRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(NamespaceRecord { ns: NsRecord::new(&self.ns, saver), rootfs: saver.object(&self.base) })
    }

    fn restore(NamespaceRecord { ns, rootfs }: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let ns = match ns.is_initial(NamespaceKind::Mount) {
            true => NsCommon::initial(NamespaceKind::Mount, &kernel_task(loader).credentials().namespace),
            false => ns.restore(loader)?,
        };
        Ok(Arc::new(Self { ns, base: loader.object(rootfs)? }))
    }
}

#[derive(Serialize, Deserialize)]
pub struct PathRecord {
    mount: Ref,
    dentry: Ref,
}

impl VfsPath {
    pub fn save(&self, saver: &mut Saver) -> PathRecord {
        PathRecord { mount: saver.object(&self.mount), dentry: saver.object(&self.dentry) }
    }

    pub fn restore(record: PathRecord, loader: &mut Loader) -> Result<Self> {
        Ok(Self { mount: loader.object(record.mount)?, dentry: loader.object(record.dentry)? })
    }
}

#[derive(Serialize, Deserialize)]
pub struct ContextRecord {
    mount_namespace: Ref,
    root: PathRecord,
    cwd: PathRecord,
    umask: u32,
}

impl Save for FsContext {
    const KIND: &'static str = "fs_struct";
    type Record = ContextRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(ContextRecord {
            mount_namespace: saver.object(&self.namespace()),
            root: self.root().save(saver),
            cwd: self.working_directory().save(saver),
            umask: self.umask(),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let places = FsPaths {
            namespace: loader.object(record.mount_namespace)?,
            root: VfsPath::restore(record.root, loader)?.into(),
            working_directory: VfsPath::restore(record.cwd, loader)?.into(),
        };
        Ok(Self::build(places, record.umask))
    }
}
