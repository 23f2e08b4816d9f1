//! Syscalls on files.

mod control;
mod copy;
mod descriptors;
mod directories;
mod fs_context;
mod handles;
mod inotify;
mod io;
mod locks;
mod metadata;
mod mount_api;
mod mounts;
mod names;
mod open;
mod owner;
mod status;
mod storage;
mod xattr;

pub use fs_context::FsContextRestorer;
pub(super) use status::stat_of;

use super::table::ArgType;
use crate::kernel::prelude::*;
use crate::vfs::{self, Lookup, VfsPath};
use abi::file::{AtFlags, InotifyMask, IoFlags, MountFlags, OpenFlags, OpenHow};

super::arguments::flag_arguments!(AtFlags, IoFlags, MountFlags, InotifyMask);

const OPEN: ArgType = ArgType::Flags(super::table::flag_names::<OpenFlags>);
const AT: ArgType = ArgType::Flags(super::table::flag_names::<AtFlags>);
const RWF: ArgType = ArgType::Flags(super::table::flag_names::<IoFlags>);
const VECTORS: ArgType = ArgType::InArray(16);
const TWO_TIMES: ArgType = ArgType::In(32);
const MOUNTABLE: &str = "It mounts tmpfs, proc, sysfs, devpts and mqueue.";
const OWN_NAMESPACE: &str = "Only of the caller's own namespace.";

