//! madvise(2), mlock(2) and msync(2).

use super::space::State;
use super::{MemoryManager, VmFlags, Vma};
use crate::mm::MmCaller;
use crate::prelude::*;
use crate::vfs::Io;
use abi::raw::general as raw;
use abi::resource::Resource;
use platform::{Advice, GUEST_TOP, InjectedCall};
use std::ops::Range;

enum Effect {
    /// The host may ignore these, and so may we.
    Hint,
    Host(Advice),
    Mark(VmFlags, bool),
    PunchHole,
}

fn effect_of(advice: u32) -> SysResult<Effect> {
    Ok(match advice {
        raw::MADV_NORMAL
        | raw::MADV_RANDOM
        | raw::MADV_SEQUENTIAL
        | raw::MADV_WILLNEED
        | raw::MADV_COLD
        | raw::MADV_PAGEOUT => Effect::Hint,
        raw::MADV_DONTDUMP | raw::MADV_DODUMP => {
            Effect::Mark(VmFlags::DONT_DUMP, advice == raw::MADV_DONTDUMP)
        }
        raw::MADV_DONTNEED | raw::MADV_DONTNEED_LOCKED => Effect::Host(Advice::Discard),
        raw::MADV_FREE => Effect::Host(Advice::Free),
        raw::MADV_HUGEPAGE => Effect::Host(Advice::HugePages),
        raw::MADV_NOHUGEPAGE => Effect::Host(Advice::SmallPages),
        raw::MADV_DONTFORK | raw::MADV_DOFORK => {
            Effect::Mark(VmFlags::DONT_FORK, advice == raw::MADV_DONTFORK)
        }
        raw::MADV_WIPEONFORK | raw::MADV_KEEPONFORK => {
            Effect::Mark(VmFlags::WIPE_ON_FORK, advice == raw::MADV_WIPEONFORK)
        }
        raw::MADV_REMOVE => Effect::PunchHole,
        _ => return Err(unsupported("this madvise advice", EINVAL)),
    })
}

fn accepts(vma: &Vma, advice: u32) -> bool {
    let locked = vma.vm_flags.contains(VmFlags::LOCKED);
    match advice {
        raw::MADV_DONTNEED | raw::MADV_COLD | raw::MADV_PAGEOUT => !locked,
        raw::MADV_FREE => !locked && vma.file.is_none(),
        raw::MADV_WIPEONFORK => vma.file.is_none(),
        raw::MADV_KEEPONFORK | raw::MADV_DODUMP => !vma.vm_flags.contains(VmFlags::DROPPABLE),
        raw::MADV_REMOVE => !locked && vma.file.is_some(),
        _ => true,
    }
}

/// A seal must keep what cannot be written from being zeroed.
fn breaks_seal(vma: &Vma, advice: u32) -> bool {
    let discards = matches!(
        advice,
        raw::MADV_DONTNEED
            | raw::MADV_DONTNEED_LOCKED
            | raw::MADV_FREE
            | raw::MADV_REMOVE
            | raw::MADV_DONTFORK
            | raw::MADV_WIPEONFORK
    );
    discards
        && vma.vm_flags.contains(VmFlags::SEALED)
        && vma.file.is_none()
        && !vma.protection.contains(abi::memory::Protection::WRITE)
}

/// For the limit. The stack is mapped whole in advance, where Linux would have mapped only what is used.
fn counts_as(vma: &Vma, locked: bool) -> bool {
    vma.vm_flags.contains(VmFlags::LOCKED) == locked
        && !vma.vm_flags.intersects(VmFlags::STACK | VmFlags::TRAMPOLINES)
}

impl State {
    pub(super) fn may_lock(&self, task: &dyn MmCaller, more: u64) -> bool {
        let locked = || self.size_of(|vma| counts_as(vma, true));
        task.credentials().has(Caps::IPC_LOCK)
            || locked().saturating_add(more) <= task.limit(Resource::LockedMemory).soft
    }
}

impl MemoryManager {
    pub fn vmas_within(&self, range: Range<u64>) -> Vec<(Range<u64>, Vma)> {
        self.state.read().map.within(range).map(|(part, vma)| (part, vma.clone())).collect()
    }

