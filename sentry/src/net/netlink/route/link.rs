//! rtnetlink's messages about links.

use super::{AF_BRIDGE, named_namespace, nsid};
use crate::base::ObjectId;
use crate::net::NetNamespace;
use crate::net::device::{Devices, Interfaces, Link, LinkId, LinkKind, Statistics};
use crate::net::netlink::Sender;
use crate::prelude::*;
use abi::netlink::{attribute::*, *};

const MAX_ALIAS: usize = 255;
/// `BR_STATE_DISABLED` and `BR_STATE_FORWARDING`
const PORT_STATES: [u8; 2] = [0, 3];
/// The `IFLA_BR_*` that would change which frames pass: STP, VLAN filtering, and calling iptables, ip6tables or arptables.
const BRIDGE_FILTERS: [u16; 5] = [5, 7, 36, 37, 38];

fn kind_name(kind: LinkKind) -> Option<&'static str> {
    match kind {
        LinkKind::Veth(_) => Some("veth"),
        LinkKind::Bridge => Some("bridge"),
        LinkKind::Dummy => Some("dummy"),
        LinkKind::Loopback | LinkKind::Uplink(_) => None,
    }
}

fn port_attributes(link: &Link) -> Option<Message> {
    let (port, state) = (link.port?, PORT_STATES[usize::from(link.is_running())]);
    Some(
        Message::nest()
            .with(PORT_STATE, &state)
            .with(PORT_HAIRPIN, &port.hairpin)
            .with(PORT_ISOLATED, &port.isolated),
    )
}

pub fn message(devices: &Devices, interfaces: &Interfaces, kind: u16, link: &Link) -> Message {
    let fixed =
        LinkMessage { hardware: link.hardware, index: link.index, flags: link.flags(), ..Default::default() };
    let Statistics { rx_packets, tx_packets, rx_bytes, tx_bytes } = link.statistics();
    let count = |index: usize| [rx_packets, tx_packets, rx_bytes, tx_bytes].get(index).copied().unwrap_or(0);
    let elsewhere = link.peer().filter(|peer| peer.network != interfaces.network);
    let mut message = Message::new(kind, &fixed)
        .with_text(LINK_NAME, &link.name)
        .with(LINK_QUEUE_LENGTH, &link.queue_length)
        .with(LINK_STATE, &link.state().0)
        .with(LINK_MODE, &0u8)
        .with(LINK_MTU, &link.mtu)
        .with(LINK_GROUP, &0u32)
        .with_some(LINK_MASTER, link.port.map(|port| port.bridge))
        .with(LINK_CARRIER, &link.has_carrier)
        .with_text(LINK_DISCIPLINE, "noqueue")
        .with(LINK_ADDRESS, &link.hardware_address)
        .with(LINK_BROADCAST, &link.broadcast_address())
        .with(LINK_STATISTICS_64, &std::array::from_fn::<_, 25, _>(count))
        .with(LINK_STATISTICS, &std::array::from_fn::<_, 24, _>(|index| count(index) as u32))
        .with_some(
            LINK_PEER_NSID,
            elsewhere.and_then(|peer| devices.namespace(peer.network)).map(|it| nsid(&it)),
        )
        .with_some(LINK_PEER, link.peer().map(|peer| peer.index));
    if !link.alias.is_empty() {
        message = message.with_text(LINK_ALIAS, &link.alias);
    }
    let Some(mut info) = kind_name(link.kind).map(|name| Message::nest().with_text(INFO_KIND, name)) else {
        return message;
    };
    if let Some(port) = port_attributes(link) {
        info = info.with_text(INFO_PORT_KIND, "bridge").with_nest(INFO_PORT_DATA, port);
    }
    message.with_nest(LINK_INFO, info)
}

/// How the bridge family lists a link, if it is a bridge's port.
pub fn port_message(devices: &Devices, interfaces: &Interfaces, link: &Link) -> Option<Message> {
    let port = port_attributes(link)?;
    let mut message = message(devices, interfaces, kind::NEW_LINK, link).with_flagged_nest(LINK_PORT, port);
    message.body[0] = AF_BRIDGE;
    Some(message)
}

pub fn find<'a>(interfaces: &'a Interfaces, body: &[u8]) -> SysResult<&'a Link> {
    let (fixed, attributes) = Attributes::after::<LinkMessage>(body).or_errno(EINVAL)?;
    match fixed.index {
        0 => interfaces.link_named(attributes.get(LINK_NAME).or_errno(EINVAL)?),
        index => interfaces.link(index),
    }
}

/// What a request says of one link.
struct Description<'a> {
    fixed: LinkMessage,
    attributes: Attributes<'a>,
    /// The namespace that it is to be in, if one is named.
    namespace: Option<Arc<NetNamespace>>,
}

impl<'a> Description<'a> {
    fn read(sender: Sender<'_>, network: &NetNamespace, body: &'a [u8]) -> SysResult<Self> {
        let (fixed, attributes) = Attributes::after::<LinkMessage>(body).or_errno(EINVAL)?;
        let namespace =
            named_namespace(sender.task, network, attributes, [LINK_NAMESPACE_PID, LINK_NAMESPACE_FD])?;
        namespace.as_ref().map(|namespace| sender.check_administrator(namespace)).transpose()?;
        Ok(Self { fixed, attributes, namespace })
    }

