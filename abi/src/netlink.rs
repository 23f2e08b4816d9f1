//! Netlink's framing, and the structures of its routing family.

use zerocopy::{FromBytes, Immutable, IntoBytes};

const ALIGNMENT: usize = 4;
/// The bits of an attribute's kind that are not flags.
const KIND_MASK: u16 = 0x3fff;
const NESTED: u16 = 0x8000;

pub const IFF_UP: u32 = 0x1;
pub const IFF_BROADCAST: u32 = 0x2;
pub const IFF_LOOPBACK: u32 = 0x8;
pub const IFF_RUNNING: u32 = 0x40;
pub const IFF_NOARP: u32 = 0x80;
pub const IFF_PROMISC: u32 = 0x100;
pub const IFF_ALLMULTI: u32 = 0x200;
pub const IFF_MULTICAST: u32 = 0x1000;
pub const IFF_LOWER_UP: u32 = 0x1_0000;
pub const ARPHRD_ETHER: u16 = 1;
pub const ARPHRD_LOOPBACK: u16 = 772;

/// The kinds of message.
pub mod kind {
    pub const ERROR: u16 = 2;
    pub const DONE: u16 = 3;
    pub const NEW_LINK: u16 = 16;
    pub const DELETE_LINK: u16 = 17;
    pub const GET_LINK: u16 = 18;
    pub const SET_LINK: u16 = 19;
    pub const NEW_ADDRESS: u16 = 20;
    pub const DELETE_ADDRESS: u16 = 21;
    pub const GET_ADDRESS: u16 = 22;
    pub const NEW_ROUTE: u16 = 24;
    pub const DELETE_ROUTE: u16 = 25;
    pub const GET_ROUTE: u16 = 26;
    pub const GET_NEIGHBOUR: u16 = 30;
    pub const NEW_NSID: u16 = 88;
    pub const GET_NSID: u16 = 90;
}

/// The flags of a message.
pub mod flag {
    pub const REQUEST: u16 = 0x1;
    pub const MULTI: u16 = 0x2;
    pub const ACK: u16 = 0x4;
    pub const DUMP: u16 = 0x300;
    pub const REPLACE: u16 = 0x100;
    pub const EXCLUSIVE: u16 = 0x200;
    pub const CREATE: u16 = 0x400;
    pub const APPEND: u16 = 0x800;
    /// In a request to delete: it fails if the object is not empty.
    pub const NOT_RECURSIVE: u16 = 0x100;
    /// In an acknowledgement: it quotes only the request's header.
    pub const CAPPED: u16 = 0x100;
}

