//! Cached replies: syscall results that the Sentry leaves in a slot, so that the stub can serve those calls with no
//! hand-off.
//!
//! The Sentry never reads them back, so a guest that rewrites them misleads only itself.

use super::SeccompStub;
use crate::host::store_bytes;
use crate::layout::{DATA_SIZE, Globals, MAX_CACHED_REPLIES, MAX_TEXT, Slot, SlotReply, pattern};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// What an argument must be for a reply to apply.
#[derive(Clone, Copy)]
pub enum Pattern {
    Any,
    Is(u32),
    /// Like `Is`, for an argument whose upper half Linux ignores.
    Int(i32),
    /// It has none of these bits.
    Without(u32),
    /// Where the output goes.
    Output,
    EmptyPath,
    /// One more than the position of a bit that is set in `CachedReplies::set`.
    InSet,
    /// One of the list at this offset in `CachedReplies::paths`, or a directory above one.
    AncestorOf(u32),
    /// One of such a list, or a path below one.
    DescendantOf(u32),
    /// One of the `PathOutputs` that `CachedReplies::paths` holds. Its output takes the place of `CachedReplies::output`.
    OneOf,
}

pub struct CachedReply<'a> {
    pub number: u32,
    /// For the first arguments, up to four.
    pub arguments: &'a [Pattern],
    pub result: i32,
}

/// Replies that expire at the thread's next hand-off, after `CACHED_REPLY_TICKS`, or when their `Generation` ends.
pub struct CachedReplies<'a> {
    pub generation: Generation,
    pub replies: &'a [CachedReply<'a>],
    pub output: &'a [u8],
    pub set: u64,
    /// `PathOutputs`, or lists of absolute paths. Each such path ends in a NUL, and each list in another.
    pub paths: &'a [u8],
}

impl<'a> CachedReplies<'a> {
    pub fn new(generation: Generation, replies: &'a [CachedReply<'a>]) -> Self {
        Self { generation, replies, output: &[], set: 0, paths: &[] }
    }
}

/// Paths, each with an output of the same size. In the slot, each is its length, itself, a NUL and its output, and a
/// length of 0 ends the list.
pub struct PathOutputs(Vec<u8>);

impl Default for PathOutputs {
    fn default() -> Self {
        Self(Vec::with_capacity(Self::CAPACITY))
    }
}

impl PathOutputs {
    const CAPACITY: usize = DATA_SIZE - MAX_TEXT;

    /// False if there is no room.
    pub fn push(&mut self, directory: &[u8], name: &[u8], output: &[u8]) -> bool {
        let length = u8::try_from(directory.len() + name.len() + 1).ok();
        let fits = |length: &u8| self.0.len() + usize::from(*length) + output.len() + 2 <= Self::CAPACITY;
        let Some(length) = length.filter(fits) else { return false };
        [&[length], directory, name, &[0], output].iter().for_each(|part| self.0.extend_from_slice(part));
        true
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.0.push(0);
        self.0
    }
}

/// A value of the generation counter for cached replies. Any syscall that might change such a reply ends the
/// generation. Read it before the state that a reply describes, so that a change in between invalidates the reply.
#[derive(Clone, Copy)]
pub struct Generation {
    value: u32,
    /// When it was read. The host's changes end no generation, so the replies' time counts from then.
    ticks: u64,
}

/// The counter is odd while a cached reply may depend on it, so that otherwise nobody writes to it.
impl Generation {
    pub(crate) fn current(globals: &Globals) -> Self {
        let now = globals.generation.load(SeqCst);
        let value = if now % 2 == 1 { now } else { globals.generation.fetch_or(1, SeqCst) | 1 };
        Self { value, ticks: crate::runtime::spin::ticks() }
    }

    pub(super) fn stamp(self, slot: &Slot) {
        slot.reply_generation.store(self.value, Relaxed);
        slot.reply_time.store(self.ticks, Relaxed);
    }

    pub(crate) fn end(globals: &Globals) {
        let now = globals.generation.load(SeqCst);
        if now % 2 == 1 {
            // If it fails, another thread has ended this generation.
            let _ = globals.generation.compare_exchange(now, now.wrapping_add(1), SeqCst, Relaxed);
        }
    }
}