    /// madvise(2). It applies to what is mapped, and then reports any hole.
    pub async fn advise(&self, task: &dyn MmCaller, range: Range<u64>, advice: u32) -> SysResult<()> {
        let effect = effect_of(advice)?;
        let _changing = self.changing.lock().await;
        let vmas = self.vmas_within(range.clone());
        if vmas.iter().any(|(_, vma)| breaks_seal(vma, advice)) {
            return err(EPERM);
        }
        if !vmas.iter().all(|(_, vma)| accepts(vma, advice)) {
            return err(EINVAL);
        }
        match effect {
            Effect::Hint => {}
            Effect::Mark(..) if self.state.read().is_full(task) => return err(EAGAIN),
            Effect::Host(_) if vmas.is_empty() => {}
            Effect::Host(advice @ (Advice::Discard | Advice::Free)) => {
                self.discard(task, &*task.thread()?, range.start..range.end.min(GUEST_TOP), advice).await?
            }
            Effect::Host(advice) => {
                task.execute(&[InjectedCall::advise(range.start..range.end.min(GUEST_TOP), advice)]).await?
            }
            Effect::Mark(vm_flags, value) => {
                self.state.write().map.change(range.clone(), |vma| vma.vm_flags.set(vm_flags, value))
            }
            Effect::PunchHole => {
                for (part, vma) in vmas {
                    let writable = vma.is_shared() && vma.allowed.contains(abi::memory::Protection::WRITE);
                    let mapped = vma.file.filter(|_| writable).or_errno(EACCES)?;
                    let Io::Content(content) = mapped.file.ops().io() else { return err(ENODEV) };
                    let mode = raw::FALLOC_FL_PUNCH_HOLE | raw::FALLOC_FL_KEEP_SIZE;
                    content.allocate(mode, mapped.offset_of(part.start), part.end - part.start)?;
                }
            }
        }
        if self.is_mapped(range) { Ok(()) } else { err(ENOMEM) }
    }

    /// msync(2). The host's page cache is the only copy, so only `wait` has anything to do.
    pub fn sync(&self, range: Range<u64>, wait: bool, invalidate: bool) -> SysResult<()> {
        for (_, vma) in self.vmas_within(range.clone()) {
            if invalidate && vma.vm_flags.contains(VmFlags::LOCKED) {
                return err(EBUSY);
            }
            if let Some(mapped) = vma.file.as_ref().filter(|_| wait && vma.is_shared())
                && let Io::Content(content) = mapped.file.ops().io()
            {
                content.sync(true)?;
            }
        }
        if self.is_mapped(range) { Ok(()) } else { err(ENOMEM) }
    }

    /// mlock(2) and munlock(2), as far as the guest can tell: the host is still free to swap.
    pub fn set_locked(&self, task: &dyn MmCaller, range: Range<u64>, locked: bool) -> SysResult<()> {
        let mut state = self.state.write();
        let is_new = |(_, vma): &(_, &Vma)| !vma.vm_flags.contains(VmFlags::LOCKED);
        let more =
            state.map.within(range.clone()).filter(is_new).map(|(part, _)| part.end - part.start).sum();
        if locked && !state.may_lock(task, more) || state.is_full(task) {
            return err(ENOMEM);
        }
        let end = state.map.mapped_until(range.clone());
        state.map.change(range.start..end, |vma| vma.set_locked(locked));
        if end == range.end { Ok(()) } else { err(ENOMEM) }
    }

    /// mlockall(2) and munlockall(2). `current` is what to make of the VMAs that exist.
    pub fn set_all_locked(&self, task: &dyn MmCaller, current: Option<bool>, future: bool) -> SysResult<()> {
        let mut state = self.state.write();
        if current == Some(true) && !state.may_lock(task, state.size_of(|vma| counts_as(vma, false))) {
            return err(ENOMEM);
        }
        if let Some(locked) = current {
            state.map.change(0..GUEST_TOP, |vma| vma.set_locked(locked));
        }
        state.locks_new_vmas = future;
        Ok(())
    }
}
