//! /proc/PID/pagemap. It tells which pages are in memory, and never where.

use super::ProcSubject;
use crate::base::Sink;
use crate::checkpoint::{self, Ref, Saver};
use crate::config::MAX_PAGES_ASKED;
use crate::kernel::prelude::*;
use crate::mm::MemoryManager;
use crate::vfs::{Content, FileOps, Io};
use abi::memory::PAGE_SIZE;
use platform::GUEST_TOP;
use zerocopy::IntoBytes;

const ENTRY_SIZE: u64 = 8;
const PRESENT: u64 = 1 << 63;
const SHARED_OR_FILE: u64 = 1 << 61;

pub(super) struct PageMap {
    pub subject: ProcSubject,
    pub memory: Weak<MemoryManager>,
}

pub fn open(reader: &Task, subject: &ProcSubject) -> SysResult<Box<dyn FileOps>> {
    Ok(Box::new(PageMap {
        subject: subject.clone(),
        memory: Arc::downgrade(&subject.inspect(reader)?.memory()?),
    }))
}

impl FileOps for PageMap {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        super::checkpoint::save_memory(super::checkpoint::PAGEMAP, &self.memory, saver)
    }

    fn io(&self) -> Io<'_> {
        Io::Content(self)
    }
}

impl Content for PageMap {
    fn read_at(&self, _: &dyn VfsCaller, offset: u64, sink: &mut dyn Sink) -> SysResult<usize> {
        let room = sink.free_space() as u64;
        if !offset.is_multiple_of(ENTRY_SIZE) || !room.is_multiple_of(ENTRY_SIZE) {
            return err(EINVAL);
        }
        let (Ok(task), Some(memory)) = (self.subject.task(), self.memory.upgrade()) else { return Ok(0) };
        let first = offset / ENTRY_SIZE;
        let count =
            (room / ENTRY_SIZE).min(MAX_PAGES_ASKED).min((GUEST_TOP / PAGE_SIZE).saturating_sub(first));
        if count == 0 || !task.memory().is_ok_and(|current| Arc::ptr_eq(&current, &memory)) {
            return Ok(0);
        }
        let pages = task.present_pages(first * PAGE_SIZE..(first + count) * PAGE_SIZE).or_errno(EAGAIN)?;
        let entry = |(present, page): (u8, u64)| {
            // A private page that can be written may well have been copied.
            let is_of_file = |vma: &crate::mm::Vma| {
                vma.is_shared()
                    || vma.file.is_some() && !vma.protection.contains(abi::memory::Protection::WRITE)
            };
            match (present != 0).then(|| memory.with_vma(page * PAGE_SIZE, is_of_file)).flatten() {
                None => 0,
                Some(false) => PRESENT,
                Some(true) => PRESENT | SHARED_OR_FILE,
            }
        };
        sink.put(pages.into_iter().zip(first..).map(entry).collect::<Vec<_>>().as_bytes())
    }

    fn size(&self) -> SysResult<u64> {
        Ok(0)
    }
}
