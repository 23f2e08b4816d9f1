//! The network gofer's process: it enters its network namespace, jails itself, and serves.

use crate::control::Report;
use crate::jail::{self, allowed};
use crate::plan::network::{NetworkNamespace, NetworkPlan};
use crate::plan::sysctl_path;
use abi::errno::{EAGAIN, SysResult};
use anyhow::{Context, Result, ensure};
use gofer::net::protocol::SHOWN_SYSCTLS;
use gofer::net::{Broker, NetnsMode, Published, RouteSocket, Settings};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, SocketType, ipproto};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, LinkNameSpaceType};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Enough for as many relayed connections as there may be.
const MAX_MEMORY: u64 = 1 << 30;
const PING_GROUPS: &str = "net.ipv4.ping_group_range";
const FIRST_OPEN_PORT: &str = "net.ipv4.ip_unprivileged_port_start";

/// `caller` is the ids to map in this process's user namespace, if it has its own.
pub fn main(
    plan: &NetworkPlan,
    caller: Option<(u32, u32)>,
    supervisor: BorrowedFd<'_>,
    sentry: BorrowedFd<'_>,
    resolver_updates: Option<BorrowedFd<'_>>,
    receipts: Option<BorrowedFd<'_>>,
) -> u8 {
    let serve = |broker: &'static Broker| {
        gofer::wire::send(supervisor, &Report::Ready, &[])?;
        jail::process::trim_memory();
        broker.serve().context("the network gofer failed")
    };
    match set_up(plan, caller, supervisor, sentry, resolver_updates, receipts).and_then(serve) {
        // The supervisor would take an early exit for a failure, so wait to be killed.
        Ok(()) => loop {
            std::thread::park();
        },
        Err(error) => super::report_failure(supervisor, error),
    }
}

fn set_up(
    plan: &NetworkPlan,
    caller: Option<(u32, u32)>,
    supervisor: BorrowedFd<'_>,
    sentry: BorrowedFd<'_>,
    resolver_updates: Option<BorrowedFd<'_>>,
    receipts: Option<BorrowedFd<'_>>,
) -> Result<&'static Broker> {
    jail::process::die_with_parent(supervisor)?;
    let memory = MAX_MEMORY.min(crate::host::total_memory() / 8);
    if let Some((uid, gid)) = caller {
        jail::map_root("self", uid, gid, false)?;
    }
    jail::enter_namespaces_with(plan.namespace == NetworkNamespace::New)?;
    let netns_mode = set_up_namespace(plan)?;
    jail::files::enter_empty_root()?;
    // In a container's network, the Sentry decides who may bind a privileged port.
    jail::keep_only(if matches!(netns_mode, NetnsMode::Host) {
        CapabilitySet::empty()
    } else {
        CapabilitySet::NET_BIND_SERVICE
    })?;
    jail::files::forbid_all_paths()?;
    jail::raise_limits()?;
    limit_memory(memory)?;
    let (policy, resolver) = (plan.policy.clone(), plan.resolver.clone());
    let published =
        plan.published.iter().map(|Published(socket, port)| Ok(Published(socket.try_clone()?, *port)));
    let published = published.collect::<Result<_>>()?;
    let broker = Broker::new(Settings {
        policy,
        resolver,
        resolver_updates: resolver_updates.map(|socket| socket.try_clone_to_owned()).transpose()?,
        netns_mode,
        published,
        secret_config: plan.secret_config.clone(),
        sentry: sentry.try_clone_to_owned()?,
        supervisor: supervisor.try_clone_to_owned()?,
    })
    .context("cannot start the network gofer")?;
    broker.set_filter(plan.filter.clone());
    let socket = supervisor.try_clone_to_owned()?;
    broker.on_filter_set(move || _ = send_waiting(socket.as_fd(), &Report::FilterSet));
    if let Some(receipts) = receipts {
        let (socket, receipts) = (supervisor.try_clone_to_owned()?, receipts.try_clone_to_owned()?);
        // Each event comes before its act, which so waits for the record. Either call fails only if the supervisor has
        // exited, and then this process is about to be killed.
        gofer::net::event::listen(move |event| {
            let _ = send_waiting(socket.as_fd(), &Report::Network(event));
            let _ = rustix::io::retry_on_intr(|| rustix::io::read(&receipts, &mut [0]));
        });
    }
    jail::seccomp::install_filter(allowed::NETWORK_GOFER)?;
    Ok(broker)
}

