//! Takes a datagram where it goes: to sockets in the sandbox, to the gofer, or back to its sender as an error.

use super::inbox::PacketInfo;
use super::{State, UdpSocket, echo};
use crate::base::with_scratch;
use crate::net::NetNamespace;
use crate::net::device::LinkId;
use crate::net::inet::address;
use crate::net::inet::sockopts::{IP, IPV6};
use crate::net::mib::Event;
use crate::net::packet::{self, Tuple};
use crate::net::transit::{Fate, Origin, Transit};
use crate::net::uplink::Watched;
use crate::prelude::*;
use abi::poll::Events;
use abi::raw::net::{IP_RECVERR, IPV6_RECVERR};
use gofer_protocol::net::protocol::{
    BindAddress, MAX_PACKET, NAME_SERVER, Packet, Request, Transport, channel,
};
use std::net::{Ipv4Addr, SocketAddr};

/// How many peers a socket remembers its `Exit` to.
const MAX_EXITS: usize = 16;

/// How a packet left for the gofer, by which an answer finds its way back.
pub struct Exit {
    network: Arc<NetNamespace>,
    /// After NAT.
    from: SocketAddr,
    to: SocketAddr,
}

impl PacketInfo {
    /// As the receiver of `packet` sees it, who gets it by `link`.
    fn arrived(self, packet: &packet::Packet, link: u32) -> Self {
        let [from, to] = [packet.tuple.from, packet.tuple.to].map(|address| address::scoped(address, link));
        Self { from, to, link, marks: self.marks.map(|(_, class)| (packet.hops_left.into(), class)) }
    }
}

impl UdpSocket {
    /// How many of the bytes follow the transport's header.
    fn payload(&self, bytes: &[u8]) -> usize {
        bytes.len().saturating_sub(if self.transport == Transport::Ping { echo::HEADER } else { 0 })
    }

    /// Call it with no socket locked.
    pub(super) fn dispatch(&self, sent: PacketInfo, bytes: Vec<u8>) -> SysResult<()> {
        let (PacketInfo { from, to, link, marks }, network) = (sent, &self.common.network);
        let (back, is_ping) = (PacketInfo { from: to, to: from, ..sent }, self.transport == Transport::Ping);
        if is_ping {
            self.note_request(to, &bytes)?;
        }
        network.mib.note(if is_ping { Event::IcmpOutEchoes } else { Event::UdpOut }, to.is_ipv6());
        let mut transit = Transit::new(self.common.packet(self.transport, from, to, self.payload(&bytes)));
        transit.packet.hops_left = marks.map_or(packet::DEFAULT_HOPS, |(hops, _)| hops as u8);
        let is_on_link = to.ip().is_multicast() || to.ip() == Ipv4Addr::BROADCAST;
        let fate =
            transit.run(network, Origin::Socket(if is_on_link { link } else { self.common.chosen_link(to) }));
        let tuple = transit.packet.tuple;
        match fate {
            Fate::Forbidden => return err(EPERM),
            Fate::Lost => {}
            Fate::Refused(error) => self.report_send_error(&mut self.state.lock(), back, bytes, error),
            Fate::Delivered(far, link) if is_ping => self.echo(&far, link, transit, back, bytes),
            Fate::Delivered(far, link) => {
                if let Err(bytes) = Self::arrive(&far, sent.arrived(&transit.packet, link), bytes) {
                    return self.find_no_socket(&far, tuple, back, bytes);
                }
            }
            Fate::Flooded(link) => {
                self.loop_back(sent, &bytes);
                self.flood(link, transit.packet, sent, &bytes);
            }
            Fate::Uplink(exit, _) => {
                let has_arrived = self.loop_back(sent, &bytes);
                return self
                    .send_outside(&exit, tuple, &bytes)
                    .or_else(|error| has_arrived.then_some(()).ok_or(error));
            }
        }
        Ok(())
    }

    /// Gives a datagram to the sockets of a network that it is for. Returns it if it was for one, and there is none.
    fn arrive(network: &NetNamespace, info: PacketInfo, bytes: Vec<u8>) -> Result<(), Vec<u8>> {
        let PacketInfo { from, to, link, .. } = info;
        match Self::hearers(network, info) {
            Some(sockets) => sockets.iter().for_each(|socket| socket.deliver(info, bytes.clone())),
            None => match network.inet.udp.find(from, to, link).and_then(|socket| socket.upgrade()) {
                Some(socket) => socket.deliver(info, bytes),
                None => return Err(bytes),
            },
        }
        Ok(())
    }

