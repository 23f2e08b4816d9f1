//! Operations on a sandbox's files.

use super::Client;
use crate::bytes::Bytes;
use crate::connection::Pending;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{DirEntry, DirectoryPage, FileInfo, FileOperation, FileRequest, Request};
use crate::streams::for_sandbox;
use serde::de::DeserializeOwned;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

/// A page is empty if all its entries were just removed. Endless ones would keep an iterator from ever returning.
const MAX_EMPTY_PAGES: usize = 16;

const CHUNK_SIZE: usize = 64 << 10;

/// A sandbox's files, as one of its users sees them. A failure has the kind `Io`, and the error number that a process
/// would have got.
#[derive(Clone, Copy)]
pub struct Files<'a> {
    client: &'a Client,
    user: Option<(u32, u32)>,
}

impl Client {
    /// As the user that a new process runs as.
    pub fn files(&self) -> Files<'_> {
        Files { client: self, user: None }
    }

    pub fn files_as(&self, uid: u32, gid: u32) -> Files<'_> {
        Files { client: self, user: Some((uid, gid)) }
    }
}

impl Files<'_> {
    fn send<T>(&self, path: Bytes, operation: FileOperation, fds: &[BorrowedFd<'_>]) -> Result<Pending<T>> {
        self.client.send(&Request::File(FileRequest { path, operation, user: self.user }), fds)
    }

    fn call<T: DeserializeOwned>(&self, path: Bytes, operation: FileOperation) -> Result<T> {
        self.send(path, operation, &[])?.finish(Some(self.client.timeout))
    }

    /// Starts a read or a write, and returns our end of its data. A socket, unlike a pipe, can time out and raises no
    /// SIGPIPE.
    fn transfer(&self, path: Bytes, operation: FileOperation) -> Result<(UnixStream, Pending<u64>)> {
        let (own, far) = UnixStream::pair()?;
        own.set_read_timeout(Some(self.client.timeout))?;
        own.set_write_timeout(Some(self.client.timeout))?;
        Ok((own, self.send(path, operation, &[for_sandbox(far)?.as_fd()])?))
    }

    /// Checks that the sandbox has copied as many bytes as we have.
    fn finish(&self, reply: Pending<u64>, copied: u64) -> Result<u64> {
        let count = reply.finish(Some(self.client.timeout))?;
        let mismatch = || {
            Error::new(
                ErrorKind::Failed,
                format!("{copied} bytes were passed, but the sandbox counted {count}"),
            )
        };
        (count == copied).then_some(count).ok_or_else(mismatch)
    }

    /// Copies the bytes of a regular file that lie in `range` to `sink`, and returns how many there were. A guest chooses
    /// a file's size, so give the range an end that `sink` can bear.
    pub fn read(&self, path: impl Into<Bytes>, range: Range<u64>, mut sink: impl Write) -> Result<u64> {
        let limit = range.end.saturating_sub(range.start);
        let (data, reply) = self.transfer(path.into(), FileOperation::Read { offset: range.start, limit })?;
        let (mut data, mut buffer, mut copied) = (data.take(limit), vec![0; CHUNK_SIZE], 0);
        loop {
            match data.read(&mut buffer) {
                Ok(0) => return self.finish(reply, copied),
                Ok(count) => {
                    sink.write_all(&buffer[..count])?;
                    copied += count as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(Error::timed_out()),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Replaces the contents of a regular file with `source`. A new file gets `mode`, less the umask. If this fails, the
    /// file may have a part of the new contents.
    pub fn write(&self, path: impl Into<Bytes>, mode: u32, source: impl Read) -> Result<u64> {
        self.upload(path.into(), FileOperation::Write { mode, append: false }, source)
    }

    /// Like `write`, but keeps what the file has.
    pub fn append(&self, path: impl Into<Bytes>, mode: u32, source: impl Read) -> Result<u64> {
        self.upload(path.into(), FileOperation::Write { mode, append: true }, source)
    }

    fn upload(&self, path: Bytes, operation: FileOperation, mut source: impl Read) -> Result<u64> {
        let (mut data, reply) = self.transfer(path, operation)?;
        let (mut buffer, mut copied) = (vec![0; CHUNK_SIZE], 0);
        loop {
            let count = match source.read(&mut buffer) {
                Ok(0) => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                count => count?,
            };
            copied += count as u64;
            match data.write_all(&buffer[..count]) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(Error::timed_out()),
                // The sandbox has stopped reading, and its reply says why.
                Err(_) => break,
            }
        }
        // A close would not do: a child that another thread is forking may hold a copy of the socket.
        let _ = data.shutdown(std::net::Shutdown::Write);
        self.finish(reply, copied)
    }

    /// Follows a symbolic link.
    pub fn stat(&self, path: impl Into<Bytes>) -> Result<FileInfo> {
        self.call(path.into(), FileOperation::Stat { follow: true })
    }

    pub fn lstat(&self, path: impl Into<Bytes>) -> Result<FileInfo> {
        self.call(path.into(), FileOperation::Stat { follow: false })
    }

    /// A directory's entries, in the order of their names. It fetches them a page at a time, and ends after an error. A
    /// guest chooses how many there are.
    pub fn list(&self, path: impl Into<Bytes>) -> impl Iterator<Item = Result<DirEntry>> {
        let (path, mut after) = (path.into(), Some(Bytes::default()));
        let mut empty_pages = 0;
        let next_page = move || {
            Some(match self.call(path.clone(), FileOperation::List { after: after.take()? }) {
                Ok(DirectoryPage { entries, next: Some(_) })
                    if entries.is_empty() && empty_pages == MAX_EMPTY_PAGES =>
                {
                    vec![Err(Error::new(ErrorKind::Failed, "the listing makes no progress"))]
                }
                Ok(DirectoryPage { entries, next }) => {
                    empty_pages = if entries.is_empty() { empty_pages + 1 } else { 0 };
                    after = next;
                    entries.into_iter().map(Ok).collect()
                }
                Err(error) => vec![Err(error)],
            })
        };
        std::iter::from_fn(next_page).flatten()
    }

    /// The directory gets `mode`, less the umask. Its parent must exist.
    pub fn mkdir(&self, path: impl Into<Bytes>, mode: u32) -> Result<()> {
        self.call(path.into(), FileOperation::Mkdir { mode })
    }

    /// Removes a file or an empty directory.
    pub fn remove(&self, path: impl Into<Bytes>) -> Result<()> {
        self.call(path.into(), FileOperation::Remove)
    }

    /// Replaces `to` if it exists.
    pub fn rename(&self, from: impl Into<Bytes>, to: impl Into<Bytes>) -> Result<()> {
        self.call(from.into(), FileOperation::Rename { to: to.into() })
    }
}
