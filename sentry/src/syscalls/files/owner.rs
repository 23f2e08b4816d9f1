//! `F_SETOWN`, `F_SETSIG` and the related commands of fcntl(2).

use crate::caller::SignalTarget;
use crate::kernel::prelude::*;
use crate::vfs::File;
use crate::vfs::signalling::Recipient;
use abi::raw::general::{F_OWNER_PGRP, F_OWNER_PID, F_OWNER_TID};

/// As `struct f_owner_ex`. The id is 0 if there is no owner, or none any more.
pub fn get(task: &Task, file: &File) -> [i32; 2] {
    let Some(Recipient { kind, target }) = file.owner().recipient() else { return [F_OWNER_TID as i32, 0] };
    [kind as i32, target.upgrade().map_or(0, |target| task.pid_to_user(target.id()))]
}

pub fn set(task: &Task, file: &File, [kind, id]: [i32; 2]) -> SysResult<()> {
    let found = task.pid_from_user(id).and_then(|id| {
        let task_set = task.kernel.tasks.lock();
        let target: Weak<dyn SignalTarget> = match kind as u32 {
            F_OWNER_TID => Arc::downgrade(&task_set.task(id)?) as _,
            F_OWNER_PID => Arc::downgrade(&task_set.task(id)?.process) as _,
            _ => task_set.group(id).map(|group| Arc::downgrade(&group)).or_else(|_| {
                // A process that leads no group is accepted, and nobody is signalled.
                task_set.task(id).map(|_| Weak::new())
            })? as _,
        };
        Ok(Recipient { kind: kind as u32, target })
    });
    if kind as u32 > F_OWNER_PGRP {
        return err(EINVAL);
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
    set(task, file, [kind as i32, number.checked_abs().or_errno(EINVAL)?])
}
