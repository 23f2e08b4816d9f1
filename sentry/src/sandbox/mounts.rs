//! Builds a sandbox's mount tree from its configuration.

use super::copy_up;
use crate::config::{DiskFiles, HostMount, ImageFiles, KernelConfig, MountConfig, MountSource};
use crate::fs::dev;
use crate::fs::erofs::Erofs;
use crate::fs::host::{HostFs, HostMounts};
use crate::fs::tmpfs::{self, Tmpfs};
use crate::kernel::prelude::*;
use crate::pseudofs::{cgroup, proc, sys};
use crate::tty::{self, Terminals};
use crate::vfs::{
    self, AttributeChange, FileSystem, Io, LinkTarget, Lookup, Mount, NewNode, NewTime, Permissions, VfsPath,
};
use abi::file::{FileKind, MountFlags, OpenFlags};
use std::any::Any;

/// How many dangling symlinks may lead to a mount point that has to be made.
pub const MAX_LINKS: u32 = 8;
pub const ROOT_OWNED: Permissions = Permissions { mode: 0o755, uid: 0, gid: 0 };

fn failure(action: &str, path: &[u8], error: Errno) -> String {
    format!("cannot {action} {}: {error}", String::from_utf8_lossy(path).escape_debug())
}

fn host_mount(wanted: &MountConfig) -> Option<&HostMount> {
    if let MountSource::Host(host) | MountSource::ThrowAway(host) = &wanted.source {
        Some(host)
    } else {
        None
    }
}

pub fn host_mounts(config: &KernelConfig) -> HostMounts {
    HostMounts(
        config
            .mounts
            .iter()
            .filter_map(|it| Some((it.target.clone(), Some(host_mount(it)?.clone()))))
            .collect(),
    )
}

/// After a restore, mounts what the policy has and the snapshot had not: the `unused` host mounts, and files of text.
pub fn mount_new(task: &Task, HostMounts(unused): &mut HostMounts) -> Result<(), String> {
    for wanted in &task.kernel.config.mounts {
        let is_new = match host_mount(wanted) {
            Some(host) => unused.iter().flat_map(|(_, it)| it).any(|it| it.export == host.export),
            None => {
                matches!(wanted.source, MountSource::Text(_))
                    && vfs::resolve(task, Fd::CWD, &wanted.target, Lookup::NO_FOLLOW).is_err()
            }
        };
        let added = is_new.then(|| add(task, wanted, &mut None)).transpose();
        if let Some(mount) = added.map_err(|error| failure("mount", &wanted.target, error))?.flatten() {
            mount.set_flags(
                mount.flags() | if wanted.read_only { MountFlags::RDONLY } else { MountFlags::empty() },
            );
        } else if let MountSource::Host(host) = &wanted.source {
            update_share(task, wanted, host)?;
        }
    }
    Ok(())
}

/// Makes a restored mount of host files as writable as the policy now says.
fn update_share(task: &Task, wanted: &MountConfig, host: &HostMount) -> Result<(), String> {
    let Ok(place) = vfs::resolve(task, Fd::CWD, &wanted.target, Lookup::empty()) else {
        return Ok(());
    };
    let fs = place.mount().fs() as &dyn Any;
    if fs.downcast_ref::<HostFs>().is_some_and(|fs| fs.export() == host.export) {
        place.mount().lock_read_only(wanted.read_only);
    } else if host.is_writable && fs.downcast_ref::<Tmpfs>().is_some_and(Tmpfs::is_layer) {
        let path = String::from_utf8_lossy(&wanted.target);
        return Err(format!("writes to {path:?} would not reach the host: the snapshot has a layer over it"));
    }
    Ok(())
}

