//! The socket on which files reach traced stubs. They all share it, so it carries one file at a time.

use abi::errno::*;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub struct FdSender {
    sender: async_lock::Mutex<OwnedFd>,
    receiver: OwnedFd,
}

/// Until it is dropped, nobody else can send.
pub struct SentFd<'a> {
    fd_sender: &'a FdSender,
    _turn: async_lock::MutexGuard<'a, OwnedFd>,
}

impl FdSender {
    pub fn new() -> SysResult<Self> {
        let (sender, receiver) =
            net::socketpair(AddressFamily::UNIX, net::SocketType::DGRAM, net::SocketFlags::CLOEXEC, None)?;
        Ok(Self { sender: sender.into(), receiver })
    }

    pub fn receiver(&self) -> BorrowedFd<'_> {
        self.receiver.as_fd()
    }

    pub(super) async fn send(&self, file: &OwnedFd) -> SysResult<SentFd<'_>> {
        let sender = self.sender.lock().await;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, files) = (SendAncillaryBuffer::new(&mut space), [file.as_fd()]);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&*sender, &[], &mut control, net::SendFlags::DONTWAIT | net::SendFlags::NOSIGNAL)?;
        Ok(SentFd { fd_sender: self, _turn: sender })
    }
}

impl Drop for SentFd<'_> {
    /// A file that its stub did not take must not reach the next one.
    fn drop(&mut self) {
        let _ = net::recvmsg(
            &self.fd_sender.receiver,
            &mut [],
            &mut RecvAncillaryBuffer::default(),
            RecvFlags::DONTWAIT,
        );
    }
}
