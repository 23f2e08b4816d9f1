//! TCP sockets: their states and connection set-up. A `Stream` carries the data.

mod checkpoint;
mod chunks;
mod handshake;
mod inbound;
mod listener;
mod outside;
mod pair;

pub use inbound::{admit, admit_client};
pub use listener::Listener;

use super::ports::{self, Binding};
use super::sockopts::{IP, IPV6};
use super::{Listed, Summary, TCP, address};
use crate::base::{Sink, Source};
use crate::checkpoint::{Ref, Saver};
use crate::fd::report_count;
use crate::net::{Address, Common, NetCaller, OptionValue, Outgoing, Received, Socket, Stack};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::landlock::AccessNet;
use abi::poll::Events;
use abi::raw::ioctl::{FIONREAD, SIOCATMARK, TIOCOUTQ};
use abi::raw::net::{IP_MTU, IPV6_MTU, IPV6_V6ONLY, TCP_CONGESTION, TCP_INFO, TCP_MAXSEG};
use abi::socket::{AF_UNSPEC, MessageFlags, Shutdown, SocketKind, TcpInfo};
use gofer_protocol::net::protocol::{Request, Transport};
use listener::Incoming;
use std::net::SocketAddr;

/// What Linux's buffers grow to on the loopback.
pub const TCP_SEND_BUFFER: usize = 2_626_560;
pub const TCP_RECEIVE_BUFFER: usize = 131_072;
/// The size of the IP and TCP headers, with timestamps.
const HEADERS: u32 = 52;
/// Linux keeps a segment within half of the first window, so `TCP_MAXSEG` can be set to what it has given.
const MAX_SEGMENT: u32 = 32_741;
/// The algorithm that every Linux has, padded to `TCP_CA_NAME_MAX`.
const CONGESTION_CONTROL: &[u8; 16] = b"reno\0\0\0\0\0\0\0\0\0\0\0\0";

/// The state of a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Opening,
    Established,
    DoneSending,
    DoneReceiving,
    Closed,
    /// The connection was never established.
    Failed,
}

/// The bytes of a connection. Asynchronous errors go to the socket's `Common`, and readiness events to its wait queue.
trait Stream: Send + Sync {
    /// Establishes the connection once it fits in the listener's backlog. False if the client has given up.
    fn open(&self) -> bool {
        true
    }

    fn save(&self, saver: &mut Saver) -> checkpoint::StreamRecord;

    fn status(&self) -> Status;

    fn send(&self, data: &mut dyn Source, flags: MessageFlags) -> SysResult<usize>;

    fn receive(&self, sink: &mut dyn Sink, flags: MessageFlags) -> SysResult<usize>;

    fn shut_down(&self, directions: Shutdown);

    fn readiness(&self) -> Events;

    /// The bytes that are unread, and those that are unsent.
    fn queued(&self) -> (usize, usize);

    fn is_at_mark(&self) -> bool {
        false
    }

    fn close(&self, is_abrupt: bool);
}

pub struct Connection {
    stream: Arc<dyn Stream>,
    local: SocketAddr,
    peer: SocketAddr,
}

pub struct TcpSocket {
    stack: &'static Stack,
    common: Arc<Common>,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// An accepted socket shares its listener's.
    binding: Option<Arc<Binding<Arc<Listener>>>>,
    /// connect(2) has yet to report how the connection went.
    has_unreported_connect: bool,
    unanswered: Option<handshake::Unanswered>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    Listening(Arc<Listener>),
    Connected(Connection),
}

impl State {
    fn connection(&self) -> Option<&Connection> {
        if let Phase::Connected(connection) = &self.phase { Some(connection) } else { None }
    }

    /// Linux's number for this TCP state.
    fn code(&self) -> u8 {
        match (&self.phase, self.connection().map(|connection| connection.stream.status())) {
            (Phase::Listening(_), _) => 10,
            (_, Some(Status::Established)) => 1,
            (_, Some(Status::Opening)) => 2,
            (_, Some(Status::DoneSending)) => 5,
            (_, Some(Status::DoneReceiving)) => 8,
            _ => 7,
        }
    }

    fn queued(&self) -> (usize, usize) {
        match &self.phase {
            Phase::Idle => (0, 0),
            Phase::Listening(listener) => listener.queued(),
            Phase::Connected(connection) => connection.stream.queued(),
        }
    }
}

