//! Compiles `linux.seccomp` to the classic BPF that the Sentry applies to a container's processes.
//!
//! Only x86-64 calls reach a filter there, so the profile's architectures do not matter.

use abi::raw::ptrace::*;
use abi::sysno;
use anyhow::{Context, Result, ensure};
use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET};
use serde::Deserialize;
use std::collections::HashMap;

pub const ACTIONS: [(&str, u32); 8] = [
    ("SCMP_ACT_ALLOW", SECCOMP_RET_ALLOW),
    ("SCMP_ACT_ERRNO", SECCOMP_RET_ERRNO),
    ("SCMP_ACT_KILL", SECCOMP_RET_KILL_THREAD),
    ("SCMP_ACT_KILL_PROCESS", SECCOMP_RET_KILL_PROCESS),
    ("SCMP_ACT_KILL_THREAD", SECCOMP_RET_KILL_THREAD),
    ("SCMP_ACT_LOG", SECCOMP_RET_LOG),
    ("SCMP_ACT_TRACE", SECCOMP_RET_TRACE),
    ("SCMP_ACT_TRAP", SECCOMP_RET_TRAP),
];

const MASKED: &str = "SCMP_CMP_MASKED_EQ";
/// Each with its test, and whether that must hold or fail.
pub const OPERATORS: [(&str, u32, bool); 7] = [
    ("SCMP_CMP_EQ", BPF_JEQ, true),
    ("SCMP_CMP_NE", BPF_JEQ, false),
    ("SCMP_CMP_GE", BPF_JGE, true),
    ("SCMP_CMP_LT", BPF_JGE, false),
    ("SCMP_CMP_GT", BPF_JGT, true),
    ("SCMP_CMP_LE", BPF_JGT, false),
    (MASKED, BPF_JEQ, true),
];

const ARGUMENTS: u32 = 6;
/// In `struct seccomp_data`.
const ARGUMENTS_OFFSET: u32 = 16;
const MAX_INSTRUCTIONS: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Profile {
    default_action: String,
    default_errno_ret: Option<u16>,
    syscalls: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Rule {
    names: Vec<String>,
    action: String,
    errno_ret: Option<u16>,
    #[serde(default)]
    args: Vec<Condition>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    index: u32,
    #[serde(default)]
    value: u64,
    #[serde(default)]
    value_two: u64,
    op: String,
}

/// `struct sock_filter`s.
type Code = Vec<u64>;

fn instruction(code: u32, constant: u32) -> u64 {
    u64::from(code) | u64::from(constant) << 32
}

fn jump(test: u32, constant: u32, if_true: u8, if_false: u8) -> u64 {
    instruction(BPF_JMP | test, constant) | u64::from(if_true) << 16 | u64::from(if_false) << 24
}

fn action(name: &str, errno: Option<u16>) -> Result<u32> {
    let known = ACTIONS.iter().find(|(known, _)| *known == name);
    let (_, action) = known.with_context(|| format!("the action \"{name}\" is not supported"))?;
    let has_number = matches!(*action, SECCOMP_RET_ERRNO | SECCOMP_RET_TRACE);
    ensure!(has_number || errno.unwrap_or(0) == 0, "the action {name} takes no errnoRet");
    Ok(action | if has_number { errno.map_or(libc::EPERM as u32, u32::from) } else { 0 })
}

impl Condition {
    /// Goes on if it holds, and otherwise skips `rest` more instructions.
    fn compile(&self, rest: u8) -> Result<Code> {
        ensure!(self.index < ARGUMENTS, "a syscall has no argument {}", self.index);
        let known = OPERATORS.iter().find(|(known, ..)| *known == self.op);
        let &(name, test, must_hold) = known.with_context(|| format!("unknown operator {}", self.op))?;
        let (mask, value) =
            if name == MASKED { (self.value, self.value_two) } else { (u64::MAX, self.value) };
        let (yes, no) = if must_hold { (0, rest) } else { (rest, 0) };
        let (offset, high) = (ARGUMENTS_OFFSET + 8 * self.index, (value >> 32) as u32);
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
}

impl Rule {
    /// Returns `action` if the conditions hold, and otherwise goes on.
    fn compile(&self, action: u32) -> Result<Code> {
        let all_of = |conditions: &[Condition]| {
            conditions.iter().rev().try_fold(vec![instruction(BPF_RET, action)], |rest, condition| {
                anyhow::Ok([condition.compile(rest.len() as u8)?, rest].concat())
            })
        };
        let is_repeated = |index| self.args.iter().filter(|condition| condition.index == index).count() > 1;
        if !self.args.iter().any(|condition| is_repeated(condition.index)) {
            return all_of(&self.args);
        }
        // As runc reads a rule that names an argument twice: any one condition will do.
        Ok(self.args.chunks(1).map(all_of).collect::<Result<Vec<_>>>()?.concat())
    }
}

impl Profile {
    /// Empty if the profile is.
    pub fn compile(&self) -> Result<Code> {
        if self.default_action.is_empty() && self.syscalls.is_empty() {
            return Ok(Code::new());
        }
        let default = action(&self.default_action, self.default_errno_ret)?;
        let numbers: HashMap<_, _> =
            (0..sysno::LIMIT).filter_map(|number| Some((sysno::name(number as u32)?, number))).collect();
        // For each call, its rules with conditions and its first without, which overrides those.
        let mut calls = vec![(Code::new(), None); sysno::LIMIT + 1];
        let mut newest = None;
        for rule in &self.syscalls {
            let action = action(&rule.action, rule.errno_ret)?;
            let code = rule.compile(action)?;
            // The others are calls of other architectures.
            for &number in rule.names.iter().filter_map(|name| numbers.get(name.as_str())) {
                newest = newest.max(Some(number));
                match &mut calls[number] {
                    _ if action == default => {}
                    (_, always) if rule.args.is_empty() => _ = always.get_or_insert(action),
                    (sometimes, _) => sometimes.extend(&code),
                }
            }
        }
        // A call that is newer than the profile must look missing, or the C library does not fall back.
        let forbids = !matches!(
            default & SECCOMP_RET_ACTION_FULL,
            SECCOMP_RET_ALLOW | SECCOMP_RET_LOG | SECCOMP_RET_TRACE
        );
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
