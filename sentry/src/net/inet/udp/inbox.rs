//! A UDP socket's receive and error queues, and the control messages for each entry.

use crate::base::{Charge, Sink};
use crate::net::control::Ancillary;
use crate::net::inet::address;
use crate::net::inet::sockopts::{IP, IPV6};
use crate::net::{Common, Received, Stack};
use crate::prelude::*;
use abi::raw::net::*;
use abi::socket::{AF_INET, AF_INET6, MessageFlags};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};
use zerocopy::IntoBytes;

/// What Linux counts against the receive buffer for a datagram, besides its bytes.
pub(super) const OVERHEAD: usize = 768;

/// What the headers of a datagram's packet would say.
#[derive(Clone, Copy)]
pub struct PacketInfo {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub link: u32,
    /// The hop limit and the traffic class. The gofer does not tell those of a packet from outside.
    pub marks: Option<(i32, i32)>,
}

pub struct Datagram {
    pub packet_info: PacketInfo,
    pub bytes: Vec<u8>,
    /// Set if the socket itself sent this datagram, and it failed with this error.
    pub(super) error: Option<Errno>,
    pub(super) arrival: Option<Duration>,
    pub(super) _charge: Charge,
}

#[derive(Default)]
pub struct Inbox {
    pub datagrams: VecDeque<Datagram>,
    pub errors: VecDeque<Datagram>,
    pub used: usize,
}

fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Inbox {
    /// False if the datagram was dropped because the buffer is full.
    pub fn push(
        &mut self,
        stack: &Stack,
        common: &Common,
        packet_info: PacketInfo,
        bytes: Vec<u8>,
        error: Option<Errno>,
    ) -> bool {
        let (cost, options) = (bytes.len() + OVERHEAD, common.options.lock());
        let charge = if self.used > options.receive_buffer { None } else { stack.budget.charge(cost as u64) };
        let Some(_charge) = charge else { return false };
        let datagram = Datagram {
            packet_info,
            bytes,
            error,
            arrival: options.timestamps.map(|_| wall_clock()),
            _charge,
        };
        self.append(datagram);
        true
    }

    pub(super) fn append(&mut self, datagram: Datagram) {
        self.used += datagram.bytes.len() + OVERHEAD;
        if datagram.error.is_some() { &mut self.errors } else { &mut self.datagrams }.push_back(datagram);
    }

    pub fn receive(
        &mut self,
        common: &Common,
        sink: &mut dyn Sink,
        flags: MessageFlags,
    ) -> SysResult<Received> {
        let wants_error = flags.contains(MessageFlags::ERRQUEUE);
        let queue = if wants_error { &mut self.errors } else { &mut self.datagrams };
        let datagram = queue.front().or_errno(EAGAIN)?;
        let length = datagram.bytes.len();
        let fitting = length.min(sink.free_space());
        let copied = sink.put(&datagram.bytes[..fitting]);
        let mut received = Received {
            count: if flags.contains(MessageFlags::TRUNC) { length } else { fitting },
            from: address::encode(common.family, datagram.packet_info.from),
            ancillary: datagram.describe(common),
            flags: flags & MessageFlags::ERRQUEUE,
        };
        received.flags.set(MessageFlags::TRUNC, fitting < length);
        if wants_error || !flags.contains(MessageFlags::PEEK) {
            queue.pop_front();
            self.used -= length + OVERHEAD;
        }
        if wants_error {
            *common.error.lock() = self.errors.front().and_then(|next| next.error);
        }
        if copied == Ok(fitting) { Ok(received) } else { err(EFAULT) }
    }
}

impl Datagram {
    fn describe(&self, common: &Common) -> Ancillary {
        let PacketInfo { from, to, link, marks } = self.packet_info;
        let mut ancillary = Ancillary::default();
        let options = common.options.lock();
        ancillary.time = options.timestamps.map(|unit| (self.arrival.unwrap_or_else(wall_clock), unit));
        if options.settings.is_empty() {
            return ancillary;
        }
        drop(options);
        let mut add = |level, switch, kind: u32, parts: &[&[u8]]| {
            if common.setting(level, switch) != 0 {
                ancillary.others.push((level, kind as i32, parts.concat()));
            }
        };
        add(IPV6, IPV6_RECVPKTINFO, IPV6_PKTINFO, &[&address::encode(AF_INET6, to)[8..24], link.as_bytes()]);
        if to.is_ipv4() {
            let own = &address::encode(AF_INET, to)[4..8];
            add(IP, IP_PKTINFO, IP_PKTINFO, &[link.as_bytes(), own, own]);
            add(IP, IP_RECVORIGDSTADDR, IP_ORIGDSTADDR, &[&address::encode(AF_INET, to)]);
        } else {
            add(IPV6, IPV6_RECVORIGDSTADDR, IPV6_ORIGDSTADDR, &[&address::encode(AF_INET6, to)]);
        }
        match marks {
            Some((hops, class)) if from.is_ipv4() => {
                add(IP, IP_RECVTTL, IP_TTL, &[hops.as_bytes()]);
                add(IP, IP_RECVTOS, IP_TOS, &[&[class as u8]]);
            }
            Some((hops, class)) => {
                add(IPV6, IPV6_RECVHOPLIMIT, IPV6_HOPLIMIT, &[hops.as_bytes()]);
                add(IPV6, IPV6_RECVTCLASS, IPV6_TCLASS, &[class.as_bytes()]);
            }
            None => {}
        }
        if let Some(error) = self.error {
            // `struct sock_extended_err`: the origin, and the type and code of the ICMP message.
            let cause: [u8; 4] = match (from.is_ipv4(), error == ECONNREFUSED) {
                (true, is_port) => [2, 3, if is_port { 3 } else { 1 }, 0],
                (false, is_port) => [3, 1, if is_port { 4 } else { 3 }, 0],
            };
            let offender = address::encode(common.family, SocketAddr::new(from.ip(), 0));
            let (level, kind) =
                if common.family == AF_INET { (IP, IP_RECVERR) } else { (IPV6, IPV6_RECVERR) };
            ancillary.others.push((
                level,
                kind as i32,
                [error.raw().as_bytes(), &cause, &[0; 8], &offender].concat(),
            ));
        }
        ancillary
    }
}
