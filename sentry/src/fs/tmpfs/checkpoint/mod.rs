//! The records of tmpfs file systems and of layers.

mod data;
mod node;

pub use data::DataRecord;

use super::changes::Part;
use super::data::Data;
use super::disk::Disk;
use super::file::{LOWER_FILE, MemoryFile};
use super::layer::Layer;
use super::node::{Node, UpperState};
use super::written::Mounted;
use super::{MemoryFiles, Store, Tmpfs};
use crate::base::Budget;
use crate::checkpoint::*;
use crate::config::DiskFiles;
use crate::prelude::*;
use crate::vfs::{self, Attributes, FileSystem, Inode, Restorer};
use abi::file::DeviceId;
use abi::file::OpenFlags;
use abi::time::Timespec;
use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Serialize, Deserialize)]
pub struct StoreRecord {
    dev: u64,
    /// Its `size` option.
    size: Option<u64>,
    next_ino: u64,
    layer: Option<LayerRecord>,
}

#[derive(Serialize, Deserialize)]
struct LayerRecord {
    lower: Ref,
    is_on_disk: bool,
    /// The devices below it, in the order that its inode numbers count them.
    devices: Vec<u64>,
    /// Changed inodes that may have other names below.
    linked: Vec<Ref>,
    /// The inodes that cloison itself made, with the seconds and nanoseconds of their ctimes then.
    excluded: Vec<(u64, i64, i64)>,
}

impl Save for Store {
    const KIND: &'static str = "tmpfs_store";
    type Record = StoreRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let save_layer = |layer: &Layer| -> Result<_> {
            let excluded =
                layer.excluded.lock().iter().map(|(ino, time)| (*ino, time.seconds, time.nanos)).collect();
            Ok(LayerRecord {
                lower: layer.lower.clone().save(saver)?,
                is_on_disk: self.disk.is_some(),
                devices: layer.devices().into_iter().map(DeviceId::encode).collect(),
                linked: layer.linked().iter().map(|node| saver.object(node)).collect(),
                excluded,
            })
        };
        Ok(StoreRecord {
            dev: self.device.encode(),
            size: Some(self.space.limit())
                .filter(|size| *size != self.overhead.limit() && self.disk.is_none()),
            next_ino: self.next_number.load(Relaxed),
            layer: self.layer.as_ref().map(save_layer).transpose()?,
        })
    }

    /// The `Loader`'s context has the disk and its limit as an `Option<(DiskFiles, u64)>`.
    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let mut store = Self::new(loader.context.get(), record.size, None);
        store.device = DeviceId::decode(record.dev);
        store.next_number = record.next_ino.min(i64::MAX as u64).into();
        let Some(LayerRecord { lower, is_on_disk, devices, linked, excluded }) = record.layer else {
            return Ok(Arc::new(store));
        };
        let layer = Layer::new(vfs::kernel_task(loader), vfs::restore_file_system(lower, loader)?);
        layer.set_devices(devices.into_iter().map(DeviceId::decode).collect());
        layer
            .excluded
            .lock()
            .extend(excluded.into_iter().map(|(ino, seconds, nanos)| (ino, Timespec { seconds, nanos })));
        store.layer = Some(layer);
        if is_on_disk {
            let disk = loader.context.state::<Option<(DiskFiles, u64)>>().take();
            let (files, size) = disk.ok_or_else(|| Error("the snapshot needs its image".into()))?;
            (store.disk, store.space) = (Some(Disk::new(files)), Budget::new(size));
        }
        loader.later(move |loader| {
            let hold = |node: Arc<Node>| node.store.layer.iter().for_each(|layer| layer.hold_linked(&node));
            linked.into_iter().try_for_each(|node| loader.object(node).map(hold))
        });
        Ok(Arc::new(store))
    }
}

#[derive(Serialize, Deserialize)]
pub struct TmpfsRecord {
    root: Ref,
}

