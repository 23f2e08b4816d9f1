//! The open file around a socket, and the waiting that all families share.

use super::{Outgoing, Received, Socket};
use crate::base::{Sink, Source, WaitError, Watch, Watcher};
use crate::caller::UserBuffer;
use crate::checkpoint::{self, Ref, Saver};
use crate::prelude::*;
use crate::vfs::{self, ByteStream, File, FileOps, Io, Pollable, VfsCaller, VfsPath};
use abi::file::{FileKind, OpenFlags};
use abi::socket::{AF_UNIX, MessageFlags, SocketKind};
use abi::{poll::Events, signal::Signal};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub struct SocketFile {
    pub socket: Arc<dyn Socket>,
}

impl SocketFile {
    pub fn open(task: &dyn VfsCaller, socket: Arc<dyn Socket>, flags: OpenFlags) -> Arc<File> {
        let inode = vfs::detached_inode(task, FileKind::Socket);
        let number = socket.common().inode_number.get_or_init(|| inode.id().number);
        let location = VfsPath::detached(task.vfs(), inode, format!("socket:[{number}]").into());
        File::new(location, flags & OpenFlags::NONBLOCK | OpenFlags::RDWR, Box::new(Self::new(socket)))
    }

    pub(super) fn new(socket: Arc<dyn Socket>) -> Self {
        socket.common().network.open_sockets.fetch_add(1, Relaxed);
        Self { socket }
    }

    pub fn of(file: &File) -> SysResult<&Self> {
        file.downcast().or_errno(ENOTSOCK)
    }

    /// `flags`, with `DONTWAIT` if the file says so.
    pub fn flags_for(file: &File, flags: MessageFlags) -> MessageFlags {
        if file.flags().contains(OpenFlags::NONBLOCK) { flags | MessageFlags::DONTWAIT } else { flags }
    }

    fn is_stream(&self) -> bool {
        self.socket.common().kind == SocketKind::Stream
    }

    /// Repeats `attempt` while it says `EAGAIN`, for as long as the flags and the socket's timeout allow.
    pub async fn retry_while_eagain<T>(
        &self,
        task: &dyn VfsCaller,
        direction: Events,
        flags: MessageFlags,
        mut attempt: impl FnMut() -> SysResult<T> + Send,
    ) -> SysResult<T> {
        match attempt() {
            Err(EAGAIN) if !flags.contains(MessageFlags::DONTWAIT) => {}
            result => return result,
        }
        let timeout = self.timeout(direction);
        let _watch = self.watch(task, direction, task.watcher());
        let retry = || Some(attempt()).filter(|result| !matches!(result, Err(EAGAIN)));
        match task.wait_until(timeout.map(|timeout| task.deadline_after(timeout)), retry).await {
            Ok(result) => result,
            Err(WaitError::TimedOut) => err(EAGAIN),
            Err(WaitError::Interrupted) => err(if timeout.is_some() { EINTR } else { ERESTARTSYS }),
        }
    }

    /// Sends all that there is, adding to `sent`, or says why not.
    fn send_rest(&self, task: &dyn VfsCaller, message: &mut Outgoing<'_>, sent: &mut usize) -> SysResult<()> {
        loop {
            let outcome = self.socket.send(task, message);
            if let (Err(ECONNRESET), 1..) = (outcome, *sent) {
                // The next call reports it.
                self.socket.common().set_error(ECONNRESET);
            }
            *sent += outcome?;
            if !self.is_stream() || message.data.remaining() == 0 {
                return Ok(());
            }
        }
    }

    /// An error counts only if nothing was sent.
    fn finish_send(
        &self,
        task: &dyn VfsCaller,
        flags: MessageFlags,
        sent: usize,
        outcome: SysResult<()>,
    ) -> SysResult<usize> {
        let Some(error) = outcome.err().filter(|_| sent == 0) else { return Ok(sent) };
        if error == EPIPE && self.is_stream() && !flags.contains(MessageFlags::NOSIGNAL) {
            task.raise(Signal::PIPE);
        }
        Err(error)
    }

