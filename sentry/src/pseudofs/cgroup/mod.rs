//! cgroup2: the files of `kernel::cgroup`, whatever version the host has. At the root, runtimes read the sandbox's limits.

mod checkpoint;
mod controls;
mod file;

pub use checkpoint::CgroupRestorer;

use crate::auth::Credentials;
use crate::checkpoint::{Ref, Saver};
use crate::kernel::cgroup::Cgroup;
use crate::kernel::prelude::*;
use crate::vfs::{
    Access, AttributeChange, Attributes, DirEntry, Directory, FileOps, FileSystem, Inode, InodeId, NewNode,
    Permissions, Statistics, VfsPath, permission,
};
use abi::file::{DeviceId, FileKind, OpenFlags};
use abi::time::Timespec;
use controls::Control;
use hashbrown::HashMap;
use std::any::Any;

const MAGIC: u64 = 0x6367_7270;

/// /proc/cgroups. Java looks for limits only if it finds these here.
pub const CONTROLLERS: &str = "#subsys_name\thierarchy\tnum_cgroups\tenabled
cpuset\t0\t1\t1
cpu\t0\t1\t1
cpuacct\t0\t1\t1
blkio\t0\t1\t1
memory\t0\t1\t1
pids\t0\t1\t1";

struct CgroupFs {
    root: Arc<Node>,
}

/// A group's directory, or one of its files.
struct Node {
    this: Weak<Node>,
    kernel: &'static Kernel,
    id: InodeId,
    group: Arc<Cgroup>,
    control: Option<&'static Control>,
    made: Timespec,
    /// The root of a mount has none.
    parent: Option<Arc<Node>>,
    /// Those that may still be referenced, by inode number.
    children: Mutex<HashMap<u64, Weak<Node>>>,
}

/// A file system that shows what the task's cgroup namespace does.
pub fn new(task: &Task) -> Arc<dyn FileSystem> {
    let device = *task.kernel.cgroups.device.get_or_init(|| task.vfs().new_device_id());
    Arc::new(CgroupFs { root: Node::new(task.kernel, device, &task.namespaces().cgroup, None, None) })
}

/// /proc/PID/cgroup
pub fn describe(reader: &Task, task: &Task) -> Vec<u8> {
    let group = task.process.cgroup();
    let end: &[u8] = if group.state.lock().is_removed { b" (deleted)\n" } else { b"\n" };
    [b"0::", &group.path_from(&reader.namespaces().cgroup)[..], end].concat()
}

fn directory_at(location: &VfsPath) -> SysResult<&Node> {
    let node = (&**location.inode() as &dyn Any).downcast_ref::<Node>();
    node.filter(|node| node.control.is_none()).or_errno(EBADF)
}

/// The group whose directory is open as `fd`.
pub fn group_at(task: &Task, fd: Fd) -> SysResult<Arc<Cgroup>> {
    let group = directory_at(&task.files().get_any(fd)?.location)?.group.clone();
    if group.state.lock().is_removed { err(ENOENT) } else { Ok(group) }
}

/// Like `group_at`, with the checks of `CLONE_INTO_CGROUP`.
pub fn group_to_start_in(task: &Task, fd: Fd) -> SysResult<Arc<Cgroup>> {
    let (file, who) = (task.files().get_any(fd)?, task.credentials());
    let directory = directory_at(&file.location)?;
    directory.check_may_move(&who, &directory.group)?;
    directory.check_may_move(&who, &task.process.cgroup()).map(|()| directory.group.clone())
}

impl FileSystem for CgroupFs {
    fn save(self: Arc<Self>, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn name(&self) -> &'static str {
        "cgroup2"
    }

    fn root(&self) -> Arc<dyn Inode> {
        self.root.clone()
    }

    fn statistics(&self) -> SysResult<Statistics> {
        Ok(Statistics { magic: MAGIC, block_size: abi::memory::PAGE_SIZE, ..Default::default() })
    }

    fn outlives_mounts(&self) -> bool {
        true
    }
}

