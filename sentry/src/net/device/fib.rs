//! The main routing table of one network namespace. There are no other tables, and no policy rules.

use super::interfaces::{Interfaces, MAX_ENTRIES};
use super::link::LOOPBACK;
use crate::prelude::*;
use abi::netlink::*;
use abi::raw::netlink::{RTPROT_BOOT, RTPROT_KERNEL};
use gofer_protocol::net::Cidr;
use std::net::{IpAddr, Ipv4Addr};

/// `IP6_RT_PRIO_ADDRCONF`
const IPV6_SUBNET_METRIC: u32 = 256;

#[derive(Clone, Copy, PartialEq)]
pub struct Route {
    pub destination: Cidr,
    /// `RTN_*`
    pub kind: u8,
    /// 0 unless it is a unicast route.
    pub link: u32,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub metric: u32,
    /// `RTPROT_*`: who made it.
    pub protocol: u8,
    /// The gofer shows it, so it is not the guest's to change.
    pub is_uplinks: bool,
}

/// How to reach an address.
#[derive(Clone, Copy)]
pub struct Path {
    pub source: IpAddr,
    pub link: u32,
    pub gateway: Option<IpAddr>,
    /// The address is this network's own.
    pub is_local: bool,
}

impl Route {
    pub(super) fn to_subnet(link: u32, block: Cidr) -> Self {
        let is_ipv4 = block.address.is_ipv4();
        Self {
            destination: block.network(),
            kind: UNICAST_ROUTE,
            link,
            gateway: None,
            source: is_ipv4.then_some(block.address),
            metric: if is_ipv4 { 0 } else { IPV6_SUBNET_METRIC },
            protocol: RTPROT_KERNEL as u8,
            is_uplinks: false,
        }
    }

    pub(super) fn is_well_formed(&self) -> bool {
        let Cidr { address, prefix } = self.destination;
        prefix <= Cidr::single(address).prefix
            && [self.gateway, self.source].iter().flatten().all(|it| it.is_ipv4() == address.is_ipv4())
    }

    pub(super) fn of_uplink(link: u32, shown: gofer_protocol::net::Route) -> Self {
        let gofer_protocol::net::Route { destination, gateway, source, metric, .. } = shown;
        let protocol = if gateway.is_none() { RTPROT_KERNEL } else { RTPROT_BOOT } as u8;
        Self { destination, kind: UNICAST_ROUTE, link, gateway, source, metric, protocol, is_uplinks: true }
    }
}

/// `RT_SCOPE_*`
pub fn scope_of(address: IpAddr) -> u8 {
    match address {
        _ if address.is_loopback() => 254,
        IpAddr::V6(address) if address.is_unicast_link_local() => 253,
        _ => 0,
    }
}

impl Interfaces {
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// Deletes the guest's routes whose source is no longer an address of this network's.
    pub(super) fn prune_routes(&mut self) {
        let mut routes = std::mem::take(&mut self.routes);
        routes.retain(|route| route.is_uplinks || route.source.is_none_or(|it| self.owner_of(it).is_some()));
        self.routes = routes;
    }

    /// The most specific of the routes to `address` that `is_usable` accepts. Among equals it is the first.
    fn best_route(&self, address: IpAddr, is_usable: impl Fn(&Route) -> bool) -> Option<&Route> {
        let routes =
            self.routes.iter().filter(|route| is_usable(route) && route.destination.contains(address));
        routes.min_by_key(|route| (!route.destination.prefix, route.metric))
    }

