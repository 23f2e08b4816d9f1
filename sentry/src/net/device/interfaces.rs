//! The links and addresses of one network namespace.

use super::conf::{Conf, Setting};
use super::fib::{Route, scope_of};
use super::link::{BridgePort, LOOPBACK, Link, LinkKind};
use crate::base::ObjectId;
use crate::prelude::*;
use abi::netlink::{IFF_LOWER_UP, IFF_RUNNING, IFF_UP};
use abi::raw::netlink::IFA_F_NOPREFIXROUTE;
use gofer_protocol::net::{Cidr, Topology};
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

const LOOPBACK_BLOCKS: [Cidr; 2] = [Cidr::v4([127, 0, 0, 1], 8), Cidr::v6([0, 0, 0, 0, 0, 0, 0, 1], 128)];
/// Of links, of addresses and of routes, each.
pub(super) const MAX_ENTRIES: usize = 1024;
const MAX_NAME: usize = 15;

#[derive(Clone)]
pub struct Interfaces {
    /// The namespace's id.
    pub network: ObjectId,
    pub(super) links: BTreeMap<u32, Link>,
    /// In the order of their links.
    pub(super) addresses: Vec<InterfaceAddress>,
    pub(super) routes: Vec<Route>,
    pub(super) all: Conf,
    pub(super) default: Conf,
    pub(super) last_index: u32,
}

/// An address of a link, with the size of its subnet.
#[derive(Clone, Copy, PartialEq)]
pub struct InterfaceAddress {
    pub link: u32,
    pub block: Cidr,
    pub broadcast: Option<IpAddr>,
    /// `IFA_F_*`
    pub flags: u32,
    /// `RT_SCOPE_*`
    pub scope: u8,
    /// If it is not its link's name. It is padded with NULs.
    pub label: Option<[u8; 16]>,
}

impl InterfaceAddress {
    /// With its subnet's broadcast address, unless it is on the loopback.
    pub fn new(link: u32, block: Cidr) -> Self {
        Self {
            link,
            block,
            broadcast: block.broadcast().filter(|_| link != LOOPBACK),
            flags: 0,
            scope: scope_of(block.address),
            label: None,
        }
    }

    /// The route to its subnet that Linux adds.
    fn prefix_route(&self) -> Option<Route> {
        let is_single = self.block.address.is_ipv4() && self.block == Cidr::single(self.block.address);
        (self.link != LOOPBACK && self.flags & IFA_F_NOPREFIXROUTE == 0 && !is_single)
            .then(|| Route::to_subnet(self.link, self.block))
    }
}

impl Interfaces {
    pub(super) fn new(network: ObjectId) -> Self {
        let loopback = Link { index: LOOPBACK, ..Link::new(LinkKind::Loopback, "lo") };
        let (addresses, routes, all, default) = Default::default();
        Self {
            network,
            links: [(LOOPBACK, loopback)].into(),
            addresses,
            routes,
            all,
            default,
            last_index: LOOPBACK,
        }
    }

    /// About what it holds beyond a new namespace's.
    pub(super) fn cost(&self) -> u64 {
        (1024 * (self.links.len() - 1) + 256 * (self.addresses.len().saturating_sub(2) + self.routes.len()))
            as u64
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.links.values()
    }

    pub fn link(&self, index: u32) -> SysResult<&Link> {
        self.links.get(&index).or_errno(ENODEV)
    }

    pub(super) fn link_mut(&mut self, index: u32) -> SysResult<&mut Link> {
        self.links.get_mut(&index).or_errno(ENODEV)
    }

    /// The links that the gofer shows are not the guest's to change.
    pub fn own_link(&mut self, index: u32) -> SysResult<&mut Link> {
        Some(self.link_mut(index)?).filter(|link| !link.is_uplink()).or_errno(EPERM)
    }

    pub fn link_named(&self, name: impl AsRef<[u8]>) -> SysResult<&Link> {
        let name = name.as_ref().split(|byte| *byte == 0).next();
        self.links().find(|link| Some(link.name.as_bytes()) == name).or_errno(ENODEV)
    }

    pub fn ports(&self, bridge: u32) -> impl Iterator<Item = &Link> {
        self.links().filter(move |link| link.port.is_some_and(|port| port.bridge == bridge))
    }

    /// A name that no link has, in which `%d` has become the least number that makes it so.
    fn free_name(&self, pattern: &str) -> SysResult<String> {
        let taken: BTreeSet<_> = self.links().map(|link| &*link.name).collect();
        let mut names = (0..=taken.len()).map(|number| pattern.replacen("%d", &number.to_string(), 1));
        let name = names.find(|name| !taken.contains(&**name)).or_errno(EEXIST)?;
        let is_barred = |it: char| matches!(it, '/' | ':' | '%' | '\0') || it.is_ascii_whitespace();
        let is_valid =
            name.len() <= MAX_NAME && !matches!(&*name, "" | "." | "..") && !name.contains(is_barred);
        Some(name).filter(|_| is_valid).or_errno(EINVAL)
    }

