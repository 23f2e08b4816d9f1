//! Looking up, listing and changing the names in a host directory.

use super::node::{Entries, Entry, Name, Node};
use super::validity::Validity;
use crate::prelude::*;
use crate::vfs::{DirEntry, Directory, Inode, NewNode, Permissions, RenameMode, SharedSockets, VfsCaller};
use abi::file::FileKind;
use gofer_protocol::files::{self, Access, FileInfo, MAX_STEPS, NewFile, Operation, Reply};
use platform::sync::MutexGuard;
use std::any::Any;
use std::os::fd::OwnedFd;

fn as_node(inode: &Arc<dyn Inode>) -> SysResult<&Node> {
    (&**inode as &dyn Any).downcast_ref().or_errno(EXDEV)
}

impl Entries {
    /// Lists the directory from the cache, if that knows all of it.
    fn list(&mut self) -> Option<Arc<[DirEntry]>> {
        if self.completeness != Validity::WATCHED {
            return None;
        }
        self.used = true;
        if self.listing.is_none() && self.by_name.values().all(|entry| entry.validity == Validity::WATCHED) {
            let present =
                self.by_name.iter().filter_map(|(name, entry)| Some(entry.node.as_ref()?.listed_as(name)));
            self.listing = Some(sorted(present.collect()));
        }
        self.listing.clone()
    }
}

/// A hash table's order would differ from run to run.
fn sorted(mut listing: Vec<DirEntry>) -> Arc<[DirEntry]> {
    listing.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    listing.into()
}

