//! What a restored sandbox has in place of a host file that is gone, or that it is not given: an empty directory, or a file
//! that cannot be opened.

use crate::checkpoint::{self, *};
use crate::prelude::*;
use crate::vfs::{VfsCaller, *};
use abi::file::{FileKind, OpenFlags};

pub struct Missing(pub Attributes);

impl Inode for Missing {
    fn id(&self) -> InodeId {
        self.0.id
    }

    fn kind(&self) -> FileKind {
        self.0.kind
    }

    fn attributes(&self) -> SysResult<Attributes> {
        Ok(self.0)
    }

    fn save(self: Arc<Self>, saver: &mut Saver) -> checkpoint::Result<Ref> {
        Ok(saver.object(&self))
    }

    fn open(self: Arc<Self>, _: &dyn VfsCaller, _: OpenFlags) -> SysResult<Box<dyn FileOps>> {
        err(ESTALE)
    }

    fn as_directory(&self) -> Option<&dyn Directory> {
        (self.0.kind == FileKind::Directory).then_some(self)
    }
}

impl Directory for Missing {
    fn lookup(&self, _: &dyn VfsCaller, _: &[u8], _: &[u8]) -> SysResult<Arc<dyn Inode>> {
        err(ENOENT)
    }

    fn list(&self, _: &dyn VfsCaller) -> SysResult<Arc<[DirEntry]>> {
        Ok(Arc::default())
    }

    fn create(&self, _: &[u8], _: NewNode<'_>, _: Permissions) -> SysResult<Arc<dyn Inode>> {
        err(EROFS)
    }
}

impl Save for Missing {
    const KIND: &'static str = "missing_inode";
    type Record = AttributesRecord;

    fn save(self: &Arc<Self>, _: &mut Saver) -> checkpoint::Result<Self::Record> {
        Ok(self.0.into())
    }

    fn restore(record: Self::Record, _: &mut Loader) -> checkpoint::Result<Arc<Self>> {
        Ok(Arc::new(Self(record.restore()?)))
    }
}
