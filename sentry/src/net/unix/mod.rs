//! Unix sockets: their states and connection set-up. A sender copies straight into the receiver's queue.

mod checkpoint;
mod inbox;
mod names;
mod outside;
mod rights;
mod transfer;

pub use names::Names;
pub use rights::Rights;

use super::{Address, Common, OptionValue, Outgoing, Received, Socket};
use crate::auth::Credentials;
use crate::base::{ObjectId, Sink, WaitQueue, Watch, Watcher};
use crate::caller::ProcessKey;
use crate::checkpoint::{Ref, Saver};
use crate::fd::report_count;
use crate::net::{NetCaller, Stack};
use crate::prelude::*;
use crate::vfs::VfsCaller;
use abi::poll::Events;
use abi::raw::ioctl::{FIONREAD, TIOCOUTQ};
use abi::raw::net::{SO_PASSCRED, SO_PASSPIDFD, SO_PEERCRED, SO_PEERGROUPS, SO_PEERPIDFD};
use abi::socket::*;
use hashbrown::HashMap;
use inbox::{ConsumedMessages, Inbox};
use names::{Binding, Name, Target};
use outside::{HostStream, Outside};
use std::collections::VecDeque;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// `max_dgram_qlen`, as distributions set it.
pub const MAX_QUEUED_DATAGRAMS: usize = 512;

/// What all Unix sockets share.
#[derive(Default)]
pub struct Domain {
    /// The sockets that are bound to a path. Abstract names belong to a network.
    names: Mutex<Names>,
    /// Every Unix socket that is not closed.
    sockets: Mutex<HashMap<ObjectId, Weak<UnixSocket>>>,
    in_flight: rights::InFlight,
}

pub struct UnixSocket {
    this: Weak<Self>,
    stack: &'static Stack,
    common: Common,
    /// Held while it is bound, connected or made to listen.
    setup: Mutex<Option<Binding>>,
    name: OnceLock<Name>,
    state: Mutex<State>,
    /// The cost of the messages that it has sent and that still wait in an inbox.
    unread_by_peers: AtomicUsize,
    /// Notified when its backlog or its queue of datagrams stops being full.
    room: WaitQueue,
    /// The sockets whose `room` it has had to wait for.
    awaited: Mutex<Vec<(Weak<Self>, Watch)>>,
}

struct State {
    phase: Phase,
    inbox: Inbox,
    shut: Shutdown,
    /// Who made the other end; for a listener, who listens.
    peer_cred: Option<PeerCred>,
    outside: Outside,
}

enum Phase {
    Idle,
    Listening(Backlog),
    /// The peer may have been closed since.
    Connected(Arc<UnixSocket>),
    /// Connected to a socket of another sandbox.
    Outside(Box<HostStream>),
    Closed,
}

struct Backlog {
    limit: usize,
    /// Connected already, and not yet accepted.
    sockets: VecDeque<Arc<UnixSocket>>,
}

#[derive(Clone)]
struct PeerCred(ProcessKey, Arc<Credentials>);

impl PeerCred {
    fn of(task: &dyn VfsCaller) -> Option<Self> {
        Some(Self(task.process_key(), task.credentials()))
    }
}

impl State {
    fn peer(&self) -> Option<&Arc<UnixSocket>> {
        if let Phase::Connected(peer) = &self.phase { Some(peer) } else { None }
    }

    fn check_unconnected(&self) -> SysResult<()> {
        match self.phase {
            Phase::Idle => Ok(()),
            Phase::Connected(_) | Phase::Outside(_) => err(EISCONN),
            _ => err(EINVAL),
        }
    }

    fn is_connected_to(&self, socket: &UnixSocket) -> bool {
        self.peer().is_some_and(|peer| std::ptr::eq(&**peer, socket))
    }
}

/// Wakes this socket's writers when the socket that it sends to has room again.
struct PeerWakeRelay(WaitQueue);

impl Watcher for PeerWakeRelay {
    fn notify(&self, _: Events) {
        self.0.notify(Events::WRITABLE);
    }
}

