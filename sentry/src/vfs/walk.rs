//! Path resolution.
//!
//! A walk follows dentries while they exist, and beyond them keeps only a list of inodes, the `trail`. Nothing can be
//! mounted on those, since a mount keeps the dentries above it alive. Only `Walk::location` creates dentries.

use super::dentry::same_inode;
use super::{Access, Inode, LinkTarget, Mount, VfsPath, permission};
use crate::auth::Credentials;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::file::{FileKind, MountFlags, NAME_MAX, ResolveFlags};
use smallvec::SmallVec;
use std::sync::atomic::Ordering::SeqCst;

const MAX_LINKS: u32 = 40;
/// How often a walk is repeated because a rename overlapped it.
const MAX_RETRIES: u32 = 4;
const SCOPED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::IN_ROOT);

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Lookup: u32 {
        /// Do not follow a symlink in the last component.
        const NO_FOLLOW = 1;
        /// An empty path means the starting descriptor itself.
        const EMPTY_PATH = 2;
    }
}

#[derive(Clone)]
pub struct Walk<'a> {
    task: &'a dyn VfsCaller,
    who: Arc<Credentials>,
    restrictions: ResolveFlags,
    /// The last component walked that has a dentry.
    base: VfsPath,
    /// The inodes walked after `base`, each with the offset of its name in `names`.
    trail: SmallVec<[(Arc<dyn Inode>, usize); 8]>,
    names: SmallVec<[u8; 160]>,
    /// The starting directory, if the walk may not leave it.
    scope: Option<VfsPath>,
    links: u32,
    /// The host's changes have been applied since the walk began.
    is_refreshed: bool,
}

/// The last component of a path. The name is empty if the path is only slashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Last<'a> {
    pub name: &'a [u8],
    pub trailing_slash: bool,
}

impl Last<'_> {
    /// Whether the component is an ordinary name: not empty, `.` or `..`.
    pub fn is_plain(&self) -> bool {
        !matches!(self.name, b"" | b"." | b"..")
    }
}

/// The first component, and what follows its slashes.
fn split_first(path: &[u8]) -> (Last<'_>, &[u8]) {
    let (name, rest) = path.split_at(path.iter().position(|byte| *byte == b'/').unwrap_or(path.len()));
    (Last { name, trailing_slash: !rest.is_empty() }, skip_slashes(rest))
}

fn skip_slashes(path: &[u8]) -> &[u8] {
    &path[path.iter().take_while(|byte| **byte == b'/').count()..]
}

impl<'a> Walk<'a> {
    /// A walk positioned at the directory where `path` starts.
    pub(super) fn start(
        task: &'a dyn VfsCaller,
        who: Arc<Credentials>,
        at: Fd,
        path: &[u8],
        restrictions: ResolveFlags,
    ) -> SysResult<Self> {
        let is_absolute = path.starts_with(b"/");
        let base = match at {
            _ if is_absolute && restrictions.contains(ResolveFlags::BENEATH) => return err(EXDEV),
            _ if is_absolute && !restrictions.contains(ResolveFlags::IN_ROOT) => task.fs().root(),
            Fd::CWD => task.fs().working_directory(),
            _ => task.files().get_any(at)?.location.clone(),
        };
        if !path.is_empty() && !base.is_directory() {
            return err(ENOTDIR);
        }
        let is_refreshed = base.mount.fs().refresh();
        let scope = restrictions.intersects(SCOPED).then(|| base.clone());
        Ok(Self {
            task,
            who,
            restrictions,
            base,
            trail: SmallVec::new(),
            names: SmallVec::new(),
            scope,
            links: 0,
            is_refreshed,
        })
    }

    /// Walks to `path`, for a caller that only inspects the file. Cheaper than `resolve`, as it creates no dentries.
    pub fn to(task: &'a dyn VfsCaller, at: Fd, path: &[u8], lookup: Lookup) -> SysResult<Self> {
        Self::to_as(task, task.credentials(), at, path, lookup)
    }

    /// Like `to`, with other credentials than the task's.
    pub fn to_as(
        task: &'a dyn VfsCaller,
        who: Arc<Credentials>,
        at: Fd,
        path: &[u8],
        lookup: Lookup,
    ) -> SysResult<Self> {
        if path.is_empty() && !lookup.contains(Lookup::EMPTY_PATH) {
            return err(ENOENT);
        }
        let mut walk = Self::start(task, who, at, path, ResolveFlags::empty())?;
        walk.go(path, !lookup.contains(Lookup::NO_FOLLOW))?;
        Ok(walk)
    }

