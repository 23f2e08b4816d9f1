//! The network gofer's server. One thread answers the Sentry's requests, and runs a task for each channel.
//!
//! Every decision is made in `firewall`. The Sentry gets connected streams and channels, and no other socket.

mod datagrams;
mod firewall;
mod inbound;
mod proxied;
mod restored;
mod streams;

use super::protocol::{Answer, Description, Reply, Request, channel};
use super::secret::{SecretConfig, SecretInjector};
use super::{
    Cidr, Filter, Interface, InterfaceAddress, Policy, Proxies, Resolver, Route, RouteSocket, Topology,
};
use crate::wire;
use abi::errno::*;
use abi::netlink::{ARPHRD_ETHER, IFF_BROADCAST, IFF_LOWER_UP, IFF_MULTICAST, IFF_RUNNING, IFF_UP};
use firewall::Firewall;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::{UnixDatagram, UnixStream};
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, watch};

/// How many connections being opened or relayed, datagram sockets and listeners there may be at once.
const MAX_TASKS: usize = 2048;

pub struct Settings {
    pub policy: Policy,
    pub resolver: Resolver,
    /// Each byte that is sent here is answered with an `Option<Resolver>`: a new one, if its files have changed.
    pub resolver_updates: Option<OwnedFd>,
    pub netns_mode: NetnsMode,
    pub published: Vec<Published>,
    pub secret_config: Option<SecretConfig>,
    pub sentry: OwnedFd,
    /// Where `ControlMessage`s come from.
    pub supervisor: OwnedFd,
}

/// From the supervisor.
#[derive(serde::Serialize, serde::Deserialize)]
pub enum ControlMessage {
    /// The values of the secrets in `SecretConfig`, none empty, and the caller's proxies. No request is served before
    /// this message.
    SetSecretsAndProxies(Vec<Vec<u8>>, Box<Proxies>),
    /// Revokes every secret, ends all that passes through the gofer, and refuses the Sentry from then on. A stream
    /// that was handed over is out of the gofer's reach, and stops only when the Sentry does.
    CutOff,
    SetFilter(Filter),
}

/// Whose network namespace the gofer is in.
pub enum NetnsMode {
    /// The user's. The guest is shown a synthetic interface, and binds no host port.
    Host,
    /// A container's, with its `ip_unprivileged_port_start` and its `SHOWN_SYSCTLS`.
    Container(RouteSocket, u16, Vec<(String, String)>),
}

/// A listening host socket, and the guest's port that it leads to.
pub struct Published(pub OwnedFd, pub u16);

pub struct Broker {
    runtime: Runtime,
    sentry: UnixStream,
    supervisor: tokio::sync::Mutex<UnixStream>,
    injector: Option<SecretInjector>,
    is_cut_off: watch::Sender<bool>,
    firewall: Firewall,
    netns_mode: NetnsMode,
    inbound: inbound::Inbound,
    tasks: Semaphore,
    filter_listener: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

/// The gofer's end of a channel.
struct Channel(UnixDatagram);

/// A non-blocking pair of Unix sockets.
fn pair(kind: SocketType) -> SysResult<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(
        AddressFamily::UNIX,
        kind,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?)
}

fn host_socket(
    address: SocketAddr,
    kind: SocketType,
    protocol: Option<rustix::net::Protocol>,
) -> SysResult<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)?)
}

/// The address with IPv4-mapped addresses converted to IPv4, and no flow label.
fn canonical(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V6(mut address) if address.ip().is_unicast_link_local() => {
            address.set_flowinfo(0);
            address.into()
        }
        _ => SocketAddr::new(address.ip().to_canonical(), address.port()),
    }
}

impl Channel {
    /// Creates a channel, and also returns the Sentry's end.
    fn new() -> SysResult<(Self, OwnedFd)> {
        let (near, far) = pair(SocketType::SEQPACKET)?;
        Ok((Self(UnixDatagram::from_std(near.into())?), far))
    }

    async fn send(
        &self,
        message: &impl serde::Serialize,
        payload: &[u8],
        fd: Option<BorrowedFd<'_>>,
    ) -> SysResult<()> {
        let attempt = || channel::send(&self.0, message, payload, fd).map_err(to_io);
        Ok(self.0.async_io(Interest::WRITABLE, attempt).await?)
    }
}

