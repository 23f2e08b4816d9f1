//! The descriptors of a table that stubs may close by themselves.

use super::File;
use crate::prelude::*;
use platform::CloseTicket;
use smallvec::SmallVec;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Each call of each thread looks at all of them.
const MAX_TICKETS: usize = 8;

#[derive(Default)]
pub(super) struct Tickets {
    issued: Mutex<SmallVec<[Issued; 2]>>,
    has_any: AtomicBool,
}

struct Issued {
    fd: Fd,
    file: Weak<File>,
    ticket: CloseTicket,
}

impl Tickets {
    pub fn issue(&self, fd: Fd, file: &Arc<File>, make: impl FnOnce() -> Option<CloseTicket>) {
        let mut issued = self.issued.lock();
        if issued.len() < MAX_TICKETS && issued.iter().all(|other| other.fd != fd) {
            self.has_any.store(true, SeqCst);
            issued.extend(make().map(|ticket| Issued { fd, file: Arc::downgrade(file), ticket }));
        }
    }

    pub fn exist(&self) -> bool {
        self.has_any.load(SeqCst)
    }

    /// Takes back those that are used or `unwanted`, and has `close` carry out the used ones. Nobody else gets past
    /// this meanwhile; so what `close` returns is dropped afterwards.
    pub fn collect<T>(
        &self,
        unwanted: impl Fn(Fd, &CloseTicket) -> bool,
        close: impl Fn(Fd, &Weak<File>) -> T,
    ) {
        let mut closed = SmallVec::<[T; 2]>::new();
        let mut issued = self.issued.lock();
        while let Some(at) = issued.iter().position(|it| unwanted(it.fd, &it.ticket) || it.ticket.is_used()) {
            let Issued { fd, file, ticket } = issued.swap_remove(at);
            closed.extend(ticket.revoke().then(|| close(fd, &file)));
        }
        if issued.is_empty() {
            self.has_any.store(false, SeqCst);
        }
    }
}