    /// The sockets of a network that get a multicast or a broadcast. `None` for any other datagram.
    fn hearers(network: &NetNamespace, info: PacketInfo) -> Option<Vec<Arc<Self>>> {
        if info.to.ip().is_multicast() {
            return Some(Self::members(network, info));
        }
        let is_broadcast = network.interfaces().is_broadcast(info.to.ip());
        is_broadcast.then(|| {
            network
                .inet
                .udp
                .find_all(info.from, info.to, info.link)
                .iter()
                .filter_map(Weak::upgrade)
                .collect()
        })
    }

    /// Gives a multicast or a broadcast to the sockets of the sender's own network. False if it reaches none.
    fn loop_back(&self, info: PacketInfo, bytes: &[u8]) -> bool {
        let is_heard = self.transport == Transport::Udp
            && (!info.to.ip().is_multicast() || self.loops_back(info.to, info.link));
        let sockets =
            is_heard.then(|| Self::hearers(&self.common.network, info)).flatten().unwrap_or_default();
        sockets.iter().for_each(|socket| socket.deliver(info, bytes.into()));
        !sockets.is_empty()
    }

    /// Gives a multicast or a broadcast to the other networks on a link. As in Linux, they ignore an echo.
    fn flood(&self, index: u32, packet: packet::Packet, sent: PacketInfo, bytes: &[u8]) {
        let devices = self.stack.devices.read();
        let segment = devices.segment(LinkId { network: self.common.network.id, index }).into_iter();
        let neighbours: Vec<_> =
            segment.filter_map(|id| Some((devices.namespace(id.network)?, id.index))).collect();
        drop(devices);
        for (network, link) in neighbours.iter().filter(|_| self.transport == Transport::Udp) {
            let mut transit = Transit::new(packet::Packet { mark: 0, owner: None, ..packet });
            if let Fate::Delivered(network, link) = transit.run(network, Origin::Link(*link)) {
                let _ = Self::arrive(&network, sent.arrived(&transit.packet, link), bytes.into());
            }
        }
    }

    /// Has `far` answer an echo request that has come there by `link`.
    fn echo(&self, far: &Arc<NetNamespace>, link: u32, request: Transit, back: PacketInfo, bytes: Vec<u8>) {
        let (mut answer, is_ipv6) = (request.into_answer(), back.from.is_ipv6());
        far.mib.note(Event::IcmpInEchoes, is_ipv6);
        let origin = Origin::Socket(address::scope_id(address::scoped(answer.packet.tuple.to, link)));
        if let Fate::Delivered(near, link) = answer.run(far, origin)
            && Arc::ptr_eq(&near, &self.common.network)
        {
            let back = back.arrived(&answer.packet, link);
            let reply = self.finish_reply(&self.state.lock(), back, echo::reply_to(back.from, bytes));
            self.deliver(back, reply);
        }
    }

    /// Deals with a datagram for an address of `far` at which no socket has the port.
    fn find_no_socket(
        &self,
        far: &Arc<NetNamespace>,
        tuple: Tuple,
        back: PacketInfo,
        bytes: Vec<u8>,
    ) -> SysResult<()> {
        if let Some(uplink) = far.uplink.as_ref().filter(|_| tuple.to == NAME_SERVER && far.gofer().is_none())
        {
            uplink.refuse_lookup(&bytes).into_iter().for_each(|response| self.deliver(back, response));
            return Ok(());
        }
        match far.shares_with_host(tuple.to.ip()).then(|| self.send_outside(far, tuple, &bytes)) {
            Some(outcome @ (Ok(()) | Err(EAGAIN))) => return outcome,
            _ => far.mib.note(Event::UdpNoPorts, tuple.is_ipv6()),
        }
        self.report_send_error(&mut self.state.lock(), back, bytes, ECONNREFUSED);
        Ok(())
    }

    fn deliver(&self, packet_info: PacketInfo, bytes: Vec<u8>) {
        if self.queue(&mut self.state.lock(), packet_info, bytes) {
            self.common.queue.notify(Events::READABLE);
        }
    }

    /// False if the datagram was dropped.
    fn queue(&self, state: &mut State, packet_info: PacketInfo, bytes: Vec<u8>) -> bool {
        let is_queued = state.inbox.push(self.stack, &self.common, packet_info, bytes, None);
        let event = match self.transport {
            Transport::Ping => Event::IcmpInEchoReplies,
            _ if is_queued => Event::UdpIn,
            _ => Event::UdpBufferErrors,
        };
        self.common.network.mib.note(event, packet_info.from.is_ipv6());
        is_queued
    }

