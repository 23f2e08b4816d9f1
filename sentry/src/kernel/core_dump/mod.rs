//! Core dumps. The thread that crashed writes one once the other threads of its process have stopped, and they wait
//! until it has.
//!
//! It is written as the guest itself, through the VFS, so it can go only where the guest could write.

mod image;
mod notes;

use crate::kernel::prelude::*;
use abi::memory::PAGE_SIZE;
use abi::process::WaitStatus;
use abi::resource::Resource;
use abi::signal::{SigInfo, Signal, SignalSet};
use std::sync::atomic::Ordering::Relaxed;

/// `kernel.core_pattern`
pub const FILE_NAME: &str = "core";

bitflags::bitflags! {
    /// /proc/PID/coredump_filter: the kinds of memory that a dump holds.
    #[derive(Clone, Copy)]
    pub struct DumpFilter: u32 {
        const ANON_PRIVATE = 1;
        const ANON_SHARED = 1 << 1;
        const MAPPED_PRIVATE = 1 << 2;
        const MAPPED_SHARED = 1 << 3;
        const ELF_HEADERS = 1 << 4;
        /// Private and shared huge pages, and the same of DAX. A guest has none of those.
        const _ = 0xf << 5;
    }
}

impl DumpFilter {
    pub const DEFAULT: u32 = 0x33;
}

/// A dump that is under way.
pub struct Crash {
    info: SigInfo,
    thread: Pid,
    /// The notes of each other thread that has stopped.
    other_threads: Vec<Vec<u8>>,
}

/// Whether the default action of a signal includes a dump, under this `RLIMIT_CORE`.
pub fn is_wanted(signal: Signal, limit: u64) -> bool {
    const OTHERS: SignalSet = SignalSet::of(&[Signal::QUIT, Signal::ABRT, Signal::XCPU, Signal::XFSZ]);
    limit >= PAGE_SIZE && (SignalSet::SYNCHRONOUS | OTHERS).contains(signal)
}

impl Task {
    /// Ends the process, as the default action of a signal.
    pub fn die_by(&self, info: SigInfo) {
        let dumps = is_wanted(info.signal(), self.limit(Resource::Core).soft)
            && self.memory().is_ok_and(|memory| memory.dumpable.load(Relaxed));
        let crash = dumps.then(|| Box::new(Crash { info, thread: self.tid(), other_threads: Vec::new() }));
        self.exit_process_with(WaitStatus::Killed(info.signal()), crash);
    }

    /// What each thread does first as it exits, if the process has a `Crash`.
    pub async fn take_part_in_dump(&self) {
        let state = || self.process.state.lock();
        let Some((info, crashed)) = state().crash.as_ref().map(|crash| (crash.info, crash.thread)) else {
            return;
        };
        let mut notes = notes::of_thread(self, &info).await;
        if crashed != self.tid() {
            state().crash.iter_mut().for_each(|crash| crash.other_threads.push(std::mem::take(&mut notes)));
            state().threads.get(&crashed).inspect(|thread| thread.notify.wake());
            while state().crash.is_some() {
                self.notify.notified().await;
            }
            return;
        }
        let other_threads = loop {
            {
                let state = &mut *state();
                let others = state.threads.len() - 1;
                if let Some(crash) = state.crash.as_mut().filter(|crash| crash.other_threads.len() >= others)
                {
                    break std::mem::take(&mut crash.other_threads);
                }
            }
            self.notify.notified().await;
        };
        notes.extend(other_threads.concat());
        let is_dumped = image::write(self, &info, notes).await.is_ok();
        let mut state = state();
        state.crash = None;
        if is_dumped {
            state.exit = Some(WaitStatus::Dumped(info.signal()));
        }
        state.threads.values().for_each(|thread| thread.notify.wake());
    }
}
