//! Routes a datagram: to a socket in the same network namespace, to the gofer, or back to the sender as an error.

use super::inbox::PacketInfo;
use super::{State, UdpSocket, echo};
use crate::base::with_scratch;
use crate::net::Outgoing;
use crate::net::inet::sockopts::{IP, IPV6, UDP_CORK};
use crate::net::inet::{UDP, address};
use crate::net::interfaces::{LOOPBACK, Path};
use crate::net::options::parse;
use crate::net::uplink::Watched;
use crate::prelude::*;
use abi::poll::Events;
use abi::raw::net::*;
use abi::socket::{AF_INET, AF_UNSPEC, MessageFlags, Shutdown};
use gofer_protocol::net::protocol::{
    BindAddress, MAX_PACKET, NAME_SERVER, Packet, Request, Transport, channel,
};
use std::net::SocketAddr;

/// The most that a packet of IPv4 and of IPv6 has room for.
const MAX_PAYLOAD: [usize; 2] = [65_507, 65_527];

impl UdpSocket {
    /// Reads an address to send to, which on an IPv6 socket may be of either family.
    pub(super) fn destination(&self, bytes: &[u8]) -> SysResult<SocketAddr> {
        let family = if address::family_of(bytes)? == AF_INET { AF_INET } else { self.common.family };
        let to = address::decode_leniently(family, bytes)?;
        match to {
            _ if self.transport == Transport::Ping && to.is_ipv4() != (self.common.family == AF_INET) => {
                err(EINVAL)
            }
            _ if to.is_ipv4() && self.common.setting(IPV6, IPV6_V6ONLY) != 0 => err(ENETUNREACH),
            _ => Ok(to),
        }
    }

    pub(super) fn route(&self, state: &State, to: &mut SocketAddr) -> SysResult<Path> {
        let bound = state.binding.as_ref().map(|binding| binding.bind_address.address.ip());
        let bound = bound.filter(|bound| !bound.is_multicast());
        if to.ip().is_multicast()
            && let Some(path) = self.chosen_path(state, to.ip(), bound)
        {
            return Ok(path);
        }
        let path = self.common.network.route(bound, to)?;
        let is_broadcast = self.common.network.interfaces().is_broadcast(to.ip());
        if is_broadcast && !self.common.is_on(SO_BROADCAST) { err(EACCES) } else { Ok(path) }
    }

    /// The hop limit and the traffic class: the socket's, unless the message has its own.
    fn marks(&self, message: &Outgoing<'_>, to: SocketAddr) -> SysResult<(i32, i32)> {
        let (level, hop_option, hop_kind, class_kind) = match to {
            SocketAddr::V4(_) => (IP, IP_TTL, IP_TTL, IP_TOS),
            SocketAddr::V6(_) => (IPV6, IPV6_UNICAST_HOPS, IPV6_HOPLIMIT, IPV6_TCLASS),
        };
        let group_option = if level == IP { IP_MULTICAST_TTL } else { IPV6_MULTICAST_HOPS };
        let hop_option = if to.ip().is_multicast() { group_option } else { hop_option };
        let (mut hops, mut class) =
            (self.common.setting(level, hop_option), self.common.setting(level, class_kind));
        for (_, kind, data) in message.ancillary.others.iter().filter(|other| other.0 == level) {
            let mark = match *kind as u32 {
                kind if kind == hop_kind => &mut hops,
                kind if kind == class_kind => &mut class,
                kind if kind == if level == IP { IP_PKTINFO } else { IPV6_PKTINFO } => continue,
                _ => return err(EINVAL),
            };
            *mark = match (data.len(), parse(data)) {
                (1, _) if level == IP => data[0].into(),
                (4, Ok(-1)) if level == IPV6 => *mark,
                (4, Ok(value @ 0..=255)) => value,
                _ => return err(EINVAL),
            };
        }
        Ok((hops, class))
    }

    pub(super) fn send_datagram(&self, message: &mut Outgoing<'_>) -> SysResult<usize> {
        let length = message.data.remaining();
        if length > u16::MAX.into() {
            return err(EMSGSIZE);
        }
        if message.flags.contains(MessageFlags::OOB) {
            return err(EOPNOTSUPP);
        }
        let mut state = self.state.lock();
        let port = self.binding(&mut state).or_errno(EAGAIN)?.bind_address.address.port();
        let given =
            message.to.filter(|to| self.common.family == AF_INET || address::family_of(to) != Ok(AF_UNSPEC));
        let mut to = match (&state.corked, given) {
            (Some((packet_info, _)), _) => packet_info.to,
            (None, Some(given)) => match self.destination(given)? {
                to if self.transport == Transport::Ping => address::without_port(to),
                to if to.port() == 0 => return err(EINVAL),
                to => to,
            },
            (None, None) => state.connection.or_errno(EDESTADDRREQ)?.peer,
        };
        let (marks, path) = (self.marks(message, to)?, self.route(&state, &mut to)?);
        self.common.take_error()?;
        if state.shut.contains(Shutdown::WRITE) {
            return err(EPIPE);
        }
        let packet_info =
            PacketInfo { from: (path.source, port).into(), to, link: path.link, marks: Some(marks) };
        let (packet_info, mut bytes) = state.corked.take().unwrap_or((packet_info, Vec::new()));
        let start = bytes.len();
        if start + length > MAX_PAYLOAD[usize::from(to.is_ipv6())] {
            return err(EMSGSIZE);
        }
        bytes.resize(start + length, 0);
        if message.data.peek(&mut bytes[start..])? < length {
            return err(EFAULT);
        }
        let is_corked = message.flags.contains(MessageFlags::MORE) || self.common.setting(UDP, UDP_CORK) != 0;
        if is_corked && self.transport == Transport::Udp {
            state.corked = Some((packet_info, bytes));
        } else {
            drop(state);
            self.dispatch(packet_info, bytes)?;
        }
        message.data.advance(length);
        Ok(length)
    }

