//! Watches a directory, or a tree, for a client. Events wait here until the client asks for them.

use super::files::{next_entry, yield_now};
use super::peer::Peer;
use crate::base::{Charge, Notify};
use crate::kernel::prelude::*;
use crate::vfs::inotify::{Inotify, MAX_EVENTS};
use crate::vfs::{self, File};
use abi::file::{FileKind, InotifyMask, OpenFlags};
use abi::poll::Events;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use zerocopy::FromBytes;

/// A client's byte that asks for events once there are any. Any other asks for those that there are now.
const WAIT: u8 = 1;

/// The kinds of events, but for those of `KINDS`.
const END_OF_BATCH: u8 = 0;
const CREATE: u8 = 1;
const OVERFLOW: u8 = 7;
const KINDS: [(InotifyMask, u8); 6] = [
    (InotifyMask::CREATE, CREATE),
    (InotifyMask::MODIFY, 2),
    (InotifyMask::ATTRIB, 3),
    (InotifyMask::DELETE.union(InotifyMask::DELETE_SELF), 4),
    (InotifyMask::MOVED_FROM.union(InotifyMask::MOVE_SELF), 5),
    (InotifyMask::MOVED_TO, 6),
];

const PATH_MAX: usize = 4096;
/// What a path costs to keep, besides its bytes.
const PATH_COST: u64 = 64;

struct TreeWatch {
    /// Its working directory is the top of the tree.
    task: Arc<Task>,
    inotify: Arc<File>,
    is_recursive: bool,
    /// The path of each watch descriptor, from the top.
    directories: BTreeMap<i32, (Vec<u8>, Charge)>,
    events: Vec<(u8, Vec<u8>)>,
    events_charge: Charge,
}

/// Returns once the watch is in place. It lasts until the client closes `socket`.
pub async fn start(task: Arc<Task>, path: &[u8], is_recursive: bool, socket: OwnedFd) -> SysResult<()> {
    task.fs().change_directory(&*task, vfs::resolve(&*task, Fd::CWD, path, vfs::Lookup::empty())?)?;
    let inotify = File::anonymous(&*task, "anon_inode:inotify", OpenFlags::NONBLOCK, Inotify::new(&*task)?);
    let (directories, events, events_charge) = (BTreeMap::new(), Vec::new(), task.budget().open());
    let mut watch = TreeWatch { task, inotify, is_recursive, directories, events, events_charge };
    watch.add_tree(Vec::new(), false).await?;
    let notify = Arc::new(Notify::default());
    let peer = Peer::new(socket, Events::IN | Events::OUT, &notify)?;
    platform::runtime::spawn(watch.serve(peer, notify));
    Ok(())
}

fn join(directory: &[u8], name: &[u8]) -> Vec<u8> {
    let separator: &[u8] = if directory.is_empty() || name.is_empty() { b"" } else { b"/" };
    [directory, separator, name].concat()
}

impl TreeWatch {
    fn inotify(&self) -> SysResult<&Inotify> {
        self.inotify.downcast().ok_or(EINVAL)
    }

    async fn add_directory(&mut self, path: &[u8]) -> SysResult<Arc<File>> {
        let (task, flags) = (&*self.task, OpenFlags::DIRECTORY | OpenFlags::NOFOLLOW);
        if path.len() >= PATH_MAX {
            return Err(ENAMETOOLONG);
        }
        let file = vfs::open(task, Fd::CWD, &join(b".", path), flags, 0).await?;
        let charge = task.budget().charge(PATH_COST + path.len() as u64).ok_or(ENOMEM)?;
        let (inode, mask) = (file.location.inode(), KINDS.into_iter().map(|(mask, _)| mask).collect());
        inode.prepare_for_watch()?;
        let descriptor = self.inotify()?.add_watch(inode, mask)?;
        inode.report_outside_changes(&task.kernel.vfs.watches);
        self.directories.insert(descriptor, (path.into(), charge));
        Ok(file)
    }

    /// In a directory that `is_new`, files may have been made before the watch was, so each one is reported.
    async fn add_tree(&mut self, top: Vec<u8>, is_new: bool) -> SysResult<()> {
        let mut open = vec![(self.add_directory(&top).await?, top)];
        while let Some((directory, parent)) = open.last().filter(|_| self.is_recursive) {
            // Generated file systems raise no events.
            let is_stored = directory.location.mount().fs().is_stored();
            let entry = if is_stored { next_entry(&self.task, directory)? } else { None };
            let Some((name, kind)) = entry else {
                open.pop();
                continue;
            };
            let path = join(parent, &name);
            if is_new {
                self.push(CREATE, path.clone());
            }
            if kind == FileKind::Directory {
                match self.add_directory(&path).await {
                    Err(error) if is_out_of_reach(error) => {}
                    directory => open.push((directory?, path)),
                }
                yield_now().await;
            }
        }
        Ok(())
    }

