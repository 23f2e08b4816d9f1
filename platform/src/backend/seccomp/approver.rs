//! The approver thread. It lets a stub's host call run only if it equals the next injected call, register for register.

use super::inherited_fds::{self, InheritedFds};
use crate::backend::Stubs;
use crate::backend::process::{HostProcess, Stub};
use crate::host::notify::{Listener, Notification};
use crate::host::process;
use crate::injected::InjectedCall;
use crate::layout::FILE_FD;
use abi::errno::*;
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

/// Each stop or freeze restarts a call, even an approved one, so the same may come again. A repeated clone may be
/// another process: `RLIMIT_NPROC` bounds those.
const MAX_REPEATS: u32 = 64;

/// What one stub may do next.
#[derive(Default)]
pub struct ExpectedCalls {
    calls: SmallVec<[InjectedCall; 2]>,
    approved: usize,
    repeats: u32,
    /// What is on the stub's `FILE_FD`.
    pub held_file: Weak<OwnedFd>,
    pub inherited_fds: Arc<InheritedFds>,
}

impl ExpectedCalls {
    /// Returns how many of the previously expected calls the stub never made.
    pub fn replace(&mut self, calls: &[InjectedCall]) -> usize {
        let skipped = self.calls.len() - self.approved;
        (self.calls, self.approved, self.repeats) = (calls.into(), 0, 0);
        self.calls.iter_mut().for_each(|injected| self.inherited_fds.apply_to(injected));
        skipped
    }

    pub fn calls(&self) -> &[InjectedCall] {
        &self.calls
    }

    fn admit(&mut self, stubs: &Stubs, call: &Notification) -> Option<&InjectedCall> {
        let matches = |index| {
            self.calls.get(index).is_some_and(|injected: &InjectedCall| {
                injected.number == call.number && injected.arguments == call.arguments
            })
        };
        // From anywhere else, a child would not start by showing its cookie.
        let is_clone = call.number == abi::sysno::clone;
        if is_clone && call.address != crate::stub::address::cloned() {
            return None;
        }
        if matches(self.approved) {
            (self.approved, self.repeats) = (self.approved + 1, 0);
        } else if self.repeats < MAX_REPEATS && matches(self.approved.checked_sub(1)?) {
            self.repeats += 1;
            if is_clone {
                stubs.slots.note_untracked_process();
            }
        } else {
            return None;
        }
        self.calls.get(self.approved - 1)
    }
}

/// Children that have yet to show their cookies, each with the id that its parent claims it has.
pub type PendingClones = Mutex<BTreeMap<u32, (Weak<HostProcess>, i32)>>;

/// A one-time secret by which a new process identifies itself.
pub struct Cookie(u32, &'static PendingClones);

impl Cookie {
    pub fn new(stubs: &'static Stubs) -> SysResult<Self> {
        loop {
            let mut bytes = [0; 4];
            rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
            let value = u32::from_ne_bytes(bytes);
            if let std::collections::btree_map::Entry::Vacant(entry) =
                stubs.pending_clones.lock().entry(value)
            {
                entry.insert((Weak::new(), 0));
                return Ok(Self(value, &stubs.pending_clones));
            }
        }
    }

    /// Puts the cookie in the upper half of a descriptor argument, which the host ignores.
    pub fn hidden_in(&self, fd: i32) -> u64 {
        u64::from(self.0) << 32 | fd as u64
    }

    pub fn assign(&self, child: &Arc<HostProcess>, claimed_pid: i32) {
        self.1.lock().entry(self.0).and_modify(|entry| *entry = (Arc::downgrade(child), claimed_pid));
    }
}

impl Drop for Cookie {
    fn drop(&mut self) {
        self.1.lock().remove(&self.0);
    }
}

/// A process died before it showed a cookie.
pub fn child_died_early(stubs: &Stubs, pid: i32) {
    let children: Vec<_> = stubs
        .pending_clones
        .lock()
        .values()
        .filter(|entry| entry.1 == pid)
        .map(|entry| entry.0.clone())
        .collect();
    children.iter().filter_map(Weak::upgrade).for_each(|child| child.kill());
}

fn caller(stubs: &Stubs, call: &Notification) -> Option<Arc<HostProcess>> {
    stubs.find(call.pid).or_else(|| {
        let child = std::mem::take(stubs.pending_clones.lock().get_mut(&((call.arguments[4] >> 32) as u32))?)
            .0
            .upgrade()?;
        (child.pid() == 0 && child.identify(call.pid)).then_some(child)
    })
}

/// The approver's thread. The host runs it on the caller's core, so an approval wakes no other.
pub fn serve(stubs: &Stubs, listener: &Listener) -> ! {
    process::prefer_low_latency();
    loop {
        let Ok(call) = listener.receive() else {
            if listener.has_no_filter_users() {
                std::thread::park();
            }
            continue;
        };
        let caller = caller(stubs, &call);
        match caller.as_deref().and_then(|caller| prepare(listener, &call, caller)) {
            Some(verdict) if caller.as_deref().is_some_and(is_elsewhere) => {
                listener.answer_on_callers_core(&call, verdict)
            }
            Some(verdict) => listener.answer(&call, verdict),
            None => {
                if caller.is_some() {
                    let name = abi::sysno::name(call.number).unwrap_or("call");
                    crate::backend::process::log_kill(format_args!(
                        "it tried a host {name} that was not injected"
                    ));
                }
                process::kill(call.pid, libc::SIGKILL);
            }
        }
    }
}

fn is_elsewhere(caller: &HostProcess) -> bool {
    let Stub::Seccomp(stub) = &caller.stub else { return false };
    usize::from(stub.slot().cpu.load(std::sync::atomic::Ordering::Relaxed)) != crate::runtime::current_cpu()
}

/// `None` if the Sentry did not inject the call.
fn prepare(listener: &Listener, call: &Notification, caller: &HostProcess) -> Option<SysResult<()>> {
    let Stub::Seccomp(stub) = &caller.stub else { return None };
    let mut expected = stub.expected.lock();
    let InjectedCall { file, may_keep_file, .. } = expected.admit(caller.stubs, call)?.clone();
    let descriptor = call.arguments[4] as i32;
    if let Some(file) = file.as_ref().filter(|_| descriptor != FILE_FD) {
        drop(expected);
        return Some(listener.give_file(call, file.as_fd(), descriptor));
    }
    if call.number == abi::sysno::close {
        expected.held_file = Weak::new();
    }
    let Some(file) = file.filter(|file| Arc::as_ptr(file) != expected.held_file.as_ptr()) else {
        return Some(Ok(()));
    };
    expected.held_file = Weak::new();
    drop(expected);
    if may_keep_file {
        inherited_fds::note_given(&caller.stubs.popularity, &file);
    }
    Some(
        listener
            .give_file(call, file.as_fd(), FILE_FD)
            .map(|()| stub.expected.lock().held_file = Arc::downgrade(&file)),
    )
}
