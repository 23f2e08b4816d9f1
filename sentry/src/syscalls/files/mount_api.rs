//! open_tree(2), move_mount(2), mount_setattr(2), statmount(2) and listmount(2).

use super::mounts::{ACCESS_TIMES, check_may_mount, propagation_of};
use super::{LOOKUP_FLAGS, locate_at, lookup_for};
use crate::kernel::prelude::*;
use crate::vfs::{self, Lookup, MountStatus, VfsPath, landlock};
use abi::file::{AtFlags, MountFlags};
use abi::mount::{MountAttr, MountRequest, StatMount, UNIQUE_ID_OFFSET};
use abi::raw::general::*;
use zerocopy::{FromZeros, IntoBytes};

const RECURSIVE: AtFlags = AtFlags::from_bits_retain(AT_RECURSIVE);
const TREE_FLAGS: AtFlags = LOOKUP_FLAGS.union(AtFlags::NO_AUTOMOUNT).union(RECURSIVE);
const MAX_LISTED: usize = 1_000_000;

/// The `MOUNT_ATTR_*` that are each one flag.
const ATTRIBUTES: [(u32, MountFlags); 6] = [
    (MOUNT_ATTR_RDONLY, MountFlags::RDONLY),
    (MOUNT_ATTR_NOSUID, MountFlags::NOSUID),
    (MOUNT_ATTR_NODEV, MountFlags::NODEV),
    (MOUNT_ATTR_NOEXEC, MountFlags::NOEXEC),
    (MOUNT_ATTR_NODIRATIME, MountFlags::NODIRATIME),
    (MOUNT_ATTR_NOSYMFOLLOW, MountFlags::NOSYMFOLLOW),
];
/// The values of the field `MOUNT_ATTR__ATIME`.
const TIMES: [(u32, MountFlags); 3] = [
    (MOUNT_ATTR_RELATIME, MountFlags::RELATIME),
    (MOUNT_ATTR_NOATIME, MountFlags::NOATIME),
    (MOUNT_ATTR_STRICTATIME, MountFlags::empty()),
];

/// It ignores the field of access times.
fn switches(attributes: u64) -> SysResult<MountFlags> {
    if attributes & u64::from(MOUNT_ATTR_IDMAP) != 0 {
        return Err(unsupported("id-mapped mounts", EINVAL));
    }
    let known = ATTRIBUTES.iter().fold(MOUNT_ATTR__ATIME, |all, (bit, _)| all | bit);
    let attributes = u32::try_from(attributes).ok().filter(|it| it & !known == 0).or_errno(EINVAL)?;
    Ok(ATTRIBUTES.into_iter().filter(|(bit, _)| attributes & bit != 0).map(|(_, flag)| flag).collect())
}

pub(super) fn flags_of(attributes: u64) -> SysResult<MountFlags> {
    let times = TIMES.iter().find(|(value, _)| *value == attributes as u32 & MOUNT_ATTR__ATIME);
    Ok(switches(attributes)? | times.or_errno(EINVAL)?.1)
}

fn attributes_of(flags: MountFlags) -> u64 {
    let times = TIMES.iter().find(|(_, flag)| flags.contains(*flag));
    ATTRIBUTES
        .iter()
        .filter(|(_, flag)| flags.contains(*flag))
        .chain(times)
        .map(|(bit, _)| u64::from(*bit))
        .sum()
}

pub fn open_tree(task: &Task, at: Fd, path: UserPath, flags: u32) -> SysResult<Fd> {
    let rest = AtFlags::from_bits_retain(flags & !(OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC));
    let (lookup, clones) = (lookup_for(rest, TREE_FLAGS)?, flags & OPEN_TREE_CLONE != 0);
    if clones {
        check_may_mount(task)?;
    } else if rest.contains(RECURSIVE) {
        return err(EINVAL);
    }
    let mut location = locate_at(task, at, path, lookup)?;
    if clones {
        location = task.fs().namespace().clone_tree(task, &location, rest.contains(RECURSIVE))?.root();
    }
    task.files().insert(task, vfs::open_path(location), flags & OPEN_TREE_CLOEXEC != 0)
}

