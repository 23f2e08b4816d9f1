//! `NETLINK_ROUTE`: links, addresses and routes.

mod address;
mod fib;
mod link;

use super::{Reply, Sender};
use crate::net::device::{Devices, Interfaces};
use crate::net::{NamespaceName, NetNamespace};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::netlink::{attribute::*, *};
use abi::socket::{AF_INET, AF_INET6};
use std::net::IpAddr;

/// `RTMGRP_*`. Those of addresses and routes are for IPv4, and IPv6's lie four bits higher.
const LINK_GROUP_BIT: u32 = 0x1;
const ADDRESS_GROUP_BIT: u32 = 0x10;
const ROUTE_GROUP_BIT: u32 = 0x40;
const AF_BRIDGE: u8 = 7;

fn family_of(address: IpAddr) -> u8 {
    (if address.is_ipv4() { AF_INET } else { AF_INET6 }) as u8
}

/// The id by which other namespaces know this one. Linux gives one on demand; here it follows from the inode number.
fn nsid(network: &NetNamespace) -> u32 {
    network.ns.number as u32 & 0x0fff_ffff
}

/// The namespace that one of these two attributes names.
fn named_namespace(
    task: &dyn VfsCaller,
    network: &NetNamespace,
    attributes: Attributes<'_>,
    [by_pid, by_fd]: [u16; 2],
) -> SysResult<Option<Arc<NetNamespace>>> {
    let process = attributes.number(by_pid).map(|pid| NamespaceName::Process(pid as Pid));
    let name = process.or(attributes.number(by_fd).map(|fd| NamespaceName::File(Fd(fd as i32))));
    name.map(|name| (network.stack.find_namespace)(task, name)).transpose()
}

/// The announcements that lead from one state of a namespace to the other, each with its group.
pub fn changes(devices: &Devices, before: &Interfaces, after: &Interfaces) -> Vec<(u32, Message)> {
    let group = |bit: u32, address: IpAddr| if address.is_ipv4() { bit } else { bit << 4 };
    let changed = after.links().filter(|link| before.link(link.index) != Ok(link));
    let mut messages: Vec<_> =
        changed.map(|it| (LINK_GROUP_BIT, link::message(devices, after, kind::NEW_LINK, it))).collect();
    let directions = [
        ([kind::DELETE_ADDRESS, kind::DELETE_ROUTE], before, after),
        ([kind::NEW_ADDRESS, kind::NEW_ROUTE], after, before),
    ];
    for ([of_address, of_route], with, without) in directions {
        for own in with.addresses().filter(|own| !without.addresses().any(|other| other == *own)) {
            messages
                .push((group(ADDRESS_GROUP_BIT, own.block.address), address::message(with, of_address, own)));
        }
        for route in with.routes().iter().filter(|route| !without.routes().contains(route)) {
            messages
                .push((group(ROUTE_GROUP_BIT, route.destination.address), fib::message(of_route, route, 0)));
        }
    }
    let gone = before.links().filter(|link| after.link(link.index).is_err());
    messages.extend(gone.map(|it| (LINK_GROUP_BIT, link::message(devices, before, kind::DELETE_LINK, it))));
    messages
}

fn dump(devices: &Devices, interfaces: &Interfaces, kind: u16, family: u8) -> SysResult<Vec<Message>> {
    let families = [AF_INET as u8, AF_INET6 as u8].into_iter().filter(|each| family == 0 || family == *each);
    Ok(match kind {
        kind::GET_LINK if family == AF_BRIDGE => {
            interfaces.links().filter_map(|it| link::port_message(devices, interfaces, it)).collect()
        }
        kind::GET_LINK => {
            interfaces.links().map(|it| link::message(devices, interfaces, kind::NEW_LINK, it)).collect()
        }
        kind::GET_ADDRESS => families
            .flat_map(|family| {
                interfaces.addresses().filter(move |own| family_of(own.block.address) == family)
            })
            .map(|own| address::message(interfaces, kind::NEW_ADDRESS, own))
            .collect(),
        kind::GET_ROUTE => families
            .flat_map(|family| {
                let is_listed =
                    |route: &&crate::net::device::Route| family_of(route.destination.address) == family;
                let mut routes: Vec<_> = interfaces.routes().iter().filter(is_listed).collect();
                routes.sort_by_key(|route| {
                    (route.destination.address, !route.destination.prefix, route.metric)
                });
                routes
            })
            .map(|route| fib::listed(interfaces, route))
            .collect(),
        // No packet is ever sent to one.
        kind::GET_NEIGHBOUR => Vec::new(),
        _ => return Err(unsupported("a kind of netlink dump", EOPNOTSUPP)),
    })
}

fn change(sender: Sender<'_>, network: &NetNamespace, request: Header, body: &[u8]) -> SysResult<()> {
    sender.check_administrator(network)?;
    match request.kind {
        kind::NEW_LINK | kind::SET_LINK | kind::DELETE_LINK => link::change(sender, network, request, body),
        _ => network.configure(sender.task, |devices| match request.kind {
            kind::NEW_ADDRESS | kind::DELETE_ADDRESS => {
                address::change(devices.edit(network.id), request, body)
            }
            kind::NEW_ROUTE | kind::DELETE_ROUTE => fib::change(devices.edit(network.id), request, body),
            _ => Err(unsupported("a kind of netlink request", EOPNOTSUPP)),
        }),
    }
}

/// Kinds come in fours: new, delete, get and set.
pub fn is_question(request: Header) -> bool {
    request.kind % 4 == kind::GET_LINK % 4
}

pub fn serve(sender: Sender<'_>, network: &NetNamespace, request: Header, body: &[u8]) -> SysResult<Reply> {
    if !is_question(request) {
        return change(sender, network, request, body).map(|()| Reply::Done);
    }
    let is_dump = request.flags & flag::DUMP != 0;
    if request.kind == kind::GET_NSID && !is_dump {
        let (fixed, attributes) = Attributes::after::<u32>(body).or_errno(EINVAL)?;
        let named =
            named_namespace(sender.task, network, attributes, [NSID_PID, NSID_FD])?.or_errno(EINVAL)?;
        return Ok(Reply::One(Message::new(kind::NEW_NSID, &fixed).with(NSID, &nsid(&named))));
    }
    let interfaces = network.current_interfaces();
    let devices = interfaces.devices();
    match (request.kind, body.first()) {
        (_, None) => Ok(Reply::Done),
        (_, Some(family)) if is_dump => dump(devices, &interfaces, request.kind, *family).map(Reply::Dump),
        (kind::GET_LINK, _) => Ok(Reply::One(link::message(
            devices,
            &interfaces,
            kind::NEW_LINK,
            link::find(&interfaces, body)?,
        ))),
        (kind::GET_ROUTE, _) => fib::find(&interfaces, body).map(Reply::One),
        _ => Err(unsupported("a kind of netlink request", EOPNOTSUPP)),
    }
}
