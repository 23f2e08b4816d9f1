//! Linux's asynchronous I/O. As Linux does for buffered files, `io_submit` completes each transfer before it returns;
//! only a poll completes later.
//!
//! A context is an open file that its one mapping holds, so it ends with the address space. The page is left blank,
//! which tells libaio to ask the kernel for events.

use crate::base::{Budget, Charge, Notify, WaitError, WaitQueue};
use crate::checkpoint::{self, Ref, Saver};
use crate::mm::{MapRequest, MmCaller};
use crate::prelude::*;
use crate::vfs::{Backing, File, FileOps, Io, VfsCaller, VfsPath};
use abi::ipc::IoEvent;
use abi::memory::{MapFlags, PAGE_SIZE, Protection};
use abi::{file::OpenFlags, poll::Events};
use platform::runtime::{self, Instant};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// `fs.aio-max-nr`
pub const MAX_EVENTS: u64 = 65_536;

pub struct Context(pub(super) Arc<Ring>, pub(super) Arc<File>);

pub struct Ring {
    capacity: usize,
    pub(super) state: Mutex<State>,
    completions: WaitQueue,
    pub(super) charge: Charge,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) events: VecDeque<IoEvent>,
    /// Requests whose event has yet to be collected.
    pub(super) outstanding: usize,
    pub(super) polls: Vec<Arc<Poll>>,
}

pub(super) struct Poll {
    pub(super) request: Request,
    pub(super) task: Arc<dyn VfsCaller>,
    pub(super) file: Arc<File>,
    pub(super) events: Events,
    pub(super) is_cancelled: AtomicBool,
    notify: Arc<Notify>,
}

/// A request for whose completion event the ring has room reserved.
pub struct Request {
    ring: Arc<Ring>,
    pub(super) event: IoEvent,
    pub(super) counter: Option<Arc<File>>,
}

impl Poll {
    fn found(&self) -> Events {
        self.file.readiness(&*self.task) & (self.events | Events::ALWAYS)
    }

    fn cancel(&self) {
        self.is_cancelled.store(true, SeqCst);
        self.notify.wake();
    }
}

impl FileOps for Context {
    fn save(&self, saver: &mut Saver) -> checkpoint::Result<Ref> {
        self.save_record(saver)
    }

    fn io(&self) -> Io<'_> {
        Io::None
    }

    fn backing(&self, shared_writable: bool) -> SysResult<Backing> {
        self.1.ops().backing(shared_writable)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.0.state.lock().polls.iter().for_each(|poll| poll.cancel());
    }
}

/// io_setup(2)
pub async fn create(task: &dyn MmCaller, all_events: &Arc<Budget>, events: u32) -> SysResult<u64> {
    let ring = Ring::new(all_events, events)?;
    let page = task.vfs().shared_memory(task, PAGE_SIZE)?;
    let location = VfsPath::labelled(task.vfs(), page.location.inode().clone(), b"/[aio] (deleted)");
    let file = Some((File::new(location, OpenFlags::RDWR, Box::new(Context(ring, page))), 0));
    let request = MapRequest {
        address: 0,
        size: PAGE_SIZE,
        protection: Protection::READ_WRITE,
        flags: MapFlags::SHARED,
        file,
    };
    let memory = task.memory()?;
    let id = memory.map(task, request).await?;
    memory.advise(task, id..id + PAGE_SIZE, abi::raw::general::MADV_DONTFORK).await.map(|()| id)
}

/// io_destroy(2)
pub async fn destroy(task: &dyn MmCaller, id: u64) -> SysResult<()> {
    Ring::find(task, id)?;
    task.memory()?.unmap(task, id..id + PAGE_SIZE).await
}

impl Ring {
    pub(super) fn new(all_events: &Arc<Budget>, events: u32) -> SysResult<Arc<Self>> {
        let charge = all_events.charge(events.into()).or_errno(EAGAIN)?;
        // Linux rounds up as generously, and programs count on it.
        let capacity = (2 * events as usize).next_multiple_of(128);
        Ok(Arc::new(Self { capacity, state: Mutex::default(), completions: WaitQueue::default(), charge }))
    }

