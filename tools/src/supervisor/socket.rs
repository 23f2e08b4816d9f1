//! The supervisor's end of a socket to the Sentry, a gofer or a client. Nothing here blocks, whatever the peer does.

use anyhow::{Result, bail};
use gofer::wire;
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use serde::{Serialize, de::DeserializeOwned};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// How many messages may wait beyond those that the socket holds.
const MAX_UNSENT: usize = 1024;
/// Room for a list of as many processes as a sandbox can have.
const MAX_MESSAGE: usize = client::protocol::MAX_FRAME;
const READ_SIZE: usize = 64 << 10;

pub struct ControlSocket {
    socket: OwnedFd,
    unsent: VecDeque<(Vec<u8>, Vec<OwnedFd>)>,
    received: Vec<u8>,
    /// The descriptors that came with the last message. `None` if the peer is not trusted to send any.
    descriptors: Option<Vec<OwnedFd>>,
}

pub enum Received<T> {
    Message(T),
    /// No message is whole yet.
    Incomplete,
    /// The peer has closed the socket, or has sent a malformed frame.
    Closed,
}

impl ControlSocket {
    pub fn new(socket: OwnedFd) -> Result<Self> {
        rustix::fs::fcntl_setfl(&socket, OFlags::NONBLOCK)?;
        Ok(Self { socket, unsent: VecDeque::new(), received: Vec::new(), descriptors: None })
    }

    /// A socket to a client, which unlike the Sentry or a gofer may send descriptors.
    pub fn accepting_descriptors(socket: OwnedFd) -> Result<Self> {
        Ok(Self { descriptors: Some(Vec::new()), ..Self::new(socket)? })
    }

    pub fn take_descriptors(&mut self) -> Vec<OwnedFd> {
        self.descriptors.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// What to poll for.
    pub fn interest(&self) -> PollFlags {
        if self.unsent.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT }
    }

    pub fn send(&mut self, message: &impl Serialize, fds: Vec<OwnedFd>) -> Result<()> {
        let mut frame = Vec::new();
        wire::encode(message, &mut frame)?;
        self.queue(frame, fds)
    }

    /// Sends a message that is encoded already.
    pub fn send_body(&mut self, body: &[u8]) -> Result<()> {
        self.queue([&u32::try_from(body.len())?.to_le_bytes(), body].concat(), Vec::new())
    }

    /// How many messages wait for room in the socket.
    pub fn unsent(&self) -> usize {
        self.unsent.len()
    }

    fn queue(&mut self, frame: Vec<u8>, fds: Vec<OwnedFd>) -> Result<()> {
        if self.unsent.len() == MAX_UNSENT {
            bail!("the Sentry has stopped reading its commands");
        }
        self.unsent.push_back((frame, fds));
        self.flush();
        Ok(())
    }

    /// Sends what the socket has room for.
    pub fn flush(&mut self) {
        while let Some((bytes, fds)) = self.unsent.front_mut() {
            let borrowed: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
            match wire::send_bytes(self.socket.as_fd(), bytes, &borrowed) {
                Ok(count) if count == bytes.len() => drop(self.unsent.pop_front()),
                Ok(count) => {
                    bytes.drain(..count);
                    fds.clear();
                }
                Err(abi::errno::EAGAIN) => return,
                // `receive` notices that the other end has gone.
                Err(_) => self.unsent.clear(),
            }
        }
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Received<T> {
        self.receive_with(|body| wire::decode(body).ok())
    }

    pub fn receive_with<T>(&mut self, decode: impl FnOnce(&[u8]) -> Option<T>) -> Received<T> {
        loop {
            let end = match self.received.first_chunk().map(|header| wire::body_length(*header)) {
                None => wire::HEADER,
                Some(Ok(length @ 1..=MAX_MESSAGE)) => wire::HEADER + length,
                Some(_) => return Received::Closed,
            };
            if self.received.len() == end {
                let frame = std::mem::take(&mut self.received);
                return decode(&frame[wire::HEADER..]).map_or(Received::Closed, Received::Message);
            }
            let mut piece = vec![0; (end - self.received.len()).min(READ_SIZE)];
            let count = match &mut self.descriptors {
                Some(fds) if self.received.is_empty() => wire::receive_some(self.socket.as_fd(), &mut piece)
                    .map(|(count, new)| {
                        *fds = new;
                        count
                    }),
                _ => rustix::io::read(&self.socket, &mut piece[..]).map_err(Into::into),
            };
            match count {
                Ok(count @ 1..) => self.received.extend(&piece[..count]),
                Err(abi::errno::EAGAIN | abi::errno::EINTR) => return Received::Incomplete,
                _ => return Received::Closed,
            }
        }
    }
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn connect() -> (ControlSocket, OwnedFd) {
        let (near, far) = wire::pair().unwrap();
        (ControlSocket::new(near).unwrap(), far)
    }

    #[test]
    fn part_of_a_message_is_not_waited_for() {
        let (mut socket, far) = connect();
        let mut frame = Vec::new();
        wire::encode(&"hello", &mut frame).unwrap();
        for byte in frame {
            assert!(matches!(socket.receive::<String>(), Received::Incomplete));
            rustix::io::write(&far, &[byte]).unwrap();
        }
        assert!(matches!(socket.receive::<String>(), Received::Message(text) if text == "hello"));
        rustix::io::write(&far, &(9u32 << 20).to_le_bytes()).unwrap();
        assert!(matches!(socket.receive::<String>(), Received::Closed));
    }

    #[test]
    fn a_peer_that_does_not_read_is_given_up() {
        let (mut socket, _far) = connect();
        assert!((0..1_000_000).any(|number| socket.send(&number, Vec::new()).is_err()));
    }

    #[test]
    fn a_message_larger_than_the_socket_arrives_whole() {
        let (mut socket, far) = connect();
        let text = "x".repeat(4 << 20);
        socket.send(&text, vec![wire::pair().unwrap().0]).unwrap();
        let reader = std::thread::spawn(move || wire::receive::<String>(far).unwrap());
        while socket.interest().contains(PollFlags::OUT) {
            socket.flush();
            std::thread::yield_now();
        }
        let (received, fds) = reader.join().unwrap();
        assert!(received == text && fds.len() == 1);
    }
}