/// The kinds of attribute: `IFLA_*`, `IFA_*`, `RTA_*` and `NETNSA_*`.
pub mod attribute {
    pub const LINK_ADDRESS: u16 = 1;
    pub const LINK_BROADCAST: u16 = 2;
    pub const LINK_NAME: u16 = 3;
    pub const LINK_MTU: u16 = 4;
    pub const LINK_PEER: u16 = 5;
    pub const LINK_DISCIPLINE: u16 = 6;
    pub const LINK_STATISTICS: u16 = 7;
    pub const LINK_MASTER: u16 = 10;
    pub const LINK_PORT: u16 = 12;
    pub const LINK_QUEUE_LENGTH: u16 = 13;
    pub const LINK_STATE: u16 = 16;
    pub const LINK_MODE: u16 = 17;
    pub const LINK_INFO: u16 = 18;
    pub const LINK_NAMESPACE_PID: u16 = 19;
    pub const LINK_ALIAS: u16 = 20;
    pub const LINK_STATISTICS_64: u16 = 23;
    pub const LINK_GROUP: u16 = 27;
    pub const LINK_NAMESPACE_FD: u16 = 28;
    pub const LINK_EXTENSION_MASK: u16 = 29;
    pub const LINK_TRANSMIT_QUEUES: u16 = 31;
    pub const LINK_RECEIVE_QUEUES: u16 = 32;
    pub const LINK_CARRIER: u16 = 33;
    pub const LINK_PEER_NSID: u16 = 37;
    pub const LINK_GSO_SEGMENTS: u16 = 40;
    pub const LINK_GSO_SIZE: u16 = 41;
    pub const INFO_KIND: u16 = 1;
    pub const INFO_DATA: u16 = 2;
    pub const INFO_PORT_KIND: u16 = 4;
    pub const INFO_PORT_DATA: u16 = 5;
    pub const VETH_PEER: u16 = 1;
    pub const PORT_STATE: u16 = 1;
    pub const PORT_HAIRPIN: u16 = 4;
    pub const PORT_ISOLATED: u16 = 33;
    pub const ADDRESS_PEER: u16 = 1;
    pub const ADDRESS_LOCAL: u16 = 2;
    pub const ADDRESS_LABEL: u16 = 3;
    pub const ADDRESS_BROADCAST: u16 = 4;
    pub const ADDRESS_LIFETIMES: u16 = 6;
    pub const ADDRESS_FLAGS: u16 = 8;
    pub const ROUTE_DESTINATION: u16 = 1;
    pub const ROUTE_LINK: u16 = 4;
    pub const ROUTE_GATEWAY: u16 = 5;
    pub const ROUTE_METRIC: u16 = 6;
    pub const ROUTE_SOURCE: u16 = 7;
    pub const ROUTE_METRICS: u16 = 8;
    pub const ROUTE_HOPS: u16 = 9;
    pub const ROUTE_TABLE: u16 = 15;
    pub const ROUTE_PREFERENCE: u16 = 20;
    pub const NSID: u16 = 1;
    pub const NSID_PID: u16 = 2;
    pub const NSID_FD: u16 = 3;
}

pub const MAIN_TABLE: u8 = 254;
pub const UNICAST_ROUTE: u8 = 1;
pub const LOCAL_ROUTE: u8 = 2;
pub const BROADCAST_ROUTE: u8 = 3;
pub const MULTICAST_ROUTE: u8 = 5;
pub const BLACKHOLE_ROUTE: u8 = 6;
pub const UNREACHABLE_ROUTE: u8 = 7;
pub const PROHIBIT_ROUTE: u8 = 8;

crate::wire_structs! {
    /// `struct nlmsghdr`
    pub struct Header {
        pub length: u32,
        pub kind: u16,
        pub flags: u16,
        pub sequence: u32,
        pub port: u32,
    }

    /// `struct sockaddr_nl`
    pub struct NetlinkAddress {
        pub family: u16,
        pub padding: u16,
        pub port: u32,
        pub groups: u32,
    }

    /// `struct ifinfomsg`
    #[derive(Default)]
    pub struct LinkMessage {
        pub family: u8,
        pub padding: u8,
        pub hardware: u16,
        pub index: u32,
        pub flags: u32,
        pub change: u32,
    }

    /// `struct ifaddrmsg`
    #[derive(Default)]
    pub struct AddressMessage {
        pub family: u8,
        pub prefix: u8,
        pub flags: u8,
        pub scope: u8,
        pub link: u32,
    }

    /// `struct rtmsg`
    #[derive(Default)]
    pub struct RouteMessage {
        pub family: u8,
        pub prefix: u8,
        pub source_prefix: u8,
        pub service: u8,
        pub table: u8,
        pub protocol: u8,
        pub scope: u8,
        pub kind: u8,
        pub flags: u32,
    }
}

/// The messages of a datagram, each with its body, up to the first that is malformed.
pub fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    std::iter::from_fn(move || {
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        let body = bytes.get(size_of::<Header>()..header.length as usize)?;
        bytes = bytes.get((header.length as usize).next_multiple_of(ALIGNMENT)..).unwrap_or_default();
        Some((header, body))
    })
}

