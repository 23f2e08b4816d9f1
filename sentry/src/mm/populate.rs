//! Bringing pages into memory ahead of their use.

use super::{Vma, with_scratch};
use crate::prelude::*;
use abi::memory::{PAGE_SIZE, Protection};
use std::ops::Range;

impl Task {
    /// `MADV_POPULATE_READ` and `MADV_POPULATE_WRITE`
    pub async fn populate(&self, range: Range<u64>, access: Protection) -> SysResult<()> {
        let (vmas, mut next) = (self.memory()?.vmas_within(range.clone()), range.start);
        for (part, vma) in vmas {
            if part.start != next {
                break;
            }
            if !vma.protection.contains(access) {
                return Err(EINVAL);
            }
            next = part.end;
            self.fault_in(part, &vma, access == Protection::WRITE).await?;
        }
        if next == range.end { Ok(()) } else { Err(ENOMEM) }
    }

    /// What mlock(2) does: private pages that can be written become the task's own.
    pub async fn populate_locked(&self, range: Range<u64>) -> SysResult<()> {
        let vmas = self.memory()?.vmas_within(range);
        for (part, vma) in vmas {
            let writes = vma.protection.contains(Protection::WRITE) && !vma.is_shared();
            if vma.protection.intersects(Protection::READ_WRITE) {
                self.fault_in(part, &vma, writes).await.or(Err(ENOMEM))?;
            }
        }
        Ok(())
    }

    async fn fault_in(&self, range: Range<u64>, vma: &Vma, writes: bool) -> SysResult<()> {
        let thread = self.thread()?;
        thread.flush();
        // Writing back what was read is far quicker than the atomic way, but could undo another's write.
        let is_alone = !vma.is_shared() && Arc::strong_count(&self.memory()?) <= 2;
        let mut next = range.start;
        while next < range.end && !self.is_exiting() {
            next += if writes && !is_alone {
                thread.compare_exchange(next, 0, 0).await.map(|_| PAGE_SIZE)?
            } else {
                let count = with_scratch((range.end - next) as usize, |scratch| {
                    let count = thread.read(next, scratch);
                    if writes { thread.write(next, &scratch[..count]) } else { count }
                });
                Some(count as u64).filter(|count| *count > 0).ok_or(EFAULT)?
            };
        }
        Ok(())
    }
}
