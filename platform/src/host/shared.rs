//! Memory that guests can write while we read it.

use crate::layout::{Globals, RequestBitmap, Slot};
use abi::errno::*;
use rustix::fs::MemfdFlags;
use rustix::mm::{MapFlags, ProtFlags};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU8;

pub fn memfd(name: &std::ffi::CStr, size: u64, executable: bool) -> SysResult<OwnedFd> {
    let create = |flags| rustix::fs::memfd_create(name, flags | MemfdFlags::CLOEXEC);
    let file = match create(if executable { MemfdFlags::EXEC } else { MemfdFlags::NOEXEC_SEAL }) {
        // Before Linux 6.3 there was no choice.
        Err(rustix::io::Errno::INVAL) => create(MemfdFlags::empty()),
        result => result,
    }?;
    rustix::fs::ftruncate(&file, size)?;
    Ok(file)
}

/// # Safety
/// The type must consist of atomic integers alone.
pub unsafe trait AllAtomic {}
// SAFETY: see their definitions.
unsafe impl AllAtomic for Globals {}
// SAFETY: likewise.
unsafe impl AllAtomic for RequestBitmap {}
// SAFETY: likewise.
unsafe impl AllAtomic for Slot {}

/// A shared mapping of a file that nobody can shrink.
pub struct SharedMemory(&'static [AtomicU8]);

impl SharedMemory {
    pub fn map(file: impl AsFd, size: usize) -> SysResult<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping aliases nothing of ours, and references to it live no longer than `self`.
        unsafe {
            let start = rustix::mm::mmap(std::ptr::null_mut(), size, access, MapFlags::SHARED, file, 0)?;
            Ok(Self(std::slice::from_raw_parts(start.cast(), size)))
        }
    }

    pub fn leak(self) -> &'static Self {
        Box::leak(Box::new(self))
    }

    pub fn view<T: AllAtomic>(&self, offset: usize) -> &T {
        let start = self.0[offset..offset + size_of::<T>()].as_ptr().cast::<T>();
        assert!(start.is_aligned());
        // SAFETY: the bytes are in bounds and aligned, and any value of them is a valid `T`.
        unsafe { &*start }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        store_bytes(&self.0[offset..offset + bytes.len()], bytes);
    }

    /// Replaces eight bytes with one store, which other cores see whole if they lie in one cache line.
    pub fn write_at_once(&self, offset: usize, bytes: [u8; 8]) {
        let target = self.0[offset..offset + 8].as_ptr();
        // SAFETY: the bytes are in bounds, and are atomics.
        unsafe {
            std::arch::asm!("mov [{}], {}", in(reg) target, in(reg) u64::from_le_bytes(bytes), options(nostack))
        }
    }

    /// Frees whole pages, which then read as zeros.
    pub fn discard(&self, offset: usize, size: usize) {
        let start = self.0[offset..offset + size].as_ptr().cast_mut().cast();
        // SAFETY: the pages are ours, and anybody could have zeroed them.
        let _ = unsafe { rustix::mm::madvise(start, size, rustix::mm::Advice::LinuxRemove) };
    }

    /// Makes whole pages show another part of the file, which must reach that far.
    pub fn redirect(&self, offset: usize, size: usize, file: impl AsFd, file_offset: u64) -> SysResult<()> {
        let start = self.0[offset..offset + size].as_ptr().cast_mut().cast();
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the pages are ours and are replaced in one step, and anybody could have changed their contents.
        unsafe { rustix::mm::mmap(start, size, access, flags, file, file_offset) }?;
        Ok(())
    }

    pub fn bytes(&self) -> &[AtomicU8] {
        self.0
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: no reference to the mapping outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast_mut().cast(), self.0.len()) };
    }
}

/// In assembly, so that the compiler cannot read the shared bytes a second time.
///
/// # Safety
/// Both ranges must be valid, and `target` writable.
unsafe fn copy(source: *const u8, target: *mut u8, count: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        std::arch::asm!("rep movsb", inout("rsi") source => _, inout("rdi") target => _, inout("rcx") count => _,
            options(nostack, preserves_flags));
    }
}

pub fn load_bytes(shared: &[AtomicU8], bytes: &mut [u8]) {
    // SAFETY: both slices hold at least that many bytes.
    unsafe { copy(shared.as_ptr().cast(), bytes.as_mut_ptr(), shared.len().min(bytes.len())) }
}

pub fn store_bytes(shared: &[AtomicU8], bytes: &[u8]) {
    // SAFETY: both slices hold at least that many bytes, and atomics may be written through `&`.
    unsafe { copy(bytes.as_ptr(), shared.as_ptr().cast_mut().cast(), shared.len().min(bytes.len())) }
}
