//! Per-core state: a request bitmap, a run queue, and the worker that owns the core.

use crate::layout::{Globals, MAX_CPUS, RequestBitmap, WORDS_PER_SUMMARY_BIT, set_bits};
use abi::errno::*;
use async_task::Runnable;
use parking_lot::Mutex;
use rustix::thread::futex;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

pub struct Cores {
    cores: Vec<Core>,
    /// For each host CPU, the core that should serve it.
    homes: Vec<u8>,
    cpu_count: usize,
    globals: &'static Globals,
}

#[repr(align(128))]
pub struct Core {
    pub index: usize,
    pub cpu: usize,
    bitmap: &'static RequestBitmap,
    on_request: &'static (dyn Fn(usize) + Sync),
    queue: Mutex<VecDeque<Runnable>>,
    queued: AtomicUsize,
    /// Which worker owns the core. It is 0 until there is one.
    pub owner: AtomicU64,
    /// Counts the starts and ends of tasks, so it is odd while one runs.
    pub progress: AtomicU64,
    pub spinner: super::spin::Spinner,
    /// Like the request bitmap's `asleep`, but out of guests' reach.
    sleeping: AtomicBool,
}

impl Cores {
    pub fn new(
        globals: &'static Globals,
        bitmaps: impl Iterator<Item = &'static RequestBitmap>,
        on_request: &'static (dyn Fn(usize) + Sync),
    ) -> SysResult<Self> {
        let allowed = rustix::thread::sched_getaffinity(None)?;
        let mut cpus: Vec<_> = (0..MAX_CPUS).filter(|cpu| allowed.is_set(*cpu)).collect();
        for (number, cpu) in cpus.iter().enumerate() {
            globals.cpu_numbers[*cpu].store(number as u16, Relaxed);
        }
        // Every CPU is routed to core 0 at first, so let that be the one that we are on.
        let here = cpus.iter().position(|cpu| *cpu == super::current_cpu()).unwrap_or(0);
        cpus.rotate_left(here);
        let cores: Vec<_> = (cpus.iter().zip(bitmaps).enumerate())
            .map(|(index, (&cpu, bitmap))| Core {
                index,
                cpu,
                bitmap,
                on_request,
                queue: Mutex::default(),
                queued: AtomicUsize::new(0),
                owner: AtomicU64::new(0),
                progress: AtomicU64::new(0),
                spinner: Default::default(),
                sleeping: AtomicBool::new(false),
            })
            .collect();
        let mut homes = vec![0; MAX_CPUS];
        for (position, cpu) in cpus.iter().enumerate() {
            homes[*cpu] = (position % cores.len()) as u8;
        }
        Ok(Self { cores, homes, cpu_count: cpus.len(), globals })
    }

    pub fn all(&self) -> &[Core] {
        &self.cores
    }

    pub fn cpu_count(&self) -> usize {
        self.cpu_count
    }

    /// The core that serves a host CPU. Its worker is started if need be.
    pub fn serving(&'static self, cpu: usize) -> &'static Core {
        let core = &self.cores[usize::from(self.homes[cpu % MAX_CPUS])];
        if self.ensure_worker(core) { core } else { &self.cores[0] }
    }

    /// False if the host allows no more threads.
    pub fn ensure_worker(&self, core: &'static Core) -> bool {
        if core.owner.load(Relaxed) != 0 {
            return true;
        }
        let started = super::worker::replace(core);
        for (route, home) in self.globals.routes.iter().zip(&self.homes) {
            if started && usize::from(*home) == core.index {
                route.store(*home, Relaxed);
            }
        }
        started
    }
}

impl Core {
    pub fn push(&self, runnable: Runnable) {
        let mut queue = self.queue.lock();
        queue.push_back(runnable);
        self.queued.store(queue.len(), Relaxed);
    }

    pub fn pop(&self) -> Option<Runnable> {
        if self.queued.load(Relaxed) == 0 {
            return None;
        }
        let mut queue = self.queue.lock();
        let runnable = queue.pop_front();
        self.queued.store(queue.len(), Relaxed);
        runnable
    }

    pub fn has_work(&self) -> bool {
        self.bitmap.summary.load(SeqCst) != 0 || self.queued.load(SeqCst) != 0
    }

    /// Wakes the task of each slot whose bit is set in the request bitmap.
    pub fn drain_bitmap(&self) {
        let take =
            |word: &AtomicU64| set_bits(if word.load(Relaxed) == 0 { 0 } else { word.swap(0, SeqCst) });
        for group in take(&self.bitmap.summary) {
            let words = self.bitmap.words.iter().enumerate().skip(group * WORDS_PER_SUMMARY_BIT);
            for (index, word) in words.take(WORDS_PER_SUMMARY_BIT) {
                take(word).for_each(|bit| (self.on_request)(index * 64 + bit));
            }
        }
    }

    /// For the owner: sleeps until there may be something to do.
    pub fn sleep(&self) {
        self.sleeping.store(true, Relaxed);
        self.bitmap.asleep.store(1, SeqCst);
        if !self.has_work() && !self.spinner.is_asked.load(SeqCst) {
            let _ = futex::wait(&self.bitmap.asleep, futex::Flags::empty(), 1, None);
        }
        self.bitmap.asleep.store(0, Relaxed);
        self.sleeping.store(false, Relaxed);
    }

    pub fn wake(&self) {
        std::sync::atomic::fence(SeqCst);
        if self.sleeping.load(SeqCst) {
            self.force_wake();
        }
    }

    /// Wakes the worker even if its `asleep` and `sleeping` flags are clear, since they may have been overwritten.
    pub fn force_wake(&self) {
        self.bitmap.asleep.store(0, SeqCst);
        // All waiters, since a guest can wait here too.
        let _ = futex::wake(&self.bitmap.asleep, futex::Flags::empty(), i32::MAX as u32);
    }
}
