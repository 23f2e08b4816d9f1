//! Patched copies of program text, in which hot `syscall` sites jump to the stub instead of trapping.
//!
//! Of each site one instruction is replaced: the nearest before the `syscall` that is as long as a jump.
//! Its trampoline repeats the instructions from there on. The rest of the original stays in place, so a
//! branch into the middle, a restart and a signal frame all still find valid code, which merely traps.
//!
//! A function may have only short instructions before its `syscall`, as glibc's `__read_nocancel` has. Then the padding
//! before it is replaced, and its first instruction jumps back to that.

use crate::host::{SharedMemory, load_bytes, memfd};
use crate::layout::Slot;
use abi::errno::*;
use iced_x86::{Code, Decoder, DecoderOptions, Encoder, FlowControl, Instruction, Mnemonic};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// The size of the trampolines' area. They come first in the file, and the text after them.
pub const TRAMPOLINES_SIZE: u64 = 16 << 10;
const JUMP_SIZE: usize = 5;
const SHORT_JUMP_SIZE: usize = 2;
const CACHE_LINE: usize = 64;
const MAX_RELOCATED: usize = 10;
/// How far from a known boundary a site may be.
const MAX_SWEEP: usize = 1 << 20;
const CHECKPOINT_SPACING: u64 = 4096;
/// Where the text is taken to be while it is decoded. Only distances matter.
const ORIGIN: u64 = 1 << 32;

/// Offsets are from the start of the text.
pub struct PatchedText {
    file: Arc<OwnedFd>,
    memory: SharedMemory,
    /// From the start of the trampolines to the start of the text, in any process that maps them.
    distance: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Offsets at which an instruction is known to start.
    boundaries: BTreeSet<u64>,
    tried: BTreeSet<u64>,
    used: u64,
    /// For each instruction among the trampolines, the offset of the one that it stands for.
    originals: BTreeMap<u64, u64>,
    /// For each jump in the padding before a function, the offset of that function.
    paddings: BTreeMap<u64, u64>,
}

impl PatchedText {
    /// `fill` writes the text to the file that it is given, from the offset that it is given.
    pub fn new(
        size: u64,
        distance: u64,
        boundaries: BTreeSet<u64>,
        fill: impl FnOnce(&OwnedFd, u64) -> SysResult<()>,
    ) -> SysResult<Self> {
        let file = memfd(c"cloison-text", TRAMPOLINES_SIZE + size, false)?;
        fill(&file, TRAMPOLINES_SIZE)?;
        let memory = SharedMemory::map(&file, (TRAMPOLINES_SIZE + size) as usize)?;
        Ok(Self {
            file: file.into(),
            memory,
            distance,
            state: State { boundaries, ..State::default() }.into(),
        })
    }

    pub fn file(&self) -> &Arc<OwnedFd> {
        &self.file
    }

    /// The offset in the text that this offset among the trampolines stands for.
    pub fn original_of(&self, trampoline: u64) -> Option<u64> {
        self.state.lock().originals.get(&trampoline).copied()
    }

    /// The function that the jump at this offset stands for, if it is one in the padding.
    pub fn function_after(&self, padding: u64) -> Option<u64> {
        self.state.lock().paddings.get(&padding).copied()
    }

    /// Patches the `syscall` that ends at `end`, if that can be done. Every process sees it at once.
    pub fn patch(&self, end: u64) {
        let mut state = self.state.lock();
        if state.tried.insert(end) {
            self.try_patch(&mut state, end);
        }
    }

    fn try_patch(&self, state: &mut State, end: u64) -> Option<()> {
        let (mut run, function) = self.straight_run(state, end)?;
        run.pop_back().filter(|last| last.code() == Code::Syscall)?;
        if let Some(replaced) = run.iter().rposition(|instruction| holds(instruction, JUMP_SIZE)) {
            let run = run.split_off(replaced);
            return self.redirect(&run[0], self.add_trampoline(state, &run, end)?);
        }
        let first = run.front().filter(|it| it.ip() == ORIGIN + function && holds(it, SHORT_JUMP_SIZE))?;
        let (before, _) = self.straight_run(state, function)?;
        let mut nops = before.iter().rev().take_while(|instruction| instruction.mnemonic() == Mnemonic::Nop);
        let padding = nops.find(|nop| holds(nop, JUMP_SIZE))?;
        let distance =
            i8::try_from(padding.ip() as i64 - (first.ip() + SHORT_JUMP_SIZE as u64) as i64).ok()?;
        self.redirect(padding, self.add_trampoline(state, &run, end)?)?;
        state.paddings.insert(padding.ip() - ORIGIN, function);
        self.replace(first, &[0xeb, distance as u8]);
        Some(())
    }

