//! A network's interfaces: the loopback, which the guest may configure, and those that the gofer shows.

use super::NetNamespace;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::netlink::{ARPHRD_LOOPBACK, IFF_LOOPBACK, IFF_LOWER_UP, IFF_RUNNING, IFF_UP};
use abi::raw::ioctl::*;
use abi::socket::{AF_INET, InterfaceList, InterfaceRequest};
use gofer_protocol::net::{Cidr, Interface, InterfaceAddress, Route, Topology};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use zerocopy::IntoBytes;

pub const LOOPBACK: u32 = 1;
pub const QUEUE_LENGTH: u32 = 1000;
const LOOPBACK_BLOCKS: [Cidr; 2] = [Cidr::v4([127, 0, 0, 1], 8), Cidr::v6([0, 0, 0, 0, 0, 0, 0, 1], 128)];
const MAX_ADDRESSES: usize = 1024;
const MIN_MTU: u32 = 68;

#[derive(Clone)]
pub struct Interfaces {
    loopback: Interface,
    pub(super) loopback_blocks: Vec<Cidr>,
    outer: Topology,
}

/// How to reach an address.
#[derive(Clone, Copy)]
pub struct Path {
    pub source: IpAddr,
    pub link: u32,
    /// `None` for an address of this network's own.
    pub route: Option<Route>,
}

impl Default for Interfaces {
    fn default() -> Self {
        let loopback = Interface {
            index: LOOPBACK,
            name: "lo".into(),
            flags: IFF_LOOPBACK,
            hardware: ARPHRD_LOOPBACK,
            hardware_address: [0; 6],
            mtu: 65_536,
        };
        Self { loopback, loopback_blocks: Vec::new(), outer: Topology::default() }
    }
}

impl Interfaces {
    pub fn links(&self) -> impl Iterator<Item = &Interface> {
        [&self.loopback].into_iter().chain(&self.outer.links)
    }

    pub fn link(&self, index: u32) -> SysResult<&Interface> {
        self.links().find(|link| link.index == index).or_errno(ENODEV)
    }

    pub fn link_named(&self, name: &[u8]) -> SysResult<&Interface> {
        let name = name.split(|byte| *byte == 0).next();
        self.links().find(|link| Some(link.name.as_bytes()) == name).or_errno(ENODEV)
    }

    pub fn addresses(&self) -> impl Iterator<Item = InterfaceAddress> {
        let own = self.loopback_blocks.iter().map(|block| InterfaceAddress { link: LOOPBACK, block: *block });
        own.chain(self.outer.addresses.iter().copied())
    }

    pub fn routes(&self) -> &[Route] {
        &self.outer.routes
    }

    pub fn set_outer(&mut self, outer: Topology) {
        self.outer = outer;
    }

    /// The assignment that makes `address` this network's own. All of an IPv4 block on the loopback is.
    pub fn owner_of(&self, address: IpAddr) -> Option<InterfaceAddress> {
        self.addresses().find(|InterfaceAddress { link, block }| {
            block.address == address || *link == LOOPBACK && address.is_ipv4() && block.contains(address)
        })
    }

    pub fn is_broadcast(&self, address: IpAddr) -> bool {
        address == Ipv4Addr::BROADCAST || self.addresses().any(|own| own.block.broadcast() == Some(address))
    }

    pub fn path_to(&self, address: IpAddr) -> SysResult<Path> {
        if let Some(own) = self.owner_of(address) {
            let path = Path { source: own.block.address, link: LOOPBACK, route: None };
            return if self.loopback.flags & IFF_UP == 0 { err(ENETUNREACH) } else { Ok(path) };
        }
        let routes = self.routes().iter().filter(|route| route.destination.contains(address));
        let route =
            routes.max_by_key(|route| (route.destination.prefix, !route.metric)).or_errno(ENETUNREACH)?;
        let candidates = self
            .addresses()
            .filter(|own| own.link == route.link && own.block.address.is_ipv4() == address.is_ipv4())
            .map(|own| own.block.address);
        let source = route.source.or(candidates.min_by_key(|own| scope_of(*own) != scope_of(address)));
        Ok(Path { source: source.or_errno(EADDRNOTAVAIL)?, link: route.link, route: Some(*route) })
    }

    /// Only the loopback is the guest's to change.
    pub fn check_configurable(&self, index: u32) -> SysResult<()> {
        if self.link(index)?.index == LOOPBACK { Ok(()) } else { err(EPERM) }
    }

    pub fn set_loopback_up(&mut self, is_up: bool) {
        if is_up == (self.loopback.flags & IFF_UP != 0) {
            return;
        }
        self.loopback.flags ^= IFF_UP | IFF_RUNNING | IFF_LOWER_UP;
        if is_up {
            let missing =
                LOOPBACK_BLOCKS.map(|block| (!self.loopback_blocks.contains(&block)).then_some(block));
            self.loopback_blocks.extend(missing.into_iter().flatten());
        } else {
            self.loopback_blocks.retain(|block| block.address.is_ipv4());
        }
    }

    pub fn set_loopback_mtu(&mut self, mtu: u32) -> SysResult<()> {
        self.loopback.mtu =
            Some(mtu).filter(|mtu| (MIN_MTU..=i32::MAX as u32).contains(mtu)).or_errno(EINVAL)?;
        Ok(())
    }

    pub fn add_loopback_address(&mut self, block: Cidr) -> SysResult<()> {
        if block.prefix > Cidr::single(block.address).prefix || block.address.is_multicast() {
            return err(EINVAL);
        }
        if self.loopback_blocks.contains(&block) {
            return err(EEXIST);
        }
        if self.loopback_blocks.len() >= MAX_ADDRESSES {
            return err(ENOBUFS);
        }
        self.loopback_blocks.push(block);
        Ok(())
    }

