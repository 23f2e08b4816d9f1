//! The records of host mounts and host files. They hold names, and no contents but those of files that have lost their names.
//!
//! A mount is known by its path in the sandbox. Whatever the restoring policy shares at that path takes its place.

use super::missing::Missing;
use super::node::{Name, Node};
use super::{HostFiles, HostFs};
use crate::checkpoint::*;
use crate::config::HostMount;
use crate::fs::tmpfs::{DataRecord, MemoryFiles};
use crate::prelude::*;
use crate::vfs::{self, Attributes, AttributesRecord, FileSystem, Inode, Restorer};
use abi::file::{DeviceId, FileKind};
use hashbrown::HashMap;
use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;

const FS_KIND: &str = "host_fs";

/// In the context of a `Saver` or a `Loader`: the policy's mounts of host files, in order, each with its path.
/// A restore takes out those that it uses.
#[derive(Default)]
pub struct HostMounts(pub Vec<(Vec<u8>, Option<HostMount>)>);

/// A host file as a snapshot has it. What is restored may be the file, a copy, or `Missing`.
pub struct HostInode(Arc<dyn Inode>);

/// In the context of a `Saver`: the one `HostInode` of each node, by its address.
#[derive(Default)]
struct HostInodes(HashMap<usize, Arc<HostInode>>);

#[derive(Serialize, Deserialize)]
pub struct InodeRecord {
    stat: AttributesRecord,
    place: PlaceRecord,
    /// Its pages are in an address space, so it must still have that size and mtime.
    is_mapped: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum PlaceRecord {
    /// The mount's path, and how many host mounts have that path before it.
    Root(ByteBuf, usize),
    /// The directory, and the name in it.
    Entry(Ref, ByteBuf),
    /// With its contents, if it is open.
    Unlinked(Option<DataRecord>),
}

impl Node {
    pub(super) fn save_inode(self: Arc<Self>, saver: &mut Saver) -> Ref {
        let known = saver.context.state::<HostInodes>().0.entry(Arc::as_ptr(&self).addr());
        let inode = known.or_insert_with(|| Arc::new(HostInode(self))).clone();
        saver.object(&inode)
    }

