//! Opens a TCP connection: takes its SYN and the answer through the network, and tries again if either is lost.

use super::listener::{Incoming, Listener};
use super::outside::HostStream;
use super::pair::Half;
use super::{Connection, HEADERS, Phase, State, Stream, TcpSocket};
use crate::net::NetNamespace;
use crate::net::device::Hops;
use crate::net::inet::{TCP, address};
use crate::net::mib::Event;
use crate::net::packet::{Packet, Tuple};
use crate::net::transit::{Fate, Origin, Transit};
use crate::prelude::*;
use abi::raw::net::TCP_SYNCNT;
use gofer_protocol::net::protocol::{Request, Transport};
use platform::runtime::{Instant, Timer};
use platform::sync::RwLockReadGuard;
use std::net::SocketAddr;
use std::time::Duration;

/// The most that Linux puts in one packet on a link that can split it.
const MAX_PACKET: usize = 65_535 - HEADERS as usize;
/// `TCP_RTO_MAX`
const MAX_DELAY: Duration = Duration::from_secs(120);

/// A SYN that has arrived, and whose answer has found the way back.
pub struct Handshake {
    /// Where it has arrived, and by which link.
    pub network: Arc<NetNamespace>,
    link: u32,
    /// It has left that namespace for the gofer.
    is_outside: bool,
    /// As the server sees it.
    pub tuple: Tuple,
    /// From the client, and from the server.
    pub hops: [Hops; 2],
}

impl Handshake {
    /// The error is `None` if nothing comes back.
    pub fn run(network: &Arc<NetNamespace>, origin: Origin, syn: Packet) -> Result<Self, Option<Errno>> {
        let mut transit = Transit::new(syn);
        let (far, link, is_outside) = match transit.run(network, origin) {
            Fate::Delivered(far, link) => (far, link, false),
            Fate::Uplink(far, link) => (far, link, true),
            Fate::Refused(error) => return Err(Some(error)),
            Fate::Flooded(_) => return Err(Some(ENETUNREACH)),
            Fate::Forbidden | Fate::Lost => return Err(None),
        };
        let (tuple, there) = (transit.packet.tuple, std::mem::take(&mut transit.hops));
        let mut answer = transit.into_answer();
        let back = match is_outside {
            true => Origin::Link(link),
            false => Origin::Socket(address::scope_id(address::scoped(tuple.from, link))),
        };
        match (answer.run(&far, back), origin) {
            (Fate::Delivered(near, _), Origin::Socket(_)) | (Fate::Uplink(near, _), Origin::Link(_))
                if Arc::ptr_eq(&near, network) => {}
            _ => return Err(None),
        }
        Ok(Self { network: far, link, is_outside, tuple, hops: [there, answer.hops] })
    }

    pub fn listener(&self) -> Option<Arc<Listener>> {
        (!self.is_outside).then(|| self.network.inet.tcp.find(self.tuple.from, self.tuple.to, self.link))?
    }
}

/// Counts bytes of a connection on the links that they cross. Returns how many packets they would make.
pub fn count_on(hops: &Hops, bytes: usize) -> usize {
    let packets = bytes.div_ceil(MAX_PACKET);
    hops.count(packets, bytes + packets * HEADERS as usize);
    packets
}

/// A SYN that nothing has answered.
pub struct Unanswered {
    pub retries: u32,
    due: Instant,
    /// It only wakes the socket's waiters, so that no connection is made while a sandbox is frozen.
    _timer: Timer,
}

impl TcpSocket {
    /// The socket's state, after any SYN that is due has been sent again.
    pub(super) fn current_state(&self) -> RwLockReadGuard<'_, State> {
        let state = self.state.read();
        if state.unanswered.is_none() {
            return state;
        }
        drop(state);
        self.retransmit(&mut self.state.write());
        self.state.read()
    }

    pub(super) fn retransmit(&self, state: &mut State) {
        let Some(Unanswered { retries, .. }) = state.unanswered.take_if(|it| it.due <= Instant::now()) else {
            return;
        };
        let Some(&Connection { local, peer, .. }) = state.connection() else { return };
        let outcome = match retries < self.common.setting(TCP, TCP_SYNCNT) as u32 {
            true => self.send_syn(state, local, peer, retries + 1),
            false => err(ETIMEDOUT),
        };
        if let Err(error) = outcome {
            state.phase = Phase::Connected(Connection { stream: self.failed(error), local, peer });
        }
        if state.unanswered.is_none() {
            self.common.queue.notify_all();
        }
    }

    pub(super) fn await_answer(&self, retries: u32) -> Unanswered {
        let (due, queue) = (
            Instant::after(MAX_DELAY.min(Duration::from_secs(1 << retries.min(7)))),
            self.common.queue.clone(),
        );
        Unanswered { retries, due, _timer: Timer::new(due, move || queue.notify_all()) }
    }

    /// The socket's end of a connection that nobody has the other end of, and that end.
    fn unopened(&self) -> [Arc<Half>; 2] {
        Half::pair(self.stack, [self.common.clone(), self.common.clone()], Default::default())
    }

    fn failed(&self, error: Errno) -> Arc<dyn Stream> {
        let [client, nobody] = self.unopened();
        nobody.close(true);
        self.common.set_error(error);
        client
    }

    pub(super) fn send_syn(
        &self,
        state: &mut State,
        local: SocketAddr,
        peer: SocketAddr,
        retries: u32,
    ) -> SysResult<()> {
        let (network, syn) = (&self.common.network, self.common.packet(Transport::Tcp, local, peer, 0));
        network.mib.add(if retries == 0 { Event::TcpActiveOpens } else { Event::TcpRetransmitted }, 1);
        network.mib.add(Event::TcpOutSegments, 1);
        let stream = match Handshake::run(network, Origin::Socket(self.common.chosen_link(peer)), syn) {
            Ok(handshake) => self.open(handshake)?,
            Err(Some(error)) => self.failed(error),
            Err(None) => {
                state.unanswered = Some(self.await_answer(retries));
                self.unopened()[0].clone()
            }
        };
        state.phase = Phase::Connected(Connection { stream, local, peer });
        Ok(())
    }

    fn open(&self, handshake: Handshake) -> SysResult<Arc<dyn Stream>> {
        let (listener, Handshake { network, link, is_outside, tuple, hops }) =
            (handshake.listener(), handshake);
        self.common.network.mib.add(Event::TcpInSegments, 1);
        if let Some(listener) = listener {
            let common = listener.clone_for_accept()?;
            let [client, stream] = Half::pair(self.stack, [self.common.clone(), common.clone()], hops);
            let [local, peer] = [tuple.to, tuple.from].map(|address| address::scoped(address, link));
            listener.offer(Incoming { common, connection: Connection { stream, local, peer } });
            return Ok(client);
        }
        let gofer = network.gofer().filter(|_| is_outside || network.shares_with_host(tuple.to.ip()));
        match gofer.or_errno(ENETUNREACH).and_then(|gofer| gofer.open(Request::Connect(tuple.to))) {
            Ok(channel) => Ok(HostStream::opening(self.stack, &self.common, channel, hops)?),
            Err(error) if is_outside => Err(error),
            Err(_) => Ok(self.failed(ECONNREFUSED)),
        }
    }
}
