//! An inode of an overlay: the real files that it stands for, and its attributes.

use super::Stack;
use super::file::OverlayFile;
use crate::base::Charge;
use crate::checkpoint::{Ref, Saver};
use crate::prelude::*;
use crate::vfs::{VfsCaller, *};
use abi::file::{FileKind, InodeFlags, MAX_OFFSET, OpenFlags};
use smallvec::SmallVec;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const NODE_COST: u64 = 512;

pub(super) type Name = SmallVec<[u8; 32]>;
pub(super) type Lowers = SmallVec<[Real; 1]>;

pub(super) struct Node {
    pub this: Weak<Node>,
    pub stack: Arc<Stack>,
    pub id: InodeId,
    pub kind: FileKind,
    pub upper: OnceLock<Arc<dyn Inode>>,
    /// The top one first. Only a directory has several.
    pub lowers: Lowers,
    /// Where it is, while it is only in lower layers. It cannot move before it is copied up.
    pub place: Mutex<Option<Place>>,
    /// It is a lower file that has other names, each of which is a node of its own and is copied up alone.
    pub is_alias: bool,
    pub is_removed: AtomicBool,
    _charge: Charge,
}

/// A file of a lower layer.
#[derive(Clone)]
pub(super) struct Real {
    pub inode: Arc<dyn Inode>,
    /// An index into `Stack::lowers`.
    pub layer: usize,
}

#[derive(Clone)]
pub(super) struct Place {
    pub parent: Arc<Node>,
    pub name: Name,
}

impl Place {
    /// The number by which locks and watches know an alias. No real file has it.
    fn alias_number(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.parent.id.number, &self.name).hash(&mut hasher);
        hasher.finish() | 1 << 63
    }
}

impl Stack {
    pub fn lower_number(&self, real: &Real) -> u64 {
        real.inode.id().number ^ self.lowers[real.layer].tag
    }
}

impl Node {
    pub fn new(
        stack: &Arc<Stack>,
        upper: Option<Arc<dyn Inode>>,
        lowers: Lowers,
        place: Option<Place>,
    ) -> SysResult<Arc<Self>> {
        let has_other_names = |real: &Real| {
            real.inode.kind() != FileKind::Directory && real.inode.attributes().is_ok_and(|it| it.links > 1)
        };
        let identity = match (&upper, lowers.first().or_errno(EIO), &place) {
            (Some(upper), ..) => (stack.origins.lock().number_of(upper.id().number), false),
            (None, Ok(lower), Some(place)) if has_other_names(lower) => (place.alias_number(), true),
            (None, lower, _) => (stack.lower_number(lower?), false),
        };
        Self::with_identity(stack, identity, upper, lowers, place)
    }

    pub fn with_identity(
        stack: &Arc<Stack>,
        (number, is_alias): (u64, bool),
        upper: Option<Arc<dyn Inode>>,
        lowers: Lowers,
        place: Option<Place>,
    ) -> SysResult<Arc<Self>> {
        let kind = upper.as_ref().or(lowers.first().map(|real| &real.inode)).or_errno(EIO)?.kind();
        let charge = stack.budget.charge(NODE_COST + size_of_val(&lowers[..]) as u64).or_errno(ENOMEM)?;
        let node = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            stack: stack.clone(),
            id: InodeId::new(stack.device, number),
            kind,
            upper: upper.map_or_else(OnceLock::new, OnceLock::from),
            lowers,
            place: Mutex::new(place),
            is_alias,
            is_removed: false.into(),
            _charge: charge,
        });
        Ok(stack.register(node))
    }

    /// The file that gives it its attributes and its contents.
    pub fn real(&self) -> &Arc<dyn Inode> {
        self.upper.get().unwrap_or_else(|| &self.lowers[0].inode)
    }

    pub fn is_directory(&self) -> bool {
        self.kind == FileKind::Directory
    }

    /// Checks that the mounter could make this change to the real file.
    fn check_change(&self, change: &AttributeChange) -> SysResult<()> {
        let (mounter, current) = (&self.stack.mounter, self.permissions()?);
        let changes_owner = change.uid.is_some_and(|uid| uid != current.uid)
            || change.gid.is_some_and(|gid| gid != current.gid && !mounter.in_group(gid));
        if changes_owner && !mounter.has_over(current.uid, current.gid, Caps::CHOWN) {
            return err(EPERM);
        }
        let ownership = current.require_owner(mounter);
        if change.mode.is_some() || change.flags.is_some() {
            ownership
        } else {
            ownership.or_else(|_| self.check_writable())
        }
    }

    pub fn check_writable(&self) -> SysResult<()> {
        self.stack.check(self.real(), Access::WRITE)
    }

    /// Takes it out of the table, and returns the directory that it held.
    fn leave(&mut self) -> Option<Arc<Self>> {
        let place = self.place.get_mut().take();
        self.stack.forget(self.upper.get(), place.as_ref());
        place.map(|place| place.parent)
    }
}

impl Drop for Node {
    /// Iterative, because a guest can nest directories deeply enough to overflow the stack.
    fn drop(&mut self) {
        let mut next = self.leave();
        while let Some(mut parent) = next.and_then(Arc::into_inner) {
            next = parent.leave();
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
        let (upper, mut attributes) = (self.upper.get(), self.real().attributes()?);
        let number = match upper {
            _ if !self.is_alias => self.id.number,
            Some(upper) => upper.id().number,
            None => self.stack.lower_number(&self.lowers[0]),
        };
        attributes.id = InodeId { number, ..self.id };
        if self.is_removed.load(Relaxed) {
            attributes.links = 0;
        } else if self.is_directory() && self.lowers.len() + upper.iter().len() > 1 {
            // To `find` and its like, one link says that subdirectories are not counted.
            attributes.links = 1;
        }
        Ok(attributes)
    }

    fn permissions(&self) -> SysResult<Permissions> {
        self.real().permissions()
    }

    fn flags(&self) -> InodeFlags {
        self.real().flags()
    }

    fn supported_flags(&self) -> InodeFlags {
        self.stack.top().inode().supported_flags()
    }

    fn change(&self, change: &AttributeChange) -> SysResult<()> {
        self.check_change(change)?;
        self.copy_up_keeping(change.size.unwrap_or(MAX_OFFSET))?.change(change)
    }

    fn open(self: Arc<Self>, task: &dyn VfsCaller, flags: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        let truncates = flags.contains(OpenFlags::TRUNC);
        if flags.readable() {
            self.stack.check(self.real(), Access::READ)?;
        }
        if flags.writable() || truncates {
            self.check_writable()?;
            self.copy_up_keeping(if truncates { 0 } else { MAX_OFFSET })?;
        }
        let is_lower = self.upper.get().is_none();
        Ok(Box::new(OverlayFile::open(self, task, flags, is_lower)?))
    }

    fn link_target(&self, task: &dyn VfsCaller) -> SysResult<LinkTarget> {
        self.real().link_target(task)
    }

    fn as_directory(&self) -> Option<&dyn Directory> {
        self.is_directory().then_some(self)
    }

    fn as_xattrs(&self) -> Option<&dyn Xattrs> {
        Some(self)
    }

    fn capabilities(&self) -> Option<Vec<u8>> {
        self.real().capabilities()
    }
}
