//! `struct sockaddr_in` and `struct sockaddr_in6`.

use crate::net::Address;
use crate::prelude::*;
use abi::socket::{AF_INET, AF_INET6, AF_UNSPEC};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

const IPV4_SIZE: usize = 16;
/// The size without `sin6_scope_id`, as in RFC 2133.
const IPV6_SIZE: usize = 24;

pub fn family_of(address: &[u8]) -> SysResult<u16> {
    Ok(u16::from_ne_bytes(*address.first_chunk().or_errno(EINVAL)?))
}

/// Reads an address that must be of `family`.
pub fn decode(family: u16, address: &[u8]) -> SysResult<SocketAddr> {
    if address.len() < if family == AF_INET { IPV4_SIZE } else { IPV6_SIZE } {
        return err(EINVAL);
    }
    let (given, port) = (family_of(address)?, u16::from_be_bytes([address[2], address[3]]));
    if given != family {
        return err(EAFNOSUPPORT);
    }
    if family == AF_INET {
        return Ok(([address[4], address[5], address[6], address[7]], port).into());
    }
    let ip = Ipv6Addr::from_octets(*address[8..].first_chunk().or_errno(EINVAL)?);
    if !ip.is_unicast_link_local() {
        return Ok((ip.to_canonical(), port).into());
    }
    let scope = address[IPV6_SIZE..].first_chunk().map_or(0, |scope| u32::from_ne_bytes(*scope));
    if scope == 0 { err(EINVAL) } else { Ok(SocketAddrV6::new(ip, port, 0, scope).into()) }
}

/// The same, where IPv4 takes `AF_UNSPEC` for its own family, as old programs expect.
pub fn decode_leniently(family: u16, address: &[u8]) -> SysResult<SocketAddr> {
    match family_of(address)? {
        AF_UNSPEC if family == AF_INET => decode(family, &[&family.to_ne_bytes(), &address[2..]].concat()),
        _ => decode(family, address),
    }
}

pub fn encode(family: u16, address: SocketAddr) -> Address {
    let mut bytes = Address::from_slice([family.to_ne_bytes(), address.port().to_be_bytes()].as_flattened());
    let (ip, scope) = match address {
        SocketAddr::V4(address) if family == AF_INET => {
            bytes.extend(address.ip().octets().into_iter().chain([0; 8]));
            return bytes;
        }
        SocketAddr::V4(address) => (address.ip().to_ipv6_mapped(), 0),
        SocketAddr::V6(address) => (*address.ip(), address.scope_id()),
    };
    bytes.extend([0; 4].into_iter().chain(ip.octets()).chain(scope.to_ne_bytes()));
    bytes
}

/// The unspecified address, which an unbound socket reports.
pub fn unspecified_address(family: u16) -> SocketAddr {
    if family == AF_INET6 { (Ipv6Addr::UNSPECIFIED, 0).into() } else { (Ipv4Addr::UNSPECIFIED, 0).into() }
}

pub fn without_port(mut address: SocketAddr) -> SocketAddr {
    address.set_port(0);
    address
}

/// The link of a link-local address, or 0.
pub fn scope_id(address: SocketAddr) -> u32 {
    if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 }
}

/// The address as it is known to one who reaches it by `link`.
pub fn scoped(mut address: SocketAddr, link: u32) -> SocketAddr {
    if let SocketAddr::V6(address) = &mut address
        && address.ip().is_unicast_link_local()
    {
        address.set_scope_id(link);
    }
    address
}

pub fn loopback(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapped_address_is_kept_as_ipv4_and_shown_mapped() {
        let mapped = encode(AF_INET6, "[::ffff:127.0.0.1]:80".parse().unwrap());
        let kept = decode(AF_INET6, &mapped).unwrap();
        assert_eq!(kept, "127.0.0.1:80".parse().unwrap());
        assert_eq!(encode(AF_INET6, kept), mapped);
        assert_eq!(decode(AF_INET, &mapped), Err(EAFNOSUPPORT));
        assert_eq!(decode(AF_INET6, &encode(AF_INET, kept)), Err(EINVAL));
    }
}