pub fn move_mount(
    task: &Task,
    from_at: Fd,
    from: UserPath,
    to_at: Fd,
    to: UserPath,
    flags: u32,
) -> SysResult<()> {
    check_may_mount(task)?;
    if flags & !MOVE_MOUNT__MASK != 0 {
        return err(EINVAL);
    }
    if flags & MOVE_MOUNT_SET_GROUP != 0 {
        return Err(unsupported("MOVE_MOUNT_SET_GROUP", EINVAL));
    }
    let locate = |at, path: UserPath, follows: u32, may_be_empty: u32| {
        let mut lookup = Lookup::empty();
        lookup.set(Lookup::NO_FOLLOW, flags & follows == 0);
        lookup.set(Lookup::EMPTY_PATH, flags & may_be_empty != 0);
        locate_at(task, at, path, lookup)
    };
    let source = locate(from_at, from, MOVE_MOUNT_F_SYMLINKS, MOVE_MOUNT_F_EMPTY_PATH)?;
    let target = locate(to_at, to, MOVE_MOUNT_T_SYMLINKS, MOVE_MOUNT_T_EMPTY_PATH)?;
    landlock::check_mounting(&task.credentials())?;
    task.fs().namespace().move_mount(task, &source, target, flags & MOVE_MOUNT_BENEATH != 0)
}

pub fn mount_setattr(
    task: &Task,
    at: Fd,
    path: UserPath,
    flags: AtFlags,
    attributes: UserPtr<MountAttr>,
    size: usize,
) -> SysResult<()> {
    let lookup = lookup_for(flags, TREE_FLAGS)?;
    let attributes = task.read_extensible(attributes, size, size_of::<MountAttr>())?;
    check_may_mount(task)?;
    if attributes.set | attributes.clear | attributes.propagation == 0 {
        return Ok(());
    }
    let propagation = Some(attributes.propagation).filter(|it| *it != 0).map(MountFlags::from_bits_retain);
    let propagation = propagation.map(propagation_of).transpose()?;
    let (mut clear, set);
    clear = switches(attributes.clear)?;
    match [attributes.clear, attributes.set].map(|it| it as u32 & MOUNT_ATTR__ATIME) {
        [0, 0] => set = switches(attributes.set)?,
        [MOUNT_ATTR__ATIME, _] => {
            (clear, set) = (clear | (ACCESS_TIMES - MountFlags::NODIRATIME), flags_of(attributes.set)?)
        }
        _ => return err(EINVAL),
    }
    let (target, namespace) = (locate_at(task, at, path, lookup)?, task.fs().namespace());
    // A file that a stub has closed must not count as a writer.
    vfs::flush_deferred_closes(task);
    namespace.change_flags(&target, flags.contains(RECURSIVE), |old| (old - clear) | set)?;
    propagation
        .map_or(Ok(()), |kind| namespace.set_propagation(task, &target, kind, flags.contains(RECURSIVE)))
}

fn read_request(task: &Task, request: UserPtr<MountRequest>) -> SysResult<MountRequest> {
    let size = task.read::<u32>(request.addr().cast())?;
    let request = task.read_extensible(request, size as usize, MNT_ID_REQ_SIZE_VER0 as usize)?;
    if request.spare != 0 || request.id <= UNIQUE_ID_OFFSET {
        return err(EINVAL);
    }
    if [0, task.fs().namespace().ns.number].contains(&request.namespace) {
        Ok(request)
    } else {
        Err(unsupported("asking about another namespace's mounts", ENOENT))
    }
}

/// The root of a mount of the task's namespace. One that is outside the task's root takes privilege.
fn find(task: &Task, id: u64) -> SysResult<VfsPath> {
    let root = task.fs().namespace().find(id).or_errno(ENOENT)?.root();
    if !root.is_beneath(&task.fs().root()) {
        check_may_mount(task)?;
    }
    Ok(root)
}

