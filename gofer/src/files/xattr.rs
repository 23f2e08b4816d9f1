//! Extended attributes. All but `user.*` mean something to the host, so `Export::xattr_scope` limits which are served.

use super::resolve::{PathFd, WORLD_READ};
use abi::acl::{self, Acl};
use abi::errno::*;
use rustix::buffer::spare_capacity;
use rustix::fs::{self, XattrFlags};

/// `XATTR_SIZE_MAX` and `XATTR_LIST_MAX`
const MAX_SIZE: usize = 1 << 16;
/// The host clears a buffer of the size that is offered, so a small one is tried first.
const USUAL_SIZE: usize = 256;

/// Values by name.
pub type Xattrs = std::collections::BTreeMap<Vec<u8>, Vec<u8>>;

/// Such an attribute is as private as the file's contents. The others are as public as its mode.
pub(super) fn is_users(name: &[u8]) -> bool {
    name.starts_with(b"user.")
}

impl PathFd<'_> {
    /// The file's readable `user.*` attributes.
    pub(super) fn xattrs(&self) -> Xattrs {
        let names = self.list_xattrs().unwrap_or_default();
        let with_value = |name: &[u8]| Some((name.to_vec(), self.get_xattr(name).ok()?.to_vec()));
        names.split(|byte| *byte == 0).filter(|name| is_users(name)).filter_map(with_value).collect()
    }

    pub(super) fn get_xattr(&self, name: &[u8]) -> SysResult<Vec<u8>> {
        self.require_public(WORLD_READ)?;
        if !self.export.xattr_scope().may_read(name) {
            return Err(EOPNOTSUPP);
        }
        let get = |size| {
            let mut value = Vec::with_capacity(size);
            fs::getxattr(self.path(), name, spare_capacity(&mut value)).map(|_| value)
        };
        let value = match get(USUAL_SIZE) {
            Err(rustix::io::Errno::RANGE) => get(MAX_SIZE),
            result => result,
        }?;
        if !acl::is_name(name) {
            return Ok(value);
        }
        let mut acl = Acl::parse(&value)?.ok_or(ENODATA)?;
        self.export.owners.show_acl(&mut acl);
        Ok(acl.encode())
    }

    /// To remove the attribute takes `CAP_SETFCAP`, but any chown(2) drops it.
    pub(super) fn drop_capabilities(&self) -> SysResult<()> {
        match fs::getxattr(self.path(), abi::capability::XATTR_NAME, &mut [0u8; 0][..]) {
            Err(rustix::io::Errno::NODATA | rustix::io::Errno::OPNOTSUPP) => Ok(()),
            _ => Ok(fs::chownat(fs::CWD, self.path(), None, None, fs::AtFlags::empty())?),
        }
    }

    pub(super) fn set_xattr(&self, name: &[u8], value: &[u8], flags: u32) -> SysResult<()> {
        Ok(fs::setxattr(self.path(), name, value, XattrFlags::from_bits_retain(flags))?)
    }

    pub(super) fn list_xattrs(&self) -> SysResult<Vec<u8>> {
        let mut all = Vec::with_capacity(MAX_SIZE);
        fs::listxattr(self.path(), spare_capacity(&mut all))?;
        let names = all.split(|byte| *byte == 0).filter(|name| self.export.xattr_scope().may_read(name));
        Ok(names.flat_map(|name| name.iter().chain(&[0])).copied().collect())
    }

    pub(super) fn remove_xattr(&self, name: &[u8]) -> SysResult<()> {
        Ok(fs::removexattr(self.path(), name)?)
    }
}
