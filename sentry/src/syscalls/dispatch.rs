//! Dispatches a syscall to its handler by number.

use super::arguments::Arguments;
use super::table::{ArgType, Handler, TABLE};
use super::trace;
use crate::kernel::prelude::*;
use platform::{Platform, Prefetch};

pub async fn dispatch(task: &Task, number: u64, arguments: [u64; 6]) -> SysResult<u64> {
    // Linux looks only at the low half.
    let number = number as u32;
    let traced = task.kernel.config.strace.then(|| Box::new(trace::Call::begin(task, number, arguments)));
    let result = match TABLE.get(number as usize).copied().flatten().map(|row| &row.handler) {
        Some(Handler::Immediate(handler)) => handler(task, Arguments(arguments)),
        Some(Handler::Waiting(handler)) => handler(task, Arguments(arguments)).await,
        None => Err(unsupported(abi::sysno::name(number).unwrap_or("an unknown syscall"), ENOSYS)),
    };
    if let Some(call) = traced {
        call.end(task, result);
    }
    result
}

/// Tells the platform which arguments are worth sending along with each call.
pub fn declare_prefetches(platform: &Platform) {
    for row in TABLE.iter().flatten() {
        let prefetches = row.shapes.iter().enumerate().filter_map(|(argument, shape)| match *shape {
            ArgType::Text => Some(Prefetch::Text { argument }),
            ArgType::In(size) => Some(Prefetch::Fixed { argument, size: size.try_into().ok()? }),
            ArgType::InArray(size) => Some(Prefetch::Array { argument, element_size: size.try_into().ok()? }),
            ArgType::InBytes => Some(Prefetch::Array { argument, element_size: 1 }),
            _ => None,
        });
        platform.set_prefetch(row.number, prefetches);
    }
    let frame = crate::arch::signal_frame::size().try_into().map(|size| Prefetch::Stack { size });
    platform.set_prefetch(abi::sysno::rt_sigreturn, frame.into_iter());
}
