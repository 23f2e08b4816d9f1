//! The seccomp filter of every guest process. It is the boundary between a guest and the host.

use super::address;
use crate::layout::*;
use crate::{Backend, injected};
use abi::sysno;
use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W};
use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_TRAP, SECCOMP_RET_USER_NOTIF};

abi::wire_structs! {
    pub struct Instruction {
        code: u16,
        if_true: u8,
        if_false: u8,
        operand: u32,
    }
}

/// A condition on the low half of one argument; on all of it for `Shared`.
enum Check {
    OneOf(u32, &'static [i32]),
    OnlyBits(u32, i32),
    /// An address in the request bitmaps or the slots.
    Shared(u32),
}

struct Rule {
    number: u32,
    checks: &'static [Check],
}

/// What any code in a guest process can do by jumping into the stub.
const HAND_OFF: &[Rule] = &[
    // Wakes a worker, or waits for its reply.
    Rule {
        number: sysno::futex,
        checks: &[Check::OneOf(1, &[libc::FUTEX_WAIT, libc::FUTEX_WAKE]), Check::Shared(0)],
    },
    // Gives up the core for a guest that asks to.
    Rule { number: sysno::sched_yield, checks: &[] },
    // Resumes the guest after a trap.
    Rule { number: sysno::rt_sigreturn, checks: &[] },
];

const MAP: Rule = Rule {
    number: sysno::mmap,
    checks: &[Check::OnlyBits(2, injected::PROTECTIONS), Check::OnlyBits(3, injected::MAP_FLAGS)],
};
const UNMAP: Rule = Rule { number: sysno::munmap, checks: &[] };

/// The host calls that the Sentry can inject. The checks hold even against a broken Sentry.
const INJECTED_CALLS: &[Rule] = &[
    // These five keep the host's map equal to the Sentry's.
    MAP,
    UNMAP,
    Rule { number: sysno::mprotect, checks: &[Check::OnlyBits(2, injected::PROTECTIONS)] },
    Rule { number: sysno::mremap, checks: &[Check::OnlyBits(3, injected::REMAP_FLAGS)] },
    Rule { number: sysno::madvise, checks: &[Check::OneOf(2, injected::ADVICE)] },
    // Makes the host process of a new guest thread.
    Rule { number: sysno::clone, checks: &[Check::OneOf(0, &[injected::FORK, injected::SHARE_MEMORY])] },
    // Lets go of the file that was last mapped.
    Rule { number: sysno::close, checks: &[Check::OneOf(0, &[FILE_FD])] },
];

/// What needs no approval from the loader page, which only a stub that has never run guest code has.
const LOADER_CALLS: &[Rule] = &[MAP, UNMAP];

/// How the host goes on with a timed wait after a stop or a freeze. It need not run: the stub waits again.
const RESUMED_WAIT: Rule = Rule { number: sysno::restart_syscall, checks: &[] };

/// Under ptrace the file to map arrives on a socket.
const RECEIVE_FILE: Rule = Rule { number: sysno::recvmsg, checks: &[Check::OneOf(0, &[CHANNEL_FD])] };

const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const INSTRUCTION_POINTER: u32 = 8;
const fn argument(index: u32) -> u32 {
    16 + 8 * index
}

#[derive(Default)]
struct Program(Vec<Instruction>);

impl Program {
    fn push(&mut self, code: u32, operand: u32, if_true: usize, if_false: usize) {
        let short = |distance| u8::try_from(distance).expect("rules are short");
        self.0.push(Instruction {
            code: code as u16,
            if_true: short(if_true),
            if_false: short(if_false),
            operand,
        });
    }

