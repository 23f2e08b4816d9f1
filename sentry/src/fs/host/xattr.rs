//! The extended attributes of a host file. Those that checks of permission and exec ask for are cached, and so
//! is that it has none.

use super::node::Node;
use super::validity::Validity;
use crate::prelude::*;
use crate::vfs::{AclOdds, Xattrs};
use abi::{acl, capability};
use gofer_protocol::files::{Operation, Reply, XattrScope};
use std::sync::atomic::Ordering::Relaxed;

const CACHED: [&[u8]; 3] = [acl::ACCESS_NAME, acl::DEFAULT_NAME, capability::XATTR_NAME];
/// A list of some thirty entries.
const MAX_CACHED_SIZE: usize = 256;

/// Valid for as long as the file's mode is.
#[derive(Default)]
pub struct XattrCache {
    /// For each name of `CACHED`, whether the file is known to lack it.
    is_absent: [bool; 3],
    access_acl: Option<Box<[u8]>>,
    is_empty: bool,
    /// `is_empty` was prefetched, and no guest has used it yet.
    is_prefetched: bool,
    /// Counts the times that it was cleared, so that a reply from before one is not kept.
    generation: u32,
}

impl XattrCache {
    pub fn clear(&mut self) {
        *self = Self { generation: self.generation.wrapping_add(1), ..Self::default() };
    }
}

impl Node {
    /// The cache's generation, if the file is one whose lack of attributes could be cached, and is not yet.
    pub(super) fn xattrs_to_prefetch(&self) -> Option<u32> {
        let state = self.state.lock();
        (state.access_validity == Validity::WATCHED && !state.xattrs.is_empty)
            .then_some(state.xattrs.generation)
    }

    /// `generation` is from before the request. NFS and FUSE, which are not watched, may have ACLs that they do not list.
    pub(super) fn note_lack_of_xattrs(&self, generation: u32, is_prefetched: bool) {
        let mut state = self.state.lock();
        if state.xattrs.generation == generation && state.access_validity == Validity::WATCHED {
            state.xattrs = XattrCache {
                is_absent: [true; 3],
                access_acl: None,
                is_empty: true,
                is_prefetched,
                generation,
            };
        }
    }

    fn is_known_to_lack_xattrs(&self) -> bool {
        let mut state = self.state.lock();
        if std::mem::take(&mut state.xattrs.is_prefetched) {
            self.files().prefetch_budgets.xattrs.note_hit();
        }
        state.xattrs.is_empty && state.access_validity == Validity::WATCHED
    }

    /// False if only a request of its own could tell.
    fn lacks_xattrs(&self) -> bool {
        self.is_known_to_lack_xattrs() || self.prefetch_xattrs().is_some() && self.is_known_to_lack_xattrs()
    }

    fn fetch_xattr(&self, name: &[u8]) -> SysResult<Vec<u8>> {
        match self.ask(Operation::GetXattr { name: name.into() })? {
            Reply::Bytes(value) => Ok(value),
            _ => err(EIO),
        }
    }

    fn cached_xattr(&self, index: usize) -> SysResult<Vec<u8>> {
        if self.is_known_to_lack_xattrs() {
            return err(ENODATA);
        }
        let (name, state) = (CACHED[index], self.state.lock());
        match &state.xattrs.access_acl {
            _ if !state.access_validity.is_valid() => {}
            _ if state.xattrs.is_absent[index] => return err(ENODATA),
            Some(value) if name == acl::ACCESS_NAME => return Ok(value.to_vec()),
            _ => {}
        }
        let generation = state.xattrs.generation;
        drop(state);
        if name == acl::ACCESS_NAME && self.lacks_xattrs() {
            return err(ENODATA);
        }
        // A file system that has no such attributes is not asked again either.
        let result =
            self.fetch_xattr(name).map_err(|error| if error == EOPNOTSUPP { ENODATA } else { error });
        if result.is_ok() && acl::is_name(name) {
            self.files().has_met_acl.store(true, Relaxed);
        }
        let cache = &mut self.state.lock().xattrs;
        match &result {
            _ if cache.generation != generation => {}
            Err(ENODATA) => cache.is_absent[index] = true,
            Ok(value) if name == acl::ACCESS_NAME && value.len() <= MAX_CACHED_SIZE => {
                cache.access_acl = Some(value[..].into())
            }
            _ => {}
        }
        result
    }

    /// A file that was just made in this directory has no ACL if the directory passes none on.
    pub(super) fn pass_on_lack_of_acls(&self, new: &Node) {
        let state = self.state.lock();
        let [_, has_no_default, _] = state.xattrs.is_absent.map(|it| it && state.access_validity.is_valid());
        drop(state);
        new.state.lock().xattrs.is_absent = [has_no_default, has_no_default, false];
    }

    fn change_xattr(&self, name: &[u8], operation: Operation) -> SysResult<()> {
        self.ask(operation)?;
        let mut state = self.state.lock();
        state.xattrs.clear();
        if CACHED.contains(&name) {
            state.invalidate();
        }
        Ok(())
    }
}

impl Xattrs for Node {
    fn get(&self, name: &[u8]) -> SysResult<Vec<u8>> {
        // `ls -l` asks every file for its security label, which the gofer would refuse.
        if !self.tree.xattr_scope.may_read(name) {
            return err(EOPNOTSUPP);
        }
        match CACHED.iter().position(|cached| *cached == name) {
            Some(index) => self.cached_xattr(index),
            None => self.fetch_xattr(name),
        }
    }

    fn set(&self, name: &[u8], value: &[u8], flags: u32) -> SysResult<()> {
        self.change_xattr(name, Operation::SetXattr { name: name.into(), value: value.into(), flags })?;
        self.files().has_met_acl.fetch_or(acl::is_name(name), Relaxed);
        Ok(())
    }

    fn names(&self) -> SysResult<Vec<Vec<u8>>> {
        if self.lacks_xattrs() {
            return Ok(Vec::new());
        }
        let generation = self.state.lock().xattrs.generation;
        let Reply::Bytes(names) = self.ask(Operation::ListXattrs)? else { return err(EIO) };
        if names.is_empty() {
            self.note_lack_of_xattrs(generation, false);
        }
        Ok(names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(Vec::from).collect())
    }

    fn remove(&self, name: &[u8]) -> SysResult<()> {
        self.change_xattr(name, Operation::RemoveXattr { name: name.into() })
    }

    fn acl_odds(&self) -> AclOdds {
        match self.tree.xattr_scope {
            XattrScope::User => AclOdds::None,
            XattrScope::All if self.files().has_met_acl.load(Relaxed) => AclOdds::Possible,
            _ => AclOdds::Unlikely,
        }
    }

    fn exposes_acls(&self) -> bool {
        self.tree.xattr_scope == XattrScope::All
    }
}
