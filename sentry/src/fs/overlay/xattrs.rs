//! Extended attributes. Those that mark a layer's files are the overlay's own. A guest's attribute of such a name is kept
//! with a second `overlay.` in it.

use super::node::Node;
use super::{Options, Stack};
use crate::auth::Credentials;
use crate::prelude::*;
use crate::vfs::{AclOdds, Inode, Xattrs};
use std::borrow::Cow;

const ESCAPE: &[u8] = b"overlay.";

fn prefix(options: &Options) -> &'static str {
    if options.userxattr { "user.overlay." } else { "trusted.overlay." }
}

/// The start of the markers' names, if the mounter may read and write those.
pub(super) fn usable_prefix(options: &Options, mounter: &Credentials) -> Option<&'static str> {
    (options.userxattr || mounter.has(Caps::SYS_ADMIN)).then(|| prefix(options))
}

fn names_of(inode: &Arc<dyn Inode>) -> SysResult<Vec<Vec<u8>>> {
    match inode.as_xattrs().map(Xattrs::names) {
        None | Some(Err(EOPNOTSUPP)) => Ok(Vec::new()),
        Some(names) => names,
    }
}

impl Stack {
    fn marker_name(&self, marker: &str) -> Option<String> {
        usable_prefix(&self.options, &self.mounter).map(|prefix| [prefix, marker].concat())
    }

    pub fn marker(&self, inode: &Arc<dyn Inode>, marker: &str) -> Option<Vec<u8>> {
        inode.as_xattrs()?.get(self.marker_name(marker)?.as_bytes()).ok()
    }

    pub fn make_opaque(&self, directory: &Arc<dyn Inode>) -> SysResult<()> {
        directory.as_xattrs().or_errno(EIO)?.set(
            self.marker_name("opaque").or_errno(EIO)?.as_bytes(),
            b"y",
            0,
        )
    }

    /// The name under which a real file has a guest's attribute.
    fn stored_name<'a>(&self, name: &'a [u8]) -> Cow<'a, [u8]> {
        let prefix = prefix(&self.options).as_bytes();
        name.strip_prefix(prefix).map_or(name.into(), |rest| [prefix, ESCAPE, rest].concat().into())
    }

    /// The reverse of `stored_name`. `None` for a marker.
    fn shown_name(&self, name: &[u8]) -> Option<Vec<u8>> {
        let prefix = prefix(&self.options).as_bytes();
        let Some(rest) = name.strip_prefix(prefix) else { return Some(name.into()) };
        Some([prefix, rest.strip_prefix(ESCAPE)?].concat())
    }

    /// Whether the mounter could give a file of its own this attribute, whatever the value.
    fn may_copy(&self, name: &[u8]) -> bool {
        match name {
            _ if name == abi::capability::XATTR_NAME => self.mounter.has(Caps::SETFCAP),
            _ if name.starts_with(b"user.") || name.starts_with(b"system.") => true,
            _ => self.mounter.has(Caps::SYS_ADMIN),
        }
    }

    pub fn copy_xattrs(&self, from: &Arc<dyn Inode>, to: &Arc<dyn Inode>) -> SysResult<()> {
        for name in names_of(from)?.iter().filter(|it| self.shown_name(it).is_some() && self.may_copy(it)) {
            // A file system that does not obey capabilities must not pass them to one that does.
            if name == abi::capability::XATTR_NAME && from.capabilities().is_none() {
                continue;
            }
            let value = from.as_xattrs().or_errno(EIO)?.get(name);
            match value.and_then(|value| to.as_xattrs().or_errno(EOPNOTSUPP)?.set(name, &value, 0)) {
                Err(ENODATA) => {}
                // As in Linux, only one that decides who may use the file has to be copied.
                Err(EOPNOTSUPP) if !abi::acl::is_name(name) && !name.starts_with(b"security.") => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }
}

impl Node {
    fn writable_xattrs(&self, name: &[u8]) -> SysResult<&dyn Xattrs> {
        match name {
            _ if name.starts_with(b"user.") => self.check_writable()?,
            _ if name.starts_with(b"trusted.") => self.stack.mounter.require(Caps::SYS_ADMIN)?,
            _ => self.permissions()?.require_owner(&self.stack.mounter)?,
        }
        self.copy_up()?.as_xattrs().or_errno(EOPNOTSUPP)
    }
}

impl Xattrs for Node {
    fn get(&self, name: &[u8]) -> SysResult<Vec<u8>> {
        self.real().as_xattrs().or_errno(ENODATA)?.get(&self.stack.stored_name(name))
    }

    fn set(&self, name: &[u8], value: &[u8], flags: u32) -> SysResult<()> {
        self.writable_xattrs(name)?.set(&self.stack.stored_name(name), value, flags)
    }

    fn names(&self) -> SysResult<Vec<Vec<u8>>> {
        Ok(names_of(self.real())?.iter().filter_map(|name| self.stack.shown_name(name)).collect())
    }

    fn acl_odds(&self) -> AclOdds {
        self.real().as_xattrs().map_or(AclOdds::None, Xattrs::acl_odds)
    }

    fn exposes_acls(&self) -> bool {
        self.real().as_xattrs().is_none_or(Xattrs::exposes_acls)
    }

    fn remove(&self, name: &[u8]) -> SysResult<()> {
        // A file that lacks the attribute is not copied up.
        self.get(name)?;
        self.writable_xattrs(name)?.remove(&self.stack.stored_name(name))
    }
}
