//! The table of bound ports of one transport protocol.

use super::address;
use super::sockopts::IPV6;
use crate::net::Common;
use crate::net::sysctls::Sysctls;
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::raw::net::{IP_FREEBIND, IPV6_FREEBIND, IPV6_V6ONLY, SO_REUSEADDR, SO_REUSEPORT};
use abi::socket::{AF_INET6, AF_UNSPEC, SocketKind};
use gofer_protocol::net::protocol::BindAddress;
use hashbrown::HashMap;
use smallvec::SmallVec;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::Relaxed;

/// The default of `ip_local_port_range`.
pub const EPHEMERAL_PORTS: RangeInclusive<u16> = 32_768..=60_999;

/// `T` is the handle through which a port's traffic reaches its socket.
pub struct Ports<T>(pub(super) Mutex<Table<T>>);

pub(super) struct Table<T> {
    pub(super) holders: HashMap<u16, SmallVec<[Holder<T>; 1]>>,
    /// Where the search for a free port goes on.
    pub(super) cursor: Option<u16>,
    pub(super) serial: u64,
}

pub(super) struct Holder<T> {
    pub(super) serial: u64,
    pub(super) bind_address: BindAddress,
    pub(super) common: Arc<Common>,
    pub(super) receiver: Option<T>,
    /// If set, the socket receives only from this address.
    pub(super) peer: Option<SocketAddr>,
}

/// A socket's binding to a port.
pub struct Binding<T> {
    pub(super) ports: Arc<Ports<T>>,
    pub(super) serial: u64,
    pub bind_address: BindAddress,
    /// The guest chose the port, so it stays bound after a disconnect (`SOCK_BINDPORT_LOCK`).
    pub is_chosen: bool,
}

impl<T> Default for Ports<T> {
    fn default() -> Self {
        Self(Mutex::new(Table { holders: HashMap::new(), cursor: None, serial: 0 }))
    }
}

fn covers(bind_address: BindAddress, ip: IpAddr) -> bool {
    let own = bind_address.address.ip();
    own == ip || own.is_unspecified() && (own.is_ipv4() == ip.is_ipv4() || bind_address.is_dual)
}

/// Whether two links can be the same, where 0 stands for any.
fn is_on_link(one: u32, other: u32) -> bool {
    one == other || one == 0 || other == 0
}

pub fn bind_address_of(common: &Common, address: SocketAddr) -> BindAddress {
    let is_wild = address.is_ipv6() && address.ip().is_unspecified();
    BindAddress { address, is_dual: is_wild && common.setting(IPV6, IPV6_V6ONLY) == 0 }
}

/// Reads the argument of bind(2), and checks that the task may bind that address and port.
pub fn parse_bind_address(task: &dyn VfsCaller, common: &Common, bytes: &[u8]) -> SysResult<BindAddress> {
    let address = address::decode_leniently(common.family, bytes)?;
    let (ip, network) = (address.ip(), &common.network);
    if address::family_of(bytes)? == AF_UNSPEC && !ip.is_unspecified() {
        return err(EAFNOSUPPORT);
    }
    let is_barred = match ip {
        IpAddr::V4(_) => common.family == AF_INET6 && common.setting(IPV6, IPV6_V6ONLY) != 0,
        IpAddr::V6(_) => ip.is_multicast() && common.kind == SocketKind::Stream,
    };
    if is_barred {
        return err(EINVAL);
    }
    let is_own = || {
        let interfaces = network.current_interfaces();
        interfaces.owner_of(ip).is_some() || interfaces.is_broadcast(ip)
    };
    let is_free = || common.setting(0, IP_FREEBIND) | common.setting(IPV6, IPV6_FREEBIND) != 0;
    if !(ip.is_unspecified() || ip.is_multicast() || is_own() || is_free()) {
        return err(EADDRNOTAVAIL);
    }
    let is_reserved = (1..network.first_open_port().load(Relaxed)).contains(&address.port());
    if is_reserved && !network.grants(task, Caps::NET_BIND_SERVICE) {
        return err(EACCES);
    }
    Ok(bind_address_of(common, address))
}

impl<T> Holder<T> {
    fn excludes(&self, bind_address: BindAddress, common: &Common) -> bool {
        let both_set = |switch| common.is_on(switch) && self.common.is_on(switch);
        let is_listening = common.kind == SocketKind::Stream && self.receiver.is_some();
        let is_shared = both_set(SO_REUSEADDR) && !is_listening
            || both_set(SO_REUSEPORT) && common.owner == self.common.owner;
        (covers(self.bind_address, bind_address.address.ip())
            || covers(bind_address, self.bind_address.address.ip()))
            && !is_shared
            && is_on_link(self.common.bound_link(), common.bound_link())
    }
}

