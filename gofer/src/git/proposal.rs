//! The requests for approval that the gofer sends to the supervisor before a change reaches a repository whose hooks
//! or included settings lie in its worktree, where a commit can change them.

use super::index::Entry;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;

/// The answer says whether the change may reach the host. Paths are the host's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    pub git_dir: OsString,
    pub common: OsString,
    /// The paths that other repositories make git run or read.
    pub guarded: Vec<OsString>,
    pub subject: Subject,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Subject {
    /// `text` is as a ref's file has it. If it may not reach the host, the supervisor keeps the value, and tells of it.
    Ref { name: Vec<u8>, text: Vec<u8> },
    /// The same for an entry of the index.
    Staged(Entry),
    /// Words that git will take for commits.
    Revisions(Vec<Vec<u8>>),
    /// The list of a reftable's tables.
    Tables(Vec<u8>),
    /// The index of a pack, which has just arrived.
    Pack(OsString),
}
