//! The interfaces, addresses and routes of a network.

use super::Cidr;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Topology {
    pub links: Vec<Interface>,
    pub addresses: Vec<InterfaceAddress>,
    pub routes: Vec<Route>,
}

/// A network interface, which rtnetlink calls a link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    /// `IFF_*`
    pub flags: u32,
    /// `ARPHRD_*`
    pub hardware: u16,
    pub hardware_address: [u8; 6],
    pub mtu: u32,
}

/// An address of a link, with the size of its subnet.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct InterfaceAddress {
    pub link: u32,
    pub block: Cidr,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Route {
    pub destination: Cidr,
    pub link: u32,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
    pub metric: u32,
}
