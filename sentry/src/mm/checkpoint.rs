//! The record of an address space.
//!
//! A save writes only the pages that the host holds privately. Long runs of them are then mapped back from the snapshot, in
//! this sandbox as in its clones, so the next save finds only what has been written since.

use super::map::Map;
use super::saved::{self, Part};
use super::space::{MAX_AUXILIARY_ENTRIES, VmaQuota};
use super::{LOWEST_ADDRESS, MAX_MAP_COUNT, MappedFile, MemoryManager, MmBuilder, MmLayout, VmFlags, Vma};
use crate::base::ObjectId;
use crate::checkpoint::*;
use crate::mm::MmCaller;
use crate::prelude::*;
use crate::snapshot::MemoryRange;
use abi::memory::{PAGE_SIZE, Protection, is_page_aligned};
use hashbrown::HashMap;
use platform::{GUEST_TOP, InjectedCall, Thread};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// A shorter run of writable pages costs less to copy than to map.
const SHORTEST_MAPPED: u64 = 4 * PAGE_SIZE;
/// Runs are mapped, longest first, until the address space has this many VMAs. The rest are copied.
const MAX_VMAS_WITH_PARTS: usize = MAX_MAP_COUNT / 8;

/// `None` stands for zeros, or where a run is mapped, for the VMA's own backing.
type Run = (Range<u64>, Option<Pages>);

/// In the context of a `Saver`: a stub of each address space that has one.
#[derive(Default)]
pub struct Stubs(pub HashMap<ObjectId, i32>);

/// In the context of a `Saver` or a `Loader`: what is left to do in each address space, by one of its threads.
#[derive(Default)]
pub struct HostChanges(HashMap<ObjectId, HostChange>);

#[derive(Default)]
struct HostChange {
    calls: Vec<InjectedCall>,
    mapped: Vec<Run>,
    copied: Vec<Run>,
}

#[derive(Serialize, Deserialize)]
pub struct MemoryRecord {
    executable: Ref,
    dumpable: bool,
    membarrier: u32,
    locks_future: bool,
    #[serde(default)]
    hiwater_rss: u64,
    #[serde(default)]
    hiwater_vm: u64,
    #[serde(default)]
    mdwe: u8,
    code: Range<u64>,
    data: Range<u64>,
    heap: Range<u64>,
    mmap_base: u64,
    stack: u64,
    arguments: Range<u64>,
    environment: Range<u64>,
    auxv: Vec<[u64; 2]>,
    /// They ascend.
    vmas: Vec<VmaRecord>,
    /// What is written over them. Each lies within one.
    copied: Vec<RunRecord>,
}

#[derive(Serialize, Deserialize)]
struct VmaRecord {
    start: u64,
    end: u64,
    prot: u32,
    max_prot: u32,
    flags: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    mempolicy: Option<u16>,
    /// The file, and the offset of `start` in it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    file: Option<(Ref, u64)>,
    /// Its contents, where they are not the file's or zeros.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pages: Option<PagesRecord>,
}

#[derive(Serialize, Deserialize)]
struct RunRecord {
    start: u64,
    end: u64,
    /// `None` for zeros.
    pages: Option<PagesRecord>,
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

fn may_have_own_pages(vma: &Vma) -> bool {
    !vma.vm_flags.intersects(VmFlags::SHARED | VmFlags::UNWRITTEN | VmFlags::PATCHABLE | VmFlags::TRAMPOLINES)
}

/// Divides runs into those to map and those to copy.
fn choose(map: &Map, mut runs: Vec<Run>) -> (Vec<Run>, Vec<Run>) {
    let vma_of = |run: &Run| map.find(run.0.start).map(|(_, vma)| vma);
    runs.retain(|run| {
        run.1.is_some() || vma_of(run).is_some_and(|vma| vma.saved_pages(run.0.start).is_some())
    });
    runs.sort_by_key(|run| std::cmp::Reverse(length(&run.0)));
    let mut room = MAX_VMAS_WITH_PARTS.saturating_sub(map.count()) / 2;
    runs.into_iter().partition(|run| {
        let is_writable = vma_of(run).is_some_and(|vma| vma.protection.contains(Protection::WRITE));
        let is_mapped = room > 0 && (length(&run.0) >= SHORTEST_MAPPED || !is_writable);
        room -= usize::from(is_mapped);
        is_mapped
    })
}

impl VmaRecord {
    fn new(range: Range<u64>, vma: &Vma, saver: &mut Saver) -> Self {
        Self {
            start: range.start,
            end: range.end,
            prot: vma.protection.bits(),
            max_prot: vma.allowed.bits(),
            flags: flag_names(vma.vm_flags),
            mempolicy: Some(vma.vm_flags.policy()).filter(|policy| *policy != 0),
            file: vma.file.as_ref().map(|it| (saver.object(&it.file), it.offset_of(range.start))),
            pages: vma.saved_pages(range.start).map(|pages| saver.pages.record(&pages, length(&range))),
        }
    }

