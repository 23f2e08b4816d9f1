//! Ranges of program text that make syscalls, and their patched copies. They are cached for each file, so that a
//! short-lived process reuses the patches that earlier ones caused.

use crate::base::{Charge, with_scratch};
use crate::mm::MmCaller;
use crate::prelude::*;
use crate::vfs::{File, InodeId};
use abi::elf::{self, FileHeader, ProgramHeader, SectionHeader};
use abi::time::Timespec;
use hashbrown::HashMap;
use platform::{PatchedText, TRAMPOLINES_SIZE};
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use zerocopy::{FromBytes, IntoBytes};

/// Only the start of a larger segment is copied. Runtimes that make their own syscalls put them there.
pub const MAX_TEXT: u64 = 4 << 20;
/// A copy is made once traps have cost about as much as it will.
const BYTES_PER_TRAP: u64 = 8 << 10;
const MIN_TRAPS: u64 = 64;
const MAX_ENTRIES: usize = 512;
const MAX_FUNCTIONS: u32 = 1 << 18;

/// A file's size, and the times of its last changes.
pub type Version = [i64; 5];

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    file: InodeId,
    version: Version,
    offsets: Range<u64>,
    distance: u64,
}

#[derive(Default)]
pub struct Texts(Mutex<HashMap<Key, Arc<Text>>>);

pub struct Text {
    key: Key,
    traps: AtomicU64,
    copy: OnceLock<Option<(PatchedText, Charge)>>,
}

/// `None` for a file so lately changed that another change might not show in its times.
pub fn version_of(file: &File) -> Option<Version> {
    let attributes = file.location.inode().attributes().ok()?;
    let (modified, changed) = (attributes.modified, attributes.changed);
    let nanos = |time: Timespec| i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos);
    let granularity = if changed.nanos == 0 { 2_000_000_000 } else { 20_000_000 };
    let version = [attributes.size as i64, modified.seconds, modified.nanos, changed.seconds, changed.nanos];
    (nanos(crate::base::clock::file_time()) - nanos(changed) > granularity).then_some(version)
}

impl Texts {
    /// `distance` is from the start of the trampolines to the start of the text.
    pub fn get(
        &self,
        file: &File,
        version: Version,
        offsets: Range<u64>,
        distance: u64,
    ) -> Option<Arc<Text>> {
        let key = Key { file: file.location.inode().id(), version, offsets, distance };
        let mut texts = self.0.lock();
        if texts.len() >= MAX_ENTRIES && !texts.contains_key(&key) {
            texts.retain(|_, text| Arc::strong_count(text) > 1);
            if texts.len() >= MAX_ENTRIES {
                return None;
            }
        }
        Some(
            texts
                .entry(key.clone())
                .or_insert_with(|| Arc::new(Text { key, traps: 0.into(), copy: OnceLock::new() }))
                .clone(),
        )
    }
}

impl Text {
    pub fn copy(&self) -> Option<&PatchedText> {
        self.copy.get()?.as_ref().map(|(copy, _)| copy)
    }

    /// Counts a trap, and returns the copy if there is one by now.
    pub fn note_trap(&self, task: &dyn MmCaller, file: &File) -> Option<&PatchedText> {
        let size = self.key.offsets.end - self.key.offsets.start;
        if self.traps.fetch_add(1, Relaxed) == (size / BYTES_PER_TRAP).max(MIN_TRAPS) {
            let _ = self.copy.set(self.make_copy(task, file, size));
        }
        self.copy()
    }

    fn make_copy(&self, task: &dyn MmCaller, file: &File, size: u64) -> Option<(PatchedText, Charge)> {
        let budget = task.budget();
        // Patching is only an optimisation, so it must not use memory that the guest may need.
        let charge = budget.charge(TRAMPOLINES_SIZE + size).filter(|_| budget.used() < budget.limit() / 8)?;
        let Range { start, end } = self.key.offsets;
        let boundaries = boundaries(task, file)?
            .filter(|offset| (start..end).contains(offset))
            .map(|offset| offset - start);
        let copy =
            PatchedText::new(size, self.key.distance, BTreeSet::from_iter(boundaries), |copy, base| {
                with_scratch(size as usize, |buffer| {
                    for done in (0..size).step_by(buffer.len()) {
                        let wanted = buffer.len().min((size - done) as usize);
                        let count = file.read_at(task, start + done, &mut buffer[..wanted])?;
                        if platform::host::write_at(copy, &buffer[..count], base + done)? < count {
                            return err(ENOSPC);
                        }
                    }
                    Ok(())
                })
            });
        (version_of(file)? == self.key.version).then_some((copy.ok()?, charge))
    }
}

fn read_array<T: FromBytes + IntoBytes>(
    task: &dyn MmCaller,
    file: &File,
    offset: u64,
    count: usize,
) -> Option<Vec<T>> {
    let mut values = T::new_vec_zeroed(count).ok().filter(|_| offset <= i64::MAX as u64)?;
    let bytes = values.as_mut_bytes();
    (file.read_at(task, offset, bytes).ok()? == bytes.len()).then_some(values)
}

/// Offsets in an ELF file at which an instruction starts: its functions, or failing those its sections.
fn boundaries(task: &dyn MmCaller, file: &File) -> Option<impl Iterator<Item = u64>> {
    let header =
        read_array::<FileHeader>(task, file, 0, 1)?.pop().filter(|header| header.magic == elf::MAGIC)?;
    let segments: Vec<ProgramHeader> =
        read_array(task, file, header.program_headers, header.program_header_count.into())?;
    let sections = || {
        let sections: Vec<SectionHeader> =
            read_array(task, file, header.section_headers, header.section_count.into())?;
        Some(
            sections
                .iter()
                .filter(|section| section.flags & elf::SECTION_EXECUTE != 0)
                .map(|section| section.address)
                .collect(),
        )
    };
    let addresses = functions(task, file, &segments).or_else(sections)?;
    let code: Vec<_> = segments
        .into_iter()
        .filter(|segment| segment.kind == elf::LOAD && segment.flags & elf::EXECUTE != 0)
        .take(8)
        .collect();
    Some(addresses.into_iter().filter_map(move |address| {
        code.iter().find_map(|segment| {
            address
                .checked_sub(segment.address)
                .filter(|within| *within < segment.file_size)?
                .checked_add(segment.offset)
        })
    }))
}

/// The addresses in the unwinder's search table.
fn functions(task: &dyn MmCaller, file: &File, segments: &[ProgramHeader]) -> Option<Vec<u64>> {
    /// Version 1, with the encodings that every linker uses.
    const FORMAT: u32 = 0x3b03_1b01;
    let table = segments.iter().find(|segment| segment.kind == elf::GNU_EH_FRAME)?;
    let [FORMAT, _, count @ ..MAX_FUNCTIONS] = read_array::<u32>(task, file, table.offset, 3)?[..] else {
        return None;
    };
    let entries: Vec<[i32; 2]> = read_array(task, file, table.offset + 12, count as usize)?;
    Some(entries.iter().map(|[start, _]| table.address.wrapping_add_signed((*start).into())).collect())
}
