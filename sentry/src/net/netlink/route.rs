//! `NETLINK_ROUTE`: links, addresses and routes.

use crate::net::NetNamespace;
use crate::net::interfaces::{Interfaces, LOOPBACK, QUEUE_LENGTH, scope_of};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::netlink::{attribute::*, *};
use abi::raw::netlink::{IFA_F_PERMANENT, RTM_F_CLONED, RTPROT_BOOT, RTPROT_KERNEL};
use abi::socket::{AF_INET, AF_INET6};
use gofer_protocol::net::{Cidr, Interface, InterfaceAddress, Route};
use std::net::IpAddr;

/// `RTMGRP_*`
const LINK_GROUP_BIT: u32 = 0x1;
const IPV4_ADDRESS_GROUP_BIT: u32 = 0x10;
const IPV6_ADDRESS_GROUP_BIT: u32 = 0x100;
const LINK_SCOPE: u8 = 253;

pub enum Reply {
    Done,
    One(Message),
    Dump(Vec<Message>),
}

fn family_of(address: IpAddr) -> u8 {
    (if address.is_ipv4() { AF_INET } else { AF_INET6 }) as u8
}

fn link_message(link: &Interface) -> Message {
    let fixed =
        LinkMessage { hardware: link.hardware, index: link.index, flags: link.flags, ..Default::default() };
    // `IF_OPER_*`: the loopback's is unknown while it is up.
    let state: u8 = match (link.flags & IFF_RUNNING != 0, link.index) {
        (false, _) => 2,
        (true, LOOPBACK) => 0,
        (true, _) => 6,
    };
    Message::new(kind::NEW_LINK, &fixed)
        .with_text(LINK_NAME, &link.name)
        .with(LINK_QUEUE_LENGTH, &QUEUE_LENGTH)
        .with(LINK_STATE, &state)
        .with(LINK_MODE, &0u8)
        .with(LINK_MTU, &link.mtu)
        .with(LINK_GROUP, &0u32)
        .with_text(LINK_DISCIPLINE, "noqueue")
        .with(LINK_ADDRESS, &link.hardware_address)
        .with(LINK_BROADCAST, &[if link.flags & IFF_BROADCAST != 0 { u8::MAX } else { 0 }; 6])
}

fn address_message(
    interfaces: &Interfaces,
    kind: u16,
    InterfaceAddress { link, block }: InterfaceAddress,
) -> Message {
    let (family, scope) = (family_of(block.address), scope_of(block.address));
    let fixed = AddressMessage { family, prefix: block.prefix, flags: IFA_F_PERMANENT as u8, scope, link };
    let mut message = Message::new(kind, &fixed).with_address(ADDRESS_PEER, Some(block.address));
    if let (true, Ok(link)) = (block.address.is_ipv4(), interfaces.link(link)) {
        message = message
            .with_address(ADDRESS_LOCAL, Some(block.address))
            .with_address(ADDRESS_BROADCAST, block.broadcast().filter(|_| link.flags & IFF_BROADCAST != 0))
            .with_text(ADDRESS_LABEL, &link.name);
    }
    message.with(ADDRESS_LIFETIMES, &[u32::MAX, u32::MAX, 0, 0])
}

fn route_message(route: &Route, fixed: RouteMessage) -> Message {
    let Cidr { address, prefix } = route.destination;
    let fixed = RouteMessage { family: family_of(address), prefix, table: MAIN_TABLE, ..fixed };
    let message = Message::new(kind::NEW_ROUTE, &fixed)
        .with(ROUTE_TABLE, &u32::from(MAIN_TABLE))
        .with_address(ROUTE_DESTINATION, (prefix > 0).then_some(address))
        .with_address(ROUTE_SOURCE, route.source)
        .with_address(ROUTE_GATEWAY, route.gateway)
        .with(ROUTE_LINK, &route.link);
    if route.metric == 0 { message } else { message.with(ROUTE_METRIC, &route.metric) }
}

fn listed_route(route: &Route) -> Message {
    let is_direct = route.gateway.is_none();
    let protocol = if is_direct { RTPROT_KERNEL } else { RTPROT_BOOT } as u8;
    let scope = if is_direct && route.destination.address.is_ipv4() { LINK_SCOPE } else { 0 };
    route_message(route, RouteMessage { protocol, scope, kind: UNICAST_ROUTE, ..Default::default() })
}

/// The announcements that lead from one state to the other, each with its group.
pub fn changes(before: &Interfaces, after: &Interfaces) -> Vec<(u32, Message)> {
    let is_changed = |link: &&Interface| {
        before.link(link.index).is_ok_and(|old| (old.flags, old.mtu) != (link.flags, link.mtu))
    };
    let mut messages: Vec<_> =
        after.links().filter(is_changed).map(|link| (LINK_GROUP_BIT, link_message(link))).collect();
    for (kind, with, without) in [(kind::DELETE_ADDRESS, before, after), (kind::NEW_ADDRESS, after, before)] {
        for own in with.addresses().filter(|own| !without.addresses().any(|other| other.block == own.block)) {
            let group =
                if own.block.address.is_ipv4() { IPV4_ADDRESS_GROUP_BIT } else { IPV6_ADDRESS_GROUP_BIT };
            messages.push((group, address_message(with, kind, own)));
        }
    }
    messages
}

