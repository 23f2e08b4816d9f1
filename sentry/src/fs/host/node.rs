//! The Sentry's cached node for a host file, and the gofer requests that name it.

use super::descriptors::Descriptors;
use super::locks::LockHolders;
use super::validity::Validity;
use super::xattr::XattrCache;
use super::{HostFiles, Tree};
use crate::prelude::*;
use crate::vfs::{DirEntry, InodeId};
use abi::file::FileKind;
use gofer_protocol::files::{
    FileInfo, FileRef, FileStat, Identity, Locator, MAX_PATH, Operation, Reply, Request, WatchId,
};
use hashbrown::HashMap;
use platform::runtime::{Instant, current_cpu};
use std::os::fd::{AsFd, OwnedFd};

/// How often a request is tried when renames keep moving its file.
const ATTEMPTS: usize = 3;

pub struct Node {
    pub(super) tree: Arc<Tree>,
    pub(super) this: Weak<Node>,
    pub(super) identity: Identity,
    pub(super) id: InodeId,
    pub(super) kind: FileKind,
    pub(super) state: Mutex<State>,
    /// `Some` for a directory.
    pub(super) entries: Option<Box<Mutex<Entries>>>,
    pub(super) locks: Mutex<LockHolders>,
    /// Held for a write that must not be mixed with another.
    pub(super) writing: Mutex<()>,
}

pub struct State {
    pub name: Name,
    pub status: FileStat,
    /// The validity of the mode and owners in `status`.
    pub access_validity: Validity,
    /// The validity of the rest of `status`.
    pub content_validity: Validity,
    pub checked: Instant,
    pub link_target: Option<Box<[u8]>>,
    pub xattrs: XattrCache,
    pub descriptors: Descriptors,
    /// The file has been seen in a watched directory, so it is not on NFS or FUSE.
    pub is_local: bool,
    /// The VFS has raised `IN_CLOSE_WRITE` for a guest's close, so the host's event for it must be dropped.
    pub expects_close_event: bool,
}

/// Where a file was last seen.
#[derive(Clone, Default)]
pub enum Name {
    Root,
    In(Arc<Node>, Arc<[u8]>),
    #[default]
    Lost,
}

#[derive(Default)]
pub struct Entries {
    pub watch: Option<WatchId>,
    pub by_name: HashMap<Arc<[u8]>, Entry>,
    /// For how long a name that `by_name` lacks is known not to exist.
    pub completeness: Validity,
    pub listing: Option<Arc<[DirEntry]>>,
    /// Files that `by_name` does not know by these names. A guest may be watching them.
    pub uncached_children: HashMap<Arc<[u8]>, Weak<Node>>,
    /// The names that guests are creating while any guest watches files.
    pub being_created: Vec<Box<[u8]>>,
    /// The requests for single names since the last listing that a listing would have answered.
    pub lookups: u32,
    /// The listing was prefetched, and no guest has used it yet.
    pub is_prefetched: bool,
    /// The directory is in `Cache::directories`.
    pub queued: bool,
    /// The directory was used since eviction last passed over it.
    pub used: bool,
}

pub struct Entry {
    /// `None` for a name that does not exist. An invalidated entry keeps its node, so that the node's own cache
    /// survives revalidation.
    pub node: Option<Arc<Node>>,
    pub validity: Validity,
    /// A guest's rename made this entry, and the host's inotify event for it has not arrived yet.
    pub expects_rename_event: bool,
}

impl Entries {
    /// The file that last had this name, whether or not that entry is still valid.
    pub fn last_seen(&self, name: &[u8]) -> Option<Arc<Node>> {
        self.uncached_children
            .get(name)
            .and_then(Weak::upgrade)
            .or_else(|| self.by_name.get(name)?.node.clone())
    }

    pub fn add_uncached_child(&mut self, name: Arc<[u8]>, node: &Arc<Node>) {
        if self.uncached_children.len() == self.uncached_children.capacity() {
            self.uncached_children.retain(|_, node| node.strong_count() > 0);
            self.uncached_children.reserve(self.uncached_children.len());
        }
        self.uncached_children.insert(name, Arc::downgrade(node));
    }
}

