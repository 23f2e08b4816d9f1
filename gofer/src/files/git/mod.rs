//! The git guard: stops a guest from making the host's git run a program, apply a setting or lose history.
//!
//! Each entry has a [`Class`](crate::git::layout::Class), which `scope` finds from the repositories at and above its
//! directory. Objects, refs, the index and the state of a merge, rebase or bisect are on the host, so both sides work on one
//! repository. All else that a guest writes there is *private*: it goes to a tmpfs that `overlay` lays over the
//! directory. `publish` gives the host the harmless part of some private files, and `history` keeps what a guest
//! would make unreachable. `propose` asks the supervisor about refs and index entries whose checkout could add
//! or change a hook, and `journal` notes what the supervisor must check after the command.
//!
//! Every request holds the server's `request_lock`, and one that can change a class holds it exclusively. Lock order:
//! `Git::copying`, then `Git::journal`, then any one of the others.

mod check;
mod files;
mod history;
mod index;
mod journal;
mod moves;
mod new_repository;
mod overlay;
mod propose;
mod publish;
mod requests;
mod scope;
mod search;

pub use history::kept_name;
pub use index::HIDDEN_BUT_TRACKED;
pub(super) use overlay::GuardedDirectory;
pub(super) use requests::Creation;
pub(super) use search::may_have_credentials;

use super::resolve::PathFd;
use super::{Action, Server};
use crate::git::config::Setting;
use crate::git::programs::PathRole;
use crate::protocol::FileStat;
use abi::errno::*;
use parking_lot::{Mutex, Once, ReentrantMutex};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

/// The prefix of a removed repository's temporary name at the top of its export, until the supervisor stores it.
pub const REMOVED_PREFIX: &str = ".cloison-removed-";

/// The host's git configuration, which the gofer cannot read from within its jail. It holds no credential.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostGitConfig {
    pub home: Option<OsString>,
    /// The system and global settings.
    pub settings: Vec<Setting>,
    /// The paths that git runs or reads because of `settings`, or of a repository at or above an export.
    pub guarded: Vec<(OsString, PathRole)>,
    /// The user knows already that a hidden file is tracked.
    pub has_warned_of_hidden: bool,
}

/// What the gofer tells the supervisor of git. Paths are the host's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// `Server::check_git` must be called after the command.
    NeedsCheck,
    /// The gofer waits for the file of its journal.
    NeedsJournal,
    /// The gofer waits for the answer.
    Proposal(crate::git::proposal::Proposal),
    /// A change succeeded in the sandbox, and the host does not get it.
    Withheld(super::Event),
    /// The guard treats this file in a way that may surprise the user, such as a tracked file that `--hide` covers.
    Warning(super::Event),
    /// The gofer's check is done. It serves no request until the supervisor has checked the journal.
    CheckDone,
}

/// A file's device, inode number and birth time. The birth time tells apart files that reuse an inode number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FileId(u64, u64, Option<(i64, u32)>);

impl FileId {
    fn of(status: &FileStat) -> Self {
        Self(status.identity.device, status.identity.inode, status.btime.map(|it| (it.seconds, it.nanos)))
    }
}

/// Who created a git directory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Creator {
    User,
    /// The user may have committed to it since.
    EarlierCommand,
    ThisCommand,
}

pub struct Git {
    host_config: HostGitConfig,
    /// The root of the tmpfs.
    tmpfs: OwnedFd,
    tmpfs_device: u64,
    /// For the names of temporary files, and of directories in the tmpfs.
    next_number: AtomicU64,
    needs_check: AtomicBool,
    scopes: Mutex<scope::Cache>,
    /// The paths that a known repository makes git run or read, and that lie outside that repository's worktree.
    guarded_outside_worktree: Mutex<BTreeMap<std::path::PathBuf, PathRole>>,
    /// How many of those a review's layer has been given.
    saved_guarded_count: AtomicUsize,
    /// Each git directory that was seen. It stays guarded even if it loses `HEAD`, `objects` or `refs`.
    repositories: Mutex<BTreeMap<FileId, Creator>>,
    /// The new git directories whose `index.lock` on the host is the gofer's.
    index_locked: Mutex<BTreeSet<FileId>>,
    /// The path of each host file that got a private copy at a write, for the later writes of the same descriptor.
    diverted: Mutex<BTreeMap<FileId, Vec<u8>>>,
    copying: ReentrantMutex<()>,
    overlays: Mutex<overlay::Overlays>,
    history: Mutex<history::RefValues>,
    journal: Mutex<journal::Journal>,
    /// By git directory, the assume-unchanged and skip-worktree flags that a guest has set and the host's index lacks.
    guest_index_flags: Mutex<BTreeMap<FileId, index::FlagsByPath>>,
    staged: Mutex<BTreeMap<FileId, index::Held>>,
    has_warned_of_hidden: AtomicBool,
    search: Once,
}

