//! rtnetlink's messages about addresses.

use super::family_of;
use crate::net::device::{InterfaceAddress, Interfaces, scope_of};
use crate::prelude::*;
use abi::netlink::{attribute::*, *};
use abi::raw::netlink::{IFA_F_NODAD, IFA_F_NOPREFIXROUTE, IFA_F_PERMANENT};
use gofer_protocol::net::Cidr;

/// `IFNAMSIZ` bytes, of which the last is a NUL.
fn padded(name: &str) -> [u8; 16] {
    std::array::from_fn(|index| name.as_bytes().get(index).copied().filter(|_| index < 15).unwrap_or(0))
}

pub fn message(interfaces: &Interfaces, kind: u16, own: InterfaceAddress) -> Message {
    let InterfaceAddress { link, block: Cidr { address, prefix }, broadcast, flags, scope, label } = own;
    let flags = flags | IFA_F_PERMANENT;
    let fixed = AddressMessage { family: family_of(address), prefix, flags: flags as u8, scope, link };
    let mut message = Message::new(kind, &fixed).with_address(ADDRESS_PEER, Some(address));
    if let (true, Ok(link)) = (address.is_ipv4(), interfaces.link(link)) {
        message = message
            .with_address(ADDRESS_LOCAL, Some(address))
            .with_address(ADDRESS_BROADCAST, broadcast)
            .with(ADDRESS_LABEL, &label.unwrap_or(padded(&link.name)));
    }
    message.with(ADDRESS_FLAGS, &flags).with(ADDRESS_LIFETIMES, &[u32::MAX, u32::MAX, 0, 0])
}

pub fn change(interfaces: &mut Interfaces, request: Header, body: &[u8]) -> SysResult<()> {
    let (fixed, attributes) = Attributes::after::<AddressMessage>(body).or_errno(EINVAL)?;
    let peer = attributes.address(ADDRESS_PEER);
    let address = attributes.address(ADDRESS_LOCAL).or(peer);
    let address = address.filter(|address| family_of(*address) == fixed.family).or_errno(EINVAL)?;
    if request.kind == kind::DELETE_ADDRESS {
        return interfaces.remove_address(fixed.link, address, peer.map(|_| fixed.prefix));
    }
    let expires =
        attributes.get(ADDRESS_LIFETIMES).is_some_and(|times| times.get(4..8) != Some(&[u8::MAX; 4]));
    if expires || peer.is_some_and(|peer| peer != address) {
        return Err(unsupported("an address with a peer or a lifetime", EOPNOTSUPP));
    }
    let (label, name) = (attributes.text(ADDRESS_LABEL), &interfaces.link(fixed.link)?.name);
    let new = InterfaceAddress {
        scope: if address.is_ipv4() && !address.is_loopback() { fixed.scope } else { scope_of(address) },
        label: label.filter(|label| label != name).map(padded),
        link: fixed.link,
        block: Cidr { address, prefix: fixed.prefix },
        broadcast: attributes.address(ADDRESS_BROADCAST).filter(|it| it.is_ipv4() && !it.is_unspecified()),
        flags: attributes.number(ADDRESS_FLAGS).unwrap_or(fixed.flags.into())
            & (IFA_F_NODAD | IFA_F_NOPREFIXROUTE),
    };
    match interfaces.add_address(new) {
        Err(EEXIST) if request.flags & (flag::REPLACE | flag::EXCLUSIVE) == flag::REPLACE => Ok(()),
        outcome => outcome,
    }
}
