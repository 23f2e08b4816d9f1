//! mount(2), umount2(2) and pivot_root(2).

use super::{locate, locate_at};
use crate::fs::overlay::{self, Overlay};
use crate::fs::tmpfs::Tmpfs;
use crate::kernel::prelude::*;
use crate::vfs::{FileSystem, Lookup, Mount, Permissions, Propagation, VfsPath, landlock};
use crate::{fs, tty};
use abi::file::{MountFlags, PATH_MAX, mode};

/// What old programs put in the high half of the flags.
const MAGIC: u64 = 0xc0ed_0000;
const MAGIC_MASK: u64 = 0xffff_0000;
const PROPAGATION: MountFlags =
    MountFlags::SHARED.union(MountFlags::PRIVATE).union(MountFlags::SLAVE).union(MountFlags::UNBINDABLE);
pub(super) const ACCESS_TIMES: MountFlags =
    MountFlags::NOATIME.union(MountFlags::NODIRATIME).union(MountFlags::RELATIME);

const MNT_FORCE: u32 = 1;
const MNT_DETACH: u32 = 2;
const MNT_EXPIRE: u32 = 4;
const UMOUNT_NOFOLLOW: u32 = 8;

fn read_optional_text(task: &Task, text: UserAddr) -> SysResult<Option<Vec<u8>>> {
    match (!text.is_null()).then(|| task.read_c_string(text, PATH_MAX)).transpose() {
        Err(ENAMETOOLONG) => err(EINVAL),
        result => result,
    }
}

pub(super) fn check_may_mount(task: &Task) -> SysResult<()> {
    task.require_over(&task.fs().namespace().ns, Caps::SYS_ADMIN)
}

/// The flags that a mount keeps.
fn per_mount_flags(flags: MountFlags) -> MountFlags {
    let restrictions = MountFlags::RDONLY
        | MountFlags::NOSUID
        | MountFlags::NODEV
        | MountFlags::NOEXEC
        | MountFlags::NOSYMFOLLOW;
    let mut per_mount_flags = flags & (restrictions | ACCESS_TIMES);
    per_mount_flags
        .set(MountFlags::RELATIME, !flags.intersects(MountFlags::NOATIME | MountFlags::STRICTATIME));
    if flags.contains(MountFlags::STRICTATIME) {
        per_mount_flags - MountFlags::NOATIME
    } else {
        per_mount_flags
    }
}

pub fn mount(
    task: &Task,
    source: UserAddr,
    target: UserPath,
    kind: UserAddr,
    flags: u64,
    options: UserAddr,
) -> SysResult<()> {
    let (kind, source) = (read_optional_text(task, kind)?, read_optional_text(task, source)?);
    let options = read_optional_text(task, options)?.unwrap_or_default();
    let target = locate(task, target)?;
    let flags =
        MountFlags::from_bits_retain(if flags & MAGIC_MASK == MAGIC { flags & !MAGIC_MASK } else { flags });
    if flags.contains(MountFlags::NOUSER) {
        return err(EINVAL);
    }
    landlock::check_mounting(&task.credentials())?;
    check_may_mount(task)?;
    let (namespace, recursive) = (task.fs().namespace(), flags.contains(MountFlags::REC));
    let find_source = || {
        let path = source.as_ref().filter(|path| !path.is_empty()).or_errno(EINVAL)?;
        crate::vfs::resolve(task, Fd::CWD, path, Lookup::empty())
    };
    if flags.contains(MountFlags::REMOUNT) {
        remount(task, &target, flags, &options)
    } else if flags.contains(MountFlags::BIND) {
        namespace.bind(task, &find_source()?, target, recursive).map(drop)
    } else if flags.intersects(PROPAGATION) {
        let kind = propagation_of(flags - MountFlags::REC - MountFlags::SILENT)?;
        namespace.set_propagation(task, &target, kind, recursive)
    } else if flags.contains(MountFlags::MOVE) {
        namespace.move_mount(task, &find_source()?, target, false)
    } else {
        let fs = new_file_system(task, &kind.or_errno(EINVAL)?, &options)?;
        let mount = Mount::new(task, fs, source.as_deref().unwrap_or(b"none"), per_mount_flags(flags))?;
        namespace.check_mount_too_revealing(task, &mount)?;
        namespace.attach(task, &mount, target)
    }
}

