//! A network namespace's counts of what its protocols have done, as /proc/net/snmp shows them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Snapshots rely on the order.
#[derive(Clone, Copy)]
pub enum Event {
    IpForwarded,
    TcpActiveOpens,
    TcpPassiveOpens,
    TcpAttemptFails,
    TcpEstablishedResets,
    TcpInSegments,
    TcpOutSegments,
    TcpRetransmitted,
    TcpListenOverflows,
    UdpIn,
    UdpOut,
    UdpNoPorts,
    UdpBufferErrors,
    IcmpInEchoes,
    IcmpOutEchoes,
    IcmpInEchoReplies,
    Udp6In,
    Udp6Out,
    Udp6NoPorts,
    Udp6BufferErrors,
    Icmp6InEchoes,
    Icmp6OutEchoes,
    Icmp6InEchoReplies,
}

const EVENTS: usize = Event::Icmp6InEchoReplies as usize + 1;

#[derive(Default)]
pub struct Mib([AtomicU64; EVENTS]);

impl Mib {
    pub fn add(&self, event: Event, count: usize) {
        self.0[event as usize].fetch_add(count as u64, Relaxed);
    }

    /// Counts an event of UDP or ICMP, or its like in IPv6.
    pub fn note(&self, event: Event, is_ipv6: bool) {
        let offset = if is_ipv6 { Event::Udp6In as usize - Event::UdpIn as usize } else { 0 };
        self.0[event as usize + offset].fetch_add(1, Relaxed);
    }

    pub fn get(&self, event: Event) -> u64 {
        self.0[event as usize].load(Relaxed)
    }

    pub fn save(&self) -> Vec<u64> {
        self.0.iter().map(|count| count.load(Relaxed)).collect()
    }

    pub fn restore(&self, counts: &[u64]) {
        self.0.iter().zip(counts).for_each(|(own, count)| own.store(*count, Relaxed));
    }
}
