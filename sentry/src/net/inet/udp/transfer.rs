//! Puts together what a socket sends: its addresses, its marks and its bytes.

use super::inbox::PacketInfo;
use super::{State, UdpSocket};
use crate::net::Outgoing;
use crate::net::device::Path;
use crate::net::inet::sockopts::{IP, IPV6, UDP_CORK, UDP_SEGMENT};
use crate::net::inet::{UDP, address};
use crate::net::options::parse;
use crate::prelude::*;
use abi::raw::net::*;
use abi::socket::{AF_INET, AF_UNSPEC, MessageFlags, Shutdown};
use gofer_protocol::net::protocol::Transport;
use std::net::{Ipv4Addr, SocketAddr};

/// The most that a packet of IPv4 and of IPv6 has room for.
const MAX_PAYLOAD: [usize; 2] = [65_507, 65_527];
/// `UDP_MAX_SEGMENTS`
const MAX_SEGMENTS: usize = 128;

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
        // It leaves by the link that has the socket's address.
        if let Some(source) =
            bound.filter(|_| to.ip() == Ipv4Addr::BROADCAST && self.common.is_on(SO_BROADCAST))
            && let Some(own) = self.common.network.interfaces().owner_of(source).filter(|_| source.is_ipv4())
        {
            return Ok(Path { source, link: own.link, gateway: None, is_local: false });
        }
        let path = self.common.route(bound, to)?;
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

    /// The size of the datagrams that a message is to be split into, or 0.
    fn segment_size(&self, message: &Outgoing<'_>) -> SysResult<usize> {
        let own = message.ancillary.others.iter().find(|other| other.0 == UDP);
        match own.filter(|_| self.transport == Transport::Udp) {
            None => Ok(self.common.setting(UDP, UDP_SEGMENT) as usize),
            Some((_, kind, size)) if *kind == UDP_SEGMENT as i32 && size.len() == 2 => {
                Ok(parse::<u16>(size)?.into())
            }
            Some(_) => err(EINVAL),
        }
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
            match self.segment_size(message)? {
                size if size == 0 || size >= bytes.len() => self.dispatch(packet_info, bytes)?,
                size if bytes.len() > size * MAX_SEGMENTS => return err(EINVAL),
                size => {
                    // Once one segment has gone, another's failure is a loss.
                    let mut outcomes =
                        bytes.chunks(size).map(|segment| self.dispatch(packet_info, segment.into()));
                    outcomes.next().transpose()?;
                    outcomes.for_each(drop);
                }
            }
        }
        message.data.advance(length);
        Ok(length)
    }
}