/// Mounts what `task.kernel.config` lists. The error is one line that names the mount and the cause.
pub fn mount_all(task: &Task, mut image: Option<(ImageFiles, DiskFiles)>) -> Result<(), String> {
    let config = &task.kernel.config;
    let umask = task.fs().set_umask(0);
    let mut mounts = Vec::new();
    for wanted in &config.mounts {
        let mount = add(task, wanted, &mut image).map_err(|error| failure("mount", &wanted.target, error))?;
        mounts.extend(mount.map(|mount| (wanted, mount)));
    }
    for path in &config.directories {
        find_or_make(task, path, true, MAX_LINKS).map_err(|error| failure("make", path, error))?;
    }
    task.fs().set_umask(umask);
    for (wanted, mount) in mounts {
        if wanted.read_only {
            mount.set_flags(mount.flags() | MountFlags::RDONLY);
        } else if let Some(fs) = (mount.fs() as &dyn Any).downcast_ref::<Tmpfs>() {
            task.kernel.memory_files.note_mount(&wanted.target, fs);
        }
    }
    for path in &config.read_only_paths {
        if_present(task, path, protect).map_err(|error| failure("protect", path, error))?;
    }
    for path in &config.masked_paths {
        if_present(task, path, mask).map_err(|error| failure("mask", path, error))?;
    }
    task.fs().namespace().lock_down();
    for (name, value) in &config.settings {
        proc::set(task, name, value).map_err(|error| failure("set", name.as_bytes(), error))?;
    }
    Ok(())
}

fn add(
    task: &Task,
    wanted: &MountConfig,
    image: &mut Option<(ImageFiles, DiskFiles)>,
) -> SysResult<Option<Arc<Mount>>> {
    let (kernel, files) = (task.kernel, &task.kernel.memory_files);
    let (source, is_copied_up) = match &wanted.source {
        MountSource::CopiedUp(source) => (&**source, true),
        source => (source, false),
    };
    let fs: Arc<dyn FileSystem> = match source {
        MountSource::Host(host) => kernel.host_files.mount(host)?,
        MountSource::ThrowAway(host) => {
            Tmpfs::over(files, Task::for_kernel(kernel), kernel.host_files.mount(host)?, None)
        }
        &MountSource::Image { disk_bytes } => {
            let (image, disk) = image.take().or_errno(ENODEV)?;
            let image = Erofs::new(kernel.vfs, image)?;
            kernel.platform.allow_inheriting(image.blobs());
            Tmpfs::over(files, Task::for_kernel(kernel), image, Some((disk, disk_bytes)))
        }
        &MountSource::Tmpfs { mode, uid, gid, size } => {
            Tmpfs::new(files, Permissions { mode, uid, gid }, size)?
        }
        MountSource::Dev => dev::new(files)?,
        MountSource::DevPts => tty::new_devpts(Terminals::of(task).first_instance()),
        MountSource::MessageQueues => task.ipc().queue_fs(task),
        MountSource::Proc => proc::new(task),
        MountSource::Sys => sys::new(task),
        MountSource::Cgroup => cgroup::new(task),
        MountSource::CopiedUp(_) => return err(EINVAL),
        MountSource::Text(text) => tmpfs::text_file(files, text)?,
        MountSource::File { contents, uid, gid } => {
            return write_file(task, &wanted.target, contents, (*uid, *gid)).map(|()| None);
        }
        MountSource::Contents(contents) => {
            if let Err(error) = fill(task, &wanted.target, contents) {
                log::debug!("cannot write {}: {error}", String::from_utf8_lossy(&wanted.target));
            }
            return Ok(None);
        }
        MountSource::Symlink(target) => {
            return make(task, &wanted.target, NewNode::Symlink(target), 0o777, MAX_LINKS).map(|_| None);
        }
    };
    let mut flags = MountFlags::RELATIME;
    flags.set(MountFlags::NOEXEC, wanted.no_exec);
    flags.set(MountFlags::NOSUID, wanted.no_suid);
    flags.set(MountFlags::NODEV, wanted.no_dev);
    flags.set(MountFlags::NOSYMFOLLOW, wanted.no_symfollow);
    let point = find_or_make(task, &wanted.target, fs.root().kind() == FileKind::Directory, MAX_LINKS)?;
    if is_copied_up {
        copy_up::copy_directory(task, point.inode().clone(), fs.root())?;
    }
    attach(task, fs, flags, point).map(Some)
}

fn fill(task: &Task, path: &[u8], mut contents: &[u8]) -> SysResult<()> {
    let file = find_or_make(task, path, false, MAX_LINKS)?.inode().clone();
    // Keep the modification time, so that the file is not reported as one that a guest changed.
    let modified = Some(NewTime::At(file.attributes()?.modified));
    let (opened, length) = (file.clone().open(task, OpenFlags::WRONLY)?, contents.len());
    let Io::Content(content) = opened.io() else { return err(EINVAL) };
    content.write_at(task, 0, &mut contents)?;
    file.change(&AttributeChange { size: Some(length as u64), ..Default::default() })?;
    file.change(&AttributeChange { modified, ..Default::default() })
}

