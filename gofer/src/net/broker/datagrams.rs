//! UDP and ping. The host's sockets stay in the gofer, which checks the destination of every packet.

use super::firewall::{Handling, Recent};
use super::{Broker, Channel, canonical, host_socket, to_io};
use crate::net::protocol::{BindAddress, MAX_PACKET, Packet, Transport, channel};
use crate::net::resolver::MAX_DATAGRAM;
use crate::net::{Refusal, inspect};
use abi::errno::*;
use nix::sys::socket::{setsockopt, sockopt::Ipv4RecvErr, sockopt::Ipv6RecvErr};
use rustix::net::{RecvFlags, SendFlags, SocketType, ipproto, sockopt};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::Interest;
use tokio::net::UdpSocket;

const MAX_PEERS: usize = 1024;

/// Relays the packets of one guest socket.
struct DatagramRelay {
    broker: &'static Broker,
    transport: Transport,
    channel: Arc<Channel>,
    /// For IPv4 and for IPv6, each made at its first use.
    sockets: [Option<UdpSocket>; 2],
    /// The bound address, if the socket accepts packets from any peer.
    bind_address: Option<BindAddress>,
    /// The peers that the socket has sent to, and so accepts packets from.
    peers: Recent<SocketAddr, MAX_PEERS>,
    /// The address by which a restored guest knows each peer that has moved.
    old_addresses: HashMap<SocketAddr, SocketAddr>,
}

fn open(transport: Transport, like: SocketAddr) -> SysResult<UdpSocket> {
    let echo = if like.is_ipv4() { ipproto::ICMP } else { ipproto::ICMPV6 };
    let socket = host_socket(like, SocketType::DGRAM, (transport == Transport::Ping).then_some(echo))?;
    // A socket that is not connected hears of errors only if it asks.
    setsockopt(&socket, Ipv4RecvErr, &true)
        .and_then(|()| if like.is_ipv6() { setsockopt(&socket, Ipv6RecvErr, &true) } else { Ok(()) })
        .map_err(|error| Errno::from_raw(error as i32))?;
    sockopt::set_socket_broadcast(&socket, true)?;
    Ok(UdpSocket::from_std(socket.into())?)
}

fn open_at(bind_address: BindAddress) -> SysResult<UdpSocket> {
    let socket = open(Transport::Udp, bind_address.address)?;
    if bind_address.address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, !bind_address.is_dual)?;
    }
    rustix::net::bind(&socket, &bind_address.address)?;
    Ok(socket)
}

/// The next packet or error. For a socket that does not exist, none ever comes.
async fn receive(socket: &Option<UdpSocket>) -> std::io::Result<(Packet, Vec<u8>)> {
    let Some(socket) = socket else { return std::future::pending().await };
    let attempt = || {
        let mut buffer = [0; MAX_PACKET];
        let mut take = |flags| rustix::net::recvfrom(socket, &mut buffer, flags);
        let (error, (count, _, from)) = match take(RecvFlags::empty()) {
            Ok(packet) => (None, packet),
            // The entry in the socket's error queue says which peer the error is about.
            Err(error) => (
                Some(if error == rustix::io::Errno::AGAIN { EHOSTUNREACH } else { error.into() }.raw()),
                take(RecvFlags::ERRQUEUE)?,
            ),
        };
        let peer = from.and_then(|from| SocketAddr::try_from(from).ok()).ok_or(to_io(EPROTO))?;
        Ok((Packet { peer: canonical(peer), error }, buffer[..count].to_vec()))
    };
    socket.async_io(Interest::READABLE | Interest::ERROR, attempt).await
}

fn take_packet(channel: &Channel) -> std::io::Result<(Packet, Vec<u8>)> {
    channel::receive(&channel.0, &mut [0; MAX_PACKET])
        .map(|(packet, payload)| (packet, payload.to_vec()))
        .map_err(to_io)
}

