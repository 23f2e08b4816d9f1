//! A network namespace: interfaces, ports, abstract Unix names and settings.

use super::interfaces::Interfaces;
use super::uplink::Uplink;
use super::{MAX_BACKLOG, inet, netlink, unix};
use crate::namespace::{NamespaceKind, NsCommon};
use crate::prelude::*;
use gofer::net::Client;
use parking_lot::RwLockReadGuard;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::Relaxed};

pub struct NetNamespace {
    pub ns: NsCommon,
    interfaces: RwLock<Interfaces>,
    pub(super) inet: inet::Domain,
    pub(super) netlink: netlink::Domain,
    pub(super) abstract_names: Mutex<unix::Names>,
    /// Only the sandbox's first network has one.
    pub(super) uplink: Option<Uplink>,
    /// `somaxconn`
    pub max_backlog: AtomicUsize,
    first_open_port: AtomicU16,
}

impl Kernel {
    /// Gives the sandbox a way out, through the network gofer at the other end of `link`.
    pub fn attach_network(&self, link: std::os::fd::OwnedFd) {
        self.initial_namespaces.network.uplink.as_ref().inspect(|uplink| uplink.attach(Client::new(link)));
    }
}

impl NetNamespace {
    /// A network with nothing but a loopback interface that is down, as `CLONE_NEWNET` makes it.
    pub fn fresh(ns: NsCommon) -> Self {
        Self {
            ns,
            interfaces: Default::default(),
            inet: Default::default(),
            netlink: Default::default(),
            abstract_names: Default::default(),
            uplink: None,
            max_backlog: MAX_BACKLOG.into(),
            first_open_port: 1024.into(),
        }
    }

    /// The network that a sandbox starts with.
    pub fn first() -> Self {
        let mut network =
            Self { uplink: Some(Uplink::default()), ..Self::fresh(NsCommon::first(NamespaceKind::Network)) };
        network.interfaces.get_mut().set_loopback_up(true);
        network
    }

    /// Whether the task has this capability over this network.
    pub fn grants(&self, task: &Task, capability: Caps) -> bool {
        task.require_over(&self.ns, capability).is_ok()
    }

    /// `ip_unprivileged_port_start`
    pub fn first_open_port(&self) -> &AtomicU16 {
        self.learn(false);
        &self.first_open_port
    }

    /// The gofer is asked at the first use, which is after an engine has set the container's network up.
    fn learn(&self, again: bool) {
        let Some(uplink) = &self.uplink else { return };
        uplink.describe(again, |description, is_first| {
            if is_first {
                self.first_open_port.store(description.first_open_port, Relaxed);
            }
            self.interfaces.write().set_outer(description.topology);
        });
    }

    pub(super) fn interfaces(&self) -> RwLockReadGuard<'_, Interfaces> {
        self.learn(false);
        self.interfaces.read()
    }

    /// The same, after a look for what an engine has changed since.
    pub(super) fn current_interfaces(&self) -> RwLockReadGuard<'_, Interfaces> {
        self.learn(true);
        self.interfaces.read()
    }

    pub fn links(&self) -> Vec<gofer::net::Link> {
        self.current_interfaces().links().cloned().collect()
    }

    /// Applies an administrator's change, and tells those who listen for such.
    pub(super) fn configure(
        &self,
        task: &Task,
        change: impl FnOnce(&mut Interfaces) -> SysResult<()>,
    ) -> SysResult<()> {
        if !self.grants(task, Caps::NET_ADMIN) {
            return Err(EPERM);
        }
        self.learn(false);
        let mut interfaces = self.interfaces.write();
        let before = interfaces.clone();
        let outcome = change(&mut interfaces);
        self.netlink.announce(&before, &interfaces);
        outcome
    }
}
