//! /proc/net and /proc/sys/net.

use super::ProcSubject;
use crate::kernel::prelude::*;
use crate::net::device::{ConfScope, Setting::*};
use crate::net::{self, EPHEMERAL_PORTS, TCP_RECEIVE_BUFFER, TCP_SEND_BUFFER};
use crate::pseudofs::synthetic::Item::{self, Directory, File, Named, Setting};
use crate::pseudofs::synthetic::{Names, line};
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
        ($name, File(0o444, |reader, subject| match subject.network(reader).sysctls().get(concat!("net.ipv4.", $name)) {
            Some(value) => line(value),
            None => line(format_args!($($format)*)),
        }))
    };
}

/// A setting of the link, or of all links, that its directory is about.
macro_rules! conf {
    ($setting:expr) => {
        Setting(
            0o644,
            |reader, subject| line(subject.network(reader).interfaces().setting(subject.conf, $setting)?),
            |writer, subject, text| {
                subject.network(writer).set_setting(
                    writer,
                    subject.conf,
                    $setting,
                    number(writer, subject, text)?,
                )
            },
        )
    };
}

/// No neighbour is ever asked for its address.
const ARP: &str = "IP address       HW type     Flags       HW address            Mask     Device";

pub const TABLES: Item<ProcSubject> = Directory(&[
    ("arp", fixed!("{ARP}")),
    ("dev", table!(describe_traffic())),
    ("icmp", table!(describe_sockets(Ping, AF_INET))),
    ("icmp6", table!(describe_sockets(Ping, AF_INET6))),
    ("if_inet6", table!(describe_ipv6_addresses())),
    ("ipv6_route", table!(describe_routes(AF_INET6))),
    ("netstat", table!(describe_extended_counts())),
    ("route", table!(describe_routes(AF_INET))),
    ("snmp", table!(describe_protocols())),
    ("snmp6", table!(describe_ipv6_protocols())),
    ("sockstat", table!(describe_socket_use(AF_INET))),
    ("sockstat6", table!(describe_socket_use(AF_INET6))),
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
            |reader, subject| line(subject.network(reader).max_backlog().load(Relaxed)),
            |writer, subject, text| {
                number::<u32>(writer, subject, text)
                    .map(|limit| subject.network(writer).max_backlog().store(limit as usize, Relaxed))
            },
        ),
    ),
    ("wmem_default", BUFFER_SIZE),
    ("wmem_max", BUFFER_SIZE),
]);

const IPV4: Item<ProcSubject> = Directory(&[
    ("conf", Named(&Names { names: conf_names, subject: conf_subject, item: IPV4_LINK })),
    ("ip_default_ttl", fixed!("{}", net::DEFAULT_HOPS)),
    ("ip_forward", conf!(Forwarding)),
    of_container!("ip_local_port_range", "{}\t{}", EPHEMERAL_PORTS.start(), EPHEMERAL_PORTS.end()),
    of_container!("ip_local_reserved_ports", ""),
    (
        "ip_unprivileged_port_start",
        Setting(
            0o644,
            |reader, subject| line(subject.network(reader).first_open_port().load(Relaxed)),
            |writer, subject, text| {
                number(writer, subject, text)
                    .map(|port| subject.network(writer).first_open_port().store(port, Relaxed))
            },
        ),
    ),
    ("ping_group_range", Setting(0o644, ping_group_range, set_ping_group_range)),
    ("tcp_fastopen", OFF),
    of_container!("tcp_fin_timeout", "60"),
    of_container!("tcp_keepalive_intvl", "75"),
    of_container!("tcp_keepalive_probes", "9"),
    of_container!("tcp_keepalive_time", "7200"),
    of_container!("tcp_rmem", "4096\t{TCP_RECEIVE_BUFFER}\t{TCP_RECEIVE_BUFFER}"),
    of_container!("tcp_syncookies", "1"),
    of_container!("tcp_wmem", "4096\t{TCP_SEND_BUFFER}\t{TCP_SEND_BUFFER}"),
]);

const IPV4_LINK: Item<ProcSubject> = Directory(&[
    ("accept_redirects", conf!(AcceptRedirects)),
    ("arp_notify", conf!(ArpNotify)),
    ("forwarding", conf!(Forwarding)),
    ("route_localnet", conf!(RouteLocalnet)),
    ("rp_filter", conf!(RpFilter)),
    ("send_redirects", conf!(SendRedirects)),
]);

const IPV6_LINK: Item<ProcSubject> = Directory(&[
    ("accept_dad", conf!(AcceptDad)),
    ("accept_ra", conf!(AcceptRa)),
    // `IN6_ADDR_GEN_MODE_NONE`: no link gets a link-local address by itself.
    ("addr_gen_mode", fixed!("1")),
    ("autoconf", conf!(Autoconf)),
    ("disable_ipv6", conf!(DisableIpv6)),
    ("enhanced_dad", conf!(EnhancedDad)),
    ("forwarding", conf!(Ipv6Forwarding)),
    ("keep_addr_on_down", conf!(KeepAddrOnDown)),
    ("ndisc_notify", conf!(NdiscNotify)),
]);

const IPV6: Item<ProcSubject> = Directory(&[
    ("bindv6only", OFF),
    ("conf", Named(&Names { names: conf_names, subject: conf_subject, item: IPV6_LINK })),
]);

fn conf_names(reader: &Task, subject: &ProcSubject) -> Vec<String> {
    ["all", "default"].map(String::from).into_iter().chain(subject.network(reader).link_names()).collect()
}

fn conf_subject(reader: &Task, subject: &ProcSubject, name: &[u8]) -> SysResult<ProcSubject> {
    let conf = match name {
        b"all" => ConfScope::All,
        b"default" => ConfScope::Default,
        _ => ConfScope::Link(
            subject.network(reader).current_interfaces().link_named(name).or_errno(ENOENT)?.index,
        ),
    };
    Ok(ProcSubject { conf, ..subject.clone() })
}

/// The new value of a setting, if the writer may change it.
fn number<T: std::str::FromStr>(writer: &Task, subject: &ProcSubject, text: &[u8]) -> SysResult<T> {
    if !subject.network(writer).grants(writer, Caps::NET_ADMIN) {
        return err(EPERM);
    }
    str::from_utf8(text).ok().and_then(|text| text.trim().parse().ok()).or_errno(EINVAL)
}

fn ping_group_range(reader: &Task, subject: &ProcSubject) -> SysResult<Vec<u8>> {
    let [first, last] = subject.network(reader).ping_groups.lock().map(|gid| reader.gid_to_user(gid));
    line(format_args!("{first}\t{last}"))
}

fn set_ping_group_range(writer: &Task, subject: &ProcSubject, text: &[u8]) -> SysResult<()> {
    let mut words = text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let mut next = || writer.gid_from_user(number(writer, subject, words.next().unwrap_or_default())?);
    *subject.network(writer).ping_groups.lock() = [next()?, next()?];
    Ok(())
}

impl ProcSubject {
    /// The network whose settings it is about: the reader's, unless it was looked up in another that is still there.
    fn network(&self, reader: &Task) -> Arc<net::NetNamespace> {
        self.network.upgrade().unwrap_or_else(|| reader.network())
    }
}
