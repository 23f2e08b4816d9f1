//! A tmpfs inode of any type, and its attributes.

use super::data::Data;
use super::directory::Entries;
use super::file::{Contents, MemoryFile};
use super::layer::Lower;
use super::{NODE_COST, Store};
use crate::base::Charge;
use crate::base::clock::file_time;
use crate::checkpoint::{Ref, Saver};
use crate::prelude::*;
use crate::vfs::{VfsCaller, *};
use abi::capability;
use abi::file::{FileKind, InodeFlags, OpenFlags, Seals, mode};
use abi::raw::general::{XATTR_CREATE, XATTR_REPLACE};
use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

/// What an extended attribute is charged beyond its name and value.
const XATTR_COST: usize = 96;

pub(super) struct Node {
    pub this: Weak<Node>,
    pub store: Arc<Store>,
    pub id: InodeId,
    pub kind: FileKind,
    /// Present if the node comes from below a layer.
    pub lower: Option<Lower>,
    /// Absent while it is only a view of `lower`.
    pub own: OnceLock<Box<UpperState>>,
}

pub(super) struct UpperState {
    pub metadata: RwLock<Metadata>,
    pub body: Body,
}

pub(super) struct Metadata {
    /// A regular file's size and blocks are not kept here.
    pub attributes: Attributes,
    /// `None` while they are the lower file's.
    pub xattrs: Option<XattrMap>,
    charge: Charge,
}

type XattrMap = BTreeMap<Vec<u8>, Vec<u8>>;

pub(super) enum Body {
    Directory(RwLock<Entries>),
    Regular(RwLock<Contents>),
    Symlink(Vec<u8>),
    Special,
}

impl Metadata {
    pub fn set_xattrs(&mut self, store: &Store, xattrs: XattrMap) -> SysResult<()> {
        store.has_acls.fetch_or(xattrs.keys().any(|name| abi::acl::is_name(name)), Relaxed);
        let cost: usize = xattrs.iter().map(|(name, value)| XATTR_COST + name.len() + value.len()).sum();
        self.charge.resize(self.charge.bytes() + cost as u64).then_some(()).or_errno(ENOSPC)?;
        self.xattrs = Some(xattrs);
        Ok(())
    }
}

impl UpperState {
    /// `is_new` is false for the copy of a lower file, whose data and extended attributes stay there.
    pub fn new(store: &Store, attributes: Attributes, target: &[u8], is_new: bool) -> SysResult<Box<Self>> {
        let charge = store.overhead.charge(NODE_COST + target.len() as u64).or_errno(ENOSPC)?;
        let body = match attributes.kind {
            FileKind::Directory => Body::Directory(RwLock::new(Entries::new(store.overhead.open()))),
            FileKind::Regular => Body::Regular(RwLock::new(Contents::new(is_new.then(|| Data::new(store))))),
            FileKind::Symlink => Body::Symlink(target.into()),
            _ => Body::Special,
        };
        if !attributes.flags.is_empty() {
            store.has_flags.store(true, Relaxed);
        }
        let metadata = Metadata { attributes, xattrs: is_new.then(BTreeMap::new), charge };
        Ok(Box::new(Self { metadata: RwLock::new(metadata), body }))
    }

    pub fn mark_modified(&self) {
        let (now, attributes) = (file_time(), &mut self.metadata.write().attributes);
        (attributes.modified, attributes.changed) = (now, now);
    }

    pub fn mark_accessed(&self) {
        let now = file_time();
        let attributes = self.metadata.read().attributes;
        if attributes.accessed != now && attributes.is_access_time_due(now) {
            self.metadata.write().attributes.accessed = now;
        }
    }

    /// Also sets the change time.
    pub fn update_links(&self, update: impl FnOnce(u32) -> u32) {
        let attributes = &mut self.metadata.write().attributes;
        (attributes.links, attributes.changed) = (update(attributes.links), file_time());
    }
}

