//! What the Sentry and the supervisor say to each other about snapshots.
//!
//! A snapshot is a state, which only a Sentry parses, and numbered files of pages. During a save the Sentry sends
//! `PagesRequest`s on a socket of its own. The supervisor writes both the state and the new file of pages, so the Sentry
//! can change neither afterwards. It must treat each request as hostile.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::ops::Range;
use std::os::fd::OwnedFd;

/// The most bytes in a `Write` or a `State`. It is a whole number of pages.
pub const MAX_CHUNK: usize = 1 << 20;

/// The read-only files of a snapshot.
#[derive(Debug)]
pub struct SnapshotFiles {
    pub state: OwnedFd,
    /// With their numbers.
    pub pages: Vec<(u32, OwnedFd)>,
}

/// Only `Memory` and `Finish` are answered. After a failure the supervisor reads on, and gives the cause in each answer.
#[derive(Debug, Serialize, Deserialize)]
pub enum PagesRequest {
    /// Append these bytes to the new file of pages, and then zeros up to the next page.
    Write(ByteBuf),
    /// Likewise, for a range of the regular file that comes with the request.
    Copy(Range<u64>),
    /// Append the pages in these ranges that a stub has of its own: those that are present and not a file's, or are
    /// swapped out. Answered with `MemoryReply`s.
    Memory { stub: i32, ranges: Vec<MemoryRange> },
    /// Append these bytes to the state.
    State(ByteBuf),
    /// The state points to these pages. The snapshot needs no file that is not named so.
    Used(UsedPages),
    /// Answered with a `Result<(), String>`, which comes with a read-only descriptor of the new file of pages.
    Finish,
}

/// Whole pages. The ranges of a request ascend, and may have any protection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemoryRange {
    pub addresses: Range<u64>,
    /// A run of zeros may be left out of the file.
    pub skips_zeros: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum MemoryReply {
    /// The next runs, lowest first. Each lies within one range of the request.
    Runs(Vec<MemoryRun>),
    /// With the size of the new file of pages by now.
    Done {
        end: u64,
    },
    Failed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemoryRun {
    pub addresses: Range<u64>,
    /// In the new file of pages, where runs of several stubs may share it. `None` for zeros.
    pub offset: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct UsedPages {
    pub file: u32,
    /// They ascend, also from one request to the next.
    pub ranges: Vec<Range<u64>>,
}
