//! Landlock's checks of files. A layer allows a right if a rule on the file, or on a directory above it, does.

use super::{Domain, layers};
use crate::auth::Credentials;
use crate::prelude::*;
use crate::vfs::{Inode, VfsPath};
use abi::file::FileKind;
use abi::landlock::AccessFs;

pub fn to_make(kind: FileKind) -> AccessFs {
    match kind {
        FileKind::Directory => AccessFs::MAKE_DIR,
        FileKind::Symlink => AccessFs::MAKE_SYM,
        FileKind::CharDevice => AccessFs::MAKE_CHAR,
        FileKind::BlockDevice => AccessFs::MAKE_BLOCK,
        FileKind::Fifo => AccessFs::MAKE_FIFO,
        FileKind::Socket => AccessFs::MAKE_SOCK,
        _ => AccessFs::MAKE_REG,
    }
}

pub fn to_remove(is_directory: bool) -> AccessFs {
    if is_directory { AccessFs::REMOVE_DIR } else { AccessFs::REMOVE_FILE }
}

/// The path, and each directory above it up to the top of the mount tree. Those that a mount covers are left out.
fn ancestry(path: &VfsPath) -> impl Iterator<Item = VfsPath> {
    std::iter::successors(Some(path.clone()), |path| {
        let mut path = path.clone();
        while path.is_mount_root() {
            path = path.mount.mount_point()?;
        }
        Some(VfsPath { dentry: path.dentry.parent()?, ..path })
    })
}

impl Domain {
    fn rule(&self, inode: &Arc<dyn Inode>) -> AccessFs {
        self.ruleset.rules.read().0.of(inode)
    }

    /// Those of `wanted` that this layer denies.
    fn denied(&self, path: &VfsPath, wanted: AccessFs) -> AccessFs {
        let handled = self.ruleset.handled.fs;
        // A ruleset that is older than `REFER` must not let files be moved out from under its rules.
        let mut denied = wanted & if handled.is_empty() { handled } else { handled | AccessFs::REFER };
        let mut ancestry = ancestry(path);
        while let Some(above) = ancestry.next().filter(|_| !denied.is_empty()) {
            denied -= self.rule(above.inode());
        }
        denied
    }
}

/// Those of `wanted` that any layer denies. Pipes, sockets and memfds are beneath nothing, and are not confined.
pub fn denied(who: &Credentials, path: &VfsPath, wanted: AccessFs) -> AccessFs {
    layers(who).filter(|_| !path.is_detached()).map(|layer| layer.denied(path, wanted)).collect()
}

pub fn check(who: &Credentials, path: &VfsPath, wanted: AccessFs) -> SysResult<()> {
    if denied(who, path, wanted).is_empty() { Ok(()) } else { err(EACCES) }
}

/// For a file that is opened through no mount, such as a message queue. `ancestry` is its inode, and those above it.
pub fn check_unmounted(who: &Credentials, ancestry: &[Arc<dyn Inode>], wanted: AccessFs) -> SysResult<()> {
    let allows = |layer: &Domain| {
        let allowed: AccessFs = ancestry.iter().map(|inode| layer.rule(inode)).collect();
        allowed.contains(wanted & layer.ruleset.handled.fs)
    };
    if layers(who).all(allows) { Ok(()) } else { err(EACCES) }
}

/// A file that is linked or renamed from one directory to another, with the rights that each must give.
pub struct Move<'a> {
    pub file: &'a Arc<dyn Inode>,
    pub from: (&'a VfsPath, AccessFs),
    pub to: (&'a VfsPath, AccessFs),
}

impl Move<'_> {
    /// Whether the file would have a right that it lacks now.
    fn gains(&self, layer: &Domain) -> bool {
        let rights = if self.file.kind() == FileKind::Directory { AccessFs::all() } else { AccessFs::FILE };
        let lacking = layer.denied(self.from.0, rights - layer.rule(self.file));
        layer.denied(self.to.0, lacking) != lacking
    }
}

/// `EXDEV` is for a move that a copy could replace, so `EACCES` comes first.
pub fn check_moves(who: &Credentials, moves: &[Move]) -> SysResult<()> {
    if who.security.is_none() {
        return Ok(());
    }
    moves
        .iter()
        .flat_map(|it| [it.from, it.to])
        .try_for_each(|(directory, needed)| check(who, directory, needed))?;
    let is_refused = |it: &Move| {
        [it.from.0, it.to.0].iter().any(|directory| check(who, directory, AccessFs::REFER).is_err())
            || layers(who).any(|layer| it.gains(layer))
    };
    if moves.iter().filter(|it| it.from.0 != it.to.0).any(is_refused) { err(EXDEV) } else { Ok(()) }
}
