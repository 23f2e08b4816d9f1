//! Extended attributes. All but `user.*` mean something to the host, so `Export::xattr_scope` limits which are served.

use super::resolve::{PathFd, WORLD_READ, join};
use abi::acl::{self, Acl};
use abi::errno::*;
use rustix::buffer::spare_capacity;
use rustix::fs::{self, XattrFlags};
use rustix::path::DecInt;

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

fn read_value(read: impl Fn(&mut Vec<u8>) -> rustix::io::Result<usize>) -> SysResult<Vec<u8>> {
    let attempt = |size| {
        let mut value = Vec::with_capacity(size);
        read(&mut value).map(|_| value)
    };
    match attempt(USUAL_SIZE) {
        Err(rustix::io::Errno::RANGE) => Ok(attempt(MAX_SIZE)?),
        result => Ok(result?),
    }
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
        let value = read_value(|value| fs::getxattr(self.path(), name, spare_capacity(value)))?;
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
        let all = read_value(|names| fs::listxattr(self.path(), spare_capacity(names)))?;
        Ok(self.served_names(&all).flat_map(|name| name.iter().chain(&[0])).copied().collect())
    }

    /// For an entry of this directory.
    pub(super) fn entry_lacks_xattrs(&self, name: &[u8]) -> SysResult<bool> {
        let path = join(DecInt::from_fd(self.directory_with_entry(self.entry(name)?)?).as_bytes(), name);
        let all = read_value(|names| fs::llistxattr(&path[..], spare_capacity(names)))?;
        Ok(self.served_names(&all).next().is_none())
    }

    fn served_names<'a>(&self, names: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
        names.split(|byte| *byte == 0).filter(|name| self.export.xattr_scope().may_read(name))
    }

    pub(super) fn remove_xattr(&self, name: &[u8]) -> SysResult<()> {
        Ok(fs::removexattr(self.path(), name)?)
    }
}