    /// Returns its address.
    fn add_trampoline(&self, state: &mut State, run: &VecDeque<Instruction>, end: u64) -> Option<u64> {
        let start = ORIGIN - self.distance + state.used;
        let (code, originals) = trampoline(run, start, ORIGIN + end)?;
        if state.used + code.len() as u64 > TRAMPOLINES_SIZE {
            return None;
        }
        self.memory.write(state.used as usize, &code);
        state
            .originals
            .extend(originals.into_iter().map(|(at, original)| (state.used + at, original - ORIGIN)));
        state.used = (state.used + code.len() as u64).next_multiple_of(16);
        Some(start)
    }

    /// The instruction that ends at `end`, after those that lead straight to it. They are found by decoding from a known
    /// boundary, which is returned too.
    fn straight_run(&self, state: &mut State, end: u64) -> Option<(VecDeque<Instruction>, u64)> {
        let start = *state.boundaries.range(..end).next_back()?;
        let text = self
            .memory
            .bytes()
            .get((TRAMPOLINES_SIZE + start) as usize..(TRAMPOLINES_SIZE + end) as usize)?;
        let mut bytes = vec![0; Some(text.len()).filter(|length| *length <= MAX_SWEEP)?];
        load_bytes(text, &mut bytes);
        let (mut run, mut checkpoint) = (VecDeque::new(), start);
        for instruction in Decoder::with_ip(64, &bytes, ORIGIN + start, DecoderOptions::NONE) {
            if instruction.is_invalid() {
                return None;
            }
            run.push_back(instruction);
            if instruction.next_ip() == ORIGIN + end {
                return Some((run, start));
            }
            if instruction.flow_control() == FlowControl::Next || instruction.is_jcc_short_or_near() {
                run.drain(..run.len().saturating_sub(MAX_RELOCATED));
                continue;
            }
            run.clear();
            // So that the next sweep through code without boundaries is short.
            if instruction.next_ip() - ORIGIN > checkpoint + CHECKPOINT_SPACING {
                checkpoint = instruction.next_ip() - ORIGIN;
                state.boundaries.insert(checkpoint);
            }
        }
        None
    }

    fn redirect(&self, instruction: &Instruction, target: u64) -> Option<()> {
        let distance = i32::try_from(target as i64 - (instruction.ip() as i64 + JUMP_SIZE as i64)).ok()?;
        let [a, b, c, d] = distance.to_le_bytes();
        self.replace(instruction, &[0xe9, a, b, c, d]);
        Some(())
    }

    /// Replaces an instruction with a jump, in one store, since other threads may be running it.
    fn replace(&self, instruction: &Instruction, jump: &[u8]) {
        let offset = (TRAMPOLINES_SIZE + instruction.ip() - ORIGIN) as usize;
        let window = offset.min((offset | (CACHE_LINE - 1)) - 7);
        let mut bytes = [0; 8];
        load_bytes(&self.memory.bytes()[window..], &mut bytes);
        bytes[offset - window..][..jump.len()].copy_from_slice(jump);
        self.memory.write_at_once(window, bytes);
        // What is left of the instruction is never run, but a later sweep decodes it.
        self.memory.write(offset + jump.len(), &[0x90; 16][..instruction.len() - jump.len()]);
    }
}

/// Whether a jump of this size can replace the instruction in one store.
fn holds(instruction: &Instruction, size: usize) -> bool {
    instruction.len() >= size && instruction.ip() as usize % CACHE_LINE + size <= CACHE_LINE
}

/// The code for `start`, and the offset in it of each instruction with the address of its original.
type Trampoline = (Vec<u8>, Vec<(u64, u64)>);

