//! Copies a file's owners and ACL, so that its copy grants nobody access that the file denies.
//!
//! The gofer's namespace may map no group but the caller's own, so a process outside it gives a copy its group and ACL.

use super::resolve::PathFd;
use abi::{errno::*, file::FileKind};
use rustix::fs;
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

/// Gives the second file the owners, ACL and security labels of the first.
pub type CopyAccess = Arc<dyn Fn([BorrowedFd<'_>; 2]) -> SysResult<KeptAccess> + Send + Sync>;

/// How much of a file's group and ACL its copy has kept.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum KeptAccess {
    All,
    /// The copy has another group.
    NoGroup,
    /// The copy lacks the file's ACL, which may have denied access to any user.
    NoAcl,
}

impl KeptAccess {
    /// Reduces `mode` so that the copy grants no access that the original denied.
    pub fn limit(self, mode: u32) -> u32 {
        match self {
            Self::All => mode,
            Self::NoGroup => (mode & !0o2077) | ((mode & (mode >> 3) & 0o7) * 0o11),
            Self::NoAcl => mode & !0o2077,
        }
    }
}

impl PathFd<'_> {
    /// Gives `copy` this file's owners and ACL, and returns the mode that is then safe for `copy`.
    pub(super) fn copy_access(&self, copy: BorrowedFd<'_>) -> SysResult<u32> {
        let (export, mode) = (self.export, self.export.permit_mode(self.status.mode, self.kind()));
        let Some(copy_access) = &export.copy_access else { return Ok(mode) };
        let kept = copy_access([self.fd.as_fd(), copy])?;
        // A layer copies each directory above a change, and `apply` would give the host's a narrower mode too. So a
        // directory's is narrowed only when it moves.
        Ok(if self.is(FileKind::Directory) { mode } else { kept.limit(mode) })
    }

    /// For a layer's copy of a directory that is about to move, and so to reach the host as a new one.
    pub(super) fn narrow_moved_directory(&self) -> SysResult<()> {
        let Some((copy_access, lower)) = self.export.copy_access.as_ref().zip(self.fd.lower()) else {
            return Ok(());
        };
        let mode = self.current_status()?.mode & 0o7777;
        let mode = copy_access([lower, self.fd.as_fd()])?.limit(mode);
        Ok(fs::chmodat(fs::CWD, self.path(), fs::Mode::from_raw_mode(mode), fs::AtFlags::empty())?)
    }
}
