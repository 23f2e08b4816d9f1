//! The directories of /sys that describe network interfaces. They show those of the reader's network.

use super::Indices;
use crate::kernel::prelude::*;
use crate::pseudofs::synthetic::Item::{self, Directory, File, Link, Named};
use crate::pseudofs::synthetic::{Names, line};
use crate::vfs::LinkTarget;
use abi::netlink::{IFF_LOOPBACK, IFF_LOWER_UP, IFF_RUNNING, IFF_UP};
use gofer_protocol::net::Interface;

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
    reader.network().links().into_iter().map(|link| link.name).collect()
}

fn subject(reader: &Task, place: &Indices, name: &[u8]) -> SysResult<Indices> {
    let link = reader.network().links().into_iter().find(|link| link.name.as_bytes() == name);
    Ok(Indices { link: link.or_errno(ENOENT)?.index, ..*place })
}

fn find(reader: &Task, place: &Indices) -> SysResult<Interface> {
    reader.network().links().into_iter().find(|link| link.index == place.link).or_errno(ENODEV)
}

macro_rules! attribute {
    ($show:expr) => {
        File(0o444, |reader, place| line(find(reader, place).and_then($show)?))
    };
}

/// There are no packets to count.
const ZERO: Item<Indices> = File(0o444, |_, _| line(0));

const INTERFACE: Item<Indices> = Directory(&[
    ("addr_len", attribute!(|link| Ok(link.hardware_address.len()))),
    ("address", attribute!(|link| Ok(link.hardware_address.map(|byte| format!("{byte:02x}")).join(":")))),
    (
        "broadcast",
        attribute!(|link| Ok([if link.flags & IFF_LOOPBACK == 0 { "ff" } else { "00" }; 6].join(":"))),
    ),
    ("carrier", attribute!(carrier)),
    ("flags", attribute!(|link| Ok(format!("{:#x}", link.flags & !(IFF_RUNNING | IFF_LOWER_UP))))),
    ("ifindex", attribute!(|link| Ok(link.index))),
    ("iflink", attribute!(|link| Ok(link.index))),
    ("mtu", attribute!(|link| Ok(link.mtu))),
    ("operstate", attribute!(|link| Ok(state(&link)))),
    (
        "statistics",
        Directory(&[
            ("collisions", ZERO),
            ("multicast", ZERO),
            ("rx_bytes", ZERO),
            ("rx_dropped", ZERO),
            ("rx_errors", ZERO),
            ("rx_packets", ZERO),
            ("tx_bytes", ZERO),
            ("tx_dropped", ZERO),
            ("tx_errors", ZERO),
            ("tx_packets", ZERO),
        ]),
    ),
    ("tx_queue_len", attribute!(|_| Ok(crate::net::QUEUE_LENGTH))),
    ("type", attribute!(|link| Ok(link.hardware))),
    ("uevent", attribute!(|link| Ok(format!("INTERFACE={}\nIFINDEX={}", link.name, link.index)))),
]);

fn carrier(link: Interface) -> SysResult<u8> {
    if link.flags & IFF_UP == 0 { err(EINVAL) } else { Ok((link.flags & IFF_RUNNING != 0).into()) }
}

fn state(link: &Interface) -> &'static str {
    match link.flags & (IFF_RUNNING | IFF_LOOPBACK) {
        IFF_RUNNING => "up",
        0 | IFF_LOOPBACK => "down",
        _ => "unknown",
    }
}
