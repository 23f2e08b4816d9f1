//! Outbound TCP connections.
//!
//! The gofer passes the host socket to the Sentry if the policy needs no inspection: the Sentry's jail has no call that
//! could connect it elsewhere. Otherwise the gofer relays the connection, and the Sentry gets a Unix socket in its
//! place.

use super::firewall::Handling;
use super::proxied::{DIRECT_ATTEMPT, ProxyRoute, Upstream};
use super::{Broker, Channel, pair};
use crate::net::http::http1;
use crate::net::inspect::{Inspector, Violation};
use crate::net::protocol::{Opened, StreamKind, Transport, channel};
use crate::net::proxy::Stream;
use crate::net::resolver::{read_message, write_message};
use crate::net::secret::SecretInjector;
use crate::net::sniff::SniffedProtocol;
use abi::errno::*;
use rustix::net::{RecvFlags, SendFlags, Shutdown, SocketType, sockopt};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest, ReadHalf, WriteHalf};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

const BUFFER_SIZE: usize = 32 << 10;
/// How long a client may pause in the middle of a ClientHello or a request's head.
pub const IO_TIMEOUT: Duration = Duration::from_secs(60);
/// How often a relay whose client has stopped sending looks whether it has gone altogether.
const LINGER: Duration = Duration::from_secs(10);

/// The Sentry cannot set options. The guest's writes are coalesced already, and a dead peer should be noticed.
pub fn set_socket_options(stream: &TcpStream) -> SysResult<()> {
    sockopt::set_tcp_nodelay(stream, true)?;
    Ok(sockopt::set_socket_keepalive(stream, true)?)
}

pub fn reset_on_close(stream: impl AsFd) -> SysResult<()> {
    Ok(sockopt::set_socket_linger(stream, Some(Duration::ZERO))?)
}

pub async fn dial(to: SocketAddr) -> SysResult<TcpStream> {
    let server = TcpStream::connect(to).await?;
    set_socket_options(&server).and(Ok(server))
}

type Server = Box<dyn Stream>;

impl Channel {
    /// Gives the Sentry one end of a new stream, and returns the other.
    async fn open_relay_socket(&self) -> SysResult<UnixStream> {
        let (near, far) = pair(SocketType::STREAM)?;
        self.send(&Opened::Ok(StreamKind::Gofer), &[], Some(far.as_fd())).await?;
        Ok(UnixStream::from_std(near.into())?)
    }

    /// Makes the guest see the coming end of its stream as a reset. Call it before closing the stream.
    fn reset(&self) {
        // The send fails if the guest has gone.
        let _ = channel::send(&self.0, &Opened::Err(ECONNRESET.raw()), &[], None);
    }

    /// Waits until the guest closes its socket. True if it resets the connection.
    async fn closed(&self) -> bool {
        let peek = || Ok(rustix::net::recv(&self.0, &mut [0][..], RecvFlags::PEEK)?.0);
        self.0.async_io(Interest::READABLE, peek).await.is_ok_and(|count| count > 0)
    }

    /// `None` if the guest has closed its socket, and `grace` has passed, before the work is done.
    async fn until_guest_closes<T>(&self, grace: Duration, work: impl Future<Output = T>) -> Option<T> {
        let closed = async {
            self.closed().await;
            tokio::time::sleep(grace).await;
        };
        tokio::select! {
            outcome = work => Some(outcome),
            () = closed => None,
        }
    }
}

impl Broker {
    pub(super) fn connect(&'static self, to: SocketAddr) -> SysResult<OwnedFd> {
        let handling =
            (!self.firewall.needs_lookup(to)).then(|| self.firewall.admit(Transport::Tcp, to)).transpose()?;
        let (channel, far) = Channel::new()?;
        self.spawn(self.carry(channel, to, handling)).and(Ok(far))
    }