    /// `floor` is the end of the VMA before it.
    fn restore(self, floor: u64, loader: &mut Loader) -> Result<(Range<u64>, Vma)> {
        let range = checked_range(self.start, self.end, floor)?;
        let mut vma = Vma::anonymous(
            Protection::from_bits_truncate(self.prot) & Protection::ACCESS,
            parse_flags(&self.flags)?,
        );
        vma.allowed = Protection::from_bits_truncate(self.max_prot) & Protection::ACCESS;
        vma.vm_flags.set_policy(self.mempolicy.unwrap_or(0));
        if let Some((file, offset)) = self.file {
            check(is_page_aligned(offset) && offset <= i64::MAX as u64, "a mapping's offset is not valid")?;
            let (file, shift) = (loader.object(file)?, offset.wrapping_sub(range.start));
            vma.file = Some(MappedFile { file, shift, guard: None, extent: None });
        }
        if let Some(pages) = self.pages {
            vma.part = Some(Part::new(range.start, Some(&loader.pages(pages, length(&range))?)));
        }
        let is_valid = !vma.vm_flags.contains(VmFlags::TRAMPOLINES)
            && (vma.file.is_some() || !vma.is_shared())
            && (vma.part.is_none() || may_have_own_pages(&vma));
        check(is_valid, "a mapping's flags are not valid").map(|()| (range, vma))
    }
}

fn checked_range(start: u64, end: u64, floor: u64) -> Result<Range<u64>> {
    let is_valid = floor <= start && start < end && end <= GUEST_TOP && is_page_aligned(start | end);
    check(is_valid, "a mapping's addresses are not valid").map(|()| start..end)
}

impl MemoryManager {
    /// Writes the private pages. Returns the map as the snapshot has it, and the runs that go on top.
    fn save_pages(&self, saver: &mut Saver) -> Result<(Map, Vec<Run>)> {
        let Some(stub) = saver.context.state::<Stubs>().0.get(&self.id).copied() else {
            return Ok(Default::default());
        };
        let mut map = self.state.read().map.clone();
        let own = map.all().filter(|(_, vma)| may_have_own_pages(vma));
        let ranges = Vec::from_iter(
            own.map(|(addresses, vma)| MemoryRange { addresses, skips_zeros: vma.file.is_none() }),
        );
        let (mut mapped, copied) = choose(&map, saver.pages.copy_memory(stub, &ranges)?);
        let set_part = |map: &mut Map, (range, pages): &Run| {
            let part = Part::new(range.start, pages.as_ref());
            map.change(range.clone(), |vma| vma.part = Some(part.clone()));
        };
        mapped.iter().for_each(|run| set_part(&mut map, run));
        let earlier =
            Vec::from_iter(map.all().filter_map(|(range, vma)| Some((vma.saved_pages(range.start)?, range))));
        let mut moved = Map::default();
        for (pages, range) in earlier {
            let kept = saver.pages.keep(&pages, length(&range))?;
            if !Arc::ptr_eq(&kept.file, &pages.file) {
                moved.insert(range.clone(), Vma::anonymous(Protection::empty(), VmFlags::empty()));
                let run = (range, Some(kept));
                set_part(&mut map, &run);
                mapped.push(run);
            }
        }
        // Mapping a copy of earlier pages drops what has been written over them.
        let dropped = copied.iter().filter(|run| moved.find(run.0.start).is_some()).cloned().collect();
        let change = HostChange { calls: Vec::new(), mapped, copied: dropped };
        saver.context.state::<HostChanges>().0.insert(self.id, change);
        Ok((map, copied))
    }

    /// Does what a save or a restore has left for this address space, if that has not been done. After a failure its
    /// contents are lost.
    pub async fn apply(&self, changes: &mut HostChanges, thread: &Thread) -> SysResult<()> {
        let Some(HostChange { mut calls, mapped, copied }) = changes.0.remove(&self.id) else {
            return Ok(());
        };
        let vma_at = |address| self.with_vma(address, Vma::clone).or_errno(EFAULT);
        for (range, pages) in mapped {
            let (vma, more) = vma_at(range.start)?.new_part(range.clone(), pages.as_ref())?;
            calls.extend(more);
            self.state.write().map.insert(range, vma);
        }
        // A stub keeps the file that it last mapped, which may be one that must not stay open.
        let is_kept = calls.iter().rev().find_map(InjectedCall::may_keep_file);
        calls.extend((is_kept == Some(false)).then(InjectedCall::release_file));
        thread.execute(&calls).await?;
        for (range, pages) in copied {
            let fill = |offset, buffer: &mut [u8]| match &pages {
                Some(pages) => pages.after(offset).read(buffer),
                None => {
                    buffer.fill(0);
                    Ok(())
                }
            };
            saved::overwrite(thread, range.clone(), vma_at(range.start)?.protection, fill).await?;
        }
        Ok(())
    }
}

impl Save for MemoryManager {
    const KIND: &'static str = "address_space";
    type Record = MemoryRecord;

