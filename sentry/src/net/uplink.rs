//! The initial network namespace's route out of the sandbox. It leads to the network gofer; without one, everything is
//! refused.
//!
//! Nothing here enforces policy. The gofer decides, and without one the Sentry cannot make a socket.

use super::NetNamespace;
use super::device::LOOPBACK;
use crate::prelude::*;
use abi::poll::Events;
use gofer_protocol::net::dns::{self, Code, Question};
use gofer_protocol::net::protocol::{Accepted, Description, Request, channel};
use gofer_protocol::net::{Client, Refusal, Refusals};
use platform::runtime::HostWatch;
use rustix::event::{PollFd, PollFlags, Timespec};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

#[derive(Default)]
pub struct Uplink {
    gofer: OnceLock<Client>,
    is_shared: OnceLock<bool>,
    arrivals: OnceLock<Option<HostWatch>>,
    refusals: Refusals,
}

impl Uplink {
    pub fn attach(&self, gofer: Client) {
        self.gofer.get_or_init(|| gofer);
    }

    /// Fetches the gofer's description of the network and passes it to `apply`, with true on the first fetch. Later
    /// calls fetch only if `refresh` is set and the gofer is in a container's network namespace, which can change.
    pub fn describe(&self, refresh: bool, apply: impl Fn(Description, bool)) {
        let Some(gofer) = self.gofer.get() else { return };
        let fetch = |is_first| {
            let Ok(description) = gofer.describe() else { return false };
            let is_shared = description.is_shared;
            apply(description, is_first);
            is_shared
        };
        match self.is_shared.get() {
            None => drop(self.is_shared.get_or_init(|| fetch(true))),
            Some(true) if refresh => drop(fetch(false)),
            Some(_) => {}
        }
    }

    /// Answers a DNS query with NXDOMAIN, or with an error if it is malformed.
    pub fn refuse_lookup(&self, query: &[u8]) -> Option<Vec<u8>> {
        let Some(question) = Question::parse(query) else { return dns::error_reply(query) };
        if !question.is_reverse() {
            self.refusals.report(&Refusal::Lookup(question.name.clone()));
        }
        Some(question.fail(Code::NoSuchName))
    }
}

impl NetNamespace {
    pub(super) fn gofer(&self) -> Option<&Client> {
        self.uplink.as_ref()?.gofer.get()
    }

    /// The gofer, if it is in a container's network namespace and so takes ports on the guest's behalf.
    pub(super) fn gofer_in_container_netns(&self) -> Option<&Client> {
        drop(self.interfaces());
        self.gofer().filter(|_| self.uplink.as_ref().and_then(|uplink| uplink.is_shared.get()) == Some(&true))
    }

    /// Whether a port that nothing here has at this address of its own may be the host's. Not on a link that a guest made.
    pub(super) fn shares_with_host(&self, address: IpAddr) -> bool {
        let interfaces = self.interfaces();
        let link = interfaces.owner_of(address).and_then(|own| interfaces.link(own.link).ok());
        link.is_some_and(|link| link.index == LOOPBACK || link.is_uplink())
    }

    /// Tells the user if `to` has no route because the sandbox has no network access.
    pub(super) fn note_unreachable(&self, to: SocketAddr) {
        let is_elsewhere = !to.ip().is_loopback() && !to.ip().is_multicast();
        if let Some(uplink) = self.uplink.as_ref().filter(|_| self.gofer().is_none() && is_elsewhere) {
            uplink.refusals.report(&Refusal::Address(to));
        }
    }

    /// Starts delivering inbound connections from the gofer to this namespace's listeners.
    pub(super) fn start_accepting_inbound(self: &Arc<Self>) {
        let (Some(uplink), Some(gofer)) = (&self.uplink, self.gofer()) else { return };
        uplink.arrivals.get_or_init(|| {
            let (arrivals, network) = (Arc::new(gofer.open(Request::OpenAcceptChannel).ok()?), self.clone());
            let watched = arrivals.clone();
            let admit = move |_| {
                while let Ok((arrival, stream)) = channel::receive_stream::<Accepted>(&arrivals) {
                    // If this fails, the peer sees its connection close.
                    let _ = stream.map(|stream| super::inet::admit(&network, arrival, stream));
                }
            };
            HostWatch::new(watched.as_fd(), Events::IN, admit).ok()
        });
    }
}

/// A non-blocking host descriptor whose readiness events go to a socket's wait queue.
pub struct Watched {
    _input: HostWatch,
    /// Made when a write first falls short, since most never do and each would wake the monitor.
    output: OnceLock<Option<HostWatch>>,
    pub fd: OwnedFd,
    queue: crate::base::WaitQueue,
}

impl Watched {
    /// `also` is added to each event that is sent to the wait queue.
    pub fn new(fd: OwnedFd, queue: &crate::base::WaitQueue, also: Events) -> SysResult<Self> {
        let told = queue.clone();
        let wanted = Events::READABLE | Events::RDHUP;
        let input = HostWatch::new(fd.as_fd(), wanted, move |events| told.notify(events | also))?;
        Ok(Self { _input: input, output: OnceLock::new(), fd, queue: queue.clone() })
    }

    /// Stops watching.
    pub fn into_fd(self) -> OwnedFd {
        self.fd
    }

    pub fn watch_writable(&self) {
        self.output.get_or_init(|| {
            let queue = self.queue.clone();
            HostWatch::new(self.fd.as_fd(), Events::OUT, move |_| queue.notify(Events::WRITABLE)).ok()
        });
    }

    pub fn readiness(&self) -> Events {
        let wanted = Events::READABLE | Events::WRITABLE | Events::RDHUP;
        let mut polled = [PollFd::new(&self.fd, PollFlags::from_bits_retain(wanted.bits() as u16))];
        let _ = rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, Some(&Timespec::default())));
        let events = Events::from_bits_retain(polled[0].revents().bits().into());
        if !events.contains(Events::OUT) {
            self.watch_writable();
        }
        events
    }
}