impl TcpSocket {
    fn new(stack: &'static Stack, common: Arc<Common>, state: State) -> Arc<Self> {
        let socket = Arc::new(Self { stack, common, state: state.into() });
        socket.common.network.inet.list(&socket);
        socket
    }

    pub fn create(task: &dyn NetCaller, family: u16) -> SysResult<Arc<Self>> {
        let mut common = Common::new(task, family, SocketKind::Stream, TCP)?;
        let options = common.options.get_mut();
        (options.send_buffer, options.receive_buffer) = (TCP_SEND_BUFFER, TCP_RECEIVE_BUFFER);
        Ok(Self::new(task.network().stack, Arc::new(common), State::default()))
    }

    /// The socket's port binding. An unbound socket is first bound at `address`.
    fn binding(&self, state: &mut State, address: SocketAddr) -> SysResult<Arc<Binding<Arc<Listener>>>> {
        if let Some(binding) = &state.binding {
            return Ok(binding.clone());
        }
        let binding = self.common.network.inet.tcp.bind(
            &self.common,
            ports::bind_address_of(&self.common, address),
            None,
        )?;
        Ok(state.binding.insert(Arc::new(binding)).clone())
    }

    fn start_connecting(&self, state: &mut State, mut peer: SocketAddr) -> SysResult<()> {
        if peer.ip().is_multicast() || peer.is_ipv4() && self.common.setting(IPV6, IPV6_V6ONLY) != 0 {
            return err(ENETUNREACH);
        }
        let path = self
            .common
            .route(state.binding.as_ref().map(|binding| binding.bind_address.address.ip()), &mut peer)?;
        let binding = self.binding(state, (path.source, 0).into()).or_errno(EADDRNOTAVAIL)?;
        let local = SocketAddr::new(path.source, binding.bind_address.address.port());
        self.common.error.lock().take();
        self.send_syn(state, local, peer, 0)?;
        state.has_unreported_connect = true;
        Ok(())
    }

    /// Returns the socket to the unconnected state.
    fn disconnect(&self, state: &mut State, is_abrupt: bool) {
        match (std::mem::take(&mut state.phase), &state.binding) {
            (Phase::Connected(connection), _) => connection.stream.close(is_abrupt),
            (Phase::Listening(listener), Some(binding)) => {
                binding.stop_receiving();
                if let Some(gofer) = self.common.network.gofer_in_container_netns() {
                    // It fails only if the gofer has gone, and its sockets with it.
                    let _ = gofer.ask(Request::StopListening(binding.bind_address));
                }
                listener.close();
            }
            _ => {}
        }
        state.binding.take_if(|binding| !binding.is_chosen);
        (state.has_unreported_connect, state.unanswered) = (false, None);
    }

    fn local(&self, state: &State) -> SocketAddr {
        let bound = state.binding.as_ref().map(|binding| binding.bind_address.address);
        state
            .connection()
            .map(|connection| connection.local)
            .or(bound)
            .unwrap_or(address::unspecified_address(self.common.family))
    }

    fn mtu(&self, state: &State) -> SysResult<u32> {
        let (peer, interfaces) =
            (state.connection().or_errno(ENOTCONN)?.peer, self.common.network.interfaces());
        Ok(interfaces.link(interfaces.path_to(peer.ip())?.link)?.mtu.min(u16::MAX.into()))
    }

    fn information(&self, state: &State) -> TcpInfo {
        let mtu = self.mtu(state).unwrap_or(0);
        let (segment, mut info) =
            (mtu.saturating_sub(HEADERS), <TcpInfo as zerocopy::FromZeros>::new_zeroed());
        (info.state, info.path_mtu, info.send_segment, info.receive_segment) =
            (state.code(), mtu, segment, segment);
        if let Phase::Listening(listener) = &state.phase {
            let (waiting, limit) = listener.queued();
            (info.unacknowledged, info.acknowledged) = (waiting as u32, limit as u32);
        }
        info
    }
}

/// The port is at the same place in the addresses of both families. One that is too short is refused later.
fn check_port(task: &dyn VfsCaller, address: &[u8], access: AccessNet) -> SysResult<()> {
    let [_, _, high, low, ..] = *address else { return Ok(()) };
    crate::vfs::landlock::check_port(&task.credentials(), u16::from_be_bytes([high, low]), access)
}