impl Node {
    fn entries(&self) -> SysResult<MutexGuard<'_, Entries>> {
        Ok(self.entries.as_ref().or_errno(ENOTDIR)?.lock())
    }

    fn listed_as(&self, name: &[u8]) -> DirEntry {
        DirEntry { name: name.into(), number: self.id.number, kind: self.kind }
    }

    fn find(&self, name: &[u8], ahead: &[u8]) -> SysResult<Arc<Node>> {
        let mut entries = self.entries()?;
        entries.used = true;
        match entries.by_name.get_key_value(name) {
            Some((name, entry)) if entry.validity.is_valid() => {
                let node = entry.node.clone().or_errno(ENOENT)?;
                let mut state = node.state.lock();
                // The node's cached name belongs to another hard link.
                if matches!(state.name, Name::Lost) {
                    state.name = Name::In(self.arc(), name.clone());
                }
                drop(state);
                return Ok(node);
            }
            None if entries.completeness.is_valid() => return err(ENOENT),
            _ => drop(entries),
        }
        let result = self.walk(name, ahead);
        self.note_lookup(result.as_ref());
        result
    }

    /// Asks the gofer for `name`, and also caches the rest of the path, which is `ahead`.
    pub(super) fn walk(&self, name: &[u8], ahead: &[u8]) -> SysResult<Arc<Node>> {
        let further = ahead.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
        let names: Vec<_> =
            [name].into_iter().chain(further.take_while(|name| *name != b"..")).take(MAX_STEPS).collect();
        let sequence = self.files().event_sequence();
        let reply =
            self.call(|| Ok(Operation::Walk { names: names.join(&b'/'), watch: self.watch().is_none() }))?;
        let Reply::Walked { start, steps, error } = reply.0 else { return err(EIO) };
        let error = error.map(Errno::from_raw);

        let mut update = self.files().begin_update(sequence);
        let mut directory = self.arc();
        update.set_attributes(&directory, &start, None);
        let mut first = None;
        for (name, found) in names.iter().zip(&steps) {
            directory = update.set_present(&directory, name, found)?;
            first.get_or_insert_with(|| directory.clone());
        }
        if let (Some(ENOENT), Some(name)) = (error, names.get(steps.len())) {
            update.set_absent(&directory, name);
        }
        first.or_errno(error.unwrap_or(EIO))
    }

    pub(super) fn fetch_listing(&self) -> SysResult<Arc<[DirEntry]>> {
        let sequence = self.files().event_sequence();
        let (mut listing, mut cursor) = (Vec::new(), 0);
        self.entries()?.lookups = 0;
        loop {
            let reply = self.ask(Operation::List { cursor, watch: self.watch().is_none() })?;
            let Reply::Listed { directory, entries: page, next } = reply else { return err(EIO) };
            let mut update = self.files().begin_update(sequence);
            update.set_attributes(&self.arc(), &directory, None);
            for (name, found) in &page {
                listing.push(update.set_present(self, name, found)?.listed_as(name));
            }
            if let Some(next) = next {
                cursor = next;
                continue;
            }
            let listing = sorted(listing);
            let mut entries = self.entries()?;
            // Eviction between two pages would have dropped the first.
            let has_all =
                cursor == 0 || listing.iter().all(|entry| entries.by_name.contains_key(&*entry.name));
            if has_all && update.covers(self, entries.watch, None) {
                entries.completeness = Validity::WATCHED;
                let is_listed =
                    |name: &[u8]| listing.binary_search_by(|entry| (*entry.name).cmp(name)).is_ok();
                let unlisted = entries.by_name.iter().filter(|(name, entry)| {
                    (entry.node.is_none() || entry.validity != Validity::WATCHED) && !is_listed(name)
                });
                let unlisted: Vec<_> = unlisted.map(|(name, _)| name.clone()).collect();
                drop(entries);
                for name in unlisted {
                    update.set_absent(self, &name);
                }
                let mut entries = self.entries()?;
                let is_present = |entry: &Entry| entry.node.is_some() && entry.validity == Validity::WATCHED;
                if entries.by_name.len() == listing.len() && entries.by_name.values().all(is_present) {
                    entries.listing = Some(listing.clone());
                }
            }
            return Ok(listing);
        }
    }

    fn make(&self, name: &[u8], file: NewFile, permissions: Permissions) -> SysResult<Arc<dyn Inode>> {
        let (node, fd) = self.make_with_descriptor(name, file, permissions)?;
        if let Some(fd) = fd {
            node.keep_for_first_open(fd);
        }
        Ok(node)
    }

    fn make_with_descriptor(
        &self,
        name: &[u8],
        file: NewFile,
        permissions: Permissions,
    ) -> SysResult<(Arc<Node>, Option<OwnedFd>)> {
        let access = Access { mode: permissions.mode, uid: permissions.uid, gid: permissions.gid };
        let is_named = !matches!(file, NewFile::Unnamed);
        let sequence = self.files().event_sequence();
        self.hiding_attrib_events(name, || {
            let (reply, fd) =
                self.call(|| Ok(Operation::Create { name: name.into(), file: file.clone(), access }))?;
            let Reply::Created { file: found, empty } = reply else { return err(EIO) };
            Ok((self.record_creation(sequence, is_named.then_some(name), &found, empty)?, fd))
        })
    }

    fn record_creation(
        &self,
        sequence: u64,
        name: Option<&[u8]>,
        found: &FileInfo,
        empty: bool,
    ) -> SysResult<Arc<Node>> {
        let mut update = self.files().begin_update(sequence);
        // Whatever had this number before is gone, even if it was born in the same tick.
        let previous = self.tree.nodes.lock().get(&found.status.identity).and_then(Weak::upgrade);
        if let Some(previous) = previous.filter(|node| matches!(node.state.lock().name, Name::Lost)) {
            previous.retire();
        }
        let Some(name) = name else {
            let node = self.tree.node_for(found)?;
            update.set_attributes(&node, found, None);
            return Ok(node);
        };
        let node = update.set_present(self, name, found)?;
        if empty || node.kind == FileKind::Regular {
            self.pass_on_lack_of_acls(&node);
        }
        if empty && update.covers(&node, node.watch(), None) {
            node.entries()?.completeness = Validity::WATCHED;
        }
        self.state.lock().content_validity = Validity::NONE;
        Ok(node)
    }

    fn remove(&self, name: &[u8], directory: bool) -> SysResult<()> {
        let sequence = self.files().event_sequence();
        self.ask(Operation::Remove { name: name.into(), directory })?;
        if let Some(node) = self.files().begin_update(sequence).set_absent(self, name) {
            node.count_unlink();
        }
        self.state.lock().content_validity = Validity::NONE;
        Ok(())
    }

    fn count_unlink(&self) {
        let status = &mut self.state.lock().status;
        status.links = if self.kind == FileKind::Directory { 0 } else { status.links.saturating_sub(1) };
    }

    fn cached(&self, name: &[u8]) -> Option<Arc<Node>> {
        self.entries().ok()?.by_name.get(name).filter(|entry| entry.validity != Validity::NONE)?.node.clone()
    }
}

impl SharedSockets for Node {
    fn bind(&self, name: &[u8], permissions: Permissions) -> SysResult<(Arc<dyn Inode>, OwnedFd)> {
        let (node, channel) = self.make_with_descriptor(name, NewFile::BoundSocket, permissions)?;
        Ok((node, channel.or_errno(ENFILE)?))
    }

    fn connect(&self, uid: Uid, gid: Gid) -> SysResult<OwnedFd> {
        self.call(|| Ok(Operation::Connect(files::Peer { uid, gid })))?.1.or_errno(ENFILE)
    }
}

impl Directory for Node {
    fn lookup(&self, _task: &dyn VfsCaller, name: &[u8], ahead: &[u8]) -> SysResult<Arc<dyn Inode>> {
        Ok(self.find(name, ahead)?)
    }

