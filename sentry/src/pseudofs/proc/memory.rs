//! The files that describe or expose an address space.

use super::ProcSubject;
use crate::base::{Sink, Source, with_scratch};
use crate::checkpoint::{self, Ref, Saver};
use crate::config::{SMAPS_FIELDS, SmapsEntry};
use crate::kernel::prelude::*;
use crate::mm::{MemoryManager, VmFlags, Vma};
use crate::pseudofs::synthetic::line;
use crate::vfs::{Content, FileOps, Io, SlowWrite};
use abi::memory::{PAGE_SIZE, PROCMAP_QUERY, ProcmapQuery, Protection};
use std::ops::Range;
use zerocopy::IntoBytes;

/// Where the names in /proc/PID/maps start.
const NAME_COLUMN: usize = 73;
/// More than exec allows for arguments and environment together.
const MAX_STRINGS: u64 = 8 << 20;

/// The bytes of an address space, by use.
#[derive(Default)]
pub struct Sizes {
    pub peak: u64,
    pub total: u64,
    pub locked: u64,
    pub data: u64,
    pub stack: u64,
    pub program: u64,
    pub libraries: u64,
    pub resident: crate::config::Resident,
}

impl Sizes {
    pub fn of(task: &Task) -> Option<Self> {
        let memory = task.memory().ok()?;
        let (mut sizes, code) = (Self { resident: task.resident(), ..Self::default() }, memory.layout().code);
        for (range, vma) in memory.vmas() {
            let size = range.end - range.start;
            sizes.total += size;
            sizes.locked += if vma.vm_flags.contains(VmFlags::LOCKED) { size } else { 0 };
            match (vma.protection.contains(Protection::WRITE), vma.protection.contains(Protection::EXEC)) {
                _ if vma.vm_flags.intersects(VmFlags::STACK | VmFlags::GROWS_DOWN) => sizes.stack += size,
                (true, _) if !vma.is_shared() => sizes.data += size,
                (false, true) if range.start < code.end && code.start < range.end => sizes.program += size,
                (false, true) => sizes.libraries += size,
                _ => {}
            }
        }
        Some(Self { peak: sizes.total.saturating_add(memory.shrinkage()), ..sizes })
    }
}

/// /proc/PID/statm
pub fn pages(_: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let Sizes { total, data, stack, program, resident, .. } =
        Sizes::of(&*subject.task()?).unwrap_or_default();
    let [total, resident, shared, program, data] =
        [total, resident.total, resident.shared, program, data + stack].map(|bytes| bytes / PAGE_SIZE);
    line(format_args!("{total} {resident} {shared} {program} 0 {data} 0"))
}

/// With the vDSO.
fn visible_vmas(task: &Task) -> Vec<(Range<u64>, Vma)> {
    let vdso = (platform::VDSO, Vma::anonymous(Protection::READ | Protection::EXEC, VmFlags::empty()));
    task.memory().map(|memory| memory.vmas().into_iter().chain([vdso]).collect()).unwrap_or_default()
}

fn name_of(reader: &Task, range: &Range<u64>, vma: &Vma) -> Vec<u8> {
    match &vma.file {
        Some(mapped) => mapped.file.location.path(reader),
        None if vma.vm_flags.contains(VmFlags::HEAP) => b"[heap]".into(),
        None if vma.vm_flags.contains(VmFlags::STACK) => b"[stack]".into(),
        None if *range == platform::VDSO => b"[vdso]".into(),
        None => Vec::new(),
    }
}

/// The offset of `address` in the VMA's file, and that file's device and inode number.
fn backing_of(vma: &Vma, address: u64) -> (u64, abi::file::DeviceId, u64) {
    vma.file.as_ref().map_or_else(Default::default, |mapped| {
        let id = mapped.file.location.inode().id();
        (mapped.offset_of(address), id.device, id.number)
    })
}

