//! Creating, removing and renaming directory entries.

use super::dentry::same_inode;
use super::landlock::files::{self as landlock, Move, to_make, to_remove};
use super::walk::{Last, resolve_parent};
use super::*;
use crate::vfs::VfsCaller;
use abi::file::{DeviceId, FileKind, InodeFlags, InotifyMask, NAME_MAX};
use abi::landlock::AccessFs;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// A name in a directory, which may or may not be taken.
struct Entry<'a> {
    parent: VfsPath,
    last: Last<'a>,
}

fn as_directory(location: &VfsPath) -> SysResult<&dyn Directory> {
    location.inode().as_directory().or_errno(ENOTDIR)
}

fn is_directory(inode: &Arc<dyn Inode>) -> bool {
    inode.kind() == FileKind::Directory
}

impl<'a> Entry<'a> {
    fn find(task: &dyn VfsCaller, at: Fd, path: &'a [u8]) -> SysResult<Self> {
        resolve_parent(task, at, path).map(|(parent, last)| Self { parent, last })
    }

    /// `EEXIST` if the name is taken.
    fn find_vacant(task: &dyn VfsCaller, at: Fd, path: &'a [u8], for_directory: bool) -> SysResult<Self> {
        let entry = Self::find(task, at, path)?;
        if !entry.last.is_plain() || entry.occupant(task)?.is_some() {
            return err(EEXIST);
        }
        if entry.last.trailing_slash && !for_directory { err(ENOENT) } else { Ok(entry) }
    }

