//! File handles. They tell files apart, which is what most programs want them for, but open nothing.

use super::locate_at;
use crate::kernel::prelude::*;
use crate::vfs::Lookup;
use abi::file::AtFlags;

const MAX_SIZE: u32 = 128;
/// `FILEID_INO64_GEN`: an inode number of 64 bits, and a generation.
const KIND: u32 = 0x81;
const SIZE: u32 = 12;
const INVALID: u32 = 0xff;

const UNIQUE_MOUNT_ID: u32 = 1;
const CONNECTABLE: u32 = 2;
const ONLY_IDENTIFIES: u32 = 0x200;

pub fn name_to_handle_at(
    task: &Task,
    at: Fd,
    path: UserPath,
    handle: UserPtr<u32>,
    mount_id: UserAddr,
    flags: u32,
) -> SysResult<()> {
    let (follow, empty) = (AtFlags::SYMLINK_FOLLOW.bits(), AtFlags::EMPTY_PATH.bits());
    if flags & !(follow | empty | UNIQUE_MOUNT_ID | CONNECTABLE | ONLY_IDENTIFIES) != 0
        || flags & CONNECTABLE != 0 && flags & (ONLY_IDENTIFIES | empty) != 0
    {
        return err(EINVAL);
    }
    let mut lookup = Lookup::empty();
    lookup.set(Lookup::NO_FOLLOW, flags & follow == 0);
    lookup.set(Lookup::EMPTY_PATH, flags & empty != 0);
    let location = locate_at(task, at, path, lookup)?;
    if flags & CONNECTABLE != 0 {
        return err(EOPNOTSUPP);
    }
    let room = Some(task.read(handle)?).filter(|room| *room <= MAX_SIZE).or_errno(EINVAL)?;
    let mount = location.mount();
    let id = if flags & UNIQUE_MOUNT_ID == 0 { mount.id.into() } else { mount.unique_id() }.to_ne_bytes();
    task.write_bytes(mount_id, &id[..if flags & UNIQUE_MOUNT_ID == 0 { 4 } else { 8 }])?;
    if room < SIZE {
        return task.write_array(handle, &[SIZE, INVALID]).and(err(EOVERFLOW));
    }
    let attributes = location.inode().attributes()?;
    let (number, generation) =
        (attributes.id.number, attributes.btime.map_or(0, |btime| btime.nanos ^ btime.seconds));
    task.write_array(handle, &[SIZE, KIND, number as u32, (number >> 32) as u32, generation as u32])
}

pub fn open_by_handle_at(_task: &Task) -> SysResult<()> {
    err(EPERM)
}