pub(super) fn propagation_of(flag: MountFlags) -> SysResult<Propagation> {
    Ok(match flag {
        MountFlags::SHARED => Propagation::Shared,
        MountFlags::SLAVE => Propagation::Slave,
        MountFlags::PRIVATE => Propagation::Private,
        MountFlags::UNBINDABLE => Propagation::Unbindable,
        _ => return err(EINVAL),
    })
}

fn remount(task: &Task, target: &VfsPath, flags: MountFlags, options: &[u8]) -> SysResult<()> {
    let (whole, mut new) = (!flags.contains(MountFlags::BIND), per_mount_flags(flags));
    if !flags.intersects(ACCESS_TIMES | MountFlags::STRICTATIME) {
        new = (new - ACCESS_TIMES) | (target.mount().flags() & ACCESS_TIMES);
    }
    let set_flags = || task.fs().namespace().remount(target, new, whole);
    if whole { reconfigure(task, target.mount(), options, set_flags) } else { set_flags() }
}

/// Changes the options of a mount's file system. `set_flags` runs once they are known to be valid.
pub(super) fn reconfigure(
    task: &Task,
    mount: &Mount,
    options: &[u8],
    set_flags: impl FnOnce() -> SysResult<()>,
) -> SysResult<()> {
    task.credentials().require_in(mount.owner(), Caps::SYS_ADMIN)?;
    let (mut resize, current) = (None, mount.fs().options());
    for option in str::from_utf8(options).or_errno(EINVAL)?.split(',') {
        let tmpfs = (mount.fs() as &dyn std::any::Any).downcast_ref::<Tmpfs>();
        match (tmpfs, option.split_once('=')) {
            _ if option.is_empty() || current.split(',').any(|current| current == option) => {}
            (Some(tmpfs), Some(("size", size))) => {
                resize = Some((tmpfs, parse_size(size, task.kernel.memory_bytes()).or_errno(EINVAL)?))
            }
            // These are for a new root alone.
            (Some(_), Some(("mode" | "uid" | "gid", _))) => {}
            _ => return Err(unsupported("changing this option of a file system", EINVAL)),
        }
    }
    set_flags()?;
    resize.map_or(Ok(()), |(tmpfs, size)| tmpfs.resize(size))
}

pub(super) fn new_file_system(task: &Task, kind: &[u8], options: &[u8]) -> SysResult<Arc<dyn FileSystem>> {
    match kind {
        b"tmpfs" => {
            let (root, size) = parse_tmpfs_options(task, str::from_utf8(options).or_errno(EINVAL)?)?;
            Ok(Tmpfs::new(&task.kernel.memory_files, root, size)?)
        }
        b"proc" => task
            .require_over(&task.process.pids.ns, Caps::SYS_ADMIN)
            .map(|()| crate::pseudofs::proc::new(task)),
        b"sysfs" => {
            task.require_over(&task.network().ns, Caps::SYS_ADMIN).map(|()| crate::pseudofs::sys::new(task))
        }
        b"mqueue" => {
            task.require_over(&task.ipc().ns, Caps::SYS_ADMIN)?;
            Ok(task.ipc().queue_fs(task))
        }
        b"overlay" => {
            let options = overlay::Options::parse(str::from_utf8(options).or_errno(EINVAL)?)?;
            Ok(Overlay::mount(task, Task::for_kernel(task.kernel), options)?)
        }
        b"cgroup2" => {
            task.require_over(&task.namespaces().cgroup.ns, Caps::SYS_ADMIN)?;
            check_options(task, "cgroup2", str::from_utf8(options).or_errno(EINVAL)?)?;
            Ok(crate::pseudofs::cgroup::new(task))
        }
        b"devpts" => Ok(tty::new_devpts(task.vfs().new_device_id())),
        _ => Err(unsupported("mounting this type of file system", ENODEV)),
    }
}