    /// The inode that has this name, underneath any mount.
    fn occupant(&self, task: &dyn VfsCaller) -> SysResult<Option<Arc<dyn Inode>>> {
        if self.last.name.len() > NAME_MAX {
            return err(ENAMETOOLONG);
        }
        match as_directory(&self.parent)?.lookup(task, self.last.name, b"") {
            Err(ENOENT) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Checks that the task may remove this entry of `victim`, which must be of the expected file type.
    fn check_removal(&self, task: &dyn VfsCaller, victim: &Arc<dyn Inode>, directory: bool) -> SysResult<()> {
        permission::check_removal(&task.credentials(), &**self.parent.inode(), &**victim)?;
        match (directory, is_directory(victim)) {
            (true, false) => err(ENOTDIR),
            (false, true) => err(EISDIR),
            _ => Ok(()),
        }
    }

    fn check_creation(&self, task: &dyn VfsCaller) -> SysResult<()> {
        if self.parent.dentry.is_deleted() {
            return err(ENOENT);
        }
        self.parent.check_access(task, Access::WRITE | Access::EXECUTE)
    }

    fn check_uncovered(&self, task: &dyn VfsCaller) -> SysResult<()> {
        match self.parent.dentry.child(self.last.name) {
            Some(dentry) if task.fs().namespace().covers(&dentry) => err(EBUSY),
            _ => Ok(()),
        }
    }

    fn report(&self, task: &dyn VfsCaller, what: InotifyMask, inode: &Arc<dyn Inode>, cookie: u32) {
        task.vfs().watches.entry_changed(&**self.parent.inode(), self.last.name, what, &**inode, cookie);
    }

    /// Records that `victim` has lost the name.
    fn forget(&self, task: &dyn VfsCaller, victim: &Arc<dyn Inode>) {
        let dentry = self.parent.dentry.take_child(self.last.name, victim);
        if let Some(dentry) = &dentry {
            dentry.mark_deleted();
        }
        task.vfs().watches.unlinked(&**victim, dentry.as_deref());
    }
}

/// Makes a file under a name that was found to be free.
pub(super) fn create_in(
    task: &dyn VfsCaller,
    parent: &VfsPath,
    name: &[u8],
    node: NewNode,
    mode: u32,
) -> SysResult<VfsPath> {
    create_with(task, parent, name, node, mode, |permissions| {
        as_directory(parent)?.create(name, node, permissions)
    })
}

fn create_with(
    task: &dyn VfsCaller,
    parent: &VfsPath,
    name: &[u8],
    node: NewNode,
    mode: u32,
    make: impl FnOnce(Permissions) -> SysResult<Arc<dyn Inode>>,
) -> SysResult<VfsPath> {
    parent.mount.check_writable()?;
    if parent.dentry.is_deleted() {
        return err(ENOENT);
    }
    landlock::check(&task.credentials(), parent, to_make(node.kind()))?;
    let permissions = permission::for_new_file(task, &**parent.inode(), node.kind(), mode)?;
    // Anyone may create an overlayfs whiteout device.
    if let NewNode::Special(kind @ (FileKind::CharDevice | FileKind::BlockDevice), device) = node
        && (kind, device) != (FileKind::CharDevice, DeviceId::default())
    {
        task.credentials().require(Caps::MKNOD)?;
        task.check_device(kind, device, abi::bpf::DEVCG_ACC_MKNOD)?;
    }
    let inode = make(permissions)?;
    task.vfs().watches.entry_changed(&**parent.inode(), name, InotifyMask::CREATE, &*inode, 0);
    Ok(parent.child(name, inode))
}

/// mkdirat(2), mknodat(2) and symlinkat(2), with the umask applied.
pub fn create(task: &dyn VfsCaller, at: Fd, path: &[u8], node: NewNode, mode: u32) -> SysResult<VfsPath> {
    let entry = Entry::find_vacant(task, at, path, node.kind() == FileKind::Directory)?;
    create_in(task, &entry.parent, entry.last.name, node, mode)
}

/// mknodat(2) for a FIFO or a socket, with the umask applied.
pub fn make_node(task: &dyn VfsCaller, at: Fd, path: &[u8], kind: FileKind, mode: u32) -> SysResult<VfsPath> {
    create(task, at, path, NewNode::Special(kind, DeviceId::default()), mode)
}

/// The file for bind(2) of a stream socket. Where sockets are shared, it comes with the gofer's channel for it.
pub fn make_stream_socket(task: &dyn VfsCaller, path: &[u8]) -> SysResult<(VfsPath, Option<OwnedFd>)> {
    let (entry, mut channel) = (Entry::find_vacant(task, Fd::CWD, path, false)?, None);
    let (parent, name) = (&entry.parent, entry.last.name);
    let node = NewNode::Special(FileKind::Socket, DeviceId::default());
    let make = |permissions| match parent.inode().as_shared_sockets() {
        Some(shared) => shared.bind(name, permissions).map(|(inode, fd)| {
            channel = Some(fd);
            inode
        }),
        None => as_directory(parent)?.create(name, node, permissions),
    };
    Ok((create_with(task, parent, name, node, 0o777, make)?, channel))
}

pub fn link(task: &dyn VfsCaller, source: &VfsPath, at: Fd, path: &[u8]) -> SysResult<()> {
    let entry = Entry::find_vacant(task, at, path, false)?;
    entry.parent.mount.check_writable()?;
    if !Arc::ptr_eq(&source.mount, &entry.parent.mount) {
        return err(EXDEV);
    }
    let from = VfsPath {
        mount: source.mount.clone(),
        dentry: source.dentry.parent().unwrap_or(source.dentry.clone()),
    };
    let link = Move {
        file: source.inode(),
        from: (&from, AccessFs::empty()),
        to: (&entry.parent, to_make(source.kind())),
    };
    landlock::check_moves(&task.credentials(), &[link])?;
    entry.check_creation(task)?;
    permission::forbid(&**source.inode(), InodeFlags::PROTECTING)?;
    if source.is_directory() {
        return err(EPERM);
    }
    let (inode, dentry) = (source.inode(), &source.dentry);
    if dentry.is_deleted() && !dentry.awaits_name.load(Relaxed) && inode.attributes()?.links == 0 {
        return err(ENOENT);
    }
    as_directory(&entry.parent)?.link(entry.last.name, inode)?;
    dentry.awaits_name.store(false, Relaxed);
    task.vfs().watches.notify_inode(&**inode, InotifyMask::ATTRIB);
    entry.report(task, InotifyMask::CREATE, inode, 0);
    Ok(())
}

/// rmdir(2) if `directory`, or else unlink(2).
pub fn remove(task: &dyn VfsCaller, at: Fd, path: &[u8], directory: bool) -> SysResult<()> {
    let entry = Entry::find(task, at, path)?;
    match entry.last.name {
        b"" | b"." | b".." if !directory => return err(EISDIR),
        b"" => return err(EBUSY),
        b"." => return err(EINVAL),
        b".." => return err(ENOTEMPTY),
        _ => entry.parent.mount.check_writable()?,
    }
    let victim = entry.occupant(task)?.or_errno(ENOENT)?;
    if entry.last.trailing_slash && !directory {
        return err(if is_directory(&victim) { EISDIR } else { ENOTDIR });
    }
    landlock::check(&task.credentials(), &entry.parent, to_remove(directory))?;
    entry.check_removal(task, &victim, directory)?;
    entry.check_uncovered(task)?;
    let parent = as_directory(&entry.parent)?;
    if directory { parent.remove_directory(entry.last.name) } else { parent.unlink(entry.last.name) }?;
    entry.forget(task, &victim);
    entry.report(task, InotifyMask::DELETE, &victim, 0);
    Ok(())
}

/// renameat2(2), from and to a starting directory and a path.
pub fn rename(task: &dyn VfsCaller, from: (Fd, &[u8]), to: (Fd, &[u8]), mode: RenameMode) -> SysResult<()> {
    let (from, to) = (Entry::find(task, from.0, from.1)?, Entry::find(task, to.0, to.1)?);
    if !Arc::ptr_eq(&from.parent.mount, &to.parent.mount) {
        return err(EXDEV);
    }
    if !from.last.is_plain() || !to.last.is_plain() {
        return err(if from.last.is_plain() && mode == RenameMode::NoReplace { EEXIST } else { EBUSY });
    }
    from.parent.mount.check_writable()?;
    let vfs = task.vfs();
    let exchange = mode == RenameMode::Exchange;
    let guard = (from.parent != to.parent).then(|| vfs.reparenting.lock());
    let moved = from.occupant(task)?.or_errno(ENOENT)?;
    let target = to.occupant(task)?;
    check_rename_shape((&from, &moved), (&to, target.as_ref()), mode)?;
    check_rename_in_domain(task, (&from.parent, &moved), (&to.parent, target.as_ref()), exchange)?;
    if target.as_ref().is_some_and(|target| target.id() == moved.id()) {
        return Ok(());
    }
    check_rename_rights(task, (&from, &moved), (&to, target.as_ref()), exchange)?;
    as_directory(&from.parent)?.rename(from.last.name, to.parent.inode(), to.last.name, mode)?;

    vfs.renames.fetch_add(1, SeqCst);
    // `Dentry::follow_host_rename` may be moving the same directory.
    let _guard = guard.or_else(|| (exchange || is_directory(&moved)).then(|| vfs.reparenting.lock()));
    let announce = |from: &Entry, to: &Entry, inode: &Arc<dyn Inode>| {
        let cookie = vfs.watches.new_cookie();
        from.report(task, InotifyMask::MOVED_FROM, inode, cookie);
        to.report(task, InotifyMask::MOVED_TO, inode, cookie);
        vfs.watches.notify_inode(&**inode, InotifyMask::MOVE_SELF);
    };
    let moved_dentry = from.parent.dentry.take_child(from.last.name, &moved);
    announce(&from, &to, &moved);
    match &target {
        Some(target) if exchange => {
            if let Some(dentry) = to.parent.dentry.take_child(to.last.name, target) {
                dentry.move_to(&from.parent.dentry, from.last.name);
            }
            announce(&to, &from, target);
        }
        Some(target) => to.forget(task, target),
        None => {}
    }
    if let Some(dentry) = moved_dentry {
        dentry.move_to(&to.parent.dentry, to.last.name);
    }
    Ok(())
}

fn check_rename_shape(
    (from, moved): (&Entry, &Arc<dyn Inode>),
    (to, target): (&Entry, Option<&Arc<dyn Inode>>),
    mode: RenameMode,
) -> SysResult<()> {
    let ends_up_at_target = match (mode, target) {
        (RenameMode::NoReplace, Some(_)) => return err(EEXIST),
        (RenameMode::Exchange, target) => target.or_errno(ENOENT)?,
        _ => moved,
    };
    if from.last.trailing_slash && !is_directory(moved)
        || to.last.trailing_slash && !is_directory(ends_up_at_target)
    {
        return err(ENOTDIR);
    }
    if to.parent.dentry.is_within(moved) {
        return err(EINVAL);
    }
    if target.is_some_and(|target| from.parent.dentry.is_within(target)) {
        return err(if mode == RenameMode::Exchange { EINVAL } else { ENOTEMPTY });
    }
    Ok(())
}

fn check_rename_in_domain(
    task: &dyn VfsCaller,
    (from, moved): (&VfsPath, &Arc<dyn Inode>),
    (to, target): (&VfsPath, Option<&Arc<dyn Inode>>),
    exchange: bool,
) -> SysResult<()> {
    let replaces = target.map_or(AccessFs::empty(), |it| to_remove(is_directory(it)));
    let forth = Move {
        file: moved,
        from: (from, to_remove(is_directory(moved))),
        to: (to, to_make(moved.kind()) | replaces),
    };
    match target.filter(|_| exchange) {
        Some(file) => {
            let back = Move { file, from: (to, replaces), to: (from, to_make(file.kind())) };
            landlock::check_moves(&task.credentials(), &[forth, back])
        }
        None => landlock::check_moves(&task.credentials(), &[forth]),
    }
}

fn check_rename_rights(
    task: &dyn VfsCaller,
    (from, moved): (&Entry, &Arc<dyn Inode>),
    (to, target): (&Entry, Option<&Arc<dyn Inode>>),
    exchange: bool,
) -> SysResult<()> {
    from.check_removal(task, moved, is_directory(moved))?;
    match target {
        Some(target) => {
            to.check_removal(task, target, is_directory(if exchange { target } else { moved }))?
        }
        None => to.check_creation(task)?,
    }
    if !same_inode(from.parent.inode(), to.parent.inode()) {
        // A directory that changes its parent has its `..` rewritten.
        for inode in
            [Some(moved), target.filter(|_| exchange)].into_iter().flatten().filter(|it| is_directory(it))
        {
            permission::check(&task.credentials(), &**inode, Access::WRITE)?;
        }
    }
    from.check_uncovered(task)?;
    to.check_uncovered(task)
}

/// Parses a decimal number in canonical form: no sign and no leading zero.
pub fn parse_number(name: &[u8]) -> Option<u32> {
    match name {
        b"0" | [b'1'..=b'9', ..] => str::from_utf8(name).ok()?.parse().ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::parse_number;

    #[test]
    fn a_number_has_one_spelling() {
        assert_eq!(parse_number(b"0"), Some(0));
        assert_eq!(parse_number(b"120"), Some(120));
        for name in ["", "00", "012", "+1", "-1", "1x", "4294967296"] {
            assert_eq!(parse_number(name.as_bytes()), None, "{name}");
        }
    }
}