    fn free_index(&mut self) -> u32 {
        loop {
            self.last_index = self.last_index % i32::MAX as u32 + 1;
            if !self.links.contains_key(&self.last_index) {
                return self.last_index;
            }
        }
    }

    /// Returns its index, which is chosen here if it is 0.
    pub fn add_link(&mut self, mut link: Link) -> SysResult<u32> {
        match link.index {
            _ if self.links.len() >= MAX_ENTRIES => return err(ENOBUFS),
            0 => link.index = self.free_index(),
            index if index > i32::MAX as u32 => return err(EINVAL),
            index if self.links.contains_key(&index) => return err(EBUSY),
            _ => {}
        }
        (link.name, link.conf) = (self.free_name(&link.name)?, self.default);
        Ok(self.links.entry(link.index).or_insert(link).index)
    }

    /// Returns it down, and in no bridge.
    pub(super) fn remove_link(&mut self, index: u32) -> Option<Link> {
        let link = self.links.remove(&index)?;
        self.addresses.retain(|own| own.link != index);
        self.routes.retain(|route| route.link != index);
        self.prune_routes();
        self.links.values_mut().for_each(|other| _ = other.port.take_if(|port| port.bridge == index));
        Some(Link { flags: link.flags & !IFF_UP, port: None, ..link })
    }

    pub fn rename(&mut self, index: u32, name: &str) -> SysResult<()> {
        if self.own_link(index)?.name != name {
            self.link_mut(index)?.name = self.free_name(name)?;
        }
        Ok(())
    }

    /// Puts a link in a bridge, or for 0 in none.
    pub fn set_master(&mut self, index: u32, bridge: u32) -> SysResult<()> {
        if bridge != 0 && self.link(bridge).or_errno(EINVAL)?.kind != LinkKind::Bridge {
            return err(EOPNOTSUPP);
        }
        let link = self.own_link(index)?;
        match link.kind {
            _ if link.port.map_or(0, |port| port.bridge) == bridge => {}
            LinkKind::Loopback => return err(EINVAL),
            LinkKind::Bridge => return err(ELOOP),
            _ => link.port = (bridge != 0).then_some(BridgePort { bridge, hairpin: false, isolated: false }),
        }
        Ok(())
    }

    pub(super) fn update_bridge_carriers(&mut self) {
        let running = self.links().filter(|link| link.is_running());
        let fed: BTreeSet<_> = running.filter_map(|link| Some(link.port?.bridge)).collect();
        for bridge in self.links.values_mut().filter(|link| link.kind == LinkKind::Bridge) {
            bridge.has_carrier = fed.contains(&bridge.index);
        }
    }

    /// Sets those of `flags` that are in `mask`.
    pub fn set_flags(&mut self, index: u32, flags: u32, mask: u32) -> SysResult<()> {
        let link = self.own_link(index)?;
        let was_up = link.is_up();
        link.set_flags(link.flags & !mask | flags & mask);
        match (was_up, link.is_up()) {
            (false, true) => self.bring_up(index),
            (true, false) => {
                if index == LOOPBACK || self.effective_setting(index, Setting::KeepAddrOnDown) <= 0 {
                    self.flush_ipv6(index);
                }
                self.routes.retain(|route| route.link != index);
            }
            _ => {}
        }
        Ok(())
    }

    /// Gives a link that is up the addresses and routes that come by themselves.
    pub(super) fn bring_up(&mut self, index: u32) {
        if !self.link(index).is_ok_and(Link::is_up) {
            return;
        }
        for block in LOOPBACK_BLOCKS.into_iter().filter(|_| index == LOOPBACK) {
            let _ = self.add_address(InterfaceAddress::new(LOOPBACK, block));
        }
        let on_link = self.addresses.iter().filter(|own| own.link == index);
        for route in Vec::from_iter(on_link.filter_map(InterfaceAddress::prefix_route)) {
            let is_like = |other: &Route| (other.destination, other.link) == (route.destination, route.link);
            if !self.routes.iter().any(is_like) {
                self.routes.push(route);
            }
        }
    }

    pub(super) fn flush_ipv6(&mut self, index: u32) {
        self.addresses.retain(|own| own.link != index || own.block.address.is_ipv4());
        self.routes.retain(|route| route.link != index || route.destination.address.is_ipv4());
    }

    pub fn addresses(&self) -> impl Iterator<Item = InterfaceAddress> {
        self.addresses.iter().copied()
    }

