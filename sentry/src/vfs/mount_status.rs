//! Describing mounts: for /proc/PID/mounts and mountinfo, statmount(2) and listmount(2).

use super::{Mount, MountNamespace, VfsPath};
use crate::prelude::*;
use abi::file::MountFlags;
use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;

pub struct MountStatus {
    /// The top of a tree is its own parent.
    pub parent: Arc<Mount>,
    /// The path of its root within its file system.
    pub root: Vec<u8>,
    /// `None` if it is outside the reader's root.
    pub point: Option<Vec<u8>>,
    pub peer_group: Option<u64>,
    pub master: Option<u64>,
    pub is_fs_read_only: bool,
}

impl MountStatus {
    /// For a process with this root.
    pub fn of(mount: &Arc<Mount>, root: &VfsPath) -> Self {
        let ((path, is_reachable), (peer_group, master)) = (mount.root().path_from(root), mount.group_ids());
        Self {
            parent: mount.mount_point().map_or(mount.clone(), |point| point.mount),
            root: mount.root().path_in_file_system(),
            point: is_reachable.then_some(path),
            peer_group,
            master,
            is_fs_read_only: mount.super_block.read_only.load(Relaxed),
        }
    }
}

impl MountNamespace {
    fn mounts(&self) -> Vec<Arc<Mount>> {
        let _guard = self.vfs().mount_lock.lock();
        self.base.subtree()
    }

    pub fn find(&self, unique_id: u64) -> Option<Arc<Mount>> {
        self.mounts().into_iter().find(|mount| mount.unique_id() == unique_id)
    }

    /// The unique ids of the mounts whose roots are at or beneath `top`, in ascending order.
    pub fn ids_beneath(&self, top: &VfsPath) -> Vec<u64> {
        let beneath = self.mounts().into_iter().filter(|mount| mount.root().is_beneath(top));
        let mut ids = Vec::from_iter(beneath.map(|mount| mount.unique_id()));
        ids.sort_unstable();
        ids
    }

    /// /proc/PID/mountinfo if `detailed`, or else /proc/PID/mounts, for a process with this root.
    pub(super) fn describe(&self, root: &VfsPath, detailed: bool) -> Vec<u8> {
        let _guard = self.vfs().mount_lock.lock();
        let lines =
            self.base.subtree().into_iter().filter_map(|mount| describe_mount(&mount, root, detailed));
        lines.flat_map(|fields| fields.join(&b' ').into_iter().chain([b'\n'])).collect()
    }
}

/// The fields of a mount's line.
fn describe_mount(mount: &Arc<Mount>, root: &VfsPath, detailed: bool) -> Option<Vec<Vec<u8>>> {
    const OPTIONS: [(MountFlags, &str); 7] = [
        (MountFlags::NOSUID, ",nosuid"),
        (MountFlags::NODEV, ",nodev"),
        (MountFlags::NOEXEC, ",noexec"),
        (MountFlags::NOATIME, ",noatime"),
        (MountFlags::NODIRATIME, ",nodiratime"),
        (MountFlags::RELATIME, ",relatime"),
        (MountFlags::NOSYMFOLLOW, ",nosymfollow"),
    ];
    let status = MountStatus::of(mount, root);
    let path = status.point.as_ref()?;
    let access = |read_only| if read_only { "ro" } else { "rw" };
    let flags = mount.flags();
    let options: String =
        OPTIONS.iter().filter(|(flag, _)| flags.contains(*flag)).map(|(_, name)| *name).collect();
    let (source, kind, own_options) =
        (escape(&mount.super_block.source), mount.fs().name(), mount.fs().options());
    if !detailed {
        let rest = format!("{kind} {}{options}{own_options} 0 0", access(mount.is_read_only()));
        return Some(vec![source, escape(path), rest.into()]);
    }
    let parent = status.parent.id;
    let device = mount.root.inode.id().device;
    let groups = [("shared", status.peer_group), ("master", status.master)];
    let groups = groups.into_iter().filter_map(|(name, id)| Some(format!(" {name}:{}", id?))).collect();
    let propagation: String =
        if flags.contains(MountFlags::UNBINDABLE) { " unbindable".into() } else { groups };
    Some(vec![
        format!("{} {parent} {}:{}", mount.id, device.major, device.minor).into(),
        escape(&status.root),
        escape(path),
        format!("{}{options}{propagation} - {kind}", access(flags.contains(MountFlags::RDONLY))).into(),
        source,
        format!("{}{own_options}", access(status.is_fs_read_only)).into(),
    ])
}

fn escape(field: &[u8]) -> Vec<u8> {
    let mut escaped = Vec::with_capacity(field.len());
    for &byte in field {
        if b" \t\n\\".contains(&byte) {
            let _ = write!(escaped, "\\{byte:03o}");
        } else {
            escaped.push(byte);
        }
    }
    escaped
}
