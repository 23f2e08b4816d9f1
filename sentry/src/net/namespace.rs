//! A network namespace: interfaces, ports, abstract Unix names and settings.

use super::device::{ConfScope, Devices, Interfaces, LOOPBACK, Link, Setting};
use super::mib::Mib;
use super::netfilter::Netfilter;
use super::sysctls::{self, Sysctls};
use super::uplink::Uplink;
use super::{MAX_BACKLOG, inet, netlink, unix};
use crate::auth::{NamespaceKind, NsCommon, UserNamespace};
use crate::base::{Budget, ObjectId, ObjectIds};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::netlink::IFF_UP;
use gofer_protocol::net::Client;
use platform::sync::RwLockReadGuard;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::Relaxed};

/// The default of `ip_unprivileged_port_start`.
const FIRST_OPEN_PORT: u16 = 1024;

pub struct NetNamespace {
    pub ns: NsCommon,
    pub(super) stack: &'static Stack,
    /// Its key in `Stack::devices`.
    pub(super) id: ObjectId,
    pub(super) netfilter: Netfilter,
    pub(super) mib: Mib,
    pub(super) open_sockets: AtomicUsize,
    pub(super) inet: inet::Domain,
    pub(super) netlink: netlink::Domain,
    pub(super) abstract_names: Mutex<unix::Names>,
    /// Only the sandbox's first network has one.
    pub(super) uplink: Option<Uplink>,
    /// `somaxconn`
    pub(super) max_backlog: AtomicUsize,
    sysctls: std::sync::OnceLock<Sysctls>,
    pub(super) first_open_port: AtomicU16,
    /// `ping_group_range`
    pub ping_groups: Mutex<[Gid; 2]>,
}

/// What the sockets of all network namespaces share.
pub struct Stack {
    pub(super) budget: Arc<Budget>,
    pub(super) unix: unix::Domain,
    pub(super) ids: ObjectIds,
    pub(super) devices: RwLock<Devices>,
    pub(super) find_namespace: FindNamespace,
}

/// How a netlink request names a network namespace.
pub enum NamespaceName {
    Process(Pid),
    File(Fd),
}

/// Tasks and namespaces' files lie above this module.
type FindNamespace = fn(&dyn VfsCaller, NamespaceName) -> SysResult<Arc<NetNamespace>>;

/// One namespace's interfaces, with those of all locked for reading.
pub struct InterfacesGuard<'a>(RwLockReadGuard<'a, Devices>, ObjectId);

impl InterfacesGuard<'_> {
    pub(super) fn devices(&self) -> &Devices {
        &self.0
    }
}

impl std::ops::Deref for InterfacesGuard<'_> {
    type Target = Interfaces;

    fn deref(&self) -> &Interfaces {
        self.0.of(self.1)
    }
}

impl Stack {
    /// The result lives as long as the Sentry.
    pub fn new(budget: &Arc<Budget>, find_namespace: FindNamespace) -> &'static Self {
        Box::leak(Box::new(Self {
            budget: budget.clone(),
            unix: Default::default(),
            ids: Default::default(),
            devices: Default::default(),
            find_namespace,
        }))
    }
}

/// What making a socket needs of the calling task.
pub trait NetCaller: VfsCaller {
    fn network(&self) -> Arc<NetNamespace>;
}

impl NetNamespace {
    /// A network with nothing but a loopback interface that is down, as `CLONE_NEWNET` makes it.
    pub fn fresh(stack: &'static Stack, ns: NsCommon) -> Arc<Self> {
        Self::new(stack, ns, None)
    }

    fn new(stack: &'static Stack, ns: NsCommon, uplink: Option<Uplink>) -> Arc<Self> {
        let network = Arc::new(Self {
            ns,
            stack,
            id: stack.ids.next(),
            netfilter: Default::default(),
            mib: Default::default(),
            open_sockets: Default::default(),
            inet: Default::default(),
            netlink: Default::default(),
            abstract_names: Default::default(),
            uplink,
            max_backlog: MAX_BACKLOG.into(),
            sysctls: Default::default(),
            first_open_port: FIRST_OPEN_PORT.into(),
            ping_groups: [0, i32::MAX as Gid].into(),
        });
        stack.devices.write().add_namespace(network.id, Arc::downgrade(&network), stack.budget.open());
        network
    }

    /// The network that a sandbox starts with.
    pub fn initial(stack: &'static Stack, owner: &Arc<UserNamespace>) -> Arc<Self> {
        let network =
            Self::new(stack, NsCommon::initial(NamespaceKind::Network, owner), Some(Uplink::default()));
        let _ = stack.devices.write().of_mut(network.id).set_flags(LOOPBACK, IFF_UP, IFF_UP);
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
            self.stack.devices.write().of_mut(self.id).set_uplinks(description.topology);
        });
    }

    pub fn interfaces(&self) -> InterfacesGuard<'_> {
        self.fetch_configuration(false);
        InterfacesGuard(self.stack.devices.read(), self.id)
    }

    /// Like `interfaces`, but first fetches any changes that the container engine has made.
    pub fn current_interfaces(&self) -> InterfacesGuard<'_> {
        self.fetch_configuration(true);
        InterfacesGuard(self.stack.devices.read(), self.id)
    }

    pub fn unix_sockets(&self) -> &'static unix::Domain {
        &self.stack.unix
    }

    pub fn link_names(&self) -> Vec<String> {
        self.current_interfaces().links().map(|link| link.name.clone()).collect()
    }

    pub fn link(&self, index: u32) -> SysResult<Link> {
        self.current_interfaces().link(index).cloned()
    }

    /// `EPERM` unless the task may change this network. Afterwards the uplink's interfaces are known.
    pub(super) fn check_administrator(&self, task: &dyn VfsCaller) -> SysResult<()> {
        task.require_over(&self.ns, Caps::NET_ADMIN).map(|()| self.fetch_configuration(false))
    }

    /// Applies an administrator's change, and notifies netlink subscribers.
    pub(super) fn configure(
        &self,
        task: &dyn VfsCaller,
        change: impl FnOnce(&mut Devices) -> SysResult<()>,
    ) -> SysResult<()> {
        self.check_administrator(task)?;
        self.stack.devices.write().change(change)
    }

    pub fn set_setting(
        &self,
        task: &dyn VfsCaller,
        scope: ConfScope,
        setting: Setting,
        value: i32,
    ) -> SysResult<()> {
        self.configure(task, |devices| devices.edit(self.id).set_setting(scope, setting, value))
    }
}

impl Drop for NetNamespace {
    /// As in Linux its interfaces go a little later, since whoever drops it may hold their lock.
    fn drop(&mut self) {
        let (stack, id) = (self.stack, self.id);
        platform::runtime::spawn(async move { stack.devices.write().remove_namespace(id) });
    }
}
