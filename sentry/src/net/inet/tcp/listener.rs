//! A listening TCP socket's accept queue.

use super::outside::HostStream;
use super::{Connection, Status, Stream};
use crate::net::inet::{EPHEMERAL_PORTS, address};
use crate::net::{Common, MAX_BACKLOG, NetNamespace, Stack};
use crate::prelude::*;
use abi::poll::Events;
use gofer_protocol::net::protocol::Accepted;
use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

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
        backlog.waiting.push_back(incoming);
        self.advance(&mut backlog);
    }

    fn offer_host_stream(&self, stream: OwnedFd, local: SocketAddr, peer: SocketAddr) -> SysResult<()> {
        let common = self.clone_for_accept()?;
        let stream: Arc<dyn Stream> = HostStream::connected(self.stack, &common, stream)?;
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

/// Gives a connection from outside to its listener. Without one, it is closed.
pub fn admit(network: &NetNamespace, Accepted { from, to }: Accepted, stream: OwnedFd) {
    let mut addresses = vec![to.ip()];
    if to.ip().is_unspecified() {
        // A published port leads to the guest's server, whichever address that has chosen.
        addresses = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        addresses.extend(network.interfaces().addresses().map(|own| own.block.address));
    }
    let mut places = addresses.into_iter().map(|ip| SocketAddr::new(ip, to.port()));
    let Some((local, listener)) = places.find_map(|to| Some((to, network.inet.tcp.find(from, to)?))) else {
        return;
    };
    let peer = if from.is_ipv4() == local.is_ipv4() {
        from
    } else {
        (address::loopback(local.ip()), from.port()).into()
    };
    // If this fails, the peer sees its connection close.
    let _ = listener.offer_host_stream(stream, local, peer);
}

/// Gives the connection of a client of the supervisor's to its listener, to which it seems to come from the listener's own
/// address. Without `reaches_loopback`, a listener that is bound to a loopback address does not get it.
pub fn admit_client(
    network: &NetNamespace,
    port: u16,
    reaches_loopback: bool,
    stream: OwnedFd,
) -> SysResult<()> {
    let mut addresses: Vec<IpAddr> = vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    addresses.extend(network.interfaces().addresses().map(|own| own.block.address));
    let count = network.inet.client_connections.fetch_add(1, Relaxed);
    let from = EPHEMERAL_PORTS.start() + (count % EPHEMERAL_PORTS.len()) as u16;
    let find = |ip| Some((ip, network.inet.tcp.find((ip, from).into(), (ip, port).into())?));
    let found = addresses.into_iter().filter(|ip| reaches_loopback || !ip.is_loopback()).find_map(find);
    let (ip, listener) = found.ok_or(ECONNREFUSED)?;
    let ip = if ip.is_unspecified() { address::loopback(ip) } else { ip };
    listener.offer_host_stream(stream, (ip, port).into(), (ip, from).into())
}
