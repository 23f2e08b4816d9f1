//! A connection within the sandbox: a sender copies straight into what its peer reads from.

use super::checkpoint::StreamRecord;
use super::chunks::Chunks;
use super::handshake::count_on;
use super::{Status, Stream};
use crate::base::{Sink, Source};
use crate::checkpoint::Saver;
use crate::net::device::Hops;
use crate::net::mib::Event;
use crate::net::{Common, Stack};
use crate::prelude::*;
use abi::poll::Events;
use abi::raw::net::SO_OOBINLINE;
use abi::socket::{MessageFlags, Shutdown};
use platform::runtime::{Instant, Timer};
use std::time::Duration;

/// For how long Linux waits to fill a segment.
const CORK_TIME: Duration = Duration::from_millis(200);

/// One end of a connection.
pub struct Half {
    pub(super) ends: Arc<Mutex<[End; 2]>>,
    pub(super) side: usize,
}

pub(super) struct End {
    pub(super) common: Arc<Common>,
    /// The links that what it sends crosses.
    pub(super) hops: Hops,
    pub(super) inbox: Chunks,
    pub(super) urgent: Option<Urgent>,
    pub(super) corked: Option<Corked>,
    pub(super) stage: Stage,
    pub(super) shut: Shutdown,
    /// The peer has shut down its sending side, as with a FIN.
    pub(super) has_received_fin: bool,
    /// A send found the buffer full, so the writer needs a wake-up (`SOCK_NOSPACE`).
    pub(super) awaits_write_space: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The listener's backlog has no room for it yet.
    Opening,
    Open,
    Reset,
    Refused,
}

/// The last bytes of an inbox, which their sender holds back since it has said `MSG_MORE`.
pub(super) struct Corked {
    length: usize,
    due: Instant,
    _timer: Timer,
}

/// The last byte that was sent out of band.
#[derive(Clone, Copy)]
pub(super) struct Urgent {
    /// In the inbox.
    pub(super) offset: usize,
    pub(super) is_read: bool,
}

impl End {
    fn reset(&mut self) {
        let (stage, error) = match self.stage {
            Stage::Opening => (Stage::Refused, ECONNREFUSED),
            Stage::Open if self.status() == Status::Closed => return,
            Stage::Open => (Stage::Reset, if self.has_received_fin { EPIPE } else { ECONNRESET }),
            Stage::Reset | Stage::Refused => return,
        };
        let event =
            if stage == Stage::Refused { Event::TcpAttemptFails } else { Event::TcpEstablishedResets };
        self.common.network.mib.add(event, 1);
        (self.stage, self.shut) = (stage, Shutdown::all());
        self.common.set_error(error);
        self.common.queue.notify_all();
    }

    fn receive_fin(&mut self) {
        if self.stage == Stage::Open && !std::mem::replace(&mut self.has_received_fin, true) {
            (self.shut, self.corked) = (self.shut | Shutdown::READ, None);
            let hang_up = if self.shut.is_all() { Events::HUP } else { Events::empty() };
            self.common.queue.notify(Events::READABLE | Events::RDHUP | hang_up);
        }
    }

    fn status(&self) -> Status {
        match (self.stage, self.shut.contains(Shutdown::WRITE), self.has_received_fin) {
            (Stage::Opening, ..) => Status::Opening,
            (Stage::Refused, ..) => Status::Failed,
            (Stage::Reset, ..) | (_, true, true) => Status::Closed,
            (_, true, false) => Status::DoneSending,
            (_, false, true) => Status::DoneReceiving,
            (_, false, false) => Status::Established,
        }
    }

    /// How much may wait in `peer`'s inbox: what both ends' buffers would hold.
    fn capacity(&self, peer: &Self) -> usize {
        let own = self.common.options.lock().send_buffer;
        own + peer.common.options.lock().receive_buffer
    }

    /// A writer is woken only when enough of the buffer is free.
    fn is_writable(&self, peer: &Self) -> bool {
        peer.inbox.is_empty() || peer.inbox.len() <= self.capacity(peer) / 3 * 2
    }

    /// How much of the inbox its sender does not hold back.
    fn arrived(&self) -> usize {
        let corked = self.corked.as_ref().filter(|corked| corked.due > Instant::now());
        self.inbox.len().saturating_sub(corked.map_or(0, |corked| corked.length))
    }