    pub async fn send(&self, task: &dyn VfsCaller, mut message: Outgoing<'_>) -> SysResult<usize> {
        let (flags, mut sent, restart) = (message.flags, 0, task.restart_block());
        if restart.progress() > 0 {
            message.data.advance(restart.progress());
            message.ancillary = Default::default();
        }
        let outcome = self
            .retry_while_eagain(task, Events::OUT, flags, || self.send_rest(task, &mut message, &mut sent))
            .await;
        // As in one call, no `SIGPIPE` comes once some bytes are sent.
        let flags = if restart.progress() > 0 { flags | MessageFlags::NOSIGNAL } else { flags };
        restart.add_progress(self.finish_send(task, flags, sent, outcome))
    }

    pub async fn receive(
        &self,
        task: &dyn VfsCaller,
        sink: &mut UserBuffer<'_>,
        flags: MessageFlags,
    ) -> SysResult<Received> {
        // No one waits for an error.
        let is_immediate = flags.contains(MessageFlags::ERRQUEUE) && self.socket.common().family != AF_UNIX;
        let flags = if is_immediate { flags | MessageFlags::DONTWAIT } else { flags };
        let enough = match flags {
            _ if !self.is_stream() || flags.intersects(MessageFlags::PEEK | MessageFlags::OOB) => 0,
            _ if flags.contains(MessageFlags::WAITALL) => sink.free_space(),
            _ => sink.free_space().min(self.socket.common().options.lock().low_water),
        };
        let earlier = task.restart_block().progress();
        sink.advance(earlier);
        let (enough, mut whole) = (enough.saturating_sub(earlier), Received::default());
        let gather = || loop {
            let part = self.socket.receive(task, sink, flags)?;
            let is_last = part.count == 0 || part.ancillary.rights.is_some();
            if part.count > 0 || whole.count == 0 {
                whole = Received { count: whole.count + part.count, ..part };
            }
            if is_last || whole.count >= enough {
                return Ok(());
            }
        };
        match self.retry_while_eagain(task, Events::IN, flags, gather).await {
            Err(error) if earlier + whole.count == 0 => return Err(error),
            // The next call reports it.
            Err(ECONNRESET) => self.socket.common().set_error(ECONNRESET),
            _ => {}
        }
        Ok(Received { count: task.restart_block().add_progress(Ok(whole.count))?, ..whole })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        self.socket.common().network.open_sockets.fetch_sub(1, Relaxed);
        self.socket.close();
    }
}

impl FileOps for SocketFile {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Stream(self)
    }

    fn as_pollable(&self) -> Option<&dyn Pollable> {
        Some(self)
    }

    fn ioctl(&self, task: &dyn VfsCaller, _file: &File, request: u32, argument: UserAddr) -> SysResult<u64> {
        match self.socket.ioctl(task, request, argument) {
            Err(ENOTTY) => self.socket.common().network.ioctl(task, request, argument),
            outcome => outcome,
        }
    }
}

impl ByteStream for SocketFile {
    fn read(&self, task: &dyn VfsCaller, file: &File, sink: &mut dyn Sink) -> SysResult<usize> {
        if sink.free_space() == 0 {
            return Ok(0);
        }
        Ok(self.socket.receive(task, sink, Self::flags_for(file, MessageFlags::empty()))?.count)
    }

    fn write(&self, task: &dyn VfsCaller, file: &File, data: &mut dyn Source) -> SysResult<usize> {
        let flags = Self::flags_for(file, MessageFlags::empty());
        let mut message = Outgoing { data, to: None, ancillary: Default::default(), flags };
        let mut sent = 0;
        let outcome = self.send_rest(task, &mut message, &mut sent);
        self.finish_send(task, flags, sent, outcome)
    }

    fn timeout(&self, direction: Events) -> Option<Duration> {
        let options = self.socket.common().options.lock();
        if direction.contains(Events::IN) { options.receive_timeout } else { options.send_timeout }
    }
}

impl Pollable for SocketFile {
    fn readiness(&self, _task: &dyn VfsCaller) -> Events {
        let mut events = self.socket.readiness();
        if self.socket.common().error.lock().is_some() {
            events |= Events::ERR;
        }
        events
    }

    fn watch(&self, _task: &dyn VfsCaller, events: Events, watcher: Arc<dyn Watcher>) -> Watch {
        self.socket.common().queue.watch(events, watcher)
    }
}