    fn list(&self, _task: &dyn VfsCaller) -> SysResult<Arc<[DirEntry]>> {
        let mut entries = self.entries()?;
        if std::mem::take(&mut entries.is_prefetched) {
            self.files().prefetch_budgets.listings.note_hit();
        }
        let cached = entries.list();
        drop(entries);
        cached.map_or_else(|| self.fetch_listing(), Ok)
    }

    fn cached_listing(&self) -> Option<Arc<[DirEntry]>> {
        self.entries().ok()?.listing.clone()
    }

    fn create(&self, name: &[u8], node: NewNode<'_>, permissions: Permissions) -> SysResult<Arc<dyn Inode>> {
        let file = match node {
            NewNode::Regular => NewFile::Regular,
            NewNode::Directory => NewFile::Directory,
            NewNode::Symlink(target) => NewFile::Symlink(target.into()),
            NewNode::Special(FileKind::Fifo, _) => NewFile::Fifo,
            NewNode::Special(FileKind::Socket, _) => NewFile::Socket,
            NewNode::Special(..) => return err(EPERM),
        };
        let result = self.make(name, file, permissions);
        if matches!(result, Err(EEXIST)) {
            // A host process created the name first, and the caller will look the name up again.
            self.files().apply_changes();
        }
        result
    }

    fn create_unnamed(&self, permissions: Permissions) -> SysResult<Arc<dyn Inode>> {
        self.make(b"", NewFile::Unnamed, permissions)
    }

    fn link(&self, name: &[u8], inode: &Arc<dyn Inode>) -> SysResult<()> {
        let node = as_node(inode)?.arc();
        let sequence = self.files().event_sequence();
        match node.call(|| Ok(Operation::Link { directory: self.file_ref()?, name: name.into() }))?.0 {
            Reply::Unreported => drop(self.walk(name, b"")),
            _ => drop(self.files().begin_update(sequence).set_name(self, name, &node, false)?),
        }
        self.state.lock().content_validity = Validity::NONE;
        let mut state = node.state.lock();
        state.status.links = state.status.links.saturating_add(1);
        state.invalidate();
        Ok(())
    }

    fn unlink(&self, name: &[u8]) -> SysResult<()> {
        self.remove(name, false)
    }

    fn remove_directory(&self, name: &[u8]) -> SysResult<()> {
        self.remove(name, true)
    }

    fn rename(&self, name: &[u8], to: &Arc<dyn Inode>, new_name: &[u8], mode: RenameMode) -> SysResult<()> {
        let (to, files) = (as_node(to)?, self.files());
        let mode = match mode {
            RenameMode::Replace => files::RenameMode::Replace,
            RenameMode::NoReplace => files::RenameMode::NoReplace,
            RenameMode::Exchange => files::RenameMode::Exchange,
        };
        let renaming = files.renaming.lock();
        files.apply_changes();
        let sequence = files.event_sequence();
        let (moved, replaced) = (self.cached(name), to.cached(new_name));
        let (reply, _) = self
            .call_once(|| {
                Ok(Operation::Rename {
                    name: name.into(),
                    to: to.file_ref()?,
                    new_name: new_name.into(),
                    mode,
                })
            })
            .map_err(|error| if error == ESTALE { errno(ENOENT) } else { error })?;
        if mode == files::RenameMode::Exchange {
            // An exchange is reported as two renames, which would swap the names back if they were applied later.
            files.apply_changes();
        }
        // Renaming one link of a file over another changes nothing.
        let is_same_file = moved.as_ref().zip(replaced.as_ref()).is_some_and(|(a, b)| Arc::ptr_eq(a, b));
        if matches!(reply, Reply::Unreported) {
            files.begin_update(sequence).set_absent(self, name);
        } else if let Some(moved) = moved.filter(|_| !is_same_file) {
            let mut update = files.begin_update(sequence);
            update.set_name(to, new_name, &moved, true)?;
            moved.state.lock().content_validity = Validity::NONE;
            match replaced {
                Some(other) if mode == files::RenameMode::Exchange => {
                    update.set_name(self, name, &other, false)?;
                }
                None if mode == files::RenameMode::Exchange => {}
                replaced => {
                    update.set_absent(self, name);
                    replaced.inspect(|node| node.count_unlink());
                }
            }
        }
        // Read the events now, or inotify could merge this rename's with those of a later one.
        files.apply_changes();
        // A request that fails waits for this lock.
        drop(renaming);
        if matches!(reply, Reply::Unreported) {
            let _ = to.walk(new_name, b"");
        }
        Ok(())
    }

    fn sync(&self) -> SysResult<()> {
        platform::runtime::blocking(|| self.ask(Operation::SyncDirectory)).map(drop)
    }
}
