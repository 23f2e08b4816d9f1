//! The format of the git journal, which gets a record before each change to a repository that must be checked after the
//! command.
//!
//! A journal is the offset up to which it has been checked, and then records as [frames](crate::wire). It is the
//! only input of the check, so another process can run the check if the supervisor is killed.

use super::index::Entry;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;

/// The size of the offset.
pub const HEADER: u64 = 8;

/// Paths are the host's.
#[derive(Serialize, Deserialize)]
pub enum Record {
    /// The common directory with this number is at this path, or is about to be moved there.
    CommonDir { repository: u64, inode: Option<u64>, path: OsString },
    /// Paths that some repository makes git run or read.
    Guarded(Vec<OsString>),
    /// `git_dir` is the path of the git directory within the common one.
    Change { repository: u64, git_dir: OsString, change: Change },
    /// A guest removed this git directory, and it is moved instead.
    Removed { from: OsString, to: OsString },
}

#[derive(Serialize, Deserialize)]
pub enum Change {
    /// Anything in the git directory may change, and a ref without a record of its own is new. The directory may have
    /// the gofer's [`index.lock`](super::layout::INDEX_LOCK).
    All,
    /// `old` is in the format of a loose ref file.
    Ref { name: Vec<u8>, old: Vec<u8> },
    /// The ids of the stashes that there were.
    Stashes(Vec<String>),
    /// The ref `name` held `id`, which the common directory now has under its `kept_name`.
    Kept { name: Vec<u8>, id: String },
    /// The list of a reftable's tables. Those stay.
    Tables(Vec<u8>),
    /// The index of a pack is about to get this path in the git directory.
    Pack(OsString),
    /// What the file `shallow` held.
    Shallow(Vec<u8>),
    /// The file or directory of this name holds the [state of an unfinished command](super::layout::state_of).
    State(String),
    /// The index's entries for files that git runs or reads as configuration.
    Staged(Vec<Entry>),
    /// The index has the stat data of a file that has changed since this second, in which the command started.
    Refreshed(u32),
    /// The supervisor got a proposal about this git directory, and must still find the directory if it moves.
    Proposed,
}