fn named_vmas(reader: &Task, task: &Task) -> Vec<(Range<u64>, Vma, Vec<u8>)> {
    let name = |(range, vma)| {
        let name = name_of(reader, &range, &vma);
        (range, vma, name)
    };
    visible_vmas(task).into_iter().map(name).collect()
}

pub fn maps(reader: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let mut text = Vec::new();
    for (range, vma, name) in named_vmas(reader, &*subject.inspect(reader)?) {
        describe_vma(&mut text, range, &vma, &name);
    }
    Ok(text)
}

/// `PROCMAP_QUERY`. No build id is ever found, as for a file that has none.
pub fn query_maps(reader: &Task, subject: &ProcSubject, request: u32, argument: UserAddr) -> SysResult<u64> {
    const RIGHTS: u64 = 0xf;
    const SHARED: u64 = 8;
    const COVERING_OR_NEXT: u64 = 0x10;
    const FILE_BACKED: u64 = 0x20;
    if request != PROCMAP_QUERY {
        return err(ENOTTY);
    }
    let size = reader.read::<u64>(argument.cast())? as usize;
    let mut query = reader.read_extensible::<ProcmapQuery>(argument.cast(), size, 3 * size_of::<u64>())?;
    let is_paired =
        (query.name_size == 0) == (query.name == 0) && (query.build_id_size == 0) == (query.build_id == 0);
    if query.flags & !(RIGHTS | COVERING_OR_NEXT | FILE_BACKED) != 0 || !is_paired {
        return err(EINVAL);
    }
    let rights = |vma: &Vma| u64::from(vma.protection.bits()) | if vma.is_shared() { SHARED } else { 0 };
    let fits = |vma: &Vma| {
        query.flags & !COVERING_OR_NEXT & !(rights(vma) | vma.file.as_ref().map_or(0, |_| FILE_BACKED)) == 0
    };
    let is_near = |range: &Range<u64>| {
        query.address < range.end && (range.start <= query.address || query.flags & COVERING_OR_NEXT != 0)
    };
    let task = subject.inspect(reader)?;
    let (range, vma) =
        visible_vmas(&task).into_iter().find(|(range, vma)| is_near(range) && fits(vma)).or_errno(ENOENT)?;
    (query.start, query.end, query.vma_flags, query.page_size) =
        (range.start, range.end, rights(&vma), PAGE_SIZE);
    let (offset, device, inode) = backing_of(&vma, range.start);
    (query.offset, query.device, query.inode, query.build_id_size) =
        (offset, [device.major, device.minor], inode, 0);
    if query.name_size > 0 {
        let mut name = name_of(reader, &range, &vma);
        name.extend((!name.is_empty()).then_some(0));
        if name.len() > query.name_size as usize {
            return err(ENAMETOOLONG);
        }
        query.name_size = name.len() as u32;
        reader.write_bytes(UserAddr(query.name), &name)?;
    }
    reader.write_bytes(argument, &query.as_bytes()[..size.min(size_of::<ProcmapQuery>())]).map(|()| 0)
}

/// Adds the figures of `range`. The host may have joined VMAs that we have not, and then theirs are shared by size.
fn add_figures(sums: &mut [u64; SMAPS_FIELDS.len()], hosts: &[SmapsEntry], range: &Range<u64>) {
    let first = hosts.partition_point(|(host, _)| host.end <= range.start);
    for (host, figures) in hosts[first..].iter().take_while(|(host, _)| host.start < range.end) {
        let share =
            (host.end.min(range.end) - host.start.max(range.start)) as f64 / (host.end - host.start) as f64;
        sums.iter_mut().zip(figures).for_each(|(sum, figure)| *sum += (*figure as f64 * share) as u64);
    }
}

fn describe_figures<'a>(text: &mut Vec<u8>, figures: impl IntoIterator<Item = (&'a str, u64)>) {
    figures.into_iter().for_each(|(name, size)| text.extend(format!("{name:16}{size:8} kB\n").bytes()));
}

