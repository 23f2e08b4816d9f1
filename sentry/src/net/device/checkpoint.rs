//! The records of a network namespace's links, addresses and routes.

use super::conf::Conf;
use super::counters::{Counters, Hops};
use super::interfaces::MAX_ENTRIES;
use super::link::BridgePort;
use super::{Devices, InterfaceAddress, Interfaces, LOOPBACK, Link, LinkId, LinkKind, Route};
use crate::checkpoint::*;
use crate::net::NetNamespace;
use crate::prelude::*;
use abi::netlink::{IFF_UP, UNICAST_ROUTE};
use gofer_protocol::net::Cidr;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;

const MAX_ALIAS: usize = 255;
/// More than a packet can cross.
const MAX_HOPS: usize = 4096;

#[derive(Serialize, Deserialize)]
pub struct LoopbackRecord {
    is_up: bool,
    mtu: u32,
    /// Each with the length of its prefix.
    addresses: Vec<(Text<IpAddr>, u8)>,
}

impl LoopbackRecord {
    pub fn new(interfaces: &Interfaces) -> Result<Self> {
        let (link, own) =
            (interfaces.link(LOOPBACK)?, interfaces.addresses().filter(|own| own.link == LOOPBACK));
        let addresses = own.map(|own| (Text(own.block.address), own.block.prefix)).collect();
        Ok(Self { is_up: link.is_up(), mtu: link.mtu, addresses })
    }

