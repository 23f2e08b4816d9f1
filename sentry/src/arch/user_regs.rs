//! A thread's registers as ptrace(2) and core dumps lay them out.

use super::TASK_SIZE_MAX;
use crate::base::unsupported;
use abi::elf::note;
use abi::errno::*;
use abi::registers::{USER_CODE_SEGMENT, USER_DATA_SEGMENT, flags};
use platform::{Context, FpState};
use std::ops::Range;

const GENERAL_COUNT: usize = 27;
/// The size of `struct user_regs_struct`.
pub const GENERAL_SIZE: usize = GENERAL_COUNT * 8;
/// The offsets of `u_debugreg` in `struct user`.
const DEBUG_REGISTERS: Range<usize> = 848..912;
const USER_SIZE: usize = 912;
const ADDRESS_REGISTERS: Range<usize> = 848..880;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RegisterSet {
    General,
    /// The x87 and SSE registers.
    Legacy,
    /// The whole XSAVE area.
    Extended,
}

impl RegisterSet {
    /// The register set that has this ELF note type (`NT_*`).
    pub fn new(kind: u64) -> SysResult<Self> {
        match kind as u32 {
            note::STATUS => Ok(Self::General),
            note::FP_REGISTERS => Ok(Self::Legacy),
            note::X86_XSTATE => Ok(Self::Extended),
            _ => err(EINVAL),
        }
    }

    pub fn size(self) -> usize {
        match self {
            Self::General => GENERAL_SIZE,
            Self::Legacy => FpState::LEGACY_SIZE,
            Self::Extended => FpState::area_size(),
        }
    }
}

/// What `struct user` holds.
#[derive(Clone, Copy)]
pub struct UserRegs {
    pub context: Context,
    /// `orig_rax`
    pub syscall: u64,
    pub debug: DebugRegisters,
    /// CS, SS, DS, ES, FS and GS. A guest's are always the same.
    segments: [u64; 6],
}

/// DR0 to DR3. They have no effect, since DR7, which enables them, cannot be set.
#[derive(Clone, Copy, Default)]
pub struct DebugRegisters(pub [u64; 4]);

impl UserRegs {
    pub fn new(context: Context, syscall: u64, debug: DebugRegisters) -> Self {
        Self {
            context,
            syscall,
            debug,
            segments: [USER_CODE_SEGMENT.into(), USER_DATA_SEGMENT.into(), 0, 0, 0, 0],
        }
    }

    #[rustfmt::skip]
    fn fields(&mut self) -> [&mut u64; GENERAL_COUNT] {
        let (Context { registers: r, fs_base, gs_base }, [cs, ss, ds, es, fs, gs]) = (&mut self.context, &mut self.segments);
        [
            &mut r.r15, &mut r.r14, &mut r.r13, &mut r.r12, &mut r.rbp, &mut r.rbx, &mut r.r11, &mut r.r10, &mut r.r9,
            &mut r.r8, &mut r.rax, &mut r.rcx, &mut r.rdx, &mut r.rsi, &mut r.rdi, &mut self.syscall, &mut r.rip, cs,
            &mut r.rflags, &mut r.rsp, ss, fs_base, gs_base, ds, es, fs, gs,
        ]
    }

    /// `struct user_regs_struct`
    pub fn general(mut self) -> [u64; GENERAL_COUNT] {
        self.fields().map(|field| *field)
    }

    /// Replaces the general registers from index `first` on with `words`.
    pub fn with_general(self, first: usize, words: impl Iterator<Item = u64>) -> SysResult<Self> {
        let mut new = self;
        new.fields().into_iter().skip(first).zip(words).for_each(|(field, word)| *field = word);
        if new.segments.map(|it| it as u16) != self.segments.map(|it| it as u16) {
            return Err(unsupported("changing a tracee's segments", EIO));
        }
        if new.context.fs_base.max(new.context.gs_base) >= TASK_SIZE_MAX {
            return err(EIO);
        }
        let rflags = &mut new.context.registers.rflags;
        *rflags = *rflags & flags::RESTORABLE | self.context.registers.rflags & !flags::RESTORABLE;
        Ok(new)
    }

    /// `PTRACE_PEEKUSER`
    pub fn word(self, offset: usize) -> SysResult<u64> {
        if !offset.is_multiple_of(8) || offset >= USER_SIZE {
            return err(EIO);
        }
        Ok(match offset {
            ..GENERAL_SIZE => self.general()[offset / 8],
            _ if ADDRESS_REGISTERS.contains(&offset) => self.debug.0[(offset - ADDRESS_REGISTERS.start) / 8],
            _ => 0,
        })
    }

    /// `PTRACE_POKEUSER`
    pub fn with_word(mut self, offset: usize, word: u64) -> SysResult<Self> {
        match offset {
            _ if !offset.is_multiple_of(8) => err(EIO),
            ..GENERAL_SIZE => self.with_general(offset / 8, [word].into_iter()),
            _ if !DEBUG_REGISTERS.contains(&offset) => err(EIO),
            _ if ADDRESS_REGISTERS.contains(&offset) => {
                let address = Some(word).filter(|word| *word < TASK_SIZE_MAX).or_errno(EINVAL)?;
                self.debug.0[(offset - ADDRESS_REGISTERS.start) / 8] = address;
                Ok(self)
            }
            _ if word == 0 => Ok(self),
            _ => Err(unsupported("hardware breakpoints", ENOSPC)),
        }
    }
}

/// The notes of a core dump for the vector registers: the type, owner and contents of each.
pub fn fp_notes(area: &[u8]) -> [(u32, &'static [u8], &[u8]); 2] {
    [(note::FP_REGISTERS, b"CORE\0", &area[..FpState::LEGACY_SIZE]), (note::X86_XSTATE, b"LINUX\0", area)]
}
