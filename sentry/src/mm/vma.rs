//! A VMA: a range of an address space with one protection, one set of flags and one backing.

use crate::prelude::*;
use crate::vfs::{Extent, File};
use abi::memory::Protection;
use std::any::Any;

#[derive(Clone)]
pub struct Vma {
    pub protection: Protection,
    /// What `mprotect` may grant.
    pub allowed: Protection,
    pub file: Option<MappedFile>,
    pub vm_flags: VmFlags,
    /// Set if the host maps this range apart from the rest of the VMA that the guest knows.
    pub part: Option<Arc<super::saved::Part>>,
}

#[derive(Clone)]
pub struct MappedFile {
    pub file: Arc<File>,
    /// An address plus this, wrapping, is an offset in the file. So splitting a VMA changes nothing here.
    pub shift: u64,
    /// See `Backing::Host`.
    pub guard: Option<Arc<dyn Any + Send + Sync>>,
    pub extent: Option<Arc<Extent>>,
}

bitflags::bitflags! {
    /// Snapshots hold these names.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct VmFlags: u32 {
        const SHARED = 1;
        const HEAP = 1 << 1;
        const STACK = 1 << 2;
        const GROWS_DOWN = 1 << 3;
        const DONT_FORK = 1 << 4;
        const WIPE_ON_FORK = 1 << 5;
        const LOCKED = 1 << 6;
        /// See `Patchable`.
        const PATCHABLE = 1 << 7;
        /// Reserved addresses that are hidden from the guest.
        const TRAMPOLINES = 1 << 8;
        /// By mseal(2).
        const SEALED = 1 << 9;
        /// `MAP_DROPPABLE`. Linux may drop such pages, and the host is never asked to.
        const DROPPABLE = 1 << 10;
        const DONT_DUMP = 1 << 14;
        /// A private mapping of a file that has never been writable.
        const UNWRITTEN = 1 << 15;
    }
}

impl MappedFile {
    /// See `Mapping::may_keep_file`.
    pub fn may_be_kept(&self) -> bool {
        self.guard.is_none() && !self.file.flags().writable() && self.file.ops().may_stay_open()
    }

    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_add(self.shift)
    }
}

impl Vma {
    pub fn anonymous(protection: Protection, vm_flags: VmFlags) -> Self {
        Self { protection, allowed: Protection::ACCESS, file: None, vm_flags, part: None }
    }

    pub(super) fn extent(&self) -> Option<&Extent> {
        self.file.as_ref().filter(|_| self.saved_pages(0).is_none())?.extent.as_deref()
    }

    pub(super) fn set_locked(&mut self, locked: bool) {
        self.vm_flags.set(VmFlags::LOCKED, locked && !self.vm_flags.contains(VmFlags::DROPPABLE));
    }

    pub fn is_shared(&self) -> bool {
        self.vm_flags.contains(VmFlags::SHARED)
    }

    /// Whether this VMA can merge with an adjacent one.
    pub(super) fn can_merge_with(&self, other: &Self) -> bool {
        self.part.as_ref().map(Arc::as_ptr) == other.part.as_ref().map(Arc::as_ptr) && self.continues(other)
    }

    /// Whether this VMA and an adjacent one are one to the guest.
    pub(super) fn continues(&self, other: &Self) -> bool {
        let same_file = match (&self.file, &other.file) {
            (None, None) => true,
            (Some(ours), Some(theirs)) => Arc::ptr_eq(&ours.file, &theirs.file) && ours.shift == theirs.shift,
            _ => false,
        };
        same_file
            && (self.protection, self.allowed, self.vm_flags)
                == (other.protection, other.allowed, other.vm_flags)
    }
}
