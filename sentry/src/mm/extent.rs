//! Maps a file that is one extent of a larger host file. Past its end a guest must get `SIGBUS`, and not the next file.

use crate::vfs::Extent;
use abi::memory::PAGE_SIZE;
use platform::{InjectedCall, Mapping};
use smallvec::SmallVec;
use std::ops::Range;

/// An offset that is past the end of any host file, so that touching it gives `SIGBUS`.
const PAST_THE_END: u64 = 1 << 56;

/// Cuts a range that maps the file from `offset` on, after the file's last page.
fn split_at_end(range: Range<u64>, offset: u64, extent: &Extent) -> (Range<u64>, Range<u64>) {
    let rest = extent.size.next_multiple_of(PAGE_SIZE).saturating_sub(offset);
    let end = range.start + rest.min(range.end - range.start);
    (range.start..end, end..range.end)
}

fn map_from(range: Range<u64>, mapping: &Mapping, extent: &Extent, offset: u64) -> Option<InjectedCall> {
    let file = Some((extent.fd.clone(), offset));
    (!range.is_empty()).then(|| InjectedCall::map(range, Mapping { file, ..*mapping }))
}

/// The calls that make a mapping whose offset is in the guest's file.
pub fn map(range: Range<u64>, mapping: Mapping, extent: Option<&Extent>) -> SmallVec<[InjectedCall; 3]> {
    let (Some(extent), Some((_, offset))) = (extent, &mapping.file) else {
        return smallvec::smallvec![InjectedCall::map(range, mapping)];
    };
    let (within, past) = split_at_end(range, *offset, extent);
    let within = map_from(within, &mapping, extent, extent.start.saturating_add(*offset));
    within.into_iter().chain(map_from(past, &mapping, extent, PAST_THE_END)).collect()
}

/// The calls that move or grow a mapping of the file from `offset` on. The part past the end has no pages to keep, so
/// it is mapped afresh.
pub fn remap(
    old: Range<u64>,
    new: Range<u64>,
    mapping: &Mapping,
    offset: u64,
    extent: &Extent,
) -> Vec<InjectedCall> {
    let has_moved = old.start != new.start;
    let ((old, old_past), (new, new_past)) =
        (split_at_end(old, offset, extent), split_at_end(new, offset, extent));
    let within = (!new.is_empty() && new != old).then(|| InjectedCall::remap(old, new));
    let left = (has_moved && !old_past.is_empty()).then(|| InjectedCall::unmap(old_past));
    within.into_iter().chain(left).chain(map_from(new_past, mapping, extent, PAST_THE_END)).collect()
}
