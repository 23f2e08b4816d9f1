//! The options of the IP, IPv6, TCP and UDP levels that are plain numbers.
//!
//! Most tune how packets are sent and resent. With no packets, they are kept and have nothing to act on.

use super::{TCP, UDP};
use crate::net::options::parse;
use crate::net::{Common, OptionValue};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::raw::net::*;
use abi::socket::{AF_INET6, SOL_SOCKET, SocketKind};
use std::ops::RangeInclusive;

pub const IP: i32 = 0;
pub const IPV6: i32 = 41;
pub const UDP_CORK: u32 = 1;
pub const UDP_SEGMENT: u32 = 103;
const UDP_GRO: u32 = 104;
pub const DEFAULT_HOPS: i32 = crate::net::packet::DEFAULT_HOPS as i32;

enum Values {
    Switch,
    Within(RangeInclusive<i32>),
    /// Also accepts -1, which means the default.
    Optional(RangeInclusive<i32>),
    Byte,
}

/// The default, and what it may be changed to.
fn describe(level: i32, name: u32) -> Option<(i32, Values)> {
    use Values::*;
    Some(match (level, name) {
        (IP, IP_PKTINFO | IP_RECVERR | IP_RECVTTL | IP_RECVTOS | IP_RECVOPTS | IP_RETOPTS) => (0, Switch),
        (IP, IP_RECVORIGDSTADDR) | (IPV6, IPV6_RECVORIGDSTADDR) => (0, Switch),
        // It allows datagrams to be joined, and none is.
        (UDP, UDP_GRO) => (0, Switch),
        (UDP, UDP_SEGMENT) => (0, Within(0..=u16::MAX.into())),
        (IP, IP_FREEBIND | IP_BIND_ADDRESS_NO_PORT) => (0, Switch),
        (IP, IP_MULTICAST_LOOP | IP_MULTICAST_ALL) => (1, Switch),
        (IP, IP_TOS) => (0, Byte),
        (IP, IP_TTL) => (DEFAULT_HOPS, Optional(1..=255)),
        (IP, IP_MULTICAST_TTL) | (IPV6, IPV6_MULTICAST_HOPS) => (1, Optional(0..=255)),
        (IP, IP_MTU_DISCOVER) | (IPV6, IPV6_MTU_DISCOVER) => (1, Within(0..=5)),
        (IPV6, IPV6_V6ONLY | IPV6_RECVERR | IPV6_FREEBIND | IPV6_DONTFRAG | IPV6_FLOWINFO_SEND) => {
            (0, Switch)
        }
        (IPV6, IPV6_RECVPKTINFO | IPV6_RECVHOPLIMIT | IPV6_RECVTCLASS | IPV6_RECVPATHMTU) => (0, Switch),
        (IPV6, IPV6_RECVHOPOPTS | IPV6_RECVDSTOPTS | IPV6_RECVRTHDR) => (0, Switch),
        (IPV6, IPV6_MULTICAST_LOOP | IPV6_MULTICAST_ALL) => (1, Switch),
        (IPV6, IPV6_UNICAST_HOPS) => (DEFAULT_HOPS, Optional(0..=255)),
        // What is read is the path's.
        (IPV6, IPV6_MTU) => (0, Within(0..=i32::MAX)),
        (IPV6, IPV6_TCLASS) => (0, Optional(0..=255)),
        (TCP, TCP_NODELAY | TCP_CORK | TCP_THIN_LINEAR_TIMEOUTS) | (UDP, UDP_CORK) => (0, Switch),
        (TCP, TCP_QUICKACK) => (1, Switch),
        (TCP, TCP_MAXSEG) => (536, Within(0..=32_767)),
        (TCP, TCP_KEEPIDLE) => (7200, Within(1..=32_767)),
        (TCP, TCP_KEEPINTVL) => (75, Within(1..=32_767)),
        (TCP, TCP_KEEPCNT) => (9, Within(1..=127)),
        (TCP, TCP_SYNCNT) => (6, Within(1..=127)),
        (TCP, TCP_LINGER2) => (60, Within(i32::MIN..=i32::MAX)),
        (TCP, TCP_DEFER_ACCEPT | TCP_NOTSENT_LOWAT) => (0, Within(i32::MIN..=i32::MAX)),
        (TCP, TCP_USER_TIMEOUT | TCP_WINDOW_CLAMP | TCP_FASTOPEN) => (0, Within(0..=i32::MAX)),
        _ => return None,
    })
}

impl Common {
    /// `None` unless it has been set.
    pub(super) fn chosen_setting(&self, level: i32, name: u32) -> Option<i32> {
        self.options
            .lock()
            .settings
            .iter()
            .find(|setting| setting.0 == (level, name))
            .map(|setting| setting.1)
    }

