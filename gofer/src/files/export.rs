//! What the gofer serves, and on what terms.

use crate::protocol::Status;
use std::os::fd::OwnedFd;

/// What the host shows for an id that a user namespace does not map.
const OVERFLOW_ID: u32 = 65534;

pub struct Export {
    /// The root of a mount of its own. That mount, not the gofer, is what makes an export read-only.
    pub root: OwnedFd,
    /// Only what every user of the host may read can be read, whoever the gofer runs as.
    pub public: bool,
    pub owners: Owners,
}

/// How the owners of host files appear to guests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owners {
    /// As they are. Guests choose the owners of their files.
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
    pub(super) fn show(self, status: &mut Status) {
        let Self::Caller { uid, gid, alone } = self else { return };
        for (id, caller) in [(&mut status.uid, uid), (&mut status.gid, gid)] {
            *id = match *id {
                0 => caller,
                OVERFLOW_ID if alone => 0,
                other => other,
            };
        }
    }

    /// The mode that a guest may give a file. A set-id program would lend the caller's rights to whoever runs
    /// it on the host.
    pub(super) fn permit_mode(self, mode: u32, is_directory: bool) -> u32 {
        mode & if self == Self::Unchanged || is_directory { 0o7777 } else { 0o1777 }
    }
}
