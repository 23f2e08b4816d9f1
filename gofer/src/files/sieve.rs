//! Keeping hidden names out of the inotify events that the Sentry reads.
//!
//! Where anything is hidden, the Sentry does not get the inotify instance. It gets an epoll instance that says when
//! events are waiting, asks for them, and reads those that pass from a pipe. So it still never misses a change.

use super::Server;
use super::rules::Position;
use crate::protocol::{Reply, WatchId};
use abi::{errno::*, file::FileKind};
use parking_lot::Mutex;
use rustix::event::epoll;
use rustix::fs::inotify::ReadFlags;
use rustix::pipe::{PipeFlags, pipe_with};
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

/// What a pipe takes in one piece, so that no event is ever split.
const BATCH: usize = 4096;
const EVENT_HEADER: usize = 16;

pub struct Sieve {
    /// The pipe and the epoll instance.
    pub sentry_ends: [OwnedFd; 2],
    passed: OwnedFd,
    /// A directory has a position for each path by which it was watched.
    pub screens: Mutex<BTreeMap<WatchId, Vec<Position>>>,
}

impl Sieve {
    pub fn new(changes: &OwnedFd) -> SysResult<Self> {
        let (queue, passed) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let bell = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&bell, changes, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        Ok(Self { sentry_ends: [queue, bell], passed, screens: Mutex::default() })
    }
}

impl Server {
    pub(super) fn pass_changes(&self) -> SysResult<Reply> {
        let (sieve, changes) = self.sieve.as_ref().zip(self.changes.as_ref()).ok_or(EINVAL)?;
        let mut screens = sieve.screens.lock();
        let (mut buffer, mut passed) = ([0; BATCH], Vec::new());
        let count = rustix::io::read(changes, &mut buffer)?;
        let mut rest = &buffer[..count];
        while let Some(header) = rest.first_chunk::<EVENT_HEADER>() {
            let word = |index: usize| u32::from_ne_bytes(header.as_chunks().0[index]);
            let (watch, what) = (word(0) as WatchId, ReadFlags::from_bits_retain(word(1)));
            let event = rest.split_off(..EVENT_HEADER + word(3) as usize).ok_or(EIO)?;
            let name = event[EVENT_HEADER..].split(|byte| *byte == 0).next().unwrap_or_default();
            let shows = |kind| {
                let mut known = screens.get(&watch).into_iter().flatten();
                name.is_empty() || known.all(|screen| self.hides(Some(screen), name, kind).is_none())
            };
            let kinds = match what.contains(ReadFlags::ISDIR) {
                true => [FileKind::Directory; 2],
                false => [FileKind::Regular, FileKind::Symlink],
            };
            match kinds.map(shows) {
                [true, true] => passed.extend_from_slice(event),
                [false, false] => {}
                // No event tells a link from a file, so this says only that the directory has changed.
                _ => passed.extend(
                    [word(0), ReadFlags::QUEUE_OVERFLOW.bits(), 0, 0].map(u32::to_ne_bytes).as_flattened(),
                ),
            }
            if what.contains(ReadFlags::IGNORED) {
                screens.remove(&watch);
            }
        }
        rustix::io::write(&sieve.passed, &passed)?;
        Ok(Reply::Done)
    }
}
