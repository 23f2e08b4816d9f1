//! An open directory. Its position counts entries, of which `.` and `..` are the first two.

use super::*;
use crate::base::Charge;
use crate::checkpoint::{Ref, Saver};
use crate::vfs::VfsCaller;
use abi::file::{FileKind, InotifyMask};
use std::sync::atomic::Ordering::Relaxed;

/// The bytes charged for each entry of a cached listing, assuming a name of typical length.
pub(super) const ENTRY_COST: u64 = 64;

#[derive(Default)]
pub struct OpenDirectory {
    /// The entries as they were when reading began.
    pub(super) listing: Mutex<Option<(Arc<[DirEntry]>, Charge)>>,
}

impl FileOps for OpenDirectory {
    fn save(&self, saver: &mut Saver) -> crate::checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::None
    }
}

impl OpenDirectory {
    /// Passes entries from the file's position on to `accept`, until it refuses one. `accept` is given the name, the
    /// inode number, the file type and the position after the entry. Returns the position that it started at.
    pub fn read(
        &self,
        task: &dyn VfsCaller,
        file: &File,
        mut accept: impl FnMut(&[u8], u64, FileKind, u64) -> bool,
    ) -> SysResult<u64> {
        let _guard = file.position_lock.lock();
        let (location, start) = (&file.location, file.position());
        if location.dentry.is_deleted() {
            return err(ENOENT);
        }
        let mut listing = self.listing.lock();
        let entries = match &*listing {
            Some((entries, _)) if start > 0 => entries,
            _ => {
                location.mount.fs().refresh();
                let entries = location.inode().as_directory().or_errno(ENOTDIR)?.list(task)?;
                let charge = task.budget().charge(entries.len() as u64 * ENTRY_COST).or_errno(ENOMEM)?;
                &listing.insert((entries, charge)).0
            }
        };
        let own_number = location.inode().id().number;
        let parent_number = || location.dentry.parent().map_or(own_number, |parent| parent.inode.id().number);
        let mut offer = |position: u64| match position {
            0 => accept(b".", own_number, FileKind::Directory, 1),
            1 => accept(b"..", parent_number(), FileKind::Directory, 2),
            _ => (entries.get(position as usize - 2))
                .is_some_and(|entry| accept(&entry.name, entry.number, entry.kind, position + 1)),
        };
        let count = (start..).take_while(|position| offer(*position)).count();
        file.position.store(start + count as u64, Relaxed);
        file.report(InotifyMask::ACCESS);
        Ok(start)
    }

    /// Whether `read` would give no entry.
    pub fn is_at_end(&self, file: &File) -> bool {
        let count = self.listing.lock().as_ref().map(|(entries, _)| entries.len() as u64 + 2);
        count.is_some_and(|count| file.position() >= count) && !file.location.dentry.is_deleted()
    }

    /// Has the next `read` give the entries again that the guest could not be given.
    pub fn go_back(&self, file: &File, position: u64) {
        let _guard = file.position_lock.lock();
        file.position.store(position, Relaxed);
    }
}