    fn info(&self) -> Attributes<'a> {
        self.attributes.nested(LINK_INFO).unwrap_or_default()
    }

    fn name(&self) -> SysResult<Option<&'a str>> {
        self.attributes.get(LINK_NAME).map(|_| self.attributes.text(LINK_NAME).or_errno(EINVAL)).transpose()
    }

    /// Makes the link, in `network` unless another namespace is named.
    fn create(&self, devices: &mut Devices, network: ObjectId, kind: LinkKind) -> SysResult<LinkId> {
        let network = self.namespace.as_ref().map_or(network, |namespace| namespace.id);
        let pattern = format!("{}%d", kind_name(kind).unwrap_or_default());
        let mut link = Link::ethernet(kind, self.name()?.unwrap_or(&pattern))?;
        link.index = self.fixed.index;
        let id = LinkId { network, index: devices.edit(network).add_link(link)? };
        self.apply(devices.edit(network), id.index).map(|()| id)
    }

    /// Changes all but the link's name and namespace.
    fn apply(&self, interfaces: &mut Interfaces, index: u32) -> SysResult<()> {
        let link = interfaces.own_link(index)?;
        for (kind, value) in self.attributes {
            let number = || self.attributes.number(kind).or_errno(EINVAL);
            match kind {
                LINK_ADDRESS => link.set_hardware_address(value)?,
                LINK_MTU => link.set_mtu(number()?)?,
                LINK_QUEUE_LENGTH => link.queue_length = number()?,
                LINK_ALIAS => {
                    link.alias =
                        self.attributes.text(kind).filter(|it| it.len() <= MAX_ALIAS).or_errno(EINVAL)?.into()
                }
                LINK_GROUP if number()? == 0 => {}
                LINK_NAME | LINK_MASTER | LINK_PORT | LINK_INFO | LINK_NAMESPACE_PID | LINK_NAMESPACE_FD => {}
                // These tune queues and segments, of which there are none.
                LINK_TRANSMIT_QUEUES | LINK_RECEIVE_QUEUES | LINK_GSO_SEGMENTS | LINK_GSO_SIZE
                | LINK_EXTENSION_MASK => {}
                _ => return Err(unsupported("an attribute of network interfaces", EOPNOTSUPP)),
            }
        }
        let is_set = |value: &[u8]| value.iter().any(|byte| *byte != 0);
        let mut options =
            self.info().nested(INFO_DATA).filter(|_| link.kind == LinkKind::Bridge).unwrap_or_default();
        if options.any(|(kind, value)| BRIDGE_FILTERS.contains(&kind) && is_set(value)) {
            return Err(unsupported("STP, VLANs or netfilter on a bridge", EOPNOTSUPP));
        }
        self.attributes.number(LINK_MASTER).map(|bridge| interfaces.set_master(index, bridge)).transpose()?;
        for (kind, value) in
            self.attributes.nested(LINK_PORT).or(self.info().nested(INFO_PORT_DATA)).unwrap_or_default()
        {
            let port = interfaces.own_link(index)?.port.as_mut().or_errno(EOPNOTSUPP)?;
            match kind {
                PORT_HAIRPIN => port.hairpin = is_set(value),
                PORT_ISOLATED => port.isolated = is_set(value),
                _ => return Err(unsupported("an option of a bridge's port", EOPNOTSUPP)),
            }
        }
        match (self.fixed.flags, self.fixed.change) {
            (0, 0) => Ok(()),
            // An empty mask stands for all the flags.
            (flags, 0) => interfaces.set_flags(index, flags, u32::MAX),
            (flags, mask) => interfaces.set_flags(index, flags, mask),
        }
    }
}

pub fn change(sender: Sender<'_>, network: &NetNamespace, request: Header, body: &[u8]) -> SysResult<()> {
    let own = Description::read(sender, network, body)?;
    let wanted = own.info().text(INFO_KIND);
    let peer =
        own.info().nested(INFO_DATA).and_then(|data| data.get(VETH_PEER)).filter(|_| wanted == Some("veth"));
    let peer = Description::read(sender, network, peer.unwrap_or(&[0; size_of::<LinkMessage>()]))?;
    let has = |flag| request.kind == kind::NEW_LINK && request.flags & flag != 0;
    network.configure(sender.task, |devices| {
        // A name that is taken here may be free in the namespace that a new link is for.
        let home = own.namespace.as_ref().filter(|_| has(flag::CREATE)).map_or(network.id, |it| it.id);
        let (id, kind) = match find(devices.of(home), body) {
            Err(_) if has(flag::CREATE) => return create(devices, network.id, &own, &peer),
            // iproute2 asks so whether links can be made.
            Err(_) if request.kind == kind::NEW_LINK => return err(ENODEV),
            Ok(_) if has(flag::EXCLUSIVE) => return err(EEXIST),
            found => found.map(|link| (LinkId { network: home, index: link.index }, link.kind))?,
        };
        devices.edit(id.network).own_link(id.index)?;
        if request.kind == kind::DELETE_LINK {
            return kind_name(kind).map(|_| devices.delete(id)).or_errno(EOPNOTSUPP);
        }
        if wanted.is_some() && wanted != kind_name(kind) {
            return err(EOPNOTSUPP);
        }
        let id = devices.move_link(id, own.namespace.as_ref().map_or(id.network, |it| it.id), own.name()?)?;
        let interfaces = devices.edit(id.network);
        own.name()?.map(|name| interfaces.rename(id.index, name)).transpose()?;
        own.apply(interfaces, id.index)
    })
}

fn create(
    devices: &mut Devices,
    network: ObjectId,
    own: &Description<'_>,
    peer: &Description<'_>,
) -> SysResult<()> {
    match own.info().text(INFO_KIND) {
        Some("bridge") => own.create(devices, network, LinkKind::Bridge).map(drop),
        Some("dummy") => own.create(devices, network, LinkKind::Dummy).map(drop),
        Some("veth") => {
            let peer = peer.create(devices, network, LinkKind::Veth(None))?;
            let own = own.create(devices, network, LinkKind::Veth(None))?;
            devices.pair([own, peer])
        }
        _ => Err(unsupported("a kind of network interface", EOPNOTSUPP)),
    }
}