    /// Holds back the `count` bytes that have just come, unless they fill a segment. False if all has arrived.
    fn cork(&mut self, count: usize) -> bool {
        let mut corked =
            self.corked.take().filter(|corked| corked.due > Instant::now()).unwrap_or_else(|| {
                let (due, queue) = (Instant::after(CORK_TIME), self.common.queue.clone());
                Corked { length: 0, due, _timer: Timer::new(due, move || queue.notify(Events::READABLE)) }
            });
        corked.length += count;
        self.corked = Some(corked).filter(|corked| corked.length < super::MAX_SEGMENT as usize);
        self.corked.is_some()
    }

    /// Where the next read starts in the inbox, and how far it may go: no read passes the urgent mark.
    fn readable_span(&self) -> (usize, usize) {
        match self.urgent {
            None => (0, self.arrived()),
            Some(Urgent { offset: 0, .. }) => {
                let skipped = usize::from(!self.common.is_on(SO_OOBINLINE));
                (skipped, self.arrived() - skipped)
            }
            Some(Urgent { offset, .. }) => (0, offset),
        }
    }

    fn consume(&mut self, count: usize) {
        self.inbox.consume(count);
        self.urgent = self
            .urgent
            .and_then(|urgent| Some(Urgent { offset: urgent.offset.checked_sub(count)?, ..urgent }));
    }

    fn receive_urgent(&mut self, sink: &mut dyn Sink, flags: MessageFlags) -> SysResult<usize> {
        let urgent =
            self.urgent.as_mut().filter(|urgent| !urgent.is_read && !self.common.is_on(SO_OOBINLINE));
        let urgent = urgent.or_errno(EINVAL)?;
        urgent.is_read = !flags.contains(MessageFlags::PEEK);
        sink.put(self.inbox.byte_at(urgent.offset).as_slice())
    }
}

impl Half {
    /// The client's end and the server's, not yet open.
    pub fn pair(
        stack: &Stack,
        [client, server]: [Arc<Common>; 2],
        [there, back]: [Hops; 2],
    ) -> [Arc<Self>; 2] {
        let ends = Self::join([(client, there), (server, back)].map(|(common, hops)| End {
            common,
            hops,
            inbox: Chunks::new(&stack.budget),
            urgent: None,
            corked: None,
            stage: Stage::Opening,
            shut: Shutdown::empty(),
            has_received_fin: false,
            awaits_write_space: false,
        }));
        [0, 1].map(|side| Arc::new(Self { ends: ends.clone(), side }))
    }

    pub(super) fn join(ends: [End; 2]) -> Arc<Mutex<[End; 2]>> {
        Arc::new(Mutex::new(ends))
    }

    fn with<T>(&self, work: impl FnOnce(&mut End, &mut End) -> T) -> T {
        let [client, server] = &mut *self.ends.lock();
        if self.side == 0 { work(client, server) } else { work(server, client) }
    }
}

impl Stream for Half {
    fn save(&self, saver: &mut Saver) -> StreamRecord {
        self.save_record(saver)
    }

    fn open(&self) -> bool {
        self.with(|own, peer| {
            if own.stage == Stage::Opening {
                (own.stage, peer.stage) = (Stage::Open, Stage::Open);
                peer.common.queue.notify(Events::WRITABLE);
            }
            own.stage == Stage::Open
        })
    }

    fn status(&self) -> Status {
        self.with(|own, _| own.status())
    }