impl Save for Tmpfs {
    const KIND: &'static str = "tmpfs";
    type Record = TmpfsRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(TmpfsRecord { root: saver.object(&self.root) })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let root = loader.object::<Node>(record.root)?;
        check(
            loader.context.state::<node::Named>().0.insert(Arc::as_ptr(&root).addr()),
            "a root has a name",
        )?;
        Ok(Arc::new(Self { root }))
    }
}

#[derive(Serialize, Deserialize)]
pub struct PartRecord {
    root: Ref,
    whole: Ref,
}

impl Save for Part {
    const KIND: &'static str = "tmpfs_subtree";
    type Record = PartRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(PartRecord { root: saver.object(&self.root), whole: self.whole.clone().save(saver)? })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { root: loader.object(record.root)?, whole: loader.object::<Tmpfs>(record.whole)? }))
    }
}

#[derive(Serialize, Deserialize)]
pub struct MemoryFilesRecord {
    /// The store of memfds and shared memory.
    shm: Option<Ref>,
    /// The file systems that the sandbox started with: where, the root, and the first inode number that is a guest's.
    mounted: Vec<(ByteBuf, Ref, u64)>,
}

impl MemoryFiles {
    pub fn save(&self, saver: &mut Saver) -> MemoryFilesRecord {
        let save = |it: &Mounted| (it.target.clone().into(), saver.object(&it.root), it.first_guest_number);
        let mounted = self.mounted.lock().iter().map(save).collect();
        MemoryFilesRecord { shm: self.hidden.get().map(|store| saver.object(store)), mounted }
    }

    pub fn restore(&self, record: MemoryFilesRecord, loader: &mut Loader) -> Result<()> {
        loader.optional::<Store>(record.shm)?.into_iter().for_each(|store| _ = self.hidden.set(store));
        for (target, root, first_guest_number) in record.mounted {
            let mounted =
                Mounted { target: target.into_vec(), root: loader.object(root)?, first_guest_number };
            self.mounted.lock().push(mounted);
        }
        Ok(())
    }

    /// A regular file that has no name, with the attributes and the bytes of one that was on the host.
    pub fn restore_unlinked(
        &self,
        attributes: Attributes,
        data: DataRecord,
        loader: &Loader,
    ) -> Result<Arc<dyn Inode>> {
        let (id, kind) = (attributes.id, attributes.kind);
        let store = Arc::new(Store { device: id.device, ..Store::new(self, None, None) });
        let own = UpperState::new(&store, attributes, b"", true).map_err(|_| out_of_memory())?;
        let node = Arc::new_cyclic(|this| Node {
            this: this.clone(),
            store,
            id,
            kind,
            lower: None,
            own: own.into(),
        });
        let data = Data::restore(data, &node.store, loader)?;
        node.contents().ok_or_else(|| damaged("an inode is not valid"))?.write().data = Some(data);
        Ok(node)
    }
}

/// A file that `SharedMemory::create` made.
pub fn restore_shared_memory(number: Ref, loader: &mut Loader) -> Result<Arc<crate::vfs::File>> {
    let file = loader.object::<crate::vfs::File>(number)?;
    check(file.downcast::<super::file::MemoryFile>().is_some(), "shared memory has the wrong kind of file")
        .map(|()| file)
}

pub struct TmpfsRestorer;

impl Restorer for TmpfsRestorer {
    fn inode(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
        Ok(loader.object_if::<Node>(number)?.map(|it| it as _))
    }

    fn file_system(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn FileSystem>>> {
        let part = loader.object_if::<Part>(number)?.map(|it| it as _);
        Ok(part.or(loader.object_if::<Tmpfs>(number)?.map(|it| it as _)))
    }

    fn file_ops(
        &self,
        number: Ref,
        (location, flags): (&vfs::VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> Result<Option<Box<dyn vfs::FileOps>>> {
        if loader.kind(number)? != LOWER_FILE {
            return Ok(None);
        }
        let node = (location.inode().clone() as Arc<dyn Any + Send + Sync>).downcast().or_errno(EINVAL);
        let file = node.and_then(|node| MemoryFile::open_lower(node, &*vfs::kernel_task(loader), flags));
        Ok(Some(Box::new(file.map_err(|error| vfs::cannot_restore("open", location, error, loader))?)))
    }
}
