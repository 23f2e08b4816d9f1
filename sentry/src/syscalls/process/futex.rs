//! futex(2), and the later calls that each do one of its operations.

use crate::kernel::futex::{Futex, MATCH_ANY, update_word};
use crate::kernel::prelude::*;
use crate::kernel::time::Clock;
use abi::raw::general::*;
use abi::time::Timespec;
use platform::runtime::Instant;

/// `fourth` is a timeout or a second count, by the operation.
pub async fn futex(
    task: &Task,
    address: UserAddr,
    operation: u32,
    value: u32,
    fourth: UserAddr,
    other: UserAddr,
    last: u32,
) -> SysResult<usize> {
    let command = operation & !(FUTEX_PRIVATE_FLAG | FUTEX_CLOCK_REALTIME);
    let word = |address| Futex::new(task, address, operation & FUTEX_PRIVATE_FLAG != 0);
    let timeout = || task.read_optional::<Timespec>(fourth.cast())?.map(Timespec::to_duration).transpose();
    let deadline = || {
        let is_realtime = operation & FUTEX_CLOCK_REALTIME != 0 || command == FUTEX_LOCK_PI;
        let clock = if is_realtime { Clock::REALTIME } else { Clock::monotonic(task.kernel) };
        timeout().map(|time| time.map(|time| clock.instant_of(time)))
    };
    let bits = if last == 0 { err(EINVAL) } else { Ok(last) };
    let (futexes, counts) = (&task.kernel.futexes, [value as i32, fourth.0 as i32]);
    // Linux wakes one waiter even when it is asked for none.
    let [first_limit, second_limit] = counts.map(|count| count.max(1) as usize);
    match command {
        FUTEX_WAIT_BITSET => {
            let deadline = deadline()?;
            futexes.wait(task, word(address)?, value, bits?, deadline).await.map(|()| 0)
        }
        FUTEX_WAIT_REQUEUE_PI => {
            let deadline = deadline()?;
            Box::pin(futexes.wait_then_lock(task, [word(address)?, word(other)?], value, deadline))
                .await
                .map(|()| 0)
        }
        _ if operation & FUTEX_CLOCK_REALTIME != 0 && command != FUTEX_LOCK_PI2 => err(ENOSYS),
        FUTEX_LOCK_PI | FUTEX_LOCK_PI2 => {
            let deadline = deadline()?;
            Box::pin(futexes.lock(task, word(address)?, deadline)).await.map(|()| 0)
        }
        FUTEX_TRYLOCK_PI => Box::pin(futexes.try_lock(task, word(address)?)).await.map(|()| 0),
        FUTEX_UNLOCK_PI => Box::pin(futexes.unlock(task, word(address)?)).await.map(|()| 0),
        FUTEX_CMP_REQUEUE_PI => {
            let [Ok(1), Ok(to_move)] = counts.map(usize::try_from) else { return err(EINVAL) };
            futexes.requeue_to_lock(task, [word(address)?, word(other)?], last, 1 + to_move)
        }
        FUTEX_WAIT => {
            let waited = || task.thread().map(|thread| thread.time_waited()).unwrap_or_default();
            let deadline = timeout()?.map(|timeout| task.deadline_after(timeout.saturating_sub(waited())));
            futexes.wait(task, word(address)?, value, MATCH_ANY, deadline).await.map(|()| 0)
        }
        FUTEX_WAKE | FUTEX_WAKE_BITSET => {
            let futex = word(address)?;
            match futexes.wake(
                task,
                futex,
                if command == FUTEX_WAKE { MATCH_ANY } else { bits? },
                first_limit,
            ) {
                0 => futex.check_backed(task).map(|()| 0),
                woken => Ok(woken),
            }
        }
        FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
            let [Ok(to_wake), Ok(to_move)] = counts.map(usize::try_from) else { return err(EINVAL) };
            futexes.requeue(
                task,
                [word(address)?, word(other)?],
                (command == FUTEX_CMP_REQUEUE).then_some(last),
                to_wake,
                to_move,
            )
        }
        FUTEX_WAKE_OP => {
            let (first, second) = (word(address)?, word(other)?);
            let wakes_second = operate(task, second, last).await?;
            Ok(futexes.wake(task, first, MATCH_ANY, first_limit)
                + if wakes_second { futexes.wake(task, second, MATCH_ANY, second_limit) } else { 0 })
        }
        _ => Err(unsupported("this futex operation", ENOSYS)),
    }
}