    pub fn find(task: &dyn MmCaller, id: u64) -> SysResult<Arc<Self>> {
        let found = task.memory()?.with_vma(id, |vma| {
            let mapped = vma.file.as_ref().filter(|mapped| mapped.offset_of(id) == 0)?;
            Some(mapped.file.downcast::<Context>()?.0.clone())
        });
        found.flatten().or_errno(EINVAL)
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// `counter` is an eventfd to be told of the completion.
    pub fn admit(
        self: &Arc<Self>,
        request: UserAddr,
        data: u64,
        counter: Option<Arc<File>>,
    ) -> SysResult<Request> {
        let mut state =
            Some(self.state.lock()).filter(|state| state.outstanding < self.capacity).or_errno(EAGAIN)?;
        state.outstanding += 1;
        Ok(Request {
            ring: self.clone(),
            event: IoEvent { data, request, result: 0, second_result: 0 },
            counter,
        })
    }

    /// io_cancel(2)
    pub fn cancel(&self, request: UserAddr) -> SysResult<()> {
        self.state
            .lock()
            .polls
            .iter()
            .find(|poll| poll.request.event.request == request)
            .or_errno(EINVAL)?
            .cancel();
        err(EINPROGRESS)
    }

    /// io_getevents(2)
    pub async fn collect(
        &self,
        task: &dyn VfsCaller,
        wanted: std::ops::RangeInclusive<usize>,
        out: UserPtr<IoEvent>,
        deadline: Option<Instant>,
    ) -> SysResult<usize> {
        let mut done = 0;
        let attempt = || {
            let mut state = self.state.lock();
            let count = state.events.len().min(wanted.end() - done);
            if let Err(error) =
                out.at(done).and_then(|out| task.write_array(out, &state.events.make_contiguous()[..count]))
            {
                return Some(Err(error));
            }
            state.events.drain(..count);
            (state.outstanding, done) = (state.outstanding - count, done + count);
            wanted.contains(&done).then_some(Ok(()))
        };
        match task.wait_on(&self.completions, deadline, attempt).await {
            Ok(Err(error)) if done == 0 => Err(error),
            Err(WaitError::Interrupted) if done == 0 => err(EINTR),
            _ => Ok(done),
        }
    }
}

impl Request {
    /// Frees the room reserved in the ring without posting an event, for a request that will be submitted again.
    pub fn withdraw(self) {
        self.ring.state.lock().outstanding -= 1;
        self.ring.completions.notify_all();
    }

    pub fn complete(self, result: SysResult<usize>) {
        self.post(result);
    }

    fn post(&self, result: SysResult<usize>) {
        let result = match result {
            Ok(count) => count as i64,
            Err(error) => -i64::from(if error == ERESTARTSYS { EINTR } else { error }.raw()),
        };
        self.ring.state.lock().events.push_back(IoEvent { result, ..self.event });
        self.ring.completions.notify_all();
        self.counter.as_ref().inspect(|counter| super::eventfd::signal(counter));
    }

    /// Completes with the events that hold, once one does.
    pub fn complete_when_ready(self, task: Arc<dyn VfsCaller>, file: Arc<File>, events: Events) {
        let poll = Arc::new(Poll {
            request: self,
            task,
            file,
            events,
            is_cancelled: false.into(),
            notify: Arc::default(),
        });
        let watch = poll.file.watch(&*poll.task, events, poll.notify.clone());
        let mut ready = poll.found();
        if !ready.is_empty() {
            return poll.request.post(Ok(ready.bits() as usize));
        }
        poll.request.ring.state.lock().polls.push(poll.clone());
        runtime::spawn(async move {
            while ready.is_empty() && !poll.is_cancelled.load(SeqCst) {
                poll.notify.notified().await;
                ready = poll.found();
            }
            drop(watch);
            // As with a timer, a save sees either the poll or all that its completion does.
            runtime::without_timers(|| {
                poll.request.ring.state.lock().polls.retain(|other| !Arc::ptr_eq(other, &poll));
                poll.request.post(Ok(ready.bits() as usize));
            });
        });
    }
}
