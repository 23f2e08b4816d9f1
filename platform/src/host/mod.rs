//! Safe wrappers for host calls that rustix lacks.

pub(crate) mod headroom;
pub mod lock;
pub(crate) mod notify;
pub(crate) mod process;
mod shared;
pub(crate) mod time;
pub(crate) mod trace;

pub use process::{prefer_low_latency, read_memory};
pub(crate) use shared::{SharedMemory, load_bytes, memfd, store_bytes};

use abi::errno::*;

/// The resolution of the host's coarse clocks. It is read before the Sentry's seccomp filter is installed.
pub static TICK: std::sync::LazyLock<std::time::Duration> = std::sync::LazyLock::new(|| {
    std::time::Duration::from_nanos(
        rustix::time::clock_getres(rustix::time::ClockId::MonotonicCoarse).tv_nsec as u64,
    )
});

/// pwrite(2), by the call that the Sentry needs anyway to append.
pub fn write_at(file: impl std::os::fd::AsFd, bytes: &[u8], offset: u64) -> rustix::io::Result<usize> {
    // An offset of -1 would mean the descriptor's own.
    let offset = offset.min(u64::MAX - 1);
    rustix::io::pwritev2(file, &[std::io::IoSlice::new(bytes)], offset, rustix::io::ReadWriteFlags::empty())
}

/// Maps all of a file for as long as the process lives. It is for the files of the image store, which nothing writes once
/// they have a name.
pub fn map_immutable(file: impl std::os::fd::AsFd) -> SysResult<&'static [u8]> {
    use rustix::mm::{MapFlags, ProtFlags, mmap};
    let size = rustix::fs::seek(&file, rustix::fs::SeekFrom::End(0))? as usize;
    // SAFETY: the mapping is new, is never removed, and its bytes do not change.
    unsafe {
        let start = mmap(std::ptr::null_mut(), size, ProtFlags::READ, MapFlags::PRIVATE, file, 0)?;
        Ok(std::slice::from_raw_parts(start.cast(), size))
    }
}

/// What close(2) would do and say, with the file left open. NFS and FUSE write back then, and report errors.
pub fn flush(file: impl std::os::fd::AsFd) -> SysResult<()> {
    use std::os::fd::IntoRawFd;
    // With no descriptor to spare, the data still goes at the last close.
    let Ok(copy) = rustix::io::fcntl_dupfd_cloexec(file, 0) else { return Ok(()) };
    // SAFETY: the descriptor is ours alone, and is gone even if the call fails.
    check(unsafe { libc::close(copy.into_raw_fd()) }).map(drop)
}

/// Has the host begin to write a file's dirty pages to its disk. Any error is left for `fsync` to report.
pub fn start_writeback(file: impl std::os::fd::AsFd) {
    use std::os::fd::AsRawFd;
    // SAFETY: the call takes no pointer.
    unsafe { libc::sync_file_range(file.as_fd().as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// The result of a libc call that sets `errno`.
fn check(result: impl Into<i64>) -> SysResult<i64> {
    match result.into() {
        -1 => Err(std::io::Error::last_os_error().into()),
        value => Ok(value),
    }
}

/// The rate of the time stamp counter, which is the processor's nominal speed. It takes a millisecond.
pub fn counter_megahertz() -> f64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    let sample = || (std::time::Instant::now(), unsafe { std::arch::x86_64::_rdtsc() });
    let (start, first) = sample();
    while start.elapsed().as_millis() == 0 {}
    let (end, last) = sample();
    last.wrapping_sub(first) as f64 / (end - start).as_secs_f64() / 1e6
}
