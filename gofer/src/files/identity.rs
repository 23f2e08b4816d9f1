//! The device and inode numbers that guests see. A copy that takes a file's place takes its numbers too, so that to
//! guests it is the same file.

use super::Export;
use super::resolve::Pinned;
use crate::protocol::{Identity, Status, Time};
use abi::errno::*;
use parking_lot::RwLock;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Far above what file systems give out, and still exact as a floating-point number, which is how some programs hold it.
const JOINED: u64 = 1 << 52;
const DISPLACED: u64 = 1 << 51;

#[derive(Default)]
pub struct Identities {
    /// A device whose files appear to be on another. Programs that stay on one file system would stop between them.
    joined: Option<(u64, u64)>,
    /// By the host's numbers. No two files are ever shown alike, even once the host has given a number out again.
    shown: RwLock<BTreeMap<(u64, u64), Shown>>,
}

#[derive(Clone, Copy)]
struct Shown {
    identity: Identity,
    /// Of a copy: when it was born, and when the file that it stands for was.
    births: Option<[Option<Time>; 2]>,
}

/// A file and its copy, by the host's numbers, and how the copy is to be shown.
pub struct Succession([Identity; 2], Shown);

impl Identities {
    pub fn joining(device: u64, to: u64) -> Self {
        Self { joined: (device != to).then_some((device, to)), ..Self::default() }
    }

    pub fn show(&self, status: &mut Status) {
        let Identity { device, inode } = status.identity;
        if let Some(shown) = self.shown.read().get(&(device, inode)) {
            status.identity = shown.identity;
            if let Some([_, born]) = shown.births.filter(|[own, _]| *own == status.born) {
                (status.born, status.is_copy) = (born, true);
            }
        } else if let Some((_, to)) = self.joined.filter(|(from, _)| *from == device) {
            status.identity = Identity { device: to, inode: inode ^ JOINED };
        }
    }

    /// From now on, the copy is shown as the file is.
    pub fn prepare(&self, Succession([_, copy], shown): &Succession) {
        self.shown.write().insert((copy.device, copy.inode), *shown);
    }

    pub fn abandon(&self, Succession([_, copy], _): &Succession) {
        self.shown.write().remove(&(copy.device, copy.inode));
    }

    /// From now on, only the copy is.
    pub fn pass_on(&self, Succession([old, copy], shown): Succession) {
        static NEXT: AtomicU64 = AtomicU64::new(DISPLACED);
        // The host may yet give the old file another name in sight.
        let inode = NEXT.fetch_add(1, Relaxed);
        let displaced = Shown { identity: Identity { inode, ..shown.identity }, births: None };
        self.shown.write().extend([((copy.device, copy.inode), shown), ((old.device, old.inode), displaced)]);
    }
}

impl Export {
    pub(super) fn succession(&self, file: &Pinned, copy: &OwnedFd) -> SysResult<Succession> {
        let (old, copy) = (self.host_status(&file.fd, b"")?, self.host_status(copy, b"")?);
        let shown = Shown { identity: file.status.identity, births: Some([copy.born, file.status.born]) };
        Ok(Succession([old.identity, copy.identity], shown))
    }
}
