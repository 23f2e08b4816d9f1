//! Keeps reclaimable memory in the Sentry, so that a copy to or from a guest does not make the OOM killer kill a second
//! process.
//!
//! A copy pins the guest's address space. If it needs a page at the limit, the host kills the guest, gains nothing
//! by that, and kills again. So copies start only while the Sentry has pages that the host may take back
//! (`MADV_FREE`). Replacing those meets the limit instead, with nothing pinned.

use super::time::Instant;
use crate::layout::PAGE;
use abi::errno::*;
use parking_lot::{RwLock, RwLockReadGuard};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// The memory that the host may reclaim. It is enough for a few copies at once, and for what guests touch meanwhile.
const OFFERED: usize = 1 << 20;
/// The memory that only `give_up_during` frees.
const WITHHELD: usize = 512 << 10;
const MAX_COPY: usize = OFFERED / 4;
/// Guests cannot use up much in this time.
const TRUSTED_FOR: Duration = Duration::from_micros(50);
/// A copy can wait for a slow file system without end.
const WAIT_FOR_COPIES: Duration = Duration::from_millis(50);

static HEADROOM: OnceLock<Headroom> = OnceLock::new();

struct Headroom {
    /// The pages that are withheld, then those that are offered.
    pages: &'static [AtomicU8],
    /// In nanoseconds of the monotonic clock.
    trusted_until: AtomicU64,
    /// Held shared during each copy, since replacing pages uses up the free memory that copies rely on.
    copying: RwLock<()>,
    is_given_up: AtomicBool,
}

/// Enables the headroom, for a sandbox that has a memory limit.
pub fn keep() -> SysResult<()> {
    if HEADROOM.get().is_none() {
        let _ = HEADROOM.set(Headroom::new()?);
    }
    Ok(())
}

/// Has `copy` do each part of `0..length`, until one falls short. Returns how much was done.
pub fn copy_within(length: usize, mut copy: impl FnMut(std::ops::Range<usize>) -> usize) -> usize {
    let Some(headroom) = HEADROOM.get() else { return copy(0..length) };
    let mut done = 0;
    while done < length {
        let end = length.min(done + MAX_COPY);
        let _copying = headroom.begin_copy();
        done += copy(done..end);
        if done < end {
            break;
        }
    }
    done
}

/// Whether memory is so short that copies are held up. Another worker would only wait too, and take pages.
pub fn is_exhausted() -> bool {
    HEADROOM.get().is_some_and(|headroom| headroom.copying.is_locked_exclusive())
}

/// Frees all of it, and lets no copy start until `work` is done. `None` if there is no memory limit.
pub fn give_up_during<T>(work: impl FnOnce() -> T) -> Option<T> {
    let headroom = HEADROOM.get()?;
    headroom.is_given_up.store(true, Relaxed);
    advise(headroom.pages, Advice::LinuxDontNeed);
    let result = work();
    // A copy that is under way may be what holds a dead guest's memory.
    drop(headroom.copying.try_write_for(WAIT_FOR_COPIES));
    headroom.is_given_up.store(false, Relaxed);
    Some(result)
}

fn advise(pages: &'static [AtomicU8], advice: Advice) {
    // SAFETY: they are whole pages of the headroom, and nothing relies on their contents.
    let _ = unsafe { rustix::mm::madvise(pages.as_ptr().cast_mut().cast(), pages.len(), advice) };
}

/// A byte of each page, which is 0 once that has been freed. They lie in different sets of the cache.
fn marks(pages: &[AtomicU8]) -> impl Iterator<Item = &AtomicU8> {
    pages.chunks(PAGE).enumerate().map(|(index, page)| &page[index * 64 % PAGE])
}

impl Headroom {
    fn new() -> SysResult<Self> {
        let (size, access) = (WITHHELD + OFFERED, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new and is never unmapped. Its bytes are atomics, so the host may zero them.
        let pages = unsafe {
            let start = rustix::mm::mmap_anonymous(std::ptr::null_mut(), size, access, MapFlags::PRIVATE)?;
            std::slice::from_raw_parts(start.cast(), size)
        };
        Ok(Self { pages, trusted_until: 0.into(), copying: RwLock::new(()), is_given_up: false.into() })
    }

    fn offered(&self) -> &'static [AtomicU8] {
        &self.pages[WITHHELD..]
    }

    fn is_whole(&self) -> bool {
        marks(self.offered()).all(|mark| mark.load(Relaxed) != 0)
    }

    fn begin_copy(&self) -> RwLockReadGuard<'_, ()> {
        loop {
            self.ensure();
            let copying = self.copying.read();
            if !self.is_given_up.load(Relaxed) {
                return copying;
            }
            drop(copying);
            std::thread::park_timeout(Duration::from_millis(1));
        }
    }

    fn ensure(&self) {
        let nanos = |instant: Instant| instant.0.as_nanos() as u64;
        if nanos(Instant::now()) < self.trusted_until.load(Relaxed) {
            return;
        }
        if !self.is_whole() {
            let _alone = self.copying.try_write_for(WAIT_FOR_COPIES);
            if !self.is_whole() {
                self.replace();
            }
        }
        self.trusted_until.store(nanos(Instant::after(TRUSTED_FOR)), Relaxed);
    }

    /// It writes to every page, so that the host cannot make room for one by taking another.
    fn replace(&self) {
        let wanted = marks(self.pages).take_while(|_| !self.is_given_up.load(Relaxed));
        wanted.for_each(|mark| mark.store(1, Relaxed));
        advise(self.offered(), Advice::LinuxFree);
    }
}