impl Node {
    fn new(
        kernel: &'static Kernel,
        device: DeviceId,
        group: &Arc<Cgroup>,
        control: Option<&'static Control>,
        parent: Option<Arc<Self>>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            kernel,
            id: group.inode_id(device, control.map_or("", |it| it.name)),
            group: group.clone(),
            control,
            made: crate::base::clock::file_time(),
            parent,
            children: Mutex::default(),
        })
    }

    fn child(&self, group: &Arc<Cgroup>, control: Option<&'static Control>) -> Arc<Self> {
        let new = Self::new(self.kernel, self.id.device, group, control, self.this.upgrade());
        let mut children = self.children.lock();
        if let Some(known) = children.get(&new.id.number).and_then(Weak::upgrade) {
            return known;
        }
        if children.len() == children.capacity() {
            children.retain(|_, child| child.strong_count() > 0);
            let held = children.len();
            children.reserve(held);
        }
        children.insert(new.id.number, Arc::downgrade(&new));
        new
    }

    /// The key of its permissions.
    fn file_name(&self) -> &'static str {
        self.control.map_or("", |control| control.name)
    }

    /// To move a process here from `source`, one must be able to write `cgroup.procs` of the group that holds both.
    fn check_may_move(&self, who: &Credentials, source: &Arc<Cgroup>) -> SysResult<()> {
        let common = self.group.ancestry().find(|above| source.is_within(above)).or_errno(ENOENT)?;
        let file =
            Self::new(self.kernel, self.id.device, common, Control::find(common, b"cgroup.procs"), None);
        permission::check(who, &*file, Access::WRITE)
    }

    fn controls(&self) -> impl Iterator<Item = &'static Control> {
        let (controllers, is_removed) = (self.group.controllers(), self.group.state.lock().is_removed);
        Control::all(&self.group).filter(move |it| !is_removed && controllers.contains(it.controller))
    }
}

impl Inode for Node {
    fn save(self: Arc<Self>, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn id(&self) -> InodeId {
        self.id
    }

    fn kind(&self) -> FileKind {
        if self.control.is_some() { FileKind::Regular } else { FileKind::Directory }
    }

    fn attributes(&self) -> SysResult<Attributes> {
        let links =
            if self.control.is_some() { 1 } else { 2 + self.group.state.lock().children.len() as u32 };
        let (made, new) = (self.made, Attributes::new(self.id, self.kind(), self.permissions()?));
        Ok(Attributes { links, accessed: made, modified: made, changed: made, btime: None, ..new })
    }

    fn permissions(&self) -> SysResult<Permissions> {
        let (mode, state) = (self.control.map_or(0o555, Control::mode), self.group.state.lock());
        let (uid, gid) = state.creator;
        Ok(state.permissions.get(self.file_name()).copied().unwrap_or(Permissions { mode, uid, gid }))
    }

    /// Truncation is part of opening a file for writing, and does nothing.
    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        if change.mode.or(change.uid).or(change.gid).is_some() {
            let mut attributes = self.attributes()?;
            attributes.apply(change);
            self.group.state.lock().permissions.insert(self.file_name().into(), attributes.permissions);
        }
        Ok(())
    }

    fn open(self: Arc<Self>, task: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        let control = self.control.or_errno(EISDIR)?;
        if flags.writable() && control.write.is_none() {
            return err(EACCES);
        }
        Ok(Box::new(file::ControlFile::new(self, control, task.credentials())))
    }

    fn as_directory(&self) -> Option<&dyn Directory> {
        self.control.is_none().then_some(self)
    }
}

impl Directory for Node {
    fn lookup(&self, _: &dyn VfsCaller, name: &[u8], _: &[u8]) -> SysResult<Arc<dyn Inode>> {
        if let Some(control) = self.controls().find(|control| control.name.as_bytes() == name) {
            return Ok(self.child(&self.group, Some(control)));
        }
        let group = self.group.state.lock().children.get(name).cloned().or_errno(ENOENT)?;
        Ok(self.child(&group, None))
    }

    fn list(&self, _: &dyn VfsCaller) -> SysResult<Arc<[DirEntry]>> {
        let entry = |name: &[u8], group: &Cgroup, file, kind| DirEntry {
            name: name.into(),
            number: group.inode_id(self.id.device, file).number,
            kind,
        };
        let files =
            self.controls().map(|it| entry(it.name.as_bytes(), &self.group, it.name, FileKind::Regular));
        let children = &self.group.state.lock().children;
        Ok(files.chain(children.values().map(|it| entry(&it.name, it, "", FileKind::Directory))).collect())
    }

    fn create(&self, name: &[u8], node: NewNode<'_>, permissions: Permissions) -> SysResult<Arc<dyn Inode>> {
        match node {
            NewNode::Directory if name.contains(&b'\n') => err(EINVAL),
            NewNode::Directory if Control::find(&self.group, name).is_some() => err(EEXIST),
            NewNode::Directory => {
                Ok(self.child(&self.group.make_child(self.kernel, name, permissions)?, None))
            }
            NewNode::Regular => err(EACCES),
            _ => err(EPERM),
        }
    }

    fn remove_directory(&self, name: &[u8]) -> SysResult<()> {
        self.group.remove_child(self.kernel, name)
    }
}
