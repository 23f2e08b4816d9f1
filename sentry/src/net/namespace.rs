//! A network namespace: interfaces, ports, abstract Unix names and settings.

use super::interfaces::Interfaces;
use super::sysctls::{self, Sysctls};
use super::uplink::Uplink;
use super::{MAX_BACKLOG, inet, netlink, unix};
use crate::auth::{NamespaceKind, NsCommon, UserNamespace};
use crate::base::{Budget, ObjectIds};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use gofer_protocol::net::Client;
use platform::sync::RwLockReadGuard;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::Relaxed};

/// The default of `ip_unprivileged_port_start`.
const FIRST_OPEN_PORT: u16 = 1024;

pub struct NetNamespace {
    pub ns: NsCommon,
    pub(super) stack: &'static Stack,
    pub(super) interfaces: RwLock<Interfaces>,
    pub(super) inet: inet::Domain,
    pub(super) netlink: netlink::Domain,
    pub(super) abstract_names: Mutex<unix::Names>,
    /// Only the sandbox's first network has one.
    pub(super) uplink: Option<Uplink>,
    /// `somaxconn`
    pub(super) max_backlog: AtomicUsize,
    sysctls: std::sync::OnceLock<Sysctls>,
    pub(super) first_open_port: AtomicU16,
}

/// What the sockets of all network namespaces share.
pub struct Stack {
    pub(super) budget: Arc<Budget>,
    pub(super) unix: unix::Domain,
    pub(super) ids: ObjectIds,
}

impl Stack {
    /// The result lives as long as the Sentry.
    pub fn new(budget: &Arc<Budget>) -> &'static Self {
        Box::leak(Box::new(Self {
            budget: budget.clone(),
            unix: Default::default(),
            ids: Default::default(),
        }))
    }
}

/// What making a socket needs of the calling task.
pub trait NetCaller: VfsCaller {
    fn network(&self) -> Arc<NetNamespace>;
}

impl NetNamespace {
    /// A network with nothing but a loopback interface that is down, as `CLONE_NEWNET` makes it.
    pub fn fresh(stack: &'static Stack, ns: NsCommon) -> Self {
        Self {
            ns,
            stack,
            interfaces: Default::default(),
            inet: Default::default(),
            netlink: Default::default(),
            abstract_names: Default::default(),
            uplink: None,
            max_backlog: MAX_BACKLOG.into(),
            sysctls: Default::default(),
            first_open_port: FIRST_OPEN_PORT.into(),
        }
    }

    /// The network that a sandbox starts with.
    pub fn initial(stack: &'static Stack, owner: &Arc<UserNamespace>) -> Self {
        let mut network = Self {
            uplink: Some(Uplink::default()),
            ..Self::fresh(stack, NsCommon::initial(NamespaceKind::Network, owner))
        };
        network.interfaces.get_mut().set_loopback_up(true);
        network
    }

    /// Gives the sandbox network access, through the network gofer at the other end of `link`.
    pub fn attach_gofer(&self, link: std::os::fd::OwnedFd) {
        self.uplink.as_ref().inspect(|uplink| uplink.attach(Client::new(link)));
    }

    /// Whether the task has this capability over this network.
    pub fn grants(&self, task: &dyn VfsCaller, capability: Caps) -> bool {
        task.require_over(&self.ns, capability).is_ok()
    }

    /// `ip_unprivileged_port_start`
    pub fn first_open_port(&self) -> &AtomicU16 {
        self.fetch_configuration(false);
        &self.first_open_port
    }

    /// `somaxconn`
    pub fn max_backlog(&self) -> &AtomicUsize {
        self.fetch_configuration(false);
        &self.max_backlog
    }

    pub fn sysctls(&self) -> &Sysctls {
        self.fetch_configuration(false);
        self.fetched_sysctls()
    }

    /// Like `sysctls`, for a caller that has used the interfaces already and may hold any lock.
    pub(super) fn fetched_sysctls(&self) -> &Sysctls {
        self.sysctls.get().unwrap_or(&sysctls::DEFAULTS)
    }

    /// The gofer is asked at the first use, which is after an engine has set the container's network up.
    fn fetch_configuration(&self, refresh: bool) {
        let Some(uplink) = &self.uplink else { return };
        uplink.describe(refresh, |description, is_first| {
            // A restored network keeps the value that it was given.
            if is_first && self.first_open_port.load(Relaxed) == FIRST_OPEN_PORT {
                self.first_open_port.store(description.first_open_port, Relaxed);
            }
            let sysctls = self.sysctls.get_or_init(|| Sysctls::new(description.sysctls));
            if let Some(limit) = sysctls.get("net.core.somaxconn").and_then(|text| text.parse().ok())
                && is_first
            {
                let _ = self.max_backlog.compare_exchange(MAX_BACKLOG, limit, Relaxed, Relaxed);
            }
            self.interfaces.write().set_outer(description.topology);
        });
    }

    pub(super) fn interfaces(&self) -> RwLockReadGuard<'_, Interfaces> {
        self.fetch_configuration(false);
        self.interfaces.read()
    }

    /// Like `interfaces`, but first fetches any changes that the container engine has made.
    pub(super) fn current_interfaces(&self) -> RwLockReadGuard<'_, Interfaces> {
        self.fetch_configuration(true);
        self.interfaces.read()
    }

    pub fn unix_sockets(&self) -> &'static unix::Domain {
        &self.stack.unix
    }

    pub fn links(&self) -> Vec<gofer_protocol::net::Interface> {
        self.current_interfaces().links().cloned().collect()
    }

    /// Applies an administrator's change, and notifies netlink subscribers.
    pub(super) fn configure(
        &self,
        task: &dyn VfsCaller,
        change: impl FnOnce(&mut Interfaces) -> SysResult<()>,
    ) -> SysResult<()> {
        if !self.grants(task, Caps::NET_ADMIN) {
            return err(EPERM);
        }
        self.fetch_configuration(false);
        let mut interfaces = self.interfaces.write();
        let before = interfaces.clone();
        let outcome = change(&mut interfaces);
        self.netlink.announce(&before, &interfaces);
        outcome
    }
}