    /// The address to send from by `link` to its neighbour `next_hop`. It is unspecified if there is none.
    pub fn source_for(&self, link: u32, next_hop: IpAddr, to: IpAddr) -> IpAddr {
        let usable = self.addresses().filter(|own| {
            own.block.address.is_ipv4() == to.is_ipv4() && (own.link == link || own.scope == 0)
        });
        let best = usable
            .min_by_key(|own| (own.scope != scope_of(to), own.link != link, !own.block.contains(next_hop)));
        let none = if to.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0u8; 16]) };
        best.map_or(none, |own| own.block.address)
    }

    pub fn path_to(&self, address: IpAddr) -> SysResult<Path> {
        self.path_by(0, address)
    }

    /// Like `path_to`, by one link unless that is 0.
    pub fn path_by(&self, link: u32, address: IpAddr) -> SysResult<Path> {
        if let Some(own) = self.owner_of(address).filter(|own| [0, LOOPBACK, own.link].contains(&link)) {
            let path = Path { source: own.block.address, link: LOOPBACK, gateway: None, is_local: true };
            return if self.link(LOOPBACK)?.is_up() { Ok(path) } else { err(ENETUNREACH) };
        }
        let is_on_link = address.is_multicast() || address == Ipv4Addr::BROADCAST;
        let route = self.best_route(address, |route| link == 0 || route.link == link && !is_on_link);
        let (link, gateway, source) = match route {
            Some(route) if route.kind == UNICAST_ROUTE => (route.link, route.gateway, route.source),
            Some(route) if route.kind == UNREACHABLE_ROUTE => return err(EHOSTUNREACH),
            Some(route) if route.kind == PROHIBIT_ROUTE => return err(EACCES),
            Some(_) => return err(EINVAL),
            // IPv4 takes an address for a neighbour on a link that was asked for.
            None if (is_on_link || address.is_ipv4()) && self.link(link).is_ok_and(|link| link.is_up()) => {
                (link, None, None)
            }
            None => return err(ENETUNREACH),
        };
        let source = source.unwrap_or_else(|| self.source_for(link, gateway.unwrap_or(address), address));
        Ok(Path { source, link, gateway, is_local: false })
    }

    /// `RTN_*`
    pub fn type_of(&self, address: IpAddr) -> u8 {
        match address {
            _ if address.is_multicast() => MULTICAST_ROUTE,
            _ if self.is_broadcast(address) => BROADCAST_ROUTE,
            _ if self.owner_of(address).is_some() => LOCAL_ROUTE,
            _ => UNICAST_ROUTE,
        }
    }

    /// Checks a new route, and finds its link if it has none. `is_on_link` vouches for its gateway.
    fn complete(&self, route: &mut Route, is_on_link: bool) -> SysResult<()> {
        let address = route.destination.address;
        let is_valid = route.is_well_formed()
            && (address.is_ipv6() || route.destination == route.destination.network())
            && route.source.is_none_or(|source| self.owner_of(source).is_some());
        route.destination = Some(route.destination.network()).filter(|_| is_valid).or_errno(EINVAL)?;
        match route.kind {
            UNICAST_ROUTE => {}
            BLACKHOLE_ROUTE | UNREACHABLE_ROUTE | PROHIBIT_ROUTE => {
                return if route.link == 0 && route.gateway.is_none() { Ok(()) } else { err(EINVAL) };
            }
            _ => return Err(unsupported("a type of route", EOPNOTSUPP)),
        }
        let is_neighbour = |gateway: &IpAddr| is_on_link || route.link != 0 && scope_of(*gateway) == 253;
        if let Some(gateway) = route.gateway.filter(|gateway| !is_neighbour(gateway)) {
            let is_direct = |other: &Route| {
                other.kind == UNICAST_ROUTE
                    && other.gateway.is_none()
                    && [0, other.link].contains(&route.link)
            };
            let direct = self.best_route(gateway, is_direct).map(|other| other.link);
            let own = self.owner_of(gateway).map(|own| own.link).filter(|_| address.is_ipv4());
            route.link =
                direct.or(own).or_errno(if address.is_ipv4() { ENETUNREACH } else { EHOSTUNREACH })?;
        }
        if self.link(route.link)?.is_up() { Ok(()) } else { err(ENETDOWN) }
    }

    /// `flags` are those of the netlink request.
    pub fn add_route(&mut self, mut route: Route, is_on_link: bool, flags: u16) -> SysResult<()> {
        self.complete(&mut route, is_on_link)?;
        let is_rival = |other: &Route| (other.destination, other.metric) == (route.destination, route.metric);
        match self.routes.iter().position(is_rival) {
            Some(_) if flags & flag::EXCLUSIVE != 0 => return err(EEXIST),
            Some(place) if flags & flag::REPLACE != 0 => {
                *Some(&mut self.routes[place]).filter(|old| !old.is_uplinks).or_errno(EPERM)? = route
            }
            Some(_) if self.routes.contains(&route) => return err(EEXIST),
            _ if flags & flag::CREATE == 0 => return err(ENOENT),
            _ if self.routes.len() >= MAX_ENTRIES => return err(ENOBUFS),
            Some(place) if flags & flag::APPEND == 0 => self.routes.insert(place, route),
            _ => self.routes.push(route),
        }
        Ok(())
    }

    /// Deletes the first route that has all that `like` gives.
    pub fn delete_route(&mut self, like: Route) -> SysResult<()> {
        let is_meant = |route: &Route| {
            route.destination == like.destination.network()
                && [0, route.kind].contains(&like.kind)
                && [0, route.link].contains(&like.link)
                && [0, route.metric].contains(&like.metric)
                && [0, route.protocol].contains(&like.protocol)
                && [None, route.gateway].contains(&like.gateway)
                && [None, route.source].contains(&like.source)
        };
        let place = self.routes.iter().position(is_meant).or_errno(ESRCH)?;
        if self.routes[place].is_uplinks {
            return err(EPERM);
        }
        self.routes.remove(place);
        Ok(())
    }
}
