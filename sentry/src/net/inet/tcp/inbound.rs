//! Gives connections from outside the sandbox to its listeners.

use super::handshake::Handshake;
use crate::net::NetNamespace;
use crate::net::device::Hops;
use crate::net::inet::{EPHEMERAL_PORTS, address};
use crate::net::packet::{Packet, Tuple};
use crate::net::transit::Origin;
use crate::prelude::*;
use gofer_protocol::net::protocol::{Accepted, Transport};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

fn syn(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet::new(Tuple { transport: Transport::Tcp, from, to }, 0)
}

/// How a connection from outside enters the network. One to a published port comes by the uplink, from its gateway if
/// the client is on the host's loopback.
fn arrival(network: &NetNamespace, Accepted { mut from, mut to }: Accepted) -> Option<(Origin, Packet)> {
    let interfaces = network.interfaces();
    if to.ip().is_unspecified() {
        let mut routes = interfaces.routes().iter().filter(|route| route.is_uplinks);
        let gateway = routes.find_map(|route| route.gateway.filter(|it| it.is_ipv4() == from.is_ipv4()))?;
        to.set_ip(interfaces.path_to(gateway).ok()?.source);
        if from.ip().is_loopback() {
            from.set_ip(gateway);
        }
    }
    let path = interfaces.path_to(from.ip()).ok().filter(|_| from.is_ipv4() == to.is_ipv4())?;
    Some((if path.is_local { Origin::Socket(0) } else { Origin::Link(path.link) }, syn(from, to)))
}

impl Handshake {
    /// Gives the connection to the listener that NAT has sent it to.
    fn admit(self, stream: OwnedFd) -> SysResult<()> {
        self.listener().ok_or(ECONNREFUSED)?.offer_host_stream(
            stream,
            self.tuple.to,
            self.tuple.from,
            self.hops,
        )
    }
}

/// Gives a connection from outside to its listener. Without one, or if a guest's rule refuses it, it is closed.
pub fn admit(
    network: &Arc<NetNamespace>,
    accepted @ Accepted { from, to }: Accepted,
    stream: OwnedFd,
) -> SysResult<()> {
    let hops = match arrival(network, accepted)
        .map(|(origin, syn)| (Handshake::run(network, origin, syn), syn))
    {
        Some((Ok(handshake), syn)) if handshake.tuple.to != syn.tuple.to => return handshake.admit(stream),
        Some((Ok(handshake), _)) => handshake.hops,
        _ if network.netfilter.is_in_use() => return Err(ECONNREFUSED),
        _ => Default::default(),
    };
    let mut addresses = vec![to.ip()];
    if to.ip().is_unspecified() {
        // A published port leads to the guest's server, whichever address that has chosen.
        addresses = vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        addresses.extend(network.interfaces().addresses().map(|own| own.block.address));
    }
    let mut places = addresses.into_iter().map(|ip| SocketAddr::new(ip, to.port()));
    let found = places.find_map(|to| Some((to, network.inet.tcp.find(from, to, 0)?)));
    let (local, listener) = found.ok_or(ECONNREFUSED)?;
    let peer = if from.is_ipv4() == local.is_ipv4() {
        from
    } else {
        (address::loopback(local.ip()), from.port()).into()
    };
    listener.offer_host_stream(stream, local, peer, hops)
}

/// Gives the connection of a client of the supervisor's to its listener, to which it seems to come from the listener's own
/// address. Without `reaches_loopback`, a listener that is bound to a loopback address does not get it.
pub fn admit_client(
    network: &Arc<NetNamespace>,
    port: u16,
    reaches_loopback: bool,
    stream: OwnedFd,
) -> SysResult<()> {
    let mut addresses: Vec<IpAddr> = vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    addresses.extend(network.interfaces().addresses().map(|own| own.block.address));
    addresses.retain(|ip| reaches_loopback || !ip.is_loopback());
    let count = network.inet.client_connections.fetch_add(1, Relaxed);
    let from = EPHEMERAL_PORTS.start() + (count % EPHEMERAL_PORTS.len()) as u16;
    // A container engine may have published the port with NAT alone.
    if let Some(&ip) = addresses.iter().rfind(|ip| ip.is_ipv4() && !ip.is_unspecified())
        && network.netfilter.is_in_use()
        && let Ok(handshake) =
            Handshake::run(network, Origin::Socket(0), syn((ip, from).into(), (ip, port).into()))
        && handshake.tuple.to != (ip, port).into()
    {
        return handshake.admit(stream);
    }
    let find = |ip| Some((ip, network.inet.tcp.find((ip, from).into(), (ip, port).into(), 0)?));
    let (ip, listener) = addresses.into_iter().find_map(find).ok_or(ECONNREFUSED)?;
    let ip = if ip.is_unspecified() { address::loopback(ip) } else { ip };
    listener.offer_host_stream(stream, (ip, port).into(), (ip, from).into(), <[Hops; 2]>::default())
}
