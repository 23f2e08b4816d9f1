//! Exports: the host directories that the gofer serves, and their options.

use super::identity::Identities;
use super::layer::Layer;
use super::rules::RuleMatches;
use crate::protocol::{FileStat, XattrScope};
use abi::acl::{Acl, Tag, UNDEFINED_ID};
use abi::file::FileKind;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// What the host shows for an id that a user namespace does not map.
const OVERFLOW_ID: u32 = 65534;

pub struct Export {
    /// The root of a mount of its own. That mount, not the gofer, is what makes an export read-only.
    pub root: OwnedFd,
    /// Only what every user of the host may read can be read, whoever the gofer runs as.
    pub public: bool,
    pub owners: Owners,
    /// The git guard applies to this export.
    pub guards_git: bool,
    /// The export's mount, or its layer, is writable.
    pub writable: bool,
    /// Hard links are broken before a write, if the file also has a name outside the exports that have this set.
    pub breaks_hard_links: bool,
    /// Mounts that the host makes below it appear in it.
    pub is_slave: bool,
    /// A Unix socket in it may connect this sandbox to another.
    pub shares_sockets: bool,
    /// If there is a layer, `root` is the layer's upper tree.
    pub layer: Option<Layer>,
    /// Copies owners and ACLs. If `None`, a copy of a file gets only the mode.
    pub copy_access: Option<super::CopyAccess>,
    pub(super) identities: Identities,
    /// The export's canonical host path, which path rules are matched against.
    pub(super) source: PathBuf,
    /// How the export's root matches the path rules, set by `Server::new`.
    pub(super) start: RuleMatches,
    pub(super) may_hide: bool,
    /// Where other exports lie within it, if any rule depends on that.
    pub(super) inner_exports: Vec<PathBuf>,
}

impl Export {
    pub fn new(root: OwnedFd, source: PathBuf, public: bool, owners: Owners) -> Self {
        Self {
            root,
            public,
            owners,
            guards_git: false,
            writable: false,
            breaks_hard_links: false,
            is_slave: false,
            shares_sockets: false,
            layer: None,
            copy_access: None,
            identities: Identities::default(),
            source,
            start: RuleMatches::default(),
            may_hide: false,
            inner_exports: Vec::new(),
        }
    }

    pub(super) fn host_path(&self, path: &[u8]) -> PathBuf {
        if path.is_empty() { self.source.clone() } else { self.source.join(OsStr::from_bytes(path)) }
    }

    /// The mode that a guest may give a file. A set-id program would give the caller's rights to whoever runs it on the
    /// host.
    pub(super) fn permit_mode(&self, mode: u32, kind: FileKind) -> u32 {
        let allowed =
            if self.owners == Owners::Unchanged || kind == FileKind::Directory { 0o7777 } else { 0o1777 };
        mode & allowed
    }

    /// Only a guest that may make set-id programs of any user may give a file capabilities or an ACL. For any other, an
    /// ACL would be a grant that no review shows, and a default one would open the files that the caller makes later.
    pub(super) fn xattr_scope(&self) -> XattrScope {
        match self.owners {
            _ if self.public => XattrScope::User,
            Owners::Unchanged if self.layer.is_none() && !self.guards_git => XattrScope::All,
            _ => XattrScope::UserAndReadingAcls,
        }
    }
}

/// How the owners of host files appear to guests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owners {
    /// Owners appear as on the host, and guests choose the owners of their files.
    Unchanged,
    /// The caller, who is root in the gofer's namespace, appears as this user. Guests' files are the caller's.
    Caller {
        uid: u32,
        gid: u32,
        /// The gofer's namespace maps nobody else, so all other owners look alike. They appear as root.
        alone: bool,
    },
}

impl Owners {
    /// Leaves out the entries of those whom the gofer's namespace does not map, since no guest can be one of them.
    pub(super) fn show_acl(self, acl: &mut Acl) {
        acl.0.retain(|entry| !entry.tag.has_id() || entry.id != UNDEFINED_ID);
        let Self::Caller { uid, gid, .. } = self else { return };
        for entry in acl.named_entries().filter(|entry| entry.id == 0) {
            entry.id = if entry.tag == Tag::User { uid } else { gid };
        }
    }

    pub(super) fn show(self, status: &mut FileStat) {
        let Self::Caller { uid, gid, alone } = self else { return };
        for (id, caller) in [(&mut status.uid, uid), (&mut status.gid, gid)] {
            *id = match *id {
                0 => caller,
                OVERFLOW_ID if alone => 0,
                other => other,
            };
        }
    }
}
