//! Read-only and masked paths within an export, enforced by mounts in the gofer's namespace.

use super::files::{bind, make_private, restrict, tmpfs};
use crate::plan::{Overmount, OvermountKind};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

/// Before Linux 6.15 nothing can be mounted on a detached tree, so the export is attached here while it gets its
/// overmounts.
const STAGE: &str = "/proc";

/// A copy of an export with a mount on each restricted path and on each directory above one. The gofer attaches it,
/// because Linux refuses to rename or remove a mount point only in the namespace that has the mount.
pub struct Anchor(OwnedFd);

impl Anchor {
    /// Mounts it over `/`. This process's root directory stays the one beneath.
    pub fn attach(self) -> io::Result<()> {
        attach(&self.0, &rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
    }
}

/// Opens `path` with `O_PATH`. Symbolic links resolve as if `root` were the root directory.
pub fn open_in_root(root: &OwnedFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let (path, flags) = (Path::new("/").join(path), OFlags::PATH | OFlags::CLOEXEC);
    // `openat2` fails with EAGAIN if a rename or a mount happens anywhere while it follows a "..".
    let attempts = (0..64).map(|_| rustix::fs::openat2(root, &path, flags, Mode::empty(), confined));
    attempts.into_iter().find(|outcome| !matches!(outcome, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
}

fn copy(tree: &OwnedFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(rustix::mount::open_tree(
        tree,
        "",
        flags | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::AT_EMPTY_PATH,
    )?)
}

fn attach(tree: &OwnedFd, point: &OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(rustix::mount::move_mount(tree, "", point, "", flags)?)
}

fn empty_directory() -> io::Result<OwnedFd> {
    tmpfs(&[("mode", "755")])
}

/// Replaces `export` with a tree that has the overmounts. `prepare` runs before they become read-only.
pub fn apply(
    export: &mut OwnedFd,
    overmounts: &[Overmount],
    prepare: impl FnOnce(&OwnedFd) -> anyhow::Result<()>,
) -> anyhow::Result<Anchor> {
    rustix::mount::move_mount(&*export, "", CWD, STAGE, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    let (mut mounts, mut above) = (Vec::new(), Vec::new());
    for Overmount { path, kind } in overmounts {
        let point = match open_in_root(export, path) {
            Err(Errno::NOENT | Errno::NOTDIR) => continue,
            point => point?,
        };
        let is_directory = FileType::from_raw_mode(rustix::fs::fstat(&point)?.st_mode).is_dir();
        let mount = match kind {
            OvermountKind::ReadOnly => copy(&point)?,
            OvermountKind::Mask if is_directory => empty_directory()?,
            OvermountKind::Mask => bind(Path::new("/dev/null"))?,
        };
        // A mount that came from the host later would be writable.
        make_private(mount.as_fd())?;
        attach(&mount, &point)?;
        mounts.push(mount);
        for directory in path.ancestors().skip(1).filter(|path| path.parent().is_some()) {
            above.push(open_in_root(export, directory)?);
        }
    }
    prepare(export)?;
    mounts.iter().try_for_each(|mount| restrict(mount.as_fd(), false))?;
    // The mounts on the directories above go only into the anchor. In the export, a rename across one would fail with
    // EXDEV.
    let with_overmounts = copy(export)?;
    above.iter().try_for_each(|directory| attach(&empty_directory()?, directory))?;
    let anchor = copy(export)?;
    restrict(anchor.as_fd(), false)?;
    rustix::mount::unmount(STAGE, UnmountFlags::DETACH)?;
    *export = with_overmounts;
    Ok(Anchor(anchor))
}
