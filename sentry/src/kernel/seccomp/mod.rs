//! The seccomp filters that guests put on themselves. They have nothing to do with the host's.
//!
//! A task's mode changes with the task set locked, so that no new thread misses a filter. Its own lock is a leaf.

mod checkpoint;
mod notify;
mod program;

pub use checkpoint::{ModeRecord, NotificationRecord};
pub use notify::{Answer, Listener, ListenerFile, Notification};
pub use program::{Instruction, MAX_INSTRUCTIONS, Program};

use crate::base::Charge;
use crate::kernel::prelude::*;
use crate::kernel::task::WorkFlags;
use abi::process::WaitStatus;
use abi::raw::ptrace::*;
use abi::signal::{SigInfo, Signal};
use abi::sysno;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The limit on the instructions of all a task's filters. As in Linux, each filter counts four extra.
const MAX_TOTAL_INSTRUCTIONS: usize = 32_768;
const MAX_ERRNO: u32 = 4095;
/// `SYS_SECCOMP`
const SIGNAL_CODE: i32 = 1;

#[derive(Clone, Default)]
pub enum Mode {
    #[default]
    Off,
    Strict,
    Filtered(Arc<Filter>),
}

pub struct Filter {
    pub program: Program,
    pub is_logged: bool,
    listener: Option<Arc<Listener>>,
    earlier: Option<Arc<Filter>>,
    /// A bit for each syscall that this filter and the earlier ones have been found to allow whatever its arguments.
    always_allowed: [AtomicU64; sysno::LIMIT.div_ceil(64)],
    _charge: Charge,
}

/// How a filter is to be added.
#[derive(Default)]
pub struct Attachment {
    pub is_logged: bool,
    pub to_all_threads: bool,
    pub listener: Option<Arc<Listener>>,
}

impl Drop for Filter {
    /// Iterative, because a guest can stack filters deeply enough to overflow the stack.
    fn drop(&mut self) {
        self.listener.iter().for_each(|listener| listener.orphan());
        let mut next = self.earlier.take();
        while let Some(mut filter) = next.and_then(Arc::into_inner) {
            next = filter.earlier.take();
        }
    }
}

impl Mode {
    /// As prctl(2) and /proc give it.
    pub fn number(&self) -> u32 {
        match self {
            Self::Off => SECCOMP_MODE_DISABLED,
            Self::Strict => SECCOMP_MODE_STRICT,
            Self::Filtered(_) => SECCOMP_MODE_FILTER,
        }
    }

    /// The newest first.
    pub fn filters(&self) -> impl Iterator<Item = &Arc<Filter>> {
        let newest = if let Self::Filtered(filter) = self { Some(filter) } else { None };
        std::iter::successors(newest, |filter| filter.earlier.as_ref())
    }

    fn listeners(&self) -> impl Iterator<Item = &Arc<Listener>> {
        self.filters().filter_map(|filter| filter.listener.as_ref())
    }

    /// Whether `other` has all of its filters.
    fn leads_to(&self, other: &Self) -> bool {
        match self {
            Self::Off => true,
            Self::Strict => false,
            Self::Filtered(newest) => other.filters().any(|filter| Arc::ptr_eq(filter, newest)),
        }
    }
}

/// The filters' decision on a syscall.
pub enum Verdict {
    Allow,
    /// The syscall is not made, and this value is left in `rax`.
    Skip(u64),
    /// The tracer is to decide, and is given this.
    Trace(u32),
    /// A listener is to decide, and has been told.
    Notify(Notification),
}

impl Task {
    pub fn seccomp_mode(&self) -> Mode {
        self.info.lock().seccomp.clone()
    }

    pub fn set_seccomp_mode(&self, mode: Mode) {
        self.set_work_flags(WorkFlags::FILTERED, !matches!(mode, Mode::Off));
        let _old = std::mem::replace(&mut self.info.lock().seccomp, mode);
    }

    /// A listener hangs up when its last task exits, and not when that is reaped.
    pub(super) fn leave_listeners(&self) {
        if self.work_flags().contains(WorkFlags::FILTERED) && self.seccomp_mode().listeners().next().is_some()
        {
            self.set_seccomp_mode(Mode::Off);
        }
    }

    pub fn enter_strict_mode(&self) -> SysResult<()> {
        let _task_set = self.kernel.tasks.lock();
        if let Mode::Filtered(_) = self.seccomp_mode() {
            return err(EINVAL);
        }
        self.set_seccomp_mode(Mode::Strict);
        Ok(())
    }

