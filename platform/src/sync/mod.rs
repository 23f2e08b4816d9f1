//! Locks. In a release build they are parking_lot's own. In a debug build `lockdep` checks the order in which they are taken.

#[cfg(debug_assertions)]
mod checked;
#[cfg(debug_assertions)]
mod lockdep;

#[cfg(debug_assertions)]
pub use checked::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
#[cfg(not(debug_assertions))]
pub use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
