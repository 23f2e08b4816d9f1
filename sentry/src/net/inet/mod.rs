//! TCP, UDP and ping over IPv4 and IPv6. Within the sandbox they are queues in memory, with no packets. Traffic
//! that leaves by the uplink, or that no socket on the loopback takes, goes to the network gofer if there is one.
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

use super::device::{LOOPBACK, Path};
use super::packet::{Packet, Tuple};
use super::{Common, Socket};
use crate::base::ObjectId;
use crate::net::NetCaller;
use crate::prelude::*;
use abi::socket::{AF_INET, SocketKind};
use gofer_protocol::net::protocol::Transport;
use hashbrown::HashMap;
use ports::Ports;
use std::net::{IpAddr, SocketAddr};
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

    pub fn raw_sockets(&self, family: u16) -> usize {
        let sockets: Vec<_> = self.sockets.lock().values().filter_map(Weak::upgrade).collect();
        sockets
            .iter()
            .filter(|it| (it.common().family, it.common().kind) == (family, SocketKind::Raw))
            .count()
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
            let (who, [first, last]) = (task.credentials(), *task.network().ping_groups.lock());
            if !who.groups.iter().chain([&who.gid.effective]).any(|gid| (first..=last).contains(gid)) {
                return err(EACCES);
            }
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

impl Common {
    /// The link that the socket must send to `to` by, or 0.
    fn chosen_link(&self, to: SocketAddr) -> u32 {
        Some(address::scope_id(to)).filter(|link| *link != 0).unwrap_or_else(|| self.bound_link())
    }

    fn packet(&self, transport: Transport, from: SocketAddr, to: SocketAddr, payload: usize) -> Packet {
        let mark = self.options.lock().mark as u32;
        Packet { mark, owner: Some(self.owner), ..Packet::new(Tuple { transport, from, to }, payload) }
    }

    /// How the socket, which is bound to `bound`, reaches `to`, which loses its unspecified address if it has one.
    fn route(&self, bound: Option<IpAddr>, to: &mut SocketAddr) -> SysResult<Path> {
        let (bound, network, link) =
            (bound.filter(|bound| !bound.is_unspecified()), &self.network, self.chosen_link(*to));
        if to.ip().is_unspecified() {
            to.set_ip(
                bound.filter(|bound| bound.is_ipv4() && to.is_ipv4()).unwrap_or(address::loopback(to.ip())),
            );
        }
        let known = network.interfaces().path_by(link, to.ip());
        let found = known.or_else(|_| network.current_interfaces().path_by(link, to.ip()));
        let mut path = found.inspect_err(|_| network.note_unreachable(*to))?;
        match bound {
            Some(bound) if bound.is_ipv4() != to.is_ipv4() => return err(ENETUNREACH),
            Some(bound) if bound.is_loopback() && !path.is_local && path.link != LOOPBACK => {
                return err(EINVAL);
            }
            Some(bound) => path.source = bound,
            None if path.source.is_unspecified() && path.link == LOOPBACK => {
                path.source = address::loopback(to.ip())
            }
            None if path.source.is_unspecified() => return err(EADDRNOTAVAIL),
            None => {}
        }
        Ok(path)
    }
}