impl Listed for TcpSocket {
    fn summary(&self, transport: Transport) -> Option<Summary> {
        let state = self.state.read();
        let (code, (unread, unsent)) = (state.code(), state.queued());
        let peer = state
            .connection()
            .map_or(address::unspecified_address(self.common.family), |connection| connection.peer);
        let (uid, inode) = (self.common.owner, *self.common.inode_number.get()?);
        let unsent = if state.connection().is_some() { unsent } else { 0 };
        let summary = Summary { local: self.local(&state), peer, state: code, unsent, unread, uid, inode };
        (transport == Transport::Tcp && code != State::default().code()).then_some(summary)
    }
}

impl Socket for TcpSocket {
    fn save(self: Arc<Self>, saver: &mut Saver) -> Ref {
        saver.object(&self)
    }

    fn common(&self) -> &Common {
        &self.common
    }

    fn bind(&self, task: &dyn VfsCaller, address: &[u8]) -> SysResult<()> {
        check_port(task, address, AccessNet::BIND_TCP)?;
        let bind_address = ports::parse_bind_address(task, &self.common, address)?;
        let mut state = self.state.write();
        if state.binding.is_some() {
            return err(EINVAL);
        }
        self.binding(&mut state, bind_address.address).map(drop)
    }

    fn connect(&self, task: &dyn VfsCaller, address: &[u8]) -> SysResult<()> {
        let state = &mut *self.state.write();
        if address::family_of(address)? == AF_UNSPEC {
            self.disconnect(state, true);
            self.common.queue.notify_all();
            return Ok(());
        }
        check_port(task, address, AccessNet::CONNECT_TCP)?;
        self.retransmit(state);
        match &state.phase {
            Phase::Idle => {
                let (peer, old) = (address::decode(self.common.family, address)?, state.binding.clone());
                self.start_connecting(state, peer).inspect_err(|_| state.binding = old)?;
                self.common.queue.notify(Events::WRITABLE);
                err(EINPROGRESS)
            }
            Phase::Connected(connection) if state.has_unreported_connect => {
                match connection.stream.status() {
                    Status::Opening => err(EALREADY),
                    Status::Failed => {
                        let error = self.common.take_error().and(err(ECONNABORTED));
                        self.disconnect(state, false);
                        error
                    }
                    _ => {
                        state.has_unreported_connect = false;
                        Ok(())
                    }
                }
            }
            _ => err(EISCONN),
        }
    }

    fn listen(&self, _task: &dyn VfsCaller, limit: usize) -> SysResult<()> {
        let (mut state, network) = (self.state.write(), &self.common.network);
        match &state.phase {
            Phase::Idle => {}
            Phase::Listening(listener) => {
                listener.set_limit(limit);
                return Ok(());
            }
            Phase::Connected(_) => return err(EINVAL),
        }
        let binding = self.binding(&mut state, address::unspecified_address(self.common.family))?;
        let listener = Listener::new(self.stack, &self.common, limit);
        binding.start_receiving(listener.clone())?;
        let gofer = network.gofer_in_container_netns();
        network.start_accepting_inbound();
        if let Some(Err(error)) = gofer.map(|gofer| gofer.ask(Request::Listen(binding.bind_address))) {
            binding.stop_receiving();
            listener.close();
            return Err(error);
        }
        state.phase = Phase::Listening(listener);
        Ok(())
    }

    fn is_listening(&self) -> bool {
        matches!(self.state.read().phase, Phase::Listening(_))
    }

    fn accept(&self, _flags: MessageFlags) -> SysResult<Arc<dyn Socket>> {
        let state = self.state.read();
        let Phase::Listening(listener) = &state.phase else { return err(EINVAL) };
        let Incoming { common, connection } = listener.accept().or_errno(EAGAIN)?;
        let state =
            State { phase: Phase::Connected(connection), binding: state.binding.clone(), ..State::default() };
        Ok(Self::new(self.stack, common, state))
    }

    fn send(&self, _task: &dyn VfsCaller, message: &mut Outgoing<'_>) -> SysResult<usize> {
        if message.flags.contains(MessageFlags::FASTOPEN) {
            return Err(unsupported("TCP Fast Open", EOPNOTSUPP));
        }
        self.current_state().connection().or_errno(EPIPE)?.stream.send(message.data, message.flags)
    }

