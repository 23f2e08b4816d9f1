//! The records of overlays, their inodes and their open files.

use super::file::OverlayFile;
use super::node::{Lowers, Node, Place, Real};
use super::work::WorkDirectory;
use super::{Options, Overlay, Stack, Upper};
use crate::checkpoint::*;
use crate::prelude::*;
use crate::vfs::{self, FileOps, FileSystem, Inode, PathRecord, Restorer, VfsPath, restore_inode};
use abi::file::{DeviceId, FileKind, NAME_MAX, OpenFlags};
use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;

const FILE_KIND: &str = "overlay_file";

#[derive(Serialize, Deserialize)]
pub struct StackRecord {
    dev: u64,
    options: Options,
    lowers: Vec<PathRecord>,
    /// With the inode of the work directory.
    upper: Option<(PathRecord, Ref)>,
    mounter: Ref,
    /// The inode numbers of copies in the upper layer, each with the number that it shows.
    origins: Vec<(u64, u64)>,
}

impl Save for Stack {
    const KIND: &'static str = "overlay_stack";
    type Record = StackRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let save_upper = |upper: &Upper| -> Result<_> {
            Ok((upper.root.save(saver), upper.work.inode.clone().save(saver)?))
        };
        Ok(StackRecord {
            dev: self.device.encode(),
            options: self.options.clone(),
            upper: self.upper.as_ref().map(save_upper).transpose()?,
            lowers: self.lowers.iter().map(|layer| layer.root.save(saver)).collect(),
            mounter: saver.object(&self.mounter),
            origins: self.origins.lock().numbers.iter().map(|(copy, shown)| (*copy, *shown)).collect(),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let lowers =
            record.lowers.into_iter().map(|it| VfsPath::restore(it, loader)).collect::<Result<_>>()?;
        let restore_upper = |(root, work)| -> Result<_> {
            let (root, work) = (VfsPath::restore(root, loader)?, restore_inode(work, loader)?);
            check(super::depth_of(&root) == 0, "an overlay's upper layer is not valid")?;
            check(work.id().device == root.inode().id().device, "an overlay's work directory is not valid")?;
            Ok(Upper { root, work: WorkDirectory::new(work) })
        };
        let (upper, device) = (record.upper.map(restore_upper).transpose()?, DeviceId::decode(record.dev));
        let (mounter, task) = (loader.object(record.mounter)?, vfs::kernel_task(loader));
        let stack = Self::new(device, record.options, (lowers, upper), mounter, task).map_err(refusal)?;
        for (copy, shown) in record.origins {
            stack.origins.lock().insert(copy, shown).map_err(|_| out_of_memory())?;
        }
        Ok(stack)
    }
}

fn refusal(error: Errno) -> Error {
    if error == ENOMEM { out_of_memory() } else { damaged("an overlay is not valid") }
}

#[derive(Serialize, Deserialize)]
pub struct NodeRecord {
    stack: Ref,
    ino: u64,
    is_alias: bool,
    is_removed: bool,
    upper: Option<Ref>,
    /// Each with the index of its layer.
    lowers: Vec<(Ref, usize)>,
    /// While it is only in lower layers: its directory, and its name there.
    place: Option<(Ref, ByteBuf)>,
}

impl Save for Node {
    const KIND: &'static str = "overlay_inode";
    type Record = NodeRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let lowers = self.lowers.iter().map(|real| Ok((real.inode.clone().save(saver)?, real.layer)));
        let (lowers, place) = (lowers.collect::<Result<_>>()?, self.place.lock().clone());
        Ok(NodeRecord {
            stack: saver.object(&self.stack),
            ino: self.id.number,
            is_alias: self.is_alias,
            is_removed: self.is_removed.load(Relaxed),
            upper: self.upper.get().map(|upper| upper.clone().save(saver)).transpose()?,
            lowers,
            place: place.map(|place| (saver.object(&place.parent), place.name.to_vec().into())),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let stack = loader.object::<Stack>(record.stack)?;
        // A real file is of a shallower overlay, if of any, so that calls on it end.
        let mut restore_real = |number| -> Result<_> {
            let inode = restore_inode(number, loader)?;
            let depth = (&*inode as &dyn Any).downcast_ref::<Self>().map_or(0, |node| node.stack.depth);
            check(depth < stack.depth, "an overlay's inode is not valid").map(|()| inode)
        };
        let upper = record.upper.map(&mut restore_real).transpose()?;
        let lowers =
            record.lowers.into_iter().map(|(it, layer)| Ok(Real { inode: restore_real(it)?, layer }));
        let lowers = lowers.collect::<Result<Lowers>>()?;
        let restore_place = |(parent, name): (Ref, ByteBuf)| -> Result<_> {
            let parent = loader.object::<Self>(parent)?;
            let is_name = (1..=NAME_MAX).contains(&name.len())
                && !matches!(&name[..], b"." | b"..")
                && !name.iter().any(|byte| matches!(byte, 0 | b'/'));
            check(is_name && upper.is_none() && Arc::ptr_eq(&parent.stack, &stack), "a name is not valid")?;
            Ok(Place { parent, name: name[..].into() })
        };
        let place = record.place.map(restore_place).transpose()?;
        let is_valid = lowers.iter().all(|real| real.layer < stack.lowers.len())
            && (!record.is_alias || !lowers.is_empty());
        check(is_valid, "an overlay's inode is not valid")?;
        let node = Self::with_identity(&stack, (record.ino, record.is_alias), upper, lowers, place);
        node.inspect(|node| node.is_removed.store(record.is_removed, Relaxed)).map_err(refusal)
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        record.place.as_ref().map(|(parent, _)| *parent)
    }
}

#[derive(Serialize, Deserialize)]
pub struct OverlayRecord {
    root: Ref,
}

impl Save for Overlay {
    const KIND: &'static str = "overlay";
    type Record = OverlayRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(OverlayRecord { root: saver.object(&self.root) })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { root: loader.object(record.root)? }))
    }
}

#[derive(Serialize, Deserialize)]
struct FileRecord {
    maps_lower: bool,
}

pub(super) fn save_file(file: &OverlayFile, saver: &mut Saver) -> Result<Ref> {
    saver.record(FILE_KIND, &FileRecord { maps_lower: file.maps_lower.load(Relaxed) })
}

pub struct OverlayRestorer;

impl Restorer for OverlayRestorer {
    fn inode(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
        Ok(loader.object_if::<Node>(number)?.map(|it| it as _))
    }

    fn file_system(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn FileSystem>>> {
        Ok(loader.object_if::<Overlay>(number)?.map(|it| it as _))
    }

    fn file_ops(
        &self,
        number: Ref,
        (location, flags): (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> Result<Option<Box<dyn FileOps>>> {
        if loader.kind(number)? != FILE_KIND {
            return Ok(None);
        }
        let FileRecord { maps_lower } = loader.record(number, FILE_KIND)?;
        let node = (location.inode().clone() as Arc<dyn Any + Send + Sync>).downcast::<Node>().ok();
        let node = node.filter(|node| node.kind == FileKind::Regular);
        let node = node.ok_or_else(|| damaged("an open file has the wrong inode"))?;
        let is_lower = maps_lower || node.upper.get().is_none();
        let file = OverlayFile::open(node, &*vfs::kernel_task(loader), flags, is_lower)
            .map_err(|error| vfs::cannot_restore("open", location, error, loader))?;
        file.maps_lower.store(maps_lower, Relaxed);
        Ok(Some(Box::new(file)))
    }
}