async fn receive<T: serde::de::DeserializeOwned>(link: &mut UnixStream) -> SysResult<T> {
    let mut header = [0; wire::HEADER];
    link.read_exact(&mut header).await?;
    let mut body = vec![0; wire::body_length(header)?];
    link.read_exact(&mut body).await?;
    wire::decode(&body)
}

fn to_io(error: Errno) -> std::io::Error {
    std::io::Error::from_raw_os_error(error.raw())
}

/// What the guest of `cloison do` is shown. No rule is likely to name these addresses, and with a unique local
/// one for IPv6, programs try IPv4 first.
fn synthetic_topology() -> Topology {
    const INDEX: u32 = 2;
    let link = Interface {
        index: INDEX,
        name: "eth0".into(),
        flags: IFF_UP | IFF_BROADCAST | IFF_RUNNING | IFF_MULTICAST | IFF_LOWER_UP,
        hardware: ARPHRD_ETHER,
        hardware_address: [2, 0, 0, 0, 0, 2],
        mtu: 1500,
    };
    let blocks = |last: u8| {
        [Cidr::v4([192, 0, 0, last], 29), Cidr::v6([0xfdc1, 0x150, 0, 0, 0, 0, 0, last.into()], 64)]
    };
    let route = |destination: Cidr, gateway: Option<IpAddr>| Route {
        destination: destination.network(),
        link: INDEX,
        gateway,
        source: None,
        metric: 0,
    };
    let routes = blocks(1)
        .map(|gateway| [route(Cidr { prefix: 0, ..gateway }, Some(gateway.address)), route(gateway, None)]);
    Topology {
        links: vec![link],
        addresses: blocks(2).map(|block| InterfaceAddress { link: INDEX, block }).into(),
        routes: routes.concat(),
    }
}

