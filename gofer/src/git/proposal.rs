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
    /// `text` is in the format of a loose ref file. If it is refused, the supervisor keeps the value and warns the user.
    Ref { name: Vec<u8>, text: Vec<u8> },
    /// An entry of the index. A refused one is kept and reported, as for `Ref`.
    Staged(Entry),
    /// Words that git will resolve to commits.
    Revisions(Vec<Vec<u8>>),
    /// A mail or a patch that `git am` has yet to apply.
    Patch(Vec<u8>),
    /// The list of a reftable's tables.
    Tables(Vec<u8>),
    /// The index of a pack that the guest has just added.
    Pack(OsString),
}
