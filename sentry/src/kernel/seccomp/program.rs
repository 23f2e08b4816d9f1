//! Classic BPF, as far as seccomp takes it. A program is decoded once, so that running it cannot fail.

use crate::kernel::prelude::*;
use abi::raw::ptrace::SECCOMP_RET_KILL_THREAD;

pub const MAX_INSTRUCTIONS: usize = 4096;
const CELLS: usize = 16;

/// `struct seccomp_data`, in words.
pub type Input = [u32; 16];

abi::wire_structs! {
    /// `struct sock_filter`
    pub struct Instruction {
        pub code: u16,
        pub if_true: u8,
        pub if_false: u8,
        pub constant: u32,
    }
}

#[derive(Clone, Copy)]
enum Value {
    Constant(u32),
    Input(u8),
    Cell(u8),
    A,
    X,
}

#[derive(Clone, Copy)]
enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Or,
    And,
    ShiftLeft,
    ShiftRight,
    Negate,
    Xor,
}

#[derive(Clone, Copy)]
enum Test {
    Equal,
    Above,
    AtLeast,
    AnyBit,
}

/// Jumps name their targets, which lie further on and within the program.
#[derive(Clone, Copy)]
enum Step {
    LoadA(Value),
    LoadX(Value),
    Store(u8, Value),
    Compute(Arithmetic, Value),
    Jump(u16),
    Branch(Test, Value, [u16; 2]),
    Return(Value),
}

/// The steps, and the instructions that they were decoded from.
pub struct Program(Box<[Step]>, Box<[Instruction]>);

fn decode(
    Instruction { code, if_true, if_false, constant }: Instruction,
    index: usize,
    length: usize,
) -> Option<Step> {
    const FROM_X: u16 = 0x08;
    let cell = || (constant < CELLS as u32).then_some(constant as u8);
    let target =
        |distance: usize| Some(index + 1 + distance).filter(|target| *target < length).map(|it| it as u16);
    let operand = if code & FROM_X == 0 { Value::Constant(constant) } else { Value::X };
    let compute = |arithmetic| Some(Step::Compute(arithmetic, operand));
    let branch =
        |test| Some(Step::Branch(test, operand, [target(if_false.into())?, target(if_true.into())?]));
    let input_size = size_of::<Input>() as u32;
    match code {
        0x00 => Some(Step::LoadA(Value::Constant(constant))),
        0x01 => Some(Step::LoadX(Value::Constant(constant))),
        0x20 if constant < input_size && constant.is_multiple_of(4) => {
            Some(Step::LoadA(Value::Input(constant as u8 / 4)))
        }
        0x60 => Some(Step::LoadA(Value::Cell(cell()?))),
        0x61 => Some(Step::LoadX(Value::Cell(cell()?))),
        0x80 => Some(Step::LoadA(Value::Constant(input_size))),
        0x81 => Some(Step::LoadX(Value::Constant(input_size))),
        0x02 => Some(Step::Store(cell()?, Value::A)),
        0x03 => Some(Step::Store(cell()?, Value::X)),
        0x07 => Some(Step::LoadX(Value::A)),
        0x87 => Some(Step::LoadA(Value::X)),
        0x34 if constant == 0 => None,
        0x64 | 0x74 if constant >= u32::BITS => None,
        0x04 | 0x0c => compute(Arithmetic::Add),
        0x14 | 0x1c => compute(Arithmetic::Subtract),
        0x24 | 0x2c => compute(Arithmetic::Multiply),
        0x34 | 0x3c => compute(Arithmetic::Divide),
        0x44 | 0x4c => compute(Arithmetic::Or),
        0x54 | 0x5c => compute(Arithmetic::And),
        0x64 | 0x6c => compute(Arithmetic::ShiftLeft),
        0x74 | 0x7c => compute(Arithmetic::ShiftRight),
        0x84 => compute(Arithmetic::Negate),
        0xa4 | 0xac => compute(Arithmetic::Xor),
        0x05 => target(constant as usize).map(Step::Jump),
        0x15 | 0x1d => branch(Test::Equal),
        0x25 | 0x2d => branch(Test::Above),
        0x35 | 0x3d => branch(Test::AtLeast),
        0x45 | 0x4d => branch(Test::AnyBit),
        0x06 => Some(Step::Return(Value::Constant(constant))),
        0x16 => Some(Step::Return(Value::A)),
        _ => None,
    }
}

/// Whether every word of BPF scratch memory is written before it is read, on every path.
fn sets_cells_first(steps: &[Step]) -> bool {
    let mut written = vec![u16::MAX; steps.len() + 1];
    written[0] = 0;
    for (index, step) in steps.iter().enumerate() {
        let (here, next) = (written[index], [index as u16 + 1; 2]);
        let (after, targets) = match *step {
            Step::LoadA(Value::Cell(cell)) | Step::LoadX(Value::Cell(cell)) if here >> cell & 1 == 0 => {
                return false;
            }
            Step::Store(cell, _) => (here | 1 << cell, next),
            Step::Jump(target) => (here, [target; 2]),
            Step::Branch(_, _, targets) => (here, targets),
            _ => (here, next),
        };
        targets.into_iter().for_each(|target| written[usize::from(target)] &= after);
    }
    true
}