fn dump(interfaces: &Interfaces, kind: u16, family: u8) -> SysResult<Vec<Message>> {
    let families = [AF_INET as u8, AF_INET6 as u8].into_iter().filter(|each| family == 0 || family == *each);
    Ok(match kind {
        kind::GET_LINK => interfaces.links().map(link_message).collect(),
        kind::GET_ADDRESS => families
            .flat_map(|family| {
                interfaces.addresses().filter(move |own| family_of(own.block.address) == family)
            })
            .map(|own| address_message(interfaces, kind::NEW_ADDRESS, own))
            .collect(),
        kind::GET_ROUTE => families
            .flat_map(|family| {
                interfaces.routes().iter().filter(move |route| family_of(route.destination.address) == family)
            })
            .map(listed_route)
            .collect(),
        // No packet is ever sent to one.
        kind::GET_NEIGHBOUR => Vec::new(),
        _ => return Err(unsupported("a kind of netlink dump", EOPNOTSUPP)),
    })
}

fn find_link<'a>(interfaces: &'a Interfaces, body: &[u8]) -> SysResult<&'a Interface> {
    let (fixed, attributes) = Attributes::after::<LinkMessage>(body).or_errno(EINVAL)?;
    match fixed.index {
        0 => interfaces.link_named(attributes.get(LINK_NAME).or_errno(EINVAL)?),
        index => interfaces.link(index),
    }
}

fn find_route(interfaces: &Interfaces, body: &[u8]) -> SysResult<Message> {
    let (_, attributes) = Attributes::after::<RouteMessage>(body).or_errno(EINVAL)?;
    let to = attributes.address(ROUTE_DESTINATION).or_errno(EINVAL)?;
    let path = interfaces.path_to(to)?;
    let gateway = path.route.and_then(|route| route.gateway);
    let route = Route {
        destination: Cidr::single(to),
        link: path.link,
        gateway,
        source: Some(path.source),
        metric: 0,
    };
    let kind = if path.route.is_some() { UNICAST_ROUTE } else { LOCAL_ROUTE };
    Ok(route_message(&route, RouteMessage { kind, flags: RTM_F_CLONED, ..Default::default() }))
}

fn change_link(interfaces: &mut Interfaces, request: Header, body: &[u8]) -> SysResult<()> {
    let is_new = |flags| request.kind == kind::NEW_LINK && request.flags & flags != 0;
    match find_link(interfaces, body) {
        Err(_) if is_new(flag::CREATE) => return Err(unsupported("making a network interface", EOPNOTSUPP)),
        Ok(_) if is_new(flag::EXCLUSIVE) => return err(EEXIST),
        link => interfaces.check_configurable(link?.index)?,
    }
    let (fixed, mut attributes) = Attributes::after::<LinkMessage>(body).or_errno(EINVAL)?;
    let (mtu, name) = (attributes.number(LINK_MTU), attributes.text(LINK_NAME));
    if name.is_some_and(|name| name != "lo")
        || attributes.any(|(kind, _)| ![LINK_NAME, LINK_MTU].contains(&kind))
    {
        return Err(unsupported("a change to a network interface", EOPNOTSUPP));
    }
    mtu.map(|mtu| interfaces.set_loopback_mtu(mtu)).transpose()?;
    // An empty mask stands for all the flags.
    if fixed.change & IFF_UP != 0 || fixed.change == 0 && fixed.flags != 0 {
        interfaces.set_loopback_up(fixed.flags & IFF_UP != 0);
    }
    Ok(())
}

fn change_address(interfaces: &mut Interfaces, request: Header, body: &[u8]) -> SysResult<()> {
    let (fixed, attributes) = Attributes::after::<AddressMessage>(body).or_errno(EINVAL)?;
    let address = attributes.address(ADDRESS_LOCAL).or(attributes.address(ADDRESS_PEER));
    let address = address.filter(|address| family_of(*address) == fixed.family).or_errno(EINVAL)?;
    interfaces.check_configurable(fixed.link)?;
    if request.kind == kind::DELETE_ADDRESS {
        return interfaces.remove_loopback_address(address);
    }
    match interfaces.add_loopback_address(Cidr { address, prefix: fixed.prefix }) {
        Err(EEXIST) if request.flags & (flag::REPLACE | flag::EXCLUSIVE) == flag::REPLACE => Ok(()),
        outcome => outcome,
    }
}

pub fn serve(task: &dyn VfsCaller, network: &NetNamespace, request: Header, body: &[u8]) -> SysResult<Reply> {
    // Kinds come in fours: new, delete, get and set.
    if request.kind % 4 != kind::GET_LINK % 4 {
        network.configure(task, |interfaces| match request.kind {
            kind::NEW_LINK | kind::SET_LINK => change_link(interfaces, request, body),
            kind::NEW_ADDRESS | kind::DELETE_ADDRESS => change_address(interfaces, request, body),
            _ => Err(unsupported("a kind of netlink request", EOPNOTSUPP)),
        })?;
        return Ok(Reply::Done);
    }
    let interfaces = network.current_interfaces();
    match (request.kind, body.first()) {
        (_, None) => Ok(Reply::Done),
        (_, Some(family)) if request.flags & flag::DUMP != 0 => {
            dump(&interfaces, request.kind, *family).map(Reply::Dump)
        }
        (kind::GET_LINK, _) => Ok(Reply::One(link_message(find_link(&interfaces, body)?))),
        (kind::GET_ROUTE, _) => find_route(&interfaces, body).map(Reply::One),
        _ => Err(unsupported("a kind of netlink request", EOPNOTSUPP)),
    }
}
