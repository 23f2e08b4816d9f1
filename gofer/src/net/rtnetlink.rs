//! Reads the interfaces, addresses and routes of the gofer's network namespace over rtnetlink.

use super::{Cidr, Interface, InterfaceAddress, Route, Topology};
use abi::errno::*;
use abi::netlink::{attribute::*, *};
use abi::socket::AF_INET;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

/// The largest datagram of a dump.
const MAX_DATAGRAM: usize = 32 << 10;
/// The most interfaces, addresses or routes, so that a description fits a socket's buffer. The widest routes are kept.
const MAX_ENTRIES: usize = 1024;
const LOOPBACK: u32 = 1;

/// A netlink socket, which must be made before the jail forbids that.
pub struct RouteSocket(OwnedFd);

impl RouteSocket {
    pub fn new() -> SysResult<Self> {
        Ok(Self(rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    pub fn set_loopback_up(&self) -> SysResult<()> {
        let change = LinkMessage { index: LOOPBACK, flags: IFF_UP, change: IFF_UP, ..Default::default() };
        self.exchange(Message::new(kind::SET_LINK, &change), flag::ACK, |_| None::<()>).map(drop)
    }

    /// Sends a request, and keeps what `parse` makes of each answer.
    fn exchange<T>(
        &self,
        request: Message,
        flags: u16,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> SysResult<Vec<T>> {
        rustix::io::write(&self.0, &request.finish(flag::REQUEST | flags, 0, 0))?;
        let (mut found, mut buffer) = (Vec::new(), Vec::with_capacity(MAX_DATAGRAM));
        loop {
            buffer.clear();
            rustix::io::read(&self.0, rustix::buffer::spare_capacity(&mut buffer))?;
            for (header, body) in messages(&buffer) {
                match (header.kind, Attributes::after::<i32>(body)) {
                    (kind::DONE | kind::ERROR, Some((error @ ..0, _))) => {
                        return Err(Errno::from_raw(-error));
                    }
                    (kind::DONE | kind::ERROR, _) => return Ok(found),
                    _ => found.extend(parse(body)),
                }
            }
        }
    }

    /// Those of every interface, the loopback included.
    pub fn addresses(&self) -> SysResult<Vec<InterfaceAddress>> {
        self.exchange(Message::new(kind::GET_ADDRESS, &AddressMessage::default()), flag::DUMP, address)
    }

    /// All but the loopback, of which the Sentry has its own.
    pub(super) fn topology(&self) -> SysResult<Topology> {
        let mut topology = Topology {
            links: self.exchange(Message::new(kind::GET_LINK, &LinkMessage::default()), flag::DUMP, link)?,
            addresses: self.addresses()?.into_iter().filter(|it| it.link != LOOPBACK).collect(),
            routes: self.exchange(
                Message::new(kind::GET_ROUTE, &RouteMessage::default()),
                flag::DUMP,
                route,
            )?,
        };
        topology.routes.sort_by_key(|route| route.destination.prefix);
        topology.routes.truncate(MAX_ENTRIES);
        topology.links.truncate(MAX_ENTRIES);
        topology.addresses.truncate(MAX_ENTRIES);
        Ok(topology)
    }
}

fn link(body: &[u8]) -> Option<Interface> {
    let (fixed, attributes) =
        Attributes::after::<LinkMessage>(body).filter(|(fixed, _)| fixed.index != LOOPBACK)?;
    Some(Interface {
        index: fixed.index,
        name: attributes.text(LINK_NAME)?.into(),
        flags: fixed.flags,
        hardware: fixed.hardware,
        hardware_address: attributes
            .get(LINK_ADDRESS)
            .and_then(|bytes| bytes.try_into().ok())
            .unwrap_or_default(),
        mtu: attributes.number(LINK_MTU)?,
    })
}

fn address(body: &[u8]) -> Option<InterfaceAddress> {
    let (fixed, attributes) = Attributes::after::<AddressMessage>(body)?;
    let address = attributes.address(ADDRESS_LOCAL).or(attributes.address(ADDRESS_PEER))?;
    Some(InterfaceAddress { link: fixed.link, block: Cidr { address, prefix: fixed.prefix } })
}

/// Routes of every table count, since rules that the guest is not shown may lead to any.
fn route(body: &[u8]) -> Option<Route> {
    let (fixed, attributes) =
        Attributes::after::<RouteMessage>(body).filter(|(fixed, _)| fixed.kind == UNICAST_ROUTE)?;
    let any: IpAddr = if u16::from(fixed.family) == AF_INET {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    // Of a route with several next hops, `struct rtnexthop` gives the first one's link.
    let first_hop = || Some(Attributes::after::<[u32; 2]>(attributes.get(ROUTE_HOPS)?)?.0[1]);
    Some(Route {
        destination: Cidr {
            address: attributes.address(ROUTE_DESTINATION).unwrap_or(any),
            prefix: fixed.prefix,
        },
        link: attributes.number(ROUTE_LINK).or_else(first_hop).filter(|link| *link != LOOPBACK)?,
        gateway: attributes.address(ROUTE_GATEWAY),
        source: attributes.address(ROUTE_SOURCE),
        metric: attributes.number(ROUTE_METRIC).unwrap_or(0),
    })
}