impl Node {
    pub fn new(store: &Arc<Store>, node: NewNode, permissions: Permissions) -> SysResult<Arc<Self>> {
        let (id, kind) = (InodeId::new(store.device, store.new_number()), node.kind());
        let mut attributes = Attributes::new(id, kind, permissions);
        let target = if let NewNode::Symlink(target) = node { target } else { b"" };
        attributes.size = target.len() as u64;
        match node {
            NewNode::Directory => attributes.size = 2 * super::directory::ENTRY_SIZE,
            NewNode::Special(_, device) => attributes.rdev = device,
            _ => {}
        }
        let own = UpperState::new(store, attributes, target, true)?.into();
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            store: store.clone(),
            id,
            kind,
            lower: None,
            own,
        }))
    }

    /// A node that is to be in this directory, with the ACL and the flags that it passes on.
    pub fn new_child(&self, node: NewNode, permissions: Permissions) -> SysResult<Arc<Self>> {
        let child = Self::new(&self.store, node, permissions)?;
        let (acls, flags) = (acl::inherited(self, child.kind)?, self.flags() - InodeFlags::PROTECTING);
        if !acls.is_empty() || !flags.is_empty() {
            let mut metadata = child.copy_up()?.metadata.write();
            metadata.attributes.flags = flags;
            metadata.set_xattrs(&self.store, acls.into_iter().collect())?;
        }
        Ok(child)
    }

    /// What is below, for a node that has no state of its own or no data yet.
    pub fn lower_inode(&self) -> SysResult<&Arc<dyn Inode>> {
        self.lower.as_ref().map(|lower| &lower.inode).or_errno(EIO)
    }

    /// The flags of a host file protect that file, and not a layer's view of it.
    pub fn lower_attributes(&self) -> SysResult<Attributes> {
        Ok(Attributes { id: self.id, flags: InodeFlags::empty(), ..self.lower_inode()?.attributes()? })
    }

    fn lower_xattrs(&self) -> SysResult<XattrMap> {
        let Some(lower) = self.lower_inode()?.as_xattrs() else { return Ok(BTreeMap::new()) };
        let names =
            lower.names().or_else(|error| if error == EOPNOTSUPP { Ok(Vec::new()) } else { Err(error) })?;
        Ok(names.into_iter().filter_map(|name| lower.get(&name).ok().map(|value| (name, value))).collect())
    }

    fn own_xattrs<T>(&self, read: impl FnOnce(&XattrMap) -> T) -> Option<T> {
        self.own.get()?.metadata.read().xattrs.as_ref().map(read)
    }

    /// Gives `name` a value or takes it away, if `check` accepts whether it has one now.
    fn update_xattr(
        &self,
        name: &[u8],
        value: Option<&[u8]>,
        check: impl Fn(bool) -> SysResult<()>,
    ) -> SysResult<()> {
        let inherited =
            if self.own_xattrs(|_| ()).is_none() { self.lower_xattrs()? } else { BTreeMap::new() };
        let Metadata { attributes, xattrs, charge } = &mut *self.copy_up()?.metadata.write();
        let xattrs = xattrs.get_or_insert(inherited);
        if abi::acl::is_name(name) {
            self.store.has_acls.store(true, Relaxed);
        }
        let old = xattrs.get(name).map(Vec::as_slice);
        check(old.is_some())?;
        let cost =
            |value: Option<&[u8]>| value.map_or(0, |value| XATTR_COST + name.len() + value.len()) as u64;
        if !charge.resize((charge.bytes() + cost(value)).saturating_sub(cost(old)).max(NODE_COST)) {
            return err(ENOSPC);
        }
        match value {
            Some(value) => xattrs.insert(name.into(), value.into()),
            None => xattrs.remove(name),
        };
        attributes.changed = file_time();
        Ok(())
    }

    /// A file loses its capabilities when its contents or its owner change.
    pub fn drop_capabilities(&self) -> SysResult<()> {
        match self.capabilities() {
            Some(_) => self.update_xattr(capability::XATTR_NAME, None, |_| Ok(())),
            None => Ok(()),
        }
    }

    /// Takes out the other nodes that this one holds.
    fn take_references(&mut self, held: &mut Vec<Arc<Node>>) {
        held.extend(self.lower.as_mut().and_then(Lower::take_parent));
        if let Some(UpperState { body: Body::Directory(entries), .. }) =
            self.own.get_mut().map(|own| &mut **own)
        {
            held.extend(entries.get_mut().drain());
        }
    }
}

impl Drop for Node {
    /// Iterative, because a guest can nest directories deeply enough to overflow the stack.
    fn drop(&mut self) {
        if let (Some(layer), Some(lower)) = (&self.store.layer, &self.lower) {
            layer.forget(&lower.inode);
        }
        let mut held = Vec::new();
        self.take_references(&mut held);
        while let Some(node) = held.pop() {
            if let Some(mut node) = Arc::into_inner(node) {
                node.take_references(&mut held);
            }
        }
    }
}