    /// Call it with no socket locked.
    pub(super) fn dispatch(&self, packet_info: PacketInfo, bytes: Vec<u8>) -> SysResult<()> {
        let (PacketInfo { from, to, .. }, network) = (packet_info, &self.common.network);
        let back = PacketInfo { from: to, to: from, ..packet_info };
        let is_local = network.interfaces().owner_of(to.ip()).is_some();
        if self.transport == Transport::Ping {
            self.note_request(to, &bytes)?;
            if is_local {
                let reply = self.finish_reply(&self.state.lock(), back, echo::reply_to(to, bytes));
                self.deliver(back, reply);
                return Ok(());
            }
        }
        if to.ip().is_multicast() && self.transport == Transport::Udp {
            let has_arrived = self.loop_back(packet_info, &bytes);
            let outside = if packet_info.link == LOOPBACK { Ok(()) } else { self.send_outside(to, &bytes) };
            return if has_arrived { Ok(()) } else { outside };
        }
        if !is_local {
            return self.send_outside(to, &bytes);
        }
        if network.interfaces().is_broadcast(to.ip()) {
            let receivers = network.inet.udp.find_all(from, to);
            receivers
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|socket| socket.deliver(packet_info, bytes.clone()));
        } else if let Some(receiver) = network.inet.udp.find(from, to).and_then(|socket| socket.upgrade()) {
            receiver.deliver(packet_info, bytes);
        } else if let Some(uplink) =
            network.uplink.as_ref().filter(|_| to == NAME_SERVER && network.gofer().is_none())
        {
            uplink.refuse_lookup(&bytes).into_iter().for_each(|response| self.deliver(back, response));
        } else {
            match self.send_outside(to, &bytes) {
                outcome @ (Ok(()) | Err(EAGAIN)) => return outcome,
                Err(_) => self.report_send_error(&mut self.state.lock(), back, bytes, ECONNREFUSED),
            }
        }
        Ok(())
    }

    pub(super) fn deliver(&self, packet_info: PacketInfo, bytes: Vec<u8>) {
        if self.state.lock().inbox.push(self.stack, &self.common, packet_info, bytes, None) {
            self.common.queue.notify(Events::READABLE);
        }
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

    /// Opens its channel to the gofer, which then accepts packets from any sender at `bind_address` if that is given.
    pub(super) fn open_channel(&self, bind_address: Option<BindAddress>) -> SysResult<Watched> {
        let channel = self
            .common
            .network
            .gofer()
            .or_errno(ENETUNREACH)?
            .open(Request::OpenDatagram(self.transport, bind_address))?;
        Watched::new(channel, &self.common.queue, Events::empty())
    }

    fn send_outside(&self, to: SocketAddr, bytes: &[u8]) -> SysResult<()> {
        let gofer = self.common.network.gofer().or_errno(ENETUNREACH)?;
        let state = &mut *self.state.lock();
        if state.permitted != Some(to) {
            gofer.ask(Request::CheckDestination(self.transport, to))?;
            state.permitted = Some(to);
        }
        let outside = match &mut state.outside {
            Some(outside) => outside,
            vacant => vacant.insert(self.open_channel(None)?),
        };
        channel::send(&outside.fd, &Packet { peer: to, error: None }, bytes, None)
            .inspect_err(|_| outside.watch_writable())
    }

    /// Takes what has come from outside until there is something to read. The rest waits in the channel.
    pub(super) fn fetch(&self, state: &mut State) {
        while state.inbox.datagrams.is_empty()
            && let Some(outside) = &state.outside
            && let Ok((Packet { peer, error }, mut bytes)) = with_scratch(MAX_PACKET, |scratch| {
                channel::receive(&outside.fd, scratch).map(|(packet, bytes)| (packet, bytes.to_vec()))
            })
        {
            let interfaces = self.common.network.interfaces();
            let Ok(path) = interfaces.path_to(peer.ip()) else { continue };
            drop(interfaces);
            let to = SocketAddr::new(path.source, self.local(state).port());
            let packet_info = PacketInfo { from: peer, to, link: path.link, marks: None };
            if let Some(error) = error {
                return self.report_send_error(state, packet_info, bytes, Errno::from_raw(error));
            }
            if self.transport == Transport::Ping {
                bytes = self.finish_reply(state, packet_info, bytes);
            }
            if state.connection.is_none_or(|connection| connection.peer == peer) {
                state.inbox.push(self.stack, &self.common, packet_info, bytes, None);
            }
        }
    }
}
