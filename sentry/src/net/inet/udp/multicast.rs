//! Multicast among guests. The host is not told of the groups that they join.

use super::inbox::PacketInfo;
use super::{State, UdpSocket};
use crate::net::device::{LOOPBACK, Path};
use crate::net::inet::address;
use crate::net::inet::sockopts::{IP, IPV6};
use crate::net::options::parse;
use crate::net::{NetNamespace, OptionValue};
use crate::prelude::*;
use abi::raw::net::*;
use abi::socket::{AF_INET, AF_INET6};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

/// For one socket: `igmp_max_memberships`, and about what `optmem_max` allows for IPv6.
pub(super) const MAX_MEMBERSHIPS: [usize; 2] = [20, 320];
/// `struct group_req` has an interface, and then a `struct sockaddr_storage`.
const GROUP_REQUEST_SIZE: usize = 136;

/// A group on a link.
pub type Channel = (IpAddr, u32);

#[derive(Default)]
pub struct Multicast {
    pub(super) memberships: Vec<Membership>,
    /// The link to send on, or 0, for IPv4 and for IPv6.
    pub(super) links: [u32; 2],
    /// The address by which IPv4's was chosen.
    pub(super) source: Option<Ipv4Addr>,
}

pub(super) struct Membership {
    network: Arc<NetNamespace>,
    pub(super) channel: Channel,
}

impl Membership {
    pub(super) fn new(network: Arc<NetNamespace>, channel: Channel) -> Self {
        *network.inet.channels.lock().entry(channel).or_default() += 1;
        Self { network, channel }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut channels = self.network.inet.channels.lock();
        match channels.get_mut(&self.channel) {
            Some(members @ 2..) => *members -= 1,
            _ => _ = channels.remove(&self.channel),
        }
    }
}

impl UdpSocket {
    /// The link that is named by its index, or else by an address on it.
    fn named_link(&self, index: u32, own: Ipv4Addr) -> SysResult<Option<u32>> {
        let interfaces = self.common.network.current_interfaces();
        match index {
            0 if own.is_unspecified() => Ok(None),
            0 => Ok(Some(interfaces.owner_of(own.into()).or_errno(ENODEV)?.link)),
            _ => Ok(Some(interfaces.link(index)?.index)),
        }
    }

    /// Reads any of the forms of a request to join or leave. Without a link, it is for the routes to choose.
    fn read_membership(&self, level: i32, name: u32, value: &[u8]) -> SysResult<(IpAddr, Option<u32>)> {
        let mut own = Ipv4Addr::UNSPECIFIED;
        let (group, index) = if matches!(name, MCAST_JOIN_GROUP | MCAST_LEAVE_GROUP) {
            let family = if level == IP { AF_INET } else { AF_INET6 };
            let stored = value.get(8..GROUP_REQUEST_SIZE).or_errno(EINVAL)?;
            (address::decode(family, stored).or_errno(EINVAL)?.ip(), parse(value)?)
        } else if level == IP {
            let [group, address] = parse::<[[u8; 4]; 2]>(value)?;
            own = address.into();
            (group.into(), parse(&value[8..]).unwrap_or(0))
        } else {
            (Ipv6Addr::from(parse::<[u8; 16]>(value)?).into(), parse(&value[16..])?)
        };
        if group.is_multicast() { Ok((group, self.named_link(index, own)?)) } else { err(EINVAL) }
    }

    fn join(&self, multicast: &mut Multicast, (group, link): (IpAddr, Option<u32>)) -> SysResult<()> {
        let network = self.common.network.clone();
        let routed = || network.interfaces().path_to(group).map(|path| path.link).or_errno(ENODEV);
        let channel = (group, link.map_or_else(routed, Ok)?);
        if multicast.memberships.iter().any(|it| it.channel == channel) {
            return err(EADDRINUSE);
        }
        let alike = multicast.memberships.iter().filter(|it| it.channel.0.is_ipv6() == group.is_ipv6());
        if alike.count() >= MAX_MEMBERSHIPS[usize::from(group.is_ipv6())] {
            return err(ENOBUFS);
        }
        multicast.memberships.push(Membership::new(network, channel));
        Ok(())
    }

