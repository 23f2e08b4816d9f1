//! A network interface, which rtnetlink calls a link.

use super::conf::Conf;
use super::counters::{Counters, Statistics};
use crate::base::ObjectId;
use crate::prelude::*;
use abi::netlink::*;
use rustix::rand::{GetRandomFlags, getrandom};

pub const LOOPBACK: u32 = 1;
const QUEUE_LENGTH: u32 = 1000;
const MIN_MTU: u32 = 68;
/// The flags that an administrator sets.
const SETTABLE_FLAGS: u32 = IFF_UP | IFF_NOARP | IFF_PROMISC | IFF_ALLMULTI | IFF_MULTICAST;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LinkId {
    pub network: ObjectId,
    pub index: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LinkKind {
    Loopback,
    /// One that the gofer shows, with its index there.
    Uplink(u32),
    /// With its peer, which it lacks only while it is being made.
    Veth(Option<LinkId>),
    Bridge,
    Dummy,
}

#[derive(Clone, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub kind: LinkKind,
    /// `IFF_*`, without those that follow the carrier.
    pub(super) flags: u32,
    pub has_carrier: bool,
    /// `ARPHRD_*`
    pub hardware: u16,
    pub hardware_address: [u8; 6],
    pub mtu: u32,
    pub queue_length: u32,
    pub port: Option<BridgePort>,
    pub(super) conf: Conf,
    pub(super) counters: Arc<Counters>,
}

/// A link's place in a bridge.
#[derive(Clone, Copy, PartialEq)]
pub struct BridgePort {
    pub bridge: u32,
    /// A frame may leave by the port that it came in by.
    pub hairpin: bool,
    /// No frame passes between two isolated ports.
    pub isolated: bool,
}

impl Link {
    /// It is down, and has no index yet.
    pub fn new(kind: LinkKind, name: &str) -> Self {
        let (flags, hardware, mtu) = match kind {
            LinkKind::Loopback => (IFF_LOOPBACK, ARPHRD_LOOPBACK, 65_536),
            LinkKind::Dummy => (IFF_BROADCAST | IFF_NOARP, ARPHRD_ETHER, 1500),
            _ => (IFF_BROADCAST | IFF_MULTICAST, ARPHRD_ETHER, 1500),
        };
        Self {
            index: 0,
            name: name.into(),
            alias: String::new(),
            kind,
            flags,
            has_carrier: matches!(kind, LinkKind::Loopback | LinkKind::Dummy),
            hardware,
            hardware_address: [0; 6],
            mtu,
            queue_length: QUEUE_LENGTH,
            port: None,
            conf: Conf::default(),
            counters: Arc::default(),
        }
    }

    /// Like `new`, with a random address that is unicast and locally administered.
    pub fn ethernet(kind: LinkKind, name: &str) -> SysResult<Self> {
        let mut link = Self::new(kind, name);
        getrandom(&mut link.hardware_address, GetRandomFlags::empty())?;
        link.hardware_address[0] = link.hardware_address[0] & !1 | 2;
        Ok(link)
    }

    pub fn peer(&self) -> Option<LinkId> {
        if let LinkKind::Veth(peer) = self.kind { peer } else { None }
    }

    pub fn is_uplink(&self) -> bool {
        matches!(self.kind, LinkKind::Uplink(_))
    }

    pub fn is_up(&self) -> bool {
        self.flags & IFF_UP != 0
    }

    pub fn is_running(&self) -> bool {
        self.is_up() && self.has_carrier
    }

    pub fn flags(&self) -> u32 {
        if self.is_running() { self.flags | IFF_RUNNING | IFF_LOWER_UP } else { self.flags }
    }

    pub(super) fn set_flags(&mut self, flags: u32) {
        self.flags = self.flags & !SETTABLE_FLAGS | flags & SETTABLE_FLAGS;
    }

    /// `IF_OPER_*`, and its name.
    pub fn state(&self) -> (u8, &'static str) {
        match self.kind {
            LinkKind::Veth(_) if self.is_up() && !self.has_carrier => (3, "lowerlayerdown"),
            _ if !self.is_running() => (2, "down"),
            LinkKind::Loopback | LinkKind::Dummy => (0, "unknown"),
            _ => (6, "up"),
        }
    }

    pub fn broadcast_address(&self) -> [u8; 6] {
        [if self.flags & IFF_BROADCAST != 0 { u8::MAX } else { 0 }; 6]
    }

    pub fn statistics(&self) -> Statistics {
        self.counters.read()
    }

    pub fn set_mtu(&mut self, mtu: u32) -> SysResult<()> {
        let most = if self.kind == LinkKind::Loopback { i32::MAX as u32 } else { u16::MAX.into() };
        self.mtu = Some(mtu).filter(|mtu| (MIN_MTU..=most).contains(mtu)).or_errno(EINVAL)?;
        Ok(())
    }

    pub fn set_hardware_address(&mut self, address: &[u8]) -> SysResult<()> {
        let address = *address.first_chunk().or_errno(EINVAL)?;
        let is_valid = address != [0; 6] && address[0] & 1 == 0;
        self.hardware_address = Some(address).filter(|_| is_valid).or_errno(EADDRNOTAVAIL)?;
        Ok(())
    }
}