impl Program {
    pub fn new(instructions: &[Instruction]) -> SysResult<Self> {
        let length =
            Some(instructions.len()).filter(|length| *length <= MAX_INSTRUCTIONS).or_errno(EINVAL)?;
        let steps = instructions.iter().enumerate().map(|(index, it)| decode(*it, index, length));
        let is_sound =
            |steps: &Vec<Step>| matches!(steps.last(), Some(Step::Return(_))) && sets_cells_first(steps);
        steps
            .collect::<Option<_>>()
            .filter(is_sound)
            .map(|steps| Self(steps.into(), instructions.into()))
            .or_errno(EINVAL)
    }

    pub fn length(&self) -> usize {
        self.0.len()
    }

    pub fn size(&self) -> usize {
        size_of_val(&*self.0) + size_of_val(&*self.1)
    }

    pub fn instructions(&self) -> &[Instruction] {
        &self.1
    }

    /// Sets `is_particular` if the result may depend on more than the syscall's number and architecture.
    pub fn run(&self, input: &Input, is_particular: &mut bool) -> u32 {
        let (mut a, mut x, mut cells, mut next) = (0u32, 0, [0; CELLS], 0);
        loop {
            let get = |value| match value {
                Value::Constant(constant) => constant,
                Value::Input(word) => input[usize::from(word)],
                Value::Cell(cell) => cells[usize::from(cell)],
                Value::A => a,
                Value::X => x,
            };
            next += 1;
            match self.0[next - 1] {
                Step::LoadA(value) => {
                    *is_particular |= matches!(value, Value::Input(2..));
                    a = get(value)
                }
                Step::LoadX(value) => x = get(value),
                Step::Store(cell, value) => cells[usize::from(cell)] = get(value),
                Step::Compute(arithmetic, value) => {
                    let operand = get(value);
                    a = match arithmetic {
                        Arithmetic::Add => a.wrapping_add(operand),
                        Arithmetic::Subtract => a.wrapping_sub(operand),
                        Arithmetic::Multiply => a.wrapping_mul(operand),
                        Arithmetic::Divide if operand == 0 => return SECCOMP_RET_KILL_THREAD,
                        Arithmetic::Divide => a / operand,
                        Arithmetic::Or => a | operand,
                        Arithmetic::And => a & operand,
                        Arithmetic::ShiftLeft => a.wrapping_shl(operand),
                        Arithmetic::ShiftRight => a.wrapping_shr(operand),
                        Arithmetic::Negate => a.wrapping_neg(),
                        Arithmetic::Xor => a ^ operand,
                    }
                }
                Step::Jump(target) => next = target.into(),
                Step::Branch(test, value, targets) => {
                    let holds = match test {
                        Test::Equal => a == get(value),
                        Test::Above => a > get(value),
                        Test::AtLeast => a >= get(value),
                        Test::AnyBit => a & get(value) != 0,
                    };
                    next = targets[usize::from(holds)].into();
                }
                Step::Return(value) => return get(value),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn program(rows: &[(u16, u8, u8, u32)]) -> SysResult<Program> {
        let row = |&(code, if_true, if_false, constant)| Instruction { code, if_true, if_false, constant };
        Program::new(&rows.iter().map(row).collect::<Vec<_>>())
    }

    const RETURN_A: (u16, u8, u8, u32) = (0x16, 0, 0, 0);

    #[test]
    fn it_computes_and_branches() {
        // The second word divided by the first, or 7 if the second is above 100.
        let rows = [(0x20, 0, 0, 0), (0x02, 0, 0, 3), (0x61, 0, 0, 3), (0x20, 0, 0, 4), (0x25, 2, 0, 100)];
        let program = program(&[&rows[..], &[(0x3c, 0, 0, 0), RETURN_A, (0x06, 0, 0, 7)]].concat()).unwrap();
        let run = |words: [u32; 2]| program.run(&std::array::from_fn(|index| words[index % 2]), &mut false);
        assert_eq!([[5, 100], [5, 101], [0, 1]].map(run), [20, 7, SECCOMP_RET_KILL_THREAD]);
    }

    #[test]
    fn unsound_programs_are_refused() {
        let bad = [(0x20, 0, 0, 2), (0x20, 0, 0, 64), (0x28, 0, 0, 0), (0x05, 0, 0, 1), (0x15, 0, 1, 0)];
        for first in
            bad.into_iter().chain([(0x60, 0, 0, 0), (0x02, 0, 0, 16), (0x34, 0, 0, 0), (0x94, 0, 0, 1)])
        {
            assert!(program(&[first, RETURN_A]).is_err(), "{first:x?}");
        }
        assert!(program(&[]).is_err() && program(&[(0, 0, 0, 0)]).is_err());
        assert!(program(&[(0x15, 1, 0, 0), (0x02, 0, 0, 0), (0x60, 0, 0, 0), RETURN_A]).is_err());
    }
}
