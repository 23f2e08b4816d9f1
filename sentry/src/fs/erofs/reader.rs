//! Reads an image's files by path, with no kernel. It serves what must be known before a sandbox boots, such as the ids
//! of a named user.

use super::index::{Index, IndexInode};
use crate::config::ImageFiles;
use abi::errno::*;
use abi::file::FileKind;
use std::os::fd::OwnedFd;

/// As Linux's `MAXSYMLINKS`.
const MAX_LINKS: usize = 40;

/// It parses hostile input, so use it only in a jailed process.
pub struct ImageReader<'a> {
    index: Index<'static>,
    blobs: &'a [OwnedFd],
}

impl<'a> ImageReader<'a> {
    pub fn new(files: &'a ImageFiles) -> SysResult<Self> {
        Ok(Self { index: Index::new(platform::host::map_immutable(&files.index)?)?, blobs: &files.blobs })
    }

    /// Follows symbolic links, within the image.
    fn resolve(&self, path: &[u8]) -> SysResult<IndexInode<'static>> {
        fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
            path.rsplit(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
        }
        let (root, mut pending) = (self.index.root()?, Vec::from_iter(components(path)));
        let (mut reached, mut links) = (Vec::new(), 0);
        while let Some(name) = pending.pop() {
            let directory = Some(reached.last().unwrap_or(&root)).filter(|it| it.kind == FileKind::Directory);
            let directory = directory.or_errno(ENOTDIR)?;
            if name == b".." {
                reached.pop();
                continue;
            }
            let inode = self.index.inode(self.index.lookup(directory, name)?)?;
            if inode.kind != FileKind::Symlink {
                reached.push(inode);
                continue;
            }
            links += 1;
            let target = if links > MAX_LINKS { err(ELOOP) } else { self.index.link_target(&inode) }?;
            if target.starts_with(b"/") {
                reached.clear();
            }
            pending.extend(components(target));
        }
        Ok(reached.pop().unwrap_or(root))
    }

    /// The inode number and the contents of a regular file. `EFBIG` if it is larger than `limit`.
    pub fn read(&self, path: &[u8], limit: u64) -> SysResult<(u64, Vec<u8>)> {
        let file = Some(self.resolve(path)?).filter(|it| it.kind == FileKind::Regular).or_errno(EINVAL)?;
        if file.raw.size > limit {
            return err(EFBIG);
        }
        let mut contents = vec![0; file.raw.size as usize];
        if let Some(chunk) = file.chunk()?
            && rustix::io::pread(self.blobs.get(chunk.blob).or_errno(EIO)?, &mut contents, chunk.start)?
                < contents.len()
        {
            return err(EIO);
        }
        Ok((file.nid, contents))
    }

    /// The names in a directory.
    pub fn list(&self, path: &[u8]) -> SysResult<Vec<&[u8]>> {
        let directory = Some(self.resolve(path)?).filter(|it| it.kind == FileKind::Directory);
        Ok(self.index.list(&directory.or_errno(ENOTDIR)?)?.into_iter().map(|entry| entry.name).collect())
    }
}