impl Broker {
    pub(super) async fn exchange(
        &'static self,
        transport: Transport,
        bind_address: Option<BindAddress>,
    ) -> SysResult<OwnedFd> {
        let mut sockets = [None, None];
        match (transport, bind_address) {
            (Transport::Udp | Transport::Ping, None) => {}
            (Transport::Udp, Some(bind_address)) => {
                self.check_shared()?;
                self.firewall.check_bind_address(bind_address.address)?;
                let mut socket = open_at(bind_address);
                if matches!(socket, Err(EADDRINUSE)) {
                    // The port may be held by a relay that has not yet seen its channel close.
                    tokio::time::sleep(Duration::from_millis(1)).await;
                    socket = open_at(bind_address);
                }
                sockets[usize::from(bind_address.address.is_ipv6())] = Some(socket?);
            }
            _ => return Err(EINVAL),
        }
        let (channel, far) = Channel::new()?;
        let exchange = DatagramRelay {
            broker: self,
            transport,
            channel: Arc::new(channel),
            sockets,
            bind_address,
            peers: Recent::new(),
            old_addresses: HashMap::new(),
        };
        self.spawn(exchange.run()).and(Ok(far))
    }
}

impl DatagramRelay {
    async fn run(mut self) {
        loop {
            let incoming = tokio::select! {
                outgoing = self.channel.0.async_io(Interest::READABLE, || take_packet(&self.channel)) => {
                    let Ok((Packet { peer, .. }, payload)) = outgoing else { return };
                    if let Err(error) = self.send(canonical(peer), &payload).await {
                        self.channel.offer(Packet { peer, error: Some(error.raw()) }, &payload);
                    }
                    continue;
                }
                incoming = receive(&self.sockets[0]) => incoming,
                incoming = receive(&self.sockets[1]) => incoming,
            };
            if let Ok((packet, payload)) = incoming {
                self.deliver_to_guest(packet, &payload);
            }
            // A flood on one socket must not keep the thread from the others.
            tokio::task::consume_budget().await;
        }
    }

    fn deliver_to_guest(&self, packet: Packet, payload: &[u8]) {
        if !self.peers.members.contains(&packet.peer) {
            if self.bind_address.is_none() {
                return;
            }
            self.broker.firewall.note_inbound_peer(packet.peer);
        }
        let peer = self.old_addresses.get(&packet.peer).copied().unwrap_or(packet.peer);
        self.channel.offer(Packet { peer, ..packet }, payload);
    }

    async fn send(&mut self, mut to: SocketAddr, payload: &[u8]) -> SysResult<()> {
        let (firewall, given) = (&self.broker.firewall, to);
        if firewall.needs_lookup(to) {
            to = Box::pin(firewall.current_address(to)).await;
        }
        self.old_addresses.remove(&to);
        if to != given && self.old_addresses.len() < MAX_PEERS {
            self.old_addresses.insert(to, given);
        }
        match firewall.admit(self.transport, to)? {
            Handling::NameServer => {
                let (channel, query) =
                    (self.channel.clone(), payload[..payload.len().min(MAX_DATAGRAM)].to_vec());
                let answer = async move {
                    let response = firewall.look_up(&query, MAX_DATAGRAM).await;
                    response.inspect(|response| channel.offer(Packet { peer: to, error: None }, response))
                };
                return self.broker.spawn(answer).map(drop);
            }
            Handling::Inspected
                if inspect::opens_quic(payload, to.port()) && !firewall.allows_host(None, to) =>
            {
                return Err(firewall.refuse(&Refusal::Unchecked("QUIC", to)));
            }
            Handling::Inspected | Handling::Direct => _ = self.peers.insert(to),
        }
        if let (SocketAddr::V4(own), Some(BindAddress { is_dual: true, .. })) = (to, self.bind_address) {
            to = (own.ip().to_ipv6_mapped(), own.port()).into();
        }
        let socket = match &mut self.sockets[usize::from(to.is_ipv6())] {
            Some(socket) => socket,
            vacant => vacant.insert(open(self.transport, to)?),
        };
        // The first attempt may only report what became of an earlier packet, to another peer.
        let attempt = || rustix::net::sendto(&*socket, payload, SendFlags::empty(), &to);
        socket.async_io(Interest::WRITABLE, || Ok(attempt().or_else(|_| attempt())?)).await?;
        Ok(())
    }
}

impl Channel {
    /// As on any network, a packet is lost if the reader is behind.
    fn offer(&self, packet: Packet, payload: &[u8]) {
        let _ = channel::send(&self.0, &packet, payload, None);
    }
}
