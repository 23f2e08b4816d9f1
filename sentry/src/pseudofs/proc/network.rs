//! /proc/net and /proc/sys/net.

use super::ProcSubject;
use crate::kernel::prelude::*;
use crate::net::{self, EPHEMERAL_PORTS, TCP_RECEIVE_BUFFER, TCP_SEND_BUFFER};
use crate::pseudofs::synthetic::Item::{self, Directory, File, Setting};
use crate::pseudofs::synthetic::line;
use abi::socket::{AF_INET, AF_INET6};
use gofer_protocol::net::protocol::Transport::{Ping, Tcp, Udp};
use std::sync::atomic::Ordering::Relaxed;

macro_rules! table {
    ($method:ident($($argument:expr),*)) => {
        File(0o444, |_, subject| Ok(subject.task()?.network().$method($($argument),*).into_bytes()))
    };
}

macro_rules! fixed {
    ($($format:tt)*) => {
        File(0o444, |_, _| line(format_args!($($format)*)))
    };
}

/// A setting of net.ipv4 that a container's network has on the host, and its value in any other.
macro_rules! of_container {
    ($name:literal, $($format:tt)*) => {
        ($name, File(0o444, |reader, _| match reader.network().sysctls().get(concat!("net.ipv4.", $name)) {
            Some(value) => line(value),
            None => line(format_args!($($format)*)),
        }))
    };
}

pub const TABLES: Item<ProcSubject> = Directory(&[
    ("dev", table!(describe_traffic())),
    ("icmp", table!(describe_sockets(Ping, AF_INET))),
    ("icmp6", table!(describe_sockets(Ping, AF_INET6))),
    ("if_inet6", table!(describe_ipv6_addresses())),
    ("ipv6_route", table!(describe_routes(AF_INET6))),
    ("route", table!(describe_routes(AF_INET))),
    ("tcp", table!(describe_sockets(Tcp, AF_INET))),
    ("tcp6", table!(describe_sockets(Tcp, AF_INET6))),
    ("udp", table!(describe_sockets(Udp, AF_INET))),
    ("udp6", table!(describe_sockets(Udp, AF_INET6))),
    (
        "unix",
        File(0o444, |reader, subject| {
            Ok(reader.network().unix_sockets().describe(&subject.task()?.network()))
        }),
    ),
]);

pub const SYSCTLS: Item<ProcSubject> = Directory(&[
    ("core", CORE),
    ("ipv4", IPV4),
    ("ipv6", IPV6),
    ("unix", Directory(&[("max_dgram_qlen", fixed!("{}", net::MAX_QUEUED_DATAGRAMS))])),
]);

const BUFFER_SIZE: Item<ProcSubject> = fixed!("{}", net::BUFFER_SIZE);
const OFF: Item<ProcSubject> = fixed!("0");

const CORE: Item<ProcSubject> = Directory(&[
    ("optmem_max", fixed!("{}", net::control::MAX_CONTROL)),
    ("rmem_default", BUFFER_SIZE),
    ("rmem_max", BUFFER_SIZE),
    (
        "somaxconn",
        Setting(
            0o644,
            |reader, _| line(reader.network().max_backlog().load(Relaxed)),
            |writer, _, text| {
                number::<u32>(writer, text)
                    .map(|limit| writer.network().max_backlog().store(limit as usize, Relaxed))
            },
        ),
    ),
    ("wmem_default", BUFFER_SIZE),
    ("wmem_max", BUFFER_SIZE),
]);

const IPV4: Item<ProcSubject> = Directory(&[
    ("ip_forward", OFF),
    of_container!("ip_local_port_range", "{}\t{}", EPHEMERAL_PORTS.start(), EPHEMERAL_PORTS.end()),
    of_container!("ip_local_reserved_ports", ""),
    (
        "ip_unprivileged_port_start",
        Setting(
            0o644,
            |reader, _| line(reader.network().first_open_port().load(Relaxed)),
            |writer, _, text| {
                number(writer, text).map(|port| writer.network().first_open_port().store(port, Relaxed))
            },
        ),
    ),
    ("ping_group_range", fixed!("0\t{}", i32::MAX)),
    ("tcp_fastopen", OFF),
    of_container!("tcp_fin_timeout", "60"),
    of_container!("tcp_keepalive_intvl", "75"),
    of_container!("tcp_keepalive_probes", "9"),
    of_container!("tcp_keepalive_time", "7200"),
    of_container!("tcp_rmem", "4096\t{TCP_RECEIVE_BUFFER}\t{TCP_RECEIVE_BUFFER}"),
    of_container!("tcp_syncookies", "1"),
    of_container!("tcp_wmem", "4096\t{TCP_SEND_BUFFER}\t{TCP_SEND_BUFFER}"),
]);

const IPV6_LINK: Item<ProcSubject> = Directory(&[("disable_ipv6", OFF), ("forwarding", OFF)]);
const IPV6: Item<ProcSubject> = Directory(&[
    ("bindv6only", OFF),
    ("conf", Directory(&[("all", IPV6_LINK), ("default", IPV6_LINK), ("lo", IPV6_LINK)])),
]);

/// The new value of a setting, if the writer may change it.
fn number<T: std::str::FromStr>(writer: &Task, text: &[u8]) -> SysResult<T> {
    if !writer.network().grants(writer, Caps::NET_ADMIN) {
        return err(EPERM);
    }
    str::from_utf8(text).ok().and_then(|text| text.trim().parse().ok()).or_errno(EINVAL)
}