    /// The assignment that makes `address` this network's own. All of an IPv4 block on the loopback is.
    pub fn owner_of(&self, address: IpAddr) -> Option<InterfaceAddress> {
        self.addresses().find(|InterfaceAddress { link, block, .. }| {
            block.address == address || *link == LOOPBACK && address.is_ipv4() && block.contains(address)
        })
    }

    pub fn is_broadcast(&self, address: IpAddr) -> bool {
        address == Ipv4Addr::BROADCAST || self.addresses().any(|own| own.block.broadcast() == Some(address))
    }

    pub(super) fn insert_address(&mut self, new: InterfaceAddress) {
        self.addresses.insert(self.addresses.partition_point(|own| own.link <= new.link), new);
    }

    pub fn add_address(&mut self, new: InterfaceAddress) -> SysResult<()> {
        let (Cidr { address, prefix }, link) = (new.block, self.own_link(new.link)?);
        if address.is_ipv6() && link.conf.get(Setting::DisableIpv6) != 0 {
            return err(EACCES);
        }
        if prefix > Cidr::single(address).prefix || address.is_multicast() {
            return err(EINVAL);
        }
        let is_same = |own: InterfaceAddress| {
            own.link == new.link
                && own.block.address == address
                && (address.is_ipv6() || own.block.prefix == prefix)
        };
        if self.addresses().any(is_same) {
            return err(EEXIST);
        }
        if self.addresses.len() >= MAX_ENTRIES {
            return err(ENOBUFS);
        }
        self.insert_address(new);
        if new.link != LOOPBACK {
            self.bring_up(new.link);
        }
        Ok(())
    }

    /// Without a prefix, it removes the first with any.
    pub fn remove_address(&mut self, link: u32, address: IpAddr, prefix: Option<u8>) -> SysResult<()> {
        self.own_link(link)?;
        let place = self.addresses().position(|own| {
            own.link == link && own.block == Cidr { address, prefix: prefix.unwrap_or(own.block.prefix) }
        });
        let old = self.addresses.remove(place.or_errno(EADDRNOTAVAIL)?);
        // A link's IPv4 routes go with its last IPv4 address.
        let is_last = address.is_ipv4() && self.first_ipv4(link).is_err();
        self.routes.retain(|route| {
            let is_stranded = is_last && route.link == link && route.destination.address.is_ipv4();
            !is_stranded && Some(*route) != old.prefix_route()
        });
        self.prune_routes();
        if link != LOOPBACK {
            self.bring_up(link);
        }
        Ok(())
    }

    pub(super) fn first_ipv4(&self, link: u32) -> SysResult<InterfaceAddress> {
        self.addresses().find(|own| own.link == link && own.block.address.is_ipv4()).or_errno(EADDRNOTAVAIL)
    }

    /// Replaces what the gofer shows. One of its links keeps its index and its name there, unless a guest's link has that.
    pub fn set_uplinks(&mut self, Topology { links, addresses, routes }: Topology) {
        let mut old: BTreeMap<_, _> = self.links.extract_if(.., |_, link| link.is_uplink()).collect();
        self.addresses.retain(|own| !old.contains_key(&own.link));
        self.routes.retain(|route| !route.is_uplinks);
        let mut indices = BTreeMap::new();
        for shown in links {
            let kind = LinkKind::Uplink(shown.index);
            let known = old.extract_if(.., |_, link| link.kind == kind).next().map(|(_, link)| link);
            let mut link = known.unwrap_or_else(|| {
                let is_taken = self.links.contains_key(&shown.index) || old.contains_key(&shown.index);
                let index = if is_taken { self.free_index() } else { shown.index };
                Link { index, conf: self.default, ..Link::new(kind, "") }
            });
            let name = self.link_named(&shown.name).map_or(Ok(shown.name), |_| self.free_name("eth%d"));
            (link.name, link.flags) = (name.unwrap_or_default(), shown.flags & !(IFF_RUNNING | IFF_LOWER_UP));
            (link.hardware, link.hardware_address) = (shown.hardware, shown.hardware_address);
            (link.has_carrier, link.mtu) = (shown.flags & IFF_RUNNING != 0, shown.mtu);
            indices.insert(shown.index, link.index);
            self.links.insert(link.index, link);
        }
        self.routes.retain(|route| !old.contains_key(&route.link));
        for shown in addresses {
            let Some(link) = indices.get(&shown.link) else { continue };
            self.insert_address(InterfaceAddress::new(*link, shown.block));
        }
        let routes =
            routes.into_iter().filter_map(|shown| Some(Route::of_uplink(*indices.get(&shown.link)?, shown)));
        self.routes.splice(..0, routes);
        self.prune_routes();
    }
}