/// What follows the fixed part of a message's body.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// Splits a body into its fixed part and its attributes.
    pub fn after<T: FromBytes>(body: &'a [u8]) -> Option<(T, Self)> {
        T::read_from_prefix(body).ok().map(|(fixed, rest)| (fixed, Self(rest)))
    }

    pub fn get(self, wanted: u16) -> Option<&'a [u8]> {
        self.into_iter().find(|(kind, _)| *kind == wanted).map(|(_, value)| value)
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        u32::read_from_bytes(self.get(kind)?).ok()
    }

    /// Netfilter's numbers are in network byte order.
    pub fn be32(self, kind: u16) -> Option<u32> {
        self.number(kind).map(u32::from_be)
    }

    pub fn be64(self, kind: u16) -> Option<u64> {
        self.get(kind)?.try_into().ok().map(u64::from_be_bytes)
    }

    pub fn nested(self, kind: u16) -> Option<Self> {
        self.get(kind).map(Self)
    }

    pub fn text(self, kind: u16) -> Option<&'a str> {
        str::from_utf8(self.get(kind)?.split(|byte| *byte == 0).next()?).ok()
    }

    pub fn address(self, kind: u16) -> Option<std::net::IpAddr> {
        let value = self.get(kind)?;
        <[u8; 4]>::try_from(value).map(Into::into).or(<[u8; 16]>::try_from(value).map(Into::into)).ok()
    }
}

impl<'a> Iterator for Attributes<'a> {
    type Item = (u16, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let ([length, kind], _) = <[u16; 2]>::read_from_prefix(self.0).ok()?;
        let value = self.0.get(size_of::<[u16; 2]>()..length.into())?;
        self.0 = self.0.get(usize::from(length).next_multiple_of(ALIGNMENT)..).unwrap_or_default();
        Some((kind & KIND_MASK, value))
    }
}

/// A message that is being built.
pub struct Message {
    pub kind: u16,
    pub body: Vec<u8>,
}

impl Message {
    /// Attributes that are to go inside another.
    pub fn nest() -> Self {
        Self { kind: 0, body: Vec::new() }
    }

    pub fn new<T: IntoBytes + Immutable + ?Sized>(kind: u16, fixed: &T) -> Self {
        Self { kind, body: fixed.as_bytes().to_vec() }
    }

    pub fn with<T: IntoBytes + Immutable + ?Sized>(mut self, kind: u16, value: &T) -> Self {
        self.body.extend([(size_of::<[u16; 2]>() + size_of_val(value)) as u16, kind].as_bytes());
        self.body.extend(value.as_bytes());
        self.body.resize(self.body.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    pub fn with_some<T: IntoBytes + Immutable>(self, kind: u16, value: Option<T>) -> Self {
        value.iter().fold(self, |message, value| message.with(kind, value))
    }

    /// Linux leaves out `NLA_F_NESTED` in its older families, and some programs rely on that.
    pub fn with_nest(self, kind: u16, nest: Self) -> Self {
        self.with(kind, &nest.body[..])
    }

    pub fn with_flagged_nest(self, kind: u16, nest: Self) -> Self {
        self.with_nest(kind | NESTED, nest)
    }

    pub fn with_be32(self, kind: u16, value: u32) -> Self {
        self.with(kind, &value.to_be_bytes())
    }

    pub fn with_be64(self, kind: u16, value: u64) -> Self {
        self.with(kind, &value.to_be_bytes())
    }

    pub fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, &[text.as_bytes(), &[0]].concat()[..])
    }

    pub fn with_address(self, kind: u16, address: Option<std::net::IpAddr>) -> Self {
        match address {
            Some(std::net::IpAddr::V4(address)) => self.with(kind, &address.octets()),
            Some(std::net::IpAddr::V6(address)) => self.with(kind, &address.octets()),
            None => self,
        }
    }

    pub fn finish(&self, flags: u16, sequence: u32, port: u32) -> Vec<u8> {
        let length = size_of::<Header>() + self.body.len();
        let header = Header { length: length as u32, kind: self.kind, flags, sequence, port };
        let mut bytes = [header.as_bytes(), &self.body].concat();
        bytes.resize(length.next_multiple_of(ALIGNMENT), 0);
        bytes
    }
}