impl UnixSocket {
    fn new(task: &dyn NetCaller, kind: SocketKind) -> SysResult<Arc<Self>> {
        Common::new(task, AF_UNIX, kind, 0).map(Self::with_common)
    }

    fn with_common(common: Common) -> Arc<Self> {
        let stack = common.network.stack;
        let inbox = Inbox::new(&stack.budget);
        let socket = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            stack,
            common,
            setup: Mutex::default(),
            name: OnceLock::new(),
            state: Mutex::new(State {
                phase: Phase::Idle,
                inbox,
                shut: Shutdown::empty(),
                peer_cred: None,
                outside: Outside::Nothing,
            }),
            unread_by_peers: AtomicUsize::new(0),
            room: WaitQueue::default(),
            awaited: Mutex::default(),
        });
        socket.domain().sockets.lock().insert(socket.common.id, socket.this.clone());
        socket
    }

    pub fn create(task: &dyn NetCaller, kind: Option<SocketKind>, protocol: i32) -> SysResult<Arc<Self>> {
        match kind {
            _ if protocol != 0 && protocol != AF_UNIX.into() => err(EPROTONOSUPPORT),
            Some(kind @ (SocketKind::Stream | SocketKind::Sequenced)) => Self::new(task, kind),
            Some(SocketKind::Datagram | SocketKind::Raw) => Self::new(task, SocketKind::Datagram),
            _ => err(ESOCKTNOSUPPORT),
        }
    }

    pub fn create_pair(
        task: &dyn NetCaller,
        kind: Option<SocketKind>,
        protocol: i32,
    ) -> SysResult<[Arc<Self>; 2]> {
        let first = Self::create(task, kind, protocol)?;
        let second = Self::create(task, kind, protocol).inspect_err(|_| first.close())?;
        first.join(&second, PeerCred::of(task));
        second.join(&first, PeerCred::of(task));
        Ok([first, second])
    }

    fn domain(&self) -> &'static Domain {
        &self.stack.unix
    }

    fn this(&self) -> SysResult<Arc<Self>> {
        self.this.upgrade().or_errno(EBADF)
    }

    fn has_connections(&self) -> bool {
        self.common.kind != SocketKind::Datagram
    }

    fn join(&self, peer: &Arc<Self>, peer_cred: Option<PeerCred>) {
        let mut state = self.state.lock();
        (state.phase, state.peer_cred) = (Phase::Connected(peer.clone()), peer_cred);
    }

    /// Arranges to be woken when `other` has room, and gives the error that says to wait. Call it with
    /// `other` locked.
    fn wait_for_peer_space(&self, other: &Arc<Self>) -> Errno {
        let mut awaited = self.awaited.lock();
        awaited.retain(|(socket, _)| socket.strong_count() > 0);
        if !awaited.iter().any(|(socket, _)| socket.ptr_eq(&other.this)) {
            let relay = Arc::new(PeerWakeRelay(self.common.queue.clone()));
            awaited.push((other.this.clone(), other.room.watch(Events::OUT, relay)));
        }
        EAGAIN
    }

    fn bind_name(&self, task: &dyn VfsCaller, name: Option<Name>) -> SysResult<()> {
        let mut binding = self.setup.lock();
        if self.name.get().is_some() {
            return if name.is_some() { err(EINVAL) } else { Ok(()) };
        }
        let (name, claim) = self.domain().claim(task, self, name)?;
        self.name.get_or_init(|| name);
        *binding = Some(claim);
        Ok(())
    }

    fn name_if_passing_credentials(&self, task: &dyn VfsCaller) -> SysResult<()> {
        let needs_name = self.name.get().is_none()
            && [SO_PASSCRED, SO_PASSPIDFD].into_iter().any(|it| self.common.is_on(it));
        if needs_name { self.bind_name(task, None) } else { Ok(()) }
    }

    /// The socket that this listener will give for a connection.
    fn new_server(&self, common: Common) -> Arc<Self> {
        let server = Self::with_common(common);
        if let Some(name) = self.name.get() {
            server.name.get_or_init(|| name.clone());
        }
        server.common.options.lock().inherit_credential_passing(&self.common.options.lock());
        server
    }

    fn connect_to_listener(&self, task: &dyn VfsCaller, listener: &Arc<Self>) -> SysResult<()> {
        let _setup = self.setup.lock();
        let own_error = self.state.lock().check_unconnected();
        let this = self.this()?;
        let mut state = listener.state.lock();
        let State { phase: Phase::Listening(backlog), shut, peer_cred, .. } = &mut *state else {
            return err(ECONNREFUSED);
        };
        if shut.contains(Shutdown::READ) {
            return err(ECONNREFUSED);
        }
        if backlog.sockets.len() > backlog.limit {
            return Err(self.wait_for_peer_space(listener));
        }
        own_error?;
        let server = listener.new_server(Common::within(
            self.common.network.clone(),
            task.credentials().uid.fs,
            (AF_UNIX, self.common.kind, 0),
        )?);
        server.join(&this, PeerCred::of(task));
        self.join(&server, peer_cred.clone());
        backlog.sockets.push_back(server);
        drop(state);
        listener.common.queue.notify(Events::READABLE);
        Ok(())
    }

    /// What the old peer sent is dropped, and that peer gets an error if it is connected to this socket.
    fn set_datagram_peer(&self, peer: Option<Arc<Self>>) {
        let mut state = self.state.lock();
        let old =
            state.peer().filter(|_| !peer.as_ref().is_some_and(|new| state.is_connected_to(new))).cloned();
        state.phase = peer.map_or(Phase::Idle, Phase::Connected);
        let lost = if old.is_some() { state.inbox.take_all() } else { ConsumedMessages::new() };
        drop(state);
        self.room.notify_all();
        self.common.queue.notify(Events::WRITABLE);
        if let Some(old) = old.filter(|old| !lost.is_empty() && old.state.lock().is_connected_to(self)) {
            old.common.set_error(ECONNRESET);
            old.common.queue.notify(Events::ERR);
        }
    }

    fn add_shutdown(&self, directions: Shutdown, error: Option<Errno>) {
        let mut state = self.state.lock();
        state.shut |= directions;
        if let Some(error) = error {
            self.common.set_error(error);
        }
        drop(state);
        self.common.queue.notify_all();
    }

    /// Visits its inbox, and those of the connections that wait to be accepted from it.
    fn visit_inboxes(&self, visit: &mut dyn FnMut(&mut Inbox)) {
        let mut state = self.state.lock();
        visit(&mut state.inbox);
        if let Phase::Listening(backlog) = &state.phase {
            backlog.sockets.iter().for_each(|socket| visit(&mut socket.state.lock().inbox));
        }
    }

    /// The peer's connection is reset if this end leaves data unread or was never accepted.
    fn tear_down(&self, was_accepted: bool) {
        self.domain().sockets.lock().remove(&self.common.id);
        drop(self.setup.lock().take());
        let mut state = self.state.lock();
        let (phase, unread) = (std::mem::replace(&mut state.phase, Phase::Closed), state.inbox.take_all());
        (state.shut, state.outside) = (Shutdown::all(), Outside::Nothing);
        drop(state);
        self.awaited.lock().clear();
        self.room.notify_all();
        match phase {
            Phase::Connected(peer) if self.has_connections() => {
                peer.add_shutdown(
                    Shutdown::all(),
                    (!unread.is_empty() || !was_accepted).then_some(ECONNRESET),
                );
            }
            Phase::Listening(backlog) => backlog.sockets.iter().for_each(|socket| socket.tear_down(false)),
            _ => {}
        }
    }
}

