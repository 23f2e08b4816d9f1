//! Compiling and installing an allow-list of host syscalls.
//!
//! seccompiler gives all listed calls one action and tests them in turn. We need calls that fail softly beside
//! calls that pass, and a tree, which the host installs in a third of the time.

use crate::failure::OWN_FAILURE;
use abi::errno::Errno;
use anyhow::{Context, Result};
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter,
};
use std::io::Write;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
/// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

#[derive(Clone, Copy)]
pub struct Rule {
    number: u32,
    /// The call is allowed only if all of these hold.
    checks: &'static [Check],
    action: u32,
    /// The action if a check fails.
    otherwise: u32,
}

impl Rule {
    /// Makes the call fail with `error`, and not kill the process, if a check does not hold.
    pub const fn or_fail(self, error: Errno) -> Self {
        Self { otherwise: fail(self.number, error).action, ..self }
    }

    #[cfg(test)]
    pub fn reaches_host(&self) -> Option<&'static str> {
        (self.action == libc::SECCOMP_RET_ALLOW).then(|| abi::sysno::name(self.number).unwrap())
    }
}

/// The low 32 bits of an argument, under a mask, are one of some values.
#[derive(Clone, Copy)]
pub struct Check {
    pub argument: u32,
    pub mask: u32,
    pub values: &'static [u32],
}

pub const fn allow(number: u32) -> Rule {
    allow_if(number, &[])
}

pub const fn allow_if(number: u32, checks: &'static [Check]) -> Rule {
    Rule { number, checks, action: libc::SECCOMP_RET_ALLOW, otherwise: libc::SECCOMP_RET_TRAP }
}

/// A call that fails with `error` and never reaches the host. It is for calls that a library tries and can do without.
pub const fn fail(number: u32, error: Errno) -> Rule {
    Rule { action: libc::SECCOMP_RET_ERRNO | error.raw() as u32, ..allow(number) }
}

pub const fn one_of(argument: u32, values: &'static [u32]) -> Check {
    Check { argument, mask: u32::MAX, values }
}

pub const fn none_of_bits(argument: u32, bits: u32) -> Check {
    Check { argument, mask: bits, values: &[0] }
}

fn statement(code: u32, k: u32) -> sock_filter {
    jump(code, k, 0, 0)
}

fn jump(code: u32, k: u32, if_true: u8, if_false: u8) -> sock_filter {
    sock_filter { code: code as u16, jt: if_true, jf: if_false, k }
}

fn load(offset: u32) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset)
}

fn refuse() -> sock_filter {
    statement(BPF_RET, libc::SECCOMP_RET_TRAP)
}

/// Code that expects the call's number in the accumulator. `rules` are sorted.
fn search(rules: &[Rule]) -> Vec<sock_filter> {
    if rules.len() > 4 {
        let (low, high) = rules.split_at(rules.len() / 2);
        let low = search(low);
        let choice =
            [jump(BPF_JMP | BPF_JGE, high[0].number, 0, 1), statement(BPF_JMP | BPF_JA, low.len() as u32)];
        return [&choice[..], &low, &search(high)].concat();
    }
    let mut code = Vec::new();
    for rule in rules {
        let mut body = Vec::new();
        for check in rule.checks {
            body.extend([load(ARGUMENTS + 8 * check.argument), statement(BPF_ALU | BPF_AND, check.mask)]);
            let distances = (1..=check.values.len() as u8).rev();
            body.extend(
                check
                    .values
                    .iter()
                    .zip(distances)
                    .map(|(value, past)| jump(BPF_JMP | BPF_JEQ, *value, past, 0)),
            );
            body.push(statement(BPF_RET, rule.otherwise));
        }
        body.push(statement(BPF_RET, rule.action));
        code.push(jump(BPF_JMP | BPF_JEQ, rule.number, 0, body.len().try_into().expect("a rule is short")));
        code.extend(body);
    }
    code.push(refuse());
    code
}

