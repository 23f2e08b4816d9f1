//! Answers that the Sentry leaves in a slot, so that the stub can serve a call with no hand-off.
//!
//! None of this is authority: a guest that rewrites its answers only lies to itself.

use crate::host::store_bytes;
use crate::stub::layout::{Foreseen, Globals, MAX_ANSWERS, Slot, pattern};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// What an argument must be for an answer to apply.
#[derive(Clone, Copy)]
pub enum Pattern {
    Is(u32),
    /// Where the output goes.
    Output,
    EmptyText,
    /// One more than the position of a bit that is set in `Forecast::set`.
    InSet,
}

pub struct Answer<'a> {
    pub number: u32,
    /// For the first arguments, up to four.
    pub arguments: &'a [Pattern],
    pub result: i32,
}

/// Answers that lapse at the thread's next real call, after some microseconds, and when an `Era` ends.
pub struct Forecast<'a> {
    pub era: Era,
    pub answers: &'a [Answer<'a>],
    pub output: &'a [u8],
    pub set: u64,
}

/// A stretch of time in which nothing changes that a forecast depends on. Take it before looking at those things.
#[derive(Clone, Copy)]
pub struct Era(u32);

/// The counter is odd while a forecast may depend on it, so that otherwise nobody writes to it.
impl Era {
    pub(crate) fn current(globals: &Globals) -> Self {
        let now = globals.era.load(SeqCst);
        Self(if now % 2 == 1 { now } else { globals.era.fetch_or(1, SeqCst) | 1 })
    }

    pub(super) fn stamp(self, slot: &Slot) {
        slot.answer_era.store(self.0, Relaxed);
        slot.answer_time.store(crate::runtime::spin::ticks(), Relaxed);
    }

    pub(crate) fn end(globals: &Globals) {
        let now = globals.era.load(SeqCst);
        if now % 2 == 1 {
            // If it fails, another thread has ended this era.
            let _ = globals.era.compare_exchange(now, now.wrapping_add(1), SeqCst, Relaxed);
        }
    }
}

/// Our own record of what a slot holds.
#[derive(Default)]
pub struct Foresight {
    /// How many of the answers are constants. They come first.
    constants: usize,
}

fn write(place: &Foreseen, answer: &Answer<'_>) {
    let mut patterns = [pattern::ANY; 4];
    for ((code, value), argument) in patterns.iter_mut().zip(&place.values).zip(answer.arguments) {
        *code = match *argument {
            Pattern::Is(wanted) => {
                value.store(wanted, Relaxed);
                pattern::IS
            }
            Pattern::Output => pattern::OUTPUT,
            Pattern::EmptyText => pattern::EMPTY_TEXT,
            Pattern::InSet => pattern::IN_SET,
        };
    }
    place.patterns.store(u32::from_le_bytes(patterns), Relaxed);
    place.result.store(answer.result, Relaxed);
    place.number.store(answer.number, Relaxed);
}

impl Foresight {
    pub fn add_constant(&mut self, slot: &Slot, number: u32, result: i32) {
        let known = &slot.answers[..self.constants];
        if known.len() < MAX_ANSWERS && known.iter().all(|answer| answer.number.load(Relaxed) != number) {
            write(&slot.answers[self.constants], &Answer { number, arguments: &[], result });
            self.constants += 1;
            slot.constant_count.store(self.constants as u8, Relaxed);
            slot.answer_count.store(self.constants as u8, Relaxed);
        }
    }

    pub fn forecast(&self, slot: &Slot, forecast: &Forecast<'_>) {
        assert!(forecast.output.len() <= slot.answer_output.len());
        let places = slot.answers[self.constants..].iter().zip(forecast.answers);
        slot.answer_count.store((self.constants + places.len()) as u8, Relaxed);
        places.for_each(|(place, answer)| write(place, answer));
        store_bytes(&slot.answer_output, forecast.output);
        slot.answer_output_size.store(forecast.output.len() as u8, Relaxed);
        slot.answer_set.store(forecast.set, Relaxed);
        forecast.era.stamp(slot);
    }

    /// The thread may be running.
    pub fn withdraw(&mut self, slot: &Slot) {
        self.constants = 0;
        slot.constant_count.store(0, SeqCst);
        slot.answer_count.store(0, SeqCst);
        slot.may_close.store(0, SeqCst);
        slot.loan.descriptor.store(0, SeqCst);
    }
}