impl Socket for UnixSocket {
    fn save(self: Arc<Self>, saver: &mut Saver) -> Ref {
        saver.object(&self)
    }

    fn common(&self) -> &Common {
        &self.common
    }

    fn bind(&self, task: &dyn VfsCaller, address: &[u8]) -> SysResult<()> {
        self.bind_name(task, Name::parse(address)?)
    }

    fn connect(&self, task: &dyn VfsCaller, address: &[u8]) -> SysResult<()> {
        if !self.has_connections() && address.starts_with(&AF_UNSPEC.to_ne_bytes()) {
            self.set_datagram_peer(None);
            return Ok(());
        }
        let target = match self.domain().look_up(task, address, self)? {
            Target::Socket(target) => target,
            Target::Unbound(file, name) if self.common.kind == SocketKind::Stream => {
                return self.connect_outside(task, &file, name);
            }
            Target::Unbound(..) => return err(ECONNREFUSED),
        };
        self.name_if_passing_credentials(task)?;
        if self.has_connections() {
            return self.connect_to_listener(task, &target);
        }
        if target.state.lock().peer().is_some_and(|peer| !peer.this.ptr_eq(&self.this)) {
            return err(EPERM);
        }
        self.set_datagram_peer(Some(target));
        Ok(())
    }

    fn listen(&self, task: &dyn VfsCaller, limit: usize) -> SysResult<()> {
        if !self.has_connections() {
            return err(EOPNOTSUPP);
        }
        let _setup = self.setup.lock();
        self.name.get().or_errno(EINVAL)?;
        if self.state.lock().check_unconnected().is_ok() {
            self.listen_outside(limit)?;
        }
        let mut state = self.state.lock();
        match &mut state.phase {
            Phase::Idle => state.phase = Phase::Listening(Backlog { limit, sockets: VecDeque::new() }),
            Phase::Listening(backlog) => backlog.limit = limit,
            _ => return err(EINVAL),
        }
        state.peer_cred = PeerCred::of(task);
        self.room.notify_all();
        Ok(())
    }