    fn load(&mut self, offset: u32) {
        self.push(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    }

    fn finish(&mut self, action: u32) {
        self.push(BPF_RET | BPF_K, action, 0, 0);
    }

    /// Finishes with `otherwise` unless the comparison comes out as `wanted`.
    fn require(&mut self, comparison: u32, operand: u32, wanted: bool, otherwise: u32) {
        self.push(BPF_JMP | comparison | BPF_K, operand, wanted.into(), (!wanted).into());
        self.finish(otherwise);
    }

    /// All of the stub's addresses have the same high half.
    fn require_within(&mut self, offset: u32, range: std::ops::Range<u64>, otherwise: u32) {
        self.load(offset + 4);
        self.require(BPF_JEQ, (range.start >> 32) as u32, true, otherwise);
        self.load(offset);
        self.require(BPF_JGE, range.start as u32, true, otherwise);
        self.require(BPF_JGE, range.end as u32, false, otherwise);
    }

    fn load_number(&mut self) {
        self.load(ARCHITECTURE);
        self.require(BPF_JEQ, abi::raw::ptrace::AUDIT_ARCH_X86_64, true, SECCOMP_RET_KILL_PROCESS);
        self.load(NUMBER);
    }

    fn rule(&mut self, rule: &Rule, action: u32) {
        let mut body = Self::default();
        for check in rule.checks {
            match *check {
                Check::OneOf(index, values) => {
                    body.load(argument(index));
                    for (position, value) in values.iter().enumerate() {
                        body.push(BPF_JMP | BPF_JEQ | BPF_K, *value as u32, values.len() - position, 0);
                    }
                    body.finish(SECCOMP_RET_KILL_PROCESS);
                }
                Check::OnlyBits(index, bits) => {
                    body.load(argument(index));
                    body.require(BPF_JSET, !bits as u32, false, SECCOMP_RET_KILL_PROCESS);
                }
                Check::Shared(index) => {
                    body.require_within(argument(index), BITMAPS..SLOTS_END, SECCOMP_RET_KILL_PROCESS)
                }
            }
        }
        body.finish(action);
        self.push(BPF_JMP | BPF_JEQ | BPF_K, rule.number, 0, body.0.len());
        self.0.append(&mut body.0);
    }
}

/// Whether the loader page may make this call.
pub fn is_loader_call(number: u32) -> bool {
    LOADER_CALLS.iter().any(|rule| rule.number == number)
}

/// Decides a call from the loader page, and lets any other go on to the next instruction.
fn loader_rules() -> Program {
    let mut body = Program::default();
    body.load(INSTRUCTION_POINTER + 4);
    body.require(BPF_JEQ, (LOADER_PAGE.end >> 32) as u32, true, SECCOMP_RET_TRAP);
    body.load_number();
    LOADER_CALLS.iter().for_each(|rule| body.rule(rule, SECCOMP_RET_ALLOW));
    body.finish(SECCOMP_RET_KILL_PROCESS);
    let mut program = Program::default();
    program.load(INSTRUCTION_POINTER);
    program.push(BPF_JMP | BPF_JEQ | BPF_K, LOADER_PAGE.end as u32, 0, body.0.len());
    program.0.append(&mut body.0);
    program
}

pub fn build(backend: Backend, has_loader_page: bool) -> Vec<Instruction> {
    let mut program = if has_loader_page { loader_rules() } else { Program::default() };
    program.require_within(INSTRUCTION_POINTER, address::privileged()..address::end(), SECCOMP_RET_TRAP);
    program.load_number();
    match backend {
        Backend::Seccomp => {
            HAND_OFF.iter().for_each(|rule| program.rule(rule, SECCOMP_RET_ALLOW));
            INJECTED_CALLS.iter().for_each(|rule| program.rule(rule, SECCOMP_RET_USER_NOTIF));
            program.rule(&RESUMED_WAIT, libc::SECCOMP_RET_ERRNO | libc::EINTR as u32);
        }
        // Guest code runs under SYSEMU, so only calls that the tracer sets up come this far.
        Backend::Ptrace => INJECTED_CALLS
            .iter()
            .chain([&RECEIVE_FILE])
            .for_each(|rule| program.rule(rule, SECCOMP_RET_ALLOW)),
    }
    program.finish(SECCOMP_RET_KILL_PROCESS);
    program.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_threat_model_has_the_exact_lists() {
        let page = include_str!("../../../docs/reference/threat-model.md");
        for (who, rules) in [
            ("Guest", HAND_OFF),
            ("Guest, as an injected call", INJECTED_CALLS),
            ("A stub that has not run guest code, from the loader page", LOADER_CALLS),
            ("Guest, also under ptrace", &[RECEIVE_FILE]),
        ] {
            let mut names: Vec<_> = rules.iter().map(|rule| sysno::name(rule.number).unwrap()).collect();
            names.sort_unstable();
            let row = format!("\n| {who} | {} | `{}` |\n", names.len(), names.join(" "));
            assert!(page.contains(&row), "docs/reference/threat-model.md lacks:{row}");
        }
    }
}
