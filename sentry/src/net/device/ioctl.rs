//! The ioctls that any socket takes on behalf of its network's interfaces.

use super::{InterfaceAddress, Interfaces};
use crate::net::NetNamespace;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::raw::ioctl::*;
use abi::socket::{AF_INET, InterfaceList, InterfaceRequest};
use gofer_protocol::net::Cidr;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use zerocopy::IntoBytes;

const SIOCETHTOOL: u32 = 0x8946;

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

fn ipv4_value(address: IpAddr) -> [u8; 24] {
    padded(&crate::net::inet::encode(AF_INET, SocketAddr::new(address, 0)))
}

impl NetNamespace {
    pub(in crate::net) fn ioctl(
        &self,
        task: &dyn VfsCaller,
        request: u32,
        argument: UserAddr,
    ) -> SysResult<u64> {
        match request {
            SIOCGIFCONF => self.list_addresses(task, argument.cast())?,
            SIOCGIFNAME | SIOCGIFINDEX | SIOCGIFFLAGS | SIOCGIFMTU | SIOCGIFMETRIC | SIOCGIFTXQLEN
            | SIOCGIFMAP | SIOCGIFHWADDR | SIOCGIFADDR | SIOCGIFDSTADDR | SIOCGIFNETMASK | SIOCGIFBRDADDR => {
                let answer = self.query_interface(request, task.read(argument.cast())?)?;
                task.write(argument.cast(), &answer)?
            }
            SIOCSIFFLAGS | SIOCSIFMTU | SIOCSIFHWADDR | SIOCSIFADDR | SIOCSIFNETMASK => {
                let given = task.read(argument.cast())?;
                self.configure(task, |devices| change(devices.edit(self.id), request, given))?
            }
            // No link has a driver to ask.
            SIOCETHTOOL => {
                let given: InterfaceRequest = task.read(argument.cast())?;
                return self.current_interfaces().link_named(given.name).and(err(EOPNOTSUPP));
            }
            _ => return err(ENOTTY),
        }
        Ok(0)
    }

    fn list_addresses(&self, task: &dyn VfsCaller, pointer: UserPtr<InterfaceList>) -> SysResult<()> {
        let list = task.read(pointer)?;
        let interfaces = self.current_interfaces();
        let entries = interfaces.addresses().filter(|own| own.block.address.is_ipv4()).filter_map(|own| {
            let name = own.label.unwrap_or(padded(interfaces.link(own.link).ok()?.name.as_bytes()));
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
        let link = interfaces.link_named(given.name)?;
        let own = interfaces.first_ipv4(link.index);
        let value = match request {
            SIOCGIFINDEX => padded(link.index.as_bytes()),
            SIOCGIFFLAGS => padded((link.flags() as u16).as_bytes()),
            SIOCGIFMTU => padded(link.mtu.as_bytes()),
            SIOCGIFTXQLEN => padded(link.queue_length.as_bytes()),
            SIOCGIFHWADDR => padded(&[link.hardware.as_bytes(), &link.hardware_address].concat()),
            SIOCGIFADDR | SIOCGIFDSTADDR => ipv4_value(own?.block.address),
            SIOCGIFNETMASK => ipv4_value(own?.block.netmask().into()),
            SIOCGIFBRDADDR => ipv4_value(own?.broadcast.unwrap_or(Ipv4Addr::UNSPECIFIED.into())),
            _ => [0; 24],
        };
        Ok(InterfaceRequest { value, ..given })
    }
}

fn change(interfaces: &mut Interfaces, request: u32, given: InterfaceRequest) -> SysResult<()> {
    let index = interfaces.link_named(given.name)?.index;
    let (number, address) = (u32::from_ne_bytes(padded(&given.value)), padded::<4>(&given.value[4..]));
    let (old, link) = (interfaces.first_ipv4(index).map(|own| own.block), interfaces.own_link(index)?);
    let new = match request {
        SIOCSIFFLAGS => return interfaces.set_flags(index, number, u16::MAX.into()),
        SIOCSIFMTU => return link.set_mtu(number),
        SIOCSIFHWADDR if number as u16 == link.hardware => {
            return link.set_hardware_address(&given.value[2..]);
        }
        SIOCSIFHWADDR => return err(EINVAL),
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
        interfaces.remove_address(index, old.address, Some(old.prefix))?;
    }
    if new.address.is_unspecified() {
        Ok(())
    } else {
        interfaces.add_address(InterfaceAddress::new(index, new))
    }
}