/// Our own record of what a slot holds.
#[derive(Default)]
pub struct ReplyCache {
    /// How many of the replies are constants. They come first.
    constants: usize,
}

/// `paths_at` is where the paths are in the slot's data.
fn write(entry: &SlotReply, reply: &CachedReply<'_>, paths_at: u32) {
    let mut patterns = [pattern::ANY; 4];
    for ((code, value), argument) in patterns.iter_mut().zip(&entry.values).zip(reply.arguments) {
        let wanted;
        (*code, wanted) = match *argument {
            Pattern::Any => (pattern::ANY, 0),
            Pattern::Is(wanted) => (pattern::IS, wanted),
            Pattern::Int(wanted) => (pattern::INT, wanted as u32),
            Pattern::Without(bits) => (pattern::WITHOUT, bits),
            Pattern::Output => (pattern::OUTPUT, 0),
            Pattern::EmptyPath => (pattern::EMPTY_PATH, 0),
            Pattern::InSet => (pattern::IN_SET, 0),
            Pattern::AncestorOf(offset) => (pattern::ANCESTOR_OF, paths_at + offset),
            Pattern::OneOf => (pattern::ONE_OF, paths_at),
            Pattern::DescendantOf(offset) => (pattern::DESCENDANT_OF, paths_at + offset),
        };
        value.store(wanted, Relaxed);
    }
    entry.patterns.store(u32::from_le_bytes(patterns), Relaxed);
    entry.result.store(reply.result, Relaxed);
    entry.number.store(reply.number, Relaxed);
}

impl ReplyCache {
    pub fn add_constant(&mut self, slot: &Slot, number: u32, result: i32) {
        let constants = &slot.replies[..self.constants];
        if constants.len() < MAX_CACHED_REPLIES
            && constants.iter().all(|reply| reply.number.load(Relaxed) != number)
        {
            write(&slot.replies[self.constants], &CachedReply { number, arguments: &[], result }, 0);
            self.constants += 1;
            slot.constant_count.store(self.constants as u8, Relaxed);
            slot.reply_count.store(self.constants as u8, Relaxed);
        }
    }

    fn replies(&self, slot: &Slot, replies: &CachedReplies<'_>, paths_at: u32) {
        assert!(replies.output.len() <= slot.reply_output.len());
        let entries = slot.replies[self.constants..].iter().zip(replies.replies);
        slot.reply_count.store((self.constants + entries.len()) as u8, Relaxed);
        entries.for_each(|(entry, reply)| write(entry, reply, paths_at));
        store_bytes(&slot.reply_output, replies.output);
        slot.reply_output_size.store(replies.output.len() as u8, Relaxed);
        slot.reply_set.store(replies.set, Relaxed);
        replies.generation.stamp(slot);
    }

    pub fn take_matches(&mut self, slot: &Slot) -> u8 {
        slot.reply_matches.swap(0, Relaxed)
    }

    /// The thread may be running.
    pub fn withdraw(&mut self, slot: &Slot) {
        self.constants = 0;
        slot.constant_count.store(0, SeqCst);
        slot.reply_count.store(0, SeqCst);
        slot.may_close.store(0, SeqCst);
        slot.futex.salt.store(0, SeqCst);
        slot.delegation.descriptor.store(0, SeqCst);
    }
}

impl SeccompStub {
    /// Does nothing if the paths do not fit. They take the place of read-ahead, and leave the stub room to copy an argument.
    pub fn cache_replies(&self, replies: &CachedReplies<'_>) {
        let (slot, mut stub_state) = (self.slot(), self.stub_state.lock());
        let Some(paths_at) = DATA_SIZE.checked_sub(replies.paths.len()).filter(|at| *at >= MAX_TEXT) else {
            return;
        };
        if replies.paths.is_empty() || stub_state.buffer.put_at_end(slot, replies.paths) {
            stub_state.reply_cache.replies(slot, replies, paths_at as u32);
        }
    }
}
