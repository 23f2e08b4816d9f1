//! rtnetlink's messages about routes.

use super::family_of;
use crate::net::device::{Interfaces, Route};
use crate::prelude::*;
use abi::netlink::{attribute::*, *};
use abi::raw::netlink::{RTM_F_CLONED, RTNH_F_LINKDOWN, RTNH_F_ONLINK};
use abi::socket::{AF_INET, AF_INET6};
use gofer_protocol::net::Cidr;
use std::net::IpAddr;

const LINK_SCOPE: u8 = 253;
/// `IP6_RT_PRIO_USER`
const IPV6_METRIC: u32 = 1024;
/// The attributes that a new route may have. Its metrics and its preference tune packets, and are not kept.
const KNOWN: [u16; 8] = [
    ROUTE_DESTINATION,
    ROUTE_LINK,
    ROUTE_GATEWAY,
    ROUTE_METRIC,
    ROUTE_SOURCE,
    ROUTE_METRICS,
    ROUTE_TABLE,
    ROUTE_PREFERENCE,
];

pub fn message(kind: u16, route: &Route, flags: u32) -> Message {
    let Cidr { address, prefix } = route.destination;
    let is_direct = route.kind == UNICAST_ROUTE && route.gateway.is_none() && flags & RTM_F_CLONED == 0;
    let fixed = RouteMessage {
        family: family_of(address),
        prefix,
        table: MAIN_TABLE,
        protocol: route.protocol,
        scope: if is_direct && address.is_ipv4() { LINK_SCOPE } else { 0 },
        kind: route.kind,
        flags,
        ..Default::default()
    };
    Message::new(kind, &fixed)
        .with(ROUTE_TABLE, &u32::from(MAIN_TABLE))
        .with_address(ROUTE_DESTINATION, (prefix > 0).then_some(address))
        .with_address(ROUTE_SOURCE, route.source)
        .with_address(ROUTE_GATEWAY, route.gateway)
        .with_some(ROUTE_LINK, Some(route.link).filter(|link| *link != 0))
        .with_some(ROUTE_METRIC, Some(route.metric).filter(|metric| *metric != 0))
}

pub fn listed(interfaces: &Interfaces, route: &Route) -> Message {
    let is_down = interfaces.link(route.link).is_ok_and(|link| !link.has_carrier);
    message(kind::NEW_ROUTE, route, if is_down { RTNH_F_LINKDOWN } else { 0 })
}

pub fn find(interfaces: &Interfaces, body: &[u8]) -> SysResult<Message> {
    let (_, attributes) = Attributes::after::<RouteMessage>(body).or_errno(EINVAL)?;
    let to = attributes.address(ROUTE_DESTINATION).or_errno(EINVAL)?;
    let path = interfaces.path_by(attributes.number(ROUTE_LINK).unwrap_or(0), to)?;
    let route = Route {
        destination: Cidr::single(to),
        kind: if path.is_local { LOCAL_ROUTE } else { UNICAST_ROUTE },
        link: path.link,
        gateway: path.gateway,
        source: Some(path.source).filter(|source| !source.is_unspecified()),
        metric: 0,
        protocol: 0,
        is_uplinks: false,
    };
    Ok(message(kind::NEW_ROUTE, &route, RTM_F_CLONED))
}

pub fn change(interfaces: &mut Interfaces, request: Header, body: &[u8]) -> SysResult<()> {
    let (fixed, attributes) = Attributes::after::<RouteMessage>(body).or_errno(EINVAL)?;
    let anywhere = match u16::from(fixed.family) {
        AF_INET => IpAddr::from([0u8; 4]),
        AF_INET6 => IpAddr::from([0u8; 16]),
        _ => return err(EOPNOTSUPP),
    };
    let is_plain = [0, MAIN_TABLE.into()]
        .contains(&attributes.number(ROUTE_TABLE).unwrap_or(fixed.table.into()))
        && (fixed.source_prefix, fixed.service) == (0, 0)
        && attributes.into_iter().all(|(kind, _)| KNOWN.contains(&kind));
    if !is_plain {
        return Err(unsupported("a route of another table, or with several hops", EOPNOTSUPP));
    }
    let address = |kind| attributes.address(kind).filter(|address| !address.is_unspecified());
    let mut route = Route {
        destination: Cidr { address: address(ROUTE_DESTINATION).unwrap_or(anywhere), prefix: fixed.prefix },
        kind: fixed.kind,
        link: attributes.number(ROUTE_LINK).unwrap_or(0),
        gateway: address(ROUTE_GATEWAY),
        source: address(ROUTE_SOURCE),
        metric: attributes.number(ROUTE_METRIC).unwrap_or(0),
        protocol: fixed.protocol,
        is_uplinks: false,
    };
    if request.kind == kind::DELETE_ROUTE {
        return interfaces.delete_route(route);
    }
    if anywhere.is_ipv6() && route.metric == 0 {
        route.metric = IPV6_METRIC;
    }
    interfaces.add_route(route, fixed.flags & RTNH_F_ONLINK != 0, request.flags)
}
