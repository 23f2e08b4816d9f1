//! CIDR blocks of IP addresses.

use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The addresses that share their first `prefix` bits with `address`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cidr {
    pub address: IpAddr,
    pub prefix: u8,
}

impl Cidr {
    pub const fn v4(octets: [u8; 4], prefix: u8) -> Self {
        Self { address: IpAddr::V4(Ipv4Addr::from_octets(octets)), prefix }
    }

    pub const fn v6(segments: [u16; 8], prefix: u8) -> Self {
        Self { address: IpAddr::V6(Ipv6Addr::from_segments(segments)), prefix }
    }

    pub fn single(address: IpAddr) -> Self {
        Self { address, prefix: if address.is_ipv4() { 32 } else { 128 } }
    }

    fn mask(self) -> u128 {
        !u128::MAX.checked_shr(self.prefix.into()).unwrap_or(0)
    }

    pub fn netmask(self) -> Ipv4Addr {
        Ipv4Addr::from_bits((self.mask() >> 96) as u32)
    }

    /// The same block, named by its lowest address.
    pub fn network(self) -> Self {
        let address = match self.address {
            IpAddr::V4(address) => IpAddr::V4(address & self.netmask()),
            IpAddr::V6(address) => IpAddr::V6(address & Ipv6Addr::from_bits(self.mask())),
        };
        Self { address, ..self }
    }

    pub fn broadcast(self) -> Option<IpAddr> {
        match self.address {
            IpAddr::V4(address) if self.prefix < 31 => Some((address | !self.netmask()).into()),
            _ => None,
        }
    }

    pub fn contains(self, address: IpAddr) -> bool {
        Self { address, ..self }.network() == self.network()
    }
}