    /// The caller has checked the task's right to it. If a thread cannot take the filter, none does, and
    /// that one is returned.
    pub fn add_filter(&self, program: Program, how: Attachment) -> SysResult<Option<Pid>> {
        let charge =
            self.kernel.budget.charge((size_of::<Filter>() + program.size()) as u64).or_errno(ENOMEM)?;
        let _task_set = self.kernel.tasks.lock();
        let old = self.seccomp_mode();
        if program.length() + old.filters().map(|it| it.program.length() + 4).sum::<usize>()
            > MAX_TOTAL_INSTRUCTIONS
        {
            return err(ENOMEM);
        }
        if how.listener.is_some() && old.listeners().any(|listener| listener.is_open()) {
            return err(EBUSY);
        }
        let threads = if how.to_all_threads { self.process.threads() } else { Vec::new() };
        if let Some(rival) = threads.iter().find(|thread| !thread.seccomp_mode().leads_to(&old)) {
            return Ok(Some(rival.tid()));
        }
        let earlier = old.filters().next().cloned();
        let Attachment { is_logged, listener, .. } = how;
        let new = Mode::Filtered(Arc::new(Filter {
            program,
            is_logged,
            listener,
            earlier,
            always_allowed: Default::default(),
            _charge: charge,
        }));
        for thread in threads {
            if self.credentials().no_new_privileges {
                thread.forbid_new_privileges();
            }
            thread.set_seccomp_mode(new.clone());
        }
        self.set_seccomp_mode(new);
        Ok(None)
    }

    /// Judges the syscall with this number whose arguments are in the registers, and sends what signals are due.
    pub fn filter_syscall(&self, number: u64) -> Verdict {
        let (mode, context) = (self.seccomp_mode(), *self.context.lock());
        if let Mode::Strict = mode {
            let is_allowed =
                matches!(number as u32, sysno::read | sysno::write | sysno::exit | sysno::rt_sigreturn);
            return if is_allowed { Verdict::Allow } else { self.end_thread_by(Signal::KILL, number) };
        }
        let known =
            mode.filters().next().and_then(|newest| newest.always_allowed.get(number as u32 as usize / 64));
        let (bit, mut is_particular) = (1 << (number % 64), false);
        if known.is_some_and(|bits| bits.load(Relaxed) & bit != 0) {
            return Verdict::Allow;
        }
        let call = u64::from(number as u32) | u64::from(crate::arch::AUDIT_ARCH) << 32;
        let [a, b, c, d, e, f] = context.syscall_arguments();
        let described = [call, context.instruction_pointer(), a, b, c, d, e, f];
        let input = zerocopy::transmute!(described);
        let results = mode.filters().map(|filter| (filter.program.run(&input, &mut is_particular), filter));
        let gravest = results.min_by_key(|(result, _)| (result & SECCOMP_RET_ACTION_FULL) as i32);
        let Some((result, filter)) = gravest else { return Verdict::Allow };
        let (action, data) = (result & SECCOMP_RET_ACTION_FULL, result & SECCOMP_RET_DATA);
        if action == SECCOMP_RET_LOG || filter.is_logged && action != SECCOMP_RET_ALLOW {
            log::debug!("the seccomp filter of thread {} gives {result:#x} for syscall {number}", self.tid());
        }
        if action == SECCOMP_RET_ALLOW && !is_particular {
            known.inspect(|bits| _ = bits.fetch_or(bit, Relaxed));
        }
        match action {
            SECCOMP_RET_ALLOW | SECCOMP_RET_LOG => Verdict::Allow,
            SECCOMP_RET_ERRNO => Verdict::Skip(u64::from(data.min(MAX_ERRNO)).wrapping_neg()),
            SECCOMP_RET_TRACE => Verdict::Trace(data),
            SECCOMP_RET_USER_NOTIF => Notification::send(self, filter, described)
                .map_or(Verdict::Skip(ENOSYS.to_register()), Verdict::Notify),
            SECCOMP_RET_TRAP => {
                let info = SigInfo::new(Signal::SYS, SIGNAL_CODE, &[context.instruction_pointer(), call]);
                self.force_signal(SigInfo { errno: data as i32, ..info });
                Verdict::Skip(number)
            }
            SECCOMP_RET_KILL_THREAD => self.end_thread_by(Signal::SYS, number),
            _ => {
                self.die_by(SigInfo::new(Signal::SYS, SIGNAL_CODE, &[context.instruction_pointer(), call]));
                Verdict::Skip(number)
            }
        }
    }

    fn end_thread_by(&self, signal: Signal, number: u64) -> Verdict {
        if self.process.state.lock().threads.len() == 1 {
            self.die_by(SigInfo::kernel(signal));
        } else {
            self.exit_thread(WaitStatus::Killed(signal));
        }
        Verdict::Skip(number)
    }
}
