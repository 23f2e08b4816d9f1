//! Stream sockets that lead to another sandbox, through a file in a mount that shares sockets. The gofer holds the
//! host's listening socket, and the Sentry only connected streams.

use super::names::Name;
use super::{Phase, State, UnixSocket};
use crate::base::{Sink, Source, with_scratch};
use crate::fd::ByteQueue;
use crate::net::control::Ancillary;
use crate::net::uplink::Watched;
use crate::net::{Common, Outgoing, Received};
use crate::prelude::*;
use crate::vfs::{VfsCaller, VfsPath};
use abi::poll::Events;
use abi::raw::net::SO_PASSCRED;
use abi::socket::{AF_UNIX, MessageFlags, PeerCredentials, Shutdown};
use gofer_protocol::files::{Listen, Peer};
use gofer_protocol::wire;
use platform::runtime::{Instant, Timer};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

/// The most that is taken from the host for a peek.
const MAX_HELD: usize = 256 << 10;
/// The host tells no one when a full backlog has room again.
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// What a socket that is not connected has outside the sandbox.
#[derive(Default)]
pub enum Outside {
    #[default]
    Nothing,
    /// The gofer's channel for the host's socket.
    Bound(OwnedFd),
    Listening(Watched),
    /// It has found a backlog full.
    Connecting {
        _retry: Timer,
    },
}

pub struct HostStream {
    /// `None` after a restore, which the guest sees as the peer's close.
    pub link: Option<Watched>,
    /// What the host gave and the guest has not yet taken.
    pub held: ByteQueue,
    pub peer: Peer,
    pub peer_name: Option<Name>,
}

impl HostStream {
    /// The peer is in another PID namespace, so it has no process id here.
    pub fn credentials(&self) -> PeerCredentials {
        PeerCredentials { pid: 0, uid: self.peer.uid, gid: self.peer.gid }
    }

    pub fn readiness(&self, shut: Shutdown) -> Events {
        let mut events = self.link.as_ref().map_or(Events::WRITABLE, Watched::readiness);
        if shut.contains(Shutdown::READ) {
            events |= Events::READABLE | Events::RDHUP;
        }
        if !self.held.is_empty() {
            events |= Events::READABLE;
        }
        if shut.is_all() { events | Events::HUP } else { events }
    }

    pub fn unread_bytes(&self) -> usize {
        let on_host = self.link.as_ref().and_then(|link| rustix::io::ioctl_fionread(&link.fd).ok());
        self.held.len() + on_host.unwrap_or(0) as usize
    }

    pub fn stop_sending(&self) {
        // It cannot fail on a connected Unix socket.
        self.link.iter().for_each(|link| _ = rustix::net::shutdown(&link.fd, rustix::net::Shutdown::Write));
    }

    pub fn send(&self, shut: Shutdown, message: &mut Outgoing<'_>) -> SysResult<usize> {
        if message.to.is_some() {
            return err(EISCONN);
        }
        if message.ancillary.rights.is_some() {
            // As in Linux, for a peer that has turned `SO_PASSRIGHTS` off.
            return Err(unsupported("SCM_RIGHTS to another container", EPERM));
        }
        let link = self.link.as_ref().filter(|_| !shut.contains(Shutdown::WRITE)).or_errno(EPIPE)?;
        let data: &mut dyn Source = message.data;
        with_scratch(data.remaining(), |scratch| {
            let count = data.peek(scratch)?;
            let written = rustix::io::write(&link.fd, &scratch[..count]).map_err(Errno::from);
            if written == Err(EAGAIN) {
                link.watch_writable();
            }
            written.inspect(|count| data.advance(*count))
        })
    }

    /// It uses read(2), with which the host discards any descriptors that the peer has sent.
    fn read(&mut self, shut: Shutdown, sink: &mut dyn Sink, is_peek: bool) -> SysResult<usize> {
        let (Self { link, held, .. }, wanted) = (self, sink.free_space().min(MAX_HELD));
        if let Some(link) = link.as_ref().filter(|_| held.is_empty() || is_peek && held.len() < wanted) {
            let delivered = with_scratch(wanted - held.len(), |scratch| {
                let count = rustix::io::read(&link.fd, &mut *scratch)?;
                let delivered = if is_peek { Ok(0) } else { sink.put(&scratch[..count]) };
                let mut rest = &scratch[delivered.unwrap_or(0)..count];
                if !rest.is_empty() {
                    held.fill(&mut rest, usize::MAX)?;
                }
                if rest.is_empty() { delivered } else { err(ENOBUFS) }
            });
            match delivered {
                Err(EAGAIN) if shut.contains(Shutdown::READ) => {}
                Ok(0) | Err(EAGAIN | ECONNRESET) if !held.is_empty() => {}
                delivered => return delivered,
            }
        }
        let count = held.peek(0, usize::MAX, sink)?;
        held.consume(if is_peek { 0 } else { count });
        Ok(count)
    }

