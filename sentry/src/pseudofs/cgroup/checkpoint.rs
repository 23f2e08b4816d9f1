//! The records of cgroup2's mounts, inodes and open files.

use super::controls::Control;
use super::file::ControlFile;
use super::{CgroupFs, Node};
use crate::checkpoint::*;
use crate::kernel::cgroup::Cgroup;
use crate::kernel::prelude::*;
use crate::vfs::{FileOps, FileSystem, Inode, Restorer, VfsPath};
use abi::file::{DeviceId, OpenFlags};
use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;

/// As for the files of /proc and /sys.
const FILE_KIND: &str = "generated_file";

#[derive(Serialize, Deserialize)]
pub struct NodeRecord {
    dev: u64,
    /// Its directory, and its name there. The root of a mount has none.
    entry: Option<(Ref, ByteBuf)>,
    /// `None` for the root group.
    #[serde(default)]
    group: Option<Ref>,
}

impl Save for Node {
    const KIND: &'static str = "cgroup_inode";
    type Record = NodeRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let name = self.control.map_or(&*self.group.name, |control| control.name.as_bytes());
        Ok(NodeRecord {
            dev: self.id.device.encode(),
            entry: self.parent.as_ref().map(|parent| (saver.object(parent), name.to_vec().into())),
            group: (!self.group.is_root()).then(|| saver.object(&self.group)),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let kernel = Kernel::of(loader);
        let group = loader.optional::<Cgroup>(record.group)?.unwrap_or_else(|| kernel.cgroups.root.clone());
        let Some((parent, name)) = record.entry else {
            let device = *kernel.cgroups.device.get_or_init(|| DeviceId::decode(record.dev));
            return Ok(Self::new(kernel, device, &group, None, None));
        };
        let parent = loader.object::<Self>(parent)?;
        check(parent.control.is_none(), "a cgroup's inode is not valid")?;
        if group.parent.as_ref().is_some_and(|above| above.id == parent.group.id) {
            return Ok(parent.child(&group, None));
        }
        let missing = || Error(format!("this cloison's cgroup2 lacks {:?}", String::from_utf8_lossy(&name)));
        Ok(parent.child(&parent.group, Some(Control::find(&parent.group, &name).ok_or_else(missing)?)))
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        record.entry.as_ref().map(|(parent, _)| *parent)
    }
}

#[derive(Serialize, Deserialize)]
pub struct FsRecord {
    root: Ref,
}

impl Save for CgroupFs {
    const KIND: &'static str = "cgroup2";
    type Record = FsRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(FsRecord { root: saver.object(&self.root) })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { root: loader.object(record.root)? }))
    }
}

#[derive(Serialize, Deserialize)]
struct FileRecord {
    text: Option<ByteBuf>,
    #[serde(default)]
    opener: Option<Ref>,
    /// It is a file of events, and has been read since the last one.
    #[serde(default)]
    is_current: bool,
}

pub(super) fn save_file(file: &ControlFile, saver: &mut Saver) -> Result<Ref> {
    let text = file.text.lock().as_ref().map(|text| text.0.clone().into());
    let (opener, is_current) =
        (Some(saver.object(&file.opener)), file.version() == Some(file.seen.load(Relaxed)));
    saver.record(FILE_KIND, &FileRecord { text, opener, is_current })
}

pub struct CgroupRestorer;

impl Restorer for CgroupRestorer {
    fn inode(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
        Ok(loader.object_if::<Node>(number)?.map(|it| it as _))
    }

    fn file_system(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn FileSystem>>> {
        Ok(loader.object_if::<CgroupFs>(number)?.map(|it| it as _))
    }

    fn file_ops(
        &self,
        number: Ref,
        (location, _): (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> Result<Option<Box<dyn FileOps>>> {
        let node = (location.inode().clone() as Arc<dyn Any + Send + Sync>).downcast::<Node>().ok();
        let Some((control, node)) = node.and_then(|node| Some((node.control?, node))) else {
            return Ok(None);
        };
        let FileRecord { text, opener, is_current } = loader.record(number, FILE_KIND)?;
        let opener =
            loader.optional(opener)?.unwrap_or_else(|| crate::vfs::kernel_task(loader).credentials());
        let file = ControlFile::new(node, control, opener);
        text.map(|text| file.keep(text.into_vec())).transpose().map_err(|_| out_of_memory())?;
        file.version().filter(|_| is_current).inspect(|version| file.seen.store(*version, Relaxed));
        Ok(Some(Box::new(file)))
    }
}