    /// Walks to a directory, as openat2(2) would. An empty path means `at` itself.
    pub fn to_directory(
        task: &'a dyn VfsCaller,
        at: Fd,
        path: &[u8],
        restrictions: ResolveFlags,
    ) -> SysResult<Self> {
        let mut walk = Self::start(task, task.credentials(), at, path, restrictions)?;
        walk.go(path, true)?;
        if walk.inode().kind() == FileKind::Directory { Ok(walk) } else { err(ENOTDIR) }
    }

    /// Whether the directory may be searched, and has no such name.
    pub fn lacks(mut self, name: &[u8]) -> bool {
        self.go(name, false) == Err(ENOENT)
    }

    /// The walk to an entry of this directory. It does not follow a symbolic link.
    pub fn entry(&self, name: &[u8]) -> SysResult<Self> {
        let mut walk = self.clone();
        walk.go(name, false).and(Ok(walk))
    }

    pub fn inode(&self) -> &Arc<dyn Inode> {
        self.trail.last().map_or(self.base.inode(), |(inode, _)| inode)
    }

    pub fn mount(&self) -> &Mount {
        &self.base.mount
    }

    pub fn is_mount_root(&self) -> bool {
        self.trail.is_empty() && self.base.is_mount_root()
    }

    /// The checks of access(2).
    pub fn check_access(&self, access: Access) -> SysResult<()> {
        let runs = access.contains(Access::EXECUTE) && self.inode().kind() == FileKind::Regular;
        if runs && self.mount().flags().contains(MountFlags::NOEXEC) {
            return err(EACCES);
        }
        permission::check_mounted(&self.who, self.mount(), &**self.inode(), access)
    }

    /// Makes dentries for the trail.
    pub(super) fn location(&mut self) -> &VfsPath {
        let mut trail = self.trail.drain(..).peekable();
        while let Some((inode, start)) = trail.next() {
            let end = trail.peek().map_or(self.names.len(), |(_, next)| *next);
            self.base.dentry = self.base.dentry.adopt(&self.names[start..end], inode);
        }
        self.names.clear();
        &self.base
    }

    pub(super) fn into_location(mut self) -> VfsPath {
        self.location();
        self.base
    }

    /// Walks all of `path`, whose leading slashes have been dealt with.
    pub(super) fn go(&mut self, path: &[u8], follow: bool) -> SysResult<()> {
        let last = self.go_to_parent(path)?;
        self.enter(last.name, b"", follow || last.trailing_slash)?;
        if last.trailing_slash && self.inode().kind() != FileKind::Directory { err(ENOTDIR) } else { Ok(()) }
    }

