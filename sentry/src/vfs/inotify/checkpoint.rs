//! The record of an inotify instance.

use super::instance::HEADER_SIZE;
use super::{Inotify, MAX_EVENTS};
use crate::checkpoint::*;
use crate::vfs::checkpoint::{kernel_task, restore_inode};
use abi::file::InotifyMask;

#[derive(Serialize, Deserialize)]
struct InotifyRecord {
    /// Each as read(2) gives it.
    events: Vec<ByteBuf>,
    /// The watch descriptor, the inode and the mask. They ascend.
    watches: Vec<(i32, Ref, u32)>,
    last_wd: i32,
}

impl Inotify {
    pub const KIND: &str = "inotify";

    pub(super) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let (events, watched, last_wd) = {
            let (by_inode, state) = (self.watches.by_inode.lock(), self.queue.state.lock());
            let watched = state.watched.iter().filter_map(|(descriptor, inode)| {
                let mark = by_inode.get(&inode.id())?.iter().find(|mark| self.owns(mark))?;
                Some((*descriptor, inode.clone(), mark.mask.bits()))
            });
            (
                state.events.iter().cloned().map(ByteBuf::from).collect(),
                Vec::from_iter(watched),
                state.last_descriptor,
            )
        };
        let watches =
            watched.into_iter().map(|(descriptor, inode, mask)| Ok((descriptor, inode.save(saver)?, mask)));
        let record = InotifyRecord { events, watches: watches.collect::<Result<_>>()?, last_wd };
        saver.record(Self::KIND, &record)
    }

    pub(in crate::vfs) fn restore(number: Ref, loader: &mut Loader) -> Result<Self> {
        let InotifyRecord { events, watches, last_wd } = loader.record(number, Self::KIND)?;
        let are_ordered =
            watches.is_sorted_by(|a, b| a.0 < b.0) && watches.iter().all(|it| (1..=last_wd).contains(&it.0));
        let are_events = events.len() <= MAX_EVENTS + 2 && events.iter().all(|it| it.len() >= HEADER_SIZE);
        check(are_ordered && are_events, "an inotify instance is not valid")?;
        let instance = Self::new(&*kernel_task(loader))?;
        {
            let mut state = instance.queue.state.lock();
            state.queued_bytes = events.iter().map(|event| event.len()).sum();
            state.events = events.into_iter().map(ByteBuf::into_vec).collect();
            state.reserve(0).then_some(()).ok_or_else(out_of_memory)?;
        }
        let mut watches_host = false;
        for (descriptor, inode, mask) in watches {
            let (inode, mask) = (restore_inode(inode, loader)?, InotifyMask::from_bits_truncate(mask));
            watches_host |= inode.id().export.is_some();
            instance.queue.state.lock().last_descriptor = descriptor - 1;
            // A host file that is gone can have no events.
            let _ = inode.prepare_for_watch();
            instance.add_watch(&inode, mask - InotifyMask::MASK_CREATE).map_err(|_| out_of_memory())?;
            inode.report_outside_changes(instance.watches);
        }
        instance.queue.state.lock().last_descriptor = last_wd.max(0);
        if watches_host {
            // The host's files may have changed since the save.
            instance.queue.push(-1, InotifyMask::Q_OVERFLOW, 0, b"");
        }
        Ok(instance)
    }
}
