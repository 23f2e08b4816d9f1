//! Advice about pages, locking them, and writing them back.

use super::space::State;
use super::{Area, Memory, Traits};
use crate::prelude::*;
use crate::vfs::Io;
use abi::raw::general as raw;
use abi::resource::Resource;
use platform::{Advice, GUEST_TOP, Order};
use std::ops::Range;

enum Effect {
    /// The host may ignore these, and so may we.
    Hint,
    Host(Advice),
    Mark(Traits, bool),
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
            Effect::Mark(Traits::DONT_DUMP, advice == raw::MADV_DONTDUMP)
        }
        raw::MADV_DONTNEED | raw::MADV_DONTNEED_LOCKED => Effect::Host(Advice::Discard),
        raw::MADV_FREE => Effect::Host(Advice::Free),
        raw::MADV_HUGEPAGE => Effect::Host(Advice::HugePages),
        raw::MADV_NOHUGEPAGE => Effect::Host(Advice::SmallPages),
        raw::MADV_DONTFORK | raw::MADV_DOFORK => {
            Effect::Mark(Traits::DONT_FORK, advice == raw::MADV_DONTFORK)
        }
        raw::MADV_WIPEONFORK | raw::MADV_KEEPONFORK => {
            Effect::Mark(Traits::WIPE_ON_FORK, advice == raw::MADV_WIPEONFORK)
        }
        raw::MADV_REMOVE => Effect::PunchHole,
        _ => return Err(unsupported("this madvise advice", EINVAL)),
    })
}

fn accepts(area: &Area, advice: u32) -> bool {
    let locked = area.traits.contains(Traits::LOCKED);
    match advice {
        raw::MADV_DONTNEED | raw::MADV_COLD | raw::MADV_PAGEOUT => !locked,
        raw::MADV_FREE => !locked && area.file.is_none(),
        raw::MADV_WIPEONFORK => area.file.is_none(),
        raw::MADV_REMOVE => !locked && area.file.is_some(),
        _ => true,
    }
}

/// For the limit. The stack is mapped whole in advance, where Linux would have mapped only what is used.
fn counts_as(area: &Area, locked: bool) -> bool {
    area.traits.contains(Traits::LOCKED) == locked
        && !area.traits.intersects(Traits::STACK | Traits::TRAMPOLINES)
}

impl State {
    pub(super) fn may_lock(&self, task: &Task, more: u64) -> bool {
        let locked = || self.size_of(|area| counts_as(area, true));
        task.credentials().has(Caps::IPC_LOCK)
            || locked().saturating_add(more) <= task.limit(Resource::LockedMemory).soft
    }
}

impl Memory {
    pub(super) fn areas_within(&self, range: Range<u64>) -> Vec<(Range<u64>, Area)> {
        self.state.read().map.within(range).map(|(part, area)| (part, area.clone())).collect()
    }

    /// madvise(2). It applies to what is mapped, and then reports any hole.
    pub async fn advise(&self, task: &Task, range: Range<u64>, advice: u32) -> SysResult<()> {
        let effect = effect_of(advice)?;
        let _changing = self.changing.lock().await;
        let areas = self.areas_within(range.clone());
        if !areas.iter().all(|(_, area)| accepts(area, advice)) {
            return Err(EINVAL);
        }
        match effect {
            Effect::Hint => {}
            Effect::Mark(..) if self.state.read().is_full(task) => return Err(EAGAIN),
            Effect::Host(_) if areas.is_empty() => {}
            Effect::Host(advice) => {
                task.execute(&[Order::advise(range.start..range.end.min(GUEST_TOP), advice)]).await?
            }
            Effect::Mark(traits, value) => {
                self.state.write().map.change(range.clone(), |area| area.traits.set(traits, value))
            }
            Effect::PunchHole => {
                for (part, area) in areas {
                    let writable = area.is_shared() && area.allowed.contains(abi::memory::Protection::WRITE);
                    let mapped = area.file.filter(|_| writable).ok_or(EACCES)?;
                    let Io::Content(content) = mapped.file.ops().io() else { return Err(ENODEV) };
                    let mode = raw::FALLOC_FL_PUNCH_HOLE | raw::FALLOC_FL_KEEP_SIZE;
                    content.allocate(mode, mapped.offset_of(part.start), part.end - part.start)?;
                }
            }
        }
        if self.is_mapped(range) { Ok(()) } else { Err(ENOMEM) }
    }

    /// msync(2). The host's page cache is the only copy, so only `wait` has anything to do.
    pub fn sync(&self, range: Range<u64>, wait: bool, invalidate: bool) -> SysResult<()> {
        for (_, area) in self.areas_within(range.clone()) {
            if invalidate && area.traits.contains(Traits::LOCKED) {
                return Err(EBUSY);
            }
            if let Some(mapped) = area.file.as_ref().filter(|_| wait && area.is_shared())
                && let Io::Content(content) = mapped.file.ops().io()
            {
                content.sync(true)?;
            }
        }
        if self.is_mapped(range) { Ok(()) } else { Err(ENOMEM) }
    }

    /// mlock(2) and munlock(2), as far as the guest can tell: the host is still free to swap.
    pub fn set_locked(&self, task: &Task, range: Range<u64>, locked: bool) -> SysResult<()> {
        let mut state = self.state.write();
        let is_new = |(_, area): &(_, &Area)| !area.traits.contains(Traits::LOCKED);
        let more =
            state.map.within(range.clone()).filter(is_new).map(|(part, _)| part.end - part.start).sum();
        if locked && !state.may_lock(task, more) || state.is_full(task) {
            return Err(ENOMEM);
        }
        let end = state.map.mapped_until(range.clone());
        state.map.change(range.start..end, |area| area.traits.set(Traits::LOCKED, locked));
        if end == range.end { Ok(()) } else { Err(ENOMEM) }
    }

    /// mlockall(2) and munlockall(2). `current` is what to make of the areas that exist.
    pub fn set_all_locked(&self, task: &Task, current: Option<bool>, future: bool) -> SysResult<()> {
        let mut state = self.state.write();
        if current == Some(true) && !state.may_lock(task, state.size_of(|area| counts_as(area, false))) {
            return Err(ENOMEM);
        }
        if let Some(locked) = current {
            state.map.change(0..GUEST_TOP, |area| area.traits.set(Traits::LOCKED, locked));
        }
        state.locks_new_areas = future;
        Ok(())
    }
}
