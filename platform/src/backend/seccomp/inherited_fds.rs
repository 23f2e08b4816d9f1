//! Files that many programs map, such as the C library, which every new process inherits.
//!
//! To give a stub a descriptor costs two task switches, often on different cores. Only injected calls can use a stub's
//! descriptors, so it is safe for every stub to inherit these.

use crate::InjectedCall;
use crate::layout::{FILE_FD, MAX_INHERITED_FDS};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

/// The zygote gets a file once it has been sent to stubs this often among the last `RECENT` files.
const POPULAR: usize = 3;
const RECENT: usize = 256;
/// A deleted file keeps its space for as long as a process holds it.
const MAX_FILE_SIZE: i64 = 64 << 20;

/// What a stub holds on the descriptors after `FILE_FD`.
#[derive(Clone, Default)]
pub struct InheritedFds {
    files: Vec<Weak<OwnedFd>>,
    next_to_go: usize,
}

/// Which files were recently sent to stubs, and which of those often enough to be inherited.
#[derive(Default)]
pub struct FdPopularity {
    given: VecDeque<Weak<OwnedFd>>,
    popular: Vec<Weak<OwnedFd>>,
    /// Files that the Sentry holds until it ends, so that their size does not matter.
    pub lasting: Vec<Arc<OwnedFd>>,
}

/// Counts a file that a stub had to be given.
pub fn note_given(popularity: &Mutex<FdPopularity>, file: &Arc<OwnedFd>) {
    let (mut popularity, file) = (popularity.lock(), Arc::downgrade(file));
    if popularity.given.len() == RECENT {
        popularity.given.pop_front();
    }
    let earlier = popularity.given.iter().filter(|other| other.ptr_eq(&file)).count();
    if earlier + 1 == POPULAR && popularity.popular.len() < MAX_INHERITED_FDS {
        popularity.popular.push(file.clone());
    }
    popularity.given.push_back(file);
}

fn descriptor(place: usize) -> i32 {
    FILE_FD + 1 + place as i32
}

impl InheritedFds {
    /// Has a call name the inherited descriptor of its file, if there is one, so that none need be given.
    pub fn apply_to(&self, injected: &mut InjectedCall) {
        let file = injected.file.as_ref().filter(|_| injected.may_keep_file);
        if let Some(descriptor) = file.and_then(|file| self.descriptor_of(file)) {
            (injected.arguments[4], injected.file) = (descriptor as u64, None);
        }
    }

    fn descriptor_of(&self, file: &Arc<OwnedFd>) -> Option<i32> {
        self.files.iter().position(|held| held.as_ptr() == Arc::as_ptr(file)).map(descriptor)
    }

    /// This set plus the files that have become popular, and the injected calls that add them. `None` if there are
    /// none.
    pub fn updated(&self, popularity: &Mutex<FdPopularity>) -> Option<(Self, Vec<InjectedCall>)> {
        let popular =
            Some(std::mem::take(&mut popularity.lock().popular)).filter(|files| !files.is_empty())?;
        let (mut inherited_fds, mut calls) = (self.clone(), Vec::new());
        for file in popular.iter().filter_map(Weak::upgrade) {
            let is_small = rustix::fs::fstat(&file).is_ok_and(|status| status.st_size <= MAX_FILE_SIZE);
            let is_lasting = || popularity.lock().lasting.iter().any(|it| Arc::ptr_eq(it, &file));
            if (is_small || is_lasting()) && inherited_fds.descriptor_of(&file).is_none() {
                let place = inherited_fds.make_room();
                inherited_fds.files[place] = Arc::downgrade(&file);
                calls.push(InjectedCall::hold(file, descriptor(place)));
            }
        }
        Some((inherited_fds, calls))
    }

    fn make_room(&mut self) -> usize {
        if let Some(place) = self.files.iter().position(|file| file.strong_count() == 0) {
            return place;
        }
        if self.files.len() < MAX_INHERITED_FDS {
            self.files.push(Weak::new());
            return self.files.len() - 1;
        }
        self.next_to_go = (self.next_to_go + 1) % MAX_INHERITED_FDS;
        self.next_to_go
    }
}
