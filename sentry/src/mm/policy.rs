//! Flags of a VMA that the host need not know of, such as its NUMA policy.

use super::{MemoryManager, VmFlags};
use crate::mm::MmCaller;
use crate::prelude::*;
use std::ops::Range;

/// Where `VmFlags` holds the memory policy of mbind(2).
const POLICY_SHIFT: u32 = 16;

impl VmFlags {
    pub fn policy(self) -> u16 {
        (self.bits() >> POLICY_SHIFT) as u16
    }

    pub fn set_policy(&mut self, policy: u16) {
        *self = Self::from_bits_retain(
            self.bits() & !(u32::MAX << POLICY_SHIFT) | u32::from(policy) << POLICY_SHIFT,
        );
    }
}

impl MemoryManager {
    /// `ENOMEM`, with nothing changed, unless all of `range` is mapped.
    pub async fn mark(
        &self,
        task: &dyn MmCaller,
        range: Range<u64>,
        change: impl Fn(&mut VmFlags),
    ) -> SysResult<()> {
        let _changing = self.changing.lock().await;
        let mut state = self.state.write();
        if state.map.mapped_until(range.clone()) != range.end || state.is_full(task) {
            return err(ENOMEM);
        }
        state.map.change(range, |vma| change(&mut vma.vm_flags));
        Ok(())
    }
}