pub(super) fn check_options(task: &Task, kind: &str, options: &str) -> SysResult<()> {
    match kind {
        "tmpfs" => parse_tmpfs_options(task, options).map(drop),
        "overlay" => overlay::Options::parse(options).map(drop),
        "cgroup2" if !options.is_empty() => Err(unsupported("options of cgroup2", EINVAL)),
        _ => Ok(()),
    }
}

/// The permissions of the root, and the size.
fn parse_tmpfs_options(task: &Task, options: &str) -> SysResult<(Permissions, Option<u64>)> {
    let who = task.credentials();
    let (mut root, mut size) = (Permissions { mode: 0o1777, uid: who.uid.fs, gid: who.gid.fs }, None);
    for option in options.split(',').filter(|option| !option.is_empty()) {
        match option.split_once('=').unwrap_or((option, "")) {
            ("mode", value) => root.mode = u32::from_str_radix(value, 8).or_errno(EINVAL)? & mode::ALL,
            ("uid", value) => root.uid = task.uid_from_user(value.parse().or_errno(EINVAL)?)?,
            ("gid", value) => root.gid = task.gid_from_user(value.parse().or_errno(EINVAL)?)?,
            ("size", value) => size = Some(parse_size(value, task.kernel.memory_bytes()).or_errno(EINVAL)?),
            ("inode64" | "noswap", "") => {}
            _ => return Err(unsupported("this option of tmpfs", EINVAL)),
        }
    }
    Ok((root, size))
}

/// Bytes, with a binary suffix or as a percentage of `memory`, rounded up to pages.
fn parse_size(text: &str, memory: u64) -> Option<u64> {
    let (digits, suffix) = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match suffix {
        "" => 1,
        "k" | "K" => 1 << 10,
        "m" | "M" => 1 << 20,
        "g" | "G" => 1 << 30,
        "t" | "T" => 1 << 40,
        "%" => memory / 100,
        _ => return None,
    };
    abi::memory::page_up(digits.parse::<u64>().ok()?.checked_mul(unit)?)
}

pub fn umount(task: &Task, path: UserPath, flags: u32) -> SysResult<()> {
    if flags & !(MNT_FORCE | MNT_DETACH | MNT_EXPIRE | UMOUNT_NOFOLLOW) != 0 {
        return err(EINVAL);
    }
    let lookup = if flags & UMOUNT_NOFOLLOW != 0 { Lookup::NO_FOLLOW } else { Lookup::empty() };
    let target = locate_at(task, Fd::CWD, path, lookup)?;
    check_may_mount(task)?;
    landlock::check_mounting(&task.credentials())?;
    if flags & MNT_EXPIRE != 0 {
        return Err(unsupported("MNT_EXPIRE", EINVAL));
    }
    // A file that a stub has closed must not keep the mount busy.
    crate::vfs::flush_deferred_closes(task);
    task.fs().namespace().unmount(task, target, flags & MNT_DETACH != 0)
}

pub fn pivot_root(task: &Task, new_root: UserPath, put_old: UserPath) -> SysResult<()> {
    check_may_mount(task)?;
    let directory = |path| Some(locate(task, path)?).filter(VfsPath::is_directory).or_errno(ENOTDIR);
    let (new_root, put_old) = (directory(new_root)?, directory(put_old)?);
    landlock::check_mounting(&task.credentials())?;
    let context = task.fs();
    let (namespace, root) = (context.namespace(), context.root());
    namespace.pivot(&root, &new_root, put_old)?;
    let tasks: Vec<_> = task.kernel.tasks.lock().tasks().cloned().collect();
    tasks.iter().for_each(|task| task.fs().relocate(&root, &new_root));
    Ok(())
}

pub fn sysfs(task: &Task, option: i32, first: u64, second: UserAddr) -> SysResult<usize> {
    match option {
        1 => {
            let name = task.read_path(UserPath(UserAddr(first)))?;
            fs::KINDS.iter().position(|kind| kind.as_bytes() == name).or_errno(EINVAL)
        }
        2 => {
            let name = fs::KINDS.get(first as u32 as usize).or_errno(EINVAL)?;
            task.write_bytes(second, &[name.as_bytes(), b"\0"].concat()).map(|()| 0)
        }
        3 => Ok(fs::KINDS.len()),
        _ => err(EINVAL),
    }
}
