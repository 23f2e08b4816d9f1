//! The commands of fcntl(2) that choose whom a file signals.

use crate::prelude::*;
use crate::vfs::File;
use crate::vfs::signalling::Recipient;
use abi::raw::general::{F_OWNER_PGRP, F_OWNER_PID, F_OWNER_TID};

/// As `struct f_owner_ex`. The id is 0 if there is no owner, or none any more.
pub fn get(task: &Task, file: &File) -> [i32; 2] {
    let (kind, id) = match file.owner().recipient() {
        None => (F_OWNER_TID, None),
        Some(Recipient::Thread(thread)) => (F_OWNER_TID, thread.upgrade().map(|thread| thread.tid())),
        Some(Recipient::Process(process)) => (F_OWNER_PID, process.upgrade().map(|process| process.pid)),
        Some(Recipient::Group(group)) => (F_OWNER_PGRP, group.upgrade().map(|group| group.id)),
    };
    [kind as i32, id.map_or(0, |id| task.pid_to_user(id))]
}

pub fn set(task: &Task, file: &File, [kind, id]: [i32; 2]) -> SysResult<()> {
    let found = task.pid_from_user(id).and_then(|id| {
        let task_set = task.kernel.tasks.lock();
        Ok(match kind as u32 {
            F_OWNER_TID => Recipient::Thread(Arc::downgrade(&task_set.task(id)?)),
            F_OWNER_PID => Recipient::Process(Arc::downgrade(&task_set.task(id)?.process)),
            _ => Recipient::Group(task_set.group(id).map(|group| Arc::downgrade(&group)).or_else(|_| {
                // A process that leads no group is accepted, and nobody is signalled.
                task_set.task(id).map(|_| Weak::new())
            })?),
        })
    });
    if kind as u32 > F_OWNER_PGRP {
        return Err(EINVAL);
    }
    file.owner().set_recipient(task, (id != 0).then_some(found).transpose()?);
    Ok(())
}

/// As one number, which is negative for a group.
pub fn get_number(task: &Task, file: &File) -> i32 {
    let [kind, id] = get(task, file);
    if kind as u32 == F_OWNER_PGRP { -id } else { id }
}

pub fn set_number(task: &Task, file: &File, number: i32) -> SysResult<()> {
    let kind = if number < 0 { F_OWNER_PGRP } else { F_OWNER_PID };
    set(task, file, [kind as i32, number.checked_abs().ok_or(EINVAL)?])
}
