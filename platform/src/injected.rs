//! Injected calls: the host syscalls that the Sentry has a stub make in order to change its address space.

use crate::layout::FILE_FD;
use abi::memory::Protection;
use abi::sysno;
use std::os::fd::OwnedFd;
use std::sync::Arc;

// The values that the stub's filter allows.
pub const PROTECTIONS: i32 = Protection::ACCESS.bits() as i32;
pub const MAP_FLAGS: i32 = libc::MAP_SHARED
    | libc::MAP_PRIVATE
    | libc::MAP_FIXED
    | libc::MAP_ANONYMOUS
    | libc::MAP_NORESERVE
    | libc::MAP_POPULATE;
pub const REMAP_FLAGS: i32 = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
pub const ADVICE: &[i32] =
    &[Advice::Discard as i32, Advice::Free as i32, Advice::HugePages as i32, Advice::SmallPages as i32];
/// Every stub is the Sentry's own child, with its own descriptors, CPU clock and signal handlers: the
/// host resets a handler when it forces a signal.
pub const FORK: i32 = libc::CLONE_PARENT | libc::SIGCHLD;
pub const SHARE_MEMORY: i32 = FORK | libc::CLONE_VM | libc::CLONE_FS;

#[derive(Clone, Copy, Debug)]
#[repr(i32)]
pub enum Advice {
    Discard = libc::MADV_DONTNEED,
    Free = libc::MADV_FREE,
    HugePages = libc::MADV_HUGEPAGE,
    SmallPages = libc::MADV_NOHUGEPAGE,
}

/// What to map. It replaces whatever was there.
#[derive(Clone)]
pub struct Mapping {
    pub protection: Protection,
    /// With the offset in it. Without one the pages are private and zeroed.
    pub file: Option<(Arc<OwnedFd>, u64)>,
    pub shared: bool,
    pub reserve: bool,
    pub populate: bool,
    /// It does no harm if stubs keep the file open: it is not a writer, and holds no guest's memory.
    pub may_keep_file: bool,
}

impl Mapping {
    pub fn anonymous(protection: Protection) -> Self {
        Self { protection, file: None, shared: false, reserve: true, populate: false, may_keep_file: false }
    }

    pub fn private(protection: Protection, file: Arc<OwnedFd>, offset: u64) -> Self {
        Self { file: Some((file, offset)), ..Self::anonymous(protection) }
    }
}

/// One host call, every argument of which the Sentry chose.
#[derive(Clone)]
pub struct InjectedCall {
    pub(crate) number: u32,
    pub(crate) arguments: [u64; 6],
    /// What must be on the descriptor in the fifth argument when the call runs.
    pub(crate) file: Option<Arc<OwnedFd>>,
    pub(crate) may_keep_file: bool,
}

impl PartialEq for InjectedCall {
    fn eq(&self, other: &Self) -> bool {
        let parts = |call: &Self| (call.number, call.arguments, call.file.as_ref().map(Arc::as_ptr));
        parts(self) == parts(other)
    }
}

type Range = std::ops::Range<u64>;

/// The processor reads any page that it may write, but the host would not let the Sentry do so.
fn on_host(mut protection: Protection) -> u64 {
    if protection.contains(Protection::WRITE) {
        protection |= Protection::READ;
    }
    protection.bits().into()
}

impl InjectedCall {
    pub(crate) fn new(number: u32, arguments: [u64; 6]) -> Self {
        Self { number, arguments, file: None, may_keep_file: false }
    }

    fn on_range(number: u32, range: Range, [c, d, e, f]: [u64; 4]) -> Self {
        Self::new(number, [range.start, range.end - range.start, c, d, e, f])
    }

    pub fn map(range: Range, mapping: Mapping) -> Self {
        let flag = |flag, wanted| if wanted { flag } else { 0 };
        let flags = libc::MAP_FIXED
            | if mapping.shared { libc::MAP_SHARED } else { libc::MAP_PRIVATE }
            | flag(libc::MAP_ANONYMOUS, mapping.file.is_none())
            | flag(libc::MAP_NORESERVE, !mapping.reserve)
            | flag(libc::MAP_POPULATE, mapping.populate);
        let (file, offset) = mapping.file.unzip();
        let rest = [on_host(mapping.protection), flags as u64, FILE_FD as u64, offset.unwrap_or(0)];
        Self { file, may_keep_file: mapping.may_keep_file, ..Self::on_range(sysno::mmap, range, rest) }
    }

    /// What `map` made this call of.
    pub fn mapping(&self) -> Option<(Range, Mapping)> {
        let [start, size, protection, flags, _, offset] = self.arguments;
        let has = |flag: i32| flags & flag as u64 != 0;
        let mapping = || Mapping {
            protection: Protection::from_bits_retain(protection as u32),
            file: self.file.clone().map(|file| (file, offset)),
            shared: has(libc::MAP_SHARED),
            reserve: !has(libc::MAP_NORESERVE),
            populate: has(libc::MAP_POPULATE),
            may_keep_file: self.may_keep_file,
        };
        (self.number == sysno::mmap).then(|| (start..start + size, mapping()))
    }

    /// For a call that maps a file: whether the stub may keep it.
    pub fn may_keep_file(&self) -> Option<bool> {
        self.file.as_ref().map(|_| self.may_keep_file)
    }

    pub fn unmap(range: Range) -> Self {
        Self::on_range(sysno::munmap, range, [0; 4])
    }

    pub fn protect(range: Range, protection: Protection) -> Self {
        Self::on_range(sysno::mprotect, range, [on_host(protection), 0, 0, 0])
    }

    /// Resizes in place if both ranges start at the same address, and otherwise moves.
    pub fn remap(old: Range, new: Range) -> Self {
        let flags = if old.start == new.start { 0 } else { REMAP_FLAGS as u64 };
        Self::on_range(sysno::mremap, old, [new.end - new.start, flags, new.start, 0])
    }

    pub fn advise(range: Range, advice: Advice) -> Self {
        Self::on_range(sysno::madvise, range, [advice as u64, 0, 0, 0])
    }

    /// A stub keeps the file that it last mapped, since the next mapping is often of the same one. This call closes
    /// that file. Inject it only straight after a mapping of a file that it may not keep.
    pub fn release_file() -> Self {
        Self::new(sysno::close, [FILE_FD as u64, 0, 0, 0, 0, 0])
    }

    /// A call that does nothing, for the sake of the file that comes with it.
    pub(crate) fn hold(file: Arc<OwnedFd>, descriptor: i32) -> Self {
        Self { file: Some(file), ..Self::new(sysno::mprotect, [0, 0, 0, 0, descriptor as u64, 0]) }
    }

    pub(crate) fn clone_process(share_memory: bool) -> Self {
        Self::new(sysno::clone, [if share_memory { SHARE_MEMORY } else { FORK } as u64, 0, 0, 0, 0, 0])
    }
}
