//! A new program's stack, and the random layout of its address space.

use super::elf::LoadedElf;
use super::{Request, Strings};
use crate::arch::PLATFORM;
use crate::auth::Credentials;
use crate::kernel::prelude::*;
use crate::mm::{MmBuilder, MmLayout, VmFlags, Vma};
use abi::memory::{PAGE_SIZE, Protection};
use abi::raw::auxvec::*;
use abi::resource::Resource;
use platform::{GUEST_TOP, Mapping};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

const ADDR_NO_RANDOMIZE: u64 = 0x4_0000;
/// Where Linux puts a position-independent program, before it adds a random offset.
const PROGRAM_BASE: u64 = 0x5555_5555_4000;
/// The stack is mapped this large at once, if its limit allows, and grows on faults only beyond.
const MAPPED_AT_ONCE: u64 = 8 << 20;
/// The room kept for the stack to grow in is its limit, within these bounds.
const ROOM: Range<u64> = 128 << 20..1 << 40;

pub struct Builder {
    top: u64,
    limit: usize,
    /// Four offsets, then the sixteen bytes of `AT_RANDOM`.
    random: [u64; 6],
}

impl Builder {
    /// Plans the stack, and says where mappings go.
    pub fn new(
        task: &Task,
        mm: &mut MmBuilder,
        credentials: &Credentials,
        executable: bool,
    ) -> SysResult<Self> {
        let mut builder = Self { top: 0, limit: Strings::limit(task), random: [0; 6] };
        rustix::rand::getrandom(builder.random.as_mut_bytes(), rustix::rand::GetRandomFlags::empty())?;
        if task.personality.load(Relaxed) & ADDR_NO_RANDOMIZE != 0 && !credentials.is_elevated() {
            builder.random[..4].fill(0);
        }
        let limit = task.limit(Resource::Stack).soft;
        builder.top = GUEST_TOP - PAGE_SIZE - builder.offset(0, 22);
        mm.layout.mapping_top = builder.top
            - limit.clamp(ROOM.start, ROOM.end).next_multiple_of(PAGE_SIZE)
            - builder.offset(1, 28);

        let size = limit
            .clamp(2 * builder.limit as u64, MAPPED_AT_ONCE.max(2 * builder.limit as u64))
            .next_multiple_of(PAGE_SIZE);
        let protection = if executable { Protection::ACCESS } else { Protection::READ_WRITE };
        let vma = Vma::anonymous(protection, VmFlags::STACK | VmFlags::GROWS_DOWN);
        mm.add(
            task,
            builder.top - size..builder.top,
            vma,
            Mapping { reserve: false, ..Mapping::anonymous(protection) },
        );
        Ok(builder)
    }

    /// A random number of pages, below 2 to the power of `bits`.
    fn offset(&self, which: usize, bits: u32) -> u64 {
        self.random[which] % (1 << bits) * PAGE_SIZE
    }

    pub fn program_base(&self) -> u64 {
        PROGRAM_BASE + self.offset(2, 28)
    }

    /// The empty heap. A program that lies among the mappings has no room after it, so its heap is elsewhere.
    pub fn heap_after(&self, program: &LoadedElf, among_mappings: bool) -> Range<u64> {
        let start =
            if among_mappings { self.program_base() } else { program.end.next_multiple_of(PAGE_SIZE) }
                + self.offset(3, 13);
        start..start
    }

    /// The stack's contents, from `layout.stack` up.
    pub fn fill(
        &mut self,
        layout: &mut MmLayout,
        request: &Request,
        credentials: &Credentials,
        program: &LoadedElf,
        loader: Option<&LoadedElf>,
    ) -> SysResult<Vec<u8>> {
        let Request { arguments, environment, .. } = request;
        let path = request.path.as_deref().unwrap_or(&request.name);
        if arguments.size() + environment.size() + path.len() >= self.limit {
            return err(E2BIG);
        }
        let parts =
            [self.random[4..].as_bytes(), PLATFORM, arguments.bytes(), environment.bytes(), path, &[0; 9]];
        let mut next = self.top - parts.iter().map(|part| part.len() as u64).sum::<u64>();
        let [random_at, platform_at, arguments_at, environment_at, path_at, _] = parts.map(|part| {
            next += part.len() as u64;
            next - part.len() as u64
        });
        let (capabilities, _) = rustix::param::linux_hwcap();
        let auxiliary = [
            (AT_SYSINFO_EHDR, platform::VDSO.start),
            (AT_MINSIGSTKSZ, crate::arch::signal_frame::min_stack_size()),
            (AT_HWCAP, capabilities as u64),
            (AT_PAGESZ, PAGE_SIZE),
            (AT_CLKTCK, abi::time::TICKS_PER_SECOND),
            (AT_PHDR, program.program_headers),
            (AT_PHENT, size_of::<abi::elf::ProgramHeader>() as u64),
            (AT_PHNUM, program.program_header_count),
            (AT_BASE, loader.map_or(0, |loader| loader.bias)),
            (AT_FLAGS, 0),
            (AT_ENTRY, program.entry),
            (AT_UID, credentials.namespace.uids.show(credentials.uid.real).into()),
            (AT_EUID, credentials.namespace.uids.show(credentials.uid.effective).into()),
            (AT_GID, credentials.namespace.gids.show(credentials.gid.real).into()),
            (AT_EGID, credentials.namespace.gids.show(credentials.gid.effective).into()),
            (AT_SECURE, credentials.is_elevated().into()),
            (AT_RANDOM, random_at),
            // Without FSGSBASE, so that a program which wants the GS base asks for it and can be unpatched.
            (AT_HWCAP2, 0),
            (AT_EXECFN, path_at),
            (AT_PLATFORM, platform_at),
            (AT_NULL, 0),
        ]
        .map(|(key, value)| [key.into(), value]);

        let pointers = arguments.pointers(arguments_at).chain(environment.pointers(environment_at));
        let words: Vec<u64> = [arguments.count() as u64]
            .into_iter()
            .chain(pointers)
            .chain(auxiliary.into_iter().flatten())
            .collect();
        layout.stack = (random_at - words.as_bytes().len() as u64) & !15;
        (layout.arguments, layout.environment) = (arguments_at..environment_at, environment_at..path_at);
        layout.auxiliary_vector = auxiliary.into();

        let mut contents = Vec::with_capacity((self.top - layout.stack) as usize);
        contents.extend(words.as_bytes());
        contents.resize((random_at - layout.stack) as usize, 0);
        parts.iter().for_each(|part| contents.extend(*part));
        Ok(contents)
    }
}
