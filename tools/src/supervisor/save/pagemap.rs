//! Finds the pages that a process has of its own: those that are present and not a file's, or are swapped out.

use abi::memory::PAGE_SIZE;
use anyhow::Result;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;

/// `PAGEMAP_SCAN`, and its `PAGE_IS_*` categories.
const SCAN: libc::c_ulong = 0xc060_6610;
const IS_FILE: u64 = 1 << 2;
const IS_PRESENT: u64 = 1 << 3;
const IS_SWAPPED: u64 = 1 << 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Page {
    Absent,
    Exclusive,
    /// A fork may have it too.
    Shared,
}

pub fn read(pagemap: &File, range: Range<u64>) -> Result<Vec<Page>> {
    let mut entries = vec![0; ((range.end - range.start) / PAGE_SIZE * 8) as usize];
    pagemap.read_exact_at(&mut entries, range.start / PAGE_SIZE * 8)?;
    let page = |entry: &[u8; 8]| match u64::from_ne_bytes(*entry) {
        entry if entry & (PRESENT | SWAPPED) == 0 || entry & FILE != 0 => Page::Absent,
        entry if entry & EXCLUSIVE != 0 => Page::Exclusive,
        _ => Page::Shared,
    };
    Ok(entries.as_chunks().0.iter().map(page).collect())
}

/// Ascending ranges that hold all such pages. They leave out the terabytes that a runtime may have reserved, for which the
/// pagemap would have gigabytes to read.
pub fn candidates(pagemap: &File, smaps: File) -> Result<Vec<Range<u64>>> {
    // Linux 6.7 has the scan.
    scan(pagemap).or_else(|_| from_smaps(smaps))
}

fn scan(pagemap: &File) -> std::io::Result<Vec<Range<u64>>> {
    const BATCH: usize = 1024;
    let (mut start, mut found, mut regions) = (0, Vec::new(), vec![[0u64; 3]; BATCH]);
    while start < platform::GUEST_TOP {
        // `struct pm_scan_arg`
        #[rustfmt::skip]
        let mut argument: [u64; 12] = [
            96, 0, start, platform::GUEST_TOP, 0, regions.as_mut_ptr() as u64, BATCH as u64, 0,
            IS_FILE, IS_FILE, IS_PRESENT | IS_SWAPPED, 0,
        ];
        // SAFETY: the kernel writes only to the argument, and to at most `BATCH` regions.
        let count = unsafe { libc::ioctl(pagemap.as_raw_fd(), SCAN, &raw mut argument) };
        let count = usize::try_from(count).map_err(|_| std::io::Error::last_os_error())?;
        found.extend(regions[..count].iter().map(|[start, end, _]| *start..*end));
        start = if count < BATCH { platform::GUEST_TOP } else { regions[BATCH - 1][1] };
    }
    Ok(found)
}

fn from_smaps(smaps: File) -> Result<Vec<Range<u64>>> {
    let (mut found, mut vma) = (Vec::new(), None);
    for line in BufReader::new(smaps).split(b'\n') {
        let line = line?;
        let mut words =
            line.split(u8::is_ascii_whitespace).filter(|it| !it.is_empty()).map(String::from_utf8_lossy);
        let (first, address) = (words.next().unwrap_or_default(), |text| u64::from_str_radix(text, 16).ok());
        if let Some((start, end)) =
            first.split_once('-').and_then(|(start, end)| address(start).zip(address(end)))
        {
            vma = Some(start..end);
        } else if matches!(&*first, "Anonymous:" | "Swap:") && words.next().is_some_and(|size| size != "0") {
            found.extend(vma.take());
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::mm::{MapFlags, ProtFlags};

    #[test]
    fn the_written_pages_of_a_huge_reservation_are_found_either_way() {
        const START: u64 = 0x2000_0000_0000;
        let (protection, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the mapping is new, and the write is within it.
        unsafe {
            let start = rustix::mm::mmap_anonymous(
                START as _,
                1 << 30,
                protection,
                flags | MapFlags::FIXED_NOREPLACE,
            );
            rustix::mm::madvise(start.unwrap(), 1 << 30, rustix::mm::Advice::LinuxNoHugepage).unwrap();
            ((START + 5 * PAGE_SIZE) as *mut u8).write_volatile(1);
        }
        let open = |name| File::open(format!("/proc/self/{name}")).unwrap();
        let pagemap = open("pagemap");
        for found in [candidates(&pagemap, open("smaps")), from_smaps(open("smaps"))] {
            assert!(found.unwrap().iter().any(|range| range.contains(&(START + 5 * PAGE_SIZE))));
        }
        let pages = read(&pagemap, START + 4 * PAGE_SIZE..START + 6 * PAGE_SIZE).unwrap();
        assert!(pages[0] == Page::Absent && pages[1] != Page::Absent);
    }
}
