//! The directories of /sys that describe network interfaces. They show those of the reader's network.

use super::Indices;
use crate::kernel::prelude::*;
use crate::net::device;
use crate::pseudofs::synthetic::Item::{self, Directory, File, Link, Named};
use crate::pseudofs::synthetic::{Names, line};
use crate::vfs::LinkTarget;
use abi::netlink::{IFF_LOWER_UP, IFF_RUNNING};

/// /sys/class/net
pub const CLASS: Item<Indices> = Named(&Names {
    names,
    subject,
    item: Link(|reader, place| {
        Ok(LinkTarget::Path(format!("../../devices/virtual/net/{}", find(reader, place)?.name).into()))
    }),
});

/// /sys/devices/virtual/net
pub const DEVICES: Item<Indices> = Named(&Names { names, subject, item: INTERFACE });

fn names(reader: &Task, _: &Indices) -> Vec<String> {
    reader.network().link_names()
}

fn subject(reader: &Task, place: &Indices, name: &[u8]) -> SysResult<Indices> {
    Ok(Indices {
        link: reader.network().current_interfaces().link_named(name).or_errno(ENOENT)?.index,
        ..*place
    })
}

fn find(reader: &Task, place: &Indices) -> SysResult<device::Link> {
    reader.network().link(place.link)
}

macro_rules! attribute {
    ($show:expr) => {
        File(0o444, |reader, place| line(find(reader, place).and_then($show)?))
    };
}

/// No packet is damaged, and none collides.
const ZERO: Item<Indices> = File(0o444, |_, _| line(0));

const INTERFACE: Item<Indices> = Directory(&[
    ("addr_len", attribute!(|link| Ok(link.hardware_address.len()))),
    ("address", attribute!(|link| hexadecimal(link.hardware_address))),
    ("broadcast", attribute!(|link| hexadecimal(link.broadcast_address()))),
    ("carrier", attribute!(carrier)),
    ("flags", attribute!(|link| Ok(format!("{:#x}", link.flags() & !(IFF_RUNNING | IFF_LOWER_UP))))),
    ("ifalias", attribute!(|link| Ok(link.alias))),
    ("ifindex", attribute!(|link| Ok(link.index))),
    ("iflink", attribute!(|link| Ok(link.peer().map_or(link.index, |peer| peer.index)))),
    ("mtu", attribute!(|link| Ok(link.mtu))),
    ("operstate", attribute!(|link| Ok(link.state().1))),
    (
        "statistics",
        Directory(&[
            ("collisions", ZERO),
            ("multicast", ZERO),
            ("rx_bytes", attribute!(|link| Ok(link.statistics().rx_bytes))),
            ("rx_dropped", ZERO),
            ("rx_errors", ZERO),
            ("rx_packets", attribute!(|link| Ok(link.statistics().rx_packets))),
            ("tx_bytes", attribute!(|link| Ok(link.statistics().tx_bytes))),
            ("tx_dropped", ZERO),
            ("tx_errors", ZERO),
            ("tx_packets", attribute!(|link| Ok(link.statistics().tx_packets))),
        ]),
    ),
    ("tx_queue_len", attribute!(|link| Ok(link.queue_length))),
    ("type", attribute!(|link| Ok(link.hardware))),
    ("uevent", attribute!(|link| Ok(format!("INTERFACE={}\nIFINDEX={}", link.name, link.index)))),
]);

fn carrier(link: device::Link) -> SysResult<u8> {
    if link.is_up() { Ok(link.has_carrier.into()) } else { err(EINVAL) }
}

fn hexadecimal(address: [u8; 6]) -> SysResult<String> {
    Ok(address.map(|byte| format!("{byte:02x}")).join(":"))
}
