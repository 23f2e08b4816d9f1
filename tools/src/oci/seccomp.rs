//! Compiles `linux.seccomp` to the classic BPF that the Sentry applies to a container's processes.
//!
//! Only x86-64 calls reach a filter there, so the profile's architectures do not matter.

use abi::raw::ptrace::*;
use abi::sysno;
use anyhow::{Context, Result, ensure};
use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET};
use oci_spec::runtime::{
    LinuxSeccomp, LinuxSeccompAction as Action, LinuxSeccompArg, LinuxSeccompOperator as Operator,
    LinuxSyscall,
};
use std::collections::HashMap;

pub const ACTIONS: [(Action, u32); 8] = [
    (Action::ScmpActAllow, SECCOMP_RET_ALLOW),
    (Action::ScmpActErrno, SECCOMP_RET_ERRNO),
    (Action::ScmpActKill, SECCOMP_RET_KILL_THREAD),
    (Action::ScmpActKillProcess, SECCOMP_RET_KILL_PROCESS),
    (Action::ScmpActKillThread, SECCOMP_RET_KILL_THREAD),
    (Action::ScmpActLog, SECCOMP_RET_LOG),
    (Action::ScmpActTrace, SECCOMP_RET_TRACE),
    (Action::ScmpActTrap, SECCOMP_RET_TRAP),
];

/// Each operator with its BPF jump, and whether the jump's condition must be true or false.
pub const OPERATORS: [(Operator, u32, bool); 7] = [
    (Operator::ScmpCmpEq, BPF_JEQ, true),
    (Operator::ScmpCmpNe, BPF_JEQ, false),
    (Operator::ScmpCmpGe, BPF_JGE, true),
    (Operator::ScmpCmpLt, BPF_JGE, false),
    (Operator::ScmpCmpGt, BPF_JGT, true),
    (Operator::ScmpCmpLe, BPF_JGT, false),
    (Operator::ScmpCmpMaskedEq, BPF_JEQ, true),
];

const ARGUMENTS: usize = 6;
/// The offset of the arguments in `struct seccomp_data`.
const ARGUMENTS_OFFSET: u32 = 16;
const MAX_INSTRUCTIONS: usize = 4096;

/// `struct sock_filter`s.
type Code = Vec<u64>;

fn instruction(code: u32, constant: u32) -> u64 {
    u64::from(code) | u64::from(constant) << 32
}

fn jump(test: u32, constant: u32, if_true: u8, if_false: u8) -> u64 {
    instruction(BPF_JMP | test, constant) | u64::from(if_true) << 16 | u64::from(if_false) << 24
}

fn action(name: Action, errno: Option<u32>) -> Result<u32> {
    let known = ACTIONS.iter().find(|(known, _)| *known == name);
    let (_, action) = known.with_context(|| format!("the action \"{name}\" is not supported"))?;
    let has_number = matches!(*action, SECCOMP_RET_ERRNO | SECCOMP_RET_TRACE);
    ensure!(has_number || errno.unwrap_or(0) == 0, "the action {name} takes no errnoRet");
    ensure!(errno.unwrap_or(0) <= SECCOMP_RET_DATA, "errnoRet must be at most {SECCOMP_RET_DATA}");
    Ok(action | if has_number { errno.unwrap_or(libc::EPERM as u32) } else { 0 })
}

/// The code falls through if the condition holds, and otherwise skips `rest` more instructions.
fn compile_condition(condition: &LinuxSeccompArg, rest: u8) -> Result<Code> {
    ensure!(condition.index() < ARGUMENTS, "a syscall has no argument {}", condition.index());
    let known = OPERATORS.iter().find(|(known, ..)| *known == condition.op());
    let &(name, test, must_hold) = known.with_context(|| format!("unknown operator {}", condition.op()))?;
    let (mask, value) = if name == Operator::ScmpCmpMaskedEq {
        (condition.value(), condition.value_two().unwrap_or(0))
    } else {
        (u64::MAX, condition.value())
    };
    let (yes, no) = if must_hold { (0, rest) } else { (rest, 0) };
    let (offset, high) = (ARGUMENTS_OFFSET + 8 * condition.index() as u32, (value >> 32) as u32);
    Ok(vec![
        instruction(BPF_LD | BPF_ABS, offset + 4),
        instruction(BPF_ALU | BPF_AND, (mask >> 32) as u32),
        jump(BPF_JGT, high, 4 + if test == BPF_JEQ { no } else { yes }, 0),
        jump(BPF_JEQ, high, 0, 3 + no),
        instruction(BPF_LD | BPF_ABS, offset),
        instruction(BPF_ALU | BPF_AND, mask as u32),
        jump(test, value as u32, yes, no),
    ])
}

