//! What the headers of a packet would say. No packet is built: this is routed and filtered in its place.

use crate::prelude::*;
use gofer_protocol::net::protocol::Transport;
use std::net::{IpAddr, SocketAddr};

pub const DEFAULT_HOPS: u8 = 64;
/// Chains that each jump to the next several times would run for ever, and under a lock that the whole sandbox needs.
const MAX_STEPS: usize = 1 << 17;
const SYN: u8 = 0x2;
const ACK: u8 = 0x10;

/// An echo's identifier is the port of the side that asks. The other side's port is 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tuple {
    pub transport: Transport,
    pub from: SocketAddr,
    pub to: SocketAddr,
}

#[derive(Clone, Copy)]
pub struct Packet {
    pub tuple: Tuple,
    /// It is TCP's SYN-ACK and not its SYN, or an echo's reply and not its request.
    pub is_answer: bool,
    /// How many bytes follow the transport's header.
    pub payload: usize,
    pub hops_left: u8,
    /// How many more chains, rules and expressions it may meet.
    pub steps_left: usize,
    /// These two last only within the namespace of the socket that sent it.
    pub mark: u32,
    pub owner: Option<Uid>,
}

impl Tuple {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }

    pub fn is_ipv6(&self) -> bool {
        self.to.is_ipv6()
    }

    /// `IPPROTO_*`
    pub fn protocol(&self) -> u8 {
        match self.transport {
            Transport::Tcp => 6,
            Transport::Udp => 17,
            Transport::Ping if self.is_ipv6() => 58,
            Transport::Ping => 1,
        }
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

impl Packet {
    pub fn new(tuple: Tuple, payload: usize) -> Self {
        Self {
            tuple,
            is_answer: false,
            payload,
            hops_left: DEFAULT_HOPS,
            steps_left: MAX_STEPS,
            mark: 0,
            owner: None,
        }
    }

    fn transport_length(&self) -> usize {
        // Linux's SYN has 20 bytes of options.
        self.payload + if self.tuple.transport == Transport::Tcp { 40 } else { 8 }
    }

    pub fn length(&self) -> usize {
        self.transport_length() + if self.tuple.is_ipv6() { 40 } else { 20 }
    }

    pub fn tcp_flags(&self) -> u8 {
        if self.is_answer { SYN | ACK } else { SYN }
    }

    pub fn icmp_type(&self) -> u8 {
        [[8, 0], [128, 129]][usize::from(self.tuple.is_ipv6())][usize::from(self.is_answer)]
    }

    /// Checksums, identifiers and sequence numbers are 0, here and in the transport's header.
    pub fn network_header(&self) -> Vec<u8> {
        let (Tuple { from, to, .. }, protocol) = (self.tuple, self.tuple.protocol());
        let start: &[u8] = if to.is_ipv6() {
            let [high, low] = (self.transport_length() as u16).to_be_bytes();
            &[0x60, 0, 0, 0, high, low, protocol, self.hops_left]
        } else {
            let [high, low] = (self.length() as u16).to_be_bytes();
            &[0x45, 0, high, low, 0, 0, 0x40, 0, self.hops_left, protocol, 0, 0]
        };
        [start, &octets(from.ip()), &octets(to.ip())].concat()
    }

    pub fn transport_header(&self) -> Vec<u8> {
        let [from, to] = [self.tuple.from, self.tuple.to].map(|address| address.port().to_be_bytes());
        match self.tuple.transport {
            Transport::Tcp => [&from[..], &to, &[0; 8], &[0xa0, self.tcp_flags()], &[0; 6]].concat(),
            Transport::Udp => [from, to, (self.transport_length() as u16).to_be_bytes(), [0; 2]].concat(),
            Transport::Ping => {
                [[self.icmp_type(), 0], [0; 2], if self.is_answer { to } else { from }, [0; 2]].concat()
            }
        }
    }
}
