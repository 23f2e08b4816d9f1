//! Works on several layers side by side.

use anyhow::{Context, Result};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const THREADS: usize = 4;

/// Returns the first failure, after which `cancel` must end what the other threads wait for. `work` is given a test of whether
/// there has been one, so that it can give up.
pub fn for_each<T: Sync>(
    items: &[T],
    cancel: impl Fn() + Sync,
    work: impl Fn(&T, &dyn Fn() -> bool) -> Result<()> + Sync,
) -> Result<()> {
    let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
    let has_failed = || failure.get().is_some();
    let fail = |error| failure.set(error).map(|()| cancel());
    let serve = || {
        while let Some(item) = items.get(next.fetch_add(1, Relaxed)).filter(|_| !has_failed()) {
            let _ = work(item, &has_failed).map_err(fail);
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..THREADS.min(items.len()) {
            let thread = std::thread::Builder::new().spawn_scoped(scope, serve);
            let _ = thread.context("cannot start a thread").map_err(fail);
        }
        serve();
    });
    failure.into_inner().map_or(Ok(()), Err)
}