    pub(super) fn setting(&self, level: i32, name: u32) -> i32 {
        self.chosen_setting(level, name)
            .unwrap_or_else(|| describe(level, name).map_or(0, |(default, _)| default))
    }

    /// That of `SO_BINDTODEVICE`, or 0.
    pub(super) fn bound_link(&self) -> u32 {
        self.setting(SOL_SOCKET, SO_BINDTOIFINDEX) as u32
    }

    fn bound_link_name(&self, room: usize) -> SysResult<Vec<u8>> {
        match self.bound_link() {
            0 => Ok(Vec::new()),
            _ if room < IFNAMSIZ as usize => err(EINVAL),
            index => Ok([self.network.link(index)?.name.as_bytes(), &[0]].concat()),
        }
    }

    fn bind_to_link(&self, task: &dyn VfsCaller, name: u32, value: &[u8]) -> SysResult<()> {
        let index = match value {
            _ if name == SO_BINDTOIFINDEX => {
                Some(parse(value)?).filter(|index| *index >= 0).or_errno(EINVAL)?
            }
            [] | [0, ..] => 0,
            _ => self.network.current_interfaces().link_named(value)?.index as i32,
        };
        if self.bound_link() != 0 && !self.network.grants(task, Caps::NET_RAW) {
            return err(EPERM);
        }
        self.keep_setting(SOL_SOCKET, SO_BINDTOIFINDEX, index);
        Ok(())
    }

    fn keep_setting(&self, level: i32, name: u32, number: i32) {
        let settings = &mut self.options.lock().settings;
        settings.retain(|setting| setting.0 != (level, name));
        settings.push(((level, name), number));
    }

    pub(super) fn has_level(&self, level: i32) -> bool {
        [SOL_SOCKET, IP, self.protocol].contains(&level) || level == IPV6 && self.family == AF_INET6
    }

    pub(super) fn inet_option(&self, level: i32, name: u32, room: usize) -> SysResult<OptionValue> {
        match (level, name) {
            _ if !self.has_level(level) => {
                err(if self.family == AF_INET6 { ENOPROTOOPT } else { EOPNOTSUPP })
            }
            // None can be set.
            (IP, IP_OPTIONS) => Ok(OptionValue::Bytes(Vec::new())),
            (SOL_SOCKET, SO_BINDTODEVICE) => self.bound_link_name(room).map(OptionValue::Bytes),
            (SOL_SOCKET, SO_BINDTOIFINDEX) => Ok(OptionValue::of(&self.bound_link())),
            (SOL_SOCKET, SO_PEERCRED) => Ok(OptionValue::of(&[0, Uid::MAX, Gid::MAX])),
            _ if describe(level, name).is_none() => Err(unsupported("an option of IP sockets", ENOPROTOOPT)),
            (IP, _) if room < size_of::<i32>() => Ok(OptionValue::of(&(self.setting(level, name) as u8))),
            _ => Ok(OptionValue::of(&self.setting(level, name))),
        }
    }

    pub(super) fn set_inet_option(
        &self,
        task: &dyn VfsCaller,
        level: i32,
        name: u32,
        value: &[u8],
        is_bound: bool,
    ) -> SysResult<()> {
        let (default, values) = match (level, name) {
            _ if !self.has_level(level) => return err(ENOPROTOOPT),
            (SOL_SOCKET, SO_BINDTODEVICE | SO_BINDTOIFINDEX) => return self.bind_to_link(task, name, value),
            (IP, IP_OPTIONS) if value.is_empty() => return Ok(()),
            // Datagram sockets deal with these themselves.
            (IP, IP_ADD_MEMBERSHIP) | (IPV6, IPV6_ADD_MEMBERSHIP) => return err(EPROTO),
            (IP, IP_MULTICAST_IF) => return err(EINVAL),
            (IPV6, IPV6_V6ONLY) if is_bound => return err(EINVAL),
            (IP, IP_MULTICAST_TTL) if self.kind == SocketKind::Stream => return err(EINVAL),
            _ => describe(level, name).ok_or_else(|| unsupported("an option of IP sockets", ENOPROTOOPT))?,
        };
        let given: i32 = match value {
            [byte] | [byte, _] | [byte, _, _] if level == IP => (*byte).into(),
            _ => parse(value)?,
        };
        let number = match values {
            Values::Switch => (given != 0).into(),
            // On a stream socket the low bits are reserved for ECN.
            Values::Byte => given & if self.kind == SocketKind::Stream { 0xfc } else { 0xff },
            Values::Optional(_) if given == -1 => default,
            Values::Within(range) | Values::Optional(range) if range.contains(&given) => given,
            _ => return err(EINVAL),
        };
        self.keep_setting(level, name, number);
        Ok(())
    }
}
