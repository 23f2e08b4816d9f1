//! BPF programs that filter devices: checking and running them.
//!
//! A program may compute in registers, read its context and jump forward. It has no stack, calls or maps, and so ends within
//! as many steps as it has instructions.

use crate::base::Charge;
use crate::checkpoint::{self, Ref, Saver};
use crate::kernel::prelude::*;
use crate::vfs::{FileOps, Io};
use abi::bpf::*;
use std::collections::BTreeMap;
use zerocopy::IntoBytes;

pub const MAX_INSTRUCTIONS: usize = 4096;
/// r10 is the frame pointer.
const REGISTERS: usize = 10;

pub struct Program {
    pub id: u32,
    /// A `PROG_TYPE_*`.
    pub kind: u32,
    pub name: [u8; 16],
    pub(super) code: Vec<Instruction>,
    _charge: Charge,
}

/// The loaded programs, by id.
#[derive(Default)]
pub(super) struct Registry {
    programs: BTreeMap<u32, Weak<Program>>,
    last_id: u32,
}

pub struct ProgramFile(pub Arc<Program>);

#[derive(Clone, Copy)]
enum Operand {
    Register(usize),
    Constant(u64),
}

/// A decoded instruction. `operation` is the high half of its code.
#[derive(Clone, Copy)]
enum Step {
    Compute {
        operation: u8,
        is_wide: bool,
        target: usize,
        source: Operand,
    },
    /// With the index of the instruction that it jumps to.
    Branch {
        operation: u8,
        is_wide: bool,
        left: usize,
        right: Operand,
        to: usize,
    },
    Jump(usize),
    /// It takes two instructions.
    LoadConstant {
        target: usize,
        value: u64,
    },
    LoadContext {
        target: usize,
        base: usize,
        offset: usize,
        size: usize,
    },
    Exit,
}

const NEGATE: u8 = 0x8;
const MOVE: u8 = 0xb;

/// `None` for an operation that there is not.
fn compute(operation: u8, is_wide: bool, left: u64, right: u64) -> Option<u64> {
    let mask = if is_wide { u64::MAX } else { u32::MAX.into() };
    let (left, right, shift) = (left & mask, right & mask, right & if is_wide { 63 } else { 31 });
    let result = match operation {
        0x0 => left.wrapping_add(right),
        0x1 => left.wrapping_sub(right),
        0x2 => left.wrapping_mul(right),
        0x3 => left.checked_div(right).unwrap_or(0),
        0x4 => left | right,
        0x5 => left & right,
        0x6 => left << shift,
        0x7 => left >> shift,
        NEGATE => left.wrapping_neg(),
        0x9 => left.checked_rem(right).unwrap_or(left),
        0xa => left ^ right,
        MOVE => right,
        0xc => (signed(left, is_wide) >> shift) as u64,
        _ => return None,
    };
    Some(result & mask)
}

fn signed(value: u64, is_wide: bool) -> i64 {
    if is_wide { value as i64 } else { (value as i32).into() }
}

/// `None` for an operation that there is not.
fn compare(operation: u8, is_wide: bool, left: u64, right: u64) -> Option<bool> {
    let [left, right] = [left, right].map(|value| signed(value, is_wide));
    let (unsigned, signed) = ((left as u64).cmp(&(right as u64)), left.cmp(&right));
    Some(match operation {
        0x1 => unsigned.is_eq(),
        0x2 => unsigned.is_gt(),
        0x3 => unsigned.is_ge(),
        0x4 => left & right != 0,
        0x5 => unsigned.is_ne(),
        0x6 => signed.is_gt(),
        0x7 => signed.is_ge(),
        0xa => unsigned.is_lt(),
        0xb => unsigned.is_le(),
        0xc => signed.is_lt(),
        0xd => signed.is_le(),
        _ => return None,
    })
}

fn decode(code: &[Instruction], index: usize) -> Option<Step> {
    let Instruction { code: opcode, registers, offset, immediate } = *code.get(index)?;
    let [target, base] = [registers & 0xf, registers >> 4].map(usize::from);
    let source = if opcode & 8 != 0 { Operand::Register(base) } else { Operand::Constant(immediate as u64) };
    let (operation, class) = (opcode >> 4, opcode & 7);
    let destination = || Some(index + 1 + usize::try_from(offset).ok()?);
    if target.max(base) >= REGISTERS {
        return None;
    }
    Some(match (opcode, class) {
        (0x95, _) => Step::Exit,
        (0x05, _) => Step::Jump(destination()?),
        (0x18, _) if base == 0 => {
            let high = code.get(index + 1).filter(|next| next.code == 0)?.immediate;
            Step::LoadConstant { target, value: (high as u64) << 32 | u64::from(immediate as u32) }
        }
        (0x61 | 0x69 | 0x71, _) => {
            Step::LoadContext { target, base, offset: offset.try_into().ok()?, size: 4 >> (opcode >> 3 & 3) }
        }
        (_, 4 | 7) if offset == 0 => {
            compute(operation, true, 0, 0)?;
            Step::Compute { operation, is_wide: class == 7, target, source }
        }
        (_, 5 | 6) => {
            compare(operation, true, 0, 0)?;
            Step::Branch { operation, is_wide: class == 5, left: target, right: source, to: destination()? }
        }
        _ => return None,
    })
}

/// What a register is known to hold.
#[derive(Clone, Copy, PartialEq)]
enum Held {
    Unknown,
    Number,
    Context,
}

