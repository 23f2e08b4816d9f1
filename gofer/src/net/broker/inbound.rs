//! Connections from outside: to a published port, or to one that the guest has bound in a container's network.

use super::{Broker, Channel, Published, canonical, host_socket, streams};
use crate::net::event::{self, Action, Event};
use crate::net::protocol::{Accepted, BindAddress};
use abi::errno::*;
use parking_lot::Mutex;
use rustix::net::{SocketType, sockopt};
use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

/// The host caps the backlog at its own limit.
const BACKLOG: i32 = i32::MAX;
/// The wait before accepting again, when descriptors or memory have run out.
const PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Inbound {
    arrivals: OnceLock<Channel>,
    /// Each with the number of the guest's sockets that share it.
    listeners: Mutex<HashMap<BindAddress, (usize, JoinHandle<()>)>>,
}

fn listen_at(bind_address: BindAddress) -> SysResult<OwnedFd> {
    let socket = host_socket(bind_address.address, SocketType::STREAM, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if bind_address.address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, !bind_address.is_dual)?;
    }
    rustix::net::bind(&socket, &bind_address.address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

impl Published {
    /// Binds the host's port now, so that a failure comes before the sandbox starts.
    pub fn new(address: SocketAddr, port: u16) -> SysResult<Self> {
        Ok(Self(listen_at(BindAddress { address, is_dual: false })?, port))
    }
}

impl Inbound {
    pub fn open(&self) -> SysResult<OwnedFd> {
        let (channel, far) = Channel::new()?;
        self.arrivals.set(channel).map_or(Err(EEXIST), |()| Ok(far))
    }

    /// Once it returns, the port is free.
    pub async fn stop(&self, bind_address: BindAddress) -> SysResult<()> {
        let last = {
            let mut listeners = self.listeners.lock();
            let (users, _) = listeners.get_mut(&bind_address).ok_or(ENOENT)?;
            *users -= 1;
            if *users == 0 { listeners.remove(&bind_address) } else { None }
        };
        if let Some((_, task)) = last {
            task.abort();
            let _cancelled = task.await;
        }
        Ok(())
    }

    /// Until the guest has listened on something, each connection is closed.
    async fn accept(&self, listener: TcpListener, published: Option<u16>) {
        loop {
            let Ok((stream, from)) = listener.accept().await else {
                tokio::time::sleep(PAUSE).await;
                continue;
            };
            event::report(|| {
                let rule =
                    published.map_or("the container's network".into(), |port| format!("--publish {port}"));
                Some(Event {
                    act: Action::Accept,
                    name: None,
                    address: Some(canonical(from)),
                    is_allowed: true,
                    rule,
                })
            });
            let to = published.map_or(stream.local_addr(), |port| Ok((Ipv4Addr::UNSPECIFIED, port).into()));
            if let (Some(arrivals), Ok(to), Ok(()), Ok(stream)) =
                (self.arrivals.get(), to, streams::set_socket_options(&stream), stream.into_std())
            {
                // If the connection cannot be sent to the Sentry, its client sees it close.
                let _ = arrivals
                    .send(&Accepted { from: canonical(from), to: canonical(to) }, &[], Some(stream.as_fd()))
                    .await;
            }
        }
    }
}

impl Broker {
    pub(super) fn publish(&'static self, Published(socket, port): Published) -> SysResult<()> {
        self.spawn(self.inbound.accept(TcpListener::from_std(socket.into())?, Some(port))).map(drop)
    }

    pub(super) fn listen(&'static self, bind_address: BindAddress) -> SysResult<()> {
        self.check_shared()?;
        self.firewall.check_bind_address(bind_address.address)?;
        let mut listeners = self.inbound.listeners.lock();
        if let Some((users, _)) = listeners.get_mut(&bind_address) {
            *users += 1;
            return Ok(());
        }
        let listener = TcpListener::from_std(listen_at(bind_address)?.into())?;
        listeners.insert(bind_address, (1, self.spawn(self.inbound.accept(listener, None))?));
        Ok(())
    }
}