fn trampoline(run: &VecDeque<Instruction>, start: u64, return_address: u64) -> Option<Trampoline> {
    let (mut encoder, mut originals, mut size) = (Encoder::new(64), Vec::new(), 0);
    for mut instruction in run.iter().copied() {
        originals.push((size, instruction.ip()));
        instruction.as_near_branch();
        size += encoder.encode(&instruction, start + size).ok()? as u64;
    }
    let mut code = encoder.take_buffer();
    originals.extend([(size, return_address - 2), (size + 7, return_address - 2)]);
    // lea rcx, [return_address]; jmp gs:[entry]
    code.extend([0x48, 0x8d, 0x0d]);
    code.extend(i32::try_from(return_address - (start + size + 7)).ok()?.to_le_bytes());
    code.extend([0x65, 0xff, 0x24, 0x25]);
    code.extend((std::mem::offset_of!(Slot, entry) as u32).to_le_bytes());
    Some((code, originals))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DISTANCE: u64 = 0x1_0000;

    /// Patches the `syscall` at the end of `code`. Returns the text and the start of the trampolines.
    fn patched(code: &[u8]) -> (PatchedText, Vec<u8>, [u8; 32]) {
        patched_with(code, [0].into())
    }

    fn patched_with(code: &[u8], functions: BTreeSet<u64>) -> (PatchedText, Vec<u8>, [u8; 32]) {
        let fill = |file: &OwnedFd, offset| Ok(crate::host::write_at(file, code, offset).map(drop)?);
        let text = PatchedText::new(4096, DISTANCE, functions, fill).unwrap();
        text.patch(code.len() as u64);
        let (mut after, mut trampolines) = (code.to_vec(), [0; 32]);
        load_bytes(&text.memory.bytes()[TRAMPOLINES_SIZE as usize..], &mut after);
        load_bytes(text.memory.bytes(), &mut trampolines);
        (text, after, trampolines)
    }

    #[test]
    fn one_long_instruction_is_replaced_and_the_rest_relocated() {
        // cmp byte [rip+0x100], 0; je +0x17; xor eax, eax; syscall
        let code = [0x80, 0x3d, 0, 1, 0, 0, 0, 0x74, 0x17, 0x31, 0xc0, 0x0f, 0x05];
        let (text, after, trampolines) = patched(&code);
        assert_eq!(after[..7], [0xe9, 0xfb, 0xff, 0xfe, 0xff, 0x90, 0x90]);
        assert_eq!(after[7..], code[7..]);
        let moved: Vec<_> = Decoder::with_ip(64, &trampolines, ORIGIN - DISTANCE, 0).into_iter().collect();
        assert_eq!(moved[0].ip_rel_memory_address(), ORIGIN + 0x107);
        assert_eq!(moved[1].near_branch_target(), ORIGIN + 0x20);
        assert_eq!(moved[3].ip_rel_memory_address(), ORIGIN + 13);
        let originals: Vec<_> =
            moved[..5].iter().map(|each| text.original_of(each.ip() + DISTANCE - ORIGIN)).collect();
        assert_eq!(originals, [0, 7, 9, 11, 11].map(Some));
    }

    #[test]
    fn a_function_of_short_instructions_jumps_back_to_its_padding() {
        // ret; nop dword [rax+rax]; nop; and then the function: xor eax, eax; syscall
        let code = [0xc3, 0x0f, 0x1f, 0x44, 0, 0, 0x90, 0x31, 0xc0, 0x0f, 0x05];
        let (text, after, trampolines) = patched_with(&code, [0, 7].into());
        assert_eq!(after, [0xc3, 0xe9, 0xfa, 0xff, 0xfe, 0xff, 0x90, 0xeb, 0xf8, 0x0f, 0x05]);
        assert_eq!(trampolines[..2], [0x31, 0xc0]);
        assert_eq!((text.function_after(1), text.original_of(0)), (Some(7), Some(7)));
    }

    #[test]
    fn only_nops_are_taken_for_padding() {
        // mov eax, 1; and then the function.
        let code = [0xb8, 1, 0, 0, 0, 0x31, 0xc0, 0x0f, 0x05];
        assert_eq!(patched_with(&code, [0, 5].into()).1, code);
    }

    #[test]
    fn bytes_that_only_look_like_a_site_are_left_alone() {
        // The end of `movabs rax, imm64`; and a syscall that follows a call.
        for code in
            [&[0x48, 0xb8, 0, 0xb8, 1, 0, 0, 0, 0x0f, 0x05][..], &[0xe8, 0, 0, 0, 0, 0x31, 0xc0, 0x0f, 0x05]]
        {
            assert_eq!(patched(code).1, code);
        }
    }
}