impl Broker {
    /// Creates every resource that cannot be created once the gofer is jailed.
    pub fn new(
        Settings {
            policy,
            resolver,
            resolver_updates,
            netns_mode,
            published,
            secret_config,
            sentry,
            supervisor,
        }: Settings,
    ) -> SysResult<&'static Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let _context = handle.enter();
        let into_async = |link: OwnedFd| {
            rustix::io::ioctl_fionbio(&link, true)?;
            SysResult::Ok(UnixStream::from_std(link.into())?)
        };
        let (sentry, supervisor, injector) =
            (into_async(sentry)?, into_async(supervisor)?.into(), secret_config.map(SecretInjector::new));
        let firewall = Firewall::new(policy, resolver, resolver_updates.map(into_async).transpose()?);
        let tasks = Semaphore::new(MAX_TASKS);
        let broker: &'static Self = Box::leak(Box::new(Self {
            runtime,
            sentry,
            supervisor,
            injector,
            is_cut_off: watch::Sender::new(false),
            firewall,
            netns_mode,
            inbound: Default::default(),
            tasks,
            filter_listener: OnceLock::new(),
        }));
        published.into_iter().try_for_each(|published| broker.publish(published))?;
        Ok(broker)
    }

    /// Has `listener` called each time that a `SetFilter` has taken effect.
    pub fn on_filter_set(&self, listener: impl Fn() + Send + Sync + 'static) {
        self.filter_listener.get_or_init(|| Box::new(listener));
    }

    pub fn set_filter(&self, mut filter: Filter) {
        self.injector.iter().for_each(|injector| injector.set_headers(std::mem::take(&mut filter.headers)));
        *self.firewall.filter.lock() = filter;
    }

    /// Serves until the Sentry has gone. The Sentry sends each request in one piece, and reads each reply before the next.
    pub fn serve(&'static self) -> SysResult<()> {
        let sentry = &self.sentry;
        self.runtime.block_on(async {
            self.serve_control_messages().await?;
            tokio::spawn(async { while self.serve_control_messages().await.is_ok() {} });
            loop {
                let message =
                    sentry.async_io(Interest::READABLE, || wire::receive(sentry).map_err(to_io)).await;
                let (request, mut fds) = match message.map_err(Errno::from) {
                    Err(EPIPE | ECONNRESET) => return Ok(()),
                    message => message?,
                };
                let (reply, fd): (Reply, _) = match self.answer(request, fds.pop()).await {
                    Ok((answer, fd)) => (Ok(answer), fd),
                    Err(error) => (Err(error.raw()), None),
                };
                match wire::send(sentry, &reply, fd.as_ref().map(AsFd::as_fd).as_slice()) {
                    Err(EPIPE) => return Ok(()),
                    sent => sent?,
                }
            }
        })
    }

    async fn serve_control_messages(&self) -> SysResult<()> {
        let values = match receive(&mut *self.supervisor.lock().await).await? {
            ControlMessage::SetSecretsAndProxies(values, proxies) => {
                self.firewall.set_proxies(*proxies);
                values
            }
            ControlMessage::CutOff => {
                self.is_cut_off.send_replace(true);
                Vec::new()
            }
            ControlMessage::SetFilter(filter) => {
                self.set_filter(filter);
                self.filter_listener.get().inspect(|listener| listener());
                return Ok(());
            }
        };
        if let Some(injector) = &self.injector {
            injector.set_values(values);
        }
        Ok(())
    }

    async fn answer(
        &'static self,
        request: Request,
        fd: Option<OwnedFd>,
    ) -> SysResult<(Answer, Option<OwnedFd>)> {
        if *self.is_cut_off.borrow() {
            return Err(ENETDOWN);
        }
        let channel = match request {
            Request::Describe => return Ok((Answer::Description(self.describe()?), None)),
            Request::ListResolved(start) => {
                return Ok((Answer::Resolved(self.firewall.list_resolved(start)), None));
            }
            Request::RestoreResolved(all) => {
                all.into_iter().for_each(|resolved| self.firewall.restore_resolved(resolved));
                None
            }
            Request::Connect(to) => Some(self.connect(canonical(to))?),
            Request::OpenAcceptChannel => Some(self.inbound.open()?),
            Request::Listen(bind_address) => self.listen(bind_address).map(|()| None)?,
            Request::StopListening(bind_address) => self.inbound.stop(bind_address).await.map(|()| None)?,
            Request::OpenDatagram(transport, bind_address) => {
                Some(self.exchange(transport, bind_address).await?)
            }
            // The lookup takes time, so it is left to the check of the first packet.
            Request::CheckDestination(_, to) if self.firewall.needs_lookup(canonical(to)) => None,
            Request::CheckDestination(transport, to) => {
                self.firewall.admit(transport, canonical(to)).map(|_| None)?
            }
            Request::ResetOnClose => streams::reset_on_close(fd.ok_or(EBADF)?).map(|()| None)?,
        };
        Ok((Answer::Done, channel))
    }

    fn describe(&self) -> SysResult<Description> {
        Ok(match &self.netns_mode {
            NetnsMode::Host => Description {
                topology: synthetic_topology(),
                is_shared: false,
                first_open_port: 1024,
                sysctls: Vec::new(),
            },
            NetnsMode::Container(rtnetlink, port, sysctls) => Description {
                topology: rtnetlink.topology()?,
                is_shared: true,
                first_open_port: *port,
                sysctls: sysctls.clone(),
            },
        })
    }

    /// Only in a container's network namespace may the guest bind the gofer's ports.
    fn check_shared(&self) -> SysResult<()> {
        if matches!(self.netns_mode, NetnsMode::Container(..)) { Ok(()) } else { Err(EPERM) }
    }

    /// Runs a task on the guest's behalf, unless there are too many.
    fn spawn<T>(
        &'static self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> SysResult<tokio::task::JoinHandle<()>> {
        let permit = self.tasks.try_acquire().map_err(|_| ENOBUFS)?;
        Ok(tokio::spawn(async move {
            let mut is_cut_off = self.is_cut_off.subscribe();
            tokio::select! {
                biased;
                _ = is_cut_off.wait_for(|is_cut_off| *is_cut_off) => {}
                _ = task => {}
            }
            drop(permit);
        }))
    }
}