/// The code returns `action` if the conditions hold, and otherwise falls through.
fn compile_rule(rule: &LinuxSyscall, action: u32) -> Result<Code> {
    let args = rule.args().as_deref().unwrap_or_default();
    let all_of = |conditions: &[LinuxSeccompArg]| {
        conditions.iter().rev().try_fold(vec![instruction(BPF_RET, action)], |rest, condition| {
            anyhow::Ok([compile_condition(condition, rest.len() as u8)?, rest].concat())
        })
    };
    let is_repeated = |index| args.iter().filter(|condition| condition.index() == index).count() > 1;
    if !args.iter().any(|condition| is_repeated(condition.index())) {
        return all_of(args);
    }
    // As runc reads a rule that names an argument twice: any one condition will do.
    Ok(args.chunks(1).map(all_of).collect::<Result<Vec<_>>>()?.concat())
}

pub fn compile(profile: &LinuxSeccomp) -> Result<Code> {
    let default = action(profile.default_action(), profile.default_errno_ret())?;
    let numbers: HashMap<_, _> =
        (0..sysno::LIMIT).filter_map(|number| Some((sysno::name(number as u32)?, number))).collect();
    // For each call, its rules with conditions and its first without, which overrides those.
    let mut calls = vec![(Code::new(), None); sysno::LIMIT + 1];
    let mut newest = None;
    for rule in profile.syscalls().iter().flatten() {
        let action = action(rule.action(), rule.errno_ret())?;
        let code = compile_rule(rule, action)?;
        // Names that we do not know are syscalls of other architectures.
        for &number in rule.names().iter().filter_map(|name| numbers.get(name.as_str())) {
            newest = newest.max(Some(number));
            match &mut calls[number] {
                _ if action == default => {}
                (_, always) if rule.args().iter().all(Vec::is_empty) => _ = always.get_or_insert(action),
                (sometimes, _) => sometimes.extend(&code),
            }
        }
    }
    // A call that is newer than the profile must look missing, or the C library does not fall back.
    let forbids =
        !matches!(default & SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW | SECCOMP_RET_LOG | SECCOMP_RET_TRACE);
    let is_newer = |number| forbids && newest.is_some_and(|newest| number > newest);
    let leaf = |(number, (sometimes, always)): (usize, (Code, Option<u32>))| {
        let fallback = if is_newer(number) { SECCOMP_RET_ERRNO | libc::ENOSYS as u32 } else { default };
        let tests = if always.is_some() { Code::new() } else { sometimes };
        (number as u32, [tests, vec![instruction(BPF_RET, always.unwrap_or(fallback))]].concat())
    };
    let mut ranges: Vec<_> = calls.into_iter().enumerate().map(leaf).collect();
    ranges.dedup_by(|later, earlier| later.1 == earlier.1);
    let program = [vec![instruction(BPF_LD | BPF_ABS, 0)], search(&ranges)].concat();
    ensure!(program.len() <= MAX_INSTRUCTIONS, "it has too many conditions");
    Ok(program)
}

/// A binary search among ranges of numbers, each given by its first.
fn search(ranges: &[(u32, Code)]) -> Code {
    let (lower, upper) = ranges.split_at(ranges.len() / 2);
    let (first, leaf) = &upper[0];
    if lower.is_empty() {
        return leaf.clone();
    }
    let lower = search(lower);
    let branch = match u8::try_from(lower.len()) {
        Ok(length) => vec![jump(BPF_JGE, *first, length, 0)],
        Err(_) => vec![jump(BPF_JGE, *first, 0, 1), instruction(BPF_JMP | BPF_JA, lower.len() as u32)],
    };
    [branch, lower, search(upper)].concat()
}
