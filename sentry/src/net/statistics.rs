//! The counts of /proc/net: dev, snmp, snmp6, netstat, sockstat and sockstat6.

use super::NetNamespace;
use super::device::{ConfScope, Setting, Statistics};
use super::mib::Event::{self, *};
use abi::memory::PAGE_SIZE;
use abi::socket::{AF_INET, AF_INET6};
use gofer_protocol::net::protocol::Transport;
use std::fmt::Write;

const TRAFFIC_HEADING: &str = "\
Inter-|   Receive                                                |  Transmit
 face |bytes    packets errs drop fifo frame compressed multicast|bytes    packets errs drop fifo colls carrier compressed
";

// Some programs read these by position, so each is whole. What is given no value counts what never happens here.
const IP: &str = "Forwarding DefaultTTL InReceives InHdrErrors InAddrErrors ForwDatagrams InUnknownProtos InDiscards \
    InDelivers OutRequests OutDiscards OutNoRoutes ReasmTimeout ReasmReqds ReasmOKs ReasmFails FragOKs FragFails \
    FragCreates OutTransmits";
const ICMP: &str = "InMsgs InErrors InCsumErrors InDestUnreachs InTimeExcds InParmProbs InSrcQuenchs InRedirects InEchos \
    InEchoReps InTimestamps InTimestampReps InAddrMasks InAddrMaskReps OutMsgs OutErrors OutRateLimitGlobal \
    OutRateLimitHost OutDestUnreachs OutTimeExcds OutParmProbs OutSrcQuenchs OutRedirects OutEchos OutEchoReps \
    OutTimestamps OutTimestampReps OutAddrMasks OutAddrMaskReps";
const TCP: &str = "RtoAlgorithm RtoMin RtoMax MaxConn ActiveOpens PassiveOpens AttemptFails EstabResets CurrEstab InSegs \
    OutSegs RetransSegs InErrs OutRsts InCsumErrors";
const UDP: &str =
    "InDatagrams NoPorts InErrors OutDatagrams RcvbufErrors SndbufErrors InCsumErrors IgnoredMulti MemErrors";
// These are read by name.
const TCP_EXTENDED: &str =
    "SyncookiesSent SyncookiesRecv SyncookiesFailed TW ListenOverflows ListenDrops TCPSynRetrans";
const IP_EXTENDED: &str = "InTruncatedPkts InCsumErrors ReasmOverlaps";
const ICMPV6: &str = "InMsgs InErrors OutMsgs OutErrors InEchos InEchoReplies OutEchos OutEchoReplies";

