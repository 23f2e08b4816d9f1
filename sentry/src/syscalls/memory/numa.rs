//! Memory policies, on a machine with one node.

use crate::kernel::prelude::*;
use crate::mm::page_range;
use abi::memory::{PAGE_SIZE, page_down};

const DEFAULT: u32 = 0;
const PREFERRED: u32 = 1;
const LOCAL: u32 = 4;
const PREFERRED_MANY: u32 = 5;
/// `MPOL_F_STATIC_NODES` and `MPOL_F_RELATIVE_NODES`
const NUMBERING: u32 = 3 << 14;

const WANTS_NODE: u64 = 1;
const BY_ADDRESS: u64 = 2;
const WANTS_ALLOWED: u64 = 4;

const MOVE: u32 = 2;
const MOVE_ALL: u32 = 4;
const MAX_MASK_BITS: u64 = PAGE_SIZE * 8;

/// Whether a mask has the one node, and whether it has any other.
fn read_mask(task: &Task, mask: UserPtr<u64>, size: u64) -> SysResult<(bool, bool)> {
    let bits = size.wrapping_sub(1);
    if mask.is_null() || bits == 0 {
        return Ok((false, false));
    }
    let count = Some(bits).filter(|bits| *bits <= MAX_MASK_BITS).or_errno(EINVAL)?.div_ceil(64);
    let mut words = task.read_array(mask, count as usize)?;
    words[count as usize - 1] &= u64::MAX >> (count * 64 - bits);
    Ok((words[0] & 1 != 0, words[0] > 1 || words[1..].iter().any(|word| *word != 0)))
}

fn read_policy(task: &Task, mode: u32, mask: UserPtr<u64>, size: u64) -> SysResult<u16> {
    let (kind, numbering) = (mode & !NUMBERING, mode & NUMBERING);
    if kind > PREFERRED_MANY || numbering == NUMBERING {
        return err(EINVAL);
    }
    match (kind, read_mask(task, mask, size)?) {
        (DEFAULT, (false, false)) => Ok(DEFAULT as u16),
        (PREFERRED | LOCAL, (false, false)) if numbering == 0 => Ok(LOCAL as u16),
        (DEFAULT | LOCAL, _) | (_, (false, _)) => err(EINVAL),
        _ => Ok(mode as u16),
    }
}

pub fn set_mempolicy(task: &Task, mode: u32, mask: UserPtr<u64>, size: u64) -> SysResult<()> {
    read_policy(task, mode, mask, size).map(|policy| task.info.lock().scheduling.memory_policy = policy)
}

pub fn get_mempolicy(
    task: &Task,
    mode: UserPtr<u32>,
    mask: UserPtr<u64>,
    size: u64,
    address: u64,
    flags: u64,
) -> SysResult<()> {
    const INTERLEAVE: u32 = 3;
    if !mask.is_null() && !(1..=MAX_MASK_BITS + 1).contains(&size) || flags > WANTS_ALLOWED {
        return err(EINVAL);
    }
    let policy = u32::from(match flags & BY_ADDRESS {
        0 if address != 0 && flags != WANTS_ALLOWED => return err(EINVAL),
        0 => task.info.lock().scheduling.memory_policy,
        _ => task.memory()?.with_vma(address, |vma| vma.vm_flags.policy()).or_errno(EFAULT)?,
    });
    if flags == WANTS_NODE && policy & !NUMBERING != INTERLEAVE {
        return err(EINVAL);
    }
    task.write_optional(mode, &if flags & (WANTS_NODE | WANTS_ALLOWED) == 0 { policy } else { 0 })?;
    if mask.is_null() {
        return Ok(());
    }
    let has_node = flags == WANTS_ALLOWED || !matches!(policy, DEFAULT | LOCAL);
    let words: Vec<_> = (0..(size - 1).div_ceil(64)).map(|index| u64::from(has_node && index == 0)).collect();
    task.write_array(mask, &words)
}

fn check_moving(task: &Task, flags: u32, allowed: u32) -> SysResult<()> {
    if flags & !allowed != 0 {
        return err(EINVAL);
    }
    if flags & MOVE_ALL == 0 { Ok(()) } else { task.credentials().require(Caps::SYS_NICE) }
}

pub async fn mbind(
    task: &Task,
    address: UserAddr,
    length: u64,
    mode: u32,
    mask: UserPtr<u64>,
    size: u64,
    flags: u32,
) -> SysResult<()> {
    const STRICT: u32 = 1;
    let policy = read_policy(task, mode, mask, size)?;
    check_moving(task, flags, STRICT | MOVE | MOVE_ALL)?;
    let range = page_range(address, length).or_errno(EINVAL)?;
    task.memory()?.mark(task, range, |vm_flags| vm_flags.set_policy(policy)).await.or_errno(EFAULT)
}

fn inspect(task: &Task, pid: Pid) -> SysResult<Arc<Task>> {
    Some(task.find_or_self(pid)?).filter(|target| task.may_inspect(target, false)).or_errno(EPERM)
}

pub fn migrate_pages(
    task: &Task,
    pid: Pid,
    size: u64,
    from: UserPtr<u64>,
    to: UserPtr<u64>,
) -> SysResult<()> {
    let (_, to) = (read_mask(task, from, size)?, read_mask(task, to, size)?);
    inspect(task, pid)?;
    match to {
        (true, true) if !task.credentials().has(Caps::SYS_NICE) => err(EPERM),
        (true, _) => Ok(()),
        _ => err(EINVAL),
    }
}

pub fn move_pages(
    task: &Task,
    pid: Pid,
    count: usize,
    pages: UserPtr<u64>,
    nodes: UserPtr<i32>,
    status: UserPtr<i32>,
    flags: u32,
) -> SysResult<()> {
    check_moving(task, flags, MOVE | MOVE_ALL)?;
    let target = inspect(task, pid)?;
    for index in 0..count {
        let page = page_down(task.read(pages.at(index)?)?);
        if !nodes.is_null() && task.read(nodes.at(index)?)? != 0 {
            return err(ENODEV);
        }
        let node = match target.residence(page..page.saturating_add(PAGE_SIZE)).as_deref() {
            Ok([1]) => 0,
            Ok(_) => -ENOENT.raw(),
            Err(_) => -EFAULT.raw(),
        };
        task.write(status.at(index)?, &node)?;
    }
    Ok(())
}
