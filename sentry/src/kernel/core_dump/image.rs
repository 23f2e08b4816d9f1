//! The ELF file of a core dump. It holds what the process's `coredump_filter` chooses.

use super::{DumpFilter, FILE_NAME, notes};
use crate::config::{MAX_PAGES_ASKED, SMAPS_FIELDS, SmapsEntry};
use crate::kernel::prelude::*;
use crate::mm::{VmFlags, Vma};
use crate::vfs::{self, File};
use abi::elf::{self, FileHeader, ProgramHeader};
use abi::file::{IoFlags, OpenFlags};
use abi::memory::{PAGE_SIZE, Protection};
use abi::resource::Resource;
use abi::signal::SigInfo;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

const CHUNK_SIZE: u64 = 256 << 10;

/// How much of a VMA goes in the file.
#[derive(Clone, Copy, PartialEq)]
enum DumpExtent {
    Nothing,
    /// The header, by which a debugger knows the build of a program or library.
    FirstPage,
    /// The rest is zeros, and stays a hole.
    ResidentPages,
    Everything,
}

impl DumpExtent {
    fn of(task: &Task, range: &Range<u64>, vma: &Vma, hosts: &[SmapsEntry]) -> Self {
        let has = |figure| {
            let index = SMAPS_FIELDS.iter().position(|name| *name == figure);
            let later = &hosts[hosts.partition_point(|(host, _)| host.end <= range.start)..];
            let mut overlapping = later.iter().take_while(|(host, _)| host.start < range.end);
            overlapping.any(|(_, figures)| index.is_some_and(|index| figures[index] > 0))
        };
        let is_nameless = |file: &File| file.location.inode().attributes().is_ok_and(|it| it.links == 0);
        let filter = DumpFilter::from_bits_retain(task.process.coredump_filter.load(Relaxed));
        let if_wanted = |kind, extent| if filter.contains(kind) { extent } else { Self::Nothing };
        let wants_written = filter.contains(DumpFilter::ANON_PRIVATE);
        match &vma.file {
            _ if vma.vm_flags.contains(VmFlags::DONT_DUMP) => Self::Nothing,
            Some(mapped) if vma.is_shared() && is_nameless(&mapped.file) => {
                if_wanted(DumpFilter::ANON_SHARED, Self::ResidentPages)
            }
            _ if vma.is_shared() => if_wanted(DumpFilter::MAPPED_SHARED, Self::Everything),
            _ if wants_written && has("Swap:") => Self::Everything,
            None if wants_written && has("Anonymous:") => Self::ResidentPages,
            Some(_) if wants_written && has("Anonymous:") => Self::Everything,
            Some(_) if filter.contains(DumpFilter::MAPPED_PRIVATE) => Self::Everything,
            Some(mapped)
                if filter.contains(DumpFilter::ELF_HEADERS)
                    && mapped.offset_of(range.start) == 0
                    && task.read(UserAddr(range.start).cast()) == Ok(elf::MAGIC) =>
            {
                Self::FirstPage
            }
            _ => Self::Nothing,
        }
    }
}

struct Output<'a> {
    task: &'a Task,
    file: Arc<File>,
    /// What `RLIMIT_CORE` still allows. Holes do not count.
    room: u64,
}