impl<T> Table<T> {
    fn free_port(&mut self, sysctls: &Sysctls) -> Option<u16> {
        let (first, count) = (*sysctls.local_ports.start(), sysctls.local_ports.len() as u16);
        let cursor = self
            .cursor
            .get_or_insert_with(|| hashbrown::DefaultHashBuilder::default().hash_one(0) as u16 % count);
        (0..count).find_map(|_| {
            *cursor = (*cursor + 1) % count;
            Some(first + *cursor)
                .filter(|port| !self.holders.contains_key(port) && !sysctls.is_reserved(*port))
        })
    }
}

impl<T: Clone> Ports<T> {
    /// Port 0 asks for any that is free.
    pub fn bind(
        self: &Arc<Self>,
        common: &Arc<Common>,
        mut bind_address: BindAddress,
        receiver: Option<T>,
    ) -> SysResult<Binding<T>> {
        let (mut table, is_chosen) = (self.0.lock(), bind_address.address.port() != 0);
        if !is_chosen {
            bind_address
                .address
                .set_port(table.free_port(common.network.fetched_sysctls()).or_errno(EADDRINUSE)?);
        }
        table.serial += 1;
        let (serial, holders) = (table.serial, table.holders.entry(bind_address.address.port()).or_default());
        if holders.iter().any(|holder| holder.excludes(bind_address, common)) {
            return err(EADDRINUSE);
        }
        holders.push(Holder { serial, bind_address, common: common.clone(), receiver, peer: None });
        Ok(Binding { ports: self.clone(), serial, bind_address, is_chosen })
    }

    /// The socket that receives traffic from `from` to `to` by `link`: the most specific match. Among equal matches,
    /// one source always gets the same socket.
    pub fn find(&self, from: SocketAddr, to: SocketAddr, link: u32) -> Option<T> {
        let table = self.0.lock();
        let holders = table.holders.get(&to.port())?;
        let best = holders.iter().filter(|holder| holder.takes(from, to, link)).max_by_key(|holder| {
            let is_balanced = holders.len() > 1 && holder.common.is_on(SO_REUSEPORT);
            let lot = is_balanced
                .then(|| BuildHasherDefault::<DefaultHasher>::new().hash_one((from, holder.serial)));
            (
                holder.peer.is_some(),
                holder.bind_address.address.ip() == to.ip(),
                !holder.bind_address.is_dual,
                lot,
            )
        });
        best?.receiver.clone()
    }

    /// Every socket that receives a broadcast.
    pub fn find_all(&self, from: SocketAddr, to: SocketAddr, link: u32) -> Vec<T> {
        let table = self.0.lock();
        let holders = table.holders.get(&to.port()).into_iter().flatten();
        holders
            .filter(|holder| holder.takes(from, to, link))
            .filter_map(|holder| holder.receiver.clone())
            .collect()
    }
}

impl<T> Holder<T> {
    fn takes(&self, from: SocketAddr, to: SocketAddr, link: u32) -> bool {
        self.receiver.is_some()
            && covers(self.bind_address, to.ip())
            && self.peer.is_none_or(|peer| peer == from)
            && is_on_link(self.common.bound_link(), link)
    }
}

impl<T> Binding<T> {
    pub(super) fn change<R>(
        &self,
        change: impl FnOnce(&mut SmallVec<[Holder<T>; 1]>, usize) -> R,
    ) -> Option<R> {
        let (mut table, port) = (self.ports.0.lock(), self.bind_address.address.port());
        let holders = table.holders.get_mut(&port)?;
        let index = holders.iter().position(|holder| holder.serial == self.serial)?;
        let result = change(holders, index);
        if holders.is_empty() {
            table.holders.remove(&port);
        }
        Some(result)
    }

    /// Sockets that shared a port while none of them listened may not both listen on it.
    pub fn start_receiving(&self, receiver: T) -> SysResult<()> {
        let start = |holders: &mut SmallVec<[Holder<T>; 1]>, index: usize| {
            let own = &holders[index];
            if holders
                .iter()
                .any(|other| other.serial != own.serial && other.excludes(own.bind_address, &own.common))
            {
                return err(EADDRINUSE);
            }
            holders[index].receiver = Some(receiver);
            Ok(())
        };
        self.change(start).unwrap_or(err(EINVAL))
    }

    pub fn is_shared(&self) -> bool {
        self.change(|holders, _| holders.len() > 1) == Some(true)
    }

    pub fn stop_receiving(&self) {
        self.change(|holders, index| holders[index].receiver.take());
    }

    pub fn set_peer(&self, peer: Option<SocketAddr>) {
        self.change(|holders, index| holders[index].peer = peer);
    }
}

impl<T> Drop for Binding<T> {
    fn drop(&mut self) {
        self.change(|holders, index| holders.remove(index));
    }
}