    fn remove_tree(&mut self, top: &[u8]) {
        let is_inside = |path: &[u8]| path.strip_prefix(top).is_some_and(|it| matches!(it, [] | [b'/', ..]));
        for (descriptor, _) in self.directories.iter().filter(|(_, (path, _))| is_inside(path)) {
            // It may have ended already. Either way `IN_IGNORED` follows.
            let _ = self.inotify().and_then(|inotify| inotify.remove_watch(*descriptor));
        }
    }

    /// As in inotify, an event that equals the one before it is left out.
    fn push(&mut self, kind: u8, path: Vec<u8>) {
        let event = (kind, path);
        if self.events.last().is_some_and(|last| *last == event || last.0 == OVERFLOW) {
            return;
        }
        let cost = self.events_charge.bytes() + PATH_COST + event.1.len() as u64;
        let has_room = self.events.len() < MAX_EVENTS && self.events_charge.resize(cost);
        self.events.push(if has_room { event } else { (OVERFLOW, Vec::new()) });
    }

    async fn handle(&mut self, descriptor: i32, mask: InotifyMask, name: &[u8]) {
        if mask.contains(InotifyMask::Q_OVERFLOW) {
            return self.push(OVERFLOW, Vec::new());
        }
        if mask.contains(InotifyMask::IGNORED) {
            return drop(self.directories.remove(&descriptor));
        }
        // What befalls a directory below the top is reported by its parent.
        let directory = self.directories.get(&descriptor).filter(|it| it.0.is_empty() || !name.is_empty());
        let kind = KINDS.into_iter().find(|(bits, _)| mask.intersects(*bits));
        let (Some((directory, _)), Some((_, kind))) = (directory, kind) else { return };
        let path = join(directory, name);
        self.push(kind, path.clone());
        if !self.is_recursive || !mask.contains(InotifyMask::ISDIR) {
            return;
        }
        if mask.contains(InotifyMask::MOVED_FROM) {
            self.remove_tree(&path);
        } else if mask.intersects(InotifyMask::CREATE | InotifyMask::MOVED_TO)
            && self.add_tree(path, kind == CREATE).await.is_err_and(|error| !is_out_of_reach(error))
        {
            self.push(OVERFLOW, Vec::new());
        }
    }

    /// Handles the events that inotify has now. False if there were none.
    async fn collect(&mut self) -> bool {
        let mut bytes = vec![0; self.inotify().map_or(0, Inotify::queued_bytes)];
        let count = self.inotify.try_read(&*self.task, None, &mut &mut bytes[..]).unwrap_or(0);
        let mut rest = &bytes[..count];
        while let Ok(([descriptor, mask, _, length], after)) = <[u32; 4]>::read_from_prefix(rest)
            && let Some((padded, after)) = after.split_at_checked(length as usize)
        {
            let name = padded.split(|byte| *byte == 0).next().unwrap_or_default();
            self.handle(descriptor as i32, InotifyMask::from_bits_truncate(mask), name).await;
            rest = after;
        }
        count > 0
    }

    async fn serve(mut self, mut peer: Peer, notify: Arc<Notify>) {
        let _watch = self.inotify.watch(&*self.task, Events::READABLE, notify.clone());
        let mut request = None;
        while peer.flush() {
            if request.is_none() && peer.is_flushed() {
                let mut byte = [0];
                match peer.read(&mut byte) {
                    Ok(1..) => request = Some(byte[0]),
                    Err(EAGAIN) => {}
                    _ => return,
                }
            }
            // After the request has been read, so that the answer has all that came before it.
            let has_collected = self.collect().await;
            if request.take_if(|request| *request != WAIT || !self.events.is_empty()).is_some() {
                std::mem::take(&mut self.events).iter().for_each(|(kind, path)| peer.push(*kind, path));
                peer.push(END_OF_BATCH, &[]);
                self.events_charge = self.task.budget().open();
            } else if has_collected {
                yield_now().await;
            } else {
                notify.notified().await;
            }
        }
    }
}

/// A directory has gone or been replaced since it was listed, or the user may not read it.
fn is_out_of_reach(error: Errno) -> bool {
    matches!(error, ENOENT | ENOTDIR | ELOOP | EACCES)
}