    fn receive(
        &self,
        _task: &dyn VfsCaller,
        sink: &mut dyn Sink,
        flags: MessageFlags,
    ) -> SysResult<Received> {
        if flags.contains(MessageFlags::ERRQUEUE) {
            return err(EAGAIN);
        }
        let count = self.current_state().connection().or_errno(ENOTCONN)?.stream.receive(sink, flags)?;
        Ok(Received { count, flags: flags & MessageFlags::OOB, ..Default::default() })
    }

    fn shut_down(&self, directions: Shutdown) -> SysResult<()> {
        let state = &mut *self.state.write();
        match (&state.phase, state.connection().map(|connection| connection.stream.status())) {
            (Phase::Idle, _) | (_, Some(Status::Closed | Status::Failed)) => return err(ENOTCONN),
            (Phase::Listening(_), _) if !directions.contains(Shutdown::READ) => {}
            (Phase::Listening(_), _) | (_, Some(Status::Opening)) => {
                self.disconnect(state, true);
                self.common.queue.notify_all();
            }
            (Phase::Connected(connection), _) => connection.stream.shut_down(directions),
        }
        Ok(())
    }

    fn local_address(&self) -> Address {
        address::encode(self.common.family, self.local(&self.state.read()))
    }

    fn peer_address(&self) -> SysResult<Address> {
        let status = self.state.read().connection().map(|connection| connection.stream.status());
        match status {
            None | Some(Status::Opening | Status::Closed | Status::Failed) => err(ENOTCONN),
            _ => self.origin(),
        }
    }

    fn origin(&self) -> SysResult<Address> {
        Ok(address::encode(self.common.family, self.state.read().connection().or_errno(ENOTCONN)?.peer))
    }

    fn readiness(&self) -> Events {
        match &self.current_state().phase {
            Phase::Idle => Events::WRITABLE | Events::HUP,
            Phase::Listening(listener) if listener.queued().0 > 0 => Events::READABLE,
            Phase::Listening(_) => Events::empty(),
            Phase::Connected(connection) => connection.stream.readiness(),
        }
    }

    fn option(&self, level: i32, name: u32, room: usize) -> SysResult<OptionValue> {
        let state = self.state.read();
        match (level, name) {
            (TCP, TCP_INFO) => Ok(OptionValue::of(&self.information(&state))),
            (TCP, TCP_CONGESTION) => Ok(OptionValue::of(CONGESTION_CONTROL)),
            (TCP, TCP_MAXSEG) if let Ok(mtu) = self.mtu(&state) => {
                let chosen = self.common.chosen_setting(level, name).filter(|size| *size > 0);
                Ok(OptionValue::of(
                    &chosen.map_or(MAX_SEGMENT, |size| size as u32).min(mtu.saturating_sub(HEADERS)),
                ))
            }
            (IP, IP_MTU) | (IPV6, IPV6_MTU) if self.common.has_level(level) => {
                Ok(OptionValue::of(&self.mtu(&state)?))
            }
            _ => self.common.inet_option(level, name, room),
        }
    }

    fn set_option(&self, task: &dyn VfsCaller, level: i32, name: u32, value: &[u8]) -> SysResult<()> {
        match (level, name) {
            (TCP, TCP_CONGESTION) if value.len() >= 4 && CONGESTION_CONTROL.starts_with(value) => Ok(()),
            (TCP, TCP_CONGESTION) => err(if value.is_empty() { EINVAL } else { ENOENT }),
            _ => {
                let is_bound = self.state.read().binding.is_some();
                self.common.set_inet_option(task, level, name, value, is_bound)
            }
        }
    }

    fn ioctl(&self, task: &dyn VfsCaller, request: u32, argument: UserAddr) -> SysResult<u64> {
        let state = self.state.read();
        let count = match request {
            FIONREAD | TIOCOUTQ if matches!(state.phase, Phase::Listening(_)) => return err(EINVAL),
            FIONREAD => state.queued().0,
            TIOCOUTQ => state.queued().1,
            SIOCATMARK => state.connection().is_some_and(|connection| connection.stream.is_at_mark()).into(),
            _ => return err(ENOTTY),
        };
        report_count(task, argument, count)
    }

    fn close(&self) {
        self.common.network.inet.unlist(self);
        let is_abrupt = self.common.options.lock().resets_on_close();
        let state = &mut *self.state.write();
        self.disconnect(state, is_abrupt);
        state.binding = None;
    }
}