    /// Walks all but the last component, to a directory that may be searched.
    pub(super) fn go_to_parent<'p>(&mut self, path: &'p [u8]) -> SysResult<Last<'p>> {
        let mut rest = skip_slashes(path);
        loop {
            let (component, ahead) = split_first(rest);
            if !component.name.is_empty() {
                if self.inode().kind() != FileKind::Directory {
                    return err(ENOTDIR);
                }
                permission::check(&self.who, &**self.inode(), Access::EXECUTE)?;
            }
            if ahead.is_empty() {
                return Ok(component);
            }
            self.enter(component.name, ahead, true)?;
            rest = ahead;
        }
    }

    /// The recursion is no deeper than `MAX_LINKS`.
    fn enter(&mut self, name: &[u8], ahead: &[u8], follow: bool) -> SysResult<()> {
        self.step(name, ahead, follow)?.map_or(Ok(()), |target| self.go(&target, true))
    }

    /// Moves by one component. For a symlink to follow, moves to where its target starts and returns the target.
    pub(super) fn step(&mut self, name: &[u8], ahead: &[u8], follow: bool) -> SysResult<Option<Vec<u8>>> {
        match name {
            b"" | b"." => return Ok(None),
            b".." => return self.ascend().map(|()| None),
            _ if name.len() > NAME_MAX => return err(ENAMETOOLONG),
            _ => {}
        }
        let known = if self.trail.is_empty() { self.base.dentry.child(name) } else { None };
        // A mount stays on its name even if the host replaces the file underneath.
        if let Some(mount) = known.as_ref().and_then(|dentry| self.base.mount.child_at(dentry)) {
            return self.jump(VfsPath { dentry: mount.root.clone(), mount }.topmost()).map(|()| None);
        }
        let inode = self.inode().as_directory().or_errno(ENOTDIR)?.lookup(self.task, name, ahead)?;
        if follow && inode.kind() == FileKind::Symlink {
            return self.follow(&*inode);
        }
        match known {
            Some(dentry) if same_inode(&dentry.inode, &inode) => self.base.dentry = dentry,
            _ => {
                self.trail.push((inode, self.names.len()));
                self.names.extend_from_slice(name);
            }
        }
        Ok(None)
    }

    fn follow(&mut self, link: &dyn Inode) -> SysResult<Option<Vec<u8>>> {
        self.links += 1;
        if self.links > MAX_LINKS
            || self.restrictions.contains(ResolveFlags::NO_SYMLINKS)
            || self.mount().flags().contains(MountFlags::NOSYMFOLLOW)
        {
            return err(ELOOP);
        }
        match link.link_target(self.task)? {
            LinkTarget::Jump(_) if self.restrictions.contains(ResolveFlags::NO_MAGICLINKS) => err(ELOOP),
            LinkTarget::Jump(_) if self.scope.is_some() => err(EXDEV),
            LinkTarget::Jump(location) => self.jump(location).map(|()| None),
            LinkTarget::Path(target) => {
                match target.first() {
                    None => return err(ENOENT),
                    Some(b'/') if self.restrictions.contains(ResolveFlags::BENEATH) => return err(EXDEV),
                    Some(b'/') => self.jump(self.root())?,
                    Some(_) => {}
                }
                Ok(Some(target))
            }
        }
    }

    fn root(&self) -> VfsPath {
        self.scope.clone().unwrap_or_else(|| self.task.fs().root())
    }

    fn jump(&mut self, to: VfsPath) -> SysResult<()> {
        if !Arc::ptr_eq(&to.mount, &self.base.mount) {
            if self.restrictions.contains(ResolveFlags::NO_XDEV) {
                return err(EXDEV);
            }
            self.is_refreshed = self.is_refreshed || to.mount.fs().refresh();
        }
        self.base = to;
        self.trail.clear();
        self.names.clear();
        Ok(())
    }

    fn ascend(&mut self) -> SysResult<()> {
        if let Some((_, start)) = self.trail.pop() {
            self.names.truncate(start);
            return Ok(());
        }
        let (root, mut here) = (self.root(), self.base.clone());
        while here != root && here.is_mount_root() {
            let Some(point) = here.mount.mount_point() else { return Ok(()) };
            here = point;
        }
        if here != root {
            here.dentry.follow_host_rename(self.task.vfs());
            // A directory that was moved out from under a bind mount must not lead out of it.
            let top = &here.mount.root;
            let parent = here.dentry.parent().filter(|it| top.parent().is_none() || it.is_within(&top.inode));
            here.dentry = parent.or_errno(ENOENT)?;
            if self.scope.is_some() && !here.is_beneath(&root) {
                return err(EAGAIN);
            }
        } else if self.restrictions.contains(ResolveFlags::BENEATH) {
            return err(EXDEV);
        }
        self.jump(here.topmost())
    }
}

/// Repeats a walk that makes dentries if a rename overlapped it: they might carry the old names.
pub(super) fn retry_on_rename<T>(
    task: &dyn VfsCaller,
    mut walk: impl FnMut() -> SysResult<T>,
) -> SysResult<T> {
    let renames = &task.vfs().renames;
    for _ in 0..MAX_RETRIES {
        let before = renames.load(SeqCst);
        let found = walk()?;
        if renames.load(SeqCst) == before {
            return Ok(found);
        }
    }
    walk()
}

/// Finds `path`, starting from the directory `at` if it is relative.
pub fn resolve(task: &dyn VfsCaller, at: Fd, path: &[u8], lookup: Lookup) -> SysResult<VfsPath> {
    retry_on_rename(task, || Walk::to(task, at, path, lookup).map(Walk::into_location))
}

/// Finds the directory that holds the last component of `path`.
pub(super) fn resolve_parent<'p>(
    task: &dyn VfsCaller,
    at: Fd,
    path: &'p [u8],
) -> SysResult<(VfsPath, Last<'p>)> {
    if path.is_empty() {
        return err(ENOENT);
    }
    retry_on_rename(task, || {
        let mut walk = Walk::start(task, task.credentials(), at, path, ResolveFlags::empty())?;
        let last = walk.go_to_parent(path)?;
        Ok((walk.into_location(), last))
    })
}