    pub fn receive(
        &mut self,
        common: &Common,
        shut: Shutdown,
        sink: &mut dyn Sink,
        flags: MessageFlags,
    ) -> SysResult<Received> {
        let count = self.read(shut, sink, flags.contains(MessageFlags::PEEK))?;
        let credentials = (count > 0 && common.is_on(SO_PASSCRED)).then(|| self.credentials());
        let from = self.peer_name.as_ref().map(|name| Name::address(Some(name))).unwrap_or_default();
        Ok(Received {
            count,
            from,
            ancillary: Ancillary { credentials, ..Default::default() },
            ..Default::default()
        })
    }
}

impl Outside {
    pub fn has_arrival(&self) -> bool {
        matches!(self, Self::Listening(channel) if channel.readiness().contains(Events::IN))
    }
}

impl UnixSocket {
    fn join_outside(&self, stream: OwnedFd, peer: Peer, peer_name: Option<Name>) -> SysResult<()> {
        let link = Some(Watched::new(stream, &self.common.queue, Events::empty())?);
        let stream = HostStream { link, held: ByteQueue::new(&self.stack.budget), peer, peer_name };
        self.state.lock().phase = Phase::Outside(stream.into());
        Ok(())
    }

    /// Connects to a socket file that no socket of this sandbox is bound to.
    pub(super) fn connect_outside(&self, task: &dyn VfsCaller, file: &VfsPath, name: Name) -> SysResult<()> {
        let shared = file.inode().as_shared_sockets().or_errno(ECONNREFUSED)?;
        let _setup = self.setup.lock();
        self.state.lock().check_unconnected()?;
        let (own, owner) = (task.credentials(), file.inode().permissions()?);
        match shared.connect(own.uid.effective, own.gid.effective) {
            Err(EAGAIN) => {
                let queue = self.common.queue.clone();
                let due = Instant(Instant::now().0 + RETRY_DELAY);
                let _retry = Timer::new(due, move || queue.notify(Events::WRITABLE));
                self.state.lock().outside = Outside::Connecting { _retry };
                err(EAGAIN)
            }
            // Whoever has bound a socket owns its file.
            stream => self.join_outside(stream?, Peer { uid: owner.uid, gid: owner.gid }, Some(name)),
        }
    }

    /// Has the host's socket listen, if there is one. Call it with `setup` locked.
    pub(super) fn listen_outside(&self, backlog: usize) -> SysResult<()> {
        let Outside::Bound(channel) = ({
            let outside = &mut self.state.lock().outside;
            if matches!(outside, Outside::Bound(_)) { std::mem::take(outside) } else { Outside::Nothing }
        }) else {
            return Ok(());
        };
        wire::send(&channel, &Listen { backlog: backlog as u32 }, &[])?;
        wire::receive::<Result<(), i32>>(&channel)?.0.map_err(Errno::from_raw)?;
        self.state.lock().outside =
            Outside::Listening(Watched::new(channel, &self.common.queue, Events::empty())?);
        Ok(())
    }

    /// Takes the connection that the gofer has passed on, if there is one.
    pub(super) fn accept_outside(&self, state: &State) -> SysResult<Option<Arc<Self>>> {
        let Outside::Listening(channel) = &state.outside else { return Ok(None) };
        if !state.outside.has_arrival() {
            return Ok(None);
        }
        let common =
            Common::within(self.common.network.clone(), self.common.owner, (AF_UNIX, self.common.kind, 0))?;
        let (peer, mut stream) = wire::receive::<Peer>(&channel.fd)?;
        wire::write_all(channel.fd.as_fd(), &[0])?;
        let (stream, server) = (stream.pop().or_errno(ENFILE)?, self.new_server(common));
        server.join_outside(stream, peer, None).inspect_err(|_| server.tear_down(false))?;
        Ok(Some(server))
    }
}
