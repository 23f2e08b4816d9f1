//! Takes a packet from one network namespace to the next as Linux's IP layer would: through netfilter's hooks, by the
//! routes, and across veth pairs and bridges. Every datagram goes this way, but only the handshake of a TCP connection.

use super::NetNamespace;
use super::device::{Devices, Hops, Interfaces, LOOPBACK, Link, LinkId, LinkKind, Path, Setting};
use super::mib::Event;
use super::netfilter::{Conntrack, Hook, Pass, Stop};
use super::packet::{Packet, Tuple};
use crate::base::ObjectId;
use crate::prelude::*;
use abi::netlink::UNICAST_ROUTE;
use gofer_protocol::net::protocol::Transport;
use std::collections::BTreeMap;

/// Where a packet has ended.
pub enum Fate {
    /// It is for that namespace, and came in by that link.
    Delivered(Arc<NetNamespace>, u32),
    /// It has left that namespace by that link, which the gofer shows.
    Uplink(Arc<NetNamespace>, u32),
    /// It is a broadcast or a multicast, and has left by that link of the sender's.
    Flooded(u32),
    /// A rule of the sender's own namespace has dropped it.
    Forbidden,
    Lost,
    /// An ICMP error or a reset has come back.
    Refused(Errno),
}

impl From<Stop> for Fate {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Drop => Self::Lost,
            Stop::Reject(error) => Self::Refused(error),
        }
    }
}

/// How a packet comes to a namespace.
#[derive(Clone, Copy)]
pub enum Origin {
    /// From a socket there, to leave by this link unless it is 0.
    Socket(u32),
    Link(u32),
}

pub struct Transit {
    pub packet: Packet,
    pub hops: Hops,
    /// What each namespace tracks of a TCP handshake. No later packet needs it.
    handshake: BTreeMap<ObjectId, Conntrack>,
}

/// One namespace's part of a transit.
struct Visit<'a> {
    network: &'a Arc<NetNamespace>,
    interfaces: &'a Interfaces,
    packet: &'a mut Packet,
    hops: &'a mut Hops,
    /// `None` if the namespace has no rules.
    pass: Option<Pass<'a>>,
}

impl Transit {
    pub fn new(packet: Packet) -> Self {
        Self { packet, hops: Hops::default(), handshake: BTreeMap::new() }
    }

    /// That of the answer to the packet, from where it has ended.
    pub fn into_answer(self) -> Self {
        let packet =
            Packet { is_answer: true, ..Packet::new(self.packet.tuple.reversed(), self.packet.payload) };
        Self { packet, hops: Hops::default(), handshake: self.handshake }
    }

    /// Leaves the packet's addresses as its receiver sees them, and counts it on the links that it has crossed.
    pub fn run(&mut self, network: &Arc<NetNamespace>, origin: Origin) -> Fate {
        let devices = network.stack.devices.read();
        let (mut network, mut origin) = (network.clone(), origin);
        if let Origin::Link(index) = origin {
            let _ = devices.of(network.id).link(index).map(|link| self.hops.enter(link));
        }
        let fate = loop {
            match self.cross(&devices, &network, origin) {
                Ok(next) => (network, origin) = next,
                Err(fate) => break fate,
            }
        };
        self.hops.count(1, self.packet.length());
        fate
    }

    /// Takes the packet through one namespace, and returns the next.
    fn cross(
        &mut self,
        devices: &Devices,
        network: &Arc<NetNamespace>,
        origin: Origin,
    ) -> Result<(Arc<NetNamespace>, Origin), Fate> {
        let (interfaces, tuple) = (devices.of(network.id), self.packet.tuple);
        let pass = network.netfilter.ruleset_in_use().map(|ruleset| {
            let handshake =
                (tuple.transport == Transport::Tcp).then(|| self.handshake.entry(network.id).or_default());
            Pass::new(network, interfaces, ruleset, handshake, tuple)
        });
        let mut visit = Visit { network, interfaces, packet: &mut self.packet, hops: &mut self.hops, pass };
        let path = match origin {
            Origin::Socket(link) => visit.output(link)?,
            Origin::Link(link) => visit.input(link)?,
        };
        let link = visit.leave(path, matches!(origin, Origin::Socket(_)))?;
        let (from, to) = (LinkId { network: network.id, index: link }, self.packet.tuple.to.ip());
        let next = devices.neighbour(from, path.gateway.unwrap_or(to), &mut self.hops);
        let next = next.and_then(|next| Some((devices.namespace(next.network)?, Origin::Link(next.index))));
        (self.packet.mark, self.packet.owner) = (0, None);
        next.ok_or(Fate::Refused(EHOSTUNREACH))
    }
}

