//! A TCP connection that leaves the sandbox: a host stream that the gofer has connected, or relays.

use super::checkpoint::StreamRecord;
use super::chunks::Chunks;
use super::handshake::count_on;
use super::{Status, Stream};
use crate::base::{Sink, Source, with_scratch};
use crate::checkpoint::Saver;
use crate::net::device::Hops;
use crate::net::mib::Event;
use crate::net::uplink::Watched;
use crate::net::{Common, Stack};
use crate::prelude::*;
use abi::poll::Events;
use abi::socket::{MessageFlags, Shutdown};
use gofer_protocol::net::protocol::{Opened, StreamKind, channel};
use std::os::fd::{AsFd, OwnedFd};

/// The most that is taken from the host for a peek.
const MAX_HELD: usize = 256 << 10;

pub struct HostStream {
    common: Arc<Common>,
    /// The links that what it sends crosses, and what it receives.
    hops: [Hops; 2],
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub(super) link: ConnectState,
    /// The channel on which the gofer reports a reset, if it relays the connection.
    resets: Option<OwnedFd>,
    /// What the host gave and the guest has not yet taken.
    pub(super) held: Chunks,
    is_done_sending: bool,
    is_done_receiving: bool,
}

pub(super) enum ConnectState {
    /// The channel on which the outcome comes.
    Opening(Watched),
    Open(Watched),
    Failed,
}

impl HostStream {
    fn new(stack: &Stack, common: &Arc<Common>, link: ConnectState, hops: [Hops; 2]) -> Arc<Self> {
        let held = Chunks::new(&stack.budget);
        let state = State { link, resets: None, held, is_done_sending: false, is_done_receiving: false };
        Arc::new(Self { common: common.clone(), hops, state: state.into() })
    }

    pub fn opening(
        stack: &Stack,
        common: &Arc<Common>,
        channel: OwnedFd,
        hops: [Hops; 2],
    ) -> SysResult<Arc<Self>> {
        Ok(Self::new(
            stack,
            common,
            ConnectState::Opening(Watched::new(channel, &common.queue, Events::all())?),
            hops,
        ))
    }

    pub fn connected(
        stack: &Stack,
        common: &Arc<Common>,
        stream: OwnedFd,
        hops: [Hops; 2],
    ) -> SysResult<Arc<Self>> {
        Ok(Self::new(
            stack,
            common,
            ConnectState::Open(Watched::new(stream, &common.queue, Events::empty())?),
            hops,
        ))
    }

    /// Locks the state, and takes the gofer's outcome if that has come.
    fn state(&self) -> platform::sync::MutexGuard<'_, State> {
        let mut state = self.state.lock();
        let ConnectState::Opening(pending) = &state.link else { return state };
        let opened = channel::receive_stream::<Opened>(&pending.fd);
        let is_relayed = matches!(opened, Ok((Ok(StreamKind::Gofer), _)));
        let outcome = match opened {
            Err(EAGAIN) => return state,
            Ok((Ok(_), Some(stream))) => Watched::new(stream, &self.common.queue, Events::empty()),
            Ok((Err(error), _)) => Err(Errno::from_raw(error)),
            _ => err(ENOBUFS),
        };
        let link = outcome
            .inspect_err(|error| self.common.set_error(*error))
            .map_or(ConnectState::Failed, ConnectState::Open);
        if let (ConnectState::Opening(pending), true) = (std::mem::replace(&mut state.link, link), is_relayed)
        {
            state.resets = Some(pending.into_fd());
        }
        // Another thread may be waiting for the event that this one took.
        self.common.queue.notify(if matches!(state.link, ConnectState::Failed) {
            Events::all()
        } else {
            Events::WRITABLE
        });
        state
    }
}

impl Stream for HostStream {
    fn save(&self, _: &mut Saver) -> StreamRecord {
        self.save_record()
    }

    fn status(&self) -> Status {
        let state = self.state();
        match &state.link {
            ConnectState::Opening(_) => Status::Opening,
            ConnectState::Failed => Status::Failed,
            ConnectState::Open(stream) => match stream.readiness() {
                events if events.contains(Events::HUP | Events::ERR) => Status::Closed,
                _ if state.is_done_sending => Status::DoneSending,
                events if events.contains(Events::RDHUP) => Status::DoneReceiving,
                _ => Status::Established,
            },
        }
    }

    fn send(&self, data: &mut dyn Source, flags: MessageFlags) -> SysResult<usize> {
        if flags.contains(MessageFlags::OOB) {
            return Err(unsupported("MSG_OOB to a peer outside the sandbox", EOPNOTSUPP));
        }
        let state = self.state();
        self.common.take_error()?;
        let stream = match &state.link {
            ConnectState::Opening(_) => return err(EAGAIN),
            ConnectState::Failed => return err(EPIPE),
            ConnectState::Open(stream) => stream,
        };
        with_scratch(data.remaining(), |scratch| {
            let count = data.peek(scratch)?;
            let written = rustix::io::write(&stream.fd, &scratch[..count]).map_err(Errno::from);
            if written == Err(EAGAIN) {
                stream.watch_writable();
            }
            let count = written?;
            self.common.network.mib.add(Event::TcpOutSegments, count_on(&self.hops[0], count));
            data.advance(count);
            Ok(count)
        })
    }

