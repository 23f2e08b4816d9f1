//! `SCM_RIGHTS`: files in flight through a socket, and garbage collection of cycles of in-flight sockets.

use super::UnixSocket;
use crate::base::{Charge, ObjectId};
use crate::net::{NetCaller, SocketFile, Stack};
use crate::prelude::*;
use crate::vfs::File;
use abi::resource::Resource;
use hashbrown::HashMap;
use std::any::Any;
use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// About what an open file takes when no descriptor limit counts it.
const FILE_COST: u64 = 512;

#[derive(Default)]
pub(super) struct InFlight {
    files: AtomicU64,
    /// The Unix sockets among them, by the id of their open file.
    sockets: Mutex<HashMap<ObjectId, InFlightSocket>>,
}

struct InFlightSocket {
    file: Weak<File>,
    socket: Arc<UnixSocket>,
    /// How many of the file's references belong to `Rights`.
    references: usize,
}

/// The files of one `SCM_RIGHTS` message.
pub struct Rights {
    in_flight: &'static InFlight,
    pub(super) files: Vec<Arc<File>>,
    _charge: Charge,
}

thread_local! {
    /// While this thread is closing passed files: those that it has yet to close.
    static CLOSING: RefCell<Option<Vec<Arc<File>>>> = const { RefCell::new(None) };
}

/// A socket may hold a socket that holds another, to any depth, so they are closed by a loop.
fn close_all(mut files: Vec<Arc<File>>) {
    let is_nested = CLOSING.with_borrow_mut(|closing| {
        let is_nested = closing.is_some();
        closing.get_or_insert_default().append(&mut files);
        is_nested
    });
    if !is_nested {
        while let Some(file) = CLOSING.with_borrow_mut(|closing| closing.as_mut()?.pop()) {
            drop(file);
        }
        CLOSING.set(None);
    }
}

fn unix_socket(file: &File) -> Option<Arc<UnixSocket>> {
    (file.downcast::<SocketFile>()?.socket.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
}

fn key_of(file: &Arc<File>) -> ObjectId {
    file.id
}

impl Rights {
    pub fn new(task: &dyn NetCaller, files: Vec<Arc<File>>) -> SysResult<Arc<Self>> {
        let in_flight = &task.network().stack.unix.in_flight;
        let too_many = || in_flight.files.load(Relaxed) > task.limit(Resource::OpenFiles).soft;
        if too_many() {
            in_flight.collect();
            if too_many()
                && ![Caps::SYS_RESOURCE, Caps::SYS_ADMIN].into_iter().any(|it| task.credentials().has(it))
            {
                return err(ETOOMANYREFS);
            }
        }
        Self::count(task.network().stack, files)
    }

    /// Counts the files as in flight, however many there are.
    pub(super) fn count(stack: &'static Stack, files: Vec<Arc<File>>) -> SysResult<Arc<Self>> {
        let in_flight = &stack.unix.in_flight;
        let charge = stack.budget.charge(FILE_COST * files.len() as u64).or_errno(ENOMEM)?;
        in_flight.files.fetch_add(files.len() as u64, Relaxed);
        let mut sockets = in_flight.sockets.lock();
        for file in &files {
            if let Some(socket) = unix_socket(file) {
                let first = || InFlightSocket { file: Arc::downgrade(file), socket, references: 0 };
                sockets.entry(key_of(file)).or_insert_with(first).references += 1;
            }
        }
        Ok(Arc::new(Self { in_flight, files, _charge: charge }))
    }

    pub fn files(&self) -> Vec<Arc<File>> {
        // No socket may become reachable again during garbage collection.
        let _sockets = self.in_flight.sockets.lock();
        self.files.clone()
    }
}

impl Drop for Rights {
    fn drop(&mut self) {
        self.in_flight.files.fetch_sub(self.files.len() as u64, Relaxed);
        let mut sockets = self.in_flight.sockets.lock();
        for key in self.files.iter().map(key_of) {
            match sockets.get_mut(&key) {
                Some(InFlightSocket { references: 1, .. }) => drop(sockets.remove(&key)),
                Some(in_flight_socket) => in_flight_socket.references -= 1,
                None => {}
            }
        }
        drop(sockets);
        close_all(std::mem::take(&mut self.files));
    }
}

/// A socket that only messages refer to.
struct Candidate<K> {
    references: usize,
    /// The sockets that its own unread messages hold.
    holds: Vec<K>,
}

/// The candidates that cannot be reached from a message outside them all.
fn unreachable<K: Copy + Eq + std::hash::Hash>(mut candidates: HashMap<K, Candidate<K>>) -> Vec<K> {
    let held: Vec<K> = candidates.values().flat_map(|candidate| &candidate.holds).copied().collect();
    for key in held {
        if let Some(candidate) = candidates.get_mut(&key) {
            candidate.references = candidate.references.saturating_sub(1);
        }
    }
    let mut reached: Vec<K> =
        candidates.iter().filter(|(_, candidate)| candidate.references > 0).map(|(key, _)| *key).collect();
    while let Some(key) = reached.pop() {
        reached.extend(candidates.remove(&key).into_iter().flat_map(|candidate| candidate.holds));
    }
    candidates.into_keys().collect()
}

impl InFlight {
    /// Empties the sockets that no task can ever read again, which closes them.
    pub fn collect(&self) {
        if self.files.load(Relaxed) == 0 || CLOSING.with_borrow(Option::is_some) {
            return;
        }
        let sockets = self.sockets.lock();
        let candidates =
            sockets.iter().filter(|(_, one)| one.file.strong_count() == one.references).map(|(key, one)| {
                let mut holds = Vec::new();
                one.socket.visit_inboxes(&mut |inbox| {
                    holds.extend(inbox.rights().flat_map(|rights| &rights.files).map(key_of));
                });
                (*key, Candidate { references: one.references, holds })
            });
        let mut garbage = Vec::new();
        for in_flight_socket in unreachable(candidates.collect()).iter().filter_map(|key| sockets.get(key)) {
            in_flight_socket.socket.visit_inboxes(&mut |inbox| garbage.push(inbox.take_all()));
        }
        drop(sockets);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_no_outside_message_leads_to_is_garbage() {
        // 1 holds itself and 2. 3 and 4 hold each other, and a message elsewhere holds 3.
        let graph = [(1, 1, vec![1, 2]), (2, 1, vec![]), (3, 2, vec![4]), (4, 1, vec![3, 99])];
        let candidates = graph.map(|(key, references, holds)| (key, Candidate { references, holds }));
        let mut garbage = unreachable(candidates.into_iter().collect());
        garbage.sort();
        assert_eq!(garbage, [1, 2]);
    }
}
