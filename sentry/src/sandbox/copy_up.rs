//! Fills a new file system with a copy of the directory that it is about to cover.

use crate::kernel::prelude::*;
use crate::vfs::{AttributeChange, Inode, Io, LinkTarget, NewNode, NewTime};
use abi::file::{FileKind, OpenFlags};

const PIECE: usize = 64 << 10;

pub fn copy_directory(task: &Task, from: Arc<dyn Inode>, to: Arc<dyn Inode>) -> SysResult<()> {
    // No recursion, because the copied tree may be arbitrarily deep.
    let mut pending = vec![(from, to)];
    while let Some((from, to)) = pending.pop() {
        let (from, to) = from.as_directory().zip(to.as_directory()).or_errno(ENOTDIR)?;
        for entry in from.list(task)?.iter() {
            let original = from.lookup(task, &entry.name, b"")?;
            let (attributes, target) = (original.attributes()?, original.link_target(task));
            let node = match (attributes.kind, &target) {
                (FileKind::Regular, _) => NewNode::Regular,
                (FileKind::Directory, _) => NewNode::Directory,
                (FileKind::Symlink, Ok(LinkTarget::Path(target))) => NewNode::Symlink(target),
                (FileKind::Symlink, _) => return err(EINVAL),
                (kind, _) => NewNode::Special(kind, attributes.rdev),
            };
            let copy = to.create(&entry.name, node, attributes.permissions)?;
            match attributes.kind {
                FileKind::Directory => pending.push((original, copy)),
                FileKind::Regular => {
                    copy_contents(task, original, copy.clone())?;
                    let modified = Some(NewTime::At(attributes.modified));
                    copy.change(&AttributeChange { modified, ..Default::default() })?;
                }
                _ => {}
            }
        }
    }
    Ok(())
}

fn copy_contents(task: &Task, from: Arc<dyn Inode>, to: Arc<dyn Inode>) -> SysResult<()> {
    let (from, to) = (from.open(task, OpenFlags::empty())?, to.open(task, OpenFlags::WRONLY)?);
    let (Io::Content(from), Io::Content(to)) = (from.io(), to.io()) else { return err(EINVAL) };
    let (mut piece, mut offset) = (vec![0; PIECE], 0);
    while let count @ 1.. = from.read_at(task, offset, &mut &mut piece[..])? {
        if to.write_at(task, offset, &mut &piece[..count])? < count {
            return err(ENOSPC);
        }
        offset += count as u64;
    }
    Ok(())
}