    fn save_place(&self, attributes: &Attributes, saver: &mut Saver) -> Result<PlaceRecord> {
        let (name, is_open) = {
            let state = self.state.lock();
            (state.name.clone(), state.descriptors.any().is_some())
        };
        Ok(match name {
            Name::In(directory, name) => {
                PlaceRecord::Entry(directory.save_inode(saver), name.to_vec().into())
            }
            Name::Root => {
                let mounts = &saver.context.state::<HostMounts>().0;
                let is_ours = |it: &(_, Option<HostMount>)| {
                    it.1.as_ref().is_some_and(|it| it.export == self.tree.export)
                };
                let (earlier, rest) = mounts.split_at(mounts.iter().position(is_ours).or_errno(ENODEV)?);
                PlaceRecord::Root(
                    rest[0].0.clone().into(),
                    earlier.iter().filter(|it| it.0 == rest[0].0).count(),
                )
            }
            Name::Lost if is_open && self.kind == FileKind::Regular => {
                let reader = self
                    .descriptor(false)
                    .map_err(|error| Error(format!("cannot read a deleted host file: {error}")))?;
                PlaceRecord::Unlinked(Some(DataRecord::of_host_file(&reader, attributes.size, saver)?))
            }
            Name::Lost => PlaceRecord::Unlinked(None),
        })
    }
}

fn find(place: PlaceRecord, saved: Attributes, loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
    Ok(match place {
        PlaceRecord::Root(path, earlier) => {
            let mut mounts = loader.context.state::<HostMounts>().0.iter_mut().filter(|it| it.0 == **path);
            let Some(mount) = mounts.nth(earlier).and_then(|(_, mount)| mount.take()) else {
                return Ok(None);
            };
            Some(loader.context.get::<&'static HostFiles>().mount(&mount)?.root())
        }
        PlaceRecord::Entry(directory, name) => {
            check(
                !matches!(&name[..], b"" | b"." | b"..") && !name.contains(&b'/'),
                "a file's name is not valid",
            )?;
            let directory = loader.object::<HostInode>(directory)?;
            directory.0.as_directory().and_then(|it| it.lookup(&*vfs::kernel_task(loader), &name, b"").ok())
        }
        PlaceRecord::Unlinked(data) => {
            let files = loader.context.get::<&'static MemoryFiles>();
            data.map(|data| files.restore_unlinked(saved, data, loader)).transpose()?
        }
    })
}

impl Save for HostInode {
    const KIND: &'static str = "host_inode";
    type Record = InodeRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let node = (&*self.0 as &dyn Any).downcast_ref::<Node>().or_errno(EIO)?;
        let attributes =
            node.attributes().map_err(|error| Error(format!("cannot look at a host file: {error}")))?;
        Ok(InodeRecord {
            place: node.save_place(&attributes, saver)?,
            stat: attributes.into(),
            is_mapped: node.is_mapped(),
        })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let saved = record.stat.restore()?;
        let is_same = |found: &Arc<dyn Inode>| {
            let is_unchanged =
                || found.attributes().is_ok_and(|it| (it.size, it.modified) == (saved.size, saved.modified));
            found.kind() == saved.kind && (!record.is_mapped || is_unchanged())
        };
        let found = find(record.place, saved, loader)?.filter(is_same);
        Ok(Arc::new(Self(found.unwrap_or_else(|| Arc::new(Missing(saved))))))
    }

    fn parent(record: &Self::Record) -> Option<Ref> {
        if let PlaceRecord::Entry(directory, _) = record.place { Some(directory) } else { None }
    }
}

#[derive(Serialize, Deserialize)]
struct FsRecord {
    root: Ref,
}

impl HostFs {
    pub fn export(&self) -> gofer_protocol::ExportId {
        self.root.tree.export
    }

    pub(super) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let root = self.root.clone().save_inode(saver);
        saver.record(FS_KIND, &FsRecord { root })
    }
}

#[derive(Serialize, Deserialize)]
pub struct HostFilesRecord {
    /// Each of the host's devices, with the number that guests know it by.
    devices: Vec<(u64, u64)>,
    #[serde(default)]
    has_met_acl: bool,
}

impl HostFiles {
    pub fn save(&self) -> HostFilesRecord {
        self.apply_changes();
        HostFilesRecord {
            devices: self.devices.lock().iter().map(|(host, guest)| (*host, guest.encode())).collect(),
            has_met_acl: self.has_met_acl.load(Relaxed),
        }
    }

    pub fn restore(&self, record: HostFilesRecord) {
        self.has_met_acl.store(record.has_met_acl, Relaxed);
        self.devices
            .lock()
            .extend(record.devices.into_iter().map(|(host, guest)| (host, DeviceId::decode(guest))));
    }
}

pub struct HostRestorer;

impl Restorer for HostRestorer {
    fn inode(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn Inode>>> {
        let missing = loader.object_if::<Missing>(number)?.map(|it| it as _);
        Ok(missing.or(loader.object_if::<HostInode>(number)?.map(|it| it.0.clone())))
    }

    fn file_system(&self, number: Ref, loader: &mut Loader) -> Result<Option<Arc<dyn FileSystem>>> {
        if loader.kind(number)? != FS_KIND {
            return Ok(None);
        }
        let root = loader.object::<HostInode>(loader.record::<FsRecord>(number, FS_KIND)?.root)?.0.clone();
        Ok(Some(match (root.clone() as Arc<dyn Any + Send + Sync>).downcast() {
            Ok(root) => Arc::new(HostFs { root }),
            Err(_) => vfs::lone_inode_fs(root),
        }))
    }
}
