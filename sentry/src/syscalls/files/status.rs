//! stat(2), access(2) and the other calls that only query a file.

use super::{LOOKUP_FLAGS, locate, lookup_for};
use crate::auth::Credentials;
use crate::kernel::prelude::*;
use crate::vfs::{self, Access, Attributes, LinkTarget, Lookup, VfsPath, Walk};
use abi::file::{AtFlags, FileKind, InodeFlags, MountFlags, NAME_MAX, Stat, StatFs, Statx};
use abi::memory::PAGE_SIZE;
use abi::raw::general::{
    STATX__RESERVED, STATX_ATTR_MOUNT_ROOT, STATX_BASIC_STATS, STATX_BTIME, STATX_MNT_ID, STATX_MNT_ID_UNIQUE,
};

const SYNC_FLAGS: AtFlags = AtFlags::FORCE_SYNC.union(AtFlags::DONT_SYNC);
const STAT_FLAGS: AtFlags = LOOKUP_FLAGS.union(AtFlags::NO_AUTOMOUNT).union(SYNC_FLAGS);
const SECURE_NO_SETUID_FIXUP: u32 = 1 << 2;

pub fn stat_of(task: &Task, file: Attributes) -> Stat {
    Stat {
        device: file.id.device.encode(),
        number: file.id.number,
        links: file.links.into(),
        mode: file.kind as u32 | file.permissions.mode,
        uid: task.uid_to_user(file.permissions.uid),
        gid: task.gid_to_user(file.permissions.gid),
        rdev: file.rdev.encode(),
        size: file.size,
        block_size: PAGE_SIZE,
        blocks: file.blocks,
        accessed: file.accessed,
        modified: file.modified,
        changed: file.changed,
        ..Stat::default()
    }
}

/// A null path counts as an empty one where that is allowed.
fn walk_for_stat(task: &Task, at: Fd, path: UserPath, flags: AtFlags) -> SysResult<Walk<'_>> {
    let lookup = lookup_for(flags, STAT_FLAGS)?;
    let is_omitted = path.0.is_null() && lookup.contains(Lookup::EMPTY_PATH);
    Walk::to(task, at, &if is_omitted { Vec::new() } else { task.read_path(path)? }, lookup)
}

pub fn stat(task: &Task, path: UserPath, stat: UserPtr<Stat>) -> SysResult<()> {
    fstatat(task, Fd::CWD, path, stat, AtFlags::empty())
}

pub fn lstat(task: &Task, path: UserPath, stat: UserPtr<Stat>) -> SysResult<()> {
    fstatat(task, Fd::CWD, path, stat, AtFlags::SYMLINK_NOFOLLOW)
}

pub fn fstat(task: &Task, fd: Fd, stat: UserPtr<Stat>) -> SysResult<()> {
    task.write(stat, &stat_of(task, vfs::attributes(&task.files().get_any(fd)?.location)?))
}

pub fn fstatat(task: &Task, at: Fd, path: UserPath, stat: UserPtr<Stat>, flags: AtFlags) -> SysResult<()> {
    task.write(stat, &stat_of(task, walk_for_stat(task, at, path, flags)?.inode().attributes()?))
}

pub fn statx(
    task: &Task,
    at: Fd,
    path: UserPath,
    flags: AtFlags,
    mask: u32,
    pointer: UserPtr<Statx>,
) -> SysResult<()> {
    if mask & STATX__RESERVED != 0 || flags.contains(SYNC_FLAGS) {
        return err(EINVAL);
    }
    let found = walk_for_stat(task, at, path, flags)?;
    let file = found.inode().attributes()?;
    let (id_mask, mount_id) = match mask & STATX_MNT_ID_UNIQUE {
        0 => (STATX_MNT_ID, found.mount().id.into()),
        unique => (unique, found.mount().unique_id()),
    };
    let shown = |flags: InodeFlags| u64::from((flags & InodeFlags::IN_STATX).bits());
    let statx = Statx {
        mask: STATX_BASIC_STATS | id_mask | file.btime.map_or(0, |_| STATX_BTIME),
        block_size: PAGE_SIZE as u32,
        attributes: shown(file.flags) | if found.is_mount_root() { STATX_ATTR_MOUNT_ROOT.into() } else { 0 },
        attributes_mask: shown(found.inode().supported_flags()) | u64::from(STATX_ATTR_MOUNT_ROOT),
        links: file.links,
        uid: task.uid_to_user(file.permissions.uid),
        gid: task.gid_to_user(file.permissions.gid),
        mode: (file.kind as u32 | file.permissions.mode) as u16,
        number: file.id.number,
        size: file.size,
        blocks: file.blocks,
        accessed: file.accessed,
        btime: file.btime.unwrap_or_default(),
        changed: file.changed,
        modified: file.modified,
        rdev: [file.rdev.major, file.rdev.minor],
        device: [file.id.device.major, file.id.device.minor],
        mount_id,
        ..Statx::default()
    };
    task.write(pointer, &statx)
}

