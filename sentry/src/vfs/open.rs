//! Opening files.

use super::dentry::Dentry;
use super::landlock::files as landlock;
use super::usage::Use;
use super::walk::retry_on_rename;
use super::*;
use crate::checkpoint::{Ref, Saver};
use crate::vfs::VfsCaller;
use abi::file::{FileKind, InodeFlags, InotifyMask, MountFlags, OpenFlags, ResolveFlags};
use abi::landlock::AccessFs;

/// Flags that say how to find or create the file, and that the open file does not keep.
pub(super) const TRANSIENT: OpenFlags = OpenFlags::CREAT
    .union(OpenFlags::EXCL)
    .union(OpenFlags::NOCTTY)
    .union(OpenFlags::TRUNC)
    .union(OpenFlags::CLOEXEC);
/// How often a name may appear and vanish between looking for it and making it.
const MAX_RACES: u32 = 16;

/// openat(2), without allocating a descriptor. Waits only for a FIFO's other end, or for a lease to be broken.
pub async fn open(
    task: &dyn VfsCaller,
    at: Fd,
    path: &[u8],
    flags: OpenFlags,
    mode: u32,
) -> SysResult<Arc<File>> {
    open_restricted(task, at, path, flags, mode, ResolveFlags::empty()).await
}

/// Like `open`, with the restrictions of openat2(2).
pub async fn open_restricted(
    task: &dyn VfsCaller,
    at: Fd,
    path: &[u8],
    flags: OpenFlags,
    mode: u32,
    restrictions: ResolveFlags,
) -> SysResult<Arc<File>> {
    let flags = normalise(flags)?;
    let (location, is_new) = locate(task, at, path, flags, mode, restrictions)?;
    if flags.contains(OpenFlags::PATH) {
        return Ok(File::new(location, flags - TRANSIENT, Box::new(PathOnly)));
    }
    if !is_new {
        check_open(task, &location, flags)?;
    }
    let (vfs, kind) = (task.vfs(), location.kind());
    let truncates = kind == FileKind::Regular && flags.contains(OpenFlags::TRUNC) && !is_new;
    let mut facts = check_landlock(task, &location, flags, truncates)?;
    facts.set(OpenFacts::CREATED, is_new && flags.contains(OpenFlags::CREAT));
    let writes = kind == FileKind::Regular && flags.writable();
    if kind == FileKind::Regular && vfs.leases.exist() {
        let waits = !flags.contains(OpenFlags::NONBLOCK);
        Box::pin(vfs.leases.break_for(task, &location, writes || truncates, waits)).await?;
    }
    let guard = (writes || truncates).then(|| vfs.usage.acquire(&location, Use::Write)).transpose()?;
    let ops = match kind {
        FileKind::Regular if truncates => location.inode().clone().open(task, flags)?,
        FileKind::Regular => location.inode().clone().open(task, flags - OpenFlags::TRUNC)?,
        FileKind::Directory => Box::new(OpenDirectory::default()),
        FileKind::Fifo => vfs.drivers().fifos.open(task, &location, flags).await?,
        FileKind::CharDevice | FileKind::BlockDevice => vfs.open_device(task, &location, flags)?,
        _ => return err(ENXIO),
    };
    let file = File::opened(vfs, location, flags - TRANSIENT, ops, guard.filter(|_| writes));
    file.set_facts(facts);
    if truncates {
        metadata::drop_set_id(task, &file.location)?;
        vfs.watches.notify_with_parent(&file.location, InotifyMask::MODIFY);
    }
    Ok(file)
}

/// As with `O_PATH`.
pub fn open_path(location: VfsPath) -> Arc<File> {
    File::new(location, OpenFlags::PATH, Box::new(PathOnly))
}

fn check_landlock(
    task: &dyn VfsCaller,
    location: &VfsPath,
    flags: OpenFlags,
    truncates: bool,
) -> SysResult<OpenFacts> {
    let mut needed = AccessFs::empty();
    needed.set(
        if location.is_directory() { AccessFs::READ_DIR } else { AccessFs::READ_FILE },
        flags.readable(),
    );
    needed.set(AccessFs::WRITE_FILE, flags.writable());
    needed.set(AccessFs::TRUNCATE, truncates);
    let is_device = matches!(location.kind(), FileKind::CharDevice | FileKind::BlockDevice);
    let optional = if is_device { AccessFs::IOCTL_DEV } else { AccessFs::TRUNCATE };
    let (denied, mut facts) =
        (landlock::denied(&task.credentials(), location, needed | optional), OpenFacts::empty());
    facts.set(OpenFacts::NO_TRUNCATE, denied.contains(AccessFs::TRUNCATE));
    facts.set(OpenFacts::NO_IOCTL, denied.contains(AccessFs::IOCTL_DEV));
    if denied.intersects(needed) { err(EACCES) } else { Ok(facts) }
}

fn normalise(flags: OpenFlags) -> SysResult<OpenFlags> {
    let mut flags = flags & OpenFlags::all() | OpenFlags::LARGEFILE;
    if flags.contains(OpenFlags::PATH) {
        return Ok(flags & (OpenFlags::PATH | OpenFlags::DIRECTORY | OpenFlags::NOFOLLOW));
    }
    if flags.contains(OpenFlags::SYNC) {
        flags |= OpenFlags::DSYNC;
    }
    let is_bad_tmpfile = flags.contains(OpenFlags::TMPFILE)
        && !(flags.contains(OpenFlags::DIRECTORY) && flags.intersects(OpenFlags::ACCESS_MODE));
    if is_bad_tmpfile || flags.contains(OpenFlags::CREAT | OpenFlags::DIRECTORY) {
        err(EINVAL)
    } else {
        Ok(flags)
    }
}

