//! select(2) and pselect6(2).

use super::poll::store_time_left;
use crate::fd::poll::{self, Interest, Timeout};
use crate::kernel::prelude::*;
use abi::poll::Events;
use abi::time::{Timespec, Timeval};

type Set = UserPtr<u64>;

const WORD_BITS: usize = u64::BITS as usize;
/// `FD_SETSIZE`
const USUAL_SET_SIZE: usize = 1024;

/// What counts as ready in each of the three sets. Only the first event of each is in no other.
const CONDITIONS: [(Events, Events); 3] = [
    (Events::IN, Events::READABLE.union(Events::RDBAND).union(Events::ALWAYS).union(Events::NVAL)),
    (Events::OUT, Events::WRITABLE.union(Events::WRBAND).union(Events::ERR).union(Events::NVAL)),
    (Events::PRI, Events::PRI.union(Events::NVAL)),
];

pub async fn select(
    task: &Task,
    count: i32,
    read: Set,
    write: Set,
    except: Set,
    timeout: UserPtr<Timeval>,
) -> SysResult<usize> {
    // Here alone, whole seconds may be given as microseconds.
    let normalise = |time: Timeval| Timeval {
        seconds: time.seconds.saturating_add(time.micros / 1_000_000),
        micros: time.micros % 1_000_000,
    };
    let wait = Timeout::of(
        task,
        task.read_optional(timeout)?.map(|time| normalise(time).to_duration()).transpose()?,
    );
    store_time_left(task, timeout, wait, select_sets(task, count, [read, write, except], wait).await)
}

pub async fn pselect6(
    task: &Task,
    count: i32,
    read: Set,
    write: Set,
    except: Set,
    timeout: UserPtr<Timespec>,
    mask_and_size: UserPtr<[u64; 2]>,
) -> SysResult<usize> {
    let [mask, size] = task.read_optional(mask_and_size)?.unwrap_or_default();
    let wait = Timeout::of(task, task.read_optional(timeout)?.map(Timespec::to_duration).transpose()?);
    super::apply_mask(task, UserAddr(mask).cast(), size as usize)?;
    store_time_left(task, timeout, wait, select_sets(task, count, [read, write, except], wait).await)
}

async fn select_sets(task: &Task, count: i32, pointers: [Set; 3], wait: Timeout) -> SysResult<usize> {
    let files = task.files();
    // Programs pass their limit on descriptors with sets of the usual size, and Linux stops at its table's end.
    let count = usize::try_from(count).or_errno(EINVAL)?.min(files.table_size().max(USUAL_SET_SIZE));
    let words = count.div_ceil(WORD_BITS);
    let mut sets = [const { Vec::new() }; 3];
    for (set, pointer) in sets.iter_mut().zip(pointers).filter(|(_, pointer)| !pointer.is_null()) {
        *set = task.read_array(pointer, words)?;
    }
    let mut interests = Vec::new();
    for word in 0..words {
        let bits = sets.each_ref().map(|set| set.get(word).copied().unwrap_or(0));
        let mut left = bits[0] | bits[1] | bits[2];
        while left != 0 && word * WORD_BITS + (left.trailing_zeros() as usize) < count {
            let bit = left.trailing_zeros();
            left &= left - 1;
            let fd = Fd((word * WORD_BITS) as i32 + bit as i32);
            files.get_any(fd)?;
            let asked = bits.iter().zip(CONDITIONS).filter(|(bits, _)| *bits >> bit & 1 != 0);
            let wanted = asked.map(|(_, (_, events))| events).collect();
            interests.push(Interest { fd, wanted, found: Events::empty() });
        }
    }
    let _charge = poll::charge(task, interests.len())?;
    poll::poll(task, &mut interests, wait).await?;
    let mut total = 0;
    for ((set, pointer), (mark, ready)) in sets.iter_mut().zip(pointers).zip(CONDITIONS) {
        set.fill(0);
        for one in interests.iter().filter(|one| one.wanted.contains(mark) && one.found.intersects(ready)) {
            set[one.fd.0 as usize / WORD_BITS] |= 1 << (one.fd.0 as usize % WORD_BITS);
            total += 1;
        }
        if !set.is_empty() {
            task.write_array(pointer, set)?;
        }
    }
    Ok(total)
}