fn write_statfs(task: &Task, pointer: UserPtr<StatFs>, location: &VfsPath) -> SysResult<()> {
    const ST_VALID: u64 = 0x20;
    const ST_RELATIME: u64 = 0x1000;
    /// These have the same values among the `ST_*`.
    const SHOWN: MountFlags = (MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC))
        .union(MountFlags::NOATIME.union(MountFlags::NODIRATIME));
    let (fs, mount) = (location.statistics()?, location.mount());
    let relatime = if mount.flags().contains(MountFlags::RELATIME) { ST_RELATIME } else { 0 };
    let statfs = StatFs {
        magic: fs.magic,
        block_size: fs.block_size,
        blocks: fs.blocks,
        free_blocks: fs.free_blocks,
        available_blocks: fs.available_blocks,
        files: fs.files,
        free_files: fs.free_files,
        id: location.inode().id().device.encode(),
        name_max: NAME_MAX as u64,
        fragment_size: fs.block_size,
        flags: ST_VALID | u64::from(mount.is_read_only()) | (mount.flags() & SHOWN).bits() | relatime,
        ..StatFs::default()
    };
    task.write(pointer, &statfs)
}

pub fn statfs(task: &Task, path: UserPath, pointer: UserPtr<StatFs>) -> SysResult<()> {
    write_statfs(task, pointer, &locate(task, path)?)
}

pub fn fstatfs(task: &Task, fd: Fd, pointer: UserPtr<StatFs>) -> SysResult<()> {
    write_statfs(task, pointer, &task.files().get_any(fd)?.location)
}

/// The credentials that access(2) asks with.
fn as_real_user(mut who: Arc<Credentials>) -> Arc<Credentials> {
    let effective = match who.uid.real {
        _ if who.secure_bits & SECURE_NO_SETUID_FIXUP != 0 => who.effective,
        uid if who.namespace.is_root(uid) => who.permitted,
        _ => Caps::empty(),
    };
    if (who.uid.fs, who.gid.fs, who.effective) != (who.uid.real, who.gid.real, effective) {
        let real = Arc::make_mut(&mut who);
        (real.uid.fs, real.gid.fs, real.effective) = (real.uid.real, real.gid.real, effective);
    }
    who
}

pub fn access(task: &Task, path: UserPath, mode: u32) -> SysResult<()> {
    faccessat(task, Fd::CWD, path, mode)
}

pub fn faccessat(task: &Task, at: Fd, path: UserPath, mode: u32) -> SysResult<()> {
    faccessat2(task, at, path, mode, AtFlags::empty())
}

pub fn faccessat2(task: &Task, at: Fd, path: UserPath, mode: u32, flags: AtFlags) -> SysResult<()> {
    let access = Access::from_bits(mode).or_errno(EINVAL)?;
    let lookup = lookup_for(flags, LOOKUP_FLAGS | AtFlags::EACCESS)?;
    let who =
        if flags.contains(AtFlags::EACCESS) { task.credentials() } else { as_real_user(task.credentials()) };
    Walk::to_as(task, who, at, &task.read_path(path)?, lookup)?.check_access(access)
}

pub fn readlink(task: &Task, path: UserPath, buffer: UserAddr, size: i32) -> SysResult<usize> {
    readlinkat(task, Fd::CWD, path, buffer, size)
}

pub fn readlinkat(task: &Task, at: Fd, path: UserPath, buffer: UserAddr, size: i32) -> SysResult<usize> {
    if size <= 0 {
        return err(EINVAL);
    }
    let path = task.read_path(path)?;
    let found = Walk::to(task, at, &path, Lookup::NO_FOLLOW | Lookup::EMPTY_PATH)?;
    if found.inode().kind() != FileKind::Symlink {
        return err(if path.is_empty() { ENOENT } else { EINVAL });
    }
    let mut target = match found.inode().link_target(task)? {
        LinkTarget::Path(target) => target,
        LinkTarget::Jump(location) => location.path(task),
    };
    target.truncate(size as usize);
    task.write_bytes(buffer, &target).map(|()| target.len())
}

pub fn ustat(task: &Task, device: u32, out: UserPtr<[u64; 4]>) -> SysResult<()> {
    let device = abi::file::DeviceId::new(device >> 8 & 0xfff, device & 0xff | device >> 12 & 0xf_ff00);
    let statistics = task.fs().namespace().mount_of(device).or_errno(EINVAL)?.fs().statistics()?;
    task.write(out, &[statistics.free_blocks & u64::from(u32::MAX), statistics.free_files, 0, 0])
}
