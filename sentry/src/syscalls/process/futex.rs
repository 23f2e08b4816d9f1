//! futex(2).

use crate::futex::{Futex, MATCH_ANY, update_word};
use crate::prelude::*;
use crate::time::Clock;
use abi::raw::general::*;
use abi::time::Timespec;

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
    let bits = if last == 0 { Err(EINVAL) } else { Ok(last) };
    let (futexes, counts) = (&task.kernel.futexes, [value as i32, fourth.0 as i32]);
    // Linux wakes one waiter even when it is asked for none.
    let [first_limit, second_limit] = counts.map(|count| count.max(1) as usize);
    match command {
        FUTEX_WAIT_BITSET => {
            let clock =
                if operation & FUTEX_CLOCK_REALTIME != 0 { Clock::REALTIME } else { Clock::MONOTONIC };
            let deadline = timeout()?.map(|time| clock.instant_of(time));
            futexes.wait(task, word(address)?, value, bits?, deadline).await.map(|()| 0)
        }
        _ if operation & FUTEX_CLOCK_REALTIME != 0 => Err(ENOSYS),
        FUTEX_WAIT => {
            let deadline = timeout()?.map(|timeout| task.restartable_deadline(timeout));
            futexes.wait(task, word(address)?, value, MATCH_ANY, deadline).await.map(|()| 0)
        }
        FUTEX_WAKE => Ok(futexes.wake(word(address)?, MATCH_ANY, first_limit)),
        FUTEX_WAKE_BITSET => Ok(futexes.wake(word(address)?, bits?, first_limit)),
        FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
            let [Ok(to_wake), Ok(to_move)] = counts.map(usize::try_from) else { return Err(EINVAL) };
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
            Ok(futexes.wake(first, MATCH_ANY, first_limit)
                + if wakes_second { futexes.wake(second, MATCH_ANY, second_limit) } else { 0 })
        }
        _ => Err(unsupported("this futex operation", ENOSYS)),
    }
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
        _ => return Err(ENOSYS),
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
        _ => return Err(ENOSYS),
    })
}
