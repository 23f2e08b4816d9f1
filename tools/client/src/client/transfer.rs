//! The data of a file request, which flows beside the connection.

use crate::connection::Pending;
use crate::error::{Error, ErrorKind, Result};
use crate::streams::for_sandbox;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

pub(super) struct Transfer {
    /// A socket, unlike a pipe, can time out and raises no SIGPIPE.
    data: UnixStream,
    reply: Pending<u64>,
    outcome: Option<Result<u64>>,
    copied: u64,
    timeout: Duration,
}

/// Bytes from a sandbox. If the request fails, so does the read that would have found the end, with a `client::Error` inside.
pub struct Download(pub(super) Transfer);

/// Bytes for a sandbox. Only `finish` tells whether the request has succeeded.
#[must_use]
pub struct Upload(pub(super) Transfer);

impl Transfer {
    pub fn start(
        timeout: Duration,
        send: impl FnOnce(BorrowedFd<'_>) -> Result<Pending<u64>>,
    ) -> Result<Self> {
        let (data, far) = UnixStream::pair()?;
        data.set_read_timeout(Some(timeout))?;
        data.set_write_timeout(Some(timeout))?;
        Ok(Self { data, reply: send(for_sandbox(far)?.as_fd())?, outcome: None, copied: 0, timeout })
    }

    /// Waits for the reply, and checks that the sandbox has copied as many bytes as we have.
    pub fn finish(&mut self) -> Result<u64> {
        let count = self.outcome.get_or_insert_with(|| self.reply.finish(Some(self.timeout))).clone()?;
        let mismatch = format!("{} bytes were passed, but the sandbox counted {count}", self.copied);
        (count == self.copied).then_some(count).ok_or_else(|| Error::new(ErrorKind::Failed, mismatch))
    }

    fn count(&mut self, result: io::Result<usize>) -> io::Result<usize> {
        match result {
            Ok(count) => self.copied += count as u64,
            Err(ref error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(io::Error::other(Error::timed_out()));
            }
            // The sandbox has closed its end, and its reply says why.
            Err(error) => return Err(self.finish().err().map_or(error, io::Error::other)),
        }
        result
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.data.read(buffer) {
            Ok(0) if !buffer.is_empty() => self.0.finish().map(|_| 0).map_err(io::Error::other),
            result => self.0.count(result),
        }
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let result = self.0.data.write(bytes);
        self.0.count(result)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Download {
    /// For a caller that polls: the socket, and the reply that follows its end, with the number of bytes.
    pub fn into_parts(self) -> (UnixStream, Pending<u64>) {
        (self.0.data, self.0.reply)
    }
}

impl Upload {
    /// As for a `Download`. Shut the socket down to end the data. The sandbox closes it before it replies.
    pub fn into_parts(self) -> (UnixStream, Pending<u64>) {
        (self.0.data, self.0.reply)
    }

    /// Ends the data, waits for the reply, and returns how many bytes there were.
    pub fn finish(mut self) -> Result<u64> {
        // A close would not do: a child that another thread is forking may hold a copy of the socket.
        let _ = self.0.data.shutdown(std::net::Shutdown::Write);
        self.0.finish()
    }
}