type Values<'a> = &'a [(&'a str, i64)];

fn fields<'a>(names: &'a str, values: Values<'a>) -> impl Iterator<Item = (&'a str, i64)> {
    names
        .split(' ')
        .map(|name| (name, values.iter().find(|value| value.0 == name).map_or(0, |value| value.1)))
}

/// A line of names, and one of values.
fn section(label: &str, names: &str, values: Values<'_>) -> String {
    let numbers: String = fields(names, values).map(|(_, value)| format!(" {value}")).collect();
    format!("{label}: {names}\n{label}:{numbers}\n")
}

impl NetNamespace {
    fn count(&self, event: Event) -> i64 {
        self.mib.get(event) as i64
    }

    /// /proc/net/dev
    pub fn describe_traffic(&self) -> String {
        let mut text = String::from(TRAFFIC_HEADING);
        for link in self.current_interfaces().links() {
            let Statistics { rx_packets, tx_packets, rx_bytes, tx_bytes } = link.statistics();
            let _ = writeln!(
                text,
                "{:>6}: {rx_bytes:7} {rx_packets:7}    0    0    0     0          0         0 \
                 {tx_bytes:8} {tx_packets:7}    0    0    0     0       0          0",
                link.name
            );
        }
        text
    }

    fn udp_counts(&self, events: [Event; 4]) -> [(&'static str, i64); 5] {
        let [received, sent, unclaimed, dropped] = events.map(|event| self.count(event));
        [
            ("InDatagrams", received),
            ("NoPorts", unclaimed),
            ("InErrors", dropped),
            ("OutDatagrams", sent),
            ("RcvbufErrors", dropped),
        ]
    }

    /// /proc/net/snmp. TCP over IPv6 counts for IP too.
    pub fn describe_protocols(&self) -> String {
        let sum = |events: &[Event]| events.iter().map(|event| self.count(*event)).sum::<i64>();
        let (icmp_in, icmp_out) =
            (sum(&[IcmpInEchoes, IcmpInEchoReplies]), sum(&[IcmpInEchoes, IcmpOutEchoes]));
        let (delivered, forwarded) =
            (icmp_in + sum(&[TcpInSegments, UdpIn, UdpNoPorts, UdpBufferErrors]), sum(&[IpForwarded]));
        let sent = icmp_out + sum(&[TcpOutSegments, UdpOut]);
        let forwards = self.interfaces().setting(ConfScope::All, Setting::Forwarding) != Ok(0);
        let ip = [
            ("Forwarding", if forwards { 1 } else { 2 }),
            ("DefaultTTL", super::packet::DEFAULT_HOPS.into()),
            ("InReceives", delivered + forwarded),
            ("ForwDatagrams", forwarded),
            ("InDelivers", delivered),
            ("OutRequests", sent),
            ("OutTransmits", sent + forwarded),
        ];
        let counted = |events: &[(&'static str, Event)]| {
            Vec::from_iter(events.iter().map(|it| (it.0, self.count(it.1))))
        };
        let mut icmp = counted(&[
            ("InEchos", IcmpInEchoes),
            ("InEchoReps", IcmpInEchoReplies),
            ("OutEchos", IcmpOutEchoes),
            ("OutEchoReps", IcmpInEchoes),
        ]);
        icmp.extend([("InMsgs", icmp_in), ("OutMsgs", icmp_out)]);
        let mut tcp = counted(&[
            ("ActiveOpens", TcpActiveOpens),
            ("PassiveOpens", TcpPassiveOpens),
            ("AttemptFails", TcpAttemptFails),
            ("EstabResets", TcpEstablishedResets),
            ("InSegs", TcpInSegments),
            ("OutSegs", TcpOutSegments),
            ("RetransSegs", TcpRetransmitted),
        ]);
        // `TCP_ESTABLISHED` and `TCP_CLOSE_WAIT`
        let sockets =
            [AF_INET, AF_INET6].into_iter().flat_map(|family| self.inet.summaries(Transport::Tcp, family));
        let established = sockets.filter(|socket| matches!(socket.state, 1 | 8)).count() as i64;
        tcp.extend([
            ("RtoAlgorithm", 1),
            ("RtoMin", 200),
            ("RtoMax", 120_000),
            ("MaxConn", -1),
            ("CurrEstab", established),
        ]);
        let udp = self.udp_counts([UdpIn, UdpOut, UdpNoPorts, UdpBufferErrors]);
        [
            section("Ip", IP, &ip),
            section("Icmp", ICMP, &icmp),
            section("Tcp", TCP, &tcp),
            section("Udp", UDP, &udp),
        ]
        .concat()
    }

    /// /proc/net/snmp6
    pub fn describe_ipv6_protocols(&self) -> String {
        let [asked, answered, asking] =
            [Icmp6InEchoes, Icmp6InEchoReplies, Icmp6OutEchoes].map(|it| self.count(it));
        let icmp = [
            ("InMsgs", asked + answered),
            ("OutMsgs", asked + asking),
            ("InEchos", asked),
            ("InEchoReplies", answered),
            ("OutEchos", asking),
            ("OutEchoReplies", asked),
        ];
        let udp = self.udp_counts([Udp6In, Udp6Out, Udp6NoPorts, Udp6BufferErrors]);
        let rows =
            fields(ICMPV6, &icmp).map(|it| ("Icmp6", it)).chain(fields(UDP, &udp).map(|it| ("Udp6", it)));
        rows.map(|(prefix, (name, value))| format!("{:32}\t{value}\n", format!("{prefix}{name}"))).collect()
    }

    /// /proc/net/netstat
    pub fn describe_extended_counts(&self) -> String {
        let overflows = self.count(TcpListenOverflows);
        let tcp = [
            ("ListenOverflows", overflows),
            ("ListenDrops", overflows),
            ("TCPSynRetrans", self.count(TcpRetransmitted)),
        ];
        section("TcpExt", TCP_EXTENDED, &tcp) + &section("IpExt", IP_EXTENDED, &[])
    }

    /// /proc/net/sockstat and /proc/net/sockstat6
    pub fn describe_socket_use(&self, family: u16) -> String {
        let used = |transport| self.inet.summaries(transport, family).len();
        let (tcp, udp, raw) = (used(Transport::Tcp), used(Transport::Udp), self.inet.raw_sockets(family));
        if family == AF_INET6 {
            return format!(
                "TCP6: inuse {tcp}\nUDP6: inuse {udp}\nRAW6: inuse {raw}\nFRAG6: inuse 0 memory 0\n"
            );
        }
        let of_both = |transport| [AF_INET, AF_INET6].map(|family| self.inet.summaries(transport, family));
        let [tcp_sockets, udp_sockets] = [Transport::Tcp, Transport::Udp].map(of_both);
        let [tcp_pages, udp_pages] = [&tcp_sockets, &udp_sockets].map(|sockets| {
            // `TCP_LISTEN` shows its backlog there.
            let holding = sockets.iter().flatten().filter(|socket| socket.state != 10);
            holding.map(|socket| socket.unread.div_ceil(PAGE_SIZE as usize)).sum::<usize>()
        });
        format!(
            "sockets: used {}\nTCP: inuse {tcp} orphan 0 tw 0 alloc {} mem {tcp_pages}\nUDP: inuse {udp} mem {udp_pages}\n\
             RAW: inuse {raw}\nFRAG: inuse 0 memory 0\n",
            self.open_sockets.load(std::sync::atomic::Ordering::Relaxed),
            tcp_sockets.iter().flatten().count(),
        )
    }
}