/// `EINVAL` for a program that is malformed, and `EACCES` for one that reads what it may not.
fn verify(code: &[Instruction], context_size: usize) -> SysResult<()> {
    // What the registers hold on each way to an instruction that is yet to be checked.
    let mut pending =
        BTreeMap::from([(0, std::array::from_fn(|it| if it == 1 { Held::Context } else { Held::Unknown }))]);
    let mut expected = 0;
    while let Some((index, mut held)) = pending.pop_first() {
        // Otherwise an instruction cannot be reached, or a jump leads into the middle of one.
        let step = decode(code, index).filter(|_| index == expected).or_errno(EINVAL)?;
        expected += if let Step::LoadConstant { .. } = step { 2 } else { 1 };
        let known: [Held; REGISTERS] = held;
        let of =
            |operand| if let Operand::Register(register) = operand { known[register] } else { Held::Number };
        let are_numbers = |register: usize, operand| [known[register], of(operand)] == [Held::Number; 2];
        let (is_allowed, written, next) = match step {
            Step::Compute { operation: MOVE, is_wide, target, source } => {
                let is_allowed = of(source) == Held::Number || is_wide && of(source) == Held::Context;
                (is_allowed, Some((target, of(source))), [Some(expected), None])
            }
            Step::Compute { target, source, .. } => {
                (are_numbers(target, source), None, [Some(expected), None])
            }
            Step::Branch { left, right, to, .. } => {
                (are_numbers(left, right), None, [Some(expected), Some(to)])
            }
            Step::Jump(to) => (true, None, [Some(to), None]),
            Step::LoadConstant { target, .. } => (true, Some((target, Held::Number)), [Some(expected), None]),
            Step::LoadContext { target, base, offset, size } => {
                let is_allowed =
                    known[base] == Held::Context && offset % size == 0 && offset + size <= context_size;
                (is_allowed, Some((target, Held::Number)), [Some(expected), None])
            }
            Step::Exit => (known[0] == Held::Number, None, [None; 2]),
        };
        if !is_allowed {
            return err(EACCES);
        }
        written.inspect(|&(register, value)| held[register] = value);
        for others in next.into_iter().flatten() {
            let merged = pending.entry(others).or_insert(held).iter_mut().zip(held);
            merged.filter(|(theirs, ours)| *theirs != ours).for_each(|(theirs, _)| *theirs = Held::Unknown);
        }
    }
    if expected == code.len() { Ok(()) } else { err(EINVAL) }
}

fn run(code: &[Instruction], context: &[u8]) -> Option<u64> {
    let (mut registers, mut index) = ([0; REGISTERS], 0);
    loop {
        let known = registers;
        let value = |operand| match operand {
            Operand::Register(register) => known[register],
            Operand::Constant(value) => value,
        };
        let step = decode(code, index)?;
        index += 1;
        match step {
            Step::Compute { operation, is_wide, target, source } => {
                registers[target] = compute(operation, is_wide, known[target], value(source))?
            }
            Step::Branch { operation, is_wide, left, right, to } => {
                if compare(operation, is_wide, known[left], value(right))? {
                    index = to;
                }
            }
            Step::Jump(to) => index = to,
            Step::LoadConstant { target, value } => (registers[target], index) = (value, index + 1),
            Step::LoadContext { target, offset, size, .. } => {
                let bytes = context.get(offset..offset + size)?.iter().rev();
                registers[target] = bytes.fold(0, |value, byte| value << 8 | u64::from(*byte));
            }
            Step::Exit => return Some(known[0]),
        }
    }
}

impl Program {
    /// Without an `id` it gets the next one.
    pub fn load(
        kernel: &Kernel,
        id: Option<u32>,
        kind: u32,
        name: [u8; 16],
        code: Vec<Instruction>,
    ) -> SysResult<Arc<Self>> {
        let context_size = match kind {
            PROG_TYPE_CGROUP_DEVICE => size_of::<DeviceContext>(),
            // Libraries load an empty one to learn whether programs can be attached to cgroups. It cannot itself be.
            PROG_TYPE_CGROUP_SKB => 0,
            _ => return Err(unsupported("this type of BPF program", EINVAL)),
        };
        if !(1..=MAX_INSTRUCTIONS).contains(&code.len()) {
            return err(E2BIG);
        }
        verify(&code, context_size)?;
        let charge = kernel.budget.charge(256 + size_of_val(&code[..]) as u64).or_errno(ENOMEM)?;
        let Registry { programs, last_id } = &mut *kernel.cgroups.programs.lock();
        programs.retain(|_, program| program.strong_count() > 0);
        let id = id.or(last_id.checked_add(1)).or_errno(ENOSPC)?;
        let program = Arc::new(Self { id, kind, name, code, _charge: charge });
        *last_id = id.max(*last_id);
        programs.insert(id, Arc::downgrade(&program));
        Ok(program)
    }

    pub fn find(kernel: &Kernel, id: u32) -> SysResult<Arc<Self>> {
        kernel.cgroups.programs.lock().programs.get(&id).and_then(Weak::upgrade).or_errno(ENOENT)
    }

    pub(super) fn allows(&self, context: &DeviceContext) -> bool {
        run(&self.code, context.as_bytes()).is_some_and(|result| result & 1 != 0)
    }
}

impl FileOps for ProgramFile {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&self.0))
    }

    fn io(&self) -> Io<'_> {
        Io::None
    }

    fn describe(&self, text: &mut String) {
        *text += &format!("prog_type:\t{}\nprog_id:\t{}\n", self.0.kind, self.0.id);
    }
}
