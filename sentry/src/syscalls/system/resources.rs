//! Resource limits and usage.

use crate::auth::Ids;
use crate::kernel::prelude::*;
use abi::raw::general::{RUSAGE_CHILDREN, RUSAGE_SELF, RUSAGE_THREAD};
use abi::resource::{Resource, Rlimit, Rusage};

fn resource(number: u32) -> SysResult<Resource> {
    Resource::ALL.get(number as usize).copied().or_errno(EINVAL)
}

pub fn getrlimit(task: &Task, number: u32, out: UserPtr<Rlimit>) -> SysResult<()> {
    task.write(out, &task.limit(resource(number)?))
}

pub fn setrlimit(task: &Task, number: u32, new: UserPtr<Rlimit>) -> SysResult<()> {
    if new.is_null() { err(EFAULT) } else { prlimit64(task, 0, number, new, UserPtr::NULL) }
}

pub fn prlimit64(
    task: &Task,
    pid: Pid,
    number: u32,
    new: UserPtr<Rlimit>,
    old: UserPtr<Rlimit>,
) -> SysResult<()> {
    let (new, target) = (task.read_optional(new)?, task.find_or_self(pid)?);
    let (ours, theirs) = (task.credentials(), target.credentials());
    let same = |ours: Ids, theirs: Ids| [theirs.real, theirs.effective, theirs.saved] == [ours.real; 3];
    if target.tid() != task.tid() && !(same(ours.uid, theirs.uid) && same(ours.gid, theirs.gid)) {
        ours.require_in(&theirs.namespace, Caps::SYS_RESOURCE)?;
    }
    let resource = resource(number)?;
    let previous = target.limit(resource);
    if let Some(new) = new {
        target.process.limits.write().set(resource, new, ours.has(Caps::SYS_RESOURCE))?;
        if resource == Resource::Cpu {
            target.process.enforce_cpu_limit();
        }
    }
    task.write_optional(old, &previous)
}

pub fn getrusage(task: &Task, who: i32, out: UserPtr<Rusage>) -> SysResult<()> {
    let usage = match (who, who as u32) {
        (_, RUSAGE_SELF) => task.process.measured_usage(),
        (_, RUSAGE_THREAD) => task.usage() + task.resident().into(),
        (RUSAGE_CHILDREN, _) => task.process.children_usage(),
        _ => return err(EINVAL),
    };
    task.write(out, &usage.into())
}
