//! The caller's resource limits. The guest inherits them, and cloison's own processes raise them, since they serve many
//! guests.

use crate::failure::{Failure, OWN_FAILURE};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sentry::config::LimitConfig;

const UNLIMITED: u64 = u64::MAX;
const STACK_SIZE: u64 = 2 << 20;

struct Kind {
    resource: Resource,
    /// The `ulimit` option that sets this limit, and that option's unit.
    option: (char, u64),
    /// cloison's own processes raise the limit to this, if they are allowed to.
    wanted_minimum: u64,
    /// If cloison fails under a lower limit than this, the error names the limit.
    likely_too_low: u64,
}

const KINDS: [Kind; 7] = [
    Kind {
        resource: Resource::Fsize,
        option: ('f', 1 << 10),
        wanted_minimum: UNLIMITED,
        likely_too_low: 4 << 20,
    },
    Kind {
        resource: Resource::As,
        option: ('v', 1 << 10),
        wanted_minimum: UNLIMITED,
        likely_too_low: 2 << 30,
    },
    Kind {
        resource: Resource::Data,
        option: ('d', 1 << 10),
        wanted_minimum: UNLIMITED,
        likely_too_low: 512 << 20,
    },
    Kind { resource: Resource::Stack, option: ('s', 1 << 10), wanted_minimum: STACK_SIZE, likely_too_low: 0 },
    Kind { resource: Resource::Cpu, option: ('t', 1), wanted_minimum: UNLIMITED, likely_too_low: UNLIMITED },
    Kind { resource: Resource::Nofile, option: ('n', 1), wanted_minimum: 256, likely_too_low: 256 },
    Kind { resource: Resource::Nproc, option: ('u', 1), wanted_minimum: 1 << 14, likely_too_low: 1024 },
];

/// The limits as the caller set them. Dropping it restores `RLIMIT_FSIZE`, so that the supervisor's own writes obey it.
pub struct CallerLimits([Rlimit; KINDS.len()]);

/// If `RLIMIT_STACK` is too small, runs `main` on a new stack and never returns; `main` must exit. A new thread would
/// not do, since the process must have only one when it forks.
pub fn switch_stack_if_small(main: extern "C" fn()) {
    if getrlimit(Resource::Stack).current.is_none_or(|limit| limit >= STACK_SIZE) {
        return;
    }
    let (size, read_write) = (STACK_SIZE as usize, libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the stack is a new mapping that is never freed, whose first page stays as a guard, and zeroes are a
    // valid context for `getcontext` to fill.
    unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK;
        let stack = libc::mmap(std::ptr::null_mut(), size, read_write, flags, -1, 0);
        let mut context: libc::ucontext_t = std::mem::zeroed();
        if stack != libc::MAP_FAILED
            && libc::mprotect(stack, 1, libc::PROT_NONE) == 0
            && libc::getcontext(&mut context) == 0
        {
            context.uc_stack = libc::stack_t { ss_sp: stack, ss_flags: 0, ss_size: size };
            libc::makecontext(&mut context, main, 0);
            libc::setcontext(&context);
        }
    }
}

/// Raises the limits as far as the host allows, so that the Sentry and the gofers inherit the higher ones.
pub fn raise() -> CallerLimits {
    CallerLimits(KINDS.map(|Kind { resource, wanted_minimum, .. }| {
        let given = getrlimit(resource);
        let raised = |limit: Option<u64>| limit.map(|limit| limit.max(wanted_minimum));
        let wanted = Rlimit { current: raised(given.current), maximum: raised(given.maximum) };
        if wanted != given && setrlimit(resource, wanted).is_err() {
            // A soft limit can always be raised to the hard one.
            let _ = setrlimit(resource, Rlimit { current: given.maximum, ..given });
        }
        given
    }))
}

impl CallerLimits {
    pub fn for_guests(&self) -> Vec<LimitConfig> {
        let config = |(kind, given): (&Kind, &Rlimit)| LimitConfig {
            resource: kind.resource as u32,
            soft: given.current.unwrap_or(UNLIMITED),
            hard: given.maximum.unwrap_or(UNLIMITED),
        };
        KINDS.iter().zip(&self.0).map(config).collect()
    }
}

impl Drop for CallerLimits {
    fn drop(&mut self) {
        for (kind, given) in KINDS.iter().zip(self.0).filter(|(kind, _)| kind.resource == Resource::Fsize) {
            // Lowering a limit cannot fail.
            let _ = setrlimit(kind.resource, given);
        }
    }
}

/// Adds to an error of cloison's own the low limits that may have caused it.
pub fn add_hint(error: anyhow::Error) -> anyhow::Error {
    let mut failure = Failure::from(error);
    let low =
        KINDS.iter().filter_map(|&Kind { resource, option: (letter, unit), likely_too_low, .. }| {
            // The supervisor has restored its soft `RLIMIT_FSIZE`, but the Sentry and the gofers ran under the hard
            // one.
            let Rlimit { current, maximum } = getrlimit(resource);
            let limit = if resource == Resource::Fsize { maximum } else { current }
                .filter(|limit| *limit < likely_too_low)?;
            Some(format!("ulimit -{letter} {}", limit / unit))
        });
    let low: Vec<_> = low.collect();
    // The host counts a guest's stack against `ulimit -d`, so the first exec can fail.
    let is_own = failure.status == OWN_FAILURE || failure.message.ends_with(&abi::errno::ENOMEM.to_string());
    if is_own && !low.is_empty() {
        failure.message += &format!("; cloison itself runs under {}, which may be too low", low.join(", "));
    }
    failure.into()
}
