//! The device and inode numbers that guests see. A copy that takes a file's place takes its numbers too, so that to
//! guests it is the same file.

use super::Export;
use super::resolve::PathFd;
use crate::protocol::{FileStat, Identity, Time};
use abi::errno::*;
use parking_lot::RwLock;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Far above what file systems give out, and still exact as a floating-point number, which is how some programs hold it.
const MERGED_DEVICE_INODE_BASE: u64 = 1 << 52;
const REPLACED_INODE_BASE: u64 = 1 << 51;

#[derive(Default)]
pub struct Identities {
    /// A device whose files appear to be on another. Programs that stay on one file system would stop between them.
    joined: Option<(u64, u64)>,
    /// Keyed by the host's numbers. No two files ever get the same guest numbers, even if the host reuses an inode number.
    shown: RwLock<BTreeMap<(u64, u64), GuestIdentity>>,
}

/// The device and inode numbers that guests see for a file, in place of the host's.
#[derive(Clone, Copy)]
struct GuestIdentity {
    identity: Identity,
    /// For a copy: its own birth time, and that of the file that it replaces.
    births: Option<[Option<Time>; 2]>,
}

/// A file and the copy that replaces it, by the host's numbers, and the numbers that guests are to see for the copy.
pub struct Replacement([Identity; 2], GuestIdentity);

impl Identities {
    pub fn joining(device: u64, to: u64) -> Self {
        Self { joined: (device != to).then_some((device, to)), ..Self::default() }
    }

    pub fn show(&self, status: &mut FileStat) {
        let Identity { device, inode } = status.identity;
        if let Some(shown) = self.shown.read().get(&(device, inode)) {
            status.identity = shown.identity;
            if let Some([_, btime]) = shown.births.filter(|[own, _]| *own == status.btime) {
                (status.btime, status.is_copy) = (btime, true);
            }
        } else if let Some((_, to)) = self.joined.filter(|(from, _)| *from == device) {
            status.identity = Identity { device: to, inode: inode ^ MERGED_DEVICE_INODE_BASE };
        }
    }

    /// From now on, the copy is shown as the file is.
    pub fn prepare(&self, Replacement([_, copy], shown): &Replacement) {
        self.shown.write().insert((copy.device, copy.inode), *shown);
    }

    pub fn abandon(&self, Replacement([_, copy], _): &Replacement) {
        self.shown.write().remove(&(copy.device, copy.inode));
    }

    /// Completes the replacement: only the copy has the file's numbers, and the old file gets new ones.
    pub fn commit(&self, Replacement([old, copy], shown): Replacement) {
        static NEXT: AtomicU64 = AtomicU64::new(REPLACED_INODE_BASE);
        // The host may yet give the old file another name that guests can see.
        let inode = NEXT.fetch_add(1, Relaxed);
        let displaced = GuestIdentity { identity: Identity { inode, ..shown.identity }, births: None };
        self.shown.write().extend([((copy.device, copy.inode), shown), ((old.device, old.inode), displaced)]);
    }
}

impl Export {
    pub(super) fn replacement(&self, file: &PathFd, copy: &OwnedFd) -> SysResult<Replacement> {
        let (old, copy) = (self.host_status(&file.fd, b"")?, self.host_status(copy, b"")?);
        let shown =
            GuestIdentity { identity: file.status.identity, births: Some([copy.btime, file.status.btime]) };
        Ok(Replacement([old.identity, copy.identity], shown))
    }
}
