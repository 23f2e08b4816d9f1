//! The record of an epoll instance.

use super::polling_task;
use crate::checkpoint::*;
use crate::fd::epoll::{Entry, Epoll, Instance, NOT_QUEUED};
use crate::fd::is_host_stream;
use crate::prelude::*;
use crate::vfs::{File, VfsCaller};
use abi::poll::{Events, epoll_mode};
use std::sync::atomic::Ordering::Relaxed;

#[derive(Serialize, Deserialize)]
struct EpollRecord {
    /// Those on the ready list are in its order.
    items: Vec<ItemRecord>,
}

#[derive(Serialize, Deserialize)]
struct ItemRecord {
    fd: i32,
    file: Ref,
    /// A one-shot item that has fired has only its modes.
    events: u32,
    data: u64,
    /// The process that last set it.
    pid: Pid,
    is_on_ready_list: bool,
    /// For an edge-triggered item, the events that held at the save. Any other that holds after the restore is an edge.
    held: u32,
}

impl Entry {
    /// With its place in the ready list. `None` if the file is closed.
    fn save(&self, saver: &mut Saver) -> Option<(u64, ItemRecord)> {
        let (file, events) = (self.file.upgrade()?, self.interest.load(Relaxed));
        // Another stream takes the place of the host's.
        let keeps_level = events & epoll_mode::EDGE != 0 && !is_host_stream(&file);
        let task = saver.context.get::<Arc<dyn VfsCaller>>();
        let held = if keeps_level { self.found(&*task).bits() } else { 0 };
        let sequence = self.sequence.load(Relaxed);
        let record = ItemRecord {
            fd: self.key.0.0,
            file: saver.object(&file),
            events,
            data: self.data.load(Relaxed),
            pid: self.armed_by.load(Relaxed),
            is_on_ready_list: sequence != NOT_QUEUED,
            held,
        };
        Some((sequence, record))
    }
}

fn restore_item(instance: &Arc<Instance>, item: ItemRecord, file: &Arc<File>, loader: &Loader) -> Result<()> {
    let task = polling_task(loader, item.pid);
    let arm = |entry: &Arc<Entry>| {
        entry.set_interest(&*task, file, item.events, item.data);
        let is_new = !(entry.found(&*task) - Events::from_bits_truncate(item.held)).is_empty();
        if item.is_on_ready_list || is_new {
            entry.enqueue();
            instance.queue.notify(Events::READABLE);
        }
    };
    match instance.insert(&*task, Fd(item.fd), file, arm) {
        // One file can take the place of two of the host's streams.
        Ok(()) | Err(EEXIST) => Ok(()),
        Err(ELOOP) => Err(damaged("its epoll instances form a loop")),
        Err(_) => Err(out_of_memory()),
    }
}

impl Epoll {
    pub const KIND: &str = "eventpoll";

    pub(in crate::fd) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let entries = Vec::from_iter(self.0.entries.lock().values().cloned());
        let mut items = Vec::from_iter(entries.iter().filter_map(|entry| entry.save(saver)));
        items.sort_by_key(|(sequence, item)| (*sequence, item.fd));
        saver.record(Self::KIND, &EpollRecord { items: items.into_iter().map(|(_, item)| item).collect() })
    }

    pub(super) fn restore(number: Ref, loader: &mut Loader) -> Result<Self> {
        let EpollRecord { items } = loader.record(number, Self::KIND)?;
        let instance = Arc::<Instance>::default();
        let epoll = Self(instance.clone());
        loader.later(move |loader| {
            let files =
                items.iter().map(|item| loader.object::<File>(item.file)).collect::<Result<Vec<_>>>()?;
            loader.finally(move |loader| {
                items
                    .into_iter()
                    .zip(files)
                    .try_for_each(|(item, file)| restore_item(&instance, item, &file, loader))
            });
            Ok(())
        });
        Ok(epoll)
    }
}
