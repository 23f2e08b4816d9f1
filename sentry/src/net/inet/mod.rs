//! TCP, UDP and ping over IPv4 and IPv6. Within a network namespace they are queues in memory, with no packets. Traffic
//! that no local socket takes goes to the network gofer, if there is one.
//!
//! Addresses are kept with IPv4 in its own form, and mapped into IPv6 only on their way to the guest.

mod address;
mod checkpoint;
mod ports;
mod sockopts;
mod tcp;
mod udp;

pub use address::encode;
pub use checkpoint::{CursorsRecord, restore_socket};
pub use ports::EPHEMERAL_PORTS;
pub use tcp::{TCP_RECEIVE_BUFFER, TCP_SEND_BUFFER, admit, admit_client};

use super::{NetNamespace, Socket};
use crate::base::ObjectId;
use crate::net::NetCaller;
use crate::prelude::*;
use abi::socket::{AF_INET, SocketKind};
use gofer_protocol::net::protocol::Transport;
use hashbrown::HashMap;
use ports::Ports;
use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;

const ICMP: i32 = 1;
const TCP: i32 = 6;
const UDP: i32 = 17;
const ICMPV6: i32 = 58;
/// `IPPROTO_MAX`
const PROTOCOLS: i32 = 263;

/// What the sockets of one network share.
#[derive(Default)]
pub struct Domain {
    tcp: Arc<Ports<Arc<tcp::Listener>>>,
    udp: Arc<Ports<Weak<udp::UdpSocket>>>,
    /// Echo identifiers are handed out as ports are.
    ping: Arc<Ports<Weak<udp::UdpSocket>>>,
    /// How many sockets have joined each.
    channels: Mutex<HashMap<udp::Channel, usize>>,
    /// How many connections the supervisor's clients have made. It picks the port that each seems to come from.
    client_connections: AtomicUsize,
    /// Every socket that is not closed.
    sockets: Mutex<HashMap<ObjectId, Weak<dyn Listed>>>,
}

/// A line of /proc/net/tcp or a table like it.
pub struct Summary {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub state: u8,
    pub unsent: usize,
    pub unread: usize,
    pub uid: Uid,
    pub inode: u64,
}

trait Listed: Socket {
    /// `None` if the socket is not listed in that transport's table.
    fn summary(&self, transport: Transport) -> Option<Summary>;
}

impl Domain {
    fn list<T: Listed>(&self, socket: &Arc<T>) {
        self.sockets.lock().insert(socket.common().id, Arc::downgrade(socket) as _);
    }

    fn unlist<T: Listed>(&self, socket: &T) {
        self.sockets.lock().remove(&socket.common().id);
    }

    pub fn summaries(&self, transport: Transport, family: u16) -> Vec<Summary> {
        let sockets: Vec<_> = self.sockets.lock().values().filter_map(Weak::upgrade).collect();
        let of_family = sockets.iter().filter(|socket| socket.common().family == family);
        let mut rows: Vec<_> = of_family.filter_map(|socket| socket.summary(transport)).collect();
        rows.sort_by_key(|row| row.inode);
        rows
    }
}

pub fn create(
    task: &dyn NetCaller,
    family: u16,
    kind: Option<SocketKind>,
    protocol: i32,
) -> SysResult<Arc<dyn Socket>> {
    let echo = if family == AF_INET { ICMP } else { ICMPV6 };
    match (kind, protocol) {
        _ if !(0..PROTOCOLS).contains(&protocol) => err(EINVAL),
        (Some(SocketKind::Stream), 0 | TCP) => Ok(tcp::TcpSocket::create(task, family)?),
        (Some(SocketKind::Datagram), 0 | UDP) => {
            Ok(udp::UdpSocket::create(task, family, SocketKind::Datagram, UDP)?)
        }
        (Some(SocketKind::Datagram), _) if protocol == echo => {
            Ok(udp::UdpSocket::create(task, family, SocketKind::Datagram, echo)?)
        }
        (Some(SocketKind::Stream | SocketKind::Datagram), _) | (Some(SocketKind::Raw), 0) => {
            err(EPROTONOSUPPORT)
        }
        // BusyBox's ping needs a raw socket. This one carries only ICMP echoes, as a ping socket does.
        (Some(SocketKind::Raw), ICMP) if family == AF_INET && task.network().grants(task, Caps::NET_RAW) => {
            Ok(udp::UdpSocket::create(task, family, SocketKind::Raw, ICMP)?)
        }
        // Programs take this as the cue to try a ping socket.
        (Some(SocketKind::Raw), _) => Err(unsupported("raw sockets", EPERM)),
        _ => err(ESOCKTNOSUPPORT),
    }
}

impl NetNamespace {
    /// How a socket that is bound to `bound` reaches `to`, which loses its unspecified address if it has one.
    fn route(
        &self,
        bound: Option<std::net::IpAddr>,
        to: &mut SocketAddr,
    ) -> SysResult<super::interfaces::Path> {
        let bound = bound.filter(|bound| !bound.is_unspecified());
        if to.ip().is_unspecified() {
            to.set_ip(
                bound.filter(|bound| bound.is_ipv4() && to.is_ipv4()).unwrap_or(address::loopback(to.ip())),
            );
        }
        let known = self.interfaces().path_to(to.ip());
        let found = known.or_else(|_| self.current_interfaces().path_to(to.ip()));
        let mut path = found.inspect_err(|_| self.note_unreachable(*to))?;
        match bound {
            Some(bound) if bound.is_ipv4() != to.is_ipv4() => return err(ENETUNREACH),
            Some(bound) if bound.is_loopback() && path.route.is_some() => return err(EINVAL),
            Some(bound) => path.source = bound,
            None => {}
        }
        Ok(path)
    }
}