impl<'a> Visit<'a> {
    fn link(&self, index: u32) -> Result<&'a Link, Fate> {
        self.interfaces.link(index).map_err(|_| Fate::Lost)
    }

    fn hook(&mut self, hook: Hook, input: Option<&Link>, output: Option<(&Link, Path)>) -> Result<(), Stop> {
        self.pass.as_mut().map_or(Ok(()), |pass| pass.hook(hook, self.packet, input, output))
    }

    /// Whether the packet has an address of 127.0.0.0/8 or ::1 on a link that may not carry one.
    fn is_martian(&self, link: u32) -> bool {
        let Tuple { from, to, .. } = self.packet.tuple;
        let is_allowed =
            || to.is_ipv4() && self.interfaces.effective_setting(link, Setting::RouteLocalnet) != 0;
        link != LOOPBACK && (from.ip().is_loopback() || to.ip().is_loopback()) && !is_allowed()
    }

    fn fails_reverse_path(&self, link: u32) -> bool {
        let from = self.packet.tuple.from.ip();
        match self.interfaces.effective_setting(link, Setting::RpFilter) {
            _ if from.is_ipv6() || from.is_unspecified() => false,
            ..=0 => false,
            1 => !self.interfaces.path_to(from).is_ok_and(|path| path.link == link),
            _ => self.interfaces.path_to(from).is_err(),
        }
    }

    /// Routes a packet from a socket.
    fn output(&mut self, link: u32) -> Result<Path, Fate> {
        let to = self.packet.tuple.to.ip();
        let path = self.interfaces.path_by(link, to).map_err(Fate::Refused)?;
        match self.hook(Hook::Output, None, Some((self.link(path.link)?, path))) {
            Err(Stop::Drop) => Err(Fate::Forbidden),
            Err(stop) => Err(stop.into()),
            Ok(()) if self.packet.tuple.to.ip() == to => Ok(path),
            Ok(()) => self.interfaces.path_by(link, self.packet.tuple.to.ip()).map_err(Fate::Refused),
        }
    }

    /// Delivers a packet from a link, or routes it to be forwarded.
    fn input(&mut self, index: u32) -> Result<Path, Fate> {
        let link = self.link(index)?;
        self.hook(Hook::Prerouting, Some(link), None)?;
        if !link.is_uplink()
            && index != LOOPBACK
            && (self.is_martian(index) || self.fails_reverse_path(index))
        {
            return Err(Fate::Lost);
        }
        let to = self.packet.tuple.to.ip();
        if self.interfaces.type_of(to) != UNICAST_ROUTE {
            self.hook(Hook::Input, Some(link), None)?;
            // Linux takes a packet from within for one that came by the link that has its address.
            let owner = self.interfaces.owner_of(to).filter(|_| index == LOOPBACK);
            return Err(Fate::Delivered(self.network.clone(), owner.map_or(index, |own| own.link)));
        }
        if index == LOOPBACK || !self.interfaces.forwards(index, to) {
            return Err(Fate::Lost);
        }
        let path = self.interfaces.path_to(to).map_err(|error| match error {
            EINVAL => Fate::Lost,
            ENETUNREACH => Fate::Refused(ENETUNREACH),
            _ => Fate::Refused(EHOSTUNREACH),
        });
        let path = path.inspect_err(|_| self.network.note_unreachable(self.packet.tuple.to))?;
        if self.packet.hops_left <= 1 {
            return Err(Fate::Refused(EHOSTUNREACH));
        }
        self.packet.hops_left -= 1;
        self.hook(Hook::Forward, Some(link), Some((self.link(path.link)?, path)))?;
        self.network.mib.add(Event::IpForwarded, usize::from(to.is_ipv4()));
        Ok(path)
    }

    /// Sends the packet on its path. Returns the link if it leads to a neighbour.
    fn leave(&mut self, path: Path, is_own: bool) -> Result<u32, Fate> {
        let link = self.link(path.link)?;
        if self.is_martian(link.index) {
            return Err(Fate::Lost);
        }
        match self.hook(Hook::Postrouting, None, Some((link, path))) {
            Err(Stop::Drop) if is_own => return Err(Fate::Forbidden),
            outcome => outcome?,
        }
        let is_flooded =
            !path.is_local && self.interfaces.type_of(self.packet.tuple.to.ip()) != UNICAST_ROUTE;
        if matches!(link.kind, LinkKind::Veth(_) | LinkKind::Bridge) && !is_flooded {
            return Ok(link.index);
        }
        self.hops.leave(link);
        Err(match link.kind {
            LinkKind::Uplink(_) => Fate::Uplink(self.network.clone(), link.index),
            _ if is_flooded => Fate::Flooded(link.index),
            LinkKind::Loopback => {
                self.hops.enter(link);
                self.input(LOOPBACK).err().unwrap_or(Fate::Lost)
            }
            _ => Fate::Lost,
        })
    }
}
