//! Deferred closes: descriptors whose close(2) a stub may answer by itself. The Sentry closes the file later.

use super::File;
use crate::prelude::*;
use platform::DeferredClose;
use smallvec::SmallVec;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Kept small, since every syscall of every thread scans them all.
const MAX_DEFERRED_CLOSES: usize = 8;

#[derive(Default)]
pub(super) struct DeferredCloses {
    issued: Mutex<SmallVec<[Issued; 2]>>,
    has_any: AtomicBool,
}

struct Issued {
    fd: Fd,
    file: Weak<File>,
    deferred_close: DeferredClose,
}

impl DeferredCloses {
    pub fn issue(&self, fd: Fd, file: &Arc<File>, make: impl FnOnce() -> Option<DeferredClose>) {
        let mut issued = self.issued.lock();
        if issued.len() < MAX_DEFERRED_CLOSES && issued.iter().all(|other| other.fd != fd) {
            self.has_any.store(true, SeqCst);
            issued.extend(make().map(|deferred_close| Issued {
                fd,
                file: Arc::downgrade(file),
                deferred_close,
            }));
        }
    }

    pub fn exist(&self) -> bool {
        self.has_any.load(SeqCst)
    }

    /// Removes the deferred closes that are used or `unwanted`, and has `close` carry out the used ones. The lock is
    /// held meanwhile, so what `close` returns is dropped afterwards.
    pub fn collect<T>(
        &self,
        unwanted: impl Fn(Fd, &DeferredClose) -> bool,
        close: impl Fn(Fd, &Weak<File>) -> T,
    ) {
        let mut closed = SmallVec::<[T; 2]>::new();
        let mut issued = self.issued.lock();
        while let Some(at) =
            issued.iter().position(|it| unwanted(it.fd, &it.deferred_close) || it.deferred_close.is_used())
        {
            let Issued { fd, file, deferred_close } = issued.swap_remove(at);
            closed.extend(deferred_close.revoke().then(|| close(fd, &file)));
        }
        if issued.is_empty() {
            self.has_any.store(false, SeqCst);
        }
    }
}
