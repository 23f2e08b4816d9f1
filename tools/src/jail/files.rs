//! What a jailed process can reach of the host's files: its mounts, its root and its Landlock rules.

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr,
    Scope,
};
use rustix::fs::CWD;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, OpenTreeFlags, UnmountFlags,
};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

const LANDLOCK: ABI = ABI::V5;

pub(super) fn detach_from_host_mounts() -> Result<()> {
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context("cannot make mounts private (see `cloison doctor`)")
}

/// A recursive bind mount of `source`. It is detached, so `..` leads no further than its root.
pub fn bind(source: &Path) -> rustix::io::Result<OwnedFd> {
    bind_with(source, true)
}

/// Like `bind`, but without the mounts below `source` unless `is_recursive`.
pub fn bind_with(source: &Path, is_recursive: bool) -> rustix::io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    flags.set(OpenTreeFlags::AT_RECURSIVE, is_recursive);
    rustix::mount::open_tree(CWD, source, flags)
}

/// A new tmpfs, as a detached mount.
pub fn tmpfs(options: &[(&str, &str)]) -> std::io::Result<OwnedFd> {
    let context = rustix::mount::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    options.iter().try_for_each(|(key, value)| rustix::mount::fsconfig_set_string(&context, *key, *value))?;
    rustix::mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOSUID;
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// Sets `nodev` and `nosuid` on a mount and all below it, and makes them read-only unless `writable`.
pub fn restrict(mount: BorrowedFd<'_>, writable: bool) -> std::io::Result<()> {
    let read_only = if writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
    let attr_set = read_only | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID;
    set_attributes(mount, libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 })
}

/// Keeps the host's later mounts out of a mount and all below it.
pub fn make_private(mount: BorrowedFd<'_>) -> std::io::Result<()> {
    let propagation = libc::MS_PRIVATE;
    set_attributes(mount, libc::mount_attr { attr_set: 0, attr_clr: 0, propagation, userns_fd: 0 })
}

fn set_attributes(mount: BorrowedFd<'_>, attributes: libc::mount_attr) -> std::io::Result<()> {
    let (fd, flags, size) =
        (mount.as_raw_fd(), libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of_val(&attributes));
    // SAFETY: the path and the attributes are valid for the call, which only reads them.
    match unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const attributes, size)
    } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// Replaces every mount with one empty, read-only directory.
pub fn enter_empty_root() -> Result<()> {
    let enter = || {
        let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        // Any directory would do, and this one is sure to exist.
        rustix::mount::mount("empty", "/proc", "tmpfs", flags, c"mode=555")?;
        rustix::process::chdir("/proc")?;
        rustix::process::pivot_root(".", ".")?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)
    };
    enter().context("cannot enter an empty root (see `cloison doctor`)")
}

/// Where the host has Landlock, forbids opening any path and signalling outside the sandbox.
pub fn forbid_all_paths() -> Result<()> {
    let ruleset =
        Ruleset::default().handle_access(AccessFs::from_all(LANDLOCK))?.scope(Scope::from_all(ABI::V6))?;
    ruleset.create()?.restrict_self().map(drop).context("cannot apply Landlock")
}

/// Where the host has Landlock, forbids all paths but those below these roots, each perhaps writable.
pub fn allow_only<'a>(roots: impl Iterator<Item = (BorrowedFd<'a>, bool)>) -> Result<()> {
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let never = AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev;
    let mut ruleset = Ruleset::default()
        // The first version forbids every rename across directories, and must not be used.
        .set_compatibility(CompatLevel::SoftRequirement)
        .handle_access(AccessFs::Refer)?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(LANDLOCK))?
        .create()?;
    for (root, writable) in roots {
        let rights = if writable { AccessFs::from_all(LANDLOCK) & !never } else { read };
        ruleset = ruleset.add_rule(PathBeneath::new(root, rights))?;
    }
    ruleset.restrict_self().map(drop).context("cannot apply Landlock")
}

/// The version of Landlock that the host has enabled, if any.
pub fn landlock_version() -> Option<i64> {
    const ASK_FOR_VERSION: u32 = 1;
    // SAFETY: with this flag the call takes no ruleset and touches no memory.
    Some(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_FOR_VERSION) })
        .filter(|version| *version > 0)
}