pub async fn futex_waitv(
    task: &Task,
    entries: UserPtr<[u64; 3]>,
    count: u32,
    flags: u32,
    timeout: UserPtr<Timespec>,
    clock: u32,
) -> SysResult<usize> {
    if flags != 0 || entries.is_null() || !(1..=FUTEX_WAITV_MAX).contains(&count) {
        return err(EINVAL);
    }
    let deadline = read_deadline(task, timeout, clock)?;
    let futexes = task.read_array(entries, count as usize)?.into_iter().map(|entry| decode(task, entry));
    task.kernel.futexes.wait_for_any(task, &futexes.collect::<SysResult<Vec<_>>>()?, deadline).await
}

fn read_deadline(task: &Task, timeout: UserPtr<Timespec>, clock: u32) -> SysResult<Option<Instant>> {
    let clock = match clock {
        CLOCK_REALTIME => Clock::REALTIME,
        _ if clock == CLOCK_MONOTONIC || timeout.is_null() => Clock::monotonic(task.kernel),
        _ => return err(EINVAL),
    };
    Ok(task.read_optional(timeout)?.map(Timespec::to_duration).transpose()?.map(|it| clock.instant_of(it)))
}

/// A `struct futex_waitv`: the futex, and its value.
fn decode(task: &Task, [value, address, flags]: [u64; 3]) -> SysResult<(Futex, u32)> {
    if flags & !u64::from(FUTEX2_PRIVATE) != FUTEX2_SIZE_U32.into() {
        return err(EINVAL);
    }
    let value = u32::try_from(value).or_errno(EINVAL)?;
    Ok((Futex::new(task, UserAddr(address), flags & u64::from(FUTEX2_PRIVATE) != 0)?, value))
}

fn check_mask(mask: u64) -> SysResult<u32> {
    u32::try_from(mask).ok().filter(|mask| *mask != 0).or_errno(EINVAL)
}

pub async fn futex_wait(
    task: &Task,
    address: u64,
    value: u64,
    mask: u64,
    flags: u32,
    timeout: UserPtr<Timespec>,
    clock: u32,
) -> SysResult<()> {
    let (mask, deadline) = (check_mask(mask)?, read_deadline(task, timeout, clock)?);
    let (futex, value) = decode(task, [value, address, flags.into()])?;
    task.kernel.futexes.wait(task, futex, value, mask, deadline).await
}

pub fn futex_wake(task: &Task, address: u64, mask: u64, count: i32, flags: u32) -> SysResult<usize> {
    let (mask, (futex, _)) = (check_mask(mask)?, decode(task, [0, address, flags.into()])?);
    // Unlike futex(2), it wakes none when it is asked for none.
    match if count == 0 { 0 } else { task.kernel.futexes.wake(task, futex, mask, count.max(1) as usize) } {
        0 => futex.check_backed(task).map(|()| 0),
        woken => Ok(woken),
    }
}

pub fn futex_requeue(
    task: &Task,
    pair: UserPtr<[[u64; 3]; 2]>,
    flags: u32,
    to_wake: i32,
    to_move: i32,
) -> SysResult<usize> {
    let [from, to] = task.read_optional(pair)?.filter(|_| flags == 0).or_errno(EINVAL)?;
    let ((from, expected), (to, _)) = (decode(task, from)?, decode(task, to)?);
    let [Ok(to_wake), Ok(to_move)] = [to_wake, to_move].map(usize::try_from) else { return err(EINVAL) };
    task.kernel.futexes.requeue(task, [from, to], Some(expected), to_wake, to_move)
}

/// Changes the word as `FUTEX_WAKE_OP` encodes, and makes its comparison of the old value.
async fn operate(task: &Task, futex: Futex, encoded: u32) -> SysResult<bool> {
    let twelve_bits = |shift: u32| (encoded << (20 - shift)) as i32 >> 20;
    let operand = if encoded >> 28 & FUTEX_OP_OPARG_SHIFT != 0 {
        1 << (twelve_bits(12) & 31)
    } else {
        twelve_bits(12) as u32
    };
    let change: fn(u32, u32) -> u32 = match encoded >> 28 & 7 {
        FUTEX_OP_SET => |_, operand| operand,
        FUTEX_OP_ADD => u32::wrapping_add,
        FUTEX_OP_OR => |old, operand| old | operand,
        FUTEX_OP_ANDN => |old, operand| old & !operand,
        FUTEX_OP_XOR => |old, operand| old ^ operand,
        _ => return err(ENOSYS),
    };
    let order = (update_word(task, futex.address, |old| Some(change(old, operand))).await? as i32)
        .cmp(&twelve_bits(0));
    Ok(match encoded >> 24 & 15 {
        FUTEX_OP_CMP_EQ => order.is_eq(),
        FUTEX_OP_CMP_NE => order.is_ne(),
        FUTEX_OP_CMP_LT => order.is_lt(),
        FUTEX_OP_CMP_LE => order.is_le(),
        FUTEX_OP_CMP_GT => order.is_gt(),
        FUTEX_OP_CMP_GE => order.is_ge(),
        _ => return err(ENOSYS),
    })
}