impl Output<'_> {
    fn put(&mut self, offset: u64, mut bytes: &[u8]) -> SysResult<()> {
        self.room = self.room.checked_sub(bytes.len() as u64).or_errno(EFBIG)?;
        self.file.try_write(self.task, Some(offset), &mut bytes, IoFlags::empty())?;
        if bytes.is_empty() { Ok(()) } else { err(ENOSPC) }
    }

    fn check_alive(&self) -> SysResult<()> {
        if self.task.process.state.lock().is_killed { err(EINTR) } else { Ok(()) }
    }

    /// Pages that cannot be read are left as a hole.
    fn copy(&mut self, segment: &ProgramHeader, range: Range<u64>) -> SysResult<()> {
        let mut buffer = vec![0; CHUNK_SIZE.min(range.end - range.start) as usize];
        for address in range.clone().step_by(CHUNK_SIZE as usize) {
            self.check_alive()?;
            let wanted = CHUNK_SIZE.min(range.end - address) as usize;
            let count = self.task.read_remotely(UserAddr(address), &mut buffer[..wanted]);
            self.put(segment.offset + (address - segment.address), &buffer[..count])?;
        }
        Ok(())
    }

    fn segment(&mut self, segment: &ProgramHeader, share: DumpExtent) -> SysResult<()> {
        let (range, step) =
            (segment.address..segment.address + segment.file_size, MAX_PAGES_ASKED * PAGE_SIZE);
        if share != DumpExtent::ResidentPages {
            return self.copy(segment, range);
        }
        for mut address in range.clone().step_by(step as usize) {
            self.check_alive()?;
            for run in self.task.residence(address..range.end.min(address + step))?.chunk_by(u8::eq) {
                let end = address + run.len() as u64 * PAGE_SIZE;
                if run[0] != 0 {
                    self.copy(segment, address..end)?;
                }
                address = end;
            }
        }
        Ok(())
    }
}

fn rights(protection: Protection) -> u32 {
    let all =
        [(Protection::READ, elf::READ), (Protection::WRITE, elf::WRITE), (Protection::EXEC, elf::EXECUTE)];
    all.into_iter().filter(|(right, _)| protection.contains(*right)).map(|(_, flag)| flag).sum()
}

/// As in Linux, a dump counts as made once it is begun, even if a limit then cuts it short.
pub async fn write(task: &Task, info: &SigInfo, mut notes: Vec<u8>) -> SysResult<()> {
    let (memory, hosts) = (task.memory()?, task.smaps());
    let vmas = memory.vmas();
    notes.extend(notes::of_process(task, &memory, info, &vmas));
    let judge = |(range, vma): &(Range<u64>, Vma)| {
        (range.clone(), vma.protection, DumpExtent::of(task, range, vma, &hosts))
    };
    let vdso = (platform::VDSO, Protection::READ_EXEC, DumpExtent::Everything);
    let parts: Vec<_> = vmas.iter().map(judge).chain([vdso]).collect();

    let count = u16::try_from(parts.len() + 1).or_errno(E2BIG)?;
    let offset = (size_of::<FileHeader>() + usize::from(count) * size_of::<ProgramHeader>()) as u64;
    let file_size = notes.len() as u64;
    let mut headers =
        vec![ProgramHeader { kind: elf::NOTE, offset, file_size, alignment: 4, ..Default::default() }];
    let mut end = (offset + file_size).next_multiple_of(PAGE_SIZE);
    for (range, protection, share) in &parts {
        let memory_size = range.end - range.start;
        let file_size = match share {
            DumpExtent::Nothing => 0,
            DumpExtent::FirstPage => PAGE_SIZE,
            DumpExtent::ResidentPages | DumpExtent::Everything => memory_size,
        };
        headers.push(ProgramHeader {
            kind: elf::LOAD,
            flags: rights(*protection),
            offset: end,
            address: range.start,
            physical_address: 0,
            file_size,
            memory_size,
            alignment: PAGE_SIZE,
        });
        end += file_size;
    }

    // If an old one cannot be removed, the exclusive open says so.
    let _ = vfs::names::remove(task, Fd::CWD, FILE_NAME.as_bytes(), false);
    let flags = OpenFlags::WRONLY | OpenFlags::CREAT | OpenFlags::EXCL;
    let file = vfs::open(task, Fd::CWD, FILE_NAME.as_bytes(), flags, 0o600).await?;
    let mut output = Output { task, file, room: task.limit(Resource::Core).soft };
    let mut fill = || {
        output.put(
            0,
            &[FileHeader::new(elf::CORE, 0, count).as_bytes(), headers.as_bytes(), &notes].concat(),
        )?;
        headers[1..].iter().zip(&parts).try_for_each(|(header, part)| output.segment(header, part.2))?;
        output.file.truncate(task, end)
    };
    if let Err(error) = fill() {
        log::debug!("the core dump of process {} is cut short: {error:?}", task.process.pid);
    }
    Ok(())
}
