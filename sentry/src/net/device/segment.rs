//! Where a frame can go from a link: across veth pairs and bridges, to the links that have a network layer above them.

use super::{Devices, Hops, Link, LinkId, LinkKind};
use hashbrown::HashSet;
use std::net::IpAddr;

/// How many bridges a frame may cross.
const MAX_BRIDGES: usize = 16;

struct Search<'a> {
    devices: &'a Devices,
    /// Takes each link that is reached. It ends the search by returning true.
    visit: &'a mut dyn FnMut(LinkId, &Hops) -> bool,
    hops: Hops,
    /// The bridges that have been crossed, which ends a loop.
    bridges: HashSet<LinkId>,
    depth: usize,
}

impl Search<'_> {
    fn leave(&mut self, id: LinkId, link: &Link) -> bool {
        if !link.is_running() {
            return false;
        }
        let length = self.hops.0.len();
        self.hops.leave(link);
        let is_done = match link.kind {
            LinkKind::Veth(Some(peer)) => self.devices.link(peer).is_ok_and(|link| self.enter(peer, link)),
            LinkKind::Bridge => self.flood(id, None),
            _ => false,
        };
        self.hops.0.truncate(length);
        is_done
    }

    fn enter(&mut self, id: LinkId, link: &Link) -> bool {
        if !link.is_up() {
            return false;
        }
        let length = self.hops.0.len();
        self.hops.enter(link);
        let is_done = match link.port.map(|port| LinkId { index: port.bridge, ..id }) {
            None => (self.visit)(id, &self.hops),
            Some(master) => self.devices.link(master).is_ok_and(|bridge| {
                let is_new = bridge.is_up() && !self.bridges.contains(&master);
                is_new && (self.enter(master, bridge) || self.flood(master, Some(link)))
            }),
        };
        self.hops.0.truncate(length);
        is_done
    }

    /// Leaves by each port of a bridge that a frame from `ingress` may.
    fn flood(&mut self, bridge: LinkId, ingress: Option<&Link>) -> bool {
        if self.depth == MAX_BRIDGES || !self.bridges.insert(bridge) {
            return false;
        }
        let may_pass = |egress: &&Link| match ingress.and_then(|it| Some((it.index, it.port?, egress.port?)))
        {
            None => true,
            Some((index, from, _)) if index == egress.index => from.hairpin,
            Some((_, from, to)) => !(from.isolated && to.isolated),
        };
        let mut ports = self.devices.of(bridge.network).ports(bridge.index).filter(may_pass);
        self.depth += 1;
        let is_done = ports.any(|port| self.leave(LinkId { index: port.index, ..bridge }, port));
        self.depth -= 1;
        is_done
    }
}

impl Devices {
    fn search(&self, from: LinkId, hops: Hops, visit: &mut dyn FnMut(LinkId, &Hops) -> bool) {
        let mut search = Search { devices: self, visit, hops, bridges: HashSet::new(), depth: 0 };
        let _ = self.link(from).map(|link| search.leave(from, link));
    }

    /// The link that would answer if `from` asked who has `address`. The way there is added to `hops`.
    pub fn neighbour(&self, from: LinkId, address: IpAddr, hops: &mut Hops) -> Option<LinkId> {
        let mut found = None;
        self.search(from, Hops::default(), &mut |id, way| {
            // IPv4 answers for the addresses of all its links.
            let mut addresses = self.of(id.network).addresses();
            if addresses
                .any(|own| own.block.address == address && (address.is_ipv4() || own.link == id.index))
            {
                hops.0.extend(way.0.iter().cloned());
                found = Some(id);
            }
            found.is_some()
        });
        found
    }

    /// The other links that a broadcast from `from` reaches.
    pub fn segment(&self, from: LinkId) -> Vec<LinkId> {
        let mut found = Vec::new();
        self.search(from, Hops::default(), &mut |id, _| {
            found.extend(Some(id).filter(|id| *id != from));
            false
        });
        found
    }
}