    fn is_listening(&self) -> bool {
        matches!(self.state.lock().phase, Phase::Listening(_))
    }

    fn accept(&self, flags: MessageFlags) -> SysResult<Arc<dyn Socket>> {
        let mut state = self.state.lock();
        if let Some(socket) = self.accept_outside(&state)? {
            return Ok(socket);
        }
        let has_ended = state.shut.contains(Shutdown::READ) && !flags.contains(MessageFlags::DONTWAIT);
        let Phase::Listening(backlog) = &mut state.phase else {
            return err(if self.has_connections() { EINVAL } else { EOPNOTSUPP });
        };
        let socket = backlog.sockets.pop_front().or_errno(if has_ended { EINVAL } else { EAGAIN })?;
        if backlog.sockets.len() == backlog.limit {
            self.room.notify_all();
        }
        Ok(socket)
    }

    fn send(&self, task: &dyn VfsCaller, message: &mut Outgoing<'_>) -> SysResult<usize> {
        match self.common.kind {
            _ if message.flags.contains(MessageFlags::OOB) => {
                Err(unsupported("MSG_OOB on Unix sockets", EOPNOTSUPP))
            }
            SocketKind::Stream => self.send_stream(task, message),
            _ => self.send_datagram(task, message),
        }
    }

    fn receive(
        &self,
        _task: &dyn VfsCaller,
        sink: &mut dyn Sink,
        flags: MessageFlags,
    ) -> SysResult<Received> {
        match self.common.kind {
            _ if flags.contains(MessageFlags::OOB) => Err(unsupported("MSG_OOB on Unix sockets", EOPNOTSUPP)),
            SocketKind::Stream => self.receive_stream(sink, flags),
            _ => self.receive_datagram(sink, flags),
        }
    }

    fn shut_down(&self, directions: Shutdown) -> SysResult<()> {
        self.add_shutdown(directions, None);
        self.room.notify_all();
        let mut state = self.state.lock();
        match &state.phase {
            Phase::Outside(stream) if directions.contains(Shutdown::WRITE) => stream.stop_sending(),
            Phase::Listening(_) if directions.contains(Shutdown::READ) => state.outside = Outside::Nothing,
            _ => {}
        }
        let peer = state.peer().filter(|_| self.has_connections()).cloned();
        drop(state);
        if let Some(peer) = peer {
            peer.add_shutdown(if directions.is_all() { directions } else { !directions }, None);
        }
        Ok(())
    }

    fn local_address(&self) -> Address {
        Name::address(self.name.get())
    }