impl Inode for Node {
    fn save(self: Arc<Self>, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn id(&self) -> InodeId {
        self.id
    }

    fn kind(&self) -> FileKind {
        self.kind
    }

    fn attributes(&self) -> SysResult<Attributes> {
        let Some(own) = self.own.get() else {
            return self.lower_attributes();
        };
        let mut attributes = own.metadata.read().attributes;
        if let Body::Regular(contents) = &own.body {
            if let Some(data) = &contents.read().data {
                (attributes.size, attributes.blocks) = (data.size(), data.allocated() / 512);
            } else if let Ok(lower) = self.lower_inode()?.attributes() {
                (attributes.size, attributes.blocks) = (lower.size, lower.blocks);
            }
        }
        Ok(attributes)
    }

    fn permissions(&self) -> SysResult<Permissions> {
        match self.own.get() {
            Some(own) => Ok(own.metadata.read().attributes.permissions),
            None => self.lower_inode()?.permissions(),
        }
    }

    fn flags(&self) -> InodeFlags {
        let own = self.own.get().filter(|_| self.store.has_flags.load(Relaxed));
        own.map_or(InodeFlags::empty(), |own| own.metadata.read().attributes.flags)
    }

    fn supported_flags(&self) -> InodeFlags {
        InodeFlags::all()
    }

    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        if change.flags.is_some() {
            self.store.has_flags.store(true, Relaxed);
        }
        if let Some(size) = change.size {
            self.resize(size)?;
        }
        if self.kind == FileKind::Regular && change.uid.or(change.gid).is_some() {
            self.drop_capabilities()?;
        }
        let own = self.copy_up()?;
        if let (Some(new), Body::Regular(contents)) = (change.mode, &own.body)
            && contents.read().seals.contains(Seals::EXEC)
            && (new ^ self.permissions()?.mode) & mode::ANY_EXECUTE != 0
        {
            return err(EPERM);
        }
        own.metadata.write().attributes.apply(change);
        Ok(())
    }

    fn open(self: Arc<Self>, task: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        Ok(Box::new(MemoryFile::open(self, task, flags)?))
    }

    fn link_target(&self, task: &dyn VfsCaller) -> SysResult<LinkTarget> {
        match self.own.get().map(|own| &own.body) {
            Some(Body::Symlink(target)) => Ok(LinkTarget::Path(target.clone())),
            Some(_) => err(EINVAL),
            None => self.lower_inode()?.link_target(task),
        }
    }

    fn as_directory(&self) -> Option<&dyn Directory> {
        (self.kind == FileKind::Directory).then_some(self)
    }

    fn as_xattrs(&self) -> Option<&dyn Xattrs> {
        Some(self)
    }

    fn capabilities(&self) -> Option<Vec<u8>> {
        let own = self.own_xattrs(|xattrs| xattrs.get(capability::XATTR_NAME).cloned());
        own.unwrap_or_else(|| self.lower.as_ref()?.inode.capabilities())
    }
}

impl Xattrs for Node {
    fn get(&self, name: &[u8]) -> SysResult<Vec<u8>> {
        match self.own_xattrs(|xattrs| xattrs.get(name).cloned()) {
            Some(value) => value.or_errno(ENODATA),
            None => self.lower_inode()?.as_xattrs().or_errno(ENODATA)?.get(name),
        }
    }

    fn set(&self, name: &[u8], value: &[u8], flags: u32) -> SysResult<()> {
        self.update_xattr(name, Some(value), |exists| match exists {
            true if flags & XATTR_CREATE != 0 => err(EEXIST),
            false if flags & XATTR_REPLACE != 0 => err(ENODATA),
            _ => Ok(()),
        })
    }

    fn names(&self) -> SysResult<Vec<Vec<u8>>> {
        match self.own_xattrs(|xattrs| xattrs.keys().cloned().collect()) {
            Some(names) => Ok(names),
            None => self.lower_inode()?.as_xattrs().map_or(Ok(Vec::new()), Xattrs::names),
        }
    }

    fn remove(&self, name: &[u8]) -> SysResult<()> {
        self.update_xattr(name, None, |exists| if exists { Ok(()) } else { err(ENODATA) })
    }

    fn acl_odds(&self) -> AclOdds {
        let below = self.lower.as_ref().and_then(|lower| lower.inode.as_xattrs());
        if self.store.has_acls.load(Relaxed) && self.own_xattrs(|_| ()).is_some() {
            AclOdds::Possible
        } else {
            below.map_or(AclOdds::None, Xattrs::acl_odds)
        }
    }
}