    pub fn restore(self, interfaces: &mut Interfaces) -> SysResult<()> {
        interfaces.set_flags(LOOPBACK, if self.is_up { IFF_UP } else { 0 }, IFF_UP)?;
        interfaces.link_mut(LOOPBACK)?.set_mtu(self.mtu)?;
        interfaces.addresses.retain(|own| own.link != LOOPBACK);
        let mut blocks = self.addresses.into_iter().map(|(Text(address), prefix)| Cidr { address, prefix });
        blocks.try_for_each(|block| interfaces.add_address(InterfaceAddress::new(LOOPBACK, block)))
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct DevicesRecord {
    links: Vec<LinkRecord>,
    /// Without those that the gofer shows.
    addresses: Vec<AddressRecord>,
    routes: Vec<RouteRecord>,
    conf_all: Vec<i32>,
    conf_default: Vec<i32>,
    last_ifindex: u32,
}

#[derive(Serialize, Deserialize)]
struct LinkRecord {
    ifindex: u32,
    name: String,
    alias: String,
    kind: KindRecord,
    flags: u32,
    address: [u8; 6],
    mtu: u32,
    txqlen: u32,
    /// Its bridge, and whether it is a hairpin and isolated there.
    port: Option<(u32, bool, bool)>,
    conf: Vec<i32>,
    counters: Ref,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum KindRecord {
    Loopback,
    /// With its index in the gofer's namespace.
    Uplink(u32),
    /// With the namespace and the index of its peer.
    Veth(Ref, u32),
    Bridge,
    Dummy,
}

#[derive(Serialize, Deserialize)]
struct AddressRecord {
    ifindex: u32,
    address: Text<IpAddr>,
    prefix: u8,
    broadcast: Option<Text<IpAddr>>,
    flags: u32,
    scope: u8,
    label: Option<ByteBuf>,
}

#[derive(Serialize, Deserialize)]
struct RouteRecord {
    destination: Text<IpAddr>,
    prefix: u8,
    r#type: u8,
    ifindex: u32,
    gateway: Option<Text<IpAddr>>,
    source: Option<Text<IpAddr>>,
    metric: u32,
    protocol: u8,
}

fn restore_conf(values: &[i32]) -> Conf {
    let mut conf = Conf::default();
    conf.0.iter_mut().zip(values).for_each(|(own, value)| *own = *value);
    conf
}

impl LinkRecord {
    /// `None` for a veth whose peer's namespace has ended, and which is about to be deleted.
    fn new(devices: &Devices, link: &Link, saver: &mut Saver) -> Option<Self> {
        Some(Self {
            ifindex: link.index,
            name: link.name.clone(),
            alias: link.alias.clone(),
            kind: match link.kind {
                LinkKind::Loopback => KindRecord::Loopback,
                LinkKind::Uplink(index) => KindRecord::Uplink(index),
                LinkKind::Veth(peer) => {
                    KindRecord::Veth(saver.object(&devices.namespace(peer?.network)?), peer?.index)
                }
                LinkKind::Bridge => KindRecord::Bridge,
                LinkKind::Dummy => KindRecord::Dummy,
            },
            flags: link.flags,
            address: link.hardware_address,
            mtu: link.mtu,
            txqlen: link.queue_length,
            port: link.port.map(|port| (port.bridge, port.hairpin, port.isolated)),
            conf: link.conf.0.into(),
            counters: saver.object(&link.counters),
        })
    }

    /// An uplink keeps its place until the gofer says whether it still has it.
    fn restore(&self, interfaces: &mut Interfaces, counters: Arc<Counters>) -> SysResult<()> {
        let kind = match self.kind {
            KindRecord::Loopback => LinkKind::Loopback,
            KindRecord::Uplink(index) => LinkKind::Uplink(index),
            KindRecord::Veth(..) => LinkKind::Veth(None),
            KindRecord::Bridge => LinkKind::Bridge,
            KindRecord::Dummy => LinkKind::Dummy,
        };
        match kind {
            _ if self.alias.len() > MAX_ALIAS
                || (kind == LinkKind::Loopback) != (self.ifindex == LOOPBACK) =>
            {
                return err(EINVAL);
            }
            LinkKind::Loopback => interfaces.rename(LOOPBACK, &self.name)?,
            // The gofer gives its name.
            LinkKind::Uplink(_) if !interfaces.links.contains_key(&self.ifindex) => {
                interfaces.links.insert(self.ifindex, Link { index: self.ifindex, ..Link::new(kind, "") });
            }
            _ => drop(interfaces.add_link(Link { index: self.ifindex, ..Link::new(kind, &self.name) })?),
        }
        let link = interfaces.link_mut(self.ifindex)?;
        link.set_flags(self.flags);
        (link.alias, link.hardware_address, link.queue_length) =
            (self.alias.clone(), self.address, self.txqlen);
        (link.conf, link.counters) = (restore_conf(&self.conf), counters);
        if link.is_uplink() { Ok(()) } else { link.set_mtu(self.mtu) }
    }
}

impl DevicesRecord {
    pub fn new(devices: &Devices, network: &NetNamespace, saver: &mut Saver) -> Self {
        let interfaces = devices.of(network.id);
        let links: Vec<_> =
            interfaces.links().filter_map(|link| LinkRecord::new(devices, link, saver)).collect();
        let kind_of = |index: u32| links.iter().find(|link| link.ifindex == index).map(|link| &link.kind);
        let is_guests = |index| kind_of(index).is_some_and(|it| !matches!(it, KindRecord::Uplink(_)));
        let addresses = interfaces.addresses().filter(|own| is_guests(own.link));
        let routes = interfaces
            .routes
            .iter()
            .filter(|it| !it.is_uplinks && (it.link == 0 || kind_of(it.link).is_some()));
        Self {
            addresses: Vec::from_iter(addresses.map(|own| AddressRecord {
                ifindex: own.link,
                address: Text(own.block.address),
                prefix: own.block.prefix,
                broadcast: own.broadcast.map(Text),
                flags: own.flags,
                scope: own.scope,
                label: own.label.map(|label| label.to_vec().into()),
            })),
            routes: Vec::from_iter(routes.map(|route| RouteRecord {
                destination: Text(route.destination.address),
                prefix: route.destination.prefix,
                r#type: route.kind,
                ifindex: route.link,
                gateway: route.gateway.map(Text),
                source: route.source.map(Text),
                metric: route.metric,
                protocol: route.protocol,
            })),
            links,
            conf_all: interfaces.all.0.into(),
            conf_default: interfaces.default.0.into(),
            last_ifindex: interfaces.last_index,
        }
    }

    fn fill(&self, interfaces: &mut Interfaces, counters: Vec<Arc<Counters>>) -> SysResult<()> {
        self.links
            .iter()
            .zip(counters)
            .try_for_each(|(link, counters)| link.restore(interfaces, counters))?;
        for (index, (bridge, hairpin, isolated)) in
            self.links.iter().filter_map(|it| Some((it.ifindex, it.port?)))
        {
            interfaces.set_master(index, bridge)?;
            interfaces
                .link_mut(index)?
                .port
                .iter_mut()
                .for_each(|it| *it = BridgePort { bridge, hairpin, isolated });
        }
        let ip = |address: &Option<Text<IpAddr>>| address.as_ref().map(|address| address.0);
        // Without links, it is an earlier release's record, which has only the loopback's.
        interfaces.addresses.retain(|_| self.links.is_empty());
        for own in &self.addresses {
            let (link, block) = (own.ifindex, Cidr { address: own.address.0, prefix: own.prefix });
            interfaces.add_address(InterfaceAddress {
                link,
                block,
                broadcast: ip(&own.broadcast),
                flags: own.flags,
                scope: own.scope,
                label: own.label.as_ref().map(|label| label[..].try_into().or_errno(EINVAL)).transpose()?,
            })?;
        }
        interfaces.routes.clear();
        for it in &self.routes {
            let route = Route {
                destination: Cidr { address: it.destination.0, prefix: it.prefix },
                kind: it.r#type,
                link: it.ifindex,
                gateway: ip(&it.gateway),
                source: ip(&it.source),
                metric: it.metric,
                protocol: it.protocol,
                is_uplinks: false,
            };
            // What it needed when it was added may have gone since.
            let has_link = route.kind != UNICAST_ROUTE || interfaces.link(route.link).is_ok();
            interfaces
                .routes
                .push(Some(route).filter(|route| has_link && route.is_well_formed()).or_errno(EINVAL)?);
        }
        (interfaces.all, interfaces.default) =
            (restore_conf(&self.conf_all), restore_conf(&self.conf_default));
        interfaces.last_index = self.last_ifindex.max(LOOPBACK);
        Ok(())
    }

    pub fn restore(self, network: &Arc<NetNamespace>, loader: &mut Loader) -> Result<()> {
        let not_valid = |error| {
            if error == ENOMEM { out_of_memory() } else { damaged("a network interface is not valid") }
        };
        let has_uplink = self.links.iter().any(|link| matches!(link.kind, KindRecord::Uplink(_)));
        let is_valid = self.links.len().max(self.routes.len()) <= 2 * MAX_ENTRIES
            && (!has_uplink || network.uplink.is_some());
        check(is_valid, "a network's interfaces are not valid")?;
        let counters = self.links.iter().map(|link| loader.object(link.counters)).collect::<Result<_>>()?;
        let (id, devices) = (network.id, &network.stack.devices);
        devices.write().change(|devices| self.fill(devices.edit(id), counters)).map_err(not_valid)?;
        if has_uplink && network.gofer().is_none() {
            devices.write().of_mut(id).set_uplinks(Default::default());
        }
        for link in &self.links {
            let (own, KindRecord::Veth(peer, index)) =
                (LinkId { network: id, index: link.ifindex }, &link.kind)
            else {
                continue;
            };
            let (peer, index) = (*peer, *index);
            loader.later(move |loader| {
                let peer = LinkId { network: loader.object::<NetNamespace>(peer)?.id, index };
                let is_free = |devices: &Devices, [end, other]: [LinkId; 2]| {
                    devices
                        .link(end)
                        .is_ok_and(|it| [None, Some(other)].map(LinkKind::Veth).contains(&it.kind))
                };
                let pair = |devices: &mut Devices| match is_free(devices, [own, peer])
                    && is_free(devices, [peer, own])
                {
                    true if own != peer => devices.pair([own, peer]),
                    _ => err(EINVAL),
                };
                devices.write().change(pair).map_err(not_valid)
            });
        }
        if self.links.iter().any(|link| matches!(link.kind, KindRecord::Veth(..))) {
            // Another namespace may send through this one before any of its own sockets has asked for the uplink.
            let network = network.clone();
            loader.before_thaw(move || drop(network.interfaces()));
        }
        Ok(())
    }
}

/// A link shares it with the connections that cross it.
impl Save for Counters {
    const KIND: &'static str = "link_counters";
    type Record = [u64; 4];

    fn save(self: &Arc<Self>, _: &mut Saver) -> Result<Self::Record> {
        Ok(self.0.each_ref().map(|count| count.load(Relaxed)))
    }

    fn restore(record: Self::Record, _: &mut Loader) -> Result<Arc<Self>> {
        Ok(Arc::new(Self(record.map(Into::into))))
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct HopsRecord(Vec<(Ref, bool)>);

impl HopsRecord {
    pub fn new(hops: &Hops, saver: &mut Saver) -> Self {
        Self(hops.0.iter().map(|(counters, is_leaving)| (saver.object(counters), *is_leaving)).collect())
    }

    pub fn restore(self, loader: &mut Loader) -> Result<Hops> {
        check(self.0.len() <= MAX_HOPS, "a connection crosses too many links")?;
        let hops =
            self.0.into_iter().map(|(counters, is_leaving)| Ok((loader.object(counters)?, is_leaving)));
        hops.collect::<Result<_>>().map(Hops)
    }
}
