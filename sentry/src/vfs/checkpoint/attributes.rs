//! The record of an inode's attributes, and of the inodes that have nothing else.

use crate::checkpoint::*;
use crate::prelude::*;
use crate::vfs::anon::{AnonInode, EmptyFs};
use crate::vfs::{Attributes, InodeId, Permissions};
use abi::file::{DeviceId, FileKind, InodeFlags, MAX_OFFSET, mode};
use abi::time::Timespec;

/// The fields of `struct stat`. A time is seconds and nanoseconds.
#[derive(Serialize, Deserialize)]
pub struct AttributesRecord {
    dev: u64,
    ino: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    nlink: u32,
    rdev: u64,
    size: u64,
    atime: (i64, u32),
    mtime: (i64, u32),
    ctime: (i64, u32),
    btime: Option<(i64, u32)>,
    /// `FS_*_FL`
    #[serde(default)]
    flags: u32,
}

impl From<Attributes> for AttributesRecord {
    fn from(it: Attributes) -> Self {
        let time = |time: Timespec| (time.seconds, time.nanos as u32);
        Self {
            dev: it.id.device.encode(),
            ino: it.id.number,
            mode: it.kind as u32 | it.permissions.mode,
            uid: it.permissions.uid,
            gid: it.permissions.gid,
            nlink: it.links,
            rdev: it.rdev.encode(),
            size: it.size,
            atime: time(it.accessed),
            mtime: time(it.modified),
            ctime: time(it.changed),
            btime: it.btime.map(time),
            flags: it.flags.bits(),
        }
    }
}

/// From the `S_IFMT` bits of a mode.
pub fn restore_kind(mode: u32) -> Result<FileKind> {
    let kind = if mode & !mode::ALL == 0 { Some(FileKind::Anonymous) } else { FileKind::from_mode(mode) };
    kind.ok_or_else(|| damaged("a file's type is not valid"))
}

impl AttributesRecord {
    /// An inode like one from `detached_inode`.
    pub fn restore_detached(self) -> Result<Arc<dyn crate::vfs::Inode>> {
        Ok(AnonInode::new(self.restore()?))
    }

    pub fn restore(self) -> Result<Attributes> {
        let time = |(seconds, nanos): (i64, u32)| Timespec { seconds, nanos: nanos.min(999_999_999).into() };
        check(self.size <= MAX_OFFSET, "a file's size is not valid")?;
        Ok(Attributes {
            id: InodeId::new(DeviceId::decode(self.dev), self.ino),
            kind: restore_kind(self.mode)?,
            permissions: Permissions { mode: self.mode & mode::ALL, uid: self.uid, gid: self.gid },
            links: self.nlink,
            rdev: DeviceId::decode(self.rdev),
            size: self.size,
            blocks: 0,
            accessed: time(self.atime),
            modified: time(self.mtime),
            changed: time(self.ctime),
            btime: self.btime.map(time),
            flags: InodeFlags::from_bits_truncate(self.flags),
        })
    }
}

impl Save for AnonInode {
    const KIND: &'static str = "anon_inode";
    type Record = AttributesRecord;

    fn save(self: &Arc<Self>, _: &mut Saver) -> Result<Self::Record> {
        Ok((*self.attributes.lock()).into())
    }

    fn restore(record: Self::Record, _: &mut Loader) -> Result<Arc<Self>> {
        Ok(Self::new(record.restore()?))
    }
}

#[derive(Serialize, Deserialize)]
pub struct EmptyFsRecord {
    root: Ref,
}

impl Save for EmptyFs {
    const KIND: &'static str = "rootfs";
    type Record = EmptyFsRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        Ok(EmptyFsRecord { root: self.0.clone().save(saver)? })
    }

    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        Ok(Arc::new(Self(super::restore_inode(record.root, loader)?)))
    }
}
