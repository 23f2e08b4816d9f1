//! Delegates the offset of a file that a thread is reading to its stub, which then serves `lseek`, small reads and the
//! read that finds the end. A delegation lasts until the thread's next hand-off, or until another task needs the offset
//! or the descriptor.

use crate::kernel::prelude::*;
use crate::vfs::{Attributes, File, ReadAhead};
use abi::file::OpenFlags;
use platform::{Generation, MAX_READAHEAD, ReadaheadBuffer};

/// After a read of at most this much, the next one is likely to fit in the read-ahead buffer.
const SMALL_READ: u64 = 2048;
/// So many files may be opened and left unread before the start of the next is no longer fetched.
const MAX_UNREAD_PREFETCHES: u8 = 2;
/// Further on, a read can fail for its offset alone.
const MAX_READAHEAD_START: u64 = 1 << 62;

/// Each task has one.
pub struct Readahead {
    delegated: Weak<File>,
    /// The delegated file's start was fetched before the guest read it.
    is_prefetched: bool,
    guesses_left: u8,
}

impl Default for Readahead {
    fn default() -> Self {
        Self { delegated: Weak::new(), is_prefetched: false, guesses_left: MAX_UNREAD_PREFETCHES }
    }
}

impl Drop for Readahead {
    fn drop(&mut self) {
        self.recall();
    }
}

impl Readahead {
    pub fn recall(&mut self) {
        let Some(file) = std::mem::take(&mut self.delegated).upgrade() else { return };
        let position = file.position();
        if std::mem::take(&mut self.is_prefetched) && position > 0 {
            self.guesses_left = MAX_UNREAD_PREFETCHES;
        }
    }

    /// `generation` is from before `attributes` were read.
    pub fn after_open(
        &mut self,
        task: &Task,
        fd: Fd,
        file: &Arc<File>,
        generation: Generation,
        attributes: &Attributes,
    ) {
        self.is_prefetched = self.guesses_left > 0
            && match read_ahead(task, file) {
                ReadAhead::Wrong => false,
                ReadAhead::MarksAccess => !attributes.is_access_time_due(crate::base::clock::file_time()),
                ReadAhead::Unseen => true,
            };
        self.guesses_left -= u8::from(self.is_prefetched);
        self.delegate_offset(task, fd, file, Some(generation).filter(|_| self.is_prefetched));
    }

    pub fn after_read(&mut self, task: &Task, fd: Fd, file: &Arc<File>, wanted: u64, count: u64) {
        if count == 0 {
            return;
        }
        if count <= SMALL_READ && file.position() == count {
            self.guesses_left = MAX_UNREAD_PREFETCHES;
        }
        self.is_prefetched = false;
        revoke_others_close(task, fd);
        let fits = (count <= SMALL_READ || count < wanted) && read_ahead(task, file) != ReadAhead::Wrong;
        self.delegate_offset(task, fd, file, fits.then(|| task.kernel.platform.generation()));
    }

    /// With a generation, the stub also gets a read-ahead buffer.
    fn delegate_offset(&mut self, task: &Task, fd: Fd, file: &Arc<File>, generation: Option<Generation>) {
        let (Ok(thread), Some(_)) = (task.thread(), file.content()) else { return };
        self.delegated = Arc::downgrade(file);
        file.delegate_offset(|position| {
            let Some(generation) = generation.filter(|_| position < MAX_READAHEAD_START) else {
                return thread.delegate_offset(fd.0 as u32, position, None);
            };
            let buffer = &mut [0; MAX_READAHEAD][..thread.readahead_capacity()];
            let count = file.read_at(task, position, buffer).ok();
            let readahead = count.map(|count| ReadaheadBuffer {
                generation,
                bytes: &buffer[..count],
                ends_file: count < buffer.len(),
            });
            thread.delegate_offset(fd.0 as u32, position, readahead)
        });
        // Another thread may have closed it before there was a delegation to recall.
        if !task.files().get(fd).is_ok_and(|current| Arc::ptr_eq(&current, file)) {
            self.recall();
        }
    }
}

/// Another thread's stub could otherwise close `fd` without ending what this thread's stub is given for it.
pub fn revoke_others_close(task: &Task, fd: Fd) {
    if task.shares_files()
        && let (Some(files), Ok(thread)) = (task.files_with_deferred_closes(), task.thread())
    {
        files.collect_closes(|other, deferred_close| other == fd && !thread.holds(deferred_close));
    }
}

/// A writer could change the bytes through a mapping, with no call; and a watcher must hear of each read.
fn read_ahead(task: &Task, file: &File) -> ReadAhead {
    let vfs = &task.kernel.vfs;
    let is_undisturbed = !file.flags().intersects(OpenFlags::ACCESS_MODE | OpenFlags::DIRECT)
        && vfs.watches.is_idle()
        && !vfs.is_written(file.location.inode().id());
    file.content().filter(|_| is_undisturbed).map_or(ReadAhead::Wrong, |content| content.read_ahead())
}