    fn save(self: &Arc<Self>, saver: &mut Saver) -> Result<Self::Record> {
        let (map, copied) = self.save_pages(saver)?;
        let vmas = map.all().filter(|(_, vma)| !vma.vm_flags.contains(VmFlags::TRAMPOLINES));
        let vmas = vmas.map(|(range, vma)| VmaRecord::new(range, vma, saver)).collect();
        let record_run = |(range, pages): Run| RunRecord {
            pages: pages.map(|pages| saver.pages.record(&pages, length(&range))),
            start: range.start,
            end: range.end,
        };
        let (copied, layout) = (copied.into_iter().map(record_run).collect(), self.layout());
        let mdwe = self.mdwe().bits();
        Ok(MemoryRecord {
            executable: saver.object(&self.executable),
            dumpable: self.dumpable.load(Relaxed),
            membarrier: self.barriers.load(Relaxed),
            locks_future: self.state.read().locks_new_vmas,
            hiwater_vm: map.peak,
            hiwater_rss: self.hiwater_rss.load(Relaxed),
            mdwe,
            code: layout.code,
            data: layout.data,
            heap: layout.heap,
            mmap_base: layout.mapping_top,
            stack: layout.stack,
            arguments: layout.arguments,
            environment: layout.environment,
            auxv: layout.auxiliary_vector.to_vec(),
            vmas,
            copied,
        })
    }

    /// The `Loader`'s context has the kernel's own task as an `Arc<dyn MmCaller>`.
    fn restore(record: Self::Record, loader: &mut Loader) -> Result<Arc<Self>> {
        let MemoryRecord { code, data, heap, mmap_base, stack, arguments, environment, auxv, .. } = record;
        let are_ranges = [&code, &data, &heap, &arguments, &environment]
            .map(|it| it.start <= it.end && it.end <= GUEST_TOP);
        let are_bounded = auxv.len() <= MAX_AUXILIARY_ENTRIES && record.vmas.len() <= MAX_MAP_COUNT + 2;
        check(
            are_ranges == [true; _] && are_bounded && mmap_base <= GUEST_TOP,
            "an address space is not valid",
        )?;
        let (task, mut builder) = (loader.context.get::<Arc<dyn MmCaller>>(), MmBuilder::default());
        let auxiliary_vector = auxv.into();
        builder.layout = MmLayout {
            code,
            data,
            heap,
            mapping_top: mmap_base,
            stack,
            arguments,
            environment,
            auxiliary_vector,
        };

        let mut floor = LOWEST_ADDRESS;
        for vma in record.vmas {
            let (range, mut vma) = vma.restore(floor, loader)?;
            floor = range.end;
            let mapping = vma.host_mapping(range.start).map_err(|error| cannot_map(&vma, &*task, error))?;
            if vma.vm_flags.contains(VmFlags::PATCHABLE) {
                vma.vm_flags -= VmFlags::PATCHABLE;
                builder.add(&*task, range, vma, mapping);
            } else {
                builder.add_unpatched(range, vma, mapping);
            }
        }
        let (mut runs, mut copied) = (record.copied, Vec::<Run>::new());
        runs.sort_by_key(|run| run.start);
        for RunRecord { start, end, pages } in runs {
            let range = checked_range(start, end, copied.last().map_or(LOWEST_ADDRESS, |run| run.0.end))?;
            let vma = builder.map.find(start).filter(|(_, vma)| may_have_own_pages(vma));
            check(
                vma.is_some() && builder.map.mapped_until(range.clone()) == end,
                "saved pages have no mapping",
            )?;
            copied.push((range.clone(), pages.map(|pages| loader.pages(pages, length(&range))).transpose()?));
        }
        let mut quota = VmaQuota::default();
        quota.cover(task.budget(), builder.map.count()).then_some(()).ok_or_else(out_of_memory)?;
        let (memory, calls) = builder.finish(&*task, loader.object(record.executable)?);
        memory.dumpable.store(record.dumpable, Relaxed);
        memory.barriers.store(record.membarrier, Relaxed);
        memory.hiwater_rss.store(record.hiwater_rss, Relaxed);
        let mut state = memory.state.write();
        state.map.peak = state.map.peak.max(record.hiwater_vm);
        (state.locks_new_vmas, *state.quota.get_mut()) = (record.locks_future, quota);
        state.mdwe = super::Mdwe::from_bits_truncate(record.mdwe);
        drop(state);
        loader
            .context
            .state::<HostChanges>()
            .0
            .insert(memory.id, HostChange { calls, mapped: Vec::new(), copied });
        Ok(memory)
    }
}

fn cannot_map(vma: &Vma, task: &dyn MmCaller, error: Errno) -> Error {
    let path = vma.file.as_ref().map(|mapped| mapped.file.location.path(task)).unwrap_or_default();
    Error(format!("cannot map {:?} again: {error}", String::from_utf8_lossy(&path)))
}
