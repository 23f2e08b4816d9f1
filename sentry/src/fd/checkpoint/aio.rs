//! The record of a context of asynchronous I/O.

use super::polling_task;
use crate::base::Budget;
use crate::checkpoint::*;
use crate::fd::aio::{Context, Poll, Ring};
use crate::fs::tmpfs::restore_shared_memory;
use crate::prelude::*;
use crate::vfs::File;
use abi::ipc::IoEvent;
use abi::poll::Events;
use std::sync::atomic::Ordering::SeqCst;

/// For the `Loader`'s context: what counts the events that contexts have room for.
#[derive(Clone)]
pub struct AioEvents(pub Arc<Budget>);

#[derive(Serialize, Deserialize)]
struct ContextRecord {
    nr_events: u32,
    /// The file of the page that is mapped.
    ring: Ref,
    completed: Vec<Wire<IoEvent>>,
    polls: Vec<PollRecord>,
}

#[derive(Serialize, Deserialize)]
struct PollRecord {
    iocb: u64,
    data: u64,
    file: Ref,
    events: u32,
    eventfd: Option<Ref>,
    tid: Pid,
    is_cancelled: bool,
}

impl PollRecord {
    fn new(poll: &Poll, saver: &mut Saver) -> Self {
        Self {
            iocb: poll.request.event.request.0,
            data: poll.request.event.data,
            file: saver.object(&poll.file),
            events: poll.events.bits(),
            eventfd: poll.request.counter.as_ref().map(|file| saver.object(file)),
            tid: poll.task.tid(),
            is_cancelled: poll.is_cancelled.load(SeqCst),
        }
    }

    fn restore(self, ring: Arc<Ring>, loader: &mut Loader) -> Result<()> {
        let (file, iocb) = (loader.object::<File>(self.file)?, UserAddr(self.iocb));
        let request = ring.admit(iocb, self.data, loader.optional(self.eventfd)?).map_err(|_| overfull())?;
        loader.finally(move |loader| {
            let (task, events) = (polling_task(loader, self.tid), Events::from_bits_truncate(self.events));
            match self.is_cancelled {
                true => request.complete(Ok(0)),
                false => request.complete_when_ready(task, file, events),
            }
            Ok(())
        });
        Ok(())
    }
}

fn overfull() -> Error {
    damaged("a context of asynchronous I/O has too many events")
}

impl Context {
    pub const KIND: &str = "aio_context";

    pub(in crate::fd) fn save_record(&self, saver: &mut Saver) -> Result<Ref> {
        let state = self.0.state.lock();
        let record = ContextRecord {
            nr_events: self.0.charge.bytes() as u32,
            ring: saver.object(&self.1),
            completed: state.events.iter().copied().map(Wire).collect(),
            polls: state.polls.iter().map(|poll| PollRecord::new(poll, saver)).collect(),
        };
        drop(state);
        saver.record(Self::KIND, &record)
    }

    pub(super) fn restore(number: Ref, loader: &mut Loader) -> Result<Self> {
        let ContextRecord { nr_events, ring: page, completed, polls } = loader.record(number, Self::KIND)?;
        let ring = Ring::new(&loader.context.get::<AioEvents>().0, nr_events).map_err(|_| overfull())?;
        if completed.len() > ring.capacity() {
            return Err(overfull());
        }
        {
            let mut state = ring.state.lock();
            state.outstanding = completed.len();
            state.events.extend(completed.into_iter().map(|Wire(event)| event));
        }
        let context = Self(ring.clone(), restore_shared_memory(page, loader)?);
        loader.later(move |loader| polls.into_iter().try_for_each(|poll| poll.restore(ring.clone(), loader)));
        Ok(context)
    }
}