pub fn statmount(
    task: &Task,
    request: UserPtr<MountRequest>,
    out: UserAddr,
    size: usize,
    flags: u32,
) -> SysResult<()> {
    const KNOWN: u64 = (STATMOUNT_MNT_OPTS as u64) * 2 - 1;
    if flags != 0 {
        return err(EINVAL);
    }
    let request = read_request(task, request)?;
    let root = find(task, request.id)?;
    let (mount, status) = (root.mount(), MountStatus::of(root.mount(), &task.fs().root()));
    let (device, mut stat) = (root.inode().id().device, StatMount::new_zeroed());
    let wants = |bit: u32| request.parameter & u64::from(bit) != 0;
    stat.mask = request.parameter & KNOWN;
    if wants(STATMOUNT_SB_BASIC) {
        (stat.device, stat.magic) = ([device.major, device.minor], root.statistics()?.magic);
        stat.super_flags = status.is_fs_read_only.into();
    }
    if wants(STATMOUNT_MNT_BASIC) {
        (stat.id, stat.parent_id) = (mount.unique_id(), status.parent.unique_id());
        (stat.old_id, stat.old_parent_id, stat.attributes) =
            (mount.id, status.parent.id, attributes_of(mount.flags()));
        (stat.peer_group, stat.master) = (status.peer_group.unwrap_or(0), status.master.unwrap_or(0));
        let mut kind = mount.flags() & MountFlags::UNBINDABLE;
        kind.set(MountFlags::SHARED, status.peer_group.is_some());
        kind.set(MountFlags::SLAVE, status.master.is_some());
        stat.propagation = if kind.is_empty() { MountFlags::PRIVATE } else { kind }.bits();
    }
    if wants(STATMOUNT_PROPAGATE_FROM) {
        stat.propagate_from = status.master.unwrap_or(0);
    }
    if wants(STATMOUNT_MNT_NS_ID) {
        stat.namespace = task.fs().namespace().ns.number;
    }
    let (options, mut strings) = (mount.fs().options(), Vec::new());
    for (bit, field, text) in [
        (STATMOUNT_FS_TYPE, &mut stat.fs_type, mount.fs().name().as_bytes()),
        (STATMOUNT_MNT_ROOT, &mut stat.root, &status.root[..]),
        (STATMOUNT_MNT_POINT, &mut stat.point, status.point.as_deref().unwrap_or_default()),
        (STATMOUNT_MNT_OPTS, &mut stat.options, options.trim_start_matches(',').as_bytes()),
    ] {
        if text.is_empty() {
            stat.mask &= !u64::from(bit);
        } else if wants(bit) {
            // The offset 0, which a missing string has, is an empty one.
            strings.resize(strings.len().max(1), 0);
            *field = strings.len() as u32;
            strings.extend(text.iter().chain(&[0]));
        }
    }
    let length = size.min(size_of::<StatMount>());
    if length + strings.len() > size {
        return err(EOVERFLOW);
    }
    stat.size = (length + strings.len()) as u32;
    task.write_bytes(out, &[&stat.as_bytes()[..length], &strings].concat())
}

pub fn listmount(
    task: &Task,
    request: UserPtr<MountRequest>,
    out: UserPtr<u64>,
    room: usize,
    flags: u32,
) -> SysResult<usize> {
    if flags & !LISTMOUNT_REVERSE != 0 {
        return err(EINVAL);
    }
    if room > MAX_LISTED {
        return err(EOVERFLOW);
    }
    let MountRequest { id, parameter: last, .. } = read_request(task, request)?;
    if (1..=UNIQUE_ID_OFFSET).contains(&last) {
        return err(EINVAL);
    }
    let top = if id == LSMT_ROOT as u64 { task.fs().root() } else { find(task, id)? };
    let (mut ids, is_reversed) = (task.fs().namespace().ids_beneath(&top), flags != 0);
    ids.retain(|&it| it != id && (last == 0 || if is_reversed { it < last } else { it > last }));
    if is_reversed {
        ids.reverse();
    }
    ids.truncate(room);
    task.write_array(out, &ids).map(|()| ids.len())
}