    fn send(&self, data: &mut dyn Source, flags: MessageFlags) -> SysResult<usize> {
        self.with(|own, peer| {
            if own.shut.contains(Shutdown::WRITE) {
                return own.common.take_error().and(err(EPIPE));
            }
            if own.stage == Stage::Opening {
                return err(EAGAIN);
            }
            if data.remaining() == 0 {
                peer.corked.take().inspect(|_| peer.common.queue.notify(Events::READABLE));
                return Ok(0);
            }
            let room = own.capacity(peer).saturating_sub(peer.inbox.len());
            if peer.shut.is_all() {
                // As in TCP, the send succeeds and the peer answers with a reset.
                let count = data.remaining().min(room.max(1));
                data.advance(count);
                own.reset();
                peer.reset();
                return Ok(count);
            }
            let outcome = peer.inbox.fill(data, room);
            own.awaits_write_space |= data.remaining() > 0;
            let count = match outcome {
                Ok(0) => {
                    peer.corked.take().inspect(|_| peer.common.queue.notify(Events::READABLE));
                    return err(EAGAIN);
                }
                Err(ENOBUFS) if !peer.inbox.is_empty() => return err(EAGAIN),
                outcome => outcome?,
            };
            let segments = count_on(&own.hops, count);
            own.common.network.mib.add(Event::TcpOutSegments, segments);
            peer.common.network.mib.add(Event::TcpInSegments, segments);
            let is_more = flags & (MessageFlags::MORE | MessageFlags::OOB) == MessageFlags::MORE;
            if is_more && data.remaining() == 0 && peer.cork(count) {
                return Ok(count);
            }
            peer.corked = None;
            let mut events = Events::READABLE;
            if flags.contains(MessageFlags::OOB) && data.remaining() == 0 {
                let (skipped, _) = peer.readable_span();
                peer.consume(skipped);
                peer.urgent = Some(Urgent { offset: peer.inbox.len() - 1, is_read: false });
                events |= Events::PRI;
            }
            peer.common.queue.notify(events);
            Ok(count)
        })
    }

    fn receive(&self, sink: &mut dyn Sink, flags: MessageFlags) -> SysResult<usize> {
        self.with(|own, peer| {
            if flags.contains(MessageFlags::OOB) {
                return own.receive_urgent(sink, flags);
            }
            let (start, length) = own.readable_span();
            if length == 0 {
                if !own.has_received_fin {
                    own.common.take_error()?;
                }
                return if own.shut.contains(Shutdown::READ) { Ok(0) } else { err(EAGAIN) };
            }
            let count = match flags.contains(MessageFlags::TRUNC) {
                true => length.min(sink.free_space()),
                false => own.inbox.peek(start, length, sink)?,
            };
            if !flags.contains(MessageFlags::PEEK) {
                own.consume(start + count);
                if peer.awaits_write_space && peer.is_writable(own) {
                    peer.awaits_write_space = false;
                    peer.common.queue.notify(Events::WRITABLE);
                }
            }
            Ok(count)
        })
    }

    fn shut_down(&self, directions: Shutdown) {
        self.with(|own, peer| {
            own.shut |= directions;
            if directions.contains(Shutdown::WRITE) {
                peer.receive_fin();
            }
            own.common.queue.notify_all();
        })
    }

    fn readiness(&self) -> Events {
        self.with(|own, peer| {
            let mut events = Events::empty();
            if own.stage == Stage::Opening {
                return events;
            }
            let unread = own.arrived() - own.readable_span().0;
            let has_input =
                unread > 0 && unread >= own.common.options.lock().low_water.min(super::TCP_RECEIVE_BUFFER);
            let is_writable = own.shut.contains(Shutdown::WRITE) || own.is_writable(peer);
            own.awaits_write_space |= !is_writable;
            events.set(Events::READABLE, has_input || own.shut.contains(Shutdown::READ));
            events.set(Events::RDHUP, own.shut.contains(Shutdown::READ));
            events.set(Events::HUP, own.shut.is_all());
            events.set(Events::PRI, own.urgent.is_some_and(|urgent| !urgent.is_read));
            events.set(Events::WRITABLE, is_writable);
            events
        })
    }

    fn queued(&self) -> (usize, usize) {
        self.with(|own, peer| {
            let unsent = peer.inbox.len().saturating_sub(peer.common.options.lock().receive_buffer);
            (own.readable_span().1, unsent)
        })
    }

    fn is_at_mark(&self) -> bool {
        self.with(|own, _| own.urgent.is_some_and(|urgent| urgent.offset == 0))
    }

    fn close(&self, is_abrupt: bool) {
        self.with(|own, peer| {
            if is_abrupt || !own.inbox.is_empty() || own.stage == Stage::Opening {
                peer.reset();
                own.stage = if own.stage == Stage::Opening { Stage::Refused } else { Stage::Reset };
            } else {
                peer.receive_fin();
            }
            own.shut = Shutdown::all();
            own.consume(usize::MAX);
        })
    }
}
