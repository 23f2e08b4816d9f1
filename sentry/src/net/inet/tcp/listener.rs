//! A listening TCP socket's accept queue.

use super::outside::HostStream;
use super::{Connection, Status, Stream};
use crate::net::device::Hops;
use crate::net::mib::Event;
use crate::net::{Common, MAX_BACKLOG, Stack};
use crate::prelude::*;
use abi::poll::Events;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

/// How many may wait for room in a full backlog, where Linux would drop their packets until they give up.
const MAX_WAITING: usize = 4 * MAX_BACKLOG;

pub struct Listener {
    stack: &'static Stack,
    common: Arc<Common>,
    pub(super) backlog: Mutex<Backlog>,
}

pub(super) struct Backlog {
    pub(super) limit: usize,
    pub(super) open: VecDeque<Incoming>,
    pub(super) waiting: VecDeque<Incoming>,
    is_closed: bool,
}

pub struct Incoming {
    pub common: Arc<Common>,
    pub connection: Connection,
}

impl Listener {
    pub fn new(stack: &'static Stack, common: &Arc<Common>, limit: usize) -> Arc<Self> {
        let backlog = Backlog { limit, open: VecDeque::new(), waiting: VecDeque::new(), is_closed: false };
        Arc::new(Self { stack, common: common.clone(), backlog: backlog.into() })
    }

    /// The state of a socket that it will accept, which starts with the listener's options.
    pub fn clone_for_accept(&self) -> SysResult<Arc<Common>> {
        self.common.clone_for_accept().map(Arc::new)
    }

    pub fn offer(&self, incoming: Incoming) {
        let mut backlog = self.backlog.lock();
        if backlog.waiting.len() >= MAX_WAITING {
            backlog.waiting.retain(|waiting| waiting.connection.stream.status() != Status::Failed);
        }
        if backlog.is_closed || backlog.waiting.len() >= MAX_WAITING {
            return incoming.connection.stream.close(true);
        }
        let mib = &self.common.network.mib;
        [Event::TcpPassiveOpens, Event::TcpInSegments, Event::TcpOutSegments]
            .into_iter()
            .for_each(|event| mib.add(event, 1));
        mib.add(Event::TcpListenOverflows, usize::from(backlog.open.len() > backlog.limit));
        backlog.waiting.push_back(incoming);
        self.advance(&mut backlog);
    }

    /// `hops` are those from the client, and from the server.
    pub(super) fn offer_host_stream(
        &self,
        stream: OwnedFd,
        local: SocketAddr,
        peer: SocketAddr,
        [incoming, outgoing]: [Hops; 2],
    ) -> SysResult<()> {
        let common = self.clone_for_accept()?;
        let stream: Arc<dyn Stream> =
            HostStream::connected(self.stack, &common, stream, [outgoing, incoming])?;
        self.offer(Incoming { common, connection: Connection { stream, local, peer } });
        Ok(())
    }

    /// Establishes as many waiting connections as fit in the backlog. As in Linux, that is one more than the limit.
    fn advance(&self, backlog: &mut Backlog) {
        while backlog.open.len() <= backlog.limit
            && let Some(incoming) = backlog.waiting.pop_front()
        {
            if incoming.connection.stream.open() {
                backlog.open.push_back(incoming);
                self.common.queue.notify(Events::READABLE);
            }
        }
    }

    pub fn accept(&self) -> Option<Incoming> {
        let mut backlog = self.backlog.lock();
        backlog.open.pop_front().inspect(|_| self.advance(&mut backlog))
    }

    pub fn set_limit(&self, limit: usize) {
        let mut backlog = self.backlog.lock();
        backlog.limit = limit;
        self.advance(&mut backlog);
    }

    /// How many can be accepted, and the limit.
    pub fn queued(&self) -> (usize, usize) {
        let backlog = self.backlog.lock();
        (backlog.open.len(), backlog.limit)
    }

    pub fn close(&self) {
        let Backlog { open, waiting, is_closed, .. } = &mut *self.backlog.lock();
        *is_closed = true;
        open.drain(..).chain(waiting.drain(..)).for_each(|incoming| incoming.connection.stream.close(true));
    }
}
