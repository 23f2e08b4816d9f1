//! Ids of kernel objects.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Names an open file, an address space or another kernel object, as a key in tables. Unlike an address, it is never
/// used twice in a sandbox, and stays the same if the object is saved and restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectId(u64);

impl From<ObjectId> for u64 {
    fn from(id: ObjectId) -> Self {
        id.0
    }
}

#[derive(Default)]
pub struct ObjectIds(AtomicU64);

impl ObjectIds {
    pub fn next(&self) -> ObjectId {
        ObjectId(self.0.fetch_add(1, Relaxed))
    }
}
