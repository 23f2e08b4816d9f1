//! The network gofer's protocol: the Sentry's requests and the gofer's replies.
//!
//! A request is answered at once. Whatever takes time comes later on a *channel*: a non-blocking Unix socket of
//! packets, which the reply carries and which the Sentry closes to cancel.

use super::Topology;
use serde::{Deserialize, Serialize};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// Where the guest of `cloison do` is told that its name server is.
pub const NAME_SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 53)), 53);
/// Where it answers too: at the gateway of `eth0`, which a network namespace that a guest has made can reach.
pub const GATEWAY_NAME_SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 0, 1)), 53);
/// No packet on a channel is longer.
pub const MAX_PACKET: usize = (64 << 10) + 64;

/// The most `Resolved` in one message, which must be sent in one piece.
pub const MAX_RESOLVED: usize = 64;

/// An address that the guest was given for a name.
pub type Resolved = (IpAddr, String);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Returns a `Description`.
    Describe,
    /// Returns a channel that delivers one `Opened`.
    Connect(SocketAddr),
    /// Returns the channel that delivers an `Accepted` for each connection from outside.
    OpenAcceptChannel,
    /// Accepts connections at this address, until as many `StopListening` have come.
    Listen(BindAddress),
    StopListening(BindAddress),
    /// Returns a channel of `Packet`s in both directions. With a bind address, any peer may send to it.
    OpenDatagram(Transport, Option<BindAddress>),
    /// Asks whether packets to this address are allowed. Each packet is still checked.
    CheckDestination(Transport, SocketAddr),
    /// Makes the last close of the host stream that comes with the request a reset. The Sentry cannot set options.
    ResetOnClose,
    /// For a snapshot: returns what the guest has been given, from this index on.
    ListResolved(usize),
    /// Says what a restored guest was given. That allows nothing: the gofer looks a name up again when its address is used.
    RestoreResolved(Vec<Resolved>),
}

/// The error is an errno.
pub type Reply = Result<Answer, i32>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Description(Description),
    Resolved(Vec<Resolved>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Transport {
    Tcp,
    Udp,
    /// ICMP echo.
    Ping,
}

/// What a socket is bound to. An IPv4 address is never in its mapped form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BindAddress {
    pub address: SocketAddr,
    /// The address is `::`, and the socket accepts IPv4 too.
    pub is_dual: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    /// Without the loopback interface.
    pub topology: Topology,
    /// The gofer is in a container's network namespace, in which the guest's servers bind their ports.
    pub is_shared: bool,
    /// `ip_unprivileged_port_start`
    pub first_open_port: u16,
    /// Those of `SHOWN_SYSCTLS` that a container's network namespace has, with their values.
    pub sysctls: Vec<(String, String)>,
}

/// The settings of a container's network namespace that the guest is shown.
pub const SHOWN_SYSCTLS: [&str; 10] = [
    "net.core.somaxconn",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];

/// Comes with the connected stream, unless it is an errno.
pub type Opened = Result<StreamKind, i32>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StreamKind {
    Host,
    /// The stream is a Unix socket, which cannot be reset. So the channel stays open, and if the connection fails, it
    /// delivers the errno as a second `Opened` before the stream ends. To reset the connection, the Sentry sends its
    /// end of the stream back on the channel, which keeps the gofer from reading a clean end first.
    Gofer,
}

/// Comes with the connected stream.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Accepted {
    pub from: SocketAddr,
    /// For a published port the address is unspecified.
    pub to: SocketAddr,
}

/// The header of a datagram. The payload follows it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Packet {
    pub peer: SocketAddr,
    /// To the Sentry only: a packet did not reach `peer`, for this errno.
    pub error: Option<i32>,
}

/// Sending and receiving on a channel. Each fails with `EAGAIN` instead of waiting.
pub mod channel {
    use crate::wire;
    use abi::errno::*;
    use serde::{Serialize, de::DeserializeOwned};
    use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

    pub fn send(
        channel: impl AsFd,
        message: &impl Serialize,
        payload: &[u8],
        fd: Option<BorrowedFd<'_>>,
    ) -> SysResult<()> {
        let mut packet = postcard::to_stdvec(message).map_err(|_| EPROTO)?;
        packet.extend_from_slice(payload);
        wire::send_bytes(channel.as_fd(), &packet, fd.as_slice()).map(drop)
    }

    /// A message with its payload. `EPIPE` if the other end has gone.
    pub fn receive<T: DeserializeOwned>(channel: impl AsFd, buffer: &mut [u8]) -> SysResult<(T, &[u8])> {
        let (count, ()) = confirming_end(|| Ok((rustix::io::read(&channel, &mut *buffer)?, ())))?;
        decode(&buffer[..count])
    }

    /// A message with its descriptor, which is missing if this process had no room for it.
    pub fn receive_stream<T: DeserializeOwned>(channel: impl AsFd) -> SysResult<(T, Option<OwnedFd>)> {
        let mut buffer = [0; 128];
        let (count, mut fds) = confirming_end(|| wire::receive_some(channel.as_fd(), &mut buffer))?;
        Ok((decode(&buffer[..count])?.0, fds.pop()))
    }

    /// Linux checks for a packet, and then for end-of-file. So it can report end-of-file while the last packet is queued.
    fn confirming_end<T>(mut receive: impl FnMut() -> SysResult<(usize, T)>) -> SysResult<(usize, T)> {
        match receive()? {
            (0, _) => receive(),
            packet => Ok(packet),
        }
    }

    fn decode<T: DeserializeOwned>(packet: &[u8]) -> SysResult<(T, &[u8])> {
        if packet.is_empty() { Err(EPIPE) } else { postcard::take_from_bytes(packet).map_err(|_| EPROTO) }
    }
}

#[cfg(test)]
mod tests {
    use super::channel;
    use abi::errno::EAGAIN;
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

    #[test]
    fn a_message_that_is_sent_just_before_the_close_arrives() {
        let (hand_over, ends) = std::sync::mpsc::channel();
        std::thread::spawn(move || ends.iter().try_for_each(|end| channel::send(end, &7u8, &[], None)));
        for _ in 0..5000 {
            let (near, far) =
                socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::NONBLOCK, None).unwrap();
            hand_over.send(far).unwrap();
            let mut attempts = std::iter::repeat_with(|| channel::receive_stream::<u8>(&near).map(|it| it.0));
            assert_eq!(attempts.find(|outcome| *outcome != Err(EAGAIN)), Some(Ok(7)));
        }
    }
}
