//! Operations on a sandbox's files.

use super::Client;
use super::transfer::{Download, Transfer, Upload};
use crate::bytes::Bytes;
use crate::connection::Pending;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{EventStream, WatchEvent};
use crate::protocol::{
    DirEntry, DirectoryPage, Extraction, FileInfo, FileOperation, FileRequest, FileRoot, NewMount, Request,
};
use serde::de::DeserializeOwned;
use std::io::{self, BufReader, Read, Write};
use std::ops::Range;
use std::os::fd::BorrowedFd;

/// A page is empty if all its entries were just removed. Endless ones would keep an iterator from ever returning.
const MAX_EMPTY_PAGES: usize = 16;

const CHUNK_SIZE: usize = 64 << 10;

/// A sandbox's files, as one of its users sees them. A failure has the kind `Io`, and the error number that a process
/// would have got.
#[derive(Clone, Copy)]
pub struct Files<'a> {
    client: &'a Client,
    user: Option<(u32, u32)>,
    privileged: bool,
    root: Option<FileRoot>,
    xattrs: Option<&'a str>,
}

impl Client {
    /// As the user that a new process runs as.
    pub fn files(&self) -> Files<'_> {
        Files { client: self, user: None, privileged: false, root: None, xattrs: None }
    }

    pub fn files_as(&self, uid: u32, gid: u32) -> Files<'_> {
        Files { user: Some((uid, gid)), ..self.files() }
    }
}

impl<'a> Files<'a> {
    /// The same user, with every capability of the guest's kernel.
    pub fn privileged(self) -> Self {
        Self { privileged: true, ..self }
    }

    /// Resolves paths in another tree than the one that processes see.
    pub fn in_root(self, root: FileRoot) -> Self {
        Self { root: Some(root), ..self }
    }

    /// Has `stat`, `lstat` and `list` give the extended attributes whose names start with `prefix`.
    pub fn with_xattrs(self, prefix: &'a str) -> Self {
        Self { xattrs: Some(prefix), ..self }
    }

    fn request(&self, path: Bytes, operation: FileOperation) -> Request {
        let Self { user, privileged, root, xattrs, .. } = *self;
        Request::File(FileRequest { path, operation, user, privileged, root, xattrs: xattrs.map(Into::into) })
    }

    fn send<T>(&self, path: Bytes, operation: FileOperation, fds: &[BorrowedFd<'_>]) -> Result<Pending<T>> {
        self.client.send(&self.request(path, operation), fds)
    }

    fn call<T: DeserializeOwned>(&self, path: Bytes, operation: FileOperation) -> Result<T> {
        self.send(path, operation, &[])?.finish(Some(self.client.timeout))
    }

    fn transfer(&self, path: Bytes, operation: FileOperation) -> Result<Transfer> {
        Transfer::start(self.client.timeout, |data| self.send(path, operation, &[data]))
    }

    /// Copies the bytes of a regular file that lie in `range` to `sink`, and returns how many there were. A guest chooses
    /// a file's size, so give the range an end that `sink` can bear.
    pub fn read(&self, path: impl Into<Bytes>, range: Range<u64>, mut sink: impl Write) -> Result<u64> {
        let limit = range.end.saturating_sub(range.start);
        let mut data = self.download(path, range)?;
        io::copy(&mut BufReader::with_capacity(CHUNK_SIZE, (&mut data).take(limit)), &mut sink)?;
        data.0.finish()
    }

    /// Like `read`, as a reader.
    pub fn download(&self, path: impl Into<Bytes>, range: Range<u64>) -> Result<Download> {
        let limit = range.end.saturating_sub(range.start);
        self.transfer(path.into(), FileOperation::Read { offset: range.start, limit }).map(Download)
    }

    /// Like `write`, as a writer.
    pub fn create(&self, path: impl Into<Bytes>, mode: u32) -> Result<Upload> {
        self.transfer(path.into(), FileOperation::Write { mode, append: false }).map(Upload)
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

    fn upload(&self, path: Bytes, operation: FileOperation, source: impl Read) -> Result<u64> {
        let mut data = Upload(self.transfer(path, operation)?);
        io::copy(&mut BufReader::with_capacity(CHUNK_SIZE, source), &mut data)?;
        data.finish()
    }

    /// A file or a tree as a tar stream, in which it is called `name`. With an empty name, the stream has a directory's
    /// contents alone. `follow` is for a link at `path` itself. A guest chooses all that is in the stream.
    pub fn archive(&self, path: impl Into<Bytes>, name: impl Into<Bytes>, follow: bool) -> Result<Download> {
        self.transfer(path.into(), FileOperation::Archive { name: name.into(), follow }).map(Download)
    }

    /// Extracts in a directory the tar stream that is written to the result. If this fails, some files may be in place.
    pub fn extract(&self, directory: impl Into<Bytes>, how: Extraction) -> Result<Upload> {
        self.transfer(directory.into(), FileOperation::Extract(how)).map(Upload)
    }

    /// What has changed in the copy-on-write layer that is mounted at `path`, as an uncompressed OCI layer. It needs
    /// `CAP_DAC_READ_SEARCH`. Freeze the sandbox first if processes still run.
    pub fn changes(&self, path: impl Into<Bytes>) -> Result<Download> {
        self.transfer(path.into(), FileOperation::Changes).map(Download)
    }

    /// Mounts the one file or directory at the top of the tar stream that is written to the result. It needs
    /// `CAP_SYS_ADMIN`. The mount point is made if need be, and is not among the `changes`. Mount before processes run: what
    /// they change meanwhile would be left out too.
    pub fn mount(&self, path: impl Into<Bytes>, how: NewMount) -> Result<Upload> {
        self.transfer(path.into(), FileOperation::Mount(how)).map(Upload)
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

    /// Removes a file, or a directory with all that is in it. It follows no link, and stops at the first error.
    pub fn remove_all(&self, path: impl Into<Bytes>) -> Result<()> {
        self.call(path.into(), FileOperation::RemoveAll)
    }

    /// As realpath(3).
    pub fn real_path(&self, path: impl Into<Bytes>) -> Result<Bytes> {
        self.call(path.into(), FileOperation::RealPath)
    }

    pub fn chown(&self, path: impl Into<Bytes>, uid: u32, gid: u32) -> Result<()> {
        self.call(path.into(), FileOperation::Chown { uid, gid })
    }

    /// Without a value, it removes the attribute.
    pub fn set_xattr(
        &self,
        path: impl Into<Bytes>,
        name: impl Into<Bytes>,
        value: Option<Bytes>,
    ) -> Result<()> {
        self.call(path.into(), FileOperation::SetXattr { name: name.into(), value })
    }

    /// Watches a directory, and with `recursive` those below it, new ones included. A snapshot does not have the watch.
    pub fn watch(&self, path: impl Into<Bytes>, recursive: bool) -> Result<EventStream<WatchEvent>> {
        let request = self.request(path.into(), FileOperation::Watch { recursive });
        Ok(EventStream::new(self.client.call_with_socket::<()>(&request)?.1, WatchEvent::decode))
    }

    /// Replaces `to` if it exists.
    pub fn rename(&self, from: impl Into<Bytes>, to: impl Into<Bytes>) -> Result<()> {
        self.call(from.into(), FileOperation::Rename { to: to.into() })
    }
}