/// /proc/PID/smaps, or smaps_rollup if `summed`.
pub fn details(reader: &Task, subject: &ProcSubject, summed: bool) -> SysResult<Vec<u8>> {
    let task = subject.inspect(reader)?;
    let (vmas, hosts, mut text) = (named_vmas(reader, &task), task.smaps(), Vec::new());
    let (mut sums, mut locked) = (Default::default(), 0);
    for (range, vma, name) in &vmas {
        let mut own = Default::default();
        add_figures(&mut own, &hosts, range);
        add_figures(&mut sums, &hosts, range);
        let own_locked = if vma.vm_flags.contains(VmFlags::LOCKED) { own[1] } else { 0 };
        locked += own_locked;
        if summed {
            continue;
        }
        describe_vma(&mut text, range.clone(), vma, name);
        let sizes = [("Size:", (range.end - range.start) >> 10), ("KernelPageSize:", 4), ("MMUPageSize:", 4)];
        let figures = SMAPS_FIELDS.into_iter().zip(own);
        describe_figures(&mut text, sizes.into_iter().chain(figures).chain([("Locked:", own_locked)]));
        let rights = [Protection::READ, Protection::WRITE, Protection::EXEC];
        let vm_flags = [
            VmFlags::SHARED,
            VmFlags::GROWS_DOWN,
            VmFlags::LOCKED,
            VmFlags::DONT_FORK,
            VmFlags::WIPE_ON_FORK,
            VmFlags::DONT_DUMP,
            VmFlags::SEALED,
        ];
        let holds = (rights.map(|right| vma.protection.contains(right)).into_iter())
            .chain(rights.map(|right| vma.allowed.contains(right)))
            .chain(vm_flags.map(|one| vma.vm_flags.contains(one)));
        let names =
            ["rd ", "wr ", "ex ", "mr ", "mw ", "me ", "sh ", "gd ", "lo ", "dc ", "wf ", "dd ", "sl "];
        let flags: String =
            names.into_iter().zip(holds).filter_map(|(name, holds)| holds.then_some(name)).collect();
        text.extend(format!("VmFlags: {flags}\n").bytes());
    }
    if let (true, Some(first), Some(last)) = (summed, vmas.first(), vmas.last()) {
        let nothing = Vma::anonymous(Protection::empty(), VmFlags::empty());
        describe_vma(&mut text, first.0.start..last.0.end, &nothing, b"[rollup]");
        describe_figures(&mut text, SMAPS_FIELDS.into_iter().zip(sums).chain([("Locked:", locked)]));
    }
    Ok(text)
}

fn describe_vma(text: &mut Vec<u8>, Range { start, end }: Range<u64>, vma: &Vma, name: &[u8]) {
    let [read, write, execute] = [(Protection::READ, 'r'), (Protection::WRITE, 'w'), (Protection::EXEC, 'x')]
        .map(|(right, letter)| if vma.protection.contains(right) { letter } else { '-' });
    let sharing = if vma.is_shared() { 's' } else { 'p' };
    let (offset, device, inode) = backing_of(vma, start);
    let (major, minor) = (device.major, device.minor);
    let head = format!(
        "{start:08x}-{end:08x} {read}{write}{execute}{sharing} {offset:08x} {major:02x}:{minor:02x} {inode} "
    );
    text.extend(format!("{head:0$}", if name.is_empty() { 0 } else { NAME_COLUMN }).bytes());
    text.extend(name.split(|byte| *byte == b'\n').collect::<Vec<_>>().join(&b"\\012"[..]));
    text.push(b'\n');
}

fn read_range(task: &Task, range: Range<u64>) -> Vec<u8> {
    let mut bytes = vec![0; range.end.saturating_sub(range.start).min(MAX_STRINGS) as usize];
    let count = task.read_remotely(UserAddr(range.start), &mut bytes);
    bytes.truncate(count);
    bytes
}

