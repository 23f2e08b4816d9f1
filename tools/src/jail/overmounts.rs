//! Read-only and masked paths within an export, enforced by mounts in the gofer's namespace.

use super::files::{bind, restrict, tmpfs};
use crate::plan::{Overmount, OvermountKind};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

/// Nothing can be mounted on a detached tree before Linux 6.15, so it is attached here meanwhile.
const STAGE: &str = "/proc";

/// A copy of an export that must be attached in the gofer's namespace: the host refuses to rename or remove only
/// those mount points that are the caller's own. It has one on each cover, and on each directory above one.
pub struct Anchor(OwnedFd);

impl Anchor {
    /// The root directory of this process remains the one beneath.
    pub fn attach(self) -> io::Result<()> {
        attach(&self.0, &rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
    }
}

/// Symbolic links on the way resolve within `root`.
pub fn pin(root: &OwnedFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let (path, flags) = (Path::new("/").join(path), OFlags::PATH | OFlags::CLOEXEC);
    // The host gives up if anything is renamed or mounted anywhere while it follows a "..".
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

/// Replaces `export` with a tree that has the covers. `prepare` runs while they can still be written.
pub fn apply(
    export: &mut OwnedFd,
    overmounts: &[Overmount],
    prepare: impl FnOnce(&OwnedFd) -> anyhow::Result<()>,
) -> anyhow::Result<Anchor> {
    rustix::mount::move_mount(&*export, "", CWD, STAGE, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    let (mut mounts, mut above) = (Vec::new(), Vec::new());
    for Overmount { path, kind } in overmounts {
        let point = match pin(export, path) {
            Err(Errno::NOENT | Errno::NOTDIR) => continue,
            point => point?,
        };
        let is_directory = FileType::from_raw_mode(rustix::fs::fstat(&point)?.st_mode).is_dir();
        let mount = match kind {
            OvermountKind::ReadOnly => copy(&point)?,
            OvermountKind::Mask if is_directory => empty_directory()?,
            OvermountKind::Mask => bind(Path::new("/dev/null"))?,
        };
        attach(&mount, &point)?;
        mounts.push(mount);
        for directory in path.ancestors().skip(1).filter(|path| path.parent().is_some()) {
            above.push(pin(export, directory)?);
        }
    }
    prepare(export)?;
    mounts.iter().try_for_each(|mount| restrict(mount.as_fd(), false))?;
    // These last mounts are left out of the export, where they would make renames across them fail.
    let with_overmounts = copy(export)?;
    above.iter().try_for_each(|directory| attach(&empty_directory()?, directory))?;
    let anchor = copy(export)?;
    restrict(anchor.as_fd(), false)?;
    rustix::mount::unmount(STAGE, UnmountFlags::DETACH)?;
    *export = with_overmounts;
    Ok(Anchor(anchor))
}