/// Finds or makes the file, and says whether it is new.
fn locate(
    task: &dyn VfsCaller,
    at: Fd,
    path: &[u8],
    flags: OpenFlags,
    mode: u32,
    restrictions: ResolveFlags,
) -> SysResult<(VfsPath, bool)> {
    if path.is_empty() {
        return err(ENOENT);
    }
    let start = || Walk::start(task, task.credentials(), at, path, restrictions);
    if flags.contains(OpenFlags::CREAT) {
        return find_or_create(task, start()?, path, flags, mode);
    }
    let location = retry_on_rename(task, || {
        let mut walk = start()?;
        walk.go(path, !flags.contains(OpenFlags::NOFOLLOW))?;
        Ok(walk.into_location())
    })?;
    if flags.contains(OpenFlags::DIRECTORY) && !location.is_directory() {
        return err(ENOTDIR);
    }
    if flags.contains(OpenFlags::TMPFILE) {
        return Ok((create_unnamed(task, location, flags, mode)?, true));
    }
    Ok((location, false))
}

fn find_or_create(
    task: &dyn VfsCaller,
    mut walk: Walk,
    path: &[u8],
    flags: OpenFlags,
    mode: u32,
) -> SysResult<(VfsPath, bool)> {
    let exclusive = flags.contains(OpenFlags::EXCL);
    let follow = !exclusive && !flags.contains(OpenFlags::NOFOLLOW);
    let mut path = std::borrow::Cow::Borrowed(path);
    let mut races = 0;
    loop {
        let last = walk.go_to_parent(&path)?;
        if last.is_plain() && last.trailing_slash {
            return err(EISDIR);
        }
        match walk.step(last.name, b"", follow) {
            Ok(Some(target)) => path = target.into(),
            Ok(None) if exclusive => return err(EEXIST),
            Ok(None) if walk.inode().kind() == FileKind::Directory => return err(EISDIR),
            Ok(None) => return Ok((walk.into_location(), false)),
            Err(ENOENT) => match names::create_in(task, walk.location(), last.name, NewNode::Regular, mode) {
                Err(EEXIST) if !exclusive && races < MAX_RACES => {
                    races += 1;
                    walk.mount().fs().refresh();
                    path = last.name.to_vec().into();
                }
                result => return Ok((result?, true)),
            },
            Err(error) => return Err(error),
        }
    }
}

fn create_unnamed(
    task: &dyn VfsCaller,
    directory: VfsPath,
    flags: OpenFlags,
    mode: u32,
) -> SysResult<VfsPath> {
    directory.mount.check_writable()?;
    let permissions = permission::for_new_file(task, &**directory.inode(), FileKind::Regular, mode)?;
    let inode = directory.inode().as_directory().or_errno(ENOTDIR)?.create_unnamed(permissions)?;
    let name = format!("#{}", inode.id().number);
    let dentry = Dentry::unlisted(Some(directory.dentry), name.as_bytes(), inode);
    dentry.mark_deleted();
    dentry.awaits_name.store(!flags.contains(OpenFlags::EXCL), std::sync::atomic::Ordering::Relaxed);
    Ok(VfsPath { mount: directory.mount, dentry })
}

fn check_open(task: &dyn VfsCaller, location: &VfsPath, flags: OpenFlags) -> SysResult<()> {
    let mut access = match flags & OpenFlags::ACCESS_MODE {
        OpenFlags::RDONLY => Access::READ,
        OpenFlags::WRONLY => Access::WRITE,
        _ => Access::READ | Access::WRITE,
    };
    match location.kind() {
        FileKind::Symlink => return err(ELOOP),
        FileKind::CharDevice | FileKind::BlockDevice
            if location.mount.flags().contains(MountFlags::NODEV) =>
        {
            return err(EACCES);
        }
        _ if flags.contains(OpenFlags::TRUNC) => access |= Access::WRITE,
        _ => {}
    }
    if location.is_directory() && access.contains(Access::WRITE) {
        return err(EISDIR);
    }
    location.check_access(task, access)?;
    if access.contains(Access::WRITE) && flags & (OpenFlags::APPEND | OpenFlags::TRUNC) != OpenFlags::APPEND {
        permission::forbid(&**location.inode(), InodeFlags::APPEND)?;
    }
    if flags.contains(OpenFlags::NOATIME) {
        location.inode().permissions()?.require_owner(&task.credentials())?;
    }
    if flags.contains(OpenFlags::DIRECT) && location.kind() != FileKind::Regular {
        err(EINVAL)
    } else {
        Ok(())
    }
}

/// Opens a program or its interpreter for reading and mapping, with the checks of execve(2): a regular
/// file, execute permission (read permission is not needed), no `noexec`, no writer. Until the file is
/// dropped, opening it for writing gives `ETXTBSY`.
pub fn open_executable(task: &dyn VfsCaller, location: VfsPath) -> SysResult<Arc<File>> {
    match location.kind() {
        FileKind::Symlink => return err(ELOOP),
        FileKind::Regular if !location.forbids_exec() => location.check_access(task, Access::EXECUTE)?,
        _ => return err(EACCES),
    }
    landlock::check(&task.credentials(), &location, AccessFs::EXECUTE | AccessFs::READ_FILE)?;
    let vfs = task.vfs();
    let guard = vfs.usage.acquire(&location, Use::Execute)?;
    let ops = location.inode().clone().open(task, OpenFlags::LARGEFILE)?;
    Ok(File::opened(vfs, location, OpenFlags::LARGEFILE, ops, Some(guard)))
}

/// What `O_PATH` opens.
pub(super) struct PathOnly;

impl FileOps for PathOnly {
    fn save(&self, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        super::save_reopened(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::None
    }
}
