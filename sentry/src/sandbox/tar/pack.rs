//! Writes a tree, or a layer's changes, as a tar stream.

use super::stream::Output;
use super::{Failure, Outcome};
use crate::archive::{self, END, Entry, Kind, join};
use crate::base::Charge;
use crate::fs::tmpfs::{Change, Tmpfs};
use crate::kernel::prelude::*;
use crate::sandbox::files::{CHUNK_SIZE, open_regular, yield_now};
use crate::vfs::{self, Access, Attributes, FileOps, Inode, InodeId, Io, LinkTarget, Lookup, VfsPath};
use abi::file::{FileKind, OpenFlags, PATH_MAX};
use hashbrown::HashMap;
use std::os::fd::OwnedFd;

/// What a name that is kept is charged beyond its length.
const NAME_COST: usize = 64;
const WHITEOUT: &[u8] = b".wh.";

struct Packer<'a> {
    task: &'a Task,
    output: Output,
    /// The first path of each file that has several.
    first_paths: HashMap<InodeId, Vec<u8>>,
    charge: Charge,
    buffer: Vec<u8>,
}

impl<'a> Packer<'a> {
    fn new(task: &'a Task, sink: OwnedFd) -> Self {
        let (output, charge) = (Output::new(sink), task.budget().open());
        Self { task, output, first_paths: HashMap::new(), charge, buffer: vec![0; CHUNK_SIZE] }
    }

    /// The entry of a file that is not a socket, without its extended attributes.
    fn describe(&mut self, path: &[u8], inode: &dyn Inode) -> SysResult<Entry> {
        let Attributes { id, kind, permissions, links, rdev, size, modified, .. } = inode.attributes()?;
        let has_links = kind != FileKind::Directory && links > 1;
        let kind = match (self.first_paths.get(&id), kind) {
            (Some(first), _) if has_links => Kind::HardLink(first.clone()),
            (_, FileKind::Regular) => Kind::Regular(size),
            (_, FileKind::Directory) => Kind::Directory,
            (_, FileKind::Symlink) => Kind::Symlink(match inode.link_target(self.task)? {
                LinkTarget::Path(target) => target,
                LinkTarget::Jump(location) => location.path(self.task),
            }),
            _ => Kind::Special(kind, rdev),
        };
        if has_links && !matches!(kind, Kind::HardLink(_)) {
            if !self.charge.resize(self.charge.bytes() + (path.len() + NAME_COST) as u64) {
                return err(ENOMEM);
            }
            self.first_paths.insert(id, path.into());
        }
        Ok(Entry {
            uid: permissions.uid,
            gid: permissions.gid,
            modified,
            ..Entry::new(path, kind, permissions.mode)
        })
    }

    /// `shown` is the file's path in an error's message.
    async fn put(&mut self, entry: &Entry, file: Option<&dyn FileOps>, shown: &[u8]) -> Outcome {
        self.output.write(&entry.encode()).await?;
        let mut offset = 0;
        while offset < entry.size() {
            let Some(Io::Content(content)) = file.map(FileOps::io) else {
                return Err(Failure::at(shown)(EINVAL));
            };
            let room = &mut self.buffer[..(entry.size() - offset).min(CHUNK_SIZE as u64) as usize];
            let count = content.read_at(self.task, offset, &mut &mut *room).map_err(Failure::at(shown))?;
            if count == 0 {
                return Err(Failure::new(EIO, shown, "it ended before its size"));
            }
            self.output.write(&room[..count]).await?;
            offset += count as u64;
        }
        Ok(self.output.write(&END[..archive::padding(offset)]).await?)
    }

    async fn finish(mut self) -> Outcome<u64> {
        self.output.write(&END).await?;
        Ok(self.output.flush().await?)
    }

    /// Adds one file of the tree that processes see. `name` leads to it from the working directory.
    async fn add(&mut self, name: &[u8], location: &VfsPath, path: &[u8], shown: &[u8]) -> Outcome {
        let (task, failure) = (self.task, Failure::at(shown));
        if matches!(location.kind(), FileKind::Socket | FileKind::Anonymous) {
            return Ok(());
        }
        let file = match location.kind() {
            FileKind::Regular => {
                Some(open_regular(task, name, OpenFlags::empty(), 0).await.map_err(&failure)?)
            }
            _ => None,
        };
        // A guest may have replaced the file since it was looked up.
        let location = file.as_ref().map_or(location, |file| &file.location);
        let mut entry = self.describe(path, &**location.inode()).map_err(&failure)?;
        let names = vfs::xattr::list(task, location).map(|names| {
            names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(Vec::from).collect()
        });
        add_xattrs(&mut entry, names, |name| vfs::xattr::get(task, location, name)).map_err(&failure)?;
        self.put(&entry, file.as_ref().map(|file| file.ops()), shown).await
    }
}

fn add_xattrs(
    entry: &mut Entry,
    names: SysResult<Vec<Vec<u8>>>,
    get: impl Fn(&[u8]) -> SysResult<Vec<u8>>,
) -> SysResult<()> {
    let mut names = match names {
        _ if matches!(entry.kind, Kind::HardLink(_)) => return Ok(()),
        Err(EOPNOTSUPP) => return Ok(()),
        names => names?,
    };
    names.sort_unstable();
    let mut total = 0;
    // The label belongs to the host that the file is on.
    for name in names.into_iter().filter(|name| name != b"security.selinux") {
        let value = match get(&name) {
            Err(ENODATA | EOPNOTSUPP) => continue,
            value => value?,
        };
        total += name.len() + value.len() + NAME_COST;
        if total > archive::MAX_EXTENSIONS as usize / 2 {
            return err(E2BIG);
        }
        entry.xattrs.push((name, value));
    }
    Ok(())
}

