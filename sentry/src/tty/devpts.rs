//! /dev/pts: a node for each pty whose master is open, and `ptmx`.

use super::{MULTIPLEXER, Terminal, Terminals};
use crate::checkpoint::{self, Ref, Saver};
use crate::kernel::prelude::*;
use crate::vfs::{
    AttributeChange, Attributes, DirEntry, Directory, FileSystem, Inode, InodeId, Permissions, Statistics,
    parse_number,
};
use abi::file::{DeviceId, FileKind};

const MAGIC: u64 = 0x1cd1;
/// The group `tty`.
const TERMINAL_GROUP: Gid = 5;
const ROOT_NUMBER: u64 = 1;
const MULTIPLEXER_NUMBER: u64 = 2;
const FIRST_PTY_NUMBER: u64 = 3;

/// The attributes of a file in devpts.
pub struct Node {
    pub id: InodeId,
    attributes: Mutex<Attributes>,
}

impl Node {
    fn with(device: DeviceId, number: u64, rdev: Option<DeviceId>, permissions: Permissions) -> Self {
        let id = InodeId::new(device, number);
        let kind = if rdev.is_some() { FileKind::CharDevice } else { FileKind::Directory };
        let attributes =
            Attributes { rdev: rdev.unwrap_or_default(), ..Attributes::new(id, kind, permissions) };
        Self::of(attributes)
    }

    pub fn of(attributes: Attributes) -> Self {
        Self { id: attributes.id, attributes: Mutex::new(attributes) }
    }

    /// For a new pty, in the instance with this device number.
    pub fn new(task: &Task, instance: DeviceId, number: u32) -> Self {
        let permissions = Permissions { mode: 0o620, uid: task.credentials().uid.fs, gid: TERMINAL_GROUP };
        let device = DeviceId::new(super::SLAVE_MAJOR, number);
        Self::with(instance, FIRST_PTY_NUMBER + u64::from(number), Some(device), permissions)
    }
}

/// A file in devpts.
trait Entry: checkpoint::Save {
    fn node(&self) -> &Node;

    fn directory(&self) -> Option<&dyn Directory> {
        None
    }
}

impl<T: Entry> Inode for T {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn id(&self) -> InodeId {
        self.node().id
    }

    fn kind(&self) -> FileKind {
        self.node().attributes.lock().kind
    }

    fn attributes(&self) -> SysResult<Attributes> {
        Ok(*self.node().attributes.lock())
    }

    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        self.node().attributes.lock().apply(change);
        Ok(())
    }

    fn as_directory(&self) -> Option<&dyn Directory> {
        self.directory()
    }
}

impl Entry for Node {
    fn node(&self) -> &Node {
        self
    }
}

impl Entry for Terminal {
    fn node(&self) -> &Node {
        &self.node
    }
}

pub(super) struct Root {
    pub(super) node: Node,
    pub(super) multiplexer: Arc<Node>,
}

impl Entry for Root {
    fn node(&self) -> &Node {
        &self.node
    }

    fn directory(&self) -> Option<&dyn Directory> {
        Some(self)
    }
}

impl Directory for Root {
    fn lookup(&self, task: &dyn VfsCaller, name: &[u8], _ahead: &[u8]) -> SysResult<Arc<dyn Inode>> {
        let task = Task::of(task);
        if name == b"ptmx" {
            return Ok(self.multiplexer.clone());
        }
        let pty = parse_number(name).and_then(|number| Terminals::of(task).find(number));
        Ok(pty.filter(|pty| pty.node.id.device == self.node.id.device).or_errno(ENOENT)?)
    }

    fn list(&self, task: &dyn VfsCaller) -> SysResult<Arc<[DirEntry]>> {
        let task = Task::of(task);
        let entry = |name: &str, number| DirEntry {
            name: name.as_bytes().into(),
            number,
            kind: FileKind::CharDevice,
        };
        let ptys = Terminals::of(task)
            .all()
            .into_iter()
            .filter(|pty| pty.node.id.device == self.node.id.device)
            .map(|pty| entry(&pty.number.to_string(), pty.node.id.number));
        Ok(ptys.chain([entry("ptmx", MULTIPLEXER_NUMBER)]).collect())
    }
}

pub(super) struct DevPts(pub Arc<Root>);

impl FileSystem for DevPts {
    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&self.0))
    }

    fn name(&self) -> &'static str {
        "devpts"
    }

    fn root(&self) -> Arc<dyn Inode> {
        self.0.clone()
    }

    fn options(&self) -> String {
        format!(",gid={TERMINAL_GROUP},mode=620,ptmxmode=666")
    }

    fn statistics(&self) -> SysResult<Statistics> {
        Ok(Statistics { magic: MAGIC, block_size: 4096, ..Default::default() })
    }
}

impl Terminals {
    /// The device number of the sandbox's own /dev/pts.
    pub fn first_instance(&self) -> DeviceId {
        *self.device.lock()
    }

    /// The instance that a `ptmx` makes ptys in.
    pub(super) fn instance_of(&self, multiplexer: &dyn Inode) -> DeviceId {
        if (multiplexer as &dyn std::any::Any).is::<Node>() {
            multiplexer.id().device
        } else {
            self.first_instance()
        }
    }
}

/// A devpts that shows the ptys of one instance. All instances draw on one pool of numbers.
pub fn new_devpts(instance: DeviceId) -> Arc<dyn FileSystem> {
    let node =
        |number, device, mode| Node::with(instance, number, device, Permissions { mode, uid: 0, gid: 0 });
    let multiplexer = Arc::new(node(MULTIPLEXER_NUMBER, Some(MULTIPLEXER), 0o666));
    Arc::new(DevPts(Arc::new(Root { node: node(ROOT_NUMBER, None, 0o755), multiplexer })))
}
