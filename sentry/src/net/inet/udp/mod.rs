//! UDP sockets, and ping sockets, which differ only in what they may send.

mod checkpoint;
mod delivery;
mod echo;
mod inbox;
mod multicast;
mod transfer;

pub use multicast::Channel;

use super::ports::{self, Binding, Ports};
use super::sockopts::{IP, IPV6, UDP_CORK};
use super::{Listed, Summary, UDP, address};
use crate::base::Sink;
use crate::checkpoint::{Ref, Saver};
use crate::fd::report_count;
use crate::net::uplink::Watched;
use crate::net::{Address, Common, NetCaller, OptionValue, Outgoing, Received, Socket, Stack};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::poll::Events;
use abi::raw::ioctl::{FIONREAD, TIOCOUTQ};
use abi::raw::net::{IP_MTU, IPV6_MTU};
use abi::socket::{AF_UNSPEC, MessageFlags, Shutdown, SocketKind};
use gofer_protocol::net::protocol::Transport;
use inbox::{Inbox, PacketInfo};
use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

pub struct UdpSocket {
    this: Weak<Self>,
    stack: &'static Stack,
    common: Arc<Common>,
    transport: Transport,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    binding: Option<Binding<Weak<UdpSocket>>>,
    connection: Option<Connection>,
    inbox: Inbox,
    shut: Shutdown,
    /// A datagram that is being sent in parts.
    corked: Option<(PacketInfo, Vec<u8>)>,
    /// The socket's channel to the network gofer.
    outside: Option<Watched>,
    /// How it last sent to its latest peers outside, the newest first.
    exits: VecDeque<delivery::Exit>,
    /// The last destination that the gofer allowed.
    permitted: Option<SocketAddr>,
    multicast: multicast::Multicast,
    /// The identifier of the last echo request, which on a raw socket is the guest's choice.
    echo_identifier: u16,
}

#[derive(Clone, Copy)]
struct Connection {
    source: IpAddr,
    link: u32,
    peer: SocketAddr,
}

impl UdpSocket {
    pub fn create(
        task: &dyn NetCaller,
        family: u16,
        kind: SocketKind,
        protocol: i32,
    ) -> SysResult<Arc<Self>> {
        Ok(Self::with_common(Arc::new(Common::new(task, family, kind, protocol)?)))
    }

    fn with_common(common: Arc<Common>) -> Arc<Self> {
        let (stack, transport) =
            (common.network.stack, if common.protocol == UDP { Transport::Udp } else { Transport::Ping });
        let socket = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            stack,
            common,
            transport,
            state: Mutex::default(),
        });
        socket.common.network.inet.list(&socket);
        socket
    }

    fn ports(&self) -> &Arc<Ports<Weak<Self>>> {
        let domain = &self.common.network.inet;
        if self.transport == Transport::Udp { &domain.udp } else { &domain.ping }
    }

    /// The socket's port binding. An unbound socket first gets an ephemeral port.
    fn binding<'a>(&self, state: &'a mut State) -> SysResult<&'a Binding<Weak<Self>>> {
        match &mut state.binding {
            Some(binding) => Ok(binding),
            vacant => {
                let bind_address =
                    ports::bind_address_of(&self.common, address::unspecified_address(self.common.family));
                Ok(vacant.insert(self.ports().bind(&self.common, bind_address, Some(self.this.clone()))?))
            }
        }
    }

    fn local(&self, state: &State) -> SocketAddr {
        let bound = state
            .binding
            .as_ref()
            .map_or(address::unspecified_address(self.common.family), |binding| binding.bind_address.address);
        state.connection.map_or(bound, |connection| (connection.source, bound.port()).into())
    }
}

impl Listed for UdpSocket {
    fn summary(&self, transport: Transport) -> Option<Summary> {
        let state = self.state.lock();
        state.binding.as_ref().filter(|_| transport == self.transport)?;
        Some(Summary {
            local: self.local(&state),
            peer: state
                .connection
                .map_or(address::unspecified_address(self.common.family), |connection| connection.peer),
            // `TCP_ESTABLISHED` and `TCP_CLOSE`
            state: if state.connection.is_some() { 1 } else { 7 },
            unsent: 0,
            unread: state.inbox.used,
            uid: self.common.owner,
            inode: *self.common.inode_number.get()?,
        })
    }
}

impl Socket for UdpSocket {
    fn save(self: Arc<Self>, saver: &mut Saver) -> Ref {
        saver.object(&self)
    }

    fn common(&self) -> &Common {
        &self.common
    }

    fn bind(&self, task: &dyn VfsCaller, address: &[u8]) -> SysResult<()> {
        let bind_address = ports::parse_bind_address(task, &self.common, address)?;
        let mut state = self.state.lock();
        if state.binding.is_some() {
            return err(EINVAL);
        }
        let binding = self.ports().bind(&self.common, bind_address, Some(self.this.clone()))?;
        if self.transport == Transport::Udp && self.common.network.gofer_in_container_netns().is_some() {
            state.outside = match self.open_channel(&self.common.network, Some(binding.bind_address)) {
                // The port is taken outside, but either any would do or the guest's sockets share it.
                Err(EADDRINUSE) if !binding.is_chosen || binding.is_shared() => None,
                channel => Some(channel?),
            };
        }
        state.binding = Some(binding);
        Ok(())
    }