/// A guest decides how many connections there are and what they carry, and this process is outside the default cgroup.
fn limit_memory(bytes: u64) -> Result<()> {
    let limit = Some(getrlimit(Resource::Data).current.map_or(bytes, |given| given.min(bytes)));
    setrlimit(Resource::Data, Rlimit { current: limit, maximum: limit })
        .context("cannot limit the network gofer's memory")
}

/// Waits for room in the non-blocking socket, since the audit log must get every event.
fn send_waiting(socket: BorrowedFd<'_>, report: &Report) -> SysResult<()> {
    let mut frame = Vec::new();
    gofer::wire::encode(report, &mut frame)?;
    while !frame.is_empty() {
        match gofer::wire::send_bytes(socket, &frame, &[]) {
            Err(EAGAIN) => _ = rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::OUT)], None),
            sent => drop(frame.drain(..sent?)),
        }
    }
    Ok(())
}

/// Joins the container's network namespace, and sets its sysctls. In a new one, also brings up the loopback interface.
fn set_up_namespace(plan: &NetworkPlan) -> Result<NetnsMode> {
    let is_containers_own = match &plan.namespace {
        NetworkNamespace::Hidden => return Ok(NetnsMode::Host),
        NetworkNamespace::Inherited => false,
        NetworkNamespace::New => true,
        NetworkNamespace::Joined(path) => {
            join(path).with_context(|| format!("cannot join the network namespace {}", path.display()))?
        }
    };
    let rtnetlink = RouteSocket::new().context("cannot open a netlink socket")?;
    if plan.namespace == NetworkNamespace::New {
        rtnetlink.set_loopback_up().context("cannot bring the loopback interface up")?;
    }
    ensure!(is_containers_own || plan.settings.is_empty(), "linux.sysctl would change the host's network");
    for (name, value) in &plan.settings {
        write_setting(name, value)?;
    }
    // The guest's pings need an ICMP datagram socket, which by default no group may open.
    let may_ping =
        || rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, Some(ipproto::ICMP)).is_ok();
    if is_containers_own && plan.settings.iter().all(|(name, _)| name != PING_GROUPS) && !may_ping() {
        write_setting(PING_GROUPS, &format!("{0} {0}", rustix::process::getegid().as_raw()))?;
    }
    let shown = SHOWN_SYSCTLS.iter().filter_map(|name| Some((name.to_string(), read_setting(name).ok()?)));
    Ok(NetnsMode::Container(
        rtnetlink,
        read_setting(FIRST_OPEN_PORT)?.parse().unwrap_or(u16::MAX),
        shown.collect(),
    ))
}

/// Joins a network namespace. Returns false if this process was in it already.
fn join(path: &Path) -> Result<bool> {
    let namespace = std::fs::File::open(path)?;
    let is_another = namespace.metadata()?.ino() != std::fs::metadata("/proc/self/ns/net")?.ino();
    if is_another {
        rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
    }
    Ok(is_another)
}

fn read_setting(name: &str) -> Result<String> {
    Ok(std::fs::read_to_string(sysctl_path(name))
        .with_context(|| format!("cannot read {name}"))?
        .trim()
        .into())
}

fn write_setting(name: &str, value: &str) -> Result<()> {
    std::fs::write(sysctl_path(name), value).with_context(|| format!("cannot set {name}"))
}
