//! Prefaulting pages.

use super::Vma;
use crate::base::with_scratch;
use crate::mm::MmCaller;
use crate::prelude::*;
use abi::memory::{PAGE_SIZE, Protection};
use std::ops::Range;

/// `MADV_POPULATE_READ` and `MADV_POPULATE_WRITE`
pub async fn populate(task: &dyn MmCaller, range: Range<u64>, access: Protection) -> SysResult<()> {
    let (vmas, mut next) = (task.memory()?.vmas_within(range.clone()), range.start);
    for (part, vma) in vmas {
        if part.start != next {
            break;
        }
        if !vma.protection.contains(access) {
            return err(EINVAL);
        }
        next = part.end;
        fault_in(task, part, &vma, access == Protection::WRITE).await?;
    }
    if next == range.end { Ok(()) } else { err(ENOMEM) }
}

/// What mlock(2) does: private pages that can be written become the task's own.
pub async fn populate_locked(task: &dyn MmCaller, range: Range<u64>) -> SysResult<()> {
    let vmas = task.memory()?.vmas_within(range);
    for (part, vma) in vmas {
        let writes = vma.protection.contains(Protection::WRITE) && !vma.is_shared();
        if vma.protection.intersects(Protection::READ_WRITE) {
            fault_in(task, part, &vma, writes).await.or_errno(ENOMEM)?;
        }
    }
    Ok(())
}

async fn fault_in(task: &dyn MmCaller, range: Range<u64>, vma: &Vma, writes: bool) -> SysResult<()> {
    let thread = task.thread()?;
    thread.flush();
    // Writing back what was read is far quicker than the atomic way, but could undo another's write.
    let is_alone = !vma.is_shared() && !task.memory()?.is_shared();
    let mut next = range.start;
    while next < range.end && !task.is_exiting() {
        next += if writes && !is_alone {
            thread.compare_exchange(next, 0, 0).await.map(|_| PAGE_SIZE)?
        } else {
            let count = with_scratch((range.end - next) as usize, |scratch| {
                let count = thread.read(next, scratch);
                if writes { thread.write(next, &scratch[..count]) } else { count }
            });
            Some(count as u64).filter(|count| *count > 0).or_errno(EFAULT)?
        };
    }
    Ok(())
}