    /// Only a socket that is connected to that peer, or has asked for errors, hears of one.
    fn report_send_error(&self, state: &mut State, back: PacketInfo, bytes: Vec<u8>, error: Errno) {
        let (level, name) = if back.from.is_ipv4() { (IP, IP_RECVERR) } else { (IPV6, IPV6_RECVERR) };
        if self.common.setting(level, name) != 0 {
            state.inbox.push(self.stack, &self.common, back, bytes, Some(error));
        } else if state.connection.is_none_or(|connection| connection.peer != back.from) {
            return;
        }
        self.common.set_error(error);
        self.common.queue.notify(Events::ERR);
    }

    /// Opens its channel to the gofer of `exit`, which then accepts packets from any sender at `bind_address` if that is given.
    pub(super) fn open_channel(
        &self,
        exit: &NetNamespace,
        bind_address: Option<BindAddress>,
    ) -> SysResult<Watched> {
        let channel =
            exit.gofer().or_errno(ENETUNREACH)?.open(Request::OpenDatagram(self.transport, bind_address))?;
        Watched::new(channel, &self.common.queue, Events::empty())
    }

    fn send_outside(
        &self,
        exit: &Arc<NetNamespace>,
        Tuple { from, to, .. }: Tuple,
        bytes: &[u8],
    ) -> SysResult<()> {
        let gofer = exit.gofer().or_errno(ENETUNREACH)?;
        let state = &mut *self.state.lock();
        if state.permitted != Some(to) {
            gofer.ask(Request::CheckDestination(self.transport, to))?;
            state.permitted = Some(to);
        }
        state.exits.retain(|known| known.to != to);
        state.exits.truncate(MAX_EXITS - 1);
        state.exits.push_front(Exit { network: exit.clone(), from, to });
        let outside = match &mut state.outside {
            Some(outside) => outside,
            vacant => vacant.insert(self.open_channel(exit, None)?),
        };
        channel::send(&outside.fd, &Packet { peer: to, error: None }, bytes, None)
            .inspect_err(|_| outside.watch_writable())
    }

    /// Brings a packet from outside to this socket, back through any NAT. `None` if it is dropped on the way.
    fn let_in(&self, state: &State, from: SocketAddr, bytes: &[u8]) -> Option<PacketInfo> {
        let own = &self.common.network;
        // Any peer may answer a socket of another namespace where the last one would.
        let is_foreign =
            |exit: &&Exit| !Arc::ptr_eq(&exit.network, own) && exit.to.is_ipv6() == from.is_ipv6();
        let exit = state.exits.iter().find(|exit| exit.to == from).or(state.exits.iter().find(is_foreign));
        let entry = exit.map_or(own, |exit| &exit.network);
        let path = entry.interfaces().path_to(from.ip()).ok()?;
        let to = exit.map_or(SocketAddr::new(path.source, self.local(state).port()), |exit| exit.from);
        let packet = packet::Packet::new(Tuple { transport: self.transport, from, to }, self.payload(bytes));
        let mut transit = Transit::new(packet::Packet { is_answer: true, ..packet });
        let info = PacketInfo { from, to, link: path.link, marks: None };
        match transit.run(entry, if path.is_local { Origin::Socket(0) } else { Origin::Link(path.link) }) {
            Fate::Delivered(network, link) if Arc::ptr_eq(&network, own) => {
                Some(info.arrived(&transit.packet, link))
            }
            // Only this socket can answer from the host's port. Docker's proxy, which holds a published one, passes it on.
            Fate::Delivered(..) if Arc::ptr_eq(entry, own) => Some(info),
            _ => None,
        }
    }

    /// Takes what has come from outside until there is something to read. The rest waits in the channel.
    pub(super) fn fetch(&self, state: &mut State) {
        while state.inbox.datagrams.is_empty()
            && let Some(outside) = &state.outside
            && let Ok((Packet { peer, error }, mut bytes)) = with_scratch(MAX_PACKET, |scratch| {
                channel::receive(&outside.fd, scratch).map(|(packet, bytes)| (packet, bytes.to_vec()))
            })
        {
            let Some(packet_info) = self.let_in(state, peer, &bytes) else { continue };
            if let Some(error) = error {
                return self.report_send_error(state, packet_info, bytes, Errno::from_raw(error));
            }
            if self.transport == Transport::Ping {
                bytes = self.finish_reply(state, packet_info, bytes);
            }
            if state.connection.is_none_or(|connection| connection.peer == packet_info.from) {
                self.queue(state, packet_info, bytes);
            }
        }
    }
}
