//! parking_lot's locks, with a call to `lockdep` around each acquisition.

use super::lockdep::{Class, Mode};
use parking_lot::lock_api::{self, GuardNoSend, RawMutex, RawRwLock, RawRwLockRecursive};

pub struct Raw<L> {
    lock: L,
    class: Class,
}

pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, Raw<parking_lot::RawMutex>, T>;
pub type RwLockReadGuard<'a, T> = lock_api::RwLockReadGuard<'a, Raw<parking_lot::RawRwLock>, T>;
pub type RwLockWriteGuard<'a, T> = lock_api::RwLockWriteGuard<'a, Raw<parking_lot::RawRwLock>, T>;

/// Declares a wrapper whose constructors give the lock its class.
macro_rules! checked_lock {
    ($name:ident, $raw:ty) => {
        pub struct $name<T>(lock_api::$name<Raw<$raw>, T>);

        impl<T> $name<T> {
            #[track_caller]
            pub const fn new(value: T) -> Self {
                Self(lock_api::$name::from_raw(Raw { lock: <$raw>::INIT, class: Class::of::<T>() }, value))
            }

            pub fn into_inner(self) -> T {
                self.0.into_inner()
            }
        }

        impl<T: Default> Default for $name<T> {
            #[track_caller]
            fn default() -> Self {
                Self::new(T::default())
            }
        }

        impl<T> From<T> for $name<T> {
            #[track_caller]
            fn from(value: T) -> Self {
                Self::new(value)
            }
        }

        impl<T> std::ops::Deref for $name<T> {
            type Target = lock_api::$name<Raw<$raw>, T>;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl<T> std::ops::DerefMut for $name<T> {
            fn deref_mut(&mut self) -> &mut Self::Target {
                &mut self.0
            }
        }
    };
}

checked_lock!(Mutex, parking_lot::RawMutex);
checked_lock!(RwLock, parking_lot::RawRwLock);

// SAFETY: every method does what the inner lock's does.
unsafe impl<L: RawMutex> RawMutex for Raw<L> {
    const INIT: Self = Self { lock: L::INIT, class: Class::of::<L>() };
    type GuardMarker = GuardNoSend;

    fn lock(&self) {
        self.class.acquire(Mode::Exclusive);
        self.lock.lock();
    }

    fn try_lock(&self) -> bool {
        self.class.acquired_if(self.lock.try_lock(), Mode::Exclusive)
    }

    unsafe fn unlock(&self) {
        self.class.release();
        // SAFETY: the caller holds the lock.
        unsafe { self.lock.unlock() }
    }
}

// SAFETY: every method does what the inner lock's does.
unsafe impl<L: RawRwLock> RawRwLock for Raw<L> {
    const INIT: Self = Self { lock: L::INIT, class: Class::of::<L>() };
    type GuardMarker = GuardNoSend;

    fn lock_shared(&self) {
        self.class.acquire(Mode::Shared);
        self.lock.lock_shared();
    }

    fn try_lock_shared(&self) -> bool {
        self.class.acquired_if(self.lock.try_lock_shared(), Mode::Shared)
    }

    unsafe fn unlock_shared(&self) {
        self.class.release();
        // SAFETY: the caller holds the lock.
        unsafe { self.lock.unlock_shared() }
    }

    fn lock_exclusive(&self) {
        self.class.acquire(Mode::Exclusive);
        self.lock.lock_exclusive();
    }

    fn try_lock_exclusive(&self) -> bool {
        self.class.acquired_if(self.lock.try_lock_exclusive(), Mode::Exclusive)
    }

    unsafe fn unlock_exclusive(&self) {
        self.class.release();
        // SAFETY: the caller holds the lock.
        unsafe { self.lock.unlock_exclusive() }
    }
}

// SAFETY: every method does what the inner lock's does.
unsafe impl<L: RawRwLockRecursive> RawRwLockRecursive for Raw<L> {
    fn lock_shared_recursive(&self) {
        self.class.acquire(Mode::SharedRecursive);
        self.lock.lock_shared_recursive();
    }

    fn try_lock_shared_recursive(&self) -> bool {
        self.class.acquired_if(self.lock.try_lock_shared_recursive(), Mode::SharedRecursive)
    }
}