    fn peer_address(&self) -> SysResult<Address> {
        match &self.state.lock().phase {
            Phase::Connected(peer) => Ok(peer.local_address()),
            Phase::Outside(stream) => Ok(Name::address(stream.peer_name.as_ref())),
            _ => err(ENOTCONN),
        }
    }

    fn readiness(&self) -> Events {
        let state = self.state.lock();
        let mut events = Events::empty();
        let (has_input, mut is_writable) = match &state.phase {
            Phase::Listening(backlog) => (!backlog.sockets.is_empty() || state.outside.has_arrival(), false),
            Phase::Outside(stream) => return stream.readiness(state.shut),
            _ => (!state.inbox.messages().is_empty(), self.has_send_space()),
        };
        events.set(Events::RDHUP, state.shut.contains(Shutdown::READ));
        events.set(Events::READABLE, has_input || state.shut.contains(Shutdown::READ));
        events.set(
            Events::HUP,
            state.shut.is_all() || self.has_connections() && matches!(state.phase, Phase::Idle),
        );
        let datagram_peer = state.peer().filter(|_| !self.has_connections()).cloned();
        drop(state);
        if let Some(peer) = datagram_peer
            && let target = peer.state.lock()
            && self.is_receiver_full(&target)
        {
            self.wait_for_peer_space(&peer);
            is_writable = false;
        }
        events.set(Events::WRITABLE | Events::WRBAND, is_writable);
        events
    }

    fn option(&self, level: i32, name: u32, room: usize) -> SysResult<OptionValue> {
        let state = self.state.lock();
        if let (SOL_SOCKET, SO_PEERCRED, Phase::Outside(stream)) = (level, name, &state.phase) {
            return Ok(OptionValue::Peer(stream.credentials()));
        }
        let peer_cred = state.peer_cred.clone();
        drop(state);
        match (level, name, peer_cred) {
            (SOL_SOCKET, SO_PEERCRED, Some(PeerCred(ProcessKey { pid, .. }, peer))) => {
                Ok(OptionValue::Peer(PeerCredentials {
                    pid,
                    uid: peer.uid.effective,
                    gid: peer.gid.effective,
                }))
            }
            (SOL_SOCKET, SO_PEERCRED, None) => {
                Ok(OptionValue::of(&PeerCredentials { pid: 0, uid: Uid::MAX, gid: Gid::MAX }))
            }
            (SOL_SOCKET, SO_PEERGROUPS, Some(PeerCred(_, peer))) => Ok(match size_of_val(&peer.groups[..]) {
                size if size > room => OptionValue::Needs(size),
                _ => OptionValue::Groups(peer.groups.clone()),
            }),
            (SOL_SOCKET, SO_PEERPIDFD, Some(PeerCred(key, _))) => Ok(OptionValue::Process(key)),
            (SOL_SOCKET, SO_PEERGROUPS | SO_PEERPIDFD, None) => err(ENODATA),
            (SOL_SOCKET, ..) => Err(unsupported("an option of Unix sockets", ENOPROTOOPT)),
            _ => err(EOPNOTSUPP),
        }
    }

    fn set_option(&self, _task: &dyn VfsCaller, level: i32, _name: u32, _value: &[u8]) -> SysResult<()> {
        err(if level == SOL_SOCKET {
            unsupported("an option of Unix sockets", ENOPROTOOPT)
        } else {
            EOPNOTSUPP
        })
    }

    fn ioctl(&self, task: &dyn VfsCaller, request: u32, argument: UserAddr) -> SysResult<u64> {
        let state = self.state.lock();
        let count = match request {
            FIONREAD if matches!(state.phase, Phase::Listening(_)) => return err(EINVAL),
            FIONREAD if let Phase::Outside(stream) = &state.phase => stream.unread_bytes(),
            FIONREAD if self.has_connections() => state.inbox.unread_bytes(),
            FIONREAD => state.inbox.messages().front().map_or(0, |message| message.unread),
            TIOCOUTQ => self.unread_by_peers.load(SeqCst),
            _ => return err(ENOTTY),
        };
        report_count(task, argument, count)
    }

    fn close(&self) {
        self.tear_down(true);
        self.domain().in_flight.collect();
    }
}
