//! /dev: its initial nodes, and the character devices other than terminals.

use super::tmpfs::{MemoryFiles, Tmpfs};
use crate::base::{Sink, Source, with_scratch};
use crate::checkpoint::{self, Deserialize, Loader, Ref, Saver, Serialize};
use crate::prelude::*;
use crate::vfs::{
    self, Backing, ByteStream, File, FileOps, FileSystem, Io, NewNode, Permissions, VfsCaller, VfsPath,
};
use abi::file::{DeviceId, FileKind, OpenFlags};
use rustix::rand::{GetRandomFlags, getrandom};

const NULL: DeviceId = DeviceId::new(1, 3);
const ZERO: DeviceId = DeviceId::new(1, 5);
const FULL: DeviceId = DeviceId::new(1, 7);
const RANDOM: DeviceId = DeviceId::new(1, 8);
const URANDOM: DeviceId = DeviceId::new(1, 9);
const TTY: DeviceId = DeviceId::new(5, 0);
const CONSOLE: DeviceId = DeviceId::new(5, 1);

/// `RNDGETENTCNT`, and what it says of a pool that is ready.
const GET_ENTROPY_COUNT: u32 = 0x8004_5200;
pub const POOL_BITS: i32 = 256;

const fn root_owned(mode: u32) -> Permissions {
    Permissions { mode, uid: 0, gid: 0 }
}

const fn device_node(device: DeviceId) -> NewNode<'static> {
    NewNode::Special(FileKind::CharDevice, device)
}

pub fn new(files: &MemoryFiles) -> SysResult<Arc<Tmpfs>> {
    let fs = Tmpfs::new(files, root_owned(0o755), None)?;
    let root = fs.root();
    let directory = root.as_directory().or_errno(ENOTDIR)?;
    for (name, node, mode) in [
        ("null", device_node(NULL), 0o666),
        ("zero", device_node(ZERO), 0o666),
        ("full", device_node(FULL), 0o666),
        ("random", device_node(RANDOM), 0o666),
        ("urandom", device_node(URANDOM), 0o666),
        ("tty", device_node(TTY), 0o666),
        ("pts", NewNode::Directory, 0o755),
        ("shm", NewNode::Directory, 0o1777),
        ("ptmx", NewNode::Symlink(b"pts/ptmx"), 0o777),
        ("fd", NewNode::Symlink(b"/proc/self/fd"), 0o777),
        ("stdin", NewNode::Symlink(b"/proc/self/fd/0"), 0o777),
        ("stdout", NewNode::Symlink(b"/proc/self/fd/1"), 0o777),
        ("stderr", NewNode::Symlink(b"/proc/self/fd/2"), 0o777),
    ] {
        directory.create(name.as_bytes(), node, root_owned(mode))?;
    }
    Ok(fs)
}

/// Gives /dev a node for the first process's terminal, if it can have one.
pub fn add_console(task: &dyn VfsCaller) {
    if let Ok(dev) = vfs::resolve(task, Fd::CWD, b"/dev", vfs::Lookup::empty())
        && let Some(directory) = dev.inode().as_directory()
    {
        let owner = Permissions { uid: task.credentials().uid.fs, ..root_owned(0o620) };
        let _ = directory.create(b"console", device_node(CONSOLE), owner);
    }
}

/// A file system that is only a null device, to mount over a file.
pub fn null_device_fs(files: &MemoryFiles) -> SysResult<Arc<Tmpfs>> {
    Tmpfs::with_root(files, device_node(NULL), root_owned(0o666), None)
}

/// /dev/null, whether or not it is mounted.
pub fn open_null(files: &MemoryFiles, task: &dyn VfsCaller) -> Arc<File> {
    let is_null = |found: &VfsPath| found.inode().attributes().is_ok_and(|node| node.rdev == NULL);
    let mounted = vfs::resolve(task, Fd::CWD, b"/dev/null", vfs::Lookup::empty()).ok().filter(is_null);
    let location = mounted.unwrap_or_else(|| {
        let made = null_device_fs(files).map(|fs| fs.root());
        let inode = made.unwrap_or_else(|_| vfs::detached_inode(task, FileKind::CharDevice));
        VfsPath::detached(task.vfs(), inode, "/dev/null".into())
    });
    File::new(location, OpenFlags::RDWR | OpenFlags::LARGEFILE, Box::new(Device::Null))
}

/// The driver of the devices with major number 1, which Linux calls `mem`.
pub struct MemDevices;

impl vfs::CharDriver for MemDevices {
    fn open(
        &self,
        _: &dyn VfsCaller,
        _: &VfsPath,
        device: DeviceId,
        _: OpenFlags,
    ) -> SysResult<Option<Box<dyn FileOps>>> {
        Ok(Some(Box::new(match device {
            NULL => Device::Null,
            ZERO => Device::Zero,
            FULL => Device::Full,
            RANDOM | URANDOM => Device::Random,
            _ => return Ok(None),
        })))
    }
}

const KIND: &str = "mem_device";

impl vfs::Restorer for MemDevices {
    fn file_ops(
        &self,
        number: Ref,
        _: (&VfsPath, OpenFlags),
        loader: &mut Loader,
    ) -> checkpoint::Result<Option<Box<dyn FileOps>>> {
        let device = (loader.kind(number)? == KIND).then(|| loader.record::<Device>(number, KIND));
        Ok(device.transpose()?.map(|device| Box::new(device) as _))
    }
}

/// It is its own record.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Device {
    Null,
    Zero,
    Full,
    Random,
}

impl FileOps for Device {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        saver.record(KIND, self)
    }

    fn io(&self) -> Io<'_> {
        Io::Stream(self)
    }

    fn ioctl(&self, task: &dyn VfsCaller, _: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        match (self, request) {
            (Self::Random, GET_ENTROPY_COUNT) => task.write(argument.cast(), &POOL_BITS).map(|()| 0),
            (Self::Random, _) => err(EINVAL),
            _ => err(ENOTTY),
        }
    }

    fn backing(&self, _: bool) -> SysResult<Backing> {
        if *self == Self::Zero { Ok(Backing::Anonymous) } else { err(ENODEV) }
    }
}

impl ByteStream for Device {
    fn read(&self, task: &dyn VfsCaller, _: &File, sink: &mut dyn Sink) -> SysResult<usize> {
        if *self == Self::Null {
            return Ok(0);
        }
        with_scratch(sink.free_space(), |buffer| {
            buffer.fill(0);
            let mut done = 0;
            while sink.free_space() > 0 && (done == 0 || !task.is_interrupted()) {
                let mut count = sink.free_space().min(buffer.len());
                if *self == Self::Random {
                    count = getrandom(&mut buffer[..count], GetRandomFlags::empty())?;
                }
                match sink.put(&buffer[..count]) {
                    Ok(count) => done += count,
                    Err(error) if done == 0 => return Err(error),
                    Err(_) => break,
                }
            }
            Ok(done)
        })
    }

    fn write(&self, _: &dyn VfsCaller, _: &File, source: &mut dyn Source) -> SysResult<usize> {
        if *self == Self::Full {
            return err(ENOSPC);
        }
        let count = source.remaining();
        source.advance(count);
        Ok(count)
    }

    fn ignores_seeks(&self) -> bool {
        true
    }
}