super::table::syscalls! {
    open(Text, OPEN, Octal) => open::open.await, Full;
    openat(Descriptor, Text, OPEN, Octal) => open::openat.await, Full;
    openat2(Descriptor, Text, In(size_of::<OpenHow>()), Size) => open::openat2.await, Full;
    creat(Text, Octal) => open::creat.await, Full;
    name_to_handle_at(Descriptor, Text, In(4), Pointer, Hex) => handles::name_to_handle_at, Full;
    open_by_handle_at() => handles::open_by_handle_at, Refused("A file is reached only by its path.");
    memfd_create(Text, Hex) => open::memfd_create, Partial("There are no huge pages.");

    close(Descriptor) => descriptors::close, Full;
    close_range(Int, Int, Hex) => descriptors::close_range, Full;
    dup(Descriptor) => descriptors::dup, Full;
    dup2(Descriptor, Descriptor) => descriptors::dup2, Full;
    dup3(Descriptor, Descriptor, OPEN) => descriptors::dup3, Full;
    fcntl(Descriptor, Int, In(32)) => control::fcntl.await,
        Partial("There is no SIGURG, and the host's opens break no lease.");
    ioctl(Descriptor, Hex, Hex) => control::ioctl.await, Partial("Files have no extent maps and share no extents, and a host file's attribute flags cannot be changed.");
    flock(Descriptor, Int) => locks::flock.await, Full;

    read(Descriptor, OutBytes, Size) => io::read.await, Full;
    pread64(Descriptor, OutBytes, Size, Long) => io::pread.await, Full;
    readv(Descriptor, VECTORS, Size) => io::readv.await, Full;
    preadv(Descriptor, VECTORS, Size, Long) => io::preadv.await, Full;
    preadv2(Descriptor, VECTORS, Size, Long, Long, RWF) => io::preadv2.await, Full;
    write(Descriptor, InBytes, Size) => io::write.await, Full;
    pwrite64(Descriptor, InBytes, Size, Long) => io::pwrite.await, Full;
    writev(Descriptor, VECTORS, Size) => io::writev.await, Full;
    pwritev(Descriptor, VECTORS, Size, Long) => io::pwritev.await, Full;
    pwritev2(Descriptor, VECTORS, Size, Long, Long, RWF) => io::pwritev2.await, Full;
    lseek(Descriptor, Long, Int) => io::lseek, Full;
    sendfile(Descriptor, Descriptor, In(8), Size) => copy::sendfile.await, Full;
    copy_file_range(Descriptor, In(8), Descriptor, In(8), Size, Hex) => copy::copy_file_range.await, Full;

    truncate(Text, Long) => storage::truncate.await, Full;
    ftruncate(Descriptor, Long) => storage::ftruncate, Full;
    fallocate(Descriptor, Hex, Long, Long) => storage::fallocate, Full;
    fsync(Descriptor) => storage::fsync, Full;
    fdatasync(Descriptor) => storage::fdatasync, Full;
    sync_file_range(Descriptor, Long, Long, Hex) => storage::sync_file_range, Full;
    sync() => storage::sync, Full;
    syncfs(Descriptor) => storage::syncfs, Full;
    fadvise64(Descriptor, Long, Long, Int) => storage::fadvise, Full;
    readahead(Descriptor, Long, Size) => storage::readahead, Full;
    cachestat(Descriptor, In(16), Pointer, Hex) => storage::cachestat,
        Partial("Only for files in memory. For a file that the host caches it gives EOPNOTSUPP.");

    stat(Text, Pointer) => status::stat, Full;
    lstat(Text, Pointer) => status::lstat, Full;
    fstat(Descriptor, Pointer) => status::fstat, Full;
    newfstatat(Descriptor, Text, Pointer, AT) => status::fstatat, Full;
    statx(Descriptor, Text, AT, Hex, Pointer) => status::statx, Full;
    statfs(Text, Pointer) => status::statfs, Full;
    fstatfs(Descriptor, Pointer) => status::fstatfs, Full;
    ustat(Hex, Pointer) => status::ustat, Full;
    sysfs(Int, Hex, Pointer) => mounts::sysfs, Full;
    access(Text, Octal) => status::access, Full;
    faccessat(Descriptor, Text, Octal) => status::faccessat, Full;
    faccessat2(Descriptor, Text, Octal, AT) => status::faccessat2, Full;
    readlink(Text, OutBytes, Int) => status::readlink, Full;
    readlinkat(Descriptor, Text, OutBytes, Int) => status::readlinkat, Full;

    getdents(Descriptor, Pointer, Int) => directories::getdents, Full;
    getdents64(Descriptor, Pointer, Int) => directories::getdents64, Full;
    getcwd(OutBytes, Size) => directories::getcwd, Full;
    chdir(Text) => directories::chdir, Full;
    fchdir(Descriptor) => directories::fchdir, Full;
    chroot(Text) => directories::chroot, Full;
    umask(Octal) => directories::umask, Full;

    mkdir(Text, Octal) => names::mkdir, Full;
    mkdirat(Descriptor, Text, Octal) => names::mkdirat, Full;
    mknod(Text, Octal, Hex) => names::mknod, Full;
    mknodat(Descriptor, Text, Octal, Hex) => names::mknodat, Full;
    link(Text, Text) => names::link, Full;
    linkat(Descriptor, Text, Descriptor, Text, AT) => names::linkat, Full;
    symlink(Text, Text) => names::symlink, Full;
    symlinkat(Text, Descriptor, Text) => names::symlinkat, Full;
    unlink(Text) => names::unlink, Full;
    unlinkat(Descriptor, Text, AT) => names::unlinkat, Full;
    rmdir(Text) => names::rmdir, Full;
    rename(Text, Text) => names::rename, Full;
    renameat(Descriptor, Text, Descriptor, Text) => names::renameat, Full;
    renameat2(Descriptor, Text, Descriptor, Text, Hex) => names::renameat2,
        Partial("RENAME_WHITEOUT is not supported.");

    chmod(Text, Octal) => metadata::chmod, Full;
    fchmod(Descriptor, Octal) => metadata::fchmod, Full;
    fchmodat(Descriptor, Text, Octal) => metadata::fchmodat, Full;
    fchmodat2(Descriptor, Text, Octal, AT) => metadata::fchmodat2, Full;
    chown(Text, Int, Int) => metadata::chown, Full;
    lchown(Text, Int, Int) => metadata::lchown, Full;
    fchown(Descriptor, Int, Int) => metadata::fchown, Full;
    fchownat(Descriptor, Text, Int, Int, AT) => metadata::fchownat, Full;
    utime(Text, In(16)) => metadata::utime, Full;
    utimes(Text, TWO_TIMES) => metadata::utimes, Full;
    futimesat(Descriptor, Text, TWO_TIMES) => metadata::futimesat, Full;
    utimensat(Descriptor, Text, TWO_TIMES, AT) => metadata::utimensat, Full;

    getxattr(Text, Text, Pointer, Size) => xattr::get, Full;
    lgetxattr(Text, Text, Pointer, Size) => xattr::lget, Full;
    fgetxattr(Descriptor, Text, Pointer, Size) => xattr::fget, Full;
    setxattr(Text, Text, InBytes, Size, Hex) => xattr::set, Full;
    lsetxattr(Text, Text, InBytes, Size, Hex) => xattr::lset, Full;
    fsetxattr(Descriptor, Text, InBytes, Size, Hex) => xattr::fset, Full;
    listxattr(Text, Pointer, Size) => xattr::list, Full;
    llistxattr(Text, Pointer, Size) => xattr::llist, Full;
    flistxattr(Descriptor, Pointer, Size) => xattr::flist, Full;
    removexattr(Text, Text) => xattr::remove, Full;
    lremovexattr(Text, Text) => xattr::lremove, Full;
    fremovexattr(Descriptor, Text) => xattr::fremove, Full;

    inotify_init() => inotify::init, Full;
    inotify_init1(OPEN) => inotify::init1, Full;
    inotify_add_watch(Descriptor, Text, Flags(flag_names::<InotifyMask>)) => inotify::add_watch,
        Partial("Of what host processes do, changes are reported, but not opens and reads.");
    inotify_rm_watch(Descriptor, Int) => inotify::rm_watch, Full;

    mount(Text, Text, Text, Flags(flag_names::<MountFlags>), Text) => mounts::mount, Partial(MOUNTABLE);
    umount2(Text, Hex) => mounts::umount, Partial("MNT_EXPIRE is not supported.");
    pivot_root(Text, Text) => mounts::pivot_root, Full;
    fsopen(Text, Hex) => fs_context::fsopen, Partial(MOUNTABLE);
    fspick(Descriptor, Text, Hex) => fs_context::fspick, Full;
    fsconfig(Descriptor, Int, Text, Text, Int) => fs_context::fsconfig, Partial("An error logs no message.");
    fsmount(Descriptor, Hex, Hex) => fs_context::fsmount, Full;
    open_tree(Descriptor, Text, Hex) => mount_api::open_tree, Full;
    move_mount(Descriptor, Text, Descriptor, Text, Hex) => mount_api::move_mount,
        Partial("No MOVE_MOUNT_SET_GROUP, and no MOVE_MOUNT_BENEATH within a shared mount.");
    mount_setattr(Descriptor, Text, AT, InArray(1), Size) => mount_api::mount_setattr, Partial("No id-mapped mounts.");
    statmount(In(32), Pointer, Size, Hex) => mount_api::statmount, Partial(OWN_NAMESPACE);
    listmount(In(32), Pointer, Size, Hex) => mount_api::listmount, Partial(OWN_NAMESPACE);
}

/// The flags that say how most `*at` calls find their file.
const LOOKUP_FLAGS: AtFlags = AtFlags::SYMLINK_NOFOLLOW.union(AtFlags::EMPTY_PATH);

/// `EINVAL` for a flag that is not `allowed`.
fn lookup_for(flags: AtFlags, allowed: AtFlags) -> SysResult<Lookup> {
    let mut lookup = Lookup::empty();
    lookup.set(Lookup::NO_FOLLOW, flags.contains(AtFlags::SYMLINK_NOFOLLOW));
    lookup.set(Lookup::EMPTY_PATH, flags.contains(AtFlags::EMPTY_PATH));
    if allowed.contains(flags) { Ok(lookup) } else { err(EINVAL) }
}

fn locate_at(task: &Task, at: Fd, path: UserPath, lookup: Lookup) -> SysResult<VfsPath> {
    vfs::resolve(task, at, &task.read_path(path)?, lookup)
}

/// Finds a path from the working directory, following symlinks.
fn locate(task: &Task, path: UserPath) -> SysResult<VfsPath> {
    locate_at(task, Fd::CWD, path, Lookup::empty())
}

fn non_negative(value: i64) -> SysResult<u64> {
    value.try_into().or_errno(EINVAL)
}