pub fn attach(
    task: &Task,
    fs: Arc<dyn FileSystem>,
    flags: MountFlags,
    point: VfsPath,
) -> SysResult<Arc<Mount>> {
    let (context, source) = (task.fs(), fs.name());
    let mount = Mount::new(task, fs, source.as_bytes(), flags)?;
    context.namespace().attach(task, &mount, point.clone())?;
    // If this mount covers the root, later paths must resolve from the new root.
    context.relocate(&point, &mount.root());
    Ok(mount)
}

/// The parent directory of an absolute path.
fn parent_of(path: &[u8]) -> &[u8] {
    let end = path.iter().rposition(|byte| *byte != b'/').unwrap_or(0);
    &path[..path[..end].iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1)]
}

pub fn find_or_make(task: &Task, path: &[u8], directory: bool, links_left: u32) -> SysResult<VfsPath> {
    match vfs::resolve(task, Fd::CWD, path, Lookup::empty()) {
        Err(ENOENT) if !path.is_empty() => {}
        result => return result,
    }
    if let Ok(link) = vfs::resolve(task, Fd::CWD, path, Lookup::NO_FOLLOW)
        && let LinkTarget::Path(target) = link.inode().link_target(task)?
    {
        let start = if target.starts_with(b"/") { b"" } else { parent_of(path) };
        return find_or_make(
            task,
            &[start, &target].concat(),
            directory,
            links_left.checked_sub(1).or_errno(ELOOP)?,
        );
    }
    let (node, mode) = if directory { (NewNode::Directory, 0o755) } else { (NewNode::Regular, 0o644) };
    make(task, path, node, mode, links_left)
}

/// Makes a file, and the directories above it that are missing.
fn make(task: &Task, path: &[u8], node: NewNode, mode: u32, links_left: u32) -> SysResult<VfsPath> {
    let parent = parent_of(path);
    find_or_make(
        task,
        parent.strip_suffix(b"/").filter(|it| !it.is_empty()).unwrap_or(parent),
        true,
        links_left,
    )?;
    match vfs::names::create(task, Fd::CWD, path, node, mode) {
        Err(EEXIST) => vfs::resolve(task, Fd::CWD, path, Lookup::NO_FOLLOW),
        result => result,
    }
}

/// Creates a file and any missing directories above it, all owned by `uid` and `gid`.
fn write_file(task: &Task, path: &[u8], contents: &[u8], (uid, gid): (u32, u32)) -> SysResult<()> {
    let ends = (1..path.len()).filter(|end| path[*end] == b'/').chain([path.len()]);
    for end in
        ends.filter(|end| matches!(vfs::resolve(task, Fd::CWD, &path[..*end], Lookup::empty()), Err(ENOENT)))
    {
        let (node, mode) =
            if end < path.len() { (NewNode::Directory, 0o755) } else { (NewNode::Regular, 0o644) };
        let inode = vfs::names::create(task, Fd::CWD, &path[..end], node, mode)?.inode().clone();
        inode.change(&AttributeChange { uid: Some(uid), gid: Some(gid), ..Default::default() })?;
        if end == path.len() {
            let file = inode.open(task, OpenFlags::WRONLY)?;
            let Io::Content(file) = file.io() else { return err(EINVAL) };
            if file.write_at(task, 0, &mut &*contents)? < contents.len() {
                return err(ENOSPC);
            }
        }
    }
    Ok(())
}

fn if_present(task: &Task, path: &[u8], action: fn(&Task, VfsPath) -> SysResult<()>) -> SysResult<()> {
    match vfs::resolve(task, Fd::CWD, path, Lookup::empty()) {
        Err(ENOENT | ENOTDIR) => Ok(()),
        found => action(task, found?),
    }
}

fn protect(task: &Task, place: VfsPath) -> SysResult<()> {
    let mount = task.fs().namespace().bind(task, &place, place.clone(), true)?;
    mount.set_flags(mount.flags() | MountFlags::RDONLY);
    Ok(())
}

fn mask(task: &Task, place: VfsPath) -> SysResult<()> {
    let (fs, flags) = if place.is_directory() {
        (Tmpfs::new(&task.kernel.memory_files, ROOT_OWNED, None)?, MountFlags::RDONLY)
    } else {
        (dev::null_device_fs(&task.kernel.memory_files)?, MountFlags::NOSUID)
    };
    attach(task, fs, flags, place).map(drop)
}