    fn receive(&self, sink: &mut dyn Sink, flags: MessageFlags) -> SysResult<usize> {
        if flags.contains(MessageFlags::OOB) {
            return err(EINVAL);
        }
        let State { link, resets, held, is_done_receiving, .. } = &mut *self.state();
        let stream = match link {
            ConnectState::Opening(_) => return err(EAGAIN),
            ConnectState::Failed => return self.common.take_error().and(Ok(0)),
            ConnectState::Open(stream) => stream,
        };
        let (is_peek, wanted) = (flags.contains(MessageFlags::PEEK), sink.free_space().min(MAX_HELD));
        if held.is_empty() || is_peek && held.len() < wanted {
            let is_direct = !flags.intersects(MessageFlags::PEEK | MessageFlags::TRUNC);
            let delivered = with_scratch(wanted - held.len(), |scratch| {
                let count = rustix::io::read(&stream.fd, &mut *scratch)?;
                self.common.network.mib.add(Event::TcpInSegments, count_on(&self.hops[1], count));
                let delivered = if is_direct { sink.put(&scratch[..count]) } else { Ok(0) };
                held.fill(&mut &scratch[delivered.unwrap_or(0)..count], usize::MAX)?;
                delivered
            });
            match delivered {
                Ok(0) | Err(EAGAIN) if !held.is_empty() => {}
                Ok(0) => {
                    let message =
                        resets.as_ref().filter(|_| wanted > 0).map(channel::receive_stream::<Opened>);
                    if let Some(Ok((Err(error), _))) = message {
                        return Err(Errno::from_raw(error));
                    }
                    return self.common.take_error().and(Ok(0));
                }
                // The gofer may have told of it too, and it is reported once.
                Err(ECONNRESET) if held.is_empty() => {
                    *resets = None;
                    return err(ECONNRESET);
                }
                Err(EAGAIN) if *is_done_receiving => return Ok(0),
                Err(error) if !held.is_empty() && error != EFAULT => self.common.set_error(error),
                delivered => return delivered,
            }
        }
        let count = match flags.contains(MessageFlags::TRUNC) {
            true => held.len().min(sink.free_space()),
            false => held.peek(0, usize::MAX, sink)?,
        };
        held.consume(if is_peek { 0 } else { count });
        Ok(count)
    }

    fn shut_down(&self, directions: Shutdown) {
        let mut state = self.state();
        state.is_done_receiving |= directions.contains(Shutdown::READ);
        state.is_done_sending |= directions.contains(Shutdown::WRITE);
        if let (ConnectState::Open(stream), true) = (&state.link, state.is_done_sending) {
            // It fails only if the peer has reset the connection, which the next call reports.
            let _ = rustix::net::shutdown(&stream.fd, rustix::net::Shutdown::Write);
        }
        self.common.queue.notify_all();
    }

    fn readiness(&self) -> Events {
        let state = self.state();
        let stream = match &state.link {
            ConnectState::Opening(_) => return Events::empty(),
            ConnectState::Failed => return Events::READABLE | Events::WRITABLE | Events::RDHUP | Events::HUP,
            ConnectState::Open(stream) => stream,
        };
        let mut events = stream.readiness();
        if events.contains(Events::ERR) {
            // An empty write takes the host's error, so that `SO_ERROR` can show it.
            rustix::io::write(&stream.fd, &[]).err().inspect(|error| self.common.set_error((*error).into()));
        }
        if state.is_done_receiving {
            events |= Events::READABLE | Events::RDHUP;
        }
        if !state.held.is_empty() {
            events |= Events::READABLE;
        }
        events
    }

    fn queued(&self) -> (usize, usize) {
        let state = self.state();
        let ConnectState::Open(stream) = &state.link else { return (0, 0) };
        (state.held.len() + rustix::io::ioctl_fionread(&stream.fd).unwrap_or(0) as usize, 0)
    }

    fn close(&self, is_abrupt: bool) {
        let mut state = self.state.lock();
        if let ConnectState::Open(Watched { fd, .. }) = &state.link {
            // Linux also resets a connection that is closed with data unread. A host stream does so by itself.
            let has_unread = !state.held.is_empty()
                || state.resets.is_some() && rustix::io::ioctl_fionread(fd).is_ok_and(|count| count > 0);
            // These fail only if the gofer has ended the connection, or has gone.
            let _ = match (&state.resets, self.common.network.gofer()) {
                _ if !is_abrupt && !has_unread => Ok(()),
                (Some(channel), _) => channel::send(channel, &true, &[], Some(fd.as_fd())),
                (None, gofer) => gofer.map_or(Ok(()), |gofer| gofer.reset_on_close(fd.as_fd())),
            };
        }
        (state.link, state.resets) = (ConnectState::Failed, None);
    }
}
