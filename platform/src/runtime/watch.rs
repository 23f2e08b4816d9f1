//! Watches host descriptors for readiness, through the monitor's epoll instance.

use abi::{errno::*, poll::Events};
use hashbrown::HashMap;
use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use smallvec::SmallVec;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::{Poll, Waker};

type Callback = Arc<dyn Fn(Events) + Send + Sync>;
type Interests = SmallVec<[(Events, Callback); 2]>;

#[derive(Default)]
pub(super) struct Watches(Mutex<HashMap<RawFd, Interests>>);

impl Watches {
    pub fn dispatch(&self, fd: RawFd, events: Events) {
        let interests = self.0.lock().get(&fd).cloned().unwrap_or_default();
        for (wanted, callback) in interests {
            if events.intersects(wanted | Events::ALWAYS) {
                callback(events);
            }
        }
    }
}

/// Edge-triggered interest in a host descriptor. Drop it before the descriptor is closed.
pub struct HostWatch {
    fd: RawFd,
    callback: Callback,
}

impl HostWatch {
    /// `callback` runs on the monitor and must not wait for anything but short locks. It is also called for
    /// what holds already. `EPERM` if the descriptor cannot be polled.
    pub fn new(
        fd: BorrowedFd<'_>,
        events: Events,
        callback: impl Fn(Events) + Send + Sync + 'static,
    ) -> SysResult<Self> {
        let (runtime, number) = (super::get(), fd.as_raw_fd());
        let mut watches = runtime.watches.0.lock();
        let earlier = watches.get(&number);
        let wanted = earlier.into_iter().flatten().fold(events, |all, (events, _)| all | *events);
        let (data, flags) =
            (EventData::new_u64(number as u64), EventFlags::from_bits_retain(wanted.bits()) | EventFlags::ET);
        match earlier {
            Some(_) => epoll::modify(&runtime.monitor.epoll, fd, data, flags)?,
            None => epoll::add(&runtime.monitor.epoll, fd, data, flags)?,
        }
        let callback: Callback = Arc::new(callback);
        watches.entry(number).or_default().push((events, callback.clone()));
        Ok(Self { fd: number, callback })
    }
}

impl Drop for HostWatch {
    fn drop(&mut self) {
        let runtime = super::get();
        let mut watches = runtime.watches.0.lock();
        let Some(interests) = watches.get_mut(&self.fd) else { return };
        interests.retain(|(_, callback)| !Arc::ptr_eq(callback, &self.callback));
        if interests.is_empty() {
            watches.remove(&self.fd);
            // SAFETY: the descriptor outlives the watch; and if not, the call only fails.
            let _ = epoll::delete(&runtime.monitor.epoll, unsafe { BorrowedFd::borrow_raw(self.fd) });
        }
    }
}

/// Waits until a host descriptor reports one of `events`.
pub async fn ready(fd: BorrowedFd<'_>, events: Events) -> SysResult<()> {
    let state = Arc::new(Mutex::new((false, None::<Waker>)));
    let shared = state.clone();
    let _watch = HostWatch::new(fd, events, move |_| {
        let (_, waker) = std::mem::replace(&mut *shared.lock(), (true, None));
        waker.into_iter().for_each(Waker::wake);
    })?;
    std::future::poll_fn(|context| {
        let mut state = state.lock();
        state.1 = Some(context.waker().clone());
        if state.0 { Poll::Ready(Ok(())) } else { Poll::Pending }
    })
    .await
}
