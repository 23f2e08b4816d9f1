//! Extended attributes. Only `user.*` ones are served: the others mean something to the host.

use super::resolve::{PathFd, WORLD_READ};
use abi::errno::*;
use rustix::buffer::spare_capacity;
use rustix::fs::{self, XattrFlags};

const PREFIX: &[u8] = b"user.";
/// `XATTR_SIZE_MAX` and `XATTR_LIST_MAX`
const MAX_SIZE: usize = 1 << 16;

/// Values by name.
pub type Xattrs = std::collections::BTreeMap<Vec<u8>, Vec<u8>>;

fn served(name: &[u8]) -> SysResult<&[u8]> {
    if name.starts_with(PREFIX) { Ok(name) } else { Err(EOPNOTSUPP) }
}

impl PathFd<'_> {
    /// The file's readable extended attributes.
    pub(super) fn xattrs(&self) -> Xattrs {
        let names = self.list_xattrs().unwrap_or_default();
        let with_value = |name: &[u8]| Some((name.to_vec(), self.get_xattr(name).ok()?.to_vec()));
        names.split(|byte| *byte == 0).filter_map(with_value).collect()
    }

    pub(super) fn get_xattr(&self, name: &[u8]) -> SysResult<Vec<u8>> {
        self.require_public(WORLD_READ)?;
        let mut value = Vec::with_capacity(MAX_SIZE);
        fs::getxattr(self.path(), served(name)?, spare_capacity(&mut value))?;
        Ok(value)
    }

    pub(super) fn set_xattr(&self, name: &[u8], value: &[u8], flags: u32) -> SysResult<()> {
        Ok(fs::setxattr(self.path(), served(name)?, value, XattrFlags::from_bits_retain(flags))?)
    }

    pub(super) fn list_xattrs(&self) -> SysResult<Vec<u8>> {
        let mut all = Vec::with_capacity(MAX_SIZE);
        fs::listxattr(self.path(), spare_capacity(&mut all))?;
        let names = all.split_inclusive(|byte| *byte == 0).filter(|name| name.starts_with(PREFIX));
        Ok(names.flatten().copied().collect())
    }

    pub(super) fn remove_xattr(&self, name: &[u8]) -> SysResult<()> {
        Ok(fs::removexattr(self.path(), served(name)?)?)
    }
}
