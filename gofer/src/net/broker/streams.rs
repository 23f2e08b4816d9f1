//! Connections that the guest opens.
//!
//! One that is allowed outright is handed over: the Sentry's jail has no call that could connect it elsewhere. Any
//! other ends in the gofer, and the Sentry gets a Unix socket in its place.

use super::gate::Passage;
use super::{Broker, Channel, pair};
use crate::net::inspect::{Inspector, Violation};
use crate::net::protocol::{Opened, Transport};
use crate::net::resolver::{read_message, write_message};
use abi::errno::*;
use rustix::net::{RecvFlags, SendFlags, Shutdown, SocketType, sockopt};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;

const BUFFER_SIZE: usize = 32 << 10;
/// How long a client may pause in the middle of what names its host.
const PATIENCE: Duration = Duration::from_secs(60);
/// How often a relay whose client has stopped sending looks whether it has gone altogether.
const LINGER: Duration = Duration::from_secs(10);

/// The Sentry cannot set options. Its guest has gathered its writes already, and a dead peer should be noticed.
pub fn tune(stream: &TcpStream) -> SysResult<()> {
    sockopt::set_tcp_nodelay(stream, true)?;
    Ok(sockopt::set_socket_keepalive(stream, true)?)
}

impl Channel {
    /// Gives the Sentry one end of a new stream, and returns the other.
    async fn stand_in(self) -> SysResult<UnixStream> {
        let (near, far) = pair(SocketType::STREAM)?;
        self.send(&Opened::Ok(()), &[], Some(far.as_fd())).await?;
        Ok(UnixStream::from_std(near.into())?)
    }
}

impl Broker {
    pub(super) fn connect(&'static self, to: SocketAddr) -> SysResult<OwnedFd> {
        let passage = self.gate.admit(Transport::Tcp, to)?;
        let (channel, far) = Channel::new()?;
        self.spawn(self.carry(channel, to, passage)).and(Ok(far))
    }

    async fn carry(&'static self, channel: Channel, to: SocketAddr, passage: Passage) -> SysResult<()> {
        if passage == Passage::NameServer {
            return self.answer_queries(channel.stand_in().await?).await;
        }
        let mut nothing = [0];
        let server = tokio::select! {
            server = TcpStream::connect(to) => server.map_err(Errno::from).and_then(|server| tune(&server).and(Ok(server))),
            // The guest has given up.
            _ = channel.0.recv(&mut nothing) => return Ok(()),
        };
        let keeper =
            self.keeper.as_ref().filter(|keeper| keeper.may_concern(to, &self.gate.names_of(to.ip())));
        match server {
            Err(error) => channel.send(&Opened::Err(error.raw()), &[], None).await,
            Ok(server) if passage == Passage::Direct && keeper.is_none() => {
                channel.send(&Opened::Ok(()), &[], Some(server.into_std()?.as_fd())).await
            }
            Ok(server) => {
                let client = channel.stand_in().await?;
                let ends = match keeper {
                    Some(keeper) => keeper.serve(client, server, to).await,
                    None => Some((client, server)),
                };
                let Some((mut client, mut server)) = ends else { return Ok(()) };
                if passage == Passage::Direct {
                    tokio::io::copy_bidirectional(&mut client, &mut server).await?;
                } else if let Err(violation) = self.relay(&client, &mut server, to).await {
                    self.gate.refuse_stream(violation, to);
                }
                Ok(())
            }
        }
    }

    async fn answer_queries(&self, mut client: UnixStream) -> SysResult<()> {
        while let Ok(query) = timeout(PATIENCE, read_message(&mut client)).await {
            let response = self.gate.look_up(&query?, u16::MAX.into()).await.ok_or(EPROTO)?;
            write_message(&mut client, &response).await?;
        }
        Ok(())
    }

    async fn relay(
        &self,
        client: &UnixStream,
        server: &mut TcpStream,
        to: SocketAddr,
    ) -> Result<(), Violation> {
        let (mut from_server, mut to_server) = server.split();
        let mut upward = pin!(self.send_on(client, &mut to_server, to));
        let mut downward = pin!(async {
            // Whichever side failed, there is nothing more to pass.
            let _ = copy_back(&mut from_server, client).await;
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
    async fn send_on(
        &self,
        client: &UnixStream,
        server: &mut WriteHalf<'_>,
        to: SocketAddr,
    ) -> io::Result<Result<(), Violation>> {
        let (mut inspector, mut input, mut output) = (Inspector::default(), vec![0; BUFFER_SIZE], Vec::new());
        loop {
            // Bytes are taken only once they have passed: to close with some unread resets the client's end.
            let flags = if inspector.is_done() { RecvFlags::empty() } else { RecvFlags::PEEK };
            let reading = client
                .async_io(Interest::READABLE, || Ok(rustix::net::recv(client, &mut input[..], flags)?.0));
            let count = if inspector.is_holding() {
                timeout(PATIENCE, reading).await.unwrap_or(Ok(0))
            } else {
                reading.await
            }?;
            if count == 0 {
                return server.shutdown().await.map(Ok);
            }
            if let Err(violation) =
                inspector.feed(&input[..count], &mut output, &|host| self.gate.allows_host(host, to))
            {
                return Ok(Err(violation));
            }
            if flags == RecvFlags::PEEK {
                rustix::io::read(client, &mut input[..count])?;
            }
            write_while_wanted(server, &output, client).await?;
            output.clear();
        }
    }
}

/// Fails once the client has gone, if the server has stopped reading.
async fn write_while_wanted(server: &mut WriteHalf<'_>, bytes: &[u8], client: &UnixStream) -> io::Result<()> {
    let mut writing = pin!(server.write_all(bytes));
    loop {
        if let Ok(result) = timeout(LINGER, &mut writing).await {
            return result;
        }
        rustix::net::send(client, &[], SendFlags::NOSIGNAL)?;
    }
}

async fn copy_back(server: &mut ReadHalf<'_>, client: &UnixStream) -> io::Result<()> {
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