    /// False if it is not an option of multicast.
    pub(super) fn set_multicast_option(
        &self,
        multicast: &mut Multicast,
        level: i32,
        name: u32,
        value: &[u8],
    ) -> SysResult<bool> {
        match (level, name) {
            (IPV6, _) if self.common.family != AF_INET6 => return Ok(false),
            (IP, IP_ADD_MEMBERSHIP) | (IPV6, IPV6_ADD_MEMBERSHIP) | (IP | IPV6, MCAST_JOIN_GROUP) => {
                self.join(multicast, self.read_membership(level, name, value)?)?
            }
            (IP, IP_DROP_MEMBERSHIP) | (IPV6, IPV6_DROP_MEMBERSHIP) | (IP | IPV6, MCAST_LEAVE_GROUP) => {
                let (group, link) = self.read_membership(level, name, value)?;
                let is_meant = |it: &Membership| it.channel == (group, link.unwrap_or(it.channel.1));
                let index = multicast.memberships.iter().position(is_meant).or_errno(EADDRNOTAVAIL)?;
                multicast.memberships.remove(index);
            }
            (IP, IP_MULTICAST_IF) => {
                // An address alone, or a `struct ip_mreq` or `struct ip_mreqn`.
                let own =
                    Ipv4Addr::from(parse::<[u8; 4]>(if value.len() < 8 { value } else { &value[4..] })?);
                let index = parse::<[u32; 3]>(value).map_or(0, |words| words[2]);
                multicast.links[0] = self.named_link(index, own).or_errno(EADDRNOTAVAIL)?.unwrap_or(0);
                multicast.source = Some(own).filter(|own| !own.is_unspecified());
            }
            (IPV6, IPV6_MULTICAST_IF) => {
                multicast.links[1] = self.named_link(parse(value)?, Ipv4Addr::UNSPECIFIED)?.unwrap_or(0)
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub(super) fn multicast_option(&self, level: i32, name: u32) -> Option<OptionValue> {
        let multicast = &self.state.lock().multicast;
        match (level, name) {
            (IP, IP_MULTICAST_IF) => {
                Some(OptionValue::of(&multicast.source.unwrap_or(Ipv4Addr::UNSPECIFIED).octets()))
            }
            (IPV6, IPV6_MULTICAST_IF) if self.common.family == AF_INET6 => {
                Some(OptionValue::of(&multicast.links[1]))
            }
            _ => None,
        }
    }

    /// The route to a group, if the socket has chosen a link or is bound to an address on one.
    pub(super) fn chosen_path(&self, state: &State, to: IpAddr, bound: Option<IpAddr>) -> Option<Path> {
        let interfaces = self.common.network.interfaces();
        let bound = bound.filter(|bound| !bound.is_unspecified() && bound.is_ipv4() == to.is_ipv4());
        let link = match state.multicast.links[usize::from(to.is_ipv6())] {
            0 => interfaces.owner_of(bound.filter(IpAddr::is_ipv4)?)?.link,
            link => link,
        };
        let on_link = interfaces.addresses().filter(|own| own.link == link).map(|own| own.block.address);
        let chosen = bound.into_iter().chain(state.multicast.source.map(IpAddr::V4));
        let source = chosen.chain(on_link).find(|own| own.is_ipv4() == to.is_ipv4())?;
        // Linux gives the loopback no route for IPv6 groups.
        (to.is_ipv4() || link != LOOPBACK).then_some(Path { source, link, gateway: None, is_local: false })
    }

    /// Whether what it sends to a group by `link` reaches the members in its own network.
    pub(super) fn loops_back(&self, to: SocketAddr, link: u32) -> bool {
        let (level, name) = if to.is_ipv4() { (IP, IP_MULTICAST_LOOP) } else { (IPV6, IPV6_MULTICAST_LOOP) };
        link == LOOPBACK || self.common.setting(level, name) != 0
    }

    /// The sockets of a network that hear a datagram to a group.
    pub(super) fn members(
        network: &NetNamespace,
        PacketInfo { from, to, link, .. }: PacketInfo,
    ) -> Vec<Arc<Self>> {
        let (level, all) = if to.is_ipv4() { (IP, IP_MULTICAST_ALL) } else { (IPV6, IPV6_MULTICAST_ALL) };
        let channel = (to.ip(), link);
        if !network.inet.channels.lock().contains_key(&channel) {
            return Vec::new();
        }
        let listens = |socket: &Arc<Self>| {
            socket.common.setting(level, all) != 0
                || socket.state.lock().multicast.memberships.iter().any(|it| it.channel == channel)
        };
        network.inet.udp.find_all(from, to, link).iter().filter_map(Weak::upgrade).filter(listens).collect()
    }
}
