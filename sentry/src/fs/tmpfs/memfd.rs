//! memfd_create(2), and other tmpfs files that have no name.

use super::file::MemoryFile;
use super::node::Node;
use super::{MemoryFiles, Store};
use crate::prelude::*;
use crate::vfs::{File, NewNode, Permissions, VfsCaller, VfsPath};
use abi::file::{MAX_OFFSET, OpenFlags, Seals};

fn new_node(files: &MemoryFiles, task: &dyn VfsCaller, mode: u32) -> SysResult<Arc<Node>> {
    let who = task.credentials();
    let store = files.hidden.get_or_init(|| Arc::new(Store::new(files, None, None)));
    let permissions = Permissions { mode, uid: who.uid.fs, gid: who.gid.fs };
    let node = Node::new(store, NewNode::Regular, permissions).or_errno(ENOMEM)?;
    node.copy_up()?.update_links(|_| 0);
    Ok(node)
}

fn open(task: &dyn VfsCaller, node: Arc<Node>, label: &[u8]) -> SysResult<Arc<File>> {
    let flags = OpenFlags::RDWR | OpenFlags::LARGEFILE;
    let ops = MemoryFile::open(node.clone(), task, flags)?;
    Ok(File::new(VfsPath::labelled(task.vfs(), node, label), flags, Box::new(ops)))
}

/// memfd_create(2). One that starts with `Seals::EXEC` cannot be executed.
pub fn new_memfd(
    files: &MemoryFiles,
    task: &dyn VfsCaller,
    name: &[u8],
    seals: Seals,
) -> SysResult<Arc<File>> {
    let node = new_node(files, task, if seals.contains(Seals::EXEC) { 0o666 } else { 0o777 })?;
    node.contents().or_errno(EIO)?.write().seals = seals;
    open(task, node, &[b"/memfd:", name, b" (deleted)"].concat())
}

impl crate::vfs::SharedMemory for MemoryFiles {
    fn create(&self, task: &dyn VfsCaller, size: u64) -> SysResult<Arc<File>> {
        let node = new_node(self, task, 0o777)?;
        let reservation = node.store.space.charge(size).filter(|_| size <= MAX_OFFSET).or_errno(ENOMEM)?;
        node.contents().or_errno(EIO)?.write().reservation = Some(reservation);
        node.resize(size)?;
        open(task, node, b"/dev/zero (deleted)")
    }
}
