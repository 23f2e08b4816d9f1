//! Events that come straight from the Sentry, on a socket of their own. Each is a byte for its kind, a 32-bit little-endian
//! length, and that many bytes.

use crate::bytes::Bytes;
use crate::error::{Error, ErrorKind};
use crate::protocol::ExitStatus;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;

const MAX_PAYLOAD: usize = 256 << 10;
const READ_SIZE: usize = 16 << 10;
/// `PATH_MAX` for the directory, and a name.
const MAX_PATH: usize = 4096 + 256;

/// It blocks, with no timeout, until `socket` is set otherwise. Dropping it detaches, or ends the watch.
pub struct EventStream<T> {
    socket: UnixStream,
    received: Vec<u8>,
    /// How much of `received` has been decoded.
    consumed: usize,
    decode: fn(u8, &[u8]) -> Option<T>,
}

/// What a held process gives. A guest chooses the bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    Terminal(Vec<u8>),
    /// The last event. It comes once the process has ended and its pipes have closed; with a terminal, or after a client's
    /// `SIGKILL` or the timeout, once it has ended.
    Exit {
        status: ExitStatus,
        timed_out: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WatchEvent {
    /// The path starts at the watched directory, and is empty for that itself.
    Changed(Change, Bytes),
    /// Changes have been lost.
    Overflow,
    /// Nothing more comes until the next `ask`.
    EndOfBatch,
}

/// As inotify's events of the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Create,
    Modify,
    Attrib,
    Delete,
    MovedFrom,
    MovedTo,
}

impl Output {
    pub(crate) fn decode(kind: u8, payload: &[u8]) -> Option<Self> {
        Some(match (kind, payload) {
            (1, _) => Self::Stdout(payload.into()),
            (2, _) => Self::Stderr(payload.into()),
            (3, _) => Self::Terminal(payload.into()),
            (4, &[code, signal, core_dumped, timed_out]) => {
                let signaled = ExitStatus::Signaled { signal, core_dumped: core_dumped != 0 };
                let status = if signal == 0 { ExitStatus::Exited(code) } else { signaled };
                Self::Exit { status, timed_out: timed_out != 0 }
            }
            _ => return None,
        })
    }
}

impl WatchEvent {
    pub(crate) fn decode(kind: u8, path: &[u8]) -> Option<Self> {
        let change = match kind {
            0 => return Some(Self::EndOfBatch),
            1 => Change::Create,
            2 => Change::Modify,
            3 => Change::Attrib,
            4 => Change::Delete,
            5 => Change::MovedFrom,
            6 => Change::MovedTo,
            7 => return Some(Self::Overflow),
            _ => return None,
        };
        // A client may join it to a path of the host's.
        let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
        let is_valid = path.is_empty() || path.len() <= MAX_PATH && path.split(|it| *it == b'/').all(is_name);
        is_valid.then(|| Self::Changed(change, Bytes(path.into())))
    }
}

impl<T> EventStream<T> {
    pub(crate) fn new(socket: UnixStream, decode: fn(u8, &[u8]) -> Option<T>) -> Self {
        Self { socket, received: Vec::new(), consumed: 0, decode }
    }

    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    /// The next event. It may be called again after `WouldBlock`. If the sandbox has ended, or has sent something
    /// malformed, the error has a `client::Error` inside.
    pub fn read(&mut self) -> io::Result<T> {
        let malformed = || io::Error::other(Error::new(ErrorKind::Failed, "a malformed event came"));
        loop {
            if let [kind, a, b, c, d, ref rest @ ..] = self.received[self.consumed..] {
                let length = Some(u32::from_le_bytes([a, b, c, d]) as usize).filter(|it| *it <= MAX_PAYLOAD);
                if let Some((payload, after)) = rest.split_at_checked(length.ok_or_else(malformed)?) {
                    let event = (self.decode)(kind, payload).ok_or_else(malformed)?;
                    self.consumed = self.received.len() - after.len();
                    return Ok(event);
                }
            }
            self.received.drain(..std::mem::take(&mut self.consumed));
            self.received.reserve(READ_SIZE);
            match rustix::io::read(&self.socket, rustix::buffer::spare_capacity(&mut self.received)) {
                Ok(0) | Err(rustix::io::Errno::CONNRESET) => {
                    return Err(io::Error::other(Error::not_running()));
                }
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl EventStream<WatchEvent> {
    /// Asks for a batch of the changes since the last: at once, or with `wait` when there is any. A batch has at most 16,384.
    pub fn ask(&self, wait: bool) -> crate::Result<()> {
        (&self.socket).write_all(&[wait.into()]).map_err(|_| Error::not_running())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_may_come_in_pieces_but_not_be_endless() {
        let (near, mut far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let mut stream = EventStream::new(near, Output::decode);
        for byte in b"\x02\x02\0\0\0hi" {
            assert_eq!(stream.read().unwrap_err().kind(), io::ErrorKind::WouldBlock);
            far.write_all(&[*byte]).unwrap();
        }
        assert_eq!(stream.read().unwrap(), Output::Stderr(b"hi".into()));
        far.write_all(b"\x01\xff\xff\xff\x7f").unwrap();
        assert_eq!(Error::from(stream.read().unwrap_err()).kind, ErrorKind::Failed);
    }

    #[test]
    fn a_change_cannot_name_another_directory() {
        let decode = |path: &str| WatchEvent::decode(1, path.as_bytes());
        assert!(["", "a", "a/..."].into_iter().all(|path| decode(path).is_some()));
        assert!(["/a", "..", "a/../..", "a//b", "a\0"].into_iter().all(|path| decode(path).is_none()));
    }
}