impl Tree {
    /// The one node for this host file.
    pub(super) fn node_for(self: &Arc<Self>, found: &FileInfo) -> SysResult<Arc<Node>> {
        let status = found.status;
        let kind = FileKind::from_mode(status.mode).or_errno(EIO)?;
        let known = self.nodes.lock().get(&status.identity).and_then(Weak::upgrade);
        // The host gives the number of a deleted file to the next new one.
        if let Some(node) =
            known.filter(|node| node.kind == kind && node.state.lock().status.btime == status.btime)
        {
            return Ok(node);
        }
        let node = Arc::new_cyclic(|this| Node {
            tree: self.clone(),
            this: this.clone(),
            identity: status.identity,
            id: InodeId { export: Some(self.export), ..self.files.id_of(status.identity) },
            kind,
            state: Mutex::new(State {
                name: Name::Lost,
                status,
                access_validity: Validity::NONE,
                content_validity: Validity::NONE,
                checked: Instant(Default::default()),
                link_target: None,
                xattrs: XattrCache::default(),
                descriptors: Descriptors::default(),
                is_local: false,
                expects_close_event: false,
            }),
            entries: (kind == FileKind::Directory).then(Box::default),
            locks: Mutex::default(),
            writing: Mutex::default(),
        });
        self.nodes.lock().insert(status.identity, Arc::downgrade(&node));
        if self.is_writable && kind == FileKind::Directory {
            self.tops.lock().entry(status.identity.device).or_insert_with(|| node.clone());
        }
        Ok(node)
    }
}

impl Name {
    pub fn is(&self, directory: &Node, name: &[u8]) -> bool {
        matches!(self, Self::In(parent, own) if std::ptr::eq(&**parent, directory) && **own == *name)
    }
}

impl State {
    pub fn invalidate(&mut self) {
        (self.access_validity, self.content_validity) = (Validity::NONE, Validity::NONE);
    }
}

impl Node {
    pub(super) fn files(&self) -> &'static HostFiles {
        self.tree.files
    }

    pub(super) fn arc(&self) -> Arc<Self> {
        self.this.upgrade().expect("a node in use has an owner")
    }

    pub(super) fn watch(&self) -> Option<WatchId> {
        self.entries.as_ref()?.lock().watch
    }

    /// Removes the node from the tree's index, because its inode number is free for another file.
    pub(super) fn retire(&self) {
        let mut nodes = self.tree.nodes.lock();
        if nodes.get(&self.identity).is_some_and(|known| known.ptr_eq(&self.this)) {
            nodes.remove(&self.identity);
        }
    }

    /// `ESTALE` if the node has no cached name.
    pub(super) fn file_ref(&self) -> SysResult<FileRef> {
        let mut reversed = Vec::with_capacity(128);
        let mut next = self.state.lock().name.clone();
        loop {
            match next {
                Name::Root => break,
                Name::Lost => return err(ESTALE),
                Name::In(..) if reversed.len() > MAX_PATH => return err(ENAMETOOLONG),
                Name::In(parent, name) => {
                    reversed.extend(name.iter().rev().chain(b"/"));
                    next = parent.state.lock().name.clone();
                }
            }
        }
        reversed.pop();
        reversed.reverse();
        Ok(FileRef { export: self.tree.export, locator: Locator::Path(reversed), identity: self.identity })
    }

    /// Sends the operation that `make` gives, which is called again if a rename got in the way.
    /// `ENOENT` if the file can no longer be reached.
    pub(super) fn call(
        &self,
        make: impl Fn() -> SysResult<Operation>,
    ) -> SysResult<(Reply, Option<OwnedFd>)> {
        let files = self.files();
        for _ in 0..ATTEMPTS {
            match self.call_once(&make) {
                Err(ESTALE) => drop(files.renaming.lock()),
                result => return result,
            }
            files.apply_changes();
        }
        let fd = self.state.lock().descriptors.any().or_errno(ENOENT)?;
        let file_ref =
            FileRef { export: self.tree.export, locator: Locator::Descriptor, identity: self.identity };
        let result = make().and_then(|operation| {
            files.gofer.call(current_cpu(), &Request { file_ref, operation }, Some(fd.as_fd()))
        });
        result.map_err(|error| if error == ESTALE { errno(ENOENT) } else { error })
    }

    pub(super) fn call_once(
        &self,
        make: impl Fn() -> SysResult<Operation>,
    ) -> SysResult<(Reply, Option<OwnedFd>)> {
        self.files().gofer.call(
            current_cpu(),
            &Request { file_ref: self.file_ref()?, operation: make()? },
            None,
        )
    }

    pub(super) fn ask(&self, operation: Operation) -> SysResult<Reply> {
        Ok(self.call(|| Ok(operation.clone()))?.0)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.retire();
        if let Some(watch) = self.entries.as_mut().and_then(|entries| entries.get_mut().watch) {
            self.files().release_watch(watch);
        }
        // A loop, because a guest chooses how deep its directories go.
        let mut name = std::mem::take(&mut self.state.get_mut().name);
        while let Name::In(parent, _) = name {
            let Some(mut parent) = Arc::into_inner(parent) else { break };
            name = std::mem::take(&mut parent.state.get_mut().name);
        }
    }
}
