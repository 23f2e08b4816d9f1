//! A stopped tracee's registers, as ptrace(2) lays them out.

use crate::kernel::prelude::*;
use abi::elf::note;
use abi::memory::PAGE_SIZE;
use abi::registers::{USER_CODE_SEGMENT, USER_DATA_SEGMENT, flags};
use platform::{Context, FpState};
use std::ops::Range;
use zerocopy::IntoBytes;

const GENERAL_COUNT: usize = 27;
/// Of `struct user_regs_struct`.
pub const GENERAL_SIZE: usize = GENERAL_COUNT * 8;
/// Where `u_debugreg` lies in `struct user`, and that one's size.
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
    /// By the type of its ELF note.
    pub fn new(kind: u64) -> SysResult<Self> {
        match kind as u32 {
            note::STATUS => Ok(Self::General),
            note::FP_REGISTERS => Ok(Self::Legacy),
            note::X86_XSTATE => Ok(Self::Extended),
            _ => Err(EINVAL),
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

/// What `struct user_regs_struct` holds.
struct General {
    context: Context,
    syscall: u64,
    /// CS, SS, DS, ES, FS and GS. A guest's are always the same.
    segments: [u64; 6],
}

impl General {
    fn of(task: &Task) -> Self {
        let (segments, syscall) =
            ([USER_CODE_SEGMENT.into(), USER_DATA_SEGMENT.into(), 0, 0, 0, 0], task.traced_syscall());
        Self { context: *task.context.lock(), syscall, segments }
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

    fn words(mut self) -> [u64; GENERAL_COUNT] {
        self.fields().map(|field| *field)
    }
}

impl Task {
    pub fn general_registers(&self) -> [u64; GENERAL_COUNT] {
        General::of(self).words()
    }

    /// Replaces the general registers from the one at `first` on.
    fn set_general(&self, first: usize, words: impl Iterator<Item = u64>) -> SysResult<()> {
        let (old, mut new) = (General::of(self), General::of(self));
        new.fields().into_iter().skip(first).zip(words).for_each(|(field, word)| *field = word);
        if new.segments.map(|it| it as u16) != old.segments.map(|it| it as u16) {
            return Err(unsupported("changing a tracee's segments", EIO));
        }
        if new.context.fs_base.max(new.context.gs_base) >= (1 << 47) - PAGE_SIZE {
            return Err(EIO);
        }
        let rflags = &mut new.context.registers.rflags;
        *rflags = *rflags & flags::RESTORABLE | old.context.registers.rflags & !flags::RESTORABLE;
        *self.context.lock() = new.context;
        self.tracing.lock().syscall = new.syscall;
        Ok(())
    }

    /// `PTRACE_PEEKUSER`
    pub fn user_word(&self, offset: usize) -> SysResult<u64> {
        if !offset.is_multiple_of(8) || offset >= USER_SIZE {
            return Err(EIO);
        }
        Ok(match offset {
            ..GENERAL_SIZE => self.general_registers()[offset / 8],
            _ if ADDRESS_REGISTERS.contains(&offset) => {
                self.tracing.lock().watched_addresses[(offset - ADDRESS_REGISTERS.start) / 8]
            }
            _ => 0,
        })
    }

    /// `PTRACE_POKEUSER`
    pub fn set_user_word(&self, offset: usize, word: u64) -> SysResult<()> {
        match offset {
            _ if !offset.is_multiple_of(8) => Err(EIO),
            ..GENERAL_SIZE => self.set_general(offset / 8, [word].into_iter()),
            _ if !DEBUG_REGISTERS.contains(&offset) => Err(EIO),
            _ if ADDRESS_REGISTERS.contains(&offset) => {
                let address = Some(word).filter(|word| *word < (1 << 47) - PAGE_SIZE).ok_or(EINVAL)?;
                self.tracing.lock().watched_addresses[(offset - ADDRESS_REGISTERS.start) / 8] = address;
                Ok(())
            }
            _ if word == 0 => Ok(()),
            _ => Err(unsupported("hardware breakpoints", ENOSPC)),
        }
    }

    pub async fn registers_of(&self, tracee: &Arc<Task>, set: RegisterSet) -> SysResult<Vec<u8>> {
        if set == RegisterSet::General {
            return Ok(tracee.general_registers().as_bytes().into());
        }
        let runner = tracee.clone();
        let mut area = self
            .add_task_work(tracee, async move { runner.thread()?.fp_state().await })
            .wait(self)
            .await?
            .to_area();
        area.truncate(set.size());
        Ok(area)
    }

    /// `bytes` are the start of the set, in whole words.
    pub async fn set_registers_of(
        &self,
        tracee: &Arc<Task>,
        set: RegisterSet,
        bytes: Vec<u8>,
    ) -> SysResult<()> {
        if set == RegisterSet::General {
            return tracee.set_general(0, bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
        }
        if bytes.len() < FpState::LEGACY_SIZE {
            return Err(EINVAL);
        }
        let runner = tracee.clone();
        let work = async move {
            let thread = runner.thread()?;
            thread.set_fp_state(&thread.fp_state().await?.with_area(&bytes)?).await
        };
        self.add_task_work(tracee, work).wait(self).await
    }
}
