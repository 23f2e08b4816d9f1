//! Reading an ELF file's headers, and planning its segments.

use super::{Failure, HEAD_SIZE, malformed, open_interpreter};
use crate::kernel::prelude::*;
use crate::mm::{LOWEST_ADDRESS, MappedFile, MmBuilder, VmFlags, Vma};
use crate::vfs::{Backing, File, Io};
use abi::elf::{self, FileHeader, ProgramHeader};
use abi::memory::{PAGE_SIZE, Protection, page_down};
use platform::{GUEST_TOP, Mapping};
use std::ops::Range;
use zerocopy::{FromBytes, IntoBytes};

const MAX_HEADERS_SIZE: usize = 64 << 10;
const MAX_LOADER_PATH: u64 = 4096;
/// The loaders of glibc and musl. They touch no part of a library before they have mapped it, so it can be mapped early.
const KNOWN_LOADERS: [&[u8]; 2] = [b"/ld-linux-x86-64.so.2", b"/ld-musl-x86_64.so.1"];

pub struct Elf {
    pub file: Arc<File>,
    header: FileHeader,
    segments: Vec<ProgramHeader>,
    /// A program names it as its interpreter, by one of the `KNOWN_LOADERS`, and only root may write it.
    pub is_known_loader: bool,
}

/// Where a file was put.
#[derive(Default)]
pub struct LoadedElf {
    /// What was added to the file's own addresses.
    pub bias: u64,
    pub entry: u64,
    pub end: u64,
    pub program_headers: u64,
    pub program_header_count: u64,
    pub code: Range<u64>,
    pub data: Range<u64>,
    /// The parts of the file's pages that lie past a segment's data, and must be zeroed.
    pub tails: Vec<Range<u64>>,
}

fn protection_of(segment: &ProgramHeader) -> Protection {
    let bits =
        [(elf::READ, Protection::READ), (elf::WRITE, Protection::WRITE), (elf::EXECUTE, Protection::EXEC)];
    bits.into_iter().filter(|(flag, _)| segment.flags & flag != 0).map(|(_, protection)| protection).collect()
}

fn is_loaded(segment: &&ProgramHeader) -> bool {
    segment.kind == elf::LOAD && segment.memory_size > 0
}

/// Each segment to be loaded lies within the file and below `GUEST_TOP`.
pub fn read_headers(
    head: &[u8; HEAD_SIZE],
    file_size: u64,
    read_at: impl FnOnce(u64, &mut [u8]) -> SysResult<usize>,
) -> Result<(FileHeader, Vec<ProgramHeader>), Failure> {
    let (header, _) = FileHeader::read_from_prefix(head).or_errno(ENOEXEC)?;
    let truncated = || malformed("the ELF file is truncated");
    if header.magic != elf::MAGIC {
        return Err(malformed("it is neither an ELF file nor a #! script"));
    }
    if file_size < size_of::<FileHeader>() as u64 {
        return Err(truncated());
    }
    if header.machine != crate::arch::ELF_MACHINE || header.class != elf::CLASS_64 {
        return Err(malformed("the ELF file is not for x86-64"));
    }
    let count = usize::from(header.program_header_count);
    if !matches!(header.kind, elf::EXECUTABLE | elf::SHARED_OBJECT)
        || usize::from(header.program_header_size) != size_of::<ProgramHeader>()
        || !(1..=MAX_HEADERS_SIZE / size_of::<ProgramHeader>()).contains(&count)
    {
        return Err(malformed("the ELF file is not a program"));
    }
    let mut segments = vec![ProgramHeader::default(); count];
    let bytes = segments.as_mut_bytes();
    if header.program_headers >= file_size || read_at(header.program_headers, bytes)? < bytes.len() {
        return Err(truncated());
    }
    for segment in segments.iter().filter(is_loaded) {
        if segment.file_size > 0
            && segment.offset.checked_add(segment.file_size).is_none_or(|end| end > file_size)
        {
            return Err(truncated());
        }
        if segment.file_size > segment.memory_size
            || segment.address.checked_add(segment.memory_size).is_none_or(|end| end > GUEST_TOP)
            || segment.file_size > 0 && segment.address % PAGE_SIZE != segment.offset % PAGE_SIZE
        {
            return Err(malformed("the ELF file has a segment that cannot be mapped"));
        }
    }
    Ok((header, segments))
}

impl Elf {
    pub fn parse(task: &Task, file: Arc<File>, head: &[u8; HEAD_SIZE]) -> Result<Self, Failure> {
        let Io::Content(content) = file.ops().io() else { return Err(EACCES.into()) };
        let read_at = |offset, bytes: &mut [u8]| file.read_at(task, offset, bytes);
        let (header, segments) = read_headers(head, content.size()?, read_at)?;
        Ok(Self { file, header, segments, is_known_loader: false })
    }

    fn loads(&self) -> impl Iterator<Item = &ProgramHeader> {
        self.segments.iter().filter(is_loaded)
    }

    pub fn is_relocatable(&self) -> bool {
        self.header.kind == elf::SHARED_OBJECT
    }

