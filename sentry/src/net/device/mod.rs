//! Network interfaces, their addresses and their routes. A veth pair joins two namespaces, so one lock holds those of all.

mod checkpoint;
mod conf;
mod counters;
mod fib;
mod interfaces;
mod ioctl;
mod link;
mod segment;

pub use checkpoint::{DevicesRecord, HopsRecord, LoopbackRecord};
pub use conf::{ConfScope, Setting};
pub use counters::{Hops, Statistics};
pub use fib::{Path, Route, scope_of};
pub use interfaces::{InterfaceAddress, Interfaces};
pub use link::{LOOPBACK, Link, LinkId, LinkKind};

use super::NetNamespace;
use crate::base::{Charge, ObjectId};
use crate::prelude::*;
use std::collections::BTreeMap;

/// The interfaces of every network namespace, by its id.
#[derive(Default)]
pub struct Devices {
    networks: BTreeMap<ObjectId, Entry>,
    /// During a change: how each namespace that it has touched was before.
    before: BTreeMap<ObjectId, Interfaces>,
}

struct Entry {
    interfaces: Interfaces,
    namespace: Weak<NetNamespace>,
    charge: Charge,
}

impl Devices {
    pub fn add_namespace(&mut self, id: ObjectId, namespace: Weak<NetNamespace>, charge: Charge) {
        self.networks.insert(id, Entry { interfaces: Interfaces::new(id), namespace, charge });
    }

    /// Deletes its interfaces, and so their peers.
    pub fn remove_namespace(&mut self, id: ObjectId) {
        let peers: Vec<_> = self.of(id).links().filter_map(Link::peer).collect();
        let _ = self.change(|devices| {
            peers.into_iter().for_each(|peer| devices.delete(peer));
            Ok(())
        });
        self.networks.remove(&id);
    }

    /// A namespace has an entry while it lives, and while a link of another leads to it.
    pub fn of(&self, id: ObjectId) -> &Interfaces {
        &self.networks[&id].interfaces
    }

    /// `None` once its last user has gone.
    pub fn namespace(&self, id: ObjectId) -> Option<Arc<NetNamespace>> {
        self.networks.get(&id)?.namespace.upgrade()
    }

    pub fn link(&self, id: LinkId) -> SysResult<&Link> {
        self.of(id.network).link(id.index)
    }

    /// For a change that no guest has made, and none is told of.
    pub fn of_mut(&mut self, id: ObjectId) -> &mut Interfaces {
        &mut self.networks.get_mut(&id).expect("a namespace has an entry while it lives").interfaces
    }

    /// For use within `change`.
    pub fn edit(&mut self, id: ObjectId) -> &mut Interfaces {
        self.before.entry(id).or_insert_with(|| self.networks[&id].interfaces.clone());
        self.of_mut(id)
    }

    /// Makes all of a change or none, and notifies netlink subscribers.
    pub fn change<T>(&mut self, change: impl FnOnce(&mut Self) -> SysResult<T>) -> SysResult<T> {
        let outcome = change(self).and_then(|value| {
            self.update_carriers();
            self.charge().then_some(value).or_errno(ENOMEM)
        });
        for (id, before) in std::mem::take(&mut self.before) {
            if outcome.is_ok() {
                self.namespace(id)
                    .inspect(|namespace| namespace.netlink.announce(self, &before, self.of(id)));
            } else if let Some(entry) = self.networks.get_mut(&id) {
                let _ = entry.charge.resize(before.cost());
                entry.interfaces = before;
            }
        }
        outcome
    }

    /// A change that adds nothing never fails.
    fn charge(&mut self) -> bool {
        self.before.iter().all(|(id, before)| {
            let Some(Entry { interfaces, charge, .. }) = self.networks.get_mut(id) else { return true };
            charge.resize(interfaces.cost()) || interfaces.cost() <= before.cost()
        })
    }

    /// A veth has a carrier while both ends are up, and a bridge while one of its ports has.
    fn update_carriers(&mut self) {
        let mut ends = Vec::new();
        for network in self.before.keys().copied() {
            for link in self.of(network).links() {
                let Some(peer) = link.peer() else { continue };
                let is_on = link.is_up() && self.link(peer).is_ok_and(Link::is_up);
                ends.extend([(LinkId { network, index: link.index }, is_on), (peer, is_on)]);
            }
        }
        for (id, is_on) in ends {
            if self.link(id).is_ok_and(|link| link.has_carrier != is_on) {
                let _ = self.edit(id.network).link_mut(id.index).map(|link| link.has_carrier = is_on);
            }
        }
        for network in Vec::from_iter(self.before.keys().copied()) {
            self.of_mut(network).update_bridge_carriers();
        }
    }

    /// Joins two links that have just been added.
    pub fn pair(&mut self, ends: [LinkId; 2]) -> SysResult<()> {
        for (own, peer) in [(ends[0], ends[1]), (ends[1], ends[0])] {
            self.edit(own.network).link_mut(own.index)?.kind = LinkKind::Veth(Some(peer));
        }
        Ok(())
    }

    /// Deletes a link that a guest has made, with its peer.
    pub fn delete(&mut self, id: LinkId) {
        if let Some(peer) = self.edit(id.network).remove_link(id.index).and_then(|link| link.peer()) {
            self.edit(peer.network).remove_link(peer.index);
        }
    }

    /// Moves a link to another namespace, where it is down and has no addresses. It takes `new_name` if its own is taken.
    pub fn move_link(&mut self, id: LinkId, network: ObjectId, new_name: Option<&str>) -> SysResult<LinkId> {
        if id.network == network {
            return Ok(id);
        }
        if !matches!(self.link(id)?.kind, LinkKind::Veth(_) | LinkKind::Dummy) {
            return err(EINVAL);
        }
        let mut link = self.edit(id.network).remove_link(id.index).or_errno(ENODEV)?;
        let (peer, target) = (link.peer(), self.edit(network));
        if target.link_named(&link.name).is_ok() {
            link.name = new_name.or_errno(EEXIST)?.into();
        }
        if target.link(link.index).is_ok() {
            link.index = 0;
        }
        let moved = LinkId { network, index: target.add_link(link)? };
        peer.map(|peer| self.pair([moved, peer])).transpose()?;
        Ok(moved)
    }
}
