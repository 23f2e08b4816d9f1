//! Deferred injected calls: a stub makes them on its way back to the guest, which saves a round trip.
//!
//! The change is recorded at once. Only a thread that is alone in its address space can do this, so nobody
//! sees the record before it is true; and in the rare case that the host refuses, the record is undone.

use super::{MappedFile, MemoryManager, Vma};
use crate::mm::MmCaller;
use crate::prelude::*;
use crate::vfs::{Extent, File};
use platform::InjectedCall;
use std::any::Any;
use std::ops::Range;

pub struct Undo {
    range: Range<u64>,
    vmas: Vec<(Range<u64>, FormerVma)>,
    old_break: Option<u64>,
}

/// The record outlives the call, so it must not keep a file open, and with it a lock, a lease or a mount.
struct FormerVma {
    without_file: Vma,
    file: Option<FormerFile>,
}

struct FormerFile {
    file: Weak<File>,
    shift: u64,
    guard: Option<Weak<dyn Any + Send + Sync>>,
    extent: Option<Arc<Extent>>,
}

impl FormerVma {
    fn new(vma: &Vma) -> Self {
        let file = vma.file.as_ref().map(|MappedFile { file, shift, guard, extent }| FormerFile {
            file: Arc::downgrade(file),
            shift: *shift,
            guard: guard.as_ref().map(Arc::downgrade),
            extent: extent.clone(),
        });
        Self { without_file: Vma { file: None, part: vma.part.clone(), ..*vma }, file }
    }

    /// `None` if it was the last of its file. A failed munmap(2) leaves another part of the file mapped, and a failed
    /// mmap(2) may remove what was there in Linux too.
    fn restore(self) -> Option<Vma> {
        let Some(FormerFile { file, shift, guard, extent }) = self.file else {
            return Some(self.without_file);
        };
        let file = MappedFile {
            file: file.upgrade()?,
            shift,
            guard: guard.as_ref().and_then(Weak::upgrade),
            extent,
        };
        Some(Vma { file: Some(file), ..self.without_file })
    }
}

impl MemoryManager {
    /// Injects a syscall's last host calls, which are about to be recorded as a change to `range`. For brk(2),
    /// `old_break` is what it returns if they fail.
    pub(super) async fn inject_on_resume(
        &self,
        task: &dyn MmCaller,
        calls: &[InjectedCall],
        range: Range<u64>,
        old_break: Option<u64>,
    ) -> SysResult<()> {
        let thread = task.thread()?;
        // Unmapping these has effects that other processes can see, so it cannot be deferred.
        let is_shared = |vma: &Vma| {
            vma.is_shared() || vma.file.as_ref().is_some_and(|mapped| mapped.file.flags().writable())
        };
        let vmas: Option<Vec<_>> = {
            let map = &self.state.read().map;
            let record = |(part, vma)| (!is_shared(vma)).then(|| (part, FormerVma::new(vma)));
            map.within(range.clone()).map(record).collect()
        };
        let Some(vmas) = vmas.filter(|_| task.platform().has_fast_paths() && thread.defer(calls)) else {
            return thread.execute(calls).await;
        };
        self.state.write().undo = Some(Undo { range, vmas, old_break });
        Ok(())
    }

    /// Has the stub make the deferred calls now. If they fail, gives what their syscall must return instead.
    pub async fn finish_injected_calls(&self, task: &dyn MmCaller) -> Result<(), DeferredError> {
        task.execute(&[]).await.map_err(|error| self.undo(error))
    }

    pub fn undo(&self, error: Errno) -> DeferredError {
        let state = &mut *self.state.write();
        let Some(Undo { range, vmas, old_break }) = state.undo.take() else {
            return DeferredError { error, old_break: None };
        };
        state.map.remove(range);
        let vmas = vmas.into_iter().filter_map(|(part, vma)| Some((part, vma.restore()?)));
        vmas.for_each(|(part, vma)| state.map.insert(part, vma));
        state.layout.heap.end = old_break.unwrap_or(state.layout.heap.end);
        DeferredError { error, old_break }
    }
}

pub struct DeferredError {
    error: Errno,
    old_break: Option<u64>,
}

impl DeferredError {
    /// What the syscall that deferred the calls must return instead.
    pub fn return_value(self) -> u64 {
        self.old_break.unwrap_or(self.error.to_register())
    }
}

impl From<DeferredError> for Errno {
    fn from(deferred: DeferredError) -> Self {
        deferred.error
    }
}
