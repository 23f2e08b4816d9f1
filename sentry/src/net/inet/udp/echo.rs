//! ICMP echoes, as ping sockets and raw ones send and receive them.

use super::inbox::PacketInfo;
use super::{State, UdpSocket};
use crate::net::inet::ICMP;
use crate::net::inet::sockopts::DEFAULT_HOPS;
use crate::prelude::*;
use abi::socket::SocketKind;
use std::net::{IpAddr, SocketAddr};

pub const HEADER: usize = 8;
const IP_HEADER: usize = 20;
/// The types of an echo request and of its reply, in ICMP and in ICMPv6.
const TYPES: [(u8, u8); 2] = [(8, 0), (128, 129)];

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let words = bytes.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0)));
    (!(words.fold(0, |sum, word| (sum + word) % 0xffff) as u16)).to_be_bytes()
}

pub fn reply_to(peer: SocketAddr, mut request: Vec<u8>) -> Vec<u8> {
    request[0] = TYPES[usize::from(peer.is_ipv6())].1;
    request
}

impl UdpSocket {
    pub(super) fn note_request(&self, to: SocketAddr, bytes: &[u8]) -> SysResult<()> {
        match bytes.first_chunk::<HEADER>() {
            Some(&[kind, 0, _, _, high, low, ..]) if kind == TYPES[usize::from(to.is_ipv6())].0 => {
                self.state.lock().echo_identifier = u16::from_be_bytes([high, low]);
                Ok(())
            }
            _ if self.common.kind == SocketKind::Raw => Err(unsupported("ICMP other than echoes", EPERM)),
            _ => err(EINVAL),
        }
    }

    /// Gives a reply the identifier that the guest expects, and for a raw socket the header of its packet.
    pub(super) fn finish_reply(&self, state: &State, packet_info: PacketInfo, mut bytes: Vec<u8>) -> Vec<u8> {
        let is_raw = self.common.kind == SocketKind::Raw;
        let identifier = if is_raw { state.echo_identifier } else { packet_info.to.port() };
        let Some(header) = bytes.first_chunk_mut::<HEADER>() else { return bytes };
        header[2..6].copy_from_slice(&u32::from(identifier).to_be_bytes());
        let sum = checksum(&bytes);
        bytes[2..4].copy_from_slice(&sum);
        let (true, IpAddr::V4(from), IpAddr::V4(to)) = (is_raw, packet_info.from.ip(), packet_info.to.ip())
        else {
            return bytes;
        };
        let [high, low] = ((IP_HEADER + bytes.len()) as u16).to_be_bytes();
        // Version 4 with no options, in one fragment.
        let start = [0x45, 0, high, low, 0, 0, 0, 0, DEFAULT_HOPS as u8, ICMP as u8, 0, 0];
        let mut packet = [&start[..], &from.octets(), &to.octets(), &bytes].concat();
        let sum = checksum(&packet[..IP_HEADER]);
        packet[10..12].copy_from_slice(&sum);
        packet
    }
}
