//! The addresses that a restored guest was given for names before its snapshot.
//!
//! A snapshot is hostile, so such an address only says which name to look up. The policy then judges what that lookup
//! finds, as if the guest had made it.

use super::firewall::{Firewall, SYNTHETIC_BLOCK};
use crate::net::dns;
use crate::net::protocol::{MAX_RESOLVED, Resolved};
use std::net::{IpAddr, SocketAddr};

/// The most names that are looked up for one address.
const MAX_NAMES: usize = 8;

impl Firewall {
    pub fn list_resolved(&self, start: usize) -> Vec<Resolved> {
        let (restored, resolved, synthetic) =
            (self.restored.lock(), self.resolved.lock(), self.synthetic.lock());
        let real = restored.order.iter().chain(&resolved.order).map(|(address, name)| (address, name));
        let all = real.chain(synthetic.addresses.iter().map(|(name, address)| (address, name)));
        all.skip(start).take(MAX_RESOLVED).map(|(address, name)| (*address, name.clone())).collect()
    }

    pub fn restore_resolved(&self, (address, name): Resolved) {
        let address = address.to_canonical();
        // A connection to the guest's own loopback must not be led elsewhere.
        if let Some(name) = dns::normal_name(&name).filter(|_| !address.is_loopback()) {
            self.synthetic.lock().reserve(address);
            self.restored.lock().insert((address, name));
        }
    }

    /// The names that the snapshot has for `to` and that may be looked up. Those that a rule allows on its port come first.
    fn restored_names(&self, to: SocketAddr) -> Vec<String> {
        let restored = self.restored.lock();
        let mut names =
            Vec::from_iter(restored.names_of(to.ip()).filter(|name| self.policy.may_look_up(name)));
        names.sort_by_key(|name| !self.policy.allows_name(name, to.port()));
        names.into_iter().take(MAX_NAMES).cloned().collect()
    }

    /// Whether `to` must go through `current_address` before it is judged.
    pub fn needs_lookup(&self, to: SocketAddr) -> bool {
        self.restored_names(to).first().is_some_and(|name| !self.names_of(to.ip()).contains(name))
    }

    /// What this gofer has found for a name, oldest first.
    fn addresses_of(&self, name: &str) -> Vec<IpAddr> {
        let synthetic = self.synthetic.lock().addresses.get(name).copied();
        self.resolved.lock().order.iter().filter(|it| it.1 == name).map(|it| it.0).chain(synthetic).collect()
    }

    /// Where traffic for `to` goes: there, if its name still has that address or the policy allows it without a name, and
    /// otherwise to where the name now leads.
    pub async fn current_address(&'static self, to: SocketAddr) -> SocketAddr {
        let is_alike = |address: &IpAddr| address.is_ipv4() == to.is_ipv4();
        let needs_no_name = !SYNTHETIC_BLOCK.contains(to.ip()) && self.policy.decide(to, &[]).is_ok();
        for name in self.restored_names(to) {
            for query in dns::queries_for(&name) {
                if !self.addresses_of(&name).iter().any(is_alike) {
                    self.look_up(&query, usize::MAX).await;
                }
            }
            let addresses = self.addresses_of(&name);
            if needs_no_name || addresses.contains(&to.ip()) {
                break;
            }
            if let Some(address) = addresses.into_iter().max_by_key(is_alike) {
                return SocketAddr::new(address, to.port());
            }
        }
        to
    }
}