impl Git {
    /// `tmpfs` is an empty tmpfs.
    pub fn new(host_config: HostGitConfig, tmpfs: OwnedFd) -> SysResult<Self> {
        Ok(Self {
            has_warned_of_hidden: host_config.has_warned_of_hidden.into(),
            host_config,
            tmpfs_device: rustix::fs::fstat(&tmpfs)?.st_dev,
            tmpfs,
            next_number: AtomicU64::new(0),
            needs_check: AtomicBool::new(false),
            scopes: Mutex::default(),
            repositories: Mutex::default(),
            index_locked: Mutex::default(),
            diverted: Mutex::default(),
            copying: ReentrantMutex::default(),
            guarded_outside_worktree: Mutex::default(),
            saved_guarded_count: AtomicUsize::new(0),
            overlays: Mutex::default(),
            history: Mutex::default(),
            journal: Mutex::new(journal::Journal::new()),
            guest_index_flags: Mutex::default(),
            staged: Mutex::default(),
            search: Once::new(),
        })
    }

    /// The host paths that the repositories seen so far make git run or read, except those in their own worktrees.
    fn all_guarded(&self) -> Vec<OsString> {
        let given = self.host_config.guarded.iter().map(|it| it.0.clone());
        given.chain(self.guarded_outside_worktree.lock().keys().map(Into::into)).collect()
    }

    fn number(&self) -> u64 {
        self.next_number.fetch_add(1, Relaxed)
    }
}

/// Whether making or removing an entry of this name can change whether git takes its directory for a
/// repository or a worktree.
pub(super) fn is_repository_marker(name: &[u8]) -> bool {
    [".git", "HEAD", "objects", "refs", "worktrees", "commondir"].iter().any(|it| is(name, it))
}

/// Some file systems ignore case.
fn is(name: &[u8], wanted: &str) -> bool {
    name.eq_ignore_ascii_case(wanted.as_bytes())
}

impl Server {
    pub(super) fn is_private(&self, device: u64) -> bool {
        self.policy.git.as_ref().is_some_and(|git| git.tmpfs_device == device)
    }

    /// Whether a change to `file`, or to its entry `name`, stays in the sandbox.
    pub(super) fn is_private_entry(&self, file: &PathFd, name: &[u8]) -> bool {
        let is_private = |guarded_dir: GuardedDirectory| {
            guarded_dir.class(name, abi::file::FileKind::Regular).is_private()
        };
        self.is_private(file.status.identity.device)
            || !name.is_empty() && self.guarded_directory(file).ok().flatten().is_some_and(is_private)
    }

    /// Tells the supervisor that a check is needed after the command. Call it before making the change.
    fn mark_needs_check(&self, git: &Git) {
        if !git.needs_check.swap(true, Relaxed) {
            self.notify(Notice::NeedsCheck);
        }
    }

    fn notify(&self, notice: Notice) {
        self.policy.git_listener.iter().for_each(|listener| listener(notice.clone()));
    }
}

impl GuardedDirectory<'_, '_> {
    fn mark_needs_check(&self) {
        self.server.mark_needs_check(self.git);
    }

    fn deny(&self, act: Action, name: &[u8], reason: &str) -> Errno {
        self.server.deny(
            act,
            self.directory.export,
            &super::resolve::join(self.directory.relative_path(), name),
            reason,
        )
    }

    fn is_private(&self, file: &PathFd) -> bool {
        file.status.identity.device == self.git.tmpfs_device
    }
}
