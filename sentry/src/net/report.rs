//! The tables of /proc/net: sockets, addresses and routes.

use super::NetNamespace;
use super::device::scope_of;
use abi::socket::AF_INET;
use gofer_protocol::net::protocol::Transport;
use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};

/// `RTF_UP` and `RTF_GATEWAY`
const ROUTE_FLAGS: [u32; 2] = [1, 3];

/// An address as the words that it is made of in memory.
fn words(bytes: &[u8]) -> String {
    bytes.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word))).collect()
}

fn endpoint(family: u16, address: SocketAddr) -> String {
    let encoded = super::inet::encode(family, address);
    format!("{}:{:04X}", words(&encoded[if family == AF_INET { 4..8 } else { 8..24 }]), address.port())
}

fn bits(address: Option<IpAddr>) -> u128 {
    match address {
        Some(IpAddr::V4(address)) => u32::from_ne_bytes(address.octets()).into(),
        Some(IpAddr::V6(address)) => address.to_bits(),
        None => 0,
    }
}

impl NetNamespace {
    /// /proc/net/tcp and the tables like it.
    pub fn describe_sockets(&self, transport: Transport, family: u16) -> String {
        let addresses = match family {
            AF_INET => "local_address rem_address  ",
            _ => "local_address                         remote_address                       ",
        };
        let mut text =
            format!("  sl  {addresses} st tx_queue rx_queue tr tm->when retrnsmt   uid  timeout inode\n");
        for (slot, row) in self.inet.summaries(transport, family).into_iter().enumerate() {
            let (local, peer) = (endpoint(family, row.local), endpoint(family, row.peer));
            let rest = if transport == Transport::Tcp { "100 0 0 10 0" } else { "0" };
            let _ = writeln!(
                text,
                "{slot:4}: {local} {peer} {:02X} {:08X}:{:08X} 00:00000000 00000000 {:5} {:8} {} 1 {:016x} {rest}",
                row.state, row.unsent, row.unread, row.uid, 0, row.inode, 0
            );
        }
        text
    }

    /// /proc/net/if_inet6
    pub fn describe_ipv6_addresses(&self) -> String {
        let (interfaces, mut text) = (self.current_interfaces(), String::new());
        for own in interfaces.addresses().filter(|own| own.block.address.is_ipv6()) {
            let Ok(link) = interfaces.link(own.link) else { continue };
            let scope = match scope_of(own.block.address) {
                0 => 0,
                _ if own.block.address.is_loopback() => 0x10,
                _ => 0x20,
            };
            let (address, prefix) = (bits(Some(own.block.address)), own.block.prefix);
            let _ = writeln!(
                text,
                "{address:032x} {:02x} {prefix:02x} {scope:02x} 80 {:>8}",
                own.link, link.name
            );
        }
        text
    }

    /// /proc/net/route and /proc/net/ipv6_route
    pub fn describe_routes(&self, family: u16) -> String {
        let (interfaces, mut text) = (self.current_interfaces(), String::new());
        if family == AF_INET {
            let heading =
                "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT";
            let _ = writeln!(text, "{heading:127}");
        }
        for route in interfaces.routes() {
            let Ok(link) = interfaces.link(route.link) else { continue };
            let (name, block, metric) = (&link.name, route.destination, route.metric);
            let (to, gateway) = (bits(Some(block.address)), bits(route.gateway));
            let flags = ROUTE_FLAGS[usize::from(route.gateway.is_some())];
            let _ = match (family == AF_INET, block.address.is_ipv4()) {
                (true, true) => {
                    let mask = words(&block.netmask().octets());
                    let line = format!(
                        "{name}\t{to:08X}\t{gateway:08X}\t{flags:04X}\t0\t0\t{metric}\t{mask}\t0\t0\t0"
                    );
                    writeln!(text, "{line:127}")
                }
                (false, false) => writeln!(
                    text,
                    "{to:032x} {:02x} {:032x} 00 {gateway:032x} {metric:08x} 00000001 00000000 {flags:08x} {name:>8}",
                    block.prefix, 0
                ),
                _ => Ok(()),
            };
        }
        text
    }
}
