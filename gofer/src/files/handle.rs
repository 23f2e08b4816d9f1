//! The `O_PATH` descriptor that pins a file during a request. After a copy-up it refers to the copy.

use abi::errno::*;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

pub struct Handle {
    found: OwnedFd,
    copy: OnceLock<OwnedFd>,
    pub side: Side,
}

/// Where a file was found.
pub enum Side {
    /// Not through a layer.
    Plain,
    /// In the upper tree, with the lower directory that it is merged with.
    Upper { lower: Option<OwnedFd> },
    /// In the lower tree, with the layer's count of copy-ups at the lookup.
    Lower { copies: u64 },
}

impl Handle {
    pub fn new(found: OwnedFd, side: Side) -> Self {
        Self { found, copy: OnceLock::new(), side }
    }

    /// Whether the descriptor refers to the host's file below a layer, and so is read-only.
    pub fn is_lower(&self) -> bool {
        matches!(self.side, Side::Lower { .. }) && self.copy.get().is_none()
    }

    pub fn is_replaced(&self) -> bool {
        self.copy.get().is_some()
    }

    pub fn lower(&self) -> Option<BorrowedFd<'_>> {
        match &self.side {
            Side::Plain => None,
            Side::Upper { lower } => lower.as_ref().map(AsFd::as_fd),
            Side::Lower { .. } => Some(self.found.as_fd()),
        }
    }

    /// A request copies a file at most once.
    pub fn replace(&self, copy: OwnedFd) {
        let _ = self.copy.set(copy);
    }

    pub fn try_clone(&self) -> SysResult<Self> {
        let side = match &self.side {
            Side::Plain => Side::Plain,
            Side::Upper { lower } => {
                Side::Upper { lower: lower.as_ref().map(OwnedFd::try_clone).transpose()? }
            }
            Side::Lower { copies } => Side::Lower { copies: *copies },
        };
        let copy = self.copy.get().map(OwnedFd::try_clone).transpose()?;
        Ok(Self { found: self.found.try_clone()?, copy: copy.map(Into::into).unwrap_or_default(), side })
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.copy.get().unwrap_or(&self.found).as_fd()
    }
}

impl From<OwnedFd> for Handle {
    fn from(fd: OwnedFd) -> Self {
        Self::new(fd, Side::Plain)
    }
}

impl From<Handle> for OwnedFd {
    fn from(handle: Handle) -> Self {
        handle.copy.into_inner().unwrap_or(handle.found)
    }
}