struct OpenDirectory {
    location: VfsPath,
    /// From the top of the tree.
    path: Vec<u8>,
    /// Last first.
    names: Vec<Box<[u8]>>,
    _charge: Charge,
}

impl OpenDirectory {
    fn new(task: &Task, location: VfsPath, path: Vec<u8>) -> SysResult<Self> {
        let mut names = Vec::<Box<[u8]>>::new();
        // What proc and sysfs generate has no size, and may have no end.
        if location.mount().fs().is_stored() {
            location.check_access(task, Access::READ)?;
            let entries = location.inode().as_directory().or_errno(ENOTDIR)?.list(task)?;
            names.extend(entries.iter().map(|entry| entry.name.clone()));
        }
        names.sort_unstable_by(|a, b| b.cmp(a));
        let cost = path.len() + names.iter().map(|name| name.len() + NAME_COST).sum::<usize>();
        Ok(Self { location, path, names, _charge: task.budget().charge(cost as u64).or_errno(ENOMEM)? })
    }
}

pub async fn archive(task: &Task, top: &[u8], name: &[u8], follow: bool, sink: OwnedFd) -> Outcome<u64> {
    let lookup = if follow { Lookup::empty() } else { Lookup::NO_FOLLOW };
    let location = vfs::resolve(task, Fd::CWD, top, lookup).map_err(Failure::at(top))?;
    if !location.mount().fs().is_stored() {
        return Err(Failure::new(EINVAL, top, "it is on a file system that stores no files"));
    }
    let mut packer = Packer::new(task, sink);
    if !name.is_empty() {
        packer.add(top, &location, name, top).await?;
    }
    // Not the call stack, which a guest's directories could overflow.
    let mut open = Vec::new();
    if location.is_directory() || name.is_empty() {
        open.push(OpenDirectory::new(task, location, Vec::new()).map_err(Failure::at(top))?);
    }
    while let Some(directory) = open.last_mut() {
        let Some(child) = directory.names.pop() else {
            open.pop();
            continue;
        };
        let inner = join(&directory.path, &child);
        let (path, shown) = (join(name, &inner), [top.strip_suffix(b"/").unwrap_or(top), &inner].join(&b'/'));
        let found = task.fs().change_directory(task, directory.location.clone());
        let location = match found.and_then(|()| vfs::resolve(task, Fd::CWD, &child, Lookup::NO_FOLLOW)) {
            Err(ENOENT) => continue,
            _ if path.len() >= PATH_MAX - 1 => return Err(Failure::at(&shown)(ENAMETOOLONG)),
            found => found.map_err(Failure::at(&shown))?,
        };
        packer.add(&child, &location, &path, &shown).await?;
        if location.is_directory() {
            open.push(OpenDirectory::new(task, location, inner).map_err(Failure::at(&shown))?);
        }
    }
    packer.finish().await
}

/// Splits a path after its last slash.
fn split_name(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1))
}

pub async fn changes(task: &Task, top: &[u8], sink: OwnedFd) -> Outcome<u64> {
    task.credentials().require(Caps::DAC_READ_SEARCH)?;
    let location = vfs::resolve(task, Fd::CWD, top, Lookup::empty()).map_err(Failure::at(top))?;
    let layer =
        Tmpfs::layer_at(&location).map_err(|errno| Failure::new(errno, top, "no layer is mounted there"))?;
    let (mut changes, mut packer) = (layer.changes()?, Packer::new(task, sink));
    let absolute = |path: &[u8]| [top.strip_suffix(b"/").unwrap_or(top), path].join(&b'/');
    let mut steps = 0_u64;
    while changes.advance().map_err(|errno| Failure::at(&absolute(changes.path()))(errno))? {
        while let Some(change) = changes.take() {
            match change {
                Change::Removed(path) => {
                    let (directory, name) = split_name(&path);
                    let whiteout = Entry::new([directory, WHITEOUT, name].concat(), Kind::Regular(0), 0o600);
                    packer.put(&whiteout, None, b"").await?;
                }
                Change::Present(path, inode) => {
                    add_change(&mut packer, &path, inode, &absolute(&path)).await?
                }
            }
        }
        // A search for hard links can go on for long with nothing to write.
        steps += 1;
        if steps.is_multiple_of(256) {
            yield_now().await;
        }
    }
    packer.finish().await
}

async fn add_change(packer: &mut Packer<'_>, path: &[u8], inode: Arc<dyn Inode>, shown: &[u8]) -> Outcome {
    if split_name(path).1.starts_with(WHITEOUT) {
        return Err(Failure::new(EINVAL, shown, "an image cannot hold a name that starts with .wh."));
    }
    let mut entry = packer.describe(path, &*inode).map_err(Failure::at(shown))?;
    // As in Docker's layers.
    entry.modified.nanos = 0;
    if let Some(xattrs) = inode.as_xattrs() {
        let get = |name: &[u8]| match name {
            abi::acl::ACCESS_NAME => Ok(vfs::acl::of(&*inode, name)?.or_errno(ENODATA)?.encode()),
            _ => xattrs.get(name),
        };
        add_xattrs(&mut entry, xattrs.names(), get).map_err(Failure::at(shown))?;
    }
    let file = (entry.size() > 0).then(|| inode.open(packer.task, OpenFlags::NOATIME));
    let file = file.transpose().map_err(Failure::at(shown))?;
    packer.put(&entry, file.as_deref(), shown).await
}
