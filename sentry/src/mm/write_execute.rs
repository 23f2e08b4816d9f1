//! Memory-deny-write-execute: an address space in which nothing that was written can come to be executed.

use super::{MemoryManager, VmFlags, Vma};
use crate::prelude::*;
use abi::memory::Protection;

bitflags::bitflags! {
    /// `PR_MDWE_*`
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    pub struct Mdwe: u8 {
        const REFUSE_EXEC_GAIN = 1;
        const NO_INHERIT = 2;
    }
}

impl Mdwe {
    /// What a fork or a new program gets.
    pub fn inherited(self) -> Self {
        if self.contains(Self::NO_INHERIT) { Self::empty() } else { self }
    }

    pub(super) fn refuses(self, old: Protection, new: Protection) -> bool {
        self.contains(Self::REFUSE_EXEC_GAIN)
            && new.contains(Protection::EXEC)
            && (new.contains(Protection::WRITE) || !old.contains(Protection::EXEC))
    }
}

impl MemoryManager {
    pub fn mdwe(&self) -> Mdwe {
        self.state.read().mdwe
    }

    /// `PR_SET_MDWE`, which cannot be undone.
    pub fn set_mdwe(&self, new: Mdwe) -> SysResult<()> {
        let mdwe = &mut self.state.write().mdwe;
        match new {
            Mdwe::NO_INHERIT => return err(EINVAL),
            _ if !mdwe.is_empty() && *mdwe != new => return err(EPERM),
            _ => *mdwe = new,
        }
        Ok(())
    }

    /// For a program that has just been loaded. `EACCES` if one of its segments is writable and executable.
    pub fn inherit_mdwe(&self, from: &Self) -> SysResult<()> {
        let mdwe = from.mdwe().inherited();
        if mdwe.is_empty() {
            return Ok(());
        }
        let is_refused = |vma: &Vma| {
            !vma.vm_flags.contains(VmFlags::STACK) && mdwe.refuses(vma.protection, vma.protection)
        };
        if self.vmas().iter().any(|(_, vma)| is_refused(vma)) { err(EACCES) } else { self.set_mdwe(mdwe) }
    }
}