extern "C" fn report_refusal(_signal: i32, info: *mut libc::siginfo_t, _context: *mut libc::c_void) {
    // SAFETY: the host passes a valid `siginfo_t`, and that of SIGSYS has the call's number at this offset.
    let number = unsafe { info.cast::<u32>().add(6).read() };
    let mut line = std::io::Cursor::new([0; 128]);
    let name = abi::sysno::name(number).unwrap_or("?");
    let _ = writeln!(line, "cloison: the jail refused the host syscall {name} ({number})");
    let _ = rustix::io::write(rustix::stdio::stderr(), &line.get_ref()[..line.position() as usize]);
    super::process::exit(OWN_FAILURE)
}

/// Installs the filter. Any call that is not listed then ends the process, with a message that names it. A call may
/// have only one rule.
pub fn install_filter(lists: &[&[Rule]]) -> Result<()> {
    let mut rules = lists.concat();
    rules.sort_by_key(|rule| rule.number);
    debug_assert!(rules.windows(2).all(|pair| pair[0].number != pair[1].number));
    let mut code =
        vec![load(ARCHITECTURE), jump(BPF_JMP | BPF_JEQ, AUDIT_ARCH_X86_64, 1, 0), refuse(), load(NUMBER)];
    code.extend(search(&rules));
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_mut_ptr() };
    // SAFETY: the handler is async-signal-safe and never returns; `program` points to `len` instructions.
    let failed = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = report_refusal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        let (operation, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
        libc::sigaction(libc::SIGSYS, &action, std::ptr::null_mut()) != 0
            || libc::syscall(libc::SYS_seccomp, operation, flags, &raw const program) != 0
    };
    if failed {
        Err(std::io::Error::last_os_error()).context("cannot install a seccomp filter")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::jail::allowed::SENTRY_WITH_PTRACE;
    use std::os::unix::process::CommandExt;
    use std::process::{Command, Output};

    /// Makes one call under the Sentry's widest filter, in a new process that then exits with the error number.
    fn call_as_sentry(number: i64, arguments: [usize; 3]) -> Output {
        let attempt = move || {
            rustix::thread::set_no_new_privs(true)?;
            super::install_filter(SENTRY_WITH_PTRACE).map_err(std::io::Error::other)?;
            // SAFETY: each test passes arguments that are valid for its call.
            let result = unsafe { libc::syscall(number, arguments[0], arguments[1], arguments[2]) };
            let error = std::io::Error::last_os_error().raw_os_error().filter(|_| result < 0);
            crate::jail::process::exit(error.unwrap_or(0) as u8)
        };
        // SAFETY: the closure takes no lock but malloc's, which fork leaves usable, and it never returns.
        unsafe { Command::new("/bin/false").pre_exec(attempt).output() }.unwrap()
    }

    #[test]
    fn the_sentry_is_ended_by_a_call_outside_its_list() {
        let path = c"/bin/true".as_ptr() as usize;
        for (name, number, arguments) in [
            ("open", libc::SYS_open, [path, 0, 0]),
            ("execve", libc::SYS_execve, [path, 0, 0]),
            ("socket", libc::SYS_socket, [libc::AF_UNIX as usize, libc::SOCK_STREAM as usize, 0]),
            ("unshare", libc::SYS_unshare, [libc::CLONE_NEWUSER as usize, 0, 0]),
            ("clone", libc::SYS_clone, [libc::SIGCHLD as usize, 0, 0]),
            ("ioctl", libc::SYS_ioctl, [0, libc::FIOCLEX as usize, 0]),
        ] {
            let output = call_as_sentry(number, arguments);
            assert_eq!(output.status.code(), Some(125), "{name}");
            let expected = format!("cloison: the jail refused the host syscall {name} ({number})\n");
            assert_eq!(String::from_utf8_lossy(&output.stderr), expected);
        }
    }

    #[test]
    fn advice_that_a_newer_c_library_tries_fails() {
        const INSTALL_GUARD: usize = 102;
        assert_eq!(
            call_as_sentry(libc::SYS_madvise, [0, 0, INSTALL_GUARD]).status.code(),
            Some(libc::EINVAL)
        );
    }

    #[test]
    fn openat_fails_and_a_listed_call_passes() {
        let output = call_as_sentry(libc::SYS_openat, [libc::AT_FDCWD as usize, c"/".as_ptr() as usize, 0]);
        assert_eq!(output.status.code(), Some(libc::EACCES));
        assert_eq!(call_as_sentry(libc::SYS_write, [1, c"ok".as_ptr() as usize, 2]).stdout, b"ok");
    }
}
