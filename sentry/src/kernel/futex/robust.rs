//! Robust futex lists. When a thread dies, each futex that it holds is marked `FUTEX_OWNER_DIED`.

use super::{update_word, wake_one};
use crate::kernel::prelude::*;
use abi::raw::general::{FUTEX_OWNER_DIED, FUTEX_TID_MASK, FUTEX_WAITERS, ROBUST_LIST_LIMIT};

/// The low bit of a link marks a priority-inheriting lock.
const LINK_MASK: u64 = !1;

pub async fn release_robust_list(task: &Task, head: UserAddr) {
    let Ok(Some([mut link, word_offset, pending])) = task.read_optional::<[u64; 3]>(head.cast()) else {
        return;
    };
    let word_of = |link: u64| UserAddr((link & LINK_MASK).wrapping_add(word_offset));
    for _ in 0..ROBUST_LIST_LIMIT {
        if link & LINK_MASK == head.0 {
            break;
        }
        // Read first: once the lock is released, its memory may be freed.
        let Ok(next) = task.read::<u64>(UserAddr(link & LINK_MASK).cast()) else { return };
        if link != pending {
            release(task, word_of(link), false).await;
        }
        link = next;
    }
    if pending != 0 {
        release(task, word_of(pending), true).await;
    }
}

async fn release(task: &Task, word: UserAddr, was_in_progress: bool) {
    let is_ours = |value: u32| value & FUTEX_TID_MASK == task.own_tid() as u32;
    if !word.0.is_multiple_of(4) {
        return;
    }
    let Ok(old) = update_word(task, word.cast(), |value| {
        is_ours(value).then_some(value & FUTEX_WAITERS | FUTEX_OWNER_DIED)
    })
    .await
    else {
        return;
    };
    // The thread may have died between unlocking and waking.
    if is_ours(old) && old & FUTEX_WAITERS != 0 || was_in_progress && old & FUTEX_TID_MASK == 0 {
        wake_one(task, word);
    }
}