pub fn command_line(_: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let task = subject.task()?;
    let Ok(layout) = task.memory().map(|memory| memory.layout()) else { return Ok(Vec::new()) };
    let arguments = read_range(&task, layout.arguments.clone());
    if arguments.last().is_none_or(|last| *last == 0) {
        return Ok(arguments);
    }
    // The program has written itself a title, which may run on into the environment.
    let start = layout.arguments.start;
    let title =
        read_range(&task, start..layout.environment.end.max(layout.arguments.end).min(start + PAGE_SIZE));
    Ok(title.split_inclusive(|byte| *byte == 0).next().unwrap_or_default().into())
}

pub fn environment(reader: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let task = subject.inspect(reader)?;
    Ok(task.memory().map(|memory| read_range(&task, memory.layout().environment)).unwrap_or_default())
}

pub fn auxiliary_vector(reader: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let memory = subject.inspect(reader)?.memory();
    Ok(memory.map(|memory| memory.layout().auxiliary_vector.as_bytes().into()).unwrap_or_default())
}

/// An open /proc/PID/mem. It stops working when the task leaves the address space that it had.
pub(super) struct OpenMemory {
    pub subject: ProcSubject,
    pub memory: Weak<MemoryManager>,
}

pub fn open(reader: &Task, subject: &ProcSubject) -> SysResult<Box<dyn FileOps>> {
    Ok(Box::new(OpenMemory {
        subject: subject.clone(),
        memory: Arc::downgrade(&subject.inspect(reader)?.memory()?),
    }))
}

impl OpenMemory {
    /// The thread that the file is about, or another if that one has exited.
    fn resident(&self) -> Option<Arc<Task>> {
        let own = self.subject.task().ok().filter(|task| task.memory().is_ok());
        own.or_else(|| {
            self.subject.process.upgrade()?.threads().into_iter().find(|task| task.memory().is_ok())
        })
    }

    /// `copy` says how much it moved. Nothing at all is an error, unless the address space is gone.
    fn transfer(
        &self,
        length: usize,
        copy: impl FnOnce(&platform::Thread, &mut [u8]) -> SysResult<usize>,
    ) -> SysResult<usize> {
        let Some(task) = self.resident() else { return Ok(0) };
        // In this order, the thread cannot belong to a later program than the memory does.
        let (Ok(thread), Ok(memory)) = (task.thread(), task.memory()) else { return Ok(0) };
        if length == 0 || Arc::as_ptr(&memory) != self.memory.as_ptr() {
            return Ok(0);
        }
        Some(with_scratch(length, |scratch| copy(&thread, scratch))?).filter(|count| *count > 0).or_errno(EIO)
    }
}

impl FileOps for OpenMemory {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        super::checkpoint::save_memory(super::checkpoint::MEM, &self.memory, saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Content(self)
    }
}

impl Content for OpenMemory {
    fn retry_write<'a>(
        &'a self,
        task: &'a dyn VfsCaller,
        address: u64,
        source: &'a mut dyn Source,
    ) -> Option<SlowWrite<'a>> {
        let task = Task::of(task);
        Some(Box::pin(async move {
            let (target, memory) = self.resident().zip(self.memory.upgrade()).or_errno(EIO)?;
            let bytes =
                with_scratch(source.remaining(), |it| source.peek(it).map(|count| it[..count].to_vec()))?;
            task.force_write(&target, memory, address, bytes).await.inspect(|count| source.advance(*count))
        }))
    }

    fn read_at(&self, _task: &dyn VfsCaller, address: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        self.transfer(sink.free_space(), |thread, scratch| {
            let count = thread.read(address, scratch);
            sink.put(&scratch[..count])
        })
    }

    fn write_at(&self, _task: &dyn VfsCaller, address: u64, source: &mut dyn Source) -> SysResult<usize> {
        self.transfer(source.remaining(), |thread, scratch| {
            let offered = source.peek(scratch)?;
            let count = thread.write(address, &scratch[..offered]);
            source.advance(count);
            Ok(count)
        })
    }

    fn size(&self) -> SysResult<u64> {
        Ok(0)
    }
}