    /// `handling` is `None` if `to` can be judged only after a lookup.
    async fn carry(
        &'static self,
        channel: Channel,
        to: SocketAddr,
        handling: Option<Handling>,
    ) -> SysResult<()> {
        let to = if handling.is_none() { Box::pin(self.firewall.current_address(to)).await } else { to };
        let handling = match handling.map_or_else(|| self.firewall.admit(Transport::Tcp, to), Ok) {
            Ok(handling) => handling,
            Err(error) => return channel.send(&Opened::Err(error.raw()), &[], None).await,
        };
        if handling == Handling::NameServer {
            return self.answer_queries(channel.open_relay_socket().await?).await;
        }
        let proxy_route = ProxyRoute::find(&self.firewall, to, handling);
        let dialling = async {
            match proxy_route {
                None => dial(to).await.map(Some),
                Some(proxy_route) if !proxy_route.is_internal_service() => Ok(None),
                Some(_) => match timeout(DIRECT_ATTEMPT, dial(to)).await {
                    Ok(outcome @ (Ok(_) | Err(ECONNREFUSED))) => outcome.map(Some),
                    _ => Ok(None),
                },
            }
        };
        let injector = self
            .injector
            .as_ref()
            .filter(|injector| injector.may_concern(to, &self.firewall.names_of(to.ip())));
        match channel.until_guest_closes(Duration::ZERO, dialling).await.ok_or(ECANCELED)? {
            Err(error) => channel.send(&Opened::Err(error.raw()), &[], None).await,
            Ok(Some(server)) if handling == Handling::Direct && injector.is_none() => {
                channel.send(&Opened::Ok(StreamKind::Host), &[], Some(server.into_std()?.as_fd())).await
            }
            Ok(server) => {
                let mut client = channel.open_relay_socket().await?;
                let connection = Connection { broker: self, channel: &channel, to, handling };
                let host_socket = server.as_ref().map(|it| it.as_fd().try_clone_to_owned()).transpose()?;
                // This future is large, and most connections never need it.
                let serving = Box::pin(connection.serve(&mut client, server, proxy_route, injector));
                let outcome = tokio::select! {
                    biased;
                    true = channel.closed() => Err(ECONNRESET),
                    outcome = serving => outcome,
                };
                // Neither side may take a connection that was cut short for a finished one.
                if outcome.is_err() {
                    channel.reset();
                    host_socket.map(reset_on_close).transpose()?;
                }
                outcome
            }
        }
    }

    async fn answer_queries(&'static self, mut client: UnixStream) -> SysResult<()> {
        while let Ok(query) = timeout(IO_TIMEOUT, read_message(&mut client)).await {
            let response = self.firewall.look_up(&query?, u16::MAX.into()).await.ok_or(EPROTO)?;
            write_message(&mut client, &response).await?;
        }
        Ok(())
    }
}

/// A connection that the gofer relays or terminates.
struct Connection<'a> {
    broker: &'static Broker,
    channel: &'a Channel,
    to: SocketAddr,
    handling: Handling,
}

