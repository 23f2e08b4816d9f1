//! The socket on which files reach traced stubs. They all share it, so it carries one file at a time.

use abi::errno::*;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub struct Courier {
    sender: async_lock::Mutex<OwnedFd>,
    receiver: OwnedFd,
}

/// Until it is dropped, nobody else can send.
pub struct Delivery<'a> {
    courier: &'a Courier,
    _turn: async_lock::MutexGuard<'a, OwnedFd>,
}

impl Courier {
    pub fn new() -> SysResult<Self> {
        let (sender, receiver) =
            net::socketpair(AddressFamily::UNIX, net::SocketType::DGRAM, net::SocketFlags::CLOEXEC, None)?;
        Ok(Self { sender: sender.into(), receiver })
    }

    pub fn receiver(&self) -> BorrowedFd<'_> {
        self.receiver.as_fd()
    }

    pub(super) async fn send(&self, file: &OwnedFd) -> SysResult<Delivery<'_>> {
        let sender = self.sender.lock().await;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, files) = (SendAncillaryBuffer::new(&mut space), [file.as_fd()]);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&*sender, &[], &mut control, net::SendFlags::DONTWAIT | net::SendFlags::NOSIGNAL)?;
        Ok(Delivery { courier: self, _turn: sender })
    }
}

impl Drop for Delivery<'_> {
    /// A file that its stub did not take must not reach the next one.
    fn drop(&mut self) {
        let _ = net::recvmsg(
            &self.courier.receiver,
            &mut [],
            &mut RecvAncillaryBuffer::default(),
            RecvFlags::DONTWAIT,
        );
    }
}