    pub fn remove_loopback_address(&mut self, address: IpAddr) -> SysResult<()> {
        let index = self.loopback_blocks.iter().position(|block| block.address == address);
        self.loopback_blocks.remove(index.or_errno(EADDRNOTAVAIL)?);
        Ok(())
    }

    fn first_ipv4(&self, link: u32) -> SysResult<Cidr> {
        let own = self.addresses().find(|own| own.link == link && own.block.address.is_ipv4());
        Ok(own.or_errno(EADDRNOTAVAIL)?.block)
    }
}

/// `RT_SCOPE_*`
pub fn scope_of(address: IpAddr) -> u8 {
    match address {
        _ if address.is_loopback() => 254,
        IpAddr::V6(address) if address.is_unicast_link_local() => 253,
        _ => 0,
    }
}

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

fn ipv4_value(address: IpAddr) -> [u8; 24] {
    padded(&super::inet::encode(AF_INET, SocketAddr::new(address, 0)))
}

impl NetNamespace {
    /// The ioctls that any socket takes on behalf of its network's interfaces.
    pub(super) fn ioctl(&self, task: &dyn VfsCaller, request: u32, argument: UserAddr) -> SysResult<u64> {
        match request {
            SIOCGIFCONF => self.list_addresses(task, argument.cast())?,
            SIOCGIFNAME | SIOCGIFINDEX | SIOCGIFFLAGS | SIOCGIFMTU | SIOCGIFMETRIC | SIOCGIFTXQLEN
            | SIOCGIFMAP | SIOCGIFHWADDR | SIOCGIFADDR | SIOCGIFDSTADDR | SIOCGIFNETMASK | SIOCGIFBRDADDR => {
                let answer = self.query_interface(request, task.read(argument.cast())?)?;
                task.write(argument.cast(), &answer)?
            }
            SIOCSIFFLAGS | SIOCSIFMTU | SIOCSIFADDR | SIOCSIFNETMASK => {
                let given = task.read(argument.cast())?;
                self.configure(task, |interfaces| change(interfaces, request, given))?
            }
            _ => return err(ENOTTY),
        }
        Ok(0)
    }

    fn list_addresses(&self, task: &dyn VfsCaller, pointer: UserPtr<InterfaceList>) -> SysResult<()> {
        let list = task.read(pointer)?;
        let interfaces = self.current_interfaces();
        let entries = interfaces.addresses().filter(|own| own.block.address.is_ipv4()).filter_map(|own| {
            let name = padded(interfaces.link(own.link).ok()?.name.as_bytes());
            Some(InterfaceRequest { name, value: ipv4_value(own.block.address) })
        });
        let mut entries: Vec<_> = entries.collect();
        drop(interfaces);
        if !list.entries.is_null() {
            entries.truncate(list.length.max(0) as usize / size_of::<InterfaceRequest>());
            task.write_array(list.entries.cast(), &entries)?;
        }
        task.write(pointer, &InterfaceList { length: size_of_val(&entries[..]) as i32, ..list })
    }

    fn query_interface(&self, request: u32, given: InterfaceRequest) -> SysResult<InterfaceRequest> {
        let interfaces = self.current_interfaces();
        if request == SIOCGIFNAME {
            let link = interfaces.link(u32::from_ne_bytes(padded(&given.value)))?;
            return Ok(InterfaceRequest { name: padded(link.name.as_bytes()), ..given });
        }
        let link = interfaces.link_named(&given.name)?;
        let block = interfaces.first_ipv4(link.index);
        let value = match request {
            SIOCGIFINDEX => padded(link.index.as_bytes()),
            SIOCGIFFLAGS => padded((link.flags as u16).as_bytes()),
            SIOCGIFMTU => padded(link.mtu.as_bytes()),
            SIOCGIFTXQLEN => padded(QUEUE_LENGTH.as_bytes()),
            SIOCGIFHWADDR => padded(&[link.hardware.as_bytes(), &link.hardware_address].concat()),
            SIOCGIFADDR | SIOCGIFDSTADDR => ipv4_value(block?.address),
            SIOCGIFNETMASK => ipv4_value(block?.netmask().into()),
            SIOCGIFBRDADDR => {
                let broadcast = block?.broadcast().filter(|_| link.index != LOOPBACK);
                ipv4_value(broadcast.unwrap_or(Ipv4Addr::UNSPECIFIED.into()))
            }
            _ => [0; 24],
        };
        Ok(InterfaceRequest { value, ..given })
    }
}

fn change(interfaces: &mut Interfaces, request: u32, given: InterfaceRequest) -> SysResult<()> {
    interfaces.check_configurable(interfaces.link_named(&given.name)?.index)?;
    let (number, address) = (u32::from_ne_bytes(padded(&given.value)), padded::<4>(&given.value[4..]));
    let old = interfaces.first_ipv4(LOOPBACK);
    let new = match request {
        SIOCSIFFLAGS => {
            interfaces.set_loopback_up(number & IFF_UP != 0);
            return Ok(());
        }
        SIOCSIFMTU => return interfaces.set_loopback_mtu(number),
        _ if number as u16 != AF_INET => return err(EINVAL),
        // Without a mask, an address has that of its class.
        SIOCSIFADDR if address[0] < 224 => Cidr::v4(address, 8 + 8 * address[0].leading_ones() as u8),
        SIOCSIFADDR => return err(EINVAL),
        _ => {
            let block = Cidr { prefix: u32::from_be_bytes(address).leading_ones() as u8, ..old? };
            Some(block).filter(|block| block.netmask().octets() == address).or_errno(EINVAL)?
        }
    };
    if let Ok(old) = old {
        interfaces.remove_loopback_address(old.address)?;
    }
    interfaces.add_loopback_address(new)
}