impl Connection<'_> {
    /// Without a server the connection may use a proxy, which is chosen from the client's first bytes.
    async fn serve(
        &self,
        client: &mut UnixStream,
        server: Option<TcpStream>,
        proxy_route: Option<ProxyRoute>,
        injector: Option<&'static SecretInjector>,
    ) -> SysResult<()> {
        let proxy_route = proxy_route.filter(|_| server.is_none());
        let sniffed =
            match injector.map(|_| IO_TIMEOUT).or(proxy_route.map(|proxy_route| proxy_route.sniff_timeout()))
            {
                Some(sniff_timeout) => SniffedProtocol::peek(client, sniff_timeout).await,
                None => SniffedProtocol::Other,
            };
        let upstream = match proxy_route {
            Some(proxy_route) => proxy_route.open(&sniffed).await?,
            None => Upstream::Stream(Box::new(server.ok_or(ENOTCONN)?)),
        };
        // A host that has a secret or headers may share its address with an allowed one, and be denied itself.
        let injector = injector.filter(|_| {
            self.handling == Handling::Direct || self.broker.firewall.allows_host(sniffed.name(), self.to)
        });
        let has_succeeded =
            match (upstream, injector.and_then(|injector| injector.session(&sniffed, self.to))) {
                (Upstream::Requests(proxy, forwarder), _) => {
                    let relaying = http1::relay(client, proxy, &forwarder);
                    self.channel.until_guest_closes(LINGER, relaying).await.is_some_and(|it| it.is_ok())
                }
                (Upstream::Stream(server), Some(session)) => self
                    .channel
                    .until_guest_closes(LINGER, session.serve(client, server))
                    .await
                    .is_some_and(|it| it.is_ok()),
                (Upstream::Stream(server), None) => {
                    let verdict = self.relay(client, server).await;
                    verdict
                        .map_err(|violation| self.broker.firewall.refuse_stream(violation, self.to))
                        .is_ok()
                }
            };
        if has_succeeded { Ok(()) } else { Err(ECONNRESET) }
    }

    async fn relay(&self, client: &UnixStream, server: Server) -> Result<(), Violation> {
        let (mut from_server, mut to_server) = tokio::io::split(server);
        let mut upward = pin!(self.forward_inspected(client, &mut to_server));
        let mut downward = pin!(async {
            // A proxy that is reached by TLS may close without saying so.
            let outcome = copy_back(&mut from_server, client).await;
            if outcome.is_err_and(|error| error.kind() != io::ErrorKind::UnexpectedEof) {
                self.channel.reset();
            }
            let _ = rustix::net::shutdown(client, Shutdown::Write);
        });
        tokio::select! {
            () = &mut downward => return upward.await.unwrap_or(Ok(())),
            verdict = &mut upward => verdict.unwrap_or(Ok(()))?,
        }
        let _ = rustix::net::shutdown(client, Shutdown::Read);
        while timeout(LINGER, &mut downward).await.is_err()
            && rustix::net::send(client, &[], SendFlags::NOSIGNAL).is_ok()
        {}
        Ok(())
    }

    /// Passes what the client sends to the server, for as long as it asks for no other host.
    async fn forward_inspected(
        &self,
        client: &UnixStream,
        server: &mut WriteHalf<Server>,
    ) -> io::Result<Result<(), Violation>> {
        let mut inspector =
            if self.handling == Handling::Direct { Inspector::done() } else { Inspector::default() };
        let (mut input, mut output) = (vec![0; BUFFER_SIZE], Vec::new());
        loop {
            // Peek, and consume bytes only once the inspector accepts them: closing with unread bytes resets the
            // client's end.
            let flags = if inspector.is_done() { RecvFlags::empty() } else { RecvFlags::PEEK };
            let mut read = || Ok(rustix::net::recv(client, &mut input[..], flags)?.0);
            // Read before waiting: bytes that were peeked at and left in the socket raise no new readiness event.
            let reading = async {
                match read() {
                    Ok(count) => tokio::task::coop::cooperative(async { Ok(count) }).await,
                    Err(_) => client.async_io(Interest::READABLE, read).await,
                }
            };
            let count = if inspector.is_holding() {
                timeout(IO_TIMEOUT, reading).await.unwrap_or(Ok(0))
            } else {
                reading.await
            }?;
            if count == 0 {
                return server.shutdown().await.map(Ok);
            }
            if let Err(violation) = inspector
                .feed(&input[..count], &mut output, &|host| self.broker.firewall.allows_host(host, self.to))
            {
                return Ok(Err(violation));
            }
            if flags == RecvFlags::PEEK {
                rustix::io::read(client, &mut input[..count])?;
            }
            write_until_client_closes(server, &output, client).await?;
            output.clear();
        }
    }
}

/// Fails once the client has gone, if the server has stopped reading.
async fn write_until_client_closes(
    server: &mut WriteHalf<Server>,
    bytes: &[u8],
    client: &UnixStream,
) -> io::Result<()> {
    let mut writing = pin!(async { server.write_all(bytes).await.and(server.flush().await) });
    loop {
        if let Ok(result) = timeout(LINGER, &mut writing).await {
            return result;
        }
        rustix::net::send(client, &[], SendFlags::NOSIGNAL)?;
    }
}

async fn copy_back(server: &mut ReadHalf<Server>, client: &UnixStream) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_SIZE];
    while let count @ 1.. = server.read(&mut buffer).await? {
        let mut rest = &buffer[..count];
        while !rest.is_empty() {
            rest =
                &rest[client.async_io(Interest::WRITABLE, || Ok(rustix::io::write(client, rest)?)).await?..];
        }
    }
    Ok(())
}
