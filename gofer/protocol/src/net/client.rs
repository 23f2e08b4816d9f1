//! The Sentry's client of the network gofer.

use super::protocol::{Answer, Description, MAX_RESOLVED, Reply, Request, Resolved};
use crate::wire;
use abi::errno::*;
use parking_lot::Mutex;
use std::os::fd::{BorrowedFd, OwnedFd};

pub struct Client(Mutex<OwnedFd>);

impl Client {
    pub fn new(link: OwnedFd) -> Self {
        Self(Mutex::new(link))
    }

    fn call(&self, request: Request, fds: &[BorrowedFd<'_>]) -> SysResult<(Answer, Option<OwnedFd>)> {
        let link = self.0.lock();
        let exchange = wire::send(&*link, &request, fds).and_then(|()| wire::receive::<Reply>(&*link));
        let (reply, mut fds) = exchange.map_err(|_| ENETDOWN)?;
        Ok((reply.map_err(Errno::from_raw)?, fds.pop()))
    }

    pub fn describe(&self) -> SysResult<Description> {
        let (Answer::Description(description), _) = self.call(Request::Describe, &[])? else {
            return Err(EPROTO);
        };
        Ok(description)
    }

    pub fn list_resolved(&self) -> SysResult<Vec<Resolved>> {
        let mut all = Vec::new();
        loop {
            let (Answer::Resolved(part), _) = self.call(Request::ListResolved(all.len()), &[])? else {
                return Err(EPROTO);
            };
            if part.is_empty() {
                return Ok(all);
            }
            all.extend(part);
        }
    }

    pub fn restore_resolved(&self, all: &[Resolved]) -> SysResult<()> {
        all.chunks(MAX_RESOLVED).try_for_each(|part| self.ask(Request::RestoreResolved(part.into())))
    }

    /// Sends a request whose reply carries nothing.
    pub fn ask(&self, request: Request) -> SysResult<()> {
        self.call(request, &[]).map(drop)
    }

    pub fn reset_on_close(&self, stream: BorrowedFd<'_>) -> SysResult<()> {
        self.call(Request::ResetOnClose, &[stream]).map(drop)
    }

    /// Sends a request whose reply carries a channel.
    pub fn open(&self, request: Request) -> SysResult<OwnedFd> {
        self.call(request, &[])?.1.ok_or(ENOBUFS)
    }
}