    pub fn wants_executable_stack(&self) -> bool {
        self.segments
            .iter()
            .any(|segment| segment.kind == elf::GNU_STACK && segment.flags & elf::EXECUTE != 0)
    }

    /// The dynamic loader that the file names, if any.
    pub fn loader(&self, task: &Task) -> Result<Option<Self>, Failure> {
        let Some(segment) = self.segments.iter().find(|segment| segment.kind == elf::INTERPRETER) else {
            return Ok(None);
        };
        let bad_path = || malformed("the ELF file's interpreter has a malformed path");
        if !(2..=MAX_LOADER_PATH).contains(&segment.file_size) || segment.offset > i64::MAX as u64 {
            return Err(bad_path());
        }
        let mut path = vec![0xff; segment.file_size as usize];
        self.file.read_at(task, segment.offset, &mut path)?;
        let path = std::ffi::CStr::from_bytes_until_nul(&path).map_err(|_| bad_path())?.to_bytes();
        let (file, mut head) = (open_interpreter(task, path)?, [0; HEAD_SIZE]);
        file.read_at(task, 0, &mut head)?;
        let cause = || Some(format!("its interpreter \"{}\"", path.escape_ascii()));
        let loader =
            Self::parse(task, file, &head).map_err(|_| Failure { error: ELIBBAD, cause: cause() })?;
        let is_roots =
            loader.file.location.inode().permissions().is_ok_and(|it| it.uid == 0 && it.mode & 0o022 == 0);
        Ok(Some(Self {
            is_known_loader: is_roots && KNOWN_LOADERS.iter().any(|name| path.ends_with(name)),
            ..loader
        }))
    }

    /// A relocatable file goes at `base`, or else where `mmap` would put it.
    pub fn place(&self, task: &Task, mm: &mut MmBuilder, base: Option<u64>) -> Result<LoadedElf, Failure> {
        let start = page_down(
            self.loads()
                .map(|segment| segment.address)
                .min()
                .ok_or_else(|| malformed("the ELF file has nothing to load"))?,
        );
        let end = self.loads().map(|segment| segment.address + segment.memory_size).max().unwrap_or(start);
        let size = end.next_multiple_of(PAGE_SIZE) - start;
        let alignments =
            self.loads().map(|segment| segment.alignment).filter(|alignment| alignment.is_power_of_two());
        let alignment = alignments.fold(PAGE_SIZE, u64::max).min(1 << 30);
        let base = match base {
            _ if !self.is_relocatable() => start,
            Some(base) => base & !(alignment - 1),
            None => mm.get_unmapped_area(size, alignment)?,
        };
        if base < LOWEST_ADDRESS || !mm.is_free(base..base + size) {
            return Err(ENOMEM.into());
        }
        let bias = base.wrapping_sub(start);
        let mut placed = LoadedElf {
            bias,
            entry: self.header.entry.wrapping_add(bias),
            end: end.wrapping_add(bias),
            program_header_count: self.segments.len() as u64,
            ..LoadedElf::default()
        };
        let backing = self.file.ops().private_backing()?;
        self.loads().try_for_each(|segment| self.place_segment(task, mm, &backing, segment, &mut placed))?;
        Ok(placed)
    }

    fn place_segment(
        &self,
        task: &Task,
        mm: &mut MmBuilder,
        backing: &Backing,
        segment: &ProgramHeader,
        placed: &mut LoadedElf,
    ) -> SysResult<()> {
        let Backing::Host { fd, guard, extent } = backing else { return err(ENOEXEC) };
        let (start, protection) = (segment.address.wrapping_add(placed.bias), protection_of(segment));
        let (data_end, end) =
            (start + segment.file_size, (start + segment.memory_size).next_multiple_of(PAGE_SIZE));
        let mut zeros_start = page_down(start);
        if segment.file_size > 0 {
            zeros_start = data_end.next_multiple_of(PAGE_SIZE);
            let writable = protection.contains(Protection::WRITE);
            let file = MappedFile {
                file: self.file.clone(),
                shift: segment.offset.wrapping_sub(start),
                guard: guard.clone(),
                extent: extent.clone(),
            };
            let mapping = Mapping {
                may_keep_file: file.may_be_kept(),
                ..Mapping::private(protection, fd.clone(), page_down(segment.offset))
            };
            let vma = Vma { file: Some(file), ..Vma::anonymous(protection, VmFlags::empty()) };
            mm.add(task, page_down(start)..zeros_start, vma, mapping);
            placed.tails.extend(
                Some(data_end..zeros_start)
                    .filter(|tail| writable && segment.memory_size > segment.file_size && !tail.is_empty()),
            );
        }
        if zeros_start < end {
            mm.add(
                task,
                zeros_start..end,
                Vma::anonymous(protection, VmFlags::empty()),
                Mapping::anonymous(protection),
            );
        }
        if let Some(offset) = self
            .header
            .program_headers
            .checked_sub(segment.offset)
            .filter(|offset| *offset < segment.file_size)
        {
            placed.program_headers = start + offset;
        }
        if protection.contains(Protection::EXEC) {
            placed.code = start..data_end;
        }
        placed.data = start..data_end;
        Ok(())
    }
}
