//! The requests that save a sandbox. They take as long as the copying does, so no timeout applies.

use super::Client;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Forked, MAX_DESCRIPTORS, Request, Save};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

impl Client {
    fn ensure_saves(&self) -> Result<()> {
        let message = "an older release of cloison started this sandbox, and cannot save it";
        let saves = self.greeting().features.iter().any(|feature| feature == "snapshot");
        saves.then_some(()).ok_or_else(|| Error::new(ErrorKind::Incompatible, message))
    }

    /// Writes a snapshot to a directory that has none, and returns once that is synced.
    pub fn save(&self, directory: BorrowedFd<'_>, request: Save) -> Result<()> {
        self.ensure_saves()?;
        self.send(&Request::Save(request), &[directory])?.finish(None)
    }

    /// Writes a snapshot to unnamed files on the directory's file system, and returns those: the manifest, the state, the
    /// review if there is one, and the files of pages.
    pub fn fork(&self, directory: BorrowedFd<'_>) -> Result<(Forked, Vec<OwnedFd>)> {
        self.ensure_saves()?;
        let (socket, far_end) = UnixStream::pair()?;
        let forked = self.send(&Request::Fork, &[directory, far_end.as_fd()])?.finish(None)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let (mut control, flags) =
            (RecvAncillaryBuffer::new(&mut space), RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
        rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
        let rights =
            |message| if let RecvAncillaryMessage::ScmRights(fds) = message { Some(fds) } else { None };
        Ok((forked, control.drain().filter_map(rights).flatten().collect()))
    }
}
