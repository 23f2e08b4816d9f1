//! The file gofer: the only process of a sandbox that opens host paths.
//!
//! It never follows a symbolic link, opens nothing but directories and regular files, and hands over only the
//! latter. Its working directory must be its own /proc/self/fd and its umask zero: a file is first pinned by
//! an `O_PATH` descriptor and checked, and only then acted on, through that descriptor's number.

mod export;
mod modify;
mod read;
mod resolve;
mod xattr;

pub use export::{Export, Owners};

use crate::channel::Channel;
use crate::protocol::*;
use crate::wire;
use abi::errno::*;
use rustix::fs::inotify;
use rustix::thread::{CpuSet, sched_setaffinity};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Bounds the threads and descriptors that a Sentry can make the gofer hold.
const MAX_CHANNELS: usize = 128;
const STACK_SIZE: usize = 256 << 10;

type Outcome = SysResult<(Reply, Option<OwnedFd>)>;

pub struct Server {
    exports: Vec<Export>,
    /// `None` if the user has no inotify instance left. The Sentry then trusts nothing that it has cached.
    changes: Option<OwnedFd>,
    channels: AtomicUsize,
}

impl Server {
    /// An export's position is its `ExportId`.
    pub fn new(exports: Vec<Export>) -> Self {
        let changes = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK).ok();
        Self { exports, changes, channels: AtomicUsize::new(0) }
    }

    /// Serves the Sentry at the other end of `control` until that closes it.
    pub fn serve(&'static self, control: BorrowedFd<'_>) -> SysResult<()> {
        let roots = self.exports.iter().map(|export| self.describe(&export.open_root()?, true));
        let greeting = Greeting { roots: roots.collect::<SysResult<_>>()? };
        let mut connection =
            wire::send(control, &greeting, self.changes.as_ref().map(AsFd::as_fd).as_slice());
        while connection.is_ok() {
            connection =
                wire::receive(control).and_then(|(Connect { cpu }, _)| match self.start_channel(cpu) {
                    Ok(parts) => wire::send(control, &true, &parts.each_ref().map(AsFd::as_fd)),
                    Err(_) => wire::send(control, &false, &[]),
                });
        }
        Ok(())
    }

    fn start_channel(&'static self, cpu: usize) -> SysResult<[OwnedFd; 3]> {
        if self.channels.load(Relaxed) >= MAX_CHANNELS || cpu >= CpuSet::MAX_CPU {
            return Err(EAGAIN);
        }
        let (mut channel, far_end) = Channel::new()?;
        std::thread::Builder::new().stack_size(STACK_SIZE).spawn(move || {
            let mut cores = CpuSet::new();
            cores.set(cpu);
            // On a core that this process may not use, the channel is only slower.
            let _ = sched_setaffinity(None, &cores);
            while self.answer(&mut channel).is_ok() {}
            self.channels.fetch_sub(1, Relaxed);
        })?;
        self.channels.fetch_add(1, Relaxed);
        Ok(far_end)
    }

    fn answer(&self, channel: &mut Channel) -> SysResult<()> {
        let ((unwanted_watches, request), fd) = channel.receive::<(Vec<WatchId>, Request)>()?;
        if let Some(changes) = &self.changes {
            for watch in unwanted_watches {
                // The host removes the watch of a deleted directory by itself.
                let _ = inotify::remove_watch(changes, watch);
            }
        }
        match self.perform(request, fd) {
            Ok((reply, fd)) => channel.send(&Ok::<_, i32>(reply), fd.as_ref().map(AsFd::as_fd)),
            Err(error) => channel.send(&Err::<Reply, _>(error.raw()), None),
        }
    }

    fn perform(&self, Request { place, operation }: Request, fd: Option<OwnedFd>) -> Outcome {
        let file = self.resolve(&place, fd)?;
        let done = |()| Reply::Done;
        let reply = match operation {
            Operation::Open { write } => return Ok((Reply::Done, Some(file.open(write)?))),
            Operation::Create { name, file: new, access } => return self.create(&file, &name, &new, access),
            Operation::Inspect { watch } => self.describe(&file, watch).map(Reply::Found),
            Operation::Walk { names, watch } => self.walk(file, &names, watch),
            Operation::List { cursor, watch } => self.list(&file, cursor, watch),
            Operation::Link { directory, name } => {
                file.link(&self.resolve(&directory, None)?, &name).map(done)
            }
            Operation::Remove { name, directory } => file.remove(&name, directory).map(done),
            Operation::Rename { name, to, new_name, mode } => {
                file.rename(&name, &self.resolve(&to, None)?, &new_name, mode).map(done)
            }
            Operation::Change(change) => self.describe(&file.change(&change)?, false).map(Reply::Found),
            Operation::SyncDirectory => file.sync_directory().map(done),
            Operation::MeasureSpace => file.measure_space().map(Reply::Space),
            Operation::GetXattr { name } => file.get_xattr(&name).map(Reply::Bytes),
            Operation::SetXattr { name, value, flags } => file.set_xattr(&name, &value, flags).map(done),
            Operation::ListXattrs => file.list_xattrs().map(Reply::Bytes),
            Operation::RemoveXattr { name } => file.remove_xattr(&name).map(done),
        };
        Ok((reply?, None))
    }
}