    fn connect(&self, _task: &dyn VfsCaller, address: &[u8]) -> SysResult<()> {
        let mut state = self.state.lock();
        if address::family_of(address)? == AF_UNSPEC {
            state.connection = None;
            state
                .binding
                .take_if(|binding| !binding.is_chosen && binding.bind_address.address.ip().is_unspecified());
            state.binding.as_ref().inspect(|binding| binding.set_peer(None));
            return Ok(());
        }
        let mut peer = self.destination(address)?;
        if self.transport == Transport::Ping {
            peer.set_port(0);
        }
        let path = self.route(&state, &mut peer)?;
        self.binding(&mut state).or_errno(EAGAIN)?.set_peer(Some(peer));
        state.connection = Some(Connection { source: path.source, link: path.link, peer });
        Ok(())
    }

    fn send(&self, _task: &dyn VfsCaller, message: &mut Outgoing<'_>) -> SysResult<usize> {
        self.send_datagram(message)
    }

    fn receive(
        &self,
        _task: &dyn VfsCaller,
        sink: &mut dyn Sink,
        flags: MessageFlags,
    ) -> SysResult<Received> {
        let mut state = self.state.lock();
        self.fetch(&mut state);
        if !flags.contains(MessageFlags::ERRQUEUE) {
            self.common.take_error()?;
        }
        let has_ended = state.shut.contains(Shutdown::READ) && !flags.contains(MessageFlags::DONTWAIT);
        match state.inbox.receive(&self.common, sink, flags) {
            Err(EAGAIN) if has_ended => Ok(Received::default()),
            outcome => outcome,
        }
    }

    /// The shutdown takes effect even when the call returns an error.
    fn shut_down(&self, directions: Shutdown) -> SysResult<()> {
        let mut state = self.state.lock();
        state.shut |= directions;
        self.common.queue.notify_all();
        state.connection.map(drop).or_errno(ENOTCONN)
    }

    fn local_address(&self) -> Address {
        address::encode(self.common.family, self.local(&self.state.lock()))
    }

    fn peer_address(&self) -> SysResult<Address> {
        let connection = self.state.lock().connection.filter(|connection| connection.peer.port() != 0);
        Ok(address::encode(self.common.family, connection.or_errno(ENOTCONN)?.peer))
    }

    fn readiness(&self) -> Events {
        let mut state = self.state.lock();
        self.fetch(&mut state);
        let mut events = Events::empty();
        let has_room = state.outside.as_ref().is_none_or(|outside| outside.readiness().contains(Events::OUT));
        events.set(Events::WRITABLE | Events::WRBAND, has_room);
        events
            .set(Events::READABLE, !state.inbox.datagrams.is_empty() || state.shut.contains(Shutdown::READ));
        events.set(Events::RDHUP, state.shut.contains(Shutdown::READ));
        events.set(Events::HUP, state.shut.is_all());
        events.set(Events::ERR, !state.inbox.errors.is_empty());
        events
    }

    fn option(&self, level: i32, name: u32, room: usize) -> SysResult<OptionValue> {
        if !matches!((level, name), (IP, IP_MTU) | (IPV6, IPV6_MTU)) || !self.common.has_level(level) {
            return self
                .multicast_option(level, name)
                .map_or_else(|| self.common.inet_option(level, name, room), Ok);
        }
        let link = self.state.lock().connection.or_errno(ENOTCONN)?.link;
        Ok(OptionValue::of(&self.common.network.interfaces().link(link)?.mtu.min(u16::MAX.into())))
    }

    fn set_option(&self, task: &dyn VfsCaller, level: i32, name: u32, value: &[u8]) -> SysResult<()> {
        let mut state = self.state.lock();
        if self.set_multicast_option(&mut state.multicast, level, name, value)? {
            return Ok(());
        }
        self.common.set_inet_option(task, level, name, value, state.binding.is_some())?;
        let is_uncorked = (level, name) == (UDP, UDP_CORK) && self.common.setting(level, name) == 0;
        let pending = state.corked.take_if(|_| is_uncorked);
        drop(state);
        pending.map_or(Ok(()), |(packet_info, bytes)| self.dispatch(packet_info, bytes))
    }

    fn ioctl(&self, task: &dyn VfsCaller, request: u32, argument: UserAddr) -> SysResult<u64> {
        let mut state = self.state.lock();
        self.fetch(&mut state);
        let count = match request {
            FIONREAD => state.inbox.datagrams.front().map_or(0, |datagram| datagram.bytes.len()),
            TIOCOUTQ => state.corked.as_ref().map_or(0, |(_, bytes)| bytes.len()),
            _ => return err(ENOTTY),
        };
        report_count(task, argument, count)
    }

    fn close(&self) {
        self.common.network.inet.unlist(self);
        *self.state.lock() = State::default();
    }
}
